"""Dask workers that die, join, stop, or have other devices. Each test has its own cluster."""

import asyncio
import contextlib
import functools
import os

import numpy as np
import psutil
import pytest

import aiocl
from tests.dask_support import (
    distributed,
    double,
    held_in,
    local_cluster,
    losing_devices_if,
    marks,
    pids,
)
from tests.support import until

pytestmark = pytest.mark.asyncio


@contextlib.asynccontextmanager
async def connected(workers):
    async with (
        local_cluster(workers, asynchronous=True) as cluster,
        distributed.Client(cluster, asynchronous=True) as client,
    ):
        yield cluster, client


async def test_killing_a_worker_loses_no_item(tmp_path):
    async with connected(2) as (cluster, client):
        run = asyncio.create_task(aiocl.dask.map(client, held_in(tmp_path), range(30)))
        await until(lambda: len(pids(tmp_path)) == 2)
        victim = cluster.workers[0].pid
        assert victim in pids(tmp_path)
        psutil.Process(victim).kill()
        (tmp_path / "go").touch()
        results = await run
        await client.wait_for_workers(2)  # Its nanny starts another.
    assert [value for value, _ in results] == list(range(0, 60, 2))
    assert victim not in {pid for _, pid in results}


async def test_a_late_worker_gets_work_and_the_shared_array(tmp_path):
    held = held_in(tmp_path)

    async def job(device, item, table):
        _, pid = await held(device, item)
        return int((await table.read())[item]), pid

    async with (
        connected(1) as (cluster, client),
        aiocl.dask.share(client, np.arange(100, 130)) as table,
    ):
        fn = functools.partial(job, table=table)
        run = asyncio.create_task(aiocl.dask.map(client, fn, range(30)))
        await until(lambda: pids(tmp_path))
        cluster.scale(2)
        await until(lambda: len(pids(tmp_path)) == 2)
        (tmp_path / "go").touch()
        results = await run
        await cluster
    assert [value for value, _ in results] == list(range(100, 130))
    assert len({pid for _, pid in results}) == 2


async def test_a_worker_closes_its_runtime_at_shutdown_and_hands_its_jobs_on(tmp_path):
    held = held_in(tmp_path)

    async def job(device, item):
        worker, runtime = distributed.get_worker(), device.runtime

        class Witness:  # Dask closes a worker's extensions after its plugins.
            def close(self):
                (tmp_path / f"closed-{os.getpid()}").write_text(repr(runtime))

        worker.extensions["witness"] = Witness()
        return await held(device, item)

    async with connected(2) as (cluster, client):
        run = asyncio.create_task(aiocl.dask.map(client, job, range(12)))
        await until(lambda: len(pids(tmp_path)) == 2)
        leaver = cluster.workers[1].pid
        # By default Dask kills it after 4 s, and a busy GPU may take longer to release a context.
        await cluster.workers[1].close(timeout=60)
        assert (tmp_path / f"closed-{leaver}").read_text() == "<Runtime, closed>"
        (tmp_path / "go").touch()
        assert [value for value, _ in await run] == list(range(0, 24, 2))


async def test_workers_get_the_devices_that_the_plugin_gives_them(tmp_path):
    async def count(device, item):
        return len(device.runtime.devices)

    async with connected(2) as (_, client):
        plugin = aiocl.dask.RuntimePlugin(lambda w: aiocl.find_devices()[:1] * (w.name + 1))
        await client.register_plugin(plugin)
        assert await aiocl.dask.map(client, count, [0], workers=[0]) == [1]
        assert await aiocl.dask.map(client, count, [0], workers=[1]) == [2]

        # Replacing the plugin under running jobs costs none of them.
        run = asyncio.create_task(aiocl.dask.map(client, held_in(tmp_path), [1, 2], workers=[0]))
        await until(lambda: len(marks(tmp_path, "started")) == 2)
        await client.register_plugin(aiocl.dask.RuntimePlugin(lambda w: w.name * "abacus" or None))
        assert len(marks(tmp_path, "cancelled")) == 2
        (tmp_path / "go").touch()
        assert [value for value, _ in await run] == [2, 4]

        with pytest.raises(aiocl.NoDeviceError, match=r"worker 1 \(tcp.* has no device.*abacus"):
            await aiocl.dask.map(client, double, [0], workers=[1])


async def test_the_plugin_refuses_devices_that_cannot_travel():
    with pytest.raises(TypeError, match="function of the worker"):
        aiocl.dask.RuntimePlugin(aiocl.find_devices())


async def test_a_worker_that_has_lost_its_devices_is_routed_around():
    async with connected(2) as (cluster, client):
        broken, healthy = (worker.pid for worker in cluster.workers.values())
        job = losing_devices_if(lambda _: os.getpid() == broken)
        for workers in (None, [0, 1], "127.0.0.1"):
            results = await aiocl.dask.map(client, job, range(40), workers=workers)
            assert results == [(item, healthy) for item in range(40)]
        with pytest.raises(aiocl.DeviceLostError) as caught:
            await aiocl.dask.map(client, job, range(3), workers=[0])
        assert "Dask worker 0" in caught.value.__notes__[0]


async def test_jobs_that_were_routed_to_a_worker_that_dies_go_to_its_successor(tmp_path):
    held = held_in(tmp_path)
    async with connected(2) as (cluster, client):
        broken, victim = (worker.pid for worker in cluster.workers.values())
        losing = losing_devices_if(lambda _: os.getpid() == broken)

        async def job(device, item):
            await losing(device, item)
            return await held(device, item)

        run = asyncio.create_task(aiocl.dask.map(client, job, range(8)))
        while not await client.run_on_scheduler(
            lambda dask_scheduler: any(t.worker_restrictions for t in dask_scheduler.tasks.values())
        ):
            await asyncio.sleep(0.01)
        psutil.Process(victim).kill()
        (tmp_path / "go").touch()
        assert [value for value, _ in await run] == list(range(0, 16, 2))


async def test_a_job_that_ends_every_device_it_meets_is_given_up():
    async with connected(3) as (_, client):
        with pytest.raises(aiocl.DeviceLostError):
            await aiocl.dask.map(client, losing_devices_if(bool), [1])
        assert len(await aiocl.dask.map(client, losing_devices_if(bool), [0] * 9)) == 9


async def test_a_workers_limits_follow_from_dasks():
    async def job(device, n):
        x = device.runtime.empty(n, "uint8")
        await device.call(lambda queue, x: None, x)
        await device.fill(x, 1)
        return sum(each.memory_used + each.memory_pooled for each in device.runtime.stats().devices)

    async with (
        local_cluster(1, asynchronous=True, memory_limit="1.5GB") as cluster,
        distributed.Client(cluster, asynchronous=True) as client,
    ):
        sizes = [int(40e6 * 1.13**k) for k in range(12)]
        taken = [(await aiocl.dask.map(client, job, [n], devices="cpu"))[0] for n in sizes]
        assert sum(sizes) > 1e9 and max(taken) < 600e6
        with pytest.raises(aiocl.OutOfMemoryError, match="memory_limit is"):
            await aiocl.dask.map(client, job, [10**9], devices="cpu")


async def test_imap_gives_the_earlier_results_before_the_error_of_its_items():
    got = []
    async with connected(1) as (_, client):
        with pytest.raises(ZeroDivisionError):
            async with aiocl.dask.imap(client, double, (6 // k for k in (3, 2, 1, 0))) as results:
                async for result in results:
                    got.append(result)
    assert got == [4, 6, 12]
