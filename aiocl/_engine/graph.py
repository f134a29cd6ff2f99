"""Nodes, their edges, and how success and failure travel along them.

1. A node is dispatched when nothing blocks it. A prerequisite blocks until it retires, or,
   if both are in one lane, until it is submitted.
2. A node that fails is done at once, and so is every held node that has it as a source.
3. A failed node retires only when the earlier users of what it would have written have.
   So it passes on its ordering, and "retired" covers every earlier use of those ranges.

Work that these rules set off is queued and done in slices by `advance`, never by recursion.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from aiocl._engine.failures import Failure, Ledger
from aiocl._engine.node import Node
from aiocl._engine.scope import current_scope
from aiocl._errors import WithdrawnError
from aiocl._loop import Waiters, wake_all
from aiocl._plan.loans import Loans
from aiocl._plan.ranges import FAILED, HELD, RETIRED, SUBMITTED

if TYPE_CHECKING:
    from aiocl._engine.lane import Command
    from aiocl._engine.observer import Observer

_SLICE = 48  # Steps before the loop gets a turn: a millisecond, if each is a driver call.


class _Heir(Node):
    """Waits in a failed node's place, for only those prerequisites that still matter."""

    __slots__ = ("failed",)

    def __init__(self, failed: Node) -> None:
        super().__init__("heir", None)
        self.failed = failed

    def dispatch(self, graph: Graph) -> None:
        graph.retire(self.failed)
        graph.retire(self)


