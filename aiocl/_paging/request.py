"""What one pending node wants of the pager."""

from __future__ import annotations

from collections.abc import Callable

from aiocl._commands.work import Work
from aiocl._core.node import Node
from aiocl._paging.holding import Extent, Holding

Need = tuple[Holding, int, int, int]  # A range, and READ or WRITE.


NO_WORK = Work("nothing")


class Request:
    __slots__ = (
        "admitted",
        "drained",
        "exact",
        "horizon",
        "in_line",
        "is_part",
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
        "work",
        "writes",
    )

    def __init__(self, node: Node, serial: int) -> None:
        self.node = node
        self.work = node.command if isinstance(node.command, Work) else NO_WORK
        self.serial = serial  # Its place in call order.
        self.needs: list[Need] = []  # On the node's device.
        self.origins: list[Need] = []  # What it fetches from any device, evicted or not.
        self.kept: list[Holding] = []  # For its members to come.
        self.is_part = False  # Of a command that is too large.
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
