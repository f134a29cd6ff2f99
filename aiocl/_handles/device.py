"""A device, and the enqueues that name one."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from aiocl._driver import discovery
from aiocl._engine.commands import Copy, Fill
from aiocl._engine.foreign import ArrayArgument, Call
from aiocl._engine.node import Node, Use
from aiocl._engine.shortcuts import write_at_once
from aiocl._engine.transfers import Write
from aiocl._engine.unit import Unit
from aiocl._handles import checks
from aiocl._handles.access import Access, add_use, check_usable
from aiocl._handles.buffer import Buffer, Data, Image
from aiocl._handles.op import Op, WaitFor, prerequisites
from aiocl._plan.ranges import READ, READ_WRITE, WRITE

if TYPE_CHECKING:
    import pyopencl

    from aiocl._handles.runtime import Runtime

T = TypeVar("T")

Devices: TypeAlias = "Device | Iterable[Device] | str | None"

_PATTERN_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)  # What an OpenCL fill takes.


class Device:
    """One of `rt.devices`. Every enqueue returns an `Op` at once.

    Each takes `wait_for`: Ops, or pyopencl events of any context, that must succeed first.
    Dependencies through buffers and host arrays need no mention.
    """

    __slots__ = ("__weakref__", "_runtime", "_unit")

    def __init__(self, runtime: Runtime, unit: Unit) -> None:
        self._runtime = runtime
        self._unit = unit
        unit.handle = weakref.ref(self)

    @property
    def name(self) -> str:
        """The driver's name for it. Sub-devices and twin cards share one."""
        return self._unit.name

    @property
    def kind(self) -> str:
        """`"gpu"`, `"cpu"` or `"accelerator"`."""
        return self._unit.kind

    @property
    def index(self) -> int:
        """Its position in `rt.devices`."""
        return self._unit.index

    @property
    def lost(self) -> bool:
        """Whether it has stopped working. It never comes back."""
        return self._unit.lost

    @property
    def cl(self) -> pyopencl.Device:
        """The pyopencl device."""
        return self._unit.hardware

    @property
    def context(self) -> pyopencl.Context:
        """The pyopencl context that its buffers live in."""
        if self._unit.engine.closing:
            self._unit.engine.refuse()
        return self._unit.site.context

    @property
    def runtime(self) -> Runtime:
        """The runtime that it belongs to."""
        return self._runtime

    def write(self, buffer: Data, array: NDArray[Any], *, wait_for: WaitFor = None) -> Op[None]:
        """Copy `array` into `buffer` on this device. The array is lent until the Op is done."""
        unit = self._unit
        unit.engine.admit()
        if not (
            type(buffer) is Buffer
            and type(array) is np.ndarray
            and array.dtype is buffer._whole_dtype
            and array.shape == buffer._shape
            and buffer._storage.whole
            and unit in buffer._storage.blocks
        ):
            check_usable("write", "buffer", buffer, unit)
            if isinstance(array, Data):
                raise TypeError("write: array is not on the host. Use device.copy(dst, src).")
            array = checks.matching_array("write: array", array, buffer._shape, buffer._dtype)
        elif wait_for is None and (node := write_at_once(unit, buffer._storage, array)):
            return Op(self._runtime, node)
        if not array.size:
            return self._enqueue(Node("write", unit), wait_for)
        use = buffer._storage, buffer._lo, buffer._hi, WRITE
        return self._enqueue(Write(unit, use, array), wait_for)

    def fill(self, buffer: Data, value: Any, *, wait_for: WaitFor = None) -> Op[None]:
        """Set every element of `buffer` to `value`."""
        unit = self._unit
        unit.engine.admit()
        check_usable("fill", "buffer", buffer, unit)
        element = _element(value, buffer._dtype)
        use = buffer._storage, buffer._lo, buffer._hi, WRITE
        pattern = element.tobytes()
        node: Node
        if not buffer.nbytes:
            node = Node("fill", unit)
        elif len(set(pattern)) == 1 or (
            len(pattern) in _PATTERN_SIZES and not use[1] % len(pattern)
        ):
            node = Fill(unit, use, pattern)
        else:
            node = Write(unit, use, np.broadcast_to(element, buffer._shape))
            node.name = "fill"
        return self._enqueue(node, wait_for)

    def copy(self, dst: Data, src: Data, *, wait_for: WaitFor = None) -> Op[None]:
        """Copy `src` to `dst` on this device. They must agree in shape and element type."""
        unit = self._unit
        unit.engine.admit()
        check_usable("copy", "dst", dst, unit)
        check_usable("copy", "src", src, unit)
        if dst._shape != src._shape:
            raise ValueError(
                f"copy: dst has the shape {dst._shape}, but src has {src._shape}. "
                "Reshape or slice one of them."
            )
        if dst._dtype != src._dtype:
            raise TypeError(
                f"copy: dst holds {dst._dtype}, but src holds {src._dtype}. "
                "Convert with a kernel, or reinterpret with .view()."
            )
        uses: list[Use] = []
        add_use("copy", uses, src, READ)
        add_use("copy", uses, dst, WRITE)
        if len(uses) == 2:
            return self._enqueue(Copy(unit, uses), wait_for)
        return self._enqueue(Node("copy", unit, [(*use[:3], READ) for use in uses]), wait_for)

    def prefetch(self, buffer: Data, *, wait_for: WaitFor = None) -> Op[None]:
        """Bring `buffer` here ahead of need. It stays valid wherever else it is."""
        unit = self._unit
        unit.engine.admit()
        check_usable("prefetch", "buffer", buffer, unit)
        uses: list[Use] = []
        add_use("prefetch", uses, buffer, READ)
        return self._enqueue(Node("prefetch", unit, uses), wait_for)

    def call(self, fn: Callable[..., T], /, *args: Any, wait_for: WaitFor = None) -> Op[T]:
        """Run `fn(queue, *args)` in its turn, to bring pyopencl code into the graph.

        Each Buffer among `args` becomes a `pyopencl.array.Array` with offset zero, valid only
        during the call. A bare one counts as read and written; `In` and `Out` say otherwise.

        `fn` runs in a helper thread and always gets the same queue. It may compile or block,
        and must not call aiocl. The Op is done when all that `fn` enqueued is, and its result
        is `fn`'s.
        """
        unit = self._unit
        unit.engine.admit()
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise TypeError(f"call: fn must be a plain function fn(queue, *args), not {fn!r}.")
        uses: list[Use] = []
        passed = []
        for position, arg in enumerate(args, 1):
            data, mode = (arg._data, arg._mode) if isinstance(arg, Access) else (arg, READ_WRITE)
            if isinstance(data, Image):
                raise TypeError(f"call: argument {position} is an Image. Copy it to a Buffer.")
            if isinstance(data, Data):
                check_usable("call", f"argument {position}", data, unit)
                data = ArrayArgument(add_use("call", uses, data, mode), data._shape, data._dtype)
            passed.append(data)
        result: list[T] = []
        op: Op[Any] = self._enqueue(Call(unit, uses, fn, passed, result), wait_for)
        op._result = result
        return op

    def _matches(self, selector: str) -> bool:
        return discovery.matches(self._unit.hardware, self.index, selector)

    def _enqueue(self, node: Node, wait_for: WaitFor) -> Op[None]:
        engine = self._unit.engine
        after = () if wait_for is None else prerequisites(node.name, wait_for, engine)
        engine.planner.enqueue(node, after)
        return Op(self._runtime, node)

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(self, "Pass its name instead.")

    def __repr__(self) -> str:
        return f"<Device {self.index}: {self.name} ({self.kind}{', lost' if self.lost else ''})>"


def _element(value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    """One element, refusing what a kernel's scalar parameter would."""
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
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
