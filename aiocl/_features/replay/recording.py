"""`rt.record()`: some calls, made once, to be run many times."""

from __future__ import annotations

from types import TracebackType
from typing import TYPE_CHECKING, NoReturn, Self

from aiocl._api import checks
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._checks import Integer, count_of
from aiocl._core.node import HELD, Command
from aiocl._core.storage import Storage
from aiocl._features.replay.batches import NAME, Script
from aiocl._features.replay.recorders import Tape
from aiocl._features.replay.rounds import Replay

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime


class _ReplayOp(Op[int]):
    __slots__ = ()

    def stop(self) -> Self:
        node, engine = self._node, self._runtime._engine
        engine.admission.check_caller()
        with engine.lock:
            if node.state == HELD and isinstance(node.command, Replay):
                self._result = [node.command.stop()]
                engine.graph.advance()
                engine.progress.nudge()
        return self


class Recording:
    """The work of a `with rt.record()` block. It keeps its buffers alive.

    Numbers, views and the choices of `rt.auto` stay as they were recorded.
    """

    __slots__ = ("__weakref__", "_runtime", "_script", "_tape")

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._tape: Tape | None = None
        self._script: Script | None = None

    def __enter__(self) -> Self:
        self._runtime._open_engine()
        if self._tape is not None:
            raise ValueError("This recording has been made already. Call rt.record() for another.")
        self._runtime._recorders.refuse("A second rt.record()")
        self._tape = self._runtime._recorders.begin()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        tape = self._tape
        assert tape is not None
        self._runtime._recorders.end(tape)
        if error is None and tape.is_empty:
            raise ValueError(
                "record: the block has made no launch, fill or copy. If it starts tasks, await "
                "them inside it. For a thread, use asyncio.to_thread or contextvars.copy_context()."
            )
        if error is None:
            self._script = Script(tape.commands)
        tape.commands.clear()
        tape.writers.clear()

    def replay(self, repeat: Integer = 1, *, wait_for: WaitFor = None) -> Op[int]:
        """Run the recorded calls `repeat` times, as one Op that is ordered as they would be.

        Its result is the number of rounds that ran. `op.stop()` ends it after a whole round.
        Withdrawing it stops it within a few milliseconds, and spoils what it writes.
        """
        runtime, script = self._runtime, self._script
        engine = runtime._open_engine()
        if script is None:
            raise ValueError(
                "replay: the recording is not complete. Its `with` block must end first, and "
                "without an exception."
            )
        runtime._recorders.refuse("replay", "Make its calls again in this block.")
        rounds = count_of("replay: repeat", repeat, least=0)
        is_paged = False
        for storage, _, _, _ in script.usage.uses:
            if storage.paged:
                is_paged = True
            if storage.owner is None:
                raise ValueError(
                    f"replay: {_name_of(storage, script)} has been released. Record the calls "
                    "again with a new buffer."
                )
        after = prerequisites(NAME, wait_for, runtime)
        command, steps = Command(NAME), rounds * len(script.steps)
        if steps:
            with engine.lock:
                if engine.admission.closing:
                    engine.admission.refuse()
                if is_paged and engine.pager.is_needed:
                    engine.pager.review(script.usage.uses)
                command, count = script.cut(0, steps)  # One batch is an ordinary command.
            if count < steps:
                command = Replay(engine.graph, engine.mover, script, rounds)
        return _ReplayOp(runtime, engine.planner.submit(command, after), [rounds])

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(self, "Record it where it runs.")

    def __repr__(self) -> str:
        if self._script is None:
            return "<Recording, not complete>"
        return f"<Recording of {len(self._script.steps)} step(s)>"


def _name_of(storage: Storage, script: Script) -> str:
    commands = (step.command for step in script.steps)
    command = next(each for each in commands if any(use[0] is storage for use in each.uses))
    what = command.label_of(storage)
    return f"{what} of the recorded {command.name}, of {storage.nbytes:,} bytes,"
