"""What a kernel call accepts, and what the kernel then sees."""

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_array_equal
from pyopencl import cltypes

import aiocl
from tests.support import ints

pytestmark = pytest.mark.anyio

INTEGERS = {
    "char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2",
    "int": "i4", "uint": "u4", "long": "i8", "ulong": "u8",
}  # fmt: skip
VALUES = [*INTEGERS, "float", "float2", "float3", "int4", "uchar16", "unsigned"]
POINTERS = ["float", "float2", "float4", "int", "char", "void"]
SOURCE = (
    "".join(f"kernel void put_{t}(global {t} *p, {t} v) {{ *p = v; }}\n" for t in VALUES)
    + "".join(f"kernel void take_{t}(global {t} *p) {{}}\n" for t in POINTERS)
    + """
kernel void is_null(global int *p, global const int *q) { *p = q == 0; }
kernel void ids(global int *p) {
    p[get_global_id(1) * 4 + get_global_id(0)] = get_local_size(0) * 10 + get_work_dim();
}
kernel void flip(global int *p, local int *tile) {
    size_t i = get_local_id(0);
    tile[i] = p[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    p[get_global_id(0)] = tile[get_local_size(0) - 1 - i];
}
kernel void spaces(global const int *a, constant int *b, global int *const c,
                   const global int *restrict d, global volatile int *e) {}
kernel void nothing(void) {}
"""
)
PAIR = np.dtype([("n", "i4"), ("f", "f4")])


@pytest.fixture
async def kernels(rt):
    return await rt.build(SOURCE)


@pytest.fixture
def put(rt, kernels):
    def put(c_type, value, dtype, n=1):
        x = rt.zeros(n, dtype)
        kernels[f"put_{c_type}"](rt.devices[0], (1,), None, x, value)
        return x.read()

    return put


async def test_integers_reach_their_limits_and_no_further(put):
    for c_type, dtype in [*INTEGERS.items(), ("unsigned", "u4")]:
        limits = np.iinfo(dtype)
        for value in (limits.min, limits.max):
            assert await put(c_type, value, dtype) == [value]
        for value in (limits.min - 1, limits.max + 1, 10**5000):
            with pytest.raises(ValueError, match=r"argument 2 \(v\).*does not fit"):
                put(c_type, value, dtype)


async def test_numbers_are_converted_to_the_declared_type(put):
    for one in (1, True, np.True_, np.uint8(1), np.int64(1), np.array(1), np.array([[1]], ">i2")):
        assert await put("int", one, "i4") == [1]
        assert await put("float", one, "f4") == [1]
    for half in (0.5, np.float16(0.5), np.float64(0.5), np.longdouble(0.5), np.array([0.5])):
        assert await put("float", half, "f4") == [0.5]
    assert await put("float", -np.inf, "f4") == [-np.inf]
    assert np.isnan(await put("float", np.nan, "f4"))


async def test_what_would_lose_its_meaning_is_refused(rt, put):
    for value in (1.0, np.float32(1), np.array([1.0])):
        with pytest.raises(TypeError, match="Pass an int"):
            put("int", value, "i4")
    for value in ("1", None, 1j, [1], ints(2), rt.zeros(1, "f4"), np.datetime64(1, "ns")):
        with pytest.raises(TypeError, match=r'argument 2 \(v\) is "float"'):
            put("float", value, "f4")
    for value in (1e39, np.float64(-1e39), 10**400):
        with pytest.raises(ValueError, match="does not fit"):
            put("float", value, "f4")


async def test_a_vector_takes_a_sequence(put):
    for value in [
        (1, 2, 3, 4),
        [1, 2, 3, 4],
        range(1, 5),
        ints(4, 1),
        cltypes.make_int4(1, 2, 3, 4),
    ]:
        assert_array_equal(await put("int4", value, "i4", 4), [1, 2, 3, 4])
    for value in [(1, 2, 3.5), np.array([1, 2, 3.5]), cltypes.make_float3(1, 2, 3.5)]:
        assert_array_equal((await put("float3", value, "f4", 4))[:3], [1, 2, 3.5])
    for value in (1 + 2j, np.complex64(1 + 2j)):
        assert await put("float2", value, "c8") == [1 + 2j]
    assert_array_equal(await put("uchar16", ints(16), "u1", 16), ints(16))


async def test_a_wrong_vector_is_refused(put):
    for kind, value in [
        (TypeError, 1),
        (TypeError, "1234"),
        (TypeError, (1, 2, 3, 4.5)),
        (ValueError, (1, 2, 3)),
        (ValueError, ints(5)),
        (ValueError, (1, 2, 3, 2**31)),
    ]:
        with pytest.raises(kind, match='"int4"'):
            put("int4", value, "i4", 4)


async def test_a_scalar_is_taken_at_the_call(rt, kernels, gates):
    value, x = np.array([5]), rt.zeros(1, "int32")
    kernels.put_int(rt.devices[0], (1,), None, x, value, wait_for=gates.new())
    value[0] = 6
    gates.open()
    assert await x.read() == [5]


