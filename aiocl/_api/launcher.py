"""What is prepared once for launching one kernel on one device."""

from __future__ import annotations

from typing import Any, NoReturn

from aiocl._api import forms
from aiocl._api.access import Access, add_use
from aiocl._api.buffer import Buffer
from aiocl._api.data import Data
from aiocl._api.parameters import DataConverter, LocalConverter, Target, converter_for
from aiocl._api.sizes import SizeCheck
from aiocl._build.signatures import Parameter
from aiocl._commands.builds import Build
from aiocl._commands.compute import Idle
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch, View
from aiocl._core.node import Command, Node, Use
from aiocl._core.planner import Planner, Prerequisites
from aiocl._errors import warn_of_performance

_MOVES_TO_WARN = 8
_MOST_FORMS = 4  # With one more, it forgets the others.
_PATIENCE = 32  # After its first few calls, it learns from only one in this many of other forms.


class Launcher:
    __slots__ = (
        "_build",
        "_converters",
        "_data",
        "_forms",
        "_locals",
        "_misses",
        "_name",
        "_others",
        "_planner",
        "_sizes",
        "entry",
        "recall",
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
        self._converters = [
            converter_for(target, position, parameter, modes.get(parameter.name))
            for position, parameter in enumerate(signature)
        ]
        self._data = [each for each in self._converters if isinstance(each, DataConverter)]
        self._others = [each for each in self._converters if each not in self._data]
        self._locals = [c.position for c in self._converters if isinstance(c, LocalConverter)]
        self._name = name
        self._sizes = SizeCheck(name, entry.limits)
        # Launches the forms of arguments that it has seen.
        self.recall: forms.Recall = forms.no_form
        self._planner = planner
        self._forms = self._misses = 0
        self._check_local_memory([], [])

    def launch(
        self, work: Any, group: Any, offset: Any, args: tuple[Any, ...], wait_for: Prerequisites
    ) -> Node:
        """For a call that `recall` has not taken."""
        return self.submit(self.describe(work, group, offset, args), args, wait_for)

    def submit(self, command: Command, args: tuple[Any, ...], wait_for: Prerequisites) -> Node:
        if isinstance(command, Launch) and not wait_for:
            self._learn(command, args)
        return self._planner.submit(command, wait_for)

    def describe(self, work: Any, group: Any, offset: Any, args: tuple[Any, ...]) -> Command:
        """Check a call, and describe it as a command."""
        if len(args) != len(self._converters):
            self._refuse_count(args)
        sizes = self._sizes.check(work, group, offset)
        values: list[Any] = [None] * len(args)
        for converter in self._others:
            values[converter.position] = converter.convert(args[converter.position])
        if self._locals:
            self._check_local_memory(values, self._locals)
        uses: list[Use] = []
        views: list[View] = []
        for converter, data, mode in self.accesses(args):
            converter.check(data)
            if add_use(self._name, uses, data, mode) is not None:
                values[converter.position] = data._storage
                if (
                    data._whole is None or type(data) is not Buffer
                ) and not converter.takes_storage(data):
                    use = data._storage, data._lo, data._hi, mode
                    views.append((converter.position, use, converter.bounded, data._lo))
        if 0 in sizes[0]:
            return Idle(self._name, self.entry.device)
        return Launch(self._name, self._build, self.entry, sizes, uses, values, views)

    def _learn(self, launch: Launch, args: tuple[Any, ...]) -> None:
        self._misses += 1
        if self._misses > _MOST_FORMS and self._misses % _PATIENCE:
            return
        others = self.recall if self._forms < _MOST_FORMS else forms.no_form
        recall = forms.recall_for(
            launch, self._converters, args, self._sizes, self._planner, others
        )
        if recall is not None:
            self.recall, self._forms = recall, self._forms % _MOST_FORMS + 1

    def accesses(self, args: tuple[Any, ...]) -> list[tuple[DataConverter, Data, int]]:
        """The buffers and images of a call, each with its mode. Null pointers are left out."""
        found = []
        for converter in self._data:
            data = args[converter.position]
            if isinstance(data, Access):
                found.append((converter, data._data, data._mode))
            elif data is not None or converter.parameter.image:
                found.append((converter, data, converter.mode))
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

    def note_moves(self, args: tuple[Any, ...]) -> None:
        """A launch has needed a migration. Warn if a missing `const` may be the cause, again."""
        for converter, arg in zip(self._converters, args, strict=True):
            if not isinstance(arg, Data) or not arg._storage.moved:
                continue
            storage = arg._storage
            storage.moved = False
            guessed = isinstance(converter, DataConverter) and converter.guessed
            if guessed and arg.nbytes == storage.nbytes:
                storage.moves += 1
                if storage.moves == _MOVES_TO_WARN:
                    warn_of_performance(
                        f"{self._name}: the buffer in {converter.label} keeps bouncing between "
                        "devices, because it counts as written: its pointer is not const, or the "
                        "program drops that. If the kernel only reads it, use const, aiocl.In() or "
                        f'kernel.declare({converter.parameter.name}="in"). If the moves are '
                        'intended, declare it "inout".'
                    )
