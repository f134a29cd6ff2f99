"""A line of bytes that is cut into segments, for the maps of a buffer."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import Generic, Protocol, Self, TypeVar


class SegmentLike(Protocol):
    lo: int
    hi: int

    def clone(self) -> Self: ...

    def matches(self, other: Self) -> bool:
        """Whether this segment can stand for both."""


S = TypeVar("S", bound=SegmentLike)


class RangeMap(Generic[S]):
    """Segments that cover a range without gaps, in order."""

    __slots__ = ("__weakref__", "_starts", "segments", "whole")

    def __init__(self, segment: S) -> None:
        self.segments = [segment]
        self._starts = [segment.lo]
        # The only segment, if there is only one: whole-buffer accesses need no search.
        self.whole: S | None = segment

    def overlapping(self, lo: int, hi: int) -> list[S]:
        return self.segments[bisect_right(self._starts, lo) - 1 : bisect_left(self._starts, hi)]

    def containing(self, lo: int, hi: int) -> S | None:
        segment = self.segments[bisect_right(self._starts, lo) - 1]
        return segment if hi <= segment.hi else None

    def count(self, lo: int, hi: int) -> int:
        return bisect_left(self._starts, hi) - bisect_right(self._starts, lo) + 1

    def cut(self, lo: int, hi: int) -> list[S]:
        """The segments that make up exactly `lo:hi`, after splitting at both ends."""
        first = bisect_right(self._starts, lo) - 1
        segment = self.segments[first]
        if segment.lo == lo and segment.hi == hi:
            return [segment]
        first = self._split(lo)
        return self.segments[first : self._split(hi)]

    def fuse(self, segments: list[S]) -> S:
        """Stretch the first of these neighbours over the rest, which are dropped."""
        first = segments[0]
        if len(segments) > 1:
            first.hi = segments[-1].hi
            start = bisect_right(self._starts, first.lo)
            gone = slice(start, start + len(segments) - 1)
            del self.segments[gone], self._starts[gone]
            if len(self.segments) == 1:
                self.whole = first
        return first

    def coalesce(self, lo: int, hi: int) -> None:
        """Join equal neighbours in and around `lo:hi`, so that history leaves no fragments."""
        segments, first = self.overlapping(lo and lo - 1, hi + 1), 0
        for end in range(1, len(segments) + 1):
            if end == len(segments) or not segments[first].matches(segments[end]):
                if end - first > 1:
                    self.fuse(segments[first:end])
                first = end

    def _split(self, at: int) -> int:
        index = bisect_right(self._starts, at) - 1
        left = self.segments[index]
        if left.lo == at:
            return index
        if at < left.hi:
            right = left.clone()
            left.hi = right.lo = at
            self.segments.insert(index + 1, right)
            self._starts.insert(index + 1, at)
            self.whole = None
        return index + 1
