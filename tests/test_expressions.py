"""Elementwise kernels and reductions."""

import contextvars
import ctypes

import numpy as np
import pyopencl.tools
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiocl
from tests.support import ints, launches_reach

pytestmark = pytest.mark.anyio

AXPY = "const int *a, const int *x, int *y", "y[i] += a[0] * x[i]"
DOT = "int64", "0", "a + b", "(long)x[i] * y[i]", "const int *x, const int *y"
NUMBERS = {
    "int8": "char", "uint8": "uchar", "int16": "short", "uint16": "ushort", "int32": "int",
    "uint32": "unsigned int", "int64": "long", "uint64": "ulong", "float16": "half",
    "float32": "float", "float64": "double",
}  # fmt: skip


@pytest.fixture
def anyio_backend():
    return "asyncio"


def having(rt, dtype):
    needed = {"float16": "cl_khr_fp16", "float64": "cl_khr_fp64", "complex128": "cl_khr_fp64"}
    devices = [d for d in rt.devices if needed.get(dtype, "") in d.cl.extensions]
    return devices or pytest.skip(f"no device has {dtype}")


async def test_every_length_on_every_device(rt):
    axpy, dot = await rt.elementwise(*AXPY), await rt.reduction(*DOT)
    for device in (*rt.devices, rt.auto):
        for n in (0, 1, 2, 255, 257, 16_384, 16_385, 100_003, (1 << 22) + 4097):
            host = ints(n) % 1000
            x, y = rt.array(host), rt.array(host + 1)
            axpy(device, rt.array(ints(1, 3)), x, y)
            total = await dot(device, x, y)
            assert_array_equal(await y.read(), 4 * host + 1)
            assert type(total) is np.int64 and total == host.astype("int64") @ (4 * host + 1)


@pytest.mark.parametrize("dtype", NUMBERS)
async def test_each_real_type(rt, dtype):
    devices, ctype = having(rt, dtype), NUMBERS[dtype]
    add = await rt.elementwise(f"{ctype} k, {ctype} *x", "x[i] += k", devices=devices)
    largest = await rt.reduction(dtype, "0", "a > b ? a : b", devices=devices)
    x = rt.array((ints(20_000) % 100).astype(dtype))
    add(devices[0], 3, x)
    result = await largest(devices[-1], x)
    assert result == 102 and result.dtype == dtype


@pytest.mark.parametrize(("dtype", "c"), [("complex64", "cfloat"), ("complex128", "cdouble")])
async def test_complex_numbers(rt, dtype, c):
    devices, host = having(rt, dtype), (ints(20_000) % 7 + 1j).astype(dtype)
    scale = await rt.elementwise(f"{c}_t k, {c}_t *x", f"x[i] = {c}_mul(k, x[i])", devices=devices)
    total = await rt.reduction(dtype, f"{c}_new(0, 0)", f"{c}_add(a, b)", devices=devices)
    for device in devices:
        x = rt.array(host)
        scale(device, 2 - 1j, x)
        for real in 2.0, 1, np.int64(1), np.int32(1), np.array(1.0):
            scale(device, real, x)
        assert await total(device, x) == (host * (4 - 2j)).sum()
    for other in {"float32", "float64", "complex64", "complex128"} - {dtype}:
        with pytest.raises(TypeError, match=f'holds {other}. Make it with dtype="{dtype}"'):
            total(devices[0], rt.zeros(4, other))


@pytest.mark.parametrize(("dtype", "c"), [("complex64", "cfloat"), ("complex128", "cdouble")])
async def test_any_number_is_a_value_for_a_complex_parameter_and_never_its_bits(rt, dtype, c):
    devices, x = having(rt, dtype), rt.empty(1, dtype)
    put = await rt.elementwise(f"{c}_t k, {c}_t *x", "x[i] = k", devices=devices)
    numbers = [np.dtype(code).type(3) for code in "?" + np.typecodes["AllFloat"] + "bBhHiIlL"]
    for number in *numbers, np.int64(-(10**7)), np.uint64(2**63), np.clongdouble(2j):
        put(devices[0], number, x)
        assert await x.read() == number
    put(devices[0], ctypes.c_double(2), x)
    assert await x.read() == 2
    if dtype == "complex64":
        with pytest.raises(ValueError, match="does not fit"):
            put(devices[0], np.float64(1e300), x)


