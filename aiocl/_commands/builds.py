"""Building programs off the loop, and sharing equal ones."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from aiocl._build import offsets
from aiocl._build import preludes as bands
from aiocl._build.alignment import alignment_of
from aiocl._build.compiler import Binary, Recipe
from aiocl._build.limits import limits_of
from aiocl._build.preprocess import code_of
from aiocl._build.scan import Source
from aiocl._build.signatures import Signatures
from aiocl._commands.context import Context
from aiocl._commands.device_state import DeviceState
from aiocl._commands.entry import Entry
from aiocl._core.graph import Graph
from aiocl._core.node import Command, Node
from aiocl._core.progress import Progress
from aiocl._driver import api
from aiocl._driver.quirks import has_doubles
from aiocl._driver.threads import Workers
from aiocl._errors import BuildError, ClosedError, DeviceLostError, NoDeviceError, without_frames
from aiocl._loop import Lock, Waiters
from aiocl._memory.residency import RELEASE_PATIENCE

# Programs that nothing refers to are kept this far back, for jobs that build on each call.
_RECENT = 32

_log = logging.getLogger("aiocl")

Group = tuple[DeviceState, ...]  # Devices that get one binary.
Install = Callable[[Binary, Signatures], None]
K = TypeVar("K")
V = TypeVar("V")


class Compiler:
    """Compiles in the builder threads, and in a scratch context where the driver needs that."""

    def __init__(self, lock: Lock, progress: Progress, builders: Workers) -> None:
        self.lock = lock
        self.progress = progress
        self.closing = False
        # Installed and not released. A Build may go while closing, when nothing runs what it posts.
        self.binaries: set[Binary] = set()
        self._builders = builders

    def release(self, binary: Binary) -> None:
        binary.release()
        self.binaries.discard(binary)

    def start(
        self,
        group: Group,
        recipe: Recipe,
        appendix: str,
        install: Install,
        end: Callable[[Exception | None], None],
    ) -> None:
        """A helper thread calls `install`, and then `end` is called under the lock.

        With an `appendix` to the source, the signatures are not read.
        """
        context = group[0].context

        def attempt(step: Callable[..., None], *args: object) -> None:
            try:
                if self.closing:
                    raise ClosedError("The runtime was closed during the build.")
                step(*args)
            except api.Error as error:
                self.progress.deliver(end, group[0].error("build", api.code_of(error)))
            except Exception as error:
                self.progress.deliver(end, without_frames(error))

        def compile_in(where: api.Context) -> tuple[Binary, Signatures]:
            binary = recipe.compile(where, appendix)
            try:
                return binary, {} if appendix else recipe.signatures(where, binary)
            except BaseException:
                binary.release()
                raise

        def compile_here() -> None:
            install(*compile_in(context.raw))
            self.progress.deliver(end, None)

        def compile_aside() -> None:
            assert context.scratch is not None
            # A program made from a binary need not know its parameters.
            draft, signatures = compile_in(context.scratch)
            try:
                loader = draft.loader()
            except api.Error:
                loader = None
            finally:
                draft.release()
            self.progress.deliver(
                context.defer, functools.partial(attempt, load, loader, signatures), 0.0
            )

        def load(loader: Any, signatures: Signatures) -> None:
            binary = None
            with contextlib.suppress(api.Error, BuildError):  # Some drivers refuse their own.
                binary = loader and Binary.load(context.raw, *loader)
            install(binary or recipe.compile(context.raw, appendix), signatures)
            self.progress.deliver(end, None)

        step = compile_here if context.scratch is None else compile_aside
        self._builders.submit(functools.partial(attempt, step))


class Build:
    """One source with one set of options, on some devices. It runs on if its callers leave."""

    def __init__(
        self, tool: Compiler, devices: list[DeviceState], source: Source, flags: list[str]
    ) -> None:
        self.entries: dict[DeviceState, dict[str, Entry]] = {}
        self.signatures: dict[DeviceState, Signatures] = {}
        self._binaries: list[tuple[Context, Binary]] = []
        self.error: BaseException | None = None
        # Devices without doubles may fail to build what the others can.
        self.excused: dict[DeviceState, BuildError] = {}
        self.refusals: dict[DeviceState, dict[str, int]] = {}  # As in a `Binary`.
        self.waiters: Waiters = {}
        self.handle: weakref.ref[Any] | None = None
        self._node: Node | None = None
        self._tool = tool
        self.source = source
        self._flags = flags
        self.needs_prelude = False  # For its kernels to run in bands,
        self.why_no_bands = ""  # unless they cannot.
        self._additions: dict[Group, offsets.Additions | None] = {}
        # By prelude: the node of a build that is under way, or how it has ended.
        self._variants: dict[tuple[Group, str], Node | Exception | None] = {}
        groups: dict[object, Group] = {}
        for device in devices:
            place = device if device.quirks.builds_apart else device.context
            key = place, has_doubles(device.hardware)
            groups[key] = *groups.get(key, ()), device
        self._group_of = {device: group for group in groups.values() for device in group}
        self._recipes = {group: _recipe(group, source, flags) for group in groups.values()}
        self.unfinished = len(groups)
        for group, recipe in self._recipes.items():
            install, end = (functools.partial(f, group) for f in (self._install, self._end_group))
            tool.start(group, recipe, "", install, end)

    def _install(self, group: Group, binary: Binary, signatures: Signatures) -> None:
        """Helper thread. Nobody reads any of this before `end`."""
        self._keep(group, binary)
        for device in group:
            self.entries[device] = entries = _entries(device, binary.make_kernels(), signatures)
            self.signatures[device] = {name: signatures[name] for name in entries}
            self.refusals[device] = binary.refusals
        signatures = self.signatures[group[0]]
        again = offsets.are_safe_for(self.source, self._flags)
        self.needs_prelude, self.why_no_bands = bands.study(self.source, again)
        limits = {name: entry.limits for name, entry in self.entries[group[0]].items()}
        self._additions[group] = (
            offsets.additions_for(self.source, signatures, limits) if again else None
        )

    def _end_group(self, group: Group, error: Exception | None) -> None:
        if isinstance(error, BuildError) and not has_doubles(group[0].hardware):
            self.excused.update(dict.fromkeys(group, error))
            error = None
        self.end(error)

    def end(self, error: BaseException | None) -> None:
        self.error = self.error or error
        self.unfinished -= 1
        if not self.unfinished:
            if self.excused and not any(has_doubles(device.hardware) for device in self.entries):
                self.error = self.error or next(iter(self.excused.values()))
            self._tool.lock.wake(self.waiters)
            if self._node is not None:
                next(iter(self._group_of)).graph.retire((self._node,))

    def node(self, graph: Graph) -> Node | None:
        """For a command to wait for, or `None` once the build has ended."""
        if self.unfinished and self._node is None:
            self._node = _node_of_a_build(graph)
        return self._node if self.unfinished else None

    def variant(self, device: DeviceState, prelude: str) -> Node | None:
        """Build the program again, with offsets for views, and behind a prelude for bands
        if there is one. Most programs never need either.

        Returns the node to wait for, or `None` if the entries' twins are final.
        """
        group = self._group_of[device]
        if not self.has_tried(device, prelude) and (group, prelude) not in self._variants:
            node = self._variants[group, prelude] = _node_of_a_build(device.graph)
            self._start_variant(group, prelude, self._additions[group], node)
        found = self._variants.get((group, prelude))
        return found if isinstance(found, Node) else None

    def has_tried(self, device: DeviceState, prelude: str) -> bool:
        group = self._group_of[device]
        if (group, prelude) in self._variants:
            return not isinstance(self._variants[group, prelude], Node)
        return not (prelude or self._additions[group])

    def error_of(self, device: DeviceState, prelude: str) -> Exception:
        error = self._variants[self._group_of[device], prelude]
        if isinstance(error, Exception):
            return error
        return BuildError(f"{device.name} refuses the kernel of that second build.", "")

    def refusal(self, device: DeviceState, name: str) -> BuildError | None:
        if (code := self.refusals.get(device, {}).get(name)) is None:
            return None
        return BuildError(
            f"{name} builds, but the driver of {device.name} refuses it with "
            f"{api.code_name(code)}. It may need too many registers, or too much private or local "
            "memory. The program's other kernels work.",
            "",
        )

    def _start_variant(
        self, group: Group, prelude: str, additions: offsets.Additions | None, node: Node
    ) -> None:
        def end(error: Exception | None) -> None:
            if error is not None and additions is not None:
                message = "Some views are copied, as the program does not build with offsets: %s"
                self._tool.lock.outside(functools.partial(_log.info, message, error))
                if (fewer := additions.fewer()) or prelude:
                    self._start_variant(group, prelude, fewer, node)
                    return
            self._variants[group, prelude] = error
            group[0].graph.retire((node,))

        install = functools.partial(self._install_variant, group, prelude)
        recipe = self._recipes[group].behind(prelude)
        if additions is not None and additions.edited:
            recipe = recipe.behind(prelude + additions.prelude, additions.edit)
        self._tool.start(
            group, recipe, f"{additions.appendix if additions else ''}\n", install, end
        )

    def _install_variant(self, group: Group, prelude: str, binary: Binary, _: Signatures) -> None:
        """Helper thread."""
        self._keep(group, binary)
        alignment = alignment_of(code_of(self.source))
        for device in group:
            kernels, signatures = binary.make_kernels(), self.signatures[device]
            twins = _entries(device, kernels, signatures)
            for name in self.entries[device].keys() & twins.keys():
                entry = self.entries[device][name]
                pointers = offsets.pointers_of(signatures[name])
                was_edited = bool(pointers) and kernels[name].num_args > len(signatures[name])
                plain = twins[name] if prelude else entry
                twin = twins[name] if was_edited else twins.get(offsets.PREFIX + name)
                # With more registers in use, it might not take the same work-groups.
                if twin is not None and twin.limits.group_size >= plain.limits.group_size:
                    twin.take_offsets(pointers, alignment)
                    plain.with_offsets = twin
                if prelude:
                    entry.for_bands[prelude] = plain
                entry.depth = 1  # A twin's first launch is to come.

    def _keep(self, group: Group, binary: Binary) -> None:
        self._tool.binaries.add(binary)
        self._binaries.append((group[0].context, binary))

    def __del__(self) -> None:
        """Any thread."""
        for context, binary in self._binaries:
            release = functools.partial(self._tool.release, binary)
            self._tool.progress.post(functools.partial(context.defer, release, RELEASE_PATIENCE))


def _node_of_a_build(graph: Graph) -> Node:
    """It is in the graph, so that the pager sees that a launch's wait will end."""
    node = graph.helper(Command("a build"))
    graph.enter(node, [], [])
    graph.submitted(node)
    return node


