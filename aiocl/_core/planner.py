"""The one entry for every command. The user's threads call `submit`, without the lock.

A command whose prerequisites are over, or ahead of it on its own timeline, *follows* them: it is
submitted during the call, and leaves a stamp on each range that it uses. Any other command is
planned as a node of the graph, which submits it later.

The commonest calls make no command, but share a `Prepared`. Their callers hold the lock, and ask
`may_follow`, and then `opens` for a whole buffer or `clears` for a view.

Features hook in at three places, and cost nothing while they are not there: a *filter* sees each
command first, an observer of the graph sees each node, and a `Composite` is an Op of many nodes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from time import perf_counter
from typing import Any, NoReturn, Protocol

from aiocl._core import coherence
from aiocl._core.admission import Admission
from aiocl._core.composite import AllOrNothing
from aiocl._core.events import ForeignEvents
from aiocl._core.graph import Graph
from aiocl._core.node import GIVEN, HELD, READ, WRITE, Command, Node, Use
from aiocl._core.progress import Progress
from aiocl._core.scopes import current_scope
from aiocl._core.segments import Place, Run
from aiocl._core.storage import HostSource, Storage
from aiocl._core.timeline import Timeline
from aiocl._driver import api
from aiocl._errors import OverloadedError
from aiocl._loop import Lock

Prerequisites = Sequence[Node | api.Event]
# Gets the commands of one Op. Returns those to plan instead, or the Op's node if it has taken them.
Filter = Callable[[Sequence[Command], Prerequisites], Sequence[Command] | Node]

# In a long burst of enqueues the caller polls this often, or four times as often if they are held.
_POLL_EVERY = 32


class Uploader(Protocol):
    def upload(self, storage: Storage, lo: int, hi: int, source: HostSource) -> Node | None:
        """Submit it to its device's timeline, or do it, if that needs no wait."""


