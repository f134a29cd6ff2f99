"""Describing a launch again, for arguments of a form that has been accepted before.

`Launcher.describe` states the checks, in a loop that costs as much as the driver's launch. But a
program calls a kernel with the same *form* of arguments again and again: the same classes, element
types and sizes of local memory. So for each form, a function is generated that only recognises it
and builds the command. It returns None for whatever else it gets, and words no error.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from aiocl._api.access import Access
from aiocl._api.buffer import Buffer
from aiocl._api.parameters import (
    NUMBERS,
    Converter,
    DataConverter,
    LocalConverter,
    PointerConverter,
    ScalarConverter,
)
from aiocl._commands.launch import Launch, PlainLaunch
from aiocl._core.node import READ

Describer = Callable[[Any, Any, Any, tuple[Any, ...]], Launch | None]

_TEMPLATE = """
def prepare(otherwise, size_check, name, build, entry, device, timeline, {constants}):
    def describe(work, group, offset, args):
        try:
            [{arguments}] = args
            if {guards}:
                last_work, last_group, last_offset, sizes = size_check.last
                if work is not last_work or group is not last_group or offset is not last_offset:
                    sizes = size_check.check(work, group, offset)
                    if 0 in sizes[0]:
                        return None
                launch = new({kind})
                {statements}
                launch.values = ({values})
                launch.name = name
                launch.device = device
                launch.timeline = timeline
                launch.pace = entry
                launch.build = build
                launch.sizes = sizes
                return launch
        except Exception:
            return None
        return otherwise(work, group, offset, args)
    return describe
"""


def no_form(*_: object) -> None:
    """The end of a chain of describers."""


def describer_for(
    launch: Launch,
    converters: Sequence[Converter],
    args: Sequence[Any],
    size_check: object,
    otherwise: Describer,
) -> Describer | None:
    """For calls like the one that `launch` came from. None if that has a null pointer, an image,
    or anything else that needs a closer look each time."""
    form = _Form()
    for converter, arg, value in zip(converters, args, launch.values, strict=True):
        if not isinstance(converter, DataConverter):
            form.add_value(converter, arg, value)
        elif not form.add_buffer(converter, arg):
            return None
    fixed = launch.name, launch.build, launch.entry, launch.device, launch.timeline
    return _compiled(form.source())(otherwise, size_check, *fixed, *form.constants)


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> Callable[..., Describer]:
    """The source has only positions and modes in it, so many kernels share one."""
    names: dict[str, Any] = {"__name__": __name__, "new": object.__new__, "NUMBERS": NUMBERS}
    names |= {kind.__name__: kind for kind in (Buffer, Launch, PlainLaunch)}
    exec(compile(source, "<aiocl: a form of arguments>", "exec"), names)
    prepare: Callable[..., Describer] = names["prepare"]
    return prepare


class _Form:
    """Argument 0 is `a0`, and its buffer's storage `s0`."""

    def __init__(self) -> None:
        self.constants: list[object] = []
        self._guards: list[str] = []
        self._values: list[str] = []
        self._buffers: list[tuple[int, str, int]] = []  # Position, expression and mode.
        self._views: list[int] = []

    def _constant(self, value: object) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def add_value(self, converter: Converter, arg: Any, value: object) -> None:
        name = f"a{converter.position}"
        if type(converter) is ScalarConverter and type(arg) in NUMBERS:
            self._guards.append(f"type({name}) in NUMBERS")
            self._values.append(f"{self._constant(converter.pack)}({name})")
        elif type(converter) is LocalConverter:
            kind, size = self._constant(type(arg)), self._constant(arg.size)
            self._guards.append(f"type({name}) is {kind} and {name}.size == {size}")
            self._values.append(self._constant(value))
        else:
            self._values.append(f"{self._constant(converter.convert)}({name})")

    def add_buffer(self, converter: DataConverter, arg: Any) -> bool:
        at, name, mode = converter.position, f"a{converter.position}", converter.mode
        if isinstance(arg, Access):
            self._guards.append(f"type({name}) is {self._constant(type(arg))}")
            name, mode, arg = f"{name}._data", arg._mode, arg._data
        if type(arg) is not Buffer or not isinstance(converter, PointerConverter):
            return False
        if converter.threes or not arg.nbytes or (converter.bounded and arg._whole is None):
            return False
        dtype = self._constant(arg._dtype)
        self._guards.append(f"type({name}) is Buffer")
        if arg._whole is not None:
            self._guards.append(f"{name}._whole is {dtype}")
        else:
            self._guards.append(f"{name}._dtype is {dtype} and {name}._lo < {name}._hi")
            self._views.append(at)
        self._buffers.append((at, name, mode))
        self._values.append(f"s{at}")
        return True

    def source(self) -> str:
        statements = [f"s{at} = {name}._storage" for at, name, _ in self._buffers]
        statements += self._with_views() if self._views else self._with_wholes()
        return _TEMPLATE.format(
            constants=", ".join(f"c{index}" for index in range(len(self.constants))),
            arguments=", ".join(f"a{at}" for at in range(len(self._values))),
            guards=" and ".join(self._guards) or "True",
            kind="Launch" if self._views else "PlainLaunch",
            statements=("\n" + 16 * " ").join(statements),
            values="".join(f"{value}, " for value in self._values),
        )

    def _with_wholes(self) -> list[str]:
        reads = "".join(f"s{at}, " for at, _, mode in self._buffers if mode == READ)
        writes = "".join(f"s{at}, " for at, _, mode in self._buffers if mode != READ)
        modes = (*(mode for _, _, mode in self._buffers if mode != READ), 0)
        return [f"launch.wholes = ({reads}), ({writes})", f"launch.modes = {modes}"]

    def _with_views(self) -> list[str]:
        lines = [f"u{at} = s{at}, {a}._lo, {a}._hi, {mode}" for at, a, mode in self._buffers]
        for (i, a, _), (j, b, _) in itertools.combinations(self._buffers, 2):
            overlap = f"s{i} is s{j} and {a}._lo < {b}._hi and {b}._lo < {a}._hi"
            lines.append(f"if {overlap}: return None")
        lines.append(f"launch.uses = [{', '.join(f'u{at}' for at, _, _ in self._buffers)}]")
        lines.append("launch.views = views = []")
        return lines + [
            f"if u{at}[1]: views.append(({at}, u{at}, False, u{at}[1]))" for at in self._views
        ]
