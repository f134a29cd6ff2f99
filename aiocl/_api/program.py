"""Programs and their kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from aiocl._api import checks
from aiocl._api.device import Device
from aiocl._api.launcher import Launcher
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._api.parameters import takes_data
from aiocl._driver import api
from aiocl._errors import BuildError
from aiocl._exec.builds import Build
from aiocl._exec.kernels import Entry
from aiocl._plan.node import READ, READ_WRITE, WRITE

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime

_MODES = {"in": READ, "out": WRITE, "inout": READ_WRITE}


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


class Kernel:
    """A kernel of a `Program`. Call it as in pyopencl, with a device in the queue's place."""

    __slots__ = ("__weakref__", "_build", "_declared", "_launchers", "_modes", "_name", "_runtime")

    def __init__(self, runtime: Runtime, build: Build, name: str, modes: dict[str, int]) -> None:
        self._runtime = runtime
        self._build = build
        self._name = name
        self._modes = modes
        self._launchers: dict[Device, Launcher] = {}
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
            launcher = self._launchers[device]
        except (KeyError, TypeError):
            launcher = self._prepare(device)
        runtime = self._runtime
        after = () if wait_for is None else prerequisites(self._name, wait_for, runtime)
        return Op(runtime, launcher.launch(global_size, local_size, global_offset, args, after))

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
        """The largest number of work-items in one group of this kernel on `device`.

        With a `reqd_work_group_size`, it is the number that this requires.
        """
        return self._entry(device).limits.group_size

    def _entry(self, device: Device) -> Entry:
        name = self._name
        if not isinstance(device, Device):
            raise TypeError(
                f"{name}: the first argument must be a device from rt.devices, "
                f"not {type(device).__name__}."
            )
        if device._runtime is not self._runtime:
            raise ValueError(f"{name}: the device belongs to another runtime. Build it there too.")
        entry = self._build.entries.get(device._state, {}).get(name)
        if entry is None:
            if device.lost:
                raise device._state.error(name, api.DEVICE_NOT_AVAILABLE)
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

    def _prepare(self, device: Device) -> Launcher:
        entry = self._entry(device)
        signature = self._build.signatures[entry.device][self._name]
        planner = self._runtime._engine.planner
        self._launchers[device] = Launcher(
            self._name, self._build, entry, signature, self._modes, planner
        )
        return self._launchers[device]

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Build it where it runs, with `await device.runtime.build(...)`."
        )

    def __repr__(self) -> str:
        signature = next(s[self._name] for s in self._build.signatures.values() if self._name in s)
        return f"<Kernel {self._name}({', '.join(f'{p} {p.name}' for p in signature)})>".replace(
            "* ", "*"
        )
