"""Enqueueing elementwise functions and assignments.

1. One call is one Op of the planner, even if it takes several commands. So nothing comes between
   them, and a refusal leaves nothing enqueued.
2. An output may be one of the inputs, element for element. At any other overlap the result goes to
   a new buffer first, as in NumPy.
3. A host array is an operand as it was at the call, also in a recording.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from aiocl._api import checks, making
from aiocl._api.buffer import Buffer, Strided
from aiocl._api.data import Data
from aiocl._commands.compute import Copy, Idle
from aiocl._commands.device_state import DeviceState
from aiocl._core.node import GIVEN, READ, WRITE, Command
from aiocl._core.planner import refuse_buffer
from aiocl._core.storage import Storage
from aiocl._driver import arrays
from aiocl._features.arrays import elements, plans, sweeps
from aiocl._features.arrays.commands import Call, Generated, Program
from aiocl._features.arrays.elements import DType
from aiocl._features.arrays.functions import COMPARISONS
from aiocl._features.arrays.homes import Homes
from aiocl._features.arrays.plans import Plan, layout_of

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime

_MOST_PLANS = 1024
_NUMBERS = frozenset({bool, int, float, complex, *(np.dtype(c).type for c in "?bBhHiIlLqQefdFD")})
_ON_THE_HOST = np.ndarray, np.generic, numbers.Number, list, tuple, range, str, bytes, arrays.Array


class Arrays:
    def __init__(self, runtime: Runtime) -> None:
        self.homes = Homes(runtime)
        self.plans: dict[object, Any] = {}
        self._runtime = runtime
        self._engine = runtime._engine
        self._planner = runtime._planner
        self._programs: dict[tuple[DeviceState, str], Program] = {}

    def apply(
        self,
        name: str,
        operands: Sequence[Any],
        out: Any = None,
        dtype: DType | None = None,
        casting: str = "same_kind",
    ) -> Buffer:
        """One of `FUNCTIONS`. Returns NotImplemented if an operand is no array and no number."""
        key: list[object] = [name, dtype, casting]
        buffers, storages, values = [], [], []  # It lists the storages of whole buffers only.
        for each in operands:
            if type(each) is Buffer and each._whole is not None:
                key += each._whole, each._shape
                buffers.append(each)
                storages.append(each._storage)
            elif type(each) in _NUMBERS:
                key.append(type(each))
                values.append(each)
            elif isinstance(each, Buffer):
                key.append(form_of(each))
                buffers.append(each)
            else:
                return self._apply_to_others(name, operands, out, dtype, casting)
        if out is not None:
            key += "out", form_of(out)
        if (plan := self.plans.get(form := tuple(key))) is None:
            plan = self.keep(form, plans.for_function(name, operands, out, dtype, casting))
        if values:
            if name == "power":
                _check_exponent(operands[1], plan.dtype)
            try:
                values = [*map(operator.call, plan.packers, values)]
            except OverflowError:
                if name not in COMPARISONS or not buffers or buffers[0]._dtype.kind not in "iu":
                    raise
                return self._compare_beyond(name, operands, out)
        device = self.homes.only or self.homes.choose(name, buffers or [out], plan.needs_doubles)
        if out is None:
            storage = Storage(self._planner, plan.nbytes)
            result: Buffer = Buffer(self._runtime, storage, plan.shape, plan.dtype, 0, plan.nbytes)
        elif not _is_in_the_way(out, buffers):
            result = out
        else:
            between = self.like(out)
            plan = plans.for_function(name, operands, between, dtype, casting)
            first = self.commands(name, plan, device, [*buffers, between], values)
            self.submit(first + self.copying(device, out, between))
            return out  # type: ignore[no-any-return]
        call = plan.calls.get(device)
        if call and call.entry and len(storages) == len(buffers) and result._whole is not None:
            call.enqueue(self._planner, storages, result._storage, out is None, values)
        else:
            self.submit(self.commands(name, plan, device, [*buffers, result], values))
        return result

    def _apply_to_others(
        self, name: str, operands: Sequence[Any], out: Any, *options: Any
    ) -> Buffer:
        if not all(isinstance(each, (Buffer, *_ON_THE_HOST)) for each in operands):
            return NotImplemented  # type: ignore[no-any-return]
        converted = []
        for at, each in enumerate(operands):
            if not isinstance(each, Buffer) and type(each) not in _NUMBERS:
                each = checks.host_array(name, each)
                if not elements.is_number(each.dtype):
                    plans.refuse(f"{name} of {each.dtype}")
                if name == "power" and at:
                    _check_exponent(each.min(initial=0), np.result_type(*map(_type_of, operands)))
                is_number = not each.ndim and self._engine.buffers.writer_of(each) is GIVEN
                each = each[()] if is_number else making.from_host(self._runtime, each, True)
            converted.append(each)
        return self.apply(name, converted, out, *options)

    def _compare_beyond(self, name: str, operands: Sequence[Any], out: Any) -> Buffer:
        """With an int that the other side's type cannot hold, every element has the same answer."""
        (data,) = (each for each in operands if isinstance(each, Buffer))
        answer = getattr(np, name)(*(data._dtype.type(0) if x is data else x for x in operands))
        return self.apply("equal" if answer else "not_equal", (data, data), out)

    def astype(self, data: Buffer, dtype: DTypeLike, casting: Any, copy: bool) -> Buffer:
        element = checks.dtype_of("astype", dtype)
        if element == data._dtype and not copy:
            return data
        np.empty(0, data._dtype).astype(element, casting=casting)  # For its refusals.
        result = self.new(
            data._shape, element, checks.fitting("astype", data.size * element.itemsize)
        )
        self.assign(result, data)
        return result

    def assign(self, target: Buffer, value: Any) -> None:
        if not isinstance(value, Buffer):
            value = self._snapshot_for(target, value)
        if value is None:
            return
        while value.ndim > target.ndim and len(value) == 1:
            value = value[0]
        if value._shape != target._shape and not _broadcasts(value._shape, target._shape):
            raise ValueError(
                f"could not broadcast input array from shape {value._shape} into shape "
                f"{target._shape}"
            )
        if value._dtype != target._dtype:
            self.apply("astype", (value,), target)
        elif value._storage is not target._storage or value._layout() != target._layout():
            device = self.homes.choose("copy", [value, target], False)
            self.submit(self.copying(device, target, value))

    def _snapshot_for(self, target: Buffer, value: Any) -> Buffer | None:
        """None if it was one number, and a fill has served."""
        host = checks.host_array("assignment", value)
        writer = self._engine.buffers.writer_of(host)
        if host.dtype != target._dtype:
            # A tuple is one record.
            shape = np.array(value, target._dtype).shape if target._dtype.names else host.shape
            host = np.empty(shape, target._dtype)
            host[...] = value  # NumPy's own conversion, and its refusals.
        is_number = not host.ndim and writer is GIVEN and elements.is_number(host.dtype)
        if type(target) is Strided or not is_number:
            return making.written_by(writer, making.from_host(self._runtime, host, True))
        self._runtime._devices[self.homes.choose("fill", [target], False).index].fill(target, host)
        return None

    def assign_where(self, target: Buffer, mask: Buffer, value: Any) -> None:
        is_one = isinstance(value, Buffer) and value._dtype == target._dtype and value.size == 1
        if mask._dtype.kind != "b" or not (is_one or np.isscalar(value)):
            plans.refuse("An index that is a Buffer, apart from `x[mask] = number`,")
        if mask._shape != target._shape[: mask.ndim]:
            raise IndexError(
                f"The mask has the shape {mask._shape}, but the buffer {target._shape}."
            )
        if is_one:
            value = value.reshape(())
        else:
            element = np.empty((), target._dtype)
            element[...] = value
            value = element
        self.apply(
            "where", (mask[(..., *[None] * (target.ndim - mask.ndim))], value, target), target
        )

    # For the other parts of this feature.

    def new(self, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Buffer:
        return Buffer(self._runtime, Storage(self._planner, nbytes), shape, dtype, 0, nbytes)

    def like(self, data: Data) -> Buffer:
        return self.new(data._shape, data._dtype, data.nbytes)

    def keep(self, key: object, plan: Any) -> Any:
        if len(self.plans) >= _MOST_PLANS:
            self.plans = {}
        self.plans[key] = plan
        return plan

    def copying(self, device: DeviceState, target: Data, source: Data) -> list[Command]:
        """Between any two views of one element type, if the source broadcasts to the target."""
        if overlap(source, target):
            between = self.like(source)
            return self.copying(device, between, source) + self.copying(device, target, between)
        if Strided not in (type(target), type(source)) and 0 < source.nbytes == target.nbytes:
            uses = [
                (each._storage, each._lo, each._hi, mode)
                for each, mode in ((source, READ), (target, WRITE))
            ]
            self.check("copy", (source, target))
            return [Copy("copy", device, uses)]
        key = "copy", form_of(target), form_of(source)
        plan = self.plans.get(key) or self.keep(key, plans.for_copy(target, source))
        return self.commands("copy", plan, device, [source, target])

    def commands(
        self,
        name: str,
        plan: Plan,
        device: DeviceState,
        operands: Sequence[Data],
        values: Sequence[bytes] = (),
        kind: type[Generated] = Generated,
    ) -> list[Command]:
        """The last operand is the output."""
        storages, origins, sweep = [], [0, 0, 0, 0], plan.sweep
        for at, each in enumerate(operands):
            storages.append(each._storage)
            if each._storage.owner is not self._planner:
                self.check(name, operands)
            if each._whole is None:
                origins[at] = layout_of(each).origin // sweep.itemsizes[at]
        if not plan.nbytes:
            return [Idle(name, device)]
        call = plan.calls.get(device)
        if call is None or call.program.build.error is not None:
            call = plan.calls[device] = Call(name, self._program(device, plan.text), sweep)
        if sweep.items <= sweeps.NARROW // 2:
            return [kind(call, storages, tuple(origins), values)]
        pieces = sweep.pieces(tuple(origins), lambda piece: piece.items > sweeps.NARROW // 2)
        return [kind(Call(name, call.program, each), storages, at, values) for each, at in pieces]

    def submit(self, commands: list[Command]) -> None:
        if len(commands) == 1:
            self._planner.submit(commands[0])
        else:
            self._planner.submit_all(commands, (), in_turn=False)

    def check(self, what: str, operands: Sequence[Data]) -> None:
        self._engine.admission.check()
        for each in operands:
            if each._storage.owner is not self._planner:
                refuse_buffer(what, "a buffer", each._storage)

    def _program(self, device: DeviceState, text: str) -> Program:
        engine = self._engine
        engine.admission.check()
        with engine.lock:
            program = self._programs.get((device, text))
            if program is None or program.build.error is not None:
                program = self._programs[device, text] = Program(engine.builds, device, text)
            return program


def form_of(data: Data) -> object:
    """All that a plan depends on."""
    if type(data) is Strided:
        return data._dtype, data._shape, data._where.origin % 16, data._where.strides
    return data._dtype, data._shape, data._lo % 16


def overlap(a: Data, b: Data) -> bool:
    """Whether the ranges that enclose them do."""
    return a._storage is b._storage and max(a._lo, b._lo) < min(a._hi, b._hi)


def _is_in_the_way(out: Buffer, inputs: list[Buffer]) -> bool:
    """Rule 2."""
    for each in inputs:
        if each is out or not overlap(each, out):
            continue
        if (each._layout(), each._dtype.itemsize) != (out._layout(), out._dtype.itemsize):
            return True
    return False


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(length in (1, other) for length, other in pairs)


def _type_of(operand: Any) -> Any:
    if type(operand) in _NUMBERS:
        return operand
    return operand._dtype if isinstance(operand, Buffer) else np.asarray(operand).dtype


def _check_exponent(exponent: Any, result: DType) -> None:
    if result.kind == "i" and not isinstance(exponent, Buffer) and exponent < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
