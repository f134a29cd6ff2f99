"""Kernels from the installed gputools package run split, unchanged."""

import importlib.metadata

import numpy as np
import pytest
from scipy import ndimage

import aiocl
from aiocl._features.placing import split as splitting

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")]


@pytest.mark.parametrize("limit", [None, 1 << 16], ids=["roomy", "in pieces"])
@pytest.mark.parametrize(
    ("file", "name", "shape", "taps", "numbers"),
    [
        ("convolve", "convolve1d_buf", (50_000,), (9,), (9,)),
        ("convolve", "convolve2d_buf", (301, 203), (7, 5), (7, 5)),
        ("convolve", "convolve3d_buf", (90, 20, 31), (3, 3, 5), (3, 3, 5)),
        ("convolve_sep", "conv_sep2_y", (300, 192), (5, 1), (5, 300, 1)),
    ],
)
async def test_it_equals_one_launch_bit_for_bit(
    rt, monkeypatch, file, name, shape, taps, numbers, limit
):
    try:
        package = importlib.metadata.distribution("gputools")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("gputools is not installed")
    path, rng = (
        package.locate_file(f"gputools/convolve/kernels/{file}.cl"),
        np.random.default_rng(0),
    )
    data, weights = rng.random(shape, "float32"), rng.random(taps, "float32")

    # The last bits may depend on the local size, so the one launch takes that of the bands.
    groups, real = [], splitting.group_for
    monkeypatch.setattr(splitting, "group_for", lambda *a: groups.append(real(*a)) or groups[-1])

    async def run(count, group, **limits):
        async with aiocl.Runtime([rt.devices[0].cl] * count, **limits) as own:
            kernel = (await own.build(path, defines={"DTYPE": "float"}))[name].declare(input="in")
            on, out = own.devices[0], own.empty(shape, "float32")
            if count > 1:
                rows = {"input": aiocl.Rows(halo=taps[0] // 2), "output": aiocl.Rows()}
                kernel, on = kernel.split(**rows), own.devices
            kernel(on, shape[::-1], group, own.array(data), own.array(weights), out, *numbers)
            result = await out.read()
        assert all(device.kernels for device in own.stats().devices)
        return result

    split = await run(2, None, memory_limit=limit)
    assert split.tobytes() == (await run(1, groups[0])).tobytes()
    np.testing.assert_allclose(split, ndimage.convolve(data, weights, mode="constant"), rtol=1e-5)
