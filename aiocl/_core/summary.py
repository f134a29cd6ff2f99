"""What reads over many segments of a buffer have needed, so that the next need not visit each.

It is a tree of halves of the buffer. Each part remembers, for each place, the few unfinished nodes
that a read of all that part needs; more than a few are joined into one. A write or a failure
makes the parts that it overlaps forget, so a read costs the logarithm for each change.
"""

from __future__ import annotations

from collections.abc import Callable

from aiocl._core import node as nodes
from aiocl._core.intervals import Span
from aiocl._core.node import Join, Node, is_sound

# The nodes that a read of a range needs, or None if it has too many segments to visit.
Look = Callable[[int, int], list[Node] | None]


class Summary:
    __slots__ = ("_halves", "_hi", "_lo", "_needs")

    def __init__(self, lo: int, hi: int) -> None:
        self._lo = lo
        self._hi = hi
        self._needs: dict[object, list[Node]] = {}
        self._halves: list[Summary] = []

    def gaps(self, place: object, lo: int, hi: int, found: list[Span]) -> None:
        """Add the ranges within `lo:hi` that `place` is not known to have."""
        lo, hi = max(lo, self._lo), min(hi, self._hi)
        if lo >= hi or self._known(place) is not None:
            return
        for half in self._halves:
            half.gaps(place, lo, hi, found)
        if not self._halves:
            found.append((found.pop()[0] if found and found[-1][1] == lo else lo, hi))

    def needs(self, place: object, lo: int, hi: int, look: Look, join: Join) -> list[Node]:
        """Once the gaps are filled."""
        lo, hi = max(lo, self._lo), min(hi, self._hi)
        if lo >= hi:
            return []
        all_of_it = hi - lo == self._hi - self._lo
        found = self._known(place)
        if found is None or (found and not all_of_it):
            found = look(lo, hi)
        if found is None:
            if not self._halves:
                middle = (self._lo + self._hi) // 2
                self._halves = [Summary(self._lo, middle), Summary(middle, self._hi)]
            found = [n for half in self._halves for n in half.needs(place, lo, hi, look, join)]
        found = [node for node in dict.fromkeys(found) if not is_sound(node)]
        if all_of_it and _are_hopeful(found):
            found = self._needs[place] = found if len(found) <= nodes.FEW else [join([], found)]
        return found

    def forget(self, lo: int, hi: int) -> None:
        if lo < self._hi and self._lo < hi:
            self._needs.clear()
            if lo <= self._lo and self._hi <= hi:
                self._halves = []
            for half in self._halves:
                half.forget(lo, hi)

    def _known(self, place: object) -> list[Node] | None:
        known = self._needs.get(place)
        return known if known is not None and _are_hopeful(known) else None


def _are_hopeful(needs: list[Node]) -> bool:
    return all(node.failure is None for node in needs)
