"""One Op that several nodes carry out: the bands of a launch, the rounds of a replay, or the parts
of a transfer that is too large for its device.

1. The Op's node comes after its members, and stays held until the last has retired.
2. An iterator makes the members, only a few ahead, so a long series costs no more at its call.
3. At the first failure no more members are made, and the Op fails. Members that fail in the same
   way share one failure, which is the Op's own.
4. Withdrawing the Op withdraws the members that no driver has.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from aiocl._core.failures import Failure
from aiocl._core.node import HELD, RETIRED, Command, Node, Use
from aiocl._core.segments import Processor

if TYPE_CHECKING:
    from aiocl._core.graph import Graph


class Composite(Command):
    __slots__ = ("_ahead", "_graph", "failures", "feed", "migrates")

    def __init__(
        self,
        graph: Graph,
        name: str,
        device: Processor | None = None,
        uses: Sequence[Use] = (),
        feed: Iterator[Sequence[Node]] | None = None,
        ahead: int = 1,
    ) -> None:
        """`feed` adds some members to the graph and yields them. If it yields none, it is paused
        until those so far have retired. Without one, the Op has all its members from the start."""
        super().__init__(name, device, uses)
        self.failures: dict[type, Failure] = {}  # By the class of the error.
        self.migrates = False
        self._graph = graph
        self.feed = feed
        self._ahead = ahead

    @property
    def answers_for_members(self) -> bool:
        return bool(self.uses)

    def can_be_withdrawn(self, node: Node) -> bool:
        return self.feed is not None or any(member.state == HELD for member in node.members)

    def drop(self, node: Node) -> None:
        node.share_done, self.feed = self.share_done(), None

    def start(self, node: Node) -> bool:
        failures = [member.failure for member in node.members if member.failure is not None]
        if failures:
            self._graph.fail(node, next((f for f in failures if not f.withdrawal), failures[0]))
            return False
        members = [member for member in node.members if member.state != RETIRED]
        paused = False
        while self.feed is not None and not paused and len(members) < self._ahead:
            if (more := next(self.feed, None)) is None:
                self.feed = None
            else:
                members += more
                paused = not more
        if self.feed is None and not members:
            return True
        # More are made when half of these are over, so that the device does not run dry.
        half = None if paused or self.feed is None else (len(members) + 1) // 2
        self._graph.follow_members(node, members, members[:half])
        return False


class AllOrNothing(Composite):
    """It can be withdrawn only until its first member has started, or while one is a composite that
    can be."""

    __slots__ = ("parts",)

    parts: list[tuple[Node, int]]  # Its members, each with its `extent`.

    def can_be_withdrawn(self, node: Node) -> bool:
        held = [member for member in node.members if member.state == HELD]
        return len(held) == len(node.members) or any(
            isinstance(each.command, Composite) and each.command.can_be_withdrawn(each)
            for each in held
        )

    def share_done(self) -> float:
        done = sum(extent * share_done_of(member) for member, extent in self.parts)
        return done and done / sum(extent for _, extent in self.parts)


def share_done_of(node: Node) -> float:
    if node.failure is not None:
        return node.share_done
    return 1.0 if node.state == RETIRED else node.command.share_done()
