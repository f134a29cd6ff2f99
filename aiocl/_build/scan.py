"""Finding the files that a program may include.

The compiler decides what it does include. The scan ignores conditions, so it finds more, and
serves two ends: to tell whether two builds are equal, and whether the files can be used in place.
"""

from __future__ import annotations

import filecmp
import functools
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from aiocl._build.text import check_size, clean, read, refuse, without_comments
from aiocl._errors import BuildError

MOST_DEPTH = 200  # As in Clang.
_LEAST_SIZE = 1024  # What a file counts as, so that the limit on size caps their number too.
_UNNAMED = "<source>"

_GAP = r"[\s\\]*+"
_NAME = re.compile(r'"[^"\n]+"|<[^>\n]+>')
INCLUDE = re.compile(
    rf"""(?P<word> ^[^\S\n]*+(?:\#|%:){_GAP}(?:include|import) | (?P<asks>\b__has_include))
    (?P<next>_next)?\b (?P<gap>{_GAP}(?(asks)\({_GAP})) (?P<operand>{_NAME.pattern}|[^\n]*)""",
    re.MULTILINE | re.VERBOSE,
)
DEFINE = re.compile(rf"^[^\S\n]*+(?:#|%:){_GAP}define{_GAP}(\w+)(.*)", re.MULTILINE)
# A directive that is split within its name, or begins with a trigraph.
_OBSCURE = re.compile(r"^[^\S\n]*+(?:(?:#|%:)[^\S\n]*+\w++\\\n\w|\?\?=)", re.MULTILINE)
_CONDITION = re.compile(r"#\s*+if")


@dataclass(eq=False)
class File:
    path: Path  # As it was reached, which says what lies beside it.
    text: str
    code: str = field(init=False)  # Without comments, if it may include anything.
    # The file that each operand names, with or without `_next`.
    headers: dict[tuple[str, bool], File | None] = field(default_factory=dict)
    macros: dict[str, None] = field(default_factory=dict)  # Its operands that are not names.

    def __post_init__(self) -> None:
        self.code = without_comments(self.text) if _may_include(self.text) else ""
        if obscure := _OBSCURE.search(self.code):
            self.macros[obscure[0]] = None

    @functools.cached_property
    def spliced(self) -> str:
        """With no comments and no continued lines."""
        return re.sub(r"\\[^\S\n]*\n", "", self.code or without_comments(self.text))

    def header_at(self, include: re.Match[str]) -> File | None:
        return self.headers.get((include["operand"], bool(include["next"])))


def _may_include(text: str) -> bool:
    return any(sign in text for sign in ("include", "import", "\\\n", "\\\r", "??="))


def is_quick(origin: str | Path) -> bool:
    """Whether making its Source is too little work for a helper thread."""
    return isinstance(origin, str) and len(origin) < 16384 and not _may_include(origin)


