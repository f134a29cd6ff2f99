"""One OpenCL context, and the calls that some drivers take well only while it is idle.

On NVIDIA, releasing memory or loading a program waits for running kernels, and stalls every
call into the context meanwhile. So such calls are deferred until the context is idle. A busy
service never is: once a call is overdue, kernels are held until the running ones end, then
copies are too, the call runs in a thread, and everything resumes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Protocol

from aiocl._core.limiter import Limiter
from aiocl._core.progress import Progress
from aiocl._core.timeline import Timeline
from aiocl._driver import api
from aiocl._driver.threads import Workers


class Member(Protocol):
    """A device whose driver needs an idle context."""

    lost: bool
    calls: Limiter
    compute: Timeline
    entrances: tuple[Timeline | Limiter, ...]

    def is_busy(self) -> bool: ...


class Context:
    def __init__(self, raw: api.Context, progress: Progress, janitor: Workers) -> None:
        self.raw = raw
        self.scratch: api.Context | None = None  # Where to compile, if that needs an idle context.
        self.members: list[Member] = []
        self.running = False
        self._progress = progress
        self._janitor = janitor
        self._deferred: list[Callable[[], None]] = []
        self._due = math.inf
        self._paused: set[Timeline | Limiter] = set()

    def defer(self, call: Callable[[], None], patience: float) -> None:
        """Run `call` in a helper thread, at a moment that suits the driver."""
        self._deferred.append(call)
        self._due = min(self._due, perf_counter() + patience)
        self._progress.chores[self] = None

    def tend(self) -> bool:
        if not self._deferred or self.running:
            return self.running
        members = [member for member in self.members if not member.lost]
        if any(member.is_busy() for member in members):
            if perf_counter() < self._due:
                return True
            self._pause(member.calls for member in members)
            if any(member.calls.running for member in members):
                return True
            self._pause(member.compute for member in members)
            if any(member.compute.inflight for member in members):
                return True
        self._pause(entrance for member in members for entrance in member.entrances)
        if not any(member.is_busy() for member in members):
            self.running, self._due = True, math.inf
            self._janitor.submit(functools.partial(self._run, self.take_deferred()))
        return True

    def take_deferred(self) -> list[Callable[[], None]]:
        calls, self._deferred = self._deferred, []
        return calls

    def _pause(self, entrances: Iterable[Timeline | Limiter]) -> None:
        for entrance in entrances:
            if entrance not in self._paused:
                self._paused.add(entrance)
                entrance.pause()

    def _run(self, calls: list[Callable[[], None]]) -> None:
        """Helper thread."""
        try:
            while calls:
                calls.pop(0)()
        finally:
            self._progress.deliver(self._resume)

    def _resume(self) -> None:
        self.running = False
        paused, self._paused = self._paused, set()
        for entrance in paused:
            entrance.resume()
