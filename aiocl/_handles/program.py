"""Programs and their kernels."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from aiocl._driver import api
from aiocl._engine.builds import Build
from aiocl._engine.commands import Entry, Launch, Size
from aiocl._engine.node import Node, Use
from aiocl._errors import PerformanceWarning
from aiocl._handles import checks, express
from aiocl._handles.buffer import Data
from aiocl._handles.device import Device
from aiocl._handles.op import Op, WaitFor, prerequisites
from aiocl._handles.parameters import DataSlot, Slot, slot_for, takes_data
from aiocl._plan.ranges import HELD, READ, READ_WRITE, WRITE

if TYPE_CHECKING:
    from aiocl._handles.runtime import Runtime

_MODES = {"in": READ, "out": WRITE, "inout": READ_WRITE}
_BOUNCES = 8


class Program:
    """The result of `rt.build`. Its kernels are its attributes, and `program["name"]`."""

    def __init__(self, runtime: Runtime, build: Build) -> None:
        if not isinstance(build, Build):
            raise TypeError("Make a Program with `await rt.build(source)`.")
        names = dict.fromkeys(name for entries in build.entries.values() for name in entries)
        self.__kernels = {name: Kernel(runtime, build, name, {}) for name in names}
        self.__dict__.update(self.__kernels)

    def __getitem__(self, name: str) -> Kernel:
        if name not in self.__kernels:
            raise KeyError(self.__missing(name))
        return self.__kernels[name]

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(self.__missing(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.__kernels)

    def __missing(self, name: str) -> str:
        return f"The program has no kernel {name!r}. It has: {', '.join(self) or 'none'}."

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Build it where it runs, with `await device.runtime.build(...)`."
        )

    def __repr__(self) -> str:
        return f"<Program with kernels: {', '.join(self) or 'none'}>"


class Launcher:
    """One kernel, with its declared access, on one device."""

    def __init__(self, device: Device, build: Build, entry: Entry, slots: list[Slot]) -> None:
        self.runtime = device._runtime
        self.build = build
        self.entry = entry
        self.slots = slots
        self.sizes: tuple[Size, Size | None] = (1,), None  # Of the last launch.

    def check_sizes(self, global_size: Any, local_size: Any) -> bool:
        """Set `sizes`, and return whether there is anything to run."""
        work, group = self.sizes
        if global_size is work and local_size is group:
            return 0 not in work
        name = self.entry.name
        work = checks.shape_of(f"{name}: global_size", global_size) or (1,)
        group = None if local_size is None else checks.shape_of(f"{name}: local_size", local_size)
        if len(work) > 3 or max(work + (group or ())) >= 1 << 63:
            raise ValueError(
                f"{name}: global_size is {work}, but OpenCL takes at most three dimensions, "
                "each below 2**63. Flatten it, as in (x.size,)."
            )
        if group is not None and (len(group) != len(work) or 0 in group):
            raise ValueError(
                f"{name}: local_size is {group}, but must be None or {len(work)} positive "
                "number(s), like global_size."
            )
        self.sizes = work, group
        return 0 not in work

    def launch(
        self,
        global_size: Any,
        local_size: Any,
        args: tuple[Any, ...],
        global_offset: Any = None,
        wait_for: WaitFor = None,
    ) -> Op[None]:
        entry = self.entry
        unit, name = entry.unit, entry.name
        engine = unit.engine
        engine.admit()
        if len(args) != len(self.slots):
            names = ", ".join(slot.parameter.name for slot in self.slots)
            raise TypeError(
                f"{name} takes {len(self.slots)} argument(s) after the device and the two "
                f"sizes ({names}), but got {len(args)}."
            )
        runs = self.check_sizes(global_size, local_size)
        work, group = self.sizes
        if global_offset is not None:
            global_offset = checks.shape_of(f"{name}: global_offset", global_offset)
            if len(global_offset) != len(work) or max(global_offset) >= 1 << 63:
                raise ValueError(f"{name}: global_offset needs {len(work)} number(s) below 2**63.")
        uses: list[Use] = []
        values = [
            slot.convert(arg, unit, uses) for slot, arg in zip(self.slots, args, strict=False)
        ]
        after = () if wait_for is None else prerequisites(name, wait_for, engine)
        if runs:
            node: Node = Launch(self.build, entry, uses, values, (work, group, global_offset))
        else:
            node = Node(name, unit)
        engine.planner.enqueue(node, after)
        for use in uses:
            if use[0].moved:
                self._note_moves(args)
                break
        return Op(self.runtime, node)

    def refused(self, code: int, global_size: Any, local_size: Any, args: Any) -> Op[None]:
        """The driver refused an express launch. Plan it after all, so that it can fail."""
        if code in api.OUT_OF_MEMORY:  # That is not final.
            return self.launch(global_size, local_size, args)
        unit = self.entry.unit
        unit.compute.hold()
        try:
            op = self.launch(global_size, local_size, args)
            if op._node.state == HELD:
                unit.fail(op._node, code)
        finally:
            unit.compute.resume()
        return op

    def _note_moves(self, args: tuple[Any, ...]) -> None:
        for slot, arg in zip(self.slots, args, strict=True):
            if not isinstance(arg, Data) or not arg._storage.moved:
                continue
            storage = arg._storage
            storage.moved = False
            if isinstance(slot, DataSlot) and slot.guessed and arg.nbytes == storage.nbytes:
                storage.bounces += 1
                if storage.bounces == _BOUNCES:
                    warnings.warn(
                        f"{slot.kernel}: the buffer in {slot.label} keeps bouncing between "
                        "devices, because a pointer that is not const counts as written. If "
                        "the kernel only reads it, add const, or use aiocl.In() or "
                        f'kernel.declare({slot.parameter.name}="in"). If the moves are '
                        'intended, declare it "inout".',
                        PerformanceWarning,
                        stacklevel=_callers_level(),
                    )


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside aiocl."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        if not str(frame.f_globals.get("__name__")).startswith("aiocl."):
            return level
    return 1


class Kernel:
    """A kernel of a `Program`. Call it as in pyopencl, with a device in the queue's place."""

    __slots__ = ("__weakref__", "_build", "_calls", "_declared", "_modes", "_name", "_runtime")

    def __init__(self, runtime: Runtime, build: Build, name: str, modes: dict[str, int]) -> None:
        self._runtime = runtime
        self._build = build
        self._name = name
        self._modes = modes
        self._calls: dict[Device, Callable[..., Op[None]]] = {}
        self._declared: dict[frozenset[tuple[str, int]], Kernel] = {}

    def __call__(
        self,
        device: Device,
        global_size: int | Sequence[int],
        local_size: int | Sequence[int] | None,
        *args: Any,
        global_offset: int | Sequence[int] | None = None,
        wait_for: WaitFor = None,
    ) -> Op[None]:
        """Launch the kernel on `device`, after whatever its arguments depend on.

        `const` and `constant` pointers and `read_only` images count as read; other pointers
        and images as read and written. `In`, `Out`, `InOut` and `declare` say otherwise.
        """
        try:
            call = self._calls[device]
        except (KeyError, TypeError):
            call = self._prepare(device)
        return call(global_size, local_size, args, global_offset, wait_for)

    @property
    def name(self) -> str:
        """Its name in the source."""
        return self._name

    def declare(self, /, **access: Literal["in", "out", "inout"]) -> Kernel:
        """The same kernel with the access of some parameters set, by name.

        `"out"` promises that the kernel overwrites the whole argument.
        """
        known = {
            parameter.name: None
            for signatures in self._build.signatures.values()
            for parameter in signatures.get(self._name, ())
            if takes_data(parameter)
        }
        modes = dict(self._modes)
        for name, word in access.items():
            if name not in known:
                raise ValueError(
                    f"{self._name} has no buffer or image parameter {name!r}. "
                    f"It has: {', '.join(known) or 'none'}."
                )
            if not isinstance(word, str) or word not in _MODES:
                raise ValueError(f'declare: {name} must be "in", "out" or "inout", not {word!r}.')
            modes[name] = _MODES[word]
        key = frozenset(modes.items())
        if key not in self._declared:
            self._declared[key] = Kernel(self._runtime, self._build, self._name, modes)
        return self._declared[key]

    def work_group_size(self, device: Device) -> int:
        """The largest number of work-items in one group of this kernel on `device`."""
        return self._entry(device).work_group_size

    def _entry(self, device: Device) -> Entry:
        name = self._name
        if not isinstance(device, Device):
            raise TypeError(
                f"{name}: the first argument must be a device from rt.devices, "
                f"not {type(device).__name__}."
            )
        if device._runtime is not self._runtime:
            raise ValueError(f"{name}: the device belongs to another runtime. Build it there too.")
        entry = self._build.entries.get(device._unit, {}).get(name)
        if entry is None:
            if device.lost:
                raise device._unit.error(name, api.DEVICE_NOT_AVAILABLE)
            raise ValueError(
                f"{name} was not built for the device {device.name}. Include it in "
                "rt.build(devices=...)."
            )
        return entry

    def _prepare(self, device: Device) -> Callable[..., Op[None]]:
        entry = self._entry(device)
        slots = [
            slot_for(self._name, position, parameter, self._modes.get(parameter.name))
            for position, parameter in enumerate(self._build.signatures[entry.unit][self._name], 1)
        ]
        launcher = Launcher(device, self._build, entry, slots)
        call = self._calls[device] = express.specialise(launcher)
        return call

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Build it where it runs, with `await device.runtime.build(...)`."
        )

    def __repr__(self) -> str:
        signature = next(s[self._name] for s in self._build.signatures.values() if self._name in s)
        return f"<Kernel {self._name}({', '.join(f'{p} {p.name}' for p in signature)})>".replace(
            "* ", "*"
        )
