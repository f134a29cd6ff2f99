"""`rt.map_blocks`: three filters over a volume, in memory and in HDF5, and on two devices."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

import aiocl
from benchmarks.balance import parts_of
from benchmarks.harness import Raw, Report, Row, is_gpu, main_device, race, whole_cpu
from benchmarks.placing import in_ms

SOURCE = """
kernel void blur(global const float *in, global float *out, int depth, int height, int effort) {
    int x = get_global_id(0), y = get_global_id(1), z = get_global_id(2);
    long row = get_global_size(0), plane = row * height, i = z * plane + y * row + x;
    float sum = in[i - (x > 0)] + in[i + (x < row - 1)] + in[i - (y > 0) * row]
        + in[i + (y < height - 1) * row] + in[i - (z > 0) * plane]
        + in[i + (z < depth - 1) * plane];
    for (int n = 0; n < effort; n++) sum = sum * 0.999f + 0.5f;
    out[i] = (in[i] + sum) / 7;
}
"""
FILTERS = 3
GROUP = 64, 1, 1


async def filters(device: aiocl.Device, block: aiocl.Buffer, effort: int = 0) -> aiocl.Buffer:
    rt = device.runtime
    blur = (await rt.build(SOURCE)).blur
    for _ in range(FILTERS):
        out = rt.empty(block.shape, "float32")
        blur(device, block.shape[::-1], GROUP, block, aiocl.Out(out), *block.shape[:2], effort)
        block = out
    return block


def slabs_of(depth: int, planes: int) -> Iterator[slice]:
    return (slice(top, min(top + planes, depth)) for top in range(0, depth, planes))


class Slabs:
    """The baseline: a blocking loop that reuses two buffers, and copies nothing on the host."""

    def __init__(self, device: cl.Device, shape: tuple[int, int, int], planes: int) -> None:
        self.raw, self.planes = Raw(device), planes
        self.blur = cl.Kernel(cl.Program(self.raw.context, SOURCE).build(), "blur")
        self.blur.set_scalar_arg_dtypes([None, None, np.int32, np.int32, np.int32])
        self.plane = 4 * shape[1] * shape[2]
        self.buffers = [self.raw.buffer((planes + 2 * FILTERS) * self.plane) for _ in range(2)]

    async def run(self, volume: Any, out: Any) -> None:
        queue, (a, b) = self.raw.queue, self.buffers
        for rows in slabs_of(len(volume), self.planes):
            top = max(rows.start - FILTERS, 0)
            slab = volume[top : rows.stop + FILTERS]
            cl.enqueue_copy(queue, a, slab)
            for _ in range(FILTERS):
                self.blur(queue, slab.shape[::-1], GROUP, a, b, *slab.shape[:2], 0)
                a, b = b, a
            cl.enqueue_copy(queue, out[rows], a, src_offset=(rows.start - top) * self.plane)


def volume_of(shape: tuple[int, int, int]) -> Any:
    plane = np.random.default_rng(0).random(shape[1:], "float32")
    return plane + np.arange(shape[0], dtype="float32")[:, None, None]


async def in_memory(report: Report, rt: aiocl.Runtime, volume: Any) -> float:
    ours, theirs = np.ones_like(volume), np.ones_like(volume)
    ways = {"aiocl": functools.partial(rt.map_blocks, filters, volume, out=ours, halo=FILTERS)}
    for planes in 32, 128:
        slabs = Slabs(main_device(), volume.shape, planes)
        ways[f"slabs of {planes}"] = functools.partial(slabs.run, volume, theirs)
    times = await race(ways, 3)
    np.testing.assert_allclose(ours[::37], theirs[::37], rtol=1e-5)
    name = f"three filters over {volume.nbytes >> 20} MiB: speed / pyopencl's slabs"
    best = min(seconds for way, seconds in times.items() if way != "aiocl")
    report(Row(name, best / times["aiocl"], "x", ">= 3" * is_gpu(main_device()), in_ms(times)))
    return times["aiocl"]


async def in_hdf5(report: Report, rt: aiocl.Runtime, volume: Any, computing: float) -> None:
    import h5py

    with tempfile.TemporaryDirectory() as folder, h5py.File(Path(folder, "v.h5"), "w") as file:
        source, out = (file.create_dataset(name, data=volume) for name in ("in", "out"))
        slab = np.ones((8, *volume.shape[1:]), "float32")

        async def files_alone() -> None:
            for rows in slabs_of(len(volume), len(slab)):
                source.read_direct(slab, rows)
                out.write_direct(slab, None, rows)

        ours = functools.partial(rt.map_blocks, filters, source, out=out, halo=FILTERS)
        times = await race({"aiocl": ours, "files": files_alone}, 3)
    times["computing"] = computing
    ratio = times["aiocl"] / max(times["files"], computing)
    name = "from and to HDF5: time / the slower of files and computing"
    report(Row(name, ratio, "x", "<= 1.25" * is_gpu(main_device()), in_ms(times)))


async def on_two_devices(report: Report, cpu: cl.Device) -> None:
    cores = max(cpu.max_compute_units // 4, 1)
    volume = volume_of((128 * cores, 512, 256))
    out, heavy = np.ones_like(volume), functools.partial(filters, effort=50)
    async with aiocl.Runtime(parts_of(cpu, cores)[:2]) as rt:
        run = functools.partial(rt.map_blocks, heavy, volume, out=out, halo=FILTERS)
        one = functools.partial(run, devices=rt.devices[0])
        times = await race({"two": run, "one": one}, 3)
    name = "map_blocks: speed of two equal CPU devices / one"
    report(Row(name, times["one"] / times["two"], "x", ">= 1.7", in_ms(times)))


async def run(report: Report) -> None:
    volume = volume_of((1024, 1024, 1024) if is_gpu(main_device()) else (256, 512, 512))
    async with aiocl.Runtime([main_device()]) as rt:
        computing = await in_memory(report, rt, volume)
        if find_spec("h5py"):
            await in_hdf5(report, rt, volume, computing)
    del volume
    if (cpu := whole_cpu()) is not None and cpu.max_compute_units > 1:
        await on_two_devices(report, cpu)
