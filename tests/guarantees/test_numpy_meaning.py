"""Arrays mean what NumPy means, in any layout."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import ints

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver")]

RECORD = np.dtype([("id", ">i4"), ("flag", "u1"), ("at", "<f8", (2,))])


def layouts(rows):
    """Writable int32 arrays of the shape (rows, 6), by name."""
    shape, n = (rows, 6), rows * 6
    return {
        "C": np.zeros(shape, "int32"),
        "Fortran": np.zeros(shape, "int32", order="F"),
        "strided": np.zeros((rows, 12), "int32")[:, ::2],
        "reversed": np.zeros(shape, "int32")[::-1, ::-1],
        "byte-swapped": np.zeros(shape, np.dtype("int32").newbyteorder()),
        "unaligned": np.zeros(4 * n + 1, "uint8")[1:].view("int32").reshape(shape),
        "a field": np.zeros(shape, RECORD)["id"],
    }


def oddities():
    records = np.zeros(5, RECORD)
    records["id"], records["flag"], records["at"] = ints(5), 1, 0.25
    return [
        records,
        np.ones(3, np.dtype([("a", "u1"), ("b", "f8")], align=True)),
        np.array(7, "int32"),
        np.array(2.5, ">f8"),
        np.zeros(0, "float32"),
        np.zeros((3, 0, 2), "int16"),
        np.array([True, False, True]),
        np.array([1 + 2j, 3 - 4j], ">c8"),
        np.array([0.5, np.inf], "float16"),
        np.array(["2020-01-01", "1999-12-31"], "datetime64[D]"),
        np.array([b"abc", b"d"]),
        np.broadcast_to(ints(3), (4, 3)),
        np.frombuffer(bytes(range(16)), "uint16"),
    ]


@pytest.mark.parametrize("rows", [5, 200_001])
async def test_kernels_see_c_order_and_native_bytes_from_every_layout(rt, program, rows):
    a, b = rt.devices
    n = rows * 6
    expected = ints(n)
    for name, host in layouts(rows).items():
        host[...] = expected.reshape(rows, 6)
        host.flags.writeable = False
        written = rt.empty(host.shape, "int32")
        a.write(written, host)
        for x in (written, rt.array(host), rt.array(host, copy=False)):
            assert (x.shape, x.dtype) == (host.shape, np.dtype("int32"))
            seen = rt.empty(n, "int32")
            program.assign(b, (n,), None, x, seen)
            assert np.array_equal(await seen.read(), expected), name


@pytest.mark.parametrize("rows", [5, 200_001])
async def test_a_read_fills_every_layout(rt, rows):
    expected = ints(rows * 6).reshape(rows, 6)
    on_device = rt.empty(expected.shape, "int32")
    rt.devices[0].write(on_device, expected)
    for x in (on_device, rt.array(expected)):
        for name, out in layouts(rows).items():
            assert await x.read(out=out) is out
            assert np.array_equal(out, expected), name


async def test_a_strided_read_leaves_the_gaps_alone(rt):
    host, x = np.full(8, -1, "int32"), rt.empty(4, "int32")
    rt.devices[0].write(x, ints(4))
    await x.read(out=host[::2])
    assert host.tolist() == [0, -1, 1, -1, 2, -1, 3, -1]


async def test_odd_types_and_shapes_round_trip_over_both_devices(rt):
    a, b = rt.devices
    for host in oddities():
        written = rt.empty(host.shape, host.dtype)
        a.write(written, host)
        for x in (written, rt.array(host), rt.array(host, copy=False)):
            y = rt.empty(host.shape, host.dtype)
            b.copy(y, x)
            for result in (await y.read(), await y.read(out=np.zeros_like(host))):
                assert type(result) is np.ndarray
                assert result.shape == host.shape
                assert_array_equal(result, host.astype(result.dtype))
            assert y.dtype == host.dtype.newbyteorder("=")


async def test_the_same_bytes_in_another_shape_or_type_are_refused(rt):
    x = rt.zeros((2, 3), "int32")
    for kind, host in [
        (ValueError, np.zeros((3, 2), "int32")),
        (ValueError, np.zeros(6, "int32")),
        (ValueError, np.zeros((1, 3), "int32")),
        (TypeError, np.zeros((2, 3), "uint32")),
        (TypeError, np.zeros((2, 3), "float32")),
    ]:
        with pytest.raises(kind):
            rt.devices[0].write(x, host)
        with pytest.raises(kind):
            x.read(out=host)
