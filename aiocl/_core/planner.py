"""The one entry for every command. The user's threads call `submit`, without the lock.

A command whose prerequisites are over, or ahead of it on its own timeline, is submitted during
the call. It leaves a stamp on each range that it uses, and the timeline is its only record. Any
other command is planned as a node of the graph, which starts it later through the same timeline.

Features hook in at three places, and cost nothing while they are not there: a *filter* sees each
command first, an observer of the graph sees each node, and a `Composite` is an Op of many nodes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from threading import get_ident
from time import perf_counter
from typing import Any, NoReturn, Protocol

from aiocl._core import coherence
from aiocl._core.admission import Admission
from aiocl._core.coherence import Run
from aiocl._core.composite import AllOrNothing
from aiocl._core.events import ForeignEvents
from aiocl._core.graph import Graph
from aiocl._core.node import GIVEN, HELD, NOTHING, READ, RETIRED, Command, Node, Starter, Use
from aiocl._core.progress import Progress
from aiocl._core.scopes import current_scope
from aiocl._core.storage import HostSource, Storage
from aiocl._driver import api
from aiocl._errors import OverloadedError
from aiocl._loop import Lock
from aiocl._loop.signals import deferred

Prerequisites = Sequence[Node | api.Event]
# Gets the commands of one Op. Returns those to plan instead, or the Op's node if it has taken them.
Filter = Callable[[Sequence[Command], Prerequisites], Sequence[Command] | Node]

# In a long burst of enqueues the caller polls this often, or four times as often if they are held.
_POLL_EVERY = 32

_new = object.__new__


class Mover(Protocol):
    """Makes the commands that bring data to a device, for the command called `cause`."""

    def upload(self, use: Use, source: HostSource, device: Any, cause: str) -> Command: ...

    def migrate(self, storage: Storage, run: Run, cause: Node) -> Sequence[Node]:
        """Add them to the graph. Returns the node with which each segment of `run` arrives."""


class Planner:
    def __init__(
        self,
        admission: Admission,
        lock: Lock,
        graph: Graph,
        progress: Progress,
        events: ForeignEvents,
        mover: Mover,
        max_pending: int,
    ) -> None:
        self.graph = graph
        self.filters: list[Filter] = []
        self._admission = admission
        self._lock = lock
        self._progress = progress
        self._events = events
        self._mover = mover
        self._max_pending = max_pending
        self._poll_at = 0  # The graph's serial at the next poll, which checks `max_pending`.

    def submit(self, command: Command, wait_for: Prerequisites = ()) -> Node:
        """Enqueue one command, as an Op.

        A burst of launches spends its time here. So this makes few calls, and asks only whether
        each buffer's lane is open, which `Coherence.stamp` has remembered from its last use.
        """
        lock, graph = self._lock, self.graph
        if get_ident() != self._admission.thread or lock.is_held():
            self._admission.check()
        lock.acquire()
        try:
            if graph.serial >= self._poll_at or perf_counter() > self._progress.poll_by:
                self._keep_up()
            if self.filters:
                return self._submit_all([command], wait_for, False)
            wholes = command.wholes
            if wholes is None or wait_for or graph.observers:
                return self._plan(command, wait_for)
            timeline: Any = command.timeline
            reads, writes = wholes
            for storage in reads:
                if storage.read_lane is not timeline:
                    return self._plan(command, ())
            for storage in writes:
                if storage.write_lane is not timeline:
                    return self._plan(command, ())
            if (
                timeline.count >= timeline.limit
                or timeline.load >= timeline.window
                or timeline.line
            ):
                return self._plan(command, ())
            node = _new(Node)  # Calling the class would add a twentieth. `submit` sets the rest.
            node.command = command
            node.name = command.name
            node.device = device = command.device
            node.serial = graph.serial = graph.serial + 1
            node.failure = None
            node.watched = False
            try:
                timeline.submit(node)
            except Exception as error:
                return self._refused(Node(command, node.serial), error)
            for storage in reads:
                storage.reader = node
            for storage in writes:
                storage.whole.replicas[device] = node  # type: ignore[union-attr]
            graph.pending += 1
            if current_scope.get() is not None:
                graph.enter_scope(node)
            return node
        finally:
            lock.release()
            if lock.afterwards or deferred:
                lock.released()

    def submit_together(self, commands: Sequence[Command], wait_for: Prerequisites) -> Node:
        """Enqueue independent commands, each on its own device, as one Op."""
        return self._submit_locked(commands, wait_for, False)

    def submit_in_turn(self, commands: Sequence[Command], wait_for: Prerequisites) -> Node:
        """Enqueue commands as one Op, which is the last. Each needs the output of the one before,
        and nothing else does."""
        return self._submit_locked(commands, wait_for, True)

    def _submit_locked(
        self, commands: Sequence[Command], wait_for: Prerequisites, in_turn: bool
    ) -> Node:
        if len(commands) == 1:
            return self.submit(commands[0], wait_for)
        self._admission.check()
        with self._lock:
            if self.graph.serial >= self._poll_at or perf_counter() > self._progress.poll_by:
                self._keep_up()
            return self._submit_all(commands, wait_for, in_turn)

    # From here on: under the lock.

    def _submit_all(
        self, commands: Sequence[Command], wait_for: Prerequisites, in_turn: bool
    ) -> Node:
        for command in commands:
            for storage, _, _, _ in command.uses:
                if storage.owner is not self:
                    refuse_buffer(command.name, command.label_of(storage), storage)
        for each in self.filters:
            if isinstance(outcome := each(commands, wait_for), Node):
                return outcome
            commands = outcome
        if len(commands) == 1:
            return self._plan(commands[0], wait_for)
        if in_turn:
            return self._plan_in_turn(commands, wait_for)
        graph, awaited = self.graph, self.nodes_of(wait_for)
        op = graph.new_node(AllOrNothing(graph, commands[0].name))
        members = op.members = []
        for command in commands:
            members.append(self._plan(command, awaited, op))
            if command.is_precondition:
                awaited = members[-1:]
        graph.add(op, members.copy(), [])
        graph.advance()
        return op

    def _plan_in_turn(self, commands: Sequence[Command], wait_for: Prerequisites) -> Node:
        members = []
        for command in commands[:-1]:
            members.append(self._plan(command, wait_for, GIVEN))
            wait_for = ()
        op = self._plan(commands[-1], ())
        for member in members:
            member.op = op
            if member.failure is not None and member.failure.first() in (member, GIVEN):
                member.failure.first = weakref.ref(op)
        if op.state == HELD:
            op.members = members
        return op

    def _plan(self, command: Command, wait_for: Prerequisites, op: Node | None = None) -> Node:
        """With an `op`, it is a member of that."""
        graph, uses, timeline = self.graph, command.uses, command.timeline
        if timeline is not None and 0 < timeline.limit <= timeline.count and not timeline.line:
            timeline.poll(True)  # That costs less than holding it would, and widens the window.
        may_follow, paged = not (wait_for or graph.observers or graph.is_rationed), False
        for storage, _, _, _ in uses:
            if storage.owner is not self:  # Perhaps another thread has just released it.
                refuse_buffer(command.name, command.label_of(storage), storage)
            if storage.paged:
                paged = True
        if paged and graph.gate.keeps(uses):
            may_follow = False
        if command.device is None:
            command.locate(self)
        starter = self._starter_for(command) if may_follow else None
        sources = self.nodes_of(wait_for) if wait_for else []
        node = Node(command, graph.serial + 1)
        graph.serial += 1
        if op is not None:
            node.internal, node.watched, node.op = True, True, op
            node.priority = graph.callers_priority()
        if starter is None:
            self._add(node, sources)
            return node
        try:
            starter(node)
        except Exception as error:
            return self._refused(node, error)
        if node.timeline is None:
            node.state, node.command = RETIRED, NOTHING
        elif op is None:
            graph.pending += 1
            if current_scope.get() is not None:
                graph.enter_scope(node)
        for storage, lo, hi, mode in uses:
            storage.stamp(node, command.timeline, lo, hi, mode)
        return node

    def _starter_for(self, command: Command) -> Starter | None:
        """None if it may have to wait. What it lacks from the host is submitted first."""
        timeline, device = command.timeline, command.device
        ahead: list[Node] = []
        if timeline is None or not (command.may_ride or timeline.has_room()):
            return None
        for storage, lo, hi, mode in command.uses:
            lane = storage.read_lane if mode == READ else storage.write_lane
            if lane is timeline and not command.may_ride:
                continue
            found = storage.look(timeline, device, lo, hi, mode, command.may_ride and ahead)
            if found is not True and not (
                found and self._upload((storage, lo, hi, READ), found, command)
            ):
                return None
        return command.starter(ahead)

    def _upload(self, use: Use, source: HostSource, cause: Command) -> bool:
        """Returns whether `cause` can follow it."""
        command = self._mover.upload(use, source, cause.device, cause.name)
        if (starter := command.starter([])) is None:
            return False
        node = Node(command, self.graph.serial)
        node.internal = node.watched = True
        try:
            starter(node)
        except Exception as error:
            use[0].note_arrival(node, use[1], use[2])
            self.graph.enter(node, [], [])
            command.timeline.refused(node, error)  # type: ignore[union-attr]
            return False
        if node.timeline is None:
            node.state, node.command = RETIRED, NOTHING
        use[0].note_arrival(node, use[1], use[2])
        return node.failure is None

    def _add(self, node: Node, sources: list[Node]) -> None:
        graph, command = self.graph, node.command
        after: list[Node] = []
        command.plan(node, self, after, sources)
        graph.add(node, after, sources, True)
        if graph.runnable or graph.cascades:
            graph.advance()
        if node.state == HELD:
            # A burst begins with a short queue, which would run dry before the usual poll.
            self._poll_at = min(self._poll_at, graph.serial + graph.pending) - 3
            command.hold(node)

    def _refused(self, node: Node, error: Exception) -> Node:
        """Its starter has raised. The graph takes it from here, as if it had started it."""
        graph, command = self.graph, node.command
        after: list[Node] = []
        sources: list[Node] = []
        command.plan(node, self, after, sources)
        if graph.enter(node, after, sources):
            command.timeline.refused(node, error)  # type: ignore[union-attr]
        graph.advance()
        self._progress.nudge()
        return node

    def record(
        self,
        node: Node,
        uses: Sequence[Use],
        after: list[Node],
        sources: list[Node],
        at: Any = None,
    ) -> None:
        """`coherence.record`, with the migrations that it calls for."""
        coherence.record(node, uses, after, sources, self._mover.migrate, self.graph.join, at)

    def nodes_of(self, wait_for: Prerequisites) -> list[Node]:
        return [p if isinstance(p, Node) else self._events.node_for(p) for p in wait_for]

    def _keep_up(self) -> None:
        """While the caller enqueues, the loop does not run, and the devices must not wait."""
        self._progress.attend(demand=True)
        room = self._max_pending - self.graph.pending
        self._poll_at = self.graph.serial + min(room, _POLL_EVERY)
        if room <= 0:
            raise OverloadedError(
                f"{self._max_pending:,} Ops are pending, which is max_pending. Await some, "
                "or pace the producer with `await rt.throttle()`."
            )

    def withdraw(self, node: Node) -> bool:
        """Without the lock."""
        with self._lock:
            withdrawn = self.graph.withdraw(node)
            self.graph.advance()
            self._progress.nudge()
            return withdrawn


def refuse_buffer(what: str, label: str, storage: Storage) -> NoReturn:
    if storage.released:
        raise ValueError(f"{what}: {label} has been released. Make a new buffer.")
    raise ValueError(
        f"{what}: {label} belongs to another runtime. Read it there, and pass the array to "
        "rt.array()."
    )
