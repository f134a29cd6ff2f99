"""Recorded commands, and cutting their rounds into batches that cost only what the driver does.

A *batch* is one node for many steps of one device. Each launch in it has a kernel object of its
own, whose arguments are set once, and only the first and the last have an event.

- A batch should take no more than `_LONGEST`, so that other work gets its turn. The steps of one
  kernel and size share a learnt time. Until that is known, each goes alone. Their numbers or
  their data may make them differ, so those of a batch that takes far too long get a time each.
- A launch that needs copies made for it, of an image or of an unaligned view, always goes alone,
  as the ordinary command that it is. So do a call, a fill that takes several commands, an array
  expression until it is built, and every step while its buffers are paged.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from aiocl._commands.compute import Computed, Copy, Fill
from aiocl._commands.device_state import DeviceState
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch, Pending
from aiocl._commands.work import device_of
from aiocl._core.node import Command, Node
from aiocl._core.pace import UNKNOWN, Pace, share
from aiocl._core.timeline import Timeline
from aiocl._driver import api, bare, fills
from aiocl._features.placing.band import Band
from aiocl._features.placing.series import Series
from aiocl._features.replay.usage import Usage

NAME = "replay"

_LONGEST = 2e-3
_FAR_TOO_LONG = 8 * _LONGEST  # More than a late poll explains.
# In halves of a command, as the window counts. A launch without an event is one half, though it
# takes only a third of the room in NVIDIA's queue. Two batches fit the usual window.
_HEAVIEST = 120
_SPARE_BATCHES = 32


class Step:
    __slots__ = (
        "_borrowed",
        "_bound_in",
        "_lender",
        "arguments",
        "batched",
        "command",
        "halves",
        "pace",
    )

    def __init__(self, command: Command, pace: Pace) -> None:
        self.pace = pace
        self.command = command
        self.batched = command  # What stands for it in a batch.
        self.halves = 1 if isinstance(command, Launch | Pending) else 2
        self.arguments: bare.Arguments = ()  # Of a launch that has been bound.
        self._borrowed: Entry | None = None
        self._lender: Entry
        self._bound_in = -1

    def joins_batches(self) -> bool:
        if isinstance(self.batched, Pending):
            self.batched = self.batched.as_launch() or self.batched
        launch = self.batched
        if self._borrowed is not None or type(launch) is Copy:
            return True
        if type(launch) is Fill:
            return launch.uses[0][2] < fills.REACH
        if not isinstance(launch, Launch) or isinstance(launch, Band):
            return False
        if launch.views and launch.offsets() is None:
            return False
        if launch.views and launch.entry.with_offsets is None:
            launch.build.variant(launch.device, "")
            return False
        return True

    def bind(self, node: Node, queue: bare.Queue) -> None:
        """Give its buffers memory, and set a launch's arguments unless that is where it was."""
        launch, memory = self.batched, device_of(self.command).memory
        for storage, lo, _, _ in launch.uses:
            memory.block_of(storage, node, lo)
        if not isinstance(launch, Launch) or self._bound_in == memory.generation:
            return
        entry, values = launch.entry, launch.values
        if launch.views and entry.with_offsets is not None:
            entry, values = entry.with_offsets, [*values, *(launch.offsets() or ())]
        if self._borrowed is None:
            self._lender, self._borrowed = entry, entry.borrow()
        self.arguments = queue.prepare(self._borrowed.bind(node, values, None), *launch.sizes)
        self._bound_in = memory.generation

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        if self.arguments:
            return bare.launch_with_event(timeline.queue, self.arguments)
        fill_or_copy: Any = self.command
        event: api.Event = fill_or_copy.submit(node, timeline)
        return event

    def __del__(self) -> None:
        """Any thread."""
        if self._borrowed is not None:
            self._lender.spares.append(self._borrowed)


class _Together(Pace):
    """What a batch takes is shared among its steps."""

    __slots__ = ("_steps",)

    def __init__(self, steps: list[Step]) -> None:
        super().__init__(UNKNOWN)
        self._steps = steps

    def learn(self, seconds: float, watched: bool = True) -> None:
        # First, so that the later steps of their kinds learn it too.
        share([step.pace for step in self._steps], seconds, at_most=False)
        for step in set(self._steps) if seconds > _FAR_TOO_LONG else ():
            step.pace = Pace(step.pace.seconds)
        super().learn(seconds, watched)


