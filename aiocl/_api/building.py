"""The arguments of `rt.build`, and the way from them to a Program."""

from __future__ import annotations

import functools
import os
import re
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aiocl._api.program import Program
from aiocl._build.compiler import PYOPENCL_HEADERS
from aiocl._build.options import macros_of, parse
from aiocl._build.scan import Source, is_quick
from aiocl._commands.builds import keep_recent
from aiocl._commands.device_state import DeviceState
from aiocl._errors import copy_error

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime

StrPath = str | os.PathLike[str]


async def build(
    runtime: Runtime,
    devices: list[DeviceState],
    source: StrPath,
    options: str | Iterable[str] | None,
    defines: Mapping[str, object] | None,
    include_dirs: StrPath | Iterable[StrPath],
) -> Program:
    origin, macros, folders = _checked_source(source), macros_of(defines), _folders(include_dirs)
    parsed = parse(options)
    folders += [*parsed.folders, PYOPENCL_HEADERS]
    engine = runtime._engine
    scan = functools.partial(Source, origin, folders, parsed.macros | macros)
    scanned = scan() if is_quick(origin) else await engine.offload(engine.copiers, scan)
    engine.admission.check()
    with engine.lock:
        built = engine.builds.get(devices, scanned, parsed.flags)
    await engine.waiting.wait(built.waiters, lambda: not built.unfinished)
    if built.error is not None:
        raise copy_error(built.error)
    program: Program | None = built.handle() if built.handle else None
    if program is None:
        program = Program(runtime, built)
        built.handle = weakref.ref(program)
    # A Program knows the forms of its launches, which a job that builds on each call would
    # otherwise pay for each time. The engine cannot hold it, since it refers to the runtime.
    keep_recent(runtime._programs, program, None)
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
