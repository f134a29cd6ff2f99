"""Sliced launches, `op.progress` and `op.stop()`."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl._core.pace import Pace
from aiocl._features.placing import series
from tests.large.support import noise
from tests.support import SOURCE, settle, two_devices, until

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")]

TINY = 1e-9  # Seconds, so that each slice is the least.
PLAIN = """
kernel void stir(global const int *a, global int *x, int across, int down) {
    size_t i = (get_global_id(2) * down + get_global_id(1)) * across + get_global_id(0);
    x[i] = x[i] * 3 + a[i] + get_local_id(0) + 7 * get_local_id(1);
}
kernel void paint(write_only image2d_t out) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(out, at, (float4)(at.x + 100 * at.y));
}
"""
CURIOUS = """
kernel void stir(global const int *a, global int *x, int across, int down) {
    local int first;
    size_t i = (get_global_id(2) * down + get_global_id(1)) * across + get_global_id(0);
    if (!(get_local_id(0) + get_local_id(1) + get_local_id(2))) first = a[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    uint v = first;
    #pragma unroll
    for (int d = 0; d < 3; d++)
        v = ((v * 5 + get_group_id(d)) * 7 + get_num_groups(d)) * 3 + get_global_size(d)
            + get_global_offset(d);
    x[i] += v * get_work_dim();
}
"""


def launches(rt):
    return sum(each.kernels for each in rt.stats().devices)


@pytest.mark.parametrize("source", [PLAIN, CURIOUS], ids=["plain", "asks for its groups"])
@pytest.mark.parametrize("group", [(8,), (4, 2), (2, 2, 2)])
async def test_a_sliced_launch_equals_one_launch(either_driver, rt, source, group):
    rng, stir = np.random.default_rng(len(group)), (await rt.build(source)).stir
    for _ in range(10):
        work = tuple(side * int(rng.integers(1, 2 + 40 // len(group) ** 2)) for side in group)
        n, skip = np.prod(work), int(rng.integers(3))
        a, device = rt.array(noise(n)), rng.choice([*rt.devices, rt.auto])
        whole, parts = rt.array(noise(n + skip)), rt.array(noise(n + skip))
        stir(device, work, group, a, whole[skip:], *(*work, 1)[:2])
        stir.sliced(rng.choice([TINY, 0.05]))(device, work, group, a, parts[skip:], *(*work, 1)[:2])
        assert_array_equal(await parts.read(), await whole.read())


async def test_outputs_offsets_and_strided_views_are_whole(either_driver, rt, program):
    n, assign = 1 << 16, program.assign.sliced(TINY)
    for device in rt.devices:
        a, out = noise(n), rt.empty(n + 1, "int32")
        assign(device, (n,), None, aiocl.In(rt.array(a)), aiocl.Out(out[1:]))
        assert_array_equal(await out[1:].read(), a)
        program.add.sliced(TINY)(device, (n // 2,), (8,), x := rt.array(a), 1, global_offset=(9,))
        program.add.sliced(TINY)(device, (n // 2,), (8,), x[::2], 2)
        a[9 : 9 + n // 2] += 1
        a[::2] += 2
        assert_array_equal(await x.read(), a)


async def test_an_image_is_written_in_slices(rt):
    for device in rt.devices:
        image = rt.empty_image((64, 32), "float32")
        (await rt.build(PLAIN)).paint.sliced(TINY)(device, (32, 64), (2, 2), image)
        assert_array_equal(await image.read(), np.add.outer(100 * np.arange(64), np.arange(32)))


@pytest.mark.parametrize("limit", [None, 1 << 16])
async def test_the_bands_of_a_split_are_sliced(limit):
    async with aiocl.Runtime(two_devices(), memory_limit=limit) as rt:
        add, x = (await rt.build(SOURCE)).add, rt.array(noise(1 << 16))
        add.split(x=aiocl.Rows()).sliced(TINY)(rt.devices, (len(x),), (64,), x, 1)
        add.sliced(TINY).split(x=aiocl.Rows())(rt.devices[1], (len(x),), (64,), x, 1)
        assert_array_equal(await x.read(), noise(1 << 16) + 2)
        assert launches(rt) > 8


async def test_the_first_slice_is_small_and_the_next_take_the_time_asked_for(
    rt, program, monkeypatch
):
    sizes, make = [], series.Slice.__init__

    def a_microsecond_each(band, *args):
        make(band, *args)
        sizes.append(band.extent)
        band.pace = Pace(band.extent * 1e-6)

    monkeypatch.setattr(series.Slice, "__init__", a_microsecond_each)
    monkeypatch.setattr(Pace, "learn", lambda *_, **__: None)
    x = rt.zeros(1 << 22, "int32")
    await program.add.sliced(0.1)(rt.devices[1], (len(x),), (64,), x, 1)
    assert (await x.read() == 1).all()
    assert sizes[0] < 10_000
    assert all(90_000 < size < 110_000 for size in sizes[4:-1])


async def test_other_work_goes_between_the_slices_and_progress_rises(rt, program):
    device, n = rt.devices[1], 1 << 22
    x, shares = rt.zeros(n, "int32"), []
    op = program.add.sliced(TINY)(device, (n,), (32,), x, 1)
    after = x[:1].read()
    while len(set(shares)) < 4:
        await program.add(device, (1,), (1,), rt.zeros(1, "int32"), 1)
        shares.append(op.progress)
    assert shares == sorted(shares)
    assert 0 < shares[-1] < 1
    assert op.withdraw()
    for each in op, after, x.read():
        with pytest.raises(aiocl.WithdrawnError):
            await each
    assert shares[-1] <= op.progress < 1
    await rt.finish()
    assert launches(rt) < n // 1024


async def test_a_sliced_split_is_withdrawn_midway(rt, program):
    x = rt.zeros(1 << 24, "int32")
    op = program.add.split(x=aiocl.Rows()).sliced(TINY)(rt.devices[1], (len(x),), (32,), x, 1)
    await until(lambda: op.progress)
    assert op.withdraw()
    with pytest.raises(aiocl.WithdrawnError):
        await op
    assert 0 < op.progress < 1


async def test_a_slice_that_fails_fails_the_launch_and_spoils_its_data(rt, program, faults):
    x, calls = rt.zeros(1 << 16, "int32"), iter(range(10**6))
    faults.fail("launch", -5, when=lambda *_: next(calls) == 3)
    op = program.add.sliced(TINY)(rt.devices[1], (len(x),), (32,), x, 1)
    for each in op, x[-1:].read():
        with pytest.raises(aiocl.DeviceError):
            await each


async def test_a_sliced_launch_is_recorded(rt, program):
    x = rt.zeros(1 << 12, "int32")
    with rt.record() as step:
        program.add.sliced(TINY)(rt.devices[0], (len(x),), (64,), x, 1)
        program.add(rt.devices[1], (len(x),), (64,), x, 10)
    assert [await step.replay(), await step.replay(4)] == [1, 4]
    assert (await x.read() == 55).all()


async def test_what_cannot_be_sliced_is_refused_with_the_reason(rt, program):
    for seconds, kind in (0, ValueError), (np.nan, ValueError), ("1", TypeError):
        with pytest.raises(kind, match="seconds"):
            program.add.sliced(seconds)
    x, stir = rt.zeros(64, "int32"), (await rt.build(CURIOUS)).stir.sliced()
    with pytest.raises(ValueError, match="cannot be sliced, with a global_offset"):
        stir(rt.devices[0], (8,), (2,), x, x, 8, 1, global_offset=(2,))
    with pytest.raises(ValueError, match=r"cannot be sliced, .* 2\*\*31"):
        stir(rt.devices[0], (1 << 31,), (2,), x, x, 8, 1)


async def test_any_other_op_has_a_progress_of_0_or_1_and_refuses_to_stop(rt, program, gates):
    op = program.add(rt.devices[0], (1,), None, rt.zeros(1, "int32"), 1, wait_for=gates.new())
    assert op.progress == 0
    with pytest.raises(ValueError, match=r"withdraw\(\)"):
        op.stop()
    gates.open()
    await op
    assert op.progress == 1


@pytest.mark.parametrize("limit", [None, 6000])
@pytest.mark.parametrize("homes", [(0, 0, 0), (0, 1, 0), (0, 1, 1)])
async def test_a_stopped_replay_has_run_whole_rounds(either_driver, homes, limit):
    async with aiocl.Runtime(two_devices(), memory_limit=limit) as rt:
        program = await rt.build(SOURCE)
        x, y, z = (rt.zeros(512, "int32") for _ in range(3))
        first, second, third = (rt.devices[home] for home in homes)
        with rt.record() as step:
            program.add(first, (512,), (64,), x, 1)
            program.assign(second, (512,), (64,), aiocl.In(x), aiocl.Out(y))
            program.add(third, (512,), (64,), z, 2)
        total = 0
        for least in 0, 1, 3, 10, 50:
            op = step.replay(repeat=10**9)
            after = y.read()
            await until(lambda op=op, least=least: op.progress * 10**9 >= least)
            assert op.stop() is op.stop() is op
            rounds = await op
            total += rounds
            assert (max(least, 1) <= rounds < 10**6, op.progress) == (True, 1)
            assert {*await x.read(), *await after, *await z.read() // 2} == {total}


async def test_a_replay_that_is_over_or_has_not_begun_stops_too(rt, program, gates):
    x = rt.zeros(1, "int32")
    with rt.record() as step:
        program.add(rt.devices[0], (1,), None, x, 1)
    await (over := step.replay(7))
    held = step.replay(10**6, wait_for=gates.new()).stop()
    await settle()
    assert held.progress == 0
    gates.open()
    assert [await over.stop(), await held, *await x.read()] == [7, 1, 8]
