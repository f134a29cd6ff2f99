"""What `aiocl check` tries on a device: one small case of each thing in which drivers differ.

A trial returns whether its result is right, or else a remark, which counts as a pass.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable

import numpy as np

import aiocl

SOURCE = """
kernel void probe(global const int *x, global int *y) {
    size_t i = get_global_id(0);
    y[i] = 3 * x[i] + 1;
}
"""
_LOCAL = """
kernel void turn(global int *x, local int *given) {
    local int own[16];
    size_t i = get_global_id(0), me = get_local_id(0), other = get_local_size(0) - 1 - me;
    own[me] = given[me] = x[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[i] = own[other] + given[other];
}
"""
_IMAGE = """
kernel void twice(read_only image2d_t from, write_only image2d_t to) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(to, at, 2 * read_imagef(from, at));
}
"""
_SPIN = """
kernel void spin(global float *x, int n) {
    float v = x[0];
    for (int i = 0; i < n; i++) v = v * 0.999f + 0.5f;
    x[0] = v;
}
"""
_HOST = np.arange(1024, dtype="int32")


async def _kernel(rt: aiocl.Runtime, device: aiocl.Device) -> bool:
    y = rt.zeros_like(_HOST)
    (await rt.build(SOURCE)).probe(device, y.shape, None, rt.array(_HOST), y)
    return np.array_equal(await y.read(), 3 * _HOST + 1)


async def _fill(rt: aiocl.Runtime, device: aiocl.Device) -> bool:
    """Of a size that is read through the copy threads."""
    x = rt.empty(1 << 20, "int32")
    device.fill(x, 7)
    device.fill(x[3:-2], 9)
    return np.array_equal(await x.read(), np.repeat([7, 9, 7], [3, len(x) - 5, 2]))


async def _view(rt: aiocl.Runtime, device: aiocl.Device) -> bool:
    probe, x, expected = (await rt.build(SOURCE)).probe, rt.array(_HOST), _HOST.copy()
    for start in 256, 701:  # One is aligned.
        probe(device, (64,), None, x[:64], x[start : start + 64])
        expected[start : start + 64] = 3 * _HOST[:64] + 1
    return np.array_equal(await x.read(), expected)


async def _local_memory(rt: aiocl.Runtime, device: aiocl.Device) -> bool:
    turn, x = (await rt.build(_LOCAL)).turn, rt.array(_HOST)
    group = 16 if turn.work_group_size(device) >= 16 else 1
    turn(device, (512,), (group,), x[512:], aiocl.LocalMemory(4 * group))
    return np.array_equal(await x[512:].read(), 2 * _HOST[512:].reshape(-1, group)[:, ::-1].ravel())


async def _image(rt: aiocl.Runtime, device: aiocl.Device) -> bool | str:
    if not device.cl.image_support:
        return "it has none"
    pixels = _HOST.reshape(8, 32, 4).astype("float32")
    result = rt.empty_image(pixels.shape, pixels.dtype, channels=4)
    (await rt.build(_IMAGE)).twice(device, (32, 8), None, rt.image(pixels, channels=4), result)
    return np.array_equal(await result.read(), 2 * pixels)


async def _clock(rt: aiocl.Runtime, device: aiocl.Device) -> bool | str:
    """A launch's own time must be most of what the host sees, in one of a few attempts."""
    spin, x, n = (await rt.build(_SPIN)).spin, rt.zeros(1, "float32"), 1 << 16
    for _ in range(12):
        start = time.perf_counter_ns()
        await (op := spin(device, (1,), (1,), x, n))
        elapsed = time.perf_counter_ns() - start
        if op.profile is None:
            return "it records no times"
        if elapsed < 20e6:
            n = min(4 * n, 1 << 30)
        elif 0.5 < (op.profile.end - op.profile.start) / elapsed < 1.25:
            return device._state.tick == 1 or f"{device._state.tick:.3g} ns a tick"
    return False


TRIALS: dict[str, Callable[[aiocl.Runtime, aiocl.Device], Awaitable[bool | str]]] = {
    "kernel": _kernel,
    "fill": _fill,
    "view": _view,
    "local memory": _local_memory,
    "image": _image,
    "clock": _clock,
}
