"""Work that the function of a `device.call` leaves in a queue of its own belongs to the call."""

import gc
import weakref

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.support import driver_error, ints, two_devices

pytestmark = pytest.mark.anyio

SLOW = """
kernel void slow(global const int *x, global int *y) {
    for (volatile int k = 0; k < (get_global_id(0) ? 0 : 3000000); k++);
    y[get_global_id(0)] = x[get_global_id(0)] + 7;
}
"""


class Subclass(cl.CommandQueue):
    pass


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def launch(rt):
    kernel = cl.Program(rt.devices[0].context, SLOW).build().slow
    return lambda queue, x, y: kernel(queue, x.shape, (1,), x.data, y.data)


def new_queue(device, kind=cl.CommandQueue):
    return kind(device.context, device.cl)


async def check(device, library, at=0):
    rt = device.runtime
    x, y = rt.array(ints(40)), rt.zeros(40, "int32")
    device.call(library, aiocl.In(x[at:]), y[at:])
    assert_array_equal((await y.read())[at:], ints(40)[at:] + 7)


@pytest.mark.parametrize("kind", [cl.CommandQueue, Subclass])
@pytest.mark.parametrize("at", [0, 3], ids=["whole", "copied views"])
async def test_in_a_queue_that_the_library_keeps(either_driver, rt, launch, kind, at):
    device = rt.devices[0]
    for _ in range(3):  # Each takes the place of the last, so their number stays the same.
        theirs = new_queue(device, kind)
        await check(device, lambda queue, x, y, theirs=theirs: launch(theirs, x, y) and None, at)


async def test_in_a_queue_that_it_makes_in_a_later_call(rt, launch):
    device, made = rt.devices[0], []

    def library(queue, x, y):
        made.append(new_queue(device) if made else queue)
        launch(made[-1], x, y)

    for _ in range(3):
        await check(device, library)


async def test_in_a_queue_that_it_has_dropped_before_it_returns(rt, launch):
    def helper(x, y):
        launch(new_queue(rt.devices[0]), x, y)

    for _ in range(3):
        await check(rt.devices[0], lambda queue, x, y: helper(x, y))


async def test_in_a_queue_that_it_makes_and_drops_only_in_a_later_call(rt, launch):
    device = rt.devices[0]

    def library(queue, x, y):
        launch(cl.CommandQueue(queue.context, device.cl) if len(x) == 40 else queue, x, y)

    await check(device, library, at=8)
    await check(device, library)


@pytest.mark.parametrize("keeps", [False, True])
async def test_in_a_queue_whose_arguments_take_calls_to_work_out(rt, launch, keeps):
    """Meanwhile the class is on the stack, and that reference then becomes the queue's."""
    device, seen = rt.devices[0], []

    def library(queue, x, y):
        seen.append(cl.CommandQueue(device.context, device.cl))
        seen.append(launch(seen[0] if keeps else seen.pop(), x, y))

    await device.call(library, rt.array(ints(40)), rt.zeros(40, "int32"))
    assert seen[-1].command_execution_status == cl.command_execution_status.COMPLETE


async def test_in_a_queue_that_the_collector_has_frozen(rt, launch):
    theirs = new_queue(rt.devices[0])
    gc.freeze()
    try:
        await check(rt.devices[0], lambda queue, x, y: launch(theirs, x, y) and None)
        assert gc.get_freeze_count() > 1000
    finally:
        gc.unfreeze()


async def test_in_the_queue_that_it_got_from_another_device():
    async with aiocl.Runtime(two_devices()[-1:] * 2, shared_context=True) as rt:
        a, b = rt.devices
        kernel, first = cl.Program(a.context, SLOW).build().slow, await a.call(lambda queue: queue)
        await check(b, lambda queue, x, y: kernel(first, x.shape, (1,), x.data, y.data) and None)


async def test_a_call_does_not_wait_for_another_context_or_for_aiocls_own_work(rt, program, faults):
    (a, b), x = rt.devices, rt.zeros(1, "int32")
    with new_queue(a) as ended:
        theirs, gate = new_queue(b), cl.UserEvent(b.context)
    cl.enqueue_marker(theirs, [gate])
    try:
        with faults.latch(a):
            running = program.add(a, (1,), None, x, 1)
            assert await a.call(lambda queue: 5) == 5 and not running.done()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    assert ended.context == a.context


async def test_queues_are_searched_for_only_when_there_is_a_new_one_and_none_is_kept(
    rt, monkeypatch
):
    device, searches, search = rt.devices[0], [], gc.get_referrers
    monkeypatch.setattr(gc, "get_referrers", lambda *kinds: searches.append(1) or search(*kinds))
    theirs = new_queue(device)
    theirs.tag = np.zeros(1)
    for _ in range(10):
        await device.call(lambda queue: cl.enqueue_marker(queue).command_queue and None)
    assert 1 <= len(searches) <= 3
    tag = weakref.ref(theirs.tag)
    del theirs
    assert tag() is None


async def test_a_queue_that_has_outlived_its_context_is_passed_over(rt, monkeypatch):
    """As on Intel's driver."""
    device, real = rt.devices[0], cl.CommandQueue.context
    orphan = cl.CommandQueue(cl.Context([device.cl]), device.cl)

    def refusing(queue):
        if queue == orphan:
            raise driver_error(-34)
        return real.fget(queue)

    monkeypatch.setattr(cl.CommandQueue, "context", property(refusing))
    assert await device.call(lambda queue: 7) == 7
