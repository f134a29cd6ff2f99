"""Apple silicon, and what Intel's GPUs share with it, imitated round the real driver."""

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import aiocl
from aiocl._build import compiler
from aiocl._driver import api
from tests.support import (
    SOURCE,
    driver_error,
    imitate_gpu,
    ints,
    lacks_doubles,
    spins_for,
    two_devices,
)

pytestmark = pytest.mark.anyio

ASKING = """
kernel void place(global int *x) { x[get_global_id(0)] = get_group_id(0); }
kernel void stage(global int *x) { local int y[1]; y[0] = x[0]; x[0] = y[0] + 1; }
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("tick", [1, 125 / 3, 1000])
async def test_times_are_in_nanoseconds_whatever_the_clock_counts(monkeypatch, tick):
    times_of = api.times_of

    def in_ticks(event):
        return (times := times_of(event)) and tuple(int(each / tick) for each in times)

    imitate_gpu(monkeypatch, counts_nanoseconds=False)
    monkeypatch.setattr(api, "times_of", in_ticks)
    async with aiocl.Runtime(two_devices()[-1:], profile=True) as rt:
        device, program, x = rt.devices[0], await rt.build(SOURCE), rt.zeros(1, "int32")
        n = await spins_for(program, device, 0.01)
        with rt.trace() as trace:
            await (op := program.spin(device, (1,), None, x, n))
        *_, start, end = times_of(op.event)
        assert op.profile.end - op.profile.start == pytest.approx(end - start, rel=0.2)
        (span,) = (each for each in trace._recorder.spans() if each.name == "spin")
        assert span.end - span.start == pytest.approx((end - start) / 1e3, rel=0.2)


def refuse_kernels(monkeypatch, code, when):
    class Choosy(cl.Kernel):
        def __init__(self, program, name):
            if when(program, name):
                raise driver_error(code)
            super().__init__(program, name)

    monkeypatch.setattr(cl, "Kernel", Choosy)


@pytest.mark.parametrize("code", [-48, -5])
async def test_a_kernel_that_cannot_be_made_costs_no_other(either_driver, rt, monkeypatch, code):
    refuse_kernels(monkeypatch, code, lambda _, name: name.endswith("spin"))
    program, x = await rt.build(SOURCE + ASKING), rt.array(ints(128))
    assert "spin" not in program
    with pytest.raises(aiocl.BuildError, match=rf"spin builds, but .* \({code}\)"):
        program.spin  # noqa: B018
    program.place.sliced(1e-9)(rt.devices[0], (128,), (2,), x)
    program.add(rt.devices[0], (64,), None, x[64:], 1)
    assert_array_equal(await x.read(), ints(128) // 2 + ints(128) // 64)


async def test_a_kernel_that_one_device_refuses_runs_on_the_other(rt, monkeypatch):
    a, b = rt.devices

    def is_add_elsewhere(program, name):
        return name == "add" and program.get_info(cl.program_info.CONTEXT) != b.context

    refuse_kernels(monkeypatch, -48, is_add_elsewhere)
    program, x = await rt.build(SOURCE), rt.zeros(4, "int32")
    with pytest.raises(aiocl.BuildError, match="refuses it"):
        program.add(a, (4,), None, x, 1)
    assert program.add(rt.auto, (4,), None, x, 1).device is b
    assert (await x.read() == 1).all()


async def test_a_refused_twin_or_expression_fails_alone(like_a_gpu, rt, monkeypatch):
    program, x = await rt.build(SOURCE + ASKING), rt.array(ints(128))
    refuse_kernels(monkeypatch, -48, lambda _, name: not name.endswith("stage"))
    program.add(rt.devices[0], (64,), None, x[64:], 1)
    assert_array_equal(await x.read(), ints(128) + ints(128) // 64)
    with pytest.raises(aiocl.BuildError, match="refuses"):
        await (x + 1)
    with pytest.raises(aiocl.BuildError, match="refuses"):
        await program.place.sliced(1e-9)(rt.devices[0], (128,), (2,), x)


async def test_added_code_builds_under_werror_where_prototypes_are_wanted(
    like_a_gpu, rt, monkeypatch
):
    real, device = compiler._Program, rt.devices[0]

    def pedantic(context, source, *binaries):
        wish = b'#pragma clang diagnostic error "-Wmissing-prototypes"\n'
        return real(context, source, *binaries) if binaries else real(context, wish + source)

    monkeypatch.setattr(compiler, "_Program", pedantic)
    if "NVIDIA" not in device.cl.platform.name:
        with pytest.raises(aiocl.BuildError, match="prototype"):
            await rt.build("int one(int x) { return x; }", options="-Werror")
    typed = "typedef int whole; kernel void typed(global const whole *x, whole k) {}"
    program, x = await rt.build(ASKING + typed, options="-Werror"), rt.zeros(128, "int32")
    program.place.sliced(1e-9)(device, (128,), (2,), x)
    program.stage(device, (1,), None, x[32:])
    twice = await rt.elementwise("int *x", "x[i] *= 2", options="-Werror")
    total = await rt.reduction("int32", "0", "a + b", options="-Werror")
    twice(device, x)
    assert await total(device, x) == 2 * (sum(ints(128) // 2) + 1)
    assert rt.stats().view_copies == 0


async def test_a_device_without_doubles_does_all_that_needs_none(monkeypatch):
    lacks_doubles(monkeypatch)
    async with aiocl.Runtime(two_devices()[-1:]) as rt:
        host = np.linspace(0.1, 0.9, 24, dtype="float32").reshape(4, 6)
        for work in (
            lambda x: np.sqrt(2.5 * x + 1) ** 1.5 // 0.25 % 3,
            lambda x: np.logaddexp(np.deg2rad(x), np.round(x)).mean(axis=0),
            lambda x: np.exp((x + 1j).T).sum(),
            lambda x: (x * 50).astype("int32").max(axis=1) // 3,
            lambda x: x.astype("float16") * 3,
        ):
            assert_allclose(await work(rt.array(host)), work(host), rtol=1e-3)
        doubles = rt.array(host.astype("float64"))
        assert_array_equal(await doubles.T.copy(), host.T)
        with pytest.raises(TypeError, match="float64"):
            doubles + 1
        with pytest.raises(aiocl.BuildError, match="double"):
            await rt.build("kernel void k(global double *x) { x[0] = 1; }")
