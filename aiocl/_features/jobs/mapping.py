"""`map` and `imap`: running a stream of jobs on this host's devices."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from anyio.abc import TaskGroup

from aiocl._checks import count_of
from aiocl._features.jobs.balancer import Balancer
from aiocl._features.jobs.lines import Terms
from aiocl._features.jobs.protocols import Job
from aiocl._features.jobs.reporting import Progress, Report, check_progress, reporter
from aiocl._features.jobs.results import Results, check_items, total_of
from aiocl._features.jobs.running import JobRunner, background, check_job, for_nesting, quietly
from aiocl._functions import kind_of

T = TypeVar("T")
R = TypeVar("R")

# Results that an imap may run ahead of its reader, for each slot. In order, a device this
# many times slower than the rest can still help.
_AHEAD = 8


@dataclass
class Plan(Generic[T, R]):
    balancer: Balancer
    fn: Job[T, R]
    items: Iterable[T] | AsyncIterable[T]
    terms: Terms
    progress: Progress
    ahead: int | None = None

    def __post_init__(self) -> None:
        check_job("map", self.fn)
        check_items(self.items)
        check_progress(self.progress)
        if self.terms.per_device is not None:
            count_of("per_device", self.terms.per_device)
        if self.ahead is not None:
            self.ahead = count_of("imap: ahead", self.ahead)


class _OnDevices(Results[T, R]):
    def __init__(
        self, plan: Plan[T, R], tasks: TaskGroup, report: Report, ordered: bool, bounded: bool
    ) -> None:
        super().__init__(total_of(plan.items), report, ordered, bounded)
        balancer, terms = for_nesting(plan.balancer, plan.terms)
        self._balancer = balancer
        self._line = balancer.new_line(kind_of(plan.fn), terms)
        self._line.to_come = self._to_come
        if terms.per_device is None:
            self._line.appetites = balancer.appetites_of(kind_of(plan.fn))
        self._runner = JobRunner(balancer, self._line, tasks, plan.fn, self._keep, self._fail)
        self._ahead = plan.ahead or _AHEAD * len(terms.devices) * self._line.workload.limit
        self._refill_at = self._ahead if bounded else self._ahead // 2
        tasks.start_soon(quietly, self._run, plan.items)

    async def _run(self, items: Iterable[T] | AsyncIterable[T]) -> None:
        await self._feed(items)
        self._balancer.dispatch()  # If the items failed, slots have been given back.

    def _add(self, index: int, item: T) -> bool:
        self._runner.add(index, item)
        return False

    async def _send(self) -> None:
        self._balancer.dispatch()

    def _give_up(self) -> None:
        self._runner.dismiss()

    def _close(self) -> None:
        super()._close()
        self._balancer.dispatch()

    def _to_come(self) -> float:
        if self._exhausted:
            return 0
        left = math.inf if self._total is None else max(self._total - self._drawn, 0)
        if self._bounded and self._ordered:
            # Until a job is done, the others can get only so far ahead of it.
            return min(left, max(self._ahead - len(self._line.tickets), 0))
        return left


@contextlib.asynccontextmanager
async def stream(
    plan: Plan[T, R], ordered: bool, bounded: bool = True
) -> AsyncIterator[Results[T, R]]:
    with reporter(plan.progress, total_of(plan.items)) as report:
        async with background() as tasks:
            results = _OnDevices(plan, tasks, report, ordered, bounded)
            try:
                yield results
            finally:
                results._close()


async def collect(plan: Plan[T, R]) -> list[R]:
    async with stream(plan, ordered=True, bounded=False) as results:
        return await results._everything()
