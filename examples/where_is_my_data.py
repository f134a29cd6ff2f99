"""1,000 kernels on one device and then 100 on another cost one copy between them."""

import asyncio

import numpy as np

import aiocl

SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"


async def main() -> None:
    async with aiocl.Runtime(aiocl.find_devices(at_least=2, repeat=True)[:2]) as rt:
        program = await rt.build(SOURCE)
        x = rt.array(np.zeros(1 << 16, "int32"))
        print(f"at first, x is on devices {[device.index for device in x.locations]}")

        for device, launches in zip(rt.devices, (1000, 100), strict=True):
            for _ in range(launches):
                program.bump(device, x.shape, None, x)
            places = [place.index for place in x.locations]
            print(f"after {launches} kernels on device {device.index}, x is on devices {places}")

        print("every element is", *np.unique(await x.read()))
        stats = rt.stats()
        print(f"migrations: {stats.migrations}, of {stats.migrated_bytes:,} bytes")


if __name__ == "__main__":
    asyncio.run(main())
