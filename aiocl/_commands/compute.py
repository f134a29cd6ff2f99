"""The commands of the compute stream: launches, fills and copies within a device.

Fills belong here because a GPU runs them as kernels: in another queue they would wait for
the running kernel, and hold up the transfers behind them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from aiocl._build import offsets
from aiocl._build.signatures import Parameter
from aiocl._commands.binding import Binding, alias_for
from aiocl._commands.builds import Build
from aiocl._commands.device import DeviceState
from aiocl._commands.kernels import Entry, LocalBytes
from aiocl._core.node import READ, WRITE, Command, Node, Use, cut_use
from aiocl._core.timeline import Queued, Stream
from aiocl._driver import api, fills
from aiocl._driver.blocks import Bytes
from aiocl._memory.storage import HostSource, Storage

Size = tuple[int, ...]
Sizes = tuple[Size, Size | None, Size | None]  # Global, local, and the global offset.
# An argument's position, its use, whether its memory must end where the view does, and the byte
# that the kernel's pointer is to address. That comes before the use only in a band.
View = tuple[int, Use, bool, int]

_NO_OFFSET = offsets.pack(0)
_NO_VIEWS: list[View] = []  # Shared, since each object of a long backlog slows the collector.


class Computed(Queued):
    __slots__ = ()

    def needs(self) -> Sequence[Use]:
        return self.uses

    def start(self, node: Node) -> None:
        stream: Stream = self.queue
        stream.offer(node, self)


class _Sized(Computed):
    """A command whose time goes by the size of its first use."""

    __slots__ = ()

    def __init__(self, name: str, device: DeviceState, uses: Sequence[Use]) -> None:
        super().__init__(name, device, uses)
        self.queue = device.compute
        self.pace = device.fill_paces[(uses[0][2] - uses[0][1]).bit_length() if uses else 0]


class Fill(_Sized):
    __slots__ = ("_pattern", "_seed", "_source")

    kind: ClassVar[str] = "fill"

    def __init__(
        self, device: DeviceState, use: Use, pattern: bytes, source: HostSource | None = None
    ) -> None:
        """With a `source`, it only brings the zeros that the buffer began with."""
        super().__init__("fill", device, (use,))
        self._pattern = pattern[:1] if pattern == pattern[:1] * len(pattern) else pattern
        self._seed: Bytes | None = None
        self._source = source

    def needs(self) -> Sequence[Use]:
        return [(*self.uses[0][:3], WRITE)]

    def host_source(self) -> HostSource | None:
        return self._source

    def parts(self, nbytes: int) -> Iterator[Command]:
        for use in cut_use(self.uses[0], nbytes):
            yield Fill(self.device, use, self._pattern, self._source)

    def submit(self, node: Node, stream: Stream) -> api.Event:
        storage, lo, hi, _ = self.uses[0]
        block = self.device.memory.block_to_write(storage, node, lo)
        lo, hi, pattern = lo - block.lo, hi - block.lo, self._pattern
        if hi >= fills.REACH or lo % len(pattern):
            return self._grow(node, stream.queue, block.mem, lo, hi)
        if len(pattern) == 1:
            pattern = fills.widened(pattern, lo, hi)
        return api.fill(stream.queue, block.mem, pattern, lo, hi - lo)

    def _grow(
        self, node: Node, queue: api.Queue, memory: api.Memory, lo: int, hi: int
    ) -> api.Event:
        if self._seed is None:  # Once, since the driver may still read it for an earlier round.
            self._seed = fills.seed_of(self._pattern, hi - lo)
        events: list[api.Event] = []
        try:
            fills.grow(queue, memory, self._seed, lo, hi, events)
        except api.Error as error:
            if not events:
                raise
            _fail_midway(node, error, events)
        node.earlier_events = events[:-1]
        return events[-1]


class Copy(_Sized):
    """`uses` is the source, then the target."""

    __slots__ = ()

    kind: ClassVar[str] = "copy"

    def parts(self, nbytes: int) -> Iterator[Command]:
        for uses in zip(*(cut_use(use, nbytes) for use in self.uses), strict=True):
            yield Copy(self.name, self.device, uses)

    def submit(self, node: Node, stream: Stream) -> api.Event:
        (source, lo, hi, _), (target, at, _, _) = self.uses
        memory = self.device.memory
        origin, block = memory.block_of(source, node, lo), memory.block_to_write(target, node, at)
        return api.copy(stream.queue, origin.mem, block.mem, hi - lo, lo - origin.lo, at - block.lo)


class Prefetch(Command):
    """Its migrations do the work, unless the data is evicted. What cannot fit is left alone."""

    __slots__ = ()

    def needs(self) -> Sequence[Use]:
        return self.uses

    def parts(self, nbytes: int) -> Iterator[Command]:
        return iter(())


class Evict(Command):
    """`buffer.evict()`. The pager does the work."""

    __slots__ = ()


class _Marker(_Sized):
    __slots__ = ()

    def submit(self, node: Node, stream: Stream) -> api.Event:
        return api.marker(stream.queue)


class Launch(Computed):
    """`values` are as for `Entry.bind`. `views` are the arguments for which the Storage there
    may not do: images, views that start further in, and parts of a buffer as `constant`."""

    __slots__ = ("build", "choice", "entry", "sizes", "values", "views")

    kind: ClassVar[str] = "kernel"

    def __init__(
        self,
        name: str,
        build: Build,
        entry: Entry,
        sizes: Sizes,
        uses: list[Use],
        values: list[Any],
        views: list[View],
    ) -> None:
        self.name = name
        self.device = device = entry.device
        self.uses = uses
        self.queue = device.compute
        self.pace = self.entry = entry
        self.build = build  # It also keeps the program from being released.
        self.sizes = sizes
        self.values = values
        self.views = views or _NO_VIEWS
        self.choice: Any = None  # Why it has this device, if the runtime chose.

    def on(self, entry: Entry, choice: object) -> Launch:
        """The same launch on the device that was chosen for it."""
        launch = self
        if entry is not self.entry:
            launch = self.with_sizes(entry, self.sizes)
        launch.choice = choice
        return launch

    def with_sizes(self, entry: Entry, sizes: Sizes) -> Launch:
        return Launch(self.name, self.build, entry, sizes, list(self.uses), self.values, self.views)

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
        return {} if self.choice is None else dict(self.choice.details())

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

    def copy_size(self, storage: Any, lo: int, hi: int, block: range, refused: bool) -> int:
        odd = (lo - block.start) % offsets.ALIGNMENT != 0
        return hi - lo if hi - lo < len(block) and (refused or odd) else 0

    def submit(self, node: Node, stream: Stream) -> api.Event | None:
        if self.views:
            return self._submit_with_views(node, stream.queue, self.entry, self.values.copy())
        work, group, offset = self.sizes
        event = api.launch(stream.queue, self.entry.bind(node, self.values), work, group, offset)
        self.entry.device.counters.kernels += 1
        return event

    def _second_build(self) -> Node | None:
        return self.build.variant(self.device, "")

    def _submit_with_views(
        self, node: Node, queue: api.Queue, entry: Entry, values: list[Any]
    ) -> api.Event | None:
        """Pass each view as an alias, or as an offset, and otherwise leave it to a Binding.

        `values` is filled in here, and may then be all that refers to an alias. It is the caller's
        list because compiled code would drop a variable before the driver has the launch.
        """
        device = entry.device
        binding, memories, shifts = None, {}, {}
        try:
            for position, use, bounded, origin in self.views:
                if use not in self.uses:  # Another argument is the same view, in another mode.
                    use = next(other for other in self.uses if other[:3] == use[:3])
                storage: Storage
                storage, lo, hi, mode = use
                # All of a constant argument's memory counts against a small limit. But if the
                # view is also written, both arguments must get the same memory.
                if storage.image is None and not (mode == READ and self._is_bounded(use, bounded)):
                    block = device.memory.block_of(storage, node, lo)
                    values[position], at = block.mem, origin - block.lo
                    if not at:
                        continue
                    if at > 0 and (alias := alias_for(device, block, origin, hi)) is not None:
                        values[position] = alias
                        continue
                    aligned = at % offsets.ALIGNMENT == 0
                    wanted = entry.with_offsets is None and (aligned or origin < lo)
                    if wanted and (build := self._second_build()):
                        device.graph.wait_for(node, (build,))
                        return None
                    if aligned and entry.with_offsets is not None:
                        shifts[position] = offsets.pack(at)
                        continue
                lead = offsets.lead(lo - origin, entry.with_offsets is not None)
                if (use, origin) not in memories:
                    binding = binding or Binding(device)
                    memories[use, origin] = (
                        binding.memory_for(node, use)
                        if origin == lo
                        else binding.copy_of(node, use, lead).mem
                    )
                values[position] = memories[use, origin]
                if lead < lo - origin:
                    shifts[position] = offsets.pack(origin + lead - lo)
            if shifts and entry.with_offsets is not None:
                entry = entry.with_offsets
            if entry.pointers:
                values += [shifts.get(position, _NO_OFFSET) for position in entry.pointers]
            kernel = entry.bind(node, values)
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
        device = self.entry.device
        events: list[api.Event] = []
        try:
            binding.copy_in(queue, events)
            events.append(api.launch(queue, kernel, *self.sizes))
        except Exception:
            # Some copies may be queued, so the spare blocks stay taken until those are over.
            marker = Node(_Marker("marker", device, ()), internal=True)
            marker.cleanup = lambda _: binding.release()
            device.graph.add(marker, [], [])
            raise
        node.cleanup = binding.release
        binding.count()
        try:
            binding.copy_out(queue, events)
        except api.Error as error:
            _fail_midway(node, error, events)
        node.earlier_events = events[:-1]
        return events[-1]


def _fail_midway(node: Node, error: api.Error, events: list[api.Event]) -> None:
    """The driver has some of the node's commands, so it can be neither retried nor failed yet."""
    device: DeviceState = node.device
    device.graph.doom_with(node, device.error(node.name, api.code_of(error)))
    events.append(events[-1])  # With earlier events, the stream takes a closer look.
