"""Buffers that are read from, and into, datasets in pieces."""

import threading
import time

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl._commands import saving
from aiocl._driver import datasets
from tests.large.support import Spy, noise
from tests.support import two_devices, until

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["h5py", "zarr"])
def dataset(request, tmp_path):
    if request.param == "zarr":
        zarr = pytest.importorskip("zarr")
        yield lambda name, a, chunks: zarr.create_array(tmp_path / name, data=a, chunks=chunks)
        return
    with h5py.File(tmp_path / "h", "w") as file:
        yield lambda name, a, chunks: file.create_dataset(name, data=a, chunks=chunks or None)


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(saving, "_SLAB", 2000)


async def test_only_the_rows_that_are_used_are_read_and_off_the_loop(either_driver, rt, program):
    source = Spy(noise((100, 1 << 14)), (2, 1 << 14))
    x = rt.array(source, copy=False)
    assert not source.reads
    assert_array_equal(await x[7:9].read(), source.array[7:9])
    assert_array_equal(await x[50, 3:5].read(), source.array[50, 3:5])
    assert source.share_read <= 0.06
    assert threading.get_ident() not in source.threads


@pytest.mark.limits(memory_limit=1 << 18)
async def test_a_dataset_beyond_the_limit_is_split_and_stays_as_it_was(rt, program, dataset):
    a = noise((300, 1024))
    source, out = dataset("in", a, (7, 100)), dataset("out", 0 * a, (16, 1024))
    x = rt.array(source, copy=False)
    program.add.split(x=aiocl.Rows())(rt.devices, (a.size,), (32,), x.reshape(-1), 5)
    assert await x.read(out=out) is out
    assert_array_equal(out[...], a + 5)
    assert_array_equal(source[...], a)


@pytest.mark.parametrize("dtype", ["int32", ">i4", "uint8"])
@pytest.mark.parametrize("shape", [(), (1,), (999,), (40, 7, 9)])
async def test_any_shape_and_byte_order_goes_there_and_back(rt, dataset, small_slabs, shape, dtype):
    a, chunks = noise(shape, dtype), tuple(min(side, 6) for side in shape)
    source, out = dataset("in", a, chunks), dataset("out", np.zeros_like(a), chunks)
    await (rt.array(source, copy=False) + 1).read(out=out)
    assert_array_equal(out[...], a + 1)


async def test_a_read_goes_in_slabs_of_whole_chunks_wherever_the_rows_are(
    either_driver, rt, program, small_slabs
):
    a = noise((64, 100))
    x, out = rt.array(a), Spy(0 * a, (3, 100))
    for device, rows in zip(rt.devices, (slice(40, 57), slice(5, 23)), strict=True):
        program.add(device, (a[rows].size,), (1,), x[rows], 1)
        a[rows] += 1
    await x.read(out=out)
    assert_array_equal(out.array, a)
    assert [box.start for box in out.writes] == list(range(0, 64, 3))
    assert threading.get_ident() not in out.threads
    await x.T.read(out=(turned := Spy(0 * a.T, (3, 64))))
    assert_array_equal(turned.array, a.T)


async def test_reads_into_one_dataset_keep_their_order(rt, dataset, gates):
    out = dataset("out", noise(50), (5,))
    first = rt.zeros(50, "int32").read(out=out, wait_for=gates.new())
    second = rt.array(noise(50, seed=1)).read(out=out)
    with pytest.raises(ValueError, match="still writing this dataset"):
        rt.array(out)
    gates.open()
    await aiocl.gather(first, second)
    assert_array_equal(out[...], noise(50, seed=1))


async def test_a_dataset_that_is_lent_or_does_not_match_is_refused(rt, dataset):
    source = dataset("in", noise(50), (5,))
    x = rt.array(source, copy=False)
    with pytest.raises(ValueError, match="is lent"):
        (x + 1).read(out=source)
    with pytest.raises(ValueError, match="shape"):
        x[1:].read(out=dataset("out", noise(50), (5,)))
    assert_array_equal(await x.read(), noise(50))
    await rt.finish()


async def test_an_error_of_the_file_is_the_cause_of_the_ops(rt, tmp_path):
    def refuse(box):
        raise OSError(28, "No space left on device")

    with h5py.File(tmp_path / "h", "w") as file:
        x = rt.array(file.create_dataset("x", data=noise(50), chunks=(5,)), copy=False)
    with pytest.raises(Exception, match="(?i)invalid|identifier"):
        await x.read()
    y = rt.array(noise(50))
    with pytest.raises(Exception, match="No space"):
        await y.read(out=Spy(noise(50), (5,), refuse))
    assert_array_equal(await y.read(), noise(50))


async def test_tall_chunks_are_read_and_written_in_a_few_parts(rt, monkeypatch):
    monkeypatch.setattr(datasets, "_MOST_KEPT", 3 << 20)
    monkeypatch.setattr(saving, "_SLAB", 1 << 20)
    source, out = (Spy(noise((64, 1 << 15), seed=seed), (64, 128)) for seed in (0, 1))
    x = rt.array(source, copy=False)
    for row in range(len(x)):
        await x[row].read()
    assert len(source.reads) == 3
    await x.read(out=out)
    assert len(out.writes) == 3
    assert_array_equal(out.array, source.array)


async def test_records_keep_their_padding(rt, tmp_path):
    a = np.zeros(50, np.dtype("u1,f8", align=True))
    a["f1"] = noise(50)
    with h5py.File(tmp_path / "h", "w") as file:
        x = rt.array(file.create_dataset("x", data=a, chunks=(7,)), copy=False)
        assert_array_equal(await x[3:40].read(), a[3:40])


async def test_closing_after_an_error_ends_a_read_between_two_slabs(small_slabs):
    out = Spy(noise((1000, 500)), (1, 500), lambda box: time.sleep(0.01))
    with pytest.raises(KeyError):
        async with aiocl.Runtime(two_devices()) as rt:
            rt.zeros(out.shape, "int32").read(out=out)
            await until(lambda: out.writes)
            raise KeyError
    assert len(out.writes) < 500
