"""Debug mode's checks: the kernel runs on copies of its arguments, and the host compares them.

Each copy lies between two guards. An `Out` starts as one filler and then as another, so that what
the kernel leaves unwritten, or makes from the old contents, shows. A split launch is run whole and
then in bands, each of which gets filler for the rows that it says it does not use.

All of it happens in the device's call thread, and the kernel is awaited there.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from aiocl._build import offsets
from aiocl._build import preludes as bands
from aiocl._build.signatures import BUILT_IN
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch, Sizes
from aiocl._core.node import GIVEN, READ, WRITE, Use
from aiocl._core.storage import Storage
from aiocl._driver import api, bare, guarded
from aiocl._driver.blocks import Bytes
from aiocl._driver.guarded import GUARD
from aiocl._errors import AccessError
from aiocl._features.placing.band import Split
from aiocl._loop import Lock

_FILLERS = 0xA5, 0x5A
_BANDS = 4

Site = tuple[str, int]  # A file and a line.
Contents = dict[int, Bytes]  # By the index of a use. Those of images are not looked at.


class Inspection:
    def __init__(
        self, lock: Lock, launch: Launch, queue: api.Queue, memories: dict[Any, Any], site: Site
    ) -> None:
        self._lock = lock
        self._launch = launch
        self._queue = queue
        self._memories = memories
        self._site = site
        self._indices = _indices_of(launch)
        self._uses: dict[int, Use] = {
            index: launch.uses[index]
            for index in self._indices.values()
            if launch.uses[index][0].image is None
        }
        self._given: Contents = {}

    def check_access(self) -> Contents:
        for index, use in self._uses.items():
            if use[3] & READ:
                self._given[index] = guarded.read(self._queue, self._memories[use[:3]], _size(use))
        results = self._run_whole(_FILLERS[0])
        outs = [index for index in self._uses if index not in self._given]
        if not outs or any(use[3] & WRITE and use[0].image for use in self._launch.uses):
            return results  # An image is no copy, and a second run might change it again.
        others = self._run_whole(_FILLERS[1])
        for index in outs:
            kept = (results[index] == _FILLERS[0]) & (others[index] == _FILLERS[1])
            size = self._element_size(index)
            unwritten = self._unwritten(index, kept)
            if unwritten.any():
                self._refuse(
                    index,
                    f"is an Out, but {unwritten.sum():,} of its {unwritten.size:,} elements were "
                    f"not written in full, from element {unwritten.argmax():,} on. Pass it as "
                    "InOut, or pass a view of what is written",
                )
            differs = (results[index] != others[index]) & ~kept
            if differs.any() and self._repeats(results, 0) and self._repeats(others, 1):
                self._refuse(
                    index,
                    f"is an Out, but element {differs.argmax() // size:,} depends on what an Out "
                    "held before. Pass each that the kernel reads as InOut",
                )
        return results

    def _unwritten(self, index: int, kept: Any) -> Any:
        """For each element, whether all the bytes of some number in it were `kept`. A struct may
        have padding, so it counts as one number."""
        parameter, size = self._launch.signature()[self._position(index)], self._element_size(index)
        match = BUILT_IN.fullmatch(parameter.plain or parameter.element)
        lanes = int(match[2] or 1) if match else 1
        room = 4 if lanes == 3 else lanes
        numbers = kept[: kept.size - kept.size % size].reshape(-1, room, size // room)
        return numbers[:, :lanes].all(axis=2).any(axis=1)

    def keep(self, results: Contents) -> None:
        for index, use in self._uses.items():
            if use[3] & WRITE:
                guarded.write(self._queue, self._memories[use[:3]], results[index])

    def check_bands(self, split: Split, entry: Entry, whole: Contents) -> None:
        work, side = self._launch.sizes[0], split.group[split.dim]
        groups = work[split.dim] // side
        cuts = sorted({groups * band // _BANDS * side for band in range(_BANDS + 1)})
        for first, end in pairwise(cuts):
            contents = {index: data.copy() for index, data in self._filled(_FILLERS[0]).items()}
            own = {index: np.zeros(data.size, bool) for index, data in contents.items()}
            for storage, lo, hi, _ in split.uses(first, end):
                for index, use in self._uses.items():
                    if use[0] is storage and use[1] <= lo and hi <= use[2]:
                        own[index][lo - use[1] : hi - use[1]] = True
            for index, data in contents.items():
                data[~own[index]] = _FILLERS[0]
            carries = entry is not self._launch.entry
            sizes = bands.sizes_of(work, split.group, split.dim, first, end, carries)
            for index, data in self._run(entry, sizes, contents).items():
                wrong = data != np.where(own[index], whole[index], contents[index])
                if self._uses[index][3] & WRITE and wrong.any() and self._repeats(whole, 0):
                    self._refuse(
                        index,
                        f"differs between one launch and the band {first}:{end}, from element "
                        f"{wrong.argmax() // self._element_size(index):,} on. A work-item uses "
                        "other rows than Rows() says: widen the halo of an input, or leave it "
                        "out of split()",
                    )

    def _repeats(self, results: Contents, filler: int) -> bool:
        """A kernel whose atomics race may differ from run to run, and be right."""
        again = self._run_whole(_FILLERS[filler])
        return all(np.array_equal(again[index], results[index]) for index in results)

    def _filled(self, filler: int) -> Contents:
        return {
            index: self._given[index] if use[3] & READ else np.full(_size(use), filler, np.uint8)
            for index, use in self._uses.items()
        }

    def _run_whole(self, filler: int) -> Contents:
        return self._run(self._launch.entry, self._launch.sizes, self._filled(filler))

    def _run(self, entry: Entry, sizes: Sizes, contents: Contents) -> Contents:
        guards = {index: _guard(index) for index in contents}
        padded = {at: np.concatenate([guards[at], contents[at], guards[at]]) for at in contents}
        with guarded.copies(self._queue, padded) as copies:
            self._launch_on(entry, sizes, copies)
        for index, data in padded.items():
            inside, size = data[GUARD:-GUARD], self._element_size(index)
            strays = np.flatnonzero(data[:GUARD] != guards[index]) - GUARD
            beyond = np.flatnonzero(data[-GUARD:] != guards[index]) + inside.size
            if strays.size or beyond.size:
                at = (beyond[0] if beyond.size else strays[-1]) // size
                self._refuse(
                    index,
                    f"has {inside.size // size:,} elements, but the kernel stored outside it, at "
                    f"element {at:,}. Check the sizes, and the kernel's test of its index",
                )
            if self._uses[index][3] == READ and (changed := inside != contents[index]).any():
                self._refuse(
                    index,
                    f"counts as only read, but the kernel changed element "
                    f"{changed.argmax() // size:,}. Remove its const or In, or pass it as InOut",
                )
        return {index: data[GUARD:-GUARD] for index, data in padded.items()}

    def _launch_on(self, entry: Entry, sizes: Sizes, copies: dict[int, api.Memory]) -> None:
        launch = self._launch
        values = [*launch.values, *[offsets.pack(0)] * len(entry.pointers)]
        given = {
            position: copies.get(index) or self._memories[launch.uses[index][:3]]
            for position, index in self._indices.items()
        }
        with self._lock:
            own = entry.borrow()
        try:
            with self._lock:
                arguments = bare.Queue().prepare(own.bind(GIVEN, values, given), *sizes)
            label = f"kernel {launch.name} on {launch.device.name}"
            after = launch.device.quirks.wait_after
            _in_frame(label, self._site)(lambda: guarded.run(self._queue, arguments, after))
        finally:
            given.clear()
            entry.spares.append(own)

    def _position(self, index: int) -> int:
        return next(position for position, found in self._indices.items() if found == index)

    def _element_size(self, index: int) -> int:
        return self._launch.signature()[self._position(index)].element_size or 1

    def _refuse(self, index: int, problem: str) -> NoReturn:
        launch = self._launch
        raise AccessError(f"{launch.name}: {launch.label_at(self._position(index))} {problem}.")


def _guard(index: int) -> Bytes:
    """Each argument has its own, so that a copy from one to another shows. As floats of any
    width, its parts are negative, positive and tiny in turn, so few stores leave all unchanged.
    None is huge, as half of random bits would be, since adding 1 would not change that."""
    kinds = np.repeat(np.array([0xC010, 0x4010, 0xA510], "<u2"), 4)
    return np.resize(kinds + index, GUARD // 2).astype("<u2").view(np.uint8)


def _size(use: Use) -> int:
    return use[2] - use[1]


def _indices_of(launch: Launch) -> dict[int, int]:
    """For the position of each buffer or image among the arguments, the index of its use."""
    starts = {view[0]: view[1][1:3] for view in launch.views}
    found = {}
    for position, value in enumerate(launch.values):
        if type(value) is Storage:
            # What is no view starts at the first byte. Of two such, only read, the longer will do.
            found[position] = max(
                (use[2], index)
                for index, use in enumerate(launch.uses)
                if use[0] is value and use[1:3] == starts.get(position, (0, use[2]))
            )[1]
    return found


def _in_frame(name: str, site: Site) -> Callable[[Callable[[], None]], None]:
    """A function that calls another. If the process crashes meanwhile, faulthandler prints it."""
    code = (lambda work: work()).__code__
    named = code.replace(
        co_name=name, co_qualname=name, co_filename=site[0], co_firstlineno=site[1]
    )
    return types.FunctionType(named, {})
