"""The example that names no device."""

import subprocess
import sys

import numpy as np
import pytest

from examples.cholesky import cholesky, factorise, positive_definite, tiles_of
from tests.support import ROOT

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("tiles", [1, 5])
async def test_the_factor_equals_numpys(rt, tiles):
    root = np.random.default_rng(0).standard_normal((32 * tiles, 200))
    matrix = (root @ root.T).astype("float32")
    np.testing.assert_allclose(
        await cholesky(rt, matrix, 32), np.linalg.cholesky(matrix), atol=1e-3
    )


async def test_equal_devices_share_it_and_move_little_more_than_by_hand(twins, seconds, faults):
    async def counts(device_of):
        before = twins.stats()
        with faults.latch():  # Kernels as slow as they are said to be would outlast this loop.
            await factorise(twins, tiles_of(twins, positive_definite(12 * 16), 16), device_of)
        await twins.finish()
        after = twins.stats()
        launches = [
            a.kernels - b.kernels for a, b in zip(after.devices, before.devices, strict=True)
        ]
        return after.migrations - before.migrations, launches

    await counts(None)
    (by_hand, _), (moves, launches) = (
        await counts(lambda i: twins.devices[i % 2]),
        await counts(None),
    )
    assert moves <= 1.5 * by_hand
    assert min(launches) >= 0.25 * sum(launches)


def test_it_runs_from_the_command_line():
    command = [sys.executable, ROOT / "examples" / "cholesky.py", "--tiles", "3", "--tile", "32"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "equal to NumPy's factor" in done.stdout
