"""Building programs off the loop, and sharing equal ones."""

from __future__ import annotations

import functools
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

from aiocl._driver import api, compiler, offsets
from aiocl._driver.compiler import Binary, Signatures
from aiocl._driver.threads import Workers
from aiocl._errors import ClosedError, DeviceLostError, NoDeviceError
from aiocl._exec.context import Context
from aiocl._exec.device import DeviceState
from aiocl._exec.kernels import Entry
from aiocl._exec.progress import Progress
from aiocl._loop import Lock, Waiters
from aiocl._memory.residency import RELEASE_PATIENCE
from aiocl._plan.node import Command, Node

# Programs that nothing refers to are kept this far back, for jobs that build on each call.
_RECENT = 32

_log = logging.getLogger("aiocl")

Group = tuple[DeviceState, ...]  # Devices that get one binary.
Install = Callable[[Binary, Signatures | None], None]


class Compiler:
    """Compiles in the builder threads, and in a scratch context where the driver needs that."""

    def __init__(self, lock: Lock, progress: Progress, builders: Workers) -> None:
        self.lock = lock
        self.progress = progress
        self.closing = False
        self._builders = builders

    def start(
        self,
        group: Group,
        source: str,
        options: list[str],
        install: Install,
        end: Callable[[Exception | None], None],
    ) -> None:
        """A helper thread calls `install`, and then `end` is called under the lock."""
        context, hardware = group[0].context, [device.hardware for device in group]
        if group[0].quirks.builds_apart:
            options = [*options, f"-DAIOCL_DEVICE={group[0].index}"]

        def attempt(step: Callable[..., None], *args: object) -> None:
            try:
                if self.closing:
                    raise ClosedError("The runtime was closed during the build.")
                step(*args)
            except api.Error as error:
                self.progress.deliver(end, group[0].error("build", api.code_of(error)))
            except Exception as error:
                self.progress.deliver(end, _without_frames(error))

        def compile_here() -> None:
            install(Binary.from_source(context.raw, hardware, source, options), None)
            self.progress.deliver(end, None)

        def compile_aside() -> None:
            assert context.scratch is not None
            draft = Binary.from_source(context.scratch, hardware, source, options)
            try:
                # A program made from a binary need not know its parameters.
                signatures, loader = compiler.signatures(draft.make_kernels()), draft.loader()
            finally:
                draft.release()
            self.progress.deliver(
                context.defer, functools.partial(attempt, load, loader, signatures), 0.0
            )

        def load(loader: Any, signatures: Signatures) -> None:
            install(Binary.load(context.raw, *loader), signatures)
            self.progress.deliver(end, None)

        step = compile_here if context.scratch is None else compile_aside
        self._builders.submit(functools.partial(attempt, step))


def _without_frames(error: Exception) -> Exception:
    """Its frames, and those of the errors before it, hold OpenCL objects."""
    error.__context__ = None
    return error.with_traceback(None)


