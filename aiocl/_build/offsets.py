"""Kernels that add an offset to each pointer, so that a view needs no buffer of its own.

For `kernel void k(global float *x, int n)`, a second build has the *entry point*

    kernel void aiocl_at_k(global char *aiocl_0, int aiocl_1, long aiocl_offset_0)
    { k((global void *)(aiocl_0 + aiocl_offset_0), aiocl_1); }

OpenCL does not define a call of a kernel that declares `local` variables, and PoCL then shares them
among all work-groups. So such a kernel is *edited* instead: it gets the offsets as parameters of
its own, and moves its pointers in its first statement.

An offset is negative for a band, if its device has only that band's rows.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from aiocl._build.alignment import WIDEST
from aiocl._build.limits import Limits
from aiocl._build.preprocess import code_of
from aiocl._build.scan import Source
from aiocl._build.signatures import Parameter, Signatures
from aiocl._build.text import without_comments, without_literals

PREFIX = "aiocl_at_"
ALIGNMENT = WIDEST  # An offset that is a multiple of this suits any program.

pack = struct.Struct("=q").pack  # An offset as an argument.

_GAP = r"[\s\\]*+"
_BRACKETED = r"\((?:[^(){};]++|\((?:[^(){};]++|\((?:[^(){};]++|\([^(){};]*+\))*+\))*+\))*+\)"
_ATTRIBUTES = rf"(?:__attribute__{_GAP}{_BRACKETED}{_GAP})*+"
_FIRST_PRAGMAS = (
    r"(?:\s*+\#\s*+pragma\s++(?:OPENCL|STDC|clang\s++fp)\b.*\n)*+"  # No statement precedes them.
)
_OTHER_HEADS = r"(?:(?:\#\s*+el[^{};]*?)?\#\s*+endif\s*+)?"  # Where an `#if` chooses the head.
_NAME = rf"\w++(?:{_GAP}\#\#{_GAP}\w++)*+(?:{_GAP}{_BRACKETED}(?={_GAP}\())?"
# Macros may make a kernel's name. So every function that may be one is edited, and the compiler
# picks its additions by that name: AIOCL_ADD(more, k) is aiocl_more_of_k() if that is listed.
_CHOICE = """
#define AIOCL_NOTHING()
#define AIOCL_SECOND(a, b, ...) b
#define AIOCL_LISTED(...) AIOCL_SECOND(__VA_ARGS__, AIOCL_NOTHING, ~)()
#define AIOCL_PASTED(part, name) AIOCL_LISTED(aiocl_##part##_for_##name)
#define AIOCL_ADD(part, name) AIOCL_PASTED(part, name)
"""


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


@dataclass(frozen=True, slots=True)
class Additions:
    """What gives offsets to the kernels of one program."""

    appendix: str  # The entry points.
    prelude: str  # The macros that `edit` uses.
    edited: tuple[str, ...]

    def fewer(self) -> Additions | None:
        """What to try if these do not build."""
        return Additions(self.appendix, "", ()) if self.edited and self.appendix else None

    def edit(self, text: str) -> str:
        """Mark the end of each kernel's parameters, and the start of its body."""
        text = without_comments(text)
        names = "|".join(map(re.escape, self.edited))
        heads = rf"""(?: \bvoid\b{_GAP}{_ATTRIBUTES} | \b(?=(?:{names})\b) )
            (?P<name>{_NAME}) {_GAP} (?:\){_GAP})? (?P<parameters>{_BRACKETED}) {_GAP}{_ATTRIBUTES}
            (?= (?P<opening> {_OTHER_HEADS} \{{ {_FIRST_PRAGMAS}) | ; )"""
        marks: set[tuple[int, str]] = set()
        for head in re.finditer(heads, without_literals(text), re.VERBOSE):
            name = re.sub(r"[\s\\]+", " ", head["name"])
            marks.add((head.end("parameters") - 1, f" AIOCL_ADD(more, {name})"))
            if head["opening"]:
                marks.add((head.end("opening"), f" AIOCL_ADD(first, {name}) "))
        parts: list[str] = []
        done = 0
        for at, mark in sorted(marks):
            parts += text[done:at], mark
            done = at
        return "".join([*parts, text[done:]])


def additions_for(
    source: Source, signatures: Signatures, limits: Mapping[str, Limits]
) -> Additions | None:
    names = [name for name, signature in signatures.items() if pointers_of(signature)]
    # PoCL 5 reports no local memory for any kernel, so the text is asked too.
    in_text = _with_local_variables(source, names)
    edited = tuple(name for name in names if limits[name].declares_local or name in in_text)
    called = [name for name in names if name not in edited]
    appendix = "".join(_entry_point(k, signatures[k], limits[k].required) for k in called)
    prelude = "".join(_macros(name, signatures[name]) for name in edited)
    return Additions(appendix, prelude and _CHOICE + prelude, edited) if names else None


def _with_local_variables(source: Source, names: list[str]) -> set[str]:
    """The kernels that may declare some: by that word, or by a typedef or a macro that has it."""
    if not re.search(r"\b(?:__)?local\b", source.text()):
        return set()
    code, words, in_typedef = code_of(source), {"local", "__local"}, False
    for at in code.level(0, len(code.tokens)):
        in_typedef = code.tokens[at] == "typedef" or (in_typedef and code.tokens[at] != ";")
        if in_typedef and code.tokens[at] in words:
            words |= code.typedefs
    words |= {macro for macro, brought in code.opaque.items() if not words.isdisjoint(brought)}
    return {
        name
        for name in names
        if name not in code.functions
        or any(not words.isdisjoint(code.mentions(each)) for each in code.functions[name])
    }


def _macros(name: str, signature: tuple[Parameter, ...]) -> str:
    more = first = ""
    for index in pointers_of(signature):
        pointer, space = signature[index].name, signature[index].space
        more += f", long aiocl_offset_{index}"
        # The comma drops the const of a `T *const`, which could not be assigned.
        first += (
            f"*(__typeof__(((void)0, {pointer})) *)&{pointer} = "
            f"(__{space} void *)((__{space} char *){pointer} + aiocl_offset_{index}); "
            f"aiocl_offset_{index} = 0; "  # Two spellings of its name may both mark one body.
        )
    return "".join(
        f"#define aiocl_{part}_for_{name} ~, aiocl_{part}_of_{name}\n"
        f"#define aiocl_{part}_of_{name}() {text}\n"
        for part, text in (("more", more), ("first", first))
    )


def _entry_point(name: str, signature: tuple[Parameter, ...], group: tuple[int, ...]) -> str:
    pointers = pointers_of(signature)
    parameters, arguments = [], []
    for index, parameter in enumerate(signature):
        declared, argument = parameter.type, f"aiocl_{index}"
        if index in pointers:
            declared = f"__{parameter.space} char *"
        elif parameter.space == "local":  # NVIDIA aligns the memory for the type that it is given.
            declared = f"__local {declared}"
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
