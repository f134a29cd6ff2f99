"""How the loop learns that a command has ended: by the alarm, or from a thread."""

import sys

import anyio
import psutil
import pytest

import aiocl
from aiocl._engine import forecast
from aiocl._engine.lane import Lane
from tests.support import settle, two_devices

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
