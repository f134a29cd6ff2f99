"""What the commonest calls cost, in bytecodes, so that no clock decides a test."""

import gc

import pytest

import aiocl
from benchmarks import harness
from benchmarks.history import use_every_feature
from tests.support import SOURCE, counting_bytecodes, imitate_gpu, ints, two_devices, without_time

pytestmark = pytest.mark.anyio

COUNT = 256
SIZE = (64,)
# On Python 3.11; later versions need fewer. A change that adds a tenth has to win it back.
BYTECODES = {"launch": 405, "job": 2690, "map item": 3640}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rt(monkeypatch):
    imitate_gpu(monkeypatch)
    without_time(monkeypatch)
    async with aiocl.Runtime([two_devices()[0]] * 2) as runtime:
        yield runtime


async def works_of(rt):
    """Functions that each do one kind of work `COUNT` times."""
    program, device = await rt.build(SOURCE), rt.devices[0]
    x, y, item = rt.array(ints(64)), rt.array(ints(64)), ints(64)
    with rt.record() as recording:
        program.mix_in(device, SIZE, SIZE, x, y)

    async def launches():
        for _ in range(COUNT):
            op = program.mix_in(device, SIZE, SIZE, x, y)
        await op

    async def job(device, item):
        buffer = rt.array(item)
        program.add(device, SIZE, SIZE, buffer, 1)
        assert (await buffer.read())[-1] == 64

    async def jobs():
        for _ in range(COUNT):
            await job(device, item)

    async def replays():
        for _ in range(COUNT):
            await recording.replay()

    def items():
        return rt.map(job, [item] * COUNT, devices=device)

    return {"launch": launches, "job": jobs, "map item": items, "replay": replays}


async def bytecodes_of(work):
    """For each time, and by function. Only the collector and finalisers can add to a round."""
    rounds = []
    for _ in range(4):
        gc.collect()
        with counting_bytecodes() as counts:
            await work()
        rounds.append((counts.total() / COUNT, [(f, n // COUNT) for f, n in counts.most_common()]))
    return min(rounds[1:])


@pytest.mark.parametrize("kind", BYTECODES)
async def test_the_commonest_calls_stay_cheap(rt, kind):
    count, functions = await bytecodes_of((await works_of(rt))[kind])
    assert BYTECODES[kind] / 2 < count < 1.1 * BYTECODES[kind], functions


@pytest.mark.parametrize("kind", ["launch", "job", "replay"])
async def test_features_that_were_used_on_other_buffers_add_nothing(rt, kind):
    work = (await works_of(rt))[kind]
    fresh, _ = await bytecodes_of(work)
    kept = await use_every_feature(rt, await rt.build(harness.SOURCE))
    used, functions = await bytecodes_of(work)
    assert used < 1.03 * fresh, functions
    assert not kept[-1].locations


async def test_a_job_that_builds_on_each_call_costs_the_same_if_nobody_holds_the_program(rt):
    x = rt.array(ints(64))

    async def jobs():
        for _ in range(COUNT):
            await (await rt.build(SOURCE)).add(rt.devices[0], SIZE, SIZE, x, 1)

    dropped, functions = await bytecodes_of(jobs)
    _held = await rt.build(SOURCE)
    held, _ = await bytecodes_of(jobs)
    assert dropped < 1.03 * held, functions
