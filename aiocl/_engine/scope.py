"""Request scopes: which nodes belong to a request, and which it may take back."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

from aiocl._loop import Waiters, wake_all
from aiocl._plan.ranges import FAILED, HELD, WRITE

if TYPE_CHECKING:
    from aiocl._engine.failures import Failure
    from aiocl._engine.graph import Graph
    from aiocl._engine.node import Node

current_scope: ContextVar[Scope | None] = ContextVar("aiocl.scope", default=None)

_FAILURES_KEPT = 16  # More unseen ones than this are left to the ledger.


class Scope:
    __slots__ = ("failures", "graph", "nodes", "open", "parent", "seen", "waiters")

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.parent = current_scope.get()
        self.open = True
        self.nodes: dict[Node, None] = {}  # Not done, in call order.
        self.waiters: Waiters = {}
        self.failures: tuple[Failure, ...] = ()  # Of its nodes, not yet seen in it; oldest first.
        # Requests can share one failure, and that another has seen it tells this one nothing.
        self.seen: tuple[Failure, ...] = ()

    def enter(self, node: Node, graph: Graph) -> None:
        """Give `node` to the nearest scope that is still open and of the same runtime."""
        scope: Scope | None = self
        while scope is not None and not (scope.open and scope.graph is graph):
            scope = scope.parent
        node.scope = scope
        if scope is not None:
            scope.nodes[node] = None

    def leave(self, node: Node) -> None:
        del self.nodes[node]
        node.scope = None
        failure = node.failure
        if failure and not failure.withdrawal and failure not in self.failures + self.seen:
            self.failures = (*self.failures, failure)[:_FAILURES_KEPT]
        if not self.nodes:
            wake_all(self.waiters)

    def saw(self, failure: Failure) -> None:
        if self.open and failure not in self.seen:
            self.seen = (failure, *self.seen)[:_FAILURES_KEPT]
            self.failures = tuple(f for f in self.failures if f is not failure)

    def close(self) -> None:
        """Withdraw what only this request wanted. The parent inherits the rest."""
        self.open = False
        self.failures = self.seen = ()
        if not self.nodes:
            return
        # Newest first: by the time a node is judged, its unwanted dependents are gone.
        for node in reversed(list(self.nodes)):
            if node.state == HELD and self._owns_outputs(node) and not _is_needed(node):
                self.graph.withdraw(node, ", because its scope was left")
        for node in self.nodes:
            self.enter(node, self.graph)
        self.nodes.clear()
        self.failures = ()

    def _owns_outputs(self, node: Node) -> bool:
        if node.loan is not None and node.loan.owner is not None:
            return False  # It writes the caller's array, which may be shared.
        return all(self._contains(storage.scope) for storage, _, _, m in node.uses if m & WRITE)

    def _contains(self, scope: Scope | None) -> bool:
        while scope is not None and scope is not self:
            scope = scope.parent
        return scope is self


def _is_needed(node: Node) -> bool:
    """Whether a live Op wants this node's data, directly or through a migration."""
    return any(
        successor.state < FAILED
        and node in successor.sources
        and (not successor.internal or _is_needed(successor))
        for successor in node.successors or ()
    )
