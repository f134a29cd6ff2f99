"""The caller's side: sending jobs to the cluster, round workers that have lost their devices."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import functools
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel
from distributed import Client, Future, Scheduler

from aiocl._checks import count_of
from aiocl._features.dask.link import Link
from aiocl._features.dask.parcels import Loss, Parcel, pack, unpack_outcome
from aiocl._features.dask.worker import default_plugin, run_job
from aiocl._features.jobs.protocols import Job
from aiocl._features.jobs.reporting import Progress, Report, check_progress, reporter
from aiocl._features.jobs.results import Results, check_items, total_of
from aiocl._features.jobs.running import background, check_job

T = TypeVar("T")
R = TypeVar("R")

_AHEAD = 16  # Jobs in flight for each of the cluster's threads, by default.
_RECOUNT_SECONDS = 1.0  # How soon that follows a cluster that grows or shrinks.
_BATCH_BYTES = 1 << 20  # Dask takes many small tasks faster in one message.
_RESTART_SECONDS = 60.0  # For a successor, if the last healthy worker has gone away.
_MOST_LOSSES = 2  # The job itself may be what ends each device that it meets.


class MapCall(Generic[T, R]):
    """The checked arguments of one `map` or `imap`."""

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
    ) -> None:
        self.link = Link(what, client)
        check_job(what, fn)
        check_items(items)
        check_progress(progress)
        if not isinstance(devices, str | None):
            raise TypeError(
                f'{what}: devices must be "gpu", "cpu" or part of a name, not {devices!r}. '
                "Each worker has devices of its own."
            )
        self.workers = _checked_workers(what, workers)
        self.in_flight = None if in_flight is None else count_of("in_flight", in_flight)
        self.fn = pack(fn, f"{what}: fn")
        self.name = f"{_name_of(fn)}-{uuid.uuid4().hex}"
        self.what, self.items, self.devices, self.progress = what, items, devices, progress


@contextlib.asynccontextmanager
async def stream(call: MapCall[T, R], ordered: bool, bounded: bool) -> AsyncIterator[Results[T, R]]:
    with reporter(call.progress, total_of(call.items)) as report:
        await call.link.register(default_plugin())
        results = _OnCluster(call, report, ordered, bounded)
        await results._recount()
        try:
            async with background() as tasks:
                tasks.start_soon(results._feed, call.items)
                tasks.start_soon(results._follow_cluster)
                yield results
        finally:
            results._close()
            if results._sent:
                await call.link.part(*results._farewells, *results._sent)


@dataclass(slots=True)
class _Order:
    index: int
    item: bytes
    sendings: int = 0
    losses: int = 0  # Of workers that it was running on.
    future: Any = None
    allowed: list[str] | None = None  # The workers that it was restricted to after a loss.
    recalled: bool = False


class _OnCluster(Results[T, R]):
    """Its state belongs to the caller's loop."""

    def __init__(self, call: MapCall[T, R], report: Report, ordered: bool, bounded: bool) -> None:
        super().__init__(total_of(call.items), report, ordered, bounded)
        self._call, self._link = call, call.link
        self._batch: list[_Order] = []
        self._batch_bytes = 0
        self._sent: dict[asyncio.Future[bytes], _Order] = {}  # By their fetches.
        self._farewells: list[asyncio.Future[Any]] = []
        self._losses: dict[str, Exception] = {}  # By the worker's id, which a restart changes.
        self._healthy: dict[str, str] = {}  # Once there are losses: the others' addresses, by id.
        self._returned: list[_Order] = []  # They wait for the next count of the workers.
        self._stale = anyio.Event()
        self._healthy_at = 0.0

    def _add(self, index: int, item: T) -> bool:
        self._batch.append(_Order(index, pack(item, f"{self._call.what}: item {index}")))
        self._batch_bytes += len(self._batch[-1].item)
        return self._batch_bytes > _BATCH_BYTES

    async def _send(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        self._submit(batch)
        await anyio.lowlevel.checkpoint()

    def _submit(self, orders: list[_Order]) -> None:
        if not orders or self._error is not None:
            return
        call, allowed = self._call, list(self._healthy.values()) or None
        # Dask may still know a key's last outcome, so each sending has its own.
        keys = [f"{call.name}-{order.index}-{order.sendings}" for order in orders]
        parcels = [
            Parcel(key, call.fn, order.item, call.devices)
            for key, order in zip(keys, orders, strict=True)
        ]
        futures = self._link.client.map(
            run_job, parcels, key=keys, workers=allowed or call.workers, pure=False
        )
        for order, future in zip(orders, futures, strict=True):
            order.sendings += 1
            order.future, order.allowed, order.recalled = future, allowed, False
            fetch = self._link.start(functools.partial(_fetch, future))
            self._sent[fetch] = order
            fetch.add_done_callback(self._receive)

    def _receive(self, fetch: asyncio.Future[bytes]) -> None:
        order = self._sent.pop(fetch)
        order.future.release()
        if self._error is not None:
            return
        try:
            if fetch.cancelled():
                raise ConnectionError(f"{self._call.what}: the Dask client was closed.")
            if order.recalled and fetch.exception():
                self._send_again(order)
            elif isinstance(outcome := unpack_outcome(fetch.result()), Loss):
                self._losses[outcome.worker] = outcome.error
                order.losses += outcome.during_job
                if order.losses == _MOST_LOSSES:
                    raise outcome.error
                self._send_again(order)
            else:
                self._keep(order.index, outcome)
        except Exception as error:
            self._fail(error)

    def _send_again(self, order: _Order) -> None:
        self._returned.append(order)
        self._stale.set()

    def _give_up(self) -> None:
        if self._sent:
            self._farewells.append(self._cancel(self._sent.values()))

    def _cancel(self, orders: Iterable[_Order]) -> asyncio.Future[Any]:
        client, futures = self._link.client, [order.future for order in orders]
        # A finished one is being fetched, and Dask would log its loss.
        return self._link.start(lambda: client.cancel([f for f in futures if not f.done()]))

    async def _follow_cluster(self) -> None:
        while self._error is None:
            with anyio.move_on_after(_RECOUNT_SECONDS):
                await self._stale.wait()
            self._stale = anyio.Event()
            try:
                await self._recount()
            except Exception as error:
                if self._returned:  # The other jobs' own futures tell of a lost scheduler.
                    self._fail(error)

    async def _recount(self) -> None:
        call, client = self._call, self._link.client
        threads = {} if call.in_flight else await self._link.ask(client.nthreads)
        self._ahead = call.in_flight or _AHEAD * max(sum(threads.values()), 1)
        self._refill_at = self._ahead * 3 // 4  # Not for each job, so that batches form.
        self._make_room()
        if self._losses:
            workers = await self._link.ask(
                lambda: client.run_on_scheduler(_workers_among, call.workers)
            )
            self._route_round_losses({k: v for k, v in workers.items() if k not in self._losses})

    def _route_round_losses(self, healthy: dict[str, str]) -> None:
        """Dask has no way to exclude a worker, so name all the others."""
        if not healthy:
            gone = any(each not in self._losses for each in self._healthy)
            if not gone or anyio.current_time() > self._healthy_at + _RESTART_SECONDS:
                self._fail(next(iter(self._losses.values())))
            return
        self._healthy_at = anyio.current_time()
        self._healthy = healthy
        self._submit(self._returned)
        self._returned, alive = [], set(healthy.values())
        # A job whose workers have all gone would wait for them for ever.
        stranded = [o for o in self._sent.values() if o.allowed and alive.isdisjoint(o.allowed)]
        for order in stranded:
            order.recalled = True
        if stranded:
            self._cancel(stranded)


def _workers_among(wanted: list[object] | None, dask_scheduler: Scheduler) -> dict[str, str]:
    """On the scheduler. The address, by id, of each worker that is named, or on a named host."""
    scheduler: Any = dask_scheduler
    found = set(scheduler.workers if wanted is None else ())
    for each in wanted or ():
        with contextlib.suppress(ValueError, TypeError, OSError):
            found.add(scheduler.coerce_address(each))
        found.update(scheduler.host_info.get(each, {}).get("addresses", ()))
    return {state.server_id: at for at, state in scheduler.workers.items() if at in found}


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