class Migrator(Protocol):
    """Brings a device the data that the coherence map has found missing there."""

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
        migrator: Migrator,
        uploaders: Mapping[object, Uploader],
        max_pending: int,
    ) -> None:
        self.graph = graph
        self._uploaders = uploaders  # By timeline.
        self._filters: list[Filter] = []
        self.admission = admission
        self.lock = lock
        self.progress = progress
        self._events = events
        self._migrator = migrator
        self._max_pending = max_pending
        self._op: Node | None = None  # The Op whose member is being planned.
        self._poll_at = 0  # The graph's serial at the next poll, which checks `max_pending`.

    def submit(self, command: Command, wait_for: Prerequisites = ()) -> Node:
        """Enqueue one command, as an Op."""
        self.begin()
        try:
            if wait_for or self._filters:
                return self._submit_all([command], wait_for, False)
            return self._follow(command) or self._plan(command, ())
        finally:
            self.lock.leave()

    def submit_all(
        self, commands: Sequence[Command], wait_for: Prerequisites, in_turn: bool
    ) -> Node:
        """Enqueue commands as one Op. They are independent, each on its own device, unless they
        come `in_turn`: then each needs the output of the one before, and nothing else does."""
        self.begin()
        try:
            return self._submit_all(commands, wait_for, in_turn)
        finally:
            self.lock.leave()

    def begin(self) -> bool:
        """Take the lock for an enqueue, which the caller must `leave`. Returns whether no feature
        has asked to see each command."""
        lock, graph = self.lock, self.graph
        if get_ident() != self.admission.thread or lock.is_held():
            self.admission.check()
        lock.acquire()
        if graph.serial < graph.follow_until and perf_counter() < self.progress.poll_by:
            return True
        try:
            return self._keep_up()
        except BaseException:
            lock.leave()
            raise

    # From here on: under the lock.

    def add_filter(self, each: Filter, first: bool = False) -> None:
        self._filters.insert(0 if first else len(self._filters), each)
        self.graph.follow_until = 0

    def remove_filter(self, each: Filter) -> None:
        self._filters.remove(each)

    def may_follow(self, timeline: Timeline) -> bool:
        """Whether no feature must see the next command, and the window has room for it."""
        return self._keep_up() and timeline.makes_room()

    def clears(self, command: Command, storage: Storage, lo: int, hi: int, mode: int) -> bool:
        """Whether this use lets the command follow. Data that only the host has is uploaded."""
        if storage.paged or storage.owner is not self or self.graph.is_rationed:
            return False
        timeline = command.timeline
        source = storage.look(timeline, command.device, lo, hi, mode)
        if source is True or source is False:
            return source
        if (upload := self._uploaders[timeline].upload(storage, lo, hi, source)) is None:
            return False
        if upload.epoch is None and upload.failure is None:
            storage.note_arrival(upload, lo, hi)
            return True
        return False  # The graph has it.

    def opens(self, command: Command, storage: Storage, mode: int) -> bool:
        """`clears`, for all of a buffer, whose lane then stays open for the next such use."""
        if not self.clears(command, storage, 0, storage.nbytes, mode):
            return False
        if mode != WRITE:  # A write fetches no data, so its lanes open only with its stamp.
            storage.read_lane = command.timeline
            if mode != READ:
                storage.write_lane = command.timeline
        return True

    def plan(self, command: Command) -> Node:
        """For a prepared call that cannot follow."""
        return self._submit_all([command], (), False) if self._filters else self._plan(command, ())

    def submit_helper(self, command: Command) -> Node | None:
        """A migration that has no prerequisites, if its timeline has room."""
        timeline: Any = command.timeline
        if timeline.count >= timeline.limit:
            return None
        node = self.graph.helper(command)
        node.watched = True
        try:
            timeline.submit(node)
        except Exception as error:
            return self.refused(command, error)
        if node.failure is not None:
            command.uses[0][0].note_arrival(node, *command.uses[0][1:3])
        return node

    def _follow(self, command: Command) -> Node | None:
        graph, timeline, uses = self.graph, command.timeline, command.uses
        if timeline is None or command.may_ride or graph.observers or not timeline.makes_room():
            return None
        for storage, lo, hi, mode in uses:
            lane = storage.read_lane if mode == READ else storage.write_lane
            if lane is not timeline and not self.clears(command, storage, lo, hi, mode):
                return None
        node = graph.new_node(command)
        try:
            timeline.submit(node)
        except Exception as error:
            return self.refused(command, error)
        graph.pending += 1
        if current_scope.get() is not None:
            graph.enter_scope(node)
        for storage, lo, hi, mode in uses:
            storage.stamp(node, lo, hi, mode)
        return node

    def _submit_all(
        self, commands: Sequence[Command], wait_for: Prerequisites, in_turn: bool
    ) -> Node:
        for command in commands:
            self._check_buffers(command)
        for each in self._filters:
            if isinstance(outcome := each(commands, wait_for), Node):
                return outcome
            commands = outcome
        if in_turn or len(commands) == 1:
            return self._plan_in_turn(commands, wait_for)
        graph, awaited = self.graph, self.nodes_of(wait_for)
        op = graph.new_node(whole := AllOrNothing(graph, commands[0].name))
        members = op.members = []
        for command in commands:
            members.append(self._plan_member(command, awaited, op))
            if command.is_precondition:
                awaited = members[-1:]
        whole.parts = [*zip(members, (command.extent for command in commands), strict=True)]
        graph.add(op, members.copy(), [])
        graph.advance()
        return op

    def _plan_in_turn(self, commands: Sequence[Command], wait_for: Prerequisites) -> Node:
        members = []
        for command in commands[:-1]:
            members.append(self._plan_member(command, wait_for, GIVEN))
            wait_for = ()
        last = commands[-1]
        op = (None if wait_for else self._follow(last)) or self._plan(last, wait_for)
        for member in members:
            member.op = op
            if member.failure is not None and member.failure.first() in (member, GIVEN):
                member.failure.first = weakref.ref(op)
        if members and op.state == HELD:
            op.members = members
        return op

    def _plan_member(self, command: Command, wait_for: Prerequisites, op: Node) -> Node:
        self._op = op
        try:
            node = (None if wait_for else self._follow(command)) or self._plan(command, wait_for)
        finally:
            self._op = None
        if not node.internal:  # It has followed, and was counted as an Op.
            self.graph.pending -= 1
            node.internal, node.watched, node.op, node.scope = True, True, op, None
        return node

    def _check_buffers(self, command: Command) -> bool:
        """Returns whether one is paged. Another thread may have released one since the call."""
        paged = False
        for storage, _, _, _ in command.uses:
            if storage.owner is not self:
                refuse_buffer(command.name, command.label_of(storage), storage)
            paged |= storage.paged
        return paged

    def _plan(self, command: Command, wait_for: Prerequisites) -> Node:
        """Make it a node of the graph."""
        graph = self.graph
        if self._check_buffers(command):
            graph.gate.review(command.uses)
        command.locate()
        sources = self.nodes_of(wait_for) if wait_for else []
        node = graph.new_node(command)
        after: list[Node] = []
        self._plan_node(node, after, sources)
        graph.add(node, after, sources, True)
        if graph.runnable or graph.cascades:
            graph.advance()
        if node.state == HELD:
            # A burst begins with a short queue, which would run dry before the usual poll. So
            # each held command brings that poll three commands nearer.
            self._poll_at = min(self._poll_at, graph.serial + graph.pending) - 3
            graph.follow_until = min(graph.follow_until, self._poll_at)
            command.hold(node)
        return node

    def refused(self, command: Command, error: Exception) -> Node:
        """It was to follow, and raised. The graph takes it from here, as if it had started it."""
        graph = self.graph
        after: list[Node] = []
        sources: list[Node] = []
        if command.migrates:
            node = graph.helper(command)
            command.uses[0][0].note_arrival(node, *command.uses[0][1:3])
        else:
            self._plan_node(node := graph.new_node(command), after, sources)
        if graph.enter(node, after, sources):
            command.timeline.refused(node, error)  # type: ignore[union-attr]
        if not command.migrates:
            graph.advance()
        self.progress.nudge()
        return node

    def _plan_node(self, node: Node, after: list[Node], sources: list[Node]) -> None:
        if self._op is not None:
            node.internal, node.op, node.priority = True, self._op, self.graph.callers_priority()
        node.command.plan(node, self, after, sources)

    def record(
        self,
        node: Node,
        uses: Sequence[Use],
        after: list[Node],
        sources: list[Node],
        at: Place | None = None,
    ) -> None:
        """`coherence.record`, with the migrations that it calls for."""
        coherence.record(node, uses, after, sources, self._migrator.migrate, self.graph.join, at)

    def nodes_of(self, wait_for: Prerequisites) -> list[Node]:
        return [p if isinstance(p, Node) else self._events.node_for(p) for p in wait_for]

    def _keep_up(self) -> bool:
        """While the caller enqueues, the loop does not run, and the devices must not wait. Returns
        what `begin` does."""
        graph = self.graph
        if graph.serial >= self._poll_at or perf_counter() > self.progress.poll_by:
            self.progress.attend(demand=True)
            room = self._max_pending - graph.pending
            self._poll_at = graph.serial + min(room, _POLL_EVERY)
            if room <= 0:
                graph.follow_until = 0
                raise OverloadedError(
                    f"{self._max_pending:,} Ops are pending, which is max_pending. Await some, "
                    "or pace the producer with `await rt.throttle()`."
                )
        is_free = not (self._filters or graph.observers)
        graph.follow_until = self._poll_at if is_free else 0
        return is_free

    def withdraw(self, node: Node) -> bool:
        """Without the lock."""
        with self.lock:
            withdrawn = self.graph.withdraw(node)
            self.graph.advance()
            self.progress.nudge()
            return withdrawn


def refuse_buffer(what: str, label: str, storage: Storage) -> NoReturn:
    if storage.released:
        raise ValueError(f"{what}: {label} has been released. Make a new buffer.")
    raise ValueError(
        f"{what}: {label} belongs to another runtime. Read it there, and pass the array to "
        "rt.array()."
    )
