"""A piece of work in the dependency graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from aiocl._plan.ranges import HELD, RETIRED

if TYPE_CHECKING:
    from aiocl._driver import api
    from aiocl._engine.failures import Failure
    from aiocl._engine.graph import Graph
    from aiocl._engine.lane import Lane
    from aiocl._engine.scope import Scope
    from aiocl._engine.storage import Storage
    from aiocl._engine.unit import Unit
    from aiocl._loop import Waiters
    from aiocl._plan.loans import Loan

Use = tuple["Storage", int, int, int]  # The buffer, its range of bytes, and READ or WRITE.


class Node:
    """With no command of its own, a Node just joins its prerequisites.

    The express launcher sets the slots of its nodes itself; keep it in step with `__init__`.
    """

    __slots__ = (
        "__weakref__",
        "after",
        "blockers",
        "epoch",
        "event",
        "failure",
        "internal",
        "lane",
        "loan",
        "name",
        "scope",
        "sources",
        "state",
        "successors",
        "times",
        "unit",
        "uses",
        "waiters",
    )

    kind: ClassVar[str] = "join"

    def __init__(self, name: str, unit: Unit | None, uses: Sequence[Use] = ()) -> None:
        self.name = name
        self.unit = unit
        self.uses = uses  # Also keeps the buffers alive.
        self.state = HELD
        # Set if queue order can stand in for waiting: the node may then be submitted as soon
        # as its prerequisites in that lane are.
        self.lane: Lane | None = None
        self.blockers = 0
        self.after: Sequence[Node] = ()  # Earlier users of what it writes.
        self.sources: Sequence[Node] = ()  # Prerequisites whose failure it shares.
        self.successors: list[Node] | None = None
        self.failure: Failure | None = None
        self.event: api.Event | None = None
        self.waiters: Waiters | None = None
        self.epoch: set[Node] | None = None
        self.scope: Scope | None = None
        self.loan: Loan[Node] | None = None
        self.internal = False  # Made by the runtime; no Op stands for it.
        self.times: tuple[int, int] | None = None  # Start and end of work done on the host.

    def dispatch(self, graph: Graph) -> None:
        """Nothing blocks the node any more: start it, or queue it."""
        graph.retire(self)

    def lift(self) -> None:
        """A held node that waits for this one has failed."""

    def let_go(self) -> None:
        """The node has retired: drop whatever it kept alive."""

    def storages_on(self, unit: Unit) -> list[Storage]:
        """The buffers whose memory on `unit` it needs."""
        return [use[0] for use in self.uses] if unit is self.unit else []

    def describe(self) -> str:
        return self.name if self.unit is None else f"{self.name} on {self.unit.name}"


# The step that "wrote" data that was there from the start.
GIVEN = Node("given", None)
GIVEN.state = RETIRED
