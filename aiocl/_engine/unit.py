"""One device, as the engine sees it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from aiocl._driver import api, blocks
from aiocl._driver.images import ImageLimits
from aiocl._driver.quirks import kind_of, quirks_of
from aiocl._driver.threads import Workers
from aiocl._engine.belt import Belt
from aiocl._engine.famine import Famine
from aiocl._engine.lane import Lane
from aiocl._engine.memory import Memory
from aiocl._errors import DeviceError, DeviceLostError, OutOfMemoryError

if TYPE_CHECKING:
    from aiocl._driver.blocks import Bytes
    from aiocl._driver.images import ImageSpec, SamplerSpec
    from aiocl._engine.core import Engine
    from aiocl._engine.failures import Failure
    from aiocl._engine.node import Node
    from aiocl._engine.site import Site

_HINTS = {
    -5: "The kernel may need more registers or local memory than the device has.",
    -51: "An argument has the wrong size for its parameter's type.",
    -54: "The local size must divide the global size, not exceed kernel.work_group_size(), and "
    "equal the kernel's reqd_work_group_size if it has one.",
    -55: "A dimension of the local size is more than the device allows.",
}


class Unit:
    """Made in the set-up thread; from then on the loop thread's."""

    def __init__(self, engine: Engine, site: Site, hardware: api.Hardware, index: int) -> None:
        self.engine = engine
        self.site = site
        self.hardware = hardware
        self.index = index
        self.name = hardware.name.strip()
        self.kind = kind_of(hardware)
        self.call_queue = api.make_queue(site.context, hardware, profile=engine.profile)
        self.quirks = quirks_of(hardware)
        if self.quirks.in_place and not blocks.works_in_place(self.call_queue):
            self.quirks = replace(self.quirks, in_place=False, images_in_place=False)
        self.alignment = hardware.mem_base_addr_align // 8
        self.max_allocation = hardware.max_mem_alloc_size
        self.local_memory = hardware.local_mem_size
        self.lost = False
        self._loss: Failure | None = None
        self.handle: weakref.ref[Any] | None = None  # The Device, for errors to point to.
        self.kernels = self.bytes_in = self.bytes_out = 0
        self.hauls = 0  # Transfers in the copy threads that read from this device.
        self.memory = Memory(self)
        self.famine = Famine(self)
        self.upload = Lane(self, "upload")
        self.compute = Lane(self, "compute")
        self.download = Lane(self, "download")
        self.lanes = (self.upload, self.compute, self.download)
        # A few large transfers each way keep the copy threads busy; more would delay them all.
        self.inbound = Belt(self, 3)
        self.outbound = Belt(self, 3)
        self.calls = Belt(self, 1)
        self.belts = (self.inbound, self.outbound, self.calls)
        # The copy threads have queues of their own, and on a CPU take turns at them: PoCL 3.0
        # crashes when two threads enqueue on one queue.
        self.haul_queues = {
            way: api.make_queue(site.context, hardware) for way in ("upload", "download")
        }
        self.haul_lock = threading.Lock() if self.kind == "cpu" else contextlib.nullcontext()
        self.caller = Workers("call")
        self.landings: list[Bytes] = []  # Free pinned memory for small reads.
        self.samplers: dict[SamplerSpec, api.Sampler] = {}
        self._image_limits: ImageLimits | None = None
        # Events of a lost device. Dropping that of an unfinished copy would block.
        self.graveyard: list[api.Event] = []

    def is_busy(self) -> bool:
        return bool(
            self.hauls
            or any(lane.inflight for lane in self.lanes)
            or any(belt.running for belt in self.belts)
        )

    def image_refusal(self, spec: ImageSpec) -> str | None:
        self._image_limits = self._image_limits or ImageLimits(self.site.context, self.hardware)
        return self._image_limits.refusal(spec)

    def error(self, what: str, code: int) -> DeviceError:
        kind, hint = DeviceError, _HINTS.get(code, "")
        if code in api.OUT_OF_MEMORY:
            kind = OutOfMemoryError
            hint = (
                f"Live buffers take {self.memory.used:,} bytes on this device. "
                "Release some, or work in smaller pieces."
            )
        elif code in api.LOST:
            kind = DeviceLostError
            hint = "The device is lost, often after a kernel went out of bounds."
        message = f"{what} failed on {self.name} with {api.code_name(code)}. {hint}"
        return kind(message.rstrip(), self.handle() if self.handle else None, code)

    def refuse(self, node: Node, code: int) -> None:
        """The driver would not start a held node."""
        if code in api.OUT_OF_MEMORY and not (self.lost or self.engine.withdrawing):
            self.famine.starve(node, code)
        else:
            self.fail(node, code)

    def fail(self, node: Node, code: int) -> None:
        graph = self.engine.graph
        if self._loss is not None and (node.scope is not None or node.internal):
            # Its scope or its dependents will tell. A job that is redone elsewhere must not
            # leave a failure of its own behind for `finish` to raise.
            graph.fail(node, self._loss)
            return
        failure = graph.fail_with(node, self.error(node.name, code))
        if code not in api.LOST or self.lost:
            return
        self.lost = True
        self._loss = failure
        for lane in self.lanes:
            lane.hold()
            self.graveyard += [n.event for n in lane.inflight if n.event is not None]
            lane.fail_all(failure)
        for belt in self.belts:
            belt.pump()  # Its nodes find the device lost.
