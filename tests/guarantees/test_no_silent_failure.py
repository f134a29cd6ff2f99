"""A failure that nobody saw is logged, and the first such is raised."""

import contextlib
import threading

import anyio
import pytest

import aiocl
from tests.support import SOURCE, two_devices, until

pytestmark = pytest.mark.anyio


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize("handles", ["kept", "dropped"])
async def test_finish_raises_the_first_and_logs_each(rt, program, faults, caplog, handles):
    kept = []
    for kernel, code in [(program.add, -5), (program.set, -54)]:
        faults.refuse("launch", code)
        kept.append(kernel(rt.devices[0], (4,), None, x := rt.zeros(4, "int32"), 1))
        await until(kept[-1].done)
        kept.append(x)
    if handles == "dropped":
        del kept, x
    with pytest.raises(aiocl.DeviceError, match="add") as caught:
        await rt.finish()
    await rt.finish()
    assert caught.value.code == -5
    await until(lambda: len(logged(caplog)) >= 2)  # The thread that drops a failure logs it.
    assert sorted(message.split()[0] for message in logged(caplog)) == ["add", "set"]


async def test_leaving_the_runtime_raises_it(faults, caplog):
    faults.fail("fill", -5)
    with pytest.raises(aiocl.DeviceError, match="fill"):
        async with aiocl.Runtime(two_devices()) as rt:
            rt.devices[0].fill(rt.empty(4, "int32"), 1)
    assert len(logged(caplog)) == 1


async def test_it_is_logged_but_does_not_replace_an_exception_in_flight(faults, caplog):
    faults.refuse("fill", -5)
    with pytest.raises(KeyError):
        async with aiocl.Runtime(two_devices()) as rt:
            await until(rt.devices[0].fill(rt.empty(4, "int32"), 1).done)
            raise KeyError
    assert len(logged(caplog)) == 1


async def test_one_seen_through_a_dependent_is_not_reported_again(faults, caplog):
    async with aiocl.Runtime(two_devices()) as rt:
        program = await rt.build(SOURCE)
        faults.refuse("launch", -5)
        x = rt.zeros(4, "int32")
        for _ in range(3):
            program.add(rt.devices[0], (4,), None, x, 1)
        with pytest.raises(aiocl.DeviceError):
            await x.read()
    assert not logged(caplog)


async def test_one_whose_data_was_overwritten_is_still_reported(rt, faults):
    x = rt.empty(4, "int32")
    faults.refuse("fill", -5)
    rt.devices[0].fill(x, 1)
    rt.devices[0].fill(x, 2)
    assert (await x.read() == 2).all()
    with pytest.raises(aiocl.DeviceError, match="fill"):
        await rt.finish()


async def test_one_that_gather_did_not_raise_is_still_reported(rt, faults):
    faults.refuse("fill", -5, times=2)
    ops = [rt.devices[0].fill(rt.empty(4, "int32"), 1) for _ in range(2)]
    with pytest.raises(aiocl.DeviceError):
        await aiocl.gather(*ops)
    with pytest.raises(aiocl.DeviceError):
        await rt.finish()


async def test_a_withdrawal_is_not_reported(rt, gates, caplog):
    x = rt.empty(4, "int32")
    op = rt.devices[0].fill(x, 1, wait_for=gates.new())
    x.read()
    assert op.withdraw()
    await rt.finish()
    assert not logged(caplog)


@pytest.mark.parametrize("ending", ["cancelled", "failed in an inner scope", "failed after many"])
async def test_the_further_failures_of_a_job_are_only_logged(rt, caplog, ending):
    go, ops = threading.Event(), []

    def late(queue):
        go.wait(60)
        raise OSError("further")

    async def job(device, _):
        if ending == "cancelled":
            ops.append(device.call(late))
            cancel.cancel()
            await ops[0]
        go.set()
        async with rt.scope() if "inner" in ending else contextlib.nullcontext():
            ops.extend(device.call(late) for _ in range(40 if "many" in ending else 1))
            await until(ops[-1].done)
            raise KeyError

    with anyio.CancelScope() as cancel, contextlib.suppress(KeyError):
        await rt.run(job, None)
    go.set()
    await rt.finish()
    await until(lambda: len(logged(caplog)) == len(ops))
