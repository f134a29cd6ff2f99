"""Every elementwise function beside NumPy."""

import operator
import os

import numpy as np
import pytest

from aiocl._features.arrays.functions import FUNCTIONS
from tests.arrays.support import (
    DTYPES,
    assert_same,
    assert_same_refusal,
    by_numpy,
    corners,
    ordinary,
    random_view,
    scattered,
    seeded,
    some,
)

UFUNCS = [name for name in FUNCTIONS if isinstance(getattr(np, name), np.ufunc)]
ROUNDED = {"power", "float_power", "hypot", "cbrt", "rad2deg", "degrees", "deg2rad", "radians"}


def ulps_for(name, dtype):
    """OpenCL allows its functions some error, and `pow` the most. Arithmetic is exact."""
    is_rounded = name in ROUNDED or name.startswith(("arc", "log", "exp", "sin", "cos", "tan"))
    return 16 if is_rounded or dtype.kind == "c" else 0


def operands_for(rng, dtypes):
    """Every combination of corners, and then ordinary values."""
    grids = np.meshgrid(*map(corners, dtypes))
    return [np.concatenate([g.ravel(), ordinary(rng, g.dtype, 200)]) for g in grids]


def without_undefined(name, hosts):
    """Inputs for which NumPy has no value, or one that depends on the processor."""
    a, b = hosts[0], hosts[-1]
    if name == "power" and np.result_type(a, b).kind == "i":
        return [a[b >= 0], b[b >= 0]]
    if name == "reciprocal" and a.dtype.kind != "f":  # It depends on the version or the processor.
        return [a[a != 0]]
    if name in ("power", "float_power") and "c" in (a.dtype.kind, b.dtype.kind):
        tame = (np.abs(a.astype(complex)) < 100) & (np.abs(b.astype(complex)) < 3)
        return [a[tame], b[tame]]
    if os.name == "nt" and a.dtype.kind == "c" and name.rstrip("h") in ("sin", "cos", "tan"):
        return [a[np.isfinite(a)]]  # There NumPy's own infinities differ from C's.
    return hosts


def supported_dtypes(name):
    ufunc, found = getattr(np, name), []
    for dtype in DTYPES:
        others = (np.dtype("int32"),) if name == "ldexp" else (dtype,) * (ufunc.nin - 1)
        try:
            used = ufunc.resolve_dtypes((dtype, *others, None))[0]
        except TypeError:
            continue
        found += [(dtype, *others)] if used.kind in "".join(FUNCTIONS[name]) else []
    return found


@pytest.mark.parametrize("name", UFUNCS)
def test_a_ufunc_gives_numpys_values(one, name):
    rng, ufunc, cases = seeded(name), getattr(np, name), supported_dtypes(name)
    forms = {
        next(k for k in FUNCTIONS[name] if ufunc.resolve_dtypes((*c, None))[0].kind in k): 0
        for c in cases
    }
    for kinds in forms:  # Each expression of the table runs at least once.
        fitting = [c for c in cases if ufunc.resolve_dtypes((*c, None))[0].kind in kinds]
        for dtypes in some(rng, fitting, 1):
            hosts = without_undefined(name, operands_for(rng, dtypes))
            expected = by_numpy(ufunc, *hosts)
            ulps = ulps_for(name, np.result_type(*dtypes))
            floor = float(name.startswith("logadd") or (dtypes[0].kind == "c" and "log" in name))
            assert_same(ufunc(*map(one.array, hosts)), expected, ulps, f"{name}{dtypes}", floor)


@pytest.mark.parametrize("seed", range(12))
def test_mixed_types_broadcasts_strides_and_outputs(one, seed):
    rng = seeded("mixed", seed)
    names = [
        "add",
        "subtract",
        "multiply",
        "divide",
        "floor_divide",
        "less",
        "maximum",
        "bitwise_or",
    ]
    for name in some(rng, names, 1):
        ufunc, dtypes = getattr(np, name), rng.choice(DTYPES[:-2], 2)
        for _ in range(8):
            shape = rng.integers(1, 6, rng.integers(5))
            shapes = [
                np.where(rng.random(len(shape)) < 0.3, 1, shape)[rng.integers(2) :] for _ in dtypes
            ]
            hosts = [ordinary(rng, *each) for each in zip(dtypes, shapes, strict=True)]
            buffers = [scattered(rng, one, host) for host in hosts]
            if assert_same_refusal(ufunc, hosts, buffers):
                break
            expected = by_numpy(ufunc, *hosts)
            assert_same(ufunc(*buffers), expected, note=name)
            whole, host, view_of = random_view(rng, one, np.zeros_like(expected))
            view_of(host)[...] = expected
            out = view_of(whole)
            assert ufunc(*buffers, out=out) is out
            assert_same(whole, host, note=name)


