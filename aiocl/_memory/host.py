"""Ordinary host memory: how much there is, and a pool, since fresh pages are slow to fill."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

from aiocl._driver.blocks import Bytes, host_memory, size_class
from aiocl._memory.pinned import Job, lease
from aiocl._memory.pool import Pool

POOL_CAP = 256 << 20
_GUESS = 16 << 30  # For Windows, where Python cannot ask.
_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def host_size() -> int:
    """The memory of this machine, or of the tightest control group round this process."""
    if not hasattr(os, "sysconf"):
        return _GUESS
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for path in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):  # It is missing, or says "max".
                    sizes.append(int((_GROUPS / path).read_text()))
    return min(sizes)


class HostBlock:
    __slots__ = ("bytes",)

    def __init__(self, nbytes: int) -> None:
        self.bytes = host_memory(nbytes)


class HostPool:
    def __init__(self, post: Callable[[Job], None], janitor: Callable[[Job], None]) -> None:
        """`post` runs a job under the engine's lock, and `janitor` in a helper thread."""
        self._pool: Pool[HostBlock] = Pool(POOL_CAP)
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
