"""Clean a volume that may be far larger than the devices, or the host.

Three filters of 3 x 3 x 3 take out speckles: a median, an erosion and a dilation. The result is
that of SciPy's `median_filter`, `minimum_filter` and `maximum_filter` with `mode="nearest"`, and
NaN near any NaN. Either file may be `.npy`, HDF5 (`.h5`, `.hdf5`) or zarr (`.zarr`).
"""

import argparse
import asyncio
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr
from numpy.lib.format import open_memmap
from pyopencl.tools import dtype_to_ctype

import aiocl

SOURCE = """
// The value of rank RANK among the 27 round each voxel.
kernel void filter(global const T *in, global T *out, long depth, long height, long width) {
    long x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    if (x >= width) return;
    T v[27], nan = 0;
    #pragma unroll
    for (int n = 0; n < 27; n++) {
        long k = clamp(z + n / 9 - 1, 0L, depth - 1), j = clamp(y + n / 3 % 3 - 1, 0L, height - 1);
        v[n] = in[(k * height + j) * width + clamp(x + n % 3 - 1, 0L, width - 1)];
        if (isnan((float)v[n])) nan = v[n];
    }
    #pragma unroll
    for (int i = 0; i < 26; i++) {  // The compiler keeps only what the rank needs of this sort.
        #pragma unroll
        for (int j = 26; j > i; j--) {
            T least = min(v[j - 1], v[j]);
            v[j] = max(v[j - 1], v[j]);
            v[j - 1] = least;
        }
    }
    out[(z * height + y) * width + x] = isnan((float)nan) ? nan : v[RANK];
}
"""
RANKS = 13, 0, 26  # The median, the least and the greatest.
GROUP = 64


async def clean(device: aiocl.Device, block: aiocl.Buffer) -> aiocl.Buffer:
    """Each filter reaches one voxel further, so the block needs a halo of three."""
    rt, (depth, height, width) = device.runtime, block.shape
    size = -(-width // GROUP) * GROUP, height, depth
    for rank in RANKS:
        program = await rt.build(SOURCE, defines={"T": dtype_to_ctype(block.dtype), "RANK": rank})
        result = rt.empty(block.shape, block.dtype)
        program.filter(device, size, (GROUP, 1, 1), block, aiocl.Out(result), *block.shape)
        block = result
    return block


def open_volume(path: Path, name: str | None, files: ExitStack) -> Any:
    if path.is_dir():
        volume = zarr.open(path, mode="r")
    elif h5py.is_hdf5(path):
        volume = files.enter_context(h5py.File(path))
    else:
        try:
            volume = open_memmap(path, "r")
        except (ValueError, EOFError, OSError) as error:
            raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if not hasattr(volume, "shape"):
        found = volumes_in(volume)
        if not (name.strip("/") in found if name else len(found) == 1):
            raise ValueError(f"{path} has the volumes {found}. Name one with --dataset")
        volume = volume[name or found[0]]
    if len(volume.shape) != 3 or 0 in volume.shape:
        raise ValueError(f"{path} has shape {volume.shape}, but a volume has three lengths above 0")
    if volume.dtype.kind not in "iu" and volume.dtype.name not in ("float32", "float64"):
        raise ValueError(f"{path} holds {volume.dtype}. Save it as integers, float32 or float64")
    return volume


def volumes_in(group: h5py.Group | zarr.Group) -> list[str]:
    if isinstance(group, zarr.Group):
        names = [name for name, _ in group.members(max_depth=None)]
    else:
        group.visit_links((names := []).append)
    return [name for name in names if getattr(group.get(name), "ndim", 0) == 3]


def create_like(volume: Any, path: Path, files: ExitStack) -> Any:
    shape, dtype, chunks = volume.shape, volume.dtype, getattr(volume, "chunks", None)
    if path.suffix.lower() == ".zarr":
        return zarr.create_array(path, shape=shape, dtype=dtype, chunks=chunks or "auto")
    if path.suffix.lower() in (".h5", ".hdf5"):
        file = files.enter_context(h5py.File(path, "w"))
        chunks = chunks and tuple(map(min, chunks, shape))
        return file.create_dataset("volume", shape, dtype, chunks=chunks)
    out = open_memmap(path, "w+", dtype, shape, type(volume) is np.memmap and volume.flags.fnc)
    if hasattr(os, "posix_fallocate"):  # Or a full disk would end the process with SIGBUS.
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    files.callback(out.base.close)  # Windows cannot move a file that is mapped.
    files.callback(out.flush)
    return out


def files_of(volume: Any) -> list[Path]:
    """An HDF5 dataset may have its data in other files than the one that was named."""
    if not isinstance(volume, h5py.Dataset):
        return []
    own, names = Path(volume.file.filename), [name for name, *_ in volume.external or ()]
    names += [part.file_name for part in volume.virtual_sources()] if volume.is_virtual else []
    return [
        own,
        *(folder / name for name in names if name != "." for folder in (own.parent, Path())),
    ]


def check_target(source: Path, target: Path) -> None:
    if target.suffix.lower() not in (".npy", ".h5", ".hdf5", ".zarr"):
        raise ValueError(f"{target} must end in .npy, .h5, .hdf5 or .zarr")
    if not target.parent.is_dir():
        raise ValueError(f"the folder {target.parent} does not exist")
    is_nested = target.is_relative_to(source) or source.is_relative_to(target)
    if is_nested or (target.exists() and target.samefile(source)):
        raise ValueError(f"{target} is the input, or overlaps it. Name another output")
    if target.exists() and not target.is_file():
        is_zarr = target.is_dir() and target.suffix.lower() == ".zarr"
        if not (is_zarr and isinstance(zarr.open(target, mode="r"), zarr.Array)):
            raise ValueError(f"{target} is no plain file or zarr array. Name another output")


async def main(source: Path, target: Path, limit: int, dataset: str | None = None) -> None:
    source, target = source.resolve(strict=True), target.resolve()
    check_target(source, target)
    # The target is replaced only by a whole result.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, f"draft{target.suffix}")
        with ExitStack() as files:
            volume = open_volume(source, dataset, files)
            if target.exists() and any(p.exists() and target.samefile(p) for p in files_of(volume)):
                raise ValueError(f"{target} holds the input's data. Name another output")
            out, nbytes = create_like(volume, draft, files), volume.nbytes
            async with aiocl.Runtime(memory_limit=limit) as rt:
                await rt.map_blocks(clean, volume, out=out, halo=len(RANKS), progress=True)
        if draft.is_dir() and target.exists():
            target.rename(Path(folder, "older"))
        draft.replace(target)
    print(f"{target}: {nbytes:,} bytes, filtered within {limit:,} on each device")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, metavar="IN")
    parser.add_argument("target", type=Path, metavar="OUT")
    parser.add_argument("--memory", type=int, default=256, help="MiB to use on each device (256)")
    parser.add_argument("--dataset", metavar="NAME", help="if IN holds several volumes")
    options = parser.parse_args()
    if options.memory < 1:
        parser.error("--memory must be 1 or more")
    try:
        asyncio.run(main(options.source, options.target, options.memory << 20, options.dataset))
    except (aiocl.Error, MemoryError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
