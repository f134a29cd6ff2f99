"""Running out of memory, and losing a device."""

import numpy as np
import pytest

import aiocl
from tests.support import SOURCE, ints, memory_of, settle, two_devices

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]

N = 1 << 14


@pytest.fixture
def small(rt):
    """A device with room for two int32 buffers of N elements."""
    memory_of(rt.devices[0]).capacity = 2 * 4 * N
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
    with pytest.raises(aiocl.OutOfMemoryError, match="Release some") as caught:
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


async def test_a_lost_device_fails_its_ops_and_the_other_goes_on(faults, gates):
    rt = await aiocl.Runtime(two_devices()).open()
    a, b = rt.devices
    program = await rt.build(SOURCE)
    only_there, also_here = rt.empty(8, "int32"), rt.empty(8, "int32")
    a.write(only_there, ints(8))
    a.write(also_here, ints(8))
    b.prefetch(also_here)
    await rt.finish()
    held = a.fill(rt.empty(8, "int32"), 1, wait_for=gates.new())
    faults.lose(a)
    x = rt.zeros(8, "int32")
    doomed = [program.add(a, (8,), None, x, 1) for _ in range(100)]
    doomed += [x.read(), held]
    gates.open()
    await aiocl.gather(*doomed[:1], return_exceptions=True)
    doomed += [only_there.read(), b.prefetch(only_there), a.write(x, ints(8)), a.fill(x, 1)]
    for op in doomed:
        with pytest.raises(aiocl.DeviceLostError) as caught:
            await op
        assert caught.value.device is a
    assert (a.lost, b.lost, also_here.locations, only_there.locations) == (True, False, (b,), ())
    later = await rt.build(SOURCE, defines={"LATER": 1})
    later.add(b, (8,), None, also_here, 1)
    b.copy(only_there, also_here)
    assert np.array_equal(await only_there.read(), ints(8, 1))
    await rt.aclose()


async def test_a_kernel_built_after_the_loss_fails_through_its_op(rt, faults):
    a = rt.devices[0]
    faults.lose(a)
    with pytest.raises(aiocl.DeviceLostError):
        await a.fill(rt.empty(8, "int32"), 1)
    program = await rt.build(SOURCE)
    with pytest.raises(aiocl.DeviceLostError):
        await program.add(a, (8,), None, None, 1)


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
