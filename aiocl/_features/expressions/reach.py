"""Which elements of each buffer an expression uses for its index `i`, macros and all."""

from __future__ import annotations

import re
from dataclasses import dataclass

from aiocl._build.code import ASSIGNMENTS, CONTROLS, TYPE_WORD, Code, Function, is_name
from aiocl._build.writes import Fate, Pointers

# An index that a variable holds down may suit a table of one element.
_HELD_DOWN = re.compile(r"(?:%|/|>>|&) [^\d]|\b(?:min|clamp) ")


@dataclass(slots=True)
class Reach:
    own: bool = False  # It has an element for each `i`.
    others: bool = False  # Any other than the one at `i` may be used,
    past_first: bool = False  # even if it has only one, which stands for all.
    written: bool = False
    races: bool = False  # Every `i` writes its own element, and works out another's to use.


def reaches(code: Code, name: str, pointers: list[str], spread: str) -> list[Reach]:
    """For the function `name`. An index with the word `spread` is a bare `i` that may be 0."""
    if name not in code.functions:
        return [Reach(False, True, True, True) for _ in pointers]
    function, fates = code.functions[name][0], Pointers(code)
    n = function.parameters[-2]
    mirrors = [n, "-", "1", "-", "i"], [n, "-", "i", "-", "1"]
    (moving, aliases), found = _variables(code, function), []
    for pointer in pointers:
        unseen = code.obscures(function, pointer)
        reach = Reach(False, unseen, unseen, fates.fate_of(name, pointer) != Fate.READ)
        is_set = is_shared = False
        for at in code.mentions(function).get(pointer, ()):
            if "sizeof" in code.callees(at):
                continue
            if (index := _index_at(code, at)) is None:
                reach.others = reach.past_first = True
                continue
            index, escapes = aliases.get(" ".join(index), index), _escapes(code, at)
            is_bare = index == ["i"] or spread in index
            stays = index == ["0"] or spread in index or _may_stay(index, moving)
            reach.own |= is_bare or index in mirrors
            reach.others |= escapes or not is_bare
            reach.past_first |= escapes or not stays
            is_set |= is_bare and _is_always_assigned(code, function, at)
            # With indices from the data, as in `up[i] = up[up[i]]`, the race is often meant.
            is_shared |= not is_bare and "[" not in index
        reach.races = is_set and is_shared
        found.append(reach)
    return found


def _is_always_assigned(code: Code, function: Function, at: int) -> bool:
    tokens, before = code.tokens, code.tokens[function.start : at]
    is_certain = CONTROLS.isdisjoint(before) and "?" not in before
    return is_certain and tokens[at + 1] == "[" and tokens[code.partner[at + 1] + 1] in ASSIGNMENTS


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
    is_reached = tokens[lo - 1] == "*" or code.opens_an_atomic(lo)
    if (tokens[lo], tokens[hi]) == ("(", "+") and is_reached:  # As in `*(x + i)`.
        return _outside_indices(code, hi + 1, code.end_of(hi + 1))
    is_first = tokens[hi] == "->" or (tokens[lo] == "*" and tokens[hi] not in ("++", "--"))
    return ["0"] if is_first or (code.opens_an_atomic(lo) and tokens[hi] in ",)") else None


def _escapes(code: Code, at: int) -> bool:
    """Whether an element's address is taken, or an opaque macro gets it."""
    tokens, lo = code.tokens, at - 1
    while tokens[lo] == "*" or (tokens[lo] == "(" and not is_name(tokens[lo - 1])):
        lo -= 1
    is_address = tokens[lo] == "&" and not code.ends_an_operand(lo - 1)
    return code.is_exposed(at) or (is_address and not code.opens_an_atomic(lo - 1))


def _outside_indices(code: Code, lo: int, hi: int) -> list[str]:
    """These tokens, less casts, round brackets and what stands in square ones."""
    kept = []
    while lo < hi:
        token = code.tokens[lo]
        if token not in "()" and not TYPE_WORD.fullmatch(token):
            kept.append(token)
        lo = (code.partner[lo] if token == "[" else lo) + 1
    return kept


def _may_stay(index: list[str], moving: set[str]) -> bool:
    """Whether an index may be 0 for every `i`, as one that is looked up or passed in may."""
    return any(map(is_name, index)) and not _moves(index, moving)


def _moves(tokens: list[str], moving: set[str]) -> bool:
    return not moving.isdisjoint(tokens) and not _HELD_DOWN.search(" ".join(tokens))


def _variables(code: Code, function: Function) -> tuple[set[str], dict[str, list[str]]]:
    """`i`, the length, and the variables that are made from them or counted up to them. And what
    each variable that is set only once stands for."""
    tokens, moving = code.tokens, {*function.parameters[-3:-1]}
    moving |= {macro for macro, brought in code.opaque.items() if not moving.isdisjoint(brought)}
    values: dict[str, list[list[str]]] = {}
    for name, places in code.mentions(function).items():
        for at in places:
            before, after = tokens[at - 1], tokens[at + 1]
            if after in ASSIGNMENTS | {"<", "<="}:
                value = _outside_indices(code, at + 2, code.end_of(at + 2))
                moving |= {name} if _moves(value, moving) else set()
            if after in ASSIGNMENTS or {before, after} & {"++", "--", "&"}:
                values.setdefault(name, []).append(value if after == "=" else [name])
    return moving, {name: found[0] for name, found in values.items() if len(found) == 1}
