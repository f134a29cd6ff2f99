"""Sparse conjugate gradients, with one hand-written kernel and array expressions.

The scalars of the method stay on the device, in buffers of one element. So a turn needs nothing
from the host, and is recorded once. The host looks at the residual only after many turns.
"""

import argparse
import asyncio
import time

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse import linalg

import aiocl

Vector = NDArray[np.float32]

TURNS_AT_ONCE = 50

SOURCE = """
// y = the matrix * x. The matrix is in compressed sparse rows.
kernel void multiply(global const int *starts, global const int *columns,
                     global const float *values, global const float *x, global float *y) {
    int row = get_global_id(0);
    float sum = 0;
    for (int k = starts[row]; k < starts[row + 1]; k++) sum += values[k] * x[columns[k]];
    y[row] = sum;
}
"""


def ratio(a: aiocl.Buffer, b: aiocl.Buffer) -> aiocl.Buffer:
    """A turn that comes after the exact solution would divide zero by zero."""
    return np.where(b > 0, a / b, 0)


async def solve(
    device: aiocl.Device, matrix: sparse.csr_array, b: Vector, tolerance: float = 1e-6
) -> tuple[Vector, int]:
    """For a symmetric, positive definite matrix. Returns x, and the number of turns."""
    rt = device.runtime
    multiply = (await rt.build(SOURCE)).multiply
    rows = [rt.array(part.astype("int32")) for part in (matrix.indptr, matrix.indices)]
    values = rt.array(matrix.data.astype("float32"))
    x, r, p, q = rt.zeros_like(b), rt.array(b), rt.array(b), rt.empty_like(b)
    device.prefetch(r)  # Expressions run where their data is.
    rr = (r * r).sum()

    with rt.record() as step:
        multiply(device, b.shape, None, *rows, values, p, aiocl.Out(q))
        length = ratio(rr, (p * q).sum())
        x += length * p
        r -= length * q
        new_rr = (r * r).sum()
        p[...] = r + ratio(new_rr, rr) * p  # In place, so that the next turn finds it.
        rr[...] = new_rr

    goal = tolerance**2 * await rr
    for turns in range(0, 10 * len(b) + 2 * TURNS_AT_ONCE, TURNS_AT_ONCE):
        if await rr <= goal:
            return await x, turns
        step.replay(TURNS_AT_ONCE)
    raise ArithmeticError("It does not converge. Is the matrix symmetric and positive definite?")


def heat_step(side: int) -> sparse.csr_array:
    """The matrix of one implicit step of the heat equation, on a square grid."""
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sparse.csr_array(sparse.eye_array(side**2) + 100 * sparse.kronsum(line, line))


async def main(side: int) -> None:
    matrix, b = heat_step(side), np.random.default_rng(0).random(side**2, "float32")
    async with aiocl.Runtime() as rt:
        device = rt.devices[0]
        await solve(device, matrix, b)  # The first run compiles.
        start = time.perf_counter()
        x, turns = await solve(device, matrix, b)
        seconds = time.perf_counter() - start
    print(f"{len(b):,} unknowns, {turns} turns in {seconds:.3f} s on {device.name}")
    expected, _ = linalg.cg(matrix, b.astype("float64"), rtol=1e-9)
    if not np.allclose(x, expected, rtol=1e-3, atol=1e-5):
        raise SystemExit(f"It differs from SciPy's solution by {abs(x - expected).max()}.")
    print("equal to SciPy's solution, but for rounding")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Solve a sparse system by conjugate gradients.")
    parser.add_argument("--side", type=int, default=256, help="points along the grid's side (256)")
    options = parser.parse_args()
    if not 2 <= options.side <= 8192:
        parser.error("--side must be from 2 to 8192")
    try:
        asyncio.run(main(options.side))
    except (aiocl.Error, ArithmeticError, MemoryError) as error:
        raise SystemExit(f"error: {error}") from None
