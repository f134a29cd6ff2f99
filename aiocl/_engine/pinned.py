"""Pinned host memory: the copy threads' slabs, and the arrays of `rt.pinned`."""

from __future__ import annotations

import logging
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aiocl._driver import api, blocks
from aiocl._driver.blocks import Bytes, Pinned, Pool

if TYPE_CHECKING:
    from aiocl._engine.core import Engine

SLAB = 8 << 20
LANDING = 64 << 10
_POOL_CAP = 1 << 30

_log = logging.getLogger("aiocl")


class _Lease:
    """The base of a pinned array and so of all its views. It outlives the runtime if need be."""

    def __init__(self, owner: PinnedMemory, pinned: Pinned, nbytes: int) -> None:
        self._owner = owner
        self._pinned = pinned
        self.__array_interface__ = {**pinned.bytes.__array_interface__, "shape": (nbytes,)}

    def __del__(self) -> None:
        self._owner.engine.mailbox.post(self._owner.give, self._pinned)


def is_pinned(array: NDArray[Any]) -> bool:
    base: object = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return type(base) is _Lease


class PinnedMemory:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.queue: api.Queue | None = None  # Of a scratch context; None if no device gains.
        self._pool: Pool[Pinned] = Pool(_POOL_CAP)
        self._own: list[Pinned] = []
        self._free_slabs: list[Bytes] | None = None
        self._local = threading.local()
        self._lock = threading.Lock()

    async def take(self, nbytes: int) -> Bytes:
        engine, queue = self.engine, self.queue
        if queue is None or not nbytes:
            await engine.checkpoint()
            return blocks.host_memory(nbytes)
        size = blocks.size_class(nbytes)
        if (pinned := self._pool.take(size)) is not None:
            array = np.asarray(_Lease(self, pinned, nbytes))
            await engine.checkpoint()
            return array
        return await engine.offload(
            engine.builders, lambda: np.asarray(_Lease(self, Pinned(queue, size), nbytes))
        )

    def give(self, pinned: Pinned) -> None:
        for surplus in self._pool.give(pinned.size, pinned, pinned.size):
            self.engine.janitor.submit(surplus.release)

    def slab(self) -> Bytes:
        """Copy thread. Its own slab."""
        slab: Bytes | None = getattr(self._local, "slab", None)
        if slab is None:
            # One allocation for all threads: with several at once, one would wait for the
            # driver's lock while it holds the GIL.
            with self._lock:
                if self._free_slabs is None:
                    self._free_slabs = self._pieces(self.engine.copiers.count, SLAB)
                self._local.slab = slab = self._free_slabs.pop()
        return slab

    def landings(self, count: int) -> list[Bytes]:
        """Set-up thread. Room for small reads, which take NVIDIA thrice as long unpinned."""
        return self._pieces(count, LANDING)

    def _pieces(self, count: int, size: int) -> list[Bytes]:
        if self.queue is not None:
            try:
                self._own.append(Pinned(self.queue, count * size))
                return list(self._own[-1].bytes.reshape(count, size))
            except api.Error as error:
                _log.warning("No pinned memory, so transfers will be slow: %s", error)
        return list(blocks.host_memory(count * size).reshape(count, size))

    def release(self) -> None:
        """Helper thread, once the copy threads are gone."""
        self._free_slabs = None
        for pinned in self._pool.clear() + self._own:
            pinned.release()
        self._own.clear()
        self.queue = None
