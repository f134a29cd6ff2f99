"""The OpenCL C for elementwise kernels and reductions, made from pyopencl's words for them.

The user's text stands once, in a function of `i`, under `#line` marks that name it in a log. Each
kernel that calls this has a *spreading* twin, for calls with a range, or in which a buffer of one
element is indexed with `[i]`. So the usual one pays nothing for those. An elementwise kernel has a
*looping* twin too, for more elements than a launch may have work-items.
"""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from aiocl._build.code import Code
from aiocl._build.text import clean, with_code_edited, without_comments
from aiocl._features.expressions.reach import Reach, reaches

EACH, SPREADING, LOOPING, FINAL = "aiocl_each", "aiocl_spreading", "aiocl_looping", "aiocl_final"
MOST_ARGUMENTS = 64  # One bit for each says whether it is spread.

_INDEXED = re.compile(r"(?:\.|->)\s*\w+|\b([A-Za-z_]\w*)\s*\[\s*i\s*\]")  # Unless it is a member.
_DECLARATION = re.compile(r"\w[\w\s]*?(?:\s|(\*)[\w\s]*?)\b([A-Za-z_]\w*)")
_SPACE = re.compile(r"\b(?:__)?(global|constant|local|private)\b")

_HEAD = """
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define PYOPENCL_DEFINE_CDOUBLE
#endif
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
#define PYOPENCL_ELWISE_CONTINUE return
#define AIOCL_AT(bit) (aiocl_spread >> bit & 1 ? 0 : i)
"""

_ELEMENTWISE = """
kernel void {kernel}({declared}, long aiocl_n{more}) {{
    long i = get_global_id(0);
    if (i < aiocl_n) {one};
}}
"""

_LOOP = """
kernel void {kernel}({declared}, long aiocl_n{more}) {{
    for (long i = get_global_id(0); i < aiocl_n; i += get_global_size(0))
        {one};
}}
"""

# Every step is in a fixed order, so equal sizes give equal bits. A GPU wants neighbouring
# work-items to read neighbouring elements, and a CPU wants each to read its own in a row.
_REDUCTION = """
kernel void {kernel}({declared}, long aiocl_n{more}, global aiocl_value *aiocl_out) {{
    local aiocl_value aiocl_sums[AIOCL_GROUP];
    long aiocl_step = get_global_size(0), i = get_global_id(0), aiocl_end = aiocl_n;
#if defined(__x86_64__) || defined(__aarch64__)
    long aiocl_share = (aiocl_n + aiocl_step - 1) / aiocl_step;
    i *= aiocl_share, aiocl_end = i + aiocl_share < aiocl_n ? i + aiocl_share : aiocl_n;
    aiocl_step = 1;
#endif
    aiocl_value aiocl_sum = aiocl_neutral();
    for (; i + 7 * aiocl_step < aiocl_end; i += 8 * aiocl_step)
        aiocl_sum = aiocl_reduce(aiocl_sum, {eight});
    for (; i < aiocl_end; i += aiocl_step) aiocl_sum = aiocl_reduce(aiocl_sum, {one});
    int aiocl_me = get_local_id(0);
    aiocl_sums[aiocl_me] = aiocl_sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int aiocl_half = get_local_size(0) / 2; aiocl_half; aiocl_half /= 2) {{
        if (aiocl_me < aiocl_half)
            aiocl_sums[aiocl_me] =
                aiocl_reduce(aiocl_sums[aiocl_me], aiocl_sums[aiocl_me + aiocl_half]);
        barrier(CLK_LOCAL_MEM_FENCE);
    }}
    if (!aiocl_me) aiocl_out[get_group_id(0)] = aiocl_sums[0];
}}
"""


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    declaration: str
    is_pointer: bool


def arguments_of(what: str, text: str) -> list[Argument]:
    """A pointer is `global` unless it says otherwise."""
    found = []
    code = without_comments(clean(text)).replace("\\\n", " ")
    for part in code.strip().removesuffix(",").split(","):
        part = " ".join(part.split())
        match, space = _DECLARATION.fullmatch(part), _SPACE.search(part)
        if match is None or (space and space[1] in ("local", "private")):
            raise ValueError(
                f"{what}: {part!r} in arguments is not a number or a pointer to global memory "
                'with a name, such as "float a" or "const float *x".'
            )
        if match[2] == "i" or match[2].startswith("aiocl_"):
            raise ValueError(f"{what}: the name {match[2]} in arguments is taken. Choose another.")
        declaration = f"global {part}" if match[1] and not space else part
        found.append(Argument(match[2], declaration, bool(match[1])))
    if len(found) > MOST_ARGUMENTS:
        raise ValueError(f"{what}: there are {len(found)} arguments; the most is {MOST_ARGUMENTS}.")
    return found


