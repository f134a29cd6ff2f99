"""How well aligned the pointers that a program gets must be, by its text.

A misaligned load crashes. The signature does not show the widest load, since a kernel may cast its
pointer. But a program that never makes a pointer to a wide type makes no wide load. So each type
that it names counts, unless that mention is plainly of a value.
"""

from __future__ import annotations

import re
import struct
from itertools import pairwise

from aiocl._build.code import TYPE_WORD, Code, is_name
from aiocl._build.signatures import BUILT_IN, FORMATS

WIDEST = 128  # No type needs more.
_POINTER = 8

# With these, a program can name a type unseen, or promise an alignment.
_INSCRUTABLE = re.compile(
    r"_*(?:typeof|decltype|auto|template|asm|builtin_|aligned|align_value|[Aa]lignas|vector_size"
    r"|ext_vector_type|may_alias|mode|vloada_|vstorea_|atomic_(?:u?long|double|.*_t)$)"
    r"|_*(?:u?int128(?:_t)?|float128|Float128|Complex|BitInt)|__\w+_TYPE__|.*block_(?:read|write).*"
)
# These write through a pointer of the type of another argument.
_WITH_POINTERS = frozenset({"fract", "frexp", "lgamma_r", "modf", "remquo", "sincos"})
_DEFINITIONS = frozenset({"typedef", "struct", "union", "class", "using"})


def alignment_of(code: Code) -> int:
    hidden = {token for brought in code.opaque.values() for token in brought}
    words = hidden | set(code.tokens)
    if not code.functions or code.hides_names or any(_is_inscrutable(word) for word in words):
        return WIDEST
    if ("long", "long") in pairwise(code.tokens):  # To clang, that has 16 bytes.
        return WIDEST
    if not _WITH_POINTERS.isdisjoint(words) or not _DEFINITIONS.isdisjoint(hidden):
        return max(_POINTER, *map(_size_of, words))
    needed, definition_ends = max(map(_size_of, hidden), default=1), 0
    for at, token in enumerate(code.tokens):
        if token in _DEFINITIONS:
            definition_ends = max(definition_ends, _end_of_statement(code, at, (";",)))
        elif token == "*" and (at < definition_ends or _points_to_a_pointer(code, at)):
            needed = max(needed, _POINTER)
        elif _size_of(token) > needed and (at < definition_ends or not _is_of_a_value(code, at)):
            needed = _size_of(token)
    return needed


def _is_inscrutable(word: str) -> bool:
    """A plain name that only begins like one of those is the user's own."""
    match = _INSCRUTABLE.match(word)
    return match is not None and (match[0].endswith("_") or not word[match.end() :].strip("_"))


def _size_of(word: str) -> int:
    if match := BUILT_IN.fullmatch(word):
        lanes = int(match[2] or 1)
        return struct.calcsize("=" + FORMATS[match[1]]) * (4 if lanes == 3 else lanes)
    if word.startswith("atomic_") or word in ("signed", "unsigned", "enum"):
        return 4
    return _POINTER if re.fullmatch(r"(?:size|ptrdiff|u?int\w+)_t", word) else 1


def _points_to_a_pointer(code: Code, star: int) -> bool:
    while TYPE_WORD.fullmatch(code.tokens[star + 1]):
        star += 1
    return code.tokens[star + 1] == "*"


def _is_of_a_value(code: Code, at: int) -> bool:
    """As in `(float4)(1)` and `const float4 v = ..., w;`."""
    tokens = code.tokens
    while TYPE_WORD.fullmatch(tokens[at]):
        at += 1
    if tokens[at] == ")":
        return code.opaque.keys().isdisjoint(code.callees(at - 1))
    if not is_name(tokens[at]) or tokens[at + 1] not in ("=", ";", ",", ")", "("):
        return False
    ends = (";", "{") if tokens[at + 1] == "(" else (";",)  # A function, or variables.
    rest = code.level(at, _end_of_statement(code, at, ends))
    declarators = [tokens[at], *(tokens[k + 1] for k in rest if tokens[k] == ",")]
    return all(
        is_name(name) and name not in code.opaque and not name.startswith("__attribute")
        for name in declarators
    )


def _end_of_statement(code: Code, at: int, ends: tuple[str, ...]) -> int:
    end = code.partner.get(code.parent[at], len(code.tokens))
    return next((k for k in code.level(at, end) if code.tokens[k] in ends), end)
