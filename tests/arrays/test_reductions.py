"""Reductions beside NumPy."""

import numpy as np
import pytest

from aiocl._features.arrays import reductions
from tests.arrays.support import (
    DTYPES,
    assert_same,
    by_numpy,
    corners,
    ordinary,
    scattered,
    seeded,
    some,
)

NAMES = ["sum", "prod", "mean", "min", "max", "any", "all", "argmin", "argmax"]


def check(name, x, host, **options):
    expected = by_numpy(getattr(np, name), host, **options)
    ulps, floor = 0, 0.0
    if name in ("sum", "mean", "prod") and expected.dtype.kind in "fc":
        wide = host.astype("complex128" if host.dtype.kind == "c" else "float64")
        expected = by_numpy(lambda: getattr(np, name)(wide, **options).astype(expected.dtype))
        sizes = by_numpy(getattr(np, name), np.nan_to_num(np.abs(wide), posinf=0), **options)
        ulps, floor = 8 + (host.size if name == "prod" else 0), sizes
    assert_same(
        getattr(np, name)(x, **options), expected, ulps, f"{name} {x.shape} {options}", floor
    )


@pytest.fixture(params=["as_for_this_device", "as_for_the_other_kind"])
def either_sharing(request, monkeypatch, one):
    sharing = reductions._sharing
    if request.param == "as_for_the_other_kind":
        monkeypatch.setattr(reductions, "_sharing", lambda *args: sharing(*args[:3], not args[3]))
    one._arrays.plans.clear()


@pytest.mark.parametrize("name", NAMES)
def test_any_axes_of_any_view(one, name):
    rng = seeded(name)
    for dtype in some(rng, DTYPES, 2):
        for _ in range(12):
            host = ordinary(
                rng, dtype, rng.integers(1, 5 if name == "prod" else 8, rng.integers(5))
            )
            if name == "prod" and dtype.kind in "fc":
                host = np.asarray(host / 16 + 1)
            elif rng.random() < 0.5 and (dtype.kind not in "fc" or name not in ("sum", "mean")):
                host[rng.random(host.shape) < 0.2] = rng.choice(corners(dtype))
            axis = tuple(int(at) - host.ndim for at in np.flatnonzero(rng.random(host.ndim) < 0.5))
            if name.startswith("arg"):
                axis = axis[0] if axis else None
            options = {"axis": None if rng.random() < 0.2 else axis, "keepdims": rng.random() < 0.5}
            check(name, scattered(rng, one, host), host, **options)


@pytest.mark.parametrize("shape", [(300_007,), (3, 70_001), (70_001, 3), (517, 519), (40, 50, 60)])
def test_large_ones_in_one_stage_or_two(one, either_sharing, shape):
    host = ordinary(seeded(shape), "int32", shape)
    x = one.array(host)
    for axis in (None, *range(len(shape))):
        for name in ("sum", "argmax"):
            check(name, x, host, axis=axis)
            check(name, x[1:, ...][..., ::-2].T, host[1:, ...][..., ::-2].T, axis=axis)


@pytest.mark.parametrize("name", ["sum", "min", "max", "argmin", "argmax"])
def test_nan_and_infinities(one, name):
    host = np.zeros((4, 50_000), "float32")
    host[0, [30_000, 40_000]], host[1, 7], host[2, [5, 45_000]] = np.nan, np.inf, [np.inf, -np.inf]
    host[3] = -np.inf
    check(name, one.array(host), host, axis=1)


def test_a_long_sum_of_floats_stays_accurate(one):
    x = np.full_like(one.empty(1 << 24, "float32"), 0.1)
    assert_same(x.mean(), np.float32(0.1), ulps=16)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "any", "all"])
def test_of_nothing(one, name):
    host = np.zeros((0, 3), "float32")
    for axis in (None, 0, 1):
        assert_same(getattr(one.array(host), name)(axis), by_numpy(getattr(host, name), axis))


def test_dtype_out_and_reduce(one):
    host = np.full((3, 3), 200, "uint8")
    x = one.array(host)
    assert_same(x.mean(0, "float32"), host.mean(0, "float32"))
    assert_same(np.add.reduce(x, dtype="uint8"), np.add.reduce(host, dtype="uint8"))
    x[1, 2] = host[1, 2] = 250
    x.max(axis=1, out=x[:, 0])
    host[:, 0] = host.max(axis=1)
    assert_same(x, host)
    with pytest.raises(ValueError, match=r"out has the shape \(3, 3\)"):
        x.max(axis=0, out=x)
