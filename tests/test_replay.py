"""Recording some calls, and replaying them."""

import asyncio
import gc

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl._driver import bare
from aiocl._features.replay import batches
from tests.support import (
    counting_steps,
    driver_error,
    ints,
    pretend_times,
    refuse_entry_points,
    spins_for,
    until,
)

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")]

N, ONE = 256, (1,)


@pytest.fixture
def anyio_backend():
    """A replay knows no loop. The random programs cover the others."""
    return "asyncio"


@pytest.fixture
def quiet_launches(monkeypatch):
    """The number of launches in each run that had no events."""
    runs, real = [], bare.launch
    monkeypatch.setattr(bare, "launch", lambda *args: (runs.append(len(args[2])), real(*args)))
    return runs


@pytest.fixture
def full_batches(monkeypatch):
    """Batches fill up even where a launch takes a good part of a millisecond."""
    monkeypatch.setattr(batches, "_LONGEST", 0.1)


def record_mixing(rt, program, devices, x, y):
    a, b = (rt.devices[index] for index in devices)
    with rt.record() as step:
        scratch = rt.empty(N, "int32")
        program.mix_in(a, (N,), ONE, x, y)
        a.copy(scratch, y)
        program.add(b, (128,), ONE, scratch[128:], 1)  # An aligned view,
        program.add(a, (5,), ONE, scratch[3:8], 2)  # and one that is not.
        b.fill(scratch[:2], 9)
        program.mix_in(b, (N,), ONE, scratch, x)
    return step


def mix(x, y, repeat):
    for _ in range(repeat):
        y[:] = y * 3 + x
        scratch = y.copy()
        scratch[128:] += 1
        scratch[3:8] += 2
        scratch[:2] = 9
        x[:] = x * 3 + scratch


async def check_mixing(rt, program, devices):
    hosts = ints(N), ints(N, 5)
    x, y = map(rt.array, hosts)
    step = record_mixing(rt, program, devices, x, y)
    assert rt.stats().pending == 0 and not any(d.kernels for d in rt.stats().devices)
    for repeat in (1, 0, 3, 70, 1):
        step.replay(repeat)
        program.add(rt.devices[1], (N,), ONE, x, 1)
        seen = y.read()
        mix(*hosts, repeat)
        hosts[0][:] += 1
    assert_array_equal(await seen, hosts[1])
    assert_array_equal(await x.read(), hosts[0])
    assert sum(device.kernels for device in rt.stats().devices) == 75 * 4 + 5


@pytest.mark.parametrize("devices", [(0, 0), (0, 1)], ids=["one device", "two"])
async def test_it_is_ordered_like_the_calls_made_again(either_driver, rt, program, devices):
    await check_mixing(rt, program, devices)


@pytest.mark.limits(memory_limit=2 * 4 * N)
@pytest.mark.parametrize("devices", [(0, 0), (0, 1)], ids=["one device", "two"])
async def test_it_takes_memory_launch_by_launch(either_driver, rt, program, devices):
    await check_mixing(rt, program, devices)


async def test_views_are_copied_where_there_are_no_entry_points(
    like_a_gpu, rt, program, monkeypatch
):
    refuse_entry_points(monkeypatch)
    await check_mixing(rt, program, (0, 0))


@pytest.mark.limits(memory_limit=4 * 4 * N)
@pytest.mark.parametrize("repeat", [1, 300])
async def test_buffers_may_move_in_memory_between_replays_and_under_one(rt, program, gates, repeat):
    device, (x, y, z) = rt.devices[0], (rt.zeros(N, "int32") for _ in range(3))
    with rt.record() as step:
        for each in (x, y, z):
            program.add(device, (N,), ONE, each, 1)
    await step.replay(100)
    for _ in range(2):
        step.replay(repeat, wait_for=gates.new())
        others = [rt.empty(3 * N, "int32") for _ in range(2)]
        await aiocl.gather(*(device.fill(other, -1) for other in others))
        gates.open()
        await rt.finish()
        del others
        await x.evict()
        for _ in range(1100):  # Until the pager has gone to sleep.
            await program.add(device, (N,), ONE, y, 0)
    await step.replay(100)
    for each in (x, y, z):
        assert_array_equal(await each.read(), np.full(N, 200 + 2 * repeat))


