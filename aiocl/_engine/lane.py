"""One in-order queue, and the window that decides how much the driver gets.

A driver cannot give a command back, and NVIDIA's blocks at the 340th. So work is held here
and only a few milliseconds of it are submitted. The window works like TCP's:

- It starts at two commands whenever the lane has run dry, and grows as commands finish.
  The same kernel may take a microsecond in one burst and a second in the next.
- Each kind of command has a `Pace`, which says how many of it make a few milliseconds.
"""

from __future__ import annotations

from collections import deque
from itertools import islice
from time import perf_counter, perf_counter_ns
from typing import TYPE_CHECKING

from aiocl._driver import api
from aiocl._driver.threads import Watch, Workers, wait_quietly
from aiocl._engine.completion import SPIN_SECONDS, yield_core
from aiocl._engine.forecast import MAX_LEAD
from aiocl._engine.node import Node
from aiocl._engine.pace import MAX_WINDOW, MIN_WINDOW, Pace
from aiocl._plan.ranges import HELD, SUBMITTED

if TYPE_CHECKING:
    from aiocl._engine.failures import Failure
    from aiocl._engine.graph import Graph
    from aiocl._engine.unit import Unit

# Less for copies: on NVIDIA a kernel waits for every copy that was submitted before it.
_WINDOW_SECONDS = {"upload": 0.001, "compute": 0.004, "download": 0.001}
_SHORT_COPY = 1.5e-3
_TINY = 30e-6


class Command(Node):
    """A node that may go into a lane."""

    __slots__ = ("earlier_events", "pace")

    pace: Pace
    earlier_events: list[api.Event] | None  # Of a node that takes several commands.

    def submit(self, queue: api.Queue) -> api.Event:
        """Enqueue the commands and return the last event. May be tried again if it raises."""
        raise NotImplementedError

    def status(self) -> int:
        """The worst status of its commands, which are over."""
        assert self.event is not None
        return min(api.status_of(event) for event in [*(self.earlier_events or ()), self.event])

    def dispatch(self, graph: Graph) -> None:
        assert self.lane is not None
        self.lane.offer(self)


class _Refill(Node):
    """Submits more uploads after the kernels that the last one has set free, not before."""

    __slots__ = ()

    def __init__(self, lane: Lane) -> None:
        super().__init__("refill", None)
        self.lane = lane

    def dispatch(self, graph: Graph) -> None:
        assert self.lane is not None
        self.lane.pump()


