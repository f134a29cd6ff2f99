"""Calling a kernel that was made from an expression. Its buffers give the sizes."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, overload

import numpy as np

from aiocl._api import checks
from aiocl._api.access import Access, In, check_usable
from aiocl._api.buffer import Buffer, NeedsPacking, Strided
from aiocl._api.data import S
from aiocl._api.device import Device
from aiocl._api.launcher import Launcher
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._api.program import Kernel, Program
from aiocl._build.preprocess import code_of
from aiocl._build.signatures import COMPLEX
from aiocl._commands.transfers import Read
from aiocl._commands.work import device_of
from aiocl._core.node import READ, WRITE, Command
from aiocl._core.storage import Storage
from aiocl._driver import packing
from aiocl._features.expressions import generation
from aiocl._features.expressions.generation import EACH, FINAL, LOOPING, SPREADING, Expression
from aiocl._features.placing.candidates import Auto, Candidates

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime

Launching = tuple[Launcher | Candidates, tuple[Any, Any, None, tuple[Any, ...]]]
Span: TypeAlias = "slice | range | None"

GROUP = 256  # One local size for all lengths, since PoCL compiles anew for each.
_LOCAL_MEMORY = 16 << 10  # For a group's values. Every device has this much to spare.
_MOST_GROUPS = 1024  # About what a large GPU runs at once.
_FOR_ONE_GROUP = 64  # Elements for each work-item, up to which a second launch would not pay.
_FOR_EACH_ITEM = 16
_MOST_ITEMS = 1 << 30  # From 2**31 on, AMD's driver refuses a launch or older ones miscount it.


class _Generated:
    """What the two have in common: finding a call's length, and describing its launch."""

    def __init__(
        self, runtime: Runtime, name: str, kernels: dict[str, Kernel], code: Expression, group: int
    ) -> None:
        self._runtime = runtime
        self._name = name
        self._code = code
        self._kernels = {each: kernel._called(name) for each, kernel in kernels.items()}
        self._group = group
        self._reaches = reaches = code.reaches(code_of(kernels[EACH]._build.source))
        self._pointers = list(reaches)
        # Those that give the length. The others are tables.
        self._sizing = {at for at, reach in reaches.items() if reach.own} or set(reaches)
        # Pairs that must not be one buffer: a work-item could read what another is writing.
        self._rivals = [
            (at, other)
            for at, other in itertools.combinations(reaches, 2)
            if (reaches[at].others or reaches[other].others)
            and (reaches[at].written or reaches[other].written)
        ]
        self._racing = next((at for at, reach in reaches.items() if reach.races), None)
        signature = kernels[EACH]._signature()
        # Any other vector may be made of plain numbers, but here that would be a wrong sum.
        self._dtypes = {
            at: np.dtype(COMPLEX[signature[at].element])
            for at in self._pointers
            if signature[at].element in COMPLEX
        }
        self._facts: dict[object, tuple[int, list[int | None]]] = {}

    @property
    def name(self) -> str:
        """As errors and traces show it."""
        return self._name

    def _facts_for(self, device: Device | Auto) -> tuple[int, list[int | None]]:
        """The local size, and the size of what each argument points to."""
        try:
            return self._facts[device]
        except (KeyError, TypeError):
            pass
        most = min(self._group, *(each.work_group_size(device) for each in self._kernels.values()))
        sizes = [parameter.element_size for parameter in self._kernels[EACH]._signature(device)]
        self._facts[device] = 1 << (most.bit_length() - 1), sizes
        return self._facts[device]

    def _measure(
        self, args: tuple[Any, ...], sizes: list[int | None], counts: dict[int, int] | None = None
    ) -> tuple[int, int]:
        """The length, and a bit for each buffer of one element that stands for all of it.

        With `counts`, it only checks the types, and notes the length of each buffer there.
        """
        arguments = self._code.arguments
        if len(args) != len(arguments):
            raise TypeError(
                f"{self._name} takes {len(arguments)} argument(s) after the device "
                f"({', '.join(argument.name for argument in arguments)}), but got {len(args)}."
            )
        length, longest, spread, stray, empty = 1, 0, 0, None, None
        for at in self._pointers:
            data = args[at]
            if type(data) is not Buffer:
                data = _buffer_of(data)
                if type(data) is Strided:
                    raise NeedsPacking
                if type(data) is not Buffer:
                    raise TypeError(
                        f"{self._label(at)} must be a Buffer, not {type(data).__name__}. "
                        f"{checks.way_to_a_buffer(data)}"
                    )
            if at in self._dtypes and data._dtype != self._dtypes[at]:
                self._check_dtype(at, data._dtype)
            size, nbytes = sizes[at] or data._dtype.itemsize, data._hi - data._lo
            if data._dtype.itemsize > size or nbytes % size:
                raise TypeError(
                    f'{self._label(at)} is "{arguments[at].declaration}", with elements of {size} '
                    f"byte(s), but the buffer holds {data.size:,} of {data.dtype}."
                )
            count = nbytes // size
            if counts is not None:
                counts[at] = count
            elif count == 1:
                reach = self._reaches[at]
                spread |= reach.own << at
                stray = at if reach.past_first else stray
            elif at not in self._sizing:
                empty = empty if count or not self._reaches[at].others else at
            elif length == 1:
                length, longest = count, at
            elif count != length:
                raise ValueError(
                    f"{self._label(at)} has {count:,} elements, but {arguments[longest].name} has "
                    f"{length:,}. The buffers that are indexed with [i], or else all, must have "
                    "the same number, or one."
                )
        if empty is not None and length:
            raise ValueError(
                f"{self._label(empty)} is a table with no elements. Pass a longer one."
            )
        if length < 2:
            if not self._pointers and counts is None:
                raise ValueError(f"{self._name}: no buffer gives the length. Pass range=.")
            return length, 0
        if stray is not None:
            name = arguments[stray].name
            raise ValueError(
                f"{self._label(stray)} has one element where others have {length:,}, and the "
                f"code may reach past it. Write only {name}[0] or {name}[i], or pass a longer one."
            )
        if self._racing is not None:
            self._refuse_race(self._racing)
        if self._rivals:
            self._check_rivals(args)
        return length, spread

    def _measure_span(
        self, args: tuple[Any, ...], sizes: list[int | None], span: Span, part: Span
    ) -> tuple[range, int]:
        """`_measure`, for a call that names its indices. The buffers may differ in length."""
        counts: dict[int, int] = {}
        self._measure(args, sizes, counts)
        indices, spread = self._indices(span, part, counts), 0
        ends = (indices[0], indices[-1]) if indices else ()
        for at, count in counts.items():
            reach = self._reaches[at]
            if ends and reach.own and count == 1 < max(ends) + 1 and not reach.past_first:
                spread |= 1 << at
            elif ends and (
                not 0 <= min(ends) <= max(ends) < count if reach.own else reach.others and not count
            ):
                raise ValueError(
                    f"{self._label(at)} has {count:,} elements, but i goes from {ends[0]:,} to "
                    f"{ends[1]:,}."
                )
        if len(indices) > 1:
            # With a step, the elements that are written may lie between those that are read.
            if self._racing is not None and abs(indices.step) == 1:
                self._refuse_race(self._racing)
            self._check_rivals(args)
        return indices, spread

    def _indices(self, span: Span, part: Span, counts: dict[int, int]) -> range:
        """As in pyopencl, a slice is of the first buffer."""
        given = span if part is None else part
        if not isinstance(given, slice | range if part is None else slice) or None not in (
            span,
            part,
        ):
            raise TypeError(f"{self._name}: pass one slice object, as either range= or slice=.")
        if part is not None and counts:
            first = min(self._sizing)
            return range(counts[first])[slice(part.start, part.stop, part.step)]
        if part is not None or given.stop is None:
            raise ValueError(f"{self._name}: nothing gives the end. Pass range=slice(start, stop).")
        indices = range(given.start or 0, given.stop, 1 if given.step is None else given.step)
        if max(abs(indices.start), abs(indices.stop), abs(indices.step)) >= 1 << 62:
            raise ValueError(f"{self._name}: the numbers in range= must be below 2**62.")
        return indices

    def _refuse_race(self, at: int) -> NoReturn:
        raise ValueError(
            f"{self._label(at)} is written at [i] and also used elsewhere, so the result would "
            "depend on the order of the elements. Read from a second argument, and pass a copy "
            "for that."
        )

    def _check_rivals(self, args: tuple[Any, ...]) -> None:
        for at, other in self._rivals:
            if _buffer_of(args[at])._storage is _buffer_of(args[other])._storage:
                self._check_apart(at, other, args)

    def _check_dtype(self, at: int, given: np.dtype[Any]) -> None:
        meant = self._dtypes[at]
        if meant.kind == "c" or given.kind in "iuf":
            raise TypeError(
                f'{self._label(at)} is "{self._code.arguments[at].declaration}", but the buffer '
                f'holds {given}. Make it with dtype="{meant}", or use .view().'
            )

    def _check_apart(self, at: int, other: int, args: tuple[Any, ...]) -> None:
        pair = {at: args[at], other: args[other]}
        may_write = (self._reaches[k].written and not isinstance(pair[k], In) for k in pair)
        if _overlaps(_buffer_of(args[at]), (args[other],)) and any(may_write):
            raise ValueError(
                f"{self._label(at)} and {self._code.arguments[other].name} overlap. One is "
                "written, and one is used elsewhere than at [i], so the result would depend on "
                "the order of the elements. Pass a copy for the one that is read."
            )

    def _call(
        self,
        device: Device | Auto,
        groups: int,
        group: int,
        args: tuple[Any, ...],
        spread: int,
        indices: range | None,
        last: tuple[Any, ...] = (),
    ) -> Launching:
        """Who launches it, and with what. `args` end with the length."""
        kernel, items = EACH, groups * group
        if spread or indices is not None:
            self._check_spread(device, args, spread)
            kernel = SPREADING
        if items > _MOST_ITEMS:
            kernel, items = LOOPING, _MOST_ITEMS
        if kernel is not EACH:
            args = *args, spread, *((0, 1) if indices is None else (indices.start, indices.step))
        launcher = self._kernels[kernel]._launcher_for(device)
        return launcher, (_size(items), _size(group), None, args + last)

    def _check_spread(self, device: Device | Auto, args: tuple[Any, ...], spread: int) -> None:
        signature = self._kernels[EACH]._signature(device)
        for at in self._pointers:
            given = args[at]
            written = (
                given._mode & WRITE if isinstance(given, Access) else not signature[at].read_only
            )
            if spread >> at & 1 and written:
                raise ValueError(
                    f"{self._label(at)} has one element, which stands for all {args[-1]:,}, but "
                    "it counts as written. If it is only read, add const, or use aiocl.In()."
                )

    def _label(self, at: int) -> str:
        return f"{self._name}: argument {at + 1} ({self._code.arguments[at].name})"

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(self, "Make it where it runs, with `device.runtime`.")

    def __repr__(self) -> str:
        names = ", ".join(argument.name for argument in self._code.arguments)
        return f"<{type(self).__name__} {self._name}({names})>"


