"""Jobs on a Dask cluster that stays as it is. One cluster serves them all."""

import asyncio
import functools
import itertools
import threading

import anyio
import h5py
import numpy as np
import pytest
import pytest_asyncio

import aiocl
from tests.dask_support import (
    ADD,
    appears,
    distributed,
    double,
    drained,
    echo,
    held_in,
    local_cluster,
    marks,
    pids,
)
from tests.large.support import noise, plus_one, smear, smearing
from tests.support import run_python, until

pytestmark = pytest.mark.asyncio


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(2) as cluster:
        yield cluster


@pytest_asyncio.fixture
async def client(cluster):
    async with distributed.Client(cluster.scheduler_address, asynchronous=True) as client:
        yield client
        await drained(client)


async def test_the_job_of_a_local_map_runs_unchanged(client):
    async with aiocl.Runtime(aiocl.find_devices()[:1]) as rt:
        local = await rt.map(double, range(150))
    assert await aiocl.dask.map(client, double, range(150)) == local == list(range(0, 300, 2))


async def test_a_blocking_client_serves_too(cluster):
    with distributed.Client(cluster.scheduler_address, set_as_default=False) as client:
        assert await aiocl.dask.map(client, double, [1, 2, 3]) == [2, 4, 6]
        async with aiocl.dask.share(client, [1, 2]) as shared:

            async def total(device, buffer):
                return (await buffer.read()).sum()

            assert await aiocl.dask.map(client, total, [shared]) == [3]


async def test_items_may_be_none_at_all_or_come_asynchronously(client):
    async def source():
        for item in range(5):
            yield item

    assert await aiocl.dask.map(client, echo, []) == []
    assert await aiocl.dask.map(client, echo, source()) == [0, 1, 2, 3, 4]


async def test_items_that_look_like_dask_tasks_stay_as_they_are(client):
    items = [(len, [1, 2]), {"a": ("x", 0)}, None, None, ValueError]
    assert await aiocl.dask.map(client, echo, items) == items


async def test_large_arrays_go_there_and_back_and_stay_writable(client):
    arrays = [np.full(1 << 19, n, "int32") for n in range(8)]
    results = await aiocl.dask.map(client, echo, arrays)
    np.testing.assert_array_equal(results, arrays)
    assert all(result.flags.writeable for result in results)


async def test_each_worker_keeps_one_runtime_and_one_build_across_calls(client):
    async def identify(device, item):
        program = await device.runtime.build(ADD)
        kept = vars(distributed.get_worker()).setdefault("kept", (device.runtime, program))
        on_its_loop = distributed.get_worker().loop.asyncio_loop is asyncio.get_running_loop()
        return kept[0] is device.runtime and kept[1] is program and on_its_loop

    for _ in range(2):
        assert await aiocl.dask.map(client, identify, range(10)) == [True] * 10


async def test_calls_run_side_by_side(client):
    calls = [aiocl.dask.map(client, echo, range(n, n + 20)) for n in range(3)]
    assert await asyncio.gather(*calls) == [list(range(n, n + 20)) for n in range(3)]


async def test_progress_counts_every_job(client):
    counts = []
    await aiocl.dask.map(client, echo, range(4), progress=lambda *count: counts.append(count))
    assert counts == [(1, 4), (2, 4), (3, 4), (4, 4)]


async def test_workers_can_be_named(client):
    async def where(device, item):
        return distributed.get_worker().name

    assert await aiocl.dask.map(client, where, range(6), workers=[1]) == [1] * 6


@pytest.mark.parametrize("in_flight", [1, 5, None])
async def test_imap_draws_a_bounded_number_ahead_of_its_reader(client, in_flight):
    drawn = []
    endless = (drawn.append(n) or n for n in itertools.count())
    async with aiocl.dask.imap(client, echo, endless, in_flight=in_flight) as results:
        for expected in range(25):
            assert await anext(results) == expected
            await anyio.sleep(0.002)
            assert len(drawn) <= expected + 1 + (in_flight or 16 * 4)


