"""The operators and methods that make a Buffer an array. `_features/arrays` does the work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from aiocl._api.data import Data, Other, S

if TYPE_CHECKING:
    from aiocl._api.buffer import Buffer

Operand: TypeAlias = "Buffer[Any] | ArrayLike"
Axis: TypeAlias = SupportsIndex | tuple[SupportsIndex, ...] | None
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

Binary: TypeAlias = "Callable[[Any, Operand], Buffer[Any]]"
Comparison: TypeAlias = "Callable[[Any, Operand], Buffer[np.bool_]]"


def _operators(name: str) -> tuple[Binary, Binary, Binary]:
    """The plain one, the reflected one, and the one in place."""

    def plain(self: Buffer, other: Operand) -> Buffer:
        return self._runtime._arrays.apply(name, (self, other))

    def reflected(self: Buffer, other: Operand) -> Buffer:
        return self._runtime._arrays.apply(name, (other, self))

    def in_place(self: Buffer, other: Operand) -> Buffer:
        return self._runtime._arrays.apply(name, (self, other), self)

    return plain, reflected, in_place


def _comparison(name: str) -> Comparison:
    return _operators(name)[0]


class Arithmetic(Data[S], Generic[S]):
    __slots__ = ()

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("right_shift")
    __rpow__ = _operators("power")[1]
    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Buffer[np.bool_]:  # type: ignore[override]
        return self._runtime._arrays.apply("equal", (self, other))

    def __ne__(self, other: object) -> Buffer[np.bool_]:  # type: ignore[override]
        return self._runtime._arrays.apply("not_equal", (self, other))

    def __pow__(self, exponent: Operand) -> Buffer[Any]:
        return self._power(exponent, None)

    def __ipow__(self, exponent: Operand) -> Buffer[Any]:
        return self._power(exponent, self)

    def _power(self, exponent: Any, out: Any) -> Buffer[Any]:
        """NumPy's operator has these short cuts, and they differ at infinities."""
        apply, is_inexact = self._runtime._arrays.apply, self._dtype.kind in "fc"
        if type(exponent) is int and (exponent == 2 or (exponent == -1 and is_inexact)):
            return apply("square" if exponent == 2 else "reciprocal", (self,), out)
        if type(exponent) is float and exponent == 0.5 and is_inexact:
            return apply("sqrt", (self,), out)
        return apply("power", (self, exponent), out)

    def __divmod__(self, other: Operand) -> tuple[Buffer[Any], Buffer[Any]]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Buffer[Any], Buffer[Any]]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __matmul__(self, other: Operand) -> Buffer[Any]:
        return self._runtime._arrays.apply("matmul", (self, other))

    def __neg__(self) -> Buffer[S]:
        return self._runtime._arrays.apply("negative", (self,))

    def __pos__(self) -> Buffer[S]:
        return self._runtime._arrays.apply("positive", (self,))

    def __invert__(self) -> Buffer[S]:
        return self._runtime._arrays.apply("invert", (self,))

    def __abs__(self) -> Buffer[Any]:
        return self._runtime._arrays.apply("absolute", (self,))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self._runtime._numpy.ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> Any:
        return self._runtime._numpy.function(function, types, args, kwargs)

    @overload
    def astype(
        self, dtype: type[Other] | np.dtype[Other], *, casting: Casting = ..., copy: bool = ...
    ) -> Buffer[Other]: ...

    @overload
    def astype(
        self, dtype: DTypeLike, *, casting: Casting = ..., copy: bool = ...
    ) -> Buffer[Any]: ...

    def astype(self, dtype: DTypeLike, *, casting: Casting = "unsafe", copy: bool = True) -> Any:
        """The values as another type. With `copy=False`, itself if it has that type."""
        return self._runtime._arrays.astype(self._buffer(), dtype, casting, copy)

    def copy(self) -> Buffer[S]:
        """A new, contiguous buffer with the same values."""
        return self.astype(self._dtype)

    def conj(self) -> Buffer[S]:
        """The complex conjugates."""
        is_complex = self._dtype.kind == "c"
        return self._runtime._arrays.apply("conjugate", (self,)) if is_complex else self.copy()

    conjugate = conj

    def clip(
        self, min: Operand | None = None, max: Operand | None = None, out: Buffer | None = None
    ) -> Buffer[Any]:
        """The values, limited to a range."""
        return self._runtime._numpy.clip(self, min, max, out)

    def round(self, decimals: SupportsIndex = 0, out: Buffer | None = None) -> Buffer[S]:
        """The values with this many decimals. A tie goes to the even neighbour."""
        return self._runtime._numpy.round(self._buffer(), decimals, out)

    def sum(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Buffer | None = None,
        keepdims: bool = False,
    ) -> Buffer[Any]:
        """The sum along some axes, or of all elements."""
        return self._reduce("sum", axis, dtype, out, keepdims)

    def prod(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Buffer | None = None,
        keepdims: bool = False,
    ) -> Buffer[Any]:
        """The product."""
        return self._reduce("prod", axis, dtype, out, keepdims)

    def mean(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: Buffer | None = None,
        keepdims: bool = False,
    ) -> Buffer[Any]:
        """The mean. That of integers is a `float64`, unless `dtype` says otherwise."""
        return self._reduce("mean", axis, dtype, out, keepdims)

    def min(
        self, axis: Axis = None, out: Buffer | None = None, keepdims: bool = False
    ) -> Buffer[S]:
        """The least element, or NaN if there is one."""
        return self._reduce("min", axis, None, out, keepdims)

    def max(
        self, axis: Axis = None, out: Buffer | None = None, keepdims: bool = False
    ) -> Buffer[S]:
        """The greatest element, or NaN if there is one."""
        return self._reduce("max", axis, None, out, keepdims)

    def any(
        self, axis: Axis = None, out: Buffer | None = None, keepdims: bool = False
    ) -> Buffer[np.bool_]:
        """Whether some element is not zero."""
        return self._reduce("any", axis, None, out, keepdims)

    def all(
        self, axis: Axis = None, out: Buffer | None = None, keepdims: bool = False
    ) -> Buffer[np.bool_]:
        """Whether no element is zero."""
        return self._reduce("all", axis, None, out, keepdims)

    def argmin(
        self, axis: SupportsIndex | None = None, out: Buffer | None = None, keepdims: bool = False
    ) -> Buffer[np.intp]:
        """The index of the first least element, or of the first NaN."""
        return self._reduce("argmin", axis, None, out, keepdims)

    def argmax(
        self, axis: SupportsIndex | None = None, out: Buffer | None = None, keepdims: bool = False
    ) -> Buffer[np.intp]:
        """The index of the first greatest element, or of the first NaN."""
        return self._reduce("argmax", axis, None, out, keepdims)

    def _reduce(
        self, name: str, axis: Axis, dtype: DTypeLike | None, out: Buffer | None, keepdims: bool
    ) -> Buffer[Any]:
        return self._runtime._reductions.reduce(name, self._buffer(), axis, dtype, out, keepdims)

    def _buffer(self) -> Buffer[S]:
        return self  # type: ignore[return-value]
