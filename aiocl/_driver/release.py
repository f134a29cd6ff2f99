"""Releasing OpenCL objects without holding the GIL.

pyopencl keeps the GIL in every release, and freeing a large buffer, a program or a context
takes tens of milliseconds. So a helper thread takes a reference of its own through ctypes,
lets pyopencl drop its one, and makes the last release itself; ctypes lets go of the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from aiocl._driver.loader import LOADER


@functools.cache
def _function(name: str) -> Any:
    function = ctypes.CDLL(LOADER)[name]
    function.argtypes = [ctypes.c_void_p]
    return function


@contextlib.contextmanager
def last_release(kind: str, pointer: int) -> Iterator[None]:
    """Drop the pyopencl object inside this block. `kind` is as in `clRelease<kind>`."""
    retained = LOADER is not None and _function(f"clRetain{kind}")(pointer) == 0
    try:
        yield
    finally:
        if retained:
            _function(f"clRelease{kind}")(pointer)


def leak(thing: object) -> None:
    """Keep `thing` from ever being finalised, where a call into the driver would hang."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