async def test_unordered_results_pass_a_slow_job(client, tmp_path):
    async def job(device, item):
        if item == 0:
            await appears(tmp_path / "go")
        return item

    async with aiocl.dask.imap(client, job, range(2), ordered=False) as results:
        assert await anext(results) == 1
        (tmp_path / "go").touch()
        assert [result async for result in results] == [0]


async def test_a_build_error_arrives_with_its_log_however_long(client):
    async def build(device, item):
        await device.runtime.build(f"kernel void k() {{ {'unheard_of_' * 1200}; }}")

    with pytest.raises(aiocl.BuildError, match="Raised on Dask worker") as caught:
        await aiocl.dask.map(client, build, [0])
    assert "unheard_of_" * 1000 in caught.value.log


async def test_a_device_error_arrives_with_its_type_and_code(client):
    async def exhaust(device, item):
        raise aiocl.OutOfMemoryError("No room.", device, -4)

    with pytest.raises(aiocl.OutOfMemoryError, match="in exhaust") as caught:
        await aiocl.dask.map(client, exhaust, [0])
    assert (caught.value.code, str(caught.value)) == (-4, "No room.")


async def test_errors_that_pickle_badly_still_arrive(client):
    class PickyError(Exception):
        def __init__(self, row, column):
            super().__init__(f"bad cell {row}:{column}")
            self.row = row

    async def fail(device, item):
        raise PickyError(item, 2) if item else ValueError("locked", threading.Lock())

    with pytest.raises(PickyError, match="bad cell 7:2") as caught:
        await aiocl.dask.map(client, fail, [7])
    assert caught.value.row == 7
    with pytest.raises(aiocl.Error, match="ValueError.*locked.*cannot be pickled"):
        await aiocl.dask.map(client, fail, [0])


async def test_the_first_error_cancels_the_other_jobs(client, tmp_path):
    held = held_in(tmp_path)

    async def job(device, item):
        if item:
            return await held(device, item)
        await until(lambda: pids(tmp_path))
        raise KeyError("first")

    with pytest.raises(KeyError, match="first"):
        await aiocl.dask.map(client, job, range(50))
    await drained(client)
    assert marks(tmp_path, "cancelled") == marks(tmp_path, "started") != set()


