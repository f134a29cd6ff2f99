"""Bookkeeping grows with pending Ops and live Buffers, never with history."""

import gc
import logging
import threading
import weakref

import anyio
import numpy as np
import pytest

import aiocl
from aiocl._commands import builds
from tests.support import ints, until

pytestmark = pytest.mark.anyio


def footprint(*roots):
    """The number of references in the containers and aiocl objects that `roots` lead to."""
    gc.collect()
    seen, stack, count = set(), list(roots), 0
    while stack:
        thing = stack.pop()
        count += 1
        module = type(thing).__module__
        if id(thing) not in seen and (
            isinstance(thing, dict | list | set | tuple | BaseException)
            or module.startswith(("aiocl", "collections", "weakref", "_weakrefset"))
        ):
            seen.add(id(thing))
            stack += gc.get_referents(thing)
    return count


async def growth(step, *roots):
    """How much a further 300 steps add, after 100 to warm up."""
    sizes = []
    for steps in (range(100), range(100, 400)):
        for i in steps:
            await step(i)
        sizes.append(footprint(*roots))
    return sizes[1] - sizes[0]


FLAT = 150  # Less than one reference for each step.


async def test_readers_of_a_buffer_that_is_never_written_are_forgotten(rt, program):
    x, y = rt.array(ints(8)), rt.zeros(8, "int32")

    async def step(i):
        program.mix_in(rt.devices[0], (8,), None, x, y)
        await aiocl.gather(x.read(), y.read())

    assert await growth(step, rt, x, y, program) < FLAT


async def test_range_fragments_merge_again(rt):
    x = rt.empty(1000, "int32")
    rt.devices[0].fill(x, 0)

    async def step(i):
        rt.devices[0].fill(x[2 * i : 2 * i + 1], i)
        await x[2 * i : 2 * i + 2].read()

    assert await growth(step, rt, x) < FLAT


async def test_buffers_and_lent_arrays_are_forgotten(rt):
    hosts = np.zeros((400, 8), "int32")

    async def step(i):
        x = rt.array(ints(8), copy=False)
        rt.devices[i % 2].write(x, hosts[i])
        await x.read(out=hosts[i])

    assert await growth(step, rt) < FLAT
    assert [device.memory_used for device in rt.stats().devices] == [0, 0]


async def test_unseen_failures_do_not_pile_up(rt, faults, caplog):
    caplog.set_level(logging.CRITICAL, "aiocl")
    faults.refuse("fill", -5, times=-1)

    async def step(i):
        x = rt.empty(8, "int32")
        rt.devices[0].fill(x, 1)
        await until(x.read(out=np.zeros(8, "int32")).done)

    assert await growth(step, rt) < FLAT
    with pytest.raises(aiocl.DeviceError):
        await rt.finish()


@pytest.mark.parametrize("history", ["waits", "finishes", "withdrawals"])
async def test_history_beside_one_stuck_op_is_forgotten(rt, gates, history):
    x = rt.array(ints(8))
    stuck = x.read(wait_for=gates.new())

    async def step(i):
        await x.read()
        if history == "withdrawals":
            x.read(wait_for=stuck).withdraw()
        waits = (
            [rt.finish] if history == "finishes" else [lambda: stuck, lambda: aiocl.gather(stuck)]
        )
        for wait in waits:
            with anyio.move_on_after(0):
                await wait()

    assert await growth(step, rt, x, stuck) < FLAT


async def test_old_builds_are_forgotten(rt, monkeypatch):
    monkeypatch.setattr(builds, "_RECENT", 2)
    sizes = []
    for k in range(6):
        await rt.build(f"kernel void k{k}(global int *x) {{}}", devices=rt.devices[0])
        footprint()
        sizes.append(len(rt._engine.builds.every))
    assert max(sizes) <= 3


async def test_a_finished_op_keeps_only_its_result(rt, program):
    a = rt.devices[0]
    host, x = ints(8), rt.empty(8, "int32")
    ops = [a.write(x, host), program.add(a, (8,), None, x, 1), x.read()]
    lent, result = weakref.ref(host), weakref.ref(await ops[-1])
    del host, x
    gc.collect()
    assert lent() is None
    assert rt.stats().devices[0].memory_used == 0
    assert result() is await ops[-1]
    del ops
    gc.collect()
    assert result() is None


async def test_threads_do_not_grow_with_the_work(rt, gates):
    before = threading.active_count()
    ops = [
        rt.devices[i % 2].write(rt.empty(8, "int32"), ints(16)[::2], wait_for=gates.new())
        for i in range(200)
    ]
    gates.open()
    await aiocl.gather(*ops)
    assert threading.active_count() - before < 30
