"""The balancer's policy, judged on a virtual clock with jobs that sleep."""

import collections
import contextlib
import functools
import itertools
import random

import anyio
import pytest

import aiocl
from aiocl._features.jobs import balancer
from aiocl._functions import kind_of
from tests.support import counting_steps, two_devices

trio = pytest.importorskip("trio")
pytestmark = pytest.mark.anyio

T = 0.01  # Seconds for a job on a device of speed 1.


@pytest.fixture
def anyio_backend(monkeypatch):
    monkeypatch.setattr(balancer, "perf_counter", trio.current_time)
    return "trio", {"clock": pytest.importorskip("trio.testing").MockClock(autojump_threshold=0)}


class Farm:
    """Devices that compute one job at a time, each taking `slowness` times T for it."""

    def __init__(self, rt, slowness):
        self.rt = rt
        self.slowness = list(slowness)
        self.compile = [0.0] * len(slowness)  # Added to the next job.
        self.transfer = 0.0  # Before and after the computation, and free to overlap.
        self.started = collections.Counter()
        self._busy = [trio.Lock() for _ in slowness]

    async def job(self, device, size):
        i = device.index
        self.started[i] += 1
        await anyio.sleep(self.transfer)
        async with self._busy[i]:
            extra, self.compile[i] = self.compile[i], 0.0
            await anyio.sleep(extra + size * self.slowness[i] * T)
        await anyio.sleep(self.transfer)
        return i

    async def map(self, sizes, **options):
        """The time taken, in units of T."""
        start = trio.current_time()
        await self.rt.map(self.job, [1] * sizes if isinstance(sizes, int) else sizes, **options)
        return (trio.current_time() - start) / T

    async def runs(self, count, **options):
        return [await self.rt.run(self.job, 1, **options) for _ in range(count)]

    def ideal(self, count):
        return count / sum(1 / slowness for slowness in self.slowness)


@contextlib.asynccontextmanager
async def farm_of(*slowness):
    async with aiocl.Runtime([two_devices()[-1]] * len(slowness)) as rt:
        yield Farm(rt, slowness)


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("slowness", [(1, 1), (1, 3), (1, 10), (10, 1), (1, 1, 4, 20)], ids=str)
async def test_throughput_is_the_sum_of_the_devices(slowness, idempotent):
    async with farm_of(*slowness) as farm:
        assert await farm.map(200, idempotent=idempotent) <= 1.03 * farm.ideal(200)


@pytest.mark.parametrize("slowness", [(1, 3), (1, 10)], ids=str)
async def test_jobs_of_uneven_size_still_balance(slowness):
    rng = random.Random(1)
    sizes = [rng.uniform(0.2, 1.8) for _ in range(300)]
    async with farm_of(*slowness) as farm:
        assert await farm.map(sizes) <= 1.08 * farm.ideal(sum(sizes))


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("slow", [1, 3, 10])
async def test_a_stream_of_unknown_length_balances(slow, ordered):
    async with farm_of(1, slow) as farm:
        start = trio.current_time()
        async with farm.rt.imap(farm.job, itertools.repeat(1, 400), ordered=ordered) as results:
            assert len([result async for result in results]) == 400
        assert (trio.current_time() - start) / T <= 1.05 * farm.ideal(400)


async def test_transfers_overlap_with_computation():
    async with farm_of(1, 1) as farm:
        farm.transfer = 0.9 * T
        assert await farm.map(300) <= 1.05 * farm.ideal(300)
        assert await farm.map(20, per_device=1) == pytest.approx(2.8 * farm.ideal(20))


@pytest.mark.parametrize("count", [2, 5, 50, 400])
@pytest.mark.parametrize("slowness", [(1, 300), (300, 1)], ids=str)
async def test_a_hopeless_device_costs_idempotent_jobs_nothing(slowness, count):
    async with farm_of(*slowness) as farm:
        for _ in range(3):
            assert await farm.map(count, idempotent=True) <= 1.01 * count


async def test_the_very_first_idempotent_job_is_tried_elsewhere_if_it_takes_long():
    async with farm_of(300, 1) as farm:
        assert await farm.map(1, idempotent=True) < 10


