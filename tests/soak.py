"""A service under load, with cancellations and driver failures: python -m tests.soak

It fails on a wrong answer, a hang, or growth in memory, threads or file descriptors.
"""

import argparse
import collections
import contextlib
import faulthandler
import gc
import logging
import os
import random
import time

os.environ.setdefault("POCL_AFFINITY", "1")

import anyio
import numpy as np
import psutil
import pytest

import aiocl
from examples.search_service.index import open_index
from tests.support import SOURCE, Faults, imitate_gpu, ints, two_devices

CALLERS = 48
CANCELLED = 0.2
FAULTY = 0.002  # Of the driver's calls, for each of the two ways to fail.
HANG_SECONDS = 60
MAX_GROWTH = {"MB": 10, "threads": 0, "descriptors": 1}  # The alarm is made at its first use.
ROUNDS = 10
ROWS, DIMS, SIZE = 400, 16, 256
REFUSED, OUT_OF_MEMORY = -54, -4


class Service:
    """Four kinds of request. Each checks its answer."""

    def __init__(self, rt, program, index, matrix):
        self.rt, self.program, self.index, self.matrix = rt, program, index, matrix
        self.table = rt.array(ints(SIZE))

    async def search(self, caller):
        query, k = self.matrix[random.randrange(CALLERS, ROWS)] + 1, random.randint(1, 8)
        found = await self.index.search(query, k)
        distances = ((self.matrix[CALLERS:] - query) ** 2).sum(axis=1)
        nearest = np.argsort(distances, kind="stable")[:k]
        assert (found.rows == nearest + CALLERS).all()
        assert (found.distances == distances[nearest]).all()

    async def update(self, caller):
        """Each caller owns a row, far from all the others."""
        vector = np.full(DIMS, 1000 * (caller + 1) + random.randrange(100))
        await self.index.update(caller, vector)
        found = await self.index.search(vector, 1)
        assert (found.rows[0], found.distances[0]) == (caller, 0)

    async def job(self, caller):
        start = random.randrange(10**6)
        result = await self.rt.run(self._job, start, idempotent=bool(caller % 2))
        assert (result == 3 * ints(SIZE, start) + ints(SIZE)).all()

    async def _job(self, device, start):
        x = self.rt.empty(SIZE, "int32")
        device.write(x, ints(SIZE, start))
        self.program.mix_in(device, (SIZE,), None, self.table, x)
        return await x.read()

    async def chain(self, caller):
        (a, b), start = random.sample(self.rt.devices, 2), random.randrange(10**6)
        await self.rt.throttle()
        async with self.rt.scope():
            x = self.rt.array(ints(SIZE, start))
            self.program.add(a, (SIZE,), None, x, 5)
            self.program.mix_in(b, (SIZE,), None, self.table, x)
            assert (await x.read() == 3 * ints(SIZE, start + 5) + ints(SIZE)).all()


class Load:
    def __init__(self, service):
        self.kinds = [service.search] * 7 + [service.update] + [service.job, service.chain] * 6
        self.counts = collections.Counter()
        self.latency = 0.001

    async def run(self, requests):
        tickets = iter(range(requests))

        async def call(caller):
            for _ in tickets:
                with anyio.fail_after(HANG_SECONDS):
                    self.counts[await self.request(caller)] += 1

        async with anyio.create_task_group() as tasks:
            for caller in range(CALLERS):
                tasks.start_soon(call, caller)

    async def request(self, caller):
        # A deadline may come too late, so set more while the share is short of its target.
        short = self.counts["cancelled"] < CANCELLED * self.counts.total()
        doomed = random.random() < (0.8 if short else 0.15)
        start = time.perf_counter()
        with anyio.move_on_after(random.uniform(0, self.latency) if doomed else None):
            try:
                await random.choice(self.kinds)(caller)
            except aiocl.DeviceError:
                return "failed"
            self.latency += 0.05 * (time.perf_counter() - start - self.latency)
            return "answered"
        return "cancelled"


def inject(faults, injected):
    def now(*_):
        strike = injected["on"] and random.random() < FAULTY
        injected["count"] += strike
        return strike

    for call in ("launch", "write", "read"):
        faults.refuse(call, REFUSED, times=-1, when=now)
        faults.fail(call, REFUSED, times=-1, when=now)
    faults.refuse("allocate", OUT_OF_MEMORY, times=-1, when=now)


def usage():
    gc.collect()
    process = psutil.Process()
    return {
        "MB": round(process.memory_info().rss / 1e6, 1),
        "threads": process.num_threads(),
        "descriptors": process.num_handles() if os.name == "nt" else process.num_fds(),
    }


async def soak(requests, faults):
    matrix = np.random.default_rng(0).integers(-8, 8, (ROWS, DIMS)).astype("float32")
    matrix[:CALLERS] = -1000
    injected, samples = collections.Counter(), []
    inject(faults, injected)
    async with aiocl.Runtime(two_devices()) as rt, open_index(rt, matrix) as index:
        service = Service(rt, await rt.build(SOURCE), index, matrix)
        for device in rt.devices:
            await device.prefetch(service.table)
        # The copy threads take their slabs at their first copy, which might come in any round.
        await rt.devices[0].write(rt.empty(1 << 22, "int32"), np.zeros(1 << 22, "int32"))
        load = Load(service)
        for number in range(ROUNDS):
            injected["on"] = True
            await load.run((requests + number) // ROUNDS)
            # A cancelled request's failure is seen by nobody, and so is reported here.
            with anyio.fail_after(HANG_SECONDS), contextlib.suppress(aiocl.DeviceError):
                await rt.finish()
            injected["on"] = False
            faults._statuses.clear()  # The wrapper's own history.
            assert rt.stats().pending == 0
            samples.append(usage())
            print(f"{load.counts.total():>9,}", dict(load.counts), samples[-1], flush=True)
        for caller in range(CALLERS):  # All the shared data is intact.
            for kind in (service.search, service.update, service.job, service.chain):
                await kind(caller)

    counts = load.counts
    print(f"{injected['count']:,} driver failures were injected.")
    assert injected["count"], "too few requests to meet a failure"
    assert abs(counts["cancelled"] / requests - CANCELLED) < 0.05, "the wrong share was cancelled"
    assert counts["failed"] <= 5 * injected["count"], "failures spread to other requests"
    for name, allowed in MAX_GROWTH.items():
        settled = max(sample[name] for sample in samples[:3])
        assert samples[-1][name] - settled <= allowed, f"{name} grew from {settled}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=900, help="fail if it takes longer")
    parser.add_argument("--loop", choices=["asyncio", "trio"], default="asyncio")
    parser.add_argument("--like-a-gpu", action="store_true", help="drive CPUs as a GPU is driven")
    options = parser.parse_args()
    if options.requests < 2000:
        parser.error("--requests must be at least 2000")
    faulthandler.dump_traceback_later(options.seconds, exit=True)  # Even if the loop is stuck.
    logging.getLogger("aiocl").setLevel(logging.CRITICAL)
    with pytest.MonkeyPatch.context() as monkeypatch:
        if options.like_a_gpu:
            imitate_gpu(monkeypatch)
        anyio.run(soak, options.requests, Faults(monkeypatch), backend=options.loop)
    print("No wrong answer, no hang and no growth.")


if __name__ == "__main__":
    main()
