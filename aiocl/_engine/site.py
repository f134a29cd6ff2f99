"""One context, and the chores that some drivers do only on an idle one.

On NVIDIA, releasing memory or loading a program waits for running kernels, and stalls every
call into the context meanwhile. So chores wait for the context to be idle. A busy service
never is: once a chore is overdue, kernels are held until the running ones end, then copies
are too, the chore runs in a thread, and everything resumes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from aiocl._driver import api

if TYPE_CHECKING:
    from aiocl._engine.belt import Belt
    from aiocl._engine.core import Engine
    from aiocl._engine.lane import Lane
    from aiocl._engine.unit import Unit

RELEASE_PATIENCE = 0.25


class Site:
    def __init__(self, engine: Engine, context: api.Context) -> None:
        self.context = context
        self.units: list[Unit] = []
        self.scratch: api.Context | None = None  # Where to compile, if that needs an idle one.
        self.running = 0
        self._engine = engine
        self._waiting: list[Callable[[], None]] = []
        self._due = math.inf
        self._held: set[Lane | Belt] = set()

    @property
    def has_chores(self) -> bool:
        return bool(self._waiting or self.running)

    def do(self, chore: Callable[[], None], patience: float) -> None:
        """Run `chore` in a helper thread, at a moment that suits the driver."""
        self._waiting.append(chore)
        self._due = min(self._due, perf_counter() + patience)
        self._engine.chores[self] = None
        self._engine.completion.wake()

    def tend(self) -> bool:
        """Returns whether there is more to do."""
        if not self._waiting or self.running:
            return self.has_chores
        units = [u for u in self.units if u.quirks.needs_idle and not u.lost]
        if any(unit.is_busy() for unit in units):
            if perf_counter() < self._due:
                return True
            self._hold([unit.calls for unit in units])
            if any(unit.calls.running for unit in units):
                return True
            self._hold([unit.compute for unit in units])
            if any(unit.compute.inflight for unit in units):
                return True
        self._hold([gate for unit in units for gate in (*unit.lanes, *unit.belts)])
        if not any(unit.is_busy() for unit in units):
            chores, self._waiting, self._due = self._waiting, [], math.inf
            self.running = 1
            self._engine.janitor.submit(functools.partial(self._run, chores))
        return True

    def take_chores(self) -> list[Callable[[], None]]:
        chores, self._waiting = self._waiting, []
        return chores

    def _hold(self, gates: list[Lane | Belt]) -> None:
        for gate in gates:
            if gate not in self._held:
                self._held.add(gate)
                gate.hold()

    def _run(self, chores: list[Callable[[], None]]) -> None:
        """Helper thread."""
        try:
            while chores:
                chores.pop(0)()
        finally:
            self._engine.mailbox.post(self._resume)

    def _resume(self) -> None:
        self.running = 0
        held, self._held = self._held, set()
        for gate in held:
            gate.resume()
