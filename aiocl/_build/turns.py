"""Keeping the release of a program apart from every build in the process, where a driver needs it.

Builds may run together. A release never waits for them: the last one to end makes it instead.
Until then no other build starts, so that releases cannot pile up.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._builds = 0
        self._releases: list[Callable[[], None]] = []

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._releases)
            self._builds += 1
        try:
            yield
        finally:
            with self._changed:
                self._builds -= 1
                self._release_all()

    def release(self, call: Callable[[], None]) -> None:
        with self._changed:
            self._releases.append(call)
            self._release_all()

    def _release_all(self) -> None:
        if not self._builds:
            self._changed.notify_all()
            while self._releases:
                self._releases.pop()()
