"""The OpenCL calls of the hot paths, by short names.

Callers look them up here at each use (`api.launch(...)`), so that tests can put a thin
wrapper round the real driver.

The private pyopencl names in this file skip Python-level dispatch that costs as much as
the driver call itself. `set_arg`, for one, reaches scalars through several C++ exceptions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import pyopencl as cl
from pyopencl import CommandQueue as Queue
from pyopencl import Context, Error, Event, LocalMemory, NannyEvent, Sampler, _cl
from pyopencl import Device as Hardware
from pyopencl import Kernel as RawKernel

__all__ = [
    "Context",
    "Error",
    "Event",
    "Hardware",
    "LocalMemory",
    "NannyEvent",
    "Queue",
    "RawKernel",
    "Sampler",
]

Memory = Any  # A buffer, a sub-buffer or an image; pyopencl's stubs give them no common type.
_raw: Any = _cl

# (queue, kernel, global size, local size, offset)
launch: Callable[..., Event] = cl.enqueue_nd_range_kernel
# (queue, memory, host array, offset, None, False)
write: Callable[..., Event] = _raw._enqueue_write_buffer
read: Callable[..., Event] = _raw._enqueue_read_buffer
# (queue, source, target, size, source offset, target offset)
copy: Callable[..., Event] = _raw._enqueue_copy_buffer
# (queue, memory, pattern, offset, size)
fill: Callable[..., Event] = cl.enqueue_fill_buffer
migrate: Callable[[Queue, list[Memory]], Event] = cl.enqueue_migrate_mem_objects
# (kernel, index, value)
set_bytes: Callable[..., None] = _raw.Kernel._set_arg_buf
set_null: Callable[..., None] = _raw.Kernel._set_arg_null  # (kernel, index)
set_object: Callable[..., None] = cl.Kernel.set_arg
# (event, STATUS): positive while it runs, zero when complete, negative if it failed.
query: Callable[..., int] = _raw.Event.get_info
STATUS: Final = cl.event_info.COMMAND_EXECUTION_STATUS
wait: Callable[[Event], None] = cl.Event.wait
flush: Callable[[Queue], None] = cl.CommandQueue.flush
marker: Callable[[Queue], Event] = cl.enqueue_marker

ALLOCATION_FAILURE: Final = -4
OUT_OF_MEMORY: Final = frozenset({ALLOCATION_FAILURE, -6})
DEVICE_NOT_AVAILABLE: Final = -2
# After a fault NVIDIA answers -9999, or calls the queue invalid (-36).
LOST: Final = frozenset({DEVICE_NOT_AVAILABLE, -36, -9999})
OUT_OF_RESOURCES: Final = -5


def is_vague(code: int) -> bool:
    """Whether a failure may or may not mean that the device is lost."""
    return code in (OUT_OF_RESOURCES, -14) or (code <= -1000 and code not in LOST)


def code_of(error: Error | MemoryError) -> int:
    if not isinstance(error, Error):
        return ALLOCATION_FAILURE
    try:
        return int(error.code)
    except AttributeError:  # Raised by pyopencl's Python layer, with a bare message.
        return int(cl.status_code.INVALID_VALUE)


def code_name(code: int) -> str:
    name = constant_name(cl.status_code, code)
    return f"{name} ({code})" if name else f"error {code}"


def constant_name(constants: Any, value: int) -> str:
    return next((k for k, v in vars(constants).items() if k.isupper() and v == value), "")


def make_context(devices: list[Hardware]) -> Context:
    return cl.Context(list({device.int_ptr: device for device in devices}.values()))


def make_queue(context: Context, device: Hardware, *, profile: bool = False) -> Queue:
    # The device is always named: for a sub-device, PoCL's context lists the parent.
    properties: Any = cl.command_queue_properties.PROFILING_ENABLE if profile else 0
    return cl.CommandQueue(context, device, properties=properties)


def flush_queue_of(event: Event) -> None:
    """Without a flush, an event may never start. A finished one's queue may be gone."""
    if event.command_type != cl.command_type.USER and query(event, STATUS) > 0:
        flush(event.command_queue)


def status_of(event: Event) -> int:
    """The status of an event, or the code of whatever went wrong in asking for it.

    Completion is followed by a wait, because only that is a synchronisation point.
    """
    try:
        status = query(event, STATUS)
        if status == 0:
            wait(event)
    except Error as error:
        return code_of(error)
    return status


def times_of(event: Event) -> tuple[int, int, int, int] | None:
    """Queued, submitted, started and ended, by the device's clock, if recorded."""
    try:
        times = event.profile
        return times.queued, times.submit, times.start, times.end
    except Error:
        return None
