"""The longest that the loop is kept from running, beside a 400 ms kernel."""

from __future__ import annotations

import asyncio
import gc
import statistics
import time
from collections.abc import Awaitable, Callable

import numpy as np

import aiocl
from benchmarks.harness import SOURCE, Raw, Report, Row, is_gpu, main_device

BIG = 128 << 20  # Floats: 512 MiB.
ROUNDS = 3


async def worst_stall(work: Callable[[], Awaitable[None]]) -> float:
    """How late a 1 ms heartbeat comes, at worst."""
    gc.collect()
    task = asyncio.ensure_future(work())
    worst = 0.0
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        worst = max(worst, time.perf_counter() - start - 0.001)
    await task
    return worst


async def run(report: Report) -> None:
    spins = Raw(main_device()).spins_for(0.4)
    async with aiocl.Runtime([main_device()]) as rt:
        device, program = rt.devices[0], await rt.build(SOURCE)
        x, y = rt.zeros(1, "float32"), rt.zeros(1, "float32")
        host = np.ones(BIG, "float32")
        program.spin(device, (1,), None, x, 1)
        await program.bump(device, (1,), None, y)
        doomed: list[aiocl.Buffer] = []

        async def build() -> None:
            await rt.build(f"kernel void k(global long *x) {{ x[0] = {time.time_ns()}; }}")

        async def copy() -> None:
            big = rt.empty(BIG, "float32")
            device.write(big, host)
            await big.read(out=host)

        async def release() -> None:
            doomed.pop().release()
            await asyncio.sleep(0.6)

        async def launches() -> None:
            # The caller's own loop is not the runtime's stall, so it yields now and then.
            for _ in range(100):
                for _ in range(50):
                    program.bump(device, (1,), None, y)
                await asyncio.sleep(0)

        cases = {
            "a build": build,
            "a 512 MiB copy": copy,
            "a release": release,
            "5,000 queued launches": launches,
        }
        for name, case in cases.items():

            async def beside_a_kernel(case: Callable[[], Awaitable[None]] = case) -> None:
                program.spin(device, (1,), None, x, spins)
                await case()
                await rt.finish()

            stalls = []
            for _ in range(ROUNDS):
                if case is release:
                    # With no room in the pool, the memory really goes back to the driver.
                    device._state.memory.pool.cap = 0
                    doomed.append(rt.empty(BIG, "float32"))
                    await device.fill(doomed[0], 1.0)
                stalls.append(await worst_stall(beside_a_kernel) * 1e3)
            target = "<= 10" if is_gpu(device.cl) else "<= 40"
            detail = f"worst of {ROUNDS} rounds; median {statistics.median(stalls):.1f} ms"
            report(Row(f"worst loop stall during {name}", max(stalls), "ms", target, detail))
