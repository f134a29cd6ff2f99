"""The caller's side: feeding items to the cluster, and handing out the results."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
from distributed import Client, Future

from aiocl._checks import count_of
from aiocl._dask.link import Link
from aiocl._dask.parcels import Parcel, pack, unpack_outcome
from aiocl._dask.worker import default_plugin, run_job
from aiocl._jobs.mapping import check_items, total_of
from aiocl._jobs.progress import Progress, Report, check_progress, reporter
from aiocl._jobs.protocols import Job
from aiocl._jobs.running import background, check_job
from aiocl._jobs.signal import Signal

T = TypeVar("T")
R = TypeVar("R")

_AHEAD = 16  # Jobs in flight for each of the cluster's threads, by default.
_RECOUNT_SECONDS = 1.0  # How soon that follows a cluster that grows or shrinks.
_BATCH_BYTES = 1 << 20  # Dask takes many small tasks faster in one message.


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
    """
    call = _Call("map", client, fn, items, devices, workers, progress, None, ordered=True)
    async with call._stream(bounded=False) as results:
        return [result async for result in results]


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
    call = _Call("imap", client, fn, items, devices, workers, progress, in_flight, ordered)
    return call._stream(bounded=True)


class _Call(Generic[T, R]):
    """One `map` or `imap`. Its state belongs to the caller's loop."""

    _report: Report
    _bounded: bool  # Results that wait for the reader count as in flight.

    def __init__(
        self,
        what: str,
        client: Client,
        fn: Job[T, R],
        items: Iterable[T] | AsyncIterable[T],
        devices: str | None,
        workers: str | Iterable[str | int] | None,
        progress: Progress,
        in_flight: int | None,
        ordered: bool,
    ) -> None:
        self._link = Link(what, client)
        check_job(what, fn)
        check_items(items)
        check_progress(progress)
        if not isinstance(devices, str | None):
            raise TypeError(
                f'{what}: devices must be "gpu", "cpu" or part of a name, not {devices!r}. '
                "Each worker has devices of its own."
            )
        self._workers = _checked_workers(what, workers)
        self._in_flight = None if in_flight is None else count_of("in_flight", in_flight)
        self._fn = pack(fn, f"{what}: fn")
        self._name = f"{_name_of(fn)}-{uuid.uuid4().hex}"
        self._what, self._items, self._devices = what, items, devices
        self._progress, self._ordered = progress, ordered

        self._limit = self._in_flight or _AHEAD
        self._total = total_of(items)
        self._drawn = self._done = self._taken = 0
        self._exhausted = self._closed = False
        self._error: Exception | None = None
        self._batch: dict[int, Parcel] = {}
        self._batch_bytes = 0
        self._pending: dict[asyncio.Future[bytes], Any] = {}  # Each fetch's Dask future.
        self._results: dict[int, R] = {}
        self._arrived, self._room = Signal(), Signal()

    @contextlib.asynccontextmanager
    async def _stream(self, bounded: bool) -> AsyncIterator[AsyncIterator[R]]:
        self._bounded = bounded
        with reporter(self._progress, self._total) as self._report:
            await self._link.register(default_plugin())
            await self._count_threads()
            try:
                async with background() as tasks:
                    tasks.start_soon(self._feed)
                    tasks.start_soon(self._follow_cluster)
                    yield self
            finally:
                await self._close()

    async def _close(self) -> None:
        self._closed = True
        self._results.clear()
        self._arrived.notify()
        if self._pending:
            await self._link.part(self._cancel_jobs(), *self._pending)

    def _cancel_jobs(self) -> asyncio.Future[Any]:
        client, futures = self._link.client, list(self._pending.values())
        # A finished one is being fetched, and Dask would log its loss.
        return self._link.start(lambda: client.cancel([f for f in futures if not f.done()]))

    def _fail(self, error: Exception) -> None:
        if self._error is None:
            self._error = error
            self._cancel_jobs()
            self._arrived.notify()

    async def _count_threads(self) -> None:
        if self._in_flight is None:
            threads = await self._link.ask(self._link.client.nthreads)
            self._limit = _AHEAD * max(sum(threads.values()), 1)
            self._room.notify()

    async def _follow_cluster(self) -> None:
        with contextlib.suppress(Exception):  # The jobs' own futures tell of a lost scheduler.
            while self._in_flight is None:
                await anyio.sleep(_RECOUNT_SECONDS)
                await self._count_threads()

    async def _feed(self) -> None:
        try:
            if isinstance(self._items, AsyncIterable):
                async for item in self._items:
                    self._draw(item)
                    await self._submit()  # The next item may be long in coming.
            else:
                for item in self._items:
                    self._draw(item)
                    if self._outstanding() >= self._limit or self._batch_bytes > _BATCH_BYTES:
                        await self._submit()
            self._exhausted = True
            self._total = self._drawn
            self._arrived.notify()
            await self._submit()
        except Exception as error:
            self._fail(error)

    def _outstanding(self) -> int:
        return self._drawn - (self._taken if self._bounded else self._done)

    def _draw(self, item: T) -> None:
        index = self._drawn
        packed = pack(item, f"{self._what}: item {index}")
        self._batch[index] = Parcel(f"{self._name}-{index}", self._fn, packed, self._devices)
        self._batch_bytes += len(packed)
        self._drawn += 1

    async def _submit(self) -> None:
        """Send what has been drawn, and return when there is room for more."""
        batch, self._batch, self._batch_bytes = self._batch, {}, 0
        if batch and self._error is None:
            parcels = list(batch.values())
            futures = self._link.client.map(
                run_job,
                parcels,
                key=[parcel.key for parcel in parcels],
                workers=self._workers,
                pure=False,
            )
            for index, future in zip(batch, futures, strict=True):
                fetch = self._link.start(functools.partial(_fetch, future))
                self._pending[fetch] = future
                fetch.add_done_callback(functools.partial(self._keep, index))
        await anyio.lowlevel.checkpoint()
        while self._outstanding() >= self._limit or self._error is not None:
            await self._room.wait()

    def _make_room(self) -> None:
        if self._outstanding() <= self._limit * 3 // 4:  # Not for each job, so that batches form.
            self._room.notify()

    def _keep(self, index: int, fetch: asyncio.Future[bytes]) -> None:
        self._pending.pop(fetch).release()
        if self._closed or self._error is not None:
            return
        try:
            if fetch.cancelled():
                raise ConnectionError(f"{self._what}: the Dask client was closed.")
            self._results[index if self._ordered else self._done] = unpack_outcome(fetch.result())
            self._done += 1
            self._report(self._done, self._total)
        except Exception as error:
            self._fail(error)
        self._make_room()
        self._arrived.notify()

    def __aiter__(self) -> AsyncIterator[R]:
        return self

    async def __anext__(self) -> R:
        await anyio.lowlevel.checkpoint()
        while self._taken not in self._results or (self._error and not self._bounded):
            if self._error is not None:
                raise self._error
            if self._closed or (self._exhausted and self._taken == self._drawn):
                raise StopAsyncIteration
            await self._arrived.wait()
        self._taken += 1
        self._make_room()
        return self._results.pop(self._taken - 1)


async def _fetch(future: Future[bytes]) -> bytes:
    """The client's loop."""
    try:
        return await future  # type: ignore[no-any-return, unused-ignore]
    except concurrent.futures.CancelledError as error:
        # Left as it is, a caller would take it for its own cancellation.
        raise ConnectionError(f"Dask gave up the job: {error}") from None


def _checked_workers(what: str, workers: object) -> list[object] | None:
    if workers is None:
        return None
    several = isinstance(workers, Iterable) and not isinstance(workers, str)
    chosen = list(workers) if several else [workers]  # type: ignore[call-overload]
    if not chosen:
        raise ValueError(f"{what}: workers is empty. Pass None to use all of them.")
    if not all(isinstance(worker, str | int) for worker in chosen):
        raise TypeError(f"{what}: workers must be names or addresses, not {workers!r}.")
    return chosen


def _name_of(fn: object) -> str:
    """What Dask's dashboard and its estimates of duration go by."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__).strip("<>")
