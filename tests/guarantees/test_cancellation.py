"""Cancelling an await abandons only that wait, and every await is a checkpoint."""

import asyncio

import anyio
import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.guarantees.sizes import SIZES
from tests.support import SOURCE, ints, settle

pytestmark = pytest.mark.anyio


async def awaiting(op):
    return await op


async def test_the_op_and_its_other_waiters_go_on(either_driver, rt, gates):
    for n in SIZES:
        x, results = rt.empty(n, "int32"), []
        rt.devices[0].write(x, ints(n), wait_for=gates.new())
        op = x.read()

        async def patient(op=op, results=results):
            results.append(await op)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(patient)
            with anyio.move_on_after(0.005) as scope:
                await op
            tasks.start_soon(patient)
            gates.open()
        assert scope.cancelled_caught
        assert results[0] is results[1] is await op
        assert_array_equal(results[0], ints(n))


async def test_a_running_kernel_is_not_waited_for_and_not_disturbed(rt, program, faults):
    x = rt.zeros(4, "int32")
    with faults.latch():
        op = program.add(rt.devices[0], (4,), None, x, 1)
        for wait in (lambda: op, rt.finish, lambda: aiocl.gather(op)):
            with anyio.move_on_after(0.005) as scope:
                await wait()
            assert scope.cancelled_caught
        assert not op.done()
    assert (await x.read() == 1).all()


async def test_every_await_notices_cancellation_and_lets_others_run(rt, program):
    done = rt.devices[0].fill(rt.empty(4, "int32"), 1)
    await done
    event = cl.UserEvent(rt.devices[0].context)
    event.set_status(0)
    waits = {
        "a finished Op": lambda: done,
        "a new Op": lambda: rt.zeros(4, "int32").read(),
        "an empty Op": lambda: rt.zeros(0, "int32").read(),
        "finish": rt.finish,
        "throttle": rt.throttle,
        "a shared build": lambda: rt.build(SOURCE),
        "pinned": lambda: rt.pinned(4, "int32"),
        "gather": lambda: aiocl.gather(done),
        "an empty gather": aiocl.gather,
        "as_completed": lambda: anext(aiocl.as_completed([done])),
        "wrap": lambda: aiocl.wrap(event),
    }

    async def note(ran):
        ran.append(True)

    for name, wait in waits.items():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await wait()
        assert scope.cancelled_caught, name
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(note, ran := [])
            await wait()
            await wait()  # Trio may order the tasks of one turn either way.
            assert ran, name


async def test_a_failure_whose_waiter_was_cancelled_counts_as_unseen(rt, faults):
    faults.refuse("fill", -5)
    op = rt.devices[0].fill(rt.empty(4, "int32"), 1)
    with anyio.CancelScope() as scope:
        scope.cancel()
        await op
    with pytest.raises(aiocl.DeviceError):
        await rt.finish()


class TestAsyncio:
    @pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
    def anyio_backend(self, request):
        if request.param:
            pytest.importorskip("uvloop")
        return "asyncio", {"use_uvloop": request.param}

    @pytest.mark.parametrize("turns", [0, 1, 2, 50])
    async def test_task_cancel_abandons_only_that_wait(self, rt, gates, turns):
        op = rt.array(ints(8)).read(wait_for=gates.new())
        doomed, patient = asyncio.create_task(awaiting(op)), asyncio.ensure_future(op)
        for _ in range(turns):
            await asyncio.sleep(0)
        doomed.cancel()
        with pytest.raises(asyncio.CancelledError):
            await doomed
        gates.open()
        assert_array_equal(await patient, ints(8))

    async def test_task_cancel_in_the_turn_that_the_op_ends(self, rt, gates):
        op = rt.array(ints(8)).read(wait_for=gates.new())
        doomed, patient = asyncio.ensure_future(op), asyncio.ensure_future(op)
        await settle()
        doomed.cancel()
        op.withdraw()
        ends = await asyncio.gather(doomed, patient, return_exceptions=True)
        assert list(map(type, ends)) == [asyncio.CancelledError, aiocl.WithdrawnError]

    async def test_wait_for_times_out_and_leaves_the_op(self, rt, gates):
        op = rt.array(ints(8)).read(wait_for=gates.new())
        for timeout in (0, 0.005):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(op, timeout)
        gates.open()
        assert_array_equal(await asyncio.wait_for(op, 60), ints(8))

    async def test_gather_takes_ops_and_may_be_cancelled(self, rt, gates):
        gate = gates.new()
        ops = [rt.array(ints(2, k)).read(wait_for=gate) for k in range(3)]
        doomed = asyncio.gather(*ops)
        await settle()
        doomed.cancel()
        with pytest.raises(asyncio.CancelledError):
            await doomed
        gates.open()
        results = await asyncio.gather(*ops, ops[0])
        assert np.array(results).tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]

    async def test_task_cancel_leaves_a_shared_build_to_its_other_caller(self, rt):
        doomed, patient = (asyncio.create_task(rt.build(SOURCE)) for _ in range(2))
        await asyncio.sleep(0)
        doomed.cancel()
        assert (await patient).add.name == "add"
        assert doomed.cancelled()
