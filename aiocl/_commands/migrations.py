"""Bringing a range to a device that lacks it, from the host or from another device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from aiocl._commands import routes
from aiocl._commands.compute import FirstZeros
from aiocl._commands.device_state import DeviceState
from aiocl._commands.staging import StagedCopy
from aiocl._commands.transfers import Host, Read, Transfer, Write, moves_from, target_end
from aiocl._commands.work import device_of
from aiocl._core.node import READ, WRITE, Command, Node, Use, cut_use, is_sound
from aiocl._core.segments import Run
from aiocl._core.storage import HostSource, Storage
from aiocl._driver import api
from aiocl._driver.blocks import Bytes
from aiocl._driver.packing import Unpacked


class Upload(Write):
    """From a copy on the host, because the Op called `cause` needs it."""

    __slots__ = ("_cause", "_source")
    migrates = True

    def __init__(
        self,
        name: str,
        host: Host,
        device: DeviceState,
        use: Use,
        data: Bytes | Unpacked,
        cause: str,
        source: HostSource | None = None,
    ) -> None:
        Write.__init__(self, name, host, device, use, data)
        self._cause = cause
        self._source = source

    def details(self) -> dict[str, object]:
        return super().details() | {"cause": self._cause}

    def host_source(self) -> HostSource | None:
        return self._source

    def _part(self, use: Use, data: Bytes | Unpacked) -> Command:
        return Upload(self.name, self._host, self.device, use, data, self._cause, self._source)

    def _route(self, ahead: list[Node], internal: bool) -> routes.Route:
        source = self._source
        if source is None or source.may_be_taken is None or ahead:
            return routes.route_of(self, ahead, internal)
        shares = self.device.memory.can_share(self.uses[0][0], source)
        return routes.ON_THE_SPOT if shares else routes.route_of(self, ahead, internal)

    def _copy_in_place(self, node: Node) -> None:
        storage, memory, source = self.uses[0][0], self.device.memory, self._source
        if source is None or source.may_be_taken is None or not memory.can_share(storage, source):
            Write._copy_in_place(self, node)
        else:
            memory.share(storage, source)


class Arrival(Upload):
    """The second half of a small migration, whose first half is a Read. Each half can ride
    beside its device's kernels, so a halo needs no copy thread."""

    __slots__ = ("_from",)
    kind: ClassVar[str] = "migration"

    def __init__(
        self,
        host: Host,
        device: DeviceState,
        use: Use,
        data: Bytes,
        cause: str,
        origin: DeviceState,
    ) -> None:
        Upload.__init__(self, "migration", host, device, use, data, cause)
        self._from = origin

    def details(self) -> dict[str, object]:
        return super().details() | _named(self._from)

    def _count(self, node: Node) -> None:
        _count_migration(self.device, self.nbytes)


