"""What a stream learns of a kernel's time. Too low a figure gives the driver seconds of work."""

import time

import pytest

from aiocl._core.pace import UNKNOWN, Pace
from aiocl._driver import api


def test_the_first_timing_and_a_longer_one_are_believed_at_once():
    pace = Pace(UNKNOWN, depth=1)
    for seconds in (1e-5, 0.01):
        pace.learn(seconds)
        assert pace.seconds == seconds


def test_a_much_shorter_timing_is_believed_only_as_it_repeats():
    pace = Pace(0.016)
    pace.learn(1e-4)
    assert pace.seconds == pytest.approx(0.004)
    for _ in range(3):
        pace.learn(1e-4)
    assert pace.seconds == 1e-4


async def test_a_kernel_that_ran_while_its_caller_had_no_core_is_not_taken_for_brief(
    rt, program, monkeypatch
):
    device, x, flush = rt.devices[0], rt.zeros(1, "int32"), api.flush
    for _ in range(10):
        await program.add(device, (1,), None, x, 1)

    def preempted(queue):
        flush(queue)
        time.sleep(0.05)

    with monkeypatch.context() as patch:
        patch.setattr(api, "flush", preempted)
        op = program.add(device, (1,), None, x, 1)
    await op
    assert program.add._entry(device).seconds >= 0.05
