"""`map_blocks` on a cluster.

A job is a block of whole chunks of `out`, so no two workers write one chunk. The worker reads it
with its halo, and hands it to its runtime's `map_blocks`, which cuts it further if it must.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import anyio.to_thread
import numpy as np
from distributed import Client
from numpy.typing import DTypeLike, NDArray

from aiocl._features.blocks.mapping import BlockFunction, check_function
from aiocl._features.blocks.operands import WHAT, Lengths, Operands, relation
from aiocl._features.blocks.tiling import Boxes
from aiocl._features.dask import stores
from aiocl._features.dask.link import Link
from aiocl._features.dask.sending import MapCall, stream
from aiocl._features.jobs.reporting import Progress

_FOR_EACH_THREAD = 4  # Blocks.


async def map_blocks(
    client: Client,
    fn: BlockFunction,
    *arrays: Any,
    out: Any = None,
    halo: Lengths = 0,
    block: Lengths | None = None,
    dtype: DTypeLike | None = None,
    devices: str | None = None,
    workers: str | Iterable[str | int] | None = None,
    progress: Progress = False,
) -> Any:
    """`rt.map_blocks`, on the devices of a Dask cluster. A block may be computed twice.

    Args:
        client: A `distributed.Client`, asynchronous or not.
        fn: As for `rt.map_blocks`. It is pickled.
        arrays: Arrays that the workers can open themselves, such as zarr's on a shared disk.
        out: The workers write a zarr array in a folder or a remote store. The caller writes
            any other.
        halo: As for `rt.map_blocks`.
        block: As for `rt.map_blocks`, but rounded up to whole chunks of `out`.
        dtype: As for `rt.map_blocks`.
        devices: As for `map`.
        workers: As for `map`.
        progress: As for `map`.
    """
    link = Link(WHAT, client)
    check_function(fn)
    operands = Operands(arrays, out, halo, block, dtype)
    for number, array in enumerate(arrays, 1):
        if stores.is_only_here(array):
            raise TypeError(
                f"{WHAT}: array {number} is in this process, where the workers cannot open it. "
                "Save it with zarr, in a place that they can reach."
            )
        if out is not None and relation(array, out)[0]:
            raise ValueError(f"{WHAT}: out is array {number}, but a block may be computed twice.")
    if 0 in operands.shape:
        operands.prepare(operands.dtype or arrays[0].dtype)
        return operands.out
    threads = sum((await link.ask(client.nthreads)).values())
    sides = operands.grid.block_within(math.inf, _FOR_EACH_THREAD * max(threads, 1))
    sides = tuple(
        -(-side // chunk) * chunk for side, chunk in zip(sides, operands.chunks, strict=True)
    )
    shared = stores.anchored(out) if stores.workers_may_write(out) else None
    arrays = tuple(map(stores.anchored, arrays))
    options = (
        arrays,
        shared,
        operands.grid.halo,
        [side and -1 for side in operands.grid.fixed],
        operands.dtype,
        operands.is_forced,
    )
    job = functools.update_wrapper(functools.partial(_run_block, fn, *options), fn)
    boxes = Boxes(operands.grid, sides)
    call = MapCall(WHAT, client, job, boxes, devices, workers, progress, 2 * max(threads, 1))
    async with stream(call, ordered=False, bounded=True) as results:
        async for box, values in results:
            if values is not None:
                operands.prepare(values.dtype)
                await anyio.to_thread.run_sync(operands.write, box, values)
    return operands.out


async def _run_block(
    fn: BlockFunction,
    arrays: tuple[Any, ...],
    out: Any,
    halo: tuple[int, ...],
    block: list[int | None],
    dtype: np.dtype[Any] | None,
    is_forced: bool,
    device: Any,
    box: tuple[slice, ...],
) -> tuple[tuple[slice, ...], NDArray[Any] | None]:
    operands = Operands(arrays, out, halo, None, None)
    outer, inner = operands.grid.with_halo(box)
    for array in (*arrays, out):
        await anyio.to_thread.run_sync(stores.check_reachable, WHAT, array)
    hosts = await anyio.to_thread.run_sync(operands.read, outer)
    shape = hosts[0].shape
    result = await device.runtime.map_blocks(
        fn,
        *hosts,
        out=None if dtype is None else np.empty(shape, dtype),
        halo=halo,
        block=block,
        dtype=dtype if is_forced else None,
        devices=device,
    )
    if out is None:
        return box, result[inner]
    await anyio.to_thread.run_sync(operands.write, box, result[inner])
    return box, None
