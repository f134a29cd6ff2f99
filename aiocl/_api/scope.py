"""The context manager that `rt.scope()` returns."""

from __future__ import annotations

import functools
from types import TracebackType

from aiocl._engine.engine import Engine
from aiocl._plan.scopes import Scope, current_scope


def leave_all_scopes() -> None:
    """From here on, this task and its children work for no request."""
    current_scope.set(None)


class ScopeManager:
    __slots__ = ("_engine", "_of_job", "_priority", "_scope")

    def __init__(self, engine: Engine, priority: int | None, *, of_job: bool = False) -> None:
        self._priority = priority
        self._of_job = of_job
        self._engine = engine
        self._scope: Scope | None = None

    async def __aenter__(self) -> None:
        self._engine.admission.check()
        if self._scope is not None:
            raise ValueError("This scope is entered already. Call rt.scope() for each block.")
        self._scope = self._engine.graph.open_scope(self._of_job, self._priority)
        current_scope.set(self._scope)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        scope, self._scope = self._scope, None
        assert scope is not None
        # Not reset(token): frameworks enter and leave a dependency in different contexts.
        current_scope.set(scope.parent)
        engine, early = self._engine, True
        try:
            if error is None:
                if scope.nodes:
                    await engine.waiting.wait(scope.waiters, lambda: not scope.nodes)
                if failures := scope.failures:
                    engine.see(failures[0])
                    raise failures[0].error_for()
                early = False
        finally:
            # The collector may close an abandoned task's coroutine inside another call.
            engine.lock.outside(functools.partial(engine.close_scope, scope, early))
