"""What users are told when memory is short."""

from __future__ import annotations

from aiocl._commands.device_state import DeviceState
from aiocl._driver import api
from aiocl._errors import OutOfMemoryError
from aiocl._paging.layout import Layout
from aiocl._paging.request import Request
from aiocl._paging.spill import SpillStore


def _error(device: DeviceState, message: str) -> OutOfMemoryError:
    handle = device.handle() if device.handle else None
    return OutOfMemoryError(message, handle, api.ALLOCATION_FAILURE)


def _needs(request: Request, layout: Layout, device: DeviceState) -> str:
    sizes = " + ".join(f"{hi - lo:,}" for _, lo, hi, _ in request.needs)
    copies = f", and {layout.copies:,} for copies of views" if layout.copies else ""
    return f"{request.node.name} needs {sizes} bytes at once on {device.name}{copies}"


def _is_full(store: SpillStore) -> str:
    return (
        f"the host already holds {store.used:,} bytes of evicted data, and spill_limit is "
        f"{store.limit:,}. Release some buffers, or raise spill_limit."
    )


def too_large(request: Request, layout: Layout, device: DeviceState) -> OutOfMemoryError:
    memory, remedy = device.memory, request.work.way_to_need_less()
    if all(holding.image for holding, *_ in request.needs):
        remedy = "Use smaller images"
    if layout.nbytes <= memory.limit:
        limit = f"the device allows {memory.max_allocation:,} in one piece"
    elif memory.limit < device.hardware.global_mem_size:
        limit, remedy = f"memory_limit is {memory.limit:,}", f"{remedy}, or raise memory_limit"
    else:
        limit = f"the device has {memory.limit:,}"
    return _error(device, f"{_needs(request, layout, device)}, but {limit}. {remedy}.")


def store_full(
    request: Request, layout: Layout, device: DeviceState, store: SpillStore
) -> OutOfMemoryError:
    if layout.obstacles():
        why = "Its rows overlap others there, which are joined to them through the host, but"
        return _error(device, f"{_needs(request, layout, device)}. {why} {_is_full(store)}")
    return _error(
        device,
        f"{_needs(request, layout, device)}, where {device.memory.taken:,} of the "
        f"{device.memory.limit:,} allowed are taken. Nothing more can be evicted: "
        f"{_is_full(store)}",
    )


def cannot_evict(nbytes: int, device: DeviceState, store: SpillStore) -> OutOfMemoryError:
    return _error(device, f"evict: {nbytes:,} bytes cannot leave {device.name}: {_is_full(store)}")


def first_spill(device: DeviceState) -> str:
    return (
        f"The live buffers do not fit on {device.name}, whose limit is {device.memory.limit:,} "
        "bytes, so data is being evicted to the host. Release buffers sooner, or do all the work "
        "on one piece of the data before the next."
    )
