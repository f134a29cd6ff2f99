"""Nodes, their edges, and how success and failure travel along them.

    State      Meaning                                     Becomes    Through
    HELD       The runtime has it; it can be withdrawn.    SUBMITTED  submitted
                                                           FAILED     fail, withdraw
                                                           RETIRED    retire, if it took no time
    SUBMITTED  A driver or a helper thread has it.         RETIRED    retire
                                                           FAILED     fail, once its work is over
                                                           HELD       take_back, to try again
    FAILED     Done, but some earlier users are not.       RETIRED    rule 4
    RETIRED    It and everything before it are over.

1. A node starts when nothing blocks it. A prerequisite blocks until it retires or, if the node's
   command may follow it in one in-order queue, until it is submitted there.
2. No node starts once one of its sources is known to have failed. It fails instead.
3. A submitted node whose source fails is *doomed*: it has the failure at once, so that rule 2
   holds for its dependents, but it stays SUBMITTED until the driver is through with it.
4. A failed node retires only when the earlier users of what it would have written have. So it
   passes on its ordering, and "retired" covers every earlier use of those ranges.
5. While memory is short there is a `gate`. It may keep a node that would start, and then hands it
   back through `wait_for`.

Work that these rules set off is queued and done in slices by `advance`, never by recursion.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

from aiocl._core import priorities
from aiocl._core.coherence import settle, spoil
from aiocl._core.failures import Failure, Ledger
from aiocl._core.groups import Group
from aiocl._core.loans import Loans
from aiocl._core.node import (
    FAILED,
    HELD,
    NO_QUEUE,
    NONE,
    NOTHING,
    RETIRED,
    SUBMITTED,
    Command,
    Node,
    Use,
    Waiters,
    held_stages,
)
from aiocl._core.scopes import Scope, current_scope
from aiocl._errors import WithdrawnError

_SLICE = 48  # Steps before others get a turn: a millisecond, if each is a driver call.


class Observer(Protocol):
    """How a trace or the pager sees the graph: under the engine's lock, in any thread."""

    def added(self, node: Node) -> None: ...

    def concluded(self, node: Node) -> None: ...