class Lane:
    def __init__(self, unit: Unit, name: str) -> None:
        self.unit = unit
        self.name = name
        self.graph = unit.engine.graph
        self.completion = unit.engine.completion
        self.queue = api.make_queue(unit.site.context, unit.hardware, profile=unit.engine.profile)
        self.inflight: deque[Command] = deque()
        self.ready: deque[Command] = deque()
        self.limit = MIN_WINDOW  # The window, or zero while the lane is held.
        self.pace = Pace()  # For fills and copies within the device.
        self.transfer_pace = Pace()
        self.since = 0.0  # When the oldest command in flight could start.
        self.unflushed = False
        self.waiter = None if unit.quirks.wait_spins else Workers(f"wait-{name}")
        self._window_seconds = _WINDOW_SECONDS[name]
        self._holds = 0
        self._next_queue: api.Queue | None = None
        self._watched: api.Event | None = None
        self._suspects = 0  # Commands in flight that were submitted behind a failure.

    def hold(self) -> None:
        self._holds += 1
        self.limit = 0

    def resume(self) -> None:
        self._holds -= 1
        if not self._holds:
            self.limit = MIN_WINDOW
            self.pump()

    def set_profiling(self, profile: bool) -> None:
        """Change queues, once the present one is empty: order holds only within one."""
        if self._next_queue is None:
            self.hold()
        self._next_queue = api.make_queue(
            self.unit.site.context, self.unit.hardware, profile=profile
        )
        if not self.inflight:
            self._change_queue()

    def offer(self, node: Command) -> None:
        if self.unit.lost:
            self.unit.fail(node, api.DEVICE_NOT_AVAILABLE)
            return
        count = len(self.inflight)
        if not self.ready and count < self.limit and count < node.pace.depth:
            self.submit(node)
        else:
            self.ready.append(node)
            self.poll()  # A tight loop of enqueues must keep the device fed by itself.

    def pump(self) -> None:
        ready, inflight = self.ready, self.inflight
        while ready:
            node = ready[0]
            if node.state == HELD and not (
                len(inflight) < self.limit and len(inflight) < node.pace.depth
            ):
                return
            ready.popleft()
            if node.state == HELD and not self.graph.inherits_failure(node):
                self.submit(node)

    def submit(self, node: Command) -> None:
        """Give a node to the driver, whatever the window says."""
        graph = self.graph
        before = perf_counter_ns() if graph.observers else 0
        try:
            node.event = node.submit(self.queue)
        except api.Error as error:
            self.unit.refuse(node, api.code_of(error))
            return
        except MemoryError:
            self.unit.refuse(node, api.ALLOCATION_FAILURE)
            return
        except Exception as error:  # From pyopencl itself. Left held, the node would hang.
            graph.fail_with(node, error)
            return
        node.state = SUBMITTED
        self.inflight.append(node)
        if before:
            node.times = before, before
        if node.successors is not None and node.lane is self:
            graph.release_followers(node, node.successors)
        if len(self.inflight) == 1:
            self.start()
        else:
            self.unflushed = True
        if not self.completion.scheduled:
            self.completion.wake()

    def start(self) -> None:
        """The first command is in: get the device going before anything else is done."""
        try:
            api.flush(self.queue)
        except api.Error:
            self.unflushed = True  # The next poll meets the error again, and handles it.
        self.since = perf_counter()

    def poll(self, demand: bool = False) -> bool:
        """Retire what has finished and submit more. Returns whether anything finished."""
        inflight = self.inflight
        graph = self.graph
        count = 0
        try:
            if self.unflushed:
                self.unflushed = False
                api.flush(self.queue)
            query, status_code = api.query, api.STATUS
            for node in inflight:
                status = query(node.event, status_code)
                if status or node.earlier_events:
                    if status > 0:
                        break
                    self._check(node, status)
                count += 1
            if not count:
                return False
            if not self._suspects:
                api.wait(inflight[count - 1].event)  # type: ignore[arg-type]
        except api.Error as error:
            # A driver that cannot even answer has lost its device, whatever the code.
            code = api.code_of(error)
            if inflight:
                node = inflight.popleft()
                self.unit.graveyard.append(node.event)  # type: ignore[arg-type]
                self.unit.fail(node, code if code in api.LOST else api.DEVICE_NOT_AVAILABLE)
            return True

        now = perf_counter()
        elapsed = now - self.since
        each = elapsed / count
        self.since = now
        wanted = demand or bool(self.ready)
        ran_dry = count == len(inflight)
        if self.limit:
            self.limit = (
                MIN_WINDOW if ran_dry and not wanted else min(self.limit + 2 * count, MAX_WINDOW)
            )

        pace = inflight[0].pace
        pace.steady = pace.steady + 1 if abs(each - pace.seconds) < 0.25 * each else 0
        pace.seconds = each
        windows = elapsed / self._window_seconds
        if count > 1:
            # Each kind is charged the whole time: an average would flatter a slow command
            # among quick ones.
            paces = [node.pace for node in islice(inflight, count)]
            for kind in set(paces):
                kind.resize(paces.count(kind), windows, ran_dry and wanted)
        elif pace.depth < MAX_WINDOW or windows * MAX_WINDOW > 1:
            pace.resize(1, windows, ran_dry and wanted)
        if self._suspects:
            while count and inflight:  # It is emptied if the device is lost along the way.
                count -= 1
                self._retire_suspect(inflight.popleft())
            for node in inflight:  # Marked now, so that nothing is submitted behind them.
                node.failure = next((s.failure for s in node.sources if s.failure), None)
                if node.failure is not None:
                    self._suspects = MAX_WINDOW + len(inflight)
        else:
            graph.retire_first(inflight, count)
        if self._next_queue is not None and not inflight:
            self._change_queue()
        if self.ready:
            if graph.runnable and self is self.unit.upload:
                graph.runnable.append(_Refill(self))
            else:
                self.pump()
        return True

    def make_room(self) -> bool:
        """An enqueue has found the window full. Returns whether a command has finished.

        Holding a launch costs more than a tiny kernel takes, so for those, wait a moment.
        Giving up the core is often all that a CPU device needs.
        """
        if self.poll(True):
            return True
        if self.ready or self.inflight[0].pace.seconds > _TINY:
            return False
        deadline = perf_counter() + SPIN_SECONDS
        while perf_counter() < deadline:
            yield_core()
            if self.poll(True):
                return True
        self.inflight[0].pace.seconds = SPIN_SECONDS  # Not so tiny; do not wait for the next.
        return False

    def _check(self, node: Command, status: int) -> None:
        if status or node.status() < 0:
            self._suspects = MAX_WINDOW + len(self.inflight)

    def _retire_suspect(self, node: Command) -> None:
        """Drivers disagree on the status of a command behind a failed one, so ask the graph."""
        self._suspects = max(self._suspects - 1, 0)
        status = node.status()
        if not self.graph.inherits_failure(node):
            if status < 0:
                self.unit.fail(node, status)
            else:
                self.graph.retire(node)

    def fail_all(self, failure: Failure) -> None:
        self.unflushed = False
        for nodes, state in ((self.inflight, SUBMITTED), (self.ready, HELD)):
            while nodes:
                node = nodes.popleft()
                if node.state == state:
                    self.graph.fail(node, failure)

    def hand_over(self) -> None:
        """Have a thread wake the loop when the oldest command ends."""
        event = self.inflight[0].event
        if event is self._watched:
            return
        assert event is not None
        self._watched = event
        engine = self.unit.engine

        def report(_: int) -> None:
            engine.mailbox.post(self._woken, event, perf_counter())

        if self.waiter is None:
            engine.napper.add(Watch(event, report, self.since))
        else:
            self.waiter.submit(lambda: report(wait_quietly(event, spins=False)))

    def _woken(self, event: api.Event, when: float) -> None:
        if self._watched is event:
            self._watched = None
        if self.inflight and self.inflight[0].event is event:
            pace, since = self.inflight[0].pace, self.since
            self.poll()
            pace.seconds = when - since  # Without the loop's own lateness, or it would drift.

    def is_urgent(self, now: float) -> bool:
        """Whether a stream waits for a short copy, which takes no longer than two wake-ups."""
        return (
            self.waiter is None
            and self is not self.unit.compute
            and now - self.since < _SHORT_COPY
            and bool(self.inflight and self.inflight[0].successors)
        )

    def is_slow(self, now: float) -> bool:
        """Whether polling for the oldest command would be in vain."""
        pace = self.inflight[0].pace
        return pace.steady > 0 and self.since + pace.seconds - now > 2 * MAX_LEAD

    def _change_queue(self) -> None:
        assert self._next_queue is not None
        self.queue, self._next_queue = self._next_queue, None
        self.resume()