async def test_truth_values_vectors_and_structs(rt):
    device, x = rt.devices[0], rt.array(ints(20_000))
    has = await rt.reduction(bool, "false", "a || b", "x[i] == k", "const int *x, int k")
    assert [await has(device, x, 19_999), await has(device, x, -1)] == [np.True_, np.False_]
    await (await rt.elementwise("int4 *v", "v[i] = v[i].wzyx"))(device, x.reshape(-1, 4))
    assert_array_equal(await x.read(), ints(20_000).reshape(-1, 4)[:, ::-1].ravel())
    span = pyopencl.tools.get_or_register_dtype("span_t", np.dtype([("lo", "i4"), ("hi", "i4")]))
    extremes = await rt.reduction(
        span,
        neutral="(span_t){INT_MAX, INT_MIN}",
        reduce_expr="(span_t){min(a.lo, b.lo), max(a.hi, b.hi)}",
        map_expr="(span_t){x[i], x[i]}",
        arguments="const int *x",
        preamble="typedef struct { int lo, hi; } span_t;",
    )
    assert (await extremes(device, x)).item() == (0, 19_999)


async def test_a_large_struct_is_reduced_in_smaller_groups(rt):
    bins = pyopencl.tools.get_or_register_dtype("bins_t", np.dtype([("count", "i4", 200)]))
    preamble = """
        typedef struct { int count[200]; } bins_t;
        bins_t just(int k) { bins_t r = {{0}}; if (k >= 0) r.count[k] = 1; return r; }
        bins_t both(bins_t a, bins_t b) {
            for (int k = 0; k < 200; k++) a.count[k] += b.count[k];
            return a;
        }
    """
    histogram = await rt.reduction(
        bins, "just(-1)", "both(a, b)", "just(x[i])", "const int *x", preamble=preamble
    )
    host = np.random.default_rng(0).integers(0, 200, 5000, "int32")
    for device in rt.devices:
        assert_array_equal((await histogram(device, rt.array(host)))["count"], np.bincount(host))


async def test_a_sum_of_floats_is_accurate_and_has_the_same_bits_each_time(rt):
    total = await rt.reduction("float32", "0", "a + b")
    host = np.random.default_rng(0).random(3_000_001, "float32")
    x = rt.array(np.concatenate([host[:1], host]))
    for device in rt.devices:
        sums = [await total(device, view) for view in (x[1:], x[1:], rt.array(host))]
        assert len({each.tobytes() for each in sums}) == 1
        assert_allclose(sums[0], host.sum(dtype="float64"), rtol=1e-6)


async def test_an_empty_reduction_gives_the_neutral_value(rt):
    least = await rt.reduction("float32", "INFINITY", "fmin(a, b)")
    out = rt.zeros((), "float32")
    assert await least(rt.auto, rt.empty(0, "float32")) == np.inf
    assert await least(rt.devices[1], rt.empty((3, 0), "float32"), out=out) is None
    assert await out.read() == np.inf


async def test_out_may_be_a_view_or_an_input(rt):
    dot, x, sums = await rt.reduction(*DOT), rt.array(ints(20_000) % 3), rt.zeros(3, "int64")
    op = dot(rt.devices[0], x, x, out=sums[1])
    await op
    assert op.device is rt.devices[0] and op.event is not None
    await (await rt.reduction("int64", "0", "a + b"))(rt.devices[1], sums, out=sums[2])
    assert list(await sums.read()) == [0, 33_331, 33_331]


async def test_one_element_stands_for_all(rt):
    code = 'y[i] = x[ i ] + s.x * n + sizeof("x[i]") /* x[i] */'
    add = await rt.elementwise("const int *x, int2 s, int *y,", code)
    one, y = rt.array(ints(1, 7)), rt.empty(300, "int32")
    add(rt.devices[0], one, (1, 0), aiocl.Out(y))
    assert_array_equal(await y.read(), np.full(300, 7 + 300 + 5))
    assert await (await rt.reduction(*DOT))(rt.auto, one, y) == 7 * 312 * 300
    with pytest.raises(ValueError, match=r"argument 3 \(y\) has one element.*written"):
        add(rt.devices[0], y, (1, 0), one)


