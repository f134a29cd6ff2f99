"""The engine of one open runtime: its parts, and the questions that span them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, TypeVar

import anyio.lowlevel

from aiocl._driver.threads import Napper, Workers
from aiocl._engine.builds import Builds
from aiocl._engine.completion import Completion
from aiocl._engine.graph import Graph
from aiocl._engine.pinned import PinnedMemory
from aiocl._engine.planner import Planner
from aiocl._errors import ClosedError, OverloadedError, WrongLoopError
from aiocl._loop import Loop, Mailbox, Waiters, wake_all

if TYPE_CHECKING:
    from aiocl._driver.blocks import Block
    from aiocl._driver.images import ImageSpec
    from aiocl._engine.famine import Famine
    from aiocl._engine.observer import Observer
    from aiocl._engine.site import Site
    from aiocl._engine.unit import Unit

T = TypeVar("T")

_POLL_EVERY = 12


@dataclass(slots=True)
class Counters:
    migrations: int = 0
    migrated_bytes: int = 0
    view_copies: int = 0
    view_copy_bytes: int = 0


class Engine:
    # Started by `lifecycle`, in the set-up thread.
    copiers: Workers
    builders: Workers
    janitor: Workers
    napper: Napper

    def __init__(self, loop: Loop, profile: bool, max_pending: int) -> None:
        self.loop = loop
        self.profile = profile
        self.max_pending = max_pending
        self.pid = os.getpid()
        self.home = threading.get_ident()
        # The thread that may enqueue. None once closing or forked, so one test covers all.
        self.thread: int | None = self.home
        self.express_thread: int | None = self.home  # The same, but also None while tracing.
        self.closing = False
        self.withdrawing = False  # Closing, and past finishing held work.
        self.closed = False
        self.close_waiters: Waiters = {}
        self.units: list[Unit] = []
        self.sites: list[Site] = []
        self.counters = Counters()
        self.hauls = 0  # Transfers in the copy threads.
        self.offloads = 0
        self._admitted = 0
        self.dropped: deque[tuple[int, int, ImageSpec | None, dict[Unit, Block]]] = deque()
        self.chores: dict[Site | Famine | Drain, None] = {}
        self.completion = Completion(self)
        self.mailbox = Mailbox(loop, self.completion.look)
        self.graph = Graph(self.completion.wake)
        self.planner = Planner(self)
        self.builds = Builds(self)
        self.pinned = PinnedMemory(self)

    def check(self) -> None:
        if threading.get_ident() != self.thread:
            self.refuse()

    def admit(self) -> None:
        """Everything that can stop an enqueue, apart from its arguments."""
        if threading.get_ident() != self.thread:
            self.refuse()
        self._admitted += 1
        if not self._admitted % _POLL_EVERY or self.graph.pending >= self.max_pending:
            self.keep_up()
            if self.graph.pending >= self.max_pending:
                raise OverloadedError(
                    f"{self.max_pending:,} Ops are pending, which is max_pending. Await some, "
                    "or pace the producer with `await rt.throttle()`."
                )

    def keep_up(self) -> None:
        """In a long burst of enqueues the loop does not run, and the devices must not wait."""
        self.mailbox.collect()
        self.completion.poll(demand=True)

    def check_home(self) -> None:
        """For what is still allowed while the runtime closes."""
        if os.getpid() != self.pid:
            raise WrongLoopError(
                "This runtime was opened before a fork, and OpenCL drivers do not survive one. "
                'Start workers with the "spawn" method, and open a Runtime in each.'
            )
        if threading.get_ident() != self.home:
            raise WrongLoopError(
                "This runtime belongs to the event loop of another thread. Call it there, for "
                "example through anyio.from_thread or asyncio.run_coroutine_threadsafe. The "
                "function of a device.call may not use it at all."
            )

    def check_loop(self) -> None:
        self.check_home()
        if not self.loop.is_current():
            raise WrongLoopError(
                "This runtime belongs to another event loop. Open one Runtime in each loop."
            )

    def refuse(self) -> NoReturn:
        if not self.closing or os.getpid() != self.pid:
            self.check_home()
        raise ClosedError("The runtime is closed. Open a new one.")

    async def checkpoint(self) -> None:
        await anyio.lowlevel.checkpoint()

    async def offload(self, workers: Workers, work: Callable[[], T]) -> T:
        """Run `work` in a helper thread. A cancelled caller leaves it to finish alone."""
        waiters: Waiters = {}
        results: list[T] = []
        errors: list[Exception] = []

        def end() -> None:
            self.offloads -= 1
            wake_all(waiters)

        def run() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)
            self.mailbox.post(end)

        self.offloads += 1
        workers.submit(run)
        await self.loop.wait(waiters)
        if errors:
            raise errors.pop()
        return results.pop()

    def is_busy(self) -> bool:
        """Whether anything will happen without a new call or a foreign event."""
        graph = self.graph
        return bool(graph.runnable or graph.cascades or self.hauls) or any(
            unit.is_busy() for unit in self.units
        )

    def note_dropped(
        self, tenant: int, nbytes: int, image: ImageSpec | None, blocks: dict[Unit, Block]
    ) -> None:
        """Any thread, from a finaliser."""
        self.dropped.append((tenant, nbytes, image, blocks))
        # A scheduled tick clears its flag before it looks at the notes.
        if not self.completion.scheduled and len(self.dropped) == 1:
            self.mailbox.post(self.collect_dropped)

    def collect_dropped(self) -> None:
        while self.dropped:
            tenant, nbytes, image, blocks = self.dropped.popleft()
            for unit, block in blocks.items():
                unit.memory.vacate(tenant, nbytes, image, block)

    def housekeep(self) -> None:
        self.collect_dropped()
        for chore in list(self.chores):
            if not chore.tend():
                self.chores.pop(chore, None)

    def observe(self, observer: Observer, on: bool) -> None:
        observers = self.graph.observers
        if on:
            observers.append(observer)
        else:
            observers.remove(observer)
        self.express_thread = None if observers else self.thread
        if len(observers) == on and not self.profile and not self.closing:
            for unit in self.units:
                for lane in () if unit.lost else unit.lanes:
                    lane.set_profiling(on)


class Drain:
    """Wakes its waiters once no driver and no helper thread has any of the engine's work."""

    def __init__(self, engine: Engine) -> None:
        self.waiters: Waiters = {}
        self.done = False
        self._engine = engine
        engine.chores[self] = None
        engine.completion.wake()

    def tend(self) -> bool:
        engine = self._engine
        self.done = not (
            engine.is_busy() or engine.offloads or any(s.running for s in engine.sites)
        )
        if self.done:
            wake_all(self.waiters)
        return not self.done
