"""The exceptions and the warning that aiocl raises. All of them survive pickling."""

from __future__ import annotations

import contextlib
import sys
import traceback
import warnings
from typing import Any, TypeVar

E = TypeVar("E", bound=BaseException)


class Error(Exception):
    """The base of aiocl's errors. Misuse raises `TypeError` or `ValueError` instead."""


class NoDeviceError(Error):
    """No usable OpenCL device matches, or every device has been lost."""


class BuildError(Error):
    """A program did not compile.

    Attributes:
        log: The compiler's output, with your file names and line numbers.
    """

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log


class DeviceError(Error):
    """The driver refused a command, or the command failed on the device.

    Attributes:
        device: The `Device` where it happened. `None` for a foreign event, and after pickling.
        code: The OpenCL status code.
    """

    def __init__(self, message: str, device: Any = None, code: int | None = None) -> None:
        super().__init__(message)
        self.device = device
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, {**self.__dict__, "device": None}


class OutOfMemoryError(DeviceError):
    """An Op's own arguments do not fit on the device, or nothing more could be evicted."""


class DeviceLostError(DeviceError):
    """The device stopped working. The runtime's other devices go on."""


class AccessError(Error):
    """In debug mode: a kernel has used an argument otherwise than its call says."""


class WithdrawnError(Error):
    """The Op, or one whose data it needed, was withdrawn."""


class OverloadedError(Error):
    """A limit on waiting work was reached. Nothing was enqueued."""


class ClosedError(Error):
    """The runtime or batcher is not open."""


class WrongLoopError(Error, RuntimeError):
    """A runtime was awaited outside its own loop's thread, blocked for inside it, or used from a
    `device.call`, after a fork or under gevent."""


class PerformanceWarning(UserWarning):
    """The results are right, but a small change would make them much cheaper."""


# Tracebacks and pickles name them as users import them.
for _kind in (Error, *Error.__subclasses__(), *DeviceError.__subclasses__(), PerformanceWarning):
    _kind.__module__ = "aiocl"


def warn_of_performance(message: str) -> None:
    """The warning points at the first frame outside aiocl."""
    frames = traceback.walk_stack(sys._getframe())
    names = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    level = next((n for n, name in enumerate(names, 1) if not name.startswith("aiocl.")), 1)
    warnings.warn(message, PerformanceWarning, stacklevel=level)


def without_frames(error: E) -> E:
    """Its frames, and those of the errors before it, hold OpenCL objects."""
    error.__context__ = None
    return error.with_traceback(None)


def copy_error(error: BaseException) -> BaseException:
    """An equal error with no traceback, or the same one if its class allows no copy."""
    with contextlib.suppress(Exception):
        # Not copy.copy(), which fails for classes whose __init__ takes other than `args`.
        twin: Any = type(error).__new__(type(error), *error.args)
        twin.args = error.args
        twin.__dict__.update(error.__dict__)
        twin.__cause__ = error.__cause__
        if hasattr(error, "__notes__"):
            twin.__notes__ = list(error.__notes__)
        return twin  # type: ignore[no-any-return]
    return error