class Migration(Transfer):
    """Brings a range from one device to another, because the Op called `cause` needs it."""

    __slots__ = ("_cause", "origin")
    kind: ClassVar[str] = "migration"
    migrates = True

    origin: DeviceState

    def __init__(
        self, host: Host, device: DeviceState, use: Use, origin: DeviceState, cause: str
    ) -> None:
        Command.__init__(self, "migration", device, (use,))
        self.nbytes = use[2] - use[1]
        self.pace = device.transfer_paces[self.nbytes.bit_length()]
        self.own_timeline = device.upload if routes.is_one_copy(origin, device, use) else None
        self.needs_bounce = False
        self.origin = origin
        self._host, self._flat, self._cause = host, None, cause

    def needs(self) -> Sequence[Use]:
        return [(*self.uses[0][:3], WRITE)]

    def origins(self) -> Sequence[tuple[DeviceState, int, int]]:
        return [(self.origin, self.uses[0][1], self.uses[0][2])]

    def parts(self, nbytes: int) -> Iterator[Command]:
        for use in cut_use(self.uses[0], nbytes):
            yield Migration(self._host, self.device, use, self.origin, self._cause)

    def details(self) -> dict[str, object]:
        return super().details() | {"cause": self._cause} | _named(self.origin)

    def start(self, node: Node) -> bool | None:
        storage, lo, hi, _ = self.uses[0]
        if not self.origin.memory.sources_of(storage, node, lo, hi):
            return True  # Every writer of its rows has failed, and their readers know.
        return super().start(node)

    def _enqueue(self, node: Node, calls: Any, queue: api.Queue, flat: Bytes) -> api.Event:
        storage, lo, hi, _ = self.uses[0]
        source = self.origin.memory.block_of(storage, node, lo)
        target = self.device.memory.block_to_write(storage, node, lo)
        return api.copy(queue, source.mem, target.mem, hi - lo, lo - source.lo, lo - target.lo)

    def _stage(self, node: Node) -> StagedCopy:
        target = target_end(self.device, node, self.uses[0])
        moves = moves_from(self.origin, node, self.uses[0], target, target.block.lo)
        return StagedCopy(self._host.threads, moves)

    def _count(self, node: Node) -> None:
        storage, lo, hi, _ = self.uses[0]
        _count_migration(self.device, self.nbytes)
        self.origin.counters.bytes_out += self.origin.memory.bytes_sent(storage, node, lo, hi)


def _named(origin: DeviceState) -> dict[str, object]:
    return {"from": f"{origin.index}: {origin.name}"}


def _count_migration(device: DeviceState, nbytes: int) -> None:
    device.counters.bytes_in += nbytes
    device.counters.migrations += 1
    device.counters.migrated_bytes += nbytes


class Mover:
    """The planner asks it for what the coherence map has found missing."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._graph = host.graph

    def _upload(self, use: Use, source: HostSource, device: DeviceState, cause: str) -> Command:
        data = source.bytes
        if data is None:
            return FirstZeros(device, use)
        if use[2] - use[1] < use[0].nbytes:
            data = data[use[1] : use[2]]
        return Upload("upload", self._host, device, use, data, cause, source)

    def migrate(self, storage: Storage, run: Run, cause: Node) -> Sequence[Node]:
        graph, host, device, origin = self._graph, self._host, device_of(cause), run.place
        use = storage, run.lo, run.hi, READ
        # A copy that is doomed may still be writing there.
        after = [segment.replicas[device] for segment in run.segments if device in segment.replicas]
        sources = run.sources if len(run.sources) == 1 else list(dict.fromkeys(run.sources))
        as_one = len(sources) == 1 or all(map(is_sound, sources))
        if type(origin) is not DeviceState:
            node = graph.helper(self._upload(use, origin, device, cause.name))
        elif as_one and not storage.paged and routes.is_relayed(origin, device, use):
            relay = np.empty(run.hi - run.lo, np.uint8)
            read = graph.helper(Read("migration", host, use, relay, relay).at(origin))
            graph.add(read, [], sources, True)
            after, sources = [*after, read], [read]
            node = graph.helper(Arrival(host, device, use, relay, cause.name, origin))
        else:
            node = graph.helper(Migration(host, device, use, origin, cause.name))
        if type(origin) is DeviceState:
            storage.moved = cause.has_moved_data = True
        if as_one:
            # It may start now, so that its cause can follow it at once.
            graph.add(node, after, sources, True)
            return [node] * len(run.sources)
        # The rows have several writers, and the failure of one must not spoil the others' rows.
        # So the copy only waits for them, and each one's rows arrive through a join of their own.
        graph.add(node, after + sources, [])
        rows: dict[Node, list[Use]] = {source: [] for source in sources}
        for source, segment in zip(run.sources, run.segments, strict=True):
            rows[source].append((storage, segment.lo, segment.hi, READ))
        arrivals = {source: graph.join([node], [source, node], rows[source]) for source in sources}
        return [arrivals[source] for source in run.sources]
