"""Processes in which the drivers or aiocl's threads would hang: forked ones, and gevent's."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from aiocl._driver import api, blocks
from aiocl._driver.release import leak
from aiocl._errors import WrongLoopError

_PATIENCE = 5.0  # Seconds, for a fill of a few bytes.
_STATUS = Path("/proc/self/stat")
_FORKED_WITHOUT_EXEC = 0x40  # Among Linux's flags of a process.
_FORKED = (
    "This process was forked after OpenCL had been used, and drivers do not survive "
    'a fork. Start workers with the "spawn" method, or fork before using OpenCL.'
)

_import_pid = os.getpid()
_driver_pid: int | None = None  # The process in which aiocl loaded the drivers.


def check_threads() -> None:
    """A driver's calls block a whole thread, so greenlets cannot stand in for aiocl's helpers."""
    library = threading.get_ident.__module__.partition(".")[0]
    if library != "_thread":
        raise WrongLoopError(
            f"{library} has replaced Python's threads, and aiocl needs real ones. Leave them "
            "unpatched, with thread=False, or use another worker class, such as gunicorn's gthread."
        )


@contextlib.contextmanager
def using_drivers() -> Iterator[None]:
    """For the first calls to them. Other code may have loaded them before a fork, and NVIDIA's
    then refuses every call."""
    global _driver_pid
    if _driver_pid not in (None, os.getpid()):
        raise WrongLoopError(_FORKED)
    _driver_pid = os.getpid()
    try:
        yield
    except api.Error as error:
        if not _was_forked():
            raise
        refusal = api.code_name(api.code_of(error))
        raise WrongLoopError(f"A driver answers {refusal}. {_FORKED}") from None


def check_after_fork(device: api.Hardware) -> None:
    """PoCL then lacks its threads, and accepts commands but runs none. Only a trial can tell."""
    if not _was_forked():
        return
    with using_drivers():
        context = api.make_context([device])
        queue, block = api.make_queue(context, device), blocks.allocate(context, 4, False)
        event = api.fill(queue, block.mem, bytes(4), 0, 4)
        api.flush(queue)
    deadline = time.monotonic() + _PATIENCE
    while api.status_of(event) > 0:
        if time.monotonic() > deadline:
            leak((context, queue, block, event))
            raise WrongLoopError(f"{device.name.strip()} runs no command. {_FORKED}")
        time.sleep(0.001)


def _was_forked() -> bool:
    if os.getpid() != _import_pid or sys.platform != "linux" or not _STATUS.exists():
        return os.getpid() != _import_pid
    return bool(int(_STATUS.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
