"""Buffers that are larger than a device, or than its largest allocation."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.memory.support import SIZE, N, first, may_spill, room_for
from tests.support import ints, limit_allocations, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("either_driver"), may_spill, room_for(4)]

ROWS = 20
TABLE = ints(ROWS * N).reshape(ROWS, N)


async def test_writes_fills_copies_and_reads_go_in_pieces(rt):
    a, b = rt.devices
    x, y = rt.empty(TABLE.shape, "int32"), rt.zeros(TABLE.shape, "int32")
    a.write(x, TABLE)
    a.fill(x[3:15], 0x01020304)
    b.copy(y[1:], x[:-1])
    a.prefetch(y)
    expected = np.roll(TABLE, 1, axis=0)
    expected[0], expected[4:16] = 0, 0x01020304
    assert_array_equal(await y.read(), expected)
    assert_array_equal(await y.read(out=np.empty(TABLE.shape, ">i4", order="F")), expected)
    assert max(device.memory_used for device in rt.stats().devices) <= 4 * SIZE
    assert y.locations == ()


@pytest.mark.parametrize(
    "array",
    [
        TABLE[::-1],
        TABLE.T,
        TABLE.astype(">i4"),
        TABLE.reshape(2, -1)[:, ::2],
        TABLE.reshape(4, 5, 128, -1).transpose(2, 0, 3, 1),
        TABLE.ravel()[: 3 << 16].view("i4,i8"),
        TABLE.ravel()[: 3 << 16].view(">i4,>i8")[::-1],
    ],
    ids=["reversed", "transposed", "swapped", "long-rows", "4-d", "structured", "cut-elements"],
)
async def test_any_array_is_written_or_lent_in_pieces(rt, array):
    device, lent = rt.devices[0], rt.array(array, copy=False)
    written, copied = rt.empty(array.shape, array.dtype), rt.empty(array.shape, array.dtype)
    device.write(written, array)
    device.copy(copied, lent)
    for x in (written, copied, lent):
        assert_array_equal(await x.read(), array)
    packed = np.frombuffer(array.astype(lent.dtype).tobytes(), "uint8")
    assert_array_equal(await lent.reshape(-1).view("uint8")[5:-70_001].read(), packed[5:-70_001])


async def test_a_launch_that_cannot_fit_says_so_and_spoils_only_its_output(rt, program):
    device, x, y = rt.devices[0], rt.array(TABLE), rt.zeros(TABLE.shape, "int32")
    program.add(device, (N,), None, x[0], 1)
    numbers = r"mix_in needs 196,608 \+ 196,608 bytes.*memory_limit is 262,144.*fewer rows"
    with pytest.raises(aiocl.OutOfMemoryError, match=numbers) as caught:
        await program.mix_in(device, (N,), None, x[:3], y[:3])
    assert caught.value.device is device
    with pytest.raises(aiocl.OutOfMemoryError, match="1,310,720"):
        await device.call(lambda queue, array: None, aiocl.In(x))
    program.mix_in(device, (2 * N,), None, x[:2], y[3:5])
    assert_array_equal(await y[3:5].read(), TABLE[:2] + np.array([[1], [0]]))


@room_for(100)
async def test_a_buffer_beyond_the_largest_allocation_is_used_through_views(rt, program):
    device, x = rt.devices[0], rt.empty(TABLE.shape, "int32")
    limit_allocations(device, 2 * SIZE)
    device.write(x, TABLE)
    for row in range(0, ROWS, 2):
        program.add(device, (2 * N,), None, x[row : row + 2], 1)
    assert_array_equal(await x.read(), TABLE + 1)
    assert (first(rt).evicted_bytes, x.locations) == (0, (device,))
    with pytest.raises(aiocl.OutOfMemoryError, match="131,072 in one piece"):
        await program.add(device, (1,), None, x[:3], 1)


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
async def test_a_device_reads_only_the_used_rows_of_a_mapped_file(rt, program, tmp_path, dtype):
    rows = 1 << (10 if os.name == "nt" else 20)  # 64 GiB, where files are sparse.
    mapped = np.memmap(tmp_path / "sparse", dtype, "w+", shape=(rows, N))
    mapped[-7] = ints(N)
    x, y = rt.array(mapped, copy=False), rt.zeros(N, "int32")
    program.mix_in(rt.devices[0], (N,), None, x[-7], y)
    program.add(rt.devices[0], (N,), None, x[5], 1)
    assert_array_equal(await y.read(), ints(N))
    assert (await x[4:7].read()).sum() == N
    assert (first(rt).bytes_in, mapped[5].any()) == (2 * SIZE, False)


@room_for(12)
async def test_windows_that_overlap_are_on_the_device_together(rt, program, faults):
    device, x = rt.devices[0], rt.array(TABLE, copy=False)
    outputs = [rt.zeros(N, "int32") for _ in range(2)]
    with faults.latch():
        for k, y in enumerate(outputs):
            program.mix_in(device, (N,), None, x[2 * k : 2 * k + 4], y)
        await until(lambda: first(rt).memory_used == 10 * SIZE)
    assert [(await y.read())[0] for y in outputs] == [0, 2 * N]


async def test_views_fit_where_their_buffers_together_would_not(rt, program):
    device, x, y = rt.devices[0], rt.array(TABLE[:3]), rt.array(TABLE[:3])
    for z in (x, y):
        program.add(device, (3 * N,), None, z, 1)
    program.mix_in(device, (2 * N - 1,), None, x[1:].reshape(-1)[1:], y[:2].reshape(-1)[:-1])
    expected = (TABLE[:3] + 1).ravel()
    expected[: 2 * N - 1] = expected[: 2 * N - 1] * 3 + expected[N + 1 :]
    assert_array_equal(await y.reshape(-1).read(), expected)


@pytest.mark.limits(memory_limit=2048)
@pytest.mark.parametrize("seed", range(4))
async def test_random_windows_of_large_buffers_match_numpy(rt, program, gates, seed):
    rng, size = random.Random(seed), 1500
    models = [np.zeros(size, "int32"), ints(size), ints(size, 5)]
    buffers = [rt.zeros(size, "int32"), rt.array(ints(size)), rt.array(ints(size, 5), copy=False)]
    reads = []

    def window(length):
        lo = rng.randrange(size - length + 1) & rng.choice([-1, -32, -256])
        return slice(lo, lo + length)

    for step in range(400):
        device, (i, j) = rng.choice(rt.devices), rng.sample(range(3), 2)
        kind = rng.choice(["add", "mix", "mix", "write", "fill", "copy", "read", "evict", "fetch"])
        length = rng.choice([1, 32, 100, 256] if kind in ("add", "mix") else [7, 256, 700, size])
        here, there = window(length), window(length)
        x, y, gate = buffers[i][here], buffers[j][there], gates.new() if step % 37 == 0 else None
        if kind == "add":
            program.add(device, (length,), (1,), x, step, wait_for=gate)
            models[i][here] += step
        elif kind == "mix":
            program.mix_in(device, (length,), (1,), y, x, wait_for=gate)
            models[i][here] = models[i][here] * 3 + models[j][there]
        elif kind == "write":
            device.write(x, ints(length, step), wait_for=gate)
            models[i][here] = ints(length, step)
        elif kind == "fill":
            device.fill(x, step, wait_for=gate)
            models[i][here] = step
        elif kind == "copy":
            device.copy(x, y, wait_for=gate)
            models[i][here] = models[j][there]
        elif kind == "read":
            reads.append((x.read(wait_for=gate), models[i][here].copy()))
        else:
            x.evict() if kind == "evict" else device.prefetch(x, wait_for=gate)
        if rng.random() < 0.05:
            gates.open()
            await rt.finish()
    gates.open()
    for op, expected in reads + [(x.read(), m) for x, m in zip(buffers, models, strict=True)]:
        assert_array_equal(await op, expected)


async def test_work_on_other_rows_does_not_change_where_a_view_is(rt, gates):
    device, x = rt.devices[0], rt.empty(TABLE.shape, "int32")
    await aiocl.gather(device.fill(x[0], 1), x.evict())
    device.fill(x[9], 1, wait_for=gates.new())
    assert (x[0].locations, x[9].locations) == ((), (device,))


@room_for(2, spill_limit=0)
async def test_a_fill_whose_part_finds_no_room_fails_in_its_own_name(rt):
    with pytest.raises(aiocl.OutOfMemoryError, match=r"^fill needs .* spill_limit is 0"):
        await rt.devices[0].fill(rt.empty(TABLE.shape, "int32"), 3)


@room_for(8, spill_limit=0)
async def test_rows_that_cannot_be_joined_say_why(rt, program):
    x = rt.zeros(TABLE.shape, "int32")
    program.add(rt.devices[0], (2 * N,), None, x[:2], 1)
    with pytest.raises(aiocl.OutOfMemoryError, match="overlap.*spill_limit is 0"):
        await program.add(rt.devices[0], (2 * N,), None, x[1:3], 1)
    assert (await x[0].read() == 1).all()
