"""Buffers, their views, and images."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aiocl._api import checks, indexing
from aiocl._api.arithmetic import Arithmetic, Operand
from aiocl._api.data import Data, Other, S
from aiocl._api.indexing import Layout, position
from aiocl._api.op import Op, WaitFor

if TYPE_CHECKING:
    import pyopencl
    import pyopencl.array

Index: TypeAlias = SupportsIndex | slice | EllipsisType | None


class Buffer(Arithmetic[S]):
    """An array that belongs to the runtime, and is moved to whichever device needs it.

    Make one with `rt.empty`, `rt.zeros`, `rt.array` or `rt.adopt`. Operators, NumPy's ufuncs and
    reductions enqueue their work, and give a Buffer at once. `await buffer` gives its array. As a
    type, it may name its elements: `Buffer[numpy.float32]`.
    """

    __slots__ = ()
    _noun = "Buffer"

    def __await__(self) -> Generator[Any, Any, NDArray[S]]:
        return self.read().__await__()

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("A 0-d buffer has no length.")
        return self._shape[0]

    def __iter__(self) -> Iterator[Buffer[S]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Buffer[S]:
        """A view, by any of NumPy's basic indices: ints, slices, `...` and `None`.

        Unlike NumPy, a slice that reaches past the end is refused rather than clipped.
        """
        storage, shape = self._storage, self._shape
        if storage.owner is None:
            self._refuse("slicing")
        length = shape[0] if shape else -1
        if type(key) is int and 0 <= key < length:
            start, count, shape = key, 1, shape[1:]
        elif type(key) is slice and key.step is None and shape:
            start = 0 if key.start is None else position(key.start, length, length)
            stop = length if key.stop is None else position(key.stop, length, length)
            count = stop - start if stop > start else 0
            shape = (count, *shape[1:])
        else:
            return self._view(indexing.indexed(self._layout(), key))
        row_bytes = length and (self._hi - self._lo) // length
        lo = self._lo + start * row_bytes
        return Buffer(self._runtime, storage, shape, self._dtype, lo, lo + count * row_bytes)

    def __setitem__(self, key: Index | tuple[Index, ...] | Buffer, value: Operand) -> None:
        """Enqueue the assignment to a view, with NumPy's broadcasting and casting.

        The key may also be a Buffer of bools, if the value is one number.
        """
        if isinstance(key, Buffer):
            self._runtime._arrays.assign_where(self, key, value)
        else:
            self._runtime._arrays.assign(self[key], value)

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis, as in NumPy."""
        return indexing.packed_strides(self._shape, self._dtype.itemsize)

    @property
    def T(self) -> Buffer[S]:
        """A view with the axes in reverse order."""
        return self.transpose()

    @property
    def real(self) -> Buffer[Any]:
        """A view of the real parts."""
        return self._part(0) if self._dtype.kind == "c" else self

    @real.setter
    def real(self, value: Operand) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Buffer[Any]:
        """A view of the imaginary parts. Of real numbers, a new buffer of zeros."""
        return self._part(1) if self._dtype.kind == "c" else self._runtime._numpy.full_like(self, 0)

    @imag.setter
    def imag(self, value: Operand) -> None:
        if self._dtype.kind != "c":
            raise TypeError(f"A buffer of {self._dtype} has no imaginary parts to set.")
        self.imag[...] = value

    def transpose(self, *axes: SupportsIndex | Sequence[SupportsIndex] | None) -> Buffer[S]:
        """A view with the axes in this order, or by default reversed."""
        origin, shape, strides = self._layout()
        # Strides that number the axes, on which NumPy shows what it makes of the arguments.
        numbered: Any = np.ndarray((1,) * self.ndim, "uint8", b"0", 0, tuple(range(self.ndim)))
        order = numbered.transpose(*axes).strides
        return self._view(
            Layout(origin, tuple(shape[at] for at in order), tuple(strides[at] for at in order))
        )

    def reshape(self, shape: checks.Shape, *more: SupportsIndex) -> Buffer[S]:
        """The same elements in another shape. One length may be -1.

        As in NumPy, it is a view if the strides allow that, and otherwise a copy.
        """
        stand_in: Any = np.broadcast_to(np.uint8(0), (self.size,))
        try:
            new = stand_in.reshape(shape, *more).shape
        except (TypeError, ValueError) as error:
            raise type(error)(f"reshape: the shape does not fit {self._shape}: {error}.") from None
        self._check_live("reshape")
        return self._reshaped(new)

    def ravel(self) -> Buffer[S]:
        """The elements in one contiguous row: a view if they are so, and otherwise a copy."""
        return self.reshape(-1)

    @overload
    def view(self, dtype: type[Other] | np.dtype[Other]) -> Buffer[Other]: ...

    @overload
    def view(self, dtype: DTypeLike) -> Buffer: ...

    def view(self, dtype: DTypeLike) -> Buffer:
        """The same bytes as another type. As in NumPy, the last axis changes to fit."""
        self._check_live("view")
        new, old = checks.dtype_of("view", dtype), self._dtype.itemsize
        origin, shape, strides = self._layout()
        if new.itemsize != old:
            is_row = shape and (shape[-1] < 2 or strides[-1] == old)
            if not is_row or math.gcd(shape[-1] * old, origin, *strides[:-1]) % new.itemsize:
                raise ValueError(
                    f"view: a buffer of {shape} {self._dtype} at byte {origin} does not divide "
                    f"into {new}. Its last axis must be contiguous, and that and its offset must "
                    f"be multiples of {new.itemsize} bytes."
                )
            shape = (*shape[:-1], shape[-1] * old // new.itemsize)
            strides = (*strides[:-1], new.itemsize)
        return self._view(Layout(origin, shape, strides), new)

    def to_pyopencl(self, queue: pyopencl.CommandQueue) -> Op[pyopencl.array.Array]:
        """Copy the data to a new pyopencl array with this queue, which may be of any context."""
        return self._runtime._interop.to_pyopencl(self, queue)

    def _layout(self) -> Layout:
        return Layout(self._lo, self._shape, self.strides)

    def _view(self, layout: Layout, dtype: np.dtype[Any] | None = None) -> Buffer[Any]:
        self._check_live("slicing")
        dtype = self._dtype if dtype is None else dtype
        known = self._runtime, self._storage, layout.shape, dtype
        if 0 in layout.shape:
            return Buffer(*known, self._lo, self._lo)
        if indexing.is_packed(layout, dtype.itemsize):
            lo = layout.origin
            return Buffer(*known, lo, lo + math.prod(layout.shape) * dtype.itemsize)
        view: Strided[Any] = Strided(*known, *indexing.enclosure(layout, dtype.itemsize))
        view._whole, view._where = None, layout
        return view

    def _reshaped(self, shape: tuple[int, ...]) -> Buffer[S]:
        return Buffer(self._runtime, self._storage, shape, self._dtype, self._lo, self._hi)

    def _part(self, which: int) -> Buffer[Any]:
        layout, dtype = self._layout(), np.dtype(self._dtype.char.lower())
        return self._view(layout._replace(origin=layout.origin + which * dtype.itemsize), dtype)

    def _check_live(self, what: str) -> None:
        if self._storage.released:
            self._refuse(what)

    def _refuse_number(self) -> NoReturn:
        raise TypeError("The data is not on the host. Use `await buffer` or `buffer.get()`.")

    __float__ = __int__ = __complex__ = _refuse_number

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """For notebooks."""
        printer.text(self._runtime._numpy.preview(self))


class Strided(Buffer[S]):
    """A view that is not contiguous. It is ordered by `_lo:_hi`, which encloses its elements.

    It is a class of its own, so that a test for `type(x) is Buffer` keeps it off the quick paths.
    """

    __slots__ = ("_where",)

    _where: Layout

    @property
    def nbytes(self) -> int:
        return self.size * self._dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        return self._where.strides

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Buffer[S]:
        return self._view(indexing.indexed(self._where, key))

    def ravel(self) -> Buffer[S]:
        return self.copy().ravel()

    def read(self, out: NDArray[Any] | None = None, *, wait_for: WaitFor = None) -> Op[NDArray[S]]:
        return self._runtime._views.read(self, out, wait_for)

    def _layout(self) -> Layout:
        return self._where

    def _reshaped(self, shape: tuple[int, ...]) -> Buffer[S]:
        layout = indexing.reshaped(self._where, shape)
        return self.copy()._reshaped(shape) if layout is None else self._view(layout)


class NeedsPacking(TypeError):
    """A check has met a strided view. The public call catches this, and passes a packed copy."""


class Image(Data[S]):
    """Pixels for `image2d_t` and `image3d_t` parameters. It moves between devices like a buffer.

    Its shape is `(height, width)` or `(depth, height, width)`, followed by the number of
    channels if that is 2 or 4. Make one with `rt.image` or `rt.empty_image`.
    """

    __slots__ = ()
    _noun = "Image"

    @property
    def channels(self) -> int:
        """1, 2 or 4."""
        assert self._storage.image is not None
        return len(self._storage.image.order)
