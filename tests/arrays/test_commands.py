"""Array expressions are ordinary commands: where and when they run, and what they cost."""

import asyncio
import gc
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import aiocl
from aiocl._build import compiler
from aiocl._features.arrays import homes, sweeps
from tests.arrays.support import assert_same, ordinary, random_view, seeded
from tests.support import ints, launches_reach, limit_allocations, two_devices, until

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def pretty(buffer):
    """As a notebook asks for it."""
    lines = []
    buffer._repr_pretty_(SimpleNamespace(text=lines.append), False)
    return "".join(lines)


@pytest.fixture
def compiling(monkeypatch):
    """Lists each text that is compiled. While `allowed` is clear, compiling waits."""
    real, texts, allowed = compiler._Program, [], threading.Event()

    def noting(context, source, *binaries):
        allowed.wait(60)
        texts.extend([] if binaries else [source])
        return real(context, source, *binaries)

    monkeypatch.setattr(compiler, "_Program", noting)
    allowed.set()
    yield texts, allowed
    allowed.set()


async def test_the_command_is_held_until_its_kernel_is_built(either_driver, rt, program, compiling):
    _, allowed = compiling
    allowed.clear()
    host, other = ints(4), rt.zeros(4, "int32")
    y = rt.array(ints(4)) + host
    host[:] = 0
    await program.add(rt.devices[0], 4, (1,), other, 1)
    assert not (reading := y.read()).done() and pretty(y) == repr(y)
    allowed.set()
    assert (await reading == 2 * ints(4)).all()


async def test_new_shapes_strides_and_numbers_need_no_build(rt, compiling):
    texts, _ = compiling
    for shape in [(4, 4), (1, 9), (300, 500), (2, 3, 4, 5)]:
        x = rt.array(np.ones(shape, "float32"))
        for y in (x, x.T, x[..., 1:]):
            await aiocl.gather((y * len(shape) + y[0]).sum(0), y.sum())
    assert len(texts) == 3 and rt.stats().view_copies == 0


async def test_a_build_that_fails_fails_its_command_and_is_tried_again(rt, monkeypatch):
    x, real = rt.array(ints(4)), compiler._Program
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "_Program", lambda context, _: real(context, b"#error today"))
        with pytest.raises(aiocl.BuildError, match="today"):
            await (x + 1)
    assert_same(x + 1, ints(4) + 1)


async def test_it_runs_where_the_data_is_or_in_its_job(rt):
    a, b = rt.devices
    large, small = rt.array(ints(400)), rt.array(ints(1))
    assert (small + 1).locations == (a,)
    b.prefetch(large)
    assert (small + large).locations == large.sum().locations == (b,)

    async def job(device, _):
        return (large * 2).locations

    assert await rt.run(job, None, devices=a) == (a,)


async def test_doubles_go_to_a_device_that_has_them(monkeypatch):
    devices, lacking = two_devices(), iter([False, True, False])
    monkeypatch.setattr(homes, "has_doubles", lambda _: next(lacking))
    async with aiocl.Runtime(devices) as rt:
        x = rt.array(ints(4)) + 1
        assert x.locations == rt.devices[:1] and (x / 2).locations == rt.devices[1:]
    async with aiocl.Runtime(devices[:1]) as rt:
        x = rt.array(ints(4))
        with pytest.raises(TypeError, match="mean needs float64, which .* lacks"):
            x.mean()
        assert_same(rt.array(np.arange(4.0))[::-1].copy(), np.arange(4.0)[::-1])
        assert await x.mean(dtype="float32") == 1.5
        assert not any(
            "double" in text.partition("<preamble>")[2] for _, text in rt._arrays._programs
        )


async def test_they_are_recorded_and_traced(rt):
    a, b = rt.devices
    x, host = rt.array(ints(6).reshape(2, 3)), ints(6).reshape(2, 3)
    b.prefetch(x)

    def step(v):
        v += v.sum(axis=0, dtype="int32") % 7 + [1, 2, 3] == 2
        v[...] = v[:, ::-1] * 3 % 1000

    with rt.record() as recording:
        step(x)
    assert_same(x, host)
    recording.replay(3)
    await recording.replay(200)
    with rt.trace() as trace:
        await recording.replay()
        await (x * x)
    for _ in range(204):
        step(host)
    assert_same(x, host)
    assert "multiply" in str(trace.summary()) and rt.stats().devices[a.index].kernels == 0


async def test_a_scope_that_is_left_withdraws_them(rt, gates):
    with pytest.raises(LookupError):
        async with rt.scope():
            x = rt.empty(4, "int32")
            rt.devices[0].fill(x, 1, wait_for=gates.new())
            y = (x + x[::-1]).max()
            raise LookupError
    with pytest.raises(aiocl.WithdrawnError):
        await y


