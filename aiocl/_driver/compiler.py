"""Building programs and reading their signatures. All of it runs in helper threads."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyopencl as cl
from pyopencl import _cl

from aiocl._driver import api
from aiocl._driver.quirks import ignores_argument_sizes, source_name
from aiocl._driver.release import last_release
from aiocl._errors import BuildError

_log = logging.getLogger("aiocl")

# Where <pyopencl-complex.h> and its kin are, which pyopencl lets every kernel include.
PYOPENCL_HEADERS = Path(cl.__file__).parent / "cl"

# pyopencl.Program would add a cache that loses the argument info on some drivers, and
# turn the compiler's remarks into warnings in our thread.
_Program: Any = _cl._Program

# By name, since PoCL 3.1 gives wrong pixels for a typedef of an image or sampler.
_IMAGE = re.compile(r"image[123]d\w*_t")
_BUILT_IN = re.compile(r"(u?(char|short|int|long)|half|float|double)\d*|sampler_t")
_QUALIFIERS = {"const", "volatile", "restrict", "signed", "read_only", "write_only", "read_write"}
_PROBE = "aiocl_sizeof_"
_NO_PARAMETERS = re.compile(r"(\b(?:__)?kernel\b[^;{}]*?\bvoid\s+\w+\s*\(\s*)(?:void)?(?=\s*\))")
_PADDING = "aiocl_padding"


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    type: str  # As the driver spells it: "float4*", "uint", "image2d_t", a typedef's name.
    space: str  # "global", "constant", "local" or "private".
    read_only: bool
    image: bool
    size: int | None = None  # Of a typedef or struct, where the driver would not check it.

    def __str__(self) -> str:
        if not self.type.endswith("*"):
            return self.type
        const = "const " if self.read_only and self.space != "constant" else ""
        return f"{self.space} {const}{self.type[:-1]} *"


Signatures = dict[str, tuple[Parameter, ...]]


class Binary:
    """A program that is built for some devices of one context."""

    def __init__(self, program: Any, devices: list[api.Hardware], options: bytes) -> None:
        self._program = program
        self._devices = _as_listed(program, devices)
        self._options = options
        self.kernels: list[dict[str, api.RawKernel]] = []
        try:
            program._build(options=options, devices=self._devices)
        except cl.Error as error:
            code = api.code_of(error)
            if code in api.LOST | api.OUT_OF_MEMORY:
                raise
            log = self._log() or api.code_name(code)
            self.release()
            where = devices[0].name.strip()
            raise BuildError(f"The program does not build for {where}:\n{log}", log) from None
        finally:
            del program  # A traceback must not keep it, and release it in the loop thread.
        if log := self._log():
            _log.info("The compiler said:\n%s", log)

    @classmethod
    def from_source(
        cls, context: api.Context, devices: list[api.Hardware], source: str, options: list[str]
    ) -> Binary:
        forced = os.environ.get("PYOPENCL_BUILD_OPTIONS", "").split()
        flags = " ".join([*options, *forced, "-cl-kernel-arg-info"])
        try:
            binary = cls(_Program(context, source), devices, os.fsencode(flags))
        except BuildError as error:
            padded = _NO_PARAMETERS.sub(rf"\1int {_PADDING}", source)
            if "ptxas" not in error.log or padded == source:
                raise BuildError(
                    _relocate(str(error), source), _relocate(error.log, source)
                ) from None
            # With argument info on, NVIDIA emits broken code for a kernel that has none.
            return cls.from_source(context, devices, padded, options)
        if ignores_argument_sizes(devices[0]) and (probes := binary._probes()):
            with contextlib.suppress(BuildError):  # A type that has no name at the file's end.
                plain, binary = (
                    binary,
                    cls(_Program(context, source + probes), devices, binary._options),
                )
                plain.release()
        return binary

    def _probes(self) -> str:
        """Kernels whose attributes give the sizes of the typedefs and structs passed by value."""
        types = {
            parameter.type
            for signature in signatures(self.make_kernels()).values()
            for parameter in signature
            if _is_opaque(parameter.type, parameter.space)
        }
        return "".join(
            f"\n__kernel __attribute__((reqd_work_group_size(sizeof({name}), 1, 1)))"
            f" void {_probe_name(name)}(void) {{}}"
            for name in sorted(types)
        )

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
        return cls(_Program(context, devices, images), devices, options)

    def make_kernels(self) -> dict[str, api.RawKernel]:
        """A fresh set. Each device gets its own, since a kernel remembers its arguments."""
        info = self._program.get_info
        has_kernels = info(cl.program_info.NUM_KERNELS)
        names = info(cl.program_info.KERNEL_NAMES).split(";") if has_kernels else []
        kernels = {
            source_name(name): cl.Kernel(self._program, name)
            for name in names
            if name and not name.startswith(_PROBE)
        }
        self.kernels.append(kernels)
        return kernels

    def release(self) -> None:
        if self._program is not None:
            with last_release("Program", self._program.int_ptr):
                for kernels in self.kernels:
                    kernels.clear()
                self._program = None

    def _log(self) -> str:
        logs = []
        for device in self._devices:
            try:
                logs.append(self._program.get_build_info(device, cl.program_build_info.LOG).strip())
            except (cl.Error, UnicodeDecodeError):
                continue
        return "\n".join(dict.fromkeys(filter(None, logs)))


def _relocate(log: str, source: str) -> str:
    """NVIDIA's and Oclgrind's logs ignore `#line` marks, so apply them here."""
    lines = source.split("\n")

    def place(match: re.Match[str]) -> str:
        number = int(match[1])
        for index in reversed(range(min(number - 1, len(lines)))):
            if mark := re.fullmatch(r'#line (\d+) "(.*)"', lines[index]):
                name = re.sub(r"\\(.)", r"\1", mark[2])
                return f"{name}:{int(mark[1]) + number - index - 2}:"
        return match[0]

    return re.sub(r"(?m)(?:<kernel>|^input\.cl):(\d+):", place, log)


def _as_listed(program: Any, devices: list[api.Hardware]) -> list[api.Hardware]:
    """PoCL lists a sub-device's parent in its place, and builds only for what it lists."""
    listed = program.get_info(cl.program_info.DEVICES)
    return [device for device in listed if device in devices] or list(listed)


