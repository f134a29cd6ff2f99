"""What awaiting and tracking cost, beside raw pyopencl and, on NVIDIA, CuPy."""

from __future__ import annotations

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

import numpy as np
import pyopencl as cl

import aiocl
from benchmarks.harness import SOURCE, Contestant, Raw, Report, Row, is_gpu, main_device, race
from benchmarks.rivals import Cupy, cupy_for

ONE = (1,)


def median_of(trip: Callable[[], Awaitable[object]], count: int) -> Contestant:
    async def contestant() -> float:
        times = []
        for _ in range(count):
            start = time.perf_counter()
            await trip()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    return contestant


def micros(times: dict[str, float], *names: str) -> str:
    return ", ".join(f"{name} {times[name] * 1e6:.1f} µs" for name in names)


def ratio(name: str, times: dict[str, float], rival: str, target: str = "") -> Row:
    return Row(name, times["aiocl"] / times[rival], "x", target, micros(times, "aiocl", rival))


async def through_callback(queue: cl.CommandQueue, event: cl.Event) -> None:
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    complete = cl.command_execution_status.COMPLETE
    event.set_callback(complete, lambda _: loop.call_soon_threadsafe(future.set_result, None))
    queue.flush()
    await future


class Bench:
    def __init__(self, rt: aiocl.Runtime, program: aiocl.Program, report: Report) -> None:
        self.rt, self.device, self.program, self.report = rt, rt.devices[0], program, report
        self.gpu = is_gpu(self.device.cl)
        self.raw = Raw(self.device.cl)
        self.cupy: Cupy | None = cupy_for(self.device.cl)

    async def empty_kernel(self) -> None:
        raw, device, empty = self.raw, self.device, self.program.empty
        x, raw_x = self.rt.zeros(1, "float32"), raw.buffer(4)

        async def ours() -> None:
            await empty(device, ONE, None, x)

        async def blocking() -> None:
            raw.empty(raw.queue, ONE, None, raw_x).wait()

        async def threaded() -> None:
            await asyncio.to_thread(raw.empty(raw.queue, ONE, None, raw_x).wait)

        async def callback() -> None:
            await through_callback(raw.queue, raw.empty(raw.queue, ONE, None, raw_x))

        trips = {"aiocl": ours, "wait": blocking, "to_thread": threaded, "callback": callback}
        if self.cupy:
            trips["CuPy"] = self.cupy.round_trip
        times = await race({name: median_of(trip, 300) for name, trip in trips.items()}, 15)
        title = "await an empty kernel ÷ "
        self.report(
            ratio(title + "blocking wait()", times, "wait", "<= 1.7" if self.gpu else "<= 1.2")
        )
        self.report(
            ratio(title + "to_thread", times, "to_thread", "<= 0.35" if self.gpu else "<= 0.45")
        )
        self.report(ratio(title + "set_callback", times, "callback"))
        if self.cupy:
            self.report(ratio(title + "CuPy's blocking round trip", times, "CuPy"))

    async def launches(self, count: int = 5000) -> None:
        raw, device, saxpy = self.raw, self.device, self.program.saxpy
        x, y = self.rt.zeros(1, "float32"), self.rt.zeros(1, "float32")
        raw_x, raw_y = raw.buffer(4), raw.buffer(4)

        async def ours() -> None:
            for i in range(count):
                saxpy(device, ONE, None, i * 0.5, x, y)
            await self.rt.finish()

        async def theirs() -> None:
            queue, kernel = raw.queue, raw.saxpy
            for i in range(count):
                kernel(queue, ONE, None, i * 0.5, raw_x, raw_y)
            queue.finish()

        contestants: dict[str, Contestant] = {"aiocl": ours, "raw": theirs}
        if cupy := self.cupy:
            contestants["CuPy"] = lambda: cupy.launches(count)
        times = {name: total / count for name, total in (await race(contestants, 15)).items()}
        self.report(
            ratio("tracked launch ÷ raw launch", times, "raw", "<= 1.3" if self.gpu else "<= 2.2")
        )
        if self.cupy:
            self.report(ratio("tracked launch ÷ CuPy's launch", times, "CuPy"))

    async def requests(self, tasks: int = 64, each: int = 40) -> None:
        raw, device, bump = self.raw, self.device, self.program.bump
        host, size = np.ones(1024, "float32"), (1024,)
        buffers = [self.rt.empty(size, "float32") for _ in range(tasks)]
        raw_buffers = [raw.buffer(host.nbytes) for _ in range(tasks)]

        async def our_client(x: aiocl.Buffer) -> None:
            for _ in range(each):
                device.write(x, host)
                bump(device, size, None, x)
                out = await x.read()
            assert out[-1] == 2

        async def their_client(x: cl.Buffer) -> None:
            for _ in range(each):
                out = np.empty_like(host)
                written = cl.enqueue_copy(raw.queue, x, host, is_blocking=False)
                raw.bump(raw.queue, size, None, x)
                read = cl.enqueue_copy(raw.queue, out, x, is_blocking=False)
                await asyncio.to_thread(read.wait)
                del written  # Only now: dropping an unfinished copy's event blocks.
            assert out[-1] == 2

        async def ours() -> None:
            await asyncio.gather(*map(our_client, buffers))

        async def theirs() -> None:
            await asyncio.gather(*map(their_client, raw_buffers))

        times = await race({"aiocl": ours, "to_thread": theirs})
        detail = ", ".join(f"{name} {tasks * each / t:,.0f}/s" for name, t in times.items())
        gain = times["to_thread"] / times["aiocl"]
        self.report(Row("requests/s from 64 tasks ÷ to_thread", gain, "x", ">= 2.5", detail))

    async def long_kernels(self) -> None:
        raw, device, spin = self.raw, self.device, self.program.spin
        x, raw_x = self.rt.zeros(1, "float32"), raw.buffer(4)
        n = raw.spins_for(0.002)

        async def ours() -> None:
            await spin(device, ONE, None, x, n)

        async def blocking() -> None:
            raw.spin(raw.queue, ONE, None, raw_x, n).wait()

        async def callback() -> None:
            await through_callback(raw.queue, raw.spin(raw.queue, ONE, None, raw_x, n))

        times = await race(
            {
                "aiocl": median_of(ours, 40),
                "wait": median_of(blocking, 40),
                "callback": median_of(callback, 5),
            }
        )
        title = "await a 2 ms kernel ÷ "
        self.report(
            ratio(title + "blocking wait()", times, "wait", "<= 1.05" if self.gpu else "<= 1.08")
        )
        self.report(ratio(title + "set_callback", times, "callback"))
        if self.gpu:  # On a CPU device the kernel itself is in the process's time.
            cores = await cores_used(median_of(ours, 500))
            self.report(Row("host CPU while awaiting 2 ms kernels", cores, "core", "<= 0.2"))
            n *= 250
            cores = await cores_used(median_of(ours, 3))
            self.report(Row("host CPU while awaiting 500 ms kernels", cores, "core", "<= 0.06"))


async def cores_used(work: Contestant) -> float:
    wall, cpu = time.perf_counter(), time.process_time()
    await work()
    return (time.process_time() - cpu) / (time.perf_counter() - wall)


async def run(report: Report) -> None:
    async with aiocl.Runtime([main_device()]) as rt:
        bench = Bench(rt, await rt.build(SOURCE), report)
        await bench.empty_kernel()
        await bench.launches()
        await bench.requests()
        await bench.long_kernels()
