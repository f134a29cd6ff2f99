"""What jobs need to know of a device."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Device(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def lost(self) -> bool: ...

    @property
    def runtime(self) -> object: ...

    def __hash__(self) -> int: ...

    def _memory_marks(self, watcher: object, stays: bool) -> tuple[int, int, int]: ...

    def _job_scope(self, priority: int) -> AbstractAsyncContextManager[None]: ...


# How long each device would take to get the buffers in an item, if devices have any of them.
Distances: TypeAlias = Callable[[object], dict[Any, float] | None]
Job: TypeAlias = Callable[[Any, T], Awaitable[R]]
