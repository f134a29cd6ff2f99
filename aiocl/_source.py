"""Turning a kernel file and its headers into one clean text.

Drivers read headers themselves as raw bytes: they choke on a byte-order mark or UTF-16,
PoCL cannot search a path with a space, and caches miss edits. So headers are pasted in
here, between `#line` marks that keep the user's names and numbers in the compiler's log.
Conditions are left to the compiler, and so is any header that is not found.
"""

from __future__ import annotations

import codecs
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from aiocl._errors import BuildError

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COMMENT_OR_LITERAL = re.compile(
    r"""\xa0 | //(?:\\\n|[^\n])* | /\*.*?\*/ | ("(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*')""",
    re.DOTALL | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"\s*#\s*(\w+)\s*(.*?)\s*$")
_HEADER = re.compile(r'"([^"]+)"|<([^>]+)>')
_MAX_CHARACTERS = 1 << 26


def read(path: Path) -> str:
    data = path.read_bytes()
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # Only comments, strings and header names can hold other than ASCII, so a wrong guess
        # loses nothing that a kernel computes with.
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    if "\0" in text:
        problem = (
            f"{path} holds NUL bytes: it is a binary file, or UTF-16 without a byte-order "
            "mark. Save it as UTF-8."
        )
        raise BuildError(problem, problem)
    return text


def needs_files(source: str | Path) -> bool:
    return isinstance(source, Path) or "include" in source


def flatten(source: str | Path, include_dirs: Sequence[Path], macros: Mapping[str, str]) -> str:
    flattener = _Flattener(include_dirs, macros)
    if isinstance(source, Path):
        flattener.paste(read(source), source)
    else:
        flattener.paste(source, None)
    return "\n".join(flattener.lines) + "\n"


class _Flattener:
    def __init__(self, include_dirs: Sequence[Path], macros: Mapping[str, str]) -> None:
        self.lines: list[str] = []
        self._include_dirs = include_dirs
        # Each text that a macro has been defined as. Number 0 is the one from outside.
        self._macros = {name: [value] for name, value in macros.items()}
        self._open: list[Path | None] = []
        self._size = 0

    def paste(self, text: str, path: Path | None) -> None:
        self._size += len(text)
        if self._size > _MAX_CHARACTERS:
            problem = f"The program is too large once {path} is included."
            raise BuildError(problem, problem)
        text = re.sub(r"\r+\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
        name = _quoted(str(path or "<source>"))
        self._open.append(path and path.resolve())
        self.lines.append(f"#line 1 {name}")
        guarded = renumber = False
        for number, line in enumerate(_without_comments(text).split("\n"), 1):
            match = _DIRECTIVE.match(line)
            word, rest = match.groups() if match else ("", "")
            if word == "include":
                self._include(rest, path, [f"#line {number} {name}", line])
                renumber = True
            elif (word, rest) == ("pragma", "once") and not guarded:
                guard = "AIOCL_ONCE_" + hashlib.sha256(repr(self._open[-1]).encode()).hexdigest()
                self.lines += [f"#ifndef {guard}", f"#define {guard}"]
                guarded = renumber = True
            else:
                self.lines.append(line)
                # The compiler counts the lines of a skipped header but ignores its marks.
                renumber |= word in ("else", "elif", "endif")
                if word == "define" and not line.endswith("\\"):
                    renumber |= self._note_definition(rest)
            if renumber and not line.endswith("\\"):
                self.lines.append(f"#line {number + 1} {name}")
                renumber = False
        if guarded:
            self.lines.append("#endif")
        self._open.pop()

    def _note_definition(self, definition: str) -> bool:
        """Have the compiler remember which header a macro names: it may depend on an #if."""
        macro, value = [*definition.split(None, 1), "", ""][:2]
        if not macro.isidentifier() or not (macro in self._macros or _HEADER.match(value)):
            return False
        values = self._macros.setdefault(macro, [""])
        self.lines += [f"#undef AIOCL_WHICH_{macro}", f"#define AIOCL_WHICH_{macro} {len(values)}"]
        values.append(value)
        return True

    def _include(self, operand: str, including: Path | None, unchanged: list[str]) -> None:
        if operand in self._macros:
            for which, value in enumerate(self._macros[operand][:]):
                self.lines.append(f"#if AIOCL_WHICH_{operand} == {which}")
                self._include_file(value, including, unchanged)
                self.lines.append("#endif")
        else:
            self._include_file(operand, including, unchanged)

    def _include_file(self, operand: str, including: Path | None, unchanged: list[str]) -> None:
        header = self._find(operand, including)
        if header is None:
            self.lines += unchanged
        elif header.resolve() not in self._open:  # A cycle ends at its include guard.
            self.paste(read(header), header)

    def _find(self, operand: str, including: Path | None) -> Path | None:
        match = _HEADER.match(operand)
        if match is None:
            return None
        name = (match[1] or match[2]).replace("\\", "/")
        beside = [including.parent if including else Path()]
        folders = [*beside, *self._include_dirs] if match[1] else [*self._include_dirs, *beside]
        return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _without_comments(text: str) -> str:
    """Blank comments, and the no-break spaces of web pages. Lines and columns stay."""

    def blank(match: re.Match[str]) -> str:
        if match[1]:
            return match[1]
        lines = match[0].split("\n")
        # A comment does not end a directive, so its line breaks must not either.
        return "\\\n".join(" " * len(line) for line in lines)

    return _COMMENT_OR_LITERAL.sub(blank, text)


def _quoted(name: str) -> str:
    printable = "".join(c if c.isprintable() else "_" for c in name)
    return '"' + re.sub(r'[\\"?]', r"\\\g<0>", printable) + '"'
