"""A program as a list of tokens, for the few questions that no driver answers.

The macros are expanded, but the conditions are not evaluated, since only the compiler knows its own
macros. So all branches are there, and a macro that may mean several things stays as an *opaque*
name. Whoever reads this must take what it does not understand for the worst case.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

ASSIGNMENTS = frozenset({"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="})
CONTROLS = frozenset({"if", "for", "while", "switch"})

_MOST_TOKENS = 1_000_000
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_KEYWORDS = CONTROLS | {"return", "else", "do", "case"}
_TOKEN = re.compile(
    r""" "(?:\\.|[^"\\\n])*+" | '(?:\\.|[^'\\\n])*+' | \.?\d(?:[eEpP][+-]|[\w.])*+ | \w++
    | -> | \+\+ | -- | && | \|\| | \#\# | \.\.\. | (?:<<|>>|[-+*/%&|^<>=!])=? | \S""",
    re.VERBOSE,
)
_CONSTANT = re.compile(r"\.?\d|'")
_TABLE = re.compile(r"(?<=\{)(?:\s*+-?\.?\d[\w.+-]*+\s*+,){16,}+")
_DIRECTIVE = re.compile(
    r"""^[^\S\n]*+\#[^\S\n]*+
    (?P<default>ifndef\s++(?P<guard>\w++)\s*+\#[^\S\n]*+(?=define\s++(?P=guard)\b))?
    (?P<word>\w*+) [^\S\n]*+ (?P<name>\w*+) (?:\((?P<parameters>[^()\n]*+)\))? (?P<body>.*)""",
    re.MULTILINE | re.VERBOSE,
)
_TYPE_WORD = re.compile(
    r"(?:__)?(?:global|constant|const|volatile|signed|unsigned|void|half|float|double|size_t"
    r"|u?(?:char|short|int|long|intptr_t)|ptrdiff_t)\d*"
)


@dataclass(frozen=True, slots=True)
class _Macro:
    parameters: tuple[str, ...] | None
    body: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Function:
    parameters: tuple[str, ...]
    start: int  # The index of its opening brace.


class _Unreadable(Exception):
    pass


def is_name(token: str) -> bool:
    return token.isidentifier() and token not in _KEYWORDS


