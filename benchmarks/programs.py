"""Whole programs, written as the manual teaches, beside the same work in plain pyopencl."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np
import pyopencl as cl

import aiocl
from benchmarks.harness import SOURCE, Contestant, Raw, Report, Row, is_gpu, main_device, race

MORE = """
kernel void with_local(global const float *x, global float *y, local float *t) {
    size_t i = get_local_id(0);
    t[i] = x[i];
    y[i] += t[i];
}
kernel void with_vector(global const float *x, global float *y, float4 v) {
    y[get_global_id(0)] += v.x * x[get_global_id(0)];
}
kernel void laplace(global const float *p, global float *q, int n) {
    int i = get_global_id(0);
    q[i] = 4 * p[i] - (i > 0 ? p[i - 1] : 0) - (i < n - 1 ? p[i + 1] : 0);
}
kernel void products(global const float *a, global const float *b, global float *parts,
                     local float *t) {
    t[get_local_id(0)] = a[get_global_id(0)] * b[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0)) return;
    float sum = 0;
    for (int i = 0; i < get_local_size(0); i++) sum += t[i];
    parts[get_group_id(0)] = sum;
}
kernel void total(global const float *parts, global float *out, int n) {
    float sum = 0;
    for (int i = 0; i < n; i++) sum += parts[i];
    *out = sum;
}
kernel void descend(global float *x, global float *r, global const float *p, global const float *q,
                    global const float *rr, global const float *pq) {
    int i = get_global_id(0);
    float step = *rr / (*pq + 1e-30f);
    x[i] += step * p[i];
    r[i] -= step * q[i];
}
kernel void turn(global float *p, global const float *r, global const float *now,
                 global const float *before) {
    int i = get_global_id(0);
    p[i] = r[i] + *now / (*before + 1e-30f) * p[i];
}
"""
SCALARS = {
    "laplace": [None, None, np.int32],
    "products": [None] * 4,
    "total": [None, None, np.int32],
    "descend": [None] * 6,
    "turn": [None] * 4,
}
ONE, GROUP = (1,), (64,)


def in_python(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def in_numpy(seconds: float) -> None:
    values, end = np.ones(1 << 18), time.perf_counter() + seconds
    while time.perf_counter() < end:
        np.sin(values)


HOSTS = {"sleeping": time.sleep, "NumPy": in_numpy, "pure Python": in_python}


@contextlib.asynccontextmanager
async def other_tasks(work: Callable[[float], None]) -> AsyncIterator[None]:
    """Two tasks that together take 10 ms of each turn of the loop."""

    async def hog() -> None:
        while True:
            work(0.005)
            await asyncio.sleep(0)

    tasks = [asyncio.create_task(hog()) for _ in range(2)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


def conjugate_gradients(
    kernels: Any, on: Any, make: Callable[[np.ndarray], Any], turns: int
) -> Any:
    """The same code serves both libraries. Returns a function that enqueues the solver."""
    n, scratch = 4096, cl.LocalMemory(256)
    size = (n,)
    x, r, p, q, parts, *scalars = (make(np.ones(k, "float32")) for k in (n, n, n, n, 64, 1, 1, 1))

    def enqueue() -> None:
        rr, new, pq = scalars
        for _ in range(turns):
            kernels.laplace(on, size, GROUP, p, q, n)
            kernels.products(on, size, GROUP, p, q, parts, scratch)
            kernels.total(on, ONE, ONE, parts, pq, 64)
            kernels.descend(on, size, GROUP, x, r, p, q, rr, pq)
            kernels.products(on, size, GROUP, r, r, parts, scratch)
            kernels.total(on, ONE, ONE, parts, new, 64)
            kernels.turn(on, size, GROUP, p, r, new, rr)
            rr, new = new, rr

    return enqueue


class Bench:
    def __init__(self, rt: aiocl.Runtime, program: aiocl.Program, report: Report) -> None:
        self.rt, self.device, self.program, self.report = rt, rt.devices[0], program, report
        self.gpu = is_gpu(self.device.cl)
        self.raw = Raw(self.device.cl)
        built = cl.Program(self.raw.context, MORE).build()
        for name, types in SCALARS.items():
            setattr(self.raw, name, kernel := cl.Kernel(built, name))
            kernel.set_scalar_arg_dtypes(types)
        self.millisecond = self.raw.spins_for(0.001)

    async def compare(
        self,
        name: str,
        goals: tuple[float | None, float | None],
        ours: Contestant,
        theirs: Contestant,
        count: int = 1,
        rounds: int = 9,
    ) -> None:
        """`goals` are for a CPU and for a GPU."""
        times = await race({"aiocl": ours, "raw": theirs}, rounds)
        goal = goals[self.gpu]
        detail = ", ".join(f"{who} {t / count * 1e6:,.1f} µs" for who, t in times.items())
        target = f"<= {goal}" if goal else ""
        self.report(Row(name, times["aiocl"] / times["raw"], "x", target, detail))

    async def beside_host_work(self, host: str) -> None:
        raw, spins, work = self.raw, self.millisecond, HOSTS[host]
        x, raw_x = self.rt.zeros(1, "float32"), raw.buffer(4)

        async def ours() -> None:
            for _ in range(200):
                op = self.program.spin(self.device, ONE, ONE, x, spins)
            work(0.2)
            await op

        async def theirs() -> None:
            for _ in range(200):
                raw.spin(raw.queue, ONE, ONE, raw_x, spins)
            raw.queue.flush()
            work(0.2)
            raw.queue.finish()

        goals = 1.1 if host == "sleeping" else None, 1.1
        await self.compare(
            f"200 ms of kernels beside a host that is {host}", goals, ours, theirs, 1, 3
        )

    async def beside_other_tasks(self, host: str) -> None:
        raw, spins, device = self.raw, self.millisecond, self.device
        source, out = np.ones(1 << 18, "float32"), np.empty(1 << 18, "float32")
        x, raw_x = self.rt.empty(source.shape, "float32"), raw.buffer(source.nbytes)

        async def ours() -> None:
            for _ in range(20):
                device.write(x, source)
                for _ in range(5):
                    self.program.spin(device, ONE, ONE, x, spins)
                op = x.read(out=out)
            await op

        async def theirs() -> None:
            events = []  # Kept, because dropping an unfinished copy's event blocks.
            for _ in range(20):
                events.append(cl.enqueue_copy(raw.queue, raw_x, source, is_blocking=False))
                for _ in range(5):
                    raw.spin(raw.queue, ONE, ONE, raw_x, spins)
                events.append(cl.enqueue_copy(raw.queue, out, raw_x, is_blocking=False))
            await asyncio.to_thread(raw.queue.finish)

        goals = 1.2 if host == "sleeping" else None, 1.2
        async with other_tasks(HOSTS[host]):
            await self.compare(f"20 rounds beside tasks that are {host}", goals, ours, theirs, 1, 3)

    async def launches(self, crowded: bool = False, count: int = 3000) -> None:
        rt, device, ours, raw, queue = self.rt, self.device, self.program, self.raw, self.raw.queue
        x, y, rows, odd = (rt.zeros(s, "float32") for s in (1024, 1024, (9, 128), (9, 101)))
        rows, odd = rows[1:], odd[1:]  # A view of the first row would be passed as the buffer.
        raw_x, raw_y = raw.buffer(4096), raw.buffer(4096)
        scratch = cl.LocalMemory(256)

        def bare(i: int) -> object:
            return raw.saxpy(queue, GROUP, GROUP, 2.0, raw_x, raw_y)

        whole, views = (2.2, 1.3), (3, 1.7)
        # Where pyopencl's own way is slower than its bare launch, the bare launch is the baseline.
        cases = {
            "bare": (whole, lambda i: ours.saxpy(device, GROUP, GROUP, 2.0, x, y), bare),
            "In and InOut": (
                whole,
                lambda i: ours.saxpy(device, GROUP, GROUP, 2.0, aiocl.In(x), aiocl.InOut(y)),
                bare,
            ),
            "local memory": (
                whole,
                lambda i: ours.with_local(device, GROUP, GROUP, x, y, scratch),
                bare,
            ),
            "a vector": (
                whole,
                lambda i: ours.with_vector(device, GROUP, GROUP, x, y, (1, 2, 3, 4)),
                bare,
            ),
            "changing sizes": (
                whole,
                lambda i: ours.saxpy(device, (64 << (i & 1),), GROUP, 2.0, x, y),
                lambda i: raw.saxpy(queue, (64 << (i & 1),), GROUP, 2.0, raw_x, raw_y),
            ),
            "an aligned view": (
                views,
                lambda i: ours.saxpy(device, GROUP, GROUP, 2.0, x, rows[i & 7]),
                bare,
            ),
            "a new output": (
                views,
                lambda i: ours.saxpy(device, GROUP, GROUP, 2.0, x, rt.empty(1024, "float32")),
                bare,
            ),
            "an unaligned view": (
                (None, 3.5),
                lambda i: ours.saxpy(device, GROUP, GROUP, 2.0, x, odd[i & 7]),
                bare,
            ),
        }
        if crowded:
            cases = {"bare, on a crowded host": ((None, None), *cases["bare"][1:])}
        for name, (goals, our_launch, their_launch) in cases.items():

            async def our_burst(launch: Callable[[int], object] = our_launch) -> None:
                for i in range(count):
                    launch(i)
                await rt.finish()

            async def their_burst(launch: Callable[[int], object] = their_launch) -> None:
                for i in range(count):
                    launch(i)
                queue.finish()

            await self.compare(f"a launch: {name}", goals, our_burst, their_burst, count)

    async def solver(self, turns: int = 300) -> None:
        raw = self.raw
        our_turns = conjugate_gradients(self.program, self.device, self.rt.array, turns)
        their_turns = conjugate_gradients(raw, raw.queue, raw.copy_of, turns)

        async def ours() -> None:
            our_turns()
            await self.rt.finish()

        async def theirs() -> None:
            their_turns()
            raw.queue.finish()

        await self.compare(
            "conjugate gradients, 7 launches a turn", (None, 1.2), ours, theirs, turns
        )

    async def jobs(self, nbytes: int, count: int, loop_goals: Any, map_goals: Any) -> None:
        rt, raw = self.rt, self.raw
        item, raw_x = np.ones(nbytes // 4, "float32"), raw.buffer(nbytes)

        async def job(device: aiocl.Device, item: np.ndarray) -> float:
            x = rt.array(item)
            self.program.bump(device, x.shape, GROUP, x)
            return (await x.read())[-1]

        async def in_a_loop() -> None:
            for _ in range(count):
                last = await job(self.device, item)
            assert last == 2

        async def mapped() -> None:
            assert (await rt.map(job, [item] * count))[-1] == 2

        async def theirs() -> None:  # It reuses one buffer, and takes no snapshot.
            for _ in range(count):
                result = np.empty_like(item)
                written = cl.enqueue_copy(raw.queue, raw_x, item, is_blocking=False)
                raw.bump(raw.queue, item.shape, GROUP, raw_x)
                cl.enqueue_copy(raw.queue, result, raw_x)
                del written

        size = f"{nbytes >> 20} MiB" if nbytes >> 20 else f"{nbytes >> 10} KiB"
        await self.compare(f"the job at {size}, in a loop", loop_goals, in_a_loop, theirs, count, 5)
        await self.compare(
            f"the job at {size}, through rt.map", map_goals, mapped, theirs, count, 5
        )


async def run(report: Report) -> None:
    async with aiocl.Runtime([main_device()]) as rt:
        bench = Bench(rt, await rt.build(SOURCE + MORE), report)
        for host in HOSTS:
            await bench.beside_host_work(host)
        for host in ("sleeping", "pure Python"):
            await bench.beside_other_tasks(host)
        await bench.launches()
        await bench.solver()
        await bench.jobs(4 << 10, 1000, (1.7, 1.8), (2.3, 2.3))
        for nbytes, count, goal in [(1 << 20, 200, 1.2), (8 << 20, 40, 1.2), (32 << 20, 12, 0.7)]:
            await bench.jobs(nbytes, count, (None, goal), (None, goal))
