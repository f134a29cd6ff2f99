"""A loop in a thread of its own, for a program that has none."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from concurrent.futures import Future

from aiocl._loop import signals
from aiocl._loop.base import Loop
from aiocl._loop.on_asyncio import AsyncioLoop


class OwnLoop:
    def __init__(self) -> None:
        self._made: Future[Loop] = Future()
        self._over: Future[None] = Future()
        # A daemon, so that a runtime that is left open does not keep the process alive.
        self._thread = threading.Thread(target=self._run, name="aiocl loop", daemon=True)

    @property
    def loop(self) -> Loop:
        return self._made.result()

    def start(self) -> None:
        """Whatever interrupts this, `stop` leaves no thread."""
        with signals.postponed():
            self._thread.start()
            self._made.result()

    def stop(self) -> None:
        """Cancel the tasks that are left, and wait for the thread."""
        if not self._over.done():
            self._over.set_result(None)
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        async def serve() -> None:
            self._made.set_result(AsyncioLoop(asyncio.get_running_loop()))
            await asyncio.wrap_future(self._over)

        try:
            with asyncio.Runner() as runner:
                task = runner.get_loop().create_task(serve())
                while not task.done():
                    # Either of these leaves the loop from any task, whose waiters get it too.
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):
                        runner.get_loop().run_until_complete(task)
        except Exception as error:  # As when the process has no descriptors left for a loop.
            if self._made.done():
                raise
            self._made.set_exception(error)
