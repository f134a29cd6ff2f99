"""From a Source to its Code: following its includes and conditions, and expanding its macros.

No compiler ever gets the result. It only has to be right, or else empty.
"""

from __future__ import annotations

import re
import weakref
from dataclasses import dataclass

from aiocl._build.arithmetic import UNKNOWN, Arithmetic
from aiocl._build.code import Code
from aiocl._build.scan import File, Source

_MOST_TOKENS = 1_000_000
_TOKEN = re.compile(
    r""" "(?:\\.|[^"\\\n])*+" | '(?:\\.|[^'\\\n])*+' | \.?\d(?:[eEpP][+-]|[\w.])*+ | \w++
    | -> | \+\+ | -- | && | \|\| | \#\# | \.\.\. | (?:<<|>>|[-+*/%&|^<>=!])=? | \S""",
    re.VERBOSE,
)
_TABLE = re.compile(r"(?<=\{)(?:\s*+-?\.?\d[\w.+-]*+\s*+,){16,}+")
_DIRECTIVE = re.compile(r"^[^\S\n]*+\#[^\S\n]*+(\w*+)[^\S\n]*+(.*)", re.MULTILINE)
_DEFINITION = re.compile(r"(\w*+)(?:\(([^()]*+)\))?(.*)")
_DEFINED = re.compile(r"\bdefined\s*+(?:\(\s*+(\w++)\s*+\)|(\w++))")
# The names that a compiler or its driver may define.
_THEIRS = re.compile(
    r"(?:_|cl|CL|FP_|FLT_|DBL_|HALF_|M_|NV_|POCL|LLVM|AIOCL_DEVICE)\w*|\w+_(?:MAX|MIN)|NULL|true"
)

_codes: weakref.WeakKeyDictionary[Source, Code] = weakref.WeakKeyDictionary()


def code_of(source: Source) -> Code:
    """It is empty if the program is too large, or its branches do not add up."""
    if source not in _codes:
        try:
            _codes[source] = _Preprocessor().run(source)
        except (ValueError, RecursionError):
            _codes[source] = Code([], {})
    return _codes[source]


@dataclass(frozen=True, slots=True)
class _Macro:
    parameters: tuple[str, ...] | None
    body: tuple[str, ...]


@dataclass(slots=True)
class _Branch:
    """Of an `#if`. None stands for "only the compiler knows"."""

    holds: bool | None
    earlier_held: bool | None = False


