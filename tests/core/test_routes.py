"""Small transfers mean the same whichever route they take."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.support import all_kernels_are_brief, ints, no_bounce_buffers, settle

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]

DTYPES = ["int32", "datetime64[s]", "bool", [("a", "i1"), ("b", "f8")]]


@pytest.fixture
async def x(rt, program):
    """A buffer of zeros on the first device, where `add` has run once."""
    buffer = rt.zeros(4, "int32")
    await program.add(rt.devices[0], (4,), None, buffer, 0)
    return buffer


@pytest.fixture
def brief(monkeypatch):
    all_kernels_are_brief(monkeypatch)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
async def test_a_small_write_passes_an_unrelated_kernel(rt, program, x, faults, brief, dtype):
    a, y = rt.devices[0], rt.zeros(4, dtype)
    await a.prefetch(y)
    host, before = np.ones(4, y.dtype), rt.stats().devices[0].bytes_in
    with faults.latch():
        program.add(a, (4,), None, x, 1)
        await a.write(y, host)
        assert rt.stats().pending == 1
        host[:] = np.zeros((), dtype)
    assert_array_equal(await y.read(), np.ones(4, dtype))
    assert rt.stats().devices[0].bytes_in == before + y.nbytes


async def test_a_small_job_reaches_the_driver_within_its_calls(rt, program, x, faults, brief):
    a = rt.devices[0]
    with faults.latch():
        ops = [a.write(x, ints(4)), program.add(a, (4,), None, x, 1), x.read()]
        assert len({op.event.command_queue for op in ops}) == 1
    assert_array_equal(await ops[-1], ints(4, 1))


@pytest.mark.parametrize("how", ["refuse", "fail"])
async def test_a_small_writes_failure_arrives_through_its_op(rt, x, faults, how):
    getattr(faults, how)("write", -5, times=-1)
    for op in (rt.devices[0].write(x, ints(4)), x.read()):
        with pytest.raises(aiocl.DeviceError, match="write failed"):
            await op


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
async def test_a_read_behind_its_kernel_sees_neither_earlier_nor_later_data(
    rt, faults, brief, dtype
):
    program = await rt.build("kernel void put(global char *x, char k) { x[0] = k; }")
    a, x = rt.devices[0], rt.zeros((), dtype)
    await program.put(a, (1,), None, x, 0)
    reads = []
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


async def test_a_read_never_follows_an_unrelated_kernel(rt, program, x, faults, brief):
    a, y = rt.devices[0], rt.zeros(4, "int32")
    await a.prefetch(y)
    program.add(a, (4,), None, x, 1)
    with faults.latch():
        a.fill(y, 1)
        program.add(a, (4,), None, y, 1)
        assert (await x.read() == 1).all()


@pytest.mark.parametrize("fault", ["fail launch", "fail read", "refuse read"])
async def test_a_read_behind_its_kernel_fails_like_any_other(rt, program, x, faults, brief, fault):
    how, call = fault.split()
    getattr(faults, how)(call, -5)
    program.add(rt.devices[0], (4,), None, x, 1)
    with pytest.raises(aiocl.DeviceError, match="read failed" if call == "read" else "on add"):
        await x.read()
    rt.devices[0].fill(x, 3)
    assert (await x.read() == 3).all()


async def test_the_read_of_a_kernel_not_known_to_be_brief_can_be_withdrawn(rt, program, x, faults):
    with faults.latch():
        program.set(rt.devices[0], (4,), None, x, 1)
        assert x.read().withdraw()


async def test_a_write_does_not_ride_behind_the_read_that_fills_its_array(
    rt, program, x, faults, brief
):
    a, y, host = rt.devices[0], rt.empty(4, "int32"), np.zeros(4, "int32")
    with faults.latch():
        program.add(a, (4,), None, x, 7)
        read, write = x.read(out=host), a.write(y, host)
        await settle()
        assert (read.event is None, write.event is None) == (False, True)
    assert (await y.read() == 7).all()


async def test_two_riding_reads_of_one_memory_land_in_call_order(rt, program, x, faults, brief):
    a, pinned = rt.devices[0], await rt.pinned(4, "int32")
    disguised = np.frombuffer(memoryview(pinned), "int32")  # It is not known to be pinned.
    with faults.latch():
        for out in (disguised, pinned):
            program.add(a, (4,), None, x, 1)
            x.read(out=out)
    await rt.finish()
    assert (pinned == 2).all()


async def test_transfers_get_through_with_no_bounce_buffer(rt, program, x, brief, monkeypatch):
    no_bounce_buffers(monkeypatch)
    a, y = rt.devices[0], rt.array(ints(1 << 16))
    a.write(x, ints(4))
    program.mix_in(a, (4,), None, y, x)
    assert_array_equal(await x.read(), 4 * ints(4))


async def test_live_snapshots_of_every_size_keep_their_own_data(rt):
    sizes, live = [20_000, 100_000, 300_000, 1_200_000] * 6, []
    for k, n in enumerate(sizes):
        live.append((rt.array(ints(n, k)), n, k))
        del live[:-5]
        await rt.devices[k % 2].prefetch(live[0][0])
        for buffer, length, start in live:
            assert_array_equal(await buffer.read(), ints(length, start))
