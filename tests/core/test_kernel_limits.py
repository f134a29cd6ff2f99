"""The sizes and the local memory that a kernel allows."""

import pytest

import aiocl
from aiocl._build.limits import Limits

pytestmark = pytest.mark.anyio

SOURCE = """
__attribute__((reqd_work_group_size(4, 1, 1)))
kernel void fours(global int *x) { x[get_global_id(0)] = get_local_size(0); }
kernel void any_size(global int *x) {}
kernel void tiles(global int *x, local int *a, local int *b) {
    local int own[1024];
    own[x[0]] = a[0] = b[0] = 1;
    barrier(CLK_LOCAL_MEM_FENCE);
    x[0] = own[x[0]] + a[0] + b[0];
}
"""


async def test_a_required_local_size_is_the_default(rt):
    program = await rt.build(SOURCE)
    for device in rt.devices:
        assert program.fours.work_group_size(device) == 4
        for size, group in [(8, None), (16, None), (8, 4), ((8, 1), None), (8, None)]:
            x = rt.zeros(16, "int32")
            program.fours(device, size, group, x)
            assert set(await x[:8].read()) == {4}


async def test_an_error_about_sizes_gives_the_numbers(rt):
    program, device = await rt.build(SOURCE), rt.devices[0]
    most = device.cl.max_work_item_sizes[0]
    for kernel, size, group, words in [
        (program.fours, 8, 2, r"\(2,\), but the kernel requires \(4, 1, 1\)"),
        (program.fours, 6, None, r"\(4,\) does not divide the global size \(6,\)"),
        (program.any_size, 2 * most, 2 * most, rf"\({2 * most},\).*at most \({most},"),
    ]:
        with pytest.raises(aiocl.DeviceError, match=words):
            await kernel(device, size, group, rt.zeros(8, "int32"))
    limits = Limits(256, (1024, 1024, 64), (), 0, False)
    assert "512 work-items, but this kernel allows 256" in limits.complaint((32, 16), (32, 16))


async def test_local_memory_counts_in_total(rt):
    program, device = await rt.build(SOURCE), rt.devices[0]
    most, x = device.cl.local_mem_size, rt.zeros(1, "int32")
    much, little = aiocl.LocalMemory(most * 3 // 4), aiocl.LocalMemory(64)
    for a, b in [(much, much), (aiocl.LocalMemory(most - 1024), little)]:
        with pytest.raises(ValueError, match=f"4,096 for its own variables.*has {most:,}"):
            program.tiles(device, 1, 1, x, a, b)
    for a, b in [(much, little), (little, much)]:
        program.tiles(device, 1, 1, x, a, b)
    assert await x.read() == [3]
