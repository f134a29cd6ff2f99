"""The shape of the blocks, and where each one is.

A block is halved, along the axis where that costs least for the bytes that it saves, until it fits.
What it costs is the share of halos in what is moved, and short runs of neighbouring elements.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aiocl._driver.datasets import Box

Ints = tuple[int, ...]

_USUAL = 96 << 20  # Bytes of input. A larger block gains little, and takes the host's memory.
_LARGEST = 512 << 20  # Even to keep the halos' share small.
_SMALL_SHARE = 1.15  # Of a block with its halo, to the block alone.
_FAIR_SHARE = 2.0
_WISH = 4  # One in so many of the blocks that are asked for is worth a fair share.
_SEEK = 2048  # The start of a run takes about as long as this many bytes.


@dataclass(frozen=True)
class Grid:
    shape: Ints
    halo: Ints
    itemsize: int  # Of all the inputs together.
    grains: Sequence[Ints]  # Blocks should be multiples of the first of these that fits.
    order: Ints  # The axes, from the one whose neighbours lie closest.
    fixed: tuple[int | None, ...]  # The sides that the caller has chosen.

    def fixing(self, block: Ints) -> Ints:
        return tuple(own or side for own, side in zip(self.fixed, block, strict=True))

    def nbytes(self, block: Ints) -> int:
        """Of the largest such block, with its halo."""
        sides = zip(block, self.halo, self.shape, strict=True)
        return self.itemsize * math.prod(min(side + 2 * halo, whole) for side, halo, whole in sides)

    def share(self, block: Ints) -> float:
        return self.nbytes(block) / (self.itemsize * math.prod(block))

    def count(self, block: Ints) -> int:
        return math.prod(-(-whole // side) for side, whole in zip(block, self.shape, strict=True))

    def block_within(self, room: float, fewest: int = 1) -> Ints:
        """The least block of all, if none has so few bytes. There should be `fewest` blocks."""
        block, ones = self.fixing(self.shape), (1,) * len(self.shape)
        clipped = (self.fixing(tuple(map(min, grain, self.shape))) for grain in self.grains)
        grain = next((each for each in clipped if self.nbytes(each) <= min(room, _LARGEST)), ones)
        while halves := self._halves(block, grain):
            half = min(halves, key=functools.partial(self._price, block))
            nbytes = self.nbytes(block)
            if nbytes > _LARGEST or _WISH * self.count(block) < fewest:
                most = _FAIR_SHARE
            else:
                most = _SMALL_SHARE if nbytes > _USUAL or self.count(block) < fewest else 0
            if nbytes <= room and self.share(half) > most:
                break
            block = half
        return block

    def is_fair(self, block: Ints, room: float) -> bool:
        return self.nbytes(block) <= room and self.share(block) <= _FAIR_SHARE

    def _halves(self, block: Ints, grain: Ints) -> list[Ints]:
        return [
            (*block[:at], -(-block[at] // (2 * grain[at])) * grain[at], *block[at + 1 :])
            for at in reversed(self.order)
            if block[at] > grain[at] and self.fixed[at] is None
        ]

    def _price(self, block: Ints, half: Ints) -> float:
        saved = math.log(self.nbytes(block) / self.nbytes(half))
        return math.log(self._cost(half) / self._cost(block)) / max(saved, 1e-9)

    def _cost(self, block: Ints) -> float:
        run = self.itemsize
        for at in self.order:
            run *= block[at]
            if block[at] < self.shape[at]:
                break
        return self.share(block) * (1 + _SEEK / run)

    def with_halo(self, box: Box) -> tuple[Box, Box]:
        """And where `box` lies in that."""
        outer = tuple(
            slice(max(part.start - halo, 0), min(part.stop + halo, whole))
            for part, halo, whole in zip(box, self.halo, self.shape, strict=True)
        )
        inner = (
            slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
        )
        return outer, tuple(inner)


class Boxes:
    """The blocks of one shape that cover a grid, less a corner that is done already."""

    def __init__(self, grid: Grid, block: Ints, corner: Ints | None = None) -> None:
        self._grid = grid
        self._block = block
        self._corner = corner

    def __iter__(self) -> Iterator[Box]:
        for box in self._tiles(self._grid.shape):
            yield from self._outside_the_corner(box)

    def __len__(self) -> int:
        touched = self._tiles(self._corner) if self._corner is not None else ()
        more = sum(len(self._outside_the_corner(box)) - 1 for box in touched)
        return self._grid.count(self._block) + more

    def _tiles(self, within: Ints) -> Iterator[Box]:
        sides = list(zip(self._block, self._grid.shape, within, strict=True))
        for starts in itertools.product(*(range(0, end, side) for side, _, end in sides)):
            pairs = zip(starts, sides, strict=True)
            yield tuple(slice(at, min(at + side, whole)) for at, (side, whole, _) in pairs)

    def _outside_the_corner(self, box: Box) -> list[Box]:
        corner = self._corner
        if corner is None or any(part.start >= end for part, end in zip(box, corner, strict=True)):
            return [box]
        found = []
        for at, (part, end) in enumerate(zip(box, corner, strict=True)):
            if part.stop > end:
                found.append((*box[:at], slice(end, part.stop), *box[at + 1 :]))
                box = (*box[:at], slice(part.start, end), *box[at + 1 :])
        return found
