"""Step 1: plain pyopencl. How far does a random walk stray from its start?"""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl.clrandom import PhiloxGenerator

SOURCE = """
kernel void to_steps(global const float *chance, global int *steps, float bias) {
    size_t i = get_global_id(0);
    steps[i] = chance[i] < bias ? 1 : -1;
}
"""
N = 100_000


def draw(queue: cl.CommandQueue, chance: cla.Array) -> None:
    PhiloxGenerator(queue.context, seed=7).fill_uniform(chance, queue=queue)


def farthest(queue: cl.CommandQueue, steps: cla.Array) -> int:
    return int(cla.max(abs(cla.cumsum(steps, queue=queue))).get())


def main() -> None:
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    program = cl.Program(context, SOURCE).build()
    chance, steps = cla.empty(queue, N, np.float32), cla.empty(queue, N, np.int32)

    draw(queue, chance)
    program.to_steps(queue, (N,), None, chance.data, steps.data, np.float32(0.5))
    print("farthest:", farthest(queue, steps), "end:", steps.get().sum())


if __name__ == "__main__":
    main()
