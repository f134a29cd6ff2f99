"""A full device and a full spill store: Ops wait their turn, and fail only when none could run."""

import time

import anyio
import numpy as np
import pytest

import aiocl
from tests.memory.support import N, room_for
from tests.support import ints, settle, two_devices

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.usefixtures("either_driver"),
    room_for(2, spill_limit=0),
]


@pytest.fixture
def small(rt):
    return rt.devices[0]


async def test_pooled_memory_is_given_back_to_make_room(rt, small):
    await small.fill(rt.empty(N, "int32"), 1)
    assert rt.stats().devices[0].memory_pooled
    x = rt.empty(2 * N, "int32")
    small.fill(x, 2)
    assert (await x.read() == 2).all()


async def test_an_op_waits_for_memory_that_running_work_will_free(rt, program, small, faults):
    x, y = rt.zeros(2 * N, "int32"), rt.empty(N, "int32")
    await small.prefetch(x)
    with faults.latch():
        program.add(small, (4,), None, x, 1)
        x.release()
        starved = small.fill(y, 2)
        await settle()
        assert not starved.done()
    assert (await y.read() == 2).all()


async def test_a_stream_much_larger_than_the_device_gets_through(rt, program, small):
    results = []
    for k in range(20):
        x, y = rt.array(ints(N, k)), rt.zeros(N, "int32")
        program.mix_in(small, (N,), None, x, y)
        results.append(y.read())
    del x, y
    assert [result[0] for result in await aiocl.gather(*results)] == list(range(20))


async def test_the_device_works_again_once_a_buffer_is_released(rt, small):
    x, y = rt.empty(2 * N, "int32"), rt.empty(N, "int32")
    await small.fill(x, 1)
    small.write(y, ints(N))
    with pytest.raises(aiocl.OutOfMemoryError, match="spill_limit is 0. Release some") as caught:
        await y.read()
    assert caught.value.device is small
    assert (await x.read() == 1).all()
    x.release()
    small.write(y, ints(N))
    assert np.array_equal(await y.read(), ints(N))


async def test_a_stale_replica_makes_room_while_its_buffer_is_busy_elsewhere(
    rt, program, small, gates
):
    b, x, y = rt.devices[1], rt.zeros(2 * N, "int32"), rt.empty(N, "int32")
    for device in (small, b):
        await program.add(device, (4,), None, x, 1)
    program.add(b, (4,), None, x, 1, wait_for=gates.new())
    await small.fill(y, 2)
    gates.open()
    assert (await x.read())[0] == 3


async def test_a_replica_that_a_held_op_needs_is_kept(rt, program, small, gates):
    x, y = rt.array(ints(2 * N)), rt.empty(N, "int32")
    await small.fill(x, 1)
    held = x.read(wait_for=gates.new())
    await rt.devices[1].prefetch(x)
    with pytest.raises(aiocl.OutOfMemoryError):
        await small.fill(y, 2)
    gates.open()
    assert (await held == 1).all()


async def test_a_released_buffer_keeps_its_memory_for_its_pending_ops(rt, program, small, gates):
    x, y, z = rt.empty(N, "int32"), rt.empty(N, "int32"), rt.empty(N, "int32")
    await aiocl.gather(small.fill(x, 7), small.fill(y, 0))
    program.assign(small, (4,), None, x, y, wait_for=gates.new())
    x.release()
    with pytest.raises(aiocl.OutOfMemoryError):
        await small.fill(z, 99)
    gates.open()
    assert (await y[:4].read() == 7).all()


async def test_a_stream_of_calls_much_larger_than_the_device_gets_through(rt, small):
    ops = [small.call(lambda _, x: x.get()[0], rt.array(ints(2 * N, k))) for k in range(10)]
    assert await aiocl.gather(*ops) == list(range(10))


async def test_a_stream_of_views_gets_through_while_their_entry_points_build(rt, program, small):
    results = []
    for k in range(10):
        x = rt.array(ints(N, k))
        program.add(small, (1,), None, x[32:], 1)
        results.append(x.read())
    del x
    assert [result[32] for result in await aiocl.gather(*results)] == list(range(33, 43))


