"""Opening and closing a runtime, and using it from the wrong place."""

import asyncio
import gc
import threading
import weakref

import anyio
import numpy as np
import pytest

import aiocl
from tests.support import SOURCE, ints, settle, threads_in_use, two_devices, until, wrap_driver

pytestmark = pytest.mark.anyio


async def test_a_normal_exit_finishes_all_work_and_joins_its_threads():
    host, before = np.zeros(4, "int32"), threads_in_use()
    async with aiocl.Runtime(two_devices()) as rt:
        program, x = await rt.build(SOURCE), rt.zeros(4, "int32")
        for i in range(300):
            program.add(rt.devices[i // 150], (4,), None, x, 1)
        x.read(out=host)
    assert (host == 300).all()
    assert not [t for t in threads_in_use() - before if t.name.startswith("aiocl")]


@pytest.mark.parametrize("cause", ["exception", "cancellation", "cancelled close"])
async def test_another_exit_withdraws_held_work_and_waits_for_the_rest(faults, gates, cause):
    ops, left = [], anyio.Event()

    async def use():
        with anyio.CancelScope() as scope, pytest.raises(KeyError):
            async with aiocl.Runtime(two_devices()) as rt:
                program, x = await rt.build(SOURCE), rt.zeros(4, "int32")
                running = program.add(rt.devices[0], (4,), None, x, 1)
                await until(lambda: running.event is not None)
                ops.extend([running, x.read(), rt.zeros(4, "int32").read(wait_for=gates.new())])
                if cause == "exception":
                    raise KeyError
                scope.cancel()
                if cause == "cancellation":
                    await anyio.sleep_forever()
        left.set()

    async with anyio.create_task_group() as tasks:
        with faults.latch():
            tasks.start_soon(use)
            await until(lambda: ops and ops[2].done())
            await settle()
            assert not left.is_set()
    ends = await aiocl.gather(*ops, return_exceptions=True)
    assert list(map(type, ends)) == [type(None), aiocl.WithdrawnError, aiocl.WithdrawnError]


async def test_it_may_be_opened_in_one_task_and_closed_in_others():
    rt = aiocl.Runtime(two_devices())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rt.open)
    op = rt.array(ints(4)).read()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rt.aclose)
        tasks.start_soon(rt.aclose)
    await rt.aclose()
    assert (await op).tolist() == [0, 1, 2, 3]


async def test_a_runtime_that_is_not_open_refuses_everything():
    rt = aiocl.Runtime(two_devices())
    with pytest.raises(aiocl.ClosedError, match="async with"):
        rt.zeros(4, "int32")
    async with rt:
        a, program, x = rt.devices[0], await rt.build(SOURCE), rt.zeros(4, "int32")
        await program.add(a, (4,), None, x, 1)
    for use in [
        lambda: program.add(a, (4,), None, x, 1),
        lambda: a.write(x, ints(4)),
        lambda: a.fill(x, 1),
        lambda: rt.array(ints(4)),
        lambda: rt.build(SOURCE),
        lambda: rt.pinned(4, "int32"),
        x.read,
        rt.finish,
        rt.open,
    ]:
        with pytest.raises(aiocl.ClosedError):
            await use()
    x.release()
    assert rt.stats().devices[0].kernels == 1


async def test_a_cancelled_open_leaves_no_thread():
    before = threads_in_use()
    with anyio.move_on_after(0.001):
        async with aiocl.Runtime(two_devices()):
            await anyio.sleep_forever()
    assert not [t for t in threads_in_use() - before if t.name.startswith("aiocl")]


async def test_closing_during_a_build_does_not_hang_the_builder():
    async def build():
        with pytest.raises(aiocl.ClosedError):
            await rt.build(SOURCE + '#include "absent.h"')

    async with anyio.create_task_group() as tasks, aiocl.Runtime(two_devices()) as rt:
        tasks.start_soon(build)


async def test_a_forgotten_runtime_stops_its_threads():
    before = threads_in_use()
    rt = await aiocl.Runtime(two_devices()).open()
    threads = [t for t in threads_in_use() - before if t.name.startswith("aiocl")]
    host = np.zeros(4, "int32")
    rt.array(ints(4, 1)).read(out=host)
    del rt
    await settle()
    gc.collect()
    await until(lambda: threads_in_use().isdisjoint(threads))
    assert host.all()


