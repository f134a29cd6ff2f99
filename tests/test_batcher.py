"""Gathering requests into batches."""

import asyncio
import contextlib
import gc
import weakref

import anyio
import numpy as np
import pytest

import aiocl
from tests.support import settle, two_devices, until

anyio_test = pytest.mark.anyio


class Adder:
    """A batch function that adds one on the device, and can be held shut."""

    def __init__(self, program):
        self.program = program
        self.batches, self.devices = [], set()
        self.shut = False

    async def __call__(self, device, items):
        self.batches.append(items)
        self.devices.add(device)
        await until(lambda: not self.shut)
        if min(items) < 0:
            raise ValueError(f"{min(items)} is negative")
        x = device.runtime.array(np.resize(np.int32(items), 16))
        self.program.add(device, x.shape, None, x, 1)
        return (await x.read())[: len(items)]


@pytest.fixture
def adder(program):
    return Adder(program)


class Calls:
    def __init__(self, tasks, batcher):
        self.tasks, self.batcher = tasks, batcher
        self.outcomes, self.scopes = {}, {}

    async def start(self, *items):
        for item in items:
            self.tasks.start_soon(self._call, item)
        await until(lambda: all(item in self.scopes for item in items))

    async def _call(self, item):
        with anyio.CancelScope() as self.scopes[item]:
            try:
                self.outcomes[item] = await self.batcher(item)
            except Exception as error:
                self.outcomes[item] = error


@contextlib.asynccontextmanager
async def calling(rt, fn, **options):
    async with aiocl.Batcher(rt, fn, **options) as batcher, anyio.create_task_group() as tasks:
        yield Calls(tasks, batcher)


async def occupy(calls, adder):
    """Fill both slots of a one-device batcher."""
    adder.shut = True
    for count, item in enumerate((100, 101), 1):
        await calls.start(item)
        await until(lambda count=count: len(adder.batches) == count)


@anyio_test
async def test_an_idle_batcher_adds_no_delay(rt, adder):
    async with aiocl.Batcher(rt, adder, max_size=8, max_delay=3600) as batcher:
        assert [await batcher(n) for n in range(3)] == [1, 2, 3]


@anyio_test
async def test_batches_fill_under_load_and_use_all_devices(rt, adder):
    async with calling(rt, adder, max_size=8) as calls:
        await calls.start(*range(200))
    assert calls.outcomes == {n: n + 1 for n in range(200)}
    assert max(map(len, adder.batches)) == 8
    assert len(adder.batches) < 30
    assert adder.devices == set(rt.devices)


@anyio_test
async def test_max_delay_holds_a_partial_batch_only_while_another_runs(rt, adder):
    async with calling(rt, adder, max_size=3, max_delay=3600) as calls:
        adder.shut = True
        await calls.start(0)
        await until(lambda: adder.batches)
        await calls.start(1, 2)
        await settle()
        assert adder.batches == [[0]]
        await calls.start(3)
        await until(lambda: len(adder.batches) == 2)
        await calls.start(4)
        adder.shut = False
    assert [sorted(batch) for batch in adder.batches] == [[0], [1, 2, 3], [4]]


@anyio_test
async def test_cancelled_items_are_dropped(rt, adder):
    async with calling(rt, adder, max_size=8, devices=rt.devices[0]) as calls:
        await occupy(calls, adder)
        await calls.start(1, 2, 3)
        calls.scopes[2].cancel()
        calls.scopes[100].cancel()
        await settle()
        adder.shut = False
    assert sorted(adder.batches[2]) == [1, 3]
    assert calls.outcomes == {101: 102, 1: 2, 3: 4}


@pytest.mark.asyncio
async def test_native_cancellation_at_any_moment_leaves_the_batcher_working():
    async def echo(device, items):
        await asyncio.sleep(0)
        return items

    async with aiocl.Runtime(two_devices()) as rt, aiocl.Batcher(rt, echo, max_size=2) as batcher:
        for turns in list(range(10)) * 3:
            task = asyncio.create_task(batcher(0))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        assert await asyncio.gather(*map(batcher, range(9))) == list(range(9))


@anyio_test
async def test_one_bad_item_does_not_fail_its_neighbours(rt, adder):
    async with calling(rt, adder, max_size=16) as calls:
        await calls.start(*range(-1, 15))
    assert str(calls.outcomes.pop(-1)) == "-1 is negative"
    assert calls.outcomes == {n: n + 1 for n in range(15)}


@anyio_test
async def test_a_failed_batch_is_freed_without_the_collector(rt):
    buffers = []

    async def failing(device, items):
        x = rt.zeros(4, "int32")
        buffers.append(weakref.ref(x))
        raise KeyError

    gc.disable()
    try:
        async with aiocl.Batcher(rt, failing, max_size=2) as batcher:
            with contextlib.suppress(KeyError):
                await batcher(1)
            await settle()
            assert buffers[0]() is None
    finally:
        gc.enable()


