"""Which dimension of a launch steps through the rows of the arrays that its kernel writes.

The kernel's index arithmetic is worked out for the first work-item, and for one a work-group
further along each dimension. The dimension that moves the indices furthest is that of the rows.
All branches count, and whatever is not plain integer arithmetic has no value.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Collection
from typing import Any

from aiocl._source.code import ASSIGNMENTS, Code, Function, is_name

Size = tuple[int, ...]
Value = Callable[[], Any]  # Gives an int, or a tuple for a vector, when that is first needed.
Variables = dict[str, Value]

_ADDRESS = 1 << 200  # Of each written array, so that no index can be taken for one.
_MOST_STEPS = 50_000
_BY_PRECEDENCE: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: int(bool(a or b))},
    {"&&": lambda a, b: int(bool(a and b))},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << b % 64, ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": operator.floordiv, "%": operator.mod},
]
_BINARY = {sign: apply for level in _BY_PRECEDENCE for sign, apply in level.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_}
_BUILT_IN: dict[str, Callable[..., int]] = {
    "min": min,
    "max": max,
    "clamp": lambda x, least, most: min(max(x, least), most),
    "mul24": operator.mul,
    "mad24": lambda a, b, c: a * b + c,
}
_LANES = {"x": 0, "y": 1, "z": 2, "w": 3, "s0": 0, "s1": 1, "s2": 2, "s3": 3}
_STORE = re.compile(r"vstorea?(?:_half)?(\d*)\w*")
# What an expression raises that has no value.
_UNKNOWN = LookupError, TypeError, ValueError, ArithmeticError


class _TooLong(Exception):
    pass


def row_dimension(
    code: Code, kernel: str, written: Collection[str], numbers: Variables, work: Size, group: Size
) -> int | None:
    """`numbers` gives the integer parameters. Returns None where the text does not tell."""
    given = numbers | dict.fromkeys(written, lambda: _ADDRESS)

    def indices(dim: int, step: int) -> dict[Size, int]:
        item = _WorkItem(code, work, group, tuple(step * (d == dim) for d in range(len(work))))
        for function in code.functions.get(kernel, ()):
            item.walk(function, given.copy(), ())
        return item.addresses

    steps = {d: group[d] if size > group[d] else 1 for d, size in enumerate(work) if size > 1}
    try:
        first, moved = indices(0, 0), {dim: indices(dim, step) for dim, step in steps.items()}
    except (_TooLong, RecursionError):
        return None
    found: set[int | None] = set()
    for place in set(first).intersection(*moved.values()):
        strides = [(abs(moved[d][place] - first[place]) / steps[d], d) for d in steps]
        (longest, dim), (second, _), *_ = sorted([*strides, (0, -1), (0, -1)], reverse=True)
        if longest:  # Casts change the unit of an index, so only a wide margin counts.
            found.add(dim if longest >= second * max(2, work[dim] / 4) else None)
    return found.pop() if len(found) == 1 else None


class _WorkItem:
    def __init__(self, code: Code, work: Size, group: Size, ids: Size) -> None:
        self.addresses: dict[Size, int] = {}  # By the places of the calls and of the access.
        self._code, self._tokens = code, code.tokens
        self._steps = 0
        work, group, ids = (*work, 1, 1), (*group, 1, 1), (*ids, 0, 0)
        self._built_in: dict[str, Callable[..., int]] = _BUILT_IN | {
            "get_global_id": ids.__getitem__,
            "get_global_size": work.__getitem__,
            "get_local_size": group.__getitem__,
            "get_local_id": lambda d: ids[d] % group[d],
            "get_group_id": lambda d: ids[d] // group[d],
            "get_num_groups": lambda d: work[d] // group[d],
            "get_global_offset": lambda d: 0,
            "get_global_linear_id": lambda: (ids[2] * work[1] + ids[1]) * work[0] + ids[0],
        }

    def walk(self, function: Function, variables: Variables, calls: Size) -> list[Value]:
        """Note the addresses that it uses in written arrays, and return what it may return."""
        code, tokens = self._code, self._tokens
        results: list[Value] = []
        blocks: dict[str, int] = {}  # Where each variable was declared.
        for at in range(function.start, code.partner[function.start]):
            self._count()
            token = tokens[at]
            if token in ASSIGNMENTS:
                self._assign(at, variables, blocks)
            elif token == "return":
                results.append(self._later(at + 1, code.end_of(at + 1), variables))
            elif token == "(" and tokens[at - 1] in code.functions:
                for callee in code.functions[tokens[at - 1]]:
                    self.walk(callee, self._passed(callee, at, variables), (*calls, at))
            elif token in ("[", "*", "("):
                with contextlib.suppress(*_UNKNOWN):
                    self.addresses[*calls, at] = self._address_at(at, variables)
        return results

    def _address_at(self, at: int, variables: Variables) -> int:
        """For a subscript, a `*`, or the call of a built-in function that stores."""
        code, token, before = self._code, self._tokens[at], self._tokens[at - 1]
        index, scale = None, 1
        if token == "[":
            pointer, index = (code.partner.get(at - 1, at - 1), at), (at + 1, code.partner[at])
        elif token == "*" and not code.ends_an_operand(at - 1):
            pointer = at + 1, code.partner.get(at + 1, at + 1) + 1
        elif token == "(" and (store := _STORE.fullmatch(before)):
            (_, index, pointer), scale = code.arguments(at), int(store[1] or 1)
        elif token == "(" and before.startswith(("atom_", "atomic_")):
            pointer = code.arguments(at)[0]
        else:
            raise LookupError
        address = operator.index(self._value(*pointer, variables))
        if address < _ADDRESS // 2:
            raise LookupError
        return address + (operator.index(self._value(*index, variables)) * scale if index else 0)

    def _assign(self, at: int, variables: Variables, blocks: dict[str, int]) -> None:
        """A variable that gets two unrelated values has none, since either branch may be taken."""
        code, tokens = self._code, self._tokens
        name, before, end = tokens[at - 1], tokens[at - 2], code.end_of(at + 1)
        if before in (".", "->"):
            variables.pop(tokens[at - 3], None)
            return
        is_declared = is_name(tokens[at - 2 - (before == "*")])
        if not is_name(name) or (before == "*" and not is_declared):
            return
        old, new = variables.get(name), self._later(at + 1, end, variables)
        is_fresh = is_declared and blocks.get(name) != code.parent[at]
        if is_declared:
            blocks[name] = code.parent[at]
        if tokens[at] != "=":
            new = functools.partial(_combined, _BINARY[tokens[at][:-1]], old, new)
        elif old is not None and not is_fresh and name not in tokens[at + 1 : end]:
            new = functools.partial(_combined, lambda a, b: {a: b}[b], old, new)
        variables[name] = functools.cache(new)

    def _later(self, lo: int, hi: int, variables: Variables) -> Value:
        named = {name: variables[name] for name in self._tokens[lo:hi] if name in variables}
        return functools.partial(self._value, lo, hi, named)

    def _passed(self, callee: Function, bracket: int, variables: Variables) -> Variables:
        spans = zip(callee.parameters, self._code.arguments(bracket), strict=False)
        return {name: functools.cache(self._later(*span, variables)) for name, span in spans}

    def _value(self, lo: int, hi: int, variables: Variables) -> Any:
        code, tokens = self._code, self._tokens
        self._count()
        parts, first = list(code.level(lo, hi)), tokens[lo]
        signs = [tokens[at] for at in parts]
        if "?" in signs:
            question, colon = parts[signs.index("?")], parts[signs.index(":")]
            chosen = (
                (question + 1, colon) if self._value(lo, question, variables) else (colon + 1, hi)
            )
            return self._value(*chosen, variables)
        for level in _BY_PRECEDENCE:
            for at in reversed(parts[1:]):
                if tokens[at] in level and code.ends_an_operand(at - 1):
                    sides = self._later(lo, at, variables), self._later(at + 1, hi, variables)
                    return _combined(level[tokens[at]], *sides)
        if first in _UNARY:
            return _UNARY[first](self._value(lo + 1, hi, variables))
        if first == "&" and signs[-1] == "[":
            return self._address_at(parts[-1], variables)
        if signs[-2:-1] == ["."]:
            return self._value(lo, parts[-2], variables)[_LANES[signs[-1]]]
        if first == "(" and len(parts) > 1 and signs[1] != "[":  # A cast.
            return self._value(parts[1], hi, variables)
        if signs == ["("]:
            lanes = tuple(self._value(*span, variables) for span in code.arguments(lo))
            return lanes if len(lanes) > 1 else lanes[0]
        if signs[1:] == ["("]:
            return self._result(first, lo + 1, variables)
        [token] = signs
        return variables[token]() if is_name(token) else int(token.rstrip("uUlL"), 0)

    def _result(self, name: str, bracket: int, variables: Variables) -> Any:
        if name in self._built_in:
            spans = [span for span in self._code.arguments(bracket) if span[0] < span[1]]
            given = [operator.index(self._value(*span, variables)) for span in spans]
            return self._built_in[name](*given)
        [callee] = self._code.functions[name]
        addresses, self.addresses = self.addresses, {}  # Its call has been walked already.
        results = self.walk(callee, self._passed(callee, bracket, variables), ())
        self.addresses = addresses
        [result] = {result() for result in results}
        return result

    def _count(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _TooLong


def _combined(apply: Callable[[int, int], int], left: Any, right: Value) -> int:
    result = int(apply(operator.index(left()), operator.index(right())))
    if abs(result) > 2 * _ADDRESS:  # As in a hash, which C would wrap round.
        raise OverflowError
    return result
