"""A read into a dataset. It goes through the host in slabs of whole chunks, one after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from aiocl._commands.staging import CopyThreads, Move, StagedCopy, Trouble
from aiocl._commands.transfers import Host, Read, moves_from
from aiocl._core.node import Node, Use
from aiocl._core.planner import Planner
from aiocl._driver import api, datasets, packing
from aiocl._errors import WithdrawnError

_SLAB = 16 << 20

Done = Callable[[Trouble | None, api.Event | None], None]


class Save(Read):
    __slots__ = ("_identity",)

    def __init__(self, host: Host, use: Use, dataset: Any) -> None:
        super().__init__("read", host, use, dataset, None)
        self._identity = datasets.identity_of(dataset)

    def plan(self, node: Node, planner: Planner, after: list[Node], sources: list[Node]) -> None:
        """It comes after the last read into this dataset, and after whatever is yet to load it."""
        super().plan(node, planner, after, sources)
        saves = self._host.saves
        after += [saves[self._identity]] if self._identity in saves else []
        for source in self._host.lent.of_dataset(self._identity):
            after += source.borrowers_work()
        saves[self._identity] = node

    def _stage(self, node: Node) -> Any:
        storage, start, _, mode = self.uses[0]
        moves = []
        for place, lo, hi in self._ranges:
            moves += moves_from(place, node, (storage, lo, hi, mode), None, start)
        return _Slabs(self._host.threads, moves, self._array)


class _Slabs:
    """In the place of a `StagedCopy`. The moves are in order, and have no target yet."""

    def __init__(self, threads: CopyThreads, moves: list[Move], dataset: Any) -> None:
        self._threads = threads
        self._moves = moves[::-1]
        self._dataset = dataset
        self._row = 0

    def start(self, done: Done, small: int) -> None:
        """The dataset is other people's code, so only the copy threads touch it."""
        self._threads.workers.submit(functools.partial(self._prepare, done))

    def _prepare(self, done: Done) -> None:
        try:
            copy, is_last = self._next_slab()
        except Exception as error:
            self._threads.progress.deliver(done, Trouble(None, error), None)
            return

        def go_on(trouble: Trouble | None, event: api.Event | None) -> None:
            if trouble is not None or is_last:
                done(trouble, event)
            elif self._threads.on_host.is_paused():
                done(Trouble(None, WithdrawnError("The runtime was closed during a read.")), None)
            else:
                self.start(done, 0)

        self._threads.progress.deliver(copy.start, go_on, -1)

    def _next_slab(self) -> tuple[StagedCopy, bool]:
        dataset, first = self._dataset, self._row
        rows, *rest = dataset.shape or (1,)
        row_bytes = math.prod(rest) * dataset.dtype.itemsize
        height = datasets.rows_together(dataset, datasets.chunks_of(dataset))
        self._row = end = min(first + max(_SLAB // (row_bytes * height), 1) * height, rows)
        slab, flat = packing.empty((end - first, *rest), packing.native(dataset.dtype))
        lo, hi, moves = first * row_bytes, end * row_bytes, []
        while self._moves and (move := self._moves[-1]).target_at < hi:
            size = min(move.size, hi - move.target_at)
            moves.append(Move(move.source, move.source_at, flat, move.target_at - lo, size))
            move.source_at, move.target_at, move.size = move.source_at + size, hi, move.size - size
            if not move.size:
                self._moves.pop()
        where, values = (slice(first, end), slab) if dataset.shape else ((), slab.reshape(()))
        save = functools.partial(dataset.__setitem__, where, values)
        return StagedCopy(self._threads, moves, save), end == rows
