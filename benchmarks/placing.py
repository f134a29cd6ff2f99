"""How well `rt.auto`, split launches and priorities use the devices."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import numpy as np
import pyopencl as cl

import aiocl
from benchmarks.harness import SOURCE, Raw, Report, Row, is_gpu, main_device, race, whole_cpu
from examples import cholesky, heat

TILES, TILE = 10, 512
ITEMS = 1 << 14  # Of the compute-bound kernel, on CPUs.

BANDS = """
kernel void relax(global const float *old, global float *next, int above, int fixed_row) {
    size_t x = get_global_id(0), y = get_global_id(1), width = get_global_size(0);
    size_t i = (y + above) * width + x;
    bool fixed = x == 0 || x == width - 1 || y == fixed_row;
    next[y * width + x] =
        fixed ? old[i] : 0.25f * (old[i - 1] + old[i + 1] + old[i - width] + old[i + width]);
}
"""


def parts_of(cpu: cl.Device, *cores: int) -> list[cl.Device]:
    by_counts = cl.device_partition_property
    return cpu.create_sub_devices([by_counts.BY_COUNTS, *cores, by_counts.BY_COUNTS_LIST_END])


def in_ms(t: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {seconds * 1e3:,.{0 if seconds >= 0.1 else 3}f} ms" for name, seconds in t.items()
    )


async def factorise(report: Report, pair: list[cl.Device], label: str) -> None:
    gpu = is_gpu(pair[0])
    n = 2 * TILE if gpu else TILE
    matrix, moves = cholesky.positive_definite(TILES * n), {"auto": [], "cyclic": [], "one": []}
    async with aiocl.Runtime(pair) as rt:

        async def factor(name: str, device_of: Callable[[int], Any] | None) -> float:
            a, before = cholesky.tiles_of(rt, matrix, n), rt.stats().migrations
            start = time.perf_counter()
            await cholesky.factorise(rt, a, device_of)
            await rt.finish()
            moves[name].append(rt.stats().migrations - before)
            return time.perf_counter() - start

        ways = {"auto": None, "one": lambda i: rt.devices[0], "cyclic": lambda i: rt.devices[i % 2]}
        if gpu:
            del ways["cyclic"]
        t = await race({name: functools.partial(factor, name, on) for name, on in ways.items()}, 3)
    if gpu:
        name = "Cholesky with rt.auto, GPU + CPU / the GPU alone"
        report(Row(name, t["auto"] / t["one"], "x", "<= 1.1", in_ms(t)))
        return
    name = f"Cholesky with rt.auto, speed on {label} / on one"
    report(Row(name, t["one"] / t["auto"], "x", ">= 1.6", in_ms(t)))
    auto, cyclic = np.median(moves["auto"][1:]), moves["cyclic"][-1]
    detail = f"{auto:.0f} and {cyclic} tiles"
    report(Row("its migrations / row-cyclic placement's", auto / cyclic, "x", "<= 1.5", detail))


async def split(report: Report, pair: list[cl.Device], label: str) -> None:
    gpu = is_gpu(pair[0])
    items = ITEMS << 8 if gpu else ITEMS
    async with aiocl.Runtime(pair) as rt:
        kernel = (await rt.build(SOURCE)).spin
        in_bands = kernel.split(x=aiocl.Rows())

        def steps(launch: Callable[..., aiocl.Op[None]], on: object) -> Callable[[], Any]:
            x = rt.zeros(items, "float32")

            async def run() -> None:
                for _ in range(10):
                    await launch(on, (items,), (64,), x, 20_000 if gpu else 1000)

            return run

        ways = {"both": steps(in_bands, rt.devices), "first": steps(kernel, rt.devices[0])}
        if not gpu:
            ways["second"] = steps(kernel, rt.devices[1])
        t = await race(ways, rounds=5)
    if gpu:
        name = "a split launch, GPU + CPU / the GPU alone"
        report(Row(name, t["both"] / t["first"], "x", "<= 1.1", in_ms(t)))
    else:
        share = 1 / t["both"] / (1 / t["first"] + 1 / t["second"])
        name = f"a split launch on {label}, speed / the sum of each alone"
        report(Row(name, share, "x", ">= 0.85", in_ms(t)))


async def stencil(report: Report, pair: list[cl.Device]) -> None:
    """The split launch is free to leave a device out. The bands by hand must exchange halos."""
    size, steps, gpu = 4096, 200 if is_gpu(pair[0]) else 10, is_gpu(pair[0])
    half, used = size // 2, []
    async with aiocl.Runtime(pair, shared_context=True) as rt:
        whole, halves = (await rt.build(heat.SOURCE)).relax, (await rt.build(BANDS)).relax
        in_bands = whole.split(old=aiocl.Rows(halo=1), next=aiocl.Rows())
        a, b = rt.devices

        def by_hand(old: aiocl.Buffer, new: aiocl.Buffer) -> None:
            halves(a, (size, half), (256, 1), old[: half + 1], aiocl.Out(new[:half]), 0, 0)
            halves(b, (size, half), (256, 1), old[half - 1 :], aiocl.Out(new[half:]), 1, half - 1)

        def timed(step: Callable[[aiocl.Buffer, aiocl.Buffer], object]) -> Callable[[], Any]:
            buffers = [rt.zeros((size, size), "float32") for _ in range(2)]

            async def run() -> float:
                start = time.perf_counter()
                for _ in range(steps):
                    step(*buffers)
                    buffers.reverse()
                await rt.finish()
                return (time.perf_counter() - start) / steps

            return run

        def split_step(old: aiocl.Buffer, new: aiocl.Buffer) -> None:
            used[:] = [in_bands(rt.devices, (size, size), (256, 1), old, aiocl.Out(new)).device]

        t = await race(
            {
                "split": timed(split_step),
                "by hand": timed(by_hand),
                "unsplit": timed(lambda o, n: whole(a, (size, size), (256, 1), o, aiocl.Out(n))),
            },
            rounds=5,
        )
    where = "one GPU listed twice" if gpu else "two CPU devices"
    detail = f"{in_ms(t)}; it settled on {'both' if used[0] is None else 'one'}"
    target = "<= 300" if gpu else ""
    report(Row(f"a split stencil step on {where}", t["split"] * 1e6, "us", target, detail))
    report(Row("the same in two bands by hand", t["by hand"] * 1e6, "us", target))


async def overhead(report: Report, pair: list[cl.Device], where: str) -> None:
    """Each has a runtime of its own, since `rt.auto` may make a runtime time all its launches."""
    count = 2000
    async with aiocl.Runtime(pair) as plain, aiocl.Runtime(pair) as choosing:

        async def launches(rt: aiocl.Runtime, on: Any, buffers: int) -> Callable[[], Any]:
            kernel = (await rt.build(SOURCE)).saxpy
            x, *ys = [rt.zeros(256, "float32") for _ in range(buffers + 1)]

            async def run() -> None:
                for index in range(count):
                    kernel(on, (256,), None, 2.0, x, ys[index % buffers])
                await rt.finish()

            return run

        for label, buffers in (("one buffer", 1), ("16 buffers", 16)):
            auto = await launches(choosing, choosing.auto, buffers)
            t = await race(
                {"auto": auto, "named": await launches(plain, plain.devices[0], buffers)}
            )
            detail = f"{t['auto'] / count * 1e6:.1f} us and {t['named'] / count * 1e6:.1f} us"
            name = f"a launch with rt.auto / named, {where}, {label}"
            report(Row(name, t["auto"] / t["named"], "x", "<= 1.5", detail))


async def urgent(report: Report, hardware: cl.Device) -> None:
    spins, latencies = Raw(hardware).spins_for(0.002), []
    async with aiocl.Runtime([hardware]) as rt:
        device, program = rt.devices[0], await rt.build(SOURCE)
        scratch = [rt.zeros(1, "float32") for _ in range(50)]

        async def request() -> float:
            start = time.perf_counter()
            async with rt.scope(priority=1):
                x = rt.array(np.zeros(1024, "float32"))
                program.bump(device, x.shape, None, x)
                await x.read()
            return time.perf_counter() - start

        await request()
        await program.spin(device, (1,), None, scratch[0], spins)
        for index in range(5000):
            last = program.spin(device, (1,), None, scratch[index % 50], spins)
        while not last.done():
            latencies.append(await request())
            await anyio.sleep(0.01)
    median, p99 = np.percentile(latencies, [50, 99]) * 1e3
    detail = f"median {median:.1f} ms, of {len(latencies)}"
    report(Row("p99 of urgent requests beside 10 s of 2 ms kernels", p99, "ms", "<= 20", detail))


def pairs_of(cpu: cl.Device) -> Sequence[list[cl.Device] | None]:
    """Equal devices, and devices of 1:3. A large machine keeps half its cores for the host."""
    cores = cpu.max_compute_units
    each, eighth = max(cores // 4, 1), max(cores // 8, 1)
    return parts_of(cpu, each, each), parts_of(cpu, eighth, 3 * eighth) if cores >= 4 else None


async def run(report: Report) -> None:
    cpu, first = whole_cpu(), main_device()
    if cpu is None or cpu.max_compute_units < 2:
        print("placing: these figures need a CPU device with two cores")
        return
    equal, unequal = pairs_of(cpu)
    assert equal is not None
    await factorise(report, equal, "two equal devices")
    await split(report, equal, "1:1")
    if unequal is not None:
        await split(report, unequal, "1:3")
    if is_gpu(first):
        mixed = [first, next(device for device in aiocl.find_devices() if not is_gpu(device))]
        await factorise(report, mixed, "")
        await split(report, mixed, "")
        await overhead(report, mixed, "GPU + CPU")
    await stencil(report, [first, first] if is_gpu(first) else equal)
    await overhead(report, equal, "two CPU devices")
    await urgent(report, first if is_gpu(first) else equal[-1])
