"""The bridge to `pyopencl.array`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from aiocl._driver import api

__all__ = ["Array", "as_array", "memory_of", "pending_events"]


def as_array(
    queue: api.Queue, mem: api.Memory, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> Array:
    return Array(queue, shape, dtype, data=mem)


def memory_of(array: Array) -> api.Memory:
    """The OpenCL buffer under an array, or `None` if it uses shared virtual memory."""
    return array.base_data if isinstance(array.base_data, cl.MemoryObjectHolder) else None


def pending_events(array: Array) -> list[api.Event]:
    """Raw kernels record nothing in `array.events`, so a marker covers the array's queue."""
    return [*array.events, *([api.marker(array.queue)] if array.queue is not None else [])]
