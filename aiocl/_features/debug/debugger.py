"""Debug mode: noting where each command was enqueued, and having launches checked."""

from __future__ import annotations

import contextlib
import faulthandler
import sys
import traceback
from collections.abc import Sequence

from aiocl._commands.launch import Launch
from aiocl._core.node import Command, Node
from aiocl._features.debug.checking import Checked
from aiocl._features.debug.inspection import Site
from aiocl._features.placing.band import Band, Split
from aiocl._features.placing.series import Series
from aiocl._runtime.engine import Engine

_STANDARD_ERROR = 2
_PUBLIC = (
    "aiocl._api.",
    "aiocl._features.expressions.",
    "aiocl._features.placing.split",
    "aiocl._features.placing.sliced",
    "aiocl._features.replay.recording",
)


class Debugger:
    """A filter of the planner, and an observer of the graph."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.planner.add_filter(self._filter)
        engine.graph.observers.append(self)
        if not faulthandler.is_enabled():
            with contextlib.suppress(OSError, RuntimeError):  # The process has no such stream.
                faulthandler.enable(_STANDARD_ERROR)

    def _filter(self, commands: Sequence[Command], wait_for: object) -> Sequence[Command]:
        return [
            Checked(self._engine, command, None, _callers_site())
            if isinstance(command, Launch) and not isinstance(command, Band)
            else command
            for command in commands
        ]

    def with_check(self, split: Split, bands: list[Launch | Series]) -> list[Command]:
        """The check comes first. There is none if no band's device has room for all the rows."""
        launch = split.launch
        for band in bands:
            if launch.suits(band.entry, launch.uses):
                sizes = launch.sizes[0], split.group, None
                whole = launch.with_sizes(band.entry, sizes)
                return [Checked(self._engine, whole, split, _callers_site()), *bands]
        return [*bands]

    def added(self, node: Node) -> None:
        if isinstance(node.command, Checked):
            site = node.command.site
        elif node.op is not None and node.op.site:
            node.site = node.op.site
            return
        else:
            site = _callers_site()
        if site[1]:
            node.site = "{}:{}".format(*site)

    def concluded(self, node: Node) -> None:
        """Its site stays for as long as an Op has the node."""


def _callers_site() -> Site:
    """Of the public call that this thread is in. Its line is zero if there is none."""
    in_a_call = False
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("aiocl."):
            return frame.f_code.co_filename, line if in_a_call else 0
        in_a_call = in_a_call or module.startswith(_PUBLIC)
    return "", 0