@functools.lru_cache(maxsize=64)
def _size(items: int) -> tuple[int]:
    """The same object each time, which a launcher does not check again."""
    return (items,)


class ElementwiseKernel(_Generated):
    """The result of `rt.elementwise`."""

    def __call__(
        self,
        device: Device | Auto,
        *args: Any,
        range: Span = None,
        slice: Span = None,
        wait_for: WaitFor = None,
    ) -> Op[None]:
        """Run the operation for each element, on `device` or `rt.auto`.

        The buffers that it indexes with `[i]` have the same number of elements, or else one. The
        others are tables, of any length. `const` pointers count as read, and others as read and
        written; `In` and `Out` say otherwise.

        With `range`, a slice object gives the values of `i` instead. `slice` does so too, but is
        clipped to the first of those buffers, and counts negative numbers from its end.
        """
        runtime = self._runtime
        after = () if wait_for is None else prerequisites(self._name, wait_for, runtime)
        try:
            launcher, call = self._prepare(device, range, slice, args)
        except NeedsPacking:
            pass
        else:
            node = None if after else launcher.recall(*call)
            return Op(runtime, node or launcher.launch(*call, after))
        describe = functools.partial(self._describe, device, range, slice)
        return Op(runtime, runtime._views.through_copies(args, describe, after))

    def _prepare(
        self, device: Device | Auto, span: Span, part: Span, args: tuple[Any, ...]
    ) -> Launching:
        group, sizes = self._facts_for(device)
        if span is None and part is None:
            indices, (length, spread) = None, self._measure(args, sizes)
        else:
            indices, spread = self._measure_span(args, sizes, span, part)
            length = len(indices)
        return self._call(device, -(-length // group), group, (*args, length), spread, indices)

    def _describe(
        self, device: Device | Auto, span: Span, part: Span, args: tuple[Any, ...]
    ) -> Command:
        launcher, call = self._prepare(device, span, part, args)
        return launcher.describe(*call)


class ReductionKernel(_Generated, Generic[S]):
    """The result of `rt.reduction`."""

    def __init__(
        self,
        runtime: Runtime,
        name: str,
        program: Program,
        code: Expression,
        dtype: np.dtype[Any],
        takes_dtype: bool,
        shared: list[generation.Argument],
    ) -> None:
        """With `takes_dtype`, the user has declared no argument, and so chosen no signedness.

        The final kernel takes the `shared` arguments too.
        """
        kernels = {k: program[k].declare(aiocl_out="out") for k in (EACH, SPREADING, FINAL)}
        super().__init__(runtime, name, kernels, code, group_for(dtype))
        self._dtype = dtype
        if takes_dtype and dtype.kind in "iuf":
            self._dtypes[0] = dtype
        self._shared = [code.arguments.index(each) for each in shared]
        size = kernels[FINAL]._signature()[len(shared)].element_size
        if size not in (None, dtype.itemsize):
            raise TypeError(
                f"{name}: the dtype {dtype} has {dtype.itemsize} bytes, but its type in OpenCL C "
                f"has {size}. Make the dtype with align=True, and the struct's fields."
            )

    @overload
    def __call__(
        self,
        device: Device | Auto,
        *args: Any,
        out: None = None,
        range: Span = None,
        slice: Span = None,
        wait_for: WaitFor = None,
    ) -> Op[S]: ...

    @overload
    def __call__(
        self,
        device: Device | Auto,
        *args: Any,
        out: Buffer[S],
        range: Span = None,
        slice: Span = None,
        wait_for: WaitFor = None,
    ) -> Op[None]: ...

    def __call__(
        self,
        device: Device | Auto,
        *args: Any,
        out: Buffer[S] | None = None,
        range: Span = None,
        slice: Span = None,
        wait_for: WaitFor = None,
    ) -> Op[Any]:
        """Reduce the buffers on `device` or `rt.auto`. They are as for an elementwise kernel.

        The Op gives a NumPy scalar, or with `out` leaves the result in that buffer of one element.
        On one device, the same data gives the same bits each time.
        """
        runtime, planner = self._runtime, self._runtime._open_engine().planner
        if out is None:
            runtime._recorders.refuse(f"{self._name} without out=", "Pass a buffer of one element.")
        after = () if wait_for is None else prerequisites(self._name, wait_for, runtime)
        result = self._scratch(1) if out is None else self._checked_out(out)
        reading, scalar = [], None
        if out is None:
            array, flat = packing.empty((1,), self._dtype)
            use, scalar = (result._storage, 0, flat.size, READ), _Scalar([array])
            reading.append(Read("read", runtime._engine.host, use, array, flat))

        def describe(args: tuple[Any, ...]) -> list[Command]:
            return [*self._describe(device, range, slice, args, result), *reading]

        try:
            commands = describe(args)
        except NeedsPacking:
            commands = []
        if commands:
            node = planner.submit_all(commands, after, in_turn=True)
        else:
            node = runtime._views.through_copies(args, describe, after)
        node.name = self._name
        return Op(runtime, node, scalar)

    def _describe(
        self, device: Device | Auto, span: Span, part: Span, args: tuple[Any, ...], result: Buffer
    ) -> list[Command]:
        group, sizes = self._facts_for(device)
        if span is None and part is None:
            indices, (length, spread) = None, self._measure(args, sizes)
        else:
            indices, spread = self._measure_span(args, sizes, span, part)
            length = len(indices)
        shared = [
            In(_buffer_of(args[at])) if at in self._reaches else args[at] for at in self._shared
        ]
        for at in self._shared:
            if at in self._reaches and not _buffer_of(args[at]).size:
                raise ValueError(
                    f"{self._label(at)} is a table with no elements. Pass a longer one."
                )
        groups = 1
        if length > _FOR_ONE_GROUP * group:
            groups = min(-(-length // (_FOR_EACH_ITEM * group)), _MOST_GROUPS)
        parts = self._scratch(groups) if groups > 1 or _overlaps(result, args) else result
        launcher, call = self._call(
            device, groups, group, (*args, length), spread, indices, (parts,)
        )
        commands = [launcher.describe(*call)]
        if parts is not result:
            chosen = self._runtime._devices[device_of(commands[0]).index]
            final, size = self._kernels[FINAL]._launcher_for(chosen), _size(group)
            commands.append(final.describe(size, size, None, (*shared, parts, groups, result)))
        return commands

    def _scratch(self, count: int) -> Buffer[Any]:
        storage = Storage(self._runtime._engine.planner, count * self._dtype.itemsize)
        return Buffer(self._runtime, storage, (count,), self._dtype, 0, storage.nbytes)

    def _checked_out(self, out: object) -> Buffer[Any]:
        if not isinstance(out, Buffer):
            raise TypeError(f"{self._name}: out must be a Buffer, not {type(out).__name__}.")
        engine = self._runtime._engine
        check_usable(self._name, "out", out, engine.devices[0], engine.planner)
        if out._dtype != self._dtype:
            raise TypeError(
                f"{self._name}: out holds {out.dtype}, but the result is {self._dtype}."
            )
        if out._hi - out._lo != self._dtype.itemsize:
            raise ValueError(f"{self._name}: out must have one element, but has {out.size:,}.")
        return out


def group_for(dtype: np.dtype[Any]) -> int:
    return max(min(GROUP, _LOCAL_MEMORY // dtype.itemsize), 1)


def _buffer_of(arg: Any) -> Any:
    return arg._data if isinstance(arg, Access) else arg


def _overlaps(out: Buffer, args: tuple[Any, ...]) -> bool:
    for data in map(_buffer_of, args):
        same = type(data) is Buffer and data._storage is out._storage
        if same and data._lo < out._hi and out._lo < data._hi:
            return True
    return False


class _Scalar(list[Any]):
    """As an Op's result: the element of the array that a read has filled."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(index)[0]
