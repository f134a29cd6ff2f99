"""Who gets which rows. The launches are real, and their reported times are pretended."""

import numpy as np
import pytest

import aiocl
from aiocl import Rows
from aiocl._commands import staging
from tests.support import (
    imitate_gpu,
    pretend_bandwidth,
    pretend_times,
    pretend_widths,
    spans_of,
    two_devices,
)

pytestmark = pytest.mark.anyio

SOURCE = """
kernel void step(global const int *src, global int *dst) {
    size_t i = get_global_id(0);
    dst[i] = src[i ? i - 1 : 0] + src[i < N - 1 ? i + 1 : i] + 1;
}
kernel void bump(global int *x) { x[get_global_id(0)]++; }
"""
N = 1024


class Stencil:
    def __init__(self, rt, program, folder):
        self.rt, self.program, self.folder = rt, program, folder
        self.kernel = program["step"].split(src=Rows(halo=1), dst=Rows())
        self.buffers = [rt.zeros(N, "int32"), rt.zeros(N, "int32")]

    def launch(self):
        self.buffers.reverse()
        return self.kernel(self.rt.devices, (N,), (4,), *self.buffers)

    async def run(self, steps):
        """Returns the bytes that were moved."""
        before = self.rt.stats().migrated_bytes
        for _ in range(steps):
            await self.launch()
        return self.rt.stats().migrated_bytes - before

    async def rows(self):
        """What each device gets of one more step."""
        with self.rt.trace() as trace:
            await self.launch()
        rows = [0] * len(self.rt.devices)
        for span in spans_of(trace, self.folder, "step"):
            first, end = map(int, span.get("band", f"0:{N}").split(":"))
            rows[span["on"]] += end - first
        return rows


async def stencil_on(rt, folder):
    return Stencil(rt, await rt.build(SOURCE, defines={"N": N}), folder)


@pytest.fixture
async def stencil(twins, seconds, tmp_path):
    return await stencil_on(twins, tmp_path)


@pytest.mark.parametrize(
    ("speeds", "rows"),
    [
        ((1e-3, 1e-3), [512, 512]),
        ((1e-3, 3e-3), [768, 256]),
        ((7e-3, 1e-3), [128, 896]),
        ((1e-3, 1.0), [1024, 0]),
        ((1e-8, 1e-8), [1024, 0]),
    ],
    ids=["equal", "1:3", "7:1", "hopeless", "too brief to share"],
)
async def test_bands_follow_the_speeds_and_then_only_halos_move(stencil, seconds, speeds, rows):
    seconds[:] = speeds
    await stencil.run(30)
    assert await stencil.run(10) == (10 * 2 * 4 if all(rows) else 0)
    assert await stencil.rows() == rows


async def test_noise_and_outliers_move_nothing_but_a_lasting_change_does(stencil, seconds):
    await stencil.run(5)
    rng = np.random.default_rng(0)
    for step in range(60):
        seconds[:] = 1e-3 * rng.uniform(1, 1.15, 2) * (1, 50 if step % 5 == 0 else 1)
        assert await stencil.run(1) == 8
    seconds[:] = 1e-3, 1.5e-3
    await stencil.run(20)
    assert await stencil.rows() == pytest.approx([614, 410], abs=16)


async def test_kernels_that_share_buffers_keep_the_same_bands(twins, stencil, seconds):
    seconds[1] *= 3
    await stencil.run(10)
    before, bump = twins.stats().migrated_bytes, stencil.program.bump.split(x=Rows())
    for _ in range(10):
        await bump(twins.devices, (N,), (8,), stencil.buffers[1])
        await stencil.launch()
    assert twins.stats().migrated_bytes - before == 10 * 8


async def test_an_unmeasured_device_gets_one_small_trial_band_at_a_time(twins, stencil, gates):
    pretend_widths(twins, 2, 1)
    twins.devices[0].fill(stencil.buffers[1], 0, wait_for=gates.new())
    assert [stencil.launch().device for _ in range(5)] == [None, *[twins.devices[0]] * 4]
    gates.open()
    await twins.finish()
    assert await stencil.rows() == [960, 64]
    assert await stencil.rows() == [512, 512]


async def test_a_device_that_was_left_out_is_tried_again(stencil, seconds):
    seconds[1] *= 100
    await stencil.run(10)
    assert await stencil.rows() == [1024, 0]
    seconds[1] /= 100
    await stencil.run(30)
    assert await stencil.rows() == [512, 512]


async def test_rows_that_other_work_keeps_taking_are_not_shared(twins, seconds, monkeypatch):
    seconds[:] = 1e-6, 1e-6
    pretend_bandwidth(monkeypatch, 5e9)
    bump = (await twins.build(SOURCE, defines={"N": N})).bump.split(x=Rows())
    x = twins.empty((N, 1 << 13), "int32")  # Half of it takes longer to move than all takes to run.
    places = []
    for _ in range(20):
        twins.devices[1].fill(x, 0)
        await (op := bump(twins.devices, (N,), (4,), x))
        places.append(op.device)
    assert places[-4:] == [twins.devices[1]] * 4


@pytest.mark.parametrize("shared_context", [False, True])
async def test_halos_of_gpus_need_no_copy_thread(monkeypatch, tmp_path, shared_context):
    imitate_gpu(monkeypatch, prompt_copies=True)
    async with aiocl.Runtime([two_devices()[-1]] * 3, shared_context=shared_context) as rt:
        pretend_times(monkeypatch, rt, [1e-3] * 3)
        stencil = await stencil_on(rt, tmp_path)
        await stencil.run(5)
        monkeypatch.setattr(staging.StagedCopy, "start", None)
        assert await stencil.run(10) == 10 * 4 * 4
        monkeypatch.undo()
        assert (await stencil.buffers[1].read() == 2**15 - 1).all()