@pytest.mark.parametrize(
    ("code", "total"),
    [
        ("y[i] = *x + y[i] * x[0] + y[i] * *x", 42),
        ("int n = atomic_add(x, 0); y[i] = n", 42),
        ("int n = atomic_add(&x[0], 0); y[i] = n & x[0]", 42),
        ("y[i] = vload2(i, &x[0]).x", None),
        ("y[i] = *(x + i)", None),
        ("y[i] = 2 * x[n - 1 - i]", None),
        ("y[i] = AT(x)", None),
        ("atomic_add(x + i, y[i])", None),
        ("y[i] = vload2(i, x).x", None),
        ("y[i] = NEXT", None),
        ("y[i] = EITHER", None),
        ("y[i] = (&x[i])[1]", None),
        ("y[i] = ((global int2 *)x)[0].y", None),
        ("y[i] = x[1]", None),
        ("int k = i + 1; y[i] = x[k]", None),
        ("for (int k = 0; k < n; k++) y[i] += x[k]", None),
        ("y[i] = FIRST + x[y[i]]", 84),
        ("y[i] = x[i / n]", 42),
    ],
)
async def test_code_that_may_reach_past_one_element_is_refused(rt, code, total):
    preamble = """
        #define AT(v) v[i]
        #define NEXT x[i + 1]
        #define FIRST (x)[0]
    """
    if "EITHER" in code:
        preamble += (
            "#ifdef __NO_SUCH_COMPILER__\n#define EITHER 0\n#else\n#define EITHER NEXT\n#endif"
        )
    kernel = await rt.elementwise("int *x, int *y", code, preamble=preamble)
    x, y = rt.array(ints(1, 7)), rt.zeros(6, "int32")
    if total is None:
        with pytest.raises(ValueError, match=r"argument 1 \(x\) has one element.*reach past"):
            kernel(rt.devices[0], x, y)
    else:
        kernel(rt.devices[0], x, y)
        assert (await y.read()).sum() == total


async def test_the_length_is_that_of_the_indexed_buffers_and_a_table_has_any(rt):
    arguments = "const int *table, const int *pick"
    total = await rt.reduction("int32", "0", "a + b", "table[pick[i]]", arguments)
    take = await rt.elementwise(
        arguments + ", int *y", "AT(y) = table[AT(pick)]", preamble="#define AT(v) (v)[(i)]"
    )
    for size, pick in (8, [1, 2, 3]), (8, [3]), (8, []), (1, [0, 0]), (3, [2] * 20_000):
        table, pick = ints(size, 1) * 10, np.int32(pick)
        y = rt.empty(pick.shape, "int32")
        take(rt.devices[0], rt.array(table), rt.array(pick), y)
        assert await total(rt.auto, rt.array(table), rt.array(pick)) == table[pick].sum()
        assert_array_equal(await y.read(), table[pick])
    with pytest.raises(ValueError, match=r"\(table\) is a table with no elements"):
        total(rt.auto, rt.empty(0, "int32"), rt.zeros(2, "int32"))


@pytest.mark.parametrize("at", ["*(x + i)", "x[(int)i]", "x[n - 1 - i]", "x[k]"])
async def test_an_index_that_is_i_in_disguise_gives_the_length_too(rt, at):
    code = f"long k = i; {at} += s[i]"
    add, x = await rt.elementwise("const int *s, int *x", code), rt.zeros(300, "int32")
    add(rt.devices[0], rt.array(ints(1, 7)), x)
    assert (await x.read() == 7).all()
    with pytest.raises(ValueError, match="has 8 elements, but s has 300"):
        add(rt.devices[0], rt.zeros(300, "int32"), x[:8])


