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
from aiocl._features.placing.series import Series
from aiocl._features.placing.shares import Sharer, rows_of, step_of

# A band that is too large goes in pieces of this part of the room, so that some can be moved
# while another runs.
_PIECES_IN_ROOM = 8
_MOST_COMMANDS = 64  # For one device. Beyond that, each is a series of bands.
_USUAL_GROUP = 256
_FEWEST_GROUPS = 64  # Along the dimension that is cut.


class _Hopeless(Launch):
    __slots__ = ()

    def way_to_need_less(self) -> str:
        return (
            "It is not split, as even one work-group's rows and their halos do not fit. Use a "
            "smaller local size or halo, and split more of the inputs with Rows()"
        )


def cut(costs: Costs, split: Split, entries: Sequence[Entry]) -> list[Launch | Series]:
    """Under the lock. A launch that stays in one piece is an ordinary one."""
    launch, side = split.launch, split.group[split.dim]
    end, middle = launch.sizes[0][split.dim], rows_of(split) // 2
    least = split.uses(middle, middle + side)  # There the halos are whole.
    entries = [entry for entry in entries if launch.suits(entry, least)]
    if not entries:
        parts = launch.sizes, launch.uses, launch.values, launch.views
        return [_Hopeless(launch.name, launch.build, launch.entry, *parts)]  # Its Op will say why.
    if len(entries) > 1:
        costs.wake()
    cuts = Sharer(costs, split, entries).cuts() if len(entries) > 1 else [0, end]
    commands: list[Launch | Series] = []
    for entry, (lo, hi) in zip(entries, pairwise(cuts), strict=True):
        if lo == hi:
            continue
        most = _most_rows(split, entry, lo, hi)
        if split.seconds is not None:
            commands.append(Series(split, entry, range(lo, hi), most))
        elif most >= hi - lo == end:
            return [launch.with_sizes(entry, (launch.sizes[0], split.group, None))]
        else:
            step = most * -(-(hi - lo) // (most * _MOST_COMMANDS))
            for first, last in pairwise([*range(lo, min(hi, rows_of(split)), step), hi]):
                if step == most:
                    commands.append(Band(split, entry, first, last))
                else:
                    commands.append(Series(split, entry, range(first, last), most))
    return commands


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


def _most_rows(split: Split, entry: Entry, lo: int, hi: int) -> int:
    """For one band of the share `lo:hi`."""
    memory, side = entry.device.memory, split.group[split.dim]
    room = memory.limit - sum(end - start for _, start, end, _ in split.shared)

    def fits(rows: int) -> bool:
        """Rows that start at an odd byte may need a padded copy, and count twice."""
        total = 0
        for argument in split.by_rows:
            _, start, end, _ = argument.use(lo, hi)
            nbytes = min((rows + 2 * argument.halo) * argument.row_bytes, end - start)
            steps = (start - argument.lo,) if rows == hi - lo else (lo, rows, argument.halo)
            unit = 1 if rows == hi - lo else argument.row_bytes
            is_odd = math.gcd(argument.lo, unit * math.gcd(*steps)) % offsets.ALIGNMENT
            total += 2 * nbytes + offsets.ALIGNMENT if is_odd else nbytes
            if nbytes > memory.max_allocation - offsets.ALIGNMENT:
                return False
        return total <= room

    if not split.by_rows or fits(hi - lo):
        return hi - lo
    per_row = sum(argument.row_bytes for argument in split.by_rows)
    rows = max(room // _PIECES_IN_ROOM // per_row, side)
    # Each band brings its halos, so it should not be much narrower than they are.
    while rows < min(2 * max(a.halo for a in split.by_rows), hi - lo) and fits(2 * rows):
        rows *= 2
    while not fits(rows := max(rows - rows % step_of(split, rows), side)) and rows > side:
        rows //= 2
    return rows
