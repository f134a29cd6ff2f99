"""`device.call`: other people's code, as a command.

A function runs in its device's call thread, and enqueues on the call queue. That thread works in
*trips*, so that a series of calls and launches costs one wake-up and one wait.

1. A trip begins with a call whose prerequisites are over.
2. When the function has returned, the call is submitted to the call timeline like any command. Held
   commands of the device that wait only for that timeline are *drawn* onto it, and follow by queue
   order. A command that is not drawn starts in the usual way, once its prerequisites are over.
3. A function may use another queue of the context. If there is one, its inputs are complete before
   it starts, and the thread waits for that queue afterwards.
4. No other thread enqueues on the call queue, so a function that blocks keeps no launch waiting.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, perf_counter_ns
from typing import Any, ClassVar

import numpy as np

from aiocl._commands.binding import Binding
from aiocl._commands.compute import Computed
from aiocl._commands.device_state import DeviceState
from aiocl._commands.work import Work
from aiocl._core.node import FEW, HELD, RETIRED, Node, Use
from aiocl._core.pace import UNKNOWN, Pace
from aiocl._core.progress import Progress
from aiocl._core.spoils import Spoils
from aiocl._core.storage import Storage
from aiocl._core.timeline import Timeline
from aiocl._driver import api, arrays, queues
from aiocl._driver.threads import SHORTEST_NAP, wait_quietly
from aiocl._errors import without_frames
from aiocl._functions import kind_of
from aiocl._loop import Lock


@dataclass(slots=True)
class ArrayArgument:
    """Becomes a `pyopencl.array.Array` over `uses[use]`; an empty one if `use` is None."""

    use: int | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(slots=True)
class RawArgument:
    """Becomes the OpenCL buffer or image of `uses[use]`."""

    use: int


class Call(Work):
    __slots__ = ("_caller", "args", "function", "function_kind", "keywords", "result")

    kind: ClassVar[str] = "call"

    def __init__(
        self,
        caller: Caller,
        uses: Sequence[Use],
        function: Callable[..., Any],
        args: list[Any],
        keywords: list[str],
    ) -> None:
        """The last of `args` are passed by these `keywords`."""
        name = str(getattr(function, "__name__", type(function).__name__))
        super().__init__(name, caller.device, uses)
        self.function = function
        self.function_kind = kind_of(function)
        self.args = args
        self.keywords = keywords
        # Shared with the Op, which alone keeps it afterwards. None if it is recorded.
        self.result: list[Any] | None = []
        self._caller = caller

    def details(self) -> dict[str, object]:
        return {}

    def copy_size(self, storage: Storage, lo: int, hi: int, block: range, refused: bool) -> int:
        aliased = self.device.quirks.in_place and (lo - block.start) % self.device.alignment == 0
        return 0 if aliased or hi - lo == len(block) else hi - lo

    def start(self, node: Node) -> None:
        self.device.calls.offer(node)

    def begin(self, node: Node) -> None:
        self._caller.begin(node)

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        """Its function has enqueued everything."""
        event: api.Event = node.event
        return event


class Caller:
    """The trips of one device. Its methods run under the lock, unless they name the call thread."""

    def __init__(self, device: DeviceState, lock: Lock, progress: Progress, timed: bool) -> None:
        self.device = device
        self._line = device.call_timeline
        self._graph = device.graph
        self._lock = lock
        self._progress = progress
        self._timed = timed
        self._next: _Execution | None = None
        self._paces: weakref.WeakKeyDictionary[Any, Pace] = weakref.WeakKeyDictionary()

    def begin(self, node: Node) -> None:
        """Rule 1. The trip has the limiter's one place."""
        if self._claim(node):
            self.device.caller.submit(self._travel)
        else:
            self.device.calls.leave()

    def tend(self) -> bool:
        """As a chore: what has ended is retired even while a later function takes its time."""
        if self._line.inflight:
            self._line.poll(True)
        return bool(self.device.calls.running)

    def _claim(self, node: Node, is_drawn: bool = False) -> bool:
        """Make a held call the next to run."""
        device, binding = self.device, Binding(self.device)
        if device.lost:
            device.fail(node, api.DEVICE_NOT_AVAILABLE)
            return False
        try:
            memories = [binding.memory_for(node, use, foreign=True) for use in node.command.uses]
        except (api.Error, MemoryError) as error:
            binding.release()
            if not is_drawn:
                device.refuse(node, api.code_of(error))
            return False
        self._graph.submitted(node)
        self._next = _Execution(node, device, binding, memories, is_drawn)
        return True

    def _travel(self) -> None:
        """The call thread. It polls only once the next call is claimed, or a launch that was about
        to be drawn would find its prerequisites retired, and leave the trip."""
        line, progress = self._line, self._progress
        while (run := self._next) is not None and not progress.is_stopped:
            self._next = None
            while line.inflight and (line.count >= line.limit or line.load >= line.window):
                self._wait_for_oldest()
            if run.is_drawn and run.needs_its_inputs():
                self._drain()
            if not any(source.failure for source in run.node.sources):
                run.invoke(line.inflight[-1:] if run.is_drawn else ())
            has_company = (
                bool(line.inflight or run.node.successors) or self.device.calls.has_a_line()
            )
            if not (run.enclose() and has_company and self._go_on(run)):
                run.wait()
                self._drain()
                progress.deliver(self._conclude, run)
                return
            del run
        self._drain()
        progress.deliver(self._end_trip)

    def _go_on(self, run: _Execution) -> bool:
        """The call thread. Returns False if the timeline takes nothing any more."""
        with self._lock:
            if self.device.lost or self._progress.is_stopped:
                return False
            self._submit(run)
        return True

    def _submit(self, run: _Execution) -> None:
        """Rule 2."""
        node, line, calls = run.node, self._line, self.device.calls
        call = run.call
        call.pace = self._paces.get(call.function_kind) or self._paces.setdefault(
            call.function_kind, Pace(UNKNOWN, depth=1)
        )
        *earlier, node.event = run.events
        node.cleanup = run.clean_up
        line.submit(node)
        line.note_several(node, earlier, 1)
        if any(source.failure for source in node.sources):
            self._graph.doom((node,), Spoils())
        self._lock.outside(run.let_go())
        if self._timed or self._graph.observers or calls.is_paused():  # Each has a trip of its own.
            self._flush()
            return
        follower = self._draw_after(node)
        self._flush()
        waiting = calls.take()
        if (waiting and self._claim(waiting)) or (follower and self._claim(follower, True)):
            self._progress.chores[self] = None
            if perf_counter() > self._progress.poll_by:  # It keeps the progress thread away.
                self._progress.attend(True)

    def _flush(self) -> None:
        if self._line.unflushed:
            with contextlib.suppress(api.Error):  # A poll meets it again.
                api.flush(self._line.queue)
                self._line.unflushed = False

    def _draw_after(self, first: Node) -> Node | None:
        """Returns a call that could come next."""
        line, follower, nodes = self._line, None, deque([first])
        while nodes and not self._graph.is_rationed:
            for node in (nodes.popleft().successors or [])[:FEW]:
                command = node.command
                if command.device is not self.device or not self._could_follow(node):
                    continue
                if isinstance(command, Call):
                    follower = follower or node
                elif isinstance(command, Computed) and command.may_be_drawn():
                    if line.load >= line.window or line.count >= line.limit + FEW:
                        return follower
                    try:
                        line.submit(node)
                    except Exception:  # It will meet this again when it starts in the usual way.
                        continue
                    nodes.append(node)
        return follower

    def _could_follow(self, node: Node) -> bool:
        if node.state != HELD or node.gated or not 0 < node.blockers <= FEW:
            return False
        for earlier in node.after:
            if earlier.timeline is not self._line and earlier.state != RETIRED:
                return False
        for source in node.sources:
            if source.failure or (source.timeline is not self._line and source.state != RETIRED):
                return False
        return True

    def _wait_for_oldest(self) -> None:
        """The call thread. Tasks are woken as soon as the lock is left."""
        line = self._line
        for node in line.inflight[:1]:
            event = node.event
            status = wait_quietly(event, self.device.quirks.wait_after)
            with self._lock:
                if self._progress.is_stopped:  # The interpreter is exiting.
                    del line.inflight[:1]
                elif line.inflight:
                    line.waited(event, status)
                    line.poll(True)
                    self._progress.nudge()  # For what that has set going.
        if line.inflight and not line.limit:  # A failure is being examined.
            time.sleep(SHORTEST_NAP)

    def _drain(self) -> None:
        """The call thread. Each command is retired when it ends, since somebody may be waiting."""
        while self._line.inflight:
            self._wait_for_oldest()

    def _conclude(self, run: _Execution) -> None:
        """End the trip with a call whose work is over, like all before it."""
        node, device, raised = run.node, self.device, run.raised
        node.event, node.cleanup = run.events[-1] if run.events else None, run.clean_up
        node.times = run.began, perf_counter_ns()
        self._lock.outside(run.let_go())
        if raised is not None and node.command.kind != "call":  # The function is aiocl's own.
            raised = without_frames(raised)
        if isinstance(raised, StopIteration):  # It cannot pass through an await.
            cause, raised = raised, RuntimeError(f"{node.name} raised StopIteration.")
            raised.__cause__ = cause
        status = run.status or (api.DEVICE_NOT_AVAILABLE if device.lost and not raised else 0)
        if failure := next(filter(None, (source.failure for source in node.sources)), None):
            self._graph.fail(node, failure)
        elif device.means_loss(status) or (status < 0 and raised is None):
            device.fail(node, status)
        elif raised is not None:
            self._graph.fail_with(node, raised)
        else:
            self._graph.retire((node,))
        self._end_trip()

    def _end_trip(self) -> None:
        if self._progress.chores.pop(self, True) is None:
            self._progress.hand_over()
        self.device.calls.leave()


