"""Urgent work goes first, and so does what it waits for."""

import contextlib

import anyio
import numpy as np
import pytest

import aiocl
from aiocl._driver import api
from tests.support import counting_steps, ints, settle, until

pytestmark = pytest.mark.anyio


class Left(Exception):
    pass


@contextlib.asynccontextmanager
async def at(rt, priority):
    """A scope that does not wait. It withdraws nothing that writes an older buffer."""
    with contextlib.suppress(Left):
        async with rt.scope(priority=priority):
            yield
            raise Left


@pytest.fixture
def order(monkeypatch):
    """The `k` of each launch of `add`, as the driver gets them."""
    seen, real = [], api.set_bytes

    def noting(kernel, index, value):
        seen.append(int.from_bytes(value, "little"))
        real(kernel, index, value)

    monkeypatch.setattr(api, "set_bytes", noting)
    return seen


async def resident(rt, count):
    buffers = [rt.empty(4, "int32") for _ in range(count)]
    await aiocl.gather(*(rt.devices[0].fill(x, 0) for x in buffers))
    return buffers


@pytest.fixture
def add(rt, program):
    return lambda x, k, **options: program.add(rt.devices[0], (1,), None, x, k, **options)


async def test_held_launches_go_by_priority_and_then_in_call_order(rt, add, faults, order):
    xs = await resident(rt, 7)
    with faults.latch():
        add(xs[0], 0)
        for k, priority in enumerate([-1, 0, 5, 0, 5, 9], 1):
            async with at(rt, priority):
                add(xs[k], k)
    await rt.finish()
    assert order == [0, 6, 3, 5, 2, 4, 1]


@pytest.mark.parametrize("link", ["data", "wait_for", "another device"])
async def test_what_urgent_work_waits_for_goes_first_too(rt, program, add, faults, order, link):
    x, y, *others = await resident(rt, 30)
    with faults.latch():
        for other in others:
            add(other, 1)
        async with at(rt, -3):
            needed = [add(x, 2) for _ in range(3)]
        async with at(rt, 1):
            if link == "wait_for":
                add(y, 3, wait_for=needed[-1])
            elif link == "data":
                add(x, 3)
            else:
                program.add(rt.devices[1], (1,), None, x, 3)
    await rt.finish()
    assert order[:4] == [1, 2, 2, 2]
    assert (await x.read())[0] == (6 if link == "wait_for" else 9)


@pytest.mark.parametrize("background", [0, -1])
@pytest.mark.parametrize("link", ["write", "read", "another device"])
async def test_withdrawn_ops_hurry_nothing(rt, add, faults, order, link, background):
    x, y, z = await resident(rt, 3)
    request = {
        "write": lambda: add(x, 9),
        "read": x.read,
        "another device": lambda: rt.devices[1].prefetch(x),
    }[link]
    with faults.latch():
        add(z, 0)
        async with at(rt, background):
            for _ in range(20):
                add(x, 1)
        async with at(rt, background + 1):
            for op in [request() for _ in range(40)]:
                op.withdraw()
            add(y, 2)
    await rt.finish()
    assert order[:2] == [0, 2]


async def test_an_op_that_remains_still_hurries_what_a_withdrawn_one_did(rt, add, faults, order):
    x, y, z, w = await resident(rt, 4)
    with faults.latch():
        add(z, 0)
        add(x, 1)
        add(x, 1)
        async with at(rt, 5):
            withdrawn = add(x, 9)
        async with at(rt, 2):
            rt.devices[0].fill(x, 0)  # It needs no data, but must come after the three.
        for priority, buffer in [(1, y), (3, w)]:
            async with at(rt, priority):
                add(buffer, 10 * priority)
        assert withdrawn.withdraw()
    await rt.finish()
    assert order == [0, 30, 1, 1, 10]


async def test_a_chain_that_was_hurried_many_times_yields_to_far_more_urgent_work(
    rt, add, faults, order
):
    x, y, z = await resident(rt, 3)
    with faults.latch():
        add(z, 0)
        for priority in range(40):
            async with at(rt, priority):
                add(x, 1)
        async with at(rt, 65):
            add(y, 2)
    await rt.finish()
    assert order[:2] == [0, 2]


async def test_an_inner_scope_and_a_job_have_the_priority_around_them(rt, add, faults, order):
    xs = await resident(rt, 5)

    async def job(device, k):
        add(xs[k], k)

    async def urgently():
        async with rt.scope(priority=2):
            await rt.run(job, 4)

    async with anyio.create_task_group() as tasks:
        with faults.latch():
            add(xs[0], 0)
            add(xs[1], 1)
            async with at(rt, 1):
                async with at(rt, 0):
                    add(xs[2], 2)
                async with at(rt, None):
                    add(xs[3], 3)
            tasks.start_soon(urgently)
            await until(lambda: rt.stats().pending == 5)
    await rt.finish()
    assert order == [0, 4, 3, 1, 2]


async def test_calls_go_by_priority(rt, gates):
    device, started, gate = rt.devices[0], [], gates.new()
    xs = await resident(rt, 3)
    device.call(lambda queue: gate.wait())
    for priority, x in zip((0, -1, 3), xs, strict=True):
        async with at(rt, priority):
            device.call(lambda queue, x, p: started.append(p), x, priority)
    gates.open()
    await rt.finish()
    assert started == [3, 0, -1]


@pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")
@pytest.mark.limits(memory_limit=4 * 4096)
async def test_urgent_work_gets_memory_first(rt, add, faults, order):
    *others, x = [rt.array(ints(1024)) for _ in range(30)]
    with faults.latch():
        for other in others:
            add(other, 1)
        async with at(rt, 1):
            add(x, 2)
    await rt.finish()
    assert order.index(2) <= 4


@pytest.mark.limits(memory_limit=2 * 4096, spill_limit=0)
async def test_urgent_work_does_not_take_memory_that_earlier_work_could_not_get_back(
    rt, add, faults
):
    kept = [rt.array(ints(1024)) for _ in range(2)]
    with faults.latch():
        reads = []
        for k in range(6):
            x = rt.array(ints(1024))
            add(x, k)
            reads.append(x.read())
        del x
        async with at(rt, 1):
            for each in kept:
                add(each, 9)
    assert [result[0] for result in await aiocl.gather(*reads)] == list(range(6))
    assert [(await each.read())[0] for each in kept] == [9, 9]


async def test_ever_more_urgent_ops_on_one_chain_cost_a_constant_each(rt, add, gates):
    async def cost(count):
        x = rt.zeros(1, "int32")
        add(x, 1, wait_for=gates.new())
        with counting_steps() as steps:
            for priority in range(count):
                async with at(rt, priority):
                    add(x, 1)
        gates.open()
        assert (await x.read())[0] == count + 1
        return steps[0] / count

    assert await cost(1000) < 1.3 * await cost(100)


async def test_urgent_ops_that_come_and_go_behind_one_chain_cost_a_constant_each(rt, add, gates):
    async def cost(count):
        x = rt.zeros(1, "int32")
        add(x, 1, wait_for=gates.new())
        for _ in range(count):
            add(x, 1)
        with counting_steps() as steps:
            async with at(rt, 1):
                for _ in range(count):
                    assert x.read().withdraw()
        gates.open()
        assert (await x.read())[0] == count + 1
        return steps[0] / count

    assert await cost(1000) < 1.3 * await cost(100)


async def test_waiting_jobs_go_by_priority_whatever_their_function(rt):
    device, started, go = rt.devices[0], [], anyio.Event()

    async def blocker(device, item):
        started.append(None)
        await (until(lambda: len(started) == 24) if item else go.wait())  # One slot comes free.

    async def one(device, item):
        started.append(item)

    async def other(device, item):
        started.append(item)

    async def stream(priority):
        async with rt.imap(one, [priority] * 2, devices=device, priority=priority) as results:
            async for _ in results:
                pass

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: rt.map(blocker, range(3), devices=device))
        await until(lambda: len(started) == 3)
        tasks.start_soon(lambda: rt.map(one, [-1] * 9, devices=device, priority=-1))
        tasks.start_soon(lambda: rt.map(other, [0] * 9, devices=device))
        tasks.start_soon(lambda: rt.run(other, 2, devices=device, priority=2))
        tasks.start_soon(stream, 1)
        await settle()
        go.set()
    assert started[3:] == [2, 1, 1, *[0] * 9, *[-1] * 9]


async def test_max_waiting_counts_only_the_jobs_that_go_first(rt):
    device, go = rt.devices[0], anyio.Event()

    async def job(device, item):
        await go.wait()

    def run(priority, most=None):
        return rt.run(job, None, devices=device, priority=priority, max_waiting=most)

    async with anyio.create_task_group() as tasks:
        for _ in range(3 + 4):
            tasks.start_soon(run, 0)
        await anyio.wait_all_tasks_blocked()
        tasks.start_soon(run, 1, 1)
        await anyio.wait_all_tasks_blocked()
        for priority, most in [(1, 1), (0, 5), (-1, 5)]:
            with pytest.raises(aiocl.OverloadedError):
                await run(priority, most)
        go.set()


async def test_max_waiting_costs_the_same_however_many_priorities_wait(rt):
    async def cost(count):
        go = anyio.Event()

        async def job(device, item):
            await go.wait()

        async def run(deadline):
            await rt.run(job, None, devices=rt.devices[0], priority=-deadline, max_waiting=count)

        async with anyio.create_task_group() as tasks:
            with counting_steps() as steps:
                for deadline in range(count):
                    tasks.start_soon(run, deadline)
                await anyio.wait_all_tasks_blocked()
            go.set()
        return steps[0] / count

    assert await cost(600) < 1.3 * await cost(60)


async def test_a_bad_priority_raises_at_the_call(rt):
    async def job(device, item):
        raise AssertionError

    for call in (
        lambda p: rt.scope(priority=p),
        lambda p: rt.imap(job, [1], priority=p),
        lambda p: rt.map(job, [1], priority=p),
        lambda p: rt.run(job, 1, priority=p),
    ):
        for priority, kind in [("high", TypeError), (0.5, TypeError), (1 << 70, ValueError)]:
            with pytest.raises(kind, match="priority must be"):
                await call(priority)
    async with rt.scope(priority=np.int8(-3)):
        pass
