"""`rt.elementwise` and `rt.reduction`: checking the user's words, and building their kernel."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from numpy.typing import DTypeLike

from aiocl._api import checks
from aiocl._api.program import Program
from aiocl._driver import arrays
from aiocl._errors import BuildError
from aiocl._features.expressions import generation
from aiocl._features.expressions.generation import EACH, LOOPING, SPREADING, Expression
from aiocl._features.expressions.kernels import GROUP, ElementwiseKernel, ReductionKernel, group_for

if TYPE_CHECKING:
    import pyopencl.tools

    from aiocl._api.runtime import Runtime

Build = Callable[[str], Awaitable[Program]]
Arguments: TypeAlias = "str | Sequence[str | pyopencl.tools.Argument]"


async def elementwise(
    runtime: Runtime, build: Build, name: str, arguments: Arguments, *texts: str
) -> ElementwiseKernel:
    operation, *others = texts
    words = {"arguments": (arguments := _declared("elementwise", arguments))}
    words |= zip(("operation", "preamble", "loop_prep", "after_loop"), texts, strict=True)
    _check_words("elementwise", words | {"name": name})
    code = Expression(generation.arguments_of("elementwise", arguments), "operation", operation)
    program = await _built(build, generation.elementwise(code, *others), name, words)
    kernels = {each: program[each] for each in (EACH, SPREADING, LOOPING)}
    return ElementwiseKernel(runtime, name, kernels, code, GROUP)


async def reduction(
    runtime: Runtime,
    build: Build,
    name: str,
    dtype: DTypeLike | None,
    neutral: Any,
    reduce_expr: Any,
    map_expr: str | None,
    arguments: Arguments | None,
    preamble: str,
) -> ReductionKernel[Any]:
    element = checks.dtype_of("reduction", dtype)
    if (ctype := arrays.ctype_of(element)) is None:
        raise TypeError(
            f"reduction: OpenCL C has no type for {element}. For a struct, declare it in the "
            "preamble, and name it with pyopencl.tools.get_or_register_dtype."
        )
    takes_dtype = arguments is None
    if arguments is None:
        arguments = f"const {'uchar' if ctype == 'bool' else ctype} *in"
    arguments = _declared("reduction", arguments)
    _check_words("reduction", {"arguments": arguments, "name": name})
    parsed = generation.arguments_of("reduction", arguments)
    if map_expr is None:
        map_expr = next((f"{each.name}[i]" for each in parsed if each.is_pointer), "i")
    words = {"arguments": arguments, "neutral": neutral, "reduce_expr": reduce_expr}
    words |= {"map_expr": map_expr, "preamble": preamble}
    _check_words("reduction", words)
    code = Expression(parsed, "map_expr", map_expr)
    source, shared = generation.reduction(
        ctype, neutral, reduce_expr, code, preamble, group_for(element)
    )
    program = await _built(build, source, name, words)
    return ReductionKernel(runtime, name, program, code, element, takes_dtype, shared)


def _declared(what: str, arguments: Arguments) -> Any:
    if not isinstance(arguments, list | tuple):
        return arguments
    declarations = [arrays.declaration_of(each) or "" for each in arguments]
    if "" in declarations:
        raise TypeError(
            f"{what}: {arguments[declarations.index('')]!r} in arguments is not a str, or a "
            "VectorArg or ScalarArg of a type that pyopencl knows."
        )
    return ", ".join(declarations)


def _check_words(what: str, words: dict[str, str]) -> None:
    for label, word in words.items():
        if not isinstance(word, str):
            raise TypeError(f"{what}: {label} must be a str, not {word!r}.")


async def _built(build: Build, source: str, name: str, words: dict[str, str]) -> Program:
    try:
        return await build(source)
    except BuildError as error:
        shown = "".join(f"\n    {label}: {word}" for label, word in words.items() if word)
        if "cfloat_t" in error.log or "cdouble_t" in error.log:
            shown += "\nComplex numbers take functions, such as cfloat_add and cfloat_new(0, 0)."
        if "'half'" in error.log:
            shown += "\nComputing with half takes a device that has the extension cl_khr_fp16."
        raise BuildError(f"{name} has a mistake.{shown}\n{error}", error.log) from None
