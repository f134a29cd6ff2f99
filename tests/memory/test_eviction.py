"""What is evicted, what that costs, and where the data is afterwards."""

import json
import warnings

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.memory.support import SIZE, N, first, may_spill, room_for
from tests.support import (
    SOURCE,
    ints,
    needs_prompt_copies,
    settle,
    stages,
    two_devices,
    until,
    wrap_driver,
)

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver"), may_spill, room_for(3)]


async def filled(rt, count):
    buffers = [rt.empty(N, "int32") for _ in range(count)]
    for k, x in enumerate(buffers):
        await rt.devices[0].fill(x, k)
    return buffers


def resident(buffers):
    return [k for k, x in enumerate(buffers) if x.locations]


async def test_the_least_recently_used_goes_when_no_op_is_held(rt, program):
    buffers = await filled(rt, 3)
    for k in (1, 0, 2):
        await program.add(rt.devices[0], (N,), None, buffers[k], 0)
    buffers += await filled(rt, 1)
    assert (resident(buffers), first(rt).evicted_bytes) == ([0, 2, 3], SIZE)
    assert (await buffers[1].read() == 1).all()
    assert (resident(buffers), first(rt).bytes_out) == ([0, 2, 3], SIZE)


async def test_what_the_held_ops_need_last_goes_first(rt, program, gates):
    device, buffers, gate = rt.devices[0], await filled(rt, 3), gates.new()
    for k in (0, 2, 1):
        program.add(device, (N,), None, buffers[k], 10, wait_for=gate)
    await filled(rt, 1)
    with rt.trace() as trace:
        ops = [x.read() for x in buffers]
        gates.open()
        assert [result[0] for result in await aiocl.gather(*ops)] == [10, 11, 12]
    assert (first(rt).evicted_bytes, first(rt).bytes_in, len(trace)) == (SIZE, SIZE, 4)


async def test_a_spare_replica_goes_before_older_data(rt):
    a, b = rt.devices
    buffers = await filled(rt, 3)
    await b.prefetch(buffers[2])
    buffers += await filled(rt, 1)
    assert [x.locations for x in buffers] == [(a,), (a,), (b,), (a,)]
    assert not first(rt).evicted_bytes


@room_for(32)
async def test_sweeps_upload_little_more_than_the_optimum(rt, program):
    buffers = [rt.array(ints(N, k)) for k in range(64)]
    gate = cl.UserEvent(rt.devices[0].context)
    for x in buffers * 3:
        program.add(rt.devices[0], (N,), None, x, 1, wait_for=gate)
    gate.set_status(0)
    await rt.finish()
    assert 128 * SIZE <= first(rt).bytes_in <= 147 * SIZE  # By last use alone, it would be 192.
    assert first(rt).memory_used + first(rt).memory_pooled <= 32 * SIZE
    for k, x in enumerate(buffers):
        assert_array_equal(await x.read(), ints(N, k + 3))


async def test_only_what_has_changed_is_written_back(rt, program):
    device, x = rt.devices[0], rt.empty(N, "int32")
    device.write(x, ints(N))
    await x.evict()
    await device.prefetch(x)
    await x.evict()
    assert first(rt).evicted_bytes == SIZE
    program.add(device, (64,), None, x[:64], 1)
    await x.evict()
    assert first(rt).evicted_bytes == SIZE + 256
    assert_array_equal(await x.read(), ints(N) + (ints(N) < 64))


async def test_the_first_write_back_warns_and_no_other_does(rt):
    with warnings.catch_warnings(record=True, action="always") as caught:
        await (await filled(rt, 1))[0].evict()
        assert not caught
        await filled(rt, 8)
    assert [(w.category, "196,608" in str(w.message)) for w in caught] == [
        (aiocl.PerformanceWarning, True)
    ]


async def test_evict_frees_every_device_and_saves_one_copy(rt, program):
    a, b = rt.devices
    x = rt.array(ints(N))
    program.add(a, (N,), None, x, 1)
    b.prefetch(x)
    op = x.evict()
    assert x.locations == ()
    assert await op is None
    stats = rt.stats().devices
    assert ([d.memory_used for d in stats], sum(d.evicted_bytes for d in stats)) == ([0, 0], SIZE)
    assert x.locations == ()
    for device in (a, b):
        program.add(device, (N,), None, x, 1)
        assert x.locations == (device,)
    assert_array_equal(await x.read(), ints(N, 3))


