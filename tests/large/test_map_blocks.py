"""`rt.map_blocks`."""

import functools
import gc
import itertools
import threading
import time
import tracemalloc
import weakref

import anyio
import h5py
import numpy as np
import pytest
from numpy.lib.format import open_memmap
from numpy.testing import assert_array_equal

import aiocl
from tests.large.support import Spy, noise, plus_one, smear, smearing
from tests.support import SOURCE, two_devices, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(tmp_path):
    """Makes an array of some kind with these values."""
    names = map(str, itertools.count())

    def stored(kind, values, chunks=None):
        name = next(names)
        if kind == "h5py":
            return file.create_dataset(name, data=values, chunks=chunks)
        if kind == "zarr":
            zarr = pytest.importorskip("zarr")
            return zarr.create_array(tmp_path / name, data=values, chunks=chunks or "auto")
        if kind == "npy":
            np.save(tmp_path / f"{name}.npy", values)
            return open_memmap(tmp_path / f"{name}.npy")
        if kind == "swapped":
            return values.astype(values.dtype.newbyteorder())
        return np.array(values, order="F" if kind == "fortran" else "C")

    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        yield stored


KINDS = ["numpy", "fortran", "swapped", "npy", "h5py", "zarr"]


@pytest.mark.parametrize("seed", range(len(KINDS)))
async def test_the_result_is_that_of_the_function_on_the_whole(store, either_driver, seed):
    rng = np.random.default_rng(seed)
    limit = [None, 1 << 16, 1 << 18][seed % 3]
    async with aiocl.Runtime(two_devices(), memory_limit=limit) as rt:
        for _ in range(8):
            ndim = int(rng.integers(1, 4))
            shape = tuple(rng.integers(1, [0, 9000, 120, 24][ndim], ndim).tolist())

            def sides(shape=shape):
                return tuple(int(rng.integers(-(-each // 4), each + 1)) for each in shape)

            reach = rng.integers(3, size=ndim).tolist()
            a, b = noise(shape, seed=seed), noise(shape, "int16")
            inputs = store(KINDS[seed], a, sides()), store(rng.choice(KINDS[:5]), b, sides())
            out = store(KINDS[seed - 1], 0 * a, sides()) if rng.random() < 0.8 else None
            result = await rt.map_blocks(
                lambda device, x, y, reach=reach: smear(x - y, reach),
                *inputs,
                out=out,
                halo=reach if rng.random() < 0.7 else max(reach),
                block=sides() if limit is None and rng.random() < 0.7 else None,
                idempotent=rng.random() < 0.3,
            )
            assert out is None or result is out
            assert_array_equal(result[...], smear(a - b, reach))


async def test_an_async_function_launches_kernels_on_every_device(rt):
    used, seen = set(), []

    async def add(device, x, k):
        used.add(device)
        (await rt.build(SOURCE)).add(device, (x.size,), (1,), x, k)
        return x

    a = noise((64, 5))
    add = functools.partial(add, k=3)
    result = await rt.map_blocks(add, a, block=(4, 5), progress=lambda *pair: seen.append(pair))
    assert_array_equal(result, noise((64, 5)) + 3)
    assert_array_equal(a, noise((64, 5)))
    assert (used, seen) == (set(rt.devices), [(done, 16) for done in range(1, 17)])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,)])
async def test_tiny_arrays(rt, shape):
    a = noise(shape)
    assert_array_equal(await rt.map_blocks(plus_one, a, halo=2), a + 1, strict=True)


async def test_the_type_is_the_results_or_outs_or_the_one_given(rt):
    a = noise(100)
    assert_array_equal(await rt.map_blocks(lambda _, x: x > 50, a), a > 50, strict=True)
    halves = await rt.map_blocks(lambda _, x: x / 2, a, dtype="uint8")
    assert_array_equal(halves, (a // 2).astype("uint8"), strict=True)
    assert_array_equal(await rt.map_blocks(plus_one, a, out=np.empty(100, "f4")), a + 1)


@pytest.mark.parametrize("kind", ["numpy", "h5py", "zarr"])
async def test_out_may_be_an_input_only_without_a_halo(rt, store, kind):
    a = store(kind, noise((30, 8)), (7, 8))
    await rt.map_blocks(plus_one, a, out=a, block=4)
    assert_array_equal(a[...], noise((30, 8)) + 1)
    twin = (
        a[...] if kind == "numpy" else a.file[a.name] if kind == "h5py" else type(a).open(a.store)
    )
    with pytest.raises(ValueError, match="out overlaps array 1"):
        await rt.map_blocks(plus_one, a, out=twin, halo=1)


async def test_an_out_that_is_a_shifted_view_or_a_second_map_of_an_input_is_refused(rt, store):
    a, mapped = noise(100), store("npy", noise(100))
    with pytest.raises(ValueError, match="overlaps"):
        await rt.map_blocks(plus_one, a[1:], out=a[:-1])
    with pytest.raises(ValueError, match="overlaps"):
        await rt.map_blocks(plus_one, mapped, out=open_memmap(mapped.filename), halo=1)
    await rt.map_blocks(plus_one, a[::2], out=a[1::2], halo=1)
    assert_array_equal(a[1::2], a[::2] + 1)


@pytest.mark.parametrize(
    ("fn", "more", "options", "kind", "message"),
    [
        (plus_one, [noise(7)], {}, ValueError, r"array 2 has the shape \(7,\)"),
        (plus_one, [3], {}, TypeError, "array 2 must be .* not int"),
        (plus_one, [], {"halo": -1}, ValueError, "halo"),
        (plus_one, [], {"halo": 0.5}, TypeError, "halo"),
        (plus_one, [], {"halo": (1, 1)}, ValueError, "halo has 2 numbers, but the arrays have 1"),
        (plus_one, [], {"block": 0}, ValueError, "block"),
        (plus_one, [], {"per_device": 0}, ValueError, "per_device"),
        (plus_one, [], {"dtype": "f4"}, TypeError, "dtype is float32, but out holds int32"),
        (plus_one, [], {"out": np.broadcast_to(0, 8)}, ValueError, "out is read-only"),
        (plus_one, [], {"out": noise(9)}, ValueError, "out has the shape"),
        (lambda _, x: x[1:], [], {}, ValueError, r"the shape \(\d,\) for a block of"),
        (lambda _, x: x / 2, [], {}, TypeError, "returned float64, but out holds int32"),
        (lambda _, x: None, [], {}, TypeError, "must return a Buffer, not NoneType"),
        (None, [], {}, TypeError, "fn must be a function"),
    ],
)
async def test_bad_input_is_named_and_nothing_is_written(rt, fn, more, options, kind, message):
    out = Spy(noise(8))
    with pytest.raises(kind, match=message):
        await rt.map_blocks(fn, noise(8), *more, **{"out": out} | options)
    assert not out.writes


async def test_files_that_were_opened_for_reading_are_refused(rt, tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.create_array(tmp_path / "z", data=noise(8))
    with h5py.File(tmp_path / "h", "w") as file:
        file["x"] = noise(8)
    with h5py.File(tmp_path / "h") as file:
        for out in file["x"], zarr.open_array(tmp_path / "z", mode="r"):
            with pytest.raises(ValueError, match="out is read-only"):
                await rt.map_blocks(plus_one, noise(8), out=out)


@pytest.mark.limits(memory_limit=1 << 16)
@pytest.mark.parametrize("options", [{"halo": 100}, {"halo": 50}, {"block": 200}])
async def test_a_block_that_cannot_fit_is_refused_before_any_read(rt, options):
    huge = Spy(np.broadcast_to(np.int32(0), (10**6, 10**6)))
    with pytest.raises(aiocl.OutOfMemoryError, match="with its halo of"):
        await rt.map_blocks(plus_one, huge, **options)
    assert not huge.reads


@pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")
@pytest.mark.limits(memory_limit=1 << 16)
async def test_wide_halos_take_blocks_that_are_worth_the_trip(rt):
    source = Spy(noise((200, 200)))
    result = await rt.map_blocks(smearing(20, 20), source, halo=20)
    assert_array_equal(result, smear(source.array, (20, 20)))
    assert source.share_read < 12


@pytest.mark.limits(memory_limit=4 << 20)
@pytest.mark.parametrize("copies", [1, 3])
async def test_ten_times_the_limit_goes_through_with_no_eviction(either_driver, rt, store, copies):
    def greedy(device, x):
        return sum([smear(x, (1, 0, 0)) for _ in range(copies)], 0 * x)

    a = noise((1280, 64, 128))
    source, out = store("h5py", a, (4, 64, 128)), store("h5py", 0 * a, (4, 64, 128))
    await rt.map_blocks(greedy, source, out=out, halo=(1, 0, 0))
    assert [each.evicted_bytes for each in rt.stats().devices] == [0, 0]
    assert sum(each.bytes_in for each in rt.stats().devices) < 2 * a.nbytes
    assert_array_equal(out[...], copies * smear(a, (1, 0, 0)))


@pytest.mark.limits(memory_limit=4 << 20)
async def test_the_hosts_memory_does_not_grow_with_the_dataset(rt, tmp_path):
    peaks = []
    with h5py.File(tmp_path / "h", "w") as file:
        for name, rows in ("warm", 64), ("short", 256), ("long", 2048):
            source = file.create_dataset(name, (rows, 1 << 14), "i4", fillvalue=4)
            out = file.create_dataset(f"{name} out", source.shape, "i4")
            tracemalloc.start()
            await rt.map_blocks(plus_one, source, out=out)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        assert (out[-1] == 5).all()
    assert peaks[2] < peaks[1] + (8 << 20)  # Of 128 MiB.


async def test_blocks_follow_the_chunks_and_files_are_touched_only_off_the_loop(rt):
    source, out = Spy(noise((96, 60, 60)), (8, 30, 60)), Spy(noise((96, 60, 60)), (4, 30, 60))
    await rt.map_blocks(plus_one, source, out=out)
    assert len(out.writes) >= 4
    assert all(z.start % 8 == y.start % 30 == x.start == 0 for z, y, x in out.writes)
    assert threading.get_ident() not in source.threads | out.threads


async def test_two_blocks_never_write_one_chunk_at_once(rt):
    busy, clashes = set(), []

    def slowly(box):
        chunks = set(range(box[0].start // 10, (box[0].stop + 9) // 10))
        clashes.extend(busy & chunks)
        busy.update(chunks)
        time.sleep(0.002)
        busy.difference_update(chunks)

    out = Spy(noise(200), (10,), slowly)
    await rt.map_blocks(plus_one, noise(200), out=out, block=3, per_device=4)
    assert not clashes
    assert_array_equal(out.array, noise(200) + 1)


async def test_in_place_no_chunk_is_read_while_it_is_written(rt):
    clashes = []

    def slowly(box):
        before = len(data.reads)
        time.sleep(0.005)
        clashes.extend(data.reads[before:])

    data = Spy(noise(200), (200,), slowly)
    await rt.map_blocks(plus_one, data, out=data, block=5)
    assert not clashes
    assert_array_equal(data.array, noise(200) + 1)


@pytest.mark.parametrize("how", ["failure", "cancellation"])
async def test_after_an_early_end_each_block_is_whole_or_untouched(rt, how):
    writing = []

    def slowly(box):
        writing.append(box)
        time.sleep(0.01)

    def fn(device, x):
        if len(writing) >= 6 and how == "failure":
            raise KeyError("no")
        return x + 1

    a, out = noise(400), Spy(np.zeros(400, "int32"), None, slowly)
    run = functools.partial(rt.map_blocks, fn, a, out=out, block=10)
    if how == "failure":
        with pytest.raises(KeyError):
            await run()
    else:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            await until(lambda: len(writing) >= 6)
            tasks.cancel_scope.cancel()
    assert 6 <= len(writing) == len(out.writes) < 40
    for ours, theirs in zip(out.array.reshape(40, 10), a.reshape(40, 10), strict=True):
        assert not ours.any() or (ours == theirs + 1).all()


async def test_a_full_disk_is_the_error_of_the_call(rt):
    def refuse(box):
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        await rt.map_blocks(plus_one, noise(99), out=Spy(noise(99), None, refuse))


@pytest.mark.limits(debug=True)
async def test_in_debug_mode_a_narrow_halo_raises(rt):
    a = noise((20, 24))
    with pytest.raises(aiocl.AccessError, match="the halo of 1 on axis 1 is too narrow"):
        await rt.map_blocks(smearing(1, 2), a, halo=1)
    assert_array_equal(await rt.map_blocks(smearing(1, 2), a, halo=(1, 2)), smear(a, (1, 2)))


@pytest.mark.limits(debug=True)
async def test_debug_mode_excuses_rounding_random_numbers_and_a_fixed_shape(rt):
    draws = itertools.count()

    def fixed(device, x):
        return x.reshape(4, 2).reshape(8) + 1

    a = noise(32, "float32")
    for fn in lambda _, x: x * (1 + 2e-8 * len(x)), lambda _, x: x + next(draws), fixed:
        assert (await rt.map_blocks(fn, a, block=8) >= a).all()


async def test_a_halo_and_a_block_may_be_given_by_axis_as_in_dask(rt):
    a = noise((20, 30))
    result = await rt.map_blocks(smearing(0, 3), a, halo={-1: 3}, block={1: 7})
    assert_array_equal(result, smear(a, (0, 3)))
    with pytest.raises(ValueError, match="halo: axis 2"):
        await rt.map_blocks(plus_one, a, halo={2: 1})


async def test_arrays_that_ops_still_need_are_refused(rt, store, gates):
    for kind in "npy", "h5py":
        busy, lent = store(kind, noise(8)), store(kind, noise(8))
        rt.zeros(8, "int32").read(out=busy, wait_for=gates.new())
        x = rt.array(lent, copy=False)
        with pytest.raises(ValueError, match="pending read is still writing"):
            await rt.map_blocks(plus_one, busy)
        with pytest.raises(ValueError, match="out is lent"):
            await rt.map_blocks(plus_one, noise(8), out=lent)
        gates.open()
        await rt.finish()
        assert_array_equal(await x.read(), noise(8))


async def test_other_handles_on_an_input_overlap_it(rt, store):
    zarr, data, stored = (
        pytest.importorskip("zarr"),
        store("h5py", noise(8)),
        store("zarr", noise(8)),
    )
    view = data.astype("i8") if hasattr(data.astype("i8"), "dtype") else data  # Not in an old h5py.
    for source, out in (view, data), (zarr.open(stored.store.root.as_uri()), stored):
        with pytest.raises(ValueError, match="out overlaps"):
            await rt.map_blocks(plus_one, source, out=out, halo=1)


async def test_a_masked_out_is_unmasked_and_a_dask_array_is_refused(rt):
    out = await rt.map_blocks(plus_one, noise(8), out=np.ma.masked_all(8, "int32"))
    assert_array_equal(out.filled(0), noise(8) + 1)
    with pytest.raises(TypeError, match="is a Dask array"):
        await rt.map_blocks(
            plus_one, out, out=pytest.importorskip("dask.array").zeros(8, dtype="i4")
        )


@pytest.mark.limits(memory_limit=1 << 20)
async def test_idempotent_blocks_outlive_the_device_of_the_first(rt, faults):
    faults.lose(rt.devices[0])
    a = noise(1 << 18)
    assert_array_equal(await rt.map_blocks(plus_one, a, idempotent=True), a + 1)


async def test_the_arrays_are_let_go_without_the_collector(rt):
    gc.disable()
    try:
        alive = weakref.ref(await rt.map_blocks(plus_one, noise(99), block=9))
        await until(lambda: alive() is None)
    finally:
        gc.enable()


@pytest.mark.limits(memory_limit=1 << 18, debug=True)
@pytest.mark.parametrize("block", [{0: -1}, (3, None, None)])
async def test_one_axis_is_kept_whole_while_the_others_are_chosen(rt, block):
    a = noise((3, 120, 100))
    result = await rt.map_blocks(lambda _, x: x - x[::-1], a, block=block)
    assert_array_equal(result, a - a[::-1])
