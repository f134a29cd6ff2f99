"""Programs and their kernels."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np

from aiocl._api import checks
from aiocl._api.buffer import NeedsPacking
from aiocl._api.device import Device
from aiocl._api.launcher import Launcher
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._build.signatures import Parameter
from aiocl._checks import Integer
from aiocl._commands.builds import Build
from aiocl._commands.entry import Entry
from aiocl._core.node import READ, READ_WRITE, WRITE
from aiocl._driver import api
from aiocl._errors import BuildError, Error
from aiocl._features.placing.candidates import Auto, Candidates
from aiocl._features.placing.sliced import SlicedKernel
from aiocl._features.placing.split import Rows, SplitKernel

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime

_new = object.__new__
_MODES = {"in": READ, "out": WRITE, "inout": READ_WRITE}


class Program:
    """The result of `rt.build`. Its kernels are its attributes, and `program["name"]`."""

    def __init__(self, runtime: Runtime, build: Build) -> None:
        if not isinstance(build, Build):
            raise TypeError("Make a Program with `await rt.build(source)`.")
        names = dict.fromkeys(name for entries in build.entries.values() for name in entries)
        self.__kernels = {name: Kernel(runtime, build, name, {}) for name in names}
        self.__build = build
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
        for device in self.__build.refusals:
            if (error := self.__build.refusal(device, name)) is not None:
                raise error
        return f"The program has no kernel {name!r}. It has: {', '.join(self) or 'none'}."

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Build it where it runs, with `await device.runtime.build(...)`."
        )

    def __repr__(self) -> str:
        return f"<Program with kernels: {', '.join(self) or 'none'}>"


class Kernel:
    """A kernel of a `Program`. Call it as in pyopencl, with a device in the queue's place."""

    __slots__ = (
        "__weakref__",
        "_build",
        "_declared",
        "_launchers",
        "_modes",
        "_name",
        "_runtime",
        "_title",
    )

    def __init__(self, runtime: Runtime, build: Build, name: str, modes: dict[str, int]) -> None:
        self._runtime = runtime
        self._build = build
        self._name = name
        self._title = name  # What errors and traces call it.
        self._modes = modes
        self._launchers: dict[Device | Auto, Launcher | Candidates] = {}
        self._declared: dict[frozenset[tuple[str, int]], Kernel] = {}

    def __call__(
        self,
        device: Device | Auto,
        global_size: checks.Shape,
        local_size: checks.Shape | None,
        *args: Any,
        global_offset: checks.Shape | None = None,
        wait_for: WaitFor = None,
    ) -> Op[None]:
        """Launch the kernel on `device` or `rt.auto`, after whatever its arguments depend on.

        `const` and `constant` pointers and `read_only` images count as read; other pointers
        and images as read and written. `In`, `Out`, `InOut` and `declare` say otherwise.
        """
        try:
            launcher = self._launchers[device]
        except (KeyError, TypeError):
            launcher = self._launcher_for(device)
        node = None
        if wait_for is None:
            node = launcher.recall(global_size, local_size, global_offset, args)
        if node is None:
            after = prerequisites(self._name, wait_for, self._runtime)
            try:
                node = launcher.launch(global_size, local_size, global_offset, args, after)
            except NeedsPacking:
                node = None  # Not handled here, or its errors would show this one.
            if node is None:
                describe = functools.partial(
                    launcher.describe, global_size, local_size, global_offset
                )
                node = self._runtime._views.through_copies(args, describe, after)
        op: Op[None] = _new(Op)  # Calling the class would add a twentieth to a launch.
        op._runtime = self._runtime
        op._node = node
        op._result = None
        if node.watched and node.has_moved_data:
            launcher.note_moves(args)
        return op

    @property
    def name(self) -> str:
        """Its name in the source."""
        return self._name

    def declare(self, /, **access: Literal["in", "out", "inout"]) -> Kernel:
        """The same kernel with the access of some parameters set, by name.

        `"out"` promises that the kernel overwrites the whole argument.
        """
        modes = dict(self._modes)
        for name, word in access.items():
            self._parameter(name)
            if not isinstance(word, str) or word not in _MODES:
                raise ValueError(f'declare: {name} must be "in", "out" or "inout", not {word!r}.')
            modes[name] = _MODES[word]
        key = frozenset(modes.items())
        if key not in self._declared:
            self._declared[key] = Kernel(self._runtime, self._build, self._name, modes)
        return self._declared[key]

    def split(self, /, dim: Integer | None = None, **rows: Rows) -> SplitKernel:
        """The same kernel, launched in bands over several devices, or in pieces through one.

        The kernel is unchanged: it indexes the whole arrays with `get_global_id`.

        Args:
            dim: The dimension of the global size whose work-items stand for rows. By default it
                is the last, or for a square or a cube the one that the kernel's indices show.
            rows: `Rows(halo)` for each parameter of which a work-item uses only the rows near its
                own. One that is written must be `Rows()`. Others go whole to every device.
        """
        if not isinstance(dim, int | np.integer | None):
            raise TypeError(f"split: dim must be an int, not {type(dim).__name__}.")
        if dim is not None and not -3 <= dim < 3:
            raise ValueError(f"split: dim is {dim}, but a launch has at most three dimensions.")
        for name, value in rows.items():
            if self._parameter(name).image:
                raise ValueError(f"split: {name} is an image, which goes whole to every device.")
            if not isinstance(value, Rows):
                raise TypeError(f"split: {name} must be aiocl.Rows(...), not {value!r}.")
        if reason := self._build.why_no_bands:
            raise ValueError(f"{self._name} cannot be split, because of its program: {reason}.")
        return SplitKernel(self, None if dim is None else int(dim), rows)

    def sliced(self, seconds: float = 0.05) -> SlicedKernel:
        """The same kernel, launched as a series of whole work-groups that take about `seconds`.

        Between the parts other work gets its turn, and Ctrl-C and `op.withdraw()` take effect.
        `op.progress` tells how far it has come. The kernel is unchanged, and so is its result.
        """
        return SlicedKernel(self, seconds)

    def _parameter(self, name: str) -> Parameter:
        known = {
            parameter.name: parameter
            for signatures in self._build.signatures.values()
            for parameter in signatures.get(self._name, ())
            if parameter.takes_data
        }
        if name not in known:
            raise ValueError(
                f"{self._name} has no buffer or image parameter {name!r}. "
                f"It has: {', '.join(known) or 'none'}."
            )
        return known[name]

    def work_group_size(self, device: Device | Auto) -> int:
        """The largest number of work-items in one group of this kernel on `device`.

        With a `reqd_work_group_size`, it is the number that this requires. For `rt.auto`, it is
        what every device allows.
        """
        if device is self._runtime._auto:
            entries = self._build.entries.values()
            return min(each[self._name].limits.group_size for each in entries if self._name in each)
        return self._entry(device).limits.group_size

    def _entry(self, device: Device | Auto) -> Entry:
        name = self._title
        if not isinstance(device, Device | Auto):
            raise TypeError(
                f"{name}: the first argument must be a device from rt.devices or rt.auto, "
                f"not {type(device).__name__}."
            )
        if device._runtime is not self._runtime or isinstance(device, Auto):
            raise ValueError(f"{name}: the device belongs to another runtime. Build it there too.")
        entry = self._build.entries.get(device._state, {}).get(self._name)
        if entry is None:
            if device.lost:
                raise device._state.error(name, api.DEVICE_NOT_AVAILABLE)
            if (error := self._build.refusal(device._state, self._name)) is not None:
                raise error
            if (error := self._build.excused.get(device._state)) is not None:
                raise BuildError(
                    f"{name} cannot run on {device.name}, which has no double precision. Use "
                    f"another device, or float. {error}",
                    error.log,
                )
            raise ValueError(
                f"{name} was not built for the device {device.name}. Include it in "
                "rt.build(devices=...)."
            )
        return entry

    def _called(self, title: str) -> Kernel:
        kernel = Kernel(self._runtime, self._build, self._name, self._modes)
        kernel._title = title
        return kernel

    def _signature(self, device: object = None) -> tuple[Parameter, ...]:
        """On that device, or else on any."""
        signatures = self._build.signatures
        if isinstance(device, Device):
            return signatures[device._state][self._name]
        return next(each[self._name] for each in signatures.values() if self._name in each)

    def _launcher_for(self, device: Device | Auto) -> Launcher | Candidates:
        if isinstance(device, Device | Auto) and device in self._launchers:
            return self._launchers[device]
        runtime = self._runtime
        auto = device is runtime._auto
        launcher = self._candidates(runtime._devices) if auto else self._launcher(device)
        self._launchers[device] = launcher
        return launcher

    def _launcher(self, device: Device | Auto) -> Launcher:
        entry = self._entry(device)
        signature = self._signature(device)
        planner = self._runtime._engine.planner
        return Launcher(self._title, self._build, entry, signature, self._modes, planner)

    def _candidates(self, devices: Sequence[Device]) -> Candidates:
        """Those that cannot run this kernel are left out. If that is all, one says why."""
        launchers = []
        for device in devices:
            with contextlib.suppress(ValueError, Error):
                launchers.append(self._launcher(device))
        launchers = launchers or [self._launcher(devices[0])]
        return Candidates(self._title, self._runtime, launchers)

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Build it where it runs, with `await device.runtime.build(...)`."
        )

    def __repr__(self) -> str:
        signature = self._signature()
        return f"<Kernel {self._name}({', '.join(f'{p} {p.name}' for p in signature)})>".replace(
            "* ", "*"
        )
