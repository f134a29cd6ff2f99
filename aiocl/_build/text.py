"""Kernel files as editors save them, and as compilers want them.

A compiler takes bytes, and a string literal means exactly those. So a text keeps the bytes of a
file that are not UTF-8, as surrogate escapes, and only a byte-order mark means another encoding.
"""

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
# A byte-order mark, and the no-break space of web pages, in UTF-8 or as one byte.
_STRAY = re.compile("[\ufeff\xa0\udca0]")
# Each may lack its end, or else a text of unclosed ones would take quadratic time.
_COMMENT_OR_LITERAL = re.compile(
    rf"""{_STRAY.pattern} | //(?:\\\n|[^\n])*+ | /\*.*?(?:\*/|\Z)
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
        text = clean(data.decode(encoding, "surrogateescape"))
    except UnicodeDecodeError as error:
        refuse(f"{path} begins with a byte-order mark, but is damaged: {error}.")
    return text, encoded(text) == data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def encoded(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError as error:
        refuse(f"The program has {error.object[error.start]!a}, which is half of a character.")


def clean(text: str) -> str:
    """Without carriage returns, and without stray characters between its tokens."""
    text = text.removeprefix("\ufeff").rstrip("\x1a")
    if "\r" in text:
        text = re.sub(r"\r+\n?", "\n", text)
    if _STRAY.search(text):
        text = _COMMENT_OR_LITERAL.sub(lambda m: " " if _STRAY.match(m[0]) else m[0], text)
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
