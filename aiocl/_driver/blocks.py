"""Device memory, pinned host memory, and a pool for either."""

from __future__ import annotations

import contextlib
import itertools
import mmap
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from aiocl._driver import api
from aiocl._driver.release import last_release, leak

Bytes = NDArray[np.uint8]
T = TypeVar("T")

_PAGE = 4096
_MAP_FROM = 1 << 20
_MAX_SUB_BUFFERS = 32
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR


def size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar sizes share pooled blocks."""
    step = 1 << max(nbytes.bit_length() - 4, 8)
    return -(-nbytes // step) * step


def host_memory(nbytes: int) -> Bytes:
    """Memory that is aligned for any device. Unmapping a large piece lets go of the GIL."""
    if nbytes < _MAP_FROM or not hasattr(mmap, "MAP_PRIVATE"):
        alignment = _PAGE if nbytes >= _PAGE else 256
        padded = np.empty(nbytes + alignment, np.uint8)
        start = -padded.ctypes.data % alignment
        return padded[start : start + nbytes]
    try:
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(str(error)) from None
    with contextlib.suppress(OSError, AttributeError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


class Block:
    """One OpenCL buffer. Only a Block refers to it for long, so `release` is the last."""

    __slots__ = ("adopted", "host", "image", "image_is_current", "in_use", "mem", "size", "subs")

    def __init__(self, mem: api.Memory, size: int, host: Bytes | None = None) -> None:
        self.mem = mem
        self.size = size
        self.host = host  # The memory itself, where the driver uses it in place.
        self.adopted = False
        self.subs: dict[tuple[int, int], api.Memory] = {}
        self.in_use: dict[tuple[int, int], int] = {}
        self.image: api.Memory = None
        self.image_is_current = False

    def sub_buffer(self, lo: int, hi: int) -> api.Memory | None:
        """A buffer over `lo:hi`, or `None` if there cannot be one now. End its use with `done`."""
        if (lo, hi) not in self.subs:
            # NVIDIA crashes on releasing sub-buffers that overlap each other.
            doomed = (
                [] if self.host is not None else [s for s in self.subs if s[0] < hi and lo < s[1]]
            )
            if any(span in self.in_use for span in doomed):
                return None
            if len(self.subs) >= _MAX_SUB_BUFFERS:
                doomed += itertools.islice((s for s in self.subs if s not in self.in_use), 1)
            for span in doomed:
                self.subs.pop(span, None)  # Cheap: the parent keeps the memory.
            if self.host is None:
                self.subs[lo, hi] = self.mem.get_sub_region(lo, hi - lo)
            else:  # A second buffer over the same memory does the job, without PoCL's bugs.
                self.subs[lo, hi] = cl.Buffer(self.mem.context, _IN_PLACE, hostbuf=self.host[lo:hi])
        self.in_use[lo, hi] = self.in_use.get((lo, hi), 0) + 1
        return self.subs[lo, hi]

    def done(self, lo: int, hi: int) -> None:
        if (users := self.in_use.pop((lo, hi))) > 1:
            self.in_use[lo, hi] = users - 1

    def release(self) -> None:
        """Helper thread."""
        self.subs.clear()
        if self.image is not None:
            with last_release("MemObject", self.image.int_ptr):
                self.image = None
        if self.mem is not None:
            with last_release("MemObject", self.mem.int_ptr):
                self.mem = None
        self.host = None


def allocate(context: api.Context, size: int, in_place: bool) -> Block:
    if not in_place:
        return Block(cl.Buffer(context, cl.mem_flags.READ_WRITE, size), size)
    host = host_memory(size)
    return Block(cl.Buffer(context, _IN_PLACE, hostbuf=host), size, host)


def works_in_place(queue: api.Queue) -> bool:
    """Whether commands really act on the host's memory. A remote CPU's act on a copy."""
    block = allocate(queue.context, _PAGE, True)
    assert block.host is not None
    block.host[:] = 0
    cl.enqueue_fill_buffer(queue, block.mem, np.ones(1, np.uint8), 0, _PAGE).wait()
    return bool(block.host.all())


class Pinned:
    """Page-locked host memory. Make and release it in a helper thread.

    `queue` is of a scratch context: pinning stalls its own context, and the memory is just
    as fast from every other.
    """

    _mapping: Any = None

    def __init__(self, queue: api.Queue, size: int) -> None:
        self.size = size
        self._queue = queue
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        self._mem: api.Memory = cl.Buffer(queue.context, flags, size)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        mapped: Any = cl.enqueue_map_buffer(queue, self._mem, access, 0, (size,), np.dtype("u1"))[0]
        self.bytes: Bytes = mapped
        self._mapping = mapped.base

    def release(self) -> None:
        with last_release("MemObject", self._mem.int_ptr), contextlib.suppress(cl.Error):
            self._unmap()
            del self.bytes, self._mem
            self._queue.finish()

    def _unmap(self) -> None:
        """Left to pyopencl's destructor, a failed unmap would abort the process."""
        mapping, self._mapping = self._mapping, None
        try:
            if mapping is not None:
                mapping.release()
        except cl.Error:
            leak(mapping)

    __del__ = _unmap  # For an array that outlives its runtime.


class Pool(Generic[T]):
    """Idle memory by size class. Past the cap, whatever has been idle longest goes."""

    _MAX_COUNT = 4096

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.nbytes = 0
        self._by_key: dict[Hashable, dict[T, None]] = {}
        self._by_age: OrderedDict[T, tuple[Hashable, int]] = OrderedDict()

    def take(self, key: Hashable) -> T | None:
        shelf = self._by_key.get(key)
        if shelf is None:
            return None
        item, _ = shelf.popitem()  # The newest is the likeliest to be in a cache.
        if not shelf:
            del self._by_key[key]
        self.nbytes -= self._by_age.pop(item)[1]
        return item

    def give(self, key: Hashable, item: T, size: int) -> list[T]:
        """Keep `item`, and return what no longer fits."""
        if size > self.cap:
            return [item]
        self._by_key.setdefault(key, {})[item] = None
        self._by_age[item] = key, size
        self.nbytes += size
        surplus = []
        while self.nbytes > self.cap or len(self._by_age) > self._MAX_COUNT:
            oldest, (key, size) = self._by_age.popitem(last=False)
            del self._by_key[key][oldest]
            if not self._by_key[key]:
                del self._by_key[key]
            self.nbytes -= size
            surplus.append(oldest)
        return surplus

    def clear(self) -> list[T]:
        items = list(self._by_age)
        self._by_key.clear()
        self._by_age.clear()
        self.nbytes = 0
        return items
