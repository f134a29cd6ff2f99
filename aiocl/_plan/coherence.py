"""Which places hold each range of a buffer, and what an access must wait for.

The map shows the state *after* all enqueued work. Its rules:

1. A segment lists its replicas: each place that holds the current data, with the node
   that puts it there. A segment with no replica was never written.
2. A read at a place needs the data of that place's node. If the place has no replica, a
   migration from another becomes that node.
3. A write comes after every replica's node and every reader. It leaves one replica.
4. A replica whose node failed is no good. If no other is, the range is spoiled: a reader
   gets the failed node as its source, and so fails. Rule 3 heals it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self

from aiocl._plan.node import READ, RETIRED, WRITE, Node, Use
from aiocl._plan.ranges import RangeMap


class Place(Protocol):
    """A device, or a source on the host."""

    @property
    def lost(self) -> bool: ...


class Segment:
    __slots__ = ("hi", "lo", "readers", "replicas")

    def __init__(self, lo: int, hi: int, replicas: dict[Any, Node]) -> None:
        self.lo = lo
        self.hi = hi
        self.replicas = replicas
        self.readers: dict[Node, None] = {}  # Those that have not retired.

    def clone(self) -> Self:
        twin = type(self)(self.lo, self.hi, self.replicas.copy())
        twin.readers = self.readers.copy()
        return twin

    def matches(self, other: Self) -> bool:
        if len(self.replicas) != len(other.replicas):
            return False
        for place, node in self.replicas.items():
            theirs = other.replicas.get(place)
            if node is not theirs and not (theirs and is_sound(node) and is_sound(theirs)):
                return False
        return self.readers == other.readers

    def can_be_brought_to(self, place: object) -> bool:
        """Whether `place` lacks a good replica, and another place has one."""
        here = self.replicas.get(place)
        if not self.replicas or (here is not None and here.failure is None):
            return False
        return self.replicas[self.best_place()].failure is None

    def can_do_without(self, place: object) -> bool:
        """Whether `place` has no good replica, or another place has a finished one."""
        mine = self.replicas.get(place)
        if mine is None or mine.failure is not None:
            return True
        return any(
            other is not place and not other.lost and is_sound(node)
            for other, node in self.replicas.items()
        )

    def best_place(self) -> Any:
        """Where to fetch this from: a sound replica, a finished one if possible.

        Ties go to the oldest, so a migration never waits for another migration.
        """
        replicas = self.replicas
        if len(replicas) == 1:
            (place,) = replicas
            return place
        return min(replicas.items(), key=_unfitness)[0]


def _unfitness(replica: tuple[Place, Node]) -> tuple[bool, bool, bool]:
    place, node = replica
    return node.failure is not None, place.lost, node.state != RETIRED


class Run:
    """Neighbouring segments that can be fetched from one place in one copy."""

    __slots__ = ("hi", "lo", "place", "segments", "sources")

    def __init__(self, place: Any, first: Segment) -> None:
        self.place = place
        self.lo = first.lo
        self.hi = first.hi
        self.segments = [first]
        self.sources = [first.replicas[place]]  # One for each segment.


# Plans the copy of a run for the node that needs it. Returns, for each of the run's segments,
# the node with which its data has arrived.
Migrate = Callable[[Any, Run, Node], Sequence[Node]]


def is_sound(node: Node) -> bool:
    return node.state == RETIRED and node.failure is None


def record(
    node: Node, uses: Sequence[Use], after: list[Node], sources: list[Node], migrate: Migrate
) -> None:
    """Record that `node` makes these uses on its device.

    The nodes whose data it needs are added to `sources`, and others that must come first to
    `after`.
    """
    place = node.device
    coherence: Coherence
    segment: Segment | None
    for coherence, lo, hi, mode in uses:
        segment = coherence.whole
        if segment is None or hi - lo != segment.hi:
            segments = coherence.cut(lo, hi)
            if len(segments) > 1:
                _record_each(node, coherence, segments, mode, after, sources, migrate)
                continue
            segment = segments[0]
        replicas = segment.replicas
        here = replicas.get(place)
        if mode != WRITE:
            if here is None or here.failure is not None:
                here = _fetch(coherence, segment, node, migrate)
            if here is not None:
                sources.append(here)
            if mode == READ:
                segment.readers[node] = None
                continue
        if here is not None and len(replicas) == 1 and place in replicas:
            after.append(here)
        else:
            after += replicas.values()
            replicas.clear()
        replicas[place] = node
        if segment.readers:
            after += segment.readers
            segment.readers = {}


def _record_each(
    node: Node,
    coherence: Coherence,
    segments: list[Segment],
    mode: int,
    after: list[Node],
    sources: list[Node],
    migrate: Migrate,
) -> None:
    """A use of several segments. Neighbours that are missing come in one migration."""
    place = node.device
    if mode != WRITE:
        for run in _runs([s for s in segments if s.can_be_brought_to(place)]):
            for segment, arrival in zip(run.segments, migrate(coherence, run, node), strict=True):
                segment.replicas[place] = arrival
    record(node, [(coherence, s.lo, s.hi, mode) for s in segments], after, sources, migrate)
    if mode != READ:
        coherence.fuse(segments)


def _fetch(coherence: Coherence, segment: Segment, node: Node, migrate: Migrate) -> Node | None:
    """Rules 2 and 4: the source for a segment that has no good replica on the node's device."""
    if not segment.replicas:
        return None
    origin = segment.best_place()
    source = segment.replicas[origin]
    if source.failure is None:
        run = Run(origin, segment)
        source = segment.replicas[node.device] = migrate(coherence, run, node)[0]
    return source


