"""One in-order queue, and the window that decides how much the driver gets.

A driver cannot give a command back, and NVIDIA's blocks at the 340th. So work is held here, and
only a few milliseconds of it are submitted:

- The expected times of the commands in flight must fit the window.
- Their number is limited too. The limit starts at two whenever the stream has run dry, and grows
  as commands finish, because the same kernel may take a microsecond in one burst and a second in
  the next.
- While Python is busy elsewhere, the progress thread gets a turn only every 5 ms. The stream is
  then `away`, and both bounds are wider.

A small transfer may *ride* in the compute stream, behind the kernels that it waits for anyway.
Riders do not count towards the limit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from time import perf_counter, perf_counter_ns
from typing import Any, Protocol

from aiocl._core import pace
from aiocl._core.failures import Failure
from aiocl._core.graph import Graph
from aiocl._core.node import Command, Node
from aiocl._core.priorities import NodeLine
from aiocl._driver import api, gil
from aiocl._driver.threads import SHORTEST_NAP, nap_after

_FIRST_LIMIT = 2
_MOST, _MOST_AWAY = 64, 256
_MOST_RIDERS = 128
_WINDOW_AWAY = 0.016
_LOOK_BACK = 8  # Riders in a row, after which transfers take their own streams.
_EARLY = 150e-6  # How long before an expected end the progress thread wakes.


class Queued(Command):
    """A command that may go into a stream."""

    __slots__ = ("pace",)

    pace: pace.Pace

    def submit(self, node: Node, stream: Stream) -> api.Event | None:
        """Enqueue the driver's commands and return the last event. It is tried again if it
        raises for lack of memory. `None` says that it has sent the node another way."""
        raise NotImplementedError

    def weight(self) -> int:
        """Of a series: how many commands it counts as."""
        return 1

    def host_memory(self) -> object:
        """What the driver's command reads or writes there."""
        return None


def command_of(node: Node) -> Queued:
    """The command of a node that is in a stream."""
    return node.command  # type: ignore[return-value]


class Faults(Protocol):
    def refuse(self, node: Node, code: int) -> None: ...

    def fail(self, node: Node, code: int) -> None: ...

    def examine(self, stream: Stream, then: Callable[[], None]) -> None: ...


