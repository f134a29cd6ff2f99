"""`sum` and its kin, along any axes.

One launch does it if the results alone give the device enough to do. Otherwise a first stage leaves
several values for each result, and a second combines those. So does an input that may have to go
through the device in pieces.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from aiocl._api import checks
from aiocl._api.buffer import Buffer
from aiocl._api.indexing import packed_strides
from aiocl._commands.device_state import DeviceState
from aiocl._features.arrays import elements, plans, sources
from aiocl._features.arrays.arrays import Arrays, form_of, overlap
from aiocl._features.arrays.commands import Accumulating
from aiocl._features.arrays.elements import DType
from aiocl._features.arrays.functions import expression_for
from aiocl._features.arrays.plans import Plan
from aiocl._features.arrays.sweeps import (
    FIRST,
    GROUP,
    SECOND,
    WHOLE,
    Axes,
    Axis,
    Reducing,
    format_for,
    merged,
    size_of,
)

_FUNCTIONS = {
    "sum": "add",
    "mean": "add",
    "prod": "multiply",
    "min": "minimum",
    "max": "maximum",
    "any": "logical_or",
    "all": "logical_and",
    "argmin": "less",
    "argmax": "greater",
}
_ENOUGH = 1 << 18  # Work-items, to keep a large GPU busy.
_MOST_SPLITS = 1024
_FOR_ONE_GROUP = 64  # Elements for each work-item, up to which a second launch would not pay.
_FOR_EACH_ITEM = 16
_FOR_EACH_COLUMN = 32  # On a CPU. The next work-item finds the rows of the last in the cache.


class _Outline(NamedTuple):
    """What does not depend on the device."""

    shape: tuple[int, ...]
    dtype: DType
    used: DType
    axes: tuple[int, ...]
    needs_doubles: bool
    stages: dict[object, list[Plan]]  # By the device, and the form of the output.


class Reductions:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def reduce(
        self, name: str, data: Buffer, axis: Any, dtype: DTypeLike | None, out: Any, keepdims: bool
    ) -> Buffer:
        arrays = self._arrays
        element = None if dtype is None else checks.dtype_of(name, dtype)
        if out is not None and not isinstance(out, Buffer):
            raise TypeError(f"{name}: out must be a Buffer, not {type(out).__name__}.")
        stored = None if out is None else out._dtype
        key = name, form_of(data), repr(axis), element, stored, keepdims
        outline = arrays.plans.get(key) or arrays.keep(
            key, _outline(name, data, axis, element, stored, bool(keepdims))
        )
        shape, result = outline.shape, outline.dtype
        if out is None:
            out = arrays.new(shape, result, math.prod(shape) * result.itemsize)
        elif out._shape != shape:
            raise ValueError(f"{name}: out has the shape {out._shape}, but the result has {shape}.")
        if not data.nbytes:
            arrays.check(name, [data])
            empty = {"prod": 1, "all": 1, "mean": math.nan if result.kind in "fc" else 0}
            arrays.assign(out, empty.get(name, 0))
            return out  # type: ignore[no-any-return]
        device = arrays.homes.choose(name, [data], outline.needs_doubles)
        overlaps = overlap(out, data)
        target = arrays.like(out) if overlaps else out
        if (stages := outline.stages.get(where := (device, form_of(target)))) is None:
            stages = outline.stages[where] = _stages(name, outline, data, target, device)
        if len(stages) == 1:
            commands = arrays.commands(name, stages[0], device, [data, target])
        else:
            first, second = stages
            values = arrays.new(first.shape, first.dtype, first.nbytes)
            commands = arrays.commands(name, first, device, [data, values], kind=Accumulating)
            commands += arrays.commands(name, second, device, [values, target])
        arrays.submit(commands + (arrays.copying(device, out, target) if overlaps else []))
        return out  # type: ignore[no-any-return]


def _outline(
    name: str, data: Buffer, axis: Any, dtype: DType | None, stored: DType | None, keepdims: bool
) -> _Outline:
    given = data._dtype
    if odd := [d for d in (given, dtype, stored) if d is not None and not elements.is_number(d)]:
        plans.refuse(f"{name} of {odd[0]}")
    # NumPy gives the dtype and the refusals. It would warn of an empty mean.
    stand_in = np.zeros([int(length > 0 or name == "mean") for length in data._shape], given)
    options: dict[str, Any] = {} if dtype is None else {"dtype": dtype}
    answer = np.asarray(getattr(stand_in, name)(axis, keepdims=True, **options))
    result = used = answer.dtype
    if name.startswith("arg"):
        used = given
        if stored is not None and stored.kind not in "iu":
            raise TypeError(f"{name}: out must hold integers, not {stored}.")
    elif stored is not None and dtype is None and name in ("sum", "prod", "mean"):
        used = np.promote_types(used, stored)
    if used.char == "e":
        used = np.dtype("float32")
    axes = (
        range(data.ndim) if axis is None or not data.ndim else normalize_axis_tuple(axis, data.ndim)
    )
    lengths = [1 if at in axes else length for at, length in enumerate(data._shape)]
    shape = tuple(length for at, length in enumerate(lengths) if keepdims or at not in axes)
    result = result if stored is None else stored
    needs_doubles = any(map(elements.is_double, (given, used, result)))
    return _Outline(shape, result, used, tuple(sorted(axes)), needs_doubles, {})


def _stages(
    name: str, outline: _Outline, data: Buffer, out: Buffer, device: DeviceState
) -> list[Plan]:
    kept, reduced = _axes(name, outline, data, out)
    itemsizes = data._dtype.itemsize, out._dtype.itemsize
    fold, size = _fold(name, outline.used, outline.dtype)
    results, count = size_of(kept), size_of(reduced)
    by_columns = bool(kept and reduced) and abs(kept[-1].steps[0]) < abs(reduced[-1].steps[0])
    room = min(device.memory.limit // 8, device.memory.max_allocation // 2)
    lanes, splits = _sharing(results, count, by_columns, device.kind == "cpu")
    splits = max(min(splits, room // 4 // size), 1)
    # The values of each result lie together, and the results in the order of the input.
    places = packed_strides((*(axis.length for axis in kept), splits), 1)
    to_values = tuple(
        Axis(a.length, (a.steps[0], at, 0)) for a, at in zip(kept, places, strict=False)
    )
    from_values = tuple(
        Axis(a.length, (at, a.steps[1], 0)) for a, at in zip(kept, places, strict=False)
    )
    format = max(format_for(name, kept, reduced), format_for(name, to_values, reduced))
    text = sources.reduction(fold, data._dtype, outline.used, outline.dtype, format)
    whole = Reducing(format, itemsizes, kept, reduced, WHOLE, lanes, 1, by_columns, count)
    plan = Plan(out._shape, out._dtype, out.nbytes, text, whole)
    lo, hi = replace(whole, kept=()).spans[0]
    if splits == 1 and hi - lo <= room:
        return [plan]
    first = replace(
        whole, itemsizes=(itemsizes[0], size), kept=to_values, stage=FIRST, splits=splits
    )
    along = (Axis(splits, (1, 0, 0)),)
    lanes = _sharing(results, splits, False, device.kind == "cpu")[0]
    second = Reducing(
        format, (size, itemsizes[1]), from_values, along, SECOND, lanes, 1, False, count
    )
    values = (results * splits,), np.dtype(f"V{size}"), results * splits * size
    return [Plan(*values, text, first), replace(plan, sweep=second, calls={})]


def _axes(name: str, outline: _Outline, data: Buffer, out: Buffer) -> tuple[Axes, Axes]:
    """Those that are kept, and those that are reduced."""
    shape, gone = data._shape, outline.axes
    steps = plans.steps_of(name, data, shape, data._dtype.itemsize)
    outs = plans.steps_of(name, out, out._shape, out._dtype.itemsize)
    if len(outs) == len(shape):
        outs = [step for at, step in enumerate(outs) if at not in gone]
    others = [at for at in range(len(shape)) if at not in gone]
    positions = packed_strides(tuple(shape[at] for at in gone), int(name.startswith("arg")))
    kept = (Axis(shape[at], (steps[at], to, 0)) for at, to in zip(others, outs, strict=True))
    reduced = (Axis(shape[at], (steps[at], 0, by)) for at, by in zip(gone, positions, strict=True))
    return merged(kept, 0), merged(reduced, 0)


def _sharing(results: int, count: int, by_columns: bool, on_a_cpu: bool) -> tuple[int, int]:
    """How many work-items of a group share each result, and how many groups do."""
    most = _power_below(max(count // _FOR_EACH_ITEM, 1))
    if by_columns:  # A GPU reads 32 neighbours at once.
        width = min(_power_below(2 * results - 1), GROUP if on_a_cpu else 32)
        lanes = min(GROUP // width, most)
        if on_a_cpu:
            return lanes, min(-(-count // (lanes * _FOR_EACH_COLUMN)), _MOST_SPLITS)
    elif on_a_cpu:
        lanes = min(_power_below(max(count // 1024, 1)), GROUP)
    else:
        lanes = min(max(most, min(_power_below(count), 8)), GROUP)
    if count <= lanes * _FOR_ONE_GROUP:
        return lanes, 1
    wanted = -(-_ENOUGH // (results * lanes))
    return lanes, min(
        wanted, count // (lanes * (1024 if on_a_cpu else _FOR_EACH_ITEM)) or 1, _MOST_SPLITS
    )


def _power_below(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _fold(name: str, used: DType, result: DType) -> tuple[sources.Fold, int]:
    """With the size of its values."""
    combined = expression_for(_FUNCTIONS[name], (used, used))
    neutral = {"sum": "0", "mean": "0", "any": "0", "prod": "1", "all": "1"}.get(name)
    if neutral is None:
        neutral = _bound(used, name.endswith("min"))
    if used.kind == "c":
        neutral = "(T)(1, 0)" if name == "prod" else f"(T)({neutral})"
    if not name.startswith("arg"):
        definitions = f"typedef T V;\nstatic V aiocl_reduce(V a, V b) {{ return {combined}; }}\n"
        value = (
            "v"
            if name != "mean" or used.kind == "b"
            else "(v / (R)divisor)"
            if used.kind in "fc"
            else "(v / divisor)"
        )
        return sources.Fold(
            definitions, neutral, "a", elements.convert(value, used, result)
        ), used.itemsize
    is_nan = expression_for("isnan", (used,))
    definitions = f"""
typedef struct {{ T value; long position; }} V;
static V pair(T value, long position) {{ V v = {{value, position}}; return v; }}
static int is_nan(T a) {{ return {is_nan}; }}
static int beats(T a, T b) {{ return !is_nan(b) && (is_nan(a) || {combined}); }}
static V aiocl_reduce(V a, V b) {{
    return beats(a.value, b.value) || (!beats(b.value, a.value) && a.position < b.position) ? a : b;
}}
"""
    index = elements.convert("v.position", np.dtype("int64"), result)
    fold = sources.Fold(definitions, f"pair({neutral}, LONG_MAX)", "pair(a, position)", index)
    return fold, 2 * max(used.itemsize, 8)


def _bound(dtype: DType, greatest: bool) -> str:
    if dtype.kind in "fc":
        return "INFINITY" if greatest else "-INFINITY"
    if dtype.kind == "b" or (dtype.kind == "u" and not greatest):
        return str(int(greatest))
    return (
        f"{elements.name_of(dtype).upper().replace('SHORT', 'SHRT')}_{'MAX' if greatest else 'MIN'}"
    )