def _recipe(group: Group, source: Source, flags: list[str]) -> Recipe:
    apart = [f"-DAIOCL_DEVICE={group[0].serial}"] if group[0].quirks.builds_apart else []
    return Recipe([device.hardware for device in group], source, [*flags, *apart])


def _entries(
    device: DeviceState, kernels: dict[str, api.RawKernel], signatures: Signatures
) -> dict[str, Entry]:
    """An entry point has the signature of its kernel."""
    entries = {}
    for name, kernel in kernels.items():
        signature = signatures.get(name, signatures.get(name.removeprefix(offsets.PREFIX)))
        if signature is not None:
            limits = limits_of(kernel, device.hardware)
            entries[name] = Entry(device, name, kernels, limits, signature)
            if kernel.num_args and not signature:  # It has been padded.
                api.set_bytes(kernel, 0, bytes(4))
    return entries


def keep_recent(recent: OrderedDict[K, V], key: K, value: V) -> None:
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > _RECENT:
        recent.popitem(last=False)


class Builds:
    def __init__(self, tool: Compiler) -> None:
        self.every: weakref.WeakSet[Build] = weakref.WeakSet()
        self._live: weakref.WeakValueDictionary[Hashable, Build] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[Hashable, Build] = OrderedDict()
        self._tool = tool

    def get(self, devices: list[DeviceState], source: Source, flags: list[str]) -> Build:
        """An equal build that has not failed, or a new one."""
        key = source.digest, tuple(flags), frozenset(devices)
        build = self._live.get(key)
        if build is None or build.error is not None:
            working = [device for device in devices if not device.lost]
            if not working:
                kind = NoDeviceError if len(devices) > 1 else DeviceLostError
                raise kind("Every device that the program is for has been lost.")
            build = self._live[key] = Build(self._tool, working, source, flags)
            self.every.add(build)
        keep_recent(self._recent, key, build)
        return build

    def stop_compiling(self) -> None:
        self._tool.closing = True

    def close(self) -> list[Binary]:
        """Once the helper threads are gone: wake whoever still waits, and give up every program."""
        for build in list(self.every):
            while build.unfinished:
                build.end(ClosedError("The runtime was closed during the build."))
        self._recent.clear()
        binaries, self._tool.binaries = self._tool.binaries, set()
        return list(binaries)
