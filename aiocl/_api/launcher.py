"""What is prepared once for launching one kernel on one device."""

from __future__ import annotations

import itertools
from typing import Any, NoReturn

from aiocl._api import checks
from aiocl._api.access import Access, add_use
from aiocl._api.buffer import Buffer, Data
from aiocl._api.parameters import DataConverter, LocalConverter, Target, converter_for
from aiocl._build.signatures import Parameter
from aiocl._commands.builds import Build
from aiocl._commands.compute import Launch, Size, Sizes, View
from aiocl._commands.kernels import Entry
from aiocl._core.node import Command, Node, Use
from aiocl._errors import warn_of_performance
from aiocl._memory.storage import Storage
from aiocl._runtime.planner import Planner, Prerequisites

_BOUNCES = 8
_next_call = itertools.count(1).__next__
_TOO_LARGE = 1 << 63


class Launcher:
    __slots__ = (
        "_build",
        "_converters",
        "_data",
        "_labels",
        "_last",
        "_locals",
        "_name",
        "_others",
        "_planner",
        "entry",
    )

    def __init__(
        self,
        name: str,
        build: Build,
        entry: Entry,
        signature: tuple[Parameter, ...],
        modes: dict[str, int],
        planner: Planner,
    ) -> None:
        target = Target(name, entry.device, planner)
        self._build = build
        self.entry = entry
        self._planner = planner
        self._converters = [
            converter_for(target, position, parameter, modes.get(parameter.name))
            for position, parameter in enumerate(signature)
        ]
        self._data = [
            (c.position, c.mode, c) for c in self._converters if isinstance(c, DataConverter)
        ]
        self._others = [
            (each.position, each.convert)
            for each in self._converters
            if not isinstance(each, DataConverter)
        ]
        self._locals = [c.position for c in self._converters if isinstance(c, LocalConverter)]
        # The last launch's sizes, and its local size as given. One field, since threads share it.
        self._last: tuple[Sizes, Size | None] = ((1,), entry.limits.default_group(1), None), None
        self._name = name
        self._labels = f"{name}: global_size", f"{name}: local_size", f"{name}: global_offset"
        self._check_local_memory([], [])

    def launch(
        self, work: Any, group: Any, offset: Any, args: tuple[Any, ...], wait_for: Prerequisites
    ) -> Node:
        planner = self._planner
        moves = planner.moves
        node = planner.enqueue(self.describe(work, group, offset, args), wait_for)
        if planner.moves != moves:
            self._note_moves(args)
        return node

    def describe(self, work: Any, group: Any, offset: Any, args: tuple[Any, ...]) -> Command:
        """Check a call, and describe it as a command."""
        values = [*args]
        if len(values) != len(self._converters):
            self._refuse_count(args)
        sizes, last_group = self._last
        # Checked sizes are tuples of ints, so the very same objects need no second check.
        if work is not sizes[0] or group is not last_group or offset is not sizes[2]:
            sizes = self._check_sizes(work, group, offset)
        for position, convert in self._others:
            values[position] = convert(args[position])
        if self._locals:
            self._check_local_memory(values, self._locals)
        uses: list[Use] = []
        views: list[View] = []
        planner, call = self._planner, _next_call()
        for position, mode, converter in self._data:
            data = args[position]
            if type(data) is not Buffer and isinstance(data, Access):
                mode, data = data._mode, data._data
            # A buffer of the same type as the last one needs no closer look.
            usual = type(data) is Buffer and data._dtype is converter.accepted
            if not usual and not converter.takes(data):
                values[position] = None
                continue
            storage: Storage = data._storage
            if storage.owner is not planner:
                converter.takes(data)  # It raises, and says why.
            lo: int = data._lo
            hi: int = data._hi
            values[position] = storage
            use = storage, lo, hi, mode
            if storage.seen_in >= call or lo == hi:  # A later number is another thread's.
                if add_use(self._name, uses, data, mode) is None:
                    values[position] = None
                    continue
            else:
                storage.seen_in = call
                uses.append(use)
            if lo or not (usual or converter.takes_storage(data)):
                views.append((position, use, converter.bounded, lo))
        if 0 in sizes[0]:
            return Command(self._name, self.entry.device)
        return Launch(self._name, self._build, self.entry, sizes, uses, values, views)

    def place(self, work: Any, group: Any, offset: Any, args: tuple[Any, ...]) -> Command:
        """As for `rt.auto`, but there is no choice."""
        return self.describe(work, group, offset, args)

    def accesses(self, args: tuple[Any, ...]) -> list[tuple[DataConverter, Data, int]]:
        """The buffers and images of a call that has been checked, each with its mode."""
        found = []
        for position, mode, converter in self._data:
            data = args[position]
            if isinstance(data, Access):
                found.append((converter, data._data, data._mode))
            elif data is not None:
                found.append((converter, data, mode))
        return found

    def takes_the_same_as(self, other: Launcher) -> bool:
        """Whether a command that one describes means the same on the other's device."""
        return self.entry.limits.required == other.entry.limits.required and [
            each.parameter for each in self._converters
        ] == [each.parameter for each in other._converters]

    def _refuse_count(self, args: tuple[Any, ...]) -> NoReturn:
        names = ", ".join(converter.parameter.name for converter in self._converters)
        raise TypeError(
            f"{self._name} takes {len(self._converters)} argument(s) after the device and the two "
            f"sizes ({names}), but got {len(args)}."
        )

    def _check_local_memory(self, values: list[Any], positions: list[int]) -> None:
        """PoCL aborts the process instead of refusing."""
        entry = self.entry
        total = own = entry.limits.own_local_memory
        for position in positions:
            total += values[position].size
        if total > entry.device.local_memory:
            raise ValueError(
                f"{self._name} needs {total:,} bytes of local memory: {own:,} for its own "
                f"variables and {total - own:,} for its arguments. But {entry.device.name} has "
                f"{entry.device.local_memory:,}."
            )

    def _check_sizes(self, global_size: Any, group: Any, offset: Any) -> Sizes:
        work = checks.shape_of(self._labels[0], global_size) or (1,)
        last, last_group = self._last
        # Most often only the global size is new, and the others still suit it.
        same = group is last_group and offset is last[2] and len(work) == len(last[0])
        if same and max(work) < _TOO_LARGE:
            sizes = work, last[1], offset
        else:
            _, group, offset = self._check_together(work, group, offset)
            sizes = work, group or self.entry.limits.default_group(len(work)), offset
        self._last = sizes, group
        return sizes

    def _check_together(self, work: Size, local_size: Any, offset: Any) -> Sizes:
        name, labels = self._name, self._labels
        group = None if local_size is None else checks.shape_of(labels[1], local_size)
        if len(work) > 3 or max(work + (group or ())) >= _TOO_LARGE:
            raise ValueError(
                f"{name}: global_size is {work}, but OpenCL takes at most three dimensions, "
                "each below 2**63. Flatten it, as in (x.size,)."
            )
        if group is not None and (len(group) != len(work) or 0 in group):
            raise ValueError(
                f"{name}: local_size is {group}, but must be None or {len(work)} positive "
                "number(s), like global_size."
            )
        if offset is not None:
            offset = checks.shape_of(labels[2], offset)
            if len(offset) != len(work) or max(offset) >= _TOO_LARGE:
                raise ValueError(f"{name}: global_offset needs {len(work)} number(s) below 2**63.")
        return work, group, offset

    def _note_moves(self, args: tuple[Any, ...]) -> None:
        """This launch needs a migration. Warn if a missing `const` may be the cause, again."""
        for converter, arg in zip(self._converters, args, strict=True):
            if not isinstance(arg, Data) or not arg._storage.moved:
                continue
            storage = arg._storage
            storage.moved = False
            guessed = isinstance(converter, DataConverter) and converter.guessed
            if guessed and arg.nbytes == storage.nbytes:
                storage.bounces += 1
                if storage.bounces == _BOUNCES:
                    warn_of_performance(
                        f"{self._name}: the buffer in {converter.label} keeps bouncing between "
                        "devices, because it counts as written: its pointer is not const, or the "
                        "program drops that. If the kernel only reads it, use const, aiocl.In() or "
                        f'kernel.declare({converter.parameter.name}="in"). If the moves are '
                        'intended, declare it "inout".'
                    )
