"""A loop in a thread of its own, for a program that has none."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from concurrent.futures import Future

from aiocl._loop.base import Loop
from aiocl._loop.on_asyncio import AsyncioLoop


class OwnLoop:
    def __init__(self) -> None:
        made: Future[tuple[Loop, asyncio.Event]] = Future()

        async def serve() -> None:
            over = asyncio.Event()
            made.set_result((AsyncioLoop(asyncio.get_running_loop()), over))
            await over.wait()

        def run() -> None:
            with asyncio.Runner() as runner:
                task = runner.get_loop().create_task(serve())
                while not task.done():
                    # Either of these leaves the loop from any task, whose waiters get it too.
                    with contextlib.suppress(SystemExit, KeyboardInterrupt):
                        runner.get_loop().run_until_complete(task)

        # A daemon, so that a runtime that is left open does not keep the process alive.
        self._thread = threading.Thread(target=run, name="aiocl loop", daemon=True)
        self._thread.start()
        self.loop, self._over = made.result()

    def stop(self) -> None:
        """Cancel the tasks that are left, and wait for the thread."""
        self.loop.call_from_any_thread(self._over.set)
        self._thread.join()
