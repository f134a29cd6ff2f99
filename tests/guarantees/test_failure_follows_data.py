"""A failed or withdrawn Op spoils what it would have written, and nothing else."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.guarantees.sizes import LARGE, SMALL
from tests.support import ints, settle

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]


@pytest.mark.parametrize("how", ["refuse", "fail"])
async def test_the_final_read_names_the_op_that_failed_first(rt, program, faults, how):
    a, b = rt.devices
    x, y, other = (rt.array(ints(8)) for _ in range(3))
    getattr(faults, how)("launch", -5)
    program.add(a, (8,), None, x, 1)
    program.mix_in(b, (8,), None, x, y)
    with pytest.raises(aiocl.DeviceError, match=r"depends on add.*OUT_OF_RESOURCES") as caught:
        await y.read()
    assert (caught.value.code, caught.value.device) == (-5, a)
    assert rt.stats().devices[1].kernels == 0
    program.add(a, (8,), None, other, 1)
    assert_array_equal(await other.read(), ints(8, 1))


async def test_dependents_raise_the_same_class(rt, program, faults):
    x = rt.array(ints(8))
    faults.refuse("launch", -4, times=-1)
    program.add(rt.devices[0], (8,), None, x, 1)
    rt.devices[1].prefetch(x)
    with pytest.raises(aiocl.OutOfMemoryError, match="add"):
        await x.read()


async def test_a_kernel_queued_behind_a_failure_fails_whatever_the_driver_says(rt, program, faults):
    a = rt.devices[0]
    x, y, other = (rt.zeros(8, "int32") for _ in range(3))
    await aiocl.gather(*map(a.prefetch, (x, y, other)))
    faults.fail("launch", -5)
    with faults.latch():
        program.add(a, (8,), None, x, 1)
        dependent = program.mix_in(a, (8,), None, x, y)
        unrelated = program.add(a, (8,), None, other, 1)
    with pytest.raises(aiocl.DeviceError, match="depends on add"):
        await dependent
    await unrelated


async def test_a_withdrawal_spoils_outputs_and_leaves_inputs(rt, program, gates):
    a, b = rt.devices
    x, y = rt.array(ints(8)), rt.zeros(8, "int32")
    op = program.mix_in(a, (8,), None, x, y, wait_for=gates.new())
    early = y.read()
    follower = b.fill(rt.empty(8, "int32"), 1, wait_for=op)
    assert op.withdraw()
    for spoiled in (op, early, follower, y.read(), program.add(b, (8,), None, y, 1)):
        with pytest.raises(aiocl.WithdrawnError, match="mix_in"):
            await spoiled
    assert_array_equal(await x.read(), ints(8))
    assert [device.kernels for device in rt.stats().devices] == [0, 0]


async def test_only_the_written_range_is_spoiled_and_overwriting_heals_it(rt, program, gates):
    a, b = rt.devices
    heals = [
        lambda x: a.fill(x, 7),
        lambda x: b.write(x, np.full(4, 7, "int32")),
        lambda x: b.copy(x, rt.array(np.full(4, 7, "int32"))),
        lambda x: program.set(a, (4,), None, aiocl.Out(x), 7),
    ]
    for heal in heals:
        x = rt.array(ints(8))
        assert a.fill(x[:4], 1, wait_for=gates.new()).withdraw()
        gates.open()
        assert_array_equal(await x[4:].read(), ints(4, 4))
        with pytest.raises(aiocl.WithdrawnError):
            await x[3:5].read()
        heal(x[:4])
        assert_array_equal(await x.read(), [7, 7, 7, 7, 4, 5, 6, 7])


async def test_a_withdrawn_op_still_passes_on_its_ordering(rt, gates):
    a, b = rt.devices
    x = rt.empty(8, "int32")
    await a.write(x, ints(8))
    reader = x.read(wait_for=gates.new())
    assert b.fill(x, 1).withdraw()
    a.fill(x, 2)
    await settle()
    gates.open()
    assert_array_equal(await reader, ints(8))
    assert (await x.read() == 2).all()


async def test_a_withdrawn_op_does_not_keep_later_ones_waiting_for_its_event(rt, gates):
    x = rt.empty(8, "int32")
    assert rt.devices[0].fill(x, 1, wait_for=gates.new()).withdraw()
    rt.devices[0].fill(x, 2)
    assert (await x.read() == 2).all()


async def test_a_failed_transfer_spoils_its_target_only(rt, faults):
    a = rt.devices[0]
    for n in (SMALL, LARGE):
        x = rt.empty(n, "int32")
        faults.refuse("write", -5)
        a.write(x, ints(n))
        with pytest.raises(aiocl.DeviceError, match="write"):
            await x.read()
        await a.write(x, ints(n))
        faults.refuse("read", -5)
        with pytest.raises(aiocl.DeviceError, match="read"):
            await x.read()
        assert_array_equal(await x.read(), ints(n))


async def test_a_failed_migration_leaves_the_original_good(rt, faults):
    a, b = rt.devices
    x = rt.empty(8, "int32")
    await a.write(x, ints(8))
    faults.refuse("allocate", -5)
    with pytest.raises(aiocl.DeviceError):
        await b.prefetch(x)
    assert x.locations == (a,)
    await b.prefetch(x)
    assert_array_equal(await x.read(), ints(8))


async def test_a_host_array_is_spoiled_until_the_failure_is_seen(rt, program, faults):
    a, b = rt.devices
    x, y, host = rt.zeros(8, "int32"), rt.empty(8, "int32"), ints(8)
    faults.refuse("launch", -5)
    program.add(a, (8,), None, x, 1)
    x.read(out=host)
    await settle()
    with pytest.raises(aiocl.DeviceError, match="depends on add"):
        await b.write(y, host)
    await b.write(y, host)
    assert_array_equal(await y.read(), ints(8))


async def test_a_failed_foreign_event_fails_the_op(rt, gates):
    x = rt.zeros(8, "int32")
    rt.devices[0].fill(x, 1, wait_for=gates.new())
    gates.open(status=-5)
    with pytest.raises(aiocl.DeviceError):
        await x.read()


async def test_a_failure_runs_down_a_long_chain(rt, program, gates):
    a = rt.devices[0]
    x = rt.zeros(8, "int32")
    head = a.fill(x, 1, wait_for=gates.new())
    for _ in range(3000):
        program.add(a, (8,), None, x, 1)
    tail = x.read()
    head.withdraw()
    with pytest.raises(aiocl.WithdrawnError, match="fill"):
        await tail
    assert rt.stats().pending == 0


async def test_a_failed_event_stops_a_chain_longer_than_any_window(rt, program, faults):
    a, x = rt.devices[0], rt.zeros(8, "int32")
    await a.prefetch(x)
    faults.fail("launch", -5)
    with faults.latch():
        ops = [program.add(a, (8,), None, x, 1) for _ in range(400)]
        submitted = rt.stats().devices[0].kernels
    ends = await aiocl.gather(*ops, x.read(), return_exceptions=True)
    assert {type(end) for end in ends} == {aiocl.DeviceError}
    assert rt.stats().devices[0].kernels == submitted


async def test_a_launch_that_waited_for_memory_is_not_submitted_behind_a_failure(
    rt, program, faults
):
    a, x, y = rt.devices[0], rt.zeros(8, "int32"), rt.zeros(8, "int32")
    await aiocl.gather(a.prefetch(x), a.prefetch(y), program.mix_in(a, (8,), None, x, y))
    faults.fail("launch", -5)
    with faults.latch():
        first = program.add(a, (8,), None, x, 1)
        faults.refuse("launch", -4, times=-1, when=lambda *_: "submitted" in repr(first))
        starved = program.mix_in(a, (8,), None, x, y)
        await settle()
    with pytest.raises(aiocl.DeviceError, match="depends on add"):
        await starved
    assert starved.event is None


async def test_only_the_op_that_failed_first_is_blamed_even_after_it_is_gone(rt, program, faults):
    a, x = rt.devices[0], rt.zeros(4, "int32")
    faults.refuse("launch", -54)
    with pytest.raises(aiocl.DeviceError, match="^add failed"):
        await program.add(a, (4,), None, x, 1)
    for _ in range(50):
        with pytest.raises(aiocl.DeviceError, match="did not run"):
            await program.add(a, (4,), None, x, 1)
