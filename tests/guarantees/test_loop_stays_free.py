"""The runtime never blocks the loop, and work advances without being awaited."""

import gc
import threading

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from aiocl._build import compiler
from aiocl._driver import api, blocks
from tests.guarantees.sizes import LARGE, SIZES
from tests.support import SOURCE, ints, pool_nothing, settle, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]


class Stall:
    """Makes a driver call block until the loop lets it go, which a blocked loop cannot."""

    def __init__(self, monkeypatch, owner, name):
        self.entered, self.freed = threading.Event(), threading.Event()
        self.threads = set()
        real, loop_thread = getattr(owner, name), threading.current_thread()

        def stalling(*args, **kwargs):
            self.threads.add(threading.current_thread())
            self.entered.set()
            if threading.current_thread() is not loop_thread:
                self.freed.wait(60)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, stalling)

    async def free(self):
        await until(self.entered.is_set)
        self.freed.set()
        assert threading.current_thread() not in self.threads


async def test_kernels_run_while_the_compiler_is_stuck(rt, program, monkeypatch):
    stall = Stall(monkeypatch, compiler.Binary, "__init__")
    x = rt.zeros(4, "int32")
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(rt.build, SOURCE + "\n")
        await until(stall.entered.is_set)
        await program.add(rt.devices[0], (4,), None, x, 1)
        await stall.free()
    assert (await x.read() == 1).all()


async def test_memory_is_released_off_the_loop(rt, monkeypatch):
    stall = Stall(monkeypatch, blocks.Block, "release")
    pool_nothing(rt.devices[0])
    x = rt.empty(LARGE, "int32")
    await rt.devices[0].fill(x, 1)
    x.release()
    await stall.free()
    assert rt.stats().devices[0].memory_used == 0


async def test_a_large_array_in_an_odd_layout_is_packed_off_the_loop(rt, monkeypatch):
    stall = Stall(monkeypatch, np, "copyto")
    x = rt.empty(LARGE, "int32")
    rt.devices[0].write(x, ints(LARGE)[::-1])
    await stall.free()
    assert_array_equal(await x.read(), ints(LARGE)[::-1])


async def test_the_loop_never_waits_for_an_unfinished_command(rt, program, faults, monkeypatch):
    wait, loop_thread, blocked = api.wait, threading.current_thread(), []

    def waiting(event):
        if threading.current_thread() is loop_thread and api.query(event, api.STATUS) > 0:
            blocked.append(event)
        else:
            wait(event)

    monkeypatch.setattr(api, "wait", waiting)
    a, b = rt.devices
    x = rt.zeros(LARGE, "int32")
    await a.prefetch(x)
    with faults.latch():
        for _ in range(500):
            program.add(a, (4,), None, x, 1)
        program.add(b, (4,), None, x, 1)
        result = x.read()
        x.release()
        await settle()
        assert not result.done()
    assert (await result)[0] == 501
    assert not blocked


async def test_work_finishes_with_nobody_awaiting_or_polling(rt, program):
    a, b = rt.devices
    for n in SIZES:
        x, host = rt.empty(n, "int32"), np.zeros(n, "int32")
        a.write(x, ints(n))
        for step in range(200):
            program.add(b if step == 100 else a, (1,), None, x, 1)
        x.read(out=host)
        await until(lambda host=host: host[0] == 200)
        await rt.finish()
        assert_array_equal(host[1:], ints(n)[1:])


async def test_a_foreign_event_is_noticed_with_nobody_awaiting(rt, gates):
    host = np.zeros(4, "int32")
    rt.array(ints(4, 1)).read(out=host, wait_for=gates.new())
    await settle()
    assert not host.any()
    gates.open()
    await until(host.all)


@pytest.mark.parametrize("release", [False, True])
async def test_ops_and_buffers_may_be_dropped_or_released_while_in_use(rt, gates, release):
    a, b = rt.devices
    for n in SIZES:
        x, y, z = (rt.empty(n, "int32") for _ in range(3))
        await a.write(x, ints(n))
        a.copy(y, x, wait_for=gates.new())
        b.copy(z, y)
        result = z.read()
        if release:
            x.release()
            y.release()
        del x, y, z
        gc.collect(0)
        # These would take over the dropped memory, if it were given back too soon.
        await a.fill(rt.empty(n, "int32"), -1)
        await b.fill(rt.empty(n, "int32"), -1)
        gates.open()
        assert_array_equal(await result, ints(n))


async def test_a_buffer_may_be_dropped_on_another_thread(rt):
    holder = [rt.empty(1000, "int32")]
    await rt.devices[0].fill(holder[0], 1)
    assert rt.stats().devices[0].memory_used == 4000
    thread = threading.Thread(target=holder.clear)
    thread.start()
    thread.join()
    await until(lambda: rt.stats().devices[0].memory_used == 0)
