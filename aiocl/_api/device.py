"""A device, and the enqueues that name one."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aiocl._api import checks, making
from aiocl._api.access import Access, add_use, check_usable
from aiocl._api.buffer import Buffer, Strided
from aiocl._api.data import Data
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._api.scope import ScopeManager
from aiocl._commands.compute import Copy, Fill, Idle, Prefetch
from aiocl._commands.device_state import DeviceState
from aiocl._commands.foreign import ArrayArgument, Call
from aiocl._commands.transfers import Write
from aiocl._core.node import READ, READ_WRITE, WRITE, Command, Use
from aiocl._driver import discovery, packing

if TYPE_CHECKING:
    import pyopencl

    from aiocl._api.runtime import Runtime

T = TypeVar("T")

Devices: TypeAlias = "Device | Iterable[Device] | str | None"

_PATTERN_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)  # What an OpenCL fill takes.


class Device:
    """One of `rt.devices`. Every enqueue returns an `Op` at once.

    Each takes `wait_for`: Ops, or pyopencl events of any context, that must succeed first.
    Dependencies through buffers and host arrays need no mention.
    """

    __slots__ = ("__weakref__", "_planner", "_riders", "_runtime", "_state")

    def __init__(self, runtime: Runtime, state: DeviceState) -> None:
        self._runtime = runtime
        self._planner = runtime._engine.planner
        self._riders = runtime._engine.riders[state.compute]
        self._state = state
        state.handle = weakref.ref(self)

    @property
    def name(self) -> str:
        """The driver's name for it. Sub-devices and twin cards share one."""
        return self._state.name

    @property
    def kind(self) -> str:
        """`"gpu"`, `"cpu"` or `"accelerator"`."""
        return self._state.kind

    @property
    def index(self) -> int:
        """Its position in `rt.devices`."""
        return self._state.index

    @property
    def lost(self) -> bool:
        """Whether it has stopped working. It never comes back."""
        return self._state.lost

    @property
    def cl(self) -> pyopencl.Device:
        """The pyopencl device."""
        return self._state.hardware

    @property
    def context(self) -> pyopencl.Context:
        """The pyopencl context that its buffers live in."""
        admission = self._runtime._engine.admission
        if admission.closing:
            admission.refuse()
        return self._state.context.raw

    @property
    def runtime(self) -> Runtime:
        """The runtime that it belongs to."""
        return self._runtime

    def write(self, buffer: Data, array: ArrayLike, *, wait_for: WaitFor = None) -> Op[None]:
        """Copy `array` into `buffer` on this device. The array is lent until the Op is done.

        It may be anything that `rt.array` takes, of the buffer's shape and dtype. What is not in
        memory yet, such as an h5py dataset, is read during the call.
        """
        if (
            type(buffer) is Buffer
            and type(array) is np.ndarray
            and array.dtype is buffer._whole
            and array.shape == buffer._shape
            and wait_for is None
            and (flat := packing.as_bytes(array)) is not None
            and (node := self._riders.write(buffer._storage, flat)) is not None
        ):
            return Op(self._runtime, node)
        self._check("write", "buffer", buffer)
        if isinstance(array, Data):
            raise TypeError("write: array is not on the host. Use device.copy(dst, src).")
        if type(array) is not np.ndarray:
            making.is_settled_dataset(self._runtime, array)
        host = checks.host_array("write", array)
        if type(array) in (list, tuple, range, bool, int, float, complex):
            host = _converted(host, buffer._dtype)
        host = checks.matching_array("write: array", host, buffer._shape, buffer._dtype)
        return self._write("write", buffer, host, wait_for)

    def _write(self, name: str, buffer: Data, array: NDArray[Any], wait_for: WaitFor) -> Op[None]:
        if not array.size:
            kind = Idle if name == "fill" else Command
            return self._enqueue(kind(name, self._state), wait_for)
        host, data = self._runtime._engine.host, packing.source_of(array)

        def writing(target: Data) -> Command:
            use = target._storage, target._lo, target._hi, WRITE
            return Write(name, host, self._state, use, data, array)

        if type(buffer) is Strided:
            return self._runtime._views.write(self._state, buffer, writing, wait_for)
        return self._enqueue(writing(buffer), wait_for)

    def fill(self, buffer: Data, value: Any, *, wait_for: WaitFor = None) -> Op[None]:
        """Set every element of `buffer` to `value`."""
        self._check("fill", "buffer", buffer)
        element = _element(value, buffer._dtype)
        if type(buffer) is Strided:
            source = making.from_host(self._runtime, element, True)
            return self._runtime._views.copy("fill", self._state, buffer, source, wait_for)
        use = buffer._storage, buffer._lo, buffer._hi, WRITE
        pattern = element.tobytes()
        if not buffer.nbytes or not (
            len(set(pattern)) == 1 or (len(pattern) in _PATTERN_SIZES and not use[1] % len(pattern))
        ):
            return self._write("fill", buffer, np.broadcast_to(element, buffer._shape), wait_for)
        return self._enqueue(Fill(self._state, use, pattern), wait_for)

    def copy(self, dst: Data, src: Data, *, wait_for: WaitFor = None) -> Op[None]:
        """Copy `src` to `dst` on this device. They must agree in shape and element type."""
        self._check("copy", "dst", dst)
        self._check("copy", "src", src)
        if dst._shape != src._shape:
            raise ValueError(
                f"copy: dst has the shape {dst._shape}, but src has {src._shape}. "
                "Reshape or slice one of them."
            )
        if dst._dtype != src._dtype:
            raise TypeError(
                f"copy: dst holds {dst._dtype}, but src holds {src._dtype}. "
                "Convert with .astype(), or reinterpret with .view()."
            )
        if type(dst) is Strided or type(src) is Strided:
            return self._runtime._views.copy("copy", self._state, dst, src, wait_for)
        uses: list[Use] = []
        add_use("copy", uses, src, READ)
        add_use("copy", uses, dst, WRITE)
        if len(uses) == 2:
            return self._enqueue(Copy("copy", self._state, uses), wait_for)
        uses = [(*use[:3], READ) for use in uses]
        return self._enqueue(Idle("copy", self._state, uses), wait_for)

    def prefetch(self, buffer: Data, *, wait_for: WaitFor = None) -> Op[None]:
        """Bring `buffer` here ahead of need, if it can fit. It stays valid wherever else it is."""
        self._check("prefetch", "buffer", buffer)
        uses: list[Use] = []
        add_use("prefetch", uses, buffer, READ)
        return self._enqueue(Prefetch("prefetch", self._state, uses), wait_for)

    def call(
        self, fn: Callable[..., T], /, *args: Any, wait_for: WaitFor = None, **kwargs: Any
    ) -> Op[T]:
        """Run `fn(queue, *args, **kwargs)` in its turn, to bring pyopencl code into the graph.

        Each Buffer among the arguments becomes a `pyopencl.array.Array` with offset zero, valid
        only during the call. A bare one counts as read and written; `In` and `Out` say otherwise.

        `fn` runs in a helper thread and always gets the same queue. It may compile or block,
        and must not call aiocl. The Op is done when all that `fn` enqueued is, and its result
        is `fn`'s. In a recording, `fn` is called in each round of a replay.
        """
        if not callable(fn) or _is_async(fn):
            raise TypeError(f"call: fn must be a plain function fn(queue, *args), not {fn!r}.")
        result: list[Any] = []
        values = *args, *kwargs.values()

        def describe(values: tuple[Any, ...]) -> Command:
            call = self._call_of(fn, values, list(kwargs))
            call.result = result
            return call

        after = prerequisites("call", wait_for, self._runtime)
        for value in values:
            if type(value._data if isinstance(value, Access) else value) is Strided:
                node = self._runtime._views.through_copies(values, describe, after)
                break
        else:
            node = self._planner.submit(describe(values), after)
        return Op(self._runtime, node, result)

    def _call_of(
        self, fn: Callable[..., Any], values: tuple[Any, ...], keywords: list[str]
    ) -> Call:
        uses: list[Use] = []
        passed = []
        positions = *range(1, len(values) - len(keywords) + 1), *keywords
        for position, arg in zip(positions, values, strict=True):
            data, mode = (arg._data, arg._mode) if isinstance(arg, Access) else (arg, READ_WRITE)
            if isinstance(data, Data):
                if type(data) is not Buffer:
                    raise TypeError(f"call: argument {position} is an Image. Copy it to a Buffer.")
                if data._storage.owner is not self._planner:
                    self._check("call", f"argument {position}", data)
                data = ArrayArgument(add_use("call", uses, data, mode), data._shape, data._dtype)
            passed.append(data)
        return Call(self._runtime._engine.callers[self._state], uses, fn, passed, keywords)

    def _matches(self, selector: str) -> bool:
        return discovery.matches(self._state.hardware, self.index, selector)

    def _memory_marks(self, watcher: object = None, stays: bool = False) -> tuple[int, int, int]:
        """Its limit, what is taken or claimed, and the most of that since this watcher's last look.
        One that `stays` must look again."""
        memory = self._state.memory
        with self._planner.lock:
            memory.collect()
            self._runtime._engine.pager.collect()
            now, peaks = memory.taken + memory.claimed, memory.peaks
            for each, peak in peaks.items():
                peaks[each] = max(peak, memory.peak)
            peak, memory.peak = max(peaks.pop(watcher, 0), now), now
            if stays:
                peaks[watcher] = now
        return memory.limit, now, peak

    def _job_scope(self, priority: int | None = None) -> ScopeManager:
        return ScopeManager(self._runtime._engine, priority, True)

    def _check(self, what: str, argument: str, data: object) -> None:
        self._runtime._engine.admission.check()
        check_usable(what, argument, data, self._state, self._planner)

    def _enqueue(self, command: Command, wait_for: WaitFor) -> Op[None]:
        after = () if wait_for is None else prerequisites(command.name, wait_for, self._runtime)
        return Op(self._runtime, self._planner.submit(command, after))

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(self, "Pass its name instead.")

    def __repr__(self) -> str:
        return f"<Device {self.index}: {self.name} ({self.kind}{', lost' if self.lost else ''})>"


