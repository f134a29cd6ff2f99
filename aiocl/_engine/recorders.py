"""Who is recording, and what they have recorded so far."""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from typing import TypeVar

from aiocl._loop import current_task
from aiocl._plan.node import RETIRED, Command, Node

T = TypeVar("T")

_RECORDED = Command("recorded")


class Take:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.over = False  # A task that worked for its thread may outlive the block.

    def add(self, commands: Sequence[Command], wait_for: Sequence[object]) -> Node:
        """Returns a node that stands for them, and is in no graph."""
        # Within a recording, buffers give all the order that could matter.
        if not all(isinstance(each, Node) and is_recorded(each) for each in wait_for):
            raise ValueError(
                f"{commands[0].name}: wait_for cannot be recorded, since it would hold only once. "
                "Pass it to replay()."
            )
        self.commands += [command for command in commands if command.kind != "join"]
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
        self.takes: dict[object, Take] = {}  # By task, or by thread.

    def callers(self) -> Take | None:
        take = self.takes.get(current_task()) if self.takes else None
        return None if take is None or take.over else take

    async def on_behalf(self, take: Take, awaitable: Awaitable[T]) -> T:
        """For a thread that records, and blocks until this is over."""
        self.takes[task := current_task()] = take
        try:
            return await awaitable
        finally:
            del self.takes[task]

    def refuse(self, what: str, remedy: str = "Do it before or after the block.") -> None:
        """Raise if the caller is recording."""
        if self.takes and self.callers() is not None:
            raise ValueError(
                f"{what} cannot be recorded: a replay repeats only launches, fills and copies. "
                f"{remedy}"
            )
