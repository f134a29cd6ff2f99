"""Request scopes: which nodes belong to a request, and which it may take back.

1. A node belongs to the nearest open scope of the task that enqueued it. When that scope closes,
   the parent inherits the nodes that are not done.
2. A scope that is left early withdraws each held node that writes only buffers made in it, and
   whose data nothing else needs.
3. When a job's scope is left early, its caller hears of an error anyway. So the failures of the
   job's nodes, earlier or later and in inner scopes too, are only logged.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar

from aiocl._core.failures import Failure
from aiocl._core.node import FAILED, GIVEN, HELD, RETIRED, WRITE, Node

current_scope: ContextVar[Scope | None] = ContextVar("aiocl.scope", default=None)

_FAILURES_KEPT = 16  # A normal exit raises one. More unseen ones are left to the ledger.


class Scope:
    __slots__ = ("__dict__", "_job", "newest", "nodes", "open", "owner", "parent", "priority")

    failures: tuple[Failure, ...] = ()  # Of its nodes, not yet seen in it; oldest first.
    # Requests can share one failure, and that another has seen it tells this one nothing.
    _seen: tuple[Failure, ...] = ()
    _owed: dict[Failure, None] | None = None  # In a job: what it would have to log if it gave up.
    _given_up = False

    def __init__(self, owner: object, of_job: bool, priority: int) -> None:
        self.owner = owner  # The graph. Scopes of several runtimes may be nested.
        self.parent = current_scope.get()
        self.priority = priority
        self.open = True
        self.nodes: dict[Node, None] = {}  # Those in the graph that are not done, in call order.
        self.newest: dict[object, Node] = {}  # Of the others, by timeline.
        self._job = of_job

    def nearest_open(self, owner: object) -> Scope | None:
        scope: Scope | None = self
        while scope is not None and not (scope.open and scope.owner is owner):
            scope = scope.parent
        return scope

    def unfinished(self) -> Node | None:
        """One of its nodes that is not done, and is likely to be the last."""
        for node in self.newest.values():
            if node.state < FAILED:
                return node
        return next(reversed(self.nodes)) if self.nodes else None

    def ends_quietly(self) -> bool:
        """Any thread, without the lock. Close it, if it has nothing to wait for or to tell."""
        for node in [*self.newest.values()]:
            if node.state != RETIRED or node.failure is not None:
                return False
        # In this order, since another thread notes a failure before it lets go of the node, and
        # before it retires any later one on that timeline.
        if self.nodes or self.failures or self._owed or self._seen or self.priority:
            return False
        self.open = False
        self.newest.clear()
        return True

    def leave(self, node: Node) -> None:
        """A watched node that was enqueued in this scope is done."""
        holder = self if self.open else self.nearest_open(self.owner)
        failure = node.failure
        if failure is not None and not failure.withdrawal:
            self._note(failure, holder)
        if holder is not None:
            holder.nodes.pop(node, None)

    def saw(self, failure: Failure) -> None:
        """A task in this scope has been told of a failure."""
        for scope in self._outwards():
            if scope._owed:
                scope._owed.pop(failure, None)
            if scope.open and failure not in scope._seen:
                scope._seen = (failure, *scope._seen)[:_FAILURES_KEPT]
                scope.failures = tuple(f for f in scope.failures if f is not failure)

    def close(self, early: bool, withdraw: Callable[[Node, str], object]) -> bool:
        """Returns whether it had nodes in the graph that were not done."""
        if early and self._job:
            self._given_up = True
            for failure in self._owed or ():
                failure.log()
        had_nodes = bool(self.nodes)
        if had_nodes:
            self._withdraw_unwanted(withdraw)
        self.open = False
        if (heir := self.nearest_open(self.owner)) is not None:
            heir.nodes.update(self.nodes)
            for timeline, node in self.newest.items():
                if node.serial > heir.newest.get(timeline, GIVEN).serial:
                    heir.newest[timeline] = node
        self.nodes.clear()
        self.newest.clear()
        self._owed, self.failures, self._seen = None, (), ()
        return had_nodes

    def _withdraw_unwanted(self, withdraw: Callable[[Node, str], object]) -> None:
        """Rule 2. Newest first: by the time a node is judged, its unwanted dependents are gone."""
        wanted: dict[Node, set[Node]] = {}
        for node in reversed(list(self.nodes)):
            members = () if node.command.answers_for_members else node.members
            if node.state == HELD and all(
                self._owns_outputs(each) and not _is_needed(each, wanted)
                for each in (node, *members)
            ):
                for each in (node, *members):  # Some members may have started.
                    withdraw(each, ", because its scope was left")

    def _note(self, failure: Failure, holder: Scope | None) -> None:
        for scope in self._outwards():
            if scope._given_up:
                failure.log()
                return
            if scope._job and scope.open and scope.owner is self.owner and failure.owed:
                scope._owed = scope._owed or {}
                scope._owed[failure] = None
        if holder is not None and failure not in holder.failures + holder._seen:
            holder.failures = (*holder.failures, failure)[:_FAILURES_KEPT]

    def _outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def _owns_outputs(self, node: Node) -> bool:
        if node.loan is not None and node.loan.owner is not None:
            return False  # It writes the caller's array, which may be shared.
        return all(
            storage.scope is not None and self in storage.scope._outwards()
            for storage, _, _, mode in node.command.uses
            if mode & WRITE
        )


def _is_needed(node: Node, wanted: dict[Node, set[Node]]) -> bool:
    """Whether a live Op wants this node's data, directly or through a migration.

    `wanted` has the sources that each node met so far is keeping alive.
    """
    for successor in node.successors or ():
        same_op = node.op is not None and node.op in (successor, successor.op)
        if successor.state < FAILED and not same_op:
            if successor not in wanted:
                is_op = not successor.internal or successor.op is not None
                live = is_op or _is_needed(successor, wanted)
                wanted[successor] = set(successor.sources if live else ())
            if node in wanted[successor]:
                return True
    return False
