"""The pending reads of a buffer or of host memory, which a write must come after.

A write takes over the reads that lie within it, since whatever follows it follows them. The others
stay, so many writes could each get an edge from many reads. Hence:

1. Many reads of one range that stay are replaced by one join.
2. So are the reads of many ranges, if one write overlaps them all. The join stands over all those
   ranges, so a later write there may wait for a read that it does not overlap.
"""

from __future__ import annotations

import functools

from aiocl._plan import node as nodes
from aiocl._plan.intervals import Intervals, Span
from aiocl._plan.node import Join, Node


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
    if len(staying) > nodes.FEW:
        after.append(_replace(readers, staying, join))
        return
    for span in staying:
        if len(readers.groups[span]) > nodes.FEW:
            _replace(readers, [span], join)
        after += readers.groups[span]


def _replace(readers: Intervals[Node], spans: list[Span], join: Join) -> Node:
    lo, hi = min(span[0] for span in spans), max(span[1] for span in spans)
    node = join([reader for span in spans for reader in readers.pop(*span)], [])
    node.cleanup = functools.partial(readers.discard, lo, hi)
    readers.add(lo, hi, node)
    return node
