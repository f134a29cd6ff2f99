"""Making, viewing, filling and releasing buffers; pinned arrays."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.support import ints, two_devices

pytestmark = pytest.mark.anyio


async def test_a_buffer_describes_itself_as_numpy_would(rt):
    for shape in (5, np.int64(5), (2, 3), [2, 3], (), (0, 4)):
        x, model = rt.zeros(shape, "int16"), np.zeros(shape, "int16")
        assert (x.shape, x.dtype, x.nbytes) == (model.shape, model.dtype, model.nbytes)
        assert_array_equal(await x.read(), model, strict=True)
    assert_array_equal(await rt.array([[1.5], [2.5]]).read(), [[1.5], [2.5]])


async def test_bad_shapes_and_types_are_refused(rt):
    for kind, message, shape, dtype in [
        (ValueError, "shape.*negative", (2, -1), "int32"),
        (TypeError, "shape", 2.5, "int32"),
        (TypeError, "shape", "12", "int32"),
        (TypeError, "dtype", 4, "float5"),
        (TypeError, "dtype", 4, object),
        (TypeError, "dtype", 4, None),
        (ValueError, "Split it", 1 << 60, "int32"),
    ]:
        for make in (rt.empty, rt.zeros):
            with pytest.raises(kind, match=message):
                make(shape, dtype)
    with pytest.raises(TypeError, match="object"):
        rt.array([None])
    with pytest.raises(ValueError, match="Split it"):
        rt.array(np.broadcast_to(np.uint8(0), 1 << 50))


async def test_view_and_reshape_share_the_data(rt):
    x = rt.array(ints(12))
    rt.devices[0].fill(x.reshape((3, -1)).view("uint8"), 1)
    assert (x.reshape((3, -1)).shape, x.view("int64").shape) == ((3, 4), (6,))
    assert (await x.read() == 0x01010101).all()
    with pytest.raises(ValueError, match="reshape"):
        x.reshape(5)
    with pytest.raises(ValueError, match="view"):
        x.reshape((4, 3)).view("int64")


async def test_fill_takes_any_element(rt):
    triple = np.dtype([("a", "u1"), ("b", "i2")])
    for dtype, value in [("f2", 1.5), ("i8", -(2**63)), ("c16", 1j), ("?", True), (triple, (1, 2))]:
        x, expected = rt.empty(5, dtype), np.empty(5, dtype)
        expected[...] = value
        rt.devices[0].fill(x, value)
        assert_array_equal(await x.read(), expected)


async def test_zeros_are_zeros_in_reused_memory(rt, program):
    a = rt.devices[0]
    x = rt.empty(256, "int32")
    await a.fill(x, -1)
    x.release()
    y = rt.zeros(256, "int32")
    program.add(a, (256,), None, y, 1)
    assert (await y.read() == 1).all()


async def test_release_frees_the_memory_and_every_view(rt):
    x = rt.zeros(256, "int32")
    view = x.view("uint8")
    await aiocl.gather(*(device.prefetch(x) for device in rt.devices))
    x.release()
    x.release()
    await rt.finish()
    assert [device.memory_used for device in rt.stats().devices] == [0, 0]
    assert x.locations == ()
    with pytest.raises(ValueError, match="released"):
        view.read()


async def test_a_pinned_array_transfers_and_outlives_its_runtime(either_driver):
    async with aiocl.Runtime(two_devices()) as rt:
        source, target = [await rt.pinned((600, 1000), "int32") for _ in range(2)]
        source[...] = expected = ints(600_000).reshape(600, 1000)
        x = rt.empty(source.shape, "int32")
        rt.devices[0].write(x, source)
        row = (await x.read(out=target))[-1]
        del source, target
        for _ in range(3):
            (await rt.pinned((600, 1000), "int32"))[...] = -1
        assert (await rt.pinned((0, 3), "int32")).shape == (0, 3)
        with pytest.raises(aiocl.OutOfMemoryError, match="pinned"):
            await rt.pinned(1 << 60, "uint8")
    del rt, x
    gc.collect()
    assert_array_equal(row, expected[-1])
