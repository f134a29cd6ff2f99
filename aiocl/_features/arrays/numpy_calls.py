"""What NumPy's own functions do with a Buffer, and how a notebook shows one."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from aiocl._api import checks, making
from aiocl._api.buffer import Buffer
from aiocl._core.node import is_sound
from aiocl._features.arrays.arrays import Arrays
from aiocl._features.arrays.plans import refuse

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime

_METHODS = "sum", "prod", "mean", "min", "max", "any", "all", "argmin", "argmax", "astype", "ravel"
_REDUCING = {
    "add": "sum",
    "multiply": "prod",
    "minimum": "min",
    "maximum": "max",
    "logical_or": "any",
    "logical_and": "all",
}
_OF_THE_FORM = (
    np.shape,
    np.ndim,
    np.size,
    np.iscomplexobj,
    np.isrealobj,
    np.result_type,
    np.can_cast,
)
_SHOWN = 4  # Values at each end of a preview.
_PATIENCE = 1.0  # Seconds for which a preview waits for them.


class NumPyCalls:
    def __init__(self, runtime: Runtime, arrays: Arrays) -> None:
        self._runtime = runtime
        self._arrays = arrays
        self._functions: dict[Any, Callable[..., Any]] = {
            **{getattr(np, name): getattr(Buffer, name) for name in _METHODS},
            np.amin: Buffer.min,
            np.amax: Buffer.max,
            np.copy: Buffer.copy,
            np.real: operator.attrgetter("real"),
            np.imag: operator.attrgetter("imag"),
            np.angle: lambda z: np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real),
            np.reshape: lambda a, shape: a.reshape(shape),
            np.transpose: lambda a, axes=None: a.transpose(axes),
            np.flip: _flip,
            np.where: self._where,
            np.clip: self._clip,
            np.round: self.round,
            np.around: self.round,
            np.empty_like: runtime.empty_like,
            np.full_like: self.full_like,
            np.zeros_like: lambda a, dtype=None: self.full_like(a, 0, dtype),
            np.ones_like: lambda a, dtype=None: self.full_like(a, 1, dtype),
        }

    def ufunc(
        self, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        name, outs = ufunc.__name__, options.pop("out", (None,))
        if getattr(np, name, None) is not ufunc:
            refuse(f"The ufunc {name}")
        if not all(isinstance(out, Buffer | None) for out in outs):
            raise TypeError(f"{name}: out must be a Buffer. For a host array, use read(out=...).")
        if method == "reduce" and name in _REDUCING and isinstance(inputs[0], Buffer):
            options = {"axis": 0 if inputs[0].ndim else None, "out": outs[0]} | options
            return self.function(getattr(np, _REDUCING[name]), (), inputs, options)
        if method != "__call__":
            refuse(f"numpy.{name}.{method}")
        dtype, casting = options.pop("dtype", None), options.pop("casting", "same_kind")
        if options:
            refuse(f"numpy.{name} with {', '.join(options)}=")
        dtype = None if dtype is None else checks.dtype_of(name, dtype)
        if name == "divmod" and outs == (None,):
            parts = "floor_divide", "remainder"
            return tuple(self._arrays.apply(part, inputs, None, dtype, casting) for part in parts)
        return self._arrays.apply(name, inputs, outs[0], dtype, casting)

    def function(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        if not all(issubclass(each, Buffer | np.ndarray) for each in types):
            return NotImplemented
        if function in _OF_THE_FORM:
            return function(*map(_stand_in, args), **{k: _stand_in(v) for k, v in kwargs.items()})
        if (ours := self._functions.get(function)) is None:
            refuse(name)
        if function not in (np.where, np.clip) and not (args and isinstance(args[0], Buffer)):
            refuse(f"{name}, unless the Buffer is its first argument and has no keyword,")
        try:
            return ours(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise
        refuse(f"{name} with {', '.join(f'{key}=' for key in kwargs) or 'these arguments'}")

    def _where(self, condition: Any, x: Any, y: Any) -> Buffer:
        if isinstance(condition, int | float):
            condition = bool(condition)
        return self._arrays.apply("where", (condition, x, y))

    def _clip(
        self,
        a: Any,
        a_min: Any = None,
        a_max: Any = None,
        out: Any = None,
        *,
        min: Any = None,
        max: Any = None,
    ) -> Buffer:
        return self.clip(a, min if a_min is None else a_min, max if a_max is None else a_max, out)

    def clip(self, data: Any, low: Any, high: Any, out: Any) -> Buffer:
        if not isinstance(out, Buffer | None):
            raise TypeError(f"clip: out must be a Buffer, not {type(out).__name__}.")
        if isinstance(data, Buffer) and data._dtype.kind in "iu":  # Such a bound limits nothing.
            limits = np.iinfo(data._dtype)
            low = None if type(low) is int and low <= limits.min else low
            high = None if type(high) is int and high >= limits.max else high
        name = "minimum" if low is None else "maximum" if high is None else "clip"
        bounds = [bound for bound in (low, high) if bound is not None] or [data]
        if (result := self._arrays.apply(name, (data, *bounds), out)) is NotImplemented:
            raise TypeError("clip: a bound must be a Buffer, an array, a number or None.")
        return result

    def round(self, a: Buffer, decimals: Any = 0, out: Buffer | None = None) -> Buffer:
        """By NumPy's own steps."""
        apply, decimals, result = self._arrays.apply, operator.index(decimals), a
        if a._dtype.kind == "c" and decimals:
            result = a[..., None].view(a.real.dtype).round(decimals).view(a._dtype)[..., 0]
        elif decimals < 0 or (decimals and a._dtype.kind not in "iu"):
            there, back = ("multiply", "divide")[:: 1 if decimals > 0 else -1]
            scale = float(f"1e{abs(decimals)}")
            result = apply(back, (apply("rint", (apply(there, (a, scale)),)), scale))
        elif a._dtype.kind not in "iu":
            return apply("rint", (a,), out)
        if out is None:
            return result.astype(a._dtype, copy=result is a)
        if not np.can_cast(a._dtype, out._dtype, "same_kind"):
            raise TypeError(f"round: cannot cast {a._dtype} to the {out._dtype} of out.")
        self._arrays.assign(out, result)
        return out

    def full_like(self, a: Buffer, fill_value: Any, dtype: DTypeLike | None = None) -> Buffer:
        result = making.blank(
            self._runtime, "empty", *making.layout_of("full_like", a, dtype), None
        )
        self._arrays.assign(result, fill_value)
        return result

    def preview(self, data: Buffer) -> str:
        """A few values, if they are there to be read."""
        runtime, storage, size = self._runtime, data._storage, data.size
        if storage.released or runtime._is_closed() or runtime._recorders.callers() or not size:
            return repr(data)
        with runtime._engine.lock:
            segments = storage.overlapping(data._lo, data._hi)
            if not all(any(map(is_sound, each.replicas.values())) for each in segments):
                return repr(data)
        places = (
            range(size) if size <= 2 * _SHOWN else [*range(_SHOWN), *range(size - _SHOWN, size)]
        )
        reads = [data[np.unravel_index(at, data._shape)].read() for at in places]
        deadline, block = perf_counter() + _PATIENCE, runtime._engine.waiting.block
        if not all(block(op._node.is_done, op._node.waiting_list, deadline) for op in reads):
            return repr(data)
        values = [str(op._outcome()) for op in reads]
        values[_SHOWN:_SHOWN] = ["..."] * (size > 2 * _SHOWN)
        return f"{data!r}\n[{', '.join(values)}]"


def _stand_in(arg: Any) -> Any:
    return np.broadcast_to(np.zeros((), arg._dtype), arg._shape) if isinstance(arg, Buffer) else arg


def _flip(m: Buffer, axis: Any = None) -> Buffer:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if at in axes else 1) for at in range(m.ndim))]
