"""The context manager that `rt.scope()` returns."""

from __future__ import annotations

from types import TracebackType

from aiocl._engine.core import Engine
from aiocl._engine.scope import Scope, current_scope


def leave_all_scopes() -> None:
    """From here on, this task and its children work for no request."""
    current_scope.set(None)


class ScopeManager:
    __slots__ = ("_engine", "_of_job", "_scope")

    def __init__(self, engine: Engine, *, of_job: bool = False) -> None:
        self._of_job = of_job
        self._engine = engine
        self._scope: Scope | None = None

    async def __aenter__(self) -> None:
        self._engine.check()
        if self._scope is not None:
            raise ValueError("This scope is entered already. Call rt.scope() for each block.")
        self._scope = Scope(self._engine.graph)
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
        try:
            if error is None:
                while scope.nodes:
                    await self._engine.loop.wait(scope.waiters)
                if scope.failures:
                    raise scope.failures[0].see()
        finally:
            # A job that ends early is redone, or its caller hears of an error anyway. What
            # else went wrong in it is logged, and not kept for `finish` to raise.
            for failure in scope.failures if self._of_job else ():
                if failure.owed:
                    failure.log()
            scope.close()
            self._engine.graph.advance()