async def test_an_untimed_device_gets_one_job_and_a_hopeless_one_no_more():
    async with farm_of(1, 300) as farm:
        assert await farm.map(400) <= 400
        assert farm.started[1] == 1


async def test_a_slow_device_gets_nothing_that_a_fast_one_would_finish_sooner():
    async with farm_of(10, 1) as farm:
        await farm.map(50)
        for count in range(1, 25):
            best = min(max(count - slow, 10 * slow) for slow in range(3))
            assert await farm.map(count) <= best + 1.01 * (count >= 10) + 0.01


async def test_jobs_that_end_in_another_order_than_they_were_granted_are_timed_rightly():
    async with farm_of(10) as farm:

        async def job(device, turn):
            await anyio.sleep(turn * 1e-9)
            await farm.job(device, 1)

        for _ in range(4):
            await farm.rt.map(job, [2, 1, 0], per_device=3)
        [speed] = farm.rt._balancer._kind(kind_of(job)).speeds.values()
        assert speed._recent == pytest.approx([10 * T] * 5)


async def test_a_map_is_not_fooled_by_compilation():
    async with farm_of(1, 10) as farm:
        farm.compile[0] = 100 * T
        assert await farm.map(200) <= 1.03 * farm.ideal(200 + 100)


async def test_a_map_is_not_fooled_by_a_long_build_on_every_device():
    async with farm_of(1, 10) as farm:
        farm.compile = [1050 * T, 1000 * T]
        assert await farm.map(30) <= 1050 + 30


@pytest.mark.parametrize("idempotent", [False, True])
async def test_single_jobs_go_to_the_fastest_device_despite_its_compilation(idempotent):
    async with farm_of(5, 1) as farm:
        farm.compile[1] = 200 * T
        await farm.runs(4, idempotent=idempotent)
        if idempotent:  # Overtaken twice, it waits for its next trial.
            await farm.runs(60, idempotent=True)
        assert await farm.runs(20, idempotent=idempotent) == [1] * 20


async def test_single_idempotent_jobs_stop_trying_a_hopeless_device():
    async with farm_of(1, 300) as farm:
        assert await farm.runs(50, idempotent=True) == [0] * 50
        assert farm.started[1] <= 2


async def test_it_follows_a_device_that_slows_down():
    async with farm_of(1, 2) as farm:
        await farm.map(50)
        farm.slowness[0] = 20
        assert await farm.map(100) <= 1.05 * farm.ideal(100)
        assert await farm.runs(5) == [1] * 5


async def test_short_maps_notice_a_device_that_has_recovered():
    async with farm_of(1, 30) as farm:
        await farm.map(100)
        farm.slowness[1] = 1
        times = [await farm.map(10) for _ in range(70)]
        assert times[0] == pytest.approx(10)
        assert times[-1] == pytest.approx(5)


async def test_one_hiccup_does_not_dethrone_the_fastest_device():
    async with farm_of(1, 3) as farm:
        await farm.runs(6)
        farm.compile[0] = 50 * T
        assert await farm.runs(5) == [0] * 5


@pytest.mark.parametrize("how", ["map", "run", "idempotent run"])
async def test_a_job_that_waits_for_the_fast_device_moves_on_if_that_stalls(how):
    async with farm_of(1, 10) as farm, anyio.create_task_group() as tasks:

        async def stall(device, item):
            await anyio.sleep_forever()

        await farm.map(50)
        for _ in range(3):
            tasks.start_soon(lambda: farm.rt.run(stall, None, devices=farm.rt.devices[0]))
        await anyio.sleep(T)
        with anyio.fail_after(30 * T):
            if how == "map":
                assert await farm.rt.map(farm.job, [1]) == [1]
            else:
                assert await farm.runs(1, idempotent=how != "run") == [1]
        tasks.cancel_scope.cancel()


async def test_an_idempotent_job_on_a_device_that_stalls_is_redone():
    async with farm_of(1, 1) as farm:
        await farm.map(20)
        farm.compile[1] = 10_000 * T
        assert await farm.map(10, idempotent=True) <= 13