class _Preprocessor:
    def __init__(self) -> None:
        self._macros: dict[str, _Macro] = {}
        self._uncertain: dict[str, list[_Macro]] = {}  # Each may have any of these, or none.
        self._opaque: dict[str, set[str]] = {}
        self._branches: list[_Branch] = []
        self._once: set[File] = set()
        self._unexpanded: list[str] = []
        self._tokens: list[str] = []
        self._budget = _MOST_TOKENS
        self._hides_names = False

    def run(self, source: Source) -> Code:
        if source.open_ended:
            raise ValueError("Some header is not known.")
        for name, value in source.macros.items():
            self._define(f"{name} {value}")
        self._read(source.main)
        self._flush()
        return Code(self._tokens, self._opaque, self._hides_names)

    def _read(self, file: File) -> None:
        parts = _DIRECTIVE.split(file.spliced) + [""] * 4
        for at in range(0, len(parts) - 4, 3):
            text, word, rest, _, next_word, following = (*parts[at : at + 6], "")[:6]
            self._spend(1)
            if self._holds() is not False:
                self._unexpanded += _TOKEN.findall(_TABLE.sub("", text))
            rest = rest.strip()
            if (word, next_word) == ("ifndef", "define") and following.split()[:1] == [rest]:
                # An include guard or a default, whose name may look like one of the compiler's.
                self._branches.append(
                    _Branch(None if rest in self._uncertain else rest not in self._macros)
                )
            else:
                self._obey(file, word, rest)

    def _obey(self, file: File, word: str, rest: str) -> None:
        if word in ("if", "ifdef", "ifndef"):
            sign = {"if": "", "ifdef": "defined ", "ifndef": "!defined "}[word]
            self._branches.append(_Branch(self._holds() is not False and self._test(sign + rest)))
        elif word in ("elif", "else", "endif"):
            *self._branches, last = self._branches
            taken = _either(last.earlier_held, last.holds)
            if word != "endif":
                holds = not taken and (word == "else" or self._test(rest))
                self._branches.append(_Branch(None if holds and taken is None else holds, taken))
        elif self._holds() is False:
            pass
        elif word == "define":
            self._define(rest)
        elif word == "undef":
            self._set(rest, None)
        elif word == "pragma" and rest == "once":
            self._once.add(file)
        elif word in ("include", "include_next", "import"):
            operand = rest if rest[:1] in '"<' else "".join(self._expanded([rest]))
            if (header := file.headers.get((operand, word == "include_next"))) is None:
                if self._holds():
                    raise ValueError("The compiler has a header of its own.")
                self._hides_names = True
            elif header not in self._once:
                self._read(header)

    def _holds(self) -> bool | None:
        states = {branch.holds for branch in self._branches}
        return False if False in states else None if None in states else True

    def _test(self, condition: str) -> bool | None:
        def defined(match: re.Match[str]) -> str:
            name = match[1] or match[2]
            return "1" if name in self._macros else "?" if self._is_unknown(name) else "0"

        tokens = self._expanded(_TOKEN.findall(_DEFINED.sub(defined, condition)))
        if any(token == "?" or self._is_unknown(token) for token in tokens):
            return None
        try:
            code = Code(["0" if token.isidentifier() else token for token in tokens], {})
            return bool(Arithmetic(code).value(1, len(tokens) + 1, {}))
        except UNKNOWN:
            return None

    def _is_unknown(self, name: str) -> bool:
        return name in self._uncertain or bool(_THEIRS.fullmatch(name))

    def _define(self, text: str) -> None:
        name, listed, body = _DEFINITION.findall(text)[0]
        has_list = text[len(name) :].startswith("(")
        parameters = tuple(re.findall(r"\.\.\.|\w+", listed)) if has_list else None
        self._set(name, _Macro(parameters, tuple(_TOKEN.findall(body))))

    def _set(self, name: str, macro: _Macro | None) -> None:
        self._flush()
        former = self._macros.pop(name, None)
        if self._holds() is None:
            self._uncertain.setdefault(name, []).extend(filter(None, (former, macro)))
        else:
            self._uncertain.pop(name, None)
            self._macros |= {name: macro} if macro else {}

    def _flush(self) -> None:
        tokens, self._unexpanded = self._expanded(self._unexpanded), []
        self._tokens += tokens
        for name in self._uncertain.keys() & tokens:
            brought, unread = self._opaque.setdefault(name, set()), [name]
            while unread:
                inner = unread.pop()
                for macro in filter(
                    None, [self._macros.get(inner), *self._uncertain.get(inner, ())]
                ):
                    new = set(macro.body).difference(macro.parameters or (), brought)
                    unread += new
                    brought |= new

    def _spend(self, steps: int) -> None:
        self._budget -= steps
        if self._budget < 0:
            raise ValueError("The program is too large.")

    def _expanded(self, tokens: list[str], active: frozenset[str] = frozenset()) -> list[str]:
        """An empty string among the tokens to come marks the end of a macro's text."""
        done: list[str] = []
        coming, inside = tokens[::-1], [active]
        self._spend(len(tokens))

        def take() -> str:
            while coming and not coming[-1]:
                del coming[-1], inside[-1]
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
                    raise ValueError("A macro's arguments do not end.")
                depth += (part == "(") - (part == ")")
                if not given or (part == "," and depth == 1):
                    given.append([])
                elif depth:
                    given[-1].append(part)
            text = self._substituted(macro, given, inside[-1])
            self._spend(len(text) + 1)
            coming += ["", *reversed(text)]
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
            if token in values and "##" in (before, after):
                self._hides_names |= any(map(self._is_unknown, value))
            if before == "#":
                result.append('""')
            elif before == "##" and result:
                result[-1:] = [result[-1] + "".join(value[:1]), *value[1:]]
            elif after == "##":
                result += value or [""]
            else:
                result += self._expanded(value, active) if token in values else value
        return list(filter(None, result))


def _either(a: bool | None, b: bool | None) -> bool | None:
    return True if a or b else None if None in (a, b) else False
