"""Filling any range of a buffer.

NVIDIA's fill hangs or loses the device once its range reaches 2**31, and every driver's refuses an
offset that is no multiple of the pattern. Such a range gets a small seed from the host, which
copies then double until the range is full.
"""

from __future__ import annotations

import numpy as np

from aiocl._driver import api, gil
from aiocl._driver.blocks import Bytes

REACH = 1 << 31  # The driver's fill must end before this byte.

_SEED = 4096  # A multiple of every pattern's size.


def widened(byte: bytes, lo: int, hi: int) -> bytes:
    """Drivers fill word by word much faster."""
    ends = lo | hi | 8
    return byte * (ends & -ends)


def seed_of(pattern: bytes, nbytes: int) -> Bytes:
    return np.frombuffer(pattern * (min(nbytes, _SEED) // len(pattern)), np.uint8)


def grow(
    queue: api.Queue, memory: api.Memory, seed: Bytes, lo: int, hi: int, events: list[api.Event]
) -> None:
    """The caller keeps `seed` until the `events` are over. It has them even after an error."""
    events.append(gil.write(queue, memory, seed, lo))
    end = lo + seed.size
    while end < hi:
        size = min(end - lo, hi - end)
        events.append(api.copy(queue, memory, memory, size, lo, end))
        end += size
