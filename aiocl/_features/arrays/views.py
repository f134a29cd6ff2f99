"""Strided views in the calls that need contiguous memory.

A view is packed into a new buffer, and unpacked from it, on the device that has its data. So only
its own elements travel. All the commands of a call are one Op.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from aiocl._api import indexing
from aiocl._api.access import Access
from aiocl._api.buffer import Buffer, Strided
from aiocl._api.data import Data
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._commands.device_state import DeviceState
from aiocl._commands.transfers import Read
from aiocl._commands.work import device_of
from aiocl._core.node import READ, WRITE, Command, Node, Use
from aiocl._core.planner import Prerequisites
from aiocl._driver import packing
from aiocl._features.arrays.arrays import Arrays
from aiocl._features.arrays.commands import Generated
from aiocl._features.arrays.plans import layout_of

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime


class Views:
    def __init__(self, runtime: Runtime, arrays: Arrays) -> None:
        self._runtime = runtime
        self._arrays = arrays

    def read(self, view: Strided, out: NDArray[Any] | None, wait_for: WaitFor) -> Op[Any]:
        self._arrays.check("read", [view])
        packed = self._arrays.like(view)
        host, use = self._runtime._engine.host, (packed._storage, 0, packed.nbytes, READ)
        if out is None:
            out, flat = packing.empty(view._shape, view._dtype)
            command: Command = Read("read", host, use, out, flat)
        else:
            command = view._reading_into(out, use)
        device = self._arrays.homes.choose("read", [view], False)
        first = self._arrays.copying(self._home(view, device), packed, view)
        return self._op("read", [*first, command], wait_for, [out])

    def write(
        self,
        device: DeviceState,
        view: Strided,
        writing: Callable[[Buffer], Command],
        wait_for: WaitFor,
    ) -> Op[None]:
        packed = self._arrays.like(view)
        unpacking = self._arrays.copying(self._home(view, device), view, packed)
        return self._op("write", [writing(packed), *unpacking], wait_for)

    def copy(
        self, what: str, device: DeviceState, target: Data, source: Data, wait_for: WaitFor
    ) -> Op[None]:
        arrays, commands = self._arrays, []
        first = self._home(source, device) if type(source) is Strided else device
        last = self._home(target, device) if type(target) is Strided else device
        if first is not last and type(source) is Strided:
            packed = arrays.like(source)
            commands, source = arrays.copying(first, packed, source), packed
        return self._op(what, commands + arrays.copying(last, target, source), wait_for)

    def through_copies(
        self,
        args: Sequence[Any],
        describe: Callable[[tuple[Any, ...]], Command | Sequence[Command]],
        after: Prerequisites,
    ) -> Node:
        """Enqueue what `describe` makes of the arguments, with strided ones packed."""
        arrays = self._arrays
        copies: dict[object, tuple[Strided, Buffer]] = {}

        def replaced(arg: Any) -> Any:
            if isinstance(arg, Access):
                return type(arg)(replaced(arg._data))
            if type(arg) is not Strided:
                return arg
            key = arg._storage, arg._where, arg._dtype
            return copies.setdefault(key, (arg, arrays.like(arg)))[1]

        described = describe(passed := tuple(map(replaced, args)))
        commands = [described] if isinstance(described, Command) else described
        name, devices = commands[0].name, {command.device for command in commands} - {None}
        arrays.check(name, [view for view, _ in copies.values()])
        uses = [use for command in commands for use in command.uses]
        before: list[Command] = []
        later: list[Command] = []
        written: list[Data] = []
        for view, packed in copies.values():
            modes = [mode for storage, _, _, mode in uses if storage is packed._storage]
            home = self._home(view, device_of(commands[0]))
            is_read, is_written = (any(mode & way for mode in modes) for way in (READ, WRITE))
            inward = arrays.copying(home, packed, view) if is_read else []
            outward = arrays.copying(home, view, packed) if is_written else []
            for first in (inward + outward)[:1]:
                assert isinstance(first, Generated)
                first.copied = view.nbytes
            before += inward
            later += outward
            written += [view] * is_written
        for data in (each._data if isinstance(each, Access) else each for each in passed):
            if type(data) is Buffer and any(_writes(use, data) for use in uses):
                written.append(data)
        _check_apart(name, written)
        node = self._submit(name, [*before, *commands, *later], after)
        node.device = devices.pop() if len(devices) == 1 else None
        return node

    def _home(self, view: Data, otherwise: DeviceState) -> DeviceState:
        homes = self._arrays.homes
        return homes.of_data([view], [otherwise, *self._runtime._engine.devices]) or otherwise

    def _op(
        self, name: str, commands: list[Command], wait_for: WaitFor, result: Any = None
    ) -> Op[Any]:
        node = self._submit(name, commands, prerequisites(name, wait_for, self._runtime))
        node.device = commands[-1].device
        return Op(self._runtime, node, result)

    def _submit(self, name: str, commands: list[Command], after: Prerequisites) -> Node:
        node = self._runtime._planner.submit_all(commands, after, in_turn=False)
        node.name = name
        return node


def _writes(use: Use, data: Data) -> bool:
    storage, lo, hi, mode = use
    return storage is data._storage and mode != READ and data._lo < hi and lo < data._hi


def _check_apart(what: str, written: list[Data]) -> None:
    for a, b in itertools.combinations(written, 2):
        if a._storage is b._storage and Strided in (type(a), type(b)):
            itemsizes = a._dtype.itemsize, b._dtype.itemsize
            if indexing.share_bytes(layout_of(a), layout_of(b), itemsizes):
                raise ValueError(
                    f"{what}: two arguments are overlapping but unequal views of one buffer, and "
                    "both count as written. Pass disjoint views, or use aiocl.In() for one."
                )
