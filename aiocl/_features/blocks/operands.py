"""The arrays of a `map_blocks`: checking them, and reading and writing their blocks."""

from __future__ import annotations

import contextlib
import itertools
import math
import mmap
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike, NDArray

from aiocl._api import checks
from aiocl._api.data import Data
from aiocl._api.indexing import Layout, share_bytes
from aiocl._checks import Integer, count_of
from aiocl._driver import arrays, datasets
from aiocl._driver.datasets import Box
from aiocl._driver.packing import native
from aiocl._features.blocks.tiling import Grid, Ints

WHAT = "map_blocks"
Lengths: TypeAlias = "Integer | Iterable[Integer | None] | Mapping[int, Integer]"


class Operands:
    def __init__(
        self,
        inputs: Sequence[Any],
        out: Any,
        halo: Lengths,
        block: Lengths | None,
        dtype: DTypeLike | None,
    ) -> None:
        if not inputs:
            raise TypeError(f"{WHAT} takes at least one array after the function.")
        self.inputs, self.out = inputs, out
        named = {f"array {at}": each for at, each in enumerate(inputs, 1)}
        named |= {} if out is None else {"out": out}
        for name, array in named.items():
            _check_array(name, array, inputs[0])
        self.shape = shape = tuple(map(int, inputs[0].shape))
        self.dtype = None if dtype is None else checks.dtype_of(WHAT, dtype)
        self.is_forced = dtype is not None  # Any result is converted to it.
        widths = tuple(count_of(f"{WHAT}: halo", n, 0) for n in _by_axis("halo", halo, shape, 0))
        fixed = tuple(map(_side, _by_axis("block", block, shape, None), shape))
        self._is_in_place = False
        if out is not None:
            self._check_out(any(widths))
        self.chunks = (1,) * len(shape) if out is None else datasets.chunks_of(out)
        every = [datasets.chunks_of(each) for each in named.values()]
        grains = [tuple(map(math.lcm, *every)), self.chunks, every[0]]
        strides = getattr(inputs[0], "strides", range(len(shape), 0, -1))
        order = sorted(range(len(shape)), key=lambda at: (abs(strides[at]), -at))
        itemsize = sum(each.dtype.itemsize for each in inputs)
        self.grid = Grid(
            shape, widths, itemsize, [g for g in grains if max(g, default=1) > 1], (*order,), fixed
        )
        # For each input that can be read straight into a given array, that array's type.
        self.direct = [native(each.dtype) if _is_direct(each) else None for each in inputs]
        self._lock = threading.Lock()

    def _check_out(self, has_halo: bool) -> None:
        out = self.out
        datasets.check_writable(f"{WHAT}: out", out)
        if self.dtype is not None and self.dtype != native(out.dtype):
            raise TypeError(f"{WHAT}: dtype is {self.dtype}, but out holds {out.dtype}.")
        self.dtype = native(out.dtype)
        for number, each in enumerate(self.inputs, 1):
            overlaps, is_the_same = relation(each, out)
            if overlaps and (has_halo or not is_the_same):
                raise ValueError(
                    f"{WHAT}: out overlaps array {number}, so one block would read what another "
                    "has written. Write to another array."
                )
            self._is_in_place |= overlaps and not isinstance(out, np.ndarray)

    def read(self, outer: Box, places: Sequence[NDArray[Any] | None] = ()) -> list[NDArray[Any]]:
        """In a thread. What is in a file is copied, so that nothing later waits for the disk."""
        blocks = []
        with self._turn_for(outer) if self._is_in_place else contextlib.nullcontext():
            for each, place in itertools.zip_longest(self.inputs, places):
                if place is None:
                    place = checks.host_array(WHAT, each[outer])
                elif isinstance(each, np.ndarray):
                    np.copyto(place, each[outer])
                else:
                    each.read_direct(place, outer)
                blocks.append(place)
        return blocks

    def prepare(self, dtype: np.dtype[Any]) -> None:
        """Make `out`, if it is missing."""
        if self.out is None:
            self.dtype, self.out = dtype, np.empty(self.shape, dtype)

    def write(
        self, box: Box, values: NDArray[Any], copy: Callable[[Any, Any], None] = np.copyto
    ) -> None:
        """In a thread."""
        if type(self.out) in (np.ndarray, np.memmap):
            index: Any = (*box, ...)  # Also of a 0-d array, it gives a view.
            copy(np.asarray(self.out)[index], values)
            return
        with self._turn_for(box):
            self.out[box] = values

    def _turn_for(self, box: Box) -> contextlib.AbstractContextManager[object]:
        """To write a part of a chunk is to rewrite all of it, so blocks that share chunks of `out`
        take turns. Reads do too: Windows cannot replace a file that is open."""
        sides = zip(box, self.chunks, self.shape, strict=True)
        has_whole_chunks = hasattr(self.out, "chunks") and all(
            not part.start % chunk and (part.stop == whole or not part.stop % chunk)
            for part, chunk, whole in sides
        )
        return contextlib.nullcontext() if has_whole_chunks else self._lock


