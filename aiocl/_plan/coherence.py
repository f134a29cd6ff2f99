"""Which places hold each range of a buffer, and what an access must wait for.

The map shows the state *after* all enqueued work. Its rules:

1. A segment lists its replicas: each place that holds the current data, with the step
   that puts it there. A segment with no replica was never written.
2. A read at a place needs the data of that place's step. If the place has no replica, a
   migration from another becomes that step.
3. A write comes after every replica's step and every reader. It leaves one replica.
4. A replica whose step failed is no good. If no other is, the range is spoiled: a reader
   gets the failed step as its source, and so fails. Rule 3 heals it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

from aiocl._plan.ranges import READ, RETIRED, WRITE, RangeMap, Step


class Place(Protocol):
    """A device, or a source on the host."""

    @property
    def lost(self) -> bool: ...


S = TypeVar("S", bound=Step)
P = TypeVar("P", bound=Place)


class Segment(Generic[P, S]):
    __slots__ = ("hi", "lo", "readers", "replicas")

    def __init__(self, lo: int, hi: int, replicas: dict[P, S], readers: dict[object, S]) -> None:
        self.lo = lo
        self.hi = hi
        self.replicas = replicas
        # Keyed by the step, or by an in-order queue, whose newest reader stands for all.
        self.readers = readers

    def clone(self) -> Self:
        return type(self)(self.lo, self.hi, self.replicas.copy(), self.readers.copy())

    def matches(self, other: Self) -> bool:
        if self.replicas.keys() != other.replicas.keys():
            return False
        for place, step in self.replicas.items():
            theirs = other.replicas[place]
            if step is not theirs and not (_is_sound(step) and _is_sound(theirs)):
                return False
        return self.readers == other.readers or (self._unread() and other._unread())

    def _unread(self) -> bool:
        return all(step.state == RETIRED for step in self.readers.values())

    def best_place(self) -> P:
        """Where to fetch this from: a sound replica, a finished one if possible.

        Ties go to the oldest, so a migration never waits for another migration.
        """
        replicas = self.replicas
        if len(replicas) == 1:
            (place,) = replicas
            return place
        return min(
            replicas,
            key=lambda p: (replicas[p].failure is not None, p.lost, replicas[p].state != RETIRED),
        )


@dataclass(slots=True)
class Run(Generic[P, S]):
    """Neighbouring segments that can be fetched from one place in one copy."""

    place: P
    lo: int
    hi: int
    sources: list[S]
    segments: list[Segment[P, S]]


def _is_sound(step: Step) -> bool:
    return step.state == RETIRED and step.failure is None


def _runs(segments: list[Segment[P, S]]) -> list[Run[P, S]]:
    runs: list[Run[P, S]] = []
    for segment in segments:
        if not segment.replicas:
            continue
        place = segment.best_place()
        if not runs or runs[-1].place is not place or runs[-1].hi != segment.lo:
            runs.append(Run(place, segment.lo, segment.lo, [], []))
        run = runs[-1]
        run.hi = segment.hi
        run.sources.append(segment.replicas[place])
        run.segments.append(segment)
    return runs


class Coherence(RangeMap[Segment[P, S]]):
    __slots__ = ("nbytes",)

    def __init__(self, nbytes: int, replicas: dict[P, S]) -> None:
        RangeMap.__init__(self, Segment(0, nbytes, replicas, {}))
        self.nbytes = nbytes

    def access(
        self,
        step: S,
        place: P,
        lo: int,
        hi: int,
        mode: int,
        after: list[S],
        sources: list[S],
        migrate: Callable[[Self, Run[P, S], S], list[S]],
    ) -> None:
        """Record that `step` uses `lo:hi` at `place`.

        Steps whose data it needs are added to `sources`, and others that must come first
        to `after`. `migrate` is asked for a step that brings each missing run.
        """
        whole = self.whole
        segments = [whole] if whole and hi - lo == self.nbytes else self.cut(lo, hi)
        if mode & READ:
            missing = []
            for segment in segments:
                source = segment.replicas.get(place)
                if source is not None and source.failure is None:
                    sources.append(source)
                elif segment.replicas:
                    source = segment.replicas[segment.best_place()]
                    if source.failure is None:
                        missing.append(segment)
                    else:
                        sources.append(source)
            if missing:
                for run in _runs(missing):
                    for segment, arrival in zip(
                        run.segments, migrate(self, run, step), strict=True
                    ):
                        sources.append(arrival)
                        segment.replicas[place] = arrival
        if mode & WRITE:
            for segment in segments:
                after += segment.replicas.values()
                if segment.readers:
                    after += segment.readers.values()
            segment = whole if whole and whole is self.whole else self.fuse(segments)
            segment.replicas = {place: step}
            segment.readers = {}
        else:
            for segment in segments:
                segment.readers[step] = step

    def collect(self, step: S, lo: int, hi: int) -> list[Run[P, S]]:
        """Record that `step` reads `lo:hi` from wherever it is, and say where that is."""
        segments = self.cut(lo, hi)
        for segment in segments:
            segment.readers[step] = step
        return _runs(segments)

    def settle(self, step: S, lo: int, hi: int) -> None:
        """Forget a retired step."""
        if self.whole is not None:
            self.whole.readers.pop(step, None)
            return
        for segment in self.overlapping(lo, hi):
            segment.readers.pop(step, None)
        self.coalesce(lo, hi)

    def is_written(self, lo: int, hi: int) -> bool:
        if self.whole is not None:
            return bool(self.whole.replicas)
        return any(segment.replicas for segment in self.overlapping(lo, hi))

    def places(self, lo: int, hi: int) -> set[P]:
        """The places that hold all the current data of `lo:hi`."""
        sound = [
            {p for p, step in segment.replicas.items() if step.failure is None and not p.lost}
            for segment in self.overlapping(lo, hi)
            if segment.replicas
        ]
        return set.intersection(*sound) if sound else set()

    def unfinished(self) -> Iterator[S]:
        """Steps that together come after every pending use."""
        for segment in self.segments:
            for step in (*segment.replicas.values(), *segment.readers.values()):
                if step.state != RETIRED:
                    yield step

    def drop_spare(self, place: P) -> bool:
        """Forget the replicas at `place`, unless they are the only sound and finished ones.

        No pending step may be using them.
        """
        for segment in self.segments:
            mine = segment.replicas.get(place)
            if (mine is not None and mine.failure is None) and not any(
                other is not place and not other.lost and _is_sound(step)
                for other, step in segment.replicas.items()
            ):
                return False
        for segment in self.segments:
            mine = segment.replicas.get(place)
            if mine is not None and mine.failure is None:  # A failed step marks the spoil.
                del segment.replicas[place]
        self.coalesce(0, self.nbytes)
        return True
