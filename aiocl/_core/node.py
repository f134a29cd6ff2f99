"""A command, and the node that tracks one run of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Final

from aiocl._core.failures import Failure
from aiocl._native import mypyc_attr

# A node's states. `graph.py` has the table of changes between them.
HELD: Final = 0
SUBMITTED: Final = 1
FAILED: Final = 2
RETIRED: Final = 3

READ: Final = 1
WRITE: Final = 2
READ_WRITE: Final = READ | WRITE

FEW = 16  # More nodes or segments than this are not worth visiting one by one.

NO_QUEUE: Final[Any] = object()

Use = tuple[Any, int, int, int]  # A buffer's storage, a range of its bytes, and READ or WRITE.
Waiters = dict[Any, Callable[[Any], None]]  # Tokens, each with the function that wakes it.


def cut_use(use: Use, nbytes: int) -> Iterator[Use]:
    storage, lo, hi, mode = use
    return ((storage, at, min(at + nbytes, hi), mode) for at in range(lo, hi, nbytes))


class Command:
    """An immutable description of some work. This base does nothing but join prerequisites."""

    __slots__ = ("device", "name", "queue", "uses")

    kind: ClassVar[str] = "join"
    may_ride: ClassVar[bool] = False  # It can use its `queue` only right behind a prerequisite.
    is_series: ClassVar[bool] = False  # Its parts must run in order, and need room only one by one.

    def __init__(self, name: str, device: Any = None, uses: Sequence[Use] = ()) -> None:
        self.name = name
        self.device = device
        self.uses = uses  # They also keep the buffers alive.
        # An in-order queue. The command may start once its prerequisites in that queue are
        # submitted, without waiting for them to end.
        self.queue: Any = NO_QUEUE

    def start(self, node: Node) -> bool | None:
        """Nothing blocks `node`: submit it, or put it in line. Returns True if that finished it."""
        return True

    def members(self) -> Sequence[Node]:
        """The nodes that carry it out, if it is a group."""
        return ()

    def can_be_withdrawn(self) -> bool:
        """If its node is held."""
        return True

    def begin(self, node: Node) -> None:
        """Its turn at a limiter has come. It must `leave` that, whether it runs or fails."""
        raise NotImplementedError

    # The pager asks these.

    def needs(self) -> Sequence[Use]:
        """The memory that it needs on its device, and what it does to that memory."""
        return ()

    def origins(self) -> Sequence[tuple[Any, int, int]]:
        """The ranges of its first use that it fetches from devices, evicted or not."""
        return ()

    def kept(self) -> Sequence[tuple[Any, Any]]:
        """Each device and buffer whose replica must stay, for members that are yet to be made."""
        return ()

    def host_source(self) -> Any:
        """The replica on the host that it does nothing but upload."""
        return None

    def copy_size(self, storage: Any, lo: int, hi: int, block: range, refused: bool) -> int:
        """The room that it needs to copy a view, if its block has these bytes of the buffer.

        If it has been `refused`, that may have been for a copy that was not foreseen.
        """
        return 0

    def way_to_need_less(self) -> str:
        """What to tell the user if it cannot fit its device."""
        return "Pass views of fewer rows, in several calls"

    def parts(self, nbytes: int) -> Iterator[Command] | None:
        """Commands for ranges of at most `nbytes`, which together do the same, if there are any."""
        return None

    def circumstances(self) -> str:
        """What to add to the message if the driver refuses its sizes."""
        return ""

    def details(self) -> dict[str, object]:
        """What a trace shows beside the name."""
        return {"bytes": self.uses[0][2] - self.uses[0][1]} if self.uses else {}


NOTHING: Final = Command("nothing")
NONE: Final[list[Node]] = []  # Shared by all nodes that have no prerequisites left.


@mypyc_attr(weakrefs=True)
class Node:
    __slots__ = (
        "__weakref__",
        "after",
        "blockers",
        "claims",
        "cleanup",
        "command",
        "device",
        "earlier_events",
        "epoch",
        "event",
        "failure",
        "internal",
        "line",
        "loan",
        "name",
        "op",
        "priority",
        "queue",
        "scope",
        "sources",
        "state",
        "successors",
        "times",
        "waiters",
    )

    # These are set by `Graph.add`.
    after: list[Node]  # Earlier users of what it writes.
    sources: list[Node]  # Prerequisites whose failure it shares.

    def __init__(self, command: Command, internal: bool = False) -> None:
        self.name = command.name  # These two outlive the command.
        self.device = command.device
        self.internal = internal  # Made by the runtime, so no Op stands for it.
        self.waiters: Waiters | None = None  # Made by the first task that waits.
        self.loan: Any = None  # Its use of a host array, set by the planner.
        self.op: Node | None = None  # Of a group's member or an Op's stage: the Op's node.

        # Only the graph writes these.
        self.command = command
        self.state = HELD
        self.queue: object = None  # The in-order queue that has it.
        self.blockers = 0
        self.successors: list[Node] | None = None
        self.failure: Failure | None = None
        self.epoch: dict[Node, None] | None = None
        self.scope: Any = None

        # These are for `priorities.py`.
        self.priority = 0
        self.claims: Any = None
        self.line: Any = None  # The NodeLine that it waits in.

        # Whoever runs the command writes these.
        self.event: Any = None  # Of its last driver command.
        self.earlier_events: Sequence[Any] = ()
        self.times: tuple[int, int] | None = None  # Start and end, on the host's clock.
        self.cleanup: Callable[[Node], None] | None = None  # Called as it retires.

    def is_done(self) -> bool:
        return self.state >= FAILED

    def waiting_list(self) -> Waiters:
        """Any thread, without the lock: there is no call here at which it could lose the GIL.

        The graph looks for this only after it has changed the state.
        """
        if self.waiters is None:
            self.waiters = {}
        return self.waiters

    def serve(self, op: Node) -> None:
        """It is a stage of that Op, whose own failure its failure is."""
        self.op = op
        if self.failure is not None and self.failure.first() is self:
            self.failure.first = weakref.ref(op)

    def describe(self) -> str:
        return self.name if self.device is None else f"{self.name} on {self.device.name}"


# Makes a node that only comes after some nodes, and needs the data of others.
Join = Callable[[list[Node], list[Node]], Node]


def is_sound(node: Node) -> bool:
    return node.state == RETIRED and node.failure is None


def held_stages(op: Node, before: Node | None = None) -> list[Node]:
    """The nodes that are yet to do the first part of an Op's work, as for a reduction."""
    stages = [each for each in (before or op).sources if each.op is op and each.state == HELD]
    return stages + [earlier for stage in stages for earlier in held_stages(op, stage)]


def _given() -> Node:
    node = Node(NOTHING, internal=True)
    node.state, node.after, node.sources = RETIRED, NONE, NONE
    return node


GIVEN: Final = _given()  # The node that "wrote" data that was there from the start.