class Expression:
    """Code that is run for each `i`, and the arguments that it may use."""

    def __init__(
        self, arguments: list[Argument], label: str, code: str, function: str = "aiocl_at"
    ) -> None:
        self.arguments = arguments
        self._function = function
        self._label = label
        self._pointers = {a.name: at for at, a in enumerate(arguments) if a.is_pointer}
        self._declared = ", ".join(argument.declaration for argument in arguments)
        self._names = ", ".join(argument.name for argument in arguments)
        self._code = with_code_edited(
            clean(code), functools.partial(_INDEXED.sub, self._spreadable)
        )

    def _spreadable(self, match: re.Match[str]) -> str:
        position = self._pointers.get(match[1])
        return match[0] if position is None else f"{match[1]}[AIOCL_AT({position})]"

    def reaches(self, built: Code) -> dict[int, Reach]:
        """For the position of each pointer."""
        found = reaches(built, self._function, list(self._pointers), "aiocl_spread")
        return dict(zip(self._pointers.values(), found, strict=True))

    def function(self, result: str, before: str, after: str) -> str:
        """As in pyopencl, `n` is the length, unless an argument has that name."""
        n = "aiocl_n" if any(argument.name == "n" for argument in self.arguments) else "n"
        more = f"long i, long {n}, ulong aiocl_spread"
        head = f"static {result} {self._function}({self._declared}, {more}) {{"
        return (
            _marked("arguments", head + before) + _marked(self._label, self._code) + after + "}\n"
        )

    def kernel(self, template: str, name: str) -> str:
        index, spread, more = "{}", "0", ""
        if name in (SPREADING, LOOPING):
            index, spread = "aiocl_start + ({}) * aiocl_stride", "aiocl_spread"
            more = ", ulong aiocl_spread, long aiocl_start, long aiocl_stride"
        at = f"{self._function}({self._names}, {index}, aiocl_n, {spread})"
        return _kernel(template, name, self._declared, more, at)

    def named_in(self, *texts: str) -> list[Argument]:
        words = set(re.findall(r"\w+", " ".join(texts)))
        return [argument for argument in self.arguments if argument.name in words]


def _kernel(template: str, name: str, declared: str, more: str, at: str) -> str:
    """`at` has {} for the index."""
    values = {"one": at.format("i"), "eight": eight_steps(at)}
    return _marked("aiocl", "") + template.format(
        kernel=name, declared=declared, more=more, **values
    )


def eight_steps(at: str) -> str:
    """Their values from `i` on, combined in pairs."""
    values = [at.format(f"i + {k} * aiocl_step") for k in range(8)]
    while len(values) > 1:
        values = [f"aiocl_reduce({a}, {b})" for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def elementwise(operation: Expression, preamble: str, loop_prep: str, after_loop: str) -> str:
    """The last two run before and after each element."""
    templates = {EACH: _ELEMENTWISE, SPREADING: _ELEMENTWISE, LOOPING: _LOOP}
    kernels = "".join(operation.kernel(template, name) for name, template in templates.items())
    before, after = _marked("loop_prep", loop_prep) + ";{", ";}"
    if after_loop:
        before = "\n#undef PYOPENCL_ELWISE_CONTINUE" + before
        before += "\n#define PYOPENCL_ELWISE_CONTINUE goto aiocl_after"
        after += " goto aiocl_after; aiocl_after:;" + _marked("after_loop", after_loop) + ";"
    return headed(preamble, operation.function("void", before, after) + kernels)


def for_each_index(kernels: dict[str, tuple[list[str], str]], preamble: str) -> str:
    """Plain elementwise kernels: by name, the declarations of their arguments and their code."""
    body = ""
    for name, (declarations, code) in kernels.items():
        arguments = arguments_of(name, ", ".join(declarations))
        operation = Expression(arguments, "operation", code, f"{name}_at")
        body += operation.function("void", "{", ";}") + operation.kernel(_ELEMENTWISE, name)
    return headed(preamble, body)


def reduction(
    ctype: str, neutral: str, reduce: str, mapped: Expression, preamble: str, group: int
) -> tuple[str, list[Argument]]:
    """The local size must be a power of two, and no more than `group`.

    Also returns the arguments that the first two words use. The final kernel takes them first.
    """
    # A kernel cannot take a pointer to bool.
    ctype, giving = ("uchar", "return !!(") if ctype == "bool" else (ctype, "return (")
    macros = " ".join(re.findall(r"#\s*define.*", preamble.replace("\\\n", " ")))
    of_reduce = [each for each in mapped.named_in(reduce, macros) if each.name not in ("a", "b")]
    of_neutral = mapped.named_in(neutral, macros)
    shared = [each for each in mapped.arguments if each in of_neutral + of_reduce]

    def function(name: str, label: str, text: str, own: list[str], more: list[Argument]) -> str:
        declared = [*(f"aiocl_value {each}" for each in own), *(each.declaration for each in more)]
        passed = ", ".join([*(f"aiocl_{each}" for each in own), *(each.name for each in more)])
        return (
            f"static aiocl_value {name}_of({', '.join(declared) or 'void'}) {{"
            f"{giving}{_marked(label, text)}); }}\n"
            f"#define {name}({', '.join(f'aiocl_{each}' for each in own)}) {name}_of({passed})\n"
        )

    declared = [*(each.declaration for each in shared), "global const aiocl_value *aiocl_parts"]
    parts = [
        f"#define AIOCL_GROUP {group}",
        _marked("dtype", f"typedef {ctype} aiocl_value;"),
        function("aiocl_neutral", "neutral", neutral, [], of_neutral),
        function("aiocl_reduce", "reduce_expr", reduce, ["a", "b"], of_reduce),
        mapped.function("aiocl_value", giving, ");"),
        mapped.kernel(_REDUCTION, EACH),
        mapped.kernel(_REDUCTION, SPREADING),
        _kernel(_REDUCTION, FINAL, ", ".join(declared), "", "aiocl_parts[{}]"),
    ]
    return headed(preamble, "".join(parts)), shared


def headed(preamble: str, body: str) -> str:
    is_complex = re.search(r"\bc(float|double)_\w", preamble + body)
    header = "#include <pyopencl-complex.h>\n" if is_complex else ""
    if "pyopencl-complex.h" in preamble:  # It has no guard.
        header = ""
    return _HEAD + header + _marked("preamble", preamble) + body


def _marked(label: str, text: str) -> str:
    return f'\n#line 1 "<{label}>"\n{text}\n'
