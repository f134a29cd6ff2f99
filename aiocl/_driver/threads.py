"""Helper threads: workers that may block, and a napper that watches events."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from aiocl._driver import api

_log = logging.getLogger("aiocl")

_SHORTEST_NAP = 20e-6
LONGEST_NAP = 4e-3


def nap_after(elapsed: float) -> float:
    """How long to sleep between polls: lateness stays a few percent of the wait so far."""
    return min(max(elapsed / 16, _SHORTEST_NAP), LONGEST_NAP)


def wait_quietly(event: api.Event, spins: bool) -> int:
    """Block this helper thread until `event` is over, and return its status."""
    if not spins:
        with contextlib.suppress(api.Error):  # The status tells more.
            api.wait(event)
    start = time.perf_counter()
    while (status := api.status_of(event)) > 0:
        time.sleep(nap_after(time.perf_counter() - start))
    return status


class Workers:
    """A fixed number of threads that run jobs in order of arrival.

    They are daemons so that the interpreter reaches `atexit`, where the runtime joins them:
    one that returns from the driver later in the shutdown aborts the process.
    """

    def __init__(self, name: str, count: int = 1) -> None:
        self.count = count
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.submit: Callable[[Callable[[], None]], None] = self._jobs.put
        self._threads = [
            threading.Thread(target=self._serve, name=f"aiocl-{name}", daemon=True)
            for _ in range(count)
        ]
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
    report: Callable[[int], None]  # Gets the status, in the napper's thread.
    since: float


class Napper:
    """One thread that polls any number of events and never blocks in the driver.

    It serves drivers whose `wait()` spins, and foreign events, which may never complete.
    """

    def __init__(self) -> None:
        self._watches: dict[Watch, None] = {}
        # Rung by releasing. Not a SimpleQueue: in CPython 3.11, its `get` can sleep for ever
        # if a timeout this short runs out within the call.
        self._bell = threading.Lock()
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="aiocl-napper", daemon=True)
        self._thread.start()

    def add(self, watch: Watch) -> None:
        self._watches[watch] = None
        self._ring()

    def forget(self, watch: Watch) -> None:
        # Dropping the event of an unfinished copy blocks, so such a watch runs its course.
        if not isinstance(watch.event, api.NannyEvent):
            self._watches.pop(watch, None)

    def stop(self) -> None:
        self._stopping = True
        self._ring()
        self._thread.join()

    def _ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It is ringing already.
            self._bell.release()

    def _serve(self) -> None:
        while not self._stopping:
            nap = self._poll()
            if nap is not None and sys.platform == "win32":
                time.sleep(nap)  # A lock's timeout follows a 16 ms tick there.
            else:
                self._bell.acquire(timeout=-1 if nap is None else nap)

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
