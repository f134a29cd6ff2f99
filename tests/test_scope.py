"""Request scopes and the throttle."""

import asyncio
import contextlib
import gc
import sys
import time
import weakref

import anyio
import numpy as np
import pytest

import aiocl
from tests.support import SOURCE, ints, pool_nothing, settle, spins_for, two_devices, until

anyio_test = pytest.mark.anyio
INVALID_WORK_GROUP_SIZE = -54


class Left(Exception):
    """Stands for whatever ends a request early."""


def withdrawn(op):
    return "withdrawn" in repr(op)


@anyio_test
async def test_a_normal_exit_waits_for_the_ops_of_child_tasks_only(rt, program, gates):
    a, ops, mine = rt.devices[0], [], gates.new()
    outside = program.add(a, (4,), None, rt.zeros(4, "int32"), 1, wait_for=gates.new())

    async def child():
        ops.append(program.add(a, (4,), None, rt.zeros(4, "int32"), 1, wait_for=mine))

    async def open_later():
        await until(lambda: ops)
        await settle()
        gates.open(mine)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_later)
        async with rt.scope(), anyio.create_task_group() as children:
            children.start_soon(child)
        assert ops[0].done()
        assert not outside.done()


@anyio_test
@pytest.mark.parametrize("how", ["exception", "cancelled in the body", "cancelled in the exit"])
async def test_leaving_early_withdraws_a_private_chain_across_devices(rt, program, gates, how):
    a, b = rt.devices
    with anyio.CancelScope() as cancel, pytest.raises((Left, anyio.get_cancelled_exc_class())):
        async with rt.scope():
            x, y = rt.zeros(4, "int32"), rt.zeros(4, "int32")
            ops = [
                program.add(a, (4,), None, x, 1, wait_for=gates.new()),
                program.mix_in(b, (4,), None, x, y),
                y.read(),
            ]
            if how == "exception":
                raise Left
            cancel.cancel()
            if how == "cancelled in the body":
                await ops[-1]
    assert rt.stats().pending == 0
    for op in ops:
        with pytest.raises(aiocl.WithdrawnError, match="scope"):
            await op


@pytest.mark.asyncio
async def test_a_native_cancellation_withdraws_too(gates):
    async with aiocl.Runtime(two_devices()) as rt:
        ops = []

        async def request():
            async with rt.scope():
                ops.append(rt.devices[0].fill(rt.empty(4, "int32"), 1, wait_for=gates.new()))

        task = asyncio.create_task(request())
        await until(lambda: ops)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert withdrawn(ops[0])


@anyio_test
async def test_a_write_to_shared_data_survives_with_all_that_feeds_it(rt, program, gates):
    a, b = rt.devices
    shared = rt.array(ints(4))
    with pytest.raises(Left):
        async with rt.scope():
            x, spare = rt.array(ints(4)), rt.zeros(4, "int32")
            program.add(a, (4,), None, x, 10, wait_for=gates.new())
            program.mix_in(b, (4,), None, x, shared)
            unwanted = program.mix_in(b, (4,), None, shared, spare)
            raise Left
    assert withdrawn(unwanted)
    gates.open()
    assert (await shared.read() == 4 * ints(4) + 10).all()


@anyio_test
@pytest.mark.parametrize("through", ["data", "migration", "wait_for"])
async def test_what_another_request_needs_survives(rt, program, gates, through):
    a, b = rt.devices
    made, used, answer = [], anyio.Event(), rt.zeros(4, "int32")

    async def other():
        await until(lambda: made)
        x, op = made
        if through == "wait_for":
            a.fill(answer, 7, wait_for=op)
        else:
            program.mix_in(a if through == "data" else b, (4,), None, x, answer)
        used.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(other)
        with pytest.raises(Left):
            async with rt.scope():
                x = rt.zeros(4, "int32")
                made += [x, program.add(a, (4,), None, x, 7, wait_for=gates.new())]
                await used.wait()
                raise Left
    gates.open()
    assert (await answer.read() == 7).all()


@anyio_test
async def test_a_migration_begun_for_a_request_outlives_it(rt, program, gates):
    a, b = rt.devices
    shared, y = rt.array(ints(4)), rt.zeros(4, "int32")
    program.add(a, (4,), None, shared, 1, wait_for=gates.new())
    with pytest.raises(Left):
        async with rt.scope():
            op = program.mix_in(b, (4,), None, shared, rt.zeros(4, "int32"))
            raise Left
    assert withdrawn(op)
    program.mix_in(b, (4,), None, shared, y)
    gates.open()
    assert (await y.read() == ints(4, 1)).all()


