"""Different kernels on different devices at once, from one thread, and then a third on both
results. On a machine with only a CPU, its halves are the two devices.
"""

import asyncio

import numpy as np

import aiocl

SOURCE = """
kernel void sines(global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] = sin(x[i]);
}
kernel void cosines(global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] = cos(x[i]);
}
kernel void radii(global const float *x, global const float *y, global float *r) {
    size_t i = get_global_id(0);
    r[i] = hypot(x[i], y[i]);
}
"""


async def main() -> None:
    async with aiocl.Runtime(aiocl.find_devices(at_least=2, repeat=True)[:2]) as rt:
        a, b = rt.devices
        program = await rt.build(SOURCE)
        angles = rt.array(np.linspace(0, 2 * np.pi, 1 << 20, dtype="float32"))
        x, y, r = (rt.empty(angles.shape, "float32") for _ in range(3))

        # Both only read `angles`, so neither waits for the other.
        program.cosines(a, angles.shape, None, angles, x)
        program.sines(b, angles.shape, None, angles, y)
        # This waits for both, and `y` moves from b to a.
        program.radii(a, angles.shape, None, x, y, r)

        print(f"largest error in the unit circle's radius: {abs(await r.read() - 1).max():.1e}")
        for device, stats in zip(rt.devices, rt.stats().devices, strict=True):
            print(f"kernels on device {device.index} ({device.name}): {stats.kernels}")


if __name__ == "__main__":
    asyncio.run(main())
