"""Host arrays as the bytes that a kernel expects: in C order and native byte order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocl._driver.blocks import Bytes
from aiocl._driver.datasets import Box, Reader

_BYTE = np.dtype(np.uint8)


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative and dtype.names is None else dtype.newbyteorder("=")


def as_bytes(array: NDArray[Any]) -> Bytes | None:
    """The array's own bytes, if they are laid out so."""
    dtype = array.dtype
    if array.flags.c_contiguous and (
        dtype.isnative if dtype.names is None else dtype == native(dtype)
    ):
        return array.ravel().view(_BYTE)
    return None


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[NDArray[Any], Bytes]:
    """A new array of a native dtype, and its bytes."""
    array = np.empty(shape, dtype)
    return array, array.ravel().view(_BYTE)


def packed_like(array: NDArray[Any]) -> tuple[NDArray[Any], Bytes]:
    """Room for a copy that is laid out so, and its bytes."""
    return empty(array.shape, native(array.dtype))


class Unpacked:
    """The bytes `lo:hi` of an array that is not laid out so. They are made only when they are
    copied, so a large or mapped array is never converted whole. It is sliced like `Bytes`."""

    __slots__ = ("_array", "_hi", "_lo")

    def __init__(self, array: NDArray[Any] | Reader, lo: int, hi: int) -> None:
        self._array = array
        self._lo = lo
        self._hi = hi

    @property
    def dataset(self) -> Reader | None:
        """If it is in one, only a copy thread may read it."""
        return self._array if isinstance(self._array, Reader) else None

    def __getitem__(self, span: slice) -> Unpacked:
        start, stop, _ = span.indices(self._hi - self._lo)
        return Unpacked(self._array, self._lo + start, self._lo + stop)

    def copy_to(self, target: Bytes) -> None:
        size, dtype = self._array.dtype.itemsize, native(self._array.dtype)
        first, last = self._lo // size, -(-self._hi // size)
        cuts_an_element = (last - first) * size != target.size
        packed = np.empty((last - first) * size, _BYTE) if cuts_an_element else target
        at = 0
        for box in _boxes(self._array.shape, first, last):
            part = self._array[box] if box else np.asarray(self._array[...])
            np.copyto(packed[at : at + part.nbytes].view(dtype).reshape(part.shape), part)
            at += part.nbytes
        if cuts_an_element:
            target[:] = packed[self._lo % size :][: target.size]


def source_of(array: NDArray[Any]) -> Bytes | Unpacked:
    flat = as_bytes(array)
    return Unpacked(array, 0, array.nbytes) if flat is None else flat


def _boxes(shape: tuple[int, ...], first: int, last: int) -> Iterator[Box]:
    """Their elements together are `flat[first:last]`, which would copy under the GIL."""
    if not shape:
        yield ()
    length = math.prod(shape[1:])
    while shape and first < last:
        row, start = divmod(first, length)
        rows = 0 if start else (last - first) // length
        count = rows * length or min(length - start, last - first)
        if rows:
            yield (slice(row, row + rows),)
        else:
            yield from (
                (slice(row, row + 1), *box) for box in _boxes(shape[1:], start, start + count)
            )
        first += count
