"""`map` and `imap` on a cluster."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from distributed import Client

from aiocl._features.dask.sending import MapCall, stream
from aiocl._features.jobs.protocols import Job
from aiocl._features.jobs.reporting import Progress

T = TypeVar("T")
R = TypeVar("R")


async def map(
    client: Client,
    fn: Job[T, R],
    items: Iterable[T] | AsyncIterable[T],
    *,
    devices: str | None = None,
    workers: str | Iterable[str | int] | None = None,
    progress: Progress = False,
) -> list[R]:
    """Run the job `fn(device, item)` for each item, on the devices of a Dask cluster.

    Returns the results in order. The first error cancels the rest and is raised bare, with a
    note that names the worker. Cancelling the call cancels its jobs. A job may run twice.

    Args:
        client: A `distributed.Client`, asynchronous or not.
        fn: An `async def fn(device, item)`. It, the items and the results are pickled.
        items: Any iterable, or async iterable.
        devices: Use only these on each worker: `"gpu"`, `"cpu"` or part of a name.
        workers: Use only these workers, by name, address or host.
        progress: `True` for a tqdm bar, or a function that takes `(done, total)`.

    Raises:
        NoDeviceError: A worker that was given a job has no device. The message names it.
        DeviceLostError: Every worker has lost its devices, or one job was on two as they did.
    """
    call = MapCall("map", client, fn, items, devices, workers, progress, None)
    async with stream(call, ordered=True, bounded=False) as results:
        return await results._everything()


def imap(
    client: Client,
    fn: Job[T, R],
    items: Iterable[T] | AsyncIterable[T],
    *,
    ordered: bool = True,
    in_flight: int | None = None,
    devices: str | None = None,
    workers: str | Iterable[str | int] | None = None,
    progress: Progress = False,
) -> AbstractAsyncContextManager[AsyncIterator[R]]:
    """`map` as a stream, in bounded memory.

    Use it as `async with imap(client, fn, items) as results: async for result in results`.
    Leaving the block cancels the jobs that still run. With `ordered=False`, results come as
    they finish. At most `in_flight` items are drawn ahead of the reader; by default, 16 for
    each of the cluster's threads.
    """
    call = MapCall("imap", client, fn, items, devices, workers, progress, in_flight)
    return stream(call, ordered, bounded=True)
