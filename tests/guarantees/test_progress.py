"""Work advances whatever the loop is doing, and an idle runtime does nothing."""

import sys
import time

import anyio
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl._core import progress
from tests.guarantees.sizes import SIZES
from tests.support import (
    SOURCE,
    expect_steady,
    ints,
    naps_taken,
    no_timers,
    replace_yield,
    run_python,
    settle,
    spins_for,
    two_devices,
)

pytestmark = pytest.mark.anyio

HOST_WORK = {"sleeping": lambda: time.sleep(0.001), "computing": lambda: sum(range(1000))}


def block_until(condition, host="sleeping"):
    """Keep the loop from running, and call nothing of aiocl's that could move work on."""
    while not condition():
        HOST_WORK[host]()


async def test_the_start_of_a_burst_does_not_leave_the_device_idle(rt, program, monkeypatch):
    device, x = rt.devices[0], rt.zeros(1, "int32")
    await program.add(device, (1,), None, x, 1)
    with monkeypatch.context() as patch:
        patch.setattr(progress, "_ATTENTION", 1.0)  # Only the enqueues themselves poll.
        burst = [program.add(device, (1,), None, x, 1) for _ in range(3)]
        burst[1].event.wait()
        program.add(device, (1,), None, x, 1)
        assert burst[2].event is not None
    assert await x.read() == 5


@pytest.mark.parametrize("host", HOST_WORK)
async def test_a_long_chain_over_two_devices_ends_while_the_loop_is_blocked(
    either_driver, rt, program, host
):
    a, b = rt.devices
    for n in SIZES:
        x, out = rt.empty(n, "int32"), np.zeros(n, "int32")
        a.write(x, ints(n))
        for step in range(600):
            program.add(b if step == 300 else a, (1,), None, x, 1)
        read = x.read(out=out)
        block_until(lambda read=read: repr(read).endswith("done>"), host)
        assert out[0] == 600
        assert_array_equal(out[1:], ints(n)[1:])


@pytest.mark.parametrize("host", HOST_WORK)
async def test_work_advances_on_a_system_without_timers(either_driver, monkeypatch, host):
    no_timers(monkeypatch)
    async with aiocl.Runtime(two_devices()[:1]) as rt:
        a, program, x = rt.devices[0], await rt.build(SOURCE), rt.zeros(1, "int32")
        for _ in range(600):
            program.add(a, (1,), None, x, 1)
        read = x.read()
        block_until(lambda: repr(read).endswith("done>"), host)
        assert await read == [600]


async def test_rounds_of_transfers_and_kernels_are_right_beside_pure_python(
    either_driver, rt, program
):
    a, x, outs = rt.devices[0], rt.empty(50_000, "int32"), np.zeros((30, 50_000), "int32")
    for k, out in enumerate(outs):
        a.write(x, ints(50_000, k))
        program.add(a, (50_000,), (1,), x, 5)
        read = x.read(out=out)
    block_until(lambda: repr(read).endswith("done>"), "computing")
    assert_array_equal(outs, [ints(50_000, k + 5) for k in range(30)])


async def test_calls_events_and_releases_advance_while_the_loop_is_blocked(rt, gates):
    a, x, seen = rt.devices[0], rt.zeros(4, "int32"), []
    a.fill(x, 3, wait_for=gates.new())
    a.call(lambda queue, array: seen.extend(array.get()), x)
    x.release()
    gates.open()
    block_until(lambda: rt.stats().devices[0].memory_used == 0 and seen)
    assert seen == [3] * 4


@pytest.mark.parametrize("call", ["release", "withdraw"])
async def test_calls_that_enqueue_nothing_do_not_hold_work_up(either_driver, rt, program, call):
    a, x = rt.devices[0], rt.zeros(1, "int32")
    await (done := program.add(a, (1,), None, x, 1))
    calls = {"release": lambda: rt.empty(1, "int32").release(), "withdraw": done.withdraw}
    n = await spins_for(program, a, 0.001)
    for _ in range(200):
        last = program.spin(a, (1,), None, x, n)
    block_until(lambda: calls[call]() or repr(last).endswith("done>"), "computing")
    assert await x.read() == [201]


async def test_an_idle_runtime_neither_polls_nor_wakes(either_driver, rt, program):
    x = rt.zeros(4, "int32")
    await program.add(rt.devices[0], (4,), None, x, 1)
    with naps_taken() as naps:
        while True:  # Until it has come to rest. The test's timeout catches one that never does.
            naps.clear()
            await settle()
            if not naps:
                break
        await anyio.sleep(0.1)
    assert not naps


@pytest.mark.parametrize("expected", [0.019, 0.002], ids=["ends early", "ends late"])
@pytest.mark.parametrize("alarm", [True, False], ids=["alarm", "no alarm"])
async def test_a_kernel_that_defies_its_forecast_is_noticed(
    either_driver, rt, program, faults, monkeypatch, expected, alarm
):
    a, x = rt.devices[0], rt.zeros(1, "int32")
    await program.add(a, (1,), None, x, 1)
    if not alarm:
        no_timers(monkeypatch)

    async def wait(op):
        await op

    expect_steady(program.add, a, expected)
    async with anyio.create_task_group() as tasks:
        with faults.latch():
            tasks.start_soon(wait, program.add(a, (1,), None, x, 1))
            await anyio.sleep(0.008)
    assert await x.read() == [2]


@pytest.mark.skipif(sys.platform != "linux", reason="the alarm is a timerfd")
async def test_closing_a_runtime_closes_its_alarm(faults):
    async def descriptors_after_a_runtime():
        async with aiocl.Runtime(two_devices()[-1:]) as rt:
            (a,), program, x = rt.devices, await rt.build(SOURCE), rt.zeros(1, "int32")
            await program.add(a, (1,), None, x, 1)
            expect_steady(program.add, a, 0.019)
            before = psutil.Process().num_fds()
            with faults.latch(), anyio.move_on_after(0.01):
                await program.add(a, (1,), None, x, 1)
            assert psutil.Process().num_fds() >= before
        await settle()
        return psutil.Process().num_fds()

    assert await descriptors_after_a_runtime() >= await descriptors_after_a_runtime()


def test_a_runtime_left_in_an_async_generator_closes_as_trio_ends():
    child = run_python(
        """
        import pytest, trio, aiocl
        from tests.support import SOURCE, imitate_gpu, spins_for, two_devices
        imitate_gpu(pytest.MonkeyPatch())

        async def results():
            async with aiocl.Runtime(two_devices()[:1]) as rt:
                a, program, x = rt.devices[0], await rt.build(SOURCE), rt.zeros(1, "int32")
                n = await spins_for(program, a, 0.2)
                await a.prefetch(x)
                ops.append(program.spin(a, (1,), None, x, n))
                yield

        async def main():
            kept.append(results())
            await anext(kept[0])

        ops, kept = [], []
        trio.run(main)
        print(ops[0].done())
        """,
        timeout=60,
    )
    assert child.stdout == "True\n", child.stderr


async def test_a_crowded_host_is_not_yielded_to_again_and_again(rt, program, faults, monkeypatch):
    a, x = rt.devices[0], rt.zeros(1, "int32")
    await program.add(a, (1,), None, x, 1)
    yields = []
    replace_yield(monkeypatch, lambda: yields.append(time.sleep(0.01)))
    for _ in range(20):
        with faults.latch(), anyio.move_on_after(0.002):
            for _ in range(100):
                op = program.add(a, (1,), None, x, 1)
            await op
        await op
    assert len(yields) < 15
