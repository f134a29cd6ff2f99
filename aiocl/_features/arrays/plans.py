"""What a function makes of operands of some types and layouts. NumPy decides dtypes and shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from aiocl._api import checks
from aiocl._api.buffer import Buffer
from aiocl._api.data import Data
from aiocl._api.indexing import Ints, Layout, packed_strides
from aiocl._commands.device_state import DeviceState
from aiocl._features.arrays import elements, sources
from aiocl._features.arrays.commands import Call
from aiocl._features.arrays.elements import DType
from aiocl._features.arrays.functions import FUNCTIONS, expression_for
from aiocl._features.arrays.sweeps import Axis, Sweep, format_for, merged

_WEAK = int, float, complex  # Python's numbers take the other operands' precision.


@dataclass(slots=True)
class Plan:
    shape: Ints
    dtype: DType
    nbytes: int
    text: str
    sweep: Sweep
    needs_doubles: bool = False
    packers: Sequence[Callable[[Any], bytes]] = ()  # For each operand that is a number.
    calls: dict[DeviceState, Call] = field(default_factory=dict)


def refuse(what: str) -> NoReturn:
    raise TypeError(
        f"{what} is not supported on a Buffer. Write it as a kernel, or call a library with "
        "device.call. For NumPy's own, `await buffer` gives the array."
    )


def layout_of(data: Data) -> Layout:
    if isinstance(data, Buffer):
        return data._layout()
    return Layout(data._lo, data._shape, packed_strides(data._shape, data._dtype.itemsize))


def steps_of(what: str, data: Data, shape: Ints, unit: int) -> list[int]:
    """Its strides in units of so many bytes, if it is broadcast to `shape`."""
    origin, own, strides = layout_of(data)
    steps = [stride if length > 1 else 0 for length, stride in zip(own, strides, strict=True)]
    if math.gcd(origin, *steps) % unit:
        raise ValueError(f"{what}: a buffer's elements are not aligned. Pass its .copy().")
    return ([0] * len(shape) + [step // unit for step in steps])[len(own) :]


def for_function(
    name: str, operands: Sequence[Any], out: Buffer | None, dtype: DType | None, casting: Any
) -> Plan:
    """An operand is a Buffer or a number."""
    if name not in FUNCTIONS:
        refuse(f"numpy.{name}")
    *used, result = _loop(name, operands, out, dtype, casting)
    buffers = [each for each in operands if isinstance(each, Buffer)]
    stored = result if out is None else out._dtype
    involved = *(each._dtype for each in buffers), *used, result, stored
    if odd := [each for each in involved if not elements.is_number(each)]:
        refuse(f"{name} of {odd[0]}")
    if (expression := expression_for(name, tuple(used))) is None:
        refuse(f"{name} of {used[0]}")
    shape = np.broadcast_shapes(
        *(each._shape for each in buffers), () if out is None else out._shape
    )
    if out is not None and shape != out._shape:
        raise ValueError(
            f"{name}: the output has the shape {out._shape}, but the operands broadcast to {shape}."
        )
    steps = [steps_of(name, each, shape, each._dtype.itemsize) for each in buffers]
    steps.append(
        list(packed_strides(shape, 1))
        if out is None
        else steps_of(name, out, shape, stored.itemsize)
    )
    sweep = _sweep(
        name, shape, steps, (*(each._dtype.itemsize for each in buffers), stored.itemsize)
    )
    inputs = tuple(
        sources.Input(each._dtype if isinstance(each, Buffer) else None, dtype)
        for each, dtype in zip(operands, used, strict=True)
    )
    return Plan(
        shape,
        stored,
        checks.fitting(name, math.prod(shape) * stored.itemsize),
        sources.elementwise(expression, inputs, result, stored, sweep.format),
        sweep,
        any(map(elements.is_double, involved)),
        [elements.packer_for(each.used) for each in inputs if each.given is None],
    )


def for_copy(target: Data, source: Data) -> Plan:
    """Elements of any one type go as words, so that a few programs serve them all."""
    shape, itemsize = target._shape, target._dtype.itemsize
    layouts = layout_of(source), layout_of(target)
    unit = math.gcd(16, itemsize, *(at for each in layouts for at in (each.origin, *each.strides)))
    word = np.dtype(f"u{unit}" if unit < 16 else "V16")
    steps = [[*steps_of("copy", each, shape, unit), 1] for each in (source, target)]
    sweep = _sweep("copy", (*shape, itemsize // unit), steps, (unit, unit))
    text = sources.elementwise("a", (sources.Input(word, word),), word, word, sweep.format)
    return Plan(shape, target._dtype, target.nbytes, text, sweep)


def _sweep(what: str, shape: Ints, steps: list[list[int]], itemsizes: Ints) -> Sweep:
    axes = map(Axis, shape, zip(*steps, strict=True))
    kept = () if 0 in shape else merged(axes, -1)
    return Sweep(format_for(what, kept), itemsizes, kept)


def _loop(
    name: str, operands: Sequence[Any], out: Buffer | None, dtype: DType | None, casting: Any
) -> tuple[DType, ...]:
    """The types in which the operands are used, and that of the result."""
    kinds = [
        type(each) if type(each) in _WEAK else np.dtype(getattr(each, "dtype", bool))
        for each in operands
    ]
    stored = None if out is None else out._dtype
    if isinstance(ufunc := getattr(np, name), np.ufunc):
        fixed: Any = {} if dtype is None else {"signature": (*[None] * len(kinds), dtype)}
        return ufunc.resolve_dtypes((*kinds, stored), casting=casting, **fixed)
    if name == "astype":
        assert stored is not None
        return stored, stored
    values = kinds[name == "where" :]
    common = np.result_type(*(kind() if isinstance(kind, type) else kind for kind in values))
    if stored is not None and not np.can_cast(common, stored, casting):
        raise TypeError(
            f"Cannot cast {name} output from {common!r} to {stored!r} with casting rule {casting!r}"
        )
    return np.dtype(bool) if name == "where" else common, common, common, common