def _check_array(name: str, array: Any, first: Any) -> None:
    is_array = all(hasattr(array, each) for each in ("shape", "dtype", "__getitem__"))
    if not is_array or isinstance(array, Data | arrays.Array) or array.shape is None:
        raise TypeError(
            f"{WHAT}: {name} must be a NumPy array, a mapped file or a dataset, not "
            f"{type(array).__name__}. Give fn any other argument with functools.partial."
        )
    checks.dtype_of(f"{WHAT}: {name}", array.dtype)
    if tuple(array.shape) != tuple(first.shape):
        raise ValueError(
            f"{WHAT}: {name} has the shape {array.shape}, but array 1 has {first.shape}."
        )


def _by_axis(name: str, given: Any, shape: Ints, usual: int | None) -> list[Any]:
    if isinstance(given, Mapping):  # As in Dask.
        axes = {normalize_axis_index(at, len(shape), f"{WHAT}: {name}"): given[at] for at in given}
        return [axes.get(at, usual) for at in range(len(shape))]
    if not np.iterable(given) or isinstance(given, Set):
        return [given] * len(shape)
    if len(lengths := list(given)) != len(shape):
        raise ValueError(
            f"{WHAT}: {name} has {len(lengths)} numbers, but the arrays have {len(shape)} axes."
        )
    return lengths


def _side(given: Any, whole: int) -> int | None:
    if given is None:
        return None
    return whole if given == -1 else min(count_of(f"{WHAT}: block", given), whole)


def _root_of(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _is_direct(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return type(array) in (np.ndarray, np.memmap) and isinstance(
            _root_of(array).base, mmap.mmap
        )
    return hasattr(array, "read_direct") and bool(array.shape)


def relation(a: Any, b: Any) -> tuple[bool, bool]:
    """Whether two arrays of one shape overlap, and whether they do so element for element."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return (is_same := datasets.identity_of(a) == datasets.identity_of(b)), is_same
    (place, start), (other_place, other_start) = _where(a), _where(b)
    if place != other_place or not a.size:
        return False, False
    first, second = Layout(start, a.shape, a.strides), Layout(other_start, b.shape, b.strides)
    overlaps = share_bytes(first, second, (a.itemsize, b.itemsize))
    return overlaps, first == second and a.itemsize == b.itemsize


def _where(array: NDArray[Any]) -> tuple[object, int]:
    """Its file and its offset there, since one file may be mapped twice. Or else its address."""
    root, address = _root_of(array), array.ctypes.data
    with contextlib.suppress(OSError):
        if isinstance(root, np.memmap) and root.filename is not None:
            status = Path(root.filename).stat()
            return (status.st_dev, status.st_ino), root.offset + address - root.ctypes.data
    return None, address
