"""What the planner's two maps share: steps, and a line of bytes cut into segments."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import Final, Generic, Protocol, Self, TypeVar

# The life of a step. From FAILED on it is done, as far as its waiters are concerned.
HELD: Final = 0  # The runtime has it.
SUBMITTED: Final = 1  # The driver or a helper thread has it.
FAILED: Final = 2  # It will never run, but steps ordered before it are still unfinished.
RETIRED: Final = 3  # It and everything ordered before it are over, for better or worse.

READ: Final = 1
WRITE: Final = 2
READ_WRITE: Final = READ | WRITE


class Outcome(Protocol):
    @property
    def sightings(self) -> int:
        """How many times it has been raised."""


class Step(Protocol):
    """All that the planner knows about a piece of work."""

    @property
    def state(self) -> int: ...

    @property
    def failure(self) -> Outcome | None: ...


class Span(Protocol):
    lo: int
    hi: int

    def clone(self) -> Self: ...

    def matches(self, other: Self) -> bool:
        """Whether this span can stand for both."""


SpanT = TypeVar("SpanT", bound=Span)


class RangeMap(Generic[SpanT]):
    """Segments that cover a range without gaps, in order."""

    __slots__ = ("_starts", "segments", "whole")

    def __init__(self, segment: SpanT) -> None:
        self.segments = [segment]
        self._starts = [segment.lo]
        # The only segment, if there is only one: whole-buffer accesses need no search.
        self.whole: SpanT | None = segment

    def overlapping(self, lo: int, hi: int) -> list[SpanT]:
        return self.segments[bisect_right(self._starts, lo) - 1 : bisect_left(self._starts, hi)]

    def cut(self, lo: int, hi: int) -> list[SpanT]:
        """The segments that make up exactly `lo:hi`, after splitting at both ends."""
        first = self._split(lo)
        return self.segments[first : self._split(hi)]

    def fuse(self, segments: list[SpanT]) -> SpanT:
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
        run: list[SpanT] = []
        for segment in self.overlapping(max(lo - 1, 0), hi + 1):
            if run and not run[0].matches(segment):
                self.fuse(run)
                run = []
            run.append(segment)
        self.fuse(run)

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
