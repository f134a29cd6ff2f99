"""How well `rt.map` uses unequal devices, and what `rt.imap` keeps in memory."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
import numpy as np
import psutil
import pyopencl as cl

import aiocl
from benchmarks.harness import SOURCE, Raw, Report, Row, is_gpu, main_device, race, whole_cpu

Job = Callable[[aiocl.Device, Any], Awaitable[Any]]

JOB_SECONDS = 0.01  # On the faster device.
JOBS = 60


def unknown(job: Job) -> Job:
    """`job` as a new kind of job, so that the balancer has to learn the speeds from nothing."""

    class Unknown:
        def __call__(self, device: aiocl.Device, item: Any) -> Awaitable[Any]:
            return job(device, item)

    return Unknown()


async def time_map(rt: aiocl.Runtime, job: Job, items: Sequence[Any], **options: Any) -> float:
    start = time.perf_counter()
    await rt.map(job, items, **options)
    seconds = time.perf_counter() - start
    await rt.finish()  # An overtaken job's kernel must not run into the next turn.
    return seconds


def parts_of(cpu: cl.Device, cores: int) -> list[cl.Device]:
    return cpu.create_sub_devices([cl.device_partition_property.EQUALLY, cores])


async def imap_memory(report: Report) -> None:
    """This runs first, or it would reuse memory that a compiler has freed."""

    async def job(device: aiocl.Device, item: int) -> np.ndarray:
        if item % 10:  # One job in ten uses the device, to keep the run short.
            return np.full(256, item, "int32")
        x = device.runtime.empty(256, "int32")
        device.fill(x, item)
        return await x.read()

    peaks = []
    async with aiocl.Runtime([main_device()]) as rt:
        for count in (10_000, 100_000):
            async with rt.imap(job, range(count)) as results:
                peak, seen = 0, itertools.count()
                async for _ in results:
                    if not next(seen) % 1000:
                        peak = max(peak, psutil.Process().memory_info().rss)
            peaks.append(peak / 1e6)
    detail = f"peak {peaks[1]:.1f} MB and {peaks[0]:.1f} MB"
    name = "imap memory, 100,000 items less 10,000"
    report(Row(name, peaks[1] - peaks[0], "MB", "<= 2", detail))


async def unequal(report: Report, cores: list[cl.Device], spins: int, factor: int) -> None:
    """The second core does `factor` times the arithmetic, for the same result."""
    async with aiocl.Runtime(cores) as rt:
        fast, slow = rt.devices
        program = await rt.build(SOURCE)

        async def job(device: aiocl.Device, item: int) -> np.ndarray:
            x = rt.array(np.full(factor, item, "float32"))
            program.spin(device, (factor if device is slow else 1,), (1,), x, spins)
            return await x[:1].read()

        def timed(count: int, **options: Any) -> Callable[[], Awaitable[float]]:
            return lambda: time_map(rt, unknown(job), range(count), **options)

        if factor > JOBS:
            both = timed(JOBS, idempotent=True)
            t = await race({"fast": timed(JOBS, devices=fast), "both": both}, rounds=3)
            detail = f"{t['both'] * 1e3:.0f} ms and {t['fast'] * 1e3:.0f} ms"
            name = f"map at 1:{factor}, idempotent, time / the best device alone"
            report(Row(name, t["both"] / t["fast"], "x", "<= 1.05", detail))
            return
        counts = {"fast": JOBS // 2, "slow": JOBS // 2 // factor, "both": JOBS + JOBS // factor}
        devices = {"fast": fast, "slow": slow, "both": None}
        t = await race({key: timed(counts[key], devices=devices[key]) for key in counts}, rounds=3)
        rate = {key: counts[key] / t[key] for key in counts}
        detail = f"{rate['both']:.0f} jobs/s; alone {rate['fast']:.0f} and {rate['slow']:.0f}"
        name = f"map at 1:{factor}, throughput / the sum of the devices alone"
        report(Row(name, rate["both"] / (rate["fast"] + rate["slow"]), "x", ">= 0.9", detail))


async def ray_tracer(report: Report, gpu: cl.Device, cpu: cl.Device, label: str) -> None:
    from examples.raytracer import render_tile, tiles

    items = list(tiles(7680, 4320, 256))
    async with aiocl.Runtime([gpu, cpu]) as rt:
        for device in rt.devices:  # Both compile outside the race.
            await rt.map(render_tile, [items[0], items[-1]], devices=device)
        alone = functools.partial(time_map, rt, render_tile, items, devices=rt.devices[0])
        both = functools.partial(time_map, rt, render_tile, items, idempotent=True)
        t = await race({"gpu": alone, "both": both}, rounds=5)
    detail = f"{t['both'] * 1e3:.0f} ms and {t['gpu'] * 1e3:.0f} ms for {len(items)} tiles"
    name = f"ray tracer, time on GPU + {label} / the GPU alone"
    report(Row(name, t["both"] / t["gpu"], "x", "<= 1.1", detail))


async def starvation(report: Report, gpu: cl.Device, cpu: cl.Device, label: str) -> None:
    """The GPU's jobs while every core of the CPU device computes, against an idle CPU."""
    spins, width = Raw(cpu).spins_for(0.01), cpu.max_compute_units
    async with aiocl.Runtime([gpu, cpu]) as rt:
        fed, hog = rt.devices
        program = await rt.build(SOURCE)
        scratch = rt.zeros(4 * width, "float32")
        await program.spin(hog, scratch.shape, (1,), scratch, 1)

        async def keep_busy() -> None:
            while True:
                await program.spin(hog, scratch.shape, (1,), scratch, spins)

        async def job(device: aiocl.Device, host: np.ndarray) -> None:
            x = rt.empty(host.shape, host.dtype)
            device.write(x, host)
            program.bump(device, x.shape, None, x)
            await x.read(out=host)

        async def feed(arrays: list[np.ndarray], hogs: int) -> float:
            async with anyio.create_task_group() as tasks:
                for _ in range(hogs):
                    tasks.start_soon(keep_busy)
                await anyio.sleep(0.01)
                start = time.perf_counter()
                await rt.map(job, arrays, devices=fed)
                seconds = time.perf_counter() - start
                tasks.cancel_scope.cancel()
            await rt.finish()
            return seconds

        for size, nbytes, count in (("4 KiB", 4 << 10, 400), ("32 MiB", 32 << 20, 16)):
            arrays = [np.ones(nbytes // 4, "float32") for _ in range(count)]
            idle, busy = (functools.partial(feed, arrays, hogs) for hogs in (0, 2))
            t = await race({"idle": idle, "busy": busy}, rounds=3)
            detail = f"{t['busy'] * 1e3:.0f} ms and {t['idle'] * 1e3:.0f} ms"
            name = f"GPU jobs of {size}, time beside {label} busy / idle"
            report(Row(name, t["busy"] / t["idle"], detail=detail))


async def run(report: Report) -> None:
    await imap_memory(report)
    cpu = whole_cpu()
    if cpu is None or cpu.max_compute_units < 2:
        print("balance: the other figures need a CPU device with two cores")
        return
    cores = parts_of(cpu, 1)
    pair = [cores[0], cores[-1]]
    spins = Raw(pair[0]).spins_for(JOB_SECONDS)
    for factor in (1, 3, 10, 300):
        await unequal(report, pair, spins, factor)
    if is_gpu(gpu := main_device()):
        total = cpu.max_compute_units
        shares = sorted({total, total - 1, total * 3 // 4, total // 2}, reverse=True)
        parts = {share: cpu if share == total else parts_of(cpu, share)[0] for share in shares}
        for share, part in parts.items():
            await starvation(report, gpu, part, f"{share} of {total} cores")
        default = next(device for device in aiocl.find_devices() if not is_gpu(device))
        await ray_tracer(report, gpu, default, f"{default.max_compute_units} cores")
