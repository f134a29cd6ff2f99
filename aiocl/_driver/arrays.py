"""The bridge to `pyopencl.array`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import Buffer as Memory
from pyopencl.array import Array, to_device
from pyopencl.tools import DtypedArgument, OtherArg, VectorArg, dtype_to_ctype

from aiocl._driver import api

__all__ = ["Array", "Memory"]


def as_array(
    context: api.Context,
    queue: api.Queue | None,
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


def declaration_of(argument: object) -> str | None:
    """For one of a list of arguments, as pyopencl's generators take them."""
    if isinstance(argument, DtypedArgument):
        ctype = "uchar" if argument.dtype.kind == "b" else ctype_of(argument.dtype)
        return ctype and f"{ctype} {'*' * isinstance(argument, VectorArg)}{argument.name}"
    if isinstance(argument, OtherArg):
        return argument.declarator()
    return argument if isinstance(argument, str) else None


def to_pyopencl(own: api.Queue, source: Array, queue: api.Queue) -> Array:
    """A new array with `queue`. Its data is there once `own` has finished."""
    if queue.context != own.context:
        return to_device(queue, source.get())
    target = Array(queue, source.shape, source.dtype)
    if source.size:
        api.copy(own, source.data, target.data, source.nbytes, 0, 0)
    return target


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
