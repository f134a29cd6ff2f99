"""Buffers, their views, and images."""

from __future__ import annotations

import functools
import math
import operator
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NoReturn,
    SupportsIndex,
    TypeAlias,
    TypeVar,
    overload,
)

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aiocl._api import checks
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._commands.compute import Evict
from aiocl._commands.transfers import Read, ReadInto
from aiocl._core.node import READ, Command
from aiocl._core.planner import refuse_buffer
from aiocl._core.storage import Storage
from aiocl._driver import packing
from aiocl._driver.threads import in_helper_thread

if TYPE_CHECKING:
    import typing_extensions

    from aiocl._api.device import Device
    from aiocl._api.runtime import Runtime

    # With a default, a bare `Buffer` stays a complete annotation.
    S = typing_extensions.TypeVar("S", bound=np.generic, default=Any)
else:
    S = TypeVar("S", bound=np.generic)

Other = TypeVar("Other", bound=np.generic)

Index: TypeAlias = SupportsIndex | slice


class Data(Generic[S]):
    """What buffers and images have in common."""

    __slots__ = (
        "__weakref__",
        "_dtype",
        "_hi",
        "_lo",
        "_runtime",
        "_shape",
        "_storage",
        "_whole",
    )

    def __init__(
        self,
        runtime: Runtime,
        storage: Storage,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        lo: int,
        hi: int,
    ) -> None:
        self._runtime = runtime
        self._storage = storage
        self._shape = shape
        self._dtype = dtype
        self._lo = lo
        self._hi = hi
        # The dtype again if this is all of a buffer, so that a launch checks both at once.
        self._whole = dtype if hi - lo == storage.nbytes > 0 else None

    @property
    def shape(self) -> tuple[int, ...]:
        """As in NumPy. Kernels see the elements in C order."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[S]:
        """The element type, always in native byte order."""
        return self._dtype

    @property
    def nbytes(self) -> int:
        """The size of the elements together."""
        return self._hi - self._lo

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._shape)

    @property
    def locations(self) -> tuple[Device, ...]:
        """The devices that hold all its current data once enqueued work is done."""
        if self._storage.released or self._hi == self._lo or self._runtime._lifecycle.closed:
            return ()
        engine, rows = self._runtime._engine, (self._storage, self._lo, self._hi)
        with engine.lock:
            places = [p for p in self._storage.places(*rows[1:]) if engine.pager.holds(p, *rows)]
        return tuple(device for device in self._runtime._devices if device._state in places)

    def read(self, out: NDArray[Any] | None = None, *, wait_for: WaitFor = None) -> Op[NDArray[S]]:
        """Copy the data to the host, from wherever it is.

        Args:
            out: An array of the same shape and element type to read into, in any layout. It
                is lent until the Op is done. By default a new one is made.
            wait_for: Ops or pyopencl events that must succeed first.
        """
        storage, runtime = self._storage, self._runtime
        if storage.owner is None:
            self._refuse("read")
        lo, hi, engine = self._lo, self._hi, runtime._engine
        if out is None:
            out, flat = packing.empty(self._shape, self._dtype)
            riders = engine.riders.get(storage.read_lane) if wait_for is None and lo < hi else None
            if riders is not None and (node := riders.read(storage, lo, hi, flat)) is not None:
                return Op(runtime, node, [out])
            command: Command = Read("read", engine.host, (storage, lo, hi, READ), out, flat)
        else:
            array = self._checked_out(out)
            use = storage, lo, hi, READ
            command = ReadInto("read", engine.host, use, array, packing.as_bytes(array))
        if self._lo == self._hi:
            command = Command("read")
        after = () if wait_for is None else prerequisites("read", wait_for, runtime)
        return Op(runtime, runtime._planner.submit(command, after), [out])

    def _checked_out(self, out: NDArray[Any]) -> NDArray[Any]:
        array = checks.matching_array("read: out", out, self._shape, self._dtype)
        if not isinstance(out, np.ndarray) or not array.flags.writeable:
            raise ValueError("read: out is read-only. Pass a writable array, or none.")
        if array.size and self._runtime._engine.buffers.is_lent(array):
            raise ValueError(
                "read: out is lent to a buffer by rt.array(copy=False), and still holds its "
                "data. Read into another array, or release that buffer."
            )
        return array

    def evict(self) -> Op[None]:
        """Move the data to the host once enqueued work on it is done, and free its device memory.

        It comes back when a device needs it. Evicting a view may take other rows with it.
        """
        storage, runtime = self._storage, self._runtime
        runtime._engine.admission.check()
        if storage.released:
            self._refuse("evict")
        if storage.is_adopted:
            raise ValueError(
                "evict: the buffer was adopted, so its memory is not aiocl's to free. Copy it "
                "to another buffer, and release it."
            )
        uses = [(storage, self._lo, self._hi, READ)]
        command = Evict("evict", None, uses) if self.nbytes else Command("evict")
        return Op(runtime, runtime._planner.submit(command))

    def release(self) -> None:
        """Give the memory back once enqueued work is done, and refuse any further use.

        Dropping the last reference does the same. Views of the buffer are released with it,
        and so are buffers adopted from the same OpenCL buffer.
        """
        storage, engine = self._storage, self._runtime._engine
        if storage.released or engine.admission.closing:
            return
        # A finaliser runs wherever its object is dropped, even inside the engine.
        in_finaliser = engine.lock.is_held() or in_helper_thread()
        if not in_finaliser:
            engine.admission.check()
        if self.nbytes != storage.nbytes and not storage.is_adopted:
            raise ValueError("release: this is a view of some rows. Release the whole buffer.")
        if in_finaliser:
            engine.progress.post(functools.partial(engine.buffers.release, storage))
        else:
            engine.buffers.release(storage)

    def _refuse(self, what: str) -> NoReturn:
        refuse_buffer(what, "the buffer", self._storage)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        name = type(self).__name__.lower()
        raise TypeError(f"The data is not on the host. Use `await {name}.read()` to get an array.")

    def __bool__(self) -> NoReturn:
        name = type(self).__name__.lower()
        raise TypeError(
            f"The data is not on the host, so it is neither true nor false. Test `await {name}"
            f".read()`, or else `{name} is not None` or `{name}.size`."
        )

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Read it first, with `await buffer.read()`, and pass the array."
        )

    def __repr__(self) -> str:
        storage = self._storage
        if storage.released or self._runtime._lifecycle.closed:
            where = "released"
        elif places := self.locations:
            where = "on " + ", ".join(device.name for device in places)
        else:
            with self._runtime._engine.lock:
                written = self.nbytes and storage.is_written(self._lo, self._hi)
            where = "on the host, or spread over devices" if written else "unwritten"
        return f"<{type(self).__name__} {self._shape} {self._dtype}, {where}>"


class Buffer(Data[S]):
    """An array that belongs to the runtime, and is moved to whichever device needs it.

    Make one with `rt.empty`, `rt.zeros`, `rt.array` or `rt.adopt`. As a type, it may name its
    elements: `Buffer[numpy.float32]`.
    """

    __slots__ = ()

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("A 0-d buffer has no length.")
        return self._shape[0]

    def __getitem__(self, rows: Index | tuple[Index, ...]) -> Buffer[S]:
        """A view of the rows `i:j`, or of the one row `i`. Negative indices count from the end.

        Further indices go on inside that, as in `tiles[i, j]`, while the view stays contiguous.
        Unlike NumPy, a slice that reaches past the end is refused rather than clipped.
        """
        storage, shape = self._storage, self._shape
        if storage.owner is None:
            self._refuse("slicing")
        if not shape:
            raise _RangeError("A 0-d buffer has no rows. Use buffer.reshape(1).")
        length = shape[0]
        if type(rows) is int and 0 <= rows < length:
            start, count, shape = rows, 1, shape[1:]
        elif type(rows) is not slice:
            if isinstance(rows, tuple):
                return self._block(rows)
            start = _row(rows, length, length - 1)
            count, shape = 1, shape[1:]
        elif rows.step is None or rows.step == 1:
            start = 0 if rows.start is None else _row(rows.start, length, length)
            stop = length if rows.stop is None else _row(rows.stop, length, length)
            count = stop - start if stop > start else 0
            shape = (count, *shape[1:])
        else:
            raise ValueError(
                f"A view must be contiguous, but the step is {rows.step}. Pass the stride "
                "to the kernel instead."
            )
        row_bytes = length and (self._hi - self._lo) // length
        lo = self._lo + start * row_bytes
        return Buffer(self._runtime, storage, shape, self._dtype, lo, lo + count * row_bytes)

    def _block(self, indices: tuple[Index, ...]) -> Buffer:
        if len(indices) > self.ndim:
            raise _RangeError(f"{len(indices)} indices are too many for the shape {self._shape}.")
        shape: tuple[int, ...] = ()  # Of the axes that have been sliced.
        rest, lo, hi = self._shape, self._lo, self._hi  # Of the first element of that shape.
        has_gaps = False
        for axis, index in enumerate(indices):
            try:
                if type(index) is not slice:
                    index = _row(index, rest[0], rest[0] - 1)
                part = Buffer(self._runtime, self._storage, rest, self._dtype, lo, hi)[index]
            except _RangeError:
                problem = f"The index {index} is out of range for axis {axis} of {self._shape}."
                raise _RangeError(problem) from None
            has_gaps |= math.prod(shape) > 1 and part.nbytes < hi - lo
            shape += part._shape[:1] if type(index) is slice else ()
            row_bytes = rest[0] and (hi - lo) // rest[0]
            rest, lo, hi = rest[1:], part._lo, part._lo + row_bytes
        shape += rest
        if has_gaps and 0 not in shape:
            raise ValueError(
                f"A view must be contiguous, but the indices {indices} take a part of several "
                "rows. Store the array as tiles, or pass whole rows and a column to the kernel."
            )
        lo = min(lo, self._hi)
        hi = lo + math.prod(shape) * self._dtype.itemsize
        return Buffer(self._runtime, self._storage, shape, self._dtype, lo, hi)

    @overload
    def view(self, dtype: type[Other] | np.dtype[Other]) -> Buffer[Other]: ...

    @overload
    def view(self, dtype: DTypeLike) -> Buffer: ...

    def view(self, dtype: DTypeLike) -> Buffer:
        """The same bytes as another type. As in NumPy, the last axis changes to fit."""
        self._check_live("view")
        new = checks.dtype_of("view", dtype)
        shape = self._shape
        if new.itemsize != self._dtype.itemsize:
            row = shape[-1] * self._dtype.itemsize if shape else -1
            if row < 0 or row % new.itemsize or self._lo % new.itemsize:
                raise ValueError(
                    f"view: a buffer of {shape} {self._dtype} at byte {self._lo} does not divide "
                    f"into {new}. Its last axis and its offset must be multiples of "
                    f"{new.itemsize} bytes."
                )
            shape = (*shape[:-1], row // new.itemsize)
        return Buffer(self._runtime, self._storage, shape, new, self._lo, self._hi)

    def reshape(self, shape: checks.Shape, *more: SupportsIndex) -> Buffer[S]:
        """The same elements in another shape. One length may be -1."""
        self._check_live("reshape")
        stand_in: Any = np.broadcast_to(np.uint8(0), (self.size,))
        try:
            new = stand_in.reshape(shape, *more).shape
        except (TypeError, ValueError) as error:
            raise type(error)(f"reshape: the shape does not fit {self._shape}: {error}.") from None
        return Buffer(self._runtime, self._storage, new, self._dtype, self._lo, self._hi)

    def _check_live(self, what: str) -> None:
        if self._storage.released:
            self._refuse(what)


class _RangeError(IndexError, ValueError):
    """Misuse is a ValueError, and Python's iteration protocol needs an IndexError."""


def _row(index: Any, length: int, last: int) -> int:
    try:
        row = operator.index(index)
    except TypeError:
        raise TypeError(
            f"A buffer is indexed by one int or slice for each axis, not by {index!r}."
        ) from None
    if not -length <= row <= last:
        raise _RangeError(
            f"Row {row} is out of range for a buffer of {length} rows. "
            "Clip it with min(index, len(buffer))."
        )
    return row + length if row < 0 else row


class Image(Data[S]):
    """Pixels for `image2d_t` and `image3d_t` parameters. It moves between devices like a buffer.

    Its shape is `(height, width)` or `(depth, height, width)`, followed by the number of
    channels if that is 2 or 4. Make one with `rt.image` or `rt.empty_image`.
    """

    __slots__ = ()

    @property
    def channels(self) -> int:
        """1, 2 or 4."""
        assert self._storage.image is not None
        return len(self._storage.image.order)
