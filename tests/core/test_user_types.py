"""Typedefs, enums and structs as parameters, and data that would mean something else there."""

import ctypes
import enum
import struct

import numpy as np
import pytest
from pyopencl import cltypes

import aiocl
from tests.support import ints

pytestmark = pytest.mark.anyio

NAMES = {
    "real": "real", "real2": "real2", "point": "point", "index": "index_t", "tiny": "tiny",
    "mode": "enum mode", "pair": "pair", "complex": "cfloat_t",
}  # fmt: skip
SOURCE = """
#include <pyopencl-complex.h>
typedef float real; typedef float2 real2; typedef float3 point;
typedef unsigned int index_t; typedef signed char tiny;
enum mode { OFF, ON };
typedef struct { int n; float f; } pair;
kernel void take_float3(global const float3 *p) {}
kernel void take_char(global const char *p) {}
""" + "".join(
    f"kernel void put_{key}(global {name} *p, {name} v) {{ *p = v; }}\n"
    f"kernel void take_{key}(global {name} *p) {{}}\n"
    for key, name in NAMES.items()
)
PAIR = np.dtype([("n", "i4"), ("f", "f4")])


class Pair(ctypes.Structure):
    _fields_ = [("n", ctypes.c_int), ("f", ctypes.c_float)]


@pytest.fixture
async def kernels(rt):
    return await rt.build(SOURCE)


@pytest.fixture
def put(rt, kernels):
    async def put(key, value, dtype, n=1):
        x = rt.zeros(n, dtype)
        kernels[f"put_{key}"](rt.devices[0], (1,), None, x, value)
        return (await x.read()).tolist()

    return put


@pytest.fixture
def take(rt, kernels):
    return lambda key, buffer: kernels[f"take_{key}"](rt.devices[0], (1,), None, buffer)


async def test_a_typedef_takes_what_its_plain_type_takes(put):
    for value in (2, 2.0, np.float64(2), np.float32(2), np.int32(2), ctypes.c_double(2)):
        assert await put("real", value, "f4") == [2]
    for value in ((1, 2), np.float32([1, 2]), 1 + 2j, (ctypes.c_float * 2)(1, 2)):
        assert await put("real2", value, "f4", 2) == [1, 2]
        assert await put("complex", value, "c8") == [1 + 2j]
    assert (await put("point", (1, 2, 3), "f4", 4))[:3] == [1, 2, 3]
    assert await put("index", 2**32 - 1, "u4") == [2**32 - 1]
    assert await put("tiny", -128, "i1") == [-128]
    assert await put("mode", enum.IntEnum("Mode", "ON").ON, "i4") == [1]


async def test_a_typedef_refuses_what_its_plain_type_refuses(put):
    with pytest.raises(TypeError, match=r'"index_t" \(index_t is uint\).*Pass an int'):
        await put("index", 1.5, "u4")
    with pytest.raises(ValueError, match="128 does not fit"):
        await put("tiny", 128, "i1")


async def test_a_number_for_a_typedef_is_its_value_and_never_its_bits(put):
    assert await put("real", np.int32(2**25), "f4") == [2**25]
    assert await put("real2", np.array((1, 2**30), "f4,i4"), "f4", 2) == [1, 2**30]
    with pytest.raises(ValueError, match="-1 does not fit"):
        await put("index", np.int32(-1), "u4")
    with pytest.raises(TypeError, match="Pass an int"):
        await put("index", np.float32(1), "u4")
    with pytest.raises(TypeError, match="Pass a sequence of 2"):
        await put("real2", np.float64(1), "f4", 2)


async def test_a_struct_comes_as_a_record_as_ctypes_or_as_bytes(put):
    record = np.array([(3, 0.5)], PAIR)
    swapped = record.astype(PAIR.newbyteorder())
    for value in (record, record[0], swapped, Pair(3, 0.5), struct.pack("=if", 3, 0.5)):
        assert await put("pair", value, PAIR) == [(3, 0.5)]
    for value in (np.float32(1), ctypes.c_int(1), np.zeros(2, PAIR)):
        with pytest.raises(TypeError, match="Pass a value of 8 bytes"):
            await put("pair", value, PAIR)
    with pytest.raises(TypeError, match="ctypes.Structure"):
        await put("pair", (3, 0.5), PAIR)


