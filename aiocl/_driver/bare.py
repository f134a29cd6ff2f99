"""Kernels that keep their arguments, and launches without an event, through ctypes.

pyopencl has neither: each of its launches makes an event, which on NVIDIA is a fifth of the cost,
and it is slow to make a kernel object. These calls keep the GIL, as its own do. Without the loader,
they are its own.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from aiocl._driver import api
from aiocl._driver.gil import call, check, library
from aiocl._driver.loader import LOADER

Size = tuple[int, ...]
_Pointer = ctypes.c_void_p
_Size = ctypes.c_size_t

Arguments = tuple[Any, ...]  # Of clEnqueueNDRangeKernel.


class KernelObject:
    """Another object for a kernel of a program, which it keeps from being released."""

    pointer = 0
    plain: api.RawKernel  # Without the loader.

    def __init__(self, original: api.RawKernel) -> None:
        if not LOADER:
            self.plain = cl.Kernel(original.program, original.function_name)
            return
        program, code = _Pointer(), ctypes.c_int()
        what = int(cl.kernel_info.PROGRAM), _Size(ctypes.sizeof(program)), ctypes.byref(program)
        call("clGetKernelInfo", _Pointer(original.int_ptr), *what, None)
        create = library().clCreateKernel
        create.restype = _Pointer
        self._release = library().clReleaseKernel
        self.pointer = create(program, original.function_name.encode(), ctypes.byref(code)) or 0
        check("clCreateKernel", code.value)

    def __del__(self) -> None:
        if self.pointer:
            self._release(_Pointer(self.pointer))


# These three are as in `api`, so that one binder serves both kinds of kernel.


def set_bytes(kernel: KernelObject, index: int, value: bytes) -> None:
    if LOADER:
        call("clSetKernelArg", _Pointer(kernel.pointer), index, _Size(len(value)), value)
    else:
        api.set_bytes(kernel.plain, index, value)


def set_null(kernel: KernelObject, index: int) -> None:
    set_bytes(kernel, index, bytes(_Pointer()))


def set_object(kernel: KernelObject, index: int, value: Any) -> None:
    if not LOADER:
        api.set_object(kernel.plain, index, value)
    elif isinstance(value, api.LocalMemory):
        call("clSetKernelArg", _Pointer(kernel.pointer), index, _Size(value.size), None)
    else:
        set_bytes(kernel, index, bytes(_Pointer(value.int_ptr)))


class Queue:
    """Stands for a queue in prepared launches, so that they outlast a change of queues."""

    def __init__(self) -> None:
        self.handle = _Pointer()

    def prepare(
        self, kernel: KernelObject, work: Size, group: Size | None, offset: Size | None
    ) -> Arguments:
        """In forms that ctypes need not convert again at each call."""
        if not LOADER:
            return kernel, work, group, offset
        sizes = (at and ctypes.byref((_Size * len(at))(*at)) for at in (offset, work, group))
        return self.handle, _Pointer.from_param(kernel.pointer), len(work), *sizes, 0, None, None


def launch(queue: api.Queue, stand_in: Queue, launches: Sequence[Arguments]) -> None:
    """Enqueue them in order, with no events. If the driver refuses one, those before it stay."""
    if not LOADER:
        for arguments in launches:
            launch_with_event(queue, arguments)
        return
    stand_in.handle.value = queue.int_ptr
    enqueue = library().clEnqueueNDRangeKernel
    for arguments in launches:
        if code := enqueue(*arguments):
            check("clEnqueueNDRangeKernel", code)


def launch_with_event(queue: api.Queue, arguments: Arguments) -> api.Event:
    if not LOADER:
        return api.launch(queue, arguments[0].plain, *arguments[1:])
    event = _Pointer()
    call("clEnqueueNDRangeKernel", _Pointer(queue.int_ptr), *arguments[1:-1], ctypes.byref(event))
    return cl.Event.from_int_ptr(event.value or 0, retain=False)
