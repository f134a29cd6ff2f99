"""How the loop learns that a command has ended: by the alarm, or from a thread."""

import sys

import anyio
import psutil
import pytest

import aiocl
from aiocl._engine import forecast
from aiocl._engine.lane import Lane
from tests.support import run_python, settle, two_devices

pytestmark = pytest.mark.anyio
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the alarm is a timerfd")


async def foreseen(rt, program, faults, seconds):
    """Run a kernel that seems to take 50 ms, where `seconds` are expected of it."""
    a, x = rt.devices[0], rt.zeros(1, "int32")
    await program.add(a, (1,), None, x, 1)
    with faults.latch():
        op = program.add(a, (1,), None, x, 1)
        op._node.pace.seconds, op._node.pace.steady = seconds, 100
        await anyio.sleep(0.05)
    with anyio.fail_after(30):
        await op
    return (await x.read())[0]


@linux_only
async def test_a_kernel_that_ends_long_before_its_forecast_is_noticed_without_a_thread(
    either_driver, rt, program, faults, monkeypatch
):
    monkeypatch.setattr(forecast, "_LONGEST", 1e9)
    hand_over = Lane.hand_over
    monkeypatch.setattr(
        Lane, "hand_over", lambda lane: lane.inflight[0].pace.steady > 99 or hand_over(lane)
    )
    assert await foreseen(rt, program, faults, 3600) == 2


async def test_a_kernel_that_outlasts_its_forecast_is_noticed(either_driver, rt, program, faults):
    assert await foreseen(rt, program, faults, 0.005) == 2


async def test_without_an_alarm_threads_do_the_waking(either_driver, rt, program, faults):
    rt._engine.completion.forecast.close()
    assert await foreseen(rt, program, faults, 0.019) == 2


@linux_only
async def test_closing_a_runtime_closes_its_alarm():
    async def descriptors_after_a_runtime():
        async with aiocl.Runtime(two_devices()[-1:]):
            await settle()
        with pytest.raises(aiocl.NoDeviceError):
            await aiocl.Runtime("abacus").open()
        return psutil.Process().num_fds()

    assert await descriptors_after_a_runtime() >= await descriptors_after_a_runtime()


def test_a_runtime_left_in_an_async_generator_closes_after_trio_has_ended_the_alarm():
    child = run_python(
        """
        import pytest, trio, aiocl
        from aiocl._engine import forecast
        from tests.support import SOURCE, imitate_gpu, spins_for, two_devices
        imitate_gpu(pytest.MonkeyPatch())
        forecast._LONGEST = 1e9

        async def results():
            async with aiocl.Runtime(two_devices()[:1]) as rt:
                a, program, x = rt.devices[0], await rt.build(SOURCE), rt.zeros(1, "int32")
                n = await spins_for(program, a, 0.2)
                await a.prefetch(x)
                ops.append(program.spin(a, (1,), None, x, n))
                ops[0]._node.pace.seconds, ops[0]._node.pace.steady = 3600, 100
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
