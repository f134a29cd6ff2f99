"""The calls of `api` that give up the GIL, made so that they keep it.

Beside pure Python, a thread that gives up the GIL waits 5 ms to get it back. These are only for
calls that cannot block: a wait for a complete event, and copies where `Quirks.prompt_copies`
holds. Unlike pyopencl's, their events do not keep the host array alive.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import pyopencl as cl
from numpy.typing import NDArray
from pyopencl import _cl

from aiocl._driver import api
from aiocl._driver.loader import LOADER

_Pointer = ctypes.c_void_p
_Size = ctypes.c_size_t
_raw: Any = _cl


@functools.cache
def library() -> ctypes.PyDLL:
    return ctypes.PyDLL(LOADER)


def call(name: str, *args: object) -> None:
    check(name, getattr(library(), name)(*args))


def check(name: str, code: int) -> None:
    if code:
        raise cl.RuntimeError(_raw._ErrorRecord(msg="", code=code, routine=name))


def _copy(
    name: str, queue: api.Queue, memory: api.Memory, host: NDArray[Any], offset: int, *_: object
) -> api.Event:
    event, address = _Pointer(), _Pointer(host.__array_interface__["data"][0])
    where = _Pointer(queue.int_ptr), _Pointer(memory.int_ptr), 0, _Size(offset)
    call(name, *where, _Size(host.nbytes), address, 0, None, ctypes.byref(event))
    return cl.Event.from_int_ptr(event.value or 0, retain=False)


def _wait(event: api.Event) -> None:
    call("clWaitForEvents", 1, ctypes.byref(_Pointer(event.int_ptr)))


def _copy_in_pyopencl(
    name: str, queue: api.Queue, memory: api.Memory, host: NDArray[Any], offset: int, *_: object
) -> api.Event:
    copy = api.write if name == "clEnqueueWriteBuffer" else api.read
    return copy(queue, memory, host, offset, None, False)


write = functools.partial(_copy if LOADER else _copy_in_pyopencl, "clEnqueueWriteBuffer")
read = functools.partial(_copy if LOADER else _copy_in_pyopencl, "clEnqueueReadBuffer")
wait = _wait if LOADER else api.wait
