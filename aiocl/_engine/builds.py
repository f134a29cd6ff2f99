"""Building programs off the loop, and sharing equal ones."""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from aiocl._driver import api, compiler
from aiocl._driver.compiler import Binary, Signatures
from aiocl._engine.commands import Entry
from aiocl._engine.site import RELEASE_PATIENCE, Site
from aiocl._errors import ClosedError, DeviceLostError, NoDeviceError, copy_error
from aiocl._loop import Waiters, wake_all

if TYPE_CHECKING:
    from aiocl._engine.core import Engine
    from aiocl._engine.unit import Unit

# Programs that nothing refers to are kept this far back, for jobs that build on each call.
_RECENT = 32


class Build:
    """One source with one set of options, on some devices. It runs on if its callers leave."""

    def __init__(self, engine: Engine, units: list[Unit], source: str, options: list[str]) -> None:
        self.entries: dict[Unit, dict[str, Entry]] = {}
        self.signatures: dict[Unit, Signatures] = {}
        self.binaries: list[tuple[Site, Binary]] = []
        self.error: BaseException | None = None
        self.waiters: Waiters = {}
        self.handle: weakref.ref[Any] | None = None
        self._engine = engine
        groups: dict[Unit | Site, list[Unit]] = {}
        for unit in units:
            groups.setdefault(unit if unit.quirks.builds_apart else unit.site, []).append(unit)
        self.unfinished = len(groups)
        for members in groups.values():
            engine.builders.submit(functools.partial(self._compile, members, source, options))

    def _compile(self, units: list[Unit], source: str, options: list[str]) -> None:
        """Builder thread."""
        site, devices = units[0].site, [unit.hardware for unit in units]
        if units[0].quirks.builds_apart:
            options = [*options, f"-DAIOCL_DEVICE={units[0].index}"]

        def compile_here() -> None:
            binary = Binary.from_source(site.context, devices, source, options)
            self._install(site, units, binary, None)

        def compile_aside() -> None:
            assert site.scratch is not None
            draft = Binary.from_source(site.scratch, devices, source, options)
            try:
                # A program made from a binary need not know its parameters.
                signatures, loader = compiler.signatures(draft.make_kernels()), draft.loader()
            finally:
                draft.release()
            self._engine.mailbox.post(
                site.do,
                lambda: self._attempt(
                    units,
                    lambda: self._install(
                        site, units, Binary.load(site.context, *loader), signatures
                    ),
                ),
                0.0,
            )

        self._attempt(units, compile_here if site.scratch is None else compile_aside)

    def _install(
        self, site: Site, units: list[Unit], binary: Binary, signatures: Signatures | None
    ) -> None:
        """Helper thread. The loop reads none of this before it is told."""
        self.binaries.append((site, binary))
        for unit in units:
            kernels = binary.make_kernels()
            self.signatures[unit] = signatures = signatures or compiler.signatures(kernels)
            compiler.set_padding(kernels, signatures)
            self.entries[unit] = {
                name: Entry(unit, name, kernels, compiler.work_group_size(kernel, unit.hardware))
                for name, kernel in kernels.items()
            }
        self._engine.mailbox.post(self._end, None)

    def _attempt(self, units: list[Unit], step: Callable[[], None]) -> None:
        """Helper thread."""
        try:
            if self._engine.closing:
                raise ClosedError("The runtime was closed during the build.")
            step()
        except api.Error as error:
            self._engine.mailbox.post(self._end, units[0].error("build", api.code_of(error)))
        except Exception as error:
            self._engine.mailbox.post(self._end, error.with_traceback(None))

    def _end(self, error: BaseException | None) -> None:
        self.error = self.error or error
        self.unfinished -= 1
        if not self.unfinished:
            wake_all(self.waiters)

    def __del__(self) -> None:
        """Any thread."""
        for site, binary in self.binaries:
            self._engine.mailbox.post(site.do, binary.release, RELEASE_PATIENCE)


class Builds:
    def __init__(self, engine: Engine) -> None:
        self.live: weakref.WeakValueDictionary[Hashable, Build] = weakref.WeakValueDictionary()
        self.every: weakref.WeakSet[Build] = weakref.WeakSet()
        self._recent: OrderedDict[Hashable, Build] = OrderedDict()
        self._engine = engine

    async def get(self, units: list[Unit], source: str, options: list[str]) -> Build:
        engine = self._engine
        key = source, tuple(options), frozenset(units)
        build = self.live.get(key)
        if build is None or build.error is not None:
            working = [unit for unit in units if not unit.lost]
            if not working:
                kind = NoDeviceError if len(units) > 1 else DeviceLostError
                raise kind("Every device that the program is for has been lost.")
            build = self.live[key] = Build(engine, working, source, options)
            self.every.add(build)
        self._recent[key] = build
        self._recent.move_to_end(key)
        if len(self._recent) > _RECENT:
            self._recent.popitem(last=False)
        if build.unfinished:
            await engine.loop.wait(build.waiters)
        else:
            await engine.checkpoint()
        if build.error is not None:
            self._recent.pop(key, None)
            raise copy_error(build.error)
        return build

    def close(self) -> list[Binary]:
        """Wake whoever still waits, and give up every program."""
        binaries = []
        for build in list(self.every):
            if build.unfinished:
                build.unfinished = 1
                build._end(ClosedError("The runtime was closed during the build."))
            binaries += [binary for _, binary in build.binaries]
        self._recent.clear()
        return binaries
