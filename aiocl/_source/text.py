"""Kernel files as editors save them, and as compilers want them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from aiocl._errors import BuildError

MOST_SIZE = 1 << 26  # Of a program with its headers.

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Each may lack its end, or else a text of unclosed ones would take quadratic time.
_COMMENT_OR_LITERAL = re.compile(
    r"""\xa0 | //(?:\\\n|[^\n])*+ | /\*.*?(?:\*/|\Z)
    | (\#[^\S\n]*+(?:error|warning)\b[^\n]* | "(?:\\.|[^"\\\n])*+"? | '(?:\\.|[^'\\\n])*+'?)""",
    re.DOTALL | re.VERBOSE,
)


def refuse(problem: str) -> NoReturn:
    raise BuildError(problem, problem)


def check_size(size: int, culprit: object) -> None:
    if size > MOST_SIZE:
        refuse(
            f"With {culprit}, the program is larger than {MOST_SIZE >> 20} MiB. Pass large "
            "tables as buffers, and give a header that is included often an include guard."
        )


def read(path: Path) -> tuple[str, bool]:
    """A file's clean text, and whether a compiler can take the file as it is."""
    with path.open("rb") as file:
        data = file.read(MOST_SIZE + 1)
    check_size(len(data), path)
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        # Only comments, strings and header names can hold other than ASCII, so a wrong guess
        # loses nothing that a kernel computes with.
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    text = clean(text)
    return text, text.encode() == data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def clean(text: str) -> str:
    """Without byte-order marks, carriage returns, and the no-break spaces of web pages."""
    text = text.replace("\ufeff", "").rstrip("\x1a")
    if "\r" in text:
        text = re.sub(r"\r+\n?", "\n", text)
    if "\xa0" in text:
        text = _COMMENT_OR_LITERAL.sub(lambda m: " " if m[0] == "\xa0" else m[0], text)
    return text


def without_comments(text: str) -> str:
    """Lines and columns stay."""

    def blank(match: re.Match[str]) -> str:
        # A comment does not end a directive, so its line breaks must not either.
        return match[1] or "\\\n".join(" " * len(line) for line in match[0].split("\n"))

    return _COMMENT_OR_LITERAL.sub(blank, text)


def without_literals(code: str) -> str:
    """For a text that has no comments. Every other character keeps its index."""
    return _COMMENT_OR_LITERAL.sub(lambda match: " " * len(match[0]), code)


def with_code_edited(text: str, edit: Callable[[str], str]) -> str:
    """`edit` gets each stretch between the comments and literals, which stay as they are."""
    parts: list[str] = []
    end = 0
    for match in _COMMENT_OR_LITERAL.finditer(text):
        parts += edit(text[end : match.start()]), match[0]
        end = match.end()
    return "".join([*parts, edit(text[end:])])
