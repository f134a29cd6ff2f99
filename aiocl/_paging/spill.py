"""The host memory that evicted data is written back to.

A GPU copies pinned memory several times as fast, but pinning is slower than any copy. So a spill
that finds none in the pool is ordinary memory, and a helper thread pins some for the next one.

A driver may count pinned memory against the device's own. So it is used only within what
`memory_limit` leaves of the device, and no more once a driver has refused.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable

from aiocl._driver import api
from aiocl._driver.blocks import Bytes
from aiocl._memory.host import HostBlock, HostPool
from aiocl._memory.pinned import Job, PinnedMemory

LARGEST = 32 << 20  # Of one spill, so that a buffer that comes back frees the store as it goes.
_PINNED_FROM = 1 << 20
_MOST_PINNED = 2 << 30  # The system cannot page it out.
_MOST_ORDERS = 32


class Spill:
    """Room for the bytes `lo:hi` of one device's replica. It is freed when nothing holds it."""

    __slots__ = ("block", "bytes", "held", "hi", "lo")

    def __init__(self, lo: int, hi: int, memory: Bytes, block: HostBlock | None) -> None:
        self.lo = lo
        self.hi = hi
        self.bytes = memory
        self.block = block  # None for pinned memory, which returns to its pool when it is dropped.
        self.held = 0  # The bytes whose home it is, and those on their way to it.


class SpillStore:
    def __init__(
        self,
        limit: int,
        pool: HostPool,
        pinned: PinnedMemory,
        in_thread: Callable[[Job], None],
        post: Callable[[Job], None],
    ) -> None:
        self.limit = limit
        self.used = 0
        self.frees = 0
        self._pool = pool
        self._pinned = pinned
        self._in_thread = in_thread
        self._post = post
        self._pinned_bytes = 0
        self._most_pinned = _MOST_PINNED
        self._orders: deque[int] = deque()  # The first is being pinned.

    @property
    def room(self) -> int:
        return self.limit - self.used

    def take(self, ranges: list[tuple[int, int]], headroom: int) -> list[Spill] | None:
        """Spills that cover all these ranges, or `None` if the store or the host is too full.

        `headroom` is the device memory that pinning may cost.
        """
        if sum(hi - lo for lo, hi in ranges) > self.room:
            return None
        spills: list[Spill] = []
        try:
            for start, end in ranges:
                for lo in range(start, end, LARGEST):
                    spills.append(self._take_one(lo, min(lo + LARGEST, end), headroom))
        except MemoryError:
            for spill in spills:
                self._free(spill)
            return None
        self._pool.trim(self.room)
        return spills

    def _take_one(self, lo: int, hi: int, headroom: int) -> Spill:
        nbytes, most = hi - lo, min(self._most_pinned, headroom // 2)
        wanted = _PINNED_FROM <= nbytes <= most - self._pinned_bytes
        if wanted and (memory := self._pinned.reuse(nbytes)) is not None:
            self._pinned_bytes += nbytes
            self.used += nbytes
            return Spill(lo, hi, memory, None)
        block = self._pool.take(nbytes)
        self.used += nbytes
        room = min(self.room, most - self._pinned_bytes) - sum(self._orders)
        if wanted and len(self._orders) < _MOST_ORDERS and nbytes <= room:
            self._orders.append(nbytes)
            if len(self._orders) == 1:
                self._in_thread(functools.partial(self._pin, nbytes))
        return Spill(lo, hi, block.bytes, block)

    def _pin(self, nbytes: int) -> None:
        """Helper thread. The array is dropped at once, and so goes to the pool."""
        with contextlib.suppress(api.Error, MemoryError):
            self._pinned.make(nbytes)
        self._post(self._pin_the_next)

    def _pin_the_next(self) -> None:
        self._orders.popleft()
        self._keep_no_pinned()
        if self._orders:
            self._in_thread(functools.partial(self._pin, self._orders[0]))

    def stop_pinning(self) -> None:
        """Give back all the pinned memory that is idle."""
        self._most_pinned = 0
        while len(self._orders) > 1:
            self._orders.pop()
        self._pinned.drain()

    def give(self, spill: Spill) -> None:
        self.frees += 1
        self._free(spill)

    def _free(self, spill: Spill) -> None:
        self.used -= spill.hi - spill.lo
        if spill.block is None:
            self._pinned_bytes -= spill.hi - spill.lo
        else:
            self._pool.give(spill.block)
        del spill.block, spill.bytes
        self._keep_no_pinned()

    def _keep_no_pinned(self) -> None:
        if not self._most_pinned:
            self._post(self._pinned.drain)  # What was just dropped has posted its return.

    def rest(self) -> None:
        self._most_pinned = _MOST_PINNED
        self._pool.trim(0)

    def close(self) -> None:
        self._pool.close()