async def test_an_error_of_the_items_is_raised_bare(client):
    with pytest.raises(ZeroDivisionError):
        await aiocl.dask.map(client, echo, (1 // n for n in (2, 1, 0)))


@pytest.mark.parametrize("how", ["task", "scope", "leaving imap"])
async def test_cancelling_the_call_cancels_its_running_and_waiting_jobs(client, tmp_path, how):
    arguments = client, held_in(tmp_path), range(40)
    started = functools.partial(until, lambda: len(pids(tmp_path)) == 2)
    if how == "task":
        task = asyncio.create_task(aiocl.dask.map(*arguments))
        await started()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    elif how == "scope":
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(aiocl.dask.map, *arguments)
            await started()
            tasks.cancel_scope.cancel()
    else:
        async with aiocl.dask.imap(*arguments):
            await started()
    await drained(client)
    assert marks(tmp_path, "cancelled") == marks(tmp_path, "started")
    assert await aiocl.dask.map(client, double, [4]) == [8]


async def test_closing_the_client_ends_the_call_and_its_jobs(cluster, client, tmp_path):
    async with distributed.Client(cluster.scheduler_address, asynchronous=True) as other:
        task = asyncio.create_task(aiocl.dask.map(other, held_in(tmp_path), range(10)))
        await until(lambda: pids(tmp_path))
    with pytest.raises(ConnectionError):
        await task
    await drained(client)
    assert marks(tmp_path, "cancelled") == marks(tmp_path, "started")


@pytest.mark.parametrize("what", ["buffer", "op"])
async def test_returning_a_buffer_or_an_op_says_to_read_it_first(client, what):
    async def job(device, item):
        x = device.runtime.zeros(1, "int32")
        return {"result": x if what == "buffer" else x.read()}

    with pytest.raises(TypeError, match="(?i)job's result.*read it.* first"):
        await aiocl.dask.map(client, job, [0])


async def test_passing_a_buffer_or_an_op_says_to_read_it_first(client):
    async with aiocl.Runtime(aiocl.find_devices()[:1]) as rt:
        x = rt.zeros(1, "int32")
        for item in (x, [x.read()]):
            with pytest.raises(TypeError, match="(?i)item 1.*read it.* first"):
                await aiocl.dask.map(client, echo, [0, item])
        with pytest.raises(TypeError, match="(?i)fn.*read it first"):
            await aiocl.dask.map(client, functools.partial(echo, table=x), [0])


async def test_devices_narrows_the_choice_and_names_a_worker_without_a_match(client):
    async def kind(device, item):
        return device.kind

    assert await aiocl.dask.map(client, kind, range(4), devices="cpu") == ["cpu"] * 4
    with pytest.raises(aiocl.NoDeviceError, match=r"worker \d \(tcp://127.*'abacus'. It has: "):
        await aiocl.dask.map(client, kind, [0], devices="abacus")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"client": "tcp://127.0.0.1:8786"}, TypeError, "distributed.Client"),
        ({"fn": 3}, TypeError, "async def"),
        ({"fn": lambda device, item: item}, TypeError, "async def"),
        ({"items": 3}, TypeError, "iterable"),
        ({"devices": [0]}, TypeError, "devices must be"),
        ({"workers": []}, ValueError, "workers is empty"),
        ({"workers": 1.5}, TypeError, "names or addresses"),
        ({"progress": "yes"}, TypeError, "progress"),
        ({"in_flight": 0}, ValueError, "in_flight"),
    ],
)
async def test_misuse_is_named(client, change, error, words):
    with pytest.raises(error, match=words):
        async with aiocl.dask.imap(**{"client": client, "fn": echo, "items": [0], **change}) as r:
            await anext(r)


async def test_trio_is_told_that_dask_needs_asyncio(client):
    trio = pytest.importorskip("trio")
    with pytest.raises(RuntimeError, match="needs asyncio"):
        await asyncio.to_thread(trio.run, aiocl.dask.map, client, echo, [0])


def shared_names(dask_worker):
    return [name for name in dask_worker.plugins if name.startswith("aiocl-shared")]


async def test_a_shared_array_reaches_each_device_once_across_calls(client):
    table = np.arange(1 << 16, dtype="int32")

    async def look_up(device, index, table):
        rt = device.runtime
        before = rt.stats().devices[device.index].bytes_in
        first = vars(distributed.get_worker()).setdefault("before", {})
        baseline = first.setdefault(device.index, before)
        row = rt.empty(1, "int32")
        device.prefetch(table)
        device.copy(row, table[index : index + 1])
        value = int((await row.read())[0])
        await rt.finish()
        return value, rt.stats().devices[device.index].bytes_in - baseline

    async with aiocl.dask.share(client, table) as shared:
        assert (shared.shape, shared.dtype) == (table.shape, table.dtype)
        job = functools.partial(look_up, table=shared)
        for _ in range(2):
            results = await aiocl.dask.map(client, job, range(20))
            assert [value for value, _ in results] == list(range(20))
            assert all(arrived <= table.nbytes + 80 for _, arrived in results)
    assert not any((await client.run(shared_names)).values())
    with pytest.raises(aiocl.ClosedError, match="shared array is gone"):
        await aiocl.dask.map(client, job, [0])


async def test_what_cannot_be_shared_is_refused(client):
    with pytest.raises(TypeError, match="Python objects"):
        await aiocl.dask.share(client, [object()]).__aenter__()
    with pytest.raises(ValueError, match="in parts"):
        await aiocl.dask.share(client, np.broadcast_to(np.int8(0), 1 << 31)).__aenter__()


