"""The commands of the compute lane: launches, fills and copies within a device.

Fills belong here because a GPU runs them as kernels: in another queue they would wait for
the running kernel, and hold up the transfers behind them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiocl._driver import api, images
from aiocl._driver.threads import wait_quietly
from aiocl._engine.binding import Binding
from aiocl._engine.lane import Command
from aiocl._engine.node import Node, Use
from aiocl._engine.pace import Pace
from aiocl._engine.storage import Storage
from aiocl._plan.ranges import READ

if TYPE_CHECKING:
    from aiocl._engine.builds import Build
    from aiocl._engine.unit import Unit

Size = tuple[int, ...]
UNSET: Any = object()


class Entry(Pace):
    """One kernel on one device."""

    __slots__ = ("bound", "kernels", "name", "unit", "work_group_size")

    def __init__(
        self, unit: Unit, name: str, kernels: dict[str, api.RawKernel], work_group_size: int
    ) -> None:
        # A first launch may wait inside the driver for the running kernel (NVIDIA resizes
        # its stacks), so it goes into an empty queue.
        super().__init__(depth=1)
        self.unit = unit
        self.name = name
        self.kernels = kernels  # Emptied when the program is released.
        self.work_group_size = work_group_size
        # What each argument was last set to. A Block, never its `mem`, which must be freeable.
        self.bound: list[Any] = [UNSET] * kernels[name].num_args


class LocalBytes(int):
    """As an argument: this much local memory."""


class Bounded(int):
    """As an argument: an index into `uses`, whose memory must end where its view does."""


class Launch(Command):
    """Each of `values` is bytes, an index into `uses`, LocalBytes, a sampler's spec or None.

    One that the express launcher has submitted has no `uses`, and its storages as `values`.
    """

    __slots__ = ("binding", "build", "sizes", "values")

    kind = "kernel"
    pace: Entry

    def __init__(
        self,
        build: Build,
        entry: Entry,
        uses: Sequence[Use],
        values: Sequence[Any],
        sizes: tuple[Size, Size | None, Size | None],
    ) -> None:
        Node.__init__(self, entry.name, entry.unit, uses)
        self.lane = entry.unit.compute
        self.pace = entry
        self.build: Build | None = build  # Keeps the program from being released.
        self.values = values
        self.sizes = sizes
        self.binding: Binding | None = None
        self.earlier_events = None

    def submit(self, queue: api.Queue) -> api.Event:
        entry = self.pace
        unit = entry.unit
        kernel = entry.kernels[entry.name]
        bound = entry.bound
        self._drop_binding()
        memories: dict[int, api.Memory] = {}
        for index, value in enumerate(self.values):
            kind = type(value)
            if kind is int or kind is Bounded:
                storage, lo, _, mode = use = self.uses[value]
                # If another argument writes the same view, both must get the same memory.
                if lo or (kind is Bounded and mode == READ) or storage.image is not None:
                    if value not in memories:
                        self.binding = self.binding or Binding(unit)
                        memories[value] = self.binding.memory_for(use)
                    bound[index] = UNSET
                    api.set_object(kernel, index, memories[value])
                    continue
                value = storage.blocks.get(unit) or unit.memory.block_of(storage)
                if value is not bound[index]:
                    api.set_object(kernel, index, value.mem)
            elif value == bound[index]:
                continue
            elif kind is bytes:
                api.set_bytes(kernel, index, value)
            elif kind is LocalBytes:
                api.set_object(kernel, index, api.LocalMemory(value))
            elif value is None:
                api.set_null(kernel, index)
            else:
                if value not in unit.samplers:
                    unit.samplers[value] = images.make_sampler(unit.site.context, value)
                api.set_object(kernel, index, unit.samplers[value])
            bound[index] = value
        if self.binding is None:
            event = api.launch(queue, kernel, *self.sizes)
        else:
            event = self._launch_with_copies(queue, kernel, self.binding)
        unit.kernels += 1
        return event

    def _launch_with_copies(
        self, queue: api.Queue, kernel: api.RawKernel, binding: Binding
    ) -> api.Event:
        events = []
        try:
            events += binding.copy_in(queue)
            events.append(api.launch(queue, kernel, *self.sizes))
            try:
                events += binding.copy_out(queue)
            except api.Error as error:
                # The kernel is on its way, so the node can be neither retried nor failed yet.
                binding.refusal = api.code_of(error)
                events.append(api.marker(queue))
        except api.Error:
            # Some commands may be queued with no node to answer for them. Their spare
            # blocks go back to the pool only when they are over.
            self.binding = None
            _let_go_when_idle(binding, queue)
            raise
        binding.count()
        last = events.pop()
        self.earlier_events = events
        return last

    def storages_on(self, unit: Unit) -> list[Storage]:
        if self.uses or unit is not self.unit:
            return super().storages_on(unit)
        return [value for value in self.values if isinstance(value, Storage)]

    def status(self) -> int:
        return min(super().status(), self.binding.refusal if self.binding else 0)

    def _drop_binding(self) -> None:
        if self.binding is not None:
            self.binding.let_go(failed=self.failure is not None)
            self.binding = None

    def let_go(self) -> None:
        self.values = ()
        self.build = self.earlier_events = None
        if self.binding is not None:
            self._drop_binding()


def _let_go_when_idle(binding: Binding, queue: api.Queue) -> None:
    unit = binding.unit
    with contextlib.suppress(api.Error):
        marker = api.marker(queue)
        api.flush(queue)

        def wait() -> None:
            wait_quietly(marker, spins=True)
            unit.engine.mailbox.post(binding.let_go, True)

        unit.engine.janitor.submit(wait)


class Fill(Command):
    __slots__ = ("pattern",)

    kind = "fill"

    def __init__(self, unit: Unit, use: Use, pattern: bytes) -> None:
        Node.__init__(self, "fill", unit, (use,))
        self.lane = unit.compute
        self.pace = unit.compute.pace
        self.pattern = pattern
        self.earlier_events = None

    def submit(self, queue: api.Queue) -> api.Event:
        assert self.unit is not None
        storage, lo, hi, _ = self.uses[0]
        block = self.unit.memory.block_of(storage)
        block.image_is_current = False
        pattern = self.pattern
        if pattern == pattern[:1] * len(pattern):  # Drivers fill word by word much faster.
            pattern = pattern[:1] * next(n for n in (8, 4, 2, 1) if (lo | hi) % n == 0)
        return api.fill(queue, block.mem, pattern, lo, hi - lo)


class Copy(Command):
    """`uses` is the source, then the target."""

    __slots__ = ()

    kind = "copy"

    def __init__(self, unit: Unit, uses: Sequence[Use]) -> None:
        Node.__init__(self, "copy", unit, uses)
        self.lane = unit.compute
        self.pace = unit.compute.pace
        self.earlier_events = None

    def submit(self, queue: api.Queue) -> api.Event:
        assert self.unit is not None
        (source, lo, hi, _), (target, at, _, _) = self.uses
        origin = self.unit.memory.block_of(source)
        block = self.unit.memory.block_of(target)
        block.image_is_current = False
        return api.copy(queue, origin.mem, block.mem, hi - lo, lo, at)
