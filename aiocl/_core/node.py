"""A command, and the node that records one run of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Final

from aiocl._core.failures import Failure

if TYPE_CHECKING:
    from aiocl._core.loans import Loan
    from aiocl._core.planner import Planner
    from aiocl._core.priorities import Demands, NodeLine
    from aiocl._core.scopes import Scope
    from aiocl._core.segments import Processor
    from aiocl._core.storage import Storage
    from aiocl._core.timeline import Timeline
    from aiocl._driver.api import Event

# A node's states. `graph.py` has the table of changes between them.
HELD: Final = 0
SUBMITTED: Final = 1
FAILED: Final = 2
RETIRED: Final = 3

READ: Final = 1
WRITE: Final = 2
READ_WRITE: Final = READ | WRITE

FEW = 16  # More nodes or segments than this are not worth visiting one by one.

Use = tuple["Storage", int, int, int]  # A range of a buffer's bytes, and READ or WRITE.
Waiters = dict[Any, Callable[[Any], None]]  # Tokens, each with the function that wakes it.


def cut_use(use: Use, nbytes: int) -> Iterator[Use]:
    storage, lo, hi, mode = use
    return ((storage, at, min(at + nbytes, hi), mode) for at in range(lo, hi, nbytes))


class Command:
    """A description of some work. This base does nothing but join its prerequisites."""

    __slots__ = ("device", "name", "timeline", "uses")

    kind: ClassVar[str] = "join"
    may_ride: ClassVar[bool] = False  # It can use its `timeline` only right behind a prerequisite.
    is_precondition: ClassVar[bool] = False  # The later members of its Op run only if it succeeds.
    extent: int = 0  # Its rows, if it is a part of a launch.
    migrates: bool = False  # It makes a replica of what it reads.

    def __init__(
        self, name: str, device: Processor | None = None, uses: Sequence[Use] = ()
    ) -> None:
        self.name = name
        self.device = device
        self.uses = uses  # They also keep the buffers alive.
        # It may start once its prerequisites on this timeline are submitted, before they end.
        self.timeline: Timeline | None = None

    # The planner calls these, in this order.

    def locate(self) -> None:
        """Find its device, if that depends on where the data is."""

    def plan(self, node: Node, planner: Planner, after: list[Node], sources: list[Node]) -> None:
        """Enter its uses in the coherence maps, and list its prerequisites."""
        planner.record(node, self.uses, after, sources)

    def hold(self, node: Node) -> None:
        """It is planned, and could not start."""

    # The graph calls these.

    @property
    def answers_for_members(self) -> bool:
        """Whether its uses cover theirs."""
        return False

    def start(self, node: Node) -> bool | None:
        """Nothing blocks `node`: submit it, or put it in line. Returns True if that finished it."""
        return True

    def drop(self, node: Node) -> None:
        """It has failed without starting."""

    def can_be_withdrawn(self, node: Node) -> bool:
        """If its node is held."""
        return True

    def share_done(self) -> float:
        """While its node is pending."""
        return 0.0

    # For errors and traces.

    def command_for(self, call: Any) -> Command:
        """A `Prepared` has one for each call."""
        return self

    def label_of(self, storage: Storage) -> str:
        return "a buffer"

    def circumstances(self) -> str:
        """What to add to the message if the driver refuses its sizes."""
        return ""

    def details(self) -> dict[str, object]:
        return {"bytes": self.uses[0][2] - self.uses[0][1]} if self.uses else {}


NOTHING: Final = Command("nothing")
NONE: Final[list[Node]] = []  # Shared by all nodes that have no prerequisites.


class Node:
    """Most nodes go straight onto a timeline, and need only the slots. The other fields are for
    nodes in the graph, and cost nothing until they are set."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "call",
        "cleanup",
        "command",
        "device",
        "event",
        "failure",
        "name",
        "serial",
        "state",
        "timeline",
        "watched",
    )

    internal = False  # Made by the runtime, so no Op stands for it.
    op: Node | None = None  # Of a member: the node of the Op that it works for,
    members: Sequence[Node] = ()  # and of that Op: those that are withdrawn with it.
    share_done = 0.0  # Of a composite that has failed.
    waiters: Waiters | None = None  # Made by the first task that sleeps.
    loan: Loan | None = None  # Its use of a host array.
    has_moved_data = False  # It has needed a migration between devices.
    site: str | None = None  # The file and line of its enqueue, if anybody has noted them.

    # The graph writes these, and its gate writes `gated`.
    after = NONE  # Earlier users of what it writes.
    sources = NONE  # Prerequisites whose failure it shares.
    blockers = 0
    successors: list[Node] | None = None
    epoch: dict[Node, None] | None = None  # Set while it is in the graph, and not done.
    scope: Scope | None = None
    gated = False  # The gate has asked to admit it, and to hear of its end.

    # These are for `priorities.py`.
    priority = 0
    demands: Demands | None = None
    line: NodeLine | None = None

    # Whoever runs the command writes these.
    weight = 1  # How many commands it counts as in its timeline's window.
    earlier_events: Sequence[Event] = ()
    times: tuple[int, int] | None = None  # Start and end, on the host's clock.

    def __init__(self, command: Command, serial: int = 0) -> None:
        self.command = command
        self.call: Any = None  # Set if its command is `Prepared`, or was one.
        self.name = command.name  # These two outlive the command.
        self.device = command.device
        self.serial = serial  # Its place in call order.
        self.state = HELD
        self.timeline: Timeline | None = None  # The one that has it, or had it.
        self.event: Any = None  # Of its last driver command.
        self.failure: Failure | None = None
        self.cleanup: Callable[[Node], None] | None = None  # Called just before it retires.
        self.watched = False  # The graph, a task or a map must hear of its end.

    def spell_out(self) -> None:
        """Replace a `Prepared` with a command of its own, for those who need its uses."""
        self.command = self.command.command_for(self.call)

    def is_done(self) -> bool:
        return self.state >= FAILED

    def waiting_list(self) -> Waiters:
        """Any thread, without the lock: there is no call here at which it could lose the GIL.

        The graph looks for waiters only after it has changed the state.
        """
        if self.waiters is None:
            self.waiters, self.watched = {}, True
        return self.waiters

    def unfinished_before(self) -> list[Node]:
        return [earlier for earlier in self.sources + self.after if earlier.state != RETIRED]

    def describe(self) -> str:
        return self.name if self.device is None else f"{self.name} on {self.device.name}"


# Makes a node that only comes after some nodes, and needs the data of others.
Join = Callable[[list[Node], list[Node]], Node]


def is_sound(node: Node) -> bool:
    return node.state == RETIRED and node.failure is None


GIVEN: Final = Node(NOTHING)  # The node that "wrote" data that was there from the start.
GIVEN.state, GIVEN.internal = RETIRED, True
