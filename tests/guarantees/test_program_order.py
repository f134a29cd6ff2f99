"""Results equal those of running the enqueues one at a time, in call order."""

import anyio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.guarantees.sizes import SIZES
from tests.support import SOURCE, ints, settle, two_devices

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]


async def test_a_chain_over_two_devices_waits_for_its_held_head(rt, program, gates):
    a, b = rt.devices
    for n in SIZES:
        x, y = rt.zeros(n, "int32"), rt.zeros(n, "int32")
        a.write(x, ints(n), wait_for=gates.new())
        program.mix_in(b, (n,), None, x, y)
        program.add(a, (n,), None, x, 1)
        program.mix_in(a, (n,), None, x, y)
        program.add(b, (n,), None, y, 5)
        result = y.read()
        await settle()
        gates.open()
        assert_array_equal(await result, 4 * ints(n) + 6)


async def test_a_writer_waits_for_earlier_readers(rt, program, gates):
    a, b = rt.devices
    for n in SIZES:
        x, y = rt.array(ints(n)), rt.zeros(n, "int32")
        await a.prefetch(x)
        old = x.read(wait_for=gates.new())
        program.mix_in(b, (n,), None, x, y, wait_for=gates.new())
        a.fill(x, 7)
        b.fill(x, 9)
        new = x.read()
        await settle()
        gates.open()
        assert_array_equal(await old, ints(n))
        assert_array_equal(await y.read(), ints(n))
        assert (await new == 9).all()


async def test_the_last_write_wins_though_the_first_was_ready_later(rt, gates):
    for second in rt.devices:
        x = rt.empty(8, "int32")
        first = rt.devices[0].write(x, ints(8), wait_for=gates.new())
        second.fill(x, 3)
        await settle()
        gates.open()
        await first
        assert (await x.read() == 3).all()


async def test_readers_impose_no_order_on_each_other(rt, program, gates):
    x, y, z = rt.array(ints(8)), rt.zeros(8, "int32"), rt.zeros(8, "int32")
    held = program.mix_in(rt.devices[0], (8,), None, x, y, wait_for=gates.new())
    for device in rt.devices:
        await program.mix_in(device, (8,), None, x, z)
    assert_array_equal(await x.read(), ints(8))
    assert_array_equal(await z.read(), 4 * ints(8))
    assert not held.done()


async def test_call_order_holds_across_tasks(rt, program):
    total, called, mix_in = rt.zeros(4, "int32"), [], program.mix_in.declare(y="inout")

    async def contribute(k):
        term = rt.array(np.full(4, k, "int32"))
        for turn in range(5):
            op = mix_in(rt.devices[(k + turn) % 2], (4,), None, term, total)
            called.append(k)
            await (op if k % 2 else anyio.sleep(0))

    async with anyio.create_task_group() as tasks:
        for k in range(6):
            tasks.start_soon(contribute, k)
    expected = 0
    for k in called:
        expected = (expected * 3 + k) % 2**32
    assert (await total.view("uint32").read() == expected).all()


@pytest.mark.parametrize("shared_context", [False, True])
async def test_data_goes_round_every_platform(shared_context):
    devices = dict.fromkeys([*two_devices(), *aiocl.find_devices()[1:]])
    async with aiocl.Runtime(list(devices), shared_context=shared_context) as rt:
        program = await rt.build(SOURCE)
        for n in SIZES:
            x = rt.array(ints(n))
            for device in rt.devices * 2:
                program.add(device, (n,), None, x, 1)
            assert_array_equal(await x.read(), ints(n, 2 * len(devices)))


async def test_wait_for_orders_ops_that_share_no_data(rt, gates):
    a, b = rt.devices
    first = a.fill(rt.empty(4, "int32"), 1, wait_for=gates.new())
    followers = [device.fill(rt.empty(4, "int32"), 2, wait_for=[first]) for device in (a, b)]
    await settle()
    assert not any(op.done() for op in followers)
    gates.open()
    await followers[1]
    assert first.done()
