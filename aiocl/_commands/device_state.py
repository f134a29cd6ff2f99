"""One device's state: its timelines, memory and helper threads, and what happens on an error."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from aiocl._commands.context import Context
from aiocl._core.failures import Failure
from aiocl._core.graph import Graph
from aiocl._core.limiter import Limiter
from aiocl._core.node import Node
from aiocl._core.pace import paces_by_size
from aiocl._core.progress import Progress
from aiocl._core.timeline import Timeline
from aiocl._driver import api, blocks, clocks, images, queues
from aiocl._driver.images import ImageLimits, ImageSpec, SamplerSpec
from aiocl._driver.quirks import kind_of, leaks_with_each_thread, quirks_of
from aiocl._driver.threads import Workers, still_works
from aiocl._errors import DeviceError, DeviceLostError, OutOfMemoryError
from aiocl._memory.residency import DeviceMemory

_KERNEL_WINDOW = 0.004
_COPY_WINDOW = 0.001  # On NVIDIA a kernel waits for every copy that was submitted before it.

_HINTS = {
    -5: "The kernel may need more registers or local memory than the device has.",
    -51: "An argument has the wrong size for its parameter's type.",
}
_open: dict[int, int] = {}  # The devices of all runtimes, by their serial numbers.
_ABOUT_SIZES = frozenset({-5, -53, -54, -55, -56, -63})


@dataclass(slots=True)
class Counters:
    """For `rt.stats()`. Each command adds its own part."""

    kernels: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    evicted_bytes: int = 0
    migrations: int = 0
    migrated_bytes: int = 0
    view_copies: int = 0
    view_copy_bytes: int = 0


class DeviceState:
    is_host = False

    def __init__(
        self,
        hardware: api.Hardware,
        index: int,
        context: Context,
        graph: Graph,
        progress: Progress,
        profile: bool,
        memory_limit: int,
        on_shortage: Callable[[Node | None, int], None],
    ) -> None:
        """Set-up thread. `on_shortage` gets each held node that finds no memory, and the code."""
        self.hardware = hardware
        self.index = index
        self.context = context
        self.graph = graph
        self.name = hardware.name.strip()
        self.kind = kind_of(hardware)
        self.alignment = hardware.mem_base_addr_align // 8
        self.local_memory = hardware.local_mem_size
        # About how many work-items it runs at once.
        self.lanes: int = hardware.max_compute_units * (8 if self.kind == "cpu" else 64)
        self.call_queue: Any = api.make_queue(context.raw, hardware, profile=profile)
        self.quirks = quirks = quirks_of(hardware)
        if quirks.in_place and not blocks.works_in_place(self.call_queue):
            self.quirks = quirks = replace(
                quirks, in_place=False, images_in_place=False, prompt_copies=False
            )
        self.tick = 1.0  # Nanoseconds, in a unit of its events' times.
        if not quirks.counts_nanoseconds:
            self.tick = clocks.tick_of(context.raw, hardware, quirks.wait_after)
        self.lost = False
        self._broken = False  # A helper thread has found it lost, and the graph is yet to hear.
        self.handle: weakref.ref[Any] | None = None  # The Device, for errors to point to.
        self.counters = Counters()
        self.memory = DeviceMemory(
            self,
            context.raw,
            hardware,
            memory_limit,
            progress.sweeper,
            quirks.in_place,
            self._back,
            context.defer,
            progress.nudge,
        )

        common = self._make_queue, profile, graph, self
        self.upload = Timeline(*common, _COPY_WINDOW)
        self.compute = Timeline(*common, _KERNEL_WINDOW)
        self.download = Timeline(*common, _COPY_WINDOW)
        self.timelines = self.upload, self.compute, self.download
        graph.timelines += self.timelines
        # Its nodes are all in the graph, and the call thread polls it.
        self.call_timeline = Timeline(lambda _: self.call_queue, *common[1:], _KERNEL_WINDOW)
        self.transfer_paces = paces_by_size()
        self.fill_paces = paces_by_size()  # Also for copies within the device.

        # A few large transfers each way keep the copy threads busy; more would delay them all.
        self.inbound = Limiter(graph, 3)
        self.outbound = Limiter(graph, 3)
        self.calls = Limiter(graph, 1)
        self.as_origin = Limiter(graph)  # Counts the staged copies that only read from here.
        self._checkups = Limiter(graph)
        self.limiters = self.inbound, self.outbound, self.calls, self.as_origin, self._checkups
        self.entrances: tuple[Timeline | Limiter, ...] = *self.timelines, *self.limiters
        # The copy threads have queues of their own, and on a CPU take turns at them: PoCL 3.0
        # crashes when two threads enqueue on one queue.
        self.staging_queues = {way: self._make_queue(False) for way in ("upload", "download")}
        self.staging_lock = threading.Lock() if self.kind == "cpu" else contextlib.nullcontext()

        self.on_shortage = on_shortage
        self._progress = progress
        self._loss: Failure | None = None
        self._samplers: dict[SamplerSpec, api.Sampler] = {}
        self._image_limits: ImageLimits | None = None

        # No other open device has it. It is the lowest free one, so that builds are cached.
        self.serial = next(
            n for n in itertools.count() if _open.setdefault(n, id(self)) == id(self)
        )
        self.caller = Workers("call", lasting=leaks_with_each_thread(hardware))
        for timeline in self.timelines:
            progress.add_timeline(timeline, quirks.wait_after, self.kind == "cpu")
        progress.limiters += self.limiters
        progress.collectors.append(self.memory.collect)
        if quirks.needs_idle:
            context.members.append(self)

    def _make_queue(self, profile: bool) -> api.Queue:
        return queues.keep_private(api.make_queue(self.context.raw, self.hardware, profile=profile))

    def _back(self, block: blocks.Block) -> None:
        if self.quirks.allocates_lazily:  # No other thread uses this queue, and it takes no turn.
            api.migrate(self.upload.queue, [block.mem])

    def groups_to_fill(self, items: int) -> int:
        """About how many work-groups of this size keep all of it busy."""
        hardware = self.hardware
        each = 1 if self.kind == "cpu" else min(max(hardware.max_work_group_size // items, 1), 16)
        return hardware.max_compute_units * each

    def is_busy(self) -> bool:
        return any(timeline.inflight for timeline in self.timelines) or any(
            limiter.running for limiter in self.limiters
        )

    def sampler(self, spec: SamplerSpec) -> api.Sampler:
        if spec not in self._samplers:
            self._samplers[spec] = images.make_sampler(self.context.raw, spec)
        return self._samplers[spec]

    def image_refusal(self, spec: ImageSpec) -> str | None:
        """Any thread, without the lock."""
        self._image_limits = self._image_limits or ImageLimits(self.context.raw, self.hardware)
        return self._image_limits.refusal(spec)

    def check_up(self, queue: api.Queue) -> None:
        """Helper thread. After a vague failure in `queue`, find out whether the device is lost."""
        if not still_works(queue, self.quirks.wait_after):
            self._broken = True

    def examine(self, timeline: Timeline, then: Callable[[], None]) -> None:
        """`check_up`, with the timeline paused. `then` is called under the lock."""
        queue = timeline.queue

        def run() -> None:
            self.check_up(queue)
            self._progress.deliver(end)

        def end() -> None:
            then()
            self._checkups.leave()
            timeline.resume()

        timeline.pause()
        self._checkups.enter()
        self._progress.waiter_of(timeline).submit(run)

    def means_loss(self, code: int) -> bool:
        return code in api.LOST or (self._broken and api.is_vague(code))

    def means_shortage(self, code: int) -> bool:
        vague = code == api.OUT_OF_RESOURCES and self.quirks.vague_shortage and not self._broken
        return vague or code in api.OUT_OF_MEMORY

    def error(self, what: str, code: int, circumstances: str = "") -> DeviceError:
        kind, hint = DeviceError, _HINTS.get(code, "")
        if self.means_shortage(code):
            kind = OutOfMemoryError
            hint = (
                f"The driver has no room, though live buffers take only {self.memory.used:,} "
                f"bytes there. Other processes may hold the rest. Work in smaller pieces. {hint}"
            )
        elif self.means_loss(code):
            kind = DeviceLostError
            hint = "The device is lost, often after a kernel went out of bounds."
        message = f"{what} failed on {self.name} with {api.code_name(code)}. {hint}".rstrip()
        if code in _ABOUT_SIZES and kind is not DeviceLostError:
            message += f" {circumstances}"
        return kind(message.rstrip(), self.handle() if self.handle else None, code)

    def refuse(self, node: Node, code: int) -> None:
        """The driver would not start a held node."""
        if self.means_shortage(code) and not self.lost:
            self.on_shortage(node, code)
        else:
            self.fail(node, code)

    def fail(self, node: Node, code: int) -> None:
        if self._loss is not None and (node.scope is not None or node.internal):
            # Its scope or its dependents will tell. A job that is redone elsewhere must not
            # leave a failure of its own behind for `finish` to raise.
            self.graph.fail(node, self._loss)
            return
        node.spell_out()
        failure = self.graph.fail_with(
            node, self.error(node.name, code, node.command.circumstances())
        )
        if self.means_loss(code) and not self.lost:
            self.lost, self._loss = True, failure
            for timeline in (*self.timelines, self.call_timeline):
                timeline.lose(failure)
            for limiter in self.limiters:
                limiter.lose()

    def stop_starting(self) -> None:
        """The runtime is closing, and its held work is being withdrawn."""
        for entrance in self.entrances:
            entrance.pause()

    def close(self) -> None:
        """Drop the queues and samplers, once no thread uses them."""
        for timeline in (*self.timelines, self.call_timeline):
            timeline.close()
        self.call_queue = None
        self.staging_queues.clear()
        self._samplers.clear()
        del _open[self.serial]