@pytest.mark.limits(memory_limit=1 << 16)
@pytest.mark.parametrize("seed", range(3))
async def test_data_larger_than_the_device_goes_in_pieces(either_driver, rt, seed):
    rng = seeded("large", seed)
    values = ordinary(rng, "int32", [(150, 200), (3, 9000), (20, 30, 40)][seed])
    whole, host, view_of = random_view(rng, rt, values)
    x, y = view_of(whole), rt.array(values)
    assert_same(y * 2 + y[0], values * 2 + values[0])
    assert_same(y.T.copy(), values.T)
    for axis in (None, 0, -1):
        assert_same(y.sum(axis), values.sum(axis))
        assert_same(x.argmax(axis), values.argmax(axis))
    x += y
    view_of(host)[...] *= 2
    assert_same(whole, host)
    assert_same(x, 2 * values)
    assert rt.stats().devices[0].evicted_bytes


async def test_a_buffer_larger_than_one_allocation(rt):
    limit_allocations(rt.devices[0], 1 << 14)
    host = ints(50_000)
    assert await (rt.array(host)[::-1] - 5).sum() == (host - 5).sum()


async def test_wide_indices_and_more_elements_than_a_launch_may_have(rt, monkeypatch):
    monkeypatch.setattr(sweeps, "NARROW", 4096)
    launches_reach(monkeypatch, 4096)
    host = ordinary(seeded("wide"), "int32", (3000, 7))
    x = rt.array(host)
    assert_same(x.T + x[:, 0], host.T + host[:, 0])
    assert_same(x.argmin(1), host.argmin(1))
    assert all("long8 steps0" in text for _, text in rt._arrays._programs)


async def test_temporaries_give_their_memory_back(rt):
    x = rt.zeros(1000, "float32")
    for _ in range(300):
        x = (x + 1).T[::-1] * 1
    assert await x.max() == 300
    gc.disable()
    try:
        await until(lambda: rt.stats().devices[0].memory_used <= 4000)
    finally:
        gc.enable()


async def test_buffers_of_another_runtime_or_released_ones_are_refused(rt, one):
    x, gone = rt.zeros(4, "int32"), rt.zeros(4, "int32")
    view = gone[::2]
    gone.release()
    for attempt in (lambda: x + gone, gone.sum, gone.copy, view.read, lambda: x[:2] + view):
        with pytest.raises(ValueError, match="released"):
            attempt()
    with pytest.raises(ValueError, match="another runtime"):
        x + one.zeros(4, "int32")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_awaiting_getting_and_showing(rt, program, anyio_backend):
    x = rt.array(range(12), dtype="int16").reshape(3, 4)
    assert (await x).dtype == x.get().dtype == "int16" and {x: 1}[x] == 1
    assert (x.T + 1).get()[3, 2] == 12
    assert pretty(x.T).endswith("\n[0, 4, 8, 1, ..., 10, 3, 7, 11]")
    assert pretty(x[0]).endswith("\n[0, 1, 2, 3]") and "[" not in pretty(rt.empty(2, "int8"))
    assert (np.shape(x), np.size(x, 1), np.result_type(x, 1.0)) == ((3, 4), 4, "float64")
    for convert in (bool, float, np.asarray):
        with pytest.raises(TypeError, match="await buffer"):
            convert(x.sum())
    with pytest.raises(ValueError, match="copy=False"):
        rt.array(ints(3), "float32", copy=False)


async def test_an_op_works_where_asyncio_wants_a_future(rt, gates):
    device, x, called = rt.devices[0], rt.array(ints(3)), []
    slow, quick = x.read(wait_for=gates.new()), x.read()
    failing = device.call(lambda queue: 1 / 0)
    slow.add_done_callback(called.append)
    slow.add_done_callback(print)
    assert slow.remove_done_callback(print) == 1

    done, waiting = await asyncio.wait([slow, failing], return_when=asyncio.FIRST_EXCEPTION)
    assert (done, waiting) == ({failing}, {slow})
    assert isinstance(failing.exception(), ZeroDivisionError)
    assert await asyncio.wait([slow], timeout=0.01) == (set(), {slow})
    with pytest.raises(asyncio.InvalidStateError):
        slow.result()
    gates.open()
    await asyncio.wait([slow, quick])
    quick.add_done_callback(called.append)
    await until(lambda: len(called) == 2)
    assert called == [slow, quick] and slow.exception() is None and slow.result()[2] == 2
    assert [each.tolist() for each in await asyncio.gather(x, x + 1)] == [[0, 1, 2], [1, 2, 3]]


async def test_a_host_array_that_a_read_is_still_writing_is_refused(rt, gates):
    host, x = np.zeros(3, "int32"), rt.zeros(3, "float32")
    reading = rt.array(ints(3)).read(out=host, wait_for=gates.new())
    uses = [
        lambda: rt.array(host, "float32"),
        lambda: x + host[1, ...],
        lambda: x.__setitem__(..., host) or x,
        lambda: x.__setitem__(..., host[1, ...]) or x,
    ]
    for use in uses:
        with pytest.raises(ValueError, match="still writing"):
            use()
    gates.open(status=-1)
    await until(reading.done)
    for spoiled in [use().read() for use in uses]:
        with pytest.raises(aiocl.DeviceError):
            await spoiled
