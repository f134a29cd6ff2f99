"""The short cuts for small transfers mean what the usual routes do."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl._driver import api
from aiocl._engine import shortcuts
from tests.support import ints, settle

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]

DTYPES = ["int32", "datetime64[s]", "bool", [("a", "i1"), ("b", "f8")]]


@pytest.fixture
async def x(rt, program):
    """A buffer of zeros on the first device, where `add` has run once."""
    buffer = rt.zeros(4, "int32")
    await program.add(rt.devices[0], (4,), None, buffer, 0)
    return buffer


@pytest.fixture
def all_kernels_are_quick(monkeypatch):
    monkeypatch.setattr(shortcuts, "_QUICK_DEPTH", 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
async def test_a_small_write_beside_a_kernel_is_over_at_once(
    rt, program, x, faults, monkeypatch, dtype
):
    monkeypatch.setattr(shortcuts, "_PATIENCE", 30.0)
    a, y = rt.devices[0], rt.zeros(4, dtype)
    await a.prefetch(y)
    host, before = np.ones(4, y.dtype), rt.stats().devices[0].bytes_in
    with faults.latch():
        program.add(a, (4,), None, x, 1)
        a.write(y, host)
        assert rt.stats().pending == 1
        host[:] = np.zeros((), dtype)
    assert_array_equal(await y.read(), np.ones(4, dtype))
    assert rt.stats().devices[0].bytes_in == before + y.nbytes


async def test_a_small_write_that_takes_long_is_tracked_and_made_once(rt, program, x, monkeypatch):
    a, write, query, events = rt.devices[0], api.write, api.query, []

    def writing(*args):
        events.append(write(*args))
        return events[-1]

    monkeypatch.setattr(api, "write", writing)
    with monkeypatch.context() as patch:
        patch.setattr(api, "query", lambda e, what: 1 if e in events else query(e, what))
        op, kernel = a.write(x, ints(4)), program.add(a, (4,), None, x, 1)
        await settle()
        assert (op.done(), op.withdraw(), kernel.event) == (False, False, None)
    assert_array_equal(await x.read(), ints(4, 1))
    assert events == [op.event]


@pytest.mark.parametrize("how", ["refuse", "fail"])
async def test_a_small_writes_failure_arrives_through_its_op(rt, x, faults, how):
    getattr(faults, how)("write", -5, times=-1)
    for op in (rt.devices[0].write(x, ints(4)), x.read()):
        with pytest.raises(aiocl.DeviceError, match="write failed"):
            await op


@pytest.mark.usefixtures("all_kernels_are_quick")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
async def test_a_read_behind_its_kernel_sees_neither_earlier_nor_later_data(rt, faults, dtype):
    program = await rt.build("kernel void put(global char *x, char k) { x[0] = k; }")
    a, x = rt.devices[0], rt.zeros((), dtype)
    await program.put(a, (1,), None, x, 0)
    reads, landings = [], len(a._unit.landings)
    with faults.latch():
        for k in (1, 0):
            program.put(a, (1,), None, x, k)
            reads.append(x.read())
        assert reads[0].event is not None
    results = await aiocl.gather(*reads)
    assert [(r.shape, r.dtype, r.tobytes()[0]) for r in results] == [
        ((), np.dtype(dtype), k) for k in (1, 0)
    ]
    assert rt.stats().devices[0].bytes_out == 2 * x.nbytes
    assert len(a._unit.landings) == landings


@pytest.mark.usefixtures("all_kernels_are_quick")
async def test_a_read_never_follows_an_unrelated_kernel(rt, program, x, faults):
    a, y = rt.devices[0], rt.zeros(4, "int32")
    await a.prefetch(y)
    program.add(a, (4,), None, x, 1)
    with faults.latch():
        a.fill(y, 1)
        program.add(a, (4,), None, y, 1)
        assert (await x.read() == 1).all()


@pytest.mark.usefixtures("all_kernels_are_quick")
@pytest.mark.parametrize("fault", ["fail launch", "fail read", "refuse read"])
async def test_a_read_behind_its_kernel_fails_like_any_other(rt, program, x, faults, fault):
    how, call = fault.split()
    getattr(faults, how)(call, -5)
    program.add(rt.devices[0], (4,), None, x, 1)
    with pytest.raises(aiocl.DeviceError, match="read failed" if call == "read" else "on add"):
        await x.read()
    rt.devices[0].fill(x, 3)
    assert (await x.read() == 3).all()


async def test_the_read_of_a_kernel_not_known_to_be_quick_can_be_withdrawn(rt, program, x, faults):
    with faults.latch():
        program.add(rt.devices[0], (4,), None, x, 1)
        assert x.read().withdraw()
