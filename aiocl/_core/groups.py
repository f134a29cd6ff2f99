"""One Op that several nodes carry out, as the bands of a split launch do.

1. Each member has its own uses, so whatever needs its rows waits for it alone.
2. The Op's node comes after all the members, and fails if one of them has.
3. Members that fail in the same way share one failure, which is the Op's own.
4. The Op can be withdrawn only while all the members are held.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from aiocl._core.failures import Failure
from aiocl._core.node import HELD, Command, Node


class Group(Command):
    __slots__ = ("_fail", "failures", "nodes")

    def __init__(self, name: str, fail: Callable[[Node, Failure], None]) -> None:
        super().__init__(name)
        self.nodes: list[Node] = []
        self.failures: dict[type, Failure] = {}  # By the class of the error.
        self._fail = fail

    def members(self) -> Sequence[Node]:
        return self.nodes

    def can_be_withdrawn(self) -> bool:
        return all(member.state == HELD for member in self.nodes)

    def start(self, node: Node) -> bool:
        failures = [member.failure for member in self.nodes if member.failure is not None]
        if failures:
            self._fail(node, next((f for f in failures if not f.withdrawal), failures[0]))
        return not failures
