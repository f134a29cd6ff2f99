"""Host arrays take part in the ordering, and are lent until their Op is done."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.guarantees.sizes import SIZES
from tests.support import ints, settle, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]


async def test_a_write_follows_the_read_that_fills_its_array(rt, gates):
    for n in SIZES:
        for device in rt.devices:
            for host in (np.zeros(n, "int32"), await rt.pinned(n, "int32")):
                x, y = rt.empty(n, "int32"), rt.empty(n, "int32")
                rt.devices[0].write(x, ints(n), wait_for=gates.new())
                x.read(out=host)
                device.write(y, host)
                gates.open()
                assert_array_equal(await y.read(), ints(n))


async def test_a_read_waits_for_the_write_that_uses_its_array(rt, gates):
    a, b = rt.devices
    for n in SIZES:
        host, x, y = ints(n), rt.empty(n, "int32"), rt.empty(n, "int32")
        await b.fill(y, -1)
        a.write(x, host, wait_for=gates.new())
        overwritten = y.read(out=host)
        await settle()
        gates.open()
        assert await overwritten is host
        assert (host == -1).all()
        assert_array_equal(await x.read(), ints(n))


async def test_two_reads_into_one_array_land_in_call_order(rt, gates):
    host = np.zeros(8, "int32")
    rt.array(ints(8)).read(out=host, wait_for=gates.new())
    rt.array(ints(8, 100)).read(out=host)
    await settle()
    gates.open()
    await rt.finish()
    assert_array_equal(host, ints(8, 100))


async def test_views_of_one_array_are_chained_where_they_overlap(rt, gates):
    host, y = np.zeros(12, "int32"), rt.empty(4, "int32")
    held = rt.array(ints(6, 1)).read(out=host[:6], wait_for=gates.new())
    await rt.array(ints(3, 50)).read(out=host[9:])
    rt.devices[0].write(y, host[7:3:-1])
    await settle()
    assert not held.done()
    gates.open()
    assert_array_equal(await y.read(), [0, 0, 6, 5])


async def test_an_array_is_kept_alive_until_its_op_is_done_and_no_longer(rt, gates):
    for n in SIZES:
        host, x = ints(n), rt.empty(n, "int32")
        alive = weakref.ref(host)
        op = rt.devices[0].write(x, host, wait_for=gates.new())
        del host
        assert alive() is not None
        gates.open()
        await op
        await until(lambda alive=alive: alive() is None or gc.collect() < 0)
        assert_array_equal(await x.read(), ints(n))


async def test_an_array_may_be_changed_once_its_op_is_done(rt):
    for n in SIZES:
        host, x = ints(n), rt.empty(n, "int32")
        await rt.devices[0].write(x, host)
        host[:] = -1
        assert_array_equal(await x.read(), ints(n))


async def test_a_snapshot_is_refused_while_an_op_writes_the_array(rt, gates):
    host = np.zeros(8, "int32")
    op = rt.array(ints(8)).read(out=host, wait_for=gates.new())
    for array, copy in [(host, True), (host[2:4], True), (host, False)]:
        with pytest.raises(ValueError, match="(?i)await"):
            rt.array(array, copy=copy)
    gates.open()
    await op
    assert_array_equal(await rt.array(host).read(), ints(8))


async def test_a_snapshot_is_allowed_while_an_op_only_reads_the_array(rt, gates):
    host = ints(8)
    rt.devices[0].write(rt.empty(8, "int32"), host, wait_for=gates.new())
    assert_array_equal(await rt.array(host).read(), ints(8))


async def test_a_snapshot_ignores_later_changes(rt):
    host = ints(8)
    x = rt.array(host)
    host[:] = 0
    (await x.read())[:] = 0
    assert_array_equal(await x.read(), ints(8))


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
async def test_an_array_lent_to_a_buffer_is_never_written(rt, program, dtype):
    for n in SIZES:
        host = ints(n).astype(dtype)
        x = rt.array(host, copy=False)
        with pytest.raises(ValueError, match="lent"):
            rt.zeros(n, "int32").read(out=host)
        for device in rt.devices:
            program.add(device, (n,), None, x, 1)
        assert_array_equal(await x.read(), ints(n, 2))
        assert_array_equal(host, ints(n))
