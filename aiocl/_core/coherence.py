"""Which places hold each range of a buffer, and what an access must wait for.

The map shows the state *after* all enqueued work. Its rules:

1. A segment lists its replicas: each place that holds the current data, with the node
   that puts it there. A segment with no replica was never written.
2. A read at a place needs the data of that place's node. If the place has no replica, a
   migration from another becomes that node.
3. A write comes after every replica's node and every reader. It leaves one replica.
4. A replica whose node failed is no good. If no other is, the range is spoiled: a reader
   gets the failed node as its source, and so fails. Rule 3 heals it.

A command that goes straight onto a timeline follows the same rules through `look` and `stamp`.
Its reads need no list, since the newest on a timeline stands for those before it.

Readers are kept apart from the segments, so that a read cuts none. `readers.py` and `summary.py`
keep a use cheap however many readers and segments there are.
"""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiocl._core import node as nodes
from aiocl._core.intervals import Intervals, Span
from aiocl._core.node import GIVEN, READ, RETIRED, WRITE, Join, Node, Use, is_sound
from aiocl._core.ranges import RangeMap
from aiocl._core.readers import order_write
from aiocl._core.segments import Place, Run, Segment, one_run, runs_of
from aiocl._core.summary import Summary

_MOST_STAMPS = 512  # Of reads of parts. It is more than a timeline has in flight.


# Plans the copy of a run for the node that needs it. Returns, for each of the run's segments,
# the node with which its data has arrived.
Migrate = Callable[[Any, Run, Node], Sequence[Node]]


def record(
    node: Node,
    uses: Sequence[Use],
    after: list[Node],
    sources: list[Node],
    migrate: Migrate,
    join: Join,
    place: Place | None = None,
) -> None:
    """Record that `node` makes these uses on its device, or these writes at another `place`.

    The nodes whose data it needs are added to `sources`, and others that must come first to
    `after`.
    """
    if place is None:
        place = node.device
    coherence: Coherence
    segment: Segment | None
    for coherence, lo, hi, mode in uses:
        if coherence.lane is not None:
            coherence.leave_lane()
        coherence.last_used = node.serial
        segment = coherence.whole or coherence.containing(lo, hi)
        if mode != WRITE:
            here = None if segment is None else segment.replicas.get(place)
            if here is not None and here.failure is None:
                sources.append(here)
            elif segment is None or segment.replicas:
                sources += coherence.bring(lo, hi, node, migrate, join)
                segment = coherence.whole
            if mode == READ:
                if hi - lo == coherence.nbytes:
                    coherence.readers[node] = None
                else:
                    coherence.add_reader(node, lo, hi)
                continue
        if segment is None or hi - lo != segment.hi - segment.lo or coherence.summary is not None:
            segment = coherence.unite(lo, hi, after)
        replicas = segment.replicas
        after += replicas.values()
        if len(replicas) != 1 or place not in replicas:
            replicas.clear()
        replicas[place] = node
        if coherence.readers or coherence.part_readers is not None:
            coherence.follow_readers(lo, hi, after, join)


def record_eviction(node: Node, use: Use, after: list[Node], join: Join) -> None:
    """It comes after every use so far and before the next write, but needs nobody's data."""
    coherence: Coherence
    coherence, lo, hi, _ = use
    coherence.leave_lane()
    for segment in coherence.overlapping(lo, hi):
        after += segment.replicas.values()
    coherence.follow_readers(lo, hi, after, join)
    coherence.add_reader(node, lo, hi)


def record_read(node: Node, use: Use) -> None:
    """A read that makes no replica."""
    coherence: Coherence = use[0]
    coherence.write_lane, coherence.last_used = None, node.serial
    coherence.add_reader(node, use[1], use[2])


def settle(node: Node, uses: Sequence[Use]) -> None:
    """Forget a retired node, and join the segments that only it kept apart."""
    coherence: Coherence
    for coherence, lo, hi, mode in uses:
        if mode == READ and (hi - lo < coherence.nbytes or coherence.readers.pop(node, True)):
            coherence.drop_part_reader(node, lo, hi)
        if coherence.whole is None:
            coherence.tidy(node, lo, hi)


