"""A pool of ordinary host memory, since fresh pages are slow to fill."""

from __future__ import annotations

import functools
from collections.abc import Callable

from aiocl._core.sweeper import Sweeper
from aiocl._driver.blocks import Bytes, host_memory, size_class
from aiocl._memory.pinned import Job, lease
from aiocl._memory.pool import Pool


class HostBlock:
    __slots__ = ("bytes",)

    def __init__(self, nbytes: int) -> None:
        self.bytes = host_memory(nbytes)


class HostPool:
    def __init__(
        self,
        cap: int,
        sweeper: Sweeper,
        post: Callable[[Job], None],
        janitor: Callable[[Job], None],
    ) -> None:
        """`post` runs a job under the engine's lock, and `janitor` in a helper thread."""
        self._pool: Pool[HostBlock] = Pool(cap, sweeper, self._free)
        self._post = post
        self._janitor = janitor

    def take(self, nbytes: int) -> HostBlock:
        return self._pool.take(nbytes) or HostBlock(nbytes)

    def give(self, block: HostBlock) -> None:
        self._free(self._pool.give(block.bytes.size, block, block.bytes.size))

    def lend(self, nbytes: int) -> Bytes:
        """An array that gives its memory back when it is dropped."""
        block = self.take(size_class(nbytes))
        give = functools.partial(self.give, block)
        return lease(block.bytes[:nbytes], functools.partial(self._post, give))

    def trim(self, nbytes: int) -> None:
        self._free(self._pool.trim(nbytes))

    def close(self) -> None:
        self._pool.clear()

    def _free(self, surplus: list[HostBlock]) -> None:
        if surplus:
            self._janitor(surplus.clear)  # Unmapping takes a while.
