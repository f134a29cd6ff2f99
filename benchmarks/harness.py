"""What every benchmark shares: interleaved timing, a calibrated kernel, and result rows.

A benchmark module has a function `run(report)`, async or not. `python -m benchmarks` runs
each in a process of its own, and collects the rows that it passes to `report`.
"""

from __future__ import annotations

import gc
import statistics
import time
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import numpy as np
import pyopencl as cl

import aiocl

warnings.filterwarnings("ignore", category=cl.CompilerWarning)  # NVIDIA remarks on every kernel.

SOURCE = """
kernel void empty(global float *x) {}
kernel void saxpy(float a, global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
}
kernel void bump(global float *x) { x[get_global_id(0)] += 1.0f; }
kernel void spin(global float *x, int n) {
    float v = x[get_global_id(0)];
    for (int i = 0; i < n; i++) v = v * 0.999f + 0.5f;
    x[get_global_id(0)] = v;
}
"""


@dataclass
class Row:
    """One figure. `target` is as in "<= 1.5", and `detail` gives the raw numbers."""

    name: str
    value: float
    unit: str = "x"
    target: str = ""
    detail: str = ""


Report = Callable[[Row], None]
Contestant = Callable[[], Awaitable[object]]


async def race(contestants: dict[str, Contestant], rounds: int = 9) -> dict[str, float]:
    """Median seconds for each contestant, taking turns, after one round of warming up.

    A contestant may return its own measurement, as a float, instead of being timed.
    """
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, contestant in contestants.items():
            gc.collect()
            start = time.perf_counter()
            own = await contestant()
            times[name].append(own if isinstance(own, float) else time.perf_counter() - start)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def main_device() -> cl.Device:
    """The GPU if there is one. `AIOCL_DEVICES` picks another."""
    return aiocl.find_devices()[0]


def whole_cpu() -> cl.Device | None:
    try:
        return aiocl.find_devices("cpu")[0]
    except aiocl.NoDeviceError:
        return None


def is_gpu(device: cl.Device) -> bool:
    return not device.type & cl.device_type.CPU


class Raw:
    """The baseline: plain pyopencl in a context of its own, with typed scalar arguments."""

    def __init__(self, device: cl.Device) -> None:
        self.device = device
        self.context = cl.Context([device])
        self.queue = self.new_queue()
        program = cl.Program(self.context, SOURCE).build()
        self.empty = cl.Kernel(program, "empty")
        self.bump = cl.Kernel(program, "bump")
        self.saxpy = cl.Kernel(program, "saxpy")
        self.saxpy.set_scalar_arg_dtypes([np.float32, None, None])
        self.spin = cl.Kernel(program, "spin")
        self.spin.set_scalar_arg_dtypes([None, np.int32])

    def new_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.context, self.device)

    def buffer(self, nbytes: int) -> cl.Buffer:
        buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
        cl.enqueue_fill_buffer(self.queue, buffer, np.float32(0), 0, nbytes).wait()
        return buffer

    def copy_of(self, host: np.ndarray) -> cl.Buffer:
        return cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host)

    def spins_for(self, seconds: float) -> int:
        """The argument that makes one work-item of `spin` take this long."""
        x, n, best = self.buffer(4), 2_000_000, float("inf")
        for _ in range(8):
            start = time.perf_counter()
            self.spin(self.queue, (1,), None, x, n).wait()
            best = min(best, time.perf_counter() - start)
        return int(n * seconds / best)
