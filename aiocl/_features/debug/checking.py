"""Debug mode's launch, as a command. `inspection.py` has the checks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

from aiocl._build import preludes as bands
from aiocl._commands.foreign import Call, RawArgument
from aiocl._commands.launch import Launch
from aiocl._core.node import READ, Node, Use
from aiocl._core.storage import Storage
from aiocl._driver import api
from aiocl._features.debug.inspection import Inspection, Site
from aiocl._features.placing.band import Split
from aiocl._loop import Lock
from aiocl._runtime.engine import Engine


class Checked(Call):
    """With a `split`, it only reads: the launch's bands do the work afterwards."""

    __slots__ = ("_launch", "_prelude", "site")

    kind: ClassVar[str] = "kernel"
    is_precondition: ClassVar[bool] = True  # The bands might crash where it fails.

    def __init__(self, engine: Engine, launch: Launch, split: Split | None, site: Site) -> None:
        uses, prelude = launch.uses, ""
        if split is not None:
            uses = [(*use[:3], READ) for use in uses if use[3] & READ]  # An `Out` may be spoiled.
            if launch.build.needs_prelude:
                prelude = bands.prelude(split.dim, len(launch.sizes[0]))
        check = functools.partial(_check, engine.lock, launch, split, prelude, site, uses)
        arguments = [RawArgument(index) for index in range(len(uses))]
        super().__init__(engine.callers[launch.device], uses, check, arguments, [])
        self.name = launch.name
        self.site = site
        self._launch = launch
        self._prelude = prelude

    def label_of(self, storage: Storage) -> str:
        return self._launch.label_of(storage)

    def start(self, node: Node) -> None:
        if self._prelude and (build := self._launch.build.variant(self.device, self._prelude)):
            self.device.graph.wait_for(node, (build,))
        else:
            super().start(node)


def _check(
    lock: Lock,
    launch: Launch,
    split: Split | None,
    prelude: str,
    site: Site,
    uses: Sequence[Use],
    queue: api.Queue,
    *memories: api.Memory,
) -> None:
    """The call thread."""
    by_range = {use[:3]: memory for use, memory in zip(uses, memories, strict=True)}
    inspection = Inspection(lock, launch, queue, by_range, site)
    entry = launch.entry.for_bands.get(prelude) if prelude else launch.entry
    try:
        results = inspection.check_access()
        if split is None:
            inspection.keep(results)
            with lock:
                launch.device.counters.kernels += 1
        elif entry is not None:  # Or the bands will say why they cannot run.
            inspection.check_bands(split, entry, results)
    except api.Error as error:
        raise launch.device.error(launch.name, api.code_of(error), launch.circumstances()) from None
