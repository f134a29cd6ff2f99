"""What a kernel's parameters are, and what the compiler says that their type names stand for."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyopencl as cl

from aiocl._driver import api

PADDING = "aiocl_padding"  # A parameter that only the driver sees.

# As `struct` and NumPy call them.
FORMATS = {
    "char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I",
    "long": "q", "ulong": "Q", "half": "e", "float": "f", "double": "d",
}  # fmt: skip
BUILT_IN = re.compile(rf"({'|'.join(FORMATS)})(2|3|4|8|16)?")

# By name, since PoCL 3.1 gives wrong pixels for a typedef of an image or sampler.
_IMAGE = re.compile(r"image[123]d\w*_t")
_QUALIFIERS = {"const", "volatile", "restrict", "signed", "read_only", "write_only", "read_write"}
_TYPE_NAME = re.compile(r"((?:struct|union|enum) )?(\w+)")
_PLAIN_TYPES = [base + width for base in FORMATS for width in ("", "2", "3", "4", "8", "16")]
_EXTENSIONS = {"half": "cl_khr_fp16", "double": "cl_khr_fp64"}
COMPLEX = {"cfloat_t": "complex64", "cdouble_t": "complex128"}  # pyopencl's names, and NumPy's.
_PYOPENCL_STRUCTS = {("cfloat_t", 8): "float2", ("cdouble_t", 16): "double2"}
_PROBE = "aiocl_type_"


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    type: str  # As the driver spells it: "float4*", "uint", "image2d_t", a typedef's name.
    space: str  # "global", "constant", "local" or "private".
    read_only: bool
    image: bool
    const: bool  # As declared. A kernel that gets round it is not `read_only`.
    # Where the type, or what it points to, has a name of the user's, and the compiler has told:
    plain: str | None = None  # The built-in type that it stands for.
    size: int | None = None

    @property
    def takes_data(self) -> bool:
        """Whether its argument is a buffer or an image."""
        if self.type.endswith("*"):
            return self.space != "local"
        return self.image or self.space in ("global", "constant")

    @property
    def element(self) -> str:
        return self.type.removesuffix("*")

    @property
    def element_size(self) -> int | None:
        if (match := BUILT_IN.fullmatch(self.element)) is None:
            return self.size
        width = int(match[2] or 1)
        return struct.calcsize("=" + FORMATS[match[1]]) * (4 if width == 3 else width)

    def __str__(self) -> str:
        if not self.type.endswith("*"):
            return self.type
        const = "const " if self.const and self.space != "constant" else ""
        return f"{self.space} {const}{self.element} *"


Signatures = dict[str, tuple[Parameter, ...]]


def signatures_of(kernels: Mapping[str, api.RawKernel]) -> Signatures:
    found = {}
    for name, kernel in kernels.items():
        parameters = (_parameter(kernel, index) for index in range(kernel.num_args))
        found[name] = tuple(p for p in parameters if p.name != PADDING)
    return found


def _parameter(kernel: Any, index: int) -> Parameter:
    info = cl.kernel_arg_info
    words = kernel.get_arg_info(index, info.TYPE_NAME).replace("*", " * ").split()
    kept = [word for word in words if word.strip("_") not in _QUALIFIERS]
    spelling = " ".join(kept).replace(" *", "*").replace("unsigned ", "u")
    qualifier = kernel.get_arg_info(index, info.ADDRESS_QUALIFIER)
    space = api.constant_name(cl.kernel_arg_address_qualifier, qualifier).lower()
    image = bool(_IMAGE.fullmatch(spelling))
    const = False
    if image:
        access = kernel.get_arg_info(index, info.ACCESS_QUALIFIER)
        read_only = access == cl.kernel_arg_access_qualifier.READ_ONLY
    else:
        qualifiers = kernel.get_arg_info(index, info.TYPE_QUALIFIER)
        const = bool(qualifiers & cl.kernel_arg_type_qualifier.CONST)
        read_only = space == "constant" or const
    name = kernel.get_arg_info(index, info.NAME)
    return Parameter(name, spelling, space, read_only, image, const)


class Probes:
    """Kernels to add to a program, whose attributes tell what its own type names stand for.

    OpenCL has no query for that, but it gives back a `reqd_work_group_size` without a launch.
    """

    def __init__(self, signatures: Signatures) -> None:
        self._signatures = signatures
        unknown = [p for signature in signatures.values() for p in signature if _is_unknown(p)]
        self._names = sorted({p.element for p in unknown})
        self._by_value = {p.element for p in unknown if p.space == "private"}

    def texts(self) -> list[str]:
        """To try in turn: what a pointer points to may be incomplete, and so have no size."""
        choices = (self._names, self._by_value) if self._names else ()
        return list(dict.fromkeys(self._text(set(sized)) for sized in choices))

    def answers(self, kernels: Mapping[str, api.RawKernel], device: api.Hardware) -> Signatures:
        told: dict[str, dict[str, Any]] = {}
        for index, name in enumerate(self._names):
            size, kind, _ = required_group(kernels[f"{_PROBE}{index}"], device) or (1, 1, 1)
            plain = _PLAIN_TYPES[kind - 2] if kind > 1 else _PYOPENCL_STRUCTS.get((name, size - 1))
            told[name] = {"plain": plain, "size": size - 1 or None}
        return {
            kernel: tuple(replace(p, **told.get(p.element, {})) for p in signature)
            for kernel, signature in self._signatures.items()
        }

    def _text(self, sized: Iterable[str]) -> str:
        """Each of the numbers is one too high, as none may be zero."""
        # The user's macros are over, and may have redefined any of these words.
        words = {word for name in self._names for word in name.split()} | {*_PLAIN_TYPES}
        lines = [f"#undef {word}" for word in sorted(words)]
        for base, extension in _EXTENSIONS.items():
            lines += [
                f"#ifdef {extension}",
                f"#pragma OPENCL EXTENSION {extension} : enable",
                f"#define AIOCL_{base}(test) test",
                "#else",
                f"#define AIOCL_{base}(test) 0",
                "#endif",
            ]
        tests = ["__builtin_types_compatible_p(T, signed char)"]
        for number, plain in enumerate(_PLAIN_TYPES, 1):
            test, base = f"__builtin_types_compatible_p(T, {plain})", plain.rstrip("123468")
            guarded = base in _EXTENSIONS and plain != "half"
            tests.append(f"{number} * " + (f"AIOCL_{base}({test})" if guarded else test))
        lines.append(f"#define AIOCL_KIND(T) (1 + {' + '.join(tests)})")
        for index, name in enumerate(self._names):
            size = f"1 + sizeof({name})" if name in sized else "1"
            lines.append(
                f"__kernel __attribute__((reqd_work_group_size({size}, AIOCL_KIND({name}), 1)))"
                f" void {_PROBE}{index}(int aiocl_unused) {{}}"
            )
        return "\n" + "\n".join(lines) + "\n"


def _is_unknown(parameter: Parameter) -> bool:
    name = parameter.element
    return (
        parameter.space != "local"
        and (parameter.space == "private" or parameter.type.endswith("*"))
        and name not in ("void", "sampler_t")
        and bool(_TYPE_NAME.fullmatch(name))
        and not BUILT_IN.fullmatch(name)
    )


def required_group(kernel: api.RawKernel, device: api.Hardware) -> tuple[int, ...]:
    what: Any = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
    size: Any = kernel.get_work_group_info(what, device)
    return tuple(size) if any(size) else ()
