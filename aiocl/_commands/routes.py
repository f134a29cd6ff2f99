"""Picking a transfer's route."""

from __future__ import annotations

from enum import Enum

from aiocl._commands.device_state import DeviceState
from aiocl._commands.work import Work
from aiocl._core.node import Node, Use
from aiocl._core.timeline import Timeline
from aiocl._driver.blocks import Block

INLINE = 64 << 10  # Up to this size, a copy on the host costs less than handing it over.
SMALL = 1 << 20  # A kernel is not held up for long behind a transfer of this size.
BOUNCE = 2 << 20  # Beyond this size, several threads copy faster than one.
# While the loop is away, each hand-over to a thread costs 5 ms, so much larger transfers ride.
_SMALL_AWAY = 8 << 20
# The most expected work that a transfer rides behind, since it cannot be withdrawn from there.
_BRIEF, _BRIEF_AWAY = 0.5e-3, 0.1
_FEW_PENDING = 8


class Route(Enum):
    RIDE = "one driver command in the compute timeline, behind its prerequisites"
    WAIT = "none yet: choose again when the prerequisites have ended"
    OWN_QUEUE = "one driver command in the upload or download timeline"
    ON_THE_SPOT = "a copy on the spot, to or from memory that a CPU device uses in place"
    THREADS = "the copy threads, piece by piece"


RIDE, WAIT, OWN_QUEUE, ON_THE_SPOT, THREADS = Route


class Routed(Work):
    """What the choice needs to know of a transfer."""

    __slots__ = ("nbytes", "needs_bounce", "own_timeline")

    nbytes: int
    own_timeline: Timeline | None  # None if one driver command cannot do it.
    needs_bounce: bool
    origin: DeviceState | None = None  # Of a migration.


def is_one_copy(origin: DeviceState, device: DeviceState, use: Use) -> bool:
    """Whether the driver should make a migration by itself."""
    in_place, nbytes = device.quirks.in_place, use[2] - use[1]
    # A device that is not in place may cache memory that aiocl writes by itself. And two
    # such devices may not use one OpenCL buffer at once, even in different rows.
    alike = origin.context is device.context and origin.quirks.in_place == in_place
    return alike and (nbytes == use[0].nbytes or (in_place and nbytes > INLINE))


def is_relayed(origin: DeviceState, device: DeviceState, use: Use) -> bool:
    """Whether a migration is a read and then a write, each with a route of its own."""
    both_in_place = origin.quirks.in_place and device.quirks.in_place
    return use[2] - use[1] <= SMALL and not (both_in_place or is_one_copy(origin, device, use))


def quick_route(
    device: DeviceState, nbytes: int, ahead: list[Node] | None, block: Block | None
) -> Route | None:
    """The route of a small transfer to or from the host, if it takes no other queue or thread.

    `ahead` are its prerequisites that have not ended, which are all on the compute timeline. It is
    None for an upload, which has none, and which no Op stands for.
    """
    if nbytes > SMALL or device.lost:
        return None
    if device.quirks.in_place and not ahead and _is_for_the_host(device, nbytes, ahead, block):
        return ON_THE_SPOT if nbytes <= INLINE else None
    compute = device.compute
    return RIDE if compute.takes_rider(ahead, _BRIEF_AWAY if compute.away else _BRIEF) else None


def _is_for_the_host(device: DeviceState, nbytes: int, ahead: object, block: Block | None) -> bool:
    """A driver that uses memory in place copies in the threads that run kernels, so it is used only
    while they are idle. It gives the Op an event, but an upload needs none."""
    if block is not None and block.host is None:  # An adopted buffer is the driver's own.
        return False
    if (ahead is None and nbytes <= INLINE) or device.graph.pending > _FEW_PENDING:
        return True
    return bool(device.compute.inflight or device.calls.running)


def route_of(transfer: Routed, ahead: list[Node], internal: bool) -> Route:
    """For a transfer in the graph. `ahead` is as for `quick_route`."""
    device, own, nbytes = transfer.device, transfer.own_timeline, transfer.nbytes
    origin, quirks, compute = transfer.origin, device.quirks, device.compute
    if own is None or device.lost or (origin is not None and origin.lost):
        return WAIT if ahead else THREADS
    if quirks.in_place and not ahead:
        block = transfer.uses[0][0].blocks.get(device.memory)
        if _is_for_the_host(device, nbytes, None if internal and not origin else ahead, block) or (
            own.inflight and (block is None or block.host is not None)
        ):
            return ON_THE_SPOT if nbytes <= INLINE and origin is None else THREADS
    if origin is None:
        if nbytes > SMALL and not quirks.prompt_copies and device.kind != "cpu":
            return WAIT if ahead else THREADS  # The driver may copy inside the call.
        size, load = (_SMALL_AWAY, _BRIEF_AWAY) if compute.away else (SMALL, _BRIEF)
        # Pinned memory costs the host nothing to copy, whatever its size.
        pinned = quirks.stages and not transfer.needs_bounce
        fits = nbytes <= size or (compute.away and pinned and bool(ahead))
        if fits and compute.takes_rider(ahead, load):
            return RIDE
    if ahead:
        return WAIT
    return THREADS if transfer.needs_bounce and nbytes > BOUNCE else OWN_QUEUE
