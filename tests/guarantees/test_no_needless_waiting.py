"""A ready Op is not held behind an unrelated Op that waits for something else."""

from itertools import pairwise

import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.guarantees.sizes import SIZES
from tests.support import SOURCE, ints, two_devices, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]


async def test_transfers_pass_a_read_that_waits_for_a_slow_kernel(rt, program, faults):
    a = rt.devices[0]
    for n in SIZES:
        x, y = rt.zeros(n, "int32"), rt.array(ints(n))
        await aiocl.gather(a.prefetch(x), a.prefetch(y), a.write(y, ints(n)))
        with faults.latch():
            slow = program.add(a, (1,), None, x, 1)
            behind = x.read()
            await until(lambda slow=slow: slow.event is not None)
            assert_array_equal(await y.read(), ints(n))
            await a.write(y, ints(n, 1))
            assert_array_equal(await y.read(), ints(n, 1))
            assert not behind.done()
        assert (await behind)[0] == 1


async def test_every_kind_of_op_passes_held_ones_of_every_kind(rt, program, gates):
    a = rt.devices[0]

    def one_of_each(wait_for):
        x = [rt.array(ints(8)) for _ in range(7)]
        return [
            a.write(x[0], ints(8), wait_for=wait_for),
            a.fill(x[1], 1, wait_for=wait_for),
            a.copy(x[2], x[3], wait_for=wait_for),
            a.prefetch(x[4], wait_for=wait_for),
            program.add(a, (8,), None, x[5], 1, wait_for=wait_for),
            x[6].read(wait_for=wait_for),
        ]

    gate = gates.new()
    held = [op for _ in range(20) for op in one_of_each(gate)]
    await aiocl.gather(*one_of_each(None))
    assert not any(op.done() for op in held)


async def test_a_kernel_passes_one_that_waits_for_another_device(rt, program, faults):
    a, b = rt.devices
    x, y = rt.zeros(4, "int32"), rt.zeros(4, "int32")
    with faults.latch(a):
        program.add(a, (4,), None, x, 1)
        behind = program.add(b, (4,), None, x, 1)
        await program.add(b, (4,), None, y, 5)
        assert (await y.read() == 5).all()
        assert not behind.done()


async def test_kernels_on_one_device_run_one_at_a_time():
    async with aiocl.Runtime(two_devices()[:1], profile=True) as rt:
        program = await rt.build(SOURCE)
        buffers = [rt.zeros(1, "int32") for _ in range(6)]
        ops = [program.spin(rt.devices[0], (1,), None, x, 100_000) for x in buffers]
        await rt.finish()
    spans = sorted((op.profile.start, op.profile.end) for op in ops)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))


@pytest.mark.parametrize("n", SIZES)
async def test_a_tight_loop_of_launches_keeps_the_device_fed_after_a_write(n):
    async with aiocl.Runtime(two_devices()[:1], max_pending=1 << 30) as rt:
        a, program, x = rt.devices[0], await rt.build(SOURCE), rt.empty(n, "int32")
        await program.add(a, (1,), None, rt.zeros(1, "int32"), 1)
        a.write(x, ints(n))
        first, launches = program.add(a, (1,), None, x, 1), 1
        while first.event is None:  # No await, so the loop never runs.
            program.add(a, (1,), None, x, 1)
            launches += 1
            assert launches < 500_000
        assert (await x[:1].read())[0] == launches
