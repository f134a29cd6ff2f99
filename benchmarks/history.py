"""What a command costs after every feature has been used on other buffers, and before."""

from __future__ import annotations

import warnings

import numpy as np

import aiocl
from benchmarks.harness import SOURCE, Contestant, Report, Row, main_device, race

GROUP = (64,)
COUNT = 3000


async def use_every_feature(rt: aiocl.Runtime, program: aiocl.Program) -> list[aiocl.Buffer]:
    """Returns buffers to keep alive, one of which is still evicted."""
    device, (x, y, evicted) = rt.devices[0], (rt.zeros(64, "float32") for _ in range(3))

    async def job(device: aiocl.Device, item: np.ndarray) -> np.ndarray:
        buffer = rt.array(item)
        program.bump(device, GROUP, GROUP, buffer)
        return await buffer.read()

    with rt.trace():
        await program.bump(device, GROUP, GROUP, x)
    with rt.record() as recording:
        program.bump(device, GROUP, GROUP, x)
    await recording.replay(10)
    async with rt.scope(priority=5):
        program.saxpy(rt.devices[1], GROUP, GROUP, 2.0, x, y)
    await rt.map(job, [np.ones(64, "float32")] * 10)
    await device.call(lambda queue, array: array.fill(1), x)
    await x.read(out=np.empty(64, "float32"))
    await (await rt.reduction("float32", "0", "a + b"))(device, x)
    await program.bump(device, GROUP, GROUP, evicted)
    with warnings.catch_warnings(action="ignore", category=aiocl.PerformanceWarning):
        await evicted.evict()
    await program.bump.split(x=aiocl.Rows())(rt.devices, GROUP, (8,), x)
    await program.bump(rt.auto, GROUP, GROUP, y)
    return [x, y, evicted]


def contestants_in(rt: aiocl.Runtime, program: aiocl.Program) -> dict[str, Contestant]:
    device, x, y = rt.devices[0], rt.zeros(64, "float32"), rt.zeros(64, "float32")
    with rt.record() as recording:
        program.saxpy(device, GROUP, GROUP, 2.0, x, y)

    async def launches() -> None:
        for _ in range(COUNT):
            program.saxpy(device, GROUP, GROUP, 2.0, x, y)
        await rt.finish()

    async def replay() -> None:
        await recording.replay(COUNT)

    return {"a launch": launches, "a replayed launch": replay}


async def run(report: Report) -> None:
    twice = [main_device()] * 2
    async with aiocl.Runtime(twice) as fresh, aiocl.Runtime(twice) as used:
        program = await used.build(SOURCE)
        kept = await use_every_feature(used, program)
        before = contestants_in(fresh, await fresh.build(SOURCE))
        for name, after in contestants_in(used, program).items():
            times = await race({"used": after, "fresh": before[name]}, 21)
            detail = ", ".join(f"{who} {t / COUNT * 1e6:.1f} µs" for who, t in times.items())
            title = f"{name} after every feature ÷ in a fresh runtime"
            report(Row(title, times["used"] / times["fresh"], "x", "<= 1.15", detail))
        assert not kept[-1].locations
