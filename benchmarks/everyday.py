"""Replays, reductions and blocking waits, beside pyopencl and, on NVIDIA, CuPy."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from pyopencl import array as cl_array
from pyopencl.elementwise import ElementwiseKernel

import aiocl
from benchmarks.harness import SOURCE, Contestant, Report, Row, main_device, race
from benchmarks.latency import median_of
from benchmarks.programs import GROUP, MORE, ONE, Bench, conjugate_gradients
from benchmarks.rivals import cupy_for

LARGE = 1 << 26  # Floats in 256 MiB.
AXPY = "float a, const float *x, float *y", "y[i] += a * x[i]"


def repeated(call: Callable[[], object], count: int, wait: Callable[[], object]) -> Contestant:
    async def contestant() -> None:
        for _ in range(count):
            call()
        if (waiting := wait()) is not None:
            await waiting

    return contestant


class Everyday(Bench):
    async def against(
        self, name: str, ways: dict[str, Contestant], count: int, goals: dict[str, float]
    ) -> None:
        """The first way is aiocl's. `goals` are for a GPU."""
        times = await race(ways)
        (_, ours), *others = times.items()
        for other, theirs in others:
            target = f"<= {goals[other]}" if self.gpu and other in goals else ""
            detail = f"{ours / count * 1e6:,.1f} µs and {theirs / count * 1e6:,.1f} µs"
            self.report(Row(f"{name} / {other}", ours / theirs, "x", target, detail))

    async def replayed_launches(self, steps: int, count: int = 6000) -> None:
        rt, raw, cupy = self.rt, self.raw, cupy_for(self.device.cl)
        x, y = rt.zeros(64, "float32"), rt.zeros(64, "float32")
        raw_x, raw_y, size = raw.buffer(256), raw.buffer(256), (64,)
        with rt.record() as step:
            for index in range(steps):
                self.program.saxpy(self.device, size, GROUP, index, x, y)

        async def theirs() -> None:
            for _ in range(count):
                raw.saxpy(raw.queue, size, GROUP, 2.0, raw_x, raw_y)
            raw.queue.finish()

        ways = {"aiocl": lambda: step.replay(count // steps), "pyopencl": theirs}
        if cupy is not None and steps == 1:
            ways |= {"CuPy": lambda: cupy.launches(count), "a CUDA graph": cupy.graph_of(count)}
        await self.against(f"a replayed launch, {steps:,} recorded", ways, count, {"pyopencl": 0.8})

    async def replayed_solver(self, turns: int = 300) -> None:
        raw = self.raw
        two_turns = conjugate_gradients(self.program, self.device, self.rt.array, 2)
        with self.rt.record() as step:
            two_turns()
        ways = {
            "aiocl": lambda: step.replay(turns // 2),
            "pyopencl": repeated(
                conjugate_gradients(raw, raw.queue, raw.copy_of, turns), 1, raw.queue.finish
            ),
            "pyopencl.array": repeated(self._turn_with_arrays(), turns, raw.queue.finish),
        }
        goals = {"pyopencl": 0.8, "pyopencl.array": 0.33}
        await self.against("replayed conjugate gradients", ways, turns, goals)

    def _turn_with_arrays(self, n: int = 4096) -> Callable[[], None]:
        """Its scalars stay on the device too."""
        raw = self.raw
        x, r, p, q = (cl_array.to_device(raw.queue, np.ones(n, "float32")) for _ in range(4))
        rr, tiny = cl_array.dot(r, r), np.float32(1e-30)

        def turn() -> None:
            nonlocal x, r, p, rr
            raw.laplace(raw.queue, (n,), GROUP, p.data, q.data, n)
            step = rr / (cl_array.dot(p, q) + tiny)
            x += p * step
            r -= q * step
            new = cl_array.dot(r, r)
            p, rr = r + p * (new / (rr + tiny)), new

        return turn

    async def large_arrays(self, count: int) -> None:
        rt, device, queue, cupy = self.rt, self.device, self.raw.queue, cupy_for(self.device.cl)
        total, axpy = await rt.reduction("float32", "0", "a + b"), await rt.elementwise(*AXPY)
        x, y, out = rt.zeros(LARGE, "float32"), rt.zeros(LARGE, "float32"), rt.empty(1, "float32")
        u, v = (cl_array.zeros(queue, LARGE, "float32") for _ in range(2))
        their_axpy = ElementwiseKernel(self.raw.context, *AXPY)
        for name, ours, theirs in [
            ("sum", lambda: total(device, x, out=out), lambda: cl_array.sum(u)),
            ("axpy", lambda: axpy(device, 2.0, x, y), lambda: their_axpy(2.0, u, v)),
        ]:
            ways = {
                "aiocl": repeated(ours, count, rt.finish),
                "pyopencl.array": repeated(theirs, count, queue.finish),
            }
            if cupy is not None:
                ways["CuPy"] = repeated(cupy.over(LARGE)[name], count, cupy.finish)
            await self.against(f"{name} over 256 MiB, {count} in a row", ways, count, {"CuPy": 1.2})

    async def blocking(self, count: int = 1000) -> None:
        raw, raw_x = self.raw, self.raw.buffer(4)
        with aiocl.Runtime([self.device.cl]) as rt:
            device, empty, x = (
                rt.devices[0],
                rt.wait(rt.build(SOURCE)).empty,
                rt.zeros(1, "float32"),
            )

            async def ours() -> None:
                rt.wait(empty(device, ONE, ONE, x))

            async def theirs() -> None:
                raw.empty(raw.queue, ONE, ONE, raw_x).wait()

            ways = {"aiocl": median_of(ours, count), "blocking wait()": median_of(theirs, count)}
            await self.against("rt.wait of an empty kernel", ways, 1, {"blocking wait()": 2})


async def run(report: Report) -> None:
    async with aiocl.Runtime([main_device()]) as rt:
        bench = Everyday(rt, await rt.build(SOURCE + MORE), report)
        await bench.replayed_launches(1)
        await bench.replayed_launches(1000)
        await bench.replayed_solver()
        for count in (200, 20, 1) if bench.gpu else (3,):
            await bench.large_arrays(count)
        await bench.blocking()
