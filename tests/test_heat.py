"""The stencil example."""

import subprocess
import sys

import numpy as np
import pytest

import aiocl
from examples.heat import simulate
from tests.support import ROOT, pretend_times, two_devices


def relaxed(plate, steps):
    u = plate.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1])
    return u


def noise(*shape):
    return np.random.default_rng(0).uniform(1, 100, shape).astype("float32")


def run_example(*args):
    command = [sys.executable, ROOT / "examples" / "heat.py", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.anyio
@pytest.mark.parametrize("shape", [(20, 128), (13, 7), (3, 7)], ids=["aligned", "odd", "one row"])
async def test_the_split_plate_equals_numpy(rt, shape):
    plate = noise(*shape)
    np.testing.assert_array_equal(await simulate(rt.devices, plate, 9), relaxed(plate, 9))


@pytest.mark.asyncio
@pytest.mark.parametrize("shared_context", [False, True])
async def test_each_step_moves_two_rows_for_each_border(shared_context, monkeypatch):
    plate, steps = noise(29, 128), 12
    async with aiocl.Runtime([two_devices()[0]] * 3, shared_context=shared_context) as rt:
        pretend_times(monkeypatch, rt, [1e-3] * 3)  # Or so small a plate is not worth sharing.
        np.testing.assert_array_equal(
            await simulate(rt.devices, plate, steps), relaxed(plate, steps)
        )
    # The first step reads the host's snapshot.
    assert rt.stats().migrated_bytes == (steps - 1) * 2 * 2 * plate[0].nbytes


def test_it_runs_from_the_command_line():
    done = run_example("--size", "64", "--steps", "10")
    assert done.returncode == 0, done.stderr
    assert "equal to the one-device result" in done.stdout


@pytest.mark.parametrize("option", [("--size", "2"), ("--steps", "-1")])
def test_a_bad_option_is_named(option):
    done = run_example(*option)
    assert done.returncode == 2
    assert f"{option[0]} must" in done.stderr
