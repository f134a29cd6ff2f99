"""One in-order queue: the work that its driver has, and the window that decides how much that is.

A driver cannot give a command back, and NVIDIA's blocks at the 340th. So work is held here, and
only a few milliseconds of it are submitted:

- The expected times of the commands in flight must fit the window.
- Their number is limited too. The limit starts at two whenever the timeline has run dry, and grows
  as commands finish, because the same kernel may take a microsecond in one burst and a second in
  the next.
- While Python is busy elsewhere, the progress thread gets a turn only every 5 ms. The timeline is
  then `away`, and both bounds are wider.

A small transfer may *ride* in the compute timeline, behind the kernels that it waits for anyway.
Riders do not count towards the limit.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from time import perf_counter, perf_counter_ns
from typing import Any, Protocol

from aiocl._core import pace
from aiocl._core.failures import Failure
from aiocl._core.graph import Graph
from aiocl._core.node import SUBMITTED, Node
from aiocl._core.priorities import NodeLine
from aiocl._core.queued import Detour, Prepared, command_of
from aiocl._core.scopes import current_scope
from aiocl._core.spoils import Spoils
from aiocl._driver import api, gil
from aiocl._driver.threads import SHORTEST_NAP, nap_after

_FIRST_LIMIT = 2
_MOST, _MOST_AWAY = 64, 256
_MOST_RIDERS = 128
_WINDOW_AWAY = 0.016
_LOOK_BACK = 8  # Riders in a row, after which transfers take their own timelines.
_TRIFLE = 100e-6  # Below this, the times of commands make no difference to anything.
_EARLY = 150e-6  # How long before an expected end the progress thread wakes.


_new = object.__new__
_pace_of, _weight_of = attrgetter("command.pace"), attrgetter("weight")
_seconds_of = attrgetter("command.pace.seconds")


class Faults(Protocol):
    def refuse(self, node: Node, code: int) -> None: ...

    def fail(self, node: Node, code: int) -> None: ...

    def examine(self, timeline: Timeline, then: Callable[[], None]) -> None: ...


class Timeline:
    def __init__(
        self,
        make_queue: Callable[[bool], api.Queue],
        profile: bool,
        graph: Graph,
        faults: Faults,
        window: float,
    ) -> None:
        self.queue: Any = make_queue(profile)  # None once closed.
        self.inflight: list[Node] = []  # Oldest first.
        self.count = 0  # Their weights together,
        self.limit = _FIRST_LIMIT  # and the most that this may be. It is zero during a pause.
        self.load = 0.0  # Their expected seconds,
        self.window = self._usual_window = window  # and the most of those.
        self._line = NodeLine()
        self.line = self._line.entries  # Empty if no node waits for room.
        self.away = False
        self.unflushed = False
        # Of a lost device. Dropping an unfinished copy's event would block, and the driver may
        # still use its array.
        self.lost_work: list[object] = []
        self._make_queue = make_queue
        self._graph = graph
        self._faults = faults
        self._since = 0.0  # When the oldest command in flight could start,
        self._running_at = 0.0  # and when it was last seen unfinished.
        self._just_ended = False
        self._pauses = 0
        self._lost = False
        self._needs_care = False  # Some node in flight has failed, or has several events.
        self._examining = False  # A vague failure is not concluded until its cause is known.
        self._examined = False
        self._next_queue: api.Queue | None = None
        self._queues = {profile: self.queue}  # By whether they record times.

    def makes_room(self) -> bool:
        """Whether any command could be submitted now. If only the limit is in the way, a poll costs
        less than holding the command, and raises the limit too."""
        if self.line or self.load >= self.window:
            return False
        if self.count < self.limit:
            return True
        return bool(self.limit) and self.poll(True) and self.count < self.limit and not self.line

    def takes_rider(self, prerequisites: list[Node] | None, load: float) -> bool:
        """Whether a transfer could join without waiting for any unrelated kernel, or for more
        than `load` seconds of work. An upload has None for `prerequisites`: only a kernel needs it,
        and that must wait for the others anyway."""
        inflight = self.inflight
        if self.load > load or not self.limit or len(inflight) - self.count >= _MOST_RIDERS:
            return False
        if prerequisites is None or not inflight or inflight[-1] in prerequisites:
            return True
        for node in inflight[: -_LOOK_BACK - 1 : -1]:
            if node in prerequisites:
                return True
            if not node.command.may_ride:
                return False
        return len(inflight) < _LOOK_BACK

    def submit(self, node: Node) -> None:
        """Give the driver a node's command. If this raises, the caller tells `refused`."""
        command: Any = node.command
        inflight = self.inflight
        if inflight:
            node.event = command.submit(node, self)
            self.unflushed = True
        else:
            began = perf_counter()  # Not afterwards: the driver's threads may run it all first.
            node.event = command.submit(node, self)
            self._get_going(began)
        node.state = SUBMITTED
        node.timeline = self
        inflight.append(node)
        self.load += command.pace.seconds
        self.count += 1

    def push(
        self,
        prepared: Prepared,
        call: object,
        event: api.Event,
        began: float,
        cleanup: Callable[[Node], None] | None = None,
    ) -> Node:
        """Make the node for a call that the driver has just been given. Riders have a `cleanup`."""
        graph = self._graph
        node = _new(Node)  # Calling the class would add a twentieth to a launch.
        node.command = prepared
        node.call = call
        node.name = prepared.name
        node.device = prepared.device
        node.event = event
        node.timeline = self
        node.state = SUBMITTED
        node.failure = None
        node.cleanup = cleanup
        node.watched = False
        node.serial = graph.serial = graph.serial + 1
        if cleanup is None:
            self.count += 1
        else:
            node.weight = 0
        if cleanup is not None and prepared.migrates:
            node.internal = True
        else:
            graph.pending += 1
            if current_scope.get() is not None:
                graph.enter_scope(node)
        if self.inflight:
            self.unflushed = True
        else:
            self._get_going(began)
        self.inflight.append(node)
        self.load += prepared.pace.seconds
        return node

    def note_several(self, node: Node, earlier: Sequence[api.Event], weight: int) -> None:
        """From `Queued.submit`: the driver has had several commands for this node."""
        node.earlier_events, node.weight, self._needs_care = earlier, weight, True
        self.count += weight - 1

    def offer(self, node: Node, first_in_line: bool = False, rides: bool = False) -> bool:
        """Submit a node of the graph, or else put it in line and return False."""
        count = self.count
        if not rides and (
            count >= self.limit
            or (self.load >= self.window and count >= command_of(node).pace.depth)
            or (self.line and not first_in_line)
        ):
            self._keep(node, first_in_line)
            return False
        before = perf_counter_ns() if self._graph.observers else 0
        try:
            self.submit(node)
        except Exception as error:
            self.refused(node, error)
            return True
        if before:
            node.times = before, before
        if node.successors is not None:
            self._graph.submitted(node, self)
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
        if self.limit and began - self._since > self.window:  # A new burst begins.
            self.limit = _FIRST_LIMIT
        self._since = self._running_at = began

    def refused(self, node: Node, error: Exception) -> None:
        if isinstance(error, Detour):
            error.take(node)
        elif not isinstance(error, api.Error | MemoryError):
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

        `demand` says that more work is on its way, so a timeline that runs dry keeps its limit.
        """
        inflight = self.inflight
        count, trouble = 0, False
        try:
            # Each is asked, since a command behind a failed one may report success.
            query, what = api.query, api.STATUS
            for node in inflight:
                if status := query(node.event, what):
                    if status > 0:
                        if self.unflushed:
                            self.unflushed = False
                            api.flush(self.queue)
                        break
                    trouble = True
                count += 1
            if not count:
                self._running_at, self._just_ended = perf_counter(), False
                return False
            if self._needs_care and not trouble:
                trouble = any(map(_has_trouble, inflight[:count]))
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
        if not inflight:
            self._needs_care = self.unflushed = False
            if self._next_queue is not None:
                self._change_queue()
        elif self._needs_care:
            self._needs_care = any(node.failure or node.earlier_events for node in inflight)
        if self.line or self._graph.runnable:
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
        inflight, count, now = self.inflight, self.count, perf_counter()
        if self.load > _TRIFLE or now - self._since > _TRIFLE:
            self._learn(finished, demand, now)
        self._since = self._running_at = now
        self._just_ended = False
        if inflight:
            self.load, self.count = sum(map(_seconds_of, inflight)), sum(map(_weight_of, inflight))
        else:
            self.load, self.count = 0.0, 0
        if not self.limit:
            return
        if not (inflight or demand or self.line):
            self.limit = _FIRST_LIMIT
        elif self.away:
            self.limit = _MOST_AWAY
        elif self.limit != _MOST:
            self.limit = min(self.limit + 2 * max(count - self.count, len(finished)), _MOST)

    def _learn(self, finished: list[Node], demand: bool, now: float) -> None:
        if len(finished) > 1:
            self._learn_from_several(finished, now)
            return
        # It ended at some time after it was last seen running.
        its, least, most = _pace_of(finished[0]), self._running_at - self._since, now - self._since
        if (demand or self.line) and not self.inflight and least <= its.seconds < most:
            its.learn(its.seconds)  # Python is the slow party, so the window must not shrink.
        else:
            its.learn(most, watched=self._just_ended or 2 * least > most)

    def _learn_from_several(self, finished: list[Node], now: float) -> None:
        paces = list(map(_pace_of, finished))
        waited = self._running_at - self._since
        if waited:
            # The first was seen running, so all the others ran since. If one of them is of its
            # kind, it was slow only because the driver's threads had to wait for a core.
            first = paces.pop(0)
            if first not in paces and (waited > first.seconds or first.depth == 1):
                first.learn(waited)
        # A queue that has run dry may have done so long ago, which says nothing of its commands.
        pace.share(paces, now - self._running_at, at_most=not self.inflight)

    def _conclude_one_by_one(self, finished: list[Node]) -> None:
        """Drivers disagree on the status of a command behind a failed one, so ask the graph."""
        graph, spoiled = self._graph, Spoils()
        for node in finished:
            graph.doom((node,), spoiled)
            if node.state != SUBMITTED:
                continue
            if node.failure is not None:
                graph.fail(node, node.failure)
            elif (status := _status_of(node)) < 0:
                self._faults.fail(node, status)
                spoiled.note(node)
            else:
                graph.retire((node,))
        graph.doom(self.inflight, spoiled)
        self._needs_care = True

    def _pump(self) -> None:
        """Submit from the line. What each command sets free goes first: a rider must come right
        behind its kernel, and on NVIDIA a kernel waits for every copy submitted before it."""
        graph = self._graph
        while True:
            if graph.runnable:
                graph.advance()
            if (node := self._line.take()) is None:
                return
            if graph.may_start(node) and not self.offer(node, True):
                return

    def set_away(self, away: bool) -> None:
        self.away = away
        self.window = _WINDOW_AWAY if away else self._usual_window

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
        for node in inflight[: len(inflight) // 2] if self.line else ():
            seconds += command_of(node).pace.seconds
            if node.waiters or node.successors or seconds > self.window / 4:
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
        self.limit = 0

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self.limit = _FIRST_LIMIT
            self._pump()

    def set_profiling(self, profile: bool) -> None:
        """Change queues, once the present one is empty: order holds only within one."""
        if self._queues.get(profile) is (self._next_queue or self.queue):
            return
        if profile not in self._queues:
            self._queues[profile] = self._make_queue(profile)
        if self._next_queue is None:
            self.pause()
        self._next_queue = self._queues[profile]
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
        self._queues.clear()


def _remains(node: Node) -> object:
    return node.event, node.call, command_of(node).host_memory()


def _has_trouble(node: Node) -> bool:
    """Of a node whose last command has succeeded. `_status_of` would wait for each."""
    for event in node.earlier_events:
        if api.query(event, api.STATUS):
            return True
    return node.failure is not None


def _status_of(node: Node) -> int:
    """The worst status of a node's commands, which are over."""
    return min(api.status_of(event) for event in (*node.earlier_events, node.event))
