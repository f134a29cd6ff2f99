"""Whether a kernel may write through a pointer that it declares `const`.

A compiler tells whether a program drops a `const` anywhere, but not for which parameter, nor
whether anything is then written. So the pointer is followed from each mention outwards, through
casts, variables and helpers, until only a value is left or it goes out of sight.
"""

from __future__ import annotations

import enum
import re

from aiocl._build.code import ASSIGNMENTS, CONTROLS, Code, Function, is_name

_READERS = re.compile(r"vloada?(_half)?\d*|prefetch|printf|sizeof|intel_sub_group_block_read\w*")
_COPIERS = re.compile(r"async_work_group_\w*copy")
_ASSEMBLY = frozenset({"asm", "__asm", "__asm__", "volatile", "__volatile__"})
_TESTS = frozenset({"==", "!=", "<", ">", "<=", ">=", "&&", "||", "!", "%", "/"})
# Types that cannot hold an address.
_TOO_NARROW = re.compile(r"(?:unsigned )?(?:u?(?:char|short|int)|unsigned|bool|float)")
_STEPS = "++", "--"


class Fate(enum.Flag):
    READ = 0
    DOUBTFUL = enum.auto()  # It may be written, if the compiler sees a `const` dropped.
    WRITTEN = enum.auto()  # It may be, by a way that the compiler does not see.
    RETURNED = enum.auto()