@anyio_test
async def test_a_read_into_the_callers_array_survives(rt, program, gates):
    out = np.zeros(4, "int32")
    with pytest.raises(Left):
        async with rt.scope():
            x = rt.array(ints(4))
            program.add(rt.devices[0], (4,), None, x, 1, wait_for=gates.new())
            read = x.read(out=out)
            raise Left
    gates.open()
    await read
    assert (out == ints(4, 1)).all()


@anyio_test
async def test_an_outer_scope_inherits_what_an_inner_one_must_leave(rt, gates):
    with pytest.raises(Left):
        async with rt.scope():
            x = rt.empty(4, "int32")
            with pytest.raises(Left):
                async with rt.scope():
                    op = rt.devices[0].fill(x, 1, wait_for=gates.new())
                    raise Left
            assert not op.done()
            raise Left
    assert withdrawn(op)


@anyio_test
async def test_a_scope_ignores_the_ops_of_another_runtime(rt, gates):
    async with aiocl.Runtime(two_devices()[:1]) as other:
        with pytest.raises(Left):
            async with rt.scope():
                x = other.empty(4, "int32")
                other.devices[0].fill(x, 3, wait_for=gates.new())
                raise Left
        gates.open()
        assert (await x.read() == 3).all()


@anyio_test
async def test_a_normal_exit_raises_an_unseen_failure_but_not_a_seen_one(rt, program, faults):
    a = rt.devices[0]
    faults.refuse("launch", INVALID_WORK_GROUP_SIZE, times=2)
    async with rt.scope():
        with pytest.raises(aiocl.DeviceError):
            await program.add(a, (4,), None, rt.zeros(4, "int32"), 1)
    with pytest.raises(aiocl.DeviceError, match="add"):
        async with rt.scope():
            program.add(a, (4,), None, rt.zeros(4, "int32"), 1)
    await rt.finish()


@anyio_test
async def test_seeing_one_failure_does_not_hide_another_from_the_scope(rt, program, faults):
    a = rt.devices[0]
    faults.refuse("launch", INVALID_WORK_GROUP_SIZE, times=2)
    with pytest.raises(aiocl.DeviceError, match="set"):
        async with rt.scope():
            first = program.add(a, (4,), None, rt.zeros(4, "int32"), 1)
            second = program.set(a, (4,), None, rt.zeros(4, "int32"), 1)
            await until(lambda: first.done() and second.done())
            with pytest.raises(aiocl.DeviceError, match="add"):
                await first


@anyio_test
async def test_a_scope_cannot_be_entered_twice_at_once(rt):
    scope = rt.scope()
    async with scope:
        with pytest.raises(ValueError, match="entered already"):
            await scope.__aenter__()


@anyio_test
async def test_cancelling_ten_seconds_of_requests_frees_the_device_at_once(either_driver):
    async with aiocl.Runtime(two_devices()[:1]) as rt:
        (device,), program = rt.devices, await rt.build(SOURCE)
        shared, queued, slow = rt.array(ints(4)), [], []
        await program.mix_in(device, (4,), None, shared, rt.zeros(4, "int32"))
        spins = await spins_for(program, device, 0.01)

        async def one_request():
            async with rt.scope():
                x = rt.zeros(4, "int32")
                program.mix_in(device, (4,), None, shared, x)
                for _ in range(5):
                    slow.append(program.spin(device, (1,), None, x, spins))
                queued.append(x.read())
                await queued[-1]

        async with anyio.create_task_group() as tasks:
            for _ in range(200):
                tasks.start_soon(one_request)
            await until(lambda: len(queued) == 200 and rt.stats().devices[0].kernels > 205)
            tasks.cancel_scope.cancel()
        assert sum(not op.done() for op in slow) < 50  # At 10 ms each, half a second's work.
        await rt.finish()
        assert sum(map(withdrawn, queued)) > 150
        assert (await shared.read() == ints(4)).all()


@anyio_test
async def test_throttle_admits_waiters_in_order_and_keeps_the_backlog_short(gates):
    async with aiocl.Runtime(two_devices()[:1], max_pending=64) as rt:
        x, gate, arrived, admitted = rt.zeros(4, "int32"), gates.new(), [], []

        async def producer(number):
            arrived.append(number)
            await rt.throttle()
            admitted.append(number)
            for _ in range(4):  # Without the throttle, these would pass max_pending.
                rt.devices[0].fill(x, number, wait_for=gate)

        async with anyio.create_task_group() as tasks:
            for number in range(100):
                tasks.start_soon(producer, number)
            await until(lambda: admitted)
            await settle()
            assert len(admitted) < 100
            gates.open()
        assert admitted == arrived
        assert (await x.read() == arrived[-1]).all()


