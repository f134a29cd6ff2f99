"""Choosing devices."""

import pyopencl as cl
import pytest

import aiocl
from aiocl._driver.discovery import defect_of
from aiocl._driver.quirks import kind_of
from tests.support import SOURCE, ints, two_devices


@pytest.fixture
def everything(monkeypatch):
    two_devices()  # Chosen once, and by the real environment.
    monkeypatch.delenv("AIOCL_DEVICES", raising=False)
    return aiocl.find_devices()


def test_by_default_each_device_comes_once_and_gpus_first(everything):
    listed = {d for p in cl.get_platforms() for d in p.get_devices() if not defect_of(d)}
    assert sorted(d.name for d in everything) == sorted(d.name for d in listed)
    assert len(set(everything)) == len(everything)
    is_gpu = [kind_of(device) == "gpu" for device in everything]
    assert is_gpu == sorted(is_gpu, reverse=True)


def test_a_kind_or_part_of_a_name_selects(everything):
    last = everything[-1]
    same_kind = [device for device in everything if kind_of(device) == kind_of(last)]
    # By name: beside a GPU, `last` is half of the CPU that these select.
    assert [d.name for d in aiocl.find_devices(kind_of(last).upper())] == [
        d.name for d in same_kind
    ]
    assert last.name in [d.name for d in aiocl.find_devices(last.name.strip()[1:-1].swapcase())]
    with pytest.raises(aiocl.NoDeviceError, match="'abacus'") as caught:
        aiocl.find_devices("abacus")
    assert last.name.strip() in str(caught.value)


def test_the_environment_narrows_only_the_default(everything, monkeypatch):
    monkeypatch.setenv("AIOCL_DEVICES", "abacus")
    with pytest.raises(aiocl.NoDeviceError, match="AIOCL_DEVICES"):
        aiocl.find_devices()
    assert everything[0] in aiocl.find_devices(kind_of(everything[0]))
    monkeypatch.setenv("AIOCL_DEVICES", f"abacus, {kind_of(everything[0])}")
    assert everything[0] in aiocl.find_devices()


def test_a_small_number_selects_by_position(everything):
    for index, device in enumerate(everything):
        assert [d.name for d in aiocl.find_devices(str(index))] == [device.name]


def test_a_device_that_is_too_old_is_left_out_or_refused(everything, monkeypatch, caplog):
    old, version = everything[0], cl.Device.version
    told = property(lambda d: "OpenCL 1.1 Mesa" if d == old else version.fget(d))
    monkeypatch.setattr(cl.Device, "version", told)
    with pytest.raises(aiocl.NoDeviceError, match="needs OpenCL 1.2"):
        aiocl.find_devices([old])
    if len(everything) > 1:
        caplog.set_level("INFO", "aiocl")  # It is no warning if another driver has the same CPU.
        assert len(aiocl.find_devices()) == len(everything) - 1
        assert "Leaving out" in caplog.text


def test_a_cpu_is_split_only_if_that_is_needed(everything):
    assert aiocl.find_devices(at_least=len(everything)) == everything
    cpu = aiocl.find_devices(kind_of(everything[-1]))[-1]
    if kind_of(cpu) != "cpu" or cpu.partition_max_sub_devices < 2:
        pytest.skip("no CPU that can be split")
    halves = aiocl.find_devices([cpu], at_least=2)
    assert len(set(halves)) == 2
    assert [half.max_compute_units for half in halves] == [cpu.max_compute_units // 2] * 2
    with pytest.raises(aiocl.NoDeviceError, match="100000 devices"):
        aiocl.find_devices(at_least=100_000)


def test_bad_selectors_are_refused_at_the_call():
    for kind, selector in [(TypeError, 0), (TypeError, ["gpu"]), (ValueError, [])]:
        for call in (aiocl.find_devices, aiocl.Runtime):
            with pytest.raises(kind, match="devices"):
                call(selector)
    for kind, count in [(TypeError, 1.5), (ValueError, 0)]:
        with pytest.raises(kind, match="at_least"):
            aiocl.find_devices(at_least=count)
        with pytest.raises(kind, match="max_pending"):
            aiocl.Runtime(max_pending=count)


@pytest.mark.anyio
@pytest.mark.parametrize("shared_context", [False, True])
async def test_each_entry_becomes_a_device_repeats_included(shared_context):
    hardware = two_devices()[0]
    async with aiocl.Runtime([hardware, hardware], shared_context=shared_context) as rt:
        a, b = rt.devices
        assert (a.cl, b.cl, a.runtime, a.name) == (hardware, hardware, rt, hardware.name.strip())
        assert (a.context == b.context) == shared_context
        program, x = await rt.build(SOURCE), rt.array(ints(4))
        for device in (a, b):
            program.add(device, (4,), None, x, 1)
        assert (await x.read()).tolist() == [2, 3, 4, 5]
        assert rt.stats().migrations == 1


@pytest.mark.anyio
async def test_an_adopted_context_is_used_and_survives(everything):
    context = cl.Context(everything[:1])
    async with aiocl.Runtime(context) as rt:
        assert [device.context for device in rt.devices] == [context]
        await rt.devices[0].fill(rt.empty(4, "int32"), 1)
    assert cl.Buffer(context, cl.mem_flags.READ_WRITE, 16).size == 16
