"""`map`, `imap` and `run` on real devices. test_balancer.py judges their timing."""

import asyncio
import collections
import contextvars
import functools
import gc
import itertools
import sys

import anyio
import pytest

import aiocl
from tests.support import SOURCE, compute_queue, ints, settle, two_devices, until

everywhere = pytest.mark.anyio


async def plus_one(device, item):
    rt = device.runtime
    program = await rt.build(SOURCE)
    x = rt.array(ints(1, item))
    program.add(device, (1,), None, x, 1)
    return int((await x.read())[0])


async def echo(device, item):
    await anyio.lowlevel.checkpoint()
    return item


async def where(device, item):
    await anyio.lowlevel.checkpoint()
    return device


class Held:
    """A job that waits for `go`, and keeps count."""

    def __init__(self):
        self.go = anyio.Event()
        self.running = collections.Counter()
        self.started = []
        self.cancelled = []

    async def __call__(self, device, item):
        self.started.append(item)
        self.running[device] += 1
        try:
            await self.go.wait()
            return item
        except anyio.get_cancelled_exc_class():
            self.cancelled.append(item)
            raise
        finally:
            self.running[device] -= 1

    async def only_the_first(self, device, item):
        return await (self if item == 0 else echo)(device, item)


async def assert_every_slot_is_free(rt):
    held = Held()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(functools.partial(rt.map, held, range(4), per_device=2))
        await until(lambda: held.running.total() == 4)
        held.go.set()
    assert sorted(held.started) == [0, 1, 2, 3]


@everywhere
async def test_map_returns_results_in_order_from_all_devices(rt):
    assert await rt.map(plus_one, range(100)) == list(range(1, 101))
    assert all(device.kernels for device in rt.stats().devices)
    assert sum(device.kernels for device in rt.stats().devices) == 100


@everywhere
async def test_items_come_from_any_iterable_even_an_empty_one(rt):
    async def arriving(count):
        for item in range(count):
            await anyio.lowlevel.checkpoint()
            yield item

    for count in (0, 1, 130):
        for source in (range, ints, arriving, lambda n: iter(range(n))):
            assert await rt.map(echo, source(count)) == list(range(count))
            async with rt.imap(echo, source(count)) as results:
                assert [result async for result in results] == list(range(count))


@everywhere
async def test_devices_and_per_device_are_obeyed(rt):
    a, b = rt.devices
    assert set(await rt.map(where, range(20), devices=[b])) == {b}
    assert await rt.run(where, None, devices=a) is a
    held = Held()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(functools.partial(rt.map, held, range(50), per_device=5))
        await until(lambda: held.running.total() >= 10)
        await settle()
        assert held.running == {a: 5, b: 5}
        held.go.set()


@everywhere
async def test_an_unordered_imap_does_not_wait_for_the_first_item(rt):
    held = Held()
    async with rt.imap(held.only_the_first, range(200), ordered=False) as results:
        assert sorted([await anext(results) for _ in range(199)]) == list(range(1, 200))
        held.go.set()
        assert [result async for result in results] == [0]


@everywhere
@pytest.mark.parametrize("ordered", [True, False])
async def test_imap_runs_only_so_far_ahead_of_its_reader(rt, ordered):
    endless = itertools.count()
    async with rt.imap(echo, endless, ordered=ordered) as results:
        for _ in range(300):
            await anext(results)
        await settle()
    assert 300 <= next(endless) < 400


@everywhere
async def test_imap_keeps_nothing_of_past_items(rt):
    class Item:
        alive = 0

        def __init__(self):
            Item.alive += 1

        def __del__(self):
            Item.alive -= 1

    objects = []
    async with rt.imap(echo, (Item() for _ in range(3001)), idempotent=True) as results:
        for count in range(3001):
            await anext(results)
            if count in (500, 2500):
                gc.collect()
                objects.append(len(gc.get_objects()))
                assert Item.alive < 100
    assert objects[1] - objects[0] < 1000


