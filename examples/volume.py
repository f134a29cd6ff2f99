"""A 3 x 3 x 3 median filter over a volume that may be far larger than the devices, or the host.

The whole mapped file is one Buffer. Each launch names a slab of its planes, with one more on each
side, and is split over the devices, which hold only the planes that are in use. The result is that
of `scipy.ndimage.median_filter(volume, size=3, mode="nearest")`, and NaN beside any NaN.
"""

import argparse
import asyncio
import os
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray
from pyopencl.tools import dtype_to_ctype
from tqdm import tqdm

import aiocl

SOURCE = """
// `slab` has `depth` planes, and the first plane of `out` belongs to its plane `first`.
kernel void median(global const T *slab, global T *out,
                   long first, long depth, long height, long width) {
    long x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    if (x >= width) return;
    T v[27], nan = 0;
    #pragma unroll
    for (int n = 0; n < 27; n++) {
        long k = clamp(first + z + n / 9 - 1, 0L, depth - 1);
        long j = clamp(y + n / 3 % 3 - 1, 0L, height - 1);
        v[n] = slab[(k * height + j) * width + clamp(x + n % 3 - 1, 0L, width - 1)];
        if (isnan((float)v[n])) nan = v[n];
    }
    #pragma unroll
    for (int i = 0; i < 14; i++) {  // Sort as far as the middle.
        #pragma unroll
        for (int j = i + 1; j < 27; j++) {
            T least = min(v[i], v[j]);
            v[j] = max(v[i], v[j]);
            v[i] = least;
        }
    }
    out[(z * height + y) * width + x] = isnan((float)nan) ? nan : v[13];
}
"""
GROUP = 64
SLABS_AHEAD = 3  # One is uploaded, one is filtered, and one is read back.


async def median(rt: aiocl.Runtime, volume: NDArray[Any], out: NDArray[Any], limit: int) -> None:
    """Filter `volume` into `out`, in slabs that are a small part of `limit` bytes."""
    if np.isfortran(volume):  # The filter is symmetric, so take the planes as they are stored.
        volume, out = volume.T, out.T
    depth, height, width = volume.shape
    source = rt.array(volume, copy=False)
    program = await rt.build(SOURCE, defines={"T": dtype_to_ctype(source.dtype)})
    # A slab begins up to one plane before its result, which adds to the halo.
    kernel = program.median.split(slab=aiocl.Rows(halo=2), out=aiocl.Rows())
    if 4 * volume[0].nbytes > limit:
        raise ValueError(f"four planes take {4 * volume[0].nbytes:,} bytes. Raise --memory")
    step = max(min(limit // 8, 64 << 20) // volume[0].nbytes, 1)
    reads: deque[aiocl.Op[NDArray[Any]]] = deque()

    with tqdm(total=depth, unit="plane") as progress:
        for top in range(0, depth, step):
            bottom, halo = min(top + step, depth), min(top, 1)
            slab = source[top - halo : min(bottom + 1, depth)]
            result = rt.empty((bottom - top, height, width), source.dtype)
            size = -(-width // GROUP) * GROUP, height, bottom - top
            extent = halo, len(slab), height, width
            kernel(rt.devices, size, (GROUP, 1, 1), slab, aiocl.Out(result), *extent)
            reads.append(result.read(out=out[top:bottom]))
            del result  # Its memory is free once it has been read.
            while len(reads) >= (SLABS_AHEAD if bottom < depth else 1):
                progress.update(len(await reads.popleft()))


def open_volume(path: Path) -> NDArray[Any]:
    try:
        volume = open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if volume.ndim != 3 or not volume.size:
        raise ValueError(f"{path} has shape {volume.shape}, but a volume has three lengths above 0")
    if volume.dtype.kind not in "iu" and volume.dtype.name not in ("float32", "float64"):
        raise ValueError(f"{path} holds {volume.dtype}. Save it as integers, float32 or float64")
    return volume


async def main(source: Path, target: Path, limit: int) -> None:
    volume, target = open_volume(source), target.resolve()
    if not target.parent.is_dir():
        raise ValueError(f"the folder {target.parent} does not exist")
    if target.exists() and (target.samefile(source) or not target.is_file()):
        raise ValueError(f"{target} is the input, or not a plain file. Name another output")
    # The target is replaced only by a whole result.
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, "draft.npy")
        out = open_memmap(draft, "w+", volume.dtype, volume.shape, np.isfortran(volume))
        if hasattr(os, "posix_fallocate"):  # Or a full disk would end the process with SIGBUS.
            with draft.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, draft.stat().st_size)
        async with aiocl.Runtime(memory_limit=limit) as rt:
            await median(rt, volume, out, limit)
        out.flush()
        del out
        draft.replace(target)
    print(f"{target}: {volume.nbytes:,} bytes, filtered within {limit:,} on each device")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A median filter over a volume of any size.")
    parser.add_argument("source", type=Path, metavar="IN.npy")
    parser.add_argument("target", type=Path, metavar="OUT.npy")
    parser.add_argument("--memory", type=int, default=256, help="MiB to use on each device (256)")
    options = parser.parse_args()
    if options.memory < 1:
        parser.error("--memory must be 1 or more")
    try:
        asyncio.run(main(options.source, options.target, options.memory << 20))
    except (aiocl.Error, MemoryError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
