"""Reading build options as pyopencl and then a driver would.

Macros and folders are taken out of them, since drivers garble or crash on their spaces and quotes.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

_WINDOWS = os.name == "nt"
_WORD = re.compile(r"""(?:\\"|"(?:\\"|[^"])*+"|(?<!\S)'[^']*+'(?!\S)|\S)++""")
# Any other word goes on with the value before it in the same item, as in "-DN=8 - 1".
_OPTION = re.compile(r"-([DIU]|cl-|[gswx]$|W[a-z]|O\d|[fm][a-z]+-|nv-|std=|-\w)")


@dataclass
class Options:
    flags: list[str] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    macros: dict[str, str] = field(default_factory=dict)


def parse(options: Any) -> Options:
    """A driver drops the double quotes in a macro's value, unless they are escaped."""
    parsed = Options()
    forced = os.environ.get("PYOPENCL_BUILD_OPTIONS", "")
    words = (word for item in [*_items(options), forced] for word in _words(item))
    for word in words:
        if word[:2] not in ("-I", "-D", "-U"):
            parsed.flags.append(word)
            continue
        operand = word[2:].strip() or next(words, "")
        if not operand:
            raise ValueError(f"build: the option {word} needs a value after it.")
        if word[1] == "I":
            parsed.folders.append(Path(operand.strip('"')))
        elif word[1] == "U":
            parsed.macros.pop(operand, None)
            parsed.flags.append(f"-U{operand}")
        else:
            name, equals, value = re.sub(r'\\(")|"', r"\1", operand).partition("=")
            parsed.macros.update(macros_of({name: value if equals else "1"}))
    return parsed


def _items(options: Any) -> list[str]:
    if isinstance(options, str):
        # On Windows a backslash is part of a path, unless a quote follows.
        text = re.sub(r'\\(?!")', r"\\\\", options) if _WINDOWS else options
        try:
            return shlex.split(text)
        except ValueError as error:
            raise ValueError(f"build: cannot split the options {options!r}: {error}.") from None
    try:
        return [os.fsdecode(item) for item in (() if options is None else options)]
    except TypeError:
        raise TypeError(
            f"build: options must be a str or a list of str, not {options!r}."
        ) from None


def _words(item: str) -> Iterable[str]:
    spans: list[tuple[int, int]] = []
    for match in _WORD.finditer(item):
        first = item[slice(*spans[-1])].lstrip("\"'") if spans else "-"
        takes_more = first[:2] in ("-I", "-D", "-U") or not first.startswith("-")
        if takes_more and not _OPTION.match(match[0].lstrip("\"'")):
            spans[-1] = spans[-1][0], match.end()
        else:
            spans.append(match.span())
    for start, end in spans:
        yield re.sub(r"""^(-[DI]|)\s*(["'])((?:(?!\2).)*)\2$""", r"\1\3", item[start:end])


def macros_of(defines: Mapping[str, object] | None) -> dict[str, str]:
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
