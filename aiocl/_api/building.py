"""The arguments of `rt.build`, and the way from them to a Program."""

from __future__ import annotations

import os
import re
import shlex
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from aiocl import _source
from aiocl._api.program import Program
from aiocl._driver.compiler import PYOPENCL_HEADERS
from aiocl._errors import copy_error
from aiocl._exec.device import DeviceState

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime

StrPath = str | os.PathLike[str]


async def build(
    runtime: Runtime,
    devices: list[DeviceState],
    source: StrPath,
    options: str | Iterable[str],
    defines: Mapping[str, object] | None,
    include_dirs: StrPath | Iterable[StrPath],
) -> Program:
    engine = runtime._engine
    origin = _checked_source(source)
    flags, folders, macros = _split_options(options)
    folders = [*_folders(include_dirs), *folders, PYOPENCL_HEADERS]
    macros.update(_macros(defines))
    # In the text rather than as -D, which drivers split at spaces and quotes.
    prelude = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    if _source.needs_files(origin):
        text = await engine.offload(
            engine.copiers, lambda: _source.flatten(origin, folders, macros)
        )
        engine.admission.check()
    else:
        text = _source.flatten(origin, folders, macros)
    with engine.lock:
        built = engine.builds.get(devices, prelude + text, flags)
    await engine.waiting.wait(built.waiters, lambda: not built.unfinished)
    if built.error is not None:
        raise copy_error(built.error)
    program: Program | None = built.handle() if built.handle else None
    if program is None:
        program = Program(runtime, built)
        built.handle = weakref.ref(program)
    return program


def _checked_source(source: object) -> str | Path:
    if isinstance(source, os.PathLike):
        return Path(source)
    if not isinstance(source, str):
        raise TypeError(
            f"build: source must be a str of OpenCL C or a Path, not {type(source).__name__}."
        )
    if re.fullmatch(r"[^\n;{}#]*\.(cl|ocl|c|h)", source, re.IGNORECASE):
        raise ValueError(f"build: a str is source text. For a file, pass Path({source!r}).")
    if "\0" in source:
        raise ValueError("build: source holds NUL characters. For a file, pass its Path.")
    return source


def _folders(include_dirs: Any) -> list[Path]:
    try:
        one = isinstance(include_dirs, str | os.PathLike)
        return [Path(folder) for folder in ([include_dirs] if one else include_dirs)]
    except TypeError:
        raise TypeError(
            f"build: include_dirs must be a path or a list of paths, not {include_dirs!r}."
        ) from None


def _split_options(options: Any) -> tuple[list[str], list[Path], dict[str, str]]:
    """Compiler flags, and apart from them the folders of -I and the macros of -D."""
    several_given = isinstance(options, Iterable) and not isinstance(options, str)
    items = list(options) if several_given else [options]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"build: options must be a str or a list of str, not {options!r}.")
    words: list[str] = []
    for item in items:
        # A list item is one word, unless it is plainly several: "-D A=1 -D B=2".
        several = item is options or re.search(r"\s-([DI]|cl-|[wWg]\b|W[a-z]|O\d)", item)
        try:
            words += shlex.split(item, posix=os.name != "nt") if several else [item.strip()]
        except ValueError as error:
            raise ValueError(f"build: cannot split the options {item!r}: {error}.") from None
    flags, folders, macros = [], [], {}
    rest = iter(words)
    for word in rest:
        if word[:2] not in ("-I", "-D"):
            flags.append(word)
            continue
        operand = word[2:].strip() or next(rest, "")
        if not operand:
            raise ValueError(f"build: the option {word} needs a value after it.")
        if word[1] == "I":
            folders.append(Path(operand.strip('"')))
        else:
            name, equals, value = operand.partition("=")
            macros[name] = value if equals else "1"
    return flags, folders, _macros(macros)


def _macros(defines: Mapping[str, object] | None) -> dict[str, str]:
    if not isinstance(defines, Mapping | None):
        raise TypeError(f"build: defines must be a dict, not {type(defines).__name__}.")
    macros = {}
    for name, value in (defines or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*(\([\w\s,.]*\))?", name):
            raise ValueError(f"build: {name!r} in defines is not a macro name.")
        text = _literal(value)
        if re.search(r"[\r\n\0]|\\$", text):
            raise ValueError(f"build: the value of {name} in defines must be one line.")
        macros[name] = text
    return macros


def _literal(value: object) -> str:
    if value is None or isinstance(value, bool | np.bool_):
        return "1" if value is None or value else "0"
    if isinstance(value, float | np.floating):
        if not np.isfinite(value):
            return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
        return repr(float(value)) + ("f" if isinstance(value, np.float32) else "")
    return str(value)
