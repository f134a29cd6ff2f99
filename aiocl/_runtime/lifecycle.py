"""Opening and closing an engine, and surviving a fork or the interpreter's exit.

The progress thread does the closing, so that it ends whatever becomes of the task that asked
for it, or of the whole loop.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Callable

import anyio.lowlevel

from aiocl._core.graph import Barrier
from aiocl._driver import api, discovery, process
from aiocl._driver.release import last_release, leak
from aiocl._loop import Waiters, current_loop, signals, wake_all
from aiocl._runtime.engine import Engine, Settings

_open: dict[Lifecycle, None] = {}


async def open_engine(settings: Settings, adopt: Callable[[Lifecycle], None]) -> None:
    """Wherever an interrupt comes, the engine is either closed again or has an owner."""
    loop, home = current_loop(), threading.get_ident()
    made: list[Lifecycle] = []

    def set_up() -> None:
        devices = discovery.find_devices(settings.selector)
        for device in devices:
            process.check_after_fork(device)
        engine = Engine(loop, home, devices, settings)
        made.append(Lifecycle(engine))
        engine.add_devices(devices)

    try:
        await loop.run_in_thread(set_up)
        signals.protect(made[0].engine.lock.is_held)
        await anyio.lowlevel.checkpoint()
        adopt(made[0])
    except BaseException:
        if made:
            await made[0].close(finish=False)
        raise


class Lifecycle:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.closed = False
        self._waiters: Waiters = {}
        self._barrier: Barrier | None = None
        self._withdrawn = False
        self._abandoned = False
        _open[self] = None

    def unprotect(self) -> None:
        signals.unprotect(self.engine.lock.is_held)

    async def close(self, *, finish: bool) -> None:
        """Finish all work, or only what the drivers have. Cancelling turns one into the other."""
        engine = self.engine
        first = not engine.admission.closing
        loop = engine.waiting.loop()
        try:
            with engine.lock:
                self._begin()
            if first and finish and (barrier := self._barrier) is not None:
                await loop.wait(barrier.waiters, lambda: barrier.passed)
        except BaseException:
            finish = False
            raise
        finally:
            with engine.lock:
                if first:
                    engine.admission.aborted = not finish
                    self._begin()
                    self._withdraw()
            try:
                await loop.wait_shielded(self._waiters, lambda: self.closed)
            finally:
                if self.closed:
                    engine.progress.thread.join()
                    self.unprotect()

    def abandon(self) -> None:
        """Any thread. Nothing refers to the runtime any more: let its work end, then free it."""
        self._abandoned = True
        self.engine.progress.post(self._begin)

    def _begin(self) -> None:
        engine = self.engine
        if not engine.admission.closing:
            engine.admission.close()
            # For the calls of other threads that are past their first check.
            engine.planner.add_filter(lambda *_: engine.admission.refuse(), first=True)
            engine.lock.wake(engine.graph.throttled)
            self._barrier = engine.graph.barrier()
            engine.progress.chores[self] = None
            engine.progress.hand_over()

    def _withdraw(self) -> None:
        if not self._withdrawn:
            self._withdrawn = True
            for device in self.engine.devices:
                device.stop_starting()
            self.engine.host.threads.on_host.pause()
            self.engine.pager.stop()
            self.engine.graph.withdraw_all(", because the runtime was closed")
            self.engine.progress.hand_over()

    def tend(self) -> bool:
        """Stop the progress thread once no driver and no helper thread has any work."""
        engine = self.engine
        if self._barrier is None or self._barrier.passed:
            self._withdraw()
        if not self._withdrawn or engine.progress.is_busy():
            return True
        if any(context.running for context in engine.contexts):
            return True
        engine.progress.stop(self._tear_down)
        return False

    def _stop_threads(self) -> None:
        engine = self.engine
        engine.builds.stop_compiling()
        engine.poller.stop()
        for workers in (engine.builders, engine.copiers, engine.janitor):
            workers.stop()
        for device in engine.devices:
            device.caller.stop()
        engine.progress.join_waiters()

    def _tear_down(self) -> None:
        """The progress thread. Handles may outlive the runtime, but keep no OpenCL object."""
        try:
            self._stop_threads()
            self._release_everything()
            if self._abandoned:
                self.engine.unseen()
        finally:
            _open.pop(self, None)
            self.engine.waiting.close()
            self.unprotect()
            self.closed = True
            wake_all(self._waiters)

    def _release_everything(self) -> None:
        engine = self.engine
        with engine.lock:
            engine.pager.close()
            engine.snapshots.close()
            calls = [call for context in engine.contexts for call in context.take_deferred()]
            binaries = engine.builds.close()
            blocks = {device: device.memory.close() for device in engine.devices}
            engine.bounces.close()
        for call in calls:
            call()
        for binary in binaries:
            binary.release()
        for device in engine.devices:
            if device.lost:
                timelines = *device.timelines, device.call_timeline
                leak([[timeline.lost_work for timeline in timelines], blocks.pop(device)])
            for block in blocks.get(device, ()):
                block.release()
        engine.pinned.close()
        for context in engine.contexts:
            with last_release("Context", context.raw.int_ptr):
                for device in engine.devices:
                    if device.context is context:
                        device.close()
                del context.raw
            if context.scratch is not None:
                with last_release("Context", context.scratch.int_ptr):
                    context.scratch = None

    def at_exit(self) -> None:
        """The runtime was left open. Its held work is dropped; what a driver has must end first."""
        engine = self.engine
        with engine.lock:
            engine.admission.close()
            engine.progress.stop(None)
        engine.progress.thread.join()
        if self.closed:  # The thread was tearing it down already.
            return
        self._stop_threads()
        for device in engine.devices:
            for timeline in device.timelines:
                if timeline.inflight and not device.lost:
                    with contextlib.suppress(api.Error):
                        timeline.queue.finish()
        engine.unseen()
        leak(engine)

    def after_fork(self) -> None:
        self.engine.admission.note_fork()
        self.engine.lock.reset_after_fork()
        self.engine.progress.stop(None)
        self.unprotect()
        leak(self.engine)


@atexit.register
def _at_exit() -> None:
    for lifecycle in list(_open):
        lifecycle.at_exit()


def _after_fork() -> None:
    for lifecycle in _open:
        lifecycle.after_fork()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