@pytest.mark.usefixtures("full_batches")
async def test_a_long_replay_has_few_events_and_little_python(rt, program, quiet_launches):
    x = rt.zeros(N, "int32")
    with rt.record() as step:
        program.add(rt.devices[0], (N,), (64,), x, 1)
        program.add(rt.devices[0], (128,), (64,), x[128:], 1)
    while 118 not in quiet_launches:  # It learns that the kernels are brief.
        await step.replay(500)
    with counting_steps() as steps:
        op = step.replay(10**12)
    assert steps[0] < 20_000 and op.device is rt.devices[0] and op.withdraw()
    with pytest.raises(aiocl.WithdrawnError):
        await x.read()
    rt.devices[0].fill(x, 0)
    step.replay(5000)
    assert_array_equal(await x.read(), np.repeat([5000, 10_000], 128))


async def test_slow_kernels_are_not_batched_and_other_work_gets_its_turn(
    rt, program, quiet_launches
):
    device, x, other = rt.devices[0], rt.zeros(1, "int32"), rt.zeros(1, "int32")
    spins = await spins_for(program, device, 0.02)
    with rt.record() as step:
        program.spin(device, ONE, None, x, spins)
    op = step.replay(10**9)
    for _ in range(5):
        await program.add(device, ONE, None, other, 1)
    assert not op.done() and op.withdraw() and not op.withdraw()
    await rt.finish()
    assert not quiet_launches and rt.stats().devices[0].kernels < 100


async def test_slow_steps_of_a_kernel_that_is_mostly_quick_stop_being_batched(rt, program):
    device, x = rt.devices[0], rt.zeros(1, "int32")
    # On a busy host they come out much shorter, and any two must still be far too long for a batch.
    spins = await spins_for(program, device, 0.05)
    with rt.record() as step:
        for count in [1] * 300 + [spins] * 10:
            program.spin(device, ONE, None, x, count)
    await step.replay()
    await step.replay()
    with rt.trace() as trace:
        await step.replay()
    steps = [span.details.get("steps", 1) for span in trace._recorder.spans()]
    assert sum(steps) == 310 and steps[-5:] == [1] * 5


@pytest.mark.parametrize("how", ["scope", "exit"])
@pytest.mark.parametrize("devices", [(0, 0), (0, 1)], ids=["one device", "two"])
async def test_leaving_early_stops_it(rt, program, devices, how):
    with pytest.raises(LookupError):
        async with rt.scope() if how == "scope" else rt:
            x, y = rt.zeros(N, "int32"), rt.zeros(N, "int32")
            op = record_mixing(rt, program, devices, x, y).replay(10**9)
            await until(lambda: rt.stats().devices[0].kernels > 20)
            raise LookupError
    with pytest.raises(aiocl.WithdrawnError):
        await op


@pytest.mark.parametrize("markers", [True, False], ids=["", "and of a marker"])
@pytest.mark.parametrize("repeat", [4, 1000], ids=["one batch", "many"])
@pytest.mark.usefixtures("full_batches")
async def test_a_refusal_within_a_batch_spoils_only_what_is_written(
    rt, program, monkeypatch, quiet_launches, faults, repeat, markers
):
    device, x, y = rt.devices[0], rt.array(ints(N)), rt.zeros(N, "int32")
    with rt.record() as step:
        program.mix_in(device, (N,), (64,), x, y)
    while 118 not in quiet_launches:
        await step.replay(500)
    real = bare.launch

    def refusing(queue, stand_in, launches):
        real(queue, stand_in, launches[:1])
        raise driver_error(-54)

    monkeypatch.setattr(bare, "launch", refusing)
    faults.refuse("marker", -4, times=0 if markers else -1)
    op, later = step.replay(repeat), y.read()
    with pytest.raises(aiocl.DeviceError, match="^replay failed .*INVALID_WORK_GROUP_SIZE"):
        await op
    with pytest.raises(aiocl.DeviceError, match="depends on replay"):
        await later
    assert_array_equal(await x.read(), ints(N))


