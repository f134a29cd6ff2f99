"""The methods with which a `Runtime` makes buffers, images and kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, overload

import anyio
import anyio.lowlevel
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from aiocl._api import building, checks, making
from aiocl._api.buffer import Buffer, Image
from aiocl._api.building import StrPath
from aiocl._api.data import Data, S
from aiocl._api.device import Devices
from aiocl._api.program import Program
from aiocl._core.storage import ZEROS
from aiocl._driver import api
from aiocl._errors import OutOfMemoryError
from aiocl._features.expressions import building as expressions
from aiocl._features.expressions.building import Arguments
from aiocl._features.expressions.kernels import ElementwiseKernel, ReductionKernel
from aiocl._features.interop import Borrowing

if TYPE_CHECKING:
    import pyopencl
    import pyopencl.array

    from aiocl._api.runtime import Runtime


_WITHOUT_ZEROS = "Use rt.empty and device.fill."


class Factory:
    @property
    def _runtime(self) -> Runtime:
        return self  # type: ignore[return-value]

    @overload
    def empty(self, shape: checks.Shape, dtype: type[S] | np.dtype[S]) -> Buffer[S]: ...

    @overload
    def empty(self, shape: checks.Shape, dtype: DTypeLike) -> Buffer[Any]: ...

    def empty(self, shape: checks.Shape, dtype: DTypeLike) -> Buffer:
        """A buffer with no contents yet. It takes memory on a device at its first use there."""
        (runtime := self._runtime)._open_engine()
        return making.blank(runtime, "empty", shape, dtype, None)

    @overload
    def zeros(self, shape: checks.Shape, dtype: type[S] | np.dtype[S]) -> Buffer[S]: ...

    @overload
    def zeros(self, shape: checks.Shape, dtype: DTypeLike) -> Buffer[Any]: ...

    def zeros(self, shape: checks.Shape, dtype: DTypeLike) -> Buffer:
        """A buffer of zeros, filled in on whichever device needs it."""
        self._runtime._open_unrecorded("rt.zeros", _WITHOUT_ZEROS)
        return making.blank(self._runtime, "zeros", shape, dtype, ZEROS)

    @overload
    def empty_like(self, like: Data[S] | NDArray[S], dtype: None = None) -> Buffer[S]: ...

    @overload
    def empty_like(self, like: Data | NDArray[Any], dtype: type[S] | np.dtype[S]) -> Buffer[S]: ...

    @overload
    def empty_like(self, like: Data | NDArray[Any], dtype: DTypeLike) -> Buffer[Any]: ...

    def empty_like(self, like: Data | NDArray[Any], dtype: DTypeLike | None = None) -> Buffer:
        """`empty`, with the shape of a buffer or an array, and by default its dtype."""
        return self.empty(*making.layout_of("empty_like", like, dtype))

    @overload
    def zeros_like(self, like: Data[S] | NDArray[S], dtype: None = None) -> Buffer[S]: ...

    @overload
    def zeros_like(self, like: Data | NDArray[Any], dtype: type[S] | np.dtype[S]) -> Buffer[S]: ...

    @overload
    def zeros_like(self, like: Data | NDArray[Any], dtype: DTypeLike) -> Buffer[Any]: ...

    def zeros_like(self, like: Data | NDArray[Any], dtype: DTypeLike | None = None) -> Buffer:
        """`zeros`, with the shape of a buffer or an array, and by default its dtype."""
        self._runtime._open_unrecorded("rt.zeros_like", _WITHOUT_ZEROS)
        return self.zeros(*making.layout_of("zeros_like", like, dtype))

    @overload
    def array(self, host: NDArray[S], dtype: None = None, *, copy: bool = True) -> Buffer[S]: ...

    @overload
    def array(
        self, host: ArrayLike, dtype: type[S] | np.dtype[S], *, copy: bool = True
    ) -> Buffer[S]: ...

    @overload
    def array(
        self, host: ArrayLike, dtype: DTypeLike | None = None, *, copy: bool = True
    ) -> Buffer: ...

    def array(
        self, host: ArrayLike, dtype: DTypeLike | None = None, *, copy: bool = True
    ) -> Buffer:
        """A buffer with a snapshot of `host`, which goes to whichever device needs it.

        With a `dtype`, NumPy converts it first.

        With `copy=False` there is no snapshot: the array is lent for the buffer's life and
        must not be changed. The buffer may be written; the array never is. An h5py or zarr
        array is then read only as its rows are needed, in helper threads.
        """
        (runtime := self._runtime)._open_unrecorded("rt.array")
        if dtype is not None:
            return making.converted(runtime, host, dtype, copy)
        return making.from_host(runtime, host, copy)

    def image(self, array: ArrayLike, *, channels: int = 1, normalized: bool = False) -> Image:
        """An image with a snapshot of `array`, whose last axis is the channels if not 1.

        With `normalized=True`, kernels see 8-bit and 16-bit integers as floats up to 1.
        """
        self._runtime._open_unrecorded("rt.image")
        return making.image(self._runtime, array, channels, normalized)

    def empty_image(
        self, shape: checks.Shape, dtype: DTypeLike, *, channels: int = 1, normalized: bool = False
    ) -> Image:
        """An image with no contents yet.

        `shape` is `(height, width)` or `(depth, height, width)`, with or without the channel
        axis. A last length equal to `channels` is taken for that axis where it can be.
        """
        self._runtime._open_engine()
        return making.empty_image(self._runtime, shape, dtype, channels, normalized)

    def adopt(
        self,
        array: pyopencl.array.Array | pyopencl.Buffer,
        shape: checks.Shape | None = None,
        dtype: DTypeLike | None = None,
    ) -> Buffer:
        """Take over a pyopencl array of this runtime's context, after its pending events.

        Nothing is copied. From now on, reach the data only through the Buffer. A bare
        `pyopencl.Buffer` needs a `shape` and a `dtype`, and your work on it must have finished.
        """
        self._runtime._open_unrecorded("rt.adopt")
        return self._runtime._interop.adopt(array, shape, dtype)

    def borrow(self, *arrays: pyopencl.array.Array) -> Borrowing:
        """`adopt` for one block: `async with rt.borrow(a, b) as (x, y)`. It always gives a tuple.

        However the block is left, the arrays then have the current data, and the Buffers are
        released. In a thread that may block, use a plain `with`.
        """
        self._runtime._open_engine()
        return Borrowing(self._runtime, arrays)

    @overload
    async def pinned(self, shape: checks.Shape, dtype: type[S] | np.dtype[S]) -> NDArray[S]: ...

    @overload
    async def pinned(self, shape: checks.Shape, dtype: DTypeLike) -> NDArray[Any]: ...

    async def pinned(self, shape: checks.Shape, dtype: DTypeLike) -> NDArray[Any]:
        """An uninitialised NumPy array that transfers at full bus speed.

        It stays valid as long as it is referenced, even after the runtime has closed.
        """
        engine = self._runtime._home_engine()
        lengths, element = checks.shape_of("pinned: shape", shape), checks.dtype_of("pinned", dtype)
        nbytes = math.prod(lengths) * element.itemsize
        try:
            with engine.lock:
                memory = engine.pinned.reuse(nbytes)
            if memory is None:
                memory = await engine.offload(engine.builders, lambda: engine.pinned.make(nbytes))
            await anyio.lowlevel.checkpoint()
        except (api.Error, MemoryError, OverflowError) as error:
            message = f"pinned: could not get {nbytes:,} bytes of pinned memory: {error}"
            raise OutOfMemoryError(message, None, api.ALLOCATION_FAILURE) from None
        return memory.view(element).reshape(lengths)

    async def build(
        self,
        source: StrPath,
        *,
        options: str | Iterable[str] | None = (),
        defines: Mapping[str, object] | None = None,
        include_dirs: StrPath | Iterable[StrPath] = (),
        devices: Devices = None,
    ) -> Program:
        """Compile OpenCL C in a helper thread. Builds with equal contents are shared.

        Args:
            source: A `str` is source text, and a `Path` is a file.
            options: Compiler options, as pyopencl takes them: one string or a list.
            defines: Macros, by name. Values are written as C text.
            include_dirs: Where to look for headers, after the including file's folder.
            devices: Build for these only: some of `rt.devices`, `"gpu"`, `"cpu"` or part of a name.

        Raises:
            BuildError: It does not compile, or is past a limit on size or depth. The log has your
                file names and line numbers.
        """
        self._runtime._home_engine()
        states = [device._state for device in self._runtime._choose("build", devices)]
        return await building.build(self._runtime, states, source, options, defines, include_dirs)

    async def elementwise(
        self,
        arguments: Arguments,
        operation: str,
        name: str = "elementwise",
        options: str | Iterable[str] | None = (),
        *,
        preamble: str = "",
        loop_prep: str = "",
        after_loop: str = "",
        devices: Devices = None,
    ) -> ElementwiseKernel:
        """Build a kernel that runs `operation` for each index `i` below the length `n`.

        Args:
            arguments: As in C, such as `"float a, const float *x, float *y"`; or a list, which
                may have `pyopencl.tools.VectorArg` and `ScalarArg`.
            operation: Statements, such as `"y[i] += a * x[i]"`.
            name: For errors and traces.
            options: As for `build`.
            preamble: OpenCL C to put in front: functions, types, includes.
            loop_prep: Statements that come before `operation`.
            after_loop: Statements that come after it.
            devices: As for `build`.

        Raises:
            BuildError: It does not compile. The message shows your text.
        """
        build = functools.partial(self.build, options=options, devices=devices)
        words = arguments, operation, preamble, loop_prep, after_loop
        return await expressions.elementwise(self._runtime, build, name, *words)

    @overload
    async def reduction(
        self,
        dtype: type[S] | np.dtype[S],
        neutral: str,
        reduce_expr: str,
        map_expr: str | None = None,
        arguments: Arguments | None = None,
        name: str = "reduction",
        options: str | Iterable[str] | None = (),
        preamble: str = "",
        *,
        devices: Devices = None,
    ) -> ReductionKernel[S]: ...

    @overload
    async def reduction(
        self,
        dtype: DTypeLike | None = None,
        neutral: str | None = None,
        reduce_expr: str | None = None,
        map_expr: str | None = None,
        arguments: Arguments | None = None,
        name: str = "reduction",
        options: str | Iterable[str] | None = (),
        preamble: str = "",
        *,
        dtype_out: DTypeLike | None = None,
        devices: Devices = None,
    ) -> ReductionKernel[Any]: ...

    async def reduction(
        self,
        dtype: DTypeLike | None = None,
        neutral: str | None = None,
        reduce_expr: str | None = None,
        map_expr: str | None = None,
        arguments: Arguments | None = None,
        name: str = "reduction",
        options: str | Iterable[str] | None = (),
        preamble: str = "",
        *,
        dtype_out: DTypeLike | None = None,
        devices: Devices = None,
    ) -> ReductionKernel:
        """Build a kernel that combines `map_expr` of each index `i` into one value.

        Args:
            dtype: Of the result, and of `a` and `b`.
            neutral: The result for no elements, such as `"0"`. Like `reduce_expr`, it may use the
                arguments.
            reduce_expr: Such as `"a + b"`. It must be associative and commutative.
            map_expr: Such as `"x[i] * y[i]"`. By default, the elements of the first buffer.
            arguments: As for `elementwise`. By default, one buffer of `dtype`, called `in`.
            name: For errors and traces.
            options: As for `build`.
            preamble: OpenCL C to put in front.
            dtype_out: pyopencl's name for `dtype`.
            devices: As for `build`.

        Raises:
            BuildError: It does not compile. The message shows your text.
        """
        build = functools.partial(self.build, options=options, devices=devices)
        if dtype is not None and dtype_out is not None:
            raise TypeError("reduction: dtype_out is another name for dtype. Pass only one.")
        dtype = dtype_out if dtype is None else dtype
        words = neutral, reduce_expr, map_expr, arguments, preamble
        return await expressions.reduction(self._runtime, build, name, dtype, *words)