async def test_macros_that_only_the_compiler_can_choose_do_not_hinder_plain_code(rt):
    preamble = """
        #include <pyopencl-random123/philox.cl>
        #ifdef cl_khr_fp64
        #define TWICE(v) (2 * (v))
        #else
        #define TWICE(v) ((v) + (v))
        #endif
    """
    arguments, code = "const int *a, const int *x, int *v", "v[i] = TWICE(x[i]) + TWICE(a[0])"
    kernel, x = await rt.elementwise(arguments, code, preamble=preamble), rt.array(ints(5))
    kernel(rt.devices[0], rt.array(ints(1, 3)), x, x)
    assert_array_equal(await x.read(), 2 * ints(5) + 6)


async def test_with_no_bare_index_all_buffers_give_the_length(rt):
    flip = await rt.elementwise("const int *x, int *y", "y[2 * (n - 1 - i) / 2] = x[i + 0]")
    flip(rt.devices[0], rt.array(ints(5)), y := rt.empty(5, "int32"))
    assert_array_equal(await y.read(), ints(5)[::-1])
    with pytest.raises(ValueError, match="has 5 elements, but x has 3"):
        flip(rt.devices[0], y[:3], y)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("y[i] += x[i % 4 * 4 + i / 4]", None),
        ("y[i] -= x[0]", None),
        ("y[n - 1 - i] = x[i]", None),
        ("y[i] = AFTER(x[i])", None),
        ("y[i] += x[i] & x[i]", 2 * ints(16)),
        ("int k = i; y[k] += *(x + i)", 2 * ints(16)),
        ("int k = i; k /= 2; y[i] += x[k]", None),
        ("volatile int unused = y[i] + x[n - 1 - i]", ints(16)),
    ],
)
async def test_one_buffer_is_input_and_output_only_at_the_same_index(rt, code, expected):
    kernel = await rt.elementwise("int *y, int *x", code, preamble="#define AFTER(e) (&(e))[i < 9]")
    m = rt.array(ints(16))
    if expected is None:
        for same in m, aiocl.In(m.reshape(4, 4)):
            with pytest.raises(ValueError, match=r"\(y\) and x overlap.*Pass a copy"):
                kernel(rt.devices[0], m, same)
        both = rt.zeros((2, 16), "int32")
        await kernel(rt.devices[0], both[0], both[1])
    else:
        kernel(rt.devices[0], m, m)
        assert_array_equal(await m.read(), expected)


