"""Paging, splitting and maps move no more than they must."""

import asyncio

import anyio
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl._features.jobs import appetite
from tests.large.support import noise
from tests.support import counting_steps, settle

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")]


async def test_a_buffer_that_is_used_and_evicted_row_by_row_is_not_reloaded(rt, program):
    x = rt.zeros((100, 4096), "int32")
    for row in range(len(x)):
        program.add(rt.devices[0], (4096,), (32,), x[row], 1)
        await x[row].evict()
    assert (await x.read() == 1).all()
    assert rt.stats().devices[0].bytes_in < 2 * x.nbytes


@pytest.mark.limits(memory_limit=1 << 20)
@pytest.mark.parametrize(("n", "halo"), [(3 << 15, 1 << 16), (1 << 20, 1 << 15)])
async def test_a_wide_halo_takes_few_bands(rt, program, n, halo):
    a, y = noise(n), rt.zeros(n, "int32")
    mix_in = program.mix_in.split(x=aiocl.Rows(halo), y=aiocl.Rows())
    mix_in(rt.devices[0], (n,), (32,), rt.array(a), y)
    assert_array_equal(await y.read(), a)
    assert rt.stats().devices[0].kernels < 40
    assert rt.stats().devices[0].bytes_in < 4 * a.nbytes


@pytest.mark.limits(memory_limit=16 << 20)
async def test_a_hopeless_split_fails_at_once_and_says_why(rt, program):
    mix_in, n = program.mix_in.split(x=aiocl.Rows(3 << 20), y=aiocl.Rows()), 8 << 20
    with counting_steps() as steps:
        op = mix_in(rt.devices[0], (n,), (128,), rt.zeros(n, "int32"), rt.zeros(n, "int32"))
    assert steps[0] < 20_000
    with pytest.raises(aiocl.OutOfMemoryError, match="their halos do not fit"):
        await op


@pytest.mark.limits(memory_limit=1 << 16)
async def test_bands_are_planned_as_they_are_needed(rt, program, gates):
    add, counts = program.add.split(x=aiocl.Rows()), []
    for n in 1 << 19, 1 << 29:
        with counting_steps() as steps:
            op = add(rt.devices[0], (n,), (32,), rt.zeros(n, "int32"), 1, wait_for=gates.new())
        assert op.withdraw()
        counts.append(steps[0])
    assert counts[1] < 2 * counts[0]
    x = rt.array(a := noise(1 << 19))
    await (op := add(rt.devices, (len(x),), (32,), x, 1))
    assert_array_equal(await x.read(), a + 1)
    assert op.progress == 1


@pytest.mark.limits(memory_limit=1 << 20)
@pytest.mark.parametrize(("share", "most"), [(0.7, 1), (0.4, 2), (0.05, 3)])
async def test_a_map_starts_no_more_jobs_than_fit(rt, program, share, most):
    n, running, seen = int(share * (1 << 18)), set(), set()

    async def job(device, item):
        running.add(item)
        seen.add(len(running))
        await program.add(device, (n,), (1,), x := rt.zeros(n, "int32"), item)
        await anyio.sleep(0.003)
        total = (await x.read()).sum()
        running.remove(item)
        return total

    assert await rt.map(job, range(12), devices=rt.devices[0]) == [n * each for each in range(12)]
    assert (max(seen), rt.stats().devices[0].evicted_bytes) == (most, 0)


async def test_tiny_jobs_seldom_look_at_the_memory_but_a_peak_between_looks_counts(rt, monkeypatch):
    device, looks = rt.devices[0], []
    real = type(device)._memory_marks
    monkeypatch.setattr(type(device), "_memory_marks", lambda *args: looks.append(1) or real(*args))
    monkeypatch.setattr(device._state.memory, "limit", 1 << 20)
    jobs = appetite.Appetite(device)
    jobs.begin(0.0)
    for millisecond in range(41):
        jobs.begin(now := millisecond / 1000)
        if millisecond == 30:
            await device.fill(rt.empty(900_000, "uint8"), 1)
            assert jobs.allows(now)
        jobs.end(now, now, True)
    jobs.begin(now)
    assert len(looks) == 4 and not jobs.allows(now)


@pytest.mark.limits(memory_limit=1 << 20)
@pytest.mark.parametrize("share", [0.01, 0.7])
async def test_jobs_that_wait_for_each_other_all_start(rt, program, monkeypatch, share):
    monkeypatch.setattr(appetite, "_PATIENCE", 0.05)
    monkeypatch.setattr(appetite, "_LONGEST_FIRST", 0.1)
    n, barrier = int(share * (1 << 18)), asyncio.Barrier(3)

    async def job(device, item):
        await program.add(device, (n,), (1,), x := rt.zeros(n, "int32"), item)
        await barrier.wait()
        return await x[0]

    for _ in range(2):
        assert await rt.map(job, range(9), devices=rt.devices[0]) == list(range(9))


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("ahead", [1, 5])
async def test_ahead_bounds_the_items_that_are_taken(rt, ahead, ordered):
    taken, results = [], []

    async def echo(device, item):
        return item

    items = (taken.append(item) or item for item in range(20))
    async with rt.imap(echo, items, ahead=ahead, ordered=ordered) as stream:
        await settle()
        assert len(taken) == ahead
        async for result in stream:
            results.append(result)
            assert len(taken) <= len(results) + ahead
    assert sorted(results) == list(range(20))
    with pytest.raises(ValueError, match="ahead"):
        rt.imap(echo, [], ahead=0)
