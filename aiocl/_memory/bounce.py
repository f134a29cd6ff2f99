"""Pooled pinned memory for bounce buffers and snapshots.

A GPU's queue only ever gets pinned memory: a copy of ordinary memory is slower, and may block.
Pinning takes milliseconds, so it is done in chunks, in a helper thread, and a request that finds
nothing free is refused rather than made to wait. Each chunk is cut into equal pieces, whose size
is a power of two, and is cut anew for another size when all of them are free.
"""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Callable

from aiocl._core.sweeper import Sweeper
from aiocl._driver.blocks import Bytes
from aiocl._memory.pinned import Job, PinnedMemory, lease
from aiocl._memory.pool import PINNED_PATIENCE

_SMALLEST = 64 << 10
_CHUNK = 4 << 20
_KEPT_CHUNKS = 2  # From the start, and however idle.


class _Chunk:
    def __init__(self, memory: Bytes, release: Job) -> None:
        self.memory = memory
        self.release = release
        self.piece_size = 0
        self.taken = 0
        self.idle_rounds = 0


class Piece:
    __slots__ = ("bytes", "chunk", "view")

    def __init__(self, chunk: _Chunk, memory: Bytes) -> None:
        self.chunk = chunk
        self.bytes = memory
        self.view = memory.data  # Unlike NumPy's, its copies keep the GIL.


class BouncePool:
    def __init__(
        self, cap: int, sweeper: Sweeper, pinned: PinnedMemory, in_thread: Callable[[Job], None]
    ) -> None:
        self._cap = cap
        self._sweeper = sweeper
        sweeper.pools.append(self._sweep)
        self._pinned = pinned
        self._in_thread = in_thread
        self._chunks: list[_Chunk] = []
        self._free: defaultdict[int, list[Piece]] = defaultdict(list)
        self._size = 0  # Of the chunks, including one that is on order.
        self._ordered = False
        self._in_snapshots = 0
        # Other threads leave these, and `take` picks them up.
        self._delivered: deque[_Chunk | None] = deque()
        self._returned: deque[Piece] = deque()

    def warm_up(self) -> None:
        """Set-up thread. Have enough for a program's first small transfers."""
        self._chunks += [_Chunk(*self._pinned.for_the_runtime(_CHUNK)) for _ in range(_KEPT_CHUNKS)]
        self._size += _KEPT_CHUNKS * _CHUNK

    def take(self, nbytes: int) -> Piece | None:
        size = _SMALLEST if nbytes <= _SMALLEST else 1 << (nbytes - 1).bit_length()
        free = self._free[size]
        if not free:
            self._refill(size)
            if not free:
                return None
        piece = free.pop()
        piece.chunk.taken += 1
        piece.chunk.idle_rounds = 0
        return piece

    def give(self, piece: Piece) -> None:
        piece.chunk.taken -= 1
        self._free[piece.chunk.piece_size].append(piece)

    def take_for_snapshot(self, nbytes: int) -> Bytes | None:
        """An array that gives its memory back when it is dropped."""
        self._collect()
        # Snapshots may live long, and must leave room for transfers.
        if nbytes > min(self._cap // 4, self._cap * 3 // 4 - self._in_snapshots):
            return None
        if (piece := self.take(nbytes)) is None:
            return None
        self._in_snapshots += piece.bytes.size
        return lease(piece.bytes[:nbytes], functools.partial(self._returned.append, piece))

    def close(self) -> None:
        for kept in (self._chunks, self._free, self._delivered, self._returned):
            kept.clear()

    def _collect(self) -> None:
        while self._returned:
            piece = self._returned.popleft()
            self._in_snapshots -= piece.bytes.size
            self.give(piece)
        while self._delivered:
            self._ordered = False
            if (chunk := self._delivered.popleft()) is not None:
                self._chunks.append(chunk)

    def _refill(self, size: int) -> None:
        self._collect()
        if self._free[size]:
            return
        wanted = max(size, _CHUNK)
        idle = [chunk for chunk in self._chunks if not chunk.taken]
        fitting = [chunk for chunk in idle if chunk.memory.size == wanted]
        # One that was never cut comes first. Two sizes in turn would otherwise fight over a chunk.
        chunk = min(fitting, key=lambda chunk: chunk.piece_size, default=None)
        if chunk is not None:
            idle.remove(chunk)
            was_cut = chunk.piece_size
            self._forget_pieces(chunk)
            chunk.piece_size = size
            self._free[size] += [Piece(chunk, row) for row in chunk.memory.reshape(-1, size)]
            if not was_cut or self._size + wanted > self._cap:
                return
        if not self._ordered:
            self._order(wanted, idle)

    def _order(self, nbytes: int, idle: list[_Chunk]) -> None:
        if self._size - sum(chunk.memory.size for chunk in idle) + nbytes > self._cap:
            return
        while self._size + nbytes > self._cap:
            self._release(idle.pop())
        self._sweeper.wake()
        self._ordered = True
        self._size += nbytes
        self._in_thread(functools.partial(self._pin, nbytes))

    def _release(self, chunk: _Chunk) -> None:
        self._forget_pieces(chunk)
        self._chunks.remove(chunk)
        self._size -= chunk.memory.size
        self._in_thread(chunk.release)

    def _sweep(self) -> bool:
        self._collect()
        for chunk in self._chunks[_KEPT_CHUNKS:]:
            chunk.idle_rounds += not chunk.taken
            if chunk.idle_rounds > PINNED_PATIENCE:
                self._release(chunk)
        return self._ordered or len(self._chunks) > _KEPT_CHUNKS

    def _pin(self, nbytes: int) -> None:
        """Helper thread."""
        chunk = None
        with contextlib.suppress(MemoryError):  # Its size stays counted, so the pool stops asking.
            chunk = _Chunk(*self._pinned.for_the_runtime(nbytes))
        self._delivered.append(chunk)

    def _forget_pieces(self, chunk: _Chunk) -> None:
        free = self._free[chunk.piece_size]
        free[:] = [piece for piece in free if piece.chunk is not chunk]