@everywhere
async def test_a_timeout_on_one_result_loses_none(rt):
    held = Held()
    async with rt.imap(held, range(5)) as results:
        with anyio.move_on_after(0.01):
            await anext(results)
        held.go.set()
        assert [result async for result in results] == list(range(5))


@everywhere
@pytest.mark.parametrize("how", ["map", "imap"])
async def test_the_first_error_cancels_the_rest_and_is_raised_bare(rt, how):
    held = Held()

    async def job(device, item):
        if item == 2:
            await until(lambda: held.running.total() == 3)
            raise KeyError(item)
        await held(device, item)

    with pytest.raises(KeyError, match="2"):
        if how == "map":
            await rt.map(job, itertools.count(), per_device=2)
        else:
            async with rt.imap(job, itertools.count(), per_device=2) as results:
                await anext(results)
    assert sorted(held.started) == sorted(held.cancelled) == [0, 1, 3]
    await assert_every_slot_is_free(rt)


@everywhere
async def test_a_failed_map_leaves_no_op_task_or_memory(rt, program, gates):
    waiting = []

    async def job(device, item):
        x = rt.zeros(1000, "int32")
        await program.add(device, x.shape, (1,), x, 1)
        if item == 3:
            await until(lambda: len(waiting) == 3)
            raise KeyError(item)
        waiting.append(item)
        await program.add(device, x.shape, (1,), x, 1, wait_for=gates.new())

    tasks = len(anyio.get_running_tasks())
    with pytest.raises(KeyError):
        await rt.map(job, range(100), per_device=2)
    assert len(anyio.get_running_tasks()) == tasks
    gates.open()
    await rt.finish()
    gc.collect()
    assert [(device.kernels, device.memory_used) for device in rt.stats().devices] == [(2, 0)] * 2


@everywhere
@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("count", [0, 10, 200])
async def test_imap_gives_the_earlier_results_before_the_error_of_its_items(rt, ordered, count):
    def frames():
        yield from range(count)
        raise EOFError

    async def arriving():
        for frame in frames():
            yield frame

    async def slow(device, item):
        await anyio.sleep(0.001)
        return item

    for source in frames, arriving:
        got = []
        with pytest.raises(EOFError):
            async with rt.imap(slow, source(), ordered=ordered) as results:
                async for result in results:
                    got.append(result)
        assert (got if ordered else sorted(got)) == list(range(count))
    await assert_every_slot_is_free(rt)


@everywhere
async def test_errors_of_the_items_the_body_and_the_progress_function_are_bare(rt):
    with pytest.raises(ZeroDivisionError):
        await rt.map(echo, (1 / (70 - item) for item in range(100)))
    with pytest.raises(ZeroDivisionError):
        await rt.map(echo, range(100), progress=lambda done, total: 1 / (5 - done))
    with pytest.raises(ZeroDivisionError):
        async with rt.imap(echo, range(100)) as results:
            _ = 1 / await anext(results)
    await assert_every_slot_is_free(rt)


@everywhere
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_failed_op_fails_its_job_even_if_not_awaited(rt, program, faults, idempotent):
    async def job(device, item):
        program.add(device, (1,), None, rt.zeros(1, "int32"), 1)

    faults.refuse("launch", -54)
    with pytest.raises(aiocl.DeviceError) as caught:
        await rt.run(job, None, idempotent=idempotent)
    assert caught.value.code == -54


@everywhere
async def test_a_job_cannot_end_a_stream_silently(rt):
    async def job(device, item):
        raise StopAsyncIteration

    with pytest.raises(RuntimeError, match="StopAsyncIteration"):
        async with rt.imap(job, range(3)) as results:
            await anext(results, None)


@pytest.mark.asyncio
async def test_a_job_that_awaits_a_cancelled_future_fails_the_map():
    future = asyncio.get_running_loop().create_future()
    future.cancel()

    async def items():
        yield await future

    async with aiocl.Runtime(two_devices()) as rt:
        with pytest.raises(RuntimeError, match="CancelledError"):
            await rt.map(lambda device, item: future, range(3))
        with pytest.raises(RuntimeError, match="CancelledError"):
            await rt.map(echo, items())


