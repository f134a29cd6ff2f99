"""The search service beside the same service on pyopencl and `to_thread`."""

from __future__ import annotations

import asyncio
import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike

import aiocl
from benchmarks.harness import Report, Row, is_gpu, main_device, race
from examples.search_service import index as example
from examples.search_service.index import GROUP, MAX_K, Floats, Neighbours, open_index

CALLERS = 64
DIMS = 128
THREADS = 2, 4, 16  # The baseline gets whichever suits it best.
SECONDS = 0.3


def make_matrix(device: cl.Device) -> Floats:
    rows = 200_000 if is_gpu(device) else 50_000
    return np.random.default_rng(0).standard_normal((rows, DIMS), np.float32)


class RawIndex:
    """The same kernels, one query at a time. Each thread keeps its queue and its buffers."""

    def __init__(self, device: cl.Device, matrix: Floats, threads: int) -> None:
        self.device, self.context = device, cl.Context([device])
        self.rows = len(matrix)
        self.program = cl.Program(self.context, example.KERNELS.read_text())
        self.program.build(["-DTILE=1", f"-DGROUP={GROUP}"])
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        self.matrix = cl.Buffer(self.context, flags, hostbuf=matrix)
        self.mine = threading.local()
        self.lock = threading.Lock()
        self.threads = ThreadPoolExecutor(threads, initializer=self._prepare)

    def _prepare(self) -> None:
        mine, number = self.mine, np.int32
        with self.lock:  # pyopencl generates code for each kernel, which is not thread-safe.
            mine.queue = cl.CommandQueue(self.context, self.device)
            mine.measure = cl.Kernel(self.program, "measure")
            mine.measure.set_scalar_arg_dtypes([None, number, number, None, number, None])
            mine.nearest = cl.Kernel(self.program, "nearest")
            mine.nearest.set_scalar_arg_dtypes([None, number, number, None])
        mine.query, mine.distances, mine.keys = (
            cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)
            for nbytes in (4 * DIMS, 4 * self.rows, 8 * MAX_K)
        )

    def _search(self, query: Floats, k: int) -> Neighbours:
        mine, rows, keys = self.mine, self.rows, np.empty(k, np.uint64)
        queue, size = mine.queue, (rows + -rows % GROUP, 1)
        write = cl.enqueue_copy(queue, mine.query, query, is_blocking=False)
        mine.measure(
            queue, size, (GROUP, 1), self.matrix, rows, DIMS // 8, mine.query, 1, mine.distances
        )
        mine.nearest(queue, (GROUP,), (GROUP,), mine.distances, rows, k, mine.keys)
        cl.enqueue_copy(queue, keys, mine.keys)
        del write  # Dropping it earlier would wait for it.
        return Neighbours(*example.unpack(keys))

    async def search(self, vector: ArrayLike, k: int = 10) -> Neighbours:
        query = example.checked("The vector", np.asarray(vector))
        # What to_thread does, with a pool of a chosen size.
        return await asyncio.get_running_loop().run_in_executor(
            self.threads, self._search, query, k
        )


async def seconds_per_query(index: RawIndex | example.Index, queries: Floats) -> float:
    start, answered = time.perf_counter(), itertools.count()

    async def caller(query: Floats) -> None:
        while time.perf_counter() < start + SECONDS:
            await index.search(query)
            next(answered)

    await asyncio.gather(*map(caller, queries))
    return (time.perf_counter() - start) / next(answered)


async def run(report: Report) -> None:
    device = main_device()
    matrix = make_matrix(device)
    queries = np.random.default_rng(1).standard_normal((CALLERS, DIMS), np.float32)
    raw = {f"{threads} threads": RawIndex(device, matrix, threads) for threads in THREADS}
    async with (
        aiocl.Runtime([device]) as rt,
        open_index(rt, matrix) as batched,
        open_index(rt, matrix, max_batch=1) as single,
    ):
        indexes = {"batched": batched, "single": single, **raw}
        nearest = [np.argsort(((matrix - q) ** 2).sum(axis=1))[:10] for q in queries[:4]]
        for name, index in indexes.items():
            found = await asyncio.gather(*map(index.search, queries[:4]))
            if not np.array_equal([each.rows for each in found], nearest):
                raise AssertionError(f"{name} does not give NumPy's answers")
        times = await race(
            {n: functools.partial(seconds_per_query, i, queries) for n, i in indexes.items()}, 5
        )
    for index in raw.values():
        index.threads.shutdown()

    best = min(raw, key=times.__getitem__)
    for name, rival, note in [("to_thread", best, f", {best}"), ("unbatched aiocl", "single", "")]:
        report(
            Row(
                f"search, {CALLERS} callers: batched queries/s / {name}",
                times[rival] / times["batched"],
                target=">= 5" if is_gpu(device) else "",
                detail=f"{1 / times['batched']:,.0f} and {1 / times[rival]:,.0f} queries/s on "
                f"{len(matrix):,} x {DIMS}{note}",
            )
        )

    if missing := [m for m in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(m)]:
        print(f"search over HTTP is skipped: {', '.join(missing)} not installed.", flush=True)
        return
    from benchmarks import search_http

    await search_http.compare(report, queries[0], int(best.split()[0]))
