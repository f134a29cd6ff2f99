"""What a series of commands does to its buffers, seen from outside."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from aiocl._plan.labels import Labels
from aiocl._plan.node import READ, WRITE, Use

# The places that read some bytes before anything writes them, and the last place that writes them.
_Fate = tuple[tuple[Any, ...], Any]


class Usage:
    """No two of its `uses` overlap, and no two of one place's `inputs` do."""

    def __init__(self, series: Iterable[tuple[Any, Sequence[Use]]]) -> None:
        """`series` has the place and the uses of each command."""
        self.uses: list[Use] = []
        self.inputs: dict[Any, list[Use]] = {}  # What each place needs beforehand.
        self.outputs: dict[Any, list[Use]] = {}  # What it alone has afterwards.
        fates: dict[Any, Labels[_Fate]] = {}
        seen: set[tuple[Any, Use]] = set()
        writers: dict[Any, Any] = {}
        for place, uses in series:
            for use in uses:
                storage, lo, hi, mode = use
                if mode & WRITE and writers.setdefault(storage, place) is not place:
                    writers[storage] = None
                # A second time changes nothing, unless several places write.
                if (place, use) in seen and (mode == READ or writers[storage] is place):
                    continue
                seen.add((place, use))
                if storage not in fates:
                    fates[storage] = Labels(storage.nbytes)
                _note(fates[storage], lo, hi, place, mode)
        for storage, labels in fates.items():
            for lo, hi, fate in labels.within(0, storage.nbytes):
                if fate is not None:
                    self._add(storage, lo, hi, fate[0], fate[1])

    def _add(self, storage: Any, lo: int, hi: int, readers: tuple[Any, ...], writer: Any) -> None:
        self.uses.append((storage, lo, hi, (READ if readers else 0) | (WRITE if writer else 0)))
        for reader in readers:
            self.inputs.setdefault(reader, []).append((storage, lo, hi, READ))
        if writer is not None:
            self.outputs.setdefault(writer, []).append((storage, lo, hi, WRITE))


def _note(labels: Labels[_Fate], start: int, end: int, place: Any, mode: int) -> None:
    for lo, hi, before in labels.within(start, end):
        readers, writer = before or ((), None)
        if mode & READ and writer is None and place not in readers:
            readers = *readers, place
        fate = readers, place if mode & WRITE else writer
        if fate != before:
            labels.set(lo, hi, fate)
