"""Helper threads: workers that may block, and a poller that watches events."""

from __future__ import annotations

import functools
import logging
import math
import os
import sys
import threading
import time
from _queue import SimpleQueue  # Not through `queue`, where gevent puts one for a single thread.
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from aiocl._driver import api

_log = logging.getLogger("aiocl")

SHORTEST_NAP = 20e-6
LONGEST_NAP = 4e-3
SPIN_SECONDS = 60e-6  # About what a thread's wake-up would cost instead.

# Between polls, or a CPU device's threads starve.
yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


def nap_after(elapsed: float, longest: float = LONGEST_NAP) -> float:
    """How long to sleep between polls: lateness stays a few percent of the wait so far."""
    return min(max(elapsed / 16, SHORTEST_NAP), longest)


def wait_quietly(event: api.Event, wait_after: float) -> int:
    """Block this helper thread until `event` is over, and return its status.

    It polls, and goes into the driver's own wait only after that many seconds.
    """
    start = time.perf_counter()
    while True:
        elapsed, refusal = time.perf_counter() - start, 0
        if elapsed >= wait_after:
            try:
                api.wait(event)
            except api.Error as error:
                refusal = api.code_of(error)
        if (status := api.status_of(event)) <= 0:
            return status
        if refusal and refusal not in api.OUT_OF_MEMORY:
            return api.DEVICE_NOT_AVAILABLE  # A hang: the event will never end.
        if elapsed < SPIN_SECONDS:
            yield_core()
        else:
            time.sleep(nap_after(elapsed))


def still_works(queue: api.Queue, wait_after: float) -> bool:
    """Block this helper thread to find out. No other thread may enqueue there meanwhile."""
    for _ in range(2):  # The first marker may only share the failure of a command before it.
        try:
            marker = api.marker(queue)
            api.flush(queue)
            status = wait_quietly(marker, wait_after)
        except api.Error as error:
            status = api.code_of(error)
        if status == 0 or status in api.OUT_OF_MEMORY:
            return True
    return False


class HelperThread(threading.Thread):
    """It is a daemon so that the interpreter reaches `atexit`, where the runtime joins it: one
    that returns from the driver later in the shutdown aborts the process."""

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        super().__init__(target=target, name=f"aiocl-{name}", daemon=True)


class LastingThread:
    """Runs `target` in a thread that then sleeps until another target of that name needs it."""

    _spares: ClassVar[dict[str, list[_Inbox]]] = {}

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        self._name = name
        self._target = target
        self._ended = threading.Event()
        self.join = self._ended.wait

    def start(self) -> None:
        try:
            inbox = self._spares.setdefault(self._name, []).pop()
        except IndexError:
            inbox = SimpleQueue()
            HelperThread(self._name, functools.partial(self._serve, inbox)).start()
        inbox.put(self)

    @staticmethod
    def _serve(inbox: _Inbox) -> None:
        while True:
            inbox.get()._run(inbox)

    def _run(self, inbox: _Inbox) -> None:
        thread = threading.current_thread()
        thread.name = f"aiocl-{self._name}"
        try:
            self._target()
            thread.name = "aiocl-spare"
            self._spares[self._name].append(inbox)
        finally:
            self._ended.set()


_Inbox: TypeAlias = "SimpleQueue[LastingThread]"


def in_helper_thread() -> bool:
    return isinstance(threading.current_thread(), HelperThread)


class Bell:
    """Lets one thread sleep until it is rung, or for a time as short as a nap.

    It is not a SimpleQueue: in CPython 3.11, `get` can sleep for ever if a timeout this short
    runs out within the call.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def ring(self) -> None:
        """Any thread, also in a finaliser."""
        try:  # noqa: SIM105, since suppress() takes several times as long
            self._lock.release()
        except RuntimeError:  # It is ringing already.
            pass

    def sleep(self, seconds: float | None) -> None:
        if seconds is not None and sys.platform == "win32":
            # A lock's timeout follows a 16 ms tick there. This cannot be rung, so it ends early.
            time.sleep(min(seconds, LONGEST_NAP))
        else:
            self._lock.acquire(timeout=-1 if seconds is None else seconds)


class Workers:
    """A fixed number of threads that run jobs in order of arrival."""

    def __init__(self, name: str, count: int = 1, lasting: bool = False) -> None:
        self.count = count
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.submit: Callable[[Callable[[], None]], None] = self._jobs.put
        kind = LastingThread if lasting else HelperThread
        self._threads = [kind(name, self._serve) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Finish the jobs submitted so far, and join."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                job()
            except Exception:
                _log.exception("A helper thread's job failed.")
            del job  # Or it would keep its arrays alive until the next one.


@dataclass(eq=False, slots=True)
class Watch:
    event: api.Event
    report: Callable[[int], None]  # Gets the status, in the poller's thread.
    since: float


class Poller:
    """One thread that polls any number of events and never blocks in the driver.

    It serves foreign events, which may never complete.
    """

    def __init__(self) -> None:
        self._watches: dict[Watch, None] = {}
        self._bell = Bell()
        self._stopping = False
        self._thread = HelperThread("poller", self._serve)
        self._thread.start()

    def add(self, watch: Watch) -> None:
        self._watches[watch] = None
        self._bell.ring()

    def forget(self, watch: Watch) -> None:
        # Dropping the event of an unfinished copy blocks, so such a watch runs its course.
        if not isinstance(watch.event, api.NannyEvent):
            self._watches.pop(watch, None)

    def stop(self) -> None:
        self._stopping = True
        self._bell.ring()
        self._thread.join()

    def _serve(self) -> None:
        while not self._stopping:
            self._bell.sleep(self._poll())

    def _poll(self) -> float | None:
        """Report what is over, and return how long to nap."""
        start = time.perf_counter()
        nap = math.inf
        for watch in list(self._watches):
            status = api.status_of(watch.event)
            if status <= 0:
                self._watches.pop(watch, None)
                watch.report(status)
            else:
                nap = min(nap, nap_after(start - watch.since))
        if nap == math.inf:
            return None
        # With thousands of events, leave most of the GIL to the loop.
        return max(nap, 4 * (time.perf_counter() - start)) if len(self._watches) > 64 else nap
