"""A context for each device beside a shared one, and the cost of a move between vendors."""

from __future__ import annotations

import functools
import time

import pyopencl as cl

import aiocl
from benchmarks.harness import SOURCE, Raw, Report, Row, is_gpu, main_device, race, whole_cpu


def siblings() -> list[cl.Device]:
    """Two devices of one platform, which is what a shared context needs."""
    devices = aiocl.find_devices()
    for device in devices:
        family = [other for other in devices if other.platform == device.platform]
        if len(family) > 1:
            return family[:2]
    return aiocl.find_devices(aiocl.find_devices("cpu")[:1], at_least=2)


async def bounce(program: aiocl.Program, rt: aiocl.Runtime, nbytes: int, turns: int) -> float:
    """Seconds for one change of hands, with the data moved each time."""
    x = rt.zeros(nbytes // 4, "float32")
    for device in rt.devices:
        await program.bump(device, (1,), None, aiocl.InOut(x))
    start = time.perf_counter()
    for turn in range(turns):
        program.bump(rt.devices[turn % 2], (1,), None, aiocl.InOut(x))
    await rt.finish()
    return (time.perf_counter() - start) / turns


async def apart(program: aiocl.Program, rt: aiocl.Runtime) -> float:
    """Seconds for one launch, where the devices share no data."""
    pairs = [(device, rt.zeros(1, "float32")) for device in rt.devices]
    start = time.perf_counter()
    for device, x in pairs * 1000:
        program.bump(device, (1,), None, x)
    await rt.finish()
    return (time.perf_counter() - start) / 2000


async def modes(report: Report) -> None:
    devices = siblings()
    async with (
        aiocl.Runtime(devices) as separate,
        aiocl.Runtime(devices, shared_context=True) as shared,
    ):
        runtimes = {"separate": separate, "shared": shared}
        programs = {mode: await rt.build(SOURCE) for mode, rt in runtimes.items()}
        for name, work in {
            "move 4 KiB and launch": functools.partial(bounce, nbytes=4 << 10, turns=200),
            "move 64 MiB and launch": functools.partial(bounce, nbytes=64 << 20, turns=4),
            "independent launches": apart,
        }.items():
            t = await race(
                {mode: functools.partial(work, programs[mode], rt) for mode, rt in runtimes.items()}
            )
            detail = f"{t['shared'] * 1e6:,.0f} us and {t['separate'] * 1e6:,.0f} us"
            name += ", time in a shared context / separate"
            report(Row(name, t["shared"] / t["separate"], detail=detail))


class Legs:
    """The two halves of a move through the host, each alone in raw pyopencl."""

    def __init__(self, gpu: cl.Device, cpu: cl.Device, nbytes: int) -> None:
        self.sides = {"GPU": Raw(gpu), "CPU": Raw(cpu)}
        self.buffers = {side: raw.buffer(nbytes) for side, raw in self.sides.items()}
        raw = self.sides["GPU"]
        self.pinned = cl.Buffer(raw.context, cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        self.host, _ = cl.enqueue_map_buffer(raw.queue, self.pinned, flags, 0, nbytes, "uint8")

    async def read(self, side: str) -> None:
        cl.enqueue_copy(self.sides[side].queue, self.host, self.buffers[side])

    async def write(self, side: str) -> None:
        cl.enqueue_copy(self.sides[side].queue, self.buffers[side], self.host).wait()


async def crossing(report: Report, gpu: cl.Device, cpu: cl.Device, nbytes: int = 1 << 30) -> None:
    legs = Legs(gpu, cpu, nbytes)
    async with aiocl.Runtime([gpu, cpu]) as rt:
        devices = dict(zip(("GPU", "CPU"), rt.devices, strict=True))
        x = rt.empty(nbytes // 4, "float32")

        async def move(source: str, target: str) -> float:
            await devices[source].fill(x, 1.0)
            start = time.perf_counter()
            await devices[target].prefetch(x)
            return time.perf_counter() - start

        for source, target in (("GPU", "CPU"), ("CPU", "GPU")):
            contestants = {
                "move": functools.partial(move, source, target),
                "out": functools.partial(legs.read, source),
                "in": functools.partial(legs.write, target),
            }
            t = await race(contestants, rounds=5)
            ms = {key: f"{seconds * 1e3:.0f} ms" for key, seconds in t.items()}
            detail = f"{ms['move']}; through pinned memory, {ms['out']} out and {ms['in']} in"
            name = f"move {nbytes / 2**30:g} GiB from {source} to {target}, time / its slower leg"
            report(Row(name, t["move"] / max(t["out"], t["in"]), "x", "<= 1.3", detail))


async def run(report: Report) -> None:
    cpu = whole_cpu()
    if cpu is None or cpu.max_compute_units < 2:
        print("contexts: these figures need a CPU device with two cores")
        return
    await modes(report)
    if is_gpu(gpu := main_device()):
        await crossing(report, gpu, cpu)