def ways_to_start(rt, job):
    return [
        functools.partial(rt.map, job, range(100)),
        functools.partial(rt.map, job, range(100), idempotent=True),
        functools.partial(rt.run, job, 0),
        functools.partial(rt.run, job, 0, idempotent=True),
    ]


@everywhere
async def test_cancelling_at_any_moment_cancels_the_jobs_and_frees_their_slots(rt):
    held = Held()
    for start, turns in itertools.product(ways_to_start(rt, held), range(8)):
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(start)
            for _ in range(turns):
                await anyio.lowlevel.checkpoint()
            tasks.cancel_scope.cancel()
        assert len(held.started) == len(held.cancelled)
    assert held.cancelled
    await assert_every_slot_is_free(rt)


@pytest.mark.asyncio
async def test_task_cancel_at_any_moment_does_the_same():
    async with aiocl.Runtime(two_devices()) as rt:
        held = Held()
        for start, turns in itertools.product(ways_to_start(rt, held), range(8)):
            tasks = [asyncio.create_task(start()) for _ in range(3)]
            for _ in range(turns):
                await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert all(task.cancelled() for task in tasks)
            assert len(held.started) == len(held.cancelled)
        await assert_every_slot_is_free(rt)


@everywhere
async def test_leaving_an_imap_cancels_its_jobs(rt):
    held = Held()
    async with rt.imap(held, range(100)):
        await until(lambda: held.running.total() == 2)
    assert sorted(held.cancelled) == [0, 1]
    await assert_every_slot_is_free(rt)


@everywhere
async def test_a_nested_job_uses_its_parents_slot(rt):
    async def parent(device, item):
        inner = await rt.map(where, range(5))
        return {device, await rt.run(where, None), *inner}

    assert all(len(used) == 1 for used in await rt.map(parent, range(8), per_device=1))


@everywhere
async def test_nested_jobs_may_name_another_device_without_deadlock(rt):
    async def parent(device, item):
        other = rt.devices[1 - device.index]
        return await rt.run(where, None, devices=other) is other

    assert await rt.map(parent, range(20), per_device=4) == [True] * 20


@everywhere
@pytest.mark.parametrize("idempotent", [False, True])
async def test_run_refuses_a_job_past_max_waiting(rt, idempotent):
    held = Held()
    run = functools.partial(rt.run, held, devices=rt.devices[0], idempotent=idempotent)
    async with anyio.create_task_group() as tasks:
        for item in range(5):  # Three run and two wait.
            tasks.start_soon(functools.partial(run, item, max_waiting=2))
        await until(lambda: held.running.total() == 3)
        await settle()
        with pytest.raises(aiocl.OverloadedError, match="max_waiting"):
            await run(5, max_waiting=2)
        held.go.set()
    assert await run(6, max_waiting=0) == 6
    assert sorted(held.started) == [0, 1, 2, 3, 4, 6]


@everywhere
async def test_a_progress_function_gets_the_counts(rt):
    calls = []
    await rt.map(echo, range(3), progress=lambda *counts: calls.append(counts))
    assert calls == [(1, 3), (2, 3), (3, 3)]
    calls.clear()
    await rt.map(echo, iter(range(200)), progress=lambda *counts: calls.append(counts))
    assert (calls[0], calls[-1], len(calls)) == ((1, None), (200, 200), 200)


@everywhere
async def test_progress_true_shows_a_bar(rt, capsys, monkeypatch):
    tqdm = pytest.importorskip("tqdm").tqdm
    monkeypatch.setattr(tqdm, "monitor_interval", 0)  # Its thread would outlive the test.
    await rt.map(echo, range(7), progress=True)
    assert "7/7" in capsys.readouterr().err
    assert await rt.map(echo, tqdm(iter([1, 2]))) == [1, 2]