async def test_data_that_is_evicted_from_both_devices_stays_whole(rt, program, gates):
    """Held Ops keep both replicas from counting as spare, so each is written back."""
    x, gate = rt.array(ints(N)), gates.new()
    program.add(rt.devices[0], (N,), None, x, 1)
    await rt.devices[1].prefetch(x)
    held = [device.prefetch(x, wait_for=gate) for device in rt.devices]
    for device in rt.devices:
        others = [rt.empty(N, "int32") for _ in range(3)]
        await device.call(lambda queue, *arrays: None, *others)
        del others
    assert all(op.withdraw() for op in held)
    await settle()
    assert x.locations == ()
    await program.add(rt.devices[0], (N,), None, x, 1)
    assert_array_equal(await x.read(), ints(N, 2))


async def test_evicting_what_is_on_no_device_does_nothing(rt):
    await aiocl.gather(*(x.evict() for x in [rt.empty(4, "u1"), rt.zeros(0, "u1"), rt.array([1])]))
    assert not first(rt).evicted_bytes


async def test_a_withdrawn_eviction_spoils_nothing(rt, program, gates):
    x = rt.array(ints(N))
    program.add(rt.devices[0], (N,), None, x, 1, wait_for=gates.new())
    assert x.evict().withdraw()
    program.add(rt.devices[0], (N,), None, x, 1)
    gates.open()
    assert_array_equal(await x.read(), ints(N, 2))


async def test_released_and_adopted_buffers_cannot_be_evicted(rt, program):
    device = rt.devices[0]
    queue = cl.CommandQueue(device.context, device.cl)
    adopted, released = rt.adopt(cl.array.to_device(queue, ints(N))), rt.zeros(N, "int32")
    released.release()
    for x, cause in [(adopted, "adopted"), (released, "released")]:
        with pytest.raises(ValueError, match=cause):
            x.evict()
    buffers = await filled(rt, 5)
    program.mix_in(device, (N,), None, buffers[1], adopted)
    assert_array_equal(await adopted.read(), 3 * ints(N) + 1)


async def test_evicted_data_survives_its_device(rt, program, faults):
    a, b = rt.devices
    buffers = await filled(rt, 5)
    faults.lose(a)
    with pytest.raises(aiocl.DeviceLostError):
        await a.fill(buffers[4], 9)
    assert (await buffers[0].read() == 0).all()
    program.add(b, (N,), None, buffers[1], 1)
    assert (await buffers[1].read() == 2).all()
    for op in (buffers[3].read(), buffers[3].evict(), program.add(a, (N,), None, buffers[0], 1)):
        with pytest.raises(aiocl.DeviceLostError):
            await op


async def test_a_trace_shows_write_backs_and_reloads(rt, tmp_path):
    buffers = await filled(rt, 3)
    with rt.trace() as trace:
        await buffers[0].evict()
        await rt.devices[0].prefetch(buffers[0])
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [(event["name"], event["args"]["bytes"]) for event in events if event["ph"] == "X"]
    assert sorted(spans) == [("reload", SIZE), ("write-back", SIZE)]


async def test_transfers_go_on_while_a_kernel_runs(rt, program, faults):
    device, buffers = rt.devices[0], await filled(rt, 5)
    await device.prefetch(buffers[0])
    before = first(rt)
    with faults.latch():
        running = program.add(device, (N,), None, buffers[0], 1)
        program.add(device, (N,), None, buffers[1], 1)
        await until(lambda: first(rt).bytes_in > before.bytes_in)
        assert first(rt).evicted_bytes > before.evicted_bytes
        assert not running.done()


async def test_a_gated_op_does_not_hold_up_others_that_need_its_room(rt, program, gates):
    device, x, y = rt.devices[0], rt.array(ints(N)), rt.zeros(N, "int32")
    gated = program.mix_in(device, (N,), None, x, y, wait_for=gates.new())
    await filled(rt, 8)
    assert not gated.done()
    gates.open()
    assert_array_equal(await y.read(), ints(N))


async def test_a_lent_array_is_not_overwritten_before_a_held_launch_has_loaded_it(
    rt, program, gates
):
    device, host, y = rt.devices[0], ints(N), rt.zeros(N, "int32")
    kept = await filled(rt, 4)
    x = rt.array(host, copy=False)
    program.mix_in(device, (N,), None, x, y, wait_for=gates.new())
    x.release()
    overwrite = kept[1].read(out=host)
    await settle()
    gates.open()
    assert_array_equal(await y.read(), ints(N))
    assert (await overwrite == 1).all()


@room_for(2, spill_limit=2 * SIZE)
async def test_the_store_forgets_what_another_device_has_overwritten(rt):
    a, b = rt.devices
    x = rt.empty(N, "int32")
    others = [rt.empty(N, "int32") for _ in range(2)]
    a.fill(x, 1)
    await x.evict()
    await b.fill(x, 2)
    for y in others:
        a.fill(y, 3)
        await y.evict()
    assert (await x.read() == 2).all()


