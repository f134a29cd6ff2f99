"""Data that every job needs.

It travels as a worker plugin, so the scheduler keeps it for late joiners, and neither its
whereabouts nor a worker's death bears on where jobs run.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import AsyncIterator
from typing import Any

import numpy as np
from distributed import Client, Scheduler, SchedulerPlugin, Worker, WorkerPlugin, get_worker
from numpy.typing import ArrayLike, NDArray

from aiocl import Buffer, ClosedError, Runtime
from aiocl._features.dask.link import Link
from aiocl._features.dask.worker import current_runtime

_MAX_BYTES = 2**31 - 2**20  # A plugin is one msgpack field, and Dask limits those to 2 GiB.
_ENDED = "The shared array is gone. Use it inside its `async with aiocl.dask.share(...)` block."


class Shared:
    """Stands for an array given to `share`, and turns into a `Buffer` on each worker.

    Put it anywhere in a job or an item: a closure, a `functools.partial`, a tuple.

    Attributes:
        shape: The array's shape.
        dtype: Its element type.
    """

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        self.shape = array.shape
        self.dtype = array.dtype
        self._name = name
        self._open = True

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._open:
            raise ClosedError(_ENDED)
        return _buffer_named, (self._name,)

    def __repr__(self) -> str:
        return f"<Shared {self.dtype} {self.shape}{'' if self._open else ', closed'}>"


@contextlib.asynccontextmanager
async def share(client: Client, array: ArrayLike) -> AsyncIterator[Shared]:
    """Send an array to each worker once, and keep it on the devices for an `async with` block.

    Workers that join later get it too. Jobs must only read it: each worker has its own copy.
    """
    link = Link("share", client)
    host = np.asarray(array)
    if host.dtype.hasobject:
        raise TypeError("share: the array holds Python objects, which a device cannot use.")
    if host.nbytes > _MAX_BYTES:
        raise ValueError(
            f"share: the array has {host.nbytes:,} bytes, and Dask carries at most "
            f"{_MAX_BYTES:,} in one piece. Share it in parts."
        )
    name = _prefix(client.id) + uuid.uuid4().hex
    shared = Shared(name, host)
    await link.register(_Janitor())
    try:
        await link.register(_Holder(name, host))
        yield shared
    finally:
        shared._open = False
        await link.part(link.start(lambda: link.client.unregister_worker_plugin(name)))


def _prefix(client_id: str) -> str:
    return f"aiocl-shared-{client_id}-"


class _Holder(WorkerPlugin):
    """Keeps one array on a worker, and its Buffer from the first job that names it."""

    def __init__(self, name: str, array: NDArray[Any]) -> None:
        self.name = name
        self._array = array
        self._made: tuple[Runtime, Buffer] | None = None

    def buffer_in(self, runtime: Runtime) -> Buffer:
        if self._made is None or self._made[0] is not runtime:
            self._made = runtime, runtime.array(self._array, copy=False)
        return self._made[1]

    def teardown(self, worker: Worker) -> None:
        if self._made is not None:
            self._made[1].release()


class _Janitor(SchedulerPlugin):
    """Drops the arrays of a client that went away without leaving its blocks."""

    name = "aiocl-janitor"
    idempotent = True

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        async def drop(name: str) -> None:
            with contextlib.suppress(OSError, ValueError):  # A worker or the plugin is gone.
                await scheduler.unregister_worker_plugin(None, name)

        for name in scheduler.worker_plugins:
            if name.startswith(_prefix(client)):
                scheduler.loop.add_callback(drop, name)


def _buffer_named(name: str) -> Buffer:
    runtime = current_runtime.get(None)
    if runtime is None:
        raise TypeError("A Shared array can go only to jobs of aiocl.dask.map and imap.")
    holder = get_worker().plugins.get(name)
    if not isinstance(holder, _Holder):
        raise ClosedError(_ENDED)
    return holder.buffer_in(runtime)
