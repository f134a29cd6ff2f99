"""Picking a transfer's route."""

from __future__ import annotations

from enum import Enum

from aiocl._commands.device import DeviceState
from aiocl._core.node import Node, Use
from aiocl._core.timeline import Queued, Stream

INLINE = 64 << 10  # Up to this size, a copy on the host costs less than handing it over.
SMALL = 1 << 20  # A kernel is not held up for long behind a transfer of this size.
BOUNCE = 2 << 20  # Beyond this size, several threads copy faster than one.
# While the loop is away, each hand-over to a thread costs 5 ms, so much larger transfers ride.
_SMALL_AWAY = 8 << 20
# The most expected work that a transfer rides behind, since it cannot be withdrawn from there.
_BRIEF, _BRIEF_AWAY = 0.5e-3, 0.1
_FEW_PENDING = 8


class Route(Enum):
    RIDE = "one driver command in the compute stream, behind its prerequisites"
    WAIT = "none yet: choose again when the prerequisites have ended"
    STREAM = "one driver command in the upload or download stream"
    ON_THE_SPOT = "a copy on the spot, to or from memory that a CPU device uses in place"
    THREADS = "the copy threads, piece by piece"


RIDE, WAIT, STREAM, ON_THE_SPOT, THREADS = Route


class Routed(Queued):
    """What the choice needs to know of a transfer."""

    __slots__ = ("nbytes", "needs_bounce", "origin", "stream")

    nbytes: int
    stream: Stream | None  # None if one driver command cannot do it.
    origin: DeviceState | None  # Of a migration.
    needs_bounce: bool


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


def route_of(
    transfer: Routed, device: DeviceState, node: Node, queued: list[Node], in_place: bool
) -> Route:
    """`queued` are the prerequisites that have not ended, which are all in the compute stream."""
    stream, nbytes = transfer.stream, transfer.nbytes
    if stream is None or device.lost or (transfer.origin is not None and transfer.origin.lost):
        return WAIT if queued else THREADS
    compute = device.compute
    if in_place and not queued:
        # Such a driver copies in the threads that run kernels, so it is used only while they are
        # idle. It gives the Op an event, but an upload that no Op stands for needs none.
        busy = compute.inflight or stream.inflight or device.calls.running
        inline = nbytes <= INLINE and transfer.origin is None
        if busy or device.graph.pending > _FEW_PENDING or (inline and node.internal):
            return ON_THE_SPOT if inline else THREADS
    if transfer.origin is None:
        if nbytes > SMALL and not device.quirks.prompt_copies and device.kind != "cpu":
            return WAIT if queued else THREADS  # The driver may copy inside the call.
        size, load = (_SMALL_AWAY, _BRIEF_AWAY) if compute.away else (SMALL, _BRIEF)
        # Pinned memory costs the host nothing to copy, whatever its size.
        pinned = device.quirks.stages and not transfer.needs_bounce
        fits = nbytes <= size or (compute.away and pinned and bool(queued))
        if fits and compute.takes_rider(queued, load):
            return RIDE
    if queued:
        return WAIT
    return THREADS if transfer.needs_bounce and nbytes > BOUNCE else STREAM
