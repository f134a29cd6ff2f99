"""Heat spreading through a plate, with a band of rows on each device.

No line here sends a halo. A kernel names the rows that it reads, and the runtime moves those
that another device wrote. The rows at a band's edges are computed first, so that they travel
while the rest of the band is computed.
"""

import argparse
import asyncio
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import aiocl

Plate = NDArray[np.float32]

SOURCE = """
// `old` has one more row than `next` on each side. The first and last columns stay fixed.
kernel void relax(global const float *old, global float *next) {
    size_t x = get_global_id(0), width = get_global_size(0);
    size_t i = get_global_id(1) * width + x, c = i + width;
    next[i] = x == 0 || x == width - 1
        ? old[c]
        : 0.25f * (old[c - 1] + old[c + 1] + old[c - width] + old[c + width]);
}
"""


def hot_plate(size: int) -> Plate:
    """20 degrees, with a hot left edge and a hot square in the middle."""
    plate = np.full((size, size), 20, "float32")
    plate[:, 0] = 100
    plate[size // 3 : 2 * size // 3, size // 3 : 2 * size // 3] = 100
    return plate


async def simulate(devices: Sequence[aiocl.Device], plate: Plate, steps: int) -> Plate:
    rt = devices[0].runtime
    program = await rt.build(SOURCE)
    height, width = plate.shape
    old, new = rt.array(plate), rt.array(plate)

    cuts = np.linspace(1, height - 1, len(devices) + 1).astype(int)
    edges, interiors = [], []
    for device, (top, bottom) in zip(devices, itertools.pairwise(cuts), strict=True):
        if bottom - top > 2:
            edges += [(device, top, top + 1), (device, bottom - 1, bottom)]
            interiors.append((device, top + 1, bottom - 1))
        else:
            edges.append((device, top, bottom))

    for _ in range(steps):
        await rt.throttle()  # However many steps there are, only a few are pending.
        for device, i, j in edges + interiors:
            program.relax(device, (width, j - i), None, old[i - 1 : j + 1], aiocl.Out(new[i:j]))
        old, new = new, old
    return await old.read()


async def main(size: int, steps: int) -> None:
    plate = hot_plate(size)
    async with aiocl.Runtime(aiocl.find_devices(at_least=2)) as rt:
        split = await simulate(rt.devices, plate, steps)
        stats = rt.stats()
        whole = await simulate(rt.devices[:1], plate, steps)
    print(f"{steps} steps of {size} x {size} on {len(rt.devices)} devices")
    print(f"mean temperature: {plate.mean():.3f} before, {split.mean():.3f} after")
    print(f"moved between devices: {stats.migrated_bytes:,} bytes; a row has {plate[0].nbytes:,}")
    if not np.array_equal(split, whole):
        raise SystemExit(f"It differs from the one-device result by {abs(split - whole).max()}.")
    print("equal to the one-device result")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Heat spreading through a plate, on all devices.")
    parser.add_argument("--size", type=int, default=512, help="rows and columns of the plate")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if options.size < 3:
        parser.error("--size must be 3 or more, since the border is fixed")
    if options.steps < 0:
        parser.error("--steps must not be negative")
    try:
        asyncio.run(main(options.size, options.steps))
    except (aiocl.Error, MemoryError) as error:
        raise SystemExit(f"error: {error}") from None