async def test_a_client_that_dies_leaves_no_shared_array_behind(cluster, client):
    code = f"""
        import asyncio, os, aiocl, distributed
        async def main():
            client = await distributed.Client({cluster.scheduler_address!r}, asynchronous=True)
            async with aiocl.dask.share(client, [1, 2, 3]):
                os._exit(7)
        asyncio.run(main())
    """
    assert (await asyncio.to_thread(run_python, code)).returncode == 7
    while any((await client.run(shared_names)).values()):
        await anyio.sleep(0.01)


@pytest.mark.parametrize("ending", [StopAsyncIteration, StopIteration])
async def test_a_job_that_raises_an_ending_does_not_end_the_results(client, ending):
    async def job(device, item):
        if item == 2:
            raise ending
        return item

    with pytest.raises(RuntimeError, match=ending.__name__):
        await aiocl.dask.map(client, job, range(5))
    with pytest.raises(RuntimeError, match=ending.__name__):
        async with aiocl.dask.imap(client, job, range(5)) as results:
            async for _ in results:
                pass


async def test_results_that_are_read_after_the_block_are_an_error(client):
    async with aiocl.dask.imap(client, echo, range(5)) as results:
        assert await anext(results) == 0
    with pytest.raises(aiocl.ClosedError, match="inside the `async with`"):
        await anext(results)


@pytest.mark.parametrize("block", [None, 5])
async def test_map_blocks_goes_from_one_zarr_array_to_another(client, tmp_path, block):
    zarr, a = pytest.importorskip("zarr"), noise((60, 40))
    source = zarr.create_array(tmp_path / "in", data=a, chunks=(16, 16))
    out = zarr.create_array(tmp_path / "out", data=0 * a, chunks=(12, 20))
    run = functools.partial(aiocl.dask.map_blocks, client, smearing(2, 1), halo=(2, 1), block=block)
    assert await run(source, out=out) is out
    np.testing.assert_array_equal(out[...], smear(a, (2, 1)))
    np.testing.assert_array_equal(await run(source), smear(a, (2, 1)), strict=True)


async def test_map_blocks_refuses_what_workers_cannot_open_or_may_compute_twice(client, tmp_path):
    zarr, a = pytest.importorskip("zarr"), noise(8)
    source = zarr.create_array(tmp_path / "in", data=a)
    with h5py.File(tmp_path / "h", "w") as file:
        for local in a, zarr.array(a), file.create_dataset("a", data=a):
            with pytest.raises(TypeError, match="where the workers cannot open it"):
                await aiocl.dask.map_blocks(client, plus_one, local)
        await aiocl.dask.map_blocks(client, plus_one, source, out=file["a"])
        np.testing.assert_array_equal(file["a"][...], a + 1)
    with pytest.raises(ValueError, match="computed twice"):
        await aiocl.dask.map_blocks(client, plus_one, source, out=source)
    with pytest.raises(ValueError, match="must keep the shape"):
        await aiocl.dask.map_blocks(client, lambda _, x: x[1:], source)


async def test_map_blocks_finds_relative_paths_and_writes_a_zip_itself(
    client, tmp_path, monkeypatch
):
    zarr, a = pytest.importorskip("zarr"), noise(40)
    monkeypatch.chdir(tmp_path)
    source, out = (zarr.create_array(name, data=a, chunks=(5,)) for name in ("in", "out"))
    await aiocl.dask.map_blocks(client, plus_one, source, out=out)
    np.testing.assert_array_equal(out[...], a + 1)
    with zarr.storage.ZipStore("out.zip", mode="w") as store:
        out = zarr.create_array(store, shape=(40,), dtype="int32", chunks=(5,))
        await aiocl.dask.map_blocks(client, plus_one, source, out=out)
    with zarr.storage.ZipStore("out.zip") as store:
        np.testing.assert_array_equal(zarr.open_array(store, mode="r")[...], a + 1)
    with pytest.raises(FileNotFoundError, match="this worker finds no array"):
        await aiocl.dask.map_blocks(client, plus_one, zarr.create_array("memory://x", data=a))