async def test_one_argument_is_not_read_where_another_element_writes_it(rt):
    for code in "m[i] += m[i % 4 * 4 + i / 4]", "m[i] /= m[0]":
        with pytest.raises(ValueError, match=r"\(m\) is written at \[i\] and also used elsewhere"):
            (await rt.elementwise("int *m", code))(rt.devices[0], rt.array(ints(16, 1)))
    for code, expected in [
        ("if (i % 2) m[i] += m[i - 1]", [0, 0, 1, 2]),
        ("m[i] = m[m[i]]", [0, 0, 0, 0]),
    ]:
        (await rt.elementwise("int *m", code))(rt.devices[0], m := rt.array(ints(4) // 2))
        assert (await m.read()).tolist() == expected


async def test_a_reduction_that_declares_no_argument_takes_only_its_own_numbers(rt):
    for dtype, other in ("int16", "uint16"), ("uint8", "int8"), ("int64", "uint64"):
        largest = await rt.reduction(dtype, "0", "max(a, b)")
        x = rt.array(np.array([100, 5], other))
        with pytest.raises(TypeError, match=f'holds {other}. Make it with dtype="{dtype}"'):
            largest(rt.devices[0], x)
        assert await largest(rt.devices[0], x.view(dtype)) == 100


async def test_a_record_without_the_padding_of_its_struct_is_refused(rt):
    preamble, fields = "typedef struct { char c; int v; } gappy;", [("c", "i1"), ("v", "i4")]
    packed = pyopencl.tools.get_or_register_dtype("gappy", np.dtype(fields))
    with pytest.raises(TypeError, match="has 5 bytes, but its type in OpenCL C has 8"):
        await rt.reduction(packed, "(gappy){0, 0}", "a", preamble=preamble)
    bump = await rt.elementwise("gappy *x", "x[i].v += 1", preamble=preamble)
    with pytest.raises(TypeError, match="have 5 bytes, and the struct has 8"):
        bump(rt.devices[0], rt.zeros(8, packed))
    bump(rt.devices[0], x := rt.zeros(3, np.dtype(fields, align=True)))
    assert (await x.read())["v"].tolist() == [1, 1, 1]


async def test_more_elements_than_a_launch_may_have_work_items(rt, monkeypatch):
    launches_reach(monkeypatch, 2048)
    axpy = await rt.elementwise("const int *a, const int *x, int *y", "y[i] += a[i] * x[i]")
    for n in 1024, 1025, 5001:
        x, y = rt.array(ints(n)), rt.zeros(n, "int32")
        axpy(rt.devices[0], rt.array(ints(1, 3)), x, y)
        axpy(rt.auto, x, x, y)
        assert_array_equal(await y.read(), (3 + ints(n)) * ints(n))


@pytest.mark.parametrize("n", [5, 20_000])
@pytest.mark.parametrize("with_out", [False, True])
async def test_withdrawing_a_reduction_takes_back_all_its_launches(rt, gates, n, with_out):
    total, x = await rt.reduction("int32", "0", "a + b"), rt.zeros(n, "int32")

    def start():
        out = rt.empty(1, "int32") if with_out else None
        return total(rt.devices[0], x, out=out, wait_for=gates.new())

    assert start().withdraw()
    with pytest.raises(LookupError):
        async with rt.scope():
            start()
            raise LookupError
    await rt.finish()
    assert not rt.stats().devices[0].kernels


@pytest.mark.parametrize("n", [5, 20_000])
@pytest.mark.parametrize("shared", [True, False], ids=["a shared buffer", "a needed one"])
async def test_a_scope_leaves_a_reduction_whose_input_counts_as_written(rt, gates, n, shared):
    total, x = await rt.reduction("int32", "0", "a + b", "x[i]", "int *x"), rt.array(ints(n))
    outside = contextvars.copy_context()
    with pytest.raises(LookupError):
        async with rt.scope():
            x = x if shared else rt.array(ints(n))
            total(rt.devices[0], x, wait_for=gates.new())
            other = None if shared else outside.run(total, rt.devices[0], x)
            raise LookupError
    gates.open()
    assert await (other or total(rt.devices[0], x)) == ints(n).sum()


@pytest.mark.parametrize("held", [False, True])
async def test_the_failure_of_a_first_launch_is_the_reductions_own(rt, gates, faults, held):
    total, x = await rt.reduction("int32", "0", "a + b"), rt.zeros(20_000, "int32")
    await total(rt.devices[0], x)
    faults.refuse("launch", -54)
    op = total(rt.devices[0], x, wait_for=gates.new() if held else None)
    gates.open()
    with pytest.raises(aiocl.DeviceError, match="^reduction failed"):
        await op


async def test_an_argument_may_have_any_name(rt):
    names = "k", "a", "b", "min", "n", "out", "bit"
    arguments = "const int *x, " + ", ".join(f"int {name}" for name in names)
    total = await rt.reduction("int32", "0", "a + b", f"x[i] * ({'+'.join(names)})", arguments)
    assert await total(rt.devices[0], rt.array(ints(5000)), *[1] * 7) == 7 * ints(5000).sum()


async def test_pyopencls_other_words(rt):
    code = "if (i % 2) PYOPENCL_ELWISE_CONTINUE; x[i] = twice(n) // An argument may be called n."
    kernel = await rt.elementwise(
        "__global int *restrict x, /* a,\n b */ int n // c, d",
        code,
        name="every other */",
        preamble="int twice(int k) { return FACTOR * k; }",
        options="-DFACTOR=2",
    )
    op = kernel(rt.devices[0], x := rt.zeros(4, "int32"), 5)
    assert list(await x.read()) == [10, 0, 10, 0] and "every other */ on" in repr(op)


async def test_they_are_ordered_and_fail_as_any_op(rt, gates):
    axpy, dot = await rt.elementwise(*AXPY), await rt.reduction(*DOT, name="dot")
    one, x, y = rt.array(ints(1, 1)), rt.array(ints(20_000)), rt.zeros(20_000, "int32")
    first = dot(rt.devices[0], x, x, wait_for=gates.new())
    held = axpy(rt.devices[1], one, x, y, wait_for=gates.new())
    second = dot(rt.devices[0], x, y)
    rt.devices[1].fill(x, 0)
    assert held.withdraw() and not first.done()
    gates.open()
    results = await aiocl.gather(first, second, return_exceptions=True)
    assert results[0] == sum(k * k for k in range(20_000))
    assert isinstance(results[1], aiocl.WithdrawnError) and "dot on" in str(results[1])


async def test_a_mistake_shows_the_expression_and_its_place(rt):
    with pytest.raises(aiocl.BuildError, match=r"operation: int k;\ny\[i\] = z\[i\]") as caught:
        await rt.elementwise("float *y", "int k;\ny[i] = z[i]")
    assert "<operation>:2:" in caught.value.log
    with pytest.raises(aiocl.BuildError, match=r"reduce_expr: a \+ c") as caught:
        await rt.reduction("float32", "0", "a + c")
    assert "<reduce_expr>:1:" in caught.value.log
    with pytest.raises(aiocl.BuildError, match="cfloat_add"):
        await rt.reduction("complex64", "0", "a + b")
    if "cl_khr_fp16" not in rt.devices[-1].cl.extensions:
        with pytest.raises(aiocl.BuildError, match="the extension cl_khr_fp16"):
            await rt.reduction("float16", "0", "a + b", devices=rt.devices[-1])


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ("", ValueError, "'' in arguments"),
        ("float, float *x", ValueError, "'float' in arguments"),
        ("local float *x", ValueError, "global memory"),
        ("int i, float *x", ValueError, "name i"),
        (", ".join(f"int *x{k}" for k in range(65)), ValueError, "the most is 64"),
        (["float *x", 5], TypeError, "5 in arguments"),
        (None, TypeError, "arguments must be a str"),
    ],
    ids=range(7),
)
async def test_bad_arguments_are_named(rt, arguments, error, words):
    with pytest.raises(error, match=words):
        await rt.elementwise(arguments, "")