class Batch(Computed):
    __slots__ = ("_bare_queue", "_bound_in", "_launches", "_runs", "_steps")

    kind: ClassVar[str] = NAME
    is_series: ClassVar[bool] = True

    def __init__(self, steps: list[Step], queue: bare.Queue) -> None:
        device = device_of(steps[0].command)
        usage = Usage((device, step.command.uses) for step in dict.fromkeys(steps))
        name = steps[0].command.name if len(steps) == 1 else NAME
        super().__init__(name, device, usage.uses)
        self.timeline = device.compute
        self.pace = steps[0].pace if len(steps) == 1 else _Together(steps)
        self._steps = steps
        self._launches = sum(isinstance(step.batched, Launch) for step in steps)
        self._bare_queue = queue
        self._bound_in = -1
        # The steps between the first and the last: launches in a row, and fills and copies.
        self._runs: list[Any] = []

    def details(self) -> dict[str, object]:
        return {"steps": len(self._steps)}

    def parts(self, nbytes: int) -> Iterator[Command]:
        for step in self._steps:
            command: Any = step.command
            yield from command.parts(nbytes) or (command,)

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        device: DeviceState = self.device
        if self._bound_in != device.memory.generation:
            self._bind(node)
        event = self._steps[0].submit(node, timeline)
        if len(self._steps) > 1:
            timeline.note_several(node, [event], len(self._steps) - self._launches // 2 + 1)
            try:
                event = self._submit_the_rest(node, timeline)
            except api.Error as error:
                # Some steps are on their way, so the node can be neither retried nor failed yet.
                device.graph.doom_with(node, device.error(NAME, api.code_of(error)))
                return _end_of(timeline.queue) or event
        device.counters.kernels += self._launches
        return event

    def _submit_the_rest(self, node: Node, timeline: Timeline) -> api.Event:
        for run in self._runs:
            if type(run) is list:
                bare.launch(timeline.queue, self._bare_queue, run)
            else:
                run.submit(node, timeline)
        return self._steps[-1].submit(node, timeline)

    def circumstances(self) -> str:
        return self._steps[0].command.circumstances()

    def _bind(self, node: Node) -> None:
        for step in dict.fromkeys(self._steps):
            step.bind(node, self._bare_queue)
        runs: list[Any] = []
        for step in self._steps[1:-1]:
            if not step.arguments:
                runs.append(step.command)
            elif runs and type(runs[-1]) is list:
                runs[-1].append(step.arguments)
            else:
                runs.append([step.arguments])
        self._runs, self._bound_in = runs, self.device.memory.generation


def _end_of(queue: api.Queue) -> api.Event | None:
    """If the driver refuses even a marker, the one way left is to wait for the queue."""
    with contextlib.suppress(api.Error):
        return api.marker(queue)
    with contextlib.suppress(api.Error):
        queue.finish()
    return None


def _kind_of(command: Command) -> object:
    if isinstance(command, Launch):
        return command.entry, command.sizes
    if isinstance(command, Pending):
        return command.pace
    return type(command), command.device, sum(hi - lo for _, lo, hi, _ in command.uses)


class Script:
    """The steps of a recording. Its methods run under the lock."""

    def __init__(self, commands: Sequence[Command]) -> None:
        paces: defaultdict[object, Pace] = defaultdict(lambda: Pace(UNKNOWN, depth=1))
        self.steps = [Step(command, paces[_kind_of(command)]) for command in commands]
        self.usage = Usage((command.device, command.uses) for command in commands)
        self.devices = list(dict.fromkeys(command.device for command in commands))
        # Each device and buffer that a step brings together.
        self.kept = list({(c.device, use[0]): None for c in commands for use in c.uses})
        self.is_timed = False  # A round has ended.
        self._batches: dict[tuple[int, int], Batch] = {}
        self._queue = bare.Queue()

    def cut(self, first: int, end: int) -> tuple[Command, int]:
        """The command for some of the steps `first:end`, and their number. The steps of each
        round are numbered on from those of the one before."""
        steps = self.steps
        start = first % len(steps)
        device = device_of(steps[start].command)
        count, halves, seconds = 0, 0, 0.0
        for step in steps[start : start + _HEAVIEST] if self._is_plain(device) else ():
            fits = halves + step.halves <= _HEAVIEST and seconds + step.pace.seconds <= _LONGEST
            if (count and not fits) or step.command.device is not device:
                break
            if not (step.arguments or step.joins_batches()):
                break
            count, halves, seconds = count + 1, halves + step.halves, seconds + step.pace.seconds
        if not count:
            command = steps[start].command
            return command.again() if isinstance(command, Series) else command, 1
        rounds = 1
        if count == len(steps):
            rounds = max(
                min(_HEAVIEST // halves, int(_LONGEST / seconds), (end - first) // count), 1
            )
        batch = self._batch(start, count, rounds)
        if count * rounds > 1:
            batch.pace.seconds = seconds * rounds
        else:
            batch.pace = steps[start].pace
        return batch, count * rounds

    def _is_plain(self, device: DeviceState) -> bool:
        """Whether none of its buffers is paged. If one is, all are, or will be at the call."""
        graph, uses = device.graph, self.usage.uses
        return not (graph.is_rationed or (uses and uses[0][0].paged))

    def _batch(self, start: int, count: int, rounds: int) -> Batch:
        batch = self._batches.get((start, count * rounds))
        if batch is None:
            if len(self._batches) > len(self.steps) + _SPARE_BATCHES:
                self._batches.clear()
            batch = Batch(self.steps[start : start + count] * rounds, self._queue)
            self._batches[start, count * rounds] = batch
        return batch
