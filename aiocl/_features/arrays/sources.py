"""The programs of array expressions. Only functions and types are in their text: shapes, strides
and numbers are arguments, as `sweeps.py` packs them.

No pointer is `const`. The commands know their own uses, and a build would have to verify that.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from aiocl._features.arrays import elements
from aiocl._features.arrays.elements import DType
from aiocl._features.arrays.sweeps import FIRST, FLAT, GROUP, SECOND, STRIDED, WHOLE, Format
from aiocl._features.expressions import generation


class Input(NamedTuple):
    given: DType | None  # None for a number.
    used: DType


class Fold(NamedTuple):
    """A reduction, in OpenCL C. Its values have the type `V`."""

    definitions: str  # Of `V`, and of `aiocl_reduce(V, V)`.
    neutral: str
    value: str  # From the element `a` and its `position`.
    result: str  # From the value `v` and the `divisor`.


@functools.lru_cache(maxsize=1024)
def elementwise(
    expression: str, inputs: tuple[Input, ...], result: DType, out: DType, format: Format
) -> str:
    buffers = [at for at, each in enumerate(inputs) if each.given is not None]
    parameters = [f"{elements.pointer_to(inputs[at].given or out)}x{at}" for at in buffers]
    parameters.append(f"{elements.pointer_to(out)}y")
    body = []
    for at, (given, used) in enumerate(inputs):
        name, value = elements.name_of(used), f"x{at}"
        if given is None:
            parameters.append(f"{name} {value}")
        else:
            loaded = elements.load(given, value, _at(buffers.index(at)))
            value = elements.convert(loaded, given, used)
        body.append(f"{name} {'abc'[at]} = {value};")
    if result.char == "e" != out.char:
        expression = f"half_of_float({expression})"
    body.append(f"{elements.name_of(result)} v = {expression};")
    body.append(elements.store(out, "y", _at(len(buffers)), elements.convert("v", result, out)))
    code, operands = "\n".join(body), range(len(buffers) + 1)
    vectors = [
        f"{format.integer}{format.width} {name}" for name in ("lengths", *map(_steps, operands))
    ]
    parameters.append("long4 origins")
    same = "".join(f"long offset{k} = i;\n" for k in operands)
    kernels = {
        FLAT: (parameters, same + code),
        STRIDED: (parameters + vectors, _offsets(format, "i", "lengths", operands) + code),
    }
    return generation.for_each_index(kernels, elements.preamble(inputs[0].used, code))


def _at(operand: int) -> str:
    return f"origins.s{operand} + offset{operand}"


def _steps(operand: int) -> str:
    return f"steps{operand}"


def _offsets(format: Format, index: str, lengths: str, operands: range) -> str:
    """Statements that declare each operand's offset from its origin, for a flat index."""
    kind, rank = format.integer, f"{lengths}.s{format.width - 1:x}"

    def moved(axis: int, by: str) -> str:
        return "".join(f" offset{k} += ({kind}){by} * steps{k}.s{axis:x};" for k in operands)

    lines = [f"u{kind} rest = {index};" + "".join(f" {kind} offset{k} = 0;" for k in operands)]
    for axis in range(1, format.width - 1):
        length = f"(u{kind}){lengths}.s{axis:x}"
        step = moved(axis, f"(rest % {length})")
        lines.append(f"if ({rank} > {axis}) {{{step} rest /= {length};")
    return "\n".join([*lines, "}" * (format.width - 2) + moved(0, "rest"), ""])


# Every step is in a fixed order, so equal sizes give equal bits. A GPU wants neighbouring
# work-items to read neighbouring elements, and a CPU wants each to read its own in a row.
_REDUCTION = """
static V {kernel}_at({x}x, long at, long position) {{ {value} }}
#undef AT
#define AT(k) {kernel}_at(x, start + (k) * steps2.s0, origins.s2 + (k) * steps3.s0)

kernel void {kernel}(
    {x}x, {y}y, long4 origins, {vector} kept, {vector} steps0, {vector} steps1,
    {vector} reduced, {vector} steps2, {vector} steps3, long8 numbers
) {{
    local V values[{group}];
    {index} results = numbers.s0, end = numbers.s1, splits = numbers.s3;
    long divisor = numbers.s5;
    uint me = get_local_id(0), lanes = numbers.s2, width = get_local_size(0) / lanes;
    uint lane = numbers.s4 ? me / width : me % lanes, gap = numbers.s4 ? width : 1;
    uint tiles = (uint)get_num_groups(0) / splits, split = (uint)get_group_id(0) / tiles;
    {index} mine = (uint)get_group_id(0) % tiles * width + (numbers.s4 ? me % width : me / lanes);
    {kept_offsets}
    long start = origins.s0 + offset0, target = origins.s1 + offset1 + split;
    {index} i = split * lanes + lane, aiocl_step = splits * lanes;
#if defined(__x86_64__) || defined(__aarch64__)
    {index} share = (end + aiocl_step - 1) / aiocl_step;
    i *= share, end = min(i + share, end), aiocl_step = 1;
#endif
    if (mine >= results) end = 0;
    V v = {neutral};
    if (reduced.s{last} < 2) {{
        for (; i + 7 * aiocl_step < end; i += 8 * aiocl_step) v = aiocl_reduce(v, {eight});
        for (; i < end; i += aiocl_step) v = aiocl_reduce(v, AT(i));
    }}
    while (i < end) {{
        V some = {neutral};
        for (int left = 64; left && i < end; left--, i += aiocl_step) {{
            {reduced_offsets}
            some = aiocl_reduce(some, {kernel}_at(x, start + offset2, origins.s2 + offset3));
        }}
        v = aiocl_reduce(v, some);
    }}
    values[me] = v;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint others = lanes / 2; others; others /= 2) {{
        if (lane < others) values[me] = aiocl_reduce(values[me], values[me + others * gap]);
        barrier(CLK_LOCAL_MEM_FENCE);
    }}
    if (!lane && mine < results) {{
        v = values[me];
        {store}
    }}
}}
"""


@functools.lru_cache(maxsize=1024)
def reduction(fold: Fold, given: DType, used: DType, out: DType, format: Format) -> str:
    """It has one kernel that does it all, and one for each of two stages."""
    loaded = elements.convert(elements.load(given, "x", "at"), given, used)
    # The values between the stages go as bytes: the size of a struct would cost another build.
    elemental = elements.pointer_to(given), f"T a = {loaded}; return {fold.value};"
    partial = "global uchar *", "return ((global V *)x)[at];"
    final = elements.pointer_to(out), elements.store(out, "y", "target", fold.result)
    added = (
        "global V *slot = (global V *)y + target; *slot = origins.s3 ? aiocl_reduce(*slot, v) : v;"
    )
    stages = {
        WHOLE: elemental + final,
        FIRST: (*elemental, "global uchar *", added),
        SECOND: partial + final,
    }
    code = fold.definitions + "".join(
        _REDUCTION.format(
            kernel=kernel,
            x=x,
            value=value,
            y=y,
            store=store,
            neutral=fold.neutral,
            group=GROUP,
            index=format.integer,
            vector=f"{format.integer}{format.width}",
            last=f"{format.width - 1:x}",
            kept_offsets=_offsets(format, "mine", "kept", range(2)),
            reduced_offsets=_offsets(format, "i", "reduced", range(2, 4)),
            eight=generation.eight_steps("AT({})"),
        )
        for kernel, (x, value, y, store) in stages.items()
    )
    return generation.headed(elements.preamble(used, code), code)
