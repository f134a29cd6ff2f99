"""Device memory and pinned host memory."""

from __future__ import annotations

import contextlib
import mmap
import sys
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from aiocl._driver import api
from aiocl._driver.release import last_release, leak

Bytes = NDArray[np.uint8]

_PAGE = 4096
_MAP_FROM = 1 << 20
_MAX_ALIASES = 64
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR


def size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that similar sizes share pooled blocks."""
    step = 256 if nbytes < 4096 else 1 << (nbytes.bit_length() - 4)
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
    """One OpenCL buffer. Only a Block refers to it for long, so `release` is the last.

    aiocl makes no sub-buffers: NVIDIA's lose writes, and both its and PoCL's crash on release.
    """

    __slots__ = (
        "_aliases",
        "adopted",
        "borrowed",
        "host",
        "image",
        "image_is_current",
        "lent",
        "lo",
        "mem",
        "nbytes",
        "size",
    )

    def __init__(
        self, mem: api.Memory, size: int, host: Bytes | None = None, adopted: bool = False
    ) -> None:
        self.mem = mem
        self.size = size
        self.lo, self.nbytes = 0, size  # The bytes of a buffer that it holds.
        self.host = host  # The memory itself, where the driver uses it in place.
        self.adopted = adopted
        self.borrowed = False  # Its host memory is a snapshot's, and cannot serve another buffer.
        self.image: api.Memory = None
        self.image_is_current = False
        self._aliases: dict[tuple[int, int], api.Memory] = {}
        self.lent: list[api.Memory] = []

    def alias(self, lo: int, hi: int) -> api.Memory:
        """A second buffer over `lo:hi` of memory that is used in place."""
        alias = self._aliases.get((lo, hi))
        if alias is None:
            if len(self._aliases) >= _MAX_ALIASES:  # A command keeps its own reference.
                del self._aliases[next(iter(self._aliases))]
            assert self.host is not None
            alias = cl.Buffer(self.mem.context, _IN_PLACE, hostbuf=self.host[lo:hi])
            self._aliases[lo, hi] = alias
        return alias

    def lend(self, mem: api.Memory) -> None:
        """Foreign code gets this buffer or an alias of it, and may keep it."""
        self._aliases = {span: alias for span, alias in self._aliases.items() if alias is not mem}
        if not any(lent is mem for lent in self.lent):
            self.has_escaped()
            self.lent.append(mem)

    def has_escaped(self) -> bool:
        """Whether foreign code still refers to this memory."""
        if self.lent:
            # A new object at the end shows how many references the counting itself adds.
            self.lent.append(object())
            *counts, own = [sys.getrefcount(mem) - (mem is self.mem) for mem in self.lent]
            self.lent = [m for m, count in zip(self.lent, counts, strict=False) if count > own]
        return bool(self.lent)

    def release(self) -> None:
        """Helper thread."""
        self._aliases.clear()
        self.lent.clear()
        if self.image is not None:
            with last_release("MemObject", self.image.int_ptr):
                self.image = None
        if self.mem is not None:
            with last_release("MemObject", self.mem.int_ptr):
                self.mem = None
        self.host = None


def allocate(context: Any, size: int, in_place: bool) -> Block:
    if not in_place:
        return Block(cl.Buffer(context, cl.mem_flags.READ_WRITE, size), size)
    host = host_memory(size)
    return Block(cl.Buffer(context, _IN_PLACE, hostbuf=host), size, host)


def over(context: Any, host: Bytes) -> Block:
    """A block that uses this memory in place."""
    block = Block(cl.Buffer(context, _IN_PLACE, hostbuf=host), host.size, host)
    block.borrowed = True
    return block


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
