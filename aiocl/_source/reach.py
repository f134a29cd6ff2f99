"""Which elements of each buffer an expression uses for its index `i`, macros and all."""

from __future__ import annotations

import re
from dataclasses import dataclass

from aiocl._source.code import ASSIGNMENTS, Code, Function, is_name
from aiocl._source.writes import Fate, Pointers

# An index that a variable holds down may suit a table of one element.
_HELD_DOWN = re.compile(r"(?:%|/|>>|&) [^\d]|\b(?:min|clamp) ")


@dataclass(slots=True)
class Reach:
    own: bool = False  # It is indexed with a bare `i`.
    others: bool = False  # Any other element may be used.
    past_first: bool = False  # Even if it has only one, which stands for all.
    written: bool = False


def reaches(code: Code, name: str, pointers: list[str], spread: str) -> list[Reach]:
    """For the function `name`. An index with the word `spread` is a bare `i` that may be 0."""
    if name not in code.functions:
        return [Reach(False, True, True, True) for _ in pointers]
    function, fates = code.functions[name][0], Pointers(code)
    moving, found = _moving(code, function), []
    for pointer in pointers:
        unseen = pointer in code.obscured
        reach = Reach(False, unseen, unseen, fates.fate_of(name, pointer) != Fate.READ)
        for at in code.mentions(function, pointer):
            index = _index_at(code, at)
            is_own = index is not None and (index == ["i"] or spread in index)
            escapes = index is None or _escapes(code, at)
            reach.own |= is_own
            reach.others |= escapes or not is_own
            reach.past_first |= escapes or not (
                index is None or index == ["0"] or spread in index or _may_stay(index, moving)
            )
        found.append(reach)
    return found


def _unbracketed(code: Code, at: int) -> tuple[int, int]:
    """The indices of the tokens round a name and its needless brackets."""
    tokens, lo, hi = code.tokens, at - 1, at + 1
    while (tokens[lo], tokens[hi]) == ("(", ")") and not is_name(tokens[lo - 1]):
        lo, hi = lo - 1, hi + 1
    return lo, hi


def _index_at(code: Code, at: int) -> list[str] | None:
    """What the pointer at `at` is indexed with, if it is not passed on."""
    tokens, (lo, hi) = code.tokens, _unbracketed(code, at)
    if tokens[hi] == "[":
        return _outside_indices(code, hi + 1, code.partner[hi])
    is_first = tokens[hi] == "->" or (tokens[lo] == "*" and tokens[hi] not in ("++", "--"))
    return ["0"] if is_first or (_opens_an_atomic(code, lo) and tokens[hi] in ",)") else None


def _escapes(code: Code, at: int) -> bool:
    """Whether an element's address is taken, or an opaque macro gets it."""
    tokens, lo = code.tokens, at - 1
    while tokens[lo] == "*" or (tokens[lo] == "(" and not is_name(tokens[lo - 1])):
        lo -= 1
    is_address = tokens[lo] == "&" and not code.ends_an_operand(lo - 1)
    is_hidden = not code.opaque.isdisjoint(code.callees(at))
    return is_hidden or (is_address and not _opens_an_atomic(code, lo - 1))


def _opens_an_atomic(code: Code, at: int) -> bool:
    return code.tokens[at] == "(" and code.tokens[at - 1].startswith(("atom_", "atomic_"))


def _outside_indices(code: Code, lo: int, hi: int) -> list[str]:
    """These tokens, less round brackets and what stands in square ones."""
    kept = []
    while lo < hi:
        kept += [] if code.tokens[lo] in "()" else [code.tokens[lo]]
        lo = (code.partner[lo] if code.tokens[lo] == "[" else lo) + 1
    return kept


def _may_stay(index: list[str], moving: set[str]) -> bool:
    """Whether an index may be 0 for every `i`, as one that is looked up or passed in may."""
    return any(map(is_name, index)) and not _moves(index, moving)


def _moves(tokens: list[str], moving: set[str]) -> bool:
    return not moving.isdisjoint(tokens) and not _HELD_DOWN.search(" ".join(tokens))


def _moving(code: Code, function: Function) -> set[str]:
    """`i`, the length, and the variables that are made from them or counted up to them."""
    tokens, moving = code.tokens, {*function.parameters[-3:-1], *code.opaque}
    for at in range(function.start, code.partner[function.start]):
        is_set = tokens[at] in ASSIGNMENTS | {"<", "<="} and is_name(tokens[at - 1])
        if is_set and _moves(_outside_indices(code, at + 1, code.end_of(at + 1)), moving):
            moving.add(tokens[at - 1])
    return moving
