"""The launch of an array expression, whose program is built in the background."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, ClassVar

from aiocl._build.scan import Source
from aiocl._commands.builds import Builds
from aiocl._commands.device_state import DeviceState
from aiocl._commands.launch import Launch, Pending
from aiocl._core.node import GIVEN, READ, READ_WRITE, WRITE, Command, Node, Use
from aiocl._core.pace import UNKNOWN, Pace
from aiocl._core.planner import Planner
from aiocl._core.queued import Detour, Prepared
from aiocl._core.storage import Storage
from aiocl._core.timeline import Timeline
from aiocl._driver import api
from aiocl._driver.quirks import exact_division_flags
from aiocl._errors import copy_error
from aiocl._features.arrays.sweeps import GROUP, Origins, Sweep

_pack_origins = struct.Struct("=4q").pack
_AT_THE_START = 0, 0, 0, 0


class Program:
    """One text on one device. Make it under the lock."""

    def __init__(self, builds: Builds, device: DeviceState, text: str) -> None:
        self.device = device
        self.build = builds.get(
            [device], Source(text, [], {}), exact_division_flags(device.hardware)
        )
        # By kernel and size.
        self.paces: dict[object, Pace] = defaultdict(lambda: Pace(UNKNOWN, depth=1))


class Call(Prepared):
    """What is prepared for launching one sweep of one program."""

    __slots__ = ("entry", "program", "sizes", "sweep", "values")

    device: DeviceState
    timeline: Timeline

    def __init__(self, name: str, program: Program, sweep: Sweep) -> None:
        super().__init__(name, program.device)
        self.timeline = program.device.compute
        self.pace = program.paces[sweep.kernel, sweep.size_class]
        self.program = program
        self.sweep = sweep
        self.entry: Any = None  # Until the program is built.

    def command_for(self, call: tuple[Sequence[Storage], Sequence[bytes]]) -> Generated:
        return Generated(self, call[0], _AT_THE_START, call[1])

    def enqueue(
        self,
        planner: Planner,
        inputs: list[Storage],
        out: Storage,
        is_new: bool,
        numbers: list[bytes],
    ) -> None:
        """On whole buffers, once it has an entry. If it can follow, it makes no command."""
        timeline, storages = self.timeline, (*inputs, out)
        call, may_follow = (storages, numbers), planner.begin()
        try:
            may_follow = may_follow and timeline.makes_room()
            for storage in inputs:
                if storage.read_lane is not timeline:
                    may_follow = may_follow and planner.opens(self, storage, READ)
            if is_new and not planner.graph.is_rationed:
                out.lane = timeline
            elif out.write_lane is not timeline:
                may_follow = may_follow and planner.opens(self, out, WRITE)
            if not may_follow:
                planner.plan(self.command_for(call))
                return
            now = perf_counter()
            try:
                event = self.launch(GIVEN, timeline, storages, _AT_THE_START, numbers)
            except Exception as error:
                planner.refused(self.command_for(call), error)
                return
            node = timeline.push(self, call, event, now)
            for storage in inputs:
                storage.reader = node
            out.whole.replicas = {self.device: node}  # type: ignore[union-attr]
            out.read_lane = out.write_lane = timeline
        finally:
            planner.lock.leave()

    def launch(
        self,
        node: Node,
        timeline: Timeline,
        storages: Sequence[Storage],
        origins: Origins,
        numbers: Sequence[bytes],
    ) -> api.Event:
        entry, memory, at = self.entry, self.device.memory, 0
        kernel = entry.kernels[entry.name]
        for storage in storages:
            if (block := storage.blocks.get(memory)) is None:
                first = origins[at] and origins[at] * self.sweep.itemsizes[at]
                block = memory.block_of(storage, node, first)
                if block.lo:
                    origin = (first - block.lo) // self.sweep.itemsizes[at]
                    origins = *origins[:at], origin, *origins[at + 1 :]
            api.set_object(kernel, at, block.mem)
            at += 1
        block.image_is_current = False  # type: ignore[union-attr]
        for value in numbers:
            api.set_bytes(kernel, at, value)
            at += 1
        # A kernel keeps its arguments.
        if origins is not _AT_THE_START or entry.kept.get(at) is not self.values:
            entry.kept.clear()
            for position, value in enumerate((_pack_origins(*origins), *self.values), at):
                api.set_bytes(kernel, position, value)
            if origins is _AT_THE_START:
                entry.kept[at] = self.values
        event = api.launch(timeline.queue, kernel, *self.sizes)
        self.device.counters.kernels += 1
        return event

    def prepare(self) -> None:
        device, build = self.program.device, self.program.build
        if (node := build.node(device.graph)) is not None:
            raise Detour(lambda waiting: device.graph.wait_for(waiting, (node,)))
        if build.error is not None:
            raise copy_error(build.error)
        if (entry := build.entries[device].get(self.sweep.kernel)) is None:
            raise build.refusal(device, self.sweep.kernel) or KeyError(self.sweep.kernel)
        group = 1 << (min(entry.limits.group_size, GROUP).bit_length() - 1)
        items, self.values = self.sweep.call(group)
        self.entry, self.sizes = entry, ((items,), (group,), None)


class Generated(Pending):
    """It takes whole blocks, and finds its elements by their origins. So no view costs a copy."""

    __slots__ = ("_call", "_numbers", "_origins", "_storages", "copied")

    def __init__(
        self,
        call: Call,
        storages: Sequence[Storage],
        origins: Origins,
        numbers: Sequence[bytes] = (),
    ) -> None:
        """The last of `storages` is written. That range is an input's, or else overlaps none."""
        self.name = call.name
        self.device = call.device
        self.timeline = call.timeline
        self.pace = call.pace
        self.copied = 0  # The bytes of a view that it packs for a kernel or a call.
        self._call = call
        self._storages = storages
        self._origins = origins
        self._numbers = numbers
        sweep = call.sweep
        uses: list[Use] = []
        for storage, origin, itemsize, (lo, hi) in zip(
            storages, origins, sweep.itemsizes, sweep.spans, strict=False
        ):
            uses.append((storage, origin * itemsize + lo, origin * itemsize + hi, READ))
        written = uses.pop()
        keeps = sweep.leaves_gaps or written in uses or (len(storages) < 4 and origins[3])
        self.uses = [use for use in dict.fromkeys(uses) if use != written]
        self.uses.append((*written[:3], READ_WRITE if keeps else WRITE))

    def details(self) -> dict[str, object]:
        return {}

    def way_to_need_less(self) -> str:
        return "Work on fewer rows at a time"

    def parts(self, nbytes: int) -> Iterator[Command]:
        def is_too_large(sweep: Sweep) -> bool:
            sizes = [hi - lo for lo, hi in sweep.spans]
            return max(sizes) > nbytes or sum(sizes) > 2 * nbytes

        copied = self.copied
        for sweep, origins in self._call.sweep.pieces(self._origins, is_too_large):
            call = Call(self.name, self._call.program, sweep)
            part = Generated(call, self._storages, origins, self._numbers)
            part.copied, copied = copied, 0
            yield part

    def as_launch(self) -> Launch | None:
        call, build = self._call, self._call.program.build
        if build.unfinished or build.error is not None or self.copied:
            return None
        call.prepare()
        values = [*self._storages, *self._numbers, _pack_origins(*self._origins), *call.values]
        return Launch(self.name, build, call.entry, call.sizes, self.uses, values, ())

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        call, counters = self._call, self.device.counters
        if call.entry is None:
            call.prepare()
        event = call.launch(node, timeline, self._storages, self._origins, self._numbers)
        if self.copied:
            counters.view_copies += 1
            counters.view_copy_bytes += self.copied
        return event


class Accumulating(Generated):
    """The first stage of a reduction. Its parts add to each other's results."""

    __slots__ = ()
    is_series: ClassVar[bool] = True
