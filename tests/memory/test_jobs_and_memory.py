"""Jobs that fit wait their turn, and give their memory back without the collector."""

import contextlib
import gc

import anyio
import pytest

import aiocl
from tests.conftest import LOOPS
from tests.memory.support import N, first, may_spill, room_for
from tests.support import until

pytestmark = pytest.mark.anyio


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def used(rt):
    return sum(device.memory_used for device in rt.stats().devices)


@pytest.mark.parametrize(
    "store",
    [
        pytest.param("spilling", marks=[room_for(5), may_spill]),
        pytest.param("none", marks=room_for(5, spill_limit=0)),
    ],
)
async def test_jobs_that_fit_one_at_a_time_all_succeed(rt, program, store):
    async def job(device, k):
        x, y = rt.empty(N, "int32"), rt.empty(N, "int32")
        device.fill(x[:1], k)
        program.assign(device, (1,), None, aiocl.In(x), aiocl.Out(y))
        return (await y[:1].read())[0]

    async def request(k):
        async with rt.scope():
            answers.append(await job(rt.devices[0], k))

    answers = []
    async with anyio.create_task_group() as tasks:
        for k in range(100):
            tasks.start_soon(request, k)
    assert sorted(answers) == await rt.map(job, range(100)) == list(range(100))
    assert store == "spilling" or not first(rt).evicted_bytes


async def by_run(rt, job, idempotent):
    await rt.run(job, 0, idempotent=idempotent)


async def by_map(rt, job, idempotent):
    await rt.map(job, range(2), idempotent=idempotent)


async def by_imap(rt, job, idempotent):
    async with rt.imap(job, range(2), idempotent=idempotent) as results:
        await anext(results)


@pytest.mark.parametrize("ending", ["cancelled", "raises", "op fails", "call fails", "abandoned"])
async def test_however_a_job_ends_its_buffers_are_freed(rt, program, ending):
    def broken(queue, array):
        raise KeyError

    async def job(device, k):
        x = rt.empty(N, "int32")
        await device.fill(x, 1)
        if k == 0 and ending == "raises":
            raise KeyError
        if k == 0 and ending == "op fails":
            await program.add(device, (3,), (2,), x, 1)
        if k == 0 and ending == "call fails":
            await device.call(broken, x)
        if k == 0 and ending == "abandoned":
            return
        if ending == "cancelled":
            scope.cancel()
        await anyio.sleep_forever()

    for way in [by_imap] if ending == "abandoned" else [by_run, by_map, by_imap]:
        for idempotent in (False, True):
            with contextlib.suppress(KeyError, aiocl.DeviceError), anyio.CancelScope() as scope:
                await way(rt, job, idempotent)
            with anyio.move_on_after(10):
                await until(lambda: not used(rt))
            assert not used(rt), (way.__name__, idempotent)


async def test_an_error_that_is_kept_holds_no_device_memory(rt, program):
    async def job(device, x):
        program.add(device, (3,), (2,), x, 1)
        y = rt.empty(N, "int32")
        device.fill(y, 1)
        return y

    errors = []
    for start in (
        lambda: program.add(rt.devices[0], (3,), (2,), rt.zeros(N, "int32"), 1),
        lambda: rt.run(lambda device, _: job(device, rt.zeros(N, "int32")), None),
    ):
        try:
            await start()
        except aiocl.DeviceError as error:
            errors.append(error)
    await rt.finish()
    with anyio.move_on_after(10):
        await until(lambda: not used(rt))
    assert (len(errors), used(rt)) == (2, 0)
