"""Blocking calls for debug mode, which runs a kernel on copies between guards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import pyopencl as cl

from aiocl._driver import api, bare
from aiocl._driver.blocks import Bytes
from aiocl._driver.gil import check
from aiocl._driver.threads import wait_quietly

GUARD = 4096  # Bytes. No device needs a sub-buffer aligned to more.


def read(queue: api.Queue, memory: api.Memory, nbytes: int) -> Bytes:
    data = np.empty(nbytes, np.uint8)
    api.read(queue, memory, data, 0, None, True)
    return data


def write(queue: api.Queue, memory: api.Memory, data: Bytes) -> None:
    api.write(queue, memory, data, 0, None, True)


@contextlib.contextmanager
def copies(queue: api.Queue, padded: dict[int, Bytes]) -> Iterator[dict[int, api.Memory]]:
    """Put the arrays on the device, give what lies between their guards, and read them back.

    These are aiocl's only sub-buffers. NVIDIA takes them well if the parent is used first and
    released last.
    """
    parents: dict[int, api.Memory] = {}
    insides: dict[int, api.Memory] = {}
    try:
        for key, data in padded.items():
            parents[key] = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, data.size)
            write(queue, parents[key], data)
            insides[key] = parents[key].get_sub_region(GUARD, data.size - 2 * GUARD)
        yield insides
        for key, data in padded.items():
            api.read(queue, parents[key], data, 0, None, True)
    finally:
        for memory in (*insides.values(), *parents.values()):
            memory.release()


def run(queue: api.Queue, arguments: bare.Arguments, wait_after: float) -> None:
    event = bare.launch_with_event(queue, arguments)
    api.flush(queue)
    check("the kernel", wait_quietly(event, wait_after))
