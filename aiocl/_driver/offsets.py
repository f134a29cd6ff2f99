"""Entry points that add an offset to each pointer, so that a view needs no buffer of its own.

For `kernel void k(global float *x, int n)` this adds

    kernel void aiocl_at_k(global char *aiocl_0, int aiocl_1, long aiocl_offset_0)
    { k((global void *)(aiocl_0 + aiocl_offset_0), aiocl_1); }

An offset is negative for a band, if its device has only that band's rows.
"""

from __future__ import annotations

import struct

from aiocl._driver.signatures import Parameter
from aiocl._source.scan import Source

PREFIX = "aiocl_at_"
# A misaligned vector load crashes, and a cast to a vector does not show in the signature. No
# type needs more than this.
ALIGNMENT = 128

pack = struct.Struct("=q").pack  # An offset as an argument.


def are_safe_for(source: Source, options: list[str]) -> bool:
    """Whether a second build, with entry points, means the same as the first.

    From OpenCL C 2 on, a program may have variables, and each build would get its own. A
    required sub-group size cannot be read back, and so cannot be given to the entry point. A
    header that the scan does not know may have changed in between.
    """
    newer = any(
        option.upper().startswith(("-CL-STD=CL2", "-CL-STD=CL3", "-CL-STD=CLC"))
        for option in options
    )
    return not (newer or source.open_ended or source.mentions("reqd_sub_group_size"))


def lead(distance: int, has_offsets: bool) -> int:
    """Where to put bytes in a new block, if they are this far behind the kernel's pointer."""
    return distance % ALIGNMENT if has_offsets else distance


def pointers_of(signature: tuple[Parameter, ...]) -> list[int]:
    """The positions of the parameters that get an offset, in the order of the offsets."""
    return [i for i, p in enumerate(signature) if p.type.endswith("*") and p.space != "local"]


def entry_point(name: str, signature: tuple[Parameter, ...], group: tuple[int, ...]) -> str:
    pointers = pointers_of(signature)
    if not pointers:
        return ""
    parameters, arguments = [], []
    for index, parameter in enumerate(signature):
        declared, argument = parameter.type, f"aiocl_{index}"
        if index in pointers:
            declared = f"__{parameter.space} char *"
        elif parameter.space == "local":
            declared = "__local void *"
        elif parameter.image:
            declared = f"{'__read_only' if parameter.read_only else '__write_only'} {declared}"
        parameters.append(f"{declared} {argument}")
        if index in pointers:
            argument = f"(__{parameter.space} void *)({argument} + aiocl_offset_{index})"
        arguments.append(argument)
    parameters += [f"long aiocl_offset_{index}" for index in pointers]
    attribute = f"__attribute__((reqd_work_group_size{group})) " if group else ""
    return (
        f"\n__kernel {attribute}void {PREFIX}{name}({', '.join(parameters)})"
        f" {{ {name}({', '.join(arguments)}); }}"
    )
