"""A long kernel as a sliced launch: what that costs, and how soon others and Ctrl-C get through."""

from __future__ import annotations

import asyncio
import signal
import statistics
import time

import numpy as np

import aiocl
from benchmarks.harness import SOURCE, Report, Row, is_gpu, main_device, race
from benchmarks.placing import in_ms

SLICE = 0.05
GROUP = (256,)


def items() -> int:
    return 1 << (28 if is_gpu(main_device()) else 20)


async def beside(report: Report) -> int:
    """Returns the argument that makes the kernel long."""
    gpu, size = is_gpu(main_device()), (items(),)
    async with aiocl.Runtime([main_device()]) as rt:
        device, program, x = rt.devices[0], await rt.build(SOURCE), rt.zeros(size, "float32")
        trial = await race({"": lambda: program.spin(device, size, GROUP, x, 1000)}, 2)
        n = int(1000 * 0.5 / trial[""])
        trial = await race({"": lambda: program.spin(device, size, GROUP, x, n)}, 1)
        n, sliced = int(n * (5 if gpu else 2) / trial[""]), program.spin.sliced(SLICE)
        ways = {
            "sliced": lambda: sliced(device, size, GROUP, x, n),
            "whole": lambda: program.spin(device, size, GROUP, x, n),
        }
        times = await race(ways, 1 if gpu else 3)
        ratio = times["sliced"] / times["whole"]
        report(Row("a long kernel: sliced / whole", ratio, "x", "<= 1.05" * gpu, in_ms(times)))

        op, waits, rng = ways["sliced"](), [], np.random.default_rng(0)
        while not op.done():
            start, small = time.perf_counter(), rt.array(np.ones(1024, "float32"))
            program.bump(device, (1024,), GROUP, small)
            await small.read()
            waits.append(time.perf_counter() - start)
            await asyncio.sleep(rng.uniform(0, SLICE))
        p99, detail = np.percentile(waits, 99), f"median {1e3 * np.median(waits):.0f} ms"
        report(Row("beside it, p99 of a small request", p99 / SLICE, "slices", "<= 3", detail))
    return n


def time_to_leave(n: int, after: float) -> float:
    pressed = []

    def press() -> None:
        pressed.append(time.perf_counter())
        signal.raise_signal(signal.SIGINT)

    async def work() -> None:
        try:
            async with aiocl.Runtime([main_device()]) as rt:
                spin, x = (await rt.build(SOURCE)).spin.sliced(SLICE), rt.zeros(items(), "float32")
                asyncio.get_running_loop().call_later(after, press)
                await spin(rt.devices[0], x.shape, GROUP, x, n)
                await asyncio.sleep(after + 1)
        finally:
            pressed.append(time.perf_counter())

    try:
        asyncio.run(work())
    except KeyboardInterrupt:
        return pressed[1] - pressed[0]
    raise RuntimeError("Ctrl-C had no effect.")


def run(report: Report) -> None:
    n = asyncio.run(beside(report))
    busy, idle = (
        statistics.median(time_to_leave(each, after) for after in (0.8, 0.82, 0.84))
        for each in (n, 1)
    )
    name, detail = "from Ctrl-C until the runtime is closed", in_ms({"busy": busy, "idle": idle})
    report(Row(name, busy / SLICE, "slices", "<= 3", detail))
    report(Row("  less the time to close an idle one", (busy - idle) / SLICE, "slices", "<= 3"))