async def test_finish_waits_only_for_what_came_before_it(rt, gates):
    first, finished = gates.new(), anyio.Event()

    async def finish(task_status):
        task_status.started()
        await rt.finish()
        finished.set()

    rt.zeros(4, "int32").read(wait_for=first)
    async with anyio.create_task_group() as tasks:
        await tasks.start(finish)
        later = rt.zeros(4, "int32").read(wait_for=gates.new())
        await settle()
        assert not finished.is_set()
        gates.open(first)
    assert not later.done()
    assert rt.stats().pending == 1


async def test_an_await_in_another_thread_and_any_call_in_a_device_call_raise(rt, program):
    a, x = rt.devices[0], rt.zeros(4, "int32")
    op = program.add(a, (4,), None, x, 1)
    await op

    async def awaiting():
        await op

    for use in (awaiting, rt.aclose):
        with pytest.raises(aiocl.WrongLoopError, match="another thread"):
            await anyio.to_thread.run_sync(anyio.run, use)
    for use in [
        lambda: program.add(a, (4,), None, x, 1),
        lambda: a.fill(x, 1),
        lambda: rt.zeros(4, "int32"),
        lambda: rt.wait(op),
        lambda: rt.submit(op),
        x.read,
        op.withdraw,
    ]:
        with pytest.raises(aiocl.WrongLoopError, match="device.call"):
            await a.call(lambda queue, use=use: use())
    assert (await x.read() == 1).all()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("other", ["asyncio", "trio"])
def test_another_loop_of_the_same_thread_may_use_it(anyio_backend, other, gates):
    async def job(device, k):
        x = rt.zeros(1, "int32")
        program.add(device, (1,), None, x, k)
        return (await x.read())[0]

    async def use():
        device, x = rt.devices[0], rt.zeros(1, "int32")
        await rt.throttle()
        fresh = await rt.build(SOURCE + " ")
        async with rt.scope():
            op = fresh.add(device, (1,), None, x, 1, wait_for=gates.new())
            threading.Timer(0.02, gates.open).start()
            await aiocl.gather(op)
        await rt.pinned(4, "int32")
        await rt.finish()
        return [*await x.read(), *await rt.map(job, [2, 3])]

    home = asyncio.new_event_loop()
    rt = home.run_until_complete(aiocl.Runtime(two_devices()).open())
    try:
        program = home.run_until_complete(rt.build(SOURCE))
        home.run_until_complete(rt.throttle())
        assert anyio.run(use, backend=other) == [1, 2, 3]
    finally:
        home.run_until_complete(rt.aclose())
        home.close()


def test_a_runtime_that_is_dropped_as_its_loop_ends_stops_its_threads():
    async def main():
        rt = await aiocl.Runtime(two_devices()).open()
        rt.devices[0].fill(rt.empty(4, "int32"), 1)

    before = threads_in_use()
    asyncio.run(main())
    threads = [t for t in threads_in_use() - before if t.name.startswith("aiocl")]
    gc.collect()
    asyncio.run(until(lambda: threads_in_use().isdisjoint(threads)))
    assert not [t for t in threads_in_use() - before if t.name.startswith("aiocl")]


async def test_a_finaliser_inside_an_enqueue_may_release_but_not_enqueue(rt, program, monkeypatch):
    a, x, y = rt.devices[0], rt.zeros(4, "int32"), rt.zeros(4, "int32")
    await aiocl.gather(a.prefetch(x), a.prefetch(y))

    def with_a_finaliser(real, *args):
        y.release()
        with pytest.raises(aiocl.Error, match="finaliser"):
            a.fill(x, 9)
        return real(*args)

    wrap_driver(monkeypatch, "launch", with_a_finaliser)
    program.add(a, (4,), None, x, 1)
    assert (await x.read() == 1).all()
    assert rt.stats().devices[0].memory_used == x.nbytes


async def test_a_finaliser_that_runs_in_a_helper_thread_may_release(rt):
    a, x, y = rt.devices[0], rt.empty((1000, 1000), "int32"), rt.zeros(4, "int32")
    await a.prefetch(y)
    host = np.asfortranarray(np.ones(x.shape, "int32"))
    weakref.finalize(host, y.release)
    a.write(x, host)
    del host
    await a.prefetch(x)
    await until(lambda: rt.stats().devices[0].memory_used == x.nbytes)