def _is_async(fn: Any) -> bool:
    """`inspect` takes as long as a launch, above all for an object with `__call__`."""
    may_be = hasattr(fn, "__code__") or isinstance(fn, functools.partial)
    return may_be and inspect.iscoroutinefunction(fn)


def _converted(guess: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Python's numbers have no dtype, so they take the buffer's, unless they would lose meaning."""
    fitting = {"i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}
    if guess.size and guess.dtype.kind not in fitting.get(dtype.kind, ""):
        return guess
    with np.errstate(over="ignore"):
        array = guess.astype(dtype)
    if (array != guess if dtype.kind in "iu" else np.isinf(array) != np.isinf(guess)).any():
        raise ValueError(f"write: a number in the array does not fit {dtype}.")
    return array


def _element(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """One element, refusing what a kernel's scalar parameter would."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        checks.refuse_masked("fill: value", value)
        value = value.item()
    fitting = {"i": (int,), "u": (int,), "b": (int,), "f": (int, float), "c": (int, float, complex)}
    kinds: Any = fitting.get(dtype.kind, object)
    if not isinstance(value, kinds):
        raise TypeError(f"fill: value must be one number that fits {dtype}, not {value!r}.")
    element = np.zeros((), dtype)
    try:
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise OverflowError("it is out of range")
        with np.errstate(over="raise"):
            element[()] = value
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ValueError(f"fill: the value {value!r} does not fit {dtype}: {error}.") from None
    return element
