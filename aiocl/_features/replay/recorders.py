"""Who is recording, and what they have recorded so far.

A recording is found through a context variable, so it includes the tasks that its block starts.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar

from aiocl._core.node import RETIRED, Command, Node

_RECORDED = Command("recorded")
_entered: ContextVar[tuple[Take, ...]] = ContextVar("aiocl.takes", default=())  # Of any runtime.


class Take:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.is_empty = True  # It has seen no call, not even one on no elements.

    def add(self, commands: Sequence[Command], wait_for: Sequence[object]) -> Node:
        """Returns a node that stands for them, and is in no graph."""
        # Within a recording, buffers give all the order that could matter.
        if not all(isinstance(each, Node) and is_recorded(each) for each in wait_for):
            raise ValueError(
                f"{commands[0].name}: wait_for cannot be recorded, since it would hold only once. "
                "Pass it to replay()."
            )
        self.commands += [command for command in commands if command.kind != "join"]
        self.is_empty = False
        node = Node(commands[0])
        node.command, node.state = _RECORDED, RETIRED
        return node


def is_recorded(node: Node) -> bool:
    return node.command is _RECORDED


def no_run(node: Node) -> ValueError:
    return ValueError(
        f"{node.describe()} was only recorded, so there is nothing to wait for. Leave the "
        "`with rt.record()` block, and await its replay()."
    )


class Recorders:
    def __init__(self) -> None:
        self.takes: set[Take] = set()  # Those whose block has not ended. A task may outlive it.

    def begin(self) -> Take:
        self.takes.add(take := Take())
        _entered.set((*_entered.get(), take))
        return take

    def end(self, take: Take) -> None:
        """Under the lock. Not by a token, since a block may be left in another context."""
        self.takes.remove(take)
        _entered.set(tuple(each for each in _entered.get() if each is not take))

    def callers(self) -> Take | None:
        return next(filter(self.takes.__contains__, _entered.get()), None) if self.takes else None

    def refuse(self, what: str, remedy: str = "Do it before or after the block.") -> None:
        """Raise if the caller is recording."""
        if self.takes and self.callers() is not None:
            raise ValueError(
                f"{what} cannot be recorded: a replay repeats only launches, fills and copies. "
                f"{remedy}"
            )
