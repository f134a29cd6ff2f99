"""The nodes that must wait, their edges, and how success and failure travel along them.

    State      Meaning                                     Becomes    Through
    HELD       The runtime has it; it can be withdrawn.    SUBMITTED  submitted
                                                           FAILED     fail, withdraw
                                                           RETIRED    retire, if it took no time
    SUBMITTED  A driver or a helper thread has it.         RETIRED    retire
                                                           FAILED     fail, once its work is over
                                                           HELD       take_back, to try again
    FAILED     Done, but some earlier users are not.       RETIRED    rule 4
    RETIRED    It and everything before it are over.

1. A node starts when nothing blocks it. A prerequisite blocks until it retires or, if it is
   bound for the timeline of the node's command, until it is submitted there.
2. No node starts once one of its sources is known to have failed. It fails instead.
3. A submitted node whose source fails is *doomed*: it has the failure at once, so that rule 2
   holds for its dependents, but it stays SUBMITTED until the driver is through with it.
4. A failed node retires only when the earlier users of what it would have written have. So it
   passes on its ordering, and "retired" covers every earlier use of those ranges.
5. A node that uses a paged buffer must pass the `gate`. That may keep it, and then hands it back
   through `wait_for`.
6. A node that went straight onto a timeline has no edges. `track` enters it only if a barrier, the
   gate or an observer must hear of its end.

Work that these rules set off is queued and done in slices by `advance`, never by recursion.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Protocol

from aiocl._core import priorities
from aiocl._core.coherence import settle, spoil
from aiocl._core.composite import Composite
from aiocl._core.failures import Failure, Ledger
from aiocl._core.loans import Loans
from aiocl._core.node import (
    FAILED,
    HELD,
    NONE,
    NOTHING,
    RETIRED,
    SUBMITTED,
    Command,
    Node,
    Use,
    Waiters,
)
from aiocl._core.scopes import Scope, current_scope
from aiocl._core.spoils import Spoils
from aiocl._errors import WithdrawnError

if TYPE_CHECKING:
    from aiocl._core.timeline import Timeline

_SLICE = 48  # Steps before others get a turn: a millisecond, if each is a driver call.


class Observer(Protocol):
    """It sees each node under the engine's lock, in any thread. While there is one, every command
    goes through the graph, at about twice the cost. So it should leave when it is not needed."""

    def added(self, node: Node) -> None: ...

    def concluded(self, node: Node) -> None: ...


class Gate(Observer, Protocol):
    """The pager. While it `is_needed` it sees each node that is entered, and marks some `gated`."""

    is_needed: bool

    def take(self, uses: Sequence[Use]) -> None:
        """Make these buffers paged."""

    def review(self, uses: Sequence[Use]) -> None:
        """Before a command with a paged buffer is planned: make all of them paged, or none."""

    def lets_start(self, node: Node) -> bool: ...


class _OpenGate:
    is_needed = False


class Graph:
    def __init__(self, wake: Callable[[Waiters], None], ledger: Ledger, short_backlog: int) -> None:
        self.serial = 0  # Of the newest node.
        self.pending = 0  # Ops that are not done.
        # Up to this serial, commands may go onto timelines without asking `Planner.may_follow`.
        self.follow_until = 0
        self.ranked = False  # Some open scope or held node may have a priority other than zero.
        self.ledger = ledger
        self.loans = Loans(self.join)
        self.timelines: list[Timeline] = []
        self.observers: list[Observer] = []
        self.gate: Gate = _OpenGate()  # type: ignore[assignment]
        self.is_rationed = False  # Memory is short, so every node must pass the gate.
        self.on_dropped: Callable[[Node], None] = lambda node: None  # It failed without starting.
        self.runnable: deque[Node] = deque()
        self.cascades: deque[Iterator[None]] = deque()
        self.short_backlog = short_backlog
        self.throttled: Waiters = {}  # Woken when `pending` falls below `short_backlog`.
        # The nodes that are not done, in call order, in groups that each `barrier()` closes.
        self._epoch: dict[Node, None] = {}
        self._barriers: deque[Barrier] = deque()
        self._ranked_scopes = self._least_priority = 0
        self._wake = wake

    # Making nodes.

    def new_node(self, command: Command) -> Node:
        self.serial += 1
        return Node(command, self.serial)

    def helper(self, command: Command) -> Node:
        """A node, yet to be added, that is only as urgent as those that wait for it."""
        node = self.new_node(command)
        node.internal, node.priority = True, self._least_priority
        return node

    def member_of(self, op: Node, command: Command) -> Node:
        """A node, yet to be added, that does some of the work of a composite Op."""
        node = self.helper(command)
        node.op, node.priority = op, op.priority
        return node

    def join(self, after: list[Node], sources: list[Node], uses: Sequence[Use] = ()) -> Node:
        """A node that does nothing but stand for these, and perhaps for the arrival of `uses`."""
        node = self.helper(_Join("join", None, uses))
        self.add(node, after, sources)
        return node

    def stand_for(self, command: Command) -> Node:
        """A node for something that goes on elsewhere. Only its dependents wait for it."""
        node = Node(command)
        node.state, node.internal, node.watched = SUBMITTED, True, True
        return node

    # Entering them.

    def add(self, node: Node, after: list[Node], sources: list[Node], start: bool = False) -> None:
        """`enter` it and queue it. With `start`, planning is over, so it may start now."""
        if not self.enter(node, after, sources):
            return
        if not start or self.runnable or node.gated:
            self.runnable.append(node)
        elif node.command.start(node):
            self.retire((node,))

    def enter(self, node: Node, after: list[Node], sources: list[Node]) -> bool:
        """Enter a node and its edges. Returns whether it may start, which is the caller's to do."""
        node.epoch = epoch = self._epoch
        epoch[node] = None
        node.after, node.sources, node.watched = after, sources, True
        if not node.internal:
            self.pending += 1
            if current_scope.get() is not None:
                self.enter_scope(node)
        if self.gate.is_needed:
            self.gate.added(node)
        for observer in self.observers:
            observer.added(node)
        timeline = node.command.timeline or self
        for earlier in sources + after:
            # Most prerequisites are sound, and either ahead on the same timeline or long over.
            if (
                earlier.timeline is not timeline and earlier.state != RETIRED
            ) or earlier.failure is not None:
                # For a buffer that is read and written the lists are equal, and one will do.
                node.after = sources if after == sources else after
                if self.ranked:
                    priorities.enter(node)
                prerequisites = sources if node.after is sources else sources + after
                return self.may_start(node) and not self._block(node, prerequisites, timeline)
        return True

    def track(self, node: Node) -> None:
        """Rule 6."""
        if node.epoch is None and node.state < FAILED:
            node.spell_out()
            node.epoch, node.watched = self._epoch, True
            self._epoch[node] = None

    def wait_for(self, node: Node, prerequisites: Sequence[Node]) -> None:
        """A node that was started cannot run until these have retired."""
        if not self._block(node, prerequisites, self):
            self.runnable.append(node)

    def follow_members(self, node: Node, members: list[Node], awaited: Sequence[Node]) -> None:
        """A composite that was started now comes after these, and is started again after some."""
        node.members, node.after, node.sources = members, members, NONE
        self.wait_for(node, awaited)

    def _block(self, node: Node, prerequisites: Sequence[Node], timeline: object) -> int:
        """Rule 1. Returns how many prerequisites block the node."""
        for earlier in prerequisites:
            if earlier.timeline is timeline or earlier.state == RETIRED:
                continue
            node.blockers += 1
            successors = earlier.successors
            if successors is None:
                earlier.successors, earlier.watched = [node], True
                continue
            successors.append(node)
            count = len(successors)
            if count >= 16 and not count & (count - 1):  # Withdrawn ones must not pile up.
                live = [successor for successor in successors if successor.state < FAILED]
                if len(live) < count // 2:
                    earlier.successors = live
        return node.blockers

    # Scopes.

    def callers_priority(self) -> int:
        scope = current_scope.get()
        scope = scope and scope.nearest_open(self)
        return 0 if scope is None else scope.priority

    def open_scope(self, of_job: bool, priority: int | None) -> Scope:
        """With no priority of its own, it has the caller's."""
        if priority is None:
            priority = self.callers_priority()
        if priority:
            self.ranked, self._ranked_scopes = True, self._ranked_scopes + 1
            self._least_priority = min(self._least_priority, priority)
        return Scope(self, of_job, priority)

    def enter_scope(self, node: Node) -> None:
        scope = current_scope.get()
        if scope is not None and not (scope.open and scope.owner is self):
            scope = scope.nearest_open(self)
        if scope is not None:
            node.scope = scope
            if node.timeline is not None:
                scope.newest[node.timeline] = node
            else:
                node.priority = scope.priority
                scope.nodes[node] = None

    def close_scope(self, scope: Scope, early: bool) -> bool:
        had_nodes = scope.close(early, self.withdraw)
        if self.ranked:
            self._ranked_scopes -= scope.priority != 0
            if not (self._ranked_scopes or self._epoch or self._barriers):
                self.ranked, self._least_priority = False, 0
        return had_nodes

    # Running.

    def may_start(self, node: Node) -> bool:
        """Rule 2. Ask this whenever a node has waited, in whatever line."""
        if node.state != HELD:
            return False
        for source in node.sources:
            if source.failure is not None:
                self.fail(node, source.failure)
                return False
        return True

    def advance(self) -> None:
        """Do a slice of the queued work."""
        runnable = self.runnable
        steps = _SLICE
        while steps:
            steps -= 1
            if runnable:
                node = runnable.popleft()
                if (
                    self.may_start(node)
                    and (not node.gated or self.gate.lets_start(node))
                    and node.command.start(node)
                ):
                    self.retire((node,))
            elif not self.cascades:
                return
            elif next(self.cascades[0], self) is self:
                self.cascades.popleft()

    def submitted(self, node: Node, timeline: Timeline | None = None) -> None:
        """A helper thread has the node, or `timeline` has."""
        node.state = SUBMITTED
        if node.successors is None or timeline is None:
            return
        others = []
        for successor in node.successors:
            if successor.command.timeline is not timeline:
                others.append(successor)
                continue
            successor.blockers -= 1
            if successor.blockers:
                continue
            if successor.command.may_ride:
                self.runnable.appendleft(successor)
            else:
                self.runnable.append(successor)
        node.successors = others or None

    def take_back(self, node: Node) -> None:
        node.state = HELD

    def retire(self, nodes: Sequence[Node]) -> None:
        """The nodes' work is over, and so is all that was ordered before it."""
        # Most are unwatched Ops. Those that are internal, or that `_conclude` counts, are put back.
        self.pending -= len(nodes)
        for node in nodes:
            if node.cleanup is not None:  # First: a task may take the result once it is done.
                cleanup, node.cleanup = node.cleanup, None
                cleanup(node)
                if node.internal and not node.watched:
                    self.pending += 1
            if node.watched:
                self.pending += 1
                self._retire_watched(node)
            else:
                node.state = RETIRED
                node.command = NOTHING
                node.call = None
        if self._barriers or self.throttled:
            self._wake_bystanders()

    def _retire_watched(self, node: Node) -> None:
        state, node.state = node.state, RETIRED
        if state != FAILED:
            self._conclude(node)
        settle(node, node.command.uses)
        node.command, node.call = NOTHING, None
        if node.after is not NONE:
            node.after = node.sources = node.members = NONE
        if node.loan is not None:
            self.loans.settle(node.loan)
            node.loan = None
        if node.successors is not None:
            for successor in node.successors:
                successor.blockers -= 1
                if not successor.blockers:
                    self.runnable.append(successor)
            node.successors = None

    # Failing.

    def doom(self, nodes: Iterable[Node], spoiled: Spoils) -> None:
        """Rule 3, for the nodes of one timeline in their order. Some have no edges, so `spoiled`
        follows the failures through the ranges."""
        for node in nodes:
            node.spell_out()
            if node.failure is None:
                failures = (source.failure for source in node.sources)
                if failure := next(filter(None, failures), None) or spoiled.read_by(node):
                    self._spoil(node, failure)
            spoiled.note(node)

    def doom_with(self, node: Node, error: BaseException) -> None:
        """`node` is the first to fail, but the driver has part of it."""
        self._spoil(node, self._failure_of(node, error))

    def fail_with(self, node: Node, error: BaseException) -> Failure:
        """`node` is the first to fail."""
        failure = self._failure_of(node, error)
        self.fail(node, failure)
        return failure

    def _failure_of(self, node: Node, error: BaseException) -> Failure:
        op = node
        while op.op is not None:
            op = op.op
        shared = op.command.failures if isinstance(op.command, Composite) else {}
        if type(error) not in shared:
            shared[type(error)] = Failure(error, op, node.describe(), self.ledger, node.site)
        return shared[type(error)]

    def fail(self, node: Node, failure: Failure) -> None:
        """Fail a held node, or a submitted one whose work is over."""
        if node.failure is None:
            self._spoil(node, failure)
        was_held = node.state == HELD
        if was_held:
            self.on_dropped(node)
            node.command.drop(node)
        node.timeline, node.state, node.watched = None, FAILED, True
        if was_held and self.ranked:
            priorities.give_up(node)
        self._conclude(node)
        self._wake_bystanders()
        self.cascades.append(self._cascade(node))
        for member in node.members:
            if member.state == HELD:
                self.fail(member, failure)

    def withdraw(self, node: Node, why: str = "") -> bool:
        if node.state != HELD or not node.command.can_be_withdrawn(node):
            return False
        self.fail_with(node, WithdrawnError(f"{node.describe()} was withdrawn{why}."))
        return True

    def withdraw_all(self, why: str) -> None:
        def in_slices() -> Iterator[None]:
            for node in self.unfinished():
                self.withdraw(node, why)
                yield

        self.cascades.append(in_slices())

    def unfinished(self) -> list[Node]:
        """Every node that is not done, in call order."""
        nodes = [node for barrier in self._barriers for node in barrier.nodes] + list(self._epoch)
        nodes += [n for timeline in self.timelines for n in timeline.inflight if n.epoch is None]
        for node in nodes:
            node.spell_out()
        return sorted(nodes, key=attrgetter("serial"))

    def barrier(self) -> Barrier | None:
        """What to wait for to see every node so far done; `None` if all are."""
        for timeline in self.timelines:
            if timeline.inflight:
                self.track(timeline.inflight[-1])
        if self._epoch:
            self._barriers.append(Barrier(self._epoch))
            self._epoch = {}
        return self._barriers[-1] if self._barriers else None

    def _spoil(self, node: Node, failure: Failure) -> None:
        node.spell_out()
        node.failure = failure
        spoil(node, node.command.uses)
        if node.loan is not None:
            node.loan.spoil(failure)

    def _cascade(self, node: Node) -> Iterator[None]:
        # The successors stay blocked meanwhile, so none can start before it is reached.
        for successor in node.successors or ():
            if successor.state == HELD and node in successor.sources:
                assert node.failure is not None
                self.fail(successor, node.failure)
            yield
        # Rule 4. The node's own edges include sources that may never end, so a stand-in waits.
        stand_in = Node(_RetireFailed(self, node))
        stand_in.internal = stand_in.watched = True
        if not self._block(stand_in, node.after, self):
            self.retire((node,))

    def _conclude(self, node: Node) -> None:
        """The outcome is known: tell everyone who waits for it."""
        if node.waiters is not None:
            self._wake(node.waiters)
        if not node.internal:
            self.pending -= 1
            if (scope := node.scope) is not None:
                node.scope = None
                scope.leave(node)
        if (epoch := node.epoch) is not None:
            del epoch[node]
            node.epoch = None
            if node.gated:
                self.gate.concluded(node)
            for observer in self.observers:
                observer.concluded(node)

    def _wake_bystanders(self) -> None:
        if self.throttled and self.pending < self.short_backlog:
            self._wake(self.throttled)
        while self._barriers and not self._barriers[0].nodes:
            barrier = self._barriers.popleft()
            barrier.passed = True
            self._wake(barrier.waiters)


class Barrier:
    def __init__(self, nodes: dict[Node, None]) -> None:
        self.nodes = nodes
        self.passed = False  # These nodes are done, and so are those of every earlier barrier.
        self.waiters: Waiters = {}


class _Join(Command):
    __slots__ = ()
    migrates = True


class _RetireFailed(Command):
    __slots__ = ("_failed", "_graph")

    def __init__(self, graph: Graph, failed: Node) -> None:
        super().__init__("stand-in")
        self._graph = graph
        self._failed = failed

    def start(self, node: Node) -> bool:
        self._graph.retire((self._failed,))
        return True
