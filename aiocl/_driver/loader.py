"""The OpenCL loader that pyopencl links, for the few calls that go through ctypes."""

from __future__ import annotations

import ctypes
import sys
from pathlib import Path

from pyopencl import _cl


def _path() -> str | None:
    module = Path(_cl.__file__)
    # Elsewhere than on Windows, a look-up in a library also searches those that it links.
    path: Path | str = module
    if sys.platform == "win32":  # A wheel brings its own, under another name.
        path = next(module.parent.with_name("pyopencl.libs").glob("opencl*.dll"), "OpenCL.dll")
    try:
        return str(path) if hasattr(ctypes.CDLL(str(path)), "clFinish") else None
    except OSError:
        return None


# Without it, aiocl makes pyopencl's own calls, which cost a little more.
LOADER = _path()