@anyio_test
async def test_a_cancelled_waiter_does_not_block_the_throttle(gates):
    async with aiocl.Runtime(two_devices()[:1], max_pending=8) as rt:
        x, gate = rt.zeros(4, "int32"), gates.new()
        for _ in range(8):
            rt.devices[0].fill(x, 1, wait_for=gate)
        with pytest.raises(aiocl.OverloadedError, match="throttle"):
            rt.devices[0].fill(x, 2)
        with anyio.move_on_after(0.02) as waiting:
            await rt.throttle()
        assert waiting.cancelled_caught
        gates.open()
        await rt.throttle()
        assert (await x.read() == 1).all()


@anyio_test
async def test_closing_the_runtime_wakes_the_throttled(gates):
    async def waiter():
        with pytest.raises(aiocl.ClosedError):
            await rt.throttle()

    async with anyio.create_task_group() as tasks:
        with pytest.raises(Left):
            async with aiocl.Runtime(two_devices()[:1], max_pending=8) as rt:
                for _ in range(8):
                    rt.devices[0].fill(rt.empty(4, "int32"), 1, wait_for=gates.new())
                tasks.start_soon(waiter)
                tasks.start_soon(waiter)
                await settle()
                raise Left


@anyio_test
async def test_a_build_and_a_release_complete_under_constant_load(either_driver):
    async with aiocl.Runtime(two_devices()[:1]) as rt:
        (device,), program = rt.devices, await rt.build(SOURCE)
        # With a floor: on a GPU that others use too, the calibration comes out far too low.
        spins, x = max(await spins_for(program, device, 0.001), 200_000), rt.zeros(1, "int32")
        big, launches = rt.empty(1 << 20, "int32"), 0
        await device.fill(big, 1)

        async def load():  # Always far more than a window's worth, so the device never idles.
            nonlocal launches
            while True:
                for _ in range(100):
                    program.spin(device, (1,), None, x, spins)
                launches += 100
                await anyio.lowlevel.checkpoint()
                await until(lambda: rt.stats().pending < 200)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(load)
            await until(lambda: launches)
            fresh = await rt.build("kernel void seven(global int *x) { *x = 7; }")
            y = rt.empty(1, "int32")
            fresh.seven(device, (1,), None, aiocl.Out(y))
            assert await y.read() == 7

            pool_nothing(device)
            (block,) = big._storage.blocks.values()
            big.release()
            await until(lambda: block.mem is None)
            assert rt.stats().devices[0].memory_used < big.nbytes
            assert rt.stats().pending
            tasks.cancel_scope.cancel()
        assert await x.read() == launches


@anyio_test
@pytest.mark.parametrize("failing", [False, True])
async def test_a_scope_waits_for_what_an_inner_one_has_left_on_the_device(
    rt, program, faults, failing
):
    device, total = rt.devices[0], await rt.reduction("int32", "0", "a + b")
    x, y = rt.zeros(1 << 20, "int32"), rt.zeros(4, "int32")
    for _ in range(4):
        await program.add(device, 4, None, y, 1)
        await total(device, x)
    if failing:
        faults.fail("launch", -30)
    with pytest.raises(aiocl.DeviceError) if failing else contextlib.nullcontext():
        async with rt.scope():
            with faults.latch(), pytest.raises(LookupError):
                async with rt.scope():
                    first = program.add(device, 4, None, y, 1)
                    total(device, x)  # Its newest launch is no Op of its own.
                    raise LookupError
    assert "submitted" not in repr(first)


@anyio_test
async def test_a_buffer_does_not_keep_the_errors_that_its_scope_saw(rt):
    locals_ = []

    def broken(queue):
        locals_.append(weakref.ref(array := ints(4)))
        raise LookupError(array.size)

    async def job(device, item):
        with contextlib.suppress(LookupError):
            await device.call(broken)
        return rt.zeros(1, "int32")

    kept = await rt.map(job, range(3))
    await until(lambda: gc.collect() >= 0 and not any(array() is not None for array in locals_))
    assert len(kept) == len(locals_) == 3


@anyio_test
async def test_a_scope_sees_a_failure_that_another_thread_finds_while_it_ends(rt, program, faults):
    device, x, y = rt.devices[0], rt.zeros(4, "int32"), rt.zeros(4, "int32")
    for _ in range(10):
        await aiocl.gather(*(program.add(device, 4, None, each, 1) for each in (x, y)))

    def stall(frame, event, _):
        lines[0] -= event == "line"
        if event == "line" and not lines[0]:
            time.sleep(0.02)
        return stall if frame.f_code.co_name == "ends_quietly" else None

    before = sys.gettrace()
    for line in range(1, 5):
        await device.fill(x, 0)
        lines = [line]
        faults.fail("launch", -30)
        with pytest.raises(aiocl.DeviceError):
            try:
                async with rt.scope():
                    program.add(device, 4, None, x, 1)
                    program.add(device, 4, None, y, 1)
                    sys.settrace(stall)
            finally:
                sys.settrace(before)
