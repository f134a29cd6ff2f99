"""NumPy's element types in OpenCL C: loading, converting and storing them.

A bool is a `uchar`, and a complex number a vector of two. A `float16` is computed as a `float`, as
NumPy does, and so needs no extension.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from aiocl._features.arrays import helpers

DType: TypeAlias = "np.dtype[Any]"

_NAMES = {
    "b1": "uchar",
    "i1": "char",
    "i2": "short",
    "i4": "int",
    "i8": "long",
    "u1": "uchar",
    "u2": "ushort",
    "u4": "uint",
    "u8": "ulong",
    "V16": "uint4",
    "f2": "float",
    "f4": "float",
    "f8": "double",
    "c8": "float2",
    "c16": "double2",
}
_ROUNDING = """
static float half_of_{0}({0} a) {{
    ushort bits;
    vstore_half(a, 0, (private half *)&bits);
    return vload_half(0, (private half *)&bits);
}}
"""


def is_number(dtype: DType) -> bool:
    return dtype.kind != "V" and dtype.str[1:] in _NAMES


def is_double(dtype: DType) -> bool:
    return name_of(dtype).startswith("double")


def name_of(dtype: DType) -> str:
    """Of a value."""
    return _NAMES[dtype.str[1:]]


def pointer_to(dtype: DType) -> str:
    return f"global {'half' if dtype.char == 'e' else name_of(dtype)} *"


def load(dtype: DType, pointer: str, index: str) -> str:
    if dtype.char == "e":
        return f"vload_half(0, {pointer} + {index})"
    return f"({pointer}[{index}] != 0)" if dtype.kind == "b" else f"{pointer}[{index}]"


def store(dtype: DType, pointer: str, index: str, value: str) -> str:
    if dtype.char == "e":
        return f"vstore_half({value}, 0, {pointer} + {index});"
    return f"{pointer}[{index}] = {value};"


def convert(value: str, source: DType, target: DType) -> str:
    """As `astype`."""
    name = name_of(target)
    if source == target:
        return value
    if target.kind == "b":
        return f"any({value} != 0)" if source.kind == "c" else f"({value} != 0)"
    if target.kind == "c":
        return f"convert_{name}({value})" if source.kind == "c" else f"({name})({value}, 0)"
    if source.kind == "c":
        value = f"{value}.x"
    if target.char == "e":
        return f"half_of_{'double' if is_double(source) else 'float'}({value})"
    if source.kind in "fc" and target.kind in "iu":
        # A negative float wraps round in an unsigned type. A plain cast leaves that undefined.
        if name == "ulong":
            return f"({value} < 0 ? (ulong)convert_long_sat({value}) : convert_ulong_sat({value}))"
        value = f"convert_{'long' if name in ('uint', 'long') else 'int'}_sat({value})"
    return f"({name})({value})"


def preamble(dtype: DType, code: str) -> str:
    """What `code` needs, if it computes in this type."""
    name, suffix = name_of(dtype), "" if is_double(dtype) else "##_F"
    lines = [
        "#pragma OPENCL FP_CONTRACT OFF",  # NumPy rounds after each step.
        f"typedef {name} T;",
        f"typedef {name.removesuffix('2')} R;",
        f"typedef {'ulong' if dtype.itemsize == 8 else 'uint'} U;",
        f"#define REAL(constant) constant{suffix}",
        *(_ROUNDING.format(each) for each in ("float", "double") if f"half_of_{each}" in code),
        helpers.needed_by(code),
    ]
    return "\n".join(lines)


def packer_for(dtype: DType) -> Callable[[Any], bytes]:
    """Makes a number a kernel's argument. NumPy refuses a Python int that does not fit."""

    def by_numpy(value: Any) -> bytes:
        with np.errstate(over="ignore"):
            element = np.array(value, dtype)
        return (element.astype("float32") if dtype.char == "e" else element).tobytes()

    if dtype.char in "eFD":
        return by_numpy
    pack = struct.Struct(dtype.char).pack

    def quickly(value: Any) -> bytes:
        try:
            return pack(value)
        except (struct.error, OverflowError, TypeError):
            return by_numpy(value)

    return quickly
