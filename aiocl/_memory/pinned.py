"""Pinned host memory: the copy threads' slabs, and the arrays of `rt.pinned`."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocl._core.sweeper import Sweeper
from aiocl._driver import api, blocks
from aiocl._driver.blocks import Bytes, Pinned
from aiocl._memory.pool import PINNED_PATIENCE, Pool

SLAB = 8 << 20

_log = logging.getLogger("aiocl")

Job = Callable[[], None]


class _Lease:
    """The base of a pinned array, and so of all its views."""

    def __init__(self, memory: Bytes, on_end: Job | None) -> None:
        self.__array_interface__ = memory.__array_interface__
        self._on_end = on_end

    def __del__(self) -> None:
        if self._on_end is not None:
            self._on_end()


def lease(memory: Bytes, on_end: Job | None = None) -> Bytes:
    """An array over pinned memory that does not keep it alive. `on_end` may, and is called in
    any thread when the array and its views are gone."""
    return np.asarray(_Lease(memory, on_end))


def is_pinned(array: NDArray[Any]) -> bool:
    base: object = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return type(base) is _Lease


class PinnedMemory:
    def __init__(
        self,
        slabs: int,
        cap: int,
        sweeper: Sweeper,
        post: Callable[[Job], None],
        janitor: Callable[[Job], None],
    ) -> None:
        """`post` runs a job under the engine's lock, and `janitor` in a helper thread."""
        self.queue: api.Queue | None = None  # Of a scratch context, if a device gains from pinning.
        self._slab_count = slabs
        self._post = post
        self._janitor = janitor
        self._pool: Pool[Pinned] = Pool(cap, sweeper, self._free, PINNED_PATIENCE)
        self._own: set[Pinned] = set()
        self._free_slabs: list[Bytes] | None = None
        self._local = threading.local()
        # With several allocations at once, one would wait for the driver while it holds the GIL.
        self._pinning = threading.RLock()

    def reuse(self, nbytes: int) -> Bytes | None:
        """An array for the user, if that needs no call to the driver."""
        if self.queue is None or not nbytes:
            return blocks.host_memory(nbytes)
        pinned = self._pool.take(blocks.size_class(nbytes))
        return None if pinned is None else self._hand_out(pinned, nbytes)

    def make(self, nbytes: int) -> Bytes:
        """Helper thread. A new array for the user. It may outlive the runtime."""
        assert self.queue is not None
        with self._pinning:
            return self._hand_out(Pinned(self.queue, blocks.size_class(nbytes)), nbytes)

    def _hand_out(self, pinned: Pinned, nbytes: int) -> Bytes:
        give = functools.partial(self._give, pinned)
        return lease(pinned.bytes[:nbytes], functools.partial(self._post, give))

    def _give(self, pinned: Pinned) -> None:
        self._free(self._pool.give(pinned.size, pinned, pinned.size))

    def drain(self) -> None:
        self._free(self._pool.trim(0))

    def _free(self, surplus: list[Pinned]) -> None:
        for pinned in surplus:
            self._janitor(pinned.release)

    def slab(self) -> Bytes:
        """Copy thread. Its own slab."""
        slab: Bytes | None = getattr(self._local, "slab", None)
        if slab is None:
            with self._pinning:
                if self._free_slabs is None:
                    memory, _ = self.for_the_runtime(self._slab_count * SLAB)
                    self._free_slabs = list(memory.reshape(-1, SLAB))
                self._local.slab = slab = self._free_slabs.pop()
        return slab

    def for_the_runtime(self, nbytes: int) -> tuple[Bytes, Job]:
        """Helper thread. Memory that lasts until closing, or until a helper thread runs the job."""
        if self.queue is not None:
            try:
                with self._pinning:
                    pinned = Pinned(self.queue, nbytes)
            except api.Error as error:
                _log.warning("No pinned memory, so transfers will be slow: %s", error)
            else:
                self._own.add(pinned)
                return lease(pinned.bytes), functools.partial(self._release, pinned)
        return blocks.host_memory(nbytes), lambda: None

    def _release(self, pinned: Pinned) -> None:
        self._own.discard(pinned)
        pinned.release()

    def close(self) -> None:
        """Once the helper threads are gone."""
        self._free_slabs = None
        for pinned in [*self._pool.clear(), *self._own]:
            self._release(pinned)
        self.queue = None
