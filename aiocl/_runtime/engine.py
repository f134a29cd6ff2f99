"""The parts of one open runtime, and how they are connected."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from aiocl._commands.builds import Builds, Compiler
from aiocl._commands.context import Context
from aiocl._commands.device_state import DeviceState
from aiocl._commands.foreign import Caller
from aiocl._commands.migrations import Mover
from aiocl._commands.riders import Riders
from aiocl._commands.staging import CopyThreads
from aiocl._commands.transfers import Host
from aiocl._core.admission import Admission
from aiocl._core.events import ForeignEvents
from aiocl._core.failures import Failure, Ledger
from aiocl._core.graph import Graph, Observer
from aiocl._core.limiter import Limiter
from aiocl._core.node import Node
from aiocl._core.planner import Planner
from aiocl._core.progress import Progress
from aiocl._core.scopes import Scope, current_scope
from aiocl._driver import api
from aiocl._driver.discovery import Selector
from aiocl._driver.quirks import leaks_with_each_thread
from aiocl._driver.threads import Poller, Workers
from aiocl._errors import DeviceError
from aiocl._loop import Lock, Loop, Outcome
from aiocl._memory.bounce import BouncePool
from aiocl._memory.budget import Budget
from aiocl._memory.host import HostPool
from aiocl._memory.lent import LentArrays
from aiocl._memory.pinned import PinnedMemory
from aiocl._paging.pager import Pager
from aiocl._paging.spill import SpillStore
from aiocl._runtime.buffers import Buffers
from aiocl._runtime.waiting import Waiting

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Settings:
    """The checked arguments of `Runtime`."""

    selector: Selector
    shared_context: bool
    profile: bool
    max_pending: int
    memory_limit: int | None
    spill_limit: int | None
    debug: bool
    host_limit: int | None = None


class Engine:
    """Made in the set-up thread. Its methods are for the user's threads, without the lock."""

    def __init__(
        self,
        loop: Loop,
        home: int,
        devices: list[api.Hardware],
        settings: Settings,
    ) -> None:
        """Start the parts that the devices will share. `add_devices` comes next."""
        self.profile, max_pending = settings.profile, settings.max_pending
        self._settings = settings
        self._budget = budget = Budget(
            devices, settings.host_limit, settings.memory_limit, settings.spill_limit
        )
        self.devices: list[DeviceState] = []
        self.contexts: list[Context] = []
        self.riders: dict[object, Riders] = {}  # By each device's compute timeline.
        self.callers: dict[DeviceState, Caller] = {}
        self.lock = lock = Lock(home)
        self.admission = Admission(home, lock)
        self.debug = settings.debug
        self.graph = graph = Graph(
            lock.wake,
            Ledger(lock.outside),
            short_backlog=max(min(32 * len(devices), max_pending // 2), 1),
        )
        self.progress = progress = Progress(lock, graph)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.copiers = Workers("copy", min(max((cores or 1) * 3 // 4, 2), 12))
        self.builders = Workers("build", 2, any(map(leaks_with_each_thread, devices)))
        self.janitor = Workers("janitor")
        self.poller = Poller()
        self.builds = Builds(Compiler(lock, progress, self.builders))
        upkeep = progress.sweeper, progress.post, self.janitor.submit
        self.pinned = PinnedMemory(self.copiers.count, budget.pinned_pool, *upkeep)
        self.bounces = BouncePool(
            budget.small_pool, progress.sweeper, self.pinned, self.builders.submit
        )
        threads = CopyThreads(self.copiers, self.pinned, progress, Limiter(graph))
        progress.limiters.append(threads.on_host)
        self.waiting = Waiting(loop, lock, graph, progress)
        self.host = host = Host(graph, lock, self.bounces, threads, LentArrays())
        pool = HostPool(budget.small_pool, *upkeep)
        store = SpillStore(budget.spill, pool, self.pinned, self.builders.submit, progress.post)
        self.pager = Pager(host, progress, self.devices, store, self.waiting.running_loop)
        self.snapshots = HostPool(budget.small_pool, *upkeep)
        self.mover, events = Mover(host), ForeignEvents(graph, progress, self.poller)
        self.planner = Planner(
            self.admission, lock, graph, progress, events, self.mover, self.riders, max_pending
        )
        self.buffers = Buffers(self.admission, self.planner, host, self.pager, self.snapshots)
        if settings.profile:  # It is the graph that notes the times of the host's own copies.
            self.planner.add_filter(lambda commands, wait_for: commands)
        progress.thread.start()

    def add_devices(self, devices: list[api.Hardware]) -> None:
        """Set-up thread."""
        selector = self._settings.selector
        given = selector.context if isinstance(selector, api.Queue) else None
        given = selector if isinstance(selector, api.Context) else given
        groups: dict[object, dict[int, api.Hardware]] = {}
        for index, device in enumerate(devices):
            together = self._settings.shared_context or given is not None
            groups.setdefault(device.platform if together else index, {})[index] = device
        for group in groups.values():
            try:
                self._add_context(group, given)
            except api.Error as error:
                name, code = next(iter(group.values())).name.strip(), api.code_of(error)
                message = f"Could not open {name}: {api.code_name(code)}."
                raise DeviceError(message, None, code) from None
        self.devices.sort(key=lambda device: device.index)

    def _add_context(self, group: dict[int, api.Hardware], given: api.Context | None) -> None:
        members = list(group.values())
        context = Context(given or api.make_context(members), self.progress, self.janitor)
        self.contexts.append(context)
        for index, hardware in group.items():
            device = DeviceState(
                hardware,
                index,
                context,
                self.graph,
                self.progress,
                self.profile,
                self._budget.limit_of(hardware),
                self.pager.refused,
            )
            self.devices.append(device)
            self.riders[device.compute] = Riders(device, self.host, self.planner)
            self.callers[device] = Caller(device, self.lock, self.progress, self.profile)
            if device.quirks.needs_idle and context.scratch is None:
                context.scratch = api.make_context(members)
            if device.quirks.stages and self.pinned.queue is None:
                scratch = context.scratch or api.make_context([hardware])
                self.pinned.queue = api.make_queue(scratch, hardware)
                self.bounces.warm_up()

    async def offload(self, workers: Workers, work: Callable[[], T]) -> T:
        """Run `work` in a helper thread. A cancelled caller leaves it to finish alone."""
        outcome = Outcome(work)
        workers.submit(outcome.run)
        await self.waiting.wait(outcome.waiters, outcome.is_known)
        return outcome.take()

    def poll(self) -> None:
        if not self.lock.is_held():
            with self.lock:
                self.progress.attend()

    def backlog_is_short(self) -> bool:
        """Whether few Ops are pending, and their buffers are small beside the devices and the host.

        The largest does not count: all requests may share one matrix, and one Op is no backlog.
        """
        if self.graph.pending >= self.graph.short_backlog:
            return False
        with self.lock:
            ops = [node for node in self.graph.unfinished() if not node.internal]
            ops += [member for node in ops for member in node.members]
            ranges = {use[:3] for node in ops for use in node.command.uses}
        sizes = [hi - lo for _, lo, hi in ranges]
        room = sum(device.memory.limit for device in self.devices)
        return sum(sizes) - max(sizes, default=0) <= min(room // 2, self._budget.size // 8)

    def see(self, failure: Failure) -> None:
        """The calling task is about to raise this failure."""
        with self.lock:
            failure.see()
            if (scope := current_scope.get()) is not None:
                scope.saw(failure)

    def unseen(self) -> BaseException | None:
        """Log the failures that nobody has seen, and return the first for raising."""
        with self.lock:
            first = self.graph.ledger.report()
        if not isinstance(first, Failure):
            return first
        self.see(first)
        return first.error_for()

    def open_scope(self, of_job: bool, priority: int | None) -> Scope:
        """It becomes the caller's."""
        if priority == 0:
            scope = Scope(self.graph, of_job, 0)
        else:
            with self.lock:
                scope = self.graph.open_scope(of_job, priority)
        current_scope.set(scope)
        return scope

    def unfinished_in(self, scope: Scope) -> Node | None:
        with self.lock:
            return scope.unfinished()

    def close_scope(self, scope: Scope, early: bool) -> None:
        with self.lock:
            if self.graph.close_scope(scope, early):
                self.graph.advance()
                self.progress.nudge()

    def observe(self, observer: Observer, on: bool) -> None:
        """While there is an observer, the queues record times."""
        graph, is_in_mid_plan = self.graph, self.lock.is_held()
        with self.lock:
            # A new list, since an observer may leave while the graph is telling it of a node.
            others = [each for each in graph.observers if each is not observer]
            graph.observers, graph.follow_until = [*others, observer] if on else others, 0
            if not self.profile:
                if on or not is_in_mid_plan:
                    self._change_queues()
                self.progress.post(self._change_queues)

    def _change_queues(self) -> None:
        for device in self.devices:
            for timeline in () if device.lost or self.admission.closing else device.timelines:
                timeline.set_profiling(bool(self.graph.observers))