class Code:
    """A program that is too large, or whose branches do not add up, has no functions here."""

    def __init__(self, text: str) -> None:
        """`text` has no comments, and no line that is continued."""
        self.tokens: list[str] = []
        self.partner: dict[int, int] = {}  # Of each bracket.
        self.parent: list[int] = []  # The bracket round each token, or -1.
        self.functions: dict[str, list[Function]] = {}
        self.opaque: set[str] = set()
        self.obscured: set[str] = set()  # The names that an opaque macro may bring in.
        self.typedefs: set[str] = set()
        self._macros: dict[str, _Macro] = {}
        self._budget = _MOST_TOKENS
        try:
            tokens = _TOKEN.findall(_TABLE.sub("", self._take_macros(text)))
            self.tokens = [";", *self._expanded(tokens), ";", ";"]
            self._pair_brackets()
        except (_Unreadable, RecursionError):
            self.tokens = []
        else:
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
        end = self.partner[self.parent[at]]
        return next((k for k in self.level(at, end) if self.tokens[k] in (",", ";")), end)

    def mentions(self, function: Function, name: str) -> list[int]:
        """Where its body has this name, other than as a member's."""
        tokens, body = self.tokens, range(function.start, self.partner[function.start])
        return [at for at in body if tokens[at] == name and tokens[at - 1] not in (".", "->")]

    def callees(self, at: int) -> Iterator[str]:
        """The token in front of each bracket round this one."""
        while (at := self.parent[at]) > 0:
            yield self.tokens[at - 1]

    def ends_a_cast(self, at: int) -> bool:
        """Whether this token surely closes the brackets round a type."""
        if self.tokens[at] != ")" or is_name(self.tokens[(start := self.partner[at]) - 1]):
            return False
        first = self.tokens[start + 1]
        is_type = first in self.typedefs or bool(_TYPE_WORD.fullmatch(first))
        return (is_type or self.tokens[at - 1] == "*") and self.tokens[start - 1] not in CONTROLS

    def ends_an_operand(self, at: int) -> bool:
        """Whether an operator after this token is a binary one."""
        token = self.tokens[at]
        if token == ")":
            return not (self.ends_a_cast(at) or self.tokens[self.partner[at] - 1] in CONTROLS)
        return token == "]" or is_name(token) or bool(_CONSTANT.match(token))

    def _take_macros(self, text: str) -> str:
        meanings: defaultdict[str, set[_Macro]] = defaultdict(set)

        def take(match: re.Match[str]) -> str:
            name, listed = match["name"], match["parameters"]
            if match["word"] == "undef":
                self.opaque.add(name)
            elif match["word"] == "define" and not (match["default"] and name in meanings):
                parameters = None if listed is None else tuple(re.findall(r"\.\.\.|\w+", listed))
                meanings[name].add(_Macro(parameters, tuple(_TOKEN.findall(match["body"]))))
            return "#" if match["word"] in ("include", "include_next", "import") else ""

        text = _DIRECTIVE.sub(take, text)
        self.opaque = {name for name in meanings if name in self.opaque or len(meanings[name]) > 1}
        self._macros = {name: next(iter(meanings[name])) for name in meanings.keys() - self.opaque}
        unread = list(self.opaque)
        while unread:
            for macro in meanings.pop(unread.pop(), ()):
                names = set(macro.body).difference(macro.parameters or ())
                unread += names
                self.obscured |= names
        return text

    def _expanded(self, tokens: Iterable[str], active: frozenset[str] = frozenset()) -> list[str]:
        """An empty string among the tokens to come marks the end of a macro's text."""
        done: list[str] = []
        coming, inside = list(tokens)[::-1], [active]

        def take() -> str:
            while coming and not coming[-1]:
                del coming[-1], inside[-1]
            self._budget -= 1
            if self._budget < 0:
                raise _Unreadable
            return coming.pop() if coming else ""

        while token := take():
            macro = None if token in inside[-1] else self._macros.get(token)
            if macro is not None and macro.parameters is not None:
                macro = macro if next(filter(None, reversed(coming)), "") == "(" else None
            if macro is None:
                done.append(token)
                continue
            given: list[list[str]] = []
            depth = 0
            while macro.parameters is not None and (depth or not given):
                if not (part := take()):
                    raise _Unreadable
                depth += (part == "(") - (part == ")")
                if not given or (part == "," and depth == 1):
                    given.append([])
                elif depth:
                    given[-1].append(part)
            coming += ["", *reversed(self._substituted(macro, given, inside[-1]))]
            inside.append(inside[-1] | {token})
        return done

    def _substituted(
        self, macro: _Macro, given: list[list[str]], active: frozenset[str]
    ) -> list[str]:
        names = macro.parameters or ()
        values = dict(zip(names, given, strict=False))
        if "..." in values:
            rest = given[len(names) - 1 :]
            values["__VA_ARGS__"] = [token for part in rest for token in (",", *part)][1:]
        result: list[str] = []
        body = "", *macro.body, ""
        for before, token, after in zip(body, body[1:], body[2:], strict=False):
            value = values.get(token, [token])
            if token in ("#", "##"):
                continue
            if before == "#":
                result.append('""')
            elif before == "##" and result:
                result[-1:] = [result[-1] + "".join(value[:1]), *value[1:]]
            elif after == "##":
                result += value or [""]
            else:
                result += self._expanded(value, active) if token in values else value
        return list(filter(None, result))

    def _pair_brackets(self) -> None:
        opened = [-1]
        for at, token in enumerate(self.tokens):
            if token in _CLOSERS.values():
                if _CLOSERS.get(self.tokens[start := opened.pop()]) != token:
                    raise _Unreadable
                self.partner[start], self.partner[at] = at, start
            elif token == "#" and len(opened) > 1:  # A header's text belongs here.
                raise _Unreadable
            self.parent.append(opened[-1])
            if token in _CLOSERS:
                opened.append(at)
        if len(opened) > 1:
            raise _Unreadable

    def _find_declarations(self) -> None:
        tokens, head, in_typedef = self.tokens, 0, False
        for at in self.level(0, len(tokens)):
            token = tokens[at]
            if token == "(" and is_name(tokens[at - 1]) and tokens[at - 1] != "__attribute__":
                head = at
            elif token == "{" and head and tokens[at - 1] == ")":
                names = tuple(self._declared_in(*span) for span in self.arguments(head))
                self.functions.setdefault(tokens[head - 1], []).append(Function(names, at))
            elif token in (";", ",") and in_typedef:
                self.typedefs.add(tokens[at - 1])
            head = 0 if token in (";", "{") else head
            in_typedef = token == "typedef" or (in_typedef and token != ";")

    def _declared_in(self, lo: int, hi: int) -> str:
        names = [self.tokens[at] for at in self.level(lo, hi) if is_name(self.tokens[at])]
        return next((name for name in reversed(names) if name != "__attribute__"), "")