async def test_data_that_means_something_else_is_refused(rt, take):
    for key, host, words in [
        ("real", np.zeros(4), r"\(real is float\) but the buffer holds float64"),
        ("index", np.zeros(4, "f4"), "holds float32"),
        ("complex", np.zeros(4, "c16"), "holds complex128"),
        ("pair", np.zeros(4, [("n", "i4"), ("f", "f8")]), "12 bytes, and the struct has 8"),
        ("pair", np.zeros(4, "c16"), "16 bytes"),
        ("float3", np.zeros((4, 3), "f4"), "in threes"),
        ("float3", np.zeros(9, "f4"), "in threes"),
        ("point", np.zeros(4, "f4,f4,f4"), "in threes"),
        ("char", np.array("text"), "holds str"),
    ]:
        for _ in range(2):
            with pytest.raises(TypeError, match=words):
                take(key, rt.array(host))


async def test_the_remedies_for_it_work(rt, take):
    padded = np.zeros(4, np.dtype([("n", "i1"), ("f", "f4")], align=True))
    for key, buffer in [
        ("real", rt.zeros(4, "f8").view("f4")),
        ("pair", rt.array(padded)),
        ("pair", rt.zeros(4, "i4,f8").view("uint8")),
        ("char", rt.array(np.frombuffer(b"text", "uint8"))),
    ]:
        assert await take(key, buffer) is None


async def test_data_that_fits_is_taken(rt, take):
    for key, host in [
        ("real", np.zeros(4, "f4")),
        ("complex", np.zeros(4, "c8")),
        ("pair", np.zeros(4, PAIR)),
        ("pair", np.zeros(32, "u1")),
        ("float3", np.zeros((3, 4), "f4")),
        ("float3", np.zeros(3, cltypes.float3)),
        ("char", np.array(b"text")),
    ]:
        assert await take(key, rt.array(host)) is None


async def test_a_type_that_cannot_be_measured_does_not_hide_the_others(rt):
    program = await rt.build("""
        typedef float real;
        struct unknown;
        kernel void k(global real *x, real v, global struct unknown *u) { *x = v; }
        #define double2 float
        #define real this means something else
    """)
    x = rt.zeros(1, "float32")
    program.k(rt.devices[0], 1, 1, x, 2.5, rt.zeros(1, "float64"))
    assert await x.read() == [2.5]
    assert list(program) == ["k"]


async def test_masked_elements_are_refused(rt, put):
    device, x = rt.devices[0], rt.array(np.ma.array(ints(4)))
    records, holed = np.ma.array(np.zeros(2, PAIR)), np.ma.masked_equal(ints(4, 5), 7)
    rt.array(records)
    records["n"][0] = np.ma.masked
    for call in (
        lambda: rt.array(records),
        lambda: rt.array(holed),
        lambda: rt.array([[holed], [holed]]),
        lambda: rt.image(holed.reshape(2, 2)),
        lambda: device.write(x, holed),
        lambda: device.fill(x, holed[2:3]),
    ):
        with pytest.raises(ValueError, match=r"masked elements.*\.filled"):
            call()
    for key, value, dtype in ("real", holed[2:3], "f4"), ("pair", records[:1], PAIR):
        with pytest.raises(ValueError, match="masked elements"):
            await put(key, value, dtype)
    assert (await x.read()).tolist() == [0, 1, 2, 3]
    assert (await rt.array(holed.filled(0)).read()).tolist() == [5, 6, 0, 8]


async def test_write_takes_whatever_array_takes(rt):
    class Dataset:
        def __array__(self, dtype=None, copy=None):
            return ints(4, 1)

    for host in (Dataset(), [1, 2, 3, 4], range(1, 5), (ctypes.c_int * 4)(1, 2, 3, 4)):
        x = rt.empty(4, "int32")
        rt.devices[0].write(x, host)
        assert (await x.read()).tolist() == [1, 2, 3, 4]


async def test_call_passes_keyword_arguments_and_tracks_their_buffers(rt):
    def scale(queue, x, *, out, fn):
        out.set(x.get() * fn)
        return fn

    x, y = rt.array(ints(4)), rt.empty(4, "int32")
    op = rt.devices[0].call(scale, x, out=aiocl.Out(y), fn=3)
    assert (await y.read()).tolist() == [0, 3, 6, 9]
    assert await op == 3
