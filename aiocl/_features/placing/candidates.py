"""`rt.auto`, and what else the runtime needs to know of a call to choose its device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

from aiocl._api import checks
from aiocl._api.buffer import Buffer
from aiocl._api.data import Data
from aiocl._api.launcher import Launcher
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch
from aiocl._core.node import FEW, READ, Command, Node
from aiocl._core.planner import Prerequisites
from aiocl._errors import DeviceLostError
from aiocl._features.placing.auto import for_good, is_brief, place, stay
from aiocl._features.placing.costs import Costs

if TYPE_CHECKING:
    from aiocl._api.device import Device
    from aiocl._api.runtime import Runtime


_HOLDERS = Data, tuple, list, dict


class Auto:
    """The type of `rt.auto`, which a launch takes in the place of a device."""

    __slots__ = ("_runtime",)

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(self, "Use device.runtime.auto where the job runs.")

    def __repr__(self) -> str:
        return "<rt.auto>"


def distances(costs: Costs, devices: Sequence[Device], item: object) -> dict[Any, float] | None:
    """For a job whose item is a buffer, or a small tuple, list or dict with some."""
    if len(devices) == 1 or not isinstance(item, _HOLDERS):
        return None
    parts: Any = (
        (item,) if isinstance(item, Data) else item.values() if isinstance(item, dict) else item
    )
    engine = costs.engine
    uses = [
        (part._storage, part._lo, part._hi, READ)
        for part in islice(parts, FEW)
        if isinstance(part, Data) and part._storage.owner is engine.planner and part.nbytes
    ]
    if not uses:
        return None
    with engine.lock:
        seconds = costs.distances(uses)
    return None if seconds is None else dict(zip(devices, seconds, strict=True))


class Candidates:
    """A kernel's launchers for some devices, of which the runtime is to choose."""

    __slots__ = ("_engine", "_name", "_peers", "_runtime", "_stayed")

    def __init__(self, name: str, runtime: Runtime, launchers: Sequence[Launcher]) -> None:
        self._name = name
        self._runtime = runtime
        self._engine = runtime._engine
        # Of the last launch that stayed on each device: its size, and its buffers' positions.
        self._stayed: dict[Launcher, tuple[Any, list[int]]] = {}
        self._take(launchers)

    def _take(self, launchers: Sequence[Launcher]) -> None:
        # A typedef may differ between devices, and the arguments then suit only some.
        self._peers = {
            one: [other.entry for other in launchers if other.takes_the_same_as(one)]
            for one in launchers
        }

    def describe_for_any(
        self, work: Any, group: Any, offset: Any, args: tuple[Any, ...]
    ) -> tuple[Launcher, Command, list[Entry]]:
        """The call as a command for the first device that takes it, and where else it may go."""
        self._engine.admission.check()
        for launcher in self._peers:
            if launcher.entry.device.lost:
                self._take([other for other in self._peers if other is not launcher])
        peers = self._peers
        for launcher, entries in peers.items():
            try:
                return launcher, launcher.describe(work, group, offset, args), entries
            except (TypeError, ValueError):
                if launcher is next(reversed(peers)):
                    raise
        raise DeviceLostError(f"{self._name}: every device that it may run on has been lost.")

    def recall(self, work: Any, group: Any, offset: Any, args: tuple[Any, ...]) -> Node | None:
        """Where a launch has stayed with its data, one that is just like it does too."""
        for launcher, (last_work, positions) in self._stayed.items():
            if type(work) is not type(last_work) or work != last_work:
                continue
            device, writers = launcher.entry.device, []
            try:
                for at in positions:
                    data = args[at] if type(args[at]) is Buffer else args[at]._data
                    if (writer := data._storage.whole.replicas.get(device)) is None:
                        break
                    writers.append(writer)
                else:
                    if self._engine.graph.follow_until and is_brief(launcher.entry, writers):
                        break
            # It has other arguments or several segments, or another thread has polled.
            except (AttributeError, IndexError, ValueError, ZeroDivisionError):
                return None
        else:
            return None
        return launcher.recall(work, group, offset, args)

    def launch(
        self, work: Any, group: Any, offset: Any, args: tuple[Any, ...], wait_for: Prerequisites
    ) -> Node:
        command = self.describe(work, group, offset, args)
        # Only a launch that has stayed, or had no choice, comes back without a reason.
        if type(command) is Launch and not self._runtime._recorders.tapes:
            launcher = next(each for each in self._peers if each.entry is command.entry)
            positions = [converter.position for converter, _, _ in launcher.accesses(args)]
            size = work if type(work) is int else command.sizes[0]
            # A new dict, since another thread may be going through the old one.
            self._stayed = self._stayed | {launcher: (size, positions)}
            return launcher.submit(command, args, wait_for)
        return self._engine.planner.submit(command, wait_for)

    def describe(self, work: Any, group: Any, offset: Any, args: tuple[Any, ...]) -> Command:
        _, command, entries = self.describe_for_any(work, group, offset, args)
        if len(entries) > 1 and isinstance(command, Launch):
            with self._engine.lock:
                command = self._choose(command, entries)
        return command

    def note_moves(self, args: tuple[Any, ...]) -> None:
        """The runtime has chosen them."""

    def _choose(self, launch: Launch, entries: list[Entry]) -> Launch:
        for storage, _, _, _ in launch.uses:
            if storage.owner is not self._engine.planner:
                return launch  # The planner will refuse it.
        costs, graph = self._runtime._costs, self._engine.graph
        if (tape := self._runtime._recorders.callers()) is not None:
            return for_good(costs, launch, entries, tape.commands[-1:])
        if (staying := stay(costs, launch, entries)) is not None:
            return staying
        costs.wake()
        priority = graph.callers_priority() if graph.ranked else None
        placed = place(costs, launch, entries, priority)
        if launch.suits(placed.entry, launch.uses):
            return placed
        # If it suits none, its Op will say why.
        able = [entry for entry in entries if launch.suits(entry, launch.uses)]
        return place(costs, launch, able, priority) if able else launch
