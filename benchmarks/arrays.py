"""Array expressions and a library's FFT among them, beside pyopencl.array and, on NVIDIA, CuPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl import array as cl_array
from pyopencl import tools

import aiocl
from benchmarks.everyday import Everyday, repeated
from benchmarks.harness import SOURCE, Report, main_device
from benchmarks.latency import median_of
from benchmarks.programs import MORE
from benchmarks.rivals import cupy_for

SIDE = 8192  # Of 256 MiB of floats.

# Each takes two square arrays, of any library.
LARGE: dict[str, Callable[[Any, Any], object]] = {
    "a * x + y": lambda x, y: 2.0 * x + y,
    "a broadcast row": lambda x, y: x + y[0],
    "astype": lambda x, y: x.astype("int16"),
    "sum of each column": lambda x, y: x.sum(axis=0),
    "sum of each row": lambda x, y: x.sum(axis=1),
    "a copy of a transpose": lambda x, y: x.T.copy(),
    "a copy of a crop": lambda x, y: x[100:-100, 100:-100].copy(),
}


class Arrays(Everyday):
    @functools.cached_property
    def pool(self) -> tools.MemoryPool:
        return tools.MemoryPool(tools.ImmediateAllocator(self.raw.queue))

    async def small(self, count: int = 1000) -> None:
        rt, queue, cupy = self.rt, self.raw.queue, cupy_for(self.device.cl)

        def axpy(x: Any, y: Any) -> Callable[[], object]:
            return lambda: 2.0 * x + y

        host = np.ones(1024, "float32")
        theirs = axpy(cl_array.to_device(queue, host), cl_array.to_device(queue, host))
        pooled = axpy(*(cl_array.to_device(queue, host, self.pool) for _ in range(2)))
        ways = {
            "aiocl": repeated(axpy(rt.array(host), rt.array(host)), count, rt.finish),
            "pyopencl.array, pooled": repeated(pooled, count, queue.finish),
            "pyopencl.array": repeated(theirs, count, queue.finish),
        }
        if cupy is not None:
            ways["CuPy"] = repeated(axpy(cupy.array(host), cupy.array(host)), count, cupy.finish)
        await self.against(
            "a * x + y on 4 KiB",
            ways,
            count,
            {"pyopencl.array, pooled": 0.6, "pyopencl.array": 0.6, "CuPy": 1.5},
        )

    async def large(self) -> None:
        """On a CPU, the rival is NumPy."""
        rt, cupy, host = self.rt, cupy_for(self.device.cl), np.ones((SIDE, SIDE), "float32")
        rival, count = ("NumPy", 1) if cupy is None else ("CuPy", 20)
        ours = rt.array(host), rt.array(host)
        theirs = (host, host.copy()) if cupy is None else (cupy.array(host), cupy.array(host))
        for name, work in LARGE.items():
            ways = {
                "aiocl": repeated(lambda work=work: work(*ours), count, rt.finish),
                rival: repeated(
                    lambda work=work: work(*theirs), count, cupy.finish if cupy else lambda: None
                ),
            }
            goal = 1.3 if "copy" in name else 1.2
            await self.against(f"{name}, on 256 MiB", ways, count, {"CuPy": goal})

    async def calls(self, count: int = 300) -> None:
        def add(queue: cl.CommandQueue, x: Any, y: Any) -> None:
            y += x

        queue, x, y = self.raw.queue, *(self.rt.zeros(1024, "float32") for _ in range(2))
        u, v = (cl_array.zeros(queue, 1024, "float32") for _ in range(2))

        async def theirs() -> None:
            add(queue, u, v)
            queue.finish()

        ways = {
            "aiocl": median_of(lambda: self.device.call(add, aiocl.In(x), y), count),
            "its code and a finish()": median_of(theirs, count),
        }
        await self.against(
            "an awaited device.call on 4 KiB", ways, 1, {"its code and a finish()": 3}
        )

    async def deconvolution(self, rounds: int = 100) -> None:
        from examples.deconvolution import Fourier, iteration, transfer_of

        rt, queue, fourier = self.rt, self.raw.queue, Fourier()
        planes = np.random.default_rng(0).random((1, 64, 64), "float32") + 1
        hosts = planes, transfer_of(planes.shape, 1.5)[None], planes
        improve = iteration(self.device, *map(rt.array, hosts))
        with rt.record() as step:
            improve()
        observed, transfer, estimate = (
            cl_array.to_device(queue, host, self.pool) for host in hosts
        )

        def blurred(planes: Any) -> Any:
            spectrum = planes.astype(np.complex64)
            fourier(queue, spectrum)
            spectrum *= transfer
            fourier(queue, spectrum, inverse=True)
            return spectrum.real

        def theirs() -> None:
            nonlocal estimate
            estimate *= blurred(observed / blurred(estimate))

        baseline = repeated(theirs, rounds, queue.finish)
        for name, ours, goal in [
            ("deconvolution at 64 × 64", repeated(improve, rounds, rt.finish), 1.2),
            ("the same, recorded", lambda: step.replay(rounds), 1.0),
        ]:
            await self.against(
                name, {"aiocl": ours, "pyopencl": baseline}, rounds, {"pyopencl": goal}
            )


async def run(report: Report) -> None:
    async with aiocl.Runtime([main_device()]) as rt:
        bench = Arrays(rt, await rt.build(SOURCE + MORE), report)
        await bench.small()
        await bench.calls()
        if all(map(find_spec, ("reikna", "scipy", "PIL"))):
            await bench.deconvolution()
        else:
            print("arrays: deconvolution needs reikna, SciPy and Pillow")
        await bench.large()
