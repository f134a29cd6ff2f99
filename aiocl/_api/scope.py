"""The context manager that `rt.scope()` returns."""

from __future__ import annotations

import functools
import math
from types import TracebackType

from aiocl._core.scopes import Scope, current_scope
from aiocl._loop import Steps
from aiocl._runtime.engine import Engine


def leave_all_scopes() -> None:
    """From here on, this task and its children work for no request."""
    current_scope.set(None)


class ScopeManager:
    __slots__ = ("_engine", "_of_job", "_priority", "_scope")

    def __init__(self, engine: Engine, priority: int | None, of_job: bool = False) -> None:
        self._priority = priority
        self._of_job = of_job
        self._engine = engine
        self._scope: Scope | None = None

    async def __aenter__(self) -> None:
        self._engine.admission.check_await()
        self._enter()

    def __enter__(self) -> None:
        self._engine.admission.check()
        self._engine.admission.check_blocking("`with rt.scope()`", "`async with`")
        self._enter()

    def _enter(self) -> None:
        if self._scope is not None:
            raise ValueError("This scope is entered already. Call rt.scope() for each block.")
        self._scope = self._engine.open_scope(self._of_job, self._priority)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        scope, early = self._leave(), True
        if error is None and scope.ends_quietly():
            return
        try:
            if error is None:
                while (node := self._engine.unfinished_in(scope)) is not None:
                    await Steps(self._engine.waiting.for_node(node))
                self._raise_unseen(scope)
                early = False
        finally:
            self._close(scope, early)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        scope, early = self._leave(), True
        try:
            if error is None:
                while (node := self._engine.unfinished_in(scope)) is not None:
                    self._engine.waiting.block(node.is_done, node.waiting_list, math.inf)
                self._raise_unseen(scope)
                early = False
        finally:
            self._close(scope, early)

    def _leave(self) -> Scope:
        scope, self._scope = self._scope, None
        assert scope is not None
        # Not reset(token): frameworks enter and leave a dependency in different contexts.
        current_scope.set(scope.parent)
        return scope

    def _raise_unseen(self, scope: Scope) -> None:
        if failures := scope.failures:
            self._engine.see(failures[0])
            raise failures[0].error_for()

    def _close(self, scope: Scope, early: bool) -> None:
        # The collector may close an abandoned task's coroutine inside another call.
        self._engine.lock.outside(functools.partial(self._engine.close_scope, scope, early))
