"""Things that each lie over a range, and finding those that overlap another."""

from __future__ import annotations

from bisect import bisect_left, insort
from typing import Generic, TypeVar

T = TypeVar("T")

Span = tuple[int, int]


class Intervals(Generic[T]):
    """Ranges are sorted by their starts, among those of about the same length. So one that
    overlaps a point starts no further before it than that length."""

    __slots__ = ("_by_length", "groups")

    def __init__(self) -> None:
        self.groups: dict[Span, dict[T, None]] = {}  # The things over each range.
        self._by_length: dict[int, list[Span]] = {}

    def add(self, lo: int, hi: int, thing: T) -> None:
        group = self.groups.get((lo, hi))
        if group is None:
            group = self.groups[lo, hi] = {}
            insort(self._by_length.setdefault((hi - lo).bit_length(), []), (lo, hi))
        group[thing] = None

    def discard(self, lo: int, hi: int, thing: T) -> None:
        group = self.groups.get((lo, hi))
        if group is not None:
            group.pop(thing, None)
            if not group:
                self.pop(lo, hi)

    def pop(self, lo: int, hi: int) -> dict[T, None]:
        bits = (hi - lo).bit_length()
        spans = self._by_length[bits]
        del spans[bisect_left(spans, (lo, hi))]
        if not spans:
            del self._by_length[bits]
        return self.groups.pop((lo, hi))

    def overlapping(self, lo: int, hi: int) -> list[Span]:
        found = []
        for bits, spans in self._by_length.items():
            first, end = bisect_left(spans, (lo - (1 << bits), 0)), bisect_left(spans, (hi, 0))
            for span in spans[first:end]:
                if span[1] > lo:
                    found.append(span)
        return found

    def things_in(self, lo: int, hi: int) -> list[T]:
        return [thing for span in self.overlapping(lo, hi) for thing in self.groups[span]]