class Source:
    """A program and its headers, as they were at one moment."""

    def __init__(
        self, origin: str | Path, folders: Sequence[Path], macros: Mapping[str, str]
    ) -> None:
        self.origin, self.folders, self.macros = origin, folders, macros
        self.in_place = True  # The compiler would find these same files, and can read them.
        self.uses_cwd = False
        if isinstance(origin, str):
            check_size(len(origin), "its own text")
            self.main = File(Path(_UNNAMED), clean(origin))
        else:
            text, self.in_place = read(origin)
            if "\0" in text:
                refuse(
                    f"{origin} holds NUL bytes: it is a binary file, or UTF-16 without a "
                    "byte-order mark. Save it as UTF-8."
                )
            self.main = File(origin, text)
        self.files = {"": self.main} if isinstance(origin, str) else {_key(origin): self.main}
        self._size = len(self.main.text)
        # Some header's name is put together by macros, so only the compiler knows it.
        self.open_ended = self._scan()
        self.includes = bool(self.main.headers or self.main.macros)
        _least_size(self.main, {}, 0)
        self.digest = os.urandom(32).hex() if self.open_ended else self._hash()

    def has_changed(self) -> bool:
        """Whether the compiler would now find other contents than these."""
        if self.open_ended or not self.includes:
            return False
        try:
            return Source(self.origin, self.folders, self.macros).digest != self.digest
        except (OSError, BuildError):
            return True

    def text(self) -> str:
        """Its macros and files in a row."""
        macros = [f"#define {name} {value}" for name, value in self.macros.items()]
        return "\n".join([*macros, *(file.spliced for file in self.files.values())])

    def mentions(self, word: str) -> bool:
        texts = [*self.macros.values(), *(file.text for file in self.files.values())]
        return any(word in text for text in texts)

    def _scan(self) -> bool:
        values: defaultdict[str, dict[str, None]] = defaultdict(dict)  # Each macro's definitions.
        for macro, value in self.macros.items():
            values[macro.partition("(")[0]][value.strip()] = None
        level, by_macro = [self.main], []
        for _ in range(MOST_DEPTH + 1):
            found: list[File] = []
            for file in level:
                for include in INCLUDE.finditer(file.code):
                    if _NAME.fullmatch(include["operand"]):
                        self._follow(file, include["operand"], bool(include["next"]), found)
                    else:
                        file.macros[include["operand"].strip()] = None
                by_macro += [(file, macro) for macro in file.macros]
                if file.code or file is not self.main:
                    for macro, value in DEFINE.findall(file.code or without_comments(file.text)):
                        values[macro][value.strip()] = None
            for file, macro in by_macro:
                for value in filter(_NAME.fullmatch, values[macro]):
                    self._follow(file, value, False, found)
            if not found:
                return not all(
                    macro.isidentifier() and all(map(_NAME.fullmatch, values[macro]))
                    for _, macro in by_macro
                )
            level = found
        refuse(_too_deep(level[0]))

    def _follow(self, file: File, operand: str, after_this: bool, found: list[File]) -> None:
        if (operand, after_this) in file.headers:
            return
        file.headers[operand, after_this] = None
        path = self._find(file, operand, after_this)
        if path is None:
            return
        header = self.files.get(key := _key(path))
        if header is None:
            try:
                text, readable = read(path)
            except OSError:  # The compiler will say so, if it needs the file.
                return
            self.in_place &= readable
            self._size += max(len(text), _LEAST_SIZE)
            check_size(self._size, path)
            header = self.files[key] = File(path, text)
            found.append(header)
        file.headers[operand, after_this] = header

    def _find(self, file: File, operand: str, after_this: bool) -> Path | None:
        """Look in the order that the manual gives, and note where a compiler would differ."""
        written = operand[1:-1]
        name, cwd, beside = written.replace("\\", "/"), Path(), file.path.parent
        quoted = operand[0] == '"' and not after_this
        ours = _existing(name, [*([beside] if quoted else []), *self.folders, beside, cwd])
        if after_this and _key(file.path) in (keys := list(map(_key, ours))):
            later = ours[keys.index(_key(file.path)) :]
            self.in_place = False  # What comes next depends on the driver's own folders.
            return next((path for path in later if not path.samefile(file.path)), None)
        if not ours:
            return None
        first = [beside] if quoted and file.path.name != _UNNAMED else []
        self.uses_cwd |= not _existing(name, [*first, *self.folders])
        # Some drivers look in the working directory before the folders that they are given.
        for order in ([*first, cwd, *self.folders], [*first, *self.folders, cwd]):
            theirs = _existing(written, order)
            self.in_place &= bool(theirs) and _key(theirs[0]) == _key(ours[0])
        rivals = _existing(written, [*first, cwd])
        if rivals and isinstance(self.origin, str) and not filecmp.cmp(rivals[0], ours[0], False):
            refuse(
                f"{operand} is both in {ours[0].parent} and in the working directory, and drivers "
                "differ in which they take. Rename one, or give its full path."
            )
        return ours[0]

    def _hash(self) -> str:
        digest = hashlib.sha256(ascii(list(self.macros.items())).encode())
        for key, file in self.files.items():
            headers = [header and header.path for header in file.headers.values()]
            digest.update(ascii((key, file.path, headers, len(file.text))).encode())
            digest.update(file.text.encode(errors="surrogatepass"))
        return digest.hexdigest()


def _key(path: Path) -> str:
    """One for all ways to a file, but not for a link to it, which has other neighbours."""
    return str(Path(os.path.realpath(path.parent), path.name))


def _existing(name: str, folders: Iterable[Path]) -> list[Path]:
    # Path.is_file raises for a name that is too long, or a folder that may not be read.
    return [path for folder in folders if os.path.isfile(path := folder / name)]  # noqa: PTH113


def _least_size(file: File, known: dict[File, int], depth: int) -> int:
    """What a file expands to whatever its conditions say. A few lines can make it vast."""
    if file not in known:
        if depth > MOST_DEPTH:
            refuse(_too_deep(file))
        once = "once" in file.text or "import" in file.code
        certain = "" if once else _CONDITION.split(file.code or file.text, 1)[0]
        size = max(len(certain), _LEAST_SIZE)
        for include in INCLUDE.finditer(certain) if file.code else ():
            if not include["asks"] and (header := file.header_at(include)):
                size += _least_size(header, known, depth + 1)
        check_size(size, f"what {file.path} includes")
        known[file] = size
    return known[file]


def _too_deep(file: File) -> str:
    return (
        f"Includes are nested more than {MOST_DEPTH} deep at {file.path}. "
        "Headers that include each other need include guards."
    )
