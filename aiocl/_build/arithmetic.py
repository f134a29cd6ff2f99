"""The values of C's integer expressions. Whatever else raises one of the `UNKNOWN` errors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from aiocl._build.code import Code, is_name

Value = Callable[[], Any]  # Gives an int, or a tuple for a vector, when that is first needed.
Variables = dict[str, Value]

UNKNOWN = LookupError, TypeError, ValueError, ArithmeticError
LANES = {"x": 0, "y": 1, "z": 2, "w": 3, "s0": 0, "s1": 1, "s2": 2, "s3": 3}
_LARGEST = 1 << 256  # C would wrap round long before, as a hash does.

_BY_PRECEDENCE: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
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
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


def combined(sign: str, left: Any, right: Value) -> int:
    result = int(_BINARY[sign](operator.index(left()), operator.index(right())))
    if abs(result) > _LARGEST:
        raise OverflowError
    return result


class Arithmetic:
    def __init__(self, code: Code) -> None:
        self._code, self._tokens = code, code.tokens

    def later(self, lo: int, hi: int, variables: Variables) -> Value:
        """The value of these tokens, with the variables as they are now."""
        named = {name: variables[name] for name in self._tokens[lo:hi] if name in variables}
        return functools.partial(self.value, lo, hi, named)

    def value(self, lo: int, hi: int, variables: Variables) -> Any:
        code, tokens = self._code, self._tokens
        parts, first = list(code.level(lo, hi)), tokens[lo]
        signs = [tokens[at] for at in parts]
        if "?" in signs:
            question, colon = parts[signs.index("?")], parts[signs.index(":")]
            holds = self.value(lo, question, variables)
            return self.value(*((question + 1, colon) if holds else (colon + 1, hi)), variables)
        for level in _BY_PRECEDENCE:
            for at in reversed(parts[1:]):
                if tokens[at] in level and code.ends_an_operand(at - 1):
                    sides = self.later(lo, at, variables), self.later(at + 1, hi, variables)
                    return combined(tokens[at], *sides)
        if first in _UNARY:
            return _UNARY[first](self.value(lo + 1, hi, variables))
        if first == "&" and signs[-1] == "[":
            return self.address(parts[-1], variables)
        if signs[-2:-1] == ["."]:
            return self.value(lo, parts[-2], variables)[LANES[signs[-1]]]
        if first == "(" and len(parts) > 1:  # A cast.
            return self.value(parts[1], hi, variables)
        if signs in (["("], ["{"]):
            lanes = tuple(self.value(*span, variables) for span in code.arguments(lo))
            return lanes if len(lanes) > 1 else lanes[0]
        if signs[1:] == ["("]:
            return self.result(first, lo + 1, variables)
        [token] = signs
        return variables[token]() if is_name(token) else int(token.rstrip("uUlL"), 0)

    def address(self, bracket: int, variables: Variables) -> int:
        """Of the element that this subscript picks."""
        raise LookupError

    def result(self, function: str, bracket: int, variables: Variables) -> Any:
        raise LookupError
