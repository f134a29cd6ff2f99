"""Trace a short run on two devices: copies overlap kernels, and one buffer migrates.

The pieces and the kernels are sized on the spot, so that every bar is wide enough to see.
"""

import argparse
import asyncio
import time
from collections.abc import Callable
from pathlib import Path

import aiocl

SOURCE = """
#define ITERATE(step) \\
    float16 v = x[get_global_id(0)]; \\
    for (int i = 0; i < rounds; i++) v = step; \\
    x[get_global_id(0)] = v

kernel void heat(global float16 *x, int rounds) { ITERATE(0.999f * v + 0.5f); }
kernel void cool(global float16 *x, int rounds) { ITERATE(0.999f * v + 0.1f); }
"""
GROUP = 64


async def seconds(enqueue: Callable[..., aiocl.Op[None]], *args: object) -> float:
    """The best of three, since a first use compiles or allocates."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        await enqueue(*args)
        times.append(time.perf_counter() - start)
    return min(times)


async def size_piece(device: aiocl.Device) -> tuple[aiocl.Buffer, float]:
    """A buffer that takes 2 ms to write, if 128 MiB is enough for that, and the time."""
    for mebibytes in (8, 16, 32, 64, 128):
        host = await device.runtime.pinned((mebibytes << 14, 16), "float32")
        host[:] = 1
        piece = device.runtime.empty(host.shape, host.dtype)
        if (taken := await seconds(device.write, piece, host)) >= 0.002:
            break
    return piece, taken


async def rounds_for(
    kernel: aiocl.Kernel, device: aiocl.Device, piece: aiocl.Buffer, wanted: float
) -> int:
    rounds = 1
    while (taken := await seconds(kernel, device, len(piece), GROUP, piece, rounds)) < wanted:
        rounds *= 2
    return max(round(rounds * wanted / taken), 1)


async def main(path: Path) -> None:
    async with aiocl.Runtime(aiocl.find_devices(at_least=2, repeat=True)[:2]) as rt:
        first, second = rt.devices
        program = await rt.build(SOURCE)
        sample, copy_time = await size_piece(first)
        heating = await rounds_for(program.heat, first, sample, 2 * copy_time)
        cooling = await rounds_for(program.cool, second, sample, 5 * copy_time)
        source, result, cooled = [await rt.pinned(sample.shape, "float32") for _ in range(3)]
        source[:] = 1
        traveller, *ring = [rt.empty(sample.shape, "float32") for _ in range(4)]

        async def run() -> None:
            for piece in [traveller, *ring, *ring]:  # One is written, one computed, one read.
                first.write(piece, source)
                program.heat(first, len(piece), GROUP, piece, heating)
                if piece is traveller:
                    program.cool(second, len(piece), GROUP, piece, cooling)  # It migrates.
                piece.read(out=cooled if piece is traveller else result)
            await rt.finish()

        await run()  # Once to take the memory, which is slow and not the point here.
        with rt.trace() as trace:
            await run()

    path.parent.mkdir(parents=True, exist_ok=True)
    trace.save(path)
    print(f"Saved {len(trace)} events to {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "path", nargs="?", type=Path, default=Path("out/timeline.svg"), help=".svg or .json"
    )
    path = parser.parse_args().path
    if path.suffix not in (".svg", ".json"):
        parser.error(f"{path} must end in .svg or .json")
    asyncio.run(main(path))
