"""A launch of a kernel, and how it passes views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from aiocl._build import offsets
from aiocl._build.signatures import Parameter
from aiocl._commands.binding import Binding, alias_for
from aiocl._commands.builds import Build
from aiocl._commands.compute import Computed, Marker, fail_midway
from aiocl._commands.entry import Entry, LocalBytes, Memories
from aiocl._core.node import READ, Node, Use
from aiocl._core.queued import Detour, Prepared
from aiocl._core.storage import Storage
from aiocl._core.timeline import Timeline
from aiocl._driver import api

Size = tuple[int, ...]
Sizes = tuple[Size, Size | None, Size | None]  # Global, local, and the global offset.
# An argument's position, its use, whether its memory must end where the view does, and the byte
# that the kernel's pointer is to address. That comes before the use only in a band.
View = tuple[int, Use, bool, int]

_NO_OFFSET = offsets.pack(0)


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

    def may_be_drawn(self) -> bool:
        return not self.views or (self.pace.with_offsets is not None and self.offsets() is not None)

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
        entry, values = self.pace, self.values
        if self.views:
            twin = entry.with_offsets
            if twin is None or node.gated or (shifts := self.offsets()) is None:
                return self._submit_with_views(node, timeline.queue, entry)
            entry, values = twin, (*values, *shifts)
        work, group, offset = self.sizes
        event = api.launch(timeline.queue, entry.bind(node, values, None), work, group, offset)
        self.device.counters.kernels += 1
        return event

    def offsets(self) -> list[bytes] | None:
        """The entry point's further arguments, if offsets into whole blocks serve its views."""
        entry = self.pace.with_offsets or self.pace
        shifts = dict.fromkeys(entry.pointers, _NO_OFFSET)
        for position, use, bounded, origin in self.views:
            if bounded or origin % entry.alignment or use[0].image is not None:
                return None
            shifts[position] = offsets.pack(origin)
        return [*shifts.values()]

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
                    aligned = at % (entry.with_offsets or entry).alignment == 0
                    # On a CPU, a copy is cheap beside a second build.
                    may_pay = aligned or origin < lo or not device.quirks.in_place
                    wanted = entry.with_offsets is None and may_pay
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
                values = [*values, *[shifts.get(at, _NO_OFFSET) for at in entry.pointers]]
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
        device.compute.note_several(node, events[:-1], len(events))
        return events[-1]


class Pending(Computed):
    """The launch of a kernel that aiocl writes itself, and that may not be built yet."""

    __slots__ = ()
    kind: ClassVar[str] = "kernel"

    def as_launch(self) -> Launch | None:
        """The same work on buffers that are not paged, once that can be said."""
        raise NotImplementedError


class PreparedLaunch(Prepared):
    """The launches of one form of arguments. A call is the sizes, then the values, and then both
    ends of each view."""

    __slots__ = ("_build", "_count", "_modes", "_views")

    pace: Entry

    def __init__(self, like: Launch, modes: dict[int, int], views: list[int]) -> None:
        """`modes` has the position of each buffer, and `views` those that are not whole."""
        super().__init__(like.name, like.device)
        self.timeline, self.pace, self._build = like.timeline, like.entry, like.build
        self._count, self._modes, self._views = len(like.values), modes, views

    def command_for(self, call: Any) -> Launch:
        values = call[1 : self._count + 1]
        ends = iter(call[self._count + 1 :])
        modes: dict[tuple[Storage, int, int], int] = {}
        views: list[View] = []
        for at, mode in self._modes.items():
            storage = values[at]
            if at in self._views:
                rows = storage, next(ends), next(ends)
                if rows[1]:
                    views.append((at, (*rows, mode), False, rows[1]))
            else:
                rows = storage, 0, storage.nbytes
            modes[rows] = modes[rows] | mode if rows in modes else mode
        uses = [(storage, lo, hi, mode) for (storage, lo, hi), mode in modes.items()]
        return Launch(self.name, self._build, self.pace, call[0], uses, values, views or ())
