"""The hook through which a trace sees the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from aiocl._engine.node import Node


class Observer(Protocol):
    def added(self, node: Node, sources: Sequence[Node]) -> None: ...

    def concluded(self, node: Node) -> None: ...