class Graph:
    def __init__(self, wake: Callable[[], None]) -> None:
        self.pending = 0  # Ops that are not done.
        self.ledger = Ledger()
        self.loans: Loans[Node] = Loans()
        self.observers: list[Observer] = []
        self.runnable: deque[Node] = deque()
        self.cascades: deque[Iterator[None]] = deque()
        # The nodes that are not done, in sets that each `barrier()` closes.
        self.epoch: set[Node] = set()
        self._closed_epochs: deque[tuple[set[Node], Waiters]] = deque()
        self.short_backlog = 0
        self.throttled: Waiters = {}  # Woken when `pending` falls below `short_backlog`.
        self._wake = wake

    def add(self, node: Node, after: list[Node], sources: list[Node]) -> None:
        """Enter a node and its edges. The caller runs `advance` once the plan is whole again."""
        self.enter(node)
        if self.observers:
            for observer in self.observers:
                observer.added(node, sources)
        node.after = after
        node.sources = sources
        for source in sources:
            if source.failure is not None:
                self.fail(node, source.failure)
                return
        self._link(node, after + sources if after else sources)

    def enter(self, node: Node) -> None:
        node.epoch = self.epoch
        self.epoch.add(node)
        if not node.internal:
            self.pending += 1
            scope = current_scope.get()
            if scope is not None:
                scope.enter(node, self)

    def _link(self, node: Node, prerequisites: list[Node]) -> None:
        lane = node.lane
        blockers = 0
        for earlier in prerequisites:
            state = earlier.state
            if state == RETIRED or (state == SUBMITTED and lane and earlier.lane is lane):
                continue
            blockers += 1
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
        node.blockers = blockers
        if not blockers:
            self.runnable.append(node)

    def advance(self) -> None:
        runnable = self.runnable
        budget = _SLICE
        while budget:
            budget -= 1
            if runnable:
                node = runnable.popleft()
                if node.state == HELD and not (node.sources and self.inherits_failure(node)):
                    node.dispatch(self)
            elif self.cascades:
                if next(self.cascades[0], self) is self:
                    self.cascades.popleft()
            else:
                return
        self._wake()

    def inherits_failure(self, node: Node) -> bool:
        """Catch a source that failed after it had let this node through in its lane."""
        for source in node.sources:
            if source.failure is not None:
                self.fail(node, source.failure)
                return True
        return False

    def release_followers(self, node: Node, successors: list[Node]) -> None:
        """`node` is submitted, so its successors in the same lane may be too."""
        others = []
        for successor in successors:
            if successor.lane is not node.lane:
                others.append(successor)
                continue
            successor.blockers -= 1
            if not successor.blockers:
                self.runnable.append(successor)
        node.successors = others or None

    def retire(self, node: Node) -> None:
        if node.state != FAILED:
            self._conclude(node)
        node.state = RETIRED
        for storage, lo, hi, _ in node.uses:
            storage.settle(node, lo, hi)
        if node.loan is not None:
            self.loans.settle(node.loan)
            node.loan = None
        node.uses = node.after = node.sources = ()
        node.let_go()
        if node.successors is not None:
            for successor in node.successors:
                successor.blockers -= 1
                if not successor.blockers:
                    self.runnable.append(successor)
            node.successors = None

    def retire_first(self, nodes: deque[Command], count: int) -> None:
        """`retire` the first `count`, with a short cut for express launches."""
        quiet = 0
        for _ in range(count):
            node: Any = nodes.popleft()
            if node.uses or node.waiters or node.successors or node.scope or self.observers:
                self.retire(node)
                continue
            node.state = RETIRED
            node.epoch.remove(node)
            node.epoch = node.build = None
            node.sources = node.values = node.after = ()
            quiet += 1
        if quiet:
            self.pending -= quiet
            self._wake_bystanders()

    def fail_with(self, node: Node, error: BaseException) -> Failure:
        """`node` is the first to fail."""
        failure = Failure(error, node.describe(), self.ledger)
        failure.first = weakref.ref(node)
        self.fail(node, failure)
        return failure

    def fail(self, node: Node, failure: Failure) -> None:
        """Fail a held node, or a submitted one whose work is over."""
        node.failure = failure
        if node.loan is not None:
            node.loan.sightings = failure.sightings
        if node.state == HELD:
            for source in node.sources:
                source.lift()
            for storage, *_ in node.uses if node.unit else ():
                node.unit.memory.forget(storage, node)  # type: ignore[union-attr]
        node.lane = None
        node.state = FAILED
        self._conclude(node)
        self.cascades.append(self._cascade(node, failure))
        self._wake()

    def withdraw(self, node: Node, why: str = "") -> bool:
        if node.state != HELD:
            return False
        self.fail_with(node, WithdrawnError(f"{node.describe()} was withdrawn{why}."))
        return True

    def unfinished(self) -> list[Node]:
        return [n for epoch, _ in self._closed_epochs for n in epoch] + list(self.epoch)

    def barrier(self) -> Waiters | None:
        """Where to wait for every node entered so far; `None` if all are done."""
        if self.epoch:
            self._closed_epochs.append((self.epoch, {}))
            self.epoch = set()
        return self._closed_epochs[-1][1] if self._closed_epochs else None

    def _cascade(self, node: Node, failure: Failure) -> Iterator[None]:
        # The successors stay blocked meanwhile, so none can start before it is reached.
        for successor in node.successors or ():
            if successor.state == HELD and node in successor.sources:
                self.fail(successor, failure)
            yield
        if unfinished := [earlier for earlier in node.after if earlier.state != RETIRED]:
            self._link(_Heir(node), unfinished)
        else:
            self.retire(node)

    def _conclude(self, node: Node) -> None:
        """The outcome is known: tell everyone who waits for it."""
        if node.waiters:
            wake_all(node.waiters)
        epoch = node.epoch
        if epoch is None:
            return
        epoch.remove(node)
        node.epoch = None
        if not node.internal:
            self.pending -= 1
            if node.scope is not None:
                node.scope.leave(node)
        if self.observers:
            for observer in self.observers:
                observer.concluded(node)
        if self.throttled or self._closed_epochs:
            self._wake_bystanders()

    def _wake_bystanders(self) -> None:
        if self.throttled and self.pending < self.short_backlog:
            wake_all(self.throttled)
        closed = self._closed_epochs
        while closed and not closed[0][0]:
            wake_all(closed.popleft()[1])