def signatures(kernels: dict[str, api.RawKernel]) -> Signatures:
    found = {}
    for name, kernel in kernels.items():
        parameters = (_parameter(kernel, index) for index in range(kernel.num_args))
        found[name] = tuple(p for p in parameters if p.name != _PADDING)
    return found


def set_padding(kernels: dict[str, api.RawKernel], signatures: Signatures) -> None:
    for name, kernel in kernels.items():
        if kernel.num_args > len(signatures[name]):
            api.set_bytes(kernel, 0, bytes(4))


def work_group_size(kernel: api.RawKernel, device: api.Hardware) -> int:
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device))


def _parameter(kernel: Any, index: int) -> Parameter:
    info = cl.kernel_arg_info
    words = kernel.get_arg_info(index, info.TYPE_NAME).replace("*", " * ").split()
    kept = [word for word in words if word.strip("_") not in _QUALIFIERS]
    spelling = " ".join(kept).replace(" *", "*").replace("unsigned ", "u")
    qualifier = kernel.get_arg_info(index, info.ADDRESS_QUALIFIER)
    space = api.constant_name(cl.kernel_arg_address_qualifier, qualifier).lower()
    image = bool(_IMAGE.fullmatch(spelling))
    if image:
        access = kernel.get_arg_info(index, info.ACCESS_QUALIFIER)
        read_only = access == cl.kernel_arg_access_qualifier.READ_ONLY
    else:
        const = kernel.get_arg_info(index, info.TYPE_QUALIFIER) & cl.kernel_arg_type_qualifier.CONST
        read_only = space == "constant" or bool(const)
    size = _probed_size(kernel, spelling) if _is_opaque(spelling, space) else None
    return Parameter(kernel.get_arg_info(index, info.NAME), spelling, space, read_only, image, size)


def _is_opaque(spelling: str, space: str) -> bool:
    return space == "private" and not _BUILT_IN.fullmatch(spelling)


def _probe_name(spelling: str) -> str:
    return _PROBE + spelling.encode().hex()


def _probed_size(kernel: Any, spelling: str) -> int | None:
    try:
        probe: Any = cl.Kernel(kernel.program, _probe_name(spelling))
        what = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
        return int(probe.get_work_group_info(what, kernel.context.devices[0])[0]) or None
    except cl.Error:
        return None
