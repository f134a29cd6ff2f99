"""The same work in CuPy, where that is installed and the device is NVIDIA's."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyopencl as cl

_SOURCE = """
extern "C" __global__ void empty(float *x) {}
extern "C" __global__ void saxpy(float a, const float *x, float *y) {
    y[threadIdx.x] += a * x[threadIdx.x];
}
extern "C" __global__ void bump(float *x) { x[blockIdx.x * blockDim.x + threadIdx.x] += 1.0f; }
"""


class Cupy:
    def __init__(self) -> None:
        import cupy

        self._cupy = cupy
        module = cupy.RawModule(code=_SOURCE)
        self._empty, self._saxpy, self._bump = map(module.get_function, ("empty", "saxpy", "bump"))
        self._x, self._y = cupy.zeros(1, "float32"), cupy.zeros(1, "float32")
        self._stream = cupy.cuda.get_current_stream()
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]
        self._buffers: list[Any] = []

    async def round_trip(self) -> None:
        self._empty((1,), (1,), (self._x,))
        self._stream.synchronize()

    async def launches(self, count: int) -> None:
        for i in range(count):
            self._saxpy((1,), (1,), (np.float32(i * 0.5), self._x, self._y))
        self._stream.synchronize()

    def graph_of(self, count: int) -> Callable[[], Awaitable[None]]:
        """The same number of launches, as CUDA graphs of a hundred."""
        with self._streams[0] as stream:
            stream.begin_capture()
            for _ in range(100):
                self._saxpy((1,), (1,), (np.float32(2), self._x, self._y))
            graph = stream.end_capture()

        async def launches() -> None:
            for _ in range(count // 100):
                graph.launch(stream)
            stream.synchronize()

        return launches

    def over(self, size: int) -> dict[str, Callable[[], object]]:
        x, y = (self._cupy.zeros(size, "float32") for _ in range(2))
        axpy = self._cupy.ElementwiseKernel("float32 a, float32 x", "float32 y", "y += a * x")
        return {"sum": x.sum, "axpy": lambda: axpy(2.0, x, y)}

    def array(self, host: np.ndarray) -> Any:
        return self._cupy.asarray(host)

    def finish(self) -> None:
        self._stream.synchronize()

    def pinned(self, shape: tuple[int, ...]) -> np.ndarray:
        import cupyx

        return cupyx.empty_pinned(shape, "float32")

    async def stream(self, sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> None:
        size = sources[0].size
        self._buffers = self._buffers or [self._cupy.empty(size, "float32") for _ in self._streams]
        for i, (source, target) in enumerate(zip(sources, targets, strict=True)):
            stream, buffer = self._streams[i % 4], self._buffers[i % 4]
            with stream:
                buffer.set(source, stream=stream)
                self._bump((size // 256,), (256,), (buffer,))
                buffer.get(stream=stream, out=target, blocking=False)
        for stream in self._streams:
            stream.synchronize()


def cupy_for(device: cl.Device) -> Cupy | None:
    return Cupy() if "NVIDIA" in device.platform.name and find_spec("cupy") else None