class Build:
    """One source with one set of options, on some devices. It runs on if its callers leave."""

    def __init__(
        self, tool: Compiler, devices: list[DeviceState], source: str, options: list[str]
    ) -> None:
        self.entries: dict[DeviceState, dict[str, Entry]] = {}
        self.signatures: dict[DeviceState, Signatures] = {}
        self.binaries: list[tuple[Context, Binary]] = []
        self.error: BaseException | None = None
        self.waiters: Waiters = {}
        self.handle: weakref.ref[Any] | None = None
        self._tool = tool
        self._source = source
        self._options = options
        self._entry_points: dict[Group, str] = {}  # Source text, until it is compiled.
        self._second_builds: dict[Group, Node] = {}
        groups: dict[object, Group] = {}
        for device in devices:
            key = device if device.quirks.builds_apart else device.context
            groups[key] = *groups.get(key, ()), device
        self._group_of = {device: group for group in groups.values() for device in group}
        self.unfinished = len(groups)
        for group in groups.values():
            tool.start(group, source, options, functools.partial(self._install, group), self.end)

    def _install(self, group: Group, binary: Binary, signatures: Signatures | None) -> None:
        """Helper thread. Nobody reads any of this before `end`."""
        self.binaries.append((group[0].context, binary))
        for device in group:
            kernels = binary.make_kernels()
            self.signatures[device] = signatures = signatures or compiler.signatures(kernels)
            compiler.set_padding(kernels, signatures)
            self.entries[device] = _entries(device, kernels)
        assert signatures is not None
        if offsets.are_safe_for(self._source, self._options):
            self._entry_points[group] = "".join(
                offsets.entry_point(
                    name, signatures[name], offsets.required_group(kernel, group[-1].hardware)
                )
                for name, kernel in kernels.items()
            )

    def end(self, error: BaseException | None) -> None:
        self.error = self.error or error
        self.unfinished -= 1
        if not self.unfinished:
            self._tool.lock.wake(self.waiters)

    def add_offsets(self, device: DeviceState) -> Node | None:
        """Build the program again, with entry points for views. Most programs never need them.

        Returns the node to wait for, or `None` if each entry's `with_offsets` is final.
        """
        group = self._group_of[device]
        if entry_points := self._entry_points.pop(group, ""):
            # It is in the graph, so that the pager sees that the launch's wait will end.
            node = self._second_builds[group] = Node(Command("a build"), internal=True)
            device.graph.add(node, [], [])
            device.graph.submitted(node)
            self._tool.start(
                group,
                self._source + entry_points,
                self._options,
                functools.partial(self._install_offsets, group),
                functools.partial(self._end_offsets, group),
            )
        return self._second_builds.get(group)

    def _install_offsets(self, group: Group, binary: Binary, _: Signatures | None) -> None:
        """Helper thread."""
        self.binaries.append((group[0].context, binary))
        for device in group:
            twins = _entries(device, binary.make_kernels())
            for name, entry in self.entries[device].items():
                twin = twins.get(offsets.PREFIX + name)
                # With more registers in use, it might not take the same work-groups.
                if twin is not None and twin.work_group_size >= entry.work_group_size:
                    twin.pointers = offsets.pointers_of(self.signatures[device][name])
                    entry.with_offsets, entry.depth = twin, 1  # Its first launch is to come.

    def _end_offsets(self, group: Group, error: Exception | None) -> None:
        if error is not None:
            message = "Views are copied for this program, as its entry points did not build: %s"
            self._tool.lock.outside(functools.partial(_log.info, message, error))
        group[0].graph.retire((self._second_builds.pop(group),))

    def __del__(self) -> None:
        """Any thread."""
        for context, binary in self.binaries:
            release = functools.partial(context.defer, binary.release, RELEASE_PATIENCE)
            self._tool.progress.post(release)


def _entries(device: DeviceState, kernels: dict[str, api.RawKernel]) -> dict[str, Entry]:
    return {
        name: Entry(device, name, kernels, compiler.work_group_size(kernel, device.hardware))
        for name, kernel in kernels.items()
    }


class Builds:
    def __init__(self, tool: Compiler) -> None:
        self.every: weakref.WeakSet[Build] = weakref.WeakSet()
        self._live: weakref.WeakValueDictionary[Hashable, Build] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[Hashable, Build] = OrderedDict()
        self._tool = tool

    def get(self, devices: list[DeviceState], source: str, options: list[str]) -> Build:
        """An equal build that has not failed, or a new one."""
        key = source, tuple(options), frozenset(devices)
        build = self._live.get(key)
        if build is None or build.error is not None:
            working = [device for device in devices if not device.lost]
            if not working:
                kind = NoDeviceError if len(devices) > 1 else DeviceLostError
                raise kind("Every device that the program is for has been lost.")
            build = self._live[key] = Build(self._tool, working, source, options)
            self.every.add(build)
        self._recent[key] = build
        self._recent.move_to_end(key)
        if len(self._recent) > _RECENT:
            self._recent.popitem(last=False)
        return build

    def stop_compiling(self) -> None:
        self._tool.closing = True

    def close(self) -> list[Binary]:
        """Once the helper threads are gone: wake whoever still waits, and give up every program."""
        binaries = []
        for build in list(self.every):
            while build.unfinished:
                build.end(ClosedError("The runtime was closed during the build."))
            binaries += [binary for _, binary in build.binaries]
        self._recent.clear()
        return binaries