class _Execution:
    """One run of a Call. Its methods are for the call thread, but for the last two.

    The traceback of an exception keeps the frames of `invoke` and their variables, so none of them
    may refer to a buffer once the run is over.
    """

    def __init__(
        self,
        node: Node,
        device: DeviceState,
        binding: Binding,
        memories: list[api.Memory],
        is_drawn: bool,
    ) -> None:
        self.node = node
        self.call: Call = node.command  # type: ignore[assignment]
        self.events: list[api.Event] = []  # Of the call queue.
        self.raised: BaseException | None = None
        self.status = self.began = 0
        self.is_drawn = is_drawn
        self._device = device
        self._binding = binding
        self._memories = memories
        self._args: list[Any] = []
        self._kwargs: dict[str, Any] = {}
        self._own_arrays: list[arrays.Array] = []
        self._new_queues: list[object] = []

    def needs_its_inputs(self) -> bool:
        """Rule 3."""
        return self.call.kind != "call" or bool(self._other_queues())

    def _other_queues(self) -> list[api.Queue]:
        return queues.beside(self._device.call_queue, self._device.context.raw)

    def invoke(self, ahead: Sequence[Node]) -> None:
        """`ahead` has the newest command that it follows, unless that is retired."""
        call = self.call

        def run() -> object:
            return call.function(self._device.call_queue, *self._args, **self._kwargs)

        self.began = perf_counter_ns()
        try:
            self._prepare()
            if call.kind != "call":  # The function is aiocl's own.
                run()
                return
            inputs = next((node.event for node in ahead if api.status_of(node.event) > 0), None)
            result = queues.watching(call.function_kind, run, self._new_queues, inputs)
            if call.result is not None:
                call.result.append(result)
        except BaseException as error:
            self.raised = error
        finally:
            ahead, call = (), None  # type: ignore[assignment]

    def _prepare(self) -> None:
        context, queue = self._device.context.raw, self._device.call_queue
        for arg in self.call.args:
            if type(arg) is ArrayArgument:
                memory = None if arg.use is None else self._memories[arg.use]
                arg = arrays.as_array(context, queue, memory, arg.shape, arg.dtype)
                self._own_arrays.append(arg)
            elif type(arg) is RawArgument:
                arg = self._memories[arg.use]
            self._args.append(arg)
        if keywords := self.call.keywords:
            self._kwargs.update(zip(keywords, self._args[-len(keywords) :], strict=True))
            del self._args[-len(keywords) :]
        self._binding.copy_in(queue, self.events)
        if self.events:  # The function may use them in another queue. A failure is seen later.
            api.flush(queue)
            wait_quietly(self.events[-1], self._device.quirks.wait_after)

    def enclose(self) -> bool:
        """End its work with a marker. Returns whether all has gone well so far.

        Even after an exception, what the function enqueued must end before the memory is anyone
        else's. That may be in any queue of the context, or one that an array names.
        """
        queue, after = self._device.call_queue, self._device.quirks.wait_after
        try:
            elsewhere: list[api.Event] = []
            for arg in (*self._args, *self._kwargs.values()):
                for event in arg.events if isinstance(arg, arrays.Array) else ():
                    # The queue of an event that is over may be gone.
                    is_ours = api.query(event, api.STATUS) <= 0 or event.command_queue == queue
                    (self.events if is_ours else elsewhere).append(event)
            if self.call.kind == "call":
                elsewhere += map(api.marker, self._other_queues())
            if elsewhere:
                api.flush(queue)
                for event in elsewhere:
                    api.flush_queue_of(event)
                self.status = min(wait_quietly(event, after) for event in elsewhere)
            if self.raised is None and not self.status:
                self._binding.copy_out(queue, self.events)
        except api.Error as error:
            self.status = api.code_of(error)
        try:
            self.events.append(api.marker(queue))
        except api.Error as error:
            self.status = api.code_of(error)
        return self.raised is None and not self.status and self.call.kind == "call"

    def wait(self) -> None:
        try:
            api.flush(self._device.call_queue)
        except api.Error as error:
            self.status = api.code_of(error)
        # The marker first, so that the thread usually sleeps only once.
        for event in reversed(self.events):
            self.status = min(self.status, wait_quietly(event, self._device.quirks.wait_after))
        if api.is_vague(self.status):
            self._device.check_up(self._device.call_queue)
        for array in self._own_arrays if self.raised is not None else ():
            arrays.detach(array)

    def let_go(self) -> Callable[[], None]:
        """The function and its arguments are the user's, and may have finalisers. So they are kept
        until the function that this returns is called, outside the lock."""
        theirs = [self.call.function, self.call.args, *self._args, *self._kwargs.values()]
        for kept in (self._args, self._own_arrays, self._memories, self._new_queues, self.events):
            kept.clear()
        self._kwargs.clear()
        del self.node, self.call
        self.raised = None
        return theirs.clear

    def clean_up(self, node: Node) -> None:
        node.times = node.times or (self.began, perf_counter_ns())
        if node.failure is None:
            self._binding.count()
        self._binding.release(node)
