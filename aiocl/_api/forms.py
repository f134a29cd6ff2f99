"""Launching again, with arguments of a form that has been accepted before.

`Launcher.describe` states the checks, and `Planner.submit` takes any command. Their loops and
objects cost as much as the driver's launch. But a program calls a kernel with the same *form* of
arguments again and again: the same classes, element types and sizes of local memory. So for each
form a function is generated, which is those loops written out.

It decides nothing. It recognises its form, asks the core whether each buffer lets the launch go
straight onto the timeline, and binds the arguments. A call of another form goes to `otherwise`, and
one that cannot follow to `Planner.plan`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from threading import get_ident
from time import perf_counter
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
from aiocl._build import offsets
from aiocl._commands.binding import alias_for
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch, PreparedLaunch
from aiocl._core.node import READ, WRITE, Node
from aiocl._core.planner import Planner
from aiocl._driver import api
from aiocl._loop.signals import deferred

# It returns None if the call is not of its form.
Recall = Callable[[Any, Any, Any, tuple[Any, ...]], Node | None]

_TEMPLATE = """
def prepare(otherwise, size_check, planner, prepared, entry, {constants}):
    admission, lock, graph = planner.admission, planner.lock, planner.graph
    is_held, acquire, release = lock.is_held, lock.acquire, lock.release
    progress, timeline, device = planner.progress, prepared.timeline, prepared.device
    memory, counters, kernels, name = device.memory, device.counters, entry.kernels, entry.name

    def launch(work, group, offset, args):
        try:
            [{arguments}] = args
            if not ({guards}):
                raise LookupError
            {conversions}
        except Exception:
            return otherwise(work, group, offset, args)
        last_work, last_group, last_offset, sizes = size_check.last
        if work is not last_work or group is not last_group or offset is not last_offset:
            sizes = size_check.check(work, group, offset)
            if 0 in sizes[0]:
                return None
        call = sizes, {call}
        if get_ident() != admission.thread or is_held():
            admission.check()
        acquire()
        try:
            now = perf_counter()
            if (  # The first three lines are the usual case of `may_follow`.
                graph.serial < graph.follow_until and now < progress.poll_by
                and timeline.count < timeline.limit and timeline.load < timeline.window
                and not timeline.line
                or planner.may_follow(timeline)
            ) {lanes}:
                work, group, offset = sizes
                kernel = kernels[name]
                try:
                    {bindings}
                    event = api.launch(timeline.queue, kernel, work, group, offset)
                except Exception as error:
                    return planner.refused(prepared.command_for(call), error)
                counters.kernels += 1
                node = timeline.push(prepared, call, event, now)
                {stamps}
                return node
            return planner.plan(prepared.command_for(call))
        finally:
            release()
            if lock.afterwards or deferred:
                lock.released()

    return launch
