"""Following failures along a timeline, whose nodes may have no edges."""

from __future__ import annotations

from aiocl._core.failures import Failure
from aiocl._core.labels import Labels
from aiocl._core.node import (
    READ,
    WRITE,
    Node,
)


class Spoils:
    """Which ranges the failed nodes of one timeline have spoiled, up to some point on it."""

    def __init__(self) -> None:
        self._failures: dict[object, Labels[Failure]] = {}

    def read_by(self, node: Node) -> Failure | None:
        for storage, lo, hi, mode in node.command.uses:
            if mode & READ and storage in self._failures and not node.command.migrates:
                for _, _, failure in self._failures[storage].within(lo, hi):
                    if failure is not None:
                        return failure
        return None

    def note(self, node: Node) -> None:
        for storage, lo, hi, mode in node.command.uses:
            if mode & WRITE or node.command.migrates:
                if node.failure is not None and storage not in self._failures:
                    self._failures[storage] = Labels(storage.nbytes)
                if storage in self._failures:
                    self._failures[storage].set(lo, hi, node.failure)
