"""A program as a list of tokens, for the few questions that no driver answers.

`preprocess.py` makes it. Only the compiler knows its own macros, so a condition on those keeps all
its branches, and a macro that is defined there stays as an *opaque* name. Whoever reads this must
take what it does not understand for the worst case.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

ASSIGNMENTS = frozenset({"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="})
CONTROLS = frozenset({"if", "for", "while", "switch"})
TYPE_WORD = re.compile(
    r"(?:__)?(?:global|constant|const|volatile|signed|unsigned|void|half|float|double|size_t"
    r"|u?(?:char|short|int|long|intptr_t)|ptrdiff_t)\d*"
)

_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_KEYWORDS = CONTROLS | {"return", "else", "do", "case"}
_CONSTANT = re.compile(r"\.?\d|'")
_CHANGES = ASSIGNMENTS | {"&", "++", "--"}


@dataclass(frozen=True, slots=True)
class Function:
    parameters: tuple[str, ...]
    head: int  # The index of the bracket that opens them,
    start: int  # and of its brace.


def is_name(token: str) -> bool:
    return token.isidentifier() and token not in _KEYWORDS


class Code:
    def __init__(
        self, tokens: Sequence[str], opaque: dict[str, set[str]], hides_names: bool = False
    ) -> None:
        """`opaque` has the tokens that each such macro may bring in, its arguments aside. It
        `hides_names` if one is pasted from such a macro, or may come from a header that is unknown.

        Raises ValueError if the brackets do not pair.
        """
        self.tokens = [";", *tokens, ";", ";"]
        self.opaque = opaque
        self.hides_names = hides_names or any("##" in brought for brought in opaque.values())
        self.partner: dict[int, int] = {}  # Of each bracket.
        self.parent: list[int] = []  # The bracket round each token, or -1.
        self.functions: dict[str, list[Function]] = {}
        self.typedefs: set[str] = set()
        self._mentions: dict[Function, dict[str, list[int]]] = {}
        self._pair_brackets()
        self._find_declarations()

    def level(self, lo: int, hi: int) -> Iterator[int]:
        """The indices from `lo` to before `hi`, but of each bracketed part only the first."""
        while lo < hi:
            yield lo
            lo = max(self.partner.get(lo, lo), lo) + 1

    def arguments(self, bracket: int) -> list[tuple[int, int]]:
        end = self.partner[bracket]
        commas = [at for at in self.level(bracket + 1, end) if self.tokens[at] == ","]
        return [(lo + 1, hi) for lo, hi in pairwise([bracket, *commas, end])]

    def end_of(self, at: int) -> int:
        """The comma, semicolon or bracket that ends the expression which begins here."""
        end = self.partner.get(self.parent[at], len(self.tokens))
        return next((k for k in self.level(at, end) if self.tokens[k] in (",", ";")), end)

    def mentions(self, function: Function) -> dict[str, list[int]]:
        """Where its body has each name, other than as a member's."""
        if function not in self._mentions:
            found: dict[str, list[int]] = {}
            for at in range(function.start, self.partner[function.start]):
                if is_name(self.tokens[at]) and self.tokens[at - 1] not in (".", "->"):
                    found.setdefault(self.tokens[at], []).append(at)
            self._mentions[function] = found
        return self._mentions[function]

    def obscures(self, function: Function, name: str) -> bool:
        """Whether an opaque macro in its body may mention this name."""
        used = self.mentions(function)
        return any(name in brought and macro in used for macro, brought in self.opaque.items())

    def callees(self, at: int) -> Iterator[str]:
        """The token in front of each bracket round this one."""
        while (at := self.parent[at]) > 0:
            yield self.tokens[at - 1]

    def is_exposed(self, at: int) -> bool:
        """Whether it is given to an opaque macro that may assign to it, or take its address."""
        return any(not _CHANGES.isdisjoint(self.opaque.get(each, ())) for each in self.callees(at))

    def opens_an_atomic(self, at: int) -> bool:
        return self.tokens[at] == "(" and self.tokens[at - 1].startswith(("atom_", "atomic_"))

    def ends_a_cast(self, at: int) -> bool:
        """Whether this token surely closes the brackets round a type."""
        if self.tokens[at] != ")" or is_name(self.tokens[(start := self.partner[at]) - 1]):
            return False
        first = self.tokens[start + 1]
        is_type = first in self.typedefs or bool(TYPE_WORD.fullmatch(first))
        return (is_type or self.tokens[at - 1] == "*") and self.tokens[start - 1] not in CONTROLS

    def ends_an_operand(self, at: int) -> bool:
        """Whether an operator after this token is a binary one."""
        token = self.tokens[at]
        if token == ")":
            return not (self.ends_a_cast(at) or self.tokens[self.partner[at] - 1] in CONTROLS)
        return token == "]" or is_name(token) or bool(_CONSTANT.match(token))

    def _pair_brackets(self) -> None:
        opened = [-1]
        for at, token in enumerate(self.tokens):
            if token in _CLOSERS.values():
                if _CLOSERS.get(self.tokens[start := opened.pop()]) != token:
                    raise ValueError("A bracket closes none.")
                self.partner[start], self.partner[at] = at, start
            self.parent.append(opened[-1])
            if token in _CLOSERS:
                opened.append(at)
        if len(opened) > 1:
            raise ValueError("A bracket stays open.")

    def _find_declarations(self) -> None:
        tokens, head, in_typedef = self.tokens, 0, False
        for at in self.level(0, len(tokens)):
            token = tokens[at]
            if token == "(" and is_name(tokens[at - 1]) and tokens[at - 1] != "__attribute__":
                head = at
            elif token == "{" and head and tokens[at - 1] == ")":
                names = tuple(self._declared_in(*span) for span in self.arguments(head))
                self.functions.setdefault(tokens[head - 1], []).append(Function(names, head, at))
            elif token in (";", ",") and in_typedef and is_name(tokens[at - 1]):
                self.typedefs.add(tokens[at - 1])
            head = 0 if token in (";", "{") else head
            in_typedef = token == "typedef" or (in_typedef and token != ";")

    def _declared_in(self, lo: int, hi: int) -> str:
        """Its last name, unless brackets or a macro hide the parameter's."""
        names = [self.tokens[at] for at in self.level(lo, hi) if is_name(self.tokens[at])]
        last = next((name for name in reversed(names) if name != "__attribute__"), "")
        return (
            ""
            if last in self.opaque or last in self.typedefs or TYPE_WORD.fullmatch(last)
            else last
        )
