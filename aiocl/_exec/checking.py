"""Debug mode's launch, as a command. `inspection.py` has the checks."""

from __future__ import annotations

from typing import ClassVar

from aiocl._driver import api, bands
from aiocl._exec.bands import Split
from aiocl._exec.compute import Launch
from aiocl._exec.foreign import Call, RawArgument
from aiocl._exec.inspection import Inspection, Site
from aiocl._exec.progress import Progress
from aiocl._loop import Lock
from aiocl._memory.storage import Storage
from aiocl._plan.node import READ, Node


class Checked(Call):
    """With a `split`, it only reads: the launch's bands do the work afterwards."""

    __slots__ = ("_launch", "_prelude", "_split", "site")

    kind: ClassVar[str] = "kernel"

    def __init__(
        self, lock: Lock, progress: Progress, launch: Launch, split: Split | None, site: Site
    ) -> None:
        uses = launch.uses if split is None else [(*use[:3], READ) for use in launch.uses]
        if split is not None:  # An `Out` may be spoiled, and is not needed.
            uses = [use for use, given in zip(uses, launch.uses, strict=True) if given[3] & READ]
        arguments = [RawArgument(index) for index in range(len(uses))]
        super().__init__(lock, progress, launch.device, uses, self._check, arguments, [])
        self.name = launch.name
        self._launch = launch
        self._split = split
        self.site = site
        self._prelude = ""
        if split is not None and launch.build.needs_prelude:
            self._prelude = bands.prelude(split.dim, len(launch.sizes[0]))

    def label_of(self, storage: Storage) -> str:
        return self._launch.label_of(storage)

    def start(self, node: Node) -> None:
        if self._prelude and (build := self._launch.build.variant(self.device, self._prelude)):
            self.device.graph.wait_for(node, (build,))
        else:
            super().start(node)

    def _check(self, queue: api.Queue, *memories: api.Memory) -> None:
        launch, device = self._launch, self.device
        by_range = {use[:3]: memory for use, memory in zip(self.uses, memories, strict=True)}
        memories = ()  # A traceback keeps this frame.
        inspection = Inspection(self._lock, launch, queue, by_range, self.site)
        entry = launch.entry.for_bands.get(self._prelude) if self._prelude else launch.entry
        try:
            results = inspection.check_access()
            if self._split is None:
                inspection.keep(results)
            elif entry is not None:  # Or the bands will say why they cannot run.
                inspection.check_bands(self._split, entry, results)
        except api.Error as error:
            code = api.code_of(error)
        else:
            if self._split is None:
                with self._lock:
                    device.counters.kernels += 1
            return
        finally:
            by_range.clear()
        raise device.error(self.name, code, launch.circumstances())
