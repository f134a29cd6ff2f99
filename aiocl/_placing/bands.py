"""Cutting a split launch into commands that fit their devices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import pairwise

from aiocl._driver import offsets
from aiocl._exec.bands import Band, RowsUsed, Split
from aiocl._exec.compute import Launch, Size
from aiocl._exec.kernels import Entry
from aiocl._placing.costs import Costs
from aiocl._placing.shares import Sharer, rows_of, step_of

# A band that is too large goes in pieces of this part of the room, so that some can be moved
# while another runs.
_PIECES_IN_ROOM = 8
_USUAL_GROUP = 256
_FEWEST_GROUPS = 64  # Along the dimension that is cut.


def cut(costs: Costs, split: Split, entries: Sequence[Entry]) -> list[Launch]:
    """Under the lock. A launch that stays in one piece is an ordinary one."""
    launch, side = split.launch, split.group[split.dim]
    end = launch.sizes[0][split.dim]
    # Rows that start at an odd byte may need copies, which take as much room again.
    twice = [*launch.uses, *launch.uses]
    roomy = all(launch.suits(entry, twice) for entry in entries)
    if not roomy:
        least = split.uses(0, side)
        entries = [e for e in entries if launch.suits(e, least)] or entries[:1]
    if len(entries) > 1:
        costs.wake()
    cuts = Sharer(costs, split, entries).cuts() if len(entries) > 1 else [0, end]
    pieces = [
        (entry, first, last)
        for entry, (lo, hi) in zip(entries, pairwise(cuts), strict=True)
        if lo < hi
        for first, last in pairwise((lo, hi) if roomy else _pieces(split, entry, lo, hi))
    ]
    if len(pieces) == 1:
        return [launch.on(pieces[0][0], None)]
    return [Band(split, entry, first, last) for entry, first, last in pieces]


def group_for(work: Size, dim: int, by_rows: list[RowsUsed], entries: Sequence[Entry]) -> Size:
    """A driver would pick a local size for each band, and some compile anew for each."""
    room = min(entry.device.memory.limit for entry in entries) // _PIECES_IN_ROOM
    rows = min(work[dim] // _FEWEST_GROUPS, room // max(sum(a.row_bytes for a in by_rows), 1))
    items = min(_USUAL_GROUP, *(entry.limits.group_size for entry in entries))
    return _largest_group(work, dim, max(min(rows, items), 1), items)


@functools.lru_cache(maxsize=256)
def _largest_group(work: Size, dim: int, rows: int, items: int) -> Size:
    group: list[int] = []
    for axis, size in enumerate(work):
        most = min(items // math.prod(group), rows if axis == dim else items)
        most = min(most, 32) if axis == 2 else most  # GPUs allow far less along that.
        sides = [side for side in range(1, most + 1) if size % side == 0]
        group.append(max(sides, key=lambda side: (side % 32 == 0, side)))
    return tuple(group)


def _pieces(split: Split, entry: Entry, lo: int, hi: int) -> list[int]:
    memory = entry.device.memory
    room = memory.limit - sum(end - start for _, start, end, _ in split.shared)
    per_row = halos = 0
    most, largest = hi - lo, memory.max_allocation - offsets.ALIGNMENT  # A copy may be padded.
    for argument in split.by_rows:
        per_row += argument.row_bytes
        halos += 2 * min(argument.halo, argument.rows) * argument.row_bytes
        most = min(most, largest // argument.row_bytes - 2 * argument.halo)
    if not per_row or room <= 0 or (most == hi - lo and 2 * (per_row * most + halos) <= room):
        return [lo, hi]
    if not split.launch.suits(entry, split.uses(lo, lo + split.group[split.dim])):
        return [lo, hi]  # No piece would fit either, and one error will do.
    most = min(most, (room - 2 * halos) // _PIECES_IN_ROOM // per_row)
    step = step_of(split, most)
    return [*range(lo, min(hi, rows_of(split)), max(most - most % step, step)), hi]
