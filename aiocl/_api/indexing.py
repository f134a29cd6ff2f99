"""NumPy's rules for where the elements of a view are. Origins and strides are in bytes."""

from __future__ import annotations

import functools
import math
import operator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

Ints = tuple[int, ...]


class Layout(NamedTuple):
    origin: int
    shape: Ints
    strides: Ints


class RangeError(IndexError, ValueError):
    """Misuse is a ValueError, and Python's iteration protocol needs an IndexError."""


@functools.lru_cache(maxsize=1024)
def packed_strides(shape: Ints, itemsize: int) -> Ints:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_packed(layout: Layout, itemsize: int) -> bool:
    _, shape, strides = layout
    pairs = zip(shape, strides, packed_strides(shape, itemsize), strict=True)
    return all(length == 1 or stride == packed for length, stride, packed in pairs)


def enclosure(layout: Layout, itemsize: int) -> tuple[int, int]:
    origin, shape, strides = layout
    moves = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    lo, hi = sum(min(move, 0) for move in moves), sum(max(move, 0) for move in moves)
    return origin + lo, origin + hi + itemsize


def position(index: Any, length: int, last: int, axis: int = 0) -> int:
    """An index, or with `last` at the length, the end of a slice."""
    try:
        if isinstance(index, bool):
            raise TypeError
        at = operator.index(index)
    except TypeError:
        raise TypeError(
            f"A buffer is indexed by ints, slices, ... and None, not by {type(index).__name__}. "
            "To choose by a mask, use numpy.where. For other indices, use a kernel or device.call."
        ) from None
    if not -length <= at <= last:
        raise RangeError(
            f"The index {at} is out of range for axis {axis}, whose length is {length}. "
            "Clip it with min(index, length)."
        )
    return at + length if at < 0 else at


def indexed(layout: Layout, key: object) -> Layout:
    origin, shape, strides = layout
    indices = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, index in enumerate(indices) if index is ...]
    spare = len(shape) - sum(index is not None for index in indices) + len(ellipses)
    if len(ellipses) > 1:
        raise RangeError("An index can have only one ellipsis.")
    if spare < 0:
        raise RangeError(f"{len(shape) - spare} indices are too many for the shape {shape}.")
    at = ellipses[0] if ellipses else len(indices)
    indices[at : at + 1] = [slice(None)] * spare
    axes, axis = [], 0
    for index in indices:
        if index is None:
            axes.append((1, 0))
            continue
        length, stride = shape[axis], strides[axis]
        if isinstance(index, slice):
            for end in (index.start, index.stop):
                if end is not None:
                    position(end, length, length, axis)
            taken = range(length)[index]
            origin += taken.start * stride
            axes.append((len(taken), stride * taken.step if len(taken) > 1 else 0))
        else:
            origin += position(index, length, length - 1, axis) * stride
        axis += 1
    return Layout(origin, tuple(each[0] for each in axes), tuple(each[1] for each in axes))


def reshaped(layout: Layout, shape: Ints) -> Layout | None:
    """None if no strides give that shape, so that it takes a copy."""
    old = [axis for axis in zip(layout.shape, layout.strides, strict=True) if axis[0] > 1]
    strides, left, stride = [], 1, 0
    for length in reversed(shape):
        while left % length:
            more, its_stride = old.pop()
            if left == 1:
                stride = its_stride
            elif its_stride != stride * left:
                return None
            left *= more
        strides.append(stride)
        left, stride = left // length, stride * length
    return Layout(layout.origin, shape, tuple(reversed(strides)))


def share_bytes(first: Layout, second: Layout, itemsizes: tuple[int, int]) -> bool:
    """Of two views of one buffer. True if that is too hard to tell."""

    def stand_in(layout: Layout, itemsize: int) -> Any:
        """It has no memory, and must never be read."""
        where = {
            "data": (layout.origin + 1, True),
            "shape": layout.shape,
            "strides": layout.strides,
        }
        interface = where | {"typestr": f"V{itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    effort: Any = 10_000
    return np.may_share_memory(
        stand_in(first, itemsizes[0]), stand_in(second, itemsizes[1]), effort
    )