def _runs(segments: list[Segment]) -> list[Run]:
    runs: list[Run] = []
    run = None
    for segment in segments:
        if not segment.replicas:
            continue
        place = segment.best_place()
        if run is None or run.place is not place or run.hi != segment.lo:
            run = Run(place, segment)
            runs.append(run)
        else:
            run.hi = segment.hi
            run.sources.append(segment.replicas[place])
            run.segments.append(segment)
    return runs


def record_eviction(node: Node, use: Use, after: list[Node]) -> None:
    """It comes after every use so far and before the next write, but needs nobody's data."""
    coherence: Coherence = use[0]
    for segment in coherence.cut(use[1], use[2]):
        after += segment.replicas.values()
        after += segment.readers
        segment.readers = {node: None}  # Whoever waits for it has waited for the others.


def record_read(node: Node, runs: list[Run], sources: list[Node]) -> None:
    for run in runs:
        sources += run.sources
        for segment in run.segments:
            segment.readers[node] = None


def settle(node: Node, uses: Sequence[Use]) -> None:
    """Forget a retired node, and join the segments that only it kept apart."""
    coherence: Coherence
    for coherence, lo, hi, mode in uses:
        whole: Segment | None = coherence.whole
        if whole is None:
            listed = False
            for segment in coherence.overlapping(lo, hi):
                if segment.readers.pop(node, True) is None or node in segment.replicas.values():
                    listed = True
            if listed:
                coherence.coalesce(lo, hi)
        elif mode == READ:
            whole.readers.pop(node, None)


class Coherence(RangeMap[Segment]):
    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int, replicas: dict[Any, Node]) -> None:
        RangeMap.__init__(self, Segment(0, nbytes, replicas))
        self.nbytes = nbytes

    def locate(self, lo: int, hi: int) -> list[Run]:
        """Where a read to the host should take `lo:hi` from. Follow it with `record_read`."""
        whole = self.whole is not None and hi - lo == self.nbytes
        return _runs(self.segments if whole else self.cut(lo, hi))

    def is_written(self, lo: int, hi: int) -> bool:
        return any(segment.replicas for segment in self.overlapping(lo, hi))

    def places(self, lo: int, hi: int) -> set[Place]:
        """The places that hold all the current data of `lo:hi`."""
        sound = [
            {p for p, node in segment.replicas.items() if node.failure is None and not p.lost}
            for segment in self.overlapping(lo, hi)
            if segment.replicas
        ]
        return set.intersection(*sound) if sound else set()

    def unfinished(self) -> Iterator[Node]:
        """Nodes that together come after every pending use."""
        for segment in self.segments:
            for node in (*segment.replicas.values(), *segment.readers):
                if node.state != RETIRED:
                    yield node

    def clear(self) -> None:
        """Forget all data. The caller has taken note of `unfinished`."""
        segment = self.fuse(self.segments)
        segment.replicas, segment.readers = {}, {}

    def drop_spare(self, place: Place, lo: int, hi: int) -> None:
        """Forget the spare replicas of `lo:hi` at `place`. No pending node may be using them."""
        for segment in self.cut(lo, hi):
            mine = segment.replicas.get(place)
            if mine is not None and mine.failure is None and segment.can_do_without(place):
                del segment.replicas[place]  # A failed node stays, since it marks the spoil.
        self.coalesce(lo, hi)
