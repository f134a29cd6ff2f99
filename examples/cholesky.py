"""A tiled Cholesky factorisation that names no device.

The loops are the textbook's. The runtime finds which tiles each launch must wait for, and gives it
to the device that should finish it first.
"""

import argparse
import asyncio
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import aiocl

Matrix = NDArray[np.float32]

SOURCE = """
// Tiles are N x N, and N is a multiple of 16.

float dot_of(global const float *u, global const float *v, int length) {
    float8 sums = 0;
    int k = 0;
    for (; k + 8 <= length; k += 8) sums += vload8(0, u + k) * vload8(0, v + k);
    float sum = dot(sums.lo + sums.hi, (float4)1);
    for (; k < length; k++) sum += u[k] * v[k];
    return sum;
}

// a becomes its factor. One work-group does it, column by column.
kernel void factor(global float *a) {
    for (int j = 0; j < N; j++) {
        global float *pivot = a + j * N;
        if (get_local_id(0) == 0) pivot[j] = sqrt(pivot[j] - dot_of(pivot, pivot, j));
        barrier(CLK_GLOBAL_MEM_FENCE);
        for (int i = j + 1 + get_local_id(0); i < N; i += get_local_size(0))
            a[i * N + j] = (a[i * N + j] - dot_of(a + i * N, pivot, j)) / pivot[j];
        barrier(CLK_GLOBAL_MEM_FENCE);
    }
}

// a = a / transpose(l), with a work-item for each row.
kernel void solve(global const float *l, global float *a) {
    global float *row = a + get_global_id(0) * N;
    for (int j = 0; j < N; j++) row[j] = (row[j] - dot_of(row, l + j * N, j)) / l[j * N + j];
}

// c -= a * transpose(b)
kernel void update(global const float *a, global const float *b, global float *c) {
    int j = get_global_id(0), i = get_global_id(1);
    c[i * N + j] -= dot_of(a + i * N, b + j * N, N);
}
"""


async def factorise(
    rt: aiocl.Runtime, a: aiocl.Buffer, device_of: Callable[[int], Any] | None = None
) -> None:
    """Turn the tiles `a[i, j]` into the lower factor. `device_of(i)` places a row by hand."""
    count, _, n, _ = a.shape
    program, on = await rt.build(SOURCE, defines={"N": n}), device_of or (lambda i: rt.auto)
    for k in range(count):
        program.factor(on(k), (16,), (16,), a[k, k])
        for i in range(k + 1, count):
            program.solve(on(i), (n,), (16,), a[k, k], a[i, k])
        for i in range(k + 1, count):
            for j in range(k + 1, i + 1):
                program.update(on(i), (n, n), (16, 16), a[i, k], a[j, k], a[i, j])
        if rt.stats().pending > 10_000:
            await rt.finish()  # A vast matrix would otherwise pass max_pending.


def tiles_of(rt: aiocl.Runtime, matrix: Matrix, n: int) -> aiocl.Buffer:
    return rt.array(matrix.reshape(len(matrix) // n, n, -1, n).swapaxes(1, 2))


async def cholesky(rt: aiocl.Runtime, matrix: Matrix, n: int) -> Matrix:
    a = tiles_of(rt, matrix, n)
    await factorise(rt, a)
    return np.tril((await a.read()).swapaxes(1, 2).reshape(matrix.shape))


def positive_definite(size: int) -> Matrix:
    noise = np.random.default_rng(0).uniform(-1, 1, (size, size)).astype("float32")
    return noise + noise.T + np.diag(np.full(size, 2 * size, "float32"))


async def main(tiles: int, n: int) -> None:
    matrix = positive_definite(tiles * n)
    async with aiocl.Runtime(aiocl.find_devices(at_least=2, repeat=True)) as rt:
        await cholesky(rt, matrix, n)  # The first run compiles, and learns the speeds.
        before, start = rt.stats(), time.perf_counter()
        factor = await cholesky(rt, matrix, n)
        seconds, after = time.perf_counter() - start, rt.stats()
    print(f"{len(matrix)} x {len(matrix)} in {seconds:.3f} s")
    for index, (old, new) in enumerate(zip(before.devices, after.devices, strict=True)):
        print(f"{new.kernels - old.kernels:6} launches on {index}: {new.name}")
    print(f"{after.migrations - before.migrations:6} tiles moved between devices")
    expected = np.linalg.cholesky(matrix.astype("float64"))
    if not np.allclose(factor, expected, rtol=1e-4, atol=1e-5):
        raise SystemExit(f"It differs from NumPy's factor by {abs(factor - expected).max()}.")
    print("equal to NumPy's factor, but for rounding")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A tiled Cholesky factorisation, on all devices.")
    parser.add_argument("--tiles", type=int, default=8, help="tiles along each side (8)")
    parser.add_argument("--tile", type=int, default=256, help="rows of a tile (256)")
    options = parser.parse_args()
    if not 1 <= options.tiles <= 400:
        parser.error("--tiles must be from 1 to 400")
    if options.tile < 16 or options.tile % 16:
        parser.error("--tile must be a multiple of 16")
    try:
        asyncio.run(main(options.tiles, options.tile))
    except (aiocl.Error, MemoryError) as error:
        raise SystemExit(f"error: {error}") from None
