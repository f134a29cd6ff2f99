"""Random arrays and views, and comparing a Buffer with what NumPy gives."""

import os
import warnings
import zlib

import numpy as np
import pytest

DTYPES = [np.dtype(code) for code in "?bhiqBHIQefdFD"]
# Each pair of a function and a dtype is a build, so by default each function gets only a few.
EXHAUSTIVE = "AIOCL_TEST_EXAMPLES" in os.environ


def seeded(*words):
    return np.random.default_rng(zlib.crc32(repr(words).encode()))


def some(rng, things, count):
    things = list(things)
    order = rng.permutation(len(things))
    return things if EXHAUSTIVE else [things[at] for at in order[:count]]


def corners(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 7, info.bits - 1, info.bits, info.max, info.min, -1, -2, -7]
        return np.array([n for n in numbers if n >= info.min], dtype)
    reals = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, 3, np.inf, -np.inf, np.nan]
    if dtype.kind == "f":
        info = np.finfo(dtype)
        return np.array([*reals, info.max, -info.max, info.tiny], dtype)
    parts = [0.0, 1, -2.5, np.inf, -np.inf, np.nan]
    return np.array([complex(a, b) for a in parts for b in parts], dtype)


def ordinary(rng, dtype, shape):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(0 if dtype.kind == "u" else -100, 100, shape, dtype))
    values = rng.normal(0, 2, shape) + (1j * rng.normal(0, 2, shape) if dtype.kind == "c" else 0)
    return np.asarray(values, dtype)


def random_view(rng, rt, values):
    """A Buffer and an array that hold these values in a random layout, and the way to them."""
    order = rng.permutation(values.ndim)
    steps = [int(rng.choice([1, 1, 2, -1, -3])) for _ in order]
    starts = [int(rng.integers(3)) for _ in order]
    lengths = [values.shape[at] * abs(step) for at, step in zip(order, steps, strict=True)]

    def view_of(whole):
        inner = whole[(*(slice(a, a + n) for a, n in zip(starts, lengths, strict=True)), ...)]
        stepped = inner[(*(slice(None, None, step) for step in steps), ...)]
        return stepped.transpose(np.argsort(order))

    host = ordinary(rng, values.dtype, [a + n + 1 for a, n in zip(starts, lengths, strict=True)])
    view_of(host)[...] = values
    return rt.array(host), host, view_of


def scattered(rng, rt, values):
    whole, _, view_of = random_view(rng, rt, values)
    return view_of(whole)


def by_numpy(function, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return np.asarray(function(*args, **kwargs))


def assert_same(buffer, expected, ulps=0, note="", floor=0.0):
    """`floor` is the size of the values that went in, for results that are small beside those."""
    got, expected = buffer.get(), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), note
    if got.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, expected, note)
        return
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        size = np.where(np.isfinite(expected), np.abs(expected).astype("float64"), 0)
        allowed = ulps * (float(info.eps) * (size + floor) + float(info.smallest_subnormal))
        wrong = np.zeros(got.shape, bool)
        for a, b in ((got.real, expected.real), (got.imag, expected.imag)):
            near = np.abs(a.astype("float64") - b) <= allowed + ulps * info.eps * np.abs(
                np.nan_to_num(b, posinf=0, neginf=0)
            )
            wrong |= ~(near | (a == b) | (np.isnan(a) & np.isnan(b)))
    assert not wrong.any(), (
        f"{note}: at {np.argwhere(wrong)[:5].tolist()}: {got[wrong][:5]} != {expected[wrong][:5]}"
    )


def assert_same_refusal(function, hosts, buffers):
    """Returns whether NumPy refuses the call. Then the Buffers must, in the same way."""
    try:
        by_numpy(function, *hosts)
    except (TypeError, ValueError, OverflowError) as error:
        with pytest.raises(next(k for k in type(error).__mro__ if k.__module__ == "builtins")):
            function(*buffers)
        return True
    return False
