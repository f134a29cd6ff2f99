"""A launch on a host whose every core has another process spinning, with POCL_AFFINITY=1."""

from __future__ import annotations

import multiprocessing
import os

import aiocl
from benchmarks.harness import SOURCE, Report, main_device
from benchmarks.programs import MORE, Bench, in_python


async def run(report: Report) -> None:
    spawn = multiprocessing.get_context("spawn")
    hogs = [spawn.Process(target=in_python, args=(600,)) for _ in range(os.cpu_count() or 1)]
    async with aiocl.Runtime([main_device()]) as rt:
        bench = Bench(rt, await rt.build(SOURCE + MORE), report)
        for hog in hogs:
            hog.start()
        try:
            await bench.launches(crowded=True)
        finally:
            for hog in hogs:
                hog.kill()
                hog.join()
