"""Step 3: no context and no queue. The program is a job, so many walks share all devices."""

import asyncio

from step1_pyopencl import SOURCE, N, draw, farthest

import aiocl


async def walk(device: aiocl.Device, bias: float) -> tuple[int, int]:
    rt = device.runtime
    program = await rt.build(SOURCE)
    chance, steps = rt.empty(N, "float32"), rt.empty(N, "int32")

    device.call(draw, aiocl.Out(chance))  # pyopencl's generators and scans are worth keeping.
    program.to_steps(device, (N,), None, chance, steps, bias)
    distance = device.call(farthest, aiocl.In(steps))
    return await distance, (await steps.read()).sum()


async def main() -> None:
    async with aiocl.Runtime() as rt:
        for distance, end in await rt.map(walk, [0.5, 0.51, 0.6, 1.0]):
            print("farthest:", distance, "end:", end)


if __name__ == "__main__":
    asyncio.run(main())
