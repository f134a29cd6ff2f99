"""Functions of blocks, and arrays that tell how they are used."""

import threading

import numpy as np


def noise(shape, dtype="int32", seed=0):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def smear(x, reach):
    """Lopsided, so a block that is misplaced or cut short shows. For Buffers and NumPy's arrays."""
    for axis, by in enumerate(reach):
        y = x * 2
        if by:
            lead = (slice(None),) * axis
            y[(*lead, slice(by, None))] += x[(*lead, slice(None, -by))]
            y[(*lead, slice(None, -by))] -= x[(*lead, slice(by, None))] * 3
        x = y
    return x


def smearing(*reach):
    return lambda device, x: smear(x, reach)


def plus_one(device, x):
    return x + 1


class Spy:
    """A dataset that lists the boxes and threads of its reads and writes."""

    def __init__(self, array, chunks=None, during_write=lambda box: None):
        self.array, self.shape, self.dtype, self.chunks = array, array.shape, array.dtype, chunks
        self.reads, self.writes, self.threads = [], [], set()
        self._during_write = during_write

    def __getitem__(self, box):
        self.reads.append(box)
        self.threads.add(threading.get_ident())
        return self.array[box].copy()

    def __setitem__(self, box, values):
        self.threads.add(threading.get_ident())
        self._during_write(box)
        self.array[box] = values
        self.writes.append(box)

    @property
    def share_read(self):
        return sum(self.array[box].size for box in self.reads) / self.array.size
