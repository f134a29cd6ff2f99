"""Real clusters of separate processes, and what their workers run."""

import logging
import os

import anyio
import numpy as np
import pytest

from aiocl._driver import api
from tests.support import driver_error

distributed = pytest.importorskip("distributed")

ADD = "kernel void add(global int *x, int k) { x[get_global_id(0)] += k; }"


def local_cluster(workers, **options):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Or its health check takes 8787.
        silence_logs=logging.ERROR,
        **options,
    )


async def double(device, item):
    program = await device.runtime.build(ADD)
    x = device.runtime.array(np.full(4, item, "int32"))
    program.add(device, (4,), (1,), x, item)
    return int((await x.read())[0])


async def echo(device, item):
    return item


async def appears(path):
    while not path.exists():
        await anyio.sleep(0.005)


def held_in(folder):
    """A job that says where it started, waits for the file "go", and says if it is cancelled."""

    async def held(device, item):
        (folder / f"started-{os.getpid()}-{item}").touch()
        try:
            await appears(folder / "go")
        except anyio.get_cancelled_exc_class():
            (folder / f"cancelled-{os.getpid()}-{item}").touch()
            raise
        return await double(device, item), os.getpid()

    return held


def marks(folder, word):
    """The (pid, item) of each job of `held_in` that has got this far."""
    return {tuple(map(int, path.name.split("-")[1:])) for path in folder.glob(f"{word}-*")}


def pids(folder):
    return {pid for pid, _ in marks(folder, "started")}


async def drained(client):
    """Return once neither the scheduler nor a worker holds a task."""
    while await client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)) or any(
        (await client.run(lambda dask_worker: len(dask_worker.state.tasks))).values()
    ):
        await anyio.sleep(0.01)


def losing_devices_if(condition):
    """A job whose worker's driver, where `condition(item)` holds, fails from then on."""

    async def job(device, item):
        if condition(item):
            api.fill = refuse_as_lost
        await device.fill(device.runtime.empty(1, "int32"), 1)
        return item, os.getpid()

    return job


def refuse_as_lost(*_):
    raise driver_error(-9999)
