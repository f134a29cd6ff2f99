"""Orderings and failures that take several features at once to reach."""

import numpy as np
import pyopencl as cl
import pyopencl.array
import pytest

import aiocl
from aiocl._driver import blocks, discovery
from tests.support import SOURCE, WIDE_LOAD, ints, settle, two_devices

pytestmark = pytest.mark.anyio

N = 1 << 14


async def test_a_lent_array_is_read_before_its_owner_overwrites_it(rt, gates):
    host = ints(N)
    x = rt.array(host, copy=False)
    first = x.read(wait_for=gates.new())
    x.release()
    second = rt.zeros(N, "int32").read(out=host)
    await settle()
    gates.open()
    assert (await first == ints(N)).all()
    assert not (await second).any()


async def test_a_kernel_runs_once_if_the_copy_back_of_its_view_is_refused(rt, faults):
    device, program = rt.devices[0], await rt.build(SOURCE + WIDE_LOAD)
    x, y = rt.array(ints(9)), rt.zeros(9, "int32")
    faults.refuse("copy", -4)
    op = program.assign(device, (8,), None, aiocl.In(x), aiocl.Out(y[1:]))
    with pytest.raises(aiocl.OutOfMemoryError):
        await op
    assert rt.stats().devices[0].kernels == 1


async def test_adopting_memory_again_follows_what_was_enqueued_on_it(gates):
    context = cl.Context(aiocl.find_devices()[:1])
    array = cl.array.to_device(cl.CommandQueue(context), np.zeros(4, "int32"))
    async with aiocl.Runtime(context) as rt:
        program, x = await rt.build(SOURCE), rt.adopt(array)
        program.add(rt.devices[0], (4,), None, x, 1, wait_for=gates.new())
        x.release()
        read = rt.adopt(array).read()
        await settle()
        gates.open()
        assert (await read == 1).all()


async def test_a_cpu_beside_a_gpu_leaves_half_its_cores_free(monkeypatch):
    cpu = aiocl.find_devices("cpu")[0]
    if cpu.max_compute_units < 2:
        pytest.skip("the CPU has one core")
    gpu = two_devices()[0]
    monkeypatch.delenv("AIOCL_DEVICES", raising=False)
    monkeypatch.setattr(discovery, "installed", lambda: [gpu, cpu])
    monkeypatch.setattr(discovery, "kind_of", lambda device: "gpu" if device is gpu else "cpu")
    assert aiocl.find_devices()[1].max_compute_units == cpu.max_compute_units // 2
    assert aiocl.find_devices("cpu") == [cpu]
    assert aiocl.find_devices([gpu, cpu]) == [gpu, cpu]


async def test_a_cpu_whose_memory_is_elsewhere_is_not_used_in_place(monkeypatch):
    allocate = blocks.allocate

    def remote(context, size, in_place):
        block = allocate(context, size, False)
        block.host = blocks.host_memory(size) if in_place else None
        return block

    monkeypatch.setattr(blocks, "allocate", remote)
    async with aiocl.Runtime(two_devices()) as rt:
        x = rt.empty(4, "int32")
        rt.devices[-1].fill(x, 7)
        assert (await x.read(out=np.zeros(8, "int32")[::2]) == 7).all()