async def test_images_are_evicted_like_buffers():
    source = """kernel void get(read_only image2d_t m, global int *y) {
        int i = get_global_id(0); y[i] += read_imagei(m, (int2)(i % 128, i / 128)).x; }"""
    # A whole device, since PoCL cannot copy images on a part of one.
    async with aiocl.Runtime(aiocl.find_devices()[:1], memory_limit=3 * SIZE) as rt:
        device, get, y = rt.devices[0], (await rt.build(source)).get, rt.zeros(N, "int32")
        images = [rt.empty_image((128, 128), "int32") for _ in range(5)]
        for k, image in enumerate(images):
            device.write(image, ints(N, k).reshape(128, 128))
        for image in images * 2:
            get(device, (N,), None, image, y)
        assert_array_equal(await y.read(), 10 * ints(N) + 20)


async def test_buffers_may_be_dropped_while_they_are_chosen_for_eviction():
    async with aiocl.Runtime(two_devices()[:1], memory_limit=4 * SIZE) as rt:
        device, program = rt.devices[0], await rt.build(SOURCE)
        kept = [rt.zeros(N, "int32") for _ in range(6)]
        for turn in range(10):
            device.fill(rt.empty(10 * N, "int32"), 7)  # It dies as its last part ends.
            for x in kept:
                program.add(device, (N,), None, x, 1)
            assert (await kept[-1].read() == turn + 1).all()


@room_for(4, spill_limit=4 * SIZE)
@pytest.mark.parametrize("evicts", [False, True], ids=["launch", "evict"])
async def test_a_full_store_gives_up_what_the_device_has_too(rt, evicts):
    device, buffers = rt.devices[0], [rt.empty(N, "int32") for _ in range(5)]
    for k, x in enumerate(buffers[:4]):
        await aiocl.gather(device.fill(x, k), x.evict(), device.prefetch(x))
    await device.fill(buffers[4], 4)
    await (buffers[4].evict() if evicts else device.call(lambda *_: None, *buffers[:4]))
    assert [(await x.read())[-1] for x in buffers] == [0, 1, 2, 3, 4]


async def test_leaving_by_an_exception_ends_the_paging_work():
    with pytest.raises(LookupError):
        async with aiocl.Runtime(two_devices(), memory_limit=3 * SIZE) as rt:
            add, x = (await rt.build(SOURCE)).add, rt.empty((200, N), "int32")
            ops = [rt.devices[0].fill(x, 1)]
            ops += [add(rt.devices[k % 2], (N,), None, x[k], 1) for k in range(200)]
            await until(lambda: first(rt).evicted_bytes)
            raise LookupError
    assert all(op.done() for op in ops)
    assert [device.memory_used for device in rt.stats().devices] == [0, 0]


async def test_data_is_whole_when_the_shortage_ends_and_when_it_returns(rt, program):
    x = rt.array(ints(N))
    for k in range(1, 5):
        program.add(rt.devices[0], (N,), None, x, 1)
        await filled(rt, 5)
        for _ in range(1100):
            await rt.devices[0].prefetch(x)
        assert (first(rt).memory_used, x.locations) == (SIZE, rt.devices[:1])
        assert np.array_equal(await x.read(), ints(N, k))


@pytest.mark.limits(memory_limit=4 << 20)
async def test_a_gpu_comes_to_write_back_straight_into_pinned_memory(rt, program, monkeypatch):
    def reading(real, queue, memory, array, *rest):
        sizes.append(array.nbytes)  # Through the copy threads, it would go in pieces.
        return real(queue, memory, array, *rest)

    n, sizes, sweeps = 1 << 20, [], 0
    if not stages(rt.devices[0]):
        pytest.skip("the device uses host memory")
    needs_prompt_copies(rt.devices[0])
    wrap_driver(monkeypatch, "read", reading)
    buffers = [rt.array(ints(n, k)) for k in range(3)]
    while sizes[-3:] != [4 * n] * 3:
        await aiocl.gather(*(program.add(rt.devices[0], (n,), None, x, 1) for x in buffers))
        sweeps += 1
    for k, x in enumerate(buffers):
        assert_array_equal(await x.read(), ints(n, k + sweeps))


async def test_a_buffer_that_has_come_back_is_freed_when_it_is_dropped(rt, program):
    device, x = rt.devices[0], rt.zeros(N, "int32")
    await program.add(device, N, None, x, 1)
    await x.evict()
    await program.add(device, N, None, x, 1)
    assert rt.stats().devices[0].memory_used == SIZE
    del x
    await until(lambda: not rt.stats().devices[0].memory_used)
