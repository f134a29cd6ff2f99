"""How a runtime shares out the host's memory by default.

Half is for the devices that have no memory of their own, a quarter for evicted data, and an eighth
for the pools. The rest is the program's. Evicted data gets what such devices leave, up to a half.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path

from aiocl._driver import api
from aiocl._driver.quirks import uses_host_memory

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


class Budget:
    def __init__(
        self,
        devices: list[api.Hardware],
        host_limit: int | None,
        memory_limit: int | None,
        spill_limit: int | None,
    ) -> None:
        """A limit that is given stands as it is."""
        self.size = size = min(_host_size(), host_limit or 1 << 63)
        on_host = [device for device in devices if uses_host_memory(device)]
        self._memory_limit, self._share = memory_limit, size // 2 // max(len(on_host), 1)
        left = size * 3 // 4 - sum(map(self.limit_of, on_host))
        self.spill = min(max(left, size // 8), size // 2) if spill_limit is None else spill_limit
        self.pinned_pool = min(1 << 30, size // 16)
        self.small_pool = min(256 << 20, size // 32)  # Each, for snapshots and bounce buffers.

    def limit_of(self, device: api.Hardware) -> int:
        size: int = device.global_mem_size
        return min(size, self._memory_limit or (self._share if uses_host_memory(device) else size))


def _host_size() -> int:
    """The memory of this machine, or of the tightest control group round this process."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX: its size, and then the total.
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            for path in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):  # It is missing, or says "max".
                    sizes.append(int((_GROUPS / path).read_text()))
    return min(sizes)
