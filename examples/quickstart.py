"""Write, launch, read. Only the read is awaited; the rest is chained for you."""

import asyncio

import numpy as np

import aiocl

SOURCE = """
kernel void saxpy(float a, global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
}
"""


async def main() -> None:
    async with aiocl.Runtime() as rt:
        device = rt.devices[0]
        program = await rt.build(SOURCE)
        x, y = rt.empty(5, "float32"), rt.zeros(5, "float32")

        device.write(x, np.arange(5, dtype="float32"))
        program.saxpy(device, x.shape, None, 2.0, x, y)
        print(await y.read(), "from", device.name)


if __name__ == "__main__":
    asyncio.run(main())
