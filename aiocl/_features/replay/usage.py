"""What a series of commands does to its buffers, seen from outside.

Each pass over a buffer's uses joins the pieces that it visits, so none is visited twice.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from aiocl._core.labels import Labels
from aiocl._core.node import READ, WRITE, Use

_Visit = tuple[Any, int, int, int]  # A place, a range of bytes, and the mode.


class Usage:
    """No two of its `uses` overlap, and no two of one place's `inputs` do."""

    def __init__(self, series: Iterable[tuple[Any, Sequence[Use]]]) -> None:
        """`series` has the place and the uses of each command."""
        self.uses: list[Use] = []
        self.inputs: dict[Any, list[Use]] = {}  # What each place needs beforehand.
        self.outputs: dict[Any, list[Use]] = {}  # What it alone has afterwards.
        visits: defaultdict[Any, list[_Visit]] = defaultdict(list)
        for place, uses in series:
            for storage, lo, hi, mode in uses:
                visits[storage].append((place, lo, hi, mode))
        for storage, its_visits in visits.items():
            self._add(storage, its_visits)

    def _add(self, storage: Any, visits: list[_Visit]) -> None:
        nbytes = storage.nbytes
        modes: Labels[int] = Labels(nbytes)
        firsts = list(dict.fromkeys(visits))
        for place in dict.fromkeys(place for place, _, _, mode in firsts if mode & READ):
            for lo, hi in _needed_by(place, firsts, nbytes):
                self.inputs.setdefault(place, []).append((storage, lo, hi, READ))
                modes.set(lo, hi, READ)
        writers: Labels[Any] = Labels(nbytes)
        for place, lo, hi, mode in reversed(dict.fromkeys(reversed(visits))):
            if mode & WRITE:
                writers.set(lo, hi, place)
        for start, end, place in writers.pieces():
            self.outputs.setdefault(place, []).append((storage, start, end, WRITE))
            for lo, hi, read in modes.within(start, end):
                modes.set(lo, hi, (read or 0) | WRITE)
        self.uses += [(storage, lo, hi, mode) for lo, hi, mode in modes.pieces()]


def _needed_by(place: Any, visits: list[_Visit], nbytes: int) -> list[tuple[int, int]]:
    """The ranges that `place` reads before anything has written them."""
    needed: Labels[bool] = Labels(nbytes)
    decided: Labels[bool] = Labels(nbytes)
    for visitor, start, end, mode in visits:
        if visitor is place and mode & READ:
            for lo, hi, known in decided.within(start, end):
                if not known:
                    needed.set(lo, hi, True)
        elif not mode & WRITE:
            continue
        decided.set(start, end, True)
    return [(lo, hi) for lo, hi, _ in needed.pieces()]