def spoil(node: Node, uses: Sequence[Use]) -> None:
    """A node has failed, so whatever replicas it was to make are no good."""
    coherence: Coherence
    for coherence, lo, hi, mode in uses:
        if mode != READ or node.command.migrates:
            coherence.changed(lo, hi)


class Coherence(RangeMap[Segment]):
    __slots__ = ("__dict__", "lane", "nbytes", "read_lane", "reader", "readers", "write_lane")

    part_readers: Intervals[Node] | None = None
    summary: Summary | None = None
    last_used = 0  # The serial of its last use that has left no stamp.
    _part_stamps: dict[Span, Node] | None = None  # The newest read of each range on its `lane`.
    _until_tidying = nodes.FEW

    def __init__(self, nbytes: int, replicas: dict[Any, Node]) -> None:
        self.whole = segment = Segment(0, nbytes, replicas)
        self.segments, self._starts = [segment], [0]
        self.nbytes = nbytes
        # The readers in the graph. Most read all of it, and need no index.
        self.readers: dict[Node, None] = {}
        self.lane: object = None  # The timeline whose commands have stamped it,
        self.reader: Node | None = None  # and the newest of those that read all of it.
        # Answers of `look` that still hold: the timeline on which a read of all of it, or any
        # write, may follow without asking. The buffer is then one segment.
        self.read_lane: object = None
        self.write_lane: object = None

    # For commands that go straight onto a timeline.

    def look(self, timeline: object, place: Place | None, lo: int, hi: int, mode: int) -> Any:
        """True if all that this use must wait for is over or on `timeline`, and otherwise False.
        But if only an upload is missing, the `HostSource` for it is returned."""
        segment = self.whole or self.segments[bisect_right(self._starts, lo) - 1]
        if hi > segment.hi:
            self._tidy_now_and_then()
            return False
        if self.lane is not timeline:
            if self.lane is not None:
                self.leave_lane()
            self.lane = timeline
        replicas = segment.replicas
        here = replicas.get(place)
        if here is None or here.failure is not None:
            if mode != WRITE and replicas:
                source, *others = replicas
                is_plain = not (others or self.readers or self.part_readers or self.summary)
                return is_plain and source.is_host and replicas[source] is GIVEN and source
        elif here.timeline is not timeline and here.state != RETIRED:
            return False
        elif mode == READ or not (len(replicas) > 1 or self.readers or self.part_readers):
            return True
        earlier = [*replicas.values(), *self.readers] if mode != READ else []
        if self.part_readers is not None and mode != READ:
            earlier += self.part_readers.things_in(lo, hi)
        for node in earlier:
            if node.timeline is not timeline and node.state != RETIRED:
                return False
        return True

    def note_arrival(self, upload: Node, lo: int, hi: int) -> None:
        """Rule 2, for a range within one segment."""
        segment = self.whole
        if segment is None or hi - lo != self.nbytes:
            self._tidy_now_and_then()
            (segment,) = self.cut(lo, hi)
            self.changed(lo, hi)
        segment.replicas[upload.device] = upload

    def stamp(self, node: Node, lo: int, hi: int, mode: int) -> None:
        """Record a use that `look` has let through. Its node is on the lane."""
        if mode != READ:
            segment = self.whole or self.segments[bisect_right(self._starts, lo) - 1]
            if hi - lo != segment.hi - segment.lo or self.summary is not None or node.failure:
                self._tidy_now_and_then()
                segment = self.unite(lo, hi, [])
            segment.replicas = {node.device: node}
            if hi - lo == self.nbytes and node.failure is None:
                self.open_lanes()
        elif hi - lo == self.nbytes:
            self.reader = node
        else:
            stamps = self._part_stamps
            if stamps is None or len(stamps) > _MOST_STAMPS:
                pending = (stamps or {}).items()
                stamps = self._part_stamps = {k: n for k, n in pending if n.state != RETIRED}
            stamps[lo, hi] = node

    def forget_reader(self) -> None:
        """The newest stamped read of all of it is over."""
        assert self.reader is not None
        self.last_used, self.reader = self.reader.serial, None

    def open_lanes(self) -> None:
        """All of it has just been written on its lane."""
        self.read_lane = self.write_lane = self.lane

    def pending_uses(self) -> list[Node] | None:
        """Those that a write of all of it comes right after, if they are few."""
        if self.whole is None or self.readers or self.part_readers or self._part_stamps:
            return None
        earlier = *self.whole.replicas.values(), self.reader or GIVEN
        found = []
        for node in earlier:
            if node.state != RETIRED:
                found.append(node)
        return found

    def leave_lane(self) -> None:
        """Before any other use: list the stamped reads as readers, for `settle` to remove later."""
        self.lane = self.read_lane = self.write_lane = None
        if self.reader is not None:
            self._list_stamp(self.reader, 0, self.nbytes)
            self.reader = None
        if self._part_stamps is not None:
            for (lo, hi), node in self._part_stamps.items():
                self._list_stamp(node, lo, hi)
            self._part_stamps = None

    def _list_stamp(self, node: Node, lo: int, hi: int) -> None:
        self.last_used = max(self.last_used, node.serial)
        # One that also writes the range is found as its writer, and `settle` would not remove it.
        node.spell_out()
        if (self, lo, hi, READ) in node.command.uses:
            node.watched = True
            self.add_reader(node, lo, hi)

    def _tidy_now_and_then(self) -> None:
        """Stamped nodes do not join segments as they retire. This costs each use a constant."""
        self._until_tidying -= 1
        if self._until_tidying <= 0:
            self.coalesce(0, self.nbytes)
            self._until_tidying = len(self.segments) + nodes.FEW

    # For nodes in the graph.

    def bring(self, lo: int, hi: int, node: Node, migrate: Migrate, join: Join) -> list[Node]:
        """Rule 2. Plan the migrations that a read needs, and return its sources."""
        place = node.device
        if self.whole is not None or self.count(lo, hi) <= nodes.FEW:
            return [
                s.source_at(place)
                for s in self._fetch((lo, hi), lo, hi, node, migrate)
                if s.replicas
            ]
        summary = self.summary = self.summary or Summary(0, self.nbytes)
        gaps: list[Span] = []
        summary.gaps(place, lo, hi, gaps)
        for gap in gaps:
            self._fetch(gap, lo, hi, node, migrate)
        return summary.needs(place, lo, hi, functools.partial(self._look, place), join)

    def _fetch(self, gap: Span, lo: int, hi: int, node: Node, migrate: Migrate) -> list[Segment]:
        """Missing neighbours come in one migration, but none of their bytes outside `lo:hi`.

        Returns the segments of the gap.
        """
        place, segments = node.device, self.overlapping(*gap)
        missing = [s for s in segments if s.can_be_brought_to(place)]
        if not missing:
            return segments
        if missing[0].lo < lo or hi < missing[-1].hi:
            self.cut(max(missing[0].lo, lo), min(missing[-1].hi, hi))
            segments = self.overlapping(*gap)
            missing = [s for s in segments if s.can_be_brought_to(place)]
        for run in runs_of(missing):
            for segment, arrival in zip(run.segments, migrate(self, run, node), strict=True):
                segment.replicas[place] = arrival
        if self.whole is None and is_sound(missing[0].replicas[place]):  # It took no time.
            self.coalesce(*gap)
            return self.overlapping(*gap)
        return segments

    def _look(self, place: object, lo: int, hi: int) -> list[Node] | None:
        if self.count(lo, hi) > nodes.FEW:
            return None
        return [s.source_at(place) for s in self.overlapping(lo, hi) if s.replicas]

    def unite(self, lo: int, hi: int, after: list[Node]) -> Segment:
        """Make one segment of a range that is to be written. The replicas of the others go."""
        self.changed(lo, hi)
        segments = self.cut(lo, hi)
        if len(segments) == 1:
            return segments[0]
        for segment in segments[1:]:
            after += segment.replicas.values()
        return self.fuse(segments)

    def fuse(self, segments: list[Segment]) -> Segment:
        segment = RangeMap.fuse(self, segments)
        if self.whole is not None:
            self.summary = None
        return segment

    def tidy(self, node: Node, lo: int, hi: int) -> None:
        """Join the segments round a retired node. Many are left to the nodes that cut them."""
        if len(self.segments) <= nodes.FEW or self.count(lo, hi) <= nodes.FEW:
            for segment in self.overlapping(lo, hi):
                if node in segment.replicas.values():
                    self.coalesce(lo, hi)
                    return

    def changed(self, lo: int, hi: int) -> None:
        self.read_lane = self.write_lane = None
        if self.summary is not None:
            self.summary.forget(lo, hi)

    def add_reader(self, node: Node, lo: int, hi: int) -> None:
        if hi - lo == self.nbytes:
            self.readers[node] = None
        else:
            self._index().add(lo, hi, node)

    def drop_part_reader(self, node: Node, lo: int, hi: int) -> None:
        if self.part_readers is not None:
            self.part_readers.discard(lo, hi, node)

    def follow_readers(self, lo: int, hi: int, after: list[Node], join: Join) -> None:
        """Rule 3."""
        if hi - lo == self.nbytes:
            after += self.readers
        else:
            for reader in self.readers:
                self._index().add(0, self.nbytes, reader)
        self.readers = {}
        if self.part_readers is not None:
            order_write(self.part_readers, lo, hi, after, join)
            if not self.part_readers.groups:
                self.part_readers = None

    def _index(self) -> Intervals[Node]:
        if self.part_readers is None:
            self.part_readers = Intervals()
        return self.part_readers

    def locate(self, lo: int, hi: int) -> list[Run]:
        """Where a read to the host should take `lo:hi` from. Follow it with `record_read`."""
        segments = self.segments if self.whole is not None else self.overlapping(lo, hi)
        runs = (len(segments) > nodes.FEW and one_run(segments)) or runs_of(segments)
        if runs:
            runs[0].lo, runs[-1].hi = max(runs[0].lo, lo), min(runs[-1].hi, hi)
        return runs

    def writers(self, place: Place, lo: int, hi: int) -> list[Node]:
        """The nodes that put `lo:hi` at a place that `locate` has named, if they matter."""
        if self.whole is not None:
            return [self.whole.replicas[place]]
        nodes = (segment.replicas[place] for segment in self.overlapping(lo, hi))
        return [node for node in nodes if node.state != RETIRED or node.failure is not None]

    def age(self) -> int:
        """The serial of its last use."""
        self.leave_lane()
        writers = (node.serial for segment in self.segments for node in segment.replicas.values())
        return max(self.last_used, max(writers, default=0))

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
        self.leave_lane()
        for segment in self.segments:
            for node in segment.replicas.values():
                if node.state != RETIRED:
                    yield node
        yield from self.readers
        if self.part_readers is not None:
            yield from self.part_readers.things_in(0, self.nbytes)

    def clear(self) -> None:
        """Forget all data. The caller has taken note of `unfinished`."""
        self.leave_lane()
        self.fuse(self.segments).replicas = {}
        self.readers, self.part_readers = {}, None

    def drop_spare(self, place: Place, lo: int, hi: int) -> None:
        """Forget the spare replicas of `lo:hi` at `place`. No pending node may be using them."""
        for segment in self.cut(lo, hi):
            mine = segment.replicas.get(place)
            if mine is not None and mine.failure is None and segment.can_do_without(place):
                del segment.replicas[place]  # A failed node stays, since it marks the spoil.
        self.changed(lo, hi)
        self.coalesce(lo, hi)
