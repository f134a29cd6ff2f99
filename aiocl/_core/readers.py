"""The pending reads of a buffer or of host memory, which a write must come after.

A write takes over the reads that lie within it, since whatever follows it follows them. The others
stay, so many writes could each get an edge from many reads. Hence:

1. Many reads of one range that stay are replaced by one join.
2. If a write overlaps many ranges that stay, what sticks out on either side is cut into ranges
   that do not overlap, each with one join for the reads that reach it.
"""

from __future__ import annotations

import functools
from itertools import pairwise

from aiocl._core import node as nodes
from aiocl._core.intervals import Intervals, Span
from aiocl._core.node import Join, Node


def order_write(
    readers: Intervals[Node], lo: int, hi: int, after: list[Node], join: Join, dense: bool = True
) -> None:
    """Add what a write must wait for to `after`. Unless it is `dense`, it leaves gaps."""
    staying: list[Span] = []
    for span in readers.overlapping(lo, hi):
        if dense and lo <= span[0] and span[1] <= hi:
            after += readers.pop(*span)
        else:
            staying.append(span)
    if len(staying) <= nodes.FEW:
        for span in staying:
            if len(readers.groups[span]) > nodes.FEW:
                _put(readers, span[0], span[1], join(list(readers.pop(*span)), []))
            after += readers.groups[span]
        return
    everyone: list[Node] = []
    left: dict[int, list[Node]] = {}
    right: dict[int, list[Node]] = {}
    for start, end in staying:
        group = readers.pop(start, end)
        everyone += group
        if start < lo:
            left.setdefault(start, []).extend(group)
        if hi < end:
            right.setdefault(end, []).extend(group)
    _make_steps(readers, left, [*sorted(left), lo], join)
    _make_steps(readers, right, [*sorted(right, reverse=True), hi], join)
    after += everyone
    if not dense:
        _put(readers, lo, hi, join(everyone, []))


def _make_steps(
    readers: Intervals[Node], reaching: dict[int, list[Node]], edges: list[int], join: Join
) -> None:
    """`edges` go from the outside in, so each step has the readers of the one before it too."""
    outer: list[Node] = []
    for here, there in pairwise(edges):
        outer = [join(reaching[here] + outer, [])]
        _put(readers, min(here, there), max(here, there), outer[0])


def _put(readers: Intervals[Node], lo: int, hi: int, join: Node) -> None:
    join.cleanup = functools.partial(readers.discard, lo, hi)
    readers.add(lo, hi, join)
