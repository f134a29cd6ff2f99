"""Which dimension of a launch steps through the rows of the arrays that its kernel writes.

The kernel's index arithmetic is worked out for a work-item, and for one a work-group further along
each dimension. The dimension that moves the indices furthest is that of the rows. Every use of a
written array must agree on it, in all branches, both at the launch's corner and in its middle.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Collection
from typing import Any

from aiocl._build.arithmetic import LANES, UNKNOWN, Arithmetic, Value, Variables, combined
from aiocl._build.code import ASSIGNMENTS, Code, Function, is_name

Size = tuple[int, ...]

_ADDRESS = 1 << 200  # Of each written array, so that no index can be taken for one.
_MOST_STEPS = 50_000
_BUILT_IN: dict[str, Callable[..., int]] = {
    "min": min,
    "max": max,
    "clamp": lambda x, least, most: min(max(x, least), most),
    "mul24": operator.mul,
    "mad24": lambda a, b, c: a * b + c,
    **{f"convert_{name}": int for name in ("int", "uint", "long", "ulong")},
}
_SIZES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}
_STORE = re.compile(r"vstorea?(?:_half)?(\d*)\w*")


class _Unclear(Exception):
    pass


def row_dimension(
    code: Code, kernel: str, written: Collection[str], numbers: Variables, work: Size, group: Size
) -> int | None:
    """`numbers` gives the integer parameters. Returns None where the text does not tell."""
    given = numbers | dict.fromkeys(written, lambda: _ADDRESS)
    steps = {d: group[d] if size > group[d] else 1 for d, size in enumerate(work) if size > 1}

    def addresses(base: Size, dim: int | None) -> dict[Size, int]:
        ids = tuple(at + steps[d] if d == dim else at for d, at in enumerate(base))
        item = _WorkItem(code, work, group, ids)
        for function in code.functions.get(kernel, ()):
            item.walk(function, given, {*written}, ())
        return item.addresses

    found: set[int | None] = set()
    middle = tuple((size // side - 1) // 2 * side for size, side in zip(work, group, strict=True))
    for base in (0,) * len(work), tuple(max(at, 0) for at in middle):
        try:
            first, moved = addresses(base, None), {dim: addresses(base, dim) for dim in steps}
        except (_Unclear, RecursionError):
            return None
        for place in first:
            strides = [(abs(moved[d][place] - first[place]) / steps[d], d) for d in steps]
            (longest, dim), (second, _), *_ = sorted([*strides, (0, -1), (0, -1)], reverse=True)
            if longest:  # Casts change the unit of an index, so only a wide margin counts.
                found.add(dim if longest >= second * max(2, work[dim] / 4) else None)
    return found.pop() if len(found) == 1 else None


class _WorkItem(Arithmetic):
    def __init__(self, code: Code, work: Size, group: Size, ids: Size) -> None:
        super().__init__(code)
        self.addresses: dict[Size, int] = {}  # By the places of the calls and of the access.
        self._steps = 0
        self._constants = self._find_constants()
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

    def _find_constants(self) -> Variables:
        """Those of the program, and the members of its enums that have a value written out."""
        code, tokens = self._code, self._tokens
        constants: Variables = {}
        places = list(code.level(0, len(tokens)))
        for brace in [at for at in places if tokens[at] == "{" and "enum" in tokens[at - 2 : at]]:
            places += code.level(brace + 1, code.partner[brace])
        for at in sorted(at for at in places if tokens[at] == "=" and is_name(tokens[at - 1])):
            value = self.later(at + 1, code.end_of(at + 1), constants)
            old = constants.get(tokens[at - 1], value)
            constants[tokens[at - 1]] = functools.cache(functools.partial(_agreed, old, value))
        return constants

    def walk(
        self, function: Function, given: Variables, pointers: set[str], calls: Size
    ) -> list[Value]:
        """Note the addresses that it uses in written arrays, and return what it may return.

        `pointers` are the variables that may point into those, whether or not it is known where.
        """
        code, tokens = self._code, self._tokens
        variables = {k: v for k, v in self._constants.items() if k not in function.parameters}
        variables |= given
        results: list[Value] = []
        blocks = dict.fromkeys(function.parameters, function.start)  # Where each was declared.
        for at in range(function.start, code.partner[function.start]):
            self._count()
            token = tokens[at]
            if token in ASSIGNMENTS:
                self._assign(at, variables, blocks)
                if self._points(at + 1, code.end_of(at + 1), pointers):
                    pointers.add(tokens[at - 1])
            elif token == "return":
                results.append(self.later(at + 1, code.end_of(at + 1), variables))
            elif token == "(" and tokens[at - 1] in code.functions:
                for callee in code.functions[tokens[at - 1]]:
                    spans = zip(callee.parameters, code.arguments(at), strict=False)
                    if inner := {name for name, span in spans if self._points(*span, pointers)}:
                        self.walk(callee, self._passed(callee, at, variables), inner, (*calls, at))
            elif (access := self._access(at)) and self._points(*access[0], pointers):
                try:
                    self.addresses[*calls, at] = self.address(at, variables)
                except UNKNOWN:
                    raise _Unclear from None
        return results

    def _points(self, lo: int, hi: int, pointers: set[str]) -> bool:
        tokens = self._tokens
        return any(
            tokens[at] in pointers
            and (tokens[at - 1] == "&" or at + 1 == hi or tokens[at + 1] not in ("[", "->"))
            and (tokens[at - 1] != "*" or at == lo)
            for at in range(lo, hi)
        )

    def _access(self, at: int) -> tuple[tuple[int, int], tuple[int, int] | None, int] | None:
        """The pointer, the index and its unit, if this token reaches into memory."""
        code, token, before = self._code, self._tokens[at], self._tokens[at - 1]
        if token in ("[", "->"):
            index = (at + 1, code.partner[at]) if token == "[" else None
            return (code.partner.get(at - 1, at - 1), at), index, 1
        if token == "*" and not code.ends_an_operand(at - 1) and self._tokens[at + 1] != ")":
            start = at + 1
            while self._tokens[start] == "(" and code.ends_a_cast(code.partner[start]):
                start = code.partner[start] + 1
            return (at + 1, max(code.partner.get(start, start), start) + 1), None, 1
        if token == "(" and (store := _STORE.fullmatch(before)) and len(code.arguments(at)) == 3:
            _, index, pointer = code.arguments(at)
            return pointer, index, int(store[1] or 1)
        if code.opens_an_atomic(at):
            return code.arguments(at)[0], None, 1
        return None

    def address(self, bracket: int, variables: Variables) -> int:
        access = self._access(bracket)
        assert access is not None
        pointer, index, unit = access
        offset = operator.index(self.value(*index, variables)) * unit if index else 0
        return operator.index(self.value(*pointer, variables)) + offset

    def _assign(self, at: int, variables: Variables, blocks: dict[str, int]) -> None:
        code, tokens = self._code, self._tokens
        start = at - 3 if tokens[at - 2] == "." else at - 1
        name, before, end = tokens[start], tokens[start - 1], code.end_of(at + 1)
        is_declared = is_name(tokens[start - 1 - (before == "*")])
        if not is_name(name) or (before in ("*", ".", "->") and not is_declared):
            return
        old, new = variables.get(name), self.later(at + 1, end, variables)
        if start < at - 1:
            lane = LANES.get(tokens[at - 1]) if tokens[at] == "=" else None
            new = functools.partial(_with_lane, old, lane, new)
        elif tokens[at] != "=":
            new = functools.partial(combined, tokens[at][:-1], old, new)
        elif is_declared:  # Twice in one block, it is so in two branches of an `#if`.
            if blocks.get(name) == code.parent[at] and old is not None:
                new = functools.partial(_agreed, old, new)
            blocks[name] = code.parent[at]
        elif old is not None and name not in tokens[at + 1 : end]:
            new = self._reassigned(start, old, new, variables, blocks)
        variables[name] = functools.cache(new)

    def _reassigned(
        self, at: int, old: Value, new: Value, variables: Variables, blocks: dict[str, int]
    ) -> Value:
        """In a branch it has either value, unless that only clamps it, as in `if (y > h) y = h`."""
        code, tokens = self._code, self._tokens
        if tokens[at - 1] == ";" and blocks.get(tokens[at]) == code.parent[at]:
            return new
        end = at - 2 if tokens[at - 1] == "{" else at - 1
        start = code.partner[end] if tokens[end] == ")" else end
        if tokens[start - 1] == "if" and tokens[start + 1] == tokens[at]:
            holds = self.later(start, end + 1, variables)
            return lambda: new() if holds() else old()
        return functools.partial(_agreed, old, new)

    def _passed(self, callee: Function, bracket: int, variables: Variables) -> Variables:
        spans = zip(callee.parameters, self._code.arguments(bracket), strict=False)
        return {name: functools.cache(self.later(*span, variables)) for name, span in spans}

    def result(self, function: str, bracket: int, variables: Variables) -> Any:
        self._count()
        if function == "sizeof":
            [name] = self._tokens[bracket + 1 : self._code.partner[bracket]]
            return _SIZES[name.removeprefix("u")]
        if function in self._built_in:
            spans = [span for span in self._code.arguments(bracket) if span[0] < span[1]]
            given = [operator.index(self.value(*span, variables)) for span in spans]
            return self._built_in[function](*given)
        [callee] = self._code.functions[function]
        results = self.walk(callee, self._passed(callee, bracket, variables), set(), ())
        [result] = {result() for result in results}
        return result

    def _count(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _Unclear


def _agreed(old: Value, new: Value) -> Any:
    [value] = {old(), new()}
    return value


def _with_lane(old: Value | None, lane: int | None, new: Value) -> dict[int, int]:
    """A lane that is set twice may have been so in two branches."""
    lanes = {} if old is None else old()
    if lane is None or not isinstance(lanes, dict) or lane in lanes:
        raise LookupError
    return lanes | {lane: new()}