@pytest.mark.limits(profile=True)
@pytest.mark.usefixtures("full_batches")
async def test_the_time_of_a_batch_is_that_of_all_its_steps(rt, program, quiet_launches):
    x = rt.zeros(1, "int32")
    with rt.record() as step:
        program.add(rt.devices[0], ONE, ONE, x, 1)
    while 118 not in quiet_launches:
        await step.replay(500)
    with rt.trace() as trace:
        while (op := step.replay(20)).event is None:  # Until it is one batch.
            await op
        await op
    assert op.profile.end == op.event.profile.end and op.profile.start < op.event.profile.start
    assert sum(row.total for row in trace.summary().rows) >= 0.999 * op.profile.duration
    assert "replay" in trace._repr_svg_()


async def test_a_long_recording_costs_the_same_for_each_step(rt, program):
    async def cost(count):
        x, y = rt.zeros(64 * count, "int32"), rt.zeros(64 * count, "int32")
        with counting_steps() as steps, rt.record():
            for at in range(0, len(x), 64):
                rt.devices[0].fill(x[at : at + 32], 1)
            for _ in range(count):
                program.mix_in(rt.devices[0], ONE, ONE, x, y)
                program.add(rt.devices[0], ONE, ONE, x, 1)
        return steps[0] / count

    assert await cost(400) < 1.2 * await cost(40)


async def test_a_launch_that_cannot_run_says_why_once(rt, program):
    x = rt.zeros(N, "int32")
    with rt.record() as step:
        program.add(rt.devices[1], (N,), ONE, x, 1)
        program.add(rt.devices[0], (N,), (100,), x, 1)
    with pytest.raises(aiocl.DeviceError, match="^add failed .*does not divide"):
        await step.replay(50)
    await rt.finish()


async def test_each_kind_of_argument_is_kept(rt):
    source = """
    kernel void idle(void) {}
    kernel void sum(global int *x, local int *s, global int *none, int2 k, constant int *c) {
        s[0] = k.y + c[0] + !none;
        x[get_global_id(0)] += s[0];
    }
    kernel void look(read_only image2d_t m, sampler_t s, global int *x) {
        x[0] += read_imagei(m, s, (int2)(1, 0)).x;
    }"""
    program, device = await rt.build(source), rt.devices[0]
    x, c, image = rt.zeros(4, "int32"), rt.array(ints(1, 10)), rt.image(ints(4, 6).reshape(2, 2))
    odd = rt.empty(3, [("a", "i4"), ("b", "i4"), ("c", "i4")])
    with rt.record() as step:
        program.idle(device, ONE, None)
        program.sum(device, 2, ONE, x, aiocl.LocalMemory(4), None, (0, 5), c, global_offset=2)
        program.look(device, ONE, None, image, aiocl.Sampler(), x)
        program.look(device, 0, None, image, aiocl.Sampler(), x)
        device.fill(odd, (1, 2, 3))
    await step.replay(40)
    assert list(await x.read()) == [280, 0, 640, 640]
    assert (await odd.read()).tolist() == [(1, 2, 3)] * 3


async def test_reductions_split_launches_and_auto_are_recorded(rt, program, monkeypatch):
    pretend_times(monkeypatch, rt, [1e-3, 1e-3])
    total = await rt.reduction("int32", "0", "a + b")
    x, sums = rt.zeros(20_480, "int32"), rt.zeros(2, "int32")
    with rt.record() as step:
        first = program.add.split(x=aiocl.Rows())(rt.devices, x.shape, (64,), x, 1)
        second = total(rt.auto, x, out=sums[:1], wait_for=first)
        third = program.mix_in(rt.auto, ONE, ONE, sums[:1], sums[1:])
    assert second.device is third.device
    await step.replay(3)
    assert list(await sums.read()) == [3 * 20_480, 18 * 20_480]


async def test_the_tasks_that_a_block_starts_are_recorded_and_no_others(rt, program):
    device, x, go = rt.devices[0], rt.zeros(1, "int32"), anyio.Event()

    async def add(_, k):
        program.add(device, ONE, ONE, x, k)

    async def add_later(k):
        await go.wait()
        await program.add(device, ONE, ONE, x, k)

    stranger = asyncio.create_task(add_later(1000))
    with rt.record() as step:
        go.set()
        await stranger
        await asyncio.gather(add(None, 1), add(None, 2))
        await asyncio.wait_for(add(None, 4), 60)
        await rt.map(add, [8, 16])
        await rt.run(add, 32, idempotent=True)
        await anyio.to_thread.run_sync(program.add, device, ONE, ONE, x, 64)
        late = asyncio.create_task(add_later(2000))
    await late
    assert await x.read() == 3000
    await step.replay(np.int64(2))
    assert await x.read() == 3000 + 2 * 127


