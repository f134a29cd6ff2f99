"""No size or offset of a fill troubles the driver."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.support import fills_reach

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")]

REACH = 1 << 16
WIDE = np.dtype([("all", "i8", 16)])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("u1", 7), ("i2", 258), ("f4", 1.5), ("c16", 1 - 2j), (WIDE, (range(16),))],
    ids=["1", "2", "4", "16", "128"],
)
async def test_a_fill_beyond_the_drivers_reach(either_driver, rt, monkeypatch, dtype, value):
    fills_reach(monkeypatch, REACH)
    device, edge = rt.devices[0], REACH // np.dtype(dtype).itemsize
    for lo, hi in (0, edge - 1), (0, edge), (0, edge + 1), (edge, edge + 1), (3, 3 * edge - 2):
        x, expected = rt.zeros(3 * edge + 1, dtype), np.zeros(3 * edge + 1, dtype)
        device.prefetch(x)
        device.fill(x[lo:hi], value)
        expected[lo:hi] = value
        assert_array_equal(await x.read(), expected)


async def test_it_can_be_replayed(rt, program, monkeypatch):
    fills_reach(monkeypatch, REACH)
    device, x, y = rt.devices[0], rt.empty(REACH, "int32"), rt.zeros(REACH, "int32")
    with rt.record() as step:
        device.fill(x, 1)
        program.mix_in(device, x.shape, (64,), x, y)
        device.fill(x, 9)
    step.replay(repeat=3)
    assert (await y.read() == 13).all() and (await x.read() == 9).all()


async def test_a_refusal_midway_fails_it_and_leaves_the_buffer_usable(rt, faults, monkeypatch):
    fills_reach(monkeypatch, REACH)
    device, x = rt.devices[0], rt.empty(REACH + 1, "uint8")
    faults.refuse("copy", -30)
    with pytest.raises(aiocl.DeviceError, match="^fill failed"):
        await device.fill(x, 1)
    device.fill(x, 2)
    assert (await x.read() == 2).all()


@pytest.mark.limits(memory_limit=4096)
@pytest.mark.parametrize("value", [0, 1 + 2j])
async def test_a_fill_in_rows_that_the_device_holds_from_an_odd_byte_on(rt, value):
    device, x = rt.devices[0], rt.array(np.full(1 << 14, 255, "uint8"))
    await device.prefetch(x[3:1000])
    device.fill(x[16:816].view("complex64"), value)
    expected = np.full(1 << 14, 255, "uint8")
    expected[16:816].view("complex64")[:] = value
    assert_array_equal(await x.read(), expected)
