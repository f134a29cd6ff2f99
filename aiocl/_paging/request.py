"""What one pending node wants of the pager."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from aiocl._core.failures import Failure
from aiocl._core.node import Command, Node
from aiocl._paging.holding import Extent, Holding

Need = tuple[Holding, int, int, int]  # A range, and READ or WRITE.


class Request:
    __slots__ = (
        "admitted",
        "drained",
        "exact",
        "horizon",
        "in_line",
        "kept",
        "may_spill",
        "needs",
        "node",
        "on_end",
        "origins",
        "pins",
        "refusal",
        "refusals",
        "refused_at",
        "reserved",
        "serial",
        "tried_at",
        "whole",
        "writes",
    )

    def __init__(self, node: Node, serial: int) -> None:
        self.node = node
        self.serial = serial  # Its place in call order.
        self.needs: list[Need] = []  # On the node's device.
        self.origins: list[Need] = []  # What it fetches from any device, evicted or not.
        self.kept: list[Holding] = []  # For its members to come.
        self.whole: Division | None = None  # Set for a part of a transfer that is too large.
        self.on_end: Callable[[Node], None] | None = None  # Set for a load or a write-back.

        self.in_line = False  # Only memory keeps it from starting.
        self.admitted = False
        self.pins: list[Extent] = []
        self.writes: list[tuple[Extent, int, int]] = []
        self.reserved = 0  # For copies of views.

        self.may_spill = False  # It has waited for memory to be freed without a write-back.
        self.exact = False  # It gets only the rows that it uses.
        self.horizon: int | None = None  # The last serial when it first found the store full.
        self.refusals = 0
        self.refusal = 0  # The driver's code, the last time.
        self.drained: bool | None = None  # Whether the driver has the pool back; None if unasked.
        # The bytes taken in all at its last try with everything else evicted, and at a refusal.
        self.tried_at = self.refused_at = 0


class Division:
    """A command that is too large, and runs as a series of parts."""

    __slots__ = ("failure", "is_own", "parts", "request", "running")

    def __init__(self, request: Request, parts: Iterator[Command]) -> None:
        self.request = request
        self.parts = parts
        self.running: dict[Node, None] = {}
        self.failure: Failure | None = None
        self.is_own = False  # Whether a part was the first to fail so.

    def note_end(self, part: Node) -> None:
        del self.running[part]
        if self.failure is None:
            self.failure = part.failure
            self.is_own = part.failure is not None and part.failure.first() is part
        elif part.failure is not None and part.failure is not self.failure:
            part.failure.see()  # The Op has one failure, which stands for all.
