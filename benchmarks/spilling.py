"""Three sweeps of a kernel over twice as much data as the device may hold."""

from __future__ import annotations

import statistics
import warnings

import numpy as np
import pyopencl as cl

import aiocl
from benchmarks.harness import SOURCE, Raw, Report, Row, is_gpu, main_device, race

COUNT, SWEEPS = 64, 3
LENGTH = 8 << 20  # Of float32: 32 MiB.
LIMIT = GIB = 1 << 30


class ByHand:
    """Swaps ordinary arrays through the same 1 GiB, as well as foresight allows: 29 stay on the
    device for good, and the rest take turns in three buffers, each with a queue of its own."""

    def __init__(self, device: cl.Device) -> None:
        self._raw = raw = Raw(device)
        self._staying = [raw.buffer(4 * LENGTH) for _ in range(LIMIT // (4 * LENGTH) - 3)]
        self._turns = [(raw.new_queue(), raw.buffer(4 * LENGTH)) for _ in range(3)]
        self.arrays = [np.zeros(LENGTH, "float32") for _ in range(COUNT - len(self._staying))]

    async def sweep(self) -> None:
        raw = self._raw
        for _ in range(SWEEPS):
            for buffer in self._staying:
                raw.bump(raw.queue, (LENGTH,), None, buffer)
            raw.queue.flush()
            events = []  # Dropping a copy's event would wait for it.
            for index, array in enumerate(self.arrays):
                queue, buffer = self._turns[index % 3]
                events.append(cl.enqueue_copy(queue, buffer, array, is_blocking=False))
                raw.bump(queue, (LENGTH,), None, buffer)
                events.append(cl.enqueue_copy(queue, array, buffer, is_blocking=False))
                queue.flush()
            for queue, _ in self._turns:
                queue.finish()
        raw.queue.finish()


async def run(report: Report) -> None:
    warnings.simplefilter("ignore", aiocl.PerformanceWarning)
    hardware = main_device()
    by_hand, uploads = ByHand(hardware), []
    async with aiocl.Runtime([hardware], memory_limit=LIMIT) as rt:
        device, bump = rt.devices[0], (await rt.build(SOURCE)).bump
        buffers = [rt.array(np.zeros(LENGTH, "float32")) for _ in range(COUNT)]

        async def sweep() -> None:
            before = rt.stats().devices[0].bytes_in
            for x in buffers * SWEEPS:
                bump(device, x.shape, None, x)
            await rt.finish()
            uploads.append((rt.stats().devices[0].bytes_in - before) / GIB)

        times = await race({"aiocl": sweep, "by hand": by_hand.sweep}, rounds=5)
        for x in buffers:
            np.testing.assert_array_equal(await x.read() == by_hand.arrays[0], True)
    detail = f"{statistics.median(uploads[1:]):.2f} once warm; 6 by last use alone"
    report(Row("three sweeps over 2 GiB in 1 GiB: uploads", uploads[0], "GiB", "<= 4.6", detail))
    detail = f"aiocl {times['aiocl'] * 1e3:,.0f} ms, by hand {times['by hand'] * 1e3:,.0f} ms"
    speed, target = times["by hand"] / times["aiocl"], ">= 4" if is_gpu(hardware) else ""
    report(Row("their speed, once warm ÷ swapping by hand", speed, "x", target, detail))
