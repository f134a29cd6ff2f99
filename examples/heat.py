"""Heat spreading through a plate, with a band of rows on each device.

The kernel is a plain one, written for the whole plate. The split launch cuts the bands to suit the
devices' speeds, and moves the one row that each needs of its neighbours.
"""

import argparse
import asyncio
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import aiocl

Plate = NDArray[np.float32]

SOURCE = """
kernel void relax(global const float *old, global float *next) {
    size_t x = get_global_id(0), width = get_global_size(0);
    size_t y = get_global_id(1), height = get_global_size(1), i = y * width + x;
    bool fixed = x == 0 || x == width - 1 || y == 0 || y == height - 1;
    next[i] = fixed ? old[i] : 0.25f * (old[i - 1] + old[i + 1] + old[i - width] + old[i + width]);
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
    relax = program.relax.split(old=aiocl.Rows(halo=1), next=aiocl.Rows())
    old, new = rt.array(plate), rt.empty(plate.shape, plate.dtype)
    for _ in range(steps):
        await rt.throttle()  # However many steps there are, only a few are pending.
        relax(devices, plate.shape[::-1], None, old, aiocl.Out(new))
        old, new = new, old
    return await old.read()


async def main(size: int, steps: int) -> None:
    plate = hot_plate(size)
    async with aiocl.Runtime(aiocl.find_devices(at_least=2, repeat=True)) as rt:
        split = await simulate(rt.devices, plate, steps)
        stats = rt.stats()
        whole = await simulate(rt.devices[:1], plate, steps)
    print(f"{steps} steps of {size} x {size} on {len(rt.devices)} devices")
    for index, device in enumerate(stats.devices):
        print(f"{device.kernels} launches on {index}: {device.name}")
    print(f"mean temperature: {plate.mean():.3f} before, {split.mean():.3f} after")
    print(f"moved between devices: {stats.migrated_bytes:,} bytes; a row has {plate[0].nbytes:,}")
    if not np.array_equal(split, whole):
        raise SystemExit(f"It differs from the one-device result by {abs(split - whole).max()}.")
    print("equal to the one-device result")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Heat spreading through a plate, on all devices.")
    parser.add_argument("--size", type=int, default=2048, help="rows and columns of the plate")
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
