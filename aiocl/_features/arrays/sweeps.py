"""How one launch goes through its operands, and how it is cut into pieces.

Each operand has an *origin*, which is the index of its first element in its storage, and a step for
each axis. The last operand with a storage is the output. A reduction has one more without: the
position of an element among those that are reduced, which `argmin` returns.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

FLAT, STRIDED = "aiocl_flat", "aiocl_strided"
WHOLE, FIRST, SECOND = "aiocl_whole", "aiocl_first", "aiocl_second"  # A reduction, or its stages.

GROUP = 256  # One local size for all lengths, since PoCL compiles anew for each.
MOST_AXES = 15
NARROW = 1 << 31  # Below this, indices have 32 bits, whose division is several times as fast.

# One for each operand. A reduction's fourth is not zero if it adds to the results of other pieces.
Origins = tuple[int, ...]


class Axis(NamedTuple):
    length: int
    steps: tuple[int, ...]  # In elements, for each operand.


Axes = tuple[Axis, ...]  # Outermost first.


class Format(NamedTuple):
    """Of the vectors that describe axes to a kernel. It is part of the program's text."""

    integer: str
    width: int

    def pack(self, numbers: list[int], last: int = 0) -> bytes:
        """The outermost axis comes first, and then the others from the inside out."""
        ordered = numbers[:1] + numbers[:0:-1] + [0] * (self.width - 1 - len(numbers))
        return struct.pack(f"={self.width}{'i' if self.integer == 'int' else 'q'}", *ordered, last)


def merged(axes: Iterable[Axis], leader: int) -> Axes:
    """As few axes as visit the same elements, in the order of one operand's memory."""
    found: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: -abs(axis.steps[leader])):
        if axis.length == 1:
            continue
        if found and found[-1].steps == tuple(step * axis.length for step in axis.steps):
            axis = Axis(found.pop().length * axis.length, axis.steps)
        found.append(axis)
    return tuple(found)


def format_for(what: str, kept: Axes, reduced: Axes = ()) -> Format:
    rank = max(len(kept), len(reduced))
    if rank > MOST_AXES:
        raise ValueError(
            f"{what}: the operands have {rank} axes that are not contiguous with their neighbours, "
            f"and the most is {MOST_AXES}. Loop over the first ones."
        )
    axes = kept + reduced
    reaches = map(
        sum, zip(*([abs(s) * axis.length for s in axis.steps] for axis in axes), strict=True)
    )
    is_narrow = max(size_of(kept), size_of(reduced), *reaches) < NARROW // 2
    return Format("int" if is_narrow else "long", 8 if rank < 8 else 16)


def size_of(axes: Axes) -> int:
    return math.prod(axis.length for axis in axes)


