"""Step 2: a runtime adopts the context. The old code stays, and one call at a time moves."""

import asyncio

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from step1_pyopencl import SOURCE, N, draw, farthest

import aiocl


async def main() -> None:
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    old_chance = cla.empty(queue, N, np.float32)
    draw(queue, old_chance)  # Not ported yet.

    async with aiocl.Runtime(context) as rt:
        device = rt.devices[0]
        program = await rt.build(SOURCE)
        chance = rt.adopt(old_chance)  # No copy, and no need to wait for `draw`.
        steps = rt.empty(N, "int32")

        program.to_steps(device, (N,), None, chance, steps, 0.5)
        distance = device.call(farthest, aiocl.In(steps))  # The old function, in its turn.
        print("farthest:", await distance, "end:", (await steps.read()).sum())


if __name__ == "__main__":
    asyncio.run(main())