"""
_NAMES = {"api": api, "get_ident": get_ident, "perf_counter": perf_counter, "deferred": deferred}
_NAMES |= {"Buffer": Buffer, "NUMBERS": NUMBERS, "alias_for": alias_for, "pack": offsets.pack}


def no_form(*_: object) -> None:
    """The end of a chain of forms."""


def recall_for(
    launch: Launch,
    converters: Sequence[Converter],
    args: Sequence[Any],
    size_check: object,
    planner: Planner,
    otherwise: Recall,
) -> Recall | None:
    """For calls like the one that `launch` came from. None if that has a null pointer, an image,
    a view that is copied, or anything else that needs a closer look each time."""
    form = _Form(launch)
    for converter, arg, value in zip(converters, args, launch.values, strict=True):
        if not isinstance(converter, DataConverter):
            form.add_value(converter, arg, value)
        elif not form.add_buffer(converter, arg):
            return None
    prepared = PreparedLaunch(launch, form.modes, form.views)
    prepare = _compiled(form.source())
    return prepare(otherwise, size_check, planner, prepared, form.entry(), *form.constants)


@functools.lru_cache(maxsize=1024)
def _compiled(source: str) -> Callable[..., Recall]:
    """The source has only positions and modes in it, so many kernels share one."""
    names: dict[str, Any] = {"__name__": __name__, **_NAMES}
    exec(compile(source, "<aiocl: a form of arguments>", "exec"), names)
    prepare: Callable[..., Recall] = names["prepare"]
    return prepare


class _Form:
    """The source for one form. Argument 0 is `a0`, its value `v0`, and a view's bytes `lo0:hi0`."""

    def __init__(self, launch: Launch) -> None:
        self.constants: list[object] = []
        self.modes: dict[int, int] = {}  # Of each buffer, by its position.
        self.views: list[int] = []
        self._launch = launch
        self._data: dict[int, str] = {}  # The expression for each Buffer.
        self._guards: list[str] = []
        self._conversions: list[str] = []
        self._bindings: list[str] = []

    def _constant(self, value: object) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def entry(self) -> Entry:
        """Views are passed as second buffers where a device allows that, and else as offsets."""
        entry = self._launch.entry
        by_offset = self.views and not entry.device.quirks.in_place
        return entry.with_offsets if by_offset and entry.with_offsets else entry

    def add_value(self, converter: Converter, arg: Any, value: object) -> None:
        at = converter.position
        if type(converter) is ScalarConverter and type(arg) in NUMBERS:
            self._guards.append(f"type(a{at}) in NUMBERS")
            self._conversions.append(f"v{at} = {self._constant(converter.pack)}(a{at})")
        elif type(converter) is LocalConverter:
            kind, size = self._constant(type(arg)), self._constant(arg.size)
            self._guards.append(f"type(a{at}) is {kind} and a{at}.size == {size}")
            self._conversions.append(f"v{at} = {self._constant(value)}")
        else:
            self._conversions.append(f"v{at} = {self._constant(converter.convert)}(a{at})")
        if type(value) is bytes:
            self._bindings.append(f"api.set_bytes(kernel, {at}, v{at})")
        else:
            self._bindings.append(f"if entry.kept.get({at}) is not v{at}: entry.keep({at}, v{at})")

    def add_buffer(self, converter: DataConverter, arg: Any) -> bool:
        at, data, mode = converter.position, f"a{converter.position}", converter.mode
        if isinstance(arg, Access):
            self._guards.append(f"type({data}) is {self._constant(type(arg))}")
            data, mode, arg = f"{data}._data", arg._mode, arg._data
        if type(arg) is not Buffer or not isinstance(converter, PointerConverter):
            return False
        if converter.threes or not arg.nbytes:
            return False
        self.modes[at], self._data[at] = mode, data
        self._guards.append(f"type({data}) is Buffer")
        self._conversions.append(f"v{at} = {data}._storage")
        block = f"(v{at}.blocks.get(memory) or memory.block_of(v{at}))"
        if arg._whole is None:
            return not converter.bounded and self._add_view(at, arg, block)
        self._guards.append(f"{data}._whole is {self._constant(arg._dtype)}")
        self._bindings.append(f"api.set_object(kernel, {at}, {block}.mem)")
        return True

    def _add_view(self, at: int, view: Buffer, block: str) -> bool:
        data, device = self._data[at], self._launch.device
        in_place = device.quirks.in_place
        self.views.append(at)
        alignment = device.alignment if in_place else self.entry().alignment
        self._guards.append(f"{data}._dtype is {self._constant(view._dtype)}")
        self._guards.append(f"(lo{at} := {data}._lo) < (hi{at} := {data}._hi)")
        if not view._lo and (in_place or self._launch.entry.with_offsets is None):
            self._guards.append(f"not lo{at}")  # It is passed as its buffer.
            self._bindings.append(f"api.set_object(kernel, {at}, {block}.mem)")
            return True
        self._guards.append(f"not lo{at} % {alignment}")
        if in_place:
            self._guards.append(f"not {data}._storage.is_adopted")
            self._bindings.append(f"m{at} = alias_for(device, {block}, lo{at}, hi{at})")
            self._bindings.append(f"api.set_object(kernel, {at}, m{at})")
        else:
            self._bindings.append(f"api.set_object(kernel, {at}, {block}.mem)")
        return not view._lo % alignment and (in_place or self.entry() is not self._launch.entry)

    def source(self) -> str:
        count, guards, bindings = len(self._launch.values), self._guards, self._bindings
        for index, at in enumerate(self.entry().pointers, count):
            bindings.append(
                f"api.set_bytes(kernel, {index}, pack({f'lo{at}' if at in self.views else 0}))"
            )
        # A whole buffer may be passed twice, unless as an `Out`. Any other overlap is for
        # `Launcher.describe`.
        for (i, a), (j, b) in itertools.combinations(self._data.items(), 2):
            if i in self.views or j in self.views or WRITE in (self.modes[i], self.modes[j]):
                apart = f"{a}._hi <= {b}._lo or {b}._hi <= {a}._lo"
                guards.append(f"({a}._storage is not {b}._storage or {apart})")
        lanes, stamps = zip(*map(self._order, self.modes), ("", "pass"), strict=True)
        ranges = "".join(f"lo{at}, hi{at}, " for at in self.views)
        return _TEMPLATE.format(
            constants=", ".join(f"c{index}" for index in range(len(self.constants))),
            arguments=", ".join(f"a{at}" for at in range(count)),
            guards=" and ".join(guards) or "True",
            conversions="; ".join(self._conversions),
            call="".join(f"v{at}, " for at in range(count)) + ranges,
            lanes="".join(lanes),
            bindings=("\n" + 20 * " ").join(bindings),
            stamps=("\n" + 16 * " ").join(stamps),
        )

    def _order(self, at: int) -> tuple[str, str]:
        """The question to the core about one buffer, and the stamp that its use leaves."""
        mode = self.modes[at]
        if at in self.views:
            use = f"lo{at}, hi{at}, {mode}"
            return f" and planner.clears(prepared, v{at}, {use})", f"v{at}.stamp(node, {use})"
        lane = "read_lane" if mode == READ else "write_lane"
        question = f" and (v{at}.{lane} is timeline or planner.opens(prepared, v{at}, {mode}))"
        if mode == READ:
            return question, f"v{at}.reader = node"
        stamp = f"v{at}.whole.replicas = {{device: node}}"
        return question, stamp + (f"; v{at}.open_lanes()" if mode == WRITE else "")