@anyio_test
async def test_past_max_waiting_a_call_is_refused(rt, adder):
    async with calling(rt, adder, max_size=8, max_waiting=2, devices=rt.devices[0]) as calls:
        await occupy(calls, adder)
        await calls.start(1, 2)
        with pytest.raises(aiocl.OverloadedError, match="max_waiting"):
            await calls.batcher(3)
        adder.shut = False
    assert calls.outcomes == {100: 101, 101: 102, 1: 2, 2: 3}


@anyio_test
@pytest.mark.parametrize("results", [None, [], [1, 2], {"a": 1}, {1}, np.array(1)], ids=repr)
async def test_anything_but_one_result_per_item_is_an_error(rt, results):
    async def wrong(device, items):
        return results

    async with aiocl.Batcher(rt, wrong, max_size=8) as batcher:
        with pytest.raises(ValueError, match="returned .* for 1 items"):
            await batcher(1)


@anyio_test
async def test_a_batch_belongs_to_no_scope(rt, gates):
    ops = []

    async def fill(device, items):
        ops.append(device.fill(rt.empty(4, "int32"), 1, wait_for=gates.new()))
        return items

    async with contextlib.AsyncExitStack() as stack:
        with pytest.raises(KeyError):
            async with rt.scope():
                batcher = await stack.enter_async_context(aiocl.Batcher(rt, fill, max_size=2))
                tasks = await stack.enter_async_context(anyio.create_task_group())
                tasks.start_soon(batcher, 1)
                await until(lambda: ops)
                raise KeyError
        gates.open()
        assert await ops[0] is None


@anyio_test
async def test_jobs_that_hold_every_slot_can_call_a_batcher(rt, adder):
    async with aiocl.Batcher(rt, adder, max_size=8) as batcher:
        results = await rt.map(lambda _, n: batcher(n), range(30), per_device=3)
    assert results == list(range(1, 31))


@anyio_test
async def test_a_lost_device_loses_no_item_until_it_is_the_last(rt, adder, faults):
    faults.lose(rt.devices[0])
    async with calling(rt, adder, max_size=4) as calls:
        await calls.start(*range(40))
        await until(lambda: len(calls.outcomes) == 40)
        assert calls.outcomes == {n: n + 1 for n in range(40)}
        assert rt.devices[0].lost
        faults.lose(rt.devices[1])
        for _ in range(2):
            with pytest.raises(aiocl.DeviceLostError):
                await calls.batcher(1)


@anyio_test
@pytest.mark.parametrize("normal", [True, False])
async def test_only_a_normal_exit_answers_accepted_items(rt, adder, normal):
    async with anyio.create_task_group() as tasks:
        with contextlib.suppress(KeyError):
            async with aiocl.Batcher(rt, adder, max_size=2) as batcher:
                calls, adder.shut = Calls(tasks, batcher), True
                await calls.start(*range(20))
                if not normal:
                    raise KeyError
                adder.shut = False
    assert len(calls.outcomes) == 20
    for item, outcome in calls.outcomes.items():
        assert outcome == item + 1 if normal else isinstance(outcome, aiocl.ClosedError)
    with pytest.raises(aiocl.ClosedError, match="not open"):
        await batcher(1)


@anyio_test
async def test_closing_the_runtime_fails_waiting_items(rt, adder):
    async with calling(rt, adder, max_size=2) as calls:
        adder.shut = True
        await calls.start(*range(20))
        await rt.aclose()
        adder.shut = False
    assert [type(outcome) for outcome in calls.outcomes.values()] == [aiocl.ClosedError] * 20


@anyio_test
@pytest.mark.parametrize(
    "option",
    [{"max_size": 0}, {"max_size": 1.5}, {"max_delay": -1}, {"max_delay": "1"}, {"max_waiting": 0}],
    ids=str,
)
async def test_a_bad_option_is_named(rt, adder, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        aiocl.Batcher(rt, adder, **{"max_size": 1, **option})


@pytest.mark.asyncio
async def test_a_cancelled_task_awaited_by_the_function_fails_only_its_item():
    async def fn(device, items):
        if 0 in items:
            future = asyncio.get_running_loop().create_future()
            future.cancel()
            await future
        return items

    async with aiocl.Runtime(two_devices()) as rt, aiocl.Batcher(rt, fn, max_size=4) as batcher:
        bad, good = await asyncio.gather(batcher(0), batcher(1), return_exceptions=True)
    assert ("CancelledError" in str(bad), type(bad), good) == (True, RuntimeError, 1)


async def test_a_plain_function_is_told_to_be_async(rt):
    async with aiocl.Batcher(rt, lambda device, items: items, max_size=4) as batcher:
        with pytest.raises(TypeError, match="must be an `async def"):
            await batcher(1)
