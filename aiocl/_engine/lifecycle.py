"""Opening and closing an engine, and surviving a fork or the interpreter's exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

import anyio

from aiocl._driver import api, discovery
from aiocl._driver.compiler import Binary
from aiocl._driver.discovery import Selector
from aiocl._driver.release import last_release, leak
from aiocl._driver.threads import Napper, Workers
from aiocl._engine.core import Drain, Engine
from aiocl._engine.pace import MAX_WINDOW
from aiocl._engine.site import Site
from aiocl._engine.unit import Unit
from aiocl._errors import DeviceError
from aiocl._loop import current_loop, wake_all
from aiocl._plan.ranges import HELD

_open: dict[Engine, None] = {}


async def open_engine(
    selector: Selector, shared_context: bool, profile: bool, max_pending: int
) -> Engine:
    engine = Engine(current_loop(), profile, max_pending)
    try:
        await engine.loop.run_in_thread(lambda: _set_up(engine, selector, shared_context))
        await engine.checkpoint()
    except BaseException:
        if engine in _open:
            await close_engine(engine, finish=False)
        else:
            engine.completion.forecast.close()
        raise
    return engine


def _set_up(engine: Engine, selector: Selector, shared_context: bool) -> None:
    """Set-up thread."""
    devices = discovery.find_devices(selector)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    engine.copiers = Workers("copy", min(max((cores or 1) * 3 // 4, 2), 12))
    engine.builders = Workers("build", 2)
    engine.janitor = Workers("janitor")
    engine.napper = Napper()
    _open[engine] = None
    groups: dict[object, list[int]] = {}
    for index, device in enumerate(devices):
        together = shared_context or isinstance(selector, api.Context)
        groups.setdefault(device.platform if together else index, []).append(index)
    try:
        for indices in groups.values():
            members = [devices[index] for index in indices]
            context = selector if isinstance(selector, api.Context) else api.make_context(members)
            site = Site(engine, context)
            engine.sites.append(site)
            for index in indices:
                site.units.append(Unit(engine, site, devices[index], index))
                engine.units.append(site.units[-1])
            if any(unit.quirks.needs_idle for unit in site.units):
                site.scratch = api.make_context(members)
            for unit in site.units:
                if unit.quirks.stages and engine.pinned.queue is None:
                    scratch = site.scratch or api.make_context([unit.hardware])
                    engine.pinned.queue = api.make_queue(scratch, unit.hardware)
                if unit.quirks.stages:
                    unit.landings = engine.pinned.landings(MAX_WINDOW)
    except api.Error as error:
        code = api.code_of(error)
        message = f"Could not open {members[0].name.strip()}: {api.code_name(code)}."
        raise DeviceError(message, None, code) from error
    engine.units.sort(key=lambda unit: unit.index)
    engine.completion.lanes = [lane for unit in engine.units for lane in unit.lanes]
    engine.graph.short_backlog = max(min(32 * len(devices), engine.max_pending // 2), 1)


async def close_engine(engine: Engine, *, finish: bool) -> None:
    """Finish all work, or only what the drivers have. Cancelling turns one into the other."""
    if engine.closing:
        await engine.loop.wait_shielded(engine.close_waiters, lambda: engine.closed)
        return
    _stop_admitting(engine)
    try:
        if finish and (barrier := engine.graph.barrier()) is not None:
            await engine.loop.wait(barrier)
    finally:
        with anyio.CancelScope(shield=True):
            _withdraw_all(engine)
            drain = Drain(engine)
            try:
                await engine.loop.wait_shielded(drain.waiters, lambda: drain.done)
            finally:
                await _shut_down(engine)


def abandon(engine: Engine) -> None:
    """Any thread. Nothing refers to the runtime any more: let its work end, then free it."""

    def drain() -> None:
        if not engine.closing:
            _stop_admitting(engine)
            if (barrier := engine.graph.barrier()) is None:
                free(None)
            else:
                barrier[engine] = free

    def free(_: object) -> None:
        Drain(engine).waiters[engine] = lambda _: threading.Thread(
            target=_tear_down, args=(engine, _detach(engine)), name="aiocl-setup"
        ).start()

    engine.mailbox.post(drain)


def _stop_admitting(engine: Engine) -> None:
    engine.closing = True
    engine.thread = engine.express_thread = None
    wake_all(engine.graph.throttled)


def _withdraw_all(engine: Engine) -> None:
    graph = engine.graph
    engine.withdrawing = True
    for unit in engine.units:
        for gate in (*unit.lanes, *unit.belts):
            gate.hold()

    def in_slices() -> Iterator[None]:
        for node in graph.unfinished():
            if node.state == HELD:
                graph.withdraw(node, ", because the runtime was closed")
            yield

    graph.cascades.append(in_slices())


async def _shut_down(engine: Engine) -> None:
    binaries = _detach(engine)
    try:
        await engine.loop.run_in_thread(lambda: _tear_down(engine, binaries))
    finally:
        engine.closed = True
        wake_all(engine.close_waiters)


def _detach(engine: Engine) -> list[Binary]:
    """The loop thread's last act."""
    engine.collect_dropped()
    engine.mailbox.close()
    engine.chores.clear()
    engine.completion.lanes = []
    engine.completion.forecast.close()
    return engine.builds.close()


def _stop_threads(engine: Engine) -> None:
    engine.napper.stop()
    for workers in (engine.builders, engine.copiers, engine.janitor):
        workers.stop()
    for unit in engine.units:
        unit.caller.stop()
        for lane in unit.lanes:
            if lane.waiter is not None:
                lane.waiter.stop()


def _tear_down(engine: Engine, binaries: list[Binary]) -> None:
    """Helper thread. Handles may outlive the runtime, but keep nothing of the drivers' alive."""
    _stop_threads(engine)
    for site in engine.sites:
        for chore in site.take_chores():
            chore()
    for binary in binaries:
        binary.release()
    for unit in engine.units:
        unit.landings.clear()
        if unit.lost:
            leak((unit.graveyard, unit.memory.everything()))
        for block in unit.memory.everything():
            block.release()
    engine.pinned.release()
    for site in engine.sites:
        queues = [lane for unit in site.units for lane in unit.lanes]
        with last_release("Context", site.context.int_ptr):
            for lane in queues:
                del lane.queue
            for unit in site.units:
                del unit.call_queue
                unit.haul_queues.clear()
                unit.samplers.clear()
            del site.context
        if site.scratch is not None:
            with last_release("Context", site.scratch.int_ptr):
                site.scratch = None
    _open.pop(engine, None)


@atexit.register
def _at_exit() -> None:
    """A runtime was left open. Its held work is dropped; what a driver has must end first."""
    for engine in list(_open):
        engine.closing = True
        engine.mailbox.close()
        _stop_threads(engine)
        for lane in engine.completion.lanes:
            if lane.inflight and not lane.unit.lost:
                with contextlib.suppress(api.Error):
                    lane.queue.finish()
        engine.graph.ledger.report()
        leak(engine)


def _after_fork() -> None:
    for engine in _open:
        engine.thread = engine.express_thread = None
        engine.mailbox.close()
        leak(engine)
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
