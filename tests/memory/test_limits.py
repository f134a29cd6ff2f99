"""The limits themselves, and how much memory is really taken."""

import sys

import anyio
import numpy as np
import pytest

import aiocl
from tests.memory.support import SIZE, N, first, may_spill, room_for
from tests.support import (
    idle_host_memory,
    in_a_container,
    ints,
    naps_taken,
    run_python,
    settle,
    sweep_quickly,
    two_devices,
    until,
)

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("name", ["memory_limit", "spill_limit"])
def test_a_bad_limit_raises_at_once(name):
    for value, kind in [(-1, ValueError), (1 << 70, ValueError), (True, ValueError)]:
        with pytest.raises(kind, match=f"{name}.*bytes"):
            aiocl.Runtime(**{name: value})
    for value in ("1 GiB", 0.5, float("inf")):
        with pytest.raises(TypeError, match=f"{name}.*bytes"):
            aiocl.Runtime(**{name: value})


def test_a_memory_limit_that_was_meant_as_gigabytes_raises():
    with pytest.raises(ValueError, match="number of bytes, must be 256 or more, not 8"):
        aiocl.Runtime(memory_limit=8)


@pytest.mark.parametrize(("count", "nbytes", "limit"), [(15, 65 << 20, 1 << 30), (3, 1001, 3003)])
async def test_rounding_keeps_out_nothing_that_fits(count, nbytes, limit):
    async with aiocl.Runtime(two_devices()[:1], memory_limit=limit, spill_limit=0) as rt:
        buffers = [rt.empty(nbytes, "uint8") for _ in range(count)]
        await aiocl.gather(*(rt.devices[0].fill(x[:1], 1) for x in buffers))
        assert first(rt).memory_used == count * nbytes


@may_spill
@pytest.mark.parametrize(
    ("memberships", "path"),
    [("0::/a/b\n", "a/memory.max"), ("4:memory:/a\n0::/\n", "memory/memory.limit_in_bytes")],
)
async def test_the_store_gets_half_of_a_container(monkeypatch, tmp_path, memberships, path):
    for name, text in [("a/b/memory.max", "max"), (path, 4 * SIZE)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    in_a_container(monkeypatch, tmp_path, memberships)
    async with aiocl.Runtime(two_devices()[:1], memory_limit=SIZE) as rt:
        with pytest.raises(aiocl.OutOfMemoryError, match="spill_limit is 131,072"):
            await rt.devices[0].fill(rt.empty(4 * N, "int32"), 1)


@may_spill
async def test_by_default_cpu_devices_evicted_data_and_pools_fit_a_container(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text(f"{32 * SIZE}\n")
    in_a_container(monkeypatch, tmp_path, "0::/\n")
    async with aiocl.Runtime(two_devices()[-1:] * 2) as rt:
        buffers = []
        with pytest.raises(aiocl.OutOfMemoryError, match=f"spill_limit is {8 * SIZE:,}"):
            for device in rt.devices * 32:
                buffers.append(rt.empty(N, "int32"))
                await device.fill(buffers[-1], len(buffers))
                assert sum(d.memory_used + d.memory_pooled for d in rt.stats().devices) <= 16 * SIZE
        assert len(buffers) == 25
        assert [(await x.read())[0] for x in buffers[:-1]] == list(range(1, 25))


async def test_pools_give_back_what_lies_idle(either_driver, monkeypatch):
    sweep_quickly(monkeypatch)
    async with aiocl.Runtime(two_devices()[:1]) as rt:
        device, at_first = rt.devices[0], idle_host_memory(rt)
        for _ in range(3):
            await device.fill(rt.array(ints(1 << 21))[1:], 1)
            await device.fill(rt.empty(N, "int32"), 1)
            await rt.pinned(N, "int32")
        await until(lambda: first(rt).memory_pooled and idle_host_memory(rt) > at_first)
        await until(lambda: not first(rt).memory_pooled and idle_host_memory(rt) == at_first)
        await settle()
        with naps_taken() as naps:
            await anyio.sleep(0.2)
        assert len(naps) < 3


@room_for(4)
async def test_throttle_waits_while_few_ops_hold_many_bytes(rt, gates):
    async def produce():
        for _ in range(10):
            await rt.throttle()
            ops.append(rt.devices[0].fill(rt.empty(N, "int32"), 1, wait_for=gate))

    ops, gate = [], gates.new()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(produce)
        await until(lambda: len(ops) >= 6)
        await settle()
        assert len(ops) == 6  # Half of the two devices, beside the largest, and the one too many.
        gates.open()
    assert len(ops) == 10


async def test_a_snapshot_that_a_cpu_device_has_taken_over_still_serves_the_others(
    rt, program, gates
):
    a, b = rt.devices
    n = 1 << 19
    x, y = rt.array(ints(n)), rt.zeros(n, "int32")
    b.prefetch(x)
    early = x.read(wait_for=gates.new())
    program.mix_in(a, (n,), None, x, y)
    program.add(b, (n // 2,), None, x[: n // 2], 1)
    await settle()
    gates.open()
    await x.evict()
    await b.fill(rt.empty(n, "int32"), -1)
    assert np.array_equal(await early, ints(n))
    assert np.array_equal(await y.read(), ints(n))
    assert np.array_equal(await x.read(), ints(n) + (ints(n) < n // 2))


def growth_in_mib(body, **limits):
    """How far the process's peak memory rises while `body` runs on a CPU device."""
    done = run_python(f"""
        import asyncio, re, warnings, numpy as np, psutil, aiocl
        from pathlib import Path
        from tests.support import SOURCE
        warnings.simplefilter("ignore")
        MIB = 1 << 20
        async def main():
            async with aiocl.Runtime(aiocl.find_devices("cpu")[:1], **{limits}) as rt:
                cpu, program = rt.devices[0], await rt.build(SOURCE)
                y, ones = rt.zeros(1, "int32"), np.ones(4 * MIB, "int32")
                await program.mix_in(cpu, (1,), None, rt.zeros(1, "int32"), y)
                before = psutil.Process().memory_info().rss
                {body}
                await rt.finish()
                peak = re.search(r"VmHWM:(.*)kB", Path("/proc/self/status").read_text())[1]
                print((int(peak) * 1024 - before) / MIB)
        asyncio.run(main())
    """)
    assert not done.returncode, done.stderr
    return float(done.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_cpu_device_does_not_hold_a_snapshot_twice():
    body = "xs = [rt.array(ones) for _ in range(32)]; [cpu.prefetch(x) for x in xs]"
    assert 500 < growth_in_mib(body) < 600


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_host_memory_stays_within_the_limits():
    body = (
        "xs = [rt.empty((3 + k % 3) * MIB, 'int32') for k in range(33)];"
        " [cpu.fill(x, 1) for x in xs * 3]"
    )
    assert 500 < growth_in_mib(body, memory_limit=128 << 20, spill_limit=512 << 20) < 640 + 64
