"""Ops, and the ways to wait for them."""

import sys
import threading

import anyio
import numpy as np
import pyopencl as cl
import pytest

import aiocl
from tests.support import SOURCE, ints, settle, two_devices, until

pytestmark = pytest.mark.anyio


async def test_an_op_tells_where_it_stands(rt, program, gates, faults):
    a, x = rt.devices[0], rt.zeros(4, "int32")
    with faults.latch():
        op = program.add(a, (4,), None, x, 1, wait_for=gates.new())
        assert (op.event, op.done(), op.device) == (None, False, a)
        assert repr(op) == f"<Op add on {a.name}, held>"
        gates.open()
        await until(lambda: op.event is not None)
        assert (op.withdraw(), op.done()) == (False, False)
        assert repr(op).endswith("submitted>")
    assert await op is None
    assert (op.withdraw(), op.done(), op.profile) == (False, True, None)
    assert op.event.command_type == cl.command_type.NDRANGE_KERNEL
    assert op.event.command_execution_status == cl.command_execution_status.COMPLETE


async def test_most_of_a_backlog_can_be_withdrawn(rt, program, faults):
    x = rt.zeros(4, "int32")
    await rt.devices[0].prefetch(x)
    with faults.latch():
        ops = [program.add(rt.devices[0], (4,), None, x, 1) for _ in range(300)]
        withdrawn = [op.withdraw() for op in reversed(ops)]
    assert 200 < sum(withdrawn) < 300
    assert not ops[-1].withdraw()
    await rt.finish()
    assert rt.stats().devices[0].kernels == 300 - sum(withdrawn)


async def test_profiles_are_recorded_on_request():
    async with aiocl.Runtime(two_devices(), profile=True) as rt:
        a, program = rt.devices[0], await rt.build(SOURCE)
        x = rt.empty(1 << 20, "int32")
        ops = [a.write(x, ints(1 << 20)), program.spin(a, (1,), None, x, 100_000), x.read()]
    for op in ops:
        assert op.profile.queued <= op.profile.submit <= op.profile.start < op.profile.end
        assert op.profile.duration > 0


async def test_gather_keeps_order_and_raises_without_waiting_for_the_rest(rt, gates):
    slow = rt.array(ints(2)).read(wait_for=gates.new())
    quick, withdrawn = rt.array(ints(2, 5)).read(), rt.zeros(2, "int32").read(wait_for=slow)
    withdrawn.withdraw()
    with pytest.raises(aiocl.WithdrawnError):
        await aiocl.gather(slow, withdrawn)
    gates.open()
    *arrays, error = await aiocl.gather(slow, quick, slow, withdrawn, return_exceptions=True)
    assert np.array(arrays).tolist() == [[0, 1], [5, 6], [0, 1]]
    assert isinstance(error, aiocl.WithdrawnError)
    with pytest.raises(TypeError, match=r"gather\(\*ops\)"):
        await aiocl.gather([slow, quick])


async def test_as_completed_yields_in_order_of_arrival(rt, gates):
    shut = [gates.new() for _ in range(3)]
    ops = [rt.zeros(2, "int32").read(wait_for=gate) for gate in shut]
    order, arrived = [2, 0, 1], []
    gates.open(shut[order[0]])
    async for op in aiocl.as_completed(iter(ops)):
        assert op.done()
        arrived.append(ops.index(op))
        if len(arrived) < 3:
            gates.open(shut[order[len(arrived)]])
    assert arrived == order
    assert [op async for op in aiocl.as_completed([])] == []


async def test_several_tasks_may_share_one_as_completed(rt, gates):
    gate = gates.new()
    ops, arrived = [rt.zeros(2, "int32").read(wait_for=gate) for _ in range(2)], []
    arrivals = aiocl.as_completed(ops)

    async def consume():
        arrived.extend([op async for op in arrivals])

    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(consume)
        await settle()
        gates.open()
    assert sorted(map(ops.index, arrived)) == [0, 1]


async def test_wrap_awaits_a_command_with_no_runtime():
    device = two_devices()[0]
    context = cl.Context([device])
    queue, host = cl.CommandQueue(context, device), np.zeros(1 << 20, "int32")
    memory = cl.Buffer(context, cl.mem_flags.READ_WRITE, host.nbytes)
    cl.enqueue_fill_buffer(queue, memory, np.int32(7), 0, host.nbytes)
    await aiocl.wrap(cl.enqueue_copy(queue, host, memory, is_blocking=False))
    assert (host == 7).all()


async def test_wrap_can_be_cancelled_and_reports_failure(gates):
    event = gates.new()
    with anyio.move_on_after(0.005) as scope:
        await aiocl.wrap(event)
    assert scope.cancelled_caught
    timer = threading.Timer(0.005, gates.open, [event, -5])
    timer.start()
    with pytest.raises(aiocl.DeviceError) as caught:
        await aiocl.wrap(event)
    timer.join()
    assert (caught.value.code, caught.value.device) == (-5, None)
    with pytest.raises(TypeError, match="pyopencl.Event"):
        await aiocl.wrap(None)


async def test_a_wrap_cancelled_at_once_keeps_an_unfinished_copys_event(faults):
    queue = cl.CommandQueue(context := cl.Context(two_devices()[:1]), two_devices()[0])
    memory = cl.Buffer(context, cl.mem_flags.READ_WRITE, 16)
    event = cl.enqueue_copy(queue, memory, ints(4), is_blocking=False)
    with faults.latch(events=[event]):
        before = sys.getrefcount(event)
        with anyio.move_on_after(0):
            await aiocl.wrap(event)
        assert sys.getrefcount(event) > before
    await aiocl.wrap(event)


async def test_wrap_leaves_a_finished_events_queue_alone(rt, faults):
    """Oclgrind frees a queue that only an event refers to."""
    op = rt.devices[0].fill(rt.empty(4, "int32"), 1)
    await op
    faults.refuse("flush", -36)
    assert await aiocl.wrap(op.event) is None


async def test_a_quick_burst_long_ago_does_not_widen_the_window(rt, program, faults):
    (a, b), x, y = rt.devices, rt.zeros(4, "int32"), rt.empty(4, "int32")
    for _ in range(300):
        last = program.add(a, (4,), None, x, 1)
    while "done" not in repr(last):  # Enqueues for another device see the burst end.
        b.fill(y, 1)
    await rt.finish()
    await settle()
    with faults.latch():
        ops = [program.add(a, (4,), None, x, 1) for _ in range(40)]
        assert sum(op.withdraw() for op in reversed(ops)) == 38
