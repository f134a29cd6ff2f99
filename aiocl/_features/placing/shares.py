"""Which rows of a split launch each device gets.

1. The ideal shares follow the devices' speeds. A device is left out if another band would cost
   more than it saves.
2. A buffer remembers how its rows were last shared, so every kernel that uses it keeps to that.
3. The shares change at once if that clearly pays within one launch, moving the rows included.
   Otherwise they change when keeping them has cost twice what the move would.
4. A trial is a small band beside the shares, for one launch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from weakref import WeakKeyDictionary

from aiocl._commands.entry import Entry
from aiocl._core.node import WRITE
from aiocl._core.storage import Storage
from aiocl._features.placing import trials
from aiocl._features.placing.band import Split
from aiocl._features.placing.costs import HAND_OVER, Costs, holders_of
from aiocl._features.speed import LEAST_HELP

_CLEARLY, _NOTICEABLY = 1.25, 1.1
_PATIENCE = 8  # Launches in a row that must show a gain, so that noise moves nothing.
_LEAST_REGRET = 5e-3
_TRIAL = 1 / 16

Cuts = list[int]  # Where each device's band begins, and the last one ends.


@dataclass(slots=True)
class Sharing:
    """What the buffers of a split launch remember."""

    devices: list[int]
    rows: int
    cuts: Cuts
    launches: int = 0
    streak: int = 0
    regret: float = 0.0  # Seconds lost during that streak.


_sharings: WeakKeyDictionary[Storage, Sharing] = WeakKeyDictionary()


class Sharer:
    """One decision, under the lock."""

    def __init__(self, costs: Costs, split: Split, entries: Sequence[Entry]) -> None:
        self._costs = costs
        self._split = split
        self._entries = entries
        self._speeds = costs.speeds(split.launch, entries)
        work = split.launch.sizes[0]
        self._items, self._end = math.prod(work), work[split.dim]
        self._rows = rows_of(split)
        self._step = step_of(split, self._rows // 64)
        self._rates = [speed.seconds * self._items / self._end for speed in self._speeds]
        # Each further band is a launch, and each halo a trip through the host.
        self._overhead = HAND_OVER * (1 + 2 * sum(a.halo > 0 for a in split.by_rows))

    def cuts(self) -> Cuts:
        devices = [entry.device.index for entry in self._entries]
        shares = trials.who_shares(self._entries, self._speeds, self._items)
        for argument in self._split.by_rows:
            sharing = _sharings.get(argument.storage)
            if sharing is not None and sharing.devices == devices and sharing.rows == self._rows:
                self._review(sharing, shares)
                break
        else:
            ideal = self._ideal(shares)
            first = self._cheapest(ideal, shares) if self._is_measured(shares) else ideal
            sharing = Sharing(devices, self._rows, first)
        for argument in self._split.by_rows:
            _sharings[argument.storage] = sharing
        return self._with_trials(self._on_groups(sharing.cuts))

    def _is_measured(self, shares: list[bool]) -> bool:
        return all(s.is_measured for s, has in zip(self._speeds, shares, strict=True) if has)

    def _review(self, sharing: Sharing, shares: list[bool]) -> None:
        """Rule 3."""
        present = self._on_groups(sharing.cuts)
        shares = [has or lo < hi for has, (lo, hi) in zip(shares, pairwise(present), strict=True)]
        if not self._is_measured(shares):
            return
        ideal = self._ideal(shares)
        now, then = self._seconds(present), self._seconds(ideal)
        sharing.launches += 1
        sharing.streak = sharing.streak + 1 if now > _NOTICEABLY * then else 0
        sharing.regret = sharing.regret + now - then if sharing.streak else 0.0
        # Other work may take the rows away again and again, so look at that now and then.
        if now < _CLEARLY * then and sharing.launches % _PATIENCE:
            return
        best, staying = self._cheapest(ideal, shares), self._seconds(present, moving=True)
        if staying <= _CLEARLY * self._seconds(best, moving=True) + _LEAST_REGRET / _PATIENCE:
            move = self._seconds(ideal, moving=True) - then
            if sharing.streak < _PATIENCE or sharing.regret < max(2 * move, _LEAST_REGRET):
                return
            best = ideal
        sharing.cuts, sharing.streak, sharing.regret = best, 0, 0.0

    def _ideal(self, shares: list[bool]) -> Cuts:
        """Rule 1. With no measurement yet, nobody knows what a band would save."""
        overhead = self._overhead if self._is_measured(shares) else 0.0
        weights, total = [0.0] * len(shares), 0.0
        for rate, index in sorted((r, i) for i, r in enumerate(self._rates) if shares[i]):
            if total:
                without, together = self._end / total, self._end / (total + 1 / rate)
                if overhead and without < (1 + LEAST_HELP) * together + overhead:
                    break
            weights[index] = 1 / rate
            total += 1 / rate
        return self._cuts_for(weights)

    def _cheapest(self, ideal: Cuts, shares: list[bool]) -> Cuts:
        """For this one launch: the ideal shares, or some device alone."""
        count = len(shares)
        alone = [[0] * (i + 1) + [self._end] * (count - i) for i in range(count) if shares[i]]
        return min([ideal, *alone], key=lambda cuts: self._seconds(cuts, moving=True))

    def _seconds(self, cuts: Cuts, moving: bool = False) -> float:
        longest, bands = 0.0, 0
        for index, (lo, hi) in enumerate(pairwise(cuts)):
            if lo < hi:
                seconds = (hi - lo) * self._rates[index]
                if moving:
                    holders = holders_of(self._split.uses(lo, hi))
                    seconds += self._costs.fetch_time(holders, self._entries[index].device)
                longest, bands = max(longest, seconds), bands + 1
        return longest + (bands - 1) * self._overhead

    def _with_trials(self, cuts: Cuts) -> Cuts:
        """Rule 4."""
        rows = [hi - lo for lo, hi in pairwise(cuts)]
        if 0 not in rows:
            return cuts
        seconds, giver = self._seconds(cuts), rows.index(max(rows))
        side = self._split.group[self._split.dim]
        for index, speed in enumerate(self._speeds):
            if not rows[index]:
                speed.missed += seconds
                slower = self._rates[index] / self._rates[giver]
                count = max(int(self._rows * min(_TRIAL, 0.5 / slower)) // side, 1) * side
                time = count * self._rates[index] + self._overhead
                due = trials.is_due(speed, self._speeds[giver], time, slower <= trials.CHEAP)
                if due and rows[giver] - count > self._end - self._rows:
                    rows[giver] -= count
                    rows[index], speed.missed = count, 0.0
        return self._on_groups([0, *accumulate(rows)])

    def _cuts_for(self, weights: list[float]) -> Cuts:
        total, step = sum(weights), self._step
        ends = (round(self._rows * part / total / step) * step for part in accumulate(weights))
        lasts = [not any(weights[index + 1 :]) for index in range(len(weights))]
        cuts = [self._end if last else end for end, last in zip(ends, lasts, strict=True)]
        return self._on_groups([0, *cuts])

    def _on_groups(self, cuts: Cuts) -> Cuts:
        """The work-items beyond the last row go with that."""
        side = self._split.group[self._split.dim]
        return [self._end if cut >= self._rows else cut - cut % side for cut in cuts]


def rows_of(split: Split) -> int:
    """How many work-items along its dimension have rows to write."""
    rows = split.launch.sizes[0][split.dim]
    for argument in split.by_rows:
        if argument.mode & WRITE:
            rows = min(rows, argument.rows)
    return rows


def step_of(split: Split, most: int) -> int:
    """Whole work-groups, and if that is at most `most` rows, also a power of two. Kernels with
    other groups can then keep the same cuts, and the bands start at aligned bytes."""
    side = split.group[split.dim]
    step = math.lcm(side, 1 << max(min(most, 1024).bit_length() - 1, 0))
    return step if step <= most else side
