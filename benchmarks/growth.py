"""Whether memory grows with history, and cost per Op with the amount of anything."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import gc
import time
import warnings
from collections.abc import Awaitable, Callable

import numpy as np
import psutil
import pyopencl as cl

import aiocl
from benchmarks.harness import SOURCE, Report, Row, main_device, race

ONE = (1,)

PerOp = Callable[[int], Awaitable[float]]


class Cases:
    """Each case puts `n` of something behind a gate, and then lets all of it finish."""

    def __init__(self, rt: aiocl.Runtime, program: aiocl.Program) -> None:
        self.rt, self.device, self.program = rt, rt.devices[0], program

    async def pending_ops(self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]) -> object:
        for _ in range(n):
            self.program.bump(self.device, ONE, None, x)
        return None

    async def waiting_tasks(self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]) -> object:
        tasks = [
            asyncio.ensure_future(self.program.bump(self.device, ONE, None, x)) for _ in range(n)
        ]
        await asyncio.sleep(0)
        return tasks

    async def live_buffers(self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]) -> object:
        buffers = [self.rt.zeros(64, "float32") for _ in range(n)]
        for buffer in buffers:
            self.program.bump(self.device, ONE, None, buffer, wait_for=gate)
        return buffers

    async def views_of_one_buffer(self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]) -> object:
        table = self.rt.zeros((n, 128), "float32")
        for row in np.random.default_rng(0).permutation(n):
            self.program.bump(self.device, ONE, None, table[row], wait_for=gate)
        return table.read()

    async def lent_host_arrays(self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]) -> object:
        arrays = [np.zeros(1, "float32") for _ in range(n)]
        for array in arrays:
            x.read(out=array)
            self.device.write(x, array)
        return arrays

    async def readers_of_one_buffer(self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]) -> object:
        reads = [x.read() for _ in range(n)]
        self.program.bump(self.device, ONE, None, x)
        return reads

    async def host_columns(self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]) -> object:
        table, y = np.zeros((4, n), "float32"), self.rt.zeros(4, "float32")
        self.program.bump(self.device, ONE, None, y, wait_for=gate)
        for column in table.T:
            y.read(out=column)
            self.device.write(y, column)
        return table

    async def row_writes_between_whole_reads(
        self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]
    ) -> object:
        table = self.rt.zeros((n, 128), "float32")
        for row in np.random.default_rng(0).permutation(n):
            self.device.fill(table[row], 1, wait_for=gate)
            self.program.saxpy(self.device, ONE, None, 1.0, table, x)
        return table

    async def concurrent_maps(self, n: int, x: aiocl.Buffer, gate: aiocl.Op[None]) -> object:
        async def job(device: aiocl.Device, item: int) -> None:
            await asyncio.sleep(0)

        return await asyncio.gather(*(self.rt.map(job, range(4)) for _ in range(n)))

    async def per_op(self, case: str, n: int) -> float:
        x, event = self.rt.zeros(1, "float32"), cl.UserEvent(self.device.context)
        gate = self.program.bump(self.device, ONE, None, x, wait_for=event)
        start = time.perf_counter()
        kept = await getattr(self, case)(n, x, gate)
        event.set_status(cl.command_execution_status.COMPLETE)
        await self.rt.finish()
        del kept
        return (time.perf_counter() - start) / n


async def memory_growth(rt: aiocl.Runtime, program: aiocl.Program) -> float:
    device, host = rt.devices[0], np.ones(64, "float32")
    x = rt.zeros(64, "float32")

    async def work(ops: int) -> int:
        for _ in range(ops // 100):
            y = rt.empty(64, "float32")
            device.write(y, host)
            for _ in range(98):
                program.saxpy(device, ONE, None, 1.0, x, y)
            await y.read()
        gc.collect()
        return int(psutil.Process().memory_info().rss)

    before = await work(50_000)
    return (await work(1_000_000) - before) / 1e6


async def victims(count: int) -> float:
    """Seconds for each Op, with ten held for each buffer, and room for half of the buffers."""
    order = np.random.default_rng(0).integers(count, size=10 * count).tolist()
    limits = {"memory_limit": count // 2 * 256, "max_pending": 200_000}
    async with aiocl.Runtime([main_device()], **limits) as rt:
        device, program = rt.devices[0], await rt.build(SOURCE)
        buffers = [rt.zeros(64, "float32") for _ in range(count)]
        await program.bump(device, ONE, None, buffers[0])
        event = cl.UserEvent(device.context)
        gate = program.bump(device, ONE, None, buffers[0], wait_for=event)
        start = time.perf_counter()
        for index in order:
            program.bump(device, ONE, None, buffers[index], wait_for=gate)
        event.set_status(cl.command_execution_status.COMPLETE)
        await rt.finish()
        return (time.perf_counter() - start) / len(order)


async def pieces(count: int) -> float:
    """Seconds for each piece, to read a large buffer of which every other row was written."""
    async with aiocl.Runtime([main_device()], memory_limit=count * 128) as rt:
        x = rt.zeros((2 * count, 64), "float32")
        await aiocl.gather(*(rt.devices[0].fill(x[2 * row], 1) for row in range(count)))
        start = time.perf_counter()
        await x.read()
        return (time.perf_counter() - start) / count


async def failures(count: int) -> float:
    """Seconds for each Op of a backlog that finds the device and the spill store full."""
    async with aiocl.Runtime([main_device()], memory_limit=count * 256, spill_limit=0) as rt:
        buffers = [rt.empty(64, "float32") for _ in range(2 * count)]
        start = time.perf_counter()
        for op in [rt.devices[0].fill(x, 1) for x in buffers]:
            with contextlib.suppress(aiocl.OutOfMemoryError):
                await op
        return (time.perf_counter() - start) / count


async def compare(report: Report, what: str, per_op: PerOp, n: int) -> None:
    sizes = {"usual": n // 10, "large": n}
    times = await race({key: functools.partial(per_op, size) for key, size in sizes.items()}, 3)
    detail = f"{times['large'] * 1e6:.1f} µs, {times['usual'] * 1e6:.1f} µs"
    name = f"cost each: {n:,} {what} ÷ a tenth"
    report(Row(name, times["large"] / times["usual"], "x", "<= 1.5", detail))


async def run(report: Report) -> None:
    async with aiocl.Runtime([main_device()], max_pending=200_000) as rt:
        program = await rt.build(SOURCE)
        growth = await memory_growth(rt, program)
        report(Row("memory growth over 1,000,000 finished Ops", growth, "MB", "< 5"))
        cases = Cases(rt, program)
        sizes = dict.fromkeys(
            [
                "waiting_tasks",
                "live_buffers",
                "views_of_one_buffer",
                "lent_host_arrays",
                "readers_of_one_buffer",
                "host_columns",
                "row_writes_between_whole_reads",
                "concurrent_maps",
            ],
            10_000,
        )
        for case, n in {"pending_ops": 100_000, **sizes}.items():
            await compare(report, case.replace("_", " "), functools.partial(cases.per_op, case), n)
    with warnings.catch_warnings(action="ignore", category=aiocl.PerformanceWarning):
        await compare(report, "buffers to evict", victims, 10_000)
        await compare(report, "pieces to read", pieces, 10_000)
        await compare(report, "Ops that find no room", failures, 3_000)
