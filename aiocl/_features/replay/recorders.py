"""Who is recording, and what they have recorded so far.

A recording is found through a context variable, so it includes the tasks that its block starts.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar

from aiocl._commands.compute import Copy, Fill, Idle
from aiocl._commands.foreign import Call
from aiocl._commands.transfers import Write
from aiocl._core.node import RETIRED, WRITE, Command, Node
from aiocl._core.storage import Storage
from aiocl._runtime.engine import Engine

RECORDED = Command("recorded")
_entered: ContextVar[tuple[Tape, ...]] = ContextVar("aiocl.tapes", default=())  # Of any runtime.


class Tape:
    def __init__(self) -> None:
        self.commands: list[Command] = []
        self.writers: dict[Storage, object] = {}  # The device that last wrote to each.
        self.is_empty = True  # It has seen no call, not even one on no elements.

    def add(self, commands: Sequence[Command], wait_for: Sequence[object]) -> Node:
        """Returns a node that stands for them, and is in no graph."""
        for command in commands:
            if not _can_be_repeated(command):
                raise _refusal(command.name, None)
        # Within a recording, buffers give all the order that could matter.
        if not all(isinstance(each, Node) and is_recorded(each) for each in wait_for):
            raise ValueError(
                f"{commands[0].name}: wait_for cannot be recorded, since it would hold only once. "
                "Pass it to replay()."
            )
        self.commands += [command for command in commands if command.kind != "join"]
        for command in commands:
            self.writers |= {use[0]: command.device for use in command.uses if use[3] & WRITE}
            if isinstance(command, Call):
                command.result = None
        self.is_empty = False
        node = Node(commands[0])
        node.command, node.state = RECORDED, RETIRED
        return node


def _can_be_repeated(command: Command) -> bool:
    is_fill = isinstance(command, Fill) or (type(command) is Write and command.name == "fill")
    return (
        is_fill or isinstance(command, Copy | Idle) or command.kind in ("kernel", "series", "call")
    )


def _refusal(what: str, remedy: str | None) -> ValueError:
    return ValueError(
        f"{what} cannot be recorded: a replay repeats only launches, calls, fills and copies. "
        f"{remedy or 'Do it before or after the block.'}"
    )


def is_recorded(node: Node) -> bool:
    return node.command is RECORDED


def no_run(node: Node) -> ValueError:
    return ValueError(
        f"{node.describe()} was only recorded, so there is nothing to wait for. Leave the "
        "`with rt.record()` block, and await its replay()."
    )


class Recorders:
    """While anybody records, it is one of the planner's filters."""

    def __init__(self, engine: Engine) -> None:
        self.tapes: set[Tape] = set()  # Those whose block has not ended. A task may outlive it.
        self._lock = engine.lock
        self._planner = engine.planner

    def begin(self) -> Tape:
        with self._lock:
            if not self.tapes:
                self._planner.add_filter(self._filter)
            self.tapes.add(tape := Tape())
        _entered.set((*_entered.get(), tape))
        return tape

    def end(self, tape: Tape) -> None:
        """Not by a token, since a block may be left in another context."""
        with self._lock:
            self.tapes.remove(tape)
            if not self.tapes:
                self._planner.remove_filter(self._filter)
        _entered.set(tuple(each for each in _entered.get() if each is not tape))

    def _filter(
        self, commands: Sequence[Command], wait_for: Sequence[object]
    ) -> Sequence[Command] | Node:
        tape = self.callers()
        return commands if tape is None else tape.add(commands, wait_for)

    def callers(self) -> Tape | None:
        return next(filter(self.tapes.__contains__, _entered.get()), None) if self.tapes else None

    def refuse(self, what: str, remedy: str | None = None) -> None:
        """Raise if the caller is recording."""
        if self.callers() is not None:
            raise _refusal(what, remedy)
