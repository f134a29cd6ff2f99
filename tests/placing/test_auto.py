"""`rt.auto`. The launches are real, and the times that the driver reports are pretended."""

import collections

import anyio
import numpy as np
import pytest

import aiocl
from aiocl._features.placing import auto
from tests.support import (
    SOURCE,
    counting_steps,
    ints,
    limit_allocations,
    pretend_widths,
    spans_of,
    without_time,
)

pytestmark = pytest.mark.anyio

N = 1024  # So a launch seems to take a second, beside which real delays are small.


@pytest.fixture
async def add(twins):
    program = await twins.build(SOURCE)
    return lambda x, on=twins.auto, **options: program.add(on, (N,), (8,), x, 1, **options)


async def measure(rt, add):
    """Let the runtime time both devices."""
    await add(rt.zeros(N, "int32"))
    for device in rt.devices * 5:
        await add(rt.zeros(N, "int32"), device)


async def burst(rt, add, gates, count):
    """How many of these independent launches each device gets."""
    gate = gates.new()
    ops = [add(rt.zeros(N, "int32"), wait_for=gate) for _ in range(count)]
    gates.open()
    await aiocl.gather(*ops)
    counts = collections.Counter(op.device.index for op in ops)
    return counts[0], counts[1]


async def test_it_works_on_any_devices_and_tells_its_choice(rt, program):
    x, y = rt.array(ints(64)), rt.zeros(64, "int32")
    for _ in range(10):
        op = program.add(rt.auto, x.shape, (1,), x, 1)
        assert op.device in rt.devices
        program.mix_in(rt.auto, x.shape, (1,), x[:], y)
    expected = sum(3 ** (10 - k) * (ints(64) + k) for k in range(1, 11))
    assert (await y.read() == expected).all()
    await program.add(rt.auto, (0,), None, x[:0], 1)
    assert program.add.work_group_size(rt.auto) == min(map(program.add.work_group_size, rt.devices))


@pytest.mark.parametrize(("slowness", "counts"), [(1, (20, 20)), (3, (30, 10)), (1000, (40, 0))])
async def test_independent_launches_follow_the_speeds(twins, add, seconds, gates, slowness, counts):
    seconds[1] *= slowness
    await measure(twins, add)
    assert await burst(twins, add, gates, 40) == pytest.approx(counts, abs=1 if counts[1] else 0)


async def test_equal_devices_share_the_very_first_burst(twins, add, gates):
    assert min(await burst(twins, add, gates, 200)) > 50


@pytest.mark.parametrize("each", [1e-9, 1e-3], ids=["brief", "long"])
@pytest.mark.parametrize("home", [0, 1])
async def test_a_chain_stays_with_its_data(twins, add, seconds, gates, each, home):
    seconds[:] = each, each
    await measure(twins, add)
    x = twins.zeros(N, "int32")
    add(x, twins.devices[home], wait_for=gates.new())
    ops = [add(x) for _ in range(100)]
    gates.open()
    await twins.finish()
    ops += [add(x)]
    assert {op.device.index for op in ops} == {home}
    assert (await x.read())[0] == 102
    assert twins.stats().migrations == 0


async def test_the_backlog_of_named_launches_counts_unless_it_is_less_urgent(
    twins, add, seconds, gates
):
    seconds[1] *= 3
    await measure(twins, add)
    gate = gates.new()
    for _ in range(10):
        add(twins.zeros(N, "int32"), twins.devices[0], wait_for=gate)
    assert add(twins.zeros(N, "int32")).device.index == 1
    async with twins.scope(priority=1):
        assert add(twins.zeros(N, "int32")).device.index == 0


async def test_data_goes_to_a_faster_device_once_a_series_has_paid_for_it(twins, add, seconds):
    seconds[:] = 1e-9, 2e-7
    await measure(twins, add)
    x = twins.zeros(1 << 22, "int32")  # It takes milliseconds to move.
    await add(x, twins.devices[1])
    places = [add(x).device.index for _ in range(300)]
    assert places[0] == 1
    assert places == sorted(places, reverse=True)
    assert places[-1] == 0


async def test_an_unmeasured_device_gets_one_trial_at_a_time(twins, add, seconds, gates):
    for _ in range(2):
        await add(twins.zeros(N, "int32"), twins.devices[0])
        await add(x := twins.empty(N, "int32"), twins.devices[0])
        await add(x)
    assert [await burst(twins, add, gates, 20) for _ in range(2)] == [(19, 1), (19, 1)]
    assert await burst(twins, add, gates, 20) == (10, 10)


async def test_a_far_narrower_device_is_tried_only_when_that_is_a_small_part(twins, add, seconds):
    pretend_widths(twins, 32, 1)
    seconds[1] *= 32
    places = []
    for _ in range(700):
        await (op := add(twins.zeros(N, "int32")))
        places.append(op.device.index)
    assert places.count(1) == 1
    assert places.index(1) > 600


