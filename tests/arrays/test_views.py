"""Strided views: NumPy's indexing, and every call that takes a buffer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiocl
from tests.arrays.support import assert_same, ordinary, random_view, seeded
from tests.support import SOURCE, ints, quick_switches


@pytest.fixture
def anyio_backend():
    return "asyncio"


def random_key(rng, shape):
    key = []
    for length in shape:
        ends = [None, None, *range(-length, length + 1)]
        if length and rng.random() < 0.2:
            key.append(int(rng.integers(-length, length)))
        else:
            key.append(slice(rng.choice(ends), rng.choice(ends), rng.choice([None, 1, 2, -1, -2])))
    at = rng.integers(len(key) + 1)
    key[at : at + rng.integers(2)] = [...]
    if rng.random() < 0.3:
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "complex128", "S3", "i2,f4"])
def test_chains_of_views_read_and_write_what_numpys_do(one, dtype):
    rng = seeded(dtype)
    for _ in range(60):
        host = rng.integers(100, size=rng.integers(2, 7, rng.integers(1, 5))).astype(dtype)
        view, x = host, one.array(host)
        ours = x
        for _ in range(3):
            key, order = random_key(rng, view.shape), rng.permutation(view.ndim)
            shape = [(-1,), (1, -1), (2, -1), (-1, 2), (*view.shape[:1], -1)][rng.integers(5)]
            if (choice := rng.random()) < 0.5:
                view, ours = view[key], ours[key]
            elif choice < 0.75:
                view, ours = view.transpose(order), ours.transpose(order)
            elif view.size and not view.size % 2:
                view, ours = view.reshape(shape), ours.reshape(shape)
        assert ours.nbytes == view.nbytes
        assert_same(ours, view)
        view[...] = ours[...] = rng.integers(100, size=view.shape[rng.integers(2) :]).astype(dtype)
        assert_same(x, host)


def test_ravel_view_and_flip(one):
    host = ints(24).reshape(4, 6)
    x = one.array(host)
    x.ravel()[0] = x.T.ravel()[1] = host[0, 0] = -1
    assert_same(x, host)
    assert_same(x[::2, 2:].view("int64"), host[::2, 2:].view("int64"))
    assert_same(np.flip(x, 1).view("float32"), host[:, ::-1].view("float32"))
    assert x.T.strides == host.T.strides
    with pytest.raises(ValueError, match="contiguous"):
        x.T.view("int64")
    with pytest.raises(IndexError, match="out of range for axis 1"):
        x[:, 2:7]


def test_many_axes(one):
    host = ints(1 << 16).reshape((2,) * 16)
    x = one.array(host)
    assert_same(x[0].T + 1, host[0].T + 1)
    with pytest.raises(ValueError, match="the most is 15"):
        x.T + 1


def test_assignment_by_a_mask_and_of_other_types(one):
    host = ordinary(seeded("mask"), "float32", (4, 5))
    x = one.array(host)
    for each, row in ((x, one.array(ints(5))), (host, ints(5))):
        each[each < 0] = 0
        each[each[:, 0] > 1] = each.max()
        each[1:3, ::-1] = row[None, None]
        each[:, 2] = 7.5
        each[3] += 1
    assert_same(x, host)


@pytest.mark.anyio
async def test_only_its_elements_travel(either_driver, rt):
    (a, b), host = rt.devices, ints(400 * 400).reshape(400, 400)
    x, y, out = rt.array(host), rt.empty(400, "int32"), np.zeros(800, "int32")[::2]
    await a.fill(x[0], 0)
    await a.prefetch(x)
    host[0], before = 0, rt.stats().devices

    await x[:, 7].read(out=out)
    a.write(x[:, 8], ints(400))
    b.write(x[:, 9], ints(400))
    b.copy(y, x[:, 10])
    b.fill(x[::2, ::2], -1)
    await rt.finish()
    for now, then in zip(rt.stats().devices, before, strict=True):
        assert now.bytes_in - then.bytes_in <= 2 * 1600 + 4 >= now.bytes_out - then.bytes_out

    assert (out == host[:, 7]).all() and (await y == host[:, 10]).all()
    host[:, 8] = host[:, 9] = ints(400)
    host[::2, ::2] = -1
    assert_same(x, host)


@pytest.mark.anyio
async def test_kernels_calls_and_expressions_get_a_packed_copy(rt, program):
    rng, (a, b) = seeded("packed"), rt.devices
    twice = await rt.elementwise("int *v", "v[i] *= 2")
    total = await rt.reduction("int32", "0", "a + b")
    values = ordinary(rng, "int32", (6, 4))
    whole, host, view_of = random_view(rng, rt, values)
    x, y = view_of(whole), rt.zeros((4, 6), "int32")
    assert x.strides != (16, 4)

    op = program.add(a, 24, (1,), x, 1)
    program.add(rt.auto, 24, (1,), aiocl.InOut(x), 1)
    program.add.split(x=aiocl.Rows())(rt.devices, 24, (1,), y.reshape(-1)[::-1], 5)
    twice(b, x)
    program.mix_in(b, 24, (1,), x, y.T)
    shape = a.call(lambda queue, v: (v.__iadd__(1).shape, v.flags.c_contiguous), v=x)
    view_of(host)[...] = 2 * (values + 2) + 1
    assert await total(b, x) == view_of(host).sum() and await shape == ((6, 4), True)
    assert_same(whole, host)
    assert_same(y.T, 15 + 2 * (values + 2))
    assert op.device is a and "add" in repr(op) and rt.stats().view_copies == 8


@pytest.mark.anyio
async def test_views_of_one_buffer_in_one_launch(rt, program):
    device, host = rt.devices[0], ints(16).reshape(4, 4)
    x = rt.array(host)
    program.assign(device, 4, (1,), x[:, 0], x[:, 1])
    program.mix_in(device, 4, (1,), x[:, 2], x[0])
    host[:, 1] = host[:, 0]
    host[0] = host[0] * 3 + host[:, 2]
    before = rt.stats().pending
    with pytest.raises(ValueError, match="both count as written"):
        program.assign(device, 4, (1,), x[:, 0], x[0])
    with pytest.raises(TypeError, match="Pass an int") as refusal:
        program.add(device, 4, (1,), x[:, 0], 0.5)
    assert rt.stats().pending <= before and "NeedsPacking" not in repr(refusal.value.__context__)
    assert_same(x, host)


@pytest.mark.anyio
async def test_withdrawing_a_launch_spoils_the_view(rt, program, gates):
    x = rt.zeros((4, 4), "int32")
    assert program.add(rt.devices[0], 4, (1,), x[1:, 0], 1, wait_for=gates.new()).withdraw()
    with pytest.raises(aiocl.WithdrawnError):
        await (x[2] + 1)
    assert not (await x[0]).any()


@pytest.mark.anyio
async def test_images_are_copied_to_and_from_views(rt):
    device, host = rt.devices[0], ordinary(seeded("image"), "float32", (4, 6))
    image, back = rt.empty_image((6, 4), "float32"), rt.empty((4, 6), "float32")
    device.copy(image, rt.array(host).T)
    device.copy(back.T, image)
    assert_same(back, host)


def test_launches_from_threads_do_not_lose_each_others_work(one):
    add, x = one.wait(one.build(SOURCE)).add, one.zeros(8, "int32")
    with ThreadPoolExecutor(3) as pool, quick_switches():
        list(pool.map(lambda _: add(one.devices[0], 4, (1,), x[::2], 1), range(200)))
    assert_same(x, np.int32([200, 0] * 4))
