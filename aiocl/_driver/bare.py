"""Kernels that keep their arguments, and launches without an event, through ctypes.

pyopencl has neither: each of its launches makes an event, which on NVIDIA is a fifth of the cost,
and it takes a third of a millisecond to make a kernel object. These calls keep the GIL, as its
own do.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from aiocl._driver import api
from aiocl._driver.gil import call, check, library

Size = tuple[int, ...]
_Pointer = ctypes.c_void_p
_Size = ctypes.c_size_t

Arguments = tuple[Any, ...]  # Of clEnqueueNDRangeKernel.


class Kernel:
    """Another object for a kernel of a program, which it keeps from being released."""

    pointer = 0

    def __init__(self, original: api.RawKernel) -> None:
        program, code = _Pointer(), ctypes.c_int()
        what = int(cl.kernel_info.PROGRAM), _Size(ctypes.sizeof(program)), ctypes.byref(program)
        call("clGetKernelInfo", _Pointer(original.int_ptr), *what, None)
        create = library().clCreateKernel
        create.restype = _Pointer
        self._release = library().clReleaseKernel
        self._count: int = original.num_args
        self.pointer = create(program, original.function_name.encode(), ctypes.byref(code)) or 0
        check("clCreateKernel", code.value)

    def bind(self, values: Sequence[Any]) -> None:
        """Each is bytes, None, a number of bytes of local memory, or a pyopencl object, which the
        caller keeps alive. A parameter beyond them is the one that pads an empty signature."""
        for index, value in enumerate([*values, bytes(4)][: self._count]):
            if not isinstance(value, int | bytes):
                value = bytes(_Pointer(None if value is None else value.int_ptr))
            size, data = (value, None) if isinstance(value, int) else (len(value), value)
            call("clSetKernelArg", _Pointer(self.pointer), index, _Size(size), data)

    def __del__(self) -> None:
        if self.pointer:
            self._release(_Pointer(self.pointer))


class Queue:
    """Stands for a queue in prepared launches, so that they outlast a change of queues."""

    def __init__(self) -> None:
        self.handle = _Pointer()

    def prepare(
        self, kernel: Kernel, work: Size, group: Size | None, offset: Size | None
    ) -> Arguments:
        """In forms that ctypes need not convert again at each call."""
        sizes = (at and ctypes.byref((_Size * len(at))(*at)) for at in (offset, work, group))
        return self.handle, _Pointer.from_param(kernel.pointer), len(work), *sizes, 0, None, None


def launch(queue: api.Queue, stand_in: Queue, launches: Sequence[Arguments]) -> None:
    """Enqueue them in order, with no events. If the driver refuses one, those before it stay."""
    stand_in.handle.value = queue.int_ptr
    enqueue = library().clEnqueueNDRangeKernel
    for arguments in launches:
        if code := enqueue(*arguments):
            check("clEnqueueNDRangeKernel", code)


def launch_with_event(queue: api.Queue, arguments: Arguments) -> api.Event:
    event = _Pointer()
    call("clEnqueueNDRangeKernel", _Pointer(queue.int_ptr), *arguments[1:-1], ctypes.byref(event))
    return cl.Event.from_int_ptr(event.value or 0, retain=False)