@everywhere
async def test_progress_true_without_tqdm_says_what_to_install(rt, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="needs tqdm"):
        await rt.map(echo, range(7), progress=True)


@everywhere
async def test_losing_a_device_loses_no_idempotent_item(rt, faults):
    victim = rt.devices[1]

    async def job(device, item):
        if device is victim and item >= 3 and not victim.lost:
            faults.lose(victim)
        elif device is not victim:
            await until(lambda: victim.lost)  # So that it has jobs in flight when it goes.
        return await plus_one(device, item)

    assert await rt.map(job, range(40), idempotent=True, per_device=3) == list(range(1, 41))
    assert victim.lost
    await rt.finish()
    assert await rt.map(plus_one, range(10)) == list(range(1, 11))


@everywhere
async def test_a_loss_that_the_map_made_good_is_not_raised_later(rt, faults):
    async def job(device, item):
        x, y = rt.empty(1, "int32"), rt.empty(1, "int32")
        device.write(x, ints(1, item))
        device.write(y, ints(1, item))
        return (await x.read() + await y.read())[0]

    faults.lose(rt.devices[1])
    assert await rt.map(job, range(10), idempotent=True) == list(range(0, 20, 2))
    await rt.finish()


@everywhere
async def test_a_loss_reaches_every_job_that_left_its_ops_to_the_scope(rt, program, faults):
    victim, out = rt.devices[1], ints(12) * 0

    async def job(device, item):
        x = rt.zeros(1, "int32")
        program.add(device, (1,), None, x, item + 1)
        x.read(out=out[item : item + 1])

    faults.fail("launch", -9999, when=lambda queue, *_: queue is compute_queue(victim))
    async with anyio.create_task_group() as tasks:
        with faults.latch():
            start = functools.partial(rt.map, job, range(12), idempotent=True, per_device=3)
            tasks.start_soon(start)
            await until(lambda: rt.stats().devices[1].kernels)
            await settle()
    assert victim.lost
    assert list(out) == list(range(1, 13))


@everywhere
async def test_every_job_that_a_loss_hits_raises_it(rt, program, faults):
    raised = []

    async def job(device, item):
        program.add(device, (1,), None, rt.zeros(1, "int32"), 1)

    async def run(item):
        try:
            await rt.run(job, item, devices=rt.devices[0])
        except aiocl.DeviceLostError:
            raised.append(item)

    faults.fail("launch", -9999)
    async with anyio.create_task_group() as tasks:
        with faults.latch():
            for item in range(3):
                tasks.start_soon(run, item)
            await until(lambda: rt.stats().pending >= 3 and rt.stats().devices[0].kernels)
            await settle()
    assert sorted(raised) == [0, 1, 2]


@everywhere
async def test_a_lost_devices_job_is_not_redone_unless_idempotent(rt, faults):
    faults.lose(rt.devices[0])
    with pytest.raises(aiocl.DeviceLostError):
        await rt.map(plus_one, range(10))
    assert await rt.run(plus_one, 1) == 2


@everywhere
async def test_losing_every_device_raises(rt, faults):
    for device in rt.devices:
        faults.lose(device)
    with pytest.raises(aiocl.DeviceLostError):
        await rt.map(plus_one, range(10), idempotent=True)
    with pytest.raises(aiocl.DeviceLostError):
        await rt.run(plus_one, 1)


@everywhere
async def test_a_straggler_is_redone_and_its_result_counted_once(rt, program, faults):
    done = []
    with faults.latch(rt.devices[0]):
        results = await rt.map(
            plus_one, range(20), idempotent=True, progress=lambda n, _: done.append(n)
        )
    assert results == done == list(range(1, 21))
    assert rt.stats().devices[1].kernels == 20


@everywhere
async def test_a_job_never_runs_twice_unless_idempotent(rt):
    held = Held()
    async with rt.imap(held.only_the_first, range(10), ordered=False) as results:
        for _ in range(9):
            await anext(results)
        for _ in range(3):
            await settle()
    assert held.started == [0]