@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_astype(one, source):
    rng = seeded("astype", source.str)
    for target in some(rng, DTYPES, 2):
        (host,) = operands_for(rng, [source])
        if source.kind in "fc" and target.kind in "iu":  # NumPy leaves the others undefined.
            host = host[np.abs(host.real) < 100]
        assert_same(one.array(host).astype(target), by_numpy(host.astype, target), note=str(target))


OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift".split()  # noqa: SIM905


@pytest.mark.parametrize("name", [*OPERATORS, "lt", "le", "gt", "ge", "eq", "ne"])
def test_operators_with_numbers_on_either_side_and_in_place(one, name):
    function, host = getattr(operator, name), np.arange(1, 7, dtype="int16")
    x = one.array(host)
    assert_same(function(x, 3), function(host, 3))
    assert_same(function(3, x), function(3, host))
    if name in OPERATORS:
        in_place, same = getattr(operator, f"i{name.rstrip('_')}"), x
        if not assert_same_refusal(in_place, [host.copy(), 3], [x, 3]):
            assert in_place(x, 3) is same
            assert_same(x, in_place(host, 3))


def test_unary_operators_and_divmod(one):
    host = np.arange(-3, 4, dtype="int16")
    x = one.array(host)
    for function in (operator.neg, operator.pos, operator.invert, abs, lambda v: v**2):
        assert_same(function(x), function(host))
    for got, expected in zip((*divmod(x, 3), *np.divmod(x, 3)), 2 * divmod(host, 3), strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize(
    ("dtype", "other"),
    [
        ("float32", 0.1),
        ("float32", np.float64(0.1)),
        ("float32", 1e300),
        ("float32", 1j),
        ("float16", 0.1),
        ("uint8", 200),
        ("uint8", 2.5),
        ("uint8", True),
        ("uint8", np.array(3)),
        ("uint8", [1, 2, 3]),
        ("float32", np.arange(3, dtype=">f4")[::-1]),
    ],
)
def test_numbers_and_host_arrays_promote_as_in_numpy(one, dtype, other):
    host = np.array([[1], [100]], dtype)
    assert_same(other * one.array(host), by_numpy(operator.mul, other, host))


def test_comparisons_are_exact_beyond_a_type(one):
    small, signed, unsigned = (
        np.uint8([0, 255]),
        np.int64([[-1], [2**62 + 1]]),
        np.uint64([2**62, 2**64 - 1]),
    )
    for function in (operator.lt, operator.ne):
        assert_same(function(one.array(small), 300), function(small, 300))
        assert_same(function(-1, one.array(small)), function(-1, small))
    assert_same(one.array(signed) < one.array(unsigned), signed < unsigned)
    assert_same(one.array(unsigned) >= one.array(signed), unsigned >= signed)


def test_division_by_zero_and_of_the_least_integer(one):
    for dtype in ("int32", "int64"):
        a, b = np.array([[np.iinfo(dtype).min], [5], [0]], dtype), np.array([0, -1], dtype)
        for function in (np.floor_divide, np.remainder, np.fmod):
            assert_same(function(one.array(a), one.array(b)), by_numpy(function, a, b))


def test_where_clip_and_round(one):
    rng = seeded("where")
    a, b, c = operands_for(rng, [np.dtype("float32")] * 3)
    x, y, z = map(one.array, (a, b, c))
    assert_same(np.where(x < y, 0, z), np.where(a < b, 0, c))
    assert_same(np.where(a, y, c.astype("float64")), np.where(a, b, c.astype("float64")))
    assert_same(np.clip(x, y, z), np.clip(a, b, c))
    assert_same(x.clip(max=1), a.clip(max=1))
    for decimals in (0, 2, -1):
        assert_same(np.round(x, decimals), by_numpy(np.round, a, decimals))
    small = np.uint8([0, 9, 254])
    assert_same(np.clip(one.array(small), -5, 10), np.uint8([0, 9, 10]))
    assert_same(np.clip(one.array(small), 1, 10), np.uint8([1, 9, 10]))
    assert_same(one.array(small).round(-1), small.round(-1))


def test_complex_parts_are_views(one):
    host = ordinary(seeded("parts"), "complex64", (3, 4))
    z = one.array(host)
    assert_same(np.real(z.T), host.T.real)
    assert_same(z.conj().imag, -host.imag)
    assert_same(np.angle(z), np.angle(host), 16)
    assert_same(z.round(1), host.round(1))
    z.imag, host.imag = 0, 0
    z.real[1] *= 2
    host.real[1] *= 2
    assert_same(z, host)
    assert_same(z.real.imag, host.real.imag)


def test_dtype_and_casting(one):
    host = np.uint8([200, 100])
    x = one.array(host)
    assert_same(np.add(x, x, dtype="int32"), np.int32([400, 200]))
    assert_same(np.multiply(x, 0.5, out=x, casting="unsafe"), np.uint8([100, 50]))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
def test_empty_and_0d_buffers(one, shape):
    host = np.full(shape, 3, "float32")
    x = one.array(host)
    x += x * 2
    assert_same(x.T.astype("int32"), (3 * host).T.astype("int32"))


@pytest.mark.parametrize("seed", range(6))
def test_an_output_that_overlaps_an_input(one, seed):
    rng = seeded("overlap", seed)
    host = ordinary(rng, "int32", (12, 12))
    x = one.array(host)
    for _ in range(25):
        n, picks = int(rng.integers(1, 7)), []
        for _ in range(3):
            keys = [
                slice(a, a + n * s, s)
                for s in rng.integers(1, 3, 2)
                for a in [rng.integers(13 - n * s)]
            ]
            picks.append((tuple(keys), rng.choice([1, -1]), rng.permutation(2)))
        assigns = rng.random() < 0.4
        for whole in (x, host):
            a, b, out = (whole[key][::way].transpose(order) for key, way, order in picks)
            if assigns:
                out[...] = a[0] if n == 3 else a
            else:
                np.add(a, b, out=out)
        assert_same(x, host)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda x: x + x[:2],
        lambda x: x + 300,
        lambda x: x - -1,
        lambda x: operator.iadd(x, 1.5),
        lambda x: operator.iadd(x[0, ...], x),
        lambda x: x.astype("int8", casting="safe"),
        lambda x: x.astype("int32") ** -1,
        lambda x: x.astype("int32") ** [1, -1, 1],
        lambda x: -(x > 0),
        lambda x: x << 1.0,
        lambda x: x + None,
        lambda x: operator.setitem(x, ..., 300),
        lambda x: operator.setitem(x, ..., [1, 2]),
        lambda x: operator.setitem(x, 0, 1j),
        lambda x: x.sum(axis=1),
        lambda x: x[:0].min(),
        lambda x: x[:0].argmax(),
        lambda x: x.transpose(1),
    ],
)
def test_numpys_errors_come_at_the_call(one, attempt):
    host = np.uint8([1, 2, 3])
    x = one.array(host)
    assert assert_same_refusal(attempt, [host.copy()], [x])
    assert_same(x, host)


@pytest.mark.parametrize(
    "attempt",
    [
        np.sort,
        np.fft.fft,
        np.cumsum,
        np.modf,
        np.add.accumulate,
        lambda x: x @ x,
        lambda x: np.add(x, x, where=True),
        lambda x: np.sum(x, initial=1),
        lambda x: np.where(x),
        lambda x: np.arcsin(x.view("complex64")),
        lambda x: x.view("datetime64[s]") + 1,
        lambda x: x[[0, 1]],
        lambda x: x[x],
        lambda x: x.view("S4") == b"text",
    ],
)
def test_what_is_not_supported_names_the_way(one, attempt):
    with pytest.raises(TypeError, match="device.call"):
        attempt(one.zeros(4, "float32"))
