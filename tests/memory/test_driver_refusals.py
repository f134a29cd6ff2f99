"""Other processes hold memory, so the driver refuses long before the limit."""

import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.memory.support import SIZE, N, first, may_spill
from tests.support import (
    SOURCE,
    count_pinned,
    imitate_gpu,
    ints,
    others_hold_memory,
    stay_attentive,
    two_devices,
)

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("like_a_gpu"), may_spill]


@pytest.mark.parametrize("lazily", [True, False], ids=["at-first-use", "at-creation"])
@pytest.mark.parametrize("left", [2, 7])
async def test_the_runtime_evicts_and_goes_on(rt, program, monkeypatch, left, lazily):
    others_hold_memory(monkeypatch, [left * SIZE], lazily)
    device, buffers = rt.devices[0], [rt.array(ints(N, k)) for k in range(12)]
    models = [ints(N, k) for k in range(12)]
    for k in range(24):
        program.mix_in(device, (N,), None, buffers[k % 12 - 1], buffers[k % 12])
        models[k % 12] = models[k % 12] * 3 + models[k % 12 - 1]
    for x, model in zip(buffers, models, strict=True):
        assert_array_equal(await x.read(), model)
    assert first(rt).evicted_bytes


async def test_an_op_fails_only_once_all_else_is_evicted(rt, program, monkeypatch):
    left = [3 * SIZE]
    others_hold_memory(monkeypatch, left)
    device, kept, large = rt.devices[0], rt.empty(N, "int32"), rt.zeros(4 * N, "int32")
    device.write(kept, ints(N))
    with pytest.raises(aiocl.OutOfMemoryError, match="add.*Other processes"):
        await program.add(device, (N,), None, large, 1)
    assert kept.locations == ()
    left[0] = 100 * SIZE
    device.fill(large, 0)
    program.mix_in(device, (N,), None, kept, large)
    assert_array_equal(await large[:N].read(), ints(N))


async def test_a_write_that_the_driver_has_no_room_for_goes_in_pieces(rt, monkeypatch):
    others_hold_memory(monkeypatch, [2 << 20])
    x = rt.empty(1 << 20, "int32")
    rt.devices[0].write(x, ints(1 << 20))
    assert_array_equal(await x.read(), ints(1 << 20))


@pytest.mark.parametrize("known", [True, False], ids=["nvidia", "unknown"])
async def test_no_copy_thread_meets_a_refusal_on_nvidia(monkeypatch, known):
    """There, the commands that the other threads have in the same queue would fail too."""
    imitate_gpu(monkeypatch, allocates_lazily=known)
    stay_attentive(monkeypatch)  # Or these writes would ride, and need no copy thread.
    refusals, n = others_hold_memory(monkeypatch, [9 << 20]), 1 << 20
    async with aiocl.Runtime(two_devices()[:1]) as rt:
        buffers = [rt.empty(n, "int32") for _ in range(4)]
        for k, x in enumerate(buffers):
            await rt.devices[0].write(x, ints(n, k))
        for k, x in enumerate(buffers):
            assert_array_equal(await x.read(), ints(n, k))
    assert refusals
    assert any("copy" in thread for thread in refusals) != known


async def test_pinned_spills_are_given_up_once_the_driver_refuses(monkeypatch):
    """The driver may count them as device memory."""
    left, n = [1 << 30], 5 << 18
    others_hold_memory(monkeypatch, left)
    pinned = count_pinned(monkeypatch, 4 * n)
    async with aiocl.Runtime(two_devices()[:1], memory_limit=12 * n) as rt:
        add, buffers = (await rt.build(SOURCE)).add, [rt.zeros(n, "int32") for _ in range(5)]
        sweeps = 0

        async def sweep():
            nonlocal sweeps
            await aiocl.gather(*(add(rt.devices[0], (n,), None, x, 1) for x in buffers))
            sweeps += 1

        while not pinned:
            await sweep()
        left[0] = 0
        with pytest.raises(aiocl.OutOfMemoryError):
            await rt.devices[0].fill(rt.empty(N, "int32"), 1)
        left[0] = 8 * n
        while pinned:  # Those in use go as their data changes.
            await sweep()
        for x in buffers:
            assert (await x.read() == sweeps).all()


async def test_a_launch_without_buffers_that_is_always_refused_fails(rt, program, faults):
    faults.refuse("launch", -6, times=-1)
    with pytest.raises(aiocl.OutOfMemoryError):
        await program.add(rt.devices[0], (1,), None, None, 1)


@pytest.mark.limits(memory_limit=SIZE)
@pytest.mark.parametrize("call", ["read", "write"])
async def test_a_failed_write_back_or_reload_fails_its_op_and_loses_nothing(
    rt, program, faults, call
):
    device, x, y = rt.devices[0], rt.empty(N, "int32"), rt.empty(N, "int32")
    await aiocl.gather(device.fill(x, 1), device.fill(y, 2))
    faults.fail(call, -5)
    with pytest.raises(aiocl.DeviceError, match="prefetch.*depends on (write-back|reload)"):
        await device.prefetch(x)
    for z, value in [(x, 1), (y, 2)]:
        program.add(device, (N,), None, z, 1)
        assert (await z.read() == value + 1).all()
