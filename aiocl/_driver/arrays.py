"""The bridge to `pyopencl.array`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array
from pyopencl.tools import dtype_to_ctype

from aiocl._driver import api

__all__ = ["Array", "as_array", "ctype_of", "detach", "memory_of", "pending_events"]


def as_array(
    context: api.Context,
    queue: api.Queue,
    mem: api.Memory,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> Array:
    """Through pyopencl's private constructor: its checks of a shape take as long as a launch."""
    known: Any = {"_fast": True, "_size": math.prod(shape), "_context": context, "_queue": queue}
    return Array(None, shape, dtype, data=mem, strides=_strides(shape, dtype.itemsize), **known)


@functools.lru_cache(maxsize=256)
def _strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    lengths = [max(length, 1) for length in shape]
    return tuple(itemsize * math.prod(lengths[axis + 1 :]) for axis in range(len(shape)))


def ctype_of(dtype: np.dtype[Any]) -> str | None:
    """Its name in OpenCL C, as pyopencl has it, with the structs that a program has registered."""
    try:
        return {"?": "bool", "e": "half"}.get(dtype.char) or dtype_to_ctype(dtype)
    except ValueError:
        return None


def detach(array: Array) -> None:
    """Make an array let go of its memory. Any use of it raises from then on."""
    del array.base_data


def memory_of(array: Array) -> tuple[api.Memory, int] | None:
    """The OpenCL buffer under an array and its offset there; `None` for shared virtual memory.

    A sub-buffer counts as its parent, so that arrays over the same bytes are ordered.
    """
    if not isinstance(array.base_data, cl.MemoryObjectHolder):
        return None
    memory: Any = array.base_data
    parent = memory.associated_memobject
    return (memory, array.offset) if parent is None else (parent, memory.offset + array.offset)


def pending_events(array: Array) -> list[api.Event]:
    """Raw kernels record nothing in `array.events`, so a marker covers the array's queue."""
    return [*array.events, *([api.marker(array.queue)] if array.queue is not None else [])]
