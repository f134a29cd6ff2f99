"""The search itself, with no HTTP in it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
import numpy as np
from numpy.typing import ArrayLike, NDArray

import aiocl

KERNELS = Path(__file__).with_name("search.cl")
TILE = 8  # Queries that share one pass over the matrix.
GROUP = 256
MAX_K = 100
MAX_VALUE = 1e15  # Beyond this, a squared distance could overflow float32.
WRITE_ATTEMPTS = 5
BULK_PIECE = 1 << 18  # Bytes. A search may have to wait for one such piece of a bulk update.

Floats = NDArray[np.float32]


class BadInput(ValueError):
    """The caller's mistake."""


class Neighbours(NamedTuple):
    rows: NDArray[np.uint32]
    distances: Floats  # Squared Euclidean, nearest first. Of equals, the lower row is first.


def checked(what: str, values: NDArray[np.generic]) -> Floats:
    """As float32, with zeros to make whole float8s."""
    if values.dtype.kind not in "fiu":
        raise BadInput(f"{what} must hold real numbers, not {values.dtype}.")
    if not -MAX_VALUE <= float(values.min()) <= float(values.max()) <= MAX_VALUE:
        cause = "NaN" if np.isnan(values).any() else f"infinity or a value beyond {MAX_VALUE:g}"
        raise BadInput(f"{what} holds {cause}.")
    length = values.shape[-1]
    padded = np.zeros((*values.shape[:-1], length + -length % 8), np.float32)
    padded[..., :length] = values
    return padded


def check_matrix(matrix: NDArray[np.generic]) -> Floats:
    if matrix.ndim != 2 or not matrix.size:
        raise BadInput(f"The matrix must have rows and columns, not the shape {matrix.shape}.")
    return checked("The matrix", matrix)


def unpack(keys: NDArray[np.uint64]) -> tuple[NDArray[np.uint32], Floats]:
    return keys.astype(np.uint32), (keys >> 32).astype(np.uint32).view(np.float32)


class Index:
    """Make one with `open_index`."""

    def __init__(
        self, rt: aiocl.Runtime, matrix: Floats, dims: int, max_batch: int, max_waiting: int
    ) -> None:
        self.rt = rt
        self.rows, self.dims = len(matrix), dims
        # A buffer for each device, so that a lost device never had the only copy of a row.
        self.matrices = {device: rt.array(matrix, copy=False) for device in rt.devices}
        self.programs: dict[int, aiocl.Program] = {}
        self.batcher = aiocl.Batcher(
            rt, self.search_batch, max_size=max_batch, max_waiting=max_waiting
        )
        self.updating = anyio.Lock()

    async def search(self, vector: ArrayLike, k: int = 10) -> Neighbours:
        """The `k` nearest rows, or all of them if there are fewer."""
        if not 1 <= k <= MAX_K:
            raise BadInput(f"k must be from 1 to {MAX_K}, not {k}.")
        return await self.batcher((self.check_vector(vector), min(k, self.rows)))

    async def update(self, row: int, vector: ArrayLike) -> None:
        """Replace a row. A search sees all of the old one or all of the new one."""
        if not 0 <= row < self.rows:
            raise BadInput(f"The row must be from 0 to {self.rows - 1}, not {row}.")
        await self.write(row, self.check_vector(vector)[np.newaxis])

    async def update_many(self, first: int, vectors: ArrayLike) -> None:
        """Replace the rows from `first` on, behind the searches. These may see some of them."""
        try:
            values = np.asarray(vectors)
        except ValueError:
            raise BadInput(f"The vectors must all have length {self.dims}.") from None
        if values.shape[1:] != (self.dims,) or not len(values):
            raise BadInput(
                f"The vectors must be rows of {self.dims}, not the shape {values.shape}."
            )
        if not 0 <= first <= self.rows - len(values):
            raise BadInput(f"{len(values)} rows from {first} on are not among the {self.rows}.")
        values = await anyio.to_thread.run_sync(checked, "The vectors", values)
        step = max(BULK_PIECE // values[0].nbytes, 1)
        # A search comes after every write that was enqueued before it, whatever their priorities.
        # So only one piece is enqueued at a time.
        async with self.rt.scope(priority=-1):
            for at in range(0, len(values), step):
                await self.write(first + at, values[at : at + step])

    async def write(self, first: int, values: Floats) -> None:
        async with self.updating:
            # A failed write spoils its rows until the next one, so see it through.
            with anyio.CancelScope(shield=True):
                await self.write_everywhere(slice(first, first + len(values)), values)

    async def write_everywhere(self, rows: slice, values: Floats) -> None:
        devices, errors = list(self.rt.devices), []
        for _ in range(WRITE_ATTEMPTS):
            writes = {d: d.write(self.matrices[d][rows], values) for d in devices if not d.lost}
            for device, write in writes.items():
                try:
                    await write
                    devices.remove(device)
                except aiocl.DeviceError as error:
                    errors.append(error)
            if all(device.lost for device in self.rt.devices):
                raise aiocl.DeviceLostError("Every device has been lost.")
            if all(device.lost for device in devices):
                return
        raise errors[-1]

    def check_vector(self, vector: ArrayLike) -> Floats:
        values = np.asarray(vector)
        if values.shape != (self.dims,):
            got = len(values) if values.ndim == 1 else f"the shape {values.shape}"
            raise BadInput(f"The vector must have length {self.dims}, not {got}.")
        return checked("The vector", values)

    async def search_batch(
        self, device: aiocl.Device, batch: list[tuple[Floats, int]]
    ) -> list[Neighbours]:
        rt, matrix, rows, count = self.rt, self.matrices[device], self.rows, len(batch)
        tile = TILE if count > 1 else 1
        program, most = self.programs[tile], max(k for _, k in batch)
        queries = np.zeros((count + -count % tile, matrix.shape[1]), np.float32)
        queries[:count] = [vector for vector, _ in batch]
        distances, keys = rt.empty((count, rows), "float32"), rt.empty((count, most), "uint64")

        # A fixed local size, since some drivers compile again for each new one.
        size, width = (rows + -rows % GROUP, len(queries) // tile), matrix.shape[1] // 8
        program.measure(
            device, size, (GROUP, 1), matrix, rows, width, rt.array(queries), count, distances
        )
        program.nearest(device, (count * GROUP,), (GROUP,), distances, rows, most, keys)
        found, squares = unpack(await keys.read())
        return [Neighbours(found[i, :k], squares[i, :k]) for i, (_, k) in enumerate(batch)]


@asynccontextmanager
async def open_index(
    rt: aiocl.Runtime, matrix: NDArray[np.generic], *, max_batch: int = 64, max_waiting: int = 1024
) -> AsyncIterator[Index]:
    """Put `matrix` on every device, and warm each one up."""
    padded = await anyio.to_thread.run_sync(check_matrix, matrix)
    index = Index(rt, padded, matrix.shape[1], max_batch, max_waiting)
    for tile in (1, TILE):
        index.programs[tile] = await rt.build(KERNELS, defines={"TILE": tile, "GROUP": GROUP})
        for device in rt.devices:
            await index.search_batch(device, [(padded[0], 1)] * tile)
    async with index.batcher:
        yield index
