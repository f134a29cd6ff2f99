"""The search example's index, against NumPy."""

import anyio
import numpy as np
import pytest

import aiocl
from examples.search_service.index import BadInput, open_index

pytestmark = pytest.mark.anyio


def whole_numbers(*shape):
    """Their distances are exact in float32, and often tie."""
    return np.random.default_rng(0).integers(-3, 4, shape).astype("float32")


def assert_as_numpy(found, matrix, query, k):
    distances = ((matrix - query) ** 2).sum(axis=1)
    nearest = np.argsort(distances, kind="stable")[:k]
    assert found.rows.tolist() == nearest.tolist()
    np.testing.assert_allclose(found.distances, distances[nearest], rtol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (7, 3), (257, 8), (70_001, 13)], ids=str)
async def test_results_equal_numpys_alone_and_in_batches(rt, shape):
    matrix = whole_numbers(*shape)

    async def check(query, k):
        assert_as_numpy(await index.search(query, k), matrix, query, k)

    async with open_index(rt, np.asfortranarray(matrix, ">i2")) as index:
        await check(matrix[-1], 100)
        async with anyio.create_task_group() as tasks:
            for k, query in enumerate(whole_numbers(21, shape[1]), 1):
                tasks.start_soon(check, query, k)


async def test_an_update_moves_one_row_to_each_device(rt):
    matrix = np.random.default_rng(0).standard_normal((1000, 24), np.float32)
    async with open_index(rt, matrix) as index:
        before = rt.stats().devices
        matrix[500] = 0.5
        await index.update(500, matrix[500])
        for old, new in zip(before, rt.stats().devices, strict=True):
            assert new.bytes_in - old.bytes_in == matrix[500].nbytes
        for device in rt.devices:
            (found,) = await index.search_batch(device, [(matrix[500], 5)])
            assert_as_numpy(found, matrix, matrix[500], 5)


async def test_searches_are_answered_in_the_middle_of_a_bulk_update(rt, monkeypatch):
    monkeypatch.setattr("examples.search_service.index.BULK_PIECE", 32)
    matrix, new, nearest = whole_numbers(1000, 8), np.full((900, 8), 40), []
    new[::9] = 50  # So that the searches tell how far it is, from its start to its end.
    async with open_index(rt, matrix) as index:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(index.update_many, 100, new)
            while not nearest or nearest[-1] < 100:
                nearest.append((await index.search(new[0], 100)).distances.tolist().count(0))
        matrix[100:] = new
        assert_as_numpy(await index.search([0] * 8, 100), matrix, 0, 100)
        for first, vectors in [(101, new), (-1, new), (0, [[1] * 7]), (0, [[1], []]), (0, [])]:
            with pytest.raises(BadInput):
                await index.update_many(first, vectors)
    assert any(0 < count < 100 for count in nearest)


async def test_an_update_outlives_a_failed_write_and_a_lost_device(rt, faults):
    matrix = whole_numbers(50, 8)
    async with open_index(rt, matrix) as index:
        faults.refuse("write", -54)
        await index.update(3, [50] * 8)
        faults.lose(rt.devices[0])
        await index.update(4, [51] * 8)
        for _ in range(4):
            assert (await index.search([50] * 8, 2)).rows.tolist() == [3, 4]
        faults.lose(rt.devices[1])
        with pytest.raises(aiocl.DeviceLostError):
            await index.search([50] * 8)


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ([1.0], "shape"),
        ([[]], "shape"),
        ([[np.nan]], "NaN"),
        ([[1e300]], "beyond"),
        ([[1j]], "real"),
    ],
)
async def test_a_bad_matrix_is_refused(rt, matrix, cause):
    with pytest.raises(BadInput, match=cause):
        async with open_index(rt, np.array(matrix)):
            pass