async def test_cost_scales_the_expected_time():
    async with farm_of(1, 4) as farm:
        for size in (1, 100, 1, 100):
            await farm.rt.run(farm.job, size, cost=size)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: farm.rt.run(farm.job, 50, cost=50))
            await anyio.sleep(T)
            assert await farm.rt.run(farm.job, 1, cost=1) == 1  # Not behind the big one.
            assert await farm.rt.run(farm.job, 50, cost=50) == 0


async def test_a_brief_job_behind_long_ones_of_another_kind_is_not_taken_for_long():
    async with farm_of(1, 4) as farm:

        async def long(device, item):
            await farm.job(device, 30)

        await farm.runs(6)
        async with anyio.create_task_group() as tasks:
            fast = farm.rt.devices[0]
            tasks.start_soon(lambda: farm.rt.map(long, range(30), devices=fast, per_device=1))
            await farm.runs(10, devices=fast)
        assert await farm.runs(5) == [0] * 5


async def test_results_that_come_in_bursts_give_a_true_speed():
    async def job(device, item):
        await anyio.sleep(T * (1, 10)[device.index])  # Jobs on one device end together.
        return device.index

    async with farm_of(1, 10) as farm:
        await farm.rt.map(job, range(600), per_device=3)
        assert await farm.rt.map(job, range(6), per_device=3) == [0] * 6


@pytest.mark.parametrize(("greedy", "modest"), [(8, None), (None, 1)])
async def test_a_long_map_does_not_starve_another(greedy, modest):
    async with farm_of(1, 1) as farm, anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: farm.map(1000, per_device=greedy))
        await anyio.sleep(10 * T)
        assert await farm.map(4, per_device=modest) < 30
        tasks.cancel_scope.cancel()


async def test_cancelled_jobs_do_not_make_a_device_look_fast():
    async with farm_of(1, 300) as farm:
        for _ in range(3):
            with anyio.move_on_after(T / 2):
                await farm.map(2)
        farm.started.clear()
        await farm.map(400)
        assert farm.started[1] == 1


@pytest.mark.parametrize("seed", range(10))
async def test_a_random_crowd_of_callers_is_served_in_full(seed):
    rng = random.Random(seed)
    served = []

    async def caller(farm):
        await anyio.sleep(rng.uniform(0, 100 * T))
        sizes = [rng.choice([0, 0.1, 1, 1, 5]) for _ in range(rng.randrange(20))]
        options = {
            "devices": rng.sample(farm.rt.devices, rng.randint(1, 3)),
            "idempotent": rng.random() < 0.5,
        }

        async def job(device, size):
            assert device in options["devices"]
            await farm.job(device, size)
            return size

        with anyio.move_on_after(rng.choice([None, rng.uniform(0, 20 * T)])):
            if rng.random() < 0.5:
                results = [await farm.rt.run(job, s, cost=s + 0.01, **options) for s in sizes]
            else:
                results = await farm.rt.map(
                    job, sizes, per_device=rng.choice([None, 1, 5]), **options
                )
            served.append(results == sizes)

    async with farm_of(*rng.choices([1, 2, 10], k=3)) as farm:
        with anyio.fail_after(10_000 * T):
            async with anyio.create_task_group() as tasks:
                for _ in range(20):
                    tasks.start_soon(caller, farm)
        assert served
        assert all(served)
        assert not any(load.slots for load in farm.rt._balancer.loads.values())
        assert not farm.rt._balancer._workloads


async def many_maps(farm, n, **options):
    async with anyio.create_task_group() as tasks:
        for _ in range(n):
            tasks.start_soon(functools.partial(farm.map, 4, **options))


async def test_a_slow_device_helps_with_many_short_maps():
    async with farm_of(1, 6) as farm:
        start = trio.current_time()
        await many_maps(farm, 100)
        assert (trio.current_time() - start) / T <= 1.05 * farm.ideal(400)


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("shape", ["many maps", "one wide map"])
async def test_the_cost_of_placing_a_job_does_not_grow_with_the_others(shape, idempotent):
    costs = []
    async with farm_of(1, 3) as farm:
        for n in (20, 160):
            with counting_steps() as steps:
                if shape == "many maps":
                    await many_maps(farm, n, idempotent=idempotent)
                else:
                    await farm.map(4 * n, per_device=n, idempotent=idempotent)
            costs.append(steps[0])
    assert costs[1] < 12 * costs[0]