async def test_bad_calls_are_named_and_enqueue_nothing(rt):
    axpy, dot = await rt.elementwise(*AXPY, name="axpy"), await rt.reduction(*DOT)
    d, x, one = rt.devices[0], rt.zeros(20_000, "int32"), rt.zeros(1, "int32")
    for call, error, words in [
        (lambda: axpy(d, one, x, x[:5]), ValueError, r"argument 3 \(y\) has 5 .* x has 20,000"),
        (lambda: axpy(d, one, x), TypeError, r"axpy takes 3 .*\(a, x, y\), but got 2"),
        (lambda: axpy(d, 2, x, x), TypeError, r"argument 1 \(a\) must be a Buffer"),
        (lambda: axpy(d, one, x.view("float32"), x), TypeError, r"axpy: argument 2 \(x\)"),
        (lambda: axpy(d, one, x.view("int64"), x), TypeError, "elements of 4 byte"),
        (lambda: axpy(one, x, x), TypeError, "axpy: the first argument must be a device"),
        (lambda: dot(d, x, x, out=one), TypeError, "out holds int32, but the result is int64"),
        (lambda: dot(d, x, x, out=x.view("int64")), ValueError, "one element"),
        (lambda: dot(d, x, x, out=np.zeros(1)), TypeError, "out must be a Buffer"),
    ]:
        with pytest.raises(error, match=words):
            call()
    with pytest.raises(TypeError, match="no type for"):
        await rt.reduction("datetime64[s]", "0", "a + b")
    await rt.finish()
    assert not any(device.kernels for device in rt.stats().devices)


async def test_buffers_like_others(rt):
    x = rt.array(np.ones((2, 3), "int16"))
    assert_array_equal(await rt.zeros_like(x[1]).read(), np.zeros(3, "int16"), strict=True)
    like = rt.empty_like(np.ones((4, 1)), "float32")
    assert (like.shape, like.dtype) == ((4, 1), "float32")
    with pytest.raises(TypeError, match="empty_like takes a Buffer"):
        rt.empty_like((2, 3))