class Graph:
    def __init__(
        self,
        wake: Callable[[Waiters], None],
        ledger: Ledger,
        on_dropped: Callable[[Node], None],
        short_backlog: int,
    ) -> None:
        """`on_dropped` is told of each node that fails without having started."""
        self.pending = 0  # Ops that are not done.
        self.ranked = False  # Some scope has had a priority other than zero.
        self._least_priority = 0
        self.ledger = ledger
        self.loans = Loans(self.join)
        self.observers: list[Observer] = []
        self.sites: WeakKeyDictionary[Node, str] = WeakKeyDictionary()  # Debug mode fills this.
        self.gate: Callable[[Node], bool] | None = None
        self.runnable: deque[Node] = deque()
        self.cascades: deque[Iterator[None]] = deque()
        self.short_backlog = short_backlog
        self.throttled: Waiters = {}  # Woken when `pending` falls below `short_backlog`.
        # The nodes that are not done, in call order, in groups that each `barrier()` closes.
        self._epoch: dict[Node, None] = {}
        self._barriers: deque[Barrier] = deque()
        self._wake = wake
        self._on_dropped = on_dropped

    def add(self, node: Node, after: list[Node], sources: list[Node], start: bool = False) -> None:
        """Enter a node and its edges. With `start`, the plan is whole, so it may start at once."""
        node.epoch = epoch = self._epoch
        epoch[node] = None
        node.after = after
        node.sources = sources
        if not node.internal:
            self.pending += 1
            scope = current_scope.get()
            if scope is not None and (scope := scope.nearest_open(self)) is not None:
                node.scope = scope
                node.priority = scope.priority
                scope.enter(node)
        if self.ranked:
            priorities.enter(node)
        if self.observers:
            for observer in self.observers:
                observer.added(node)
        command = node.command
        queue = command.queue
        for earlier in sources + after:
            # Most prerequisites are sound, and either ahead in the same queue or long over.
            if (
                earlier.queue is not queue and earlier.state != RETIRED
            ) or earlier.failure is not None:
                # For a buffer that is read and written the lists are equal, and one will do.
                node.after = sources if after == sources else after
                prerequisites = sources if node.after is sources else sources + after
                if not self.may_start(node) or self._block(node, prerequisites, queue):
                    return
                break
        if not start or self.runnable or self.gate is not None:
            self.runnable.append(node)
        elif command.start(node):
            self.retire((node,))

    def join(self, after: list[Node], sources: list[Node], uses: Sequence[Use] = ()) -> Node:
        """A node that does nothing but stand for these. It is in the map for its `uses`."""
        node = self.helper(Command("join", None, uses))
        self.add(node, after, sources)
        return node

    def helper(self, command: Command) -> Node:
        """A node, yet to be added, that is only as urgent as those that wait for it."""
        node = Node(command, internal=True)
        node.priority = self._least_priority
        return node

    def callers_priority(self) -> int:
        scope = current_scope.get()
        scope = scope and scope.nearest_open(self)
        return 0 if scope is None else scope.priority

    def open_scope(self, of_job: bool, priority: int | None) -> Scope:
        """With no priority of its own, it has the caller's."""
        if priority is None:
            priority = self.callers_priority()
        self.ranked = self.ranked or priority != 0
        self._least_priority = min(self._least_priority, priority)
        return Scope(self, of_job, priority)

    def stand_for(self, command: Command) -> Node:
        """A node for something that goes on elsewhere. Only its dependents wait for it."""
        node = Node(command, internal=True)
        node.after = node.sources = NONE
        node.state = SUBMITTED
        return node

    def wait_for(self, node: Node, prerequisites: Sequence[Node]) -> None:
        """A node that was started cannot run until these have retired."""
        if not self._block(node, prerequisites, NO_QUEUE):
            self.runnable.append(node)

    def go_on(self, node: Node, members: list[Node], awaited: Sequence[Node]) -> None:
        """A group that was started now comes after these, and is started again after some."""
        node.after, node.sources = members.copy(), NONE
        self.wait_for(node, awaited)

    def _block(self, node: Node, prerequisites: Sequence[Node], queue: object) -> int:
        """Rule 1. Returns how many prerequisites block the node."""
        for earlier in prerequisites:
            if earlier.queue is queue or earlier.state == RETIRED:
                continue
            node.blockers += 1
            successors = earlier.successors
            if successors is None:
                earlier.successors = [node]
                continue
            successors.append(node)
            count = len(successors)
            if count >= 16 and not count & (count - 1):  # Withdrawn ones must not pile up.
                live = [successor for successor in successors if successor.state < FAILED]
                if len(live) < count // 2:
                    earlier.successors = live
        return node.blockers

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
                    and (self.gate is None or self.gate(node))
                    and node.command.start(node)
                ):
                    self.retire((node,))
            elif not self.cascades:
                return
            elif next(self.cascades[0], self) is self:
                self.cascades.popleft()

    def submitted(self, node: Node, queue: object = None) -> None:
        """A helper thread has the node, or the in-order `queue` has."""
        node.state = SUBMITTED
        node.queue = queue
        if node.successors is None or queue is None:
            return
        others = []
        for successor in node.successors:
            if successor.command.queue is not queue:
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

    def doom(self, queued: Iterable[Node]) -> None:
        """Rule 3, for the nodes of one queue in their order."""
        for node in queued:
            if node.failure is None:
                for source in node.sources:
                    if source.failure is not None:
                        self._spoil(node, source.failure)
                        break

    def doom_with(self, node: Node, error: BaseException) -> None:
        """`node` is the first to fail, but the driver has part of it."""
        self._spoil(node, self._failure_of(node, error))

    def retire(self, nodes: Iterable[Node]) -> None:
        """The nodes' work is over, and so is all that was ordered before it."""
        for node in nodes:
            if node.cleanup is not None:  # First: a task may take the result once it is done.
                cleanup, node.cleanup = node.cleanup, None
                cleanup(node)
            state, node.state = node.state, RETIRED
            if state != FAILED:
                self._conclude(node)
            settle(node, node.command.uses)
            node.command = NOTHING
            node.after = node.sources = NONE
            if node.loan is not None:
                self.loans.settle(node.loan)
                node.loan = None
            if node.successors is not None:
                for successor in node.successors:
                    successor.blockers -= 1
                    if not successor.blockers:
                        self.runnable.append(successor)
                node.successors = None
        if self._barriers or self.throttled:
            self._wake_bystanders()

    def fail_with(self, node: Node, error: BaseException) -> Failure:
        """`node` is the first to fail."""
        failure = self._failure_of(node, error)
        self.fail(node, failure)
        return failure

    def _failure_of(self, node: Node, error: BaseException) -> Failure:
        site = self.sites.get(node)
        if node.op is None or not isinstance(group := node.op.command, Group):
            return Failure(error, node.op or node, node.describe(), self.ledger, site)
        if type(error) not in group.failures:
            group.failures[type(error)] = Failure(
                error, node.op, node.describe(), self.ledger, site
            )
        return group.failures[type(error)]

    def fail(self, node: Node, failure: Failure) -> None:
        """Fail a held node, or a submitted one whose work is over."""
        if node.failure is None:
            self._spoil(node, failure)
        was_held = node.state == HELD
        if was_held:
            self._on_dropped(node)
        node.queue = None
        node.state = FAILED
        if was_held and self.ranked:
            priorities.give_up(node)
        self._conclude(node)
        self._wake_bystanders()
        self.cascades.append(self._cascade(node))

    def withdraw(self, node: Node, why: str = "") -> bool:
        members = node.command.members()
        if node.state != HELD or not node.command.can_be_withdrawn():
            return False
        failure = self.fail_with(node, WithdrawnError(f"{node.describe()} was withdrawn{why}."))
        for member in (*members, *held_stages(node)):
            if member.state == HELD:
                self.fail(member, failure)
        return True

    def withdraw_all(self, why: str) -> None:
        def in_slices() -> Iterator[None]:
            for node in self.unfinished():
                self.withdraw(node, why)
                yield

        self.cascades.append(in_slices())

    def unfinished(self) -> list[Node]:
        return [node for barrier in self._barriers for node in barrier.nodes] + list(self._epoch)

    def barrier(self) -> Barrier | None:
        """What to wait for to see every node entered so far done; `None` if all are."""
        if self._epoch:
            self._barriers.append(Barrier(self._epoch))
            self._epoch = {}
        return self._barriers[-1] if self._barriers else None

    def _spoil(self, node: Node, failure: Failure) -> None:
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
        stand_in = Node(_RetireFailed(self, node), internal=True)
        stand_in.sources = NONE
        if not self._block(stand_in, node.after, NO_QUEUE):
            self.retire((node,))

    def _conclude(self, node: Node) -> None:
        """The outcome is known: tell everyone who waits for it."""
        if node.waiters is not None:
            self._wake(node.waiters)
        epoch = node.epoch
        if epoch is None:
            return
        del epoch[node]
        node.epoch = None
        if not node.internal:
            self.pending -= 1
            if node.scope is not None:
                scope, node.scope = node.scope, None
                if (waiters := scope.leave(node)) is not None:
                    self._wake(waiters)
        if self.observers:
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


class _RetireFailed(Command):
    __slots__ = ("_failed", "_graph")

    def __init__(self, graph: Graph, failed: Node) -> None:
        super().__init__("stand-in")
        self._graph = graph
        self._failed = failed

    def start(self, node: Node) -> bool:
        self._graph.retire((self._failed,))
        return True
