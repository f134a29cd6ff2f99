"""Building programs. All of it runs in helper threads."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyopencl as cl
from pyopencl import _cl

from aiocl._build.headers import Edit, Inputs
from aiocl._build.preprocess import code_of
from aiocl._build.scan import Source
from aiocl._build.signatures import PADDING, Probes, Signatures, signatures_of
from aiocl._build.text import encoded, without_comments
from aiocl._build.turns import Turns
from aiocl._build.writes import Fate, Pointers
from aiocl._driver import api
from aiocl._driver.quirks import cache_sees_headers, crashes_at_a_release_in_a_build, source_name
from aiocl._driver.release import last_release
from aiocl._errors import BuildError

_log = logging.getLogger("aiocl")

# Where <pyopencl-complex.h> and its kin are, which pyopencl lets every kernel include.
PYOPENCL_HEADERS = Path(cl.__file__).parent / "cl"

# pyopencl.Program would add a cache that loses the argument info on some drivers, and
# turn the compiler's remarks into warnings in our thread.
_Program: Any = _cl._Program

_NO_PARAMETERS = re.compile(r"(\b(?:__)?kernel\b[^;{}]*?\bvoid\s+\w+\s*\(\s*)(?:void)?(?=\s*\))")
# Errors, since the log of a build that succeeds may lack its warnings.
_KEEP_CONST = "".join(
    f'#pragma clang diagnostic error "-W{name}"\n'
    for name in (
        "cast-qual",
        "incompatible-pointer-types",
    )  # The second includes a discarded const.
)
_SILENCES = re.compile(
    r"diagnostic\s+(?:ignored|warning)\s+\S*-W(?:cast|incompat|every)|system_header"
)
# With -Werror, a file that is right as a header should build as the main one, comments and all.
_LENIENT = "".join(
    f'#pragma clang diagnostic ignored "-W{name}"\n'
    for name in ("unknown-warning-option", "comment", "pragma-once-outside-header")
)
_turns = Turns()


class Binary:
    """A program that is built for some devices of one context."""

    def __init__(
        self, context: api.Context, devices: list[api.Hardware], options: bytes, *contents: object
    ) -> None:
        # No variable may refer to it, or `release` would not be the last to let go.
        self._program = _Program(context, *contents)
        self._devices = _as_listed(self._program, devices)
        self._options = options
        self.kernels: list[dict[str, api.RawKernel]] = []
        self.refusals: dict[str, int] = {}  # The codes of the kernels that cannot be made.
        self._takes_turns = crashes_at_a_release_in_a_build(devices[0])
        try:
            with _turns.building() if self._takes_turns else contextlib.nullcontext():
                self._program._build(options=options, devices=self._devices)
        except cl.Error as error:
            code = api.code_of(error)
            try:
                if code in api.LOST | api.OUT_OF_MEMORY:
                    raise
                raise _build_error(devices[0], self.log() or api.code_name(code), []) from None
            finally:
                self.release()

    def loader(self) -> tuple[list[api.Hardware], list[bytes], bytes]:
        """What `load` needs to put this program into another context."""
        images = dict(
            zip(
                self._program.get_info(cl.program_info.DEVICES),
                self._program.get_info(cl.program_info.BINARIES),
                strict=True,
            )
        )
        return self._devices, [images[device] for device in self._devices], self._options

    @classmethod
    def load(
        cls, context: api.Context, devices: list[api.Hardware], images: list[bytes], options: bytes
    ) -> Binary:
        return cls(context, devices, options, devices, images)

    def make_kernels(self) -> dict[str, api.RawKernel]:
        """A fresh set. Each device gets its own, since a kernel remembers its arguments.

        Apple's and Intel's GPU drivers build a kernel that is too large, and refuse it only here.
        """
        info = self._program.get_info
        has_kernels = info(cl.program_info.NUM_KERNELS)
        names = info(cl.program_info.KERNEL_NAMES).split(";") if has_kernels else []
        kernels: dict[str, api.RawKernel] = {}
        self.kernels.append(kernels)
        for name in filter(None, names):
            try:
                kernels[source_name(name)] = cl.Kernel(self._program, name)
            except cl.Error as error:
                if api.code_of(error) in api.LOST | api.OUT_OF_MEMORY:
                    raise
                self.refusals[source_name(name)] = api.code_of(error)
        return kernels

    def release(self) -> None:
        if self._takes_turns:
            _turns.release(self._release)
        else:
            self._release()

    def _release(self) -> None:
        if self._program is not None:
            with last_release("Program", self._program.int_ptr):
                for kernels in self.kernels:
                    while kernels:  # Newest first, or PoCL takes quadratic time.
                        kernels.popitem()
                self._program = None

    def log(self) -> str:
        logs = []
        for device in self._devices:
            try:
                logs.append(self._program.get_build_info(device, cl.program_build_info.LOG).strip())
            except (cl.Error, UnicodeDecodeError):
                continue
        return "\n".join(dict.fromkeys(filter(None, logs)))


class Recipe:
    """How one source is compiled for some devices. It learns as it goes; one thread at a time."""

    def __init__(self, devices: list[api.Hardware], source: Source, flags: list[str]) -> None:
        self._devices = devices
        self._source = source
        self._flags = flags
        self._from_copies = False
        self._remarks: str | None = None
        self._prelude = ""
        self._edits: tuple[Edit, ...] = ()

    def behind(self, prelude: str, *edits: Edit) -> Recipe:
        """A recipe of its own, for the same source with this text in front."""
        recipe = copy.copy(self)
        recipe._prelude, recipe._edits = prelude, (*self._edits, *edits)
        return recipe

    def compile(self, context: api.Context, appendix: str = "") -> Binary:
        """Each time from the same contents, whatever has become of the files."""
        try:
            binary = self._compile_as_found(context, appendix)
        except BuildError as error:
            if self._is_outdated():
                pass
            elif _pad not in self._edits and "ptxas" in error.log:
                # With argument info on, NVIDIA emits broken code for a kernel that has none.
                self._edits = _pad, *self._edits
            else:
                raise
        else:
            if not self._is_outdated():
                return binary
            binary.release()
        return self.compile(context, appendix)

    def signatures(self, context: api.Context, binary: Binary) -> Signatures:
        """Types of the user's take another build, and so does a `const` that is in doubt."""
        plain = signatures_of(binary.make_kernels())
        return self._with_writes(context, self._with_types(context, plain))

    def _with_writes(self, context: api.Context, signatures: Signatures) -> Signatures:
        """A `const` pointer that its kernel may write through is not read-only."""
        asked = [
            (name, parameter.name)
            for name, signature in signatures.items()
            for parameter in signature
            if parameter.const and parameter.space == "global"
        ]
        if not asked:
            return signatures
        pointers = Pointers(code_of(self._source))
        fates = {each: pointers.fate_of(*each) for each in asked}
        written = {each for each in asked if Fate.WRITTEN in fates[each]}
        doubtful = {each for each in asked if Fate.DOUBTFUL in fates[each]} - written
        if doubtful and self._may_drop_const(context):
            written |= doubtful
        return {
            name: tuple(replace(p, read_only=False) if (name, p.name) in written else p for p in ps)
            for name, ps in signatures.items()
        }

    def _may_drop_const(self, context: api.Context) -> bool:
        if _SILENCES.search(self._source.text()):
            return True
        strict = self.behind(_KEEP_CONST)
        strict._flags = [flag for flag in self._flags if flag != "-w"]  # It would silence them.
        try:
            strict.compile(context).release()
        except BuildError as error:
            _log.debug("The program drops a const: %s", error.log)
            return True
        return False

    def _with_types(self, context: api.Context, plain: Signatures) -> Signatures:
        probes = Probes(plain)
        for text in probes.texts():
            try:
                probed = self.compile(context, text)
            except BuildError as error:
                _log.debug("The compiler does not tell the parameters' types: %s", error.log)
                continue
            try:
                return probes.answers(probed.make_kernels(), self._devices[0])
            finally:
                probed.release()
        return plain

    def _is_outdated(self) -> bool:
        """Whether the files that were just compiled have changed since the scan."""
        if self._from_copies or not self._source.has_changed():
            return False
        self._from_copies = True
        return True

    def _compile_as_found(self, context: api.Context, appendix: str) -> Binary:
        source, device = self._source, self._devices[0]
        with Inputs(source, self._from_copies, self._edits) as inputs:
            stamp = "" if cache_sees_headers(device) else f"// {source.digest}\n"
            stamp += _LENIENT if "-Werror" in self._flags else ""
            text = stamp + self._prelude + inputs.text + appendix
            options = os.fsencode(" ".join([*inputs.flags, *self._flags, "-cl-kernel-arg-info"]))
            try:
                binary = Binary(context, self._devices, options, encoded(text))
            except BuildError as error:
                log = inputs.relocate(error.log, text)
                raise _build_error(device, log, self._flags) from None
        if self._remarks is None:
            self._remarks = inputs.relocate(binary.log(), text)
            if self._remarks:
                _log.info("The compiler said:\n%s", self._remarks)
        return binary


def _pad(text: str) -> str:
    return _NO_PARAMETERS.sub(rf"\1int {PADDING}", without_comments(text))


def _build_error(device: api.Hardware, log: str, flags: list[str]) -> BuildError:
    how = f" with the options {' '.join(flags)}" if flags else ""
    return BuildError(f"The program does not build for {device.name.strip()}{how}:\n{log}", log)


def _as_listed(program: Any, devices: list[api.Hardware]) -> list[api.Hardware]:
    """PoCL lists a sub-device's parent in its place, and builds only for what it lists."""
    listed = program.get_info(cl.program_info.DEVICES)
    return [device for device in listed if device in devices] or list(listed)
