"""Making a band of a launch look to its kernel like the whole launch.

A band is launched with a global offset, which gives `get_global_id` the right values. A program
that may ask for more is built again behind a *prelude* that redefines those functions. They need
the whole launch's size, even in helpers that get no argument. So that travels as the global offset
of another dimension, the *carrier*, and one build serves all sizes.
"""

from __future__ import annotations

import functools
import re

from aiocl._build.scan import Source
from aiocl._errors import BuildError, copy_error

Size = tuple[int, ...]

MOST = 1 << 31  # A driver may keep offsets in 32 bits.

_NAMES = "global_size|num_groups|group_id|global_offset|global_linear_id"
# Pasted tokens may spell any name.
_MAY_ASK = re.compile(rf"get_(?:{_NAMES})|##|%:%:|\?\?[=/]")
_GETS_ROUND = re.compile(
    rf"(?:undef|ifn?def|defined?)[\s(]+get_(?:{_NAMES}|global_id|work_dim)\b"
    r"|%n?ctaid|%envreg|ptx_sreg_n?ctaid|amdgcn_(?:workgroup_id|grid_size|dispatch_ptr)"
    r"|__ockl_get_|__spirv_(?:BuiltIn)?(?:Global|Workgroup|NumWorkgroups)"
)


def study(source: Source, can_be_built_again: bool) -> tuple[bool, str]:
    """Whether a program's bands need the prelude, and why they cannot be had, if so."""
    code = source.text()
    if found := _GETS_ROUND.search(code):
        return False, f'it has "{found[0]}", and so may learn of the launch in a way of its own'
    if source.open_ended:
        return False, "macros put a header's name together, so aiocl cannot see all its code"
    found = _MAY_ASK.search(code)
    if found and not can_be_built_again:
        return False, (
            f'it has "{found[0]}", which takes a second build to give the whole launch\'s values. '
            "A program for OpenCL C 2 or later, or with a required sub-group size, gets none"
        )
    return bool(found), ""


def explained(kernel: str, error: Exception) -> BaseException:
    """The error of a build behind the prelude, for a band that needed it."""
    if not isinstance(error, BuildError):
        return copy_error(error)
    return BuildError(
        f"{kernel} cannot be split: its program does not build when get_global_id and its kin are "
        f"macros. If it declares or defines one of them, rename or remove that.\n{error}",
        error.log,
    )


def _carrier(dim: int) -> int:
    return 1 if dim == 0 else 0


def sizes_of(
    work: Size, group: Size, dim: int, lo: int, hi: int, carries: bool
) -> tuple[Size, Size, Size]:
    """The global size, the local size and the offset for the work-items `lo:hi` along `dim`."""
    if carries and len(work) == 1:
        work, group = (*work, 1), (*group, 1)
    offset = [0] * len(work)
    offset[dim] = lo
    if carries:
        offset[_carrier(dim)] = work[dim]
    return (*work[:dim], hi - lo, *work[dim + 1 :]), group, tuple(offset)


@functools.cache
def prelude(dim: int, dimensions: int) -> str:
    carrier = _carrier(dim)
    whole = f"get_global_offset({carrier})"
    bodies = {
        "global_id": f"get_global_id(d) - (d == {carrier} ? {whole} : 0)",
        "global_size": f"d == {dim} ? {whole} : get_global_size(d)",
        "num_groups": f"d == {dim} ? {whole} / get_local_size({dim}) : get_num_groups(d)",
        "group_id": (
            f"get_group_id(d) + (d == {dim} ? get_global_offset({dim}) / get_local_size({dim}) : 0)"
        ),
        "global_offset": "d & 0",
    }
    lines = [
        f"size_t aiocl_{name}(uint d);\n"  # Apple's compiler warns of a function with no prototype.
        f"__attribute__((always_inline)) size_t aiocl_{name}(uint d) {{ return {body}; }}"
        for name, body in bodies.items()
    ]
    macros = {f"get_{name}": f"aiocl_{name}" for name in bodies}
    macros["get_work_dim()"] = f"{dimensions}u"
    macros["get_global_linear_id()"] = (
        "((get_global_id(2) * get_global_size(1) + get_global_id(1)) * get_global_size(0)"
        " + get_global_id(0))"
    )
    for name, value in macros.items():
        lines += [f"#undef {name.removesuffix('()')}", f"#define {name} {value}"]
    return "\n".join(lines) + "\n"
