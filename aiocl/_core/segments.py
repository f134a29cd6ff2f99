"""A range of a buffer whose bytes have the same replicas, and runs of such ranges to fetch."""

from __future__ import annotations

from typing import Any, Protocol, Self

from aiocl._core.node import RETIRED, Node, is_sound


class Place(Protocol):
    """A device, or a source on the host."""

    @property
    def lost(self) -> bool: ...

    @property
    def is_host(self) -> bool: ...


class Processor(Place, Protocol):
    """All that the core knows of a device."""

    name: str
    index: int
    tick: float


class Segment:
    __slots__ = ("hi", "lo", "replicas")

    def __init__(self, lo: int, hi: int, replicas: dict[Any, Node]) -> None:
        self.lo = lo
        self.hi = hi
        self.replicas = replicas

    def clone(self) -> Self:
        return type(self)(self.lo, self.hi, self.replicas.copy())

    def matches(self, other: Self) -> bool:
        if len(self.replicas) != len(other.replicas):
            return False
        for place, node in self.replicas.items():
            theirs = other.replicas.get(place)
            if node is not theirs and not (theirs and is_sound(node) and is_sound(theirs)):
                return False
        return True

    def can_be_brought_to(self, place: object) -> bool:
        """Whether `place` lacks a good replica, and another place has one."""
        here = self.replicas.get(place)
        if not self.replicas or (here is not None and here.failure is None):
            return False
        return self.replicas[self.best_place()].failure is None

    def can_do_without(self, *places: object) -> bool:
        """Whether `places` have no good replica, or another place has a finished one."""
        replicas = self.replicas.items()
        return not any(p in places and node.failure is None for p, node in replicas) or any(
            p not in places and not p.lost and is_sound(node) for p, node in replicas
        )

    def source_at(self, place: object) -> Node:
        """Rules 2 and 4 of `coherence.py`, once the data has been brought there if it can be."""
        here = self.replicas.get(place)
        if here is not None and here.failure is None:
            return here
        best = self.replicas[self.best_place()]
        return best if here is None or best.failure is not None else here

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


def runs_of(segments: list[Segment]) -> list[Run]:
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


def one_run(segments: list[Segment]) -> list[Run]:
    """From a place that has all of them, if there is one."""
    for place in segments[0].replicas:
        if not place.lost and all(
            place in segment.replicas and is_sound(segment.replicas[place]) for segment in segments
        ):
            run = Run(place, segments[0])
            run.hi = segments[-1].hi
            return [run]
    return []
