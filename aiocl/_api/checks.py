"""Argument checks that several handles share."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from aiocl._checks import count_of
from aiocl._driver import arrays
from aiocl._driver.packing import native

Shape = SupportsIndex | Iterable[SupportsIndex]

MOST_BYTES = 1 << 48  # As much as a process can address.


def shape_of(what: str, shape: Any) -> tuple[int, ...]:
    if type(shape) is tuple:
        for length in shape:
            if type(length) is not int or length < 0:
                break
        else:
            return shape
    elif type(shape) is int and shape >= 0:
        return (shape,)
    try:
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
    except TypeError:
        raise TypeError(f"{what} must be an int or a sequence of ints, not {shape!r}.") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"{what} must not be negative, but is {shape!r}.")
    return lengths


def limit_of(what: str, limit: object, least: int) -> int | None:
    if limit is None:
        return None
    nbytes = count_of(f"{what}, a number of bytes,", limit, least)
    if nbytes > MOST_BYTES or isinstance(limit, bool):
        raise ValueError(
            f"{what} is a number of bytes up to {MOST_BYTES:,}, not {limit}. "
            "Pass None for the default."
        )
    return nbytes


def fitting(what: str, nbytes: int) -> int:
    if nbytes > MOST_BYTES:
        raise ValueError(
            f"{what}: the buffer would take {nbytes:,} bytes, but the most is "
            f"{MOST_BYTES:,}. Split it into several buffers."
        )
    return nbytes


def way_to_a_buffer(given: object) -> str:
    if isinstance(given, arrays.Array | arrays.Memory):
        return "Make one of pyopencl's a Buffer with rt.adopt(), or for a block with rt.borrow()."
    return "Make a Buffer with rt.array() or rt.empty()."


def seconds_of(what: str, seconds: object) -> float:
    if not isinstance(seconds, numbers.Real) or isinstance(seconds, bool):
        raise TypeError(f"{what} must be a number, not {seconds!r}.")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"{what} must be positive and finite, not {seconds}.")
    return float(seconds)


def priority_of(what: str, priority: object) -> int:
    if not isinstance(priority, int | np.integer):
        raise TypeError(f"{what}: priority must be an int, not {type(priority).__name__}.")
    if abs(int(priority)) > 1 << 63:
        raise ValueError(f"{what}: priority must be from -2**63 to 2**63.")
    return int(priority)


def dtype_of(what: str, dtype: DTypeLike | None) -> np.dtype[Any]:
    if type(dtype) is str or type(dtype) is type:
        return _named_dtype(what, dtype)
    if isinstance(dtype, np.dtype) and dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return dtype
    return _checked_dtype(what, dtype)


def _checked_dtype(what: str, dtype: DTypeLike | None) -> np.dtype[Any]:
    if dtype is None:  # NumPy would take it for float64, which kernels rarely want.
        raise TypeError(f"{what}: the dtype is None. Name a NumPy dtype, such as 'float32'.")
    try:
        checked = np.dtype(dtype)
    except TypeError as error:
        raise TypeError(f"{what}: {error}. Name a NumPy dtype, such as 'float32'.") from None
    if checked.hasobject or not checked.itemsize or checked.subdtype:
        raise TypeError(
            f"{what}: a device cannot hold the dtype {checked}. Use a plain one of fixed "
            "size, such as 'float32'."
        )
    return native(checked)


_named_dtype: Callable[[str, Any], np.dtype[Any]]
_named_dtype = functools.lru_cache(maxsize=256)(_checked_dtype)


def refuse_masked(what: str, array: Any, depth: int = 0) -> None:
    """It may be nested lists of arrays, `depth` deep."""
    if isinstance(array, list | tuple):
        for part in array if depth > 0 else ():
            refuse_masked(what, part, depth - 1)
    # NumPy loads `ma` on demand, and only a subclass can be masked.
    subclass = isinstance(array, np.ndarray) and type(array) is not np.ndarray
    if subclass and b"\1" in np.ma.getmask(array).tobytes():  # A record's mask has fields.
        raise ValueError(
            f"{what} has masked elements, but a device would get the values under the mask. "
            "Use .filled(value), or pass .data and .mask apart."
        )


def host_array(what: str, host: ArrayLike) -> NDArray[Any]:
    if type(host) is np.ndarray:
        return host
    if isinstance(host, arrays.Array):
        raise TypeError(
            f"{what}: got a pyopencl array. Use rt.adopt() or rt.borrow(), or pass array.get()."
        )
    array = np.asanyarray(host)
    given = host if isinstance(host, list | tuple) else array
    refuse_masked(f"{what}: the array", given, array.ndim - 1)
    return np.asarray(array)


def matching_array(
    what: str, array: object, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """`array` as a plain ndarray over the same memory, if it has this shape and dtype."""
    if type(array) is not np.ndarray:
        if not isinstance(array, np.ndarray | np.generic):
            raise TypeError(
                f"{what} must be a NumPy array, not {type(array).__name__}. "
                f"Convert it with numpy.asarray(..., dtype='{dtype}')."
            )
        array = np.asarray(array)
    if array.shape != shape:
        raise ValueError(
            f"{what} has the shape {array.shape}, but the buffer has {shape}. "
            "Reshape one of them, or slice the buffer."
        )
    if array.dtype != dtype and native(array.dtype) != dtype:
        raise TypeError(
            f"{what} holds {array.dtype}, but the buffer holds {dtype}. "
            f"Use an array of {dtype}, such as a copy made with .astype('{dtype}')."
        )
    return array


def refuse_pickling(handle: object, remedy: str) -> NoReturn:
    raise TypeError(f"An aiocl {type(handle).__name__} cannot be pickled or copied. {remedy}")