@pytest.mark.parametrize("slow_launches", [1, 8], ids=["an outlier", "a slow spell"])
async def test_a_device_that_has_seemed_slow_is_not_idle_for_good(
    twins, add, seconds, gates, slow_launches
):
    await measure(twins, add)
    seconds[1] *= 10
    for _ in range(slow_launches):
        await add(twins.zeros(N, "int32"), twins.devices[1])
    seconds[1] /= 10
    for _ in range(210 if slow_launches > 1 else 0):
        await add(twins.zeros(N, "int32"))
    assert await burst(twins, add, gates, 20) == (10, 10)


async def test_one_launch_that_seemed_quick_changes_nothing(twins, add, seconds, gates):
    await measure(twins, add)
    seconds[1] /= 100
    await add(twins.zeros(N, "int32"), twins.devices[1])
    seconds[1] *= 100
    assert await burst(twins, add, gates, 20) == (10, 10)


async def test_only_devices_that_can_run_the_launch_are_chosen(twins, add, seconds, gates):
    await measure(twins, add)
    limit_allocations(twins.devices[0], N)
    assert await burst(twins, add, gates, 6) == (0, 6)
    only = await twins.build(SOURCE, devices=twins.devices[1])
    assert only.add(twins.auto, (1,), None, twins.zeros(1, "int32"), 1).device.index == 1


async def test_a_lost_device_gets_no_more_and_with_none_left_the_call_raises(
    twins, add, faults, gates
):
    await measure(twins, add)
    for device in twins.devices:
        if device.index:
            assert await burst(twins, add, gates, 6) == (0, 6)
        faults.lose(device)
        with pytest.raises(aiocl.DeviceLostError):
            await add(twins.empty(N, "int32"), device)
    with pytest.raises(aiocl.DeviceLostError, match="every device that it may run on"):
        add(twins.zeros(N, "int32"))


async def test_misuse_raises_at_the_call(rt, twins, program):
    x = rt.zeros(4, "int32")
    with pytest.raises(ValueError, match="another runtime"):
        program.add(twins.auto, (4,), None, x, 1)
    with pytest.raises(TypeError, match=r"argument 2 \(k\)"):
        program.add(rt.auto, (4,), None, x, 1.5)
    assert rt.stats().pending == 0


async def test_a_trace_says_why(twins, add, seconds, tmp_path):
    seconds[0] *= 2
    await measure(twins, add)
    with twins.trace() as trace:
        await add(twins.empty(N, "int32"))
    assert spans_of(trace, tmp_path, "add") == [
        {
            "on": 1,
            "why": "it should end first",
            "expected on 0": "wait 0 + move 0 + run 2,048 ms",
            "expected on 1": "wait 0 + move 0 + run 1,024 ms",
        }
    ]
    assert "why: it should end first" in trace._repr_svg_()


async def test_a_choice_costs_the_same_however_much_is_pending(twins, add, gates):
    async def cost(count):
        rows, gate = twins.zeros((count, N), "int32"), gates.new()
        with counting_steps() as steps:
            for row in rows:
                add(row, wait_for=gate)
        gates.open()
        assert np.all(await rows.read() == 1)
        return steps[0] / count

    assert await cost(800) < 1.3 * await cost(80)


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (1, x), lambda x: {"x": x}])
async def test_jobs_go_to_the_device_that_has_their_buffers(twins, add, wrap):
    async def job(device, item):
        await anyio.sleep(0.002)
        return device.index

    homes = [1] * 12 + [0] * 12
    buffers = [twins.empty(N, "int32") for _ in homes]
    await aiocl.gather(
        *(twins.devices[at].fill(x, 0) for at, x in zip(homes, buffers, strict=True))
    )
    assert [await twins.run(job, wrap(x)) for x in buffers[10:14]] == homes[10:14]
    places = await twins.map(job, map(wrap, buffers))
    assert sum(np.equal(places, homes)) >= 20
    assert set(await twins.map(job, [wrap(buffers[0])] * 24)) == {0, 1}


@pytest.mark.parametrize("size", [8, (8,)])
async def test_brief_launches_that_stay_cost_little_more_than_named_ones(
    twins, seconds, monkeypatch, size
):
    without_time(monkeypatch)
    monkeypatch.setattr(auto, "_SHORT_WAIT", 600.0)
    seconds[:] = 1e-9, 1e-9
    program, table = await twins.build(SOURCE), twins.array(ints(8))
    outs = [twins.zeros(8, "int32") for _ in twins.devices]
    await program.mix_in(twins.auto, size, None, table, outs[0])
    for device, out in list(zip(twins.devices, outs, strict=True)) * 5:
        await program.mix_in(device, size, None, table, out)

    async def steps_on(device):
        with counting_steps() as steps:
            ops = [program.mix_in(device, size, None, table, outs[1]) for _ in range(500)]
        await twins.finish()
        assert {op.device.index for op in ops} == {1}
        return steps[0]

    chosen = min([await steps_on(twins.auto) for _ in range(3)])
    assert chosen < 1.6 * await steps_on(twins.devices[1])
