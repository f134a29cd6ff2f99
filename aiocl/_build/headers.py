"""Putting a Source before a compiler, and its log back into the user's terms.

A compiler normally reads the user's own files. Where it would misread one, or find another, it gets
clean copies of all that the scan found, in which each header's name leads to its copy.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from aiocl._build.scan import DEFINE, INCLUDE, File, Source
from aiocl._build.text import encoded

Edit = Callable[[str], str]

_UNFIT_FOR_INCLUDE = re.compile(r'["<>?\\\x00-\x1f\ud800-\udfff]')
_UNFIT_FOR_OPTION = re.compile(r"""[\s"'\\\ud800-\udfff]""")
_MARK = re.compile(r'#line (\d+) "(.*)"')


class Inputs:
    """`text` and `flags` hold until the `with` block ends. The `edits` are made to every file."""

    def __init__(self, source: Source, copy: bool = False, edits: Sequence[Edit] = ()) -> None:
        self.flags: list[str] = []
        self._source = source
        self._edits = edits
        self._copy = copy or bool(edits) or not source.in_place
        self._cleanup = contextlib.ExitStack()
        self._links: dict[str, Path] = {}
        self._copies: dict[str, str] = {}  # The text of each, by its path.
        self.text = "".join(f"#define {name} {value}\n" for name, value in source.macros.items())

    def __enter__(self) -> Self:
        with self._cleanup:
            main = self._lay_out()
            self.text += main
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def relocate(self, log: str, given: str) -> str:
        """Name the user's folders, and apply the `#line` marks that some logs ignore.

        `given` is all that the compiler got as its source.
        """
        texts = {"<kernel>": given, "input.cl": given, **self._copies}

        @functools.cache
        def marks(name: str) -> list[tuple[int, int, str]]:
            lines = enumerate(map(_MARK.fullmatch, texts[name].split("\n")), 1)
            return [(at, int(m[1]), re.sub(r"\\(.)", r"\1", m[2])) for at, m in lines if m]

        def place(match: re.Match[str]) -> str:
            number = int(match[2])
            if not (index := bisect_left(marks(match[1]), (number,))):
                return match[0]
            at, first, name = marks(match[1])[index - 1]
            return f"{name}:{first + number - at - 1}:"

        log = re.sub(rf"(?<!\S)({'|'.join(map(re.escape, texts))}):(\d+):", place, log)
        for link, folder in self._links.items():
            log = log.replace(link + "/", f"{folder}/")
        return log

    @functools.cached_property
    def _root(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="aiocl-", dir=_temporary())
        return Path(self._cleanup.enter_context(folder))

    def _lay_out(self) -> str:
        source, main = self._source, self._source.main
        if not source.includes:
            return self._marked(main, main.text)
        folders = [*source.folders, *([Path()] if source.uses_cwd else [])]
        is_file, name = isinstance(source.origin, Path), main.path.absolute().as_posix()
        self._copy |= is_file and bool(_UNFIT_FOR_INCLUDE.search(name))
        if self._copy:
            text = self._write_copies()
            # Macros may name headers that lie beside the copies, or beside the originals.
            files = [file for file in source.files.values() if file.macros]
            beside = [path.parent for file in files for path in (self._place(file), file.path)]
            folders = [*beside, *folders] if files else []
        else:
            text = f'#include "{name}"\n' if is_file else self._marked(main, main.text)
        for folder in dict.fromkeys(folder.absolute() for folder in folders):
            self.flags += ["-I", self._as_option(folder)]
        return text

    def _as_option(self, folder: Path) -> str:
        """Drivers split options at spaces, and PoCL heeds no quotes round a path."""
        name = folder.as_posix()
        if _UNFIT_FOR_OPTION.search(name) and os.name != "nt":
            # Drivers' caches go by the options, so a link to a user's folder has a lasting name.
            home = (not self._copy and _lasting_folder()) or self._root
            link = home / hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]
            with contextlib.suppress(FileExistsError):
                link.symlink_to(folder)
            self._links[name := str(link)] = folder
        return f'"{name}"' if " " in name else name

    def _place(self, file: File) -> Path:
        """The copies lie as the originals do, for the sake of names that macros give."""
        parts = Path(os.path.realpath(file.path.parent), file.path.name).parts
        safe = [_UNFIT_FOR_INCLUDE.sub(lambda m: f"%{ord(m[0]):x}", part) for part in parts[1:]]
        return self._root.joinpath("copies", re.sub(r"\W", "", parts[0]), *safe)

    def _include(self, file: File) -> str:
        return f'#include "{self._place(file).as_posix()}"\n'

    def _write_copies(self) -> str:
        files = self._source.files.values()
        written: dict[tuple[str, str], Path] = {}
        # A full path in a macro would lead past the copies.
        moved = {
            operand: f'"{self._place(header).as_posix()}"'
            for file in files
            for (operand, _), header in (file.headers.items() if file.macros else ())
            if header and Path(operand[1:-1]).is_absolute()
        }

        def define(match: re.Match[str]) -> str:
            value = match[2].strip()
            return match[0].replace(value, moved[value]) if value in moved else match[0]

        self.text = DEFINE.sub(define, self.text)
        for file in files:
            text = INCLUDE.sub(functools.partial(self._redirect, file), file.code) or file.text
            text = DEFINE.sub(define, text) if moved else text
            place = self._place(file)
            place.parent.mkdir(parents=True, exist_ok=True)
            # To `#pragma once`, a link and its file are one.
            twin = written.setdefault((os.path.realpath(file.path), text), place)
            if twin == place:
                text = self._copies[place.as_posix()] = self._marked(file, text)
                place.write_bytes(encoded(text))
            else:
                place.hardlink_to(twin)
        for file in files:
            # A name that a macro gives cannot be redirected, so its header is put beside the file.
            for (operand, _), header in file.headers.items() if file.macros else ():
                place = Path(os.path.normpath(self._place(file).parent / operand[1:-1]))
                if header and place.is_relative_to(self._root) and not place.exists():
                    place.parent.mkdir(parents=True, exist_ok=True)
                    place.write_bytes(self._include(header).encode())
        return self._include(self._source.main)

    def _redirect(self, file: File, include: re.Match[str]) -> str:
        if (header := file.header_at(include)) is None:
            return include[0]
        return f'{include["word"]}{include["gap"]}"{self._place(header).as_posix()}"'

    def _marked(self, file: File, text: str) -> str:
        printable = "".join(c if c.isprintable() else "_" for c in str(file.path))
        name = re.sub(r'[\\"?]', r"\\\g<0>", printable)
        for edit in self._edits:
            text = edit(text)
        return f'#line 1 "{name}"\n{text}\n'


def _temporary() -> str:
    usual = tempfile.gettempdir()
    return "/tmp" if _UNFIT_FOR_OPTION.search(usual) and os.name != "nt" else usual


def _lasting_folder() -> Path | None:
    """One that only this user can write to."""
    folder = Path(_temporary(), f"aiocl-{os.getuid()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    status = folder.lstat()
    return folder if (status.st_uid, status.st_mode) == (os.getuid(), 0o40700) else None
