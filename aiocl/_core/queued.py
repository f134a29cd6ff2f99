"""The commands that a timeline takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from aiocl._core import pace
from aiocl._core.node import Command, Node
from aiocl._driver import api

if TYPE_CHECKING:
    from aiocl._core.timeline import Timeline


class Queued(Command):
    """A command that may go onto a timeline."""

    __slots__ = ("pace",)

    pace: pace.Pace

    def submit(self, node: Node, timeline: Timeline) -> api.Event:
        """Enqueue the driver's commands, and return the last event. It is tried again if it raises
        for lack of memory."""
        raise NotImplementedError

    def host_memory(self) -> object:
        """What the driver's command reads or writes there."""
        return None


class Prepared(Queued):
    """Stands for the commands of many calls, so that a call that is submitted at once makes none.
    Its node keeps the `call`, from which `command_for` makes the command if that is needed."""

    __slots__ = ()


class Detour(Exception):
    """From `Queued.submit`: it has given the driver nothing, and `take` sends its node on."""

    def __init__(self, take: Callable[[Node], None]) -> None:
        self.take = take


def command_of(node: Node) -> Queued:
    """The command of a node that is in a timeline."""
    return node.command  # type: ignore[return-value]