@everywhere
async def test_closing_the_runtime_refuses_waiting_jobs(rt):
    held = Held()
    with pytest.raises(aiocl.ClosedError):
        async with rt.imap(held, range(100)) as results:
            await until(lambda: held.started)
            await rt.aclose()
            await anext(results)
    with pytest.raises(aiocl.ClosedError):
        await rt.run(echo, 1)


@everywhere
async def test_bad_arguments_are_named(rt):
    for error, name, call in [
        (TypeError, "fn", lambda: rt.map([1], echo)),
        (TypeError, "async def", lambda: rt.map(lambda device, item: item, [1])),
        (TypeError, "async def", lambda: rt.run(lambda device, item: item, 1)),
        (TypeError, "items", lambda: rt.map(echo, 5)),
        (ValueError, "per_device", lambda: rt.map(echo, [1], per_device=0)),
        (TypeError, "per_device", lambda: rt.map(echo, [1], per_device=1.5)),
        (TypeError, "progress", lambda: rt.map(echo, [1], progress="yes")),
        (TypeError, "progress", lambda: rt.map(echo, [1], progress=echo)),
        (ValueError, "devices", lambda: rt.map(echo, [1], devices=[])),
        (TypeError, "devices", lambda: rt.run(echo, 1, devices=[0])),
        (ValueError, "cost", lambda: rt.run(echo, 1, cost=0)),
        (ValueError, "cost", lambda: rt.run(echo, 1, cost=float("nan"))),
        (TypeError, "cost", lambda: rt.run(echo, 1, cost="2")),
        (ValueError, "max_waiting", lambda: rt.run(echo, 1, max_waiting=-1)),
    ]:
        with pytest.raises(error, match=name):
            await call()
    await assert_every_slot_is_free(rt)


@everywhere
async def test_devices_may_be_chosen_by_a_selector(rt):
    async def where(device, _):
        return device

    last = rt.devices[-1]
    assert {d.kind for d in await rt.map(where, range(9), devices=last.kind)} == {last.kind}
    assert await rt.run(where, None, devices="1") is last
    with pytest.raises(ValueError, match="'abacus' matches none"):
        await rt.run(where, None, devices="abacus")


@everywhere
async def test_a_stream_read_after_its_block_says_so(rt):
    async with rt.imap(plus_one, range(3)) as results:
        pass
    with pytest.raises(aiocl.ClosedError, match="async with"):
        await anext(results)


async def test_each_job_has_context_variables_of_its_own(rt):
    variable = contextvars.ContextVar("variable", default="caller's")

    async def job(device, item):
        found = variable.get()
        variable.set(item)
        await anyio.lowlevel.checkpoint()
        return found, variable.get()

    assert await rt.map(job, range(50)) == [("caller's", item) for item in range(50)]


async def test_jobs_that_never_await_still_let_the_loop_run(rt):
    async def job(device, item):
        return item

    with anyio.move_on_after(0.01) as scope:
        await rt.map(job, itertools.count())
    assert scope.cancelled_caught


@pytest.mark.parametrize("how", ["map", "run"])
def test_an_idempotent_job_that_stalls_is_repeated_by_the_clock_alone(how):
    """On plain asyncio, where anyio does not know the loop outside a task."""
    stalled = []

    async def job(device, stalls):
        if stalls and not stalled:
            stalled.append(device)
            await anyio.sleep_forever()
        await anyio.sleep(0.005)
        return device

    async def main():
        async with aiocl.Runtime(two_devices()) as rt, asyncio.timeout(10):
            await rt.map(job, [False] * 20, idempotent=True)
            if how == "map":
                (winner,) = await rt.map(job, [True], idempotent=True)
            else:
                winner = await rt.run(job, True, idempotent=True)
            assert {winner, *stalled} == set(rt.devices)

    asyncio.run(main())