@room_for(8, spill_limit=0)
async def test_later_writes_leave_earlier_kernels_room_for_their_outputs(rt, program, faults):
    device = rt.devices[0]
    reads = []
    with faults.latch():
        program.add(device, (1,), None, rt.zeros(1, "int32"), 1)
        for i in range(30):
            x, y = rt.empty(N, "int32"), rt.empty(N, "int32")
            device.write(x, ints(N, i))
            program.assign(device, (N,), None, aiocl.In(x), aiocl.Out(y))
            reads.append(y.read())
        await settle()
    assert [result[0] for result in await aiocl.gather(*reads)] == list(range(30))


@room_for(4, spill_limit=0)
async def test_an_oversized_op_does_not_fail_another_that_shares_its_input(rt, program):
    device = rt.devices[0]
    x, huge, small = rt.array(ints(N)), rt.empty(8 * N, "int32"), rt.zeros(N, "int32")
    doomed = program.mix_in(device, (N,), None, x, aiocl.Out(huge))
    program.mix_in(device, (N,), None, x, small)
    assert (await small.read() == ints(N)).all()
    with pytest.raises(aiocl.OutOfMemoryError):
        await doomed


@room_for(1, spill_limit=0)
async def test_room_promised_to_a_gated_op_goes_to_one_that_can_run(rt, program, gates):
    device = rt.devices[0]
    gated = device.fill(rt.empty(N, "int32"), 1, wait_for=gates.new())
    y = rt.empty(N, "int32")
    device.fill(y, 2)
    assert (await y.read() == 2).all()
    assert gated.withdraw()


async def test_an_op_that_needs_no_more_memory_passes_and_makes_room(rt, program, small, faults):
    x, y = rt.zeros(2 * N, "int32"), rt.empty(N, "int32")
    await small.prefetch(x)
    with faults.latch():
        program.add(small, (1,), None, x, 1)
        starved = small.fill(y, 2)
        program.add(small, (1,), None, x, 1)
        result = x[:1].read()
        del x
    await starved
    assert await result == 2


@room_for(3, spill_limit=N * 4)
async def test_a_full_store_names_the_numbers_and_loses_nothing(rt, program, small):
    kept = [rt.empty(N, "int32") for _ in range(4)]
    with pytest.warns(aiocl.PerformanceWarning):
        await aiocl.gather(*(small.write(x, ints(N, k)) for k, x in enumerate(kept)))
    extra = rt.empty(N, "int32")
    numbers = "needs 65,536 bytes.*196,608 allowed.*holds 65,536.*raise spill_limit"
    with pytest.raises(aiocl.OutOfMemoryError, match=numbers):
        await small.fill(extra, 1)
    with pytest.raises(aiocl.OutOfMemoryError, match="evict: 65,536 bytes.*spill_limit"):
        await kept[-1].evict()
    for k, x in enumerate(kept):
        assert np.array_equal(await x.read(), ints(N, k))
    kept[0].release()
    small.fill(extra, 1)
    assert (await extra.read() == 1).all()


async def test_unchanged_data_is_evicted_without_a_store(rt, program, small):
    inputs, total = [rt.array(ints(N, k)) for k in range(6)], rt.zeros(N, "int32")
    expected = np.zeros(N, "int32")
    for k in [*range(6)] * 2:
        program.mix_in(small, (N,), None, inputs[k], total)
        expected = expected * 3 + ints(N, k)
    assert np.array_equal(await total.read(), expected)


async def test_a_blocked_loop_fails_nothing_that_its_tasks_would_have_made_room_for(rt, small):
    async def request(k):
        x = rt.empty(2 * N, "int32")
        small.fill(x, k)
        answers.append((await x[:1].read())[0])

    async def block():
        time.sleep(0.1)

    answers = []
    async with anyio.create_task_group() as tasks:
        for k in range(3):
            tasks.start_soon(request, k)
        tasks.start_soon(block)
    assert sorted(answers) == [0, 1, 2]


def test_an_op_fails_even_if_no_loop_is_running():
    async def begin():
        rt = await aiocl.Runtime(two_devices()[:1], memory_limit=4 * N, spill_limit=0).open()
        buffers = [rt.empty(N, "int32") for _ in range(2)]
        return rt, buffers, [rt.devices[0].fill(x, 1) for x in buffers]

    rt, _buffers, ops = anyio.run(begin)
    while not ops[1].done():
        time.sleep(0.001)
    with pytest.raises(aiocl.OutOfMemoryError):
        anyio.run(rt.aclose)
