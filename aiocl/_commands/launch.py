"""A launch of a kernel, and how it passes views."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from aiocl._build import offsets
from aiocl._build.signatures import Parameter
from aiocl._commands.binding import Binding, alias_for
from aiocl._commands.builds import Build
from aiocl._commands.compute import Computed, Marker, fail_midway, last_of
from aiocl._commands.kernels import Entry, LocalBytes, Memories
from aiocl._core.node import READ, Node, Use
from aiocl._core.storage import Storage
from aiocl._core.timeline import Detour, Timeline
from aiocl._driver import api

Size = tuple[int, ...]
Sizes = tuple[Size, Size | None, Size | None]  # Global, local, and the global offset.
# An argument's position, its use, whether its memory must end where the view does, and the byte
# that the kernel's pointer is to address. That comes before the use only in a band.
View = tuple[int, Use, bool, int]

_NO_OFFSETS = itertools.repeat(offsets.pack(0))


class Launch(Computed):
    """`values` are as for `Entry.bind`, with None for a null pointer. `views` are the arguments for
    which the Storage there may not do: images, views that start further in, and parts of a buffer
    as `constant`."""

    __slots__ = ("build", "sizes", "values", "views")
    kind: ClassVar[str] = "kernel"

    pace: Entry

    def __init__(
        self,
        name: str,
        build: Build,
        entry: Entry,
        sizes: Sizes,
        uses: Sequence[Use],
        values: Sequence[Any],
        views: Sequence[View],
    ) -> None:
        self.name = name
        self.device = device = entry.device
        self.uses = uses
        self.timeline = device.compute
        self.pace = entry
        self.build = build  # It also keeps the program from being released.
        self.sizes = sizes
        self.values = values
        self.views = views

    @property
    def entry(self) -> Entry:
        return self.pace

    def with_sizes(self, entry: Entry, sizes: Sizes) -> Launch:
        return Launch(self.name, self.build, entry, sizes, self.uses, self.values, self.views)

    def suits(self, entry: Entry, uses: Sequence[Use]) -> bool:
        """Whether that device allows its sizes and its images, and has room for `uses`."""
        device, limits, group = entry.device, entry.limits, self.sizes[1]
        room = device.memory.limit
        for storage, lo, hi, _ in uses:
            room -= hi - lo
            if room < 0 or hi - lo > device.memory.max_allocation:
                return False
            if storage.image is not None and device.image_refusal(storage.image):
                return False
        if group is not None and not limits.allows(group):
            return False
        if entry is self.entry:
            return True
        local = sum(value.size for value in self.values if type(value) is LocalBytes)
        return limits.own_local_memory + local <= device.local_memory

    def details(self) -> dict[str, object]:
        return {}

    def label_of(self, storage: Storage) -> str:
        """The first argument that is this buffer, or a view of it."""
        position = next(at for at, value in enumerate(self.values) if value is storage)
        return self.label_at(position)

    def label_at(self, position: int) -> str:
        return f"argument {position + 1} ({self.signature()[position].name})"

    def signature(self) -> tuple[Parameter, ...]:
        return self.build.signatures[self.device][self.entry.name]

    def circumstances(self) -> str:
        return self.entry.limits.complaint(self.sizes[0], self.sizes[1])

    def copy_size(self, storage: Storage, lo: int, hi: int, block: range, refused: bool) -> int:
        odd = (lo - block.start) % offsets.ALIGNMENT != 0
        return hi - lo if hi - lo < len(block) and (refused or odd) else 0

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        return self._submit_with_views(node, timeline.queue, self.pace)

    def _second_build(self) -> Node | None:
        return self.build.variant(self.device, "")

    def _wait_for(self, build: Node) -> Detour:
        graph = self.device.graph
        return Detour(lambda node: graph.wait_for(node, (build,)))

    def _submit_with_views(self, node: Node, queue: api.Queue, entry: Entry) -> api.Event:
        """Pass each view as an alias, or as an offset, and otherwise leave it to a Binding."""
        device, values, uses = self.device, self.values, self.uses
        given: Memories = {}
        binding, shifts, copies = None, {}, {}
        if None in values:
            given = {at: None for at, value in enumerate(values) if value is None}
        try:
            for position, use, bounded, origin in self.views:
                if use not in uses:  # Another argument is the same view, in another mode.
                    use = next(other for other in uses if other[:3] == use[:3])
                storage, lo, hi, mode = use
                # All of a constant argument's memory counts against a small limit. But if the
                # view is also written, both arguments must get the same memory.
                if storage.image is None and not (mode == READ and self._is_bounded(use, bounded)):
                    block = device.memory.block_of(storage, node, lo)
                    given[position], at = block.mem, origin - block.lo
                    if not at:
                        continue
                    if (
                        at > 0
                        and block.host is not None
                        and (alias := alias_for(device, block, origin, hi))
                    ):
                        given[position] = alias
                        continue
                    aligned = at % offsets.ALIGNMENT == 0
                    wanted = entry.with_offsets is None and (aligned or origin < lo)
                    if wanted and (build := self._second_build()):
                        raise self._wait_for(build)
                    if aligned and entry.with_offsets is not None:
                        shifts[position] = offsets.pack(at)
                        continue
                lead = offsets.lead(lo - origin, entry.with_offsets is not None)
                if (use, origin) not in copies:
                    binding = binding or Binding(device)
                    copies[use, origin] = (
                        binding.memory_for(node, use)
                        if origin == lo
                        else binding.copy_of(node, use, lead).mem
                    )
                given[position] = copies[use, origin]
                if lead < lo - origin:
                    shifts[position] = offsets.pack(origin + lead - lo)
            if shifts and entry.with_offsets is not None:
                entry = entry.with_offsets
            if entry.pointers:
                values = [*values, *map(shifts.get, entry.pointers, _NO_OFFSETS)]
            kernel = entry.bind(node, values, given)
            if binding is None or not binding.has_copies():
                event = api.launch(queue, kernel, *self.sizes)
            else:
                copying, binding = binding, None
                event = self._launch_between_copies(node, queue, kernel, copying)
        finally:
            if binding is not None:
                binding.release()
        device.counters.kernels += 1
        return event

    def _is_bounded(self, use: Use, bounded: bool) -> bool:
        return bounded or (len(self.views) > 1 and any(b and u == use for _, u, b, _ in self.views))

    def _launch_between_copies(
        self, node: Node, queue: api.Queue, kernel: api.RawKernel, binding: Binding
    ) -> api.Event:
        device = self.device
        events: list[api.Event] = []
        try:
            binding.copy_in(queue, events)
            events.append(api.launch(queue, kernel, *self.sizes))
        except Exception:
            # Some copies may be queued, so the spare blocks stay taken until those are over.
            marker = device.graph.helper(Marker("marker", device, ()))
            marker.cleanup = lambda _: binding.release()
            device.graph.add(marker, [], [])
            raise
        node.cleanup = binding.release
        binding.count()
        try:
            binding.copy_out(queue, events)
        except api.Error as error:
            fail_midway(node, error, events)
        return last_of(node, events)


class PlainLaunch(Launch):
    """The usual launch, all of whose buffers are whole. `forms.py` makes it, without `__init__`.

    The planner needs only its `wholes`, so its `uses` are listed when somebody asks for them.
    """

    __slots__ = ("_uses", "modes", "wholes")

    wholes: tuple[Sequence[Storage], Sequence[Storage]]
    modes: Sequence[int]  # Of those that it writes, and one more. Empty once `uses` are listed.
    views = ()

    @property
    def uses(self) -> Sequence[Use]:  # type: ignore[override]
        reads, writes = self.wholes
        if self.modes:
            modes = dict.fromkeys(reads, READ)
            for storage, mode in zip(writes, self.modes, strict=False):
                modes[storage] = modes.get(storage, 0) | mode
            self._uses = [(storage, 0, storage.nbytes, mode) for storage, mode in modes.items()]
            self.modes = ()
        return self._uses

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        work, group, offset = self.sizes
        kernel = self.pace.bind(node, self.values, None)
        event = api.launch(timeline.queue, kernel, work, group, offset)
        self.device.counters.kernels += 1
        return event