@dataclass(frozen=True)
class Sweep:
    """One result for each element of the `kept` axes."""

    format: Format
    itemsizes: tuple[int, ...]
    kept: Axes

    @cached_property
    def kernel(self) -> str:
        is_flat = all(set(axis.steps) == {1} for axis in self.kept)
        return FLAT if is_flat and len(self.kept) < 2 else STRIDED

    @cached_property
    def spans(self) -> list[tuple[int, int]]:
        """The bytes that enclose each operand, counted from its origin."""
        found = []
        for at, itemsize in enumerate(self.itemsizes):
            moves = [axis.steps[at] * (axis.length - 1) for axis in self._axes()]
            lo, hi = sum(min(move, 0) for move in moves), sum(max(move, 0) for move in moves)
            found.append((lo * itemsize, (hi + self._run(at)) * itemsize))
        return found

    @cached_property
    def leaves_gaps(self) -> bool:
        """In the span of the output."""
        (lo, hi), last = self.spans[-1], len(self.itemsizes) - 1
        return hi - lo > size_of(self.kept) * self._run(last) * self.itemsizes[-1]

    @cached_property
    def size_class(self) -> int:
        return size_of(self._axes()).bit_length()

    @cached_property
    def items(self) -> int:
        return size_of(self.kept)

    def call(self, group: int) -> tuple[int, list[bytes]]:
        """The global size, and the arguments that come after the origins."""
        values = (
            [] if self.kernel is FLAT else self._described(self.kept, range(len(self.itemsizes)))
        )
        return -(-self.items // group) * group, [*values, struct.pack("=q", self.items)]

    def pieces(
        self, origins: Origins, is_too_large: Callable[[Sweep], bool]
    ) -> Iterator[tuple[Sweep, Origins]]:
        """Halve it until each piece is small enough, or cannot be cut."""
        halves = self._halves() if is_too_large(self) else []
        for half, shifts in halves:
            moved = tuple(origin + shift for origin, shift in zip(origins, shifts, strict=True))
            yield from half.pieces(moved, is_too_large)
        if not halves:
            yield self, origins

    def _axes(self) -> Axes:
        return self.kept

    def _run(self, operand: int) -> int:
        """How many elements in a row it uses at each step."""
        return 1

    def _described(self, axes: Axes, operands: Iterable[int]) -> list[bytes]:
        lengths = self.format.pack([axis.length for axis in axes], len(axes))
        return [lengths, *(self.format.pack([axis.steps[at] for axis in axes]) for at in operands)]

    def _extent(self, axes: Axes) -> tuple[int, int]:
        """The most bytes that one of them covers in any operand, and its index."""
        return max(
            (
                (abs(step) * itemsize * (axis.length - 1), at)
                for at, axis in enumerate(axes)
                for step, itemsize in zip(axis.steps, self.itemsizes, strict=False)
            ),
            default=(0, 0),
        )

    def _halves(self) -> list[tuple[Sweep, Origins]]:
        extent, at = self._extent(self.kept)
        return (
            [(replace(self, kept=axes), shifts) for axes, shifts in _cut(self.kept, at)]
            if extent
            else []
        )


@dataclass(frozen=True)
class Reducing(Sweep):
    """Each result combines the elements of the `reduced` axes. The work on one is shared by `lanes`
    work-items in each of `splits` groups, and each group leaves its own value."""

    reduced: Axes
    stage: str
    lanes: int
    splits: int
    by_columns: bool  # Neighbouring work-items have neighbouring results.
    divisor: int  # Of a mean.

    @cached_property
    def kernel(self) -> str:
        return self.stage

    @cached_property
    def items(self) -> int:
        return size_of(self.kept) * self.lanes * self.splits

    def call(self, group: int) -> tuple[int, list[bytes]]:
        lanes, results = min(self.lanes, group), size_of(self.kept)
        numbers = results, size_of(self.reduced), lanes, self.splits, self.by_columns, self.divisor
        values = self._described(self.kept, (0, 1)) + self._described(self.reduced, (0, 2))
        groups = -(-results // (group // lanes)) * self.splits
        return groups * group, [*values, struct.pack("=8q", *numbers, 0, 0)]

    def _axes(self) -> Axes:
        return self.kept + self.reduced

    def _run(self, operand: int) -> int:
        return self.splits if operand else 1

    def _halves(self) -> list[tuple[Sweep, Origins]]:
        (kept, _), (extent, at) = self._extent(self.kept), self._extent(self.reduced)
        # A result that is final cannot be added to. Pieces that are far shorter than its elements
        # lie apart would gain nothing.
        if self.stage is not FIRST:
            return super()._halves() if 8 * kept > extent or self.items > NARROW // 2 else []
        if kept >= extent or self.items > NARROW // 2:
            return super()._halves()
        return [
            (replace(self, reduced=axes), (*shifts[:3], later))
            for later, (axes, shifts) in enumerate(_cut(self.reduced, at))
        ]


def _cut(axes: Axes, at: int) -> Iterator[tuple[Axes, Origins]]:
    length, steps = axes[at]
    for start, stop in ((0, length // 2), (length // 2, length)):
        shifts = [start * step for step in steps] + [0] * (4 - len(steps))
        yield (*axes[:at], Axis(stop - start, steps), *axes[at + 1 :]), tuple(shifts)
