"""Memory is taken at first use, and data moves only to a device that lacks it."""

import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.guarantees.sizes import SIZES
from tests.support import ints

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]


def per_device(rt, field):
    return [getattr(device, field) for device in rt.stats().devices]


async def test_a_buffer_is_nowhere_until_its_first_use(rt):
    buffers = [rt.empty(100, "int32"), rt.zeros(100, "int32"), rt.array(ints(100))]
    await aiocl.gather(buffers[1].read(), buffers[2].read())
    assert [x.locations for x in buffers] == [(), (), ()]
    assert per_device(rt, "memory_used") == [0, 0]
    await rt.devices[1].prefetch(buffers[2])
    assert buffers[2].locations == (rt.devices[1],)
    assert per_device(rt, "memory_used") == per_device(rt, "bytes_in") == [0, 400]
    assert rt.stats().migrations == 0


async def test_a_thousand_kernels_here_and_a_hundred_there_cost_one_copy(rt, program):
    a, b = rt.devices
    x = rt.zeros(64, "int32")
    for device in [a] * 1000 + [b] * 100:
        program.add(device, (64,), None, x, 1)
    assert x.locations == (b,)
    assert (await x.read() == 1100).all()
    assert (rt.stats().migrations, rt.stats().migrated_bytes) == (1, 256)
    assert per_device(rt, "kernels") == [1000, 100]
    assert per_device(rt, "bytes_in") == [0, 256]
    assert per_device(rt, "bytes_out") == [256, 256]


async def test_unchanged_data_stays_valid_on_every_device(rt, program):
    a, b = rt.devices
    for n in SIZES:
        before = rt.stats()
        x, sums = rt.empty(n, "int32"), {device: rt.zeros(8, "int32") for device in (a, b)}
        a.write(x, ints(n))
        for device in [a, b] * 3:
            program.mix_in(device, (8,), None, x, sums[device])
        assert x.locations == (a, b)
        assert_array_equal(await sums[b].read(), 13 * ints(8))
        assert rt.stats().migrations - before.migrations == 1
        assert rt.stats().migrated_bytes - before.migrated_bytes == 4 * n
        program.add(b, (1,), None, x, 1)
        assert x.locations == (b,)


async def test_data_that_is_about_to_be_overwritten_does_not_move(rt, program):
    a, b = rt.devices
    x = rt.array(ints(8))
    a.fill(x, 1)
    b.write(x, ints(8))
    program.set(a, (8,), None, aiocl.Out(x), 2)
    b.copy(x, rt.zeros(8, "int32"))
    program.set.declare(x="out")(a, (8,), None, x, 3)
    assert (await x.read() == 3).all()
    assert rt.stats().migrations == 0
    assert per_device(rt, "bytes_in") == [0, 32]


async def test_a_read_moves_nothing_between_devices(rt):
    x = rt.empty(8, "int32")
    rt.devices[1].fill(x, 1)
    op = x.read()
    await op
    assert op.device is rt.devices[1]
    assert x.locations == (rt.devices[1],)
    assert per_device(rt, "memory_used") == [0, 32]


@pytest.mark.limits(memory_limit=2 << 16, spill_limit=0)
async def test_a_shortage_drops_a_spare_copy_but_never_the_only_one(rt):
    a, b = rt.devices
    n = 1 << 14
    only, spare, newcomer, too_many = (rt.empty(n, "int32") for _ in range(4))
    a.fill(only, 1)
    b.fill(spare, 2)
    await a.prefetch(spare)
    await a.fill(newcomer, 3)
    assert spare.locations == (b,)
    with pytest.raises(aiocl.OutOfMemoryError):
        await a.fill(too_many, 4)
    for value, x in enumerate([only, spare, newcomer], 1):
        assert (await x.read() == value).all()
