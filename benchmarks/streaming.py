"""Write, kernel and read of 1 GiB in 32 MiB pieces, through four device buffers."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl

import aiocl
from benchmarks.harness import SOURCE, Contestant, Raw, Report, Row, is_gpu, main_device, race
from benchmarks.rivals import cupy_for

PIECE = 8 << 20  # Floats.
SHAPE = (32, PIECE)
BUFFERS = 4


def with_three_queues(raw: Raw, source: np.ndarray, target: np.ndarray) -> Contestant:
    up, compute, down = (raw.new_queue() for _ in range(3))
    buffers = [raw.buffer(4 * PIECE) for _ in range(BUFFERS)]

    async def stream() -> None:
        reads: list[cl.Event] = []
        writes = []  # Kept, because dropping an unfinished copy's event blocks.
        for i, (piece, out) in enumerate(zip(source, target, strict=True)):
            buffer, free = buffers[i % BUFFERS], reads[i - BUFFERS : i - BUFFERS + 1]
            writes.append(
                cl.enqueue_copy(
                    up, buffer, piece, is_blocking=False, wait_for=free if i >= BUFFERS else None
                )
            )
            up.flush()
            done = raw.bump(compute, (PIECE,), None, buffer, wait_for=writes[-1:])
            compute.flush()
            reads.append(cl.enqueue_copy(down, out, buffer, is_blocking=False, wait_for=[done]))
            down.flush()
        reads[-1].wait()

    return stream


def with_aiocl(
    rt: aiocl.Runtime, program: aiocl.Program, source: np.ndarray, target: np.ndarray
) -> Contestant:
    device = rt.devices[0]
    buffers = [rt.empty(PIECE, "float32") for _ in range(BUFFERS)]

    async def stream() -> None:
        target[:, -1] = 0
        for i, (piece, out) in enumerate(zip(source, target, strict=True)):
            buffer = buffers[i % BUFFERS]
            device.write(buffer, piece)
            program.bump(device, (PIECE,), None, buffer)
            buffer.read(out=out)
        await rt.finish()
        assert (target[:, -1] == source[:, -1] + 1).all()

    return stream


def host_copies(source: np.ndarray, target: np.ndarray) -> Contestant:
    """Staging copies every byte once on the host on its way in, and once on its way out."""

    async def copy() -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(np.copyto, target, source))

    return copy


def raw_pinned(raw: Raw) -> np.ndarray:
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
    memory = cl.Buffer(raw.context, flags, 4 * SHAPE[0] * PIECE)
    access = cl.map_flags.READ | cl.map_flags.WRITE
    return cl.enqueue_map_buffer(raw.queue, memory, access, 0, SHAPE, "float32")[0]


def filled(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    for array in arrays:
        array[:] = np.arange(SHAPE[0], dtype="float32")[:, None]
    return arrays


async def compare(
    report: Report, kind: str, target: str, contestants: dict[str, Contestant]
) -> None:
    rates = {
        name: 4 * SHAPE[0] * PIECE / t / 1e9 for name, t in (await race(contestants, 7)).items()
    }
    for rival in list(rates)[1:]:
        detail = f"aiocl {rates['aiocl']:.1f} GB/s, {rival} {rates[rival]:.1f} GB/s, each way"
        name = f"streaming {kind} arrays ÷ {'raw, three queues' if rival == 'raw' else rival}"
        report(
            Row(name, rates["aiocl"] / rates[rival], "x", target if rival == "raw" else "", detail)
        )


async def run(report: Report) -> None:
    device = main_device()
    raw, cupy = Raw(device), cupy_for(device)
    async with aiocl.Runtime([device]) as rt:
        program = await rt.build(SOURCE)
        arrays = filled(np.empty(SHAPE, "float32"), np.empty(SHAPE, "float32"))
        contestants = {
            "aiocl": with_aiocl(rt, program, *arrays),
            "raw": with_three_queues(raw, *arrays),
        }
        if cupy:
            contestants["CuPy"] = lambda: cupy.stream(*arrays)
        await compare(report, "ordinary", ">= 4.5" if is_gpu(device) else ">= 0.95", contestants)
        if not is_gpu(device):
            return
        rate = 4 * SHAPE[0] * PIECE / (await race({"host": host_copies(*arrays)}, 3))["host"] / 2e9
        report(Row("ceiling for ordinary arrays: half the host's copy rate", rate, "GB/s"))
        ours = filled(await rt.pinned(SHAPE, "float32"), await rt.pinned(SHAPE, "float32"))
        contestants["aiocl"] = with_aiocl(rt, program, *ours)
        contestants["raw"] = with_three_queues(raw, *filled(raw_pinned(raw), raw_pinned(raw)))
        if cupy:
            arrays = filled(cupy.pinned(SHAPE), cupy.pinned(SHAPE))
        await compare(report, "pinned", ">= 0.95", contestants)
