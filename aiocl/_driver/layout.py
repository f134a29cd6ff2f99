"""Host arrays as the bytes that a kernel expects: in C order and native byte order."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocl._driver.blocks import Bytes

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


def cut(array: NDArray[Any], nbytes: int) -> Iterator[NDArray[Any]]:
    """Views that follow each other in C order, each of at most `nbytes` or of one element."""
    if array.nbytes <= nbytes or not array.ndim:
        yield array
    elif rows := nbytes // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in range(len(array)):
            yield from cut(array[row, ...], nbytes)