async def test_a_buffer_is_refused_only_where_it_is_plainly_wrong(rt, kernels):
    anything = ["f8", "i2", "?", PAIR], []
    for c_type, (taken, refused) in {
        "float": (["f4", "c8", cltypes.float4], ["f8", "i4", "f2", "c16"]),
        "float2": (["f4", "c8", cltypes.float2], ["c16", "i8"]),
        "float4": (["f4", cltypes.float4], ["f8", cltypes.int4]),
        "int": (["i4", "u4"], ["i8", "f4", "u1"]),
        **dict.fromkeys(["char", "void"], anything),
    }.items():
        kernel = kernels[f"take_{c_type}"]
        for dtype in taken:
            await kernel(rt.devices[0], (1,), None, rt.zeros(4, dtype))
        for dtype in refused:
            with pytest.raises(TypeError, match=rf'"global {c_type} \*" but the buffer holds'):
                kernel(rt.devices[0], (1,), None, rt.zeros(4, dtype))


async def test_none_is_a_null_pointer(rt, kernels):
    x, other = rt.zeros(1, "int32"), rt.zeros(1, "int32")
    for arg in (other, None, other, None):
        kernels.is_null(rt.devices[0], (1,), None, x, arg)
        assert await x.read() == [arg is None]


async def test_local_memory(rt, kernels):
    assert aiocl.LocalMemory is cl.LocalMemory
    for device in rt.devices:
        x = rt.array(ints(8))
        kernels.flip(device, (8,), (4,), x, aiocl.LocalMemory(16))
        assert_array_equal(await x.read(), [3, 2, 1, 0, 7, 6, 5, 4])
        with pytest.raises(TypeError, match="LocalMemory"):
            kernels.flip(device, (8,), (4,), x, x)
        with pytest.raises(ValueError, match="allows"):
            kernels.flip(device, (8,), (4,), x, aiocl.LocalMemory(1 << 40))


async def test_sizes_and_offsets_are_as_in_pyopencl(rt, kernels):
    x = rt.zeros((2, 4), "int32")
    kernels.ids(rt.devices[0], [2, np.int64(1)], (2, 1), x, global_offset=(2, 1))
    kernels.ids(rt.devices[0], 1, 1, x)
    kernels.ids(rt.devices[0], (4, 0), None, x)
    await kernels.nothing(rt.devices[0], (), None)
    assert (await x.read()).tolist() == [[11, 0, 0, 0], [0, 0, 22, 22]]


async def test_a_list_of_sizes_may_change_between_calls(rt, program):
    x, size = rt.zeros(4, "int32"), [1]
    for size[0] in (1, 1, 1, 4):
        program.add(rt.devices[0], size, None, x, 1)
    assert (await x.read()).tolist() == [4, 1, 1, 1]


async def test_one_buffer_may_be_passed_twice(rt, program):
    x = rt.array(ints(4))
    program.mix_in(rt.devices[0], (4,), None, x, x)
    assert_array_equal(await x.read(), 4 * ints(4))


async def test_access_comes_from_the_signature_unless_overridden(rt, kernels):
    a, b = rt.devices

    def written(kernel, *wrappers):
        buffers = [rt.zeros(1, "int32") for _ in range(5)]
        for x in buffers:
            a.prefetch(x)
        wrapped = [wrap(x) for wrap, x in zip(wrappers, buffers, strict=False)]
        kernel(b, (1,), None, *wrapped, *buffers[len(wrapped) :])
        return "".join(
            name for name, x in zip("abcde", buffers, strict=True) if a not in x.locations
        )

    declared = kernels.spaces.declare(c="in", a="inout")
    assert written(declared) == "ae"
    assert written(declared.declare(e="in")) == "a"
    assert written(declared, aiocl.In, aiocl.In, aiocl.Out) == "ce"
    assert written(kernels.spaces) == "ce"
    assert written(kernels.spaces, aiocl.InOut, aiocl.In, aiocl.In) == "ae"


async def test_declare_refuses_unknown_names_and_words(program):
    with pytest.raises(ValueError, match=r"no buffer.*'k'.*It has: x"):
        program.add.declare(k="in")
    with pytest.raises(ValueError, match='"in", "out" or "inout"'):
        program.add.declare(x="read")


async def test_a_bouncing_buffer_gets_one_warning_at_the_callers_line(rt, program):
    x, outputs = rt.array(ints(4)), [rt.zeros(4, "int32") for _ in rt.devices]
    with pytest.warns(aiocl.PerformanceWarning, match=r'assign.*declare\(x="in"\)') as caught:
        for i in range(60):
            program.assign(rt.devices[i % 2], (4,), None, x, outputs[i % 2])
    assert [warning.filename for warning in caught] == [__file__]


async def test_a_declared_input_neither_bounces_nor_warns(rt, program):
    x, outputs = rt.array(ints(4)), [rt.zeros(4, "int32") for _ in rt.devices]
    for i in range(60):
        program.assign.declare(x="in")(rt.devices[i % 2], (4,), None, x, outputs[i % 2])
    await rt.finish()
    assert rt.stats().migrations <= 1


@pytest.mark.parametrize(
    "size",
    [(2, 2), (1 << 63,), (-1,), (1, 1, 1, 1), (2.0,)],
    ids=["2-D", "huge", "-1", "4-D", "float"],
)
async def test_a_wrong_size_is_refused_after_a_right_one_with_the_same_local_size(rt, size):
    program, x, group = await rt.build(SOURCE), rt.zeros(16, "int32"), (2,)
    program.ids(rt.devices[0], (2,), group, x)
    with pytest.raises((TypeError, ValueError), match="_size"):
        program.ids(rt.devices[0], size, group, x)
    program.ids(rt.devices[0], (4,), group, x)
    assert_array_equal(await x[:5].read(), [21, 21, 21, 21, 0])
