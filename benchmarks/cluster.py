"""Jobs on a Dask cluster: how they scale from one worker to two, and what the trip costs."""

from __future__ import annotations

import functools
import logging
import os
import tempfile
import time
from importlib.util import find_spec
from typing import Any

import aiocl
from benchmarks.blocks import FILTERS, filters, volume_of
from benchmarks.harness import SOURCE, Report, Row, race
from benchmarks.placing import in_ms

JOB_SECONDS = 0.05
JOBS = 40
TRIVIAL_JOBS = 400


async def spin(device: aiocl.Device, n: int) -> float:
    rt = device.runtime
    program = await rt.build(SOURCE)
    x = rt.zeros(1, "float32")
    program.spin(device, (1,), (1,), x, n)
    return float((await x.read())[0])


async def timed_spin(device: aiocl.Device, n: int) -> float:
    """By the worker's CPU time, which other load on the machine does not stretch."""
    start = time.process_time()
    await spin(device, n)
    return time.process_time() - start


async def nothing(device: aiocl.Device, item: int) -> int:
    return item


def plain_nothing(item: int) -> int:
    return item


def one_core(worker: Any) -> list[Any]:
    """Confine the worker, and the driver's threads that it is about to start, to one core."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        core = cores[worker.name * len(cores) // 2]
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
            os.sched_setaffinity(int(thread), {core})
    return aiocl.find_devices("cpu")[:1]


async def run(report: Report) -> None:
    if find_spec("distributed") is None:
        print('cluster: skipped, because it needs aiocl\'s "dask" extra.')
        return
    try:
        aiocl.find_devices("cpu")
    except aiocl.NoDeviceError:
        print("cluster: skipped, because it needs a CPU device.")
        return
    from distributed import Client, LocalCluster

    options: dict[str, Any] = {
        "threads_per_worker": 2,
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "silence_logs": logging.ERROR,
        # With affinity on, PoCL would put every worker's first thread on core 0.
        "env": {"POCL_AFFINITY": "0", "POCL_MAX_PTHREAD_COUNT": "1"},
        "asynchronous": True,
    }
    async with (
        LocalCluster(n_workers=1, **options) as small,
        LocalCluster(n_workers=2, **options) as large,
        Client(small, asynchronous=True) as one,
        Client(large, asynchronous=True) as two,
    ):
        for client in (one, two):
            await client.register_plugin(aiocl.dask.RuntimePlugin(one_core))
        await scaling(report, one, two)
        await cost_per_job(report, two)
        if find_spec("zarr"):
            await blocks(report, one, two)


async def scaling(report: Report, one: Any, two: Any) -> None:
    n = 10_000_000
    async with aiocl.dask.imap(one, timed_spin, [n] * 6, in_flight=1) as samples:
        n = int(n * JOB_SECONDS / min([seconds async for seconds in samples]))

    async def work(client: Any) -> None:
        await aiocl.dask.map(client, spin, [n] * JOBS)

    times = await race(
        {"one": functools.partial(work, one), "two": functools.partial(work, two)}, 5
    )
    detail = f"{JOBS / times['two']:.1f} and {JOBS / times['one']:.1f} jobs/s"
    name = "Dask, 50 ms jobs: two one-core workers / one"
    report(Row(name, times["one"] / times["two"], target=">= 1.6", detail=detail))


async def cost_per_job(report: Report, client: Any) -> None:
    items = range(TRIVIAL_JOBS)

    async def with_aiocl() -> None:
        await aiocl.dask.map(client, nothing, items)

    async def with_dask() -> None:
        await client.gather(client.map(plain_nothing, items, pure=False))

    times = await race({"aiocl": with_aiocl, "dask": with_dask}, 5)
    ours, theirs = (1e3 * times[name] / TRIVIAL_JOBS for name in ("aiocl", "dask"))
    detail = f"{ours:.2f} and {theirs:.2f} ms"
    report(Row("Dask: cost per empty job / plain Dask's", ours / theirs, detail=detail))


async def blocks(report: Report, one: Any, two: Any) -> None:
    import zarr

    volume, heavy = volume_of((128, 256, 256)), functools.partial(filters, effort=100)
    with tempfile.TemporaryDirectory() as folder:
        source, out = (
            zarr.create_array(f"{folder}/{name}", data=volume, chunks=(16, 128, 256))
            for name in ("in", "out")
        )

        async def work(client: Any) -> None:
            await aiocl.dask.map_blocks(client, heavy, source, out=out, halo=FILTERS)

        times = await race({"one": lambda: work(one), "two": lambda: work(two)}, 3)
    name = "Dask, map_blocks over zarr: two one-core workers / one"
    report(Row(name, times["one"] / times["two"], target=">= 1.6", detail=in_ms(times)))
