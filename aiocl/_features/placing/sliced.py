"""`kernel.sliced`: one launch on one device, in parts between which other things can happen."""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING, Any, NoReturn

from aiocl._api import checks
from aiocl._api.buffer import NeedsPacking
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._build import preludes
from aiocl._checks import Integer
from aiocl._commands.launch import Launch
from aiocl._core.node import Command
from aiocl._features.placing.band import Split
from aiocl._features.placing.cutting import group_for
from aiocl._features.placing.series import Series

if TYPE_CHECKING:
    from aiocl._api.device import Device
    from aiocl._api.program import Kernel
    from aiocl._features.placing.candidates import Auto
    from aiocl._features.placing.split import Rows, SplitKernel


class SlicedKernel:
    """The result of `kernel.sliced`. Call it as the kernel."""

    __slots__ = ("_kernel", "_seconds")

    def __init__(self, kernel: Kernel, seconds: float) -> None:
        self._kernel = kernel
        self._seconds = checks.seconds_of("sliced: seconds", seconds)
        if reason := kernel._build.why_no_bands:
            self._refuse(f"because of its program: {reason}")

    def __call__(
        self,
        device: Device | Auto,
        global_size: checks.Shape,
        local_size: checks.Shape | None,
        *args: Any,
        global_offset: checks.Shape | None = None,
        wait_for: WaitFor = None,
    ) -> Op[None]:
        """Launch the kernel on `device` or `rt.auto`. The result is that of one launch.

        With `local_size=None`, aiocl picks one local size for all the parts.
        """
        runtime = self._kernel._runtime
        after = prerequisites(self._kernel.name, wait_for, runtime)
        describe = functools.partial(self._describe, device, global_size, local_size, global_offset)
        try:
            command = describe(args)
        except NeedsPacking:
            command = None
        if command is None:
            return Op(runtime, runtime._views.through_copies(args, describe, after))
        return Op(runtime, runtime._planner.submit(command, after))

    def split(self, /, dim: Integer | None = None, **rows: Rows) -> SplitKernel:
        """As `kernel.split`, with each band sliced."""
        return self._kernel.split(dim, **rows).sliced(self._seconds)

    def _describe(
        self, device: Device | Auto, work: Any, group: Any, offset: Any, args: tuple[Any, ...]
    ) -> Command:
        launch = self._kernel._launcher_for(device).describe(work, group, offset, args)
        if not isinstance(launch, Launch):  # It has no work-items.
            return launch
        work, group, offset = launch.sizes
        if offset and any(offset) and launch.build.needs_prelude:
            self._refuse("with a global_offset, as its program may ask for the launch's size")
        if sum(work) + sum(offset or ()) >= preludes.MOST:
            self._refuse(f"as the lengths of the global size {work} add up to 2**31 or more")
        group = group or group_for(work, work.index(max(work)), [], [launch.entry])
        # Debug mode checks whole launches, and a driver should say what is wrong with the sizes.
        if self._kernel._runtime._debugger or any(map(operator.mod, work, group)):
            return launch
        dim = max(range(len(work)), key=lambda each: (work[each] // group[each], each))
        split = Split(launch, dim, group, [], list(launch.uses), self._seconds)
        return Series(split, launch.entry, range(work[dim]), work[dim])

    def _refuse(self, why: str) -> NoReturn:
        raise ValueError(f"{self._kernel.name} cannot be sliced, {why}.")

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Build it where it runs, with `await device.runtime.build(...)`."
        )

    def __repr__(self) -> str:
        return f"<SlicedKernel {self._kernel.name}(seconds={self._seconds})>"