async def test_a_recording_with_no_call_is_refused(rt, program):
    with pytest.raises(ValueError, match="has made no launch, fill or copy"), rt.record() as step:
        pass
    with pytest.raises(ValueError, match="not complete"):
        step.replay()


async def test_two_runtimes_record_apart(rt):
    async with aiocl.Runtime(rt.devices[-1].cl) as other:
        x, y = rt.zeros(1, "int32"), other.zeros(1, "int32")
        with rt.record() as outer, other.record() as inner:
            rt.devices[0].fill(x, 1)
            other.devices[0].fill(y, 2)
        outer.replay()
        assert (await x.read(), await y.read()) == (1, 0)
        inner.replay()
        assert await y.read() == 2


async def test_what_could_not_be_repeated_raises(rt, program, gates):
    device, x = rt.devices[0], rt.zeros(1, "int32")
    total, earlier = await rt.reduction("int32", "0", "a + b"), device.fill(x, 0)
    with rt.record() as nothing:
        device.fill(x[:0], 0)
    with rt.record() as step:
        for call in [
            lambda: device.write(x, ints(1)),
            lambda: device.prefetch(x),
            lambda: x.to_pyopencl(device._state.call_queue),
            lambda: device.fill(x, 1, wait_for=earlier),
            lambda: device.fill(x, 1, wait_for=gates.new()),
            lambda: rt.zeros(1, "int32"),
            lambda: rt.zeros_like(x),
            lambda: rt.array(ints(1)),
            lambda: total(device, x),
            x.read,
            x[:0].read,
            x.evict,
            nothing.replay,
            rt.record().__enter__,
        ]:
            with pytest.raises(ValueError, match="cannot be recorded"):
                call()
        with pytest.raises(ValueError, match="not complete"):
            step.replay()
        op = program.add(device, ONE, ONE, x, 1)
        with pytest.raises(ValueError, match="add on .* was only recorded"):
            await op
    with pytest.raises(ValueError, match="only recorded"):
        await aiocl.gather(op)
    with pytest.raises(ValueError, match="only recorded"):
        x.read(wait_for=op)
    with pytest.raises(ValueError, match="repeat must be 0 or more"):
        step.replay(-1)
    with pytest.raises(ValueError, match="made already"), step:
        pass
    await aiocl.gather(step.replay(), nothing.replay())
    assert await x.read() == 1 and "recorded" in repr(op)


async def test_a_block_that_raises_leaves_no_recording(rt, program):
    x = rt.zeros(1, "int32")
    with pytest.raises(TypeError), rt.record() as step:
        program.add(rt.devices[0], ONE, ONE, x, 1)
        program.add(rt.devices[0], ONE, ONE, x, 0.5)
    with pytest.raises(ValueError, match="not complete"):
        step.replay()
    assert await x.read() == 0


async def test_it_keeps_its_buffers_until_it_goes_and_names_a_released_one(rt, program):
    x, y = rt.zeros(N, "int32"), rt.zeros(N, "int32")
    with rt.record() as step:
        program.mix_in(rt.devices[0], (N,), ONE, x, y)
    del x
    op = step.replay(200)
    y.release()
    await op
    with pytest.raises(ValueError, match=r"argument 2 \(y\) of the recorded mix_in.*released"):
        step.replay()
    await until(lambda: rt.stats().devices[0].memory_used == 4 * N)
    del step
    gc.collect()  # For the error above.
    await until(lambda: not rt.stats().devices[0].memory_used)


async def test_kernel_objects_are_reused_by_later_recordings(rt, program, monkeypatch):
    made, real = [], bare.KernelObject.__init__
    monkeypatch.setattr(bare.KernelObject, "__init__", lambda *args: made.append(1) or real(*args))
    x = rt.zeros(1, "int32")
    for k in range(20):
        with rt.record() as step:
            program.add(rt.devices[0], ONE, ONE, x, k)
        await step.replay(3)
    assert await x.read() == 3 * 190 and len(made) <= 2
