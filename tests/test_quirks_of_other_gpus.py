"""Intel's GPU driver and rusticl, imitated in a thin wrapper round the real driver."""

import threading

import numpy as np
import pyopencl as cl
import pytest

import aiocl
from aiocl._commands import device_state
from aiocl._driver import api
from tests.support import driver_error, imitate_gpu, ints, two_devices, wrap_driver

pytestmark = pytest.mark.anyio

LARGE = 1 << 20  # Of int32.
COMMANDS = "launch", "write", "read", "fill", "copy", "marker"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rt(monkeypatch):
    quirks = {"wait_after": 0.02, "vague_shortage": True, "stages": False, "prompt_copies": False}
    imitate_gpu(monkeypatch, **quirks)
    monkeypatch.setattr(device_state, "kind_of", lambda device: "gpu")
    async with aiocl.Runtime(two_devices()) as runtime:
        for device in runtime.devices:
            device._state.staging_lock = threading.Lock()  # It is still PoCL underneath.
        yield runtime


WORK = {
    "launch": lambda device, program, x: program.add(device, (4,), None, x, 1),
    "large write": lambda device, program, x: device.write(x, ints(LARGE)),
    "call": lambda device, program, x: device.call(lambda queue, array: None, x),
}


def on(device):
    return lambda queue, *_: queue.context == device.context


async def ready(rt):
    x = rt.zeros(LARGE, "int32")
    await rt.devices[0].prefetch(x)
    return x


async def assert_only_the_first_is_lost(rt):
    assert [device.lost for device in rt.devices] == [True, False]
    y = rt.empty(4, "int32")
    rt.devices[1].fill(y, 3)
    assert (await y.read() == 3).all()


@pytest.mark.parametrize("work", WORK)
async def test_a_hang_that_only_a_wait_reports_fails_its_ops(rt, program, monkeypatch, work):
    a, x, hung = rt.devices[0], await ready(rt), []
    query, wait = api.query, api.wait

    def enqueuing(real, queue, *args):
        event = real(queue, *args)
        if on(a)(queue):
            hung.append(event)
        return event

    def waiting(event):
        if event in hung:
            raise driver_error(-5)
        wait(event)

    for call in COMMANDS:
        wrap_driver(monkeypatch, call, enqueuing)
    submitted = cl.command_execution_status.SUBMITTED
    monkeypatch.setattr(api, "query", lambda e, what: submitted if e in hung else query(e, what))
    monkeypatch.setattr(api, "wait", waiting)
    WORK[work](a, program, x)
    with pytest.raises(aiocl.DeviceLostError):
        await x.read()
    await assert_only_the_first_is_lost(rt)


@pytest.mark.parametrize("how", ["fail", "refuse"])
@pytest.mark.parametrize("work", WORK)
async def test_queues_that_keep_failing_with_minus_5_mean_a_lost_device(
    rt, program, faults, work, how
):
    a, x = rt.devices[0], await ready(rt)
    for call in COMMANDS:
        getattr(faults, how)(call, -5, times=-1, when=on(a))
    WORK[work](a, program, x)
    with pytest.raises(aiocl.DeviceLostError) as caught:
        await x.read()
    assert caught.value.code == -5
    await assert_only_the_first_is_lost(rt)


@pytest.mark.parametrize(("work", "call"), [("launch", "launch"), ("large write", "write")])
async def test_minus_5_from_a_working_device_is_a_shortage_and_is_tried_again(
    rt, program, faults, work, call
):
    a, x = rt.devices[0], await ready(rt)
    faults.refuse(call, -5, times=2)
    WORK[work](a, program, x)
    assert (await x.read())[1] == 1
    assert not a.lost


@pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")
@pytest.mark.parametrize("how", ["fail", "refuse"])
async def test_a_kernel_that_never_finds_resources_fails_alone(rt, program, faults, how):
    a, x, y = rt.devices[0], await ready(rt), rt.zeros(4, "int32")
    failing = [True]
    getattr(faults, how)("launch", -5, times=-1, when=lambda *_: failing[0])
    program.add(a, (4,), None, x, 1)
    with pytest.raises(aiocl.OutOfMemoryError, match="registers"):
        await x.read()
    failing[0] = False
    program.add(a, (4,), None, y, 1)
    assert (await y.read() == 1).all()


async def test_an_integrated_gpu_gets_no_large_copy_from_the_loop(rt, program, monkeypatch):
    a, threads = rt.devices[0], set()

    def copying(real, *args):
        threads.add(threading.current_thread().name)
        return real(*args)

    for call in ("write", "read"):
        wrap_driver(monkeypatch, call, copying)
    x, y = rt.array(ints(LARGE)), rt.empty(LARGE, "int32")
    a.write(y, ints(LARGE))
    program.mix_in(a, (LARGE,), None, x, y)
    np.testing.assert_array_equal(await y.read(), 4 * ints(LARGE))
    assert threads == {"aiocl-copy"}
