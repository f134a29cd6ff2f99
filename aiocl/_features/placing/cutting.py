"""Cutting a split launch into commands that fit their devices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import pairwise

from aiocl._build import offsets
from aiocl._commands.entry import Entry
from aiocl._commands.launch import Launch, Size
from aiocl._features.placing.band import Band, RowsUsed, Split
from aiocl._features.placing.costs import Costs
from aiocl._features.placing.shares import Sharer, rows_of, step_of

# A band that is too large goes in pieces of this part of the room, so that some can be moved
# while another runs.
_PIECES_IN_ROOM = 8
_USUAL_GROUP = 256
_FEWEST_GROUPS = 64  # Along the dimension that is cut.


def cut(costs: Costs, split: Split, entries: Sequence[Entry]) -> list[Launch]:
    """Under the lock. A launch that stays in one piece is an ordinary one."""
    launch, side = split.launch, split.group[split.dim]
    end = launch.sizes[0][split.dim]
    least = split.uses(0, side)
    entries = [entry for entry in entries if launch.suits(entry, least)]
    if not entries:
        return [launch]  # Its Op will say why.
    if len(entries) > 1:
        costs.wake()
    cuts = Sharer(costs, split, entries).cuts() if len(entries) > 1 else [0, end]
    pieces = [
        (entry, first, last)
        for entry, (lo, hi) in zip(entries, pairwise(cuts), strict=True)
        if lo < hi
        for first, last in pairwise(_pieces(split, entry, lo, hi))
    ]
    if len(pieces) == 1:
        return [launch.with_sizes(pieces[0][0], (launch.sizes[0], split.group, None))]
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
    """Rows that start at an odd byte may need a padded copy, so all of them count twice."""
    memory = entry.device.memory
    room = memory.limit - sum(end - start for _, start, end, _ in split.shared)
    per_row, most, largest = 0, hi - lo, memory.max_allocation - offsets.ALIGNMENT
    for argument in split.by_rows:
        per_row += argument.row_bytes
        halos = 2 * min(argument.halo, argument.rows)
        room -= 2 * halos * argument.row_bytes + offsets.ALIGNMENT
        most = min(most, largest // argument.row_bytes - halos)
    if not per_row or (most == hi - lo and 2 * per_row * most <= room):
        return [lo, hi]
    most = min(most, room // _PIECES_IN_ROOM // per_row)
    step = step_of(split, most)
    return [*range(lo, min(hi, rows_of(split)), max(most - most % step, step)), hi]