class Stream:
    def __init__(
        self,
        make_queue: Callable[[bool], api.Queue],
        profile: bool,
        graph: Graph,
        faults: Faults,
        window: float,
        takes_riders: bool = False,
    ) -> None:
        self.queue: Any = make_queue(profile)  # None once closed.
        self.inflight: list[Node] = []  # Oldest first.
        self._line = NodeLine()
        self.ready = self._line.entries  # Empty if no node is in line.
        self.load = 0.0  # The expected seconds of what is in flight.
        self.away = False
        self.unflushed = False
        # Of a lost device. Dropping an unfinished copy's event would block, and the driver may
        # still use its array.
        self.lost_work: list[object] = []
        self._make_queue = make_queue
        self._graph = graph
        self._faults = faults
        self._takes_riders = takes_riders
        self._window = self._usual_window = window
        self._limit = _FIRST_LIMIT  # Zero while the stream is paused.
        self._count = 0  # The driver's commands in flight, apart from riders.
        self._since = 0.0  # When the oldest command in flight could start,
        self._running_at = 0.0  # and when it was last seen unfinished.
        self._just_ended = False
        self._pauses = 0
        self._lost = False
        self._has_doomed = False
        self._examining = False  # A vague failure is not concluded until its cause is known.
        self._examined = False
        self._next_queue: api.Queue | None = None

    def takes_rider(self, prerequisites: list[Node], load: float) -> bool:
        """Whether a transfer could join without waiting for any unrelated kernel."""
        if self.load > load or not self._limit or len(self.inflight) - self._count >= _MOST_RIDERS:
            return False
        for node in self.inflight[: -_LOOK_BACK - 1 : -1]:
            if node in prerequisites:
                return True
            if not node.command.may_ride:
                return False
        return len(self.inflight) < _LOOK_BACK

    def offer(self, node: Node, command: Queued, first_in_line: bool = False) -> bool:
        """Submit a node that may start, or else put it in line and return False.

        Whoever offers a rider has asked `takes_rider`, so that is always submitted.
        """
        count, expected = self._count, command.pace
        rides = command.may_ride and self._takes_riders
        if not rides and (
            count >= self._limit
            or (count >= expected.depth and self.load >= self._window)
            or (self.ready and not first_in_line)
        ):
            self._keep(node, first_in_line)
            return False
        graph = self._graph
        before = perf_counter_ns() if graph.observers else 0
        # Not after the call: the driver's threads may take this one's core and run it all.
        began = 0.0 if self.inflight else perf_counter()
        try:
            event = node.event = command.submit(node, self)
        except Exception as error:
            self._refused(node, error)
            return True
        if event is None:
            return True
        if before:
            node.times = before, before
        graph.submitted(node, self)
        self.load += expected.seconds
        if not rides:
            weight = command.weight() if command.is_series else 1
            self._count = count + weight + len(node.earlier_events)
        if self.inflight:
            self.unflushed = True
        else:
            self._get_going(began)
        self.inflight.append(node)
        return True

    def _keep(self, node: Node, first_in_line: bool) -> None:
        if self._lost:
            self._faults.fail(node, api.DEVICE_NOT_AVAILABLE)
        else:
            self._line.join(node, first_in_line)

    def _get_going(self, began: float) -> None:
        """The first command is in, and the device should start before anything else is done."""
        try:
            api.flush(self.queue)
        except api.Error:
            self.unflushed = True  # The next poll meets the error again, and handles it.
        if self._limit and began - self._since > self._window:  # A new burst begins.
            self._limit = _FIRST_LIMIT
        self._since = self._running_at = began

    def _refused(self, node: Node, error: Exception) -> None:
        if not isinstance(error, api.Error | MemoryError):
            # Its frames hold OpenCL objects, which must not outlive their owners.
            self._graph.fail_with(node, error.with_traceback(None))
        elif api.is_vague(code := api.code_of(error)):
            self._graph.submitted(node)
            self._faults.examine(self, functools.partial(self._refuse_examined, node, code))
        else:
            self._faults.refuse(node, code)

    def _refuse_examined(self, node: Node, code: int) -> None:
        self._graph.take_back(node)
        self._faults.refuse(node, code)

    def poll(self, demand: bool) -> bool:
        """Retire what has finished and submit more. Returns whether anything finished.

        `demand` says that more work is on its way, so a stream that runs dry keeps its limit.
        """
        inflight = self.inflight
        count, trouble = 0, self._has_doomed
        try:
            if self.unflushed:
                self.unflushed = False
                api.flush(self.queue)
            query, what = api.query, api.STATUS
            for node in inflight:
                status = query(node.event, what)
                if status or node.earlier_events:
                    if status > 0:
                        break
                    trouble = trouble or status < 0 or node.failure is not None
                    for earlier in node.earlier_events:  # `_status_of` would wait for each.
                        trouble = trouble or query(earlier, what) != 0
                count += 1
            if not count:
                self._running_at, self._just_ended = perf_counter(), False
                return False
            if not trouble:  # Only a wait is a synchronisation point.
                (gil.wait if self.away else api.wait)(inflight[count - 1].event)
        except api.Error as error:
            # A driver that cannot even answer has lost its device, whatever the code.
            code = api.code_of(error)
            self._give_up(code if code in api.LOST else api.DEVICE_NOT_AVAILABLE)
            return True
        if trouble and self._is_in_doubt(inflight[:count]):
            return False

        finished = inflight[:count]
        del inflight[:count]
        self._resize(finished, demand)
        if trouble:
            self._conclude_one_by_one(finished)
        else:
            self._graph.retire(finished)
        if self._next_queue is not None and not inflight:
            self._change_queue()
        if self.ready or self._graph.runnable:
            self._pump()
        return True

    def _give_up(self, code: int) -> None:
        node = self.inflight.pop(0)
        self.lost_work.append(_remains(node))
        self._faults.fail(node, code)

    def _is_in_doubt(self, finished: list[Node]) -> bool:
        if self._examined:
            self._examined = False
        elif not self._examining and any(api.is_vague(_status_of(node)) for node in finished):
            self._examining = True
            self._faults.examine(self, self._end_doubt)
        return self._examining

    def _end_doubt(self) -> None:
        self._examining, self._examined = False, True

    def _resize(self, finished: list[Node], demand: bool) -> None:
        """Learn from the time that `finished` took, and set the limit."""
        inflight, now = self.inflight, perf_counter()
        first = command_of(finished[0]).pace
        if len(finished) == 1:
            # It ended at some time after it was last seen running.
            least, most = self._running_at - self._since, now - self._since
            if (demand or self.ready) and not inflight and least <= first.seconds < most:
                first.learn(
                    first.seconds
                )  # Python is the slow party, so the window must not shrink.
            else:
                first.learn(most, watched=self._just_ended or 2 * least > most)
        else:
            self._learn_from_several(finished, now)
        count = self._count
        self.load, self._count = self._weigh() if inflight else (0.0, 0)
        self._since = self._running_at = now
        self._just_ended = False
        if not self._limit:
            return
        if not (inflight or demand or self.ready):
            self._limit = _FIRST_LIMIT
        elif self.away:
            self._limit = _MOST_AWAY
        elif self._limit != _MOST:
            self._limit = min(self._limit + 2 * max(count - self._count, len(finished)), _MOST)

    def _learn_from_several(self, finished: list[Node], now: float) -> None:
        paces = [command_of(node).pace for node in finished]
        waited = self._running_at - self._since
        if waited:
            # The first was seen running, so all the others ran since. If one of them is of its
            # kind, it was slow only because the driver's threads had to wait for a core.
            first = paces.pop(0)
            if first not in paces and (waited > first.seconds or first.depth == 1):
                first.learn(waited)
        # A queue that has run dry may have done so long ago, which says nothing of its commands.
        pace.share(paces, now - self._running_at, at_most=not self.inflight)

    def _weigh(self) -> tuple[float, int]:
        load, count = 0.0, 0
        for node in self.inflight:
            command = command_of(node)
            load += command.pace.seconds
            if not (command.may_ride and self._takes_riders):
                count += (command.weight() if command.is_series else 1) + len(node.earlier_events)
        return load, count

    def _conclude_one_by_one(self, finished: list[Node]) -> None:
        """Drivers disagree on the status of a command behind a failed one, so ask the graph."""
        graph = self._graph
        for node in finished:
            graph.doom((node,))
            if node.failure is not None:
                graph.fail(node, node.failure)
            elif (status := _status_of(node)) < 0:
                self._faults.fail(node, status)
            else:
                graph.retire((node,))
        graph.doom(self.inflight)
        self._has_doomed = any(node.failure is not None for node in self.inflight)

    def _pump(self) -> None:
        """Submit from the line. What each command sets free goes first: a rider must come right
        behind its kernel, and on NVIDIA a kernel waits for every copy submitted before it."""
        graph = self._graph
        while True:
            if graph.runnable:
                graph.advance()
            if (node := self._line.take()) is None:
                return
            if graph.may_start(node) and not self.offer(node, command_of(node), True):
                return

    def set_away(self, away: bool) -> None:
        self.away = away
        self._window = _WINDOW_AWAY if away else self._usual_window

    def time_left(self, now: float, runs: int = 1) -> float | None:
        """Until the oldest command should end, if its kind has taken a steady time for `runs`."""
        expected = command_of(self.inflight[0]).pace
        return self._since + expected.seconds - now if expected.steady >= runs else None

    def running_for(self, now: float) -> float:
        return now - self._since

    def nap(self, now: float, longest: float) -> float:
        """How long a thread should sleep before it polls again."""
        left = self.time_left(now)
        if left is None:
            return nap_after(now - self._since, longest)
        return max(left - _EARLY, SHORTEST_NAP) if left > 0 else nap_after(-2 * left, longest)

    def event_to_await(self) -> api.Event:
        """The next event whose end matters. A thread that woke at each of many brief commands
        would take the core from the driver's own threads."""
        seconds, inflight = 0.0, self.inflight
        node = inflight[0]
        for node in inflight[: len(inflight) // 2] if self.ready else ():
            seconds += command_of(node).pace.seconds
            if node.waiters or node.successors or seconds > self._window / 4:
                break
        event: api.Event = node.event
        return event

    def waited(self, event: api.Event, status: int) -> None:
        """A thread's wait for this event has returned, which times it exactly."""
        if status in api.LOST and self.inflight and api.status_of(event) > 0:
            self._give_up(status)
        elif self.inflight and self.inflight[0].event is event:
            self._just_ended = True

    def recall(self) -> list[Node]:
        """Give up the nodes that are in line."""
        return self._line.take_all()

    def pause(self) -> None:
        self._pauses += 1
        self._limit = 0

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._limit = _FIRST_LIMIT
            self._pump()

    def set_profiling(self, profile: bool) -> None:
        """Change queues, once the present one is empty: order holds only within one."""
        queue = self._make_queue(profile)
        if self._next_queue is None:
            self.pause()
        self._next_queue = queue
        if not self.inflight:
            self._change_queue()

    def _change_queue(self) -> None:
        assert self._next_queue is not None
        self.queue, self._next_queue = self._next_queue, None
        self.resume()

    def lose(self, failure: Failure) -> None:
        """The device is gone, and so is all that is in flight or in line."""
        self.pause()
        self._lost, self.unflushed = True, False
        self.lost_work += map(_remains, self.inflight)
        nodes = [*self.inflight, *self._line.take_all()]
        self.inflight.clear()
        for node in nodes:
            self._graph.fail(node, failure)

    def close(self) -> None:
        self.queue = self._next_queue = None


def _remains(node: Node) -> object:
    return node.event, command_of(node).host_memory()


def _status_of(node: Node) -> int:
    """The worst status of a node's commands, which are over."""
    return min(api.status_of(event) for event in (*node.earlier_events, node.event))