class Pointers:
    def __init__(self, code: Code) -> None:
        self._code, self._tokens = code, code.tokens
        self._known: dict[tuple[Function, str, int, bool], Fate] = {}
        self._has_unions = False  # Of pointers, whose `const` they can hide.
        self._outside = {code.tokens[at] for at in code.level(0, len(code.tokens))}
        # A member that is an array gives a pointer with no `&` to show it, and so does a row.
        self._ranks: dict[str, int] = {}
        self._row_types: set[str] = set()
        self._with_rows: dict[Function, bool] = {}
        for at, token in enumerate(code.tokens):
            if token == "[":
                self._note_array(at)
            elif token in self._row_types:  # What it declares is an array, as a member too.
                self._ranks[code.tokens[at + 1]] = 4
            elif token == "{" and "union" in self._head_of(at):
                members = code.tokens[at : code.partner[at]]
                self._has_unions |= not {"*", *code.typedefs}.isdisjoint(members)

    def fate_of(self, kernel: str, parameter: str) -> Fate:
        functions = self._code.functions.get(kernel, [])
        if not any(parameter in each.parameters for each in functions):
            return Fate.DOUBTFUL
        fate = Fate.READ
        self._known.clear()  # What was noted within a cycle holds only with the cycle's start.
        try:
            for function in functions:
                fate |= self._follow(function, parameter, 1, False)
        except RecursionError:
            return Fate.DOUBTFUL
        return fate

    def _note_array(self, at: int) -> None:
        code, tokens = self._code, self._tokens
        before, outer = tokens[at - 1], code.parent[at]
        if outer < 0:
            if "typedef" in tokens[self._start_of(at, {";"}) : at]:
                self._row_types.add(before)
        elif not {"struct", "union"}.isdisjoint(self._head_of(outer)):
            rank = 0
            while tokens[at] == "[":
                rank, at = rank + 1, code.partner[at] + 1
            self._ranks[before] = max(self._ranks.get(before, 0), rank)

    def _has_rows(self, function: Function) -> bool:
        """Whether it has a pointer to arrays, as in `(*rows)[4]`, or the parameter `rows[][4]`."""
        if function not in self._with_rows:
            code, tokens = self._code, self._tokens
            self._with_rows[function] = any(
                tokens[at] in self._row_types
                or (tokens[at : at + 2] == [")", "["] and tokens[code.partner[at] + 1] == "*")
                or (tokens[at : at + 2] == ["]", "["] and at < function.start)
                for at in range(function.head, code.partner[function.start])
            )
        return self._with_rows[function]

    def _head_of(self, brace: int) -> list[str]:
        """The few tokens in front of it, unless it opens a function or a block."""
        code, tokens = self._code, self._tokens
        if tokens[brace - 1] == ")" and tokens[code.partner[brace - 1] - 1] == "__attribute__":
            brace = code.partner[brace - 1] - 1
        return tokens[max(brace - 2, 0) : brace]

    def _follow(self, function: Function, name: str, rank: int, hidden: bool) -> Fate:
        """The variable `name` is `rank` indices away from the data. A `hidden` one has been an
        integer, so that the compiler has lost its `const`."""
        key = function, name, min(rank, 8), hidden
        if key not in self._known:
            self._known[key] = fate = Fate.READ
            if not name or self._code.obscures(function, name) or self._has_rows(function):
                fate = _doubt(hidden)
            for at in self._code.mentions(function).get(name, ()):
                fate |= self._outwards(function, at, rank, hidden)
            self._known[key] = fate
        return self._known[key]

    def _outwards(self, function: Function, at: int, rank: int, hidden: bool) -> Fate:
        """Widen the expression from `lo` to `hi` round one mention, for as long as it may point
        at the data or be an element of it."""
        code, tokens = self._code, self._tokens
        if self._is_declared(at):
            return Fate.READ
        if code.is_exposed(at):
            return _doubt(hidden)
        lo = hi = at
        fate, is_variable = Fate.READ, True
        while True:
            before, after = tokens[lo - 1], tokens[hi + 1]
            is_unary = not code.ends_an_operand(lo - 2)
            if after == "[":
                hi, rank, is_variable = code.partner[hi + 1], max(rank - 1, 0), False
            elif after in (".", "->"):
                hi, rank, is_variable = hi + 2, self._ranks.get(tokens[hi + 2], 0), False
            elif after in _STEPS or before in _STEPS:
                if not is_variable:
                    return fate | _doubt(hidden)
                lo, hi = (lo, hi + 1) if after in _STEPS else (lo - 1, hi)
            elif before == "*" and rank and (is_unary or not hidden):
                lo, rank, is_variable = lo - 1, rank - 1, False
            elif before == "&" and is_unary:
                if is_variable:  # A cast of its address hides what it points to.
                    return fate | _doubt(hidden or tokens[lo - 2] == ")")
                lo, rank = lo - 1, rank + 1
            elif before == "sizeof":
                return fate
            elif is_name(before) or is_name(after) or (after in ASSIGNMENTS and not is_variable):
                return fate | _doubt(hidden)
            elif (before, after) == ("(", ")") and not _has_arguments(tokens[lo - 2]):
                lo, hi = lo - 1, hi + 1
            elif not rank:
                unsure = before == "&" and tokens[lo - 2] == ")" and tokens[lo - 3] in code.opaque
                return fate | (Fate.DOUBTFUL if unsure else Fate.READ)
            elif before == ")" and tokens[code.partner[lo - 1] - 1] not in CONTROLS:
                start = code.partner[lo - 1]
                if _TOO_NARROW.fullmatch(" ".join(tokens[start + 1 : lo - 1])):
                    return fate
                hidden |= "*" not in tokens[start:lo] and tokens[lo - 2] not in code.opaque
                lo, rank = start, 1
            elif before in _TESTS or after in _TESTS or after == "?":
                return fate
            elif after == "&" and tokens[hi + 2][0].isdigit() and len(tokens[hi + 2]) < 5:
                return fate  # An address's last bits.
            else:
                found, whole = self._in_context(function, lo, hi, rank, hidden)
                if whole is None:
                    return fate | found
                (lo, hi), fate = whole, fate | found

    def _in_context(
        self, function: Function, lo: int, hi: int, rank: int, hidden: bool
    ) -> tuple[Fate, tuple[int, int] | None]:
        """What the expression round a pointer does with it, and the wider one that it may give."""
        code, tokens = self._code, self._tokens
        fate, outer, start = Fate.READ, code.parent[lo], self._start_of(lo, {";", ","})
        for at in code.level(start, lo):
            if tokens[at] in ASSIGNMENTS:
                fate |= self._assigned(function, at - 1, rank, hidden)
            elif tokens[at] == "return":
                fate |= Fate.RETURNED | (Fate.WRITTEN if hidden else Fate.READ)
        end, callee = code.partner[outer], tokens[outer - 1]
        if callee in CONTROLS or any(tokens[at] == ";" for at in code.level(hi + 1, end)):
            return fate | (Fate.DOUBTFUL if callee == "(" else Fate.READ), None  # As in `({ p; })`.
        if not _ASSEMBLY.isdisjoint(code.callees(lo)):
            return Fate.WRITTEN, None
        if tokens[outer] != "(":
            return fate | _doubt((hidden or self._has_unions) and tokens[outer] == "{"), None
        if not is_name(callee):
            return fate, (outer, end)
        position = sum(tokens[at] == "," for at in code.level(outer + 1, lo))
        called = self._called(outer, position, rank, hidden)
        return fate | called & ~Fate.RETURNED, (outer - 1, end) if Fate.RETURNED in called else None

    def _assigned(self, function: Function, at: int, rank: int, hidden: bool) -> Fate:
        name, before = self._tokens[at], self._tokens[at - 1]
        in_memory = before in (".", "->") or (before == "*" and not self._is_declared(at))
        if not is_name(name) or in_memory or (name in self._outside and not self._is_declared(at)):
            return _doubt(hidden or self._has_unions)
        return self._follow(function, name, rank, hidden)

    def _called(self, bracket: int, position: int, rank: int, hidden: bool) -> Fate:
        name, count = self._tokens[bracket - 1], len(self._code.arguments(bracket))
        if name not in self._code.functions:
            if _READERS.fullmatch(name) or (position == 1 and _COPIERS.fullmatch(name)):
                return Fate.READ
            return _doubt(hidden or name.startswith("as_"))
        # Of any branch, or overloaded. With another count, a macro or a branch hides parameters.
        functions = [each for each in self._code.functions[name] if len(each.parameters) == count]
        fate = Fate.READ if functions and name not in self._code.opaque else _doubt(hidden)
        for function in functions:
            fate |= self._follow(function, function.parameters[position], rank, hidden)
        return fate

    def _is_declared(self, at: int) -> bool:
        """As in `T *name` or `T *other, *name`."""
        code, tokens = self._code, self._tokens
        if tokens[at + 1] not in ("=", ";", ","):
            return False
        before = at - 1
        if tokens[before] == "*":
            before -= 1
            if tokens[before] == "," and tokens[code.parent[at]] == "{":
                start = self._start_of(at, {";"})
                first, second = tokens[start : start + 2]
                return is_name(first) and (is_name(second) or second == "*")
        # An opaque macro alone is no pointer's type, which needs an address space too.
        return is_name(tokens[before - (tokens[before] in code.opaque)])

    def _start_of(self, at: int, stops: set[str]) -> int:
        """The first token after the last of the `stops`, or after a block, within its brackets."""
        code, tokens = self._code, self._tokens
        while at - 1 > code.parent[at] and tokens[at - 1] not in stops and tokens[at - 1] != "}":
            at = code.partner.get(at - 1, at - 1)
        return at


def _doubt(hidden: bool) -> Fate:
    return Fate.WRITTEN if hidden else Fate.DOUBTFUL


def _has_arguments(token: str) -> bool:
    return is_name(token) or token in CONTROLS
