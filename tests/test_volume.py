"""The example that filters a file larger than the device."""

import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import aiocl
from tests.support import ROOT, link, two_devices

zarr = pytest.importorskip("zarr")
from examples.volume import clean, main  # noqa: E402

pytestmark = pytest.mark.asyncio


def noise(shape, dtype="float32"):
    return np.random.default_rng(0).uniform(0, 250, shape).astype(dtype)


def filtered(volume):
    for step in ndimage.median_filter, ndimage.minimum_filter, ndimage.maximum_filter:
        volume = step(volume, size=3, mode="nearest")
    return volume


@pytest.mark.parametrize(
    "volume",
    [
        noise((90, 17, 70)),
        noise((90, 17, 70), ">f4"),
        noise((70, 17, 90)).T,
        noise((200, 17, 70), "uint16"),
        noise((1, 1, 1)),
    ],
    ids=["plain", "big-endian", "fortran", "uint16", "one voxel"],
)
async def test_a_file_of_several_times_the_limit_equals_scipy(tmp_path, volume):
    np.save(tmp_path / "in.npy", volume)
    await main(tmp_path / "in.npy", tmp_path / "out.npy", 100_000)
    result = np.load(tmp_path / "out.npy")
    assert result.dtype == volume.dtype
    assert_array_equal(result, filtered(volume))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.npy", "out.npy"]


async def test_a_nan_spreads_to_its_neighbours_and_nothing_is_written_back():
    volume = noise((60, 16, 64))
    expected, out = filtered(volume), np.empty_like(volume)
    volume[30, 5, 5] = expected[27:34, 2:9, 2:9] = np.nan
    async with aiocl.Runtime(two_devices(), memory_limit=1 << 17, spill_limit=0) as rt:
        await rt.map_blocks(clean, volume, out=out, halo=3)
    assert_array_equal(out, expected)


async def test_it_goes_from_any_format_to_any_other(tmp_path):
    volume = noise((40, 20, 30), "uint16")
    with h5py.File(tmp_path / "scan.nxs", "w") as file:
        file["angles"], file["lost"] = np.arange(5), h5py.SoftLink("/nowhere")
        file.create_dataset("entry/data", data=volume, chunks=(7, 20, 30), compression="gzip")
    for source, target in ("scan.nxs", "a.zarr"), ("a.zarr", "b.h5"), ("b.h5", "a.zarr"):
        await main(tmp_path / source, tmp_path / target, 1 << 20)
        volume = filtered(volume)
    assert_array_equal(zarr.open_array(tmp_path / "a.zarr")[...], volume, strict=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.zarr", "b.h5", "scan.nxs"]


async def test_one_of_several_volumes_is_named_and_a_group_is_never_replaced(tmp_path):
    group = zarr.create_group(source := tmp_path / "in.zarr")
    for name, side in ("0", 8), ("small/1", 4):
        group.create_array(name, data=noise((side,) * 3))
    with pytest.raises(ValueError, match="has the volumes .*small/1.* --dataset"):
        await main(source, tmp_path / "out.npy", 1 << 20)
    await main(source, tmp_path / "out.npy", 1 << 20, "small/1")
    assert_array_equal(np.load(tmp_path / "out.npy"), filtered(noise((4, 4, 4))))
    for pair in (source, source / "0.npy"), (source / "0", source):
        with pytest.raises(ValueError, match="overlaps it"):
            await main(*pair, 1 << 20)
    with pytest.raises(ValueError, match="no plain file or zarr array"):
        await main(tmp_path / "out.npy", source, 1 << 20)


async def test_a_file_that_the_input_points_to_is_never_overwritten(tmp_path):
    source, raw = tmp_path / "master.h5", tmp_path / "raw.h5"
    with h5py.File(raw, "w") as file:
        file["data"] = noise((3, 3, 3))
    layout = h5py.VirtualLayout((3, 3, 3), "float32")
    layout[...] = h5py.VirtualSource("raw.h5", "data", (3, 3, 3))
    with h5py.File(source, "w") as file:
        file["linked"] = h5py.ExternalLink("raw.h5", "data")
        file.create_virtual_dataset("virtual", layout)
    for name in "linked", "virtual":
        with pytest.raises(ValueError, match="holds the input's data"):
            await main(source, raw, 1 << 20, name)


@pytest.mark.parametrize("join", [None, link, Path.hardlink_to])
async def test_the_input_is_never_overwritten(tmp_path, join):
    source = target = tmp_path / "in.npy"
    np.save(source, noise((3, 3, 3)))
    if join:
        join(target := tmp_path / "link.npy", source)
    with pytest.raises(ValueError, match="is the input"):
        await main(source, target, 1 << 20)
    assert_array_equal(np.load(source), noise((3, 3, 3)))


@pytest.mark.parametrize(
    ("volume", "kept", "kind", "message"),
    [
        (noise((4, 4)), None, ValueError, r"shape \(4, 4\)"),
        (noise((0, 4, 4)), None, ValueError, r"shape \(0, 4, 4\)"),
        (noise((4, 4, 4), "complex64"), None, ValueError, "holds complex64"),
        (noise((4, 4, 4)), 200, ValueError, "not a whole .npy file"),
        (noise((4, 4, 4)), 0, ValueError, "not a whole .npy file"),
    ],
    ids=["2-d", "empty", "complex", "cut short", "no bytes"],
)
async def test_bad_input_is_named_and_keeps_an_older_output(tmp_path, volume, kept, kind, message):
    source, target = tmp_path / "in.npy", tmp_path / "out.npy"
    np.save(source, volume)
    source.write_bytes(source.read_bytes()[:kept])
    target.write_text("older")
    with pytest.raises(kind, match=message):
        await main(source, target, 100_000)
    assert (target.read_text(), len(list(tmp_path.iterdir()))) == ("older", 2)


async def test_it_runs_from_the_command_line_with_a_progress_bar(tmp_path):
    volume = noise((200, 64, 64))
    np.save(tmp_path / "in.npy", volume)
    command = [sys.executable, ROOT / "examples" / "volume.py", "in.npy", "out.npy", "--memory=1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr
    assert_array_equal(np.load(tmp_path / "out.npy"), filtered(volume))
