"""`kernel.split`: one launch over several devices, or through one in pieces."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from aiocl._api import checks
from aiocl._api.buffer import Image, NeedsPacking
from aiocl._api.data import Data
from aiocl._api.launcher import Launcher
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._api.parameters import DataConverter
from aiocl._build import preludes as bands
from aiocl._checks import Integer, count_of
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch, Size
from aiocl._commands.work import device_of
from aiocl._core.node import WRITE, Command, Use
from aiocl._errors import warn_of_performance
from aiocl._features.placing.band import RowsUsed, Split
from aiocl._features.placing.candidates import Auto, Candidates
from aiocl._features.placing.cutting import cut, group_for
from aiocl._features.placing.row_dimension import RowDimensions

if TYPE_CHECKING:
    from aiocl._api.device import Device, Devices
    from aiocl._api.program import Kernel


@dataclass(frozen=True, slots=True)
class Rows:
    """For `kernel.split`: work-item `i` uses only the rows `i - halo` to `i + halo` of this
    argument, as far as it has them."""

    halo: int = 0

    def __init__(self, halo: Integer = 0) -> None:
        object.__setattr__(self, "halo", count_of("Rows: halo", halo, least=0))


class SplitKernel:
    """The result of `kernel.split`. Call it as the kernel, with several devices for the one."""

    __slots__ = ("_candidates", "_dim", "_dimensions", "_kernel", "_rows", "_seconds")

    def __init__(self, kernel: Kernel, dim: int | None, rows: dict[str, Rows]) -> None:
        self._kernel = kernel
        self._dim = dim
        self._dimensions = RowDimensions()
        self._rows = rows
        self._seconds: float | None = None
        self._candidates: dict[tuple[Device, ...], Candidates] = {}

    def __call__(
        self,
        devices: Devices | Auto,
        global_size: checks.Shape,
        local_size: checks.Shape | None,
        *args: Any,
        wait_for: WaitFor = None,
    ) -> Op[None]:
        """Launch the kernel in bands on some of `devices`. The Op is done when all bands are.

        With `local_size=None`, aiocl picks one local size for all the bands.
        """
        name, runtime = self._kernel.name, self._kernel._runtime
        chosen = runtime._choose(name, None if devices is runtime._auto else devices)  # type: ignore[arg-type]
        if (candidates := self._candidates.get(chosen)) is None:
            candidates = self._candidates[chosen] = self._kernel._candidates(chosen)
        after = prerequisites(name, wait_for, runtime)
        describe = functools.partial(self._describe, candidates, global_size, local_size)
        try:
            commands = describe(args)
        except NeedsPacking:
            commands = ()
        if not commands:
            return Op(runtime, runtime._views.through_copies(args, describe, after))
        return Op(runtime, runtime._planner.submit_all(commands, after, in_turn=False))

    def sliced(self, seconds: float = 0.05) -> SplitKernel:
        """The same, with each band run as `kernel.sliced` runs a launch."""
        sliced = SplitKernel(self._kernel, self._dim, self._rows)
        sliced._seconds = checks.seconds_of("sliced: seconds", seconds)
        return sliced

    def _describe(
        self, candidates: Candidates, work: Any, group: Any, args: tuple[Any, ...]
    ) -> Sequence[Command]:
        runtime = self._kernel._runtime
        launcher, launch, entries = candidates.describe_for_any(work, group, None, args)
        if not isinstance(launch, Launch):  # It has no work-items.
            return [launch]
        split = self._split(launcher, launch, entries, args)
        if split is None:
            self._excuse_one_launch(launch, entries)
            whole = candidates.describe(work, group, None, args)
            if self._seconds is None:
                return [whole]
            device = runtime._devices[device_of(whole).index]
            return [self._kernel.sliced(self._seconds)._describe(device, work, group, None, args)]
        # A last group that is not full cannot be cut off. Most drivers refuse it, through the Op.
        if any(size % side for size, side in zip(launch.sizes[0], split.group, strict=True)):
            return [launch]
        with runtime._engine.lock:
            pieces = cut(runtime._costs, split, entries)
            return (
                pieces if runtime._debugger is None else runtime._debugger.with_check(split, pieces)
            )

    def _split(
        self, launcher: Launcher, launch: Launch, entries: list[Entry], args: tuple[Any, ...]
    ) -> Split | None:
        """None if it is not known which dimension stands for rows."""
        work, group, _ = launch.sizes
        dim = -1 if self._dim is None else self._dim
        if not -len(work) <= dim < len(work):
            self._refuse(f"dim is {dim}, but the global size is {work}.")
        dim %= len(work)
        if sum(work) >= bands.MOST:
            self._refuse(
                f"the global size is {work}, but its lengths must add up to less than 2**31. "
                "Use more dimensions."
            )
        by_rows: list[RowsUsed] = []
        shared: list[Use] = []
        written: dict[DataConverter, int] = {}  # The number of rows of each.
        for converter, data, mode in launcher.accesses(args):
            rows = None if converter.bounded else self._rows.get(converter.parameter.name)
            if rows is not None and not data._shape:
                self._refuse(f"{converter.label} is 0-d, and so has no rows.")
            if mode & WRITE:
                self._check_written(converter, data, rows)
                self._check_count(converter, data._shape[0], work, group, dim)
                written[converter] = data._shape[0]
            elif rows is not None and len(data._shape) == 1 < len(work):
                self._check_flat(converter, data._shape[0], work[dim], rows)
            if data._lo == data._hi:
                continue
            if rows is None:
                shared.append((data._storage, data._lo, data._hi, mode))
            else:
                count = data._shape[0]
                shape = data._lo, count, (data._hi - data._lo) // count
                by_rows.append(RowsUsed(converter.position, data._storage, *shape, rows.halo, mode))
        if len(by_rows) + len(shared) > len(launch.uses):
            self._check_aliases(by_rows, shared)
        if len(work) > 1 and (checked := self._checked_dim(launch, written, dim)) != dim:
            if checked is None:
                return None
            dim = checked
        group = group or group_for(work, dim, by_rows, entries)
        return Split(launch, dim, group, by_rows, shared, self._seconds)

    def _checked_dim(
        self, launch: Launch, written: dict[DataConverter, int], dim: int
    ) -> int | None:
        """The sizes fit `dim`. If they fit another too, as in a square, the kernel decides."""
        work, group, _ = launch.sizes
        rows = max(written.values(), default=0)
        if rows < 2 or sum(_fits(rows, work, group, each) for each in range(len(work))) < 2:
            return dim
        found = self._dimensions.of(launch, tuple(each.parameter.name for each in written))
        if found is None or found == dim:
            return found if self._dim is None else dim
        if self._dim is not None:
            self._refuse(
                f"dim is {self._dim}, but the kernel takes the row that it writes from dimension "
                f"{found}. Split with dim={found}."
            )
        for converter, count in written.items():
            self._check_count(converter, count, work, group, found)
        return found

    def _excuse_one_launch(self, launch: Launch, entries: list[Entry]) -> None:
        problem = (
            f"several dimensions of the global size {launch.sizes[0]} could stand for rows, and "
            "the kernel's indices do not show which does. Name it with split(dim=...)."
        )
        if not any(launch.suits(entry, launch.uses) for entry in entries):
            self._refuse(problem)
        if len(entries) > 1:
            warn_of_performance(f"{self._kernel.name} runs on one device, because {problem}")

    def _check_written(self, converter: DataConverter, data: Data, rows: Rows | None) -> None:
        label, name = converter.label, converter.parameter.name
        const = "" if converter.parameter.const else "add const, or "
        only_read = f"If the kernel only reads it, {const}use aiocl.In() or kernel.declare()."
        label += ", whose const the program may drop," if converter.parameter.const else ""
        if isinstance(data, Image):
            self._refuse(f"{label} is an image that is written. Only buffers are cut into rows.")
        if rows is None:
            self._refuse(
                f"{label} counts as written, so the bands would overwrite each other's work. "
                f"Split with {name}=aiocl.Rows(). {only_read}"
            )
        if rows.halo:
            self._refuse(f"{label} counts as written, and so can have no halo. {only_read}")

    def _check_count(
        self, converter: DataConverter, rows: int, work: Size, group: Size | None, dim: int
    ) -> None:
        if not _fits(rows, work, group, dim):
            self._refuse(
                f"{converter.label} is written and has {rows:,} rows, but the global size "
                f"{work} has {work[dim]:,} work-items along dimension {dim}. Each must stand for "
                "one row, apart from rounding up to the local size. Reshape the buffer, or split "
                "along another dim."
            )

    def _check_flat(self, converter: DataConverter, length: int, items: int, rows: Rows) -> None:
        """A flattened picture would count each pixel as a row, and bands would get too little."""
        if length >= 2 * (items + rows.halo):
            self._refuse(
                f"{converter.label} is 1-d with {length:,} rows of one element, but only {items:,} "
                "work-items stand for rows. Reshape it to (rows, -1), or pass a view of the part "
                "that is read."
            )

    def _check_aliases(self, by_rows: list[RowsUsed], shared: list[Use]) -> None:
        """Arguments that overlap, one of them written, are known to be the same bytes."""
        for written in by_rows:
            if written.mode & WRITE and (
                any(use[0] is written.storage and use[1] == written.lo for use in shared)
                or any(
                    (other.storage, other.lo) == (written.storage, written.lo)
                    and (other.halo or other.rows != written.rows)
                    for other in by_rows
                )
            ):
                self._refuse(
                    f"argument {written.position + 1} is written, and the same buffer is also used "
                    "with a halo, whole, or in rows of another size. A band would read what "
                    "another is writing. Write to a second buffer."
                )

    def _refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"{self._kernel.name}, split: {problem}")

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Build it where it runs, with `await device.runtime.build(...)`."
        )

    def __repr__(self) -> str:
        rows = "".join(f", {name}={rows}" for name, rows in self._rows.items())
        return f"<SplitKernel {self._kernel.name}(dim={self._dim}{rows})>"


def _fits(rows: int, work: Size, group: Size | None, dim: int) -> bool:
    """Whether each work-item along `dim` can stand for one row."""
    # With no local size to round to, a larger size is more likely that of another axis.
    most = group[dim] if group else min(rows, 1024) - 1 if len(work) == 1 else 0
    return work[dim] == rows or 0 < work[dim] - rows <= most
