"""Living with pyopencl code: `device.call`, an adopted context, and adopted arrays."""

import gc
import subprocess
import sys
import threading

import anyio
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from pyopencl.clrandom import PhiloxGenerator
from pyopencl.scan import InclusiveScanKernel
from pyopencl.tools import ImmediateAllocator, MemoryPool

import aiocl
from tests.support import ROOT, SOURCE, ints, settle, two_devices, until

# pyopencl reports whatever a compiler prints for its own kernels.
pytestmark = pytest.mark.filterwarnings("ignore::pyopencl.CompilerWarning")
anyio_test = pytest.mark.anyio
equal = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def queue():
    """A pyopencl user's own queue. They share it because pyopencl compiles once per context."""
    context = cl.Context(aiocl.find_devices()[:1])  # On Intel a queue does not keep it alive.
    yield cl.CommandQueue(context)


@pytest.fixture
async def adopter(anyio_backend, queue):
    async with aiocl.Runtime(queue.context) as rt:
        yield rt


def double(queue, array):
    if array.size:  # pyopencl cannot set an empty array.
        array.set(array.get() * 2)


def get(queue, array):
    return array.get()


@anyio_test
async def test_a_call_takes_its_turn_between_kernels_of_other_devices(rt, program):
    a, b = rt.devices
    x = rt.array(ints(64))
    program.add(a, x.shape, None, x, 1)
    b.call(double, x)
    program.add(a, x.shape, None, x, 3)
    equal(await x.read(), (ints(64) + 1) * 2 + 3)


@anyio_test
async def test_a_call_gets_arrays_one_queue_and_a_helper_thread(rt):
    def look(queue, array, other):
        return queue, threading.get_ident(), (array.shape, array.dtype, array.offset, other)

    device, x = rt.devices[0], rt.zeros((5, 3), "int16")
    queue, thread, seen = await device.call(look, x[1:4], "text")
    assert seen == ((3, 3), np.int16, 0, "text")
    assert thread != threading.get_ident()
    assert queue.context == device.context
    with rt.trace():
        assert (await device.call(look, x, None))[0] is queue


@anyio_test
@pytest.mark.parametrize("rows", [slice(0, 9), slice(3, 9), slice(1024, 2048), slice(7, 7)])
async def test_a_call_on_a_view_changes_only_its_rows(rt, rows):
    x, expected = rt.array(ints(4096)), ints(4096)
    for device in rt.devices:
        device.call(double, x[rows])
        expected[rows] *= 2
    equal(await x.read(), expected)


@anyio_test
async def test_a_calls_memory_ends_where_a_view_of_the_first_rows_does(rt):
    for device in rt.devices:
        x, y = rt.zeros(1024, "int32"), rt.array(ints(1024, 1))
        device.call(lambda q, a, b: cl.enqueue_copy(q, a.data, b.data), x[:4], aiocl.In(y[:4]))
        assert np.count_nonzero(await x.read()) == 4


@anyio_test
async def test_in_and_out_spare_needless_copies(rt):
    a, b = rt.devices
    x = rt.empty(8, "int32")
    a.write(x, ints(8))
    equal(await b.call(get, aiocl.In(x)), ints(8))
    assert x.locations == (a, b)
    a.fill(x, 0)
    b.call(lambda queue, array: array.set(ints(8, 5)), aiocl.Out(x))
    equal(await x.read(), ints(8, 5))
    assert (x.locations, rt.stats().migrations) == ((b,), 1)


@anyio_test
async def test_a_call_that_blocks_holds_up_nothing_unrelated(rt, program):
    device, x, go = rt.devices[0], rt.zeros(4, "int32"), threading.Event()
    blocked = device.call(lambda queue: go.wait(60))
    program.add(device, x.shape, None, x, 1)
    equal(await x.read(), [1] * 4)
    assert not blocked.done()
    go.set()
    assert await blocked is True


@anyio_test
async def test_a_call_is_done_only_when_what_it_enqueued_is(adopter):
    device = adopter.devices[0]
    gate, returned = cl.UserEvent(device.context), threading.Event()

    def enqueue(queue, array):
        cl.enqueue_fill_buffer(queue, array.data, np.int32(9), 0, array.nbytes, wait_for=[gate])
        returned.set()

    x = adopter.zeros(4, "int32")
    op = device.call(enqueue, x)
    await until(returned.is_set)
    await settle()
    early = op.done()
    gate.set_status(0)
    equal(await x.read(), [9] * 4)
    assert not early


@anyio_test
async def test_an_exception_in_a_call_spoils_only_what_it_writes(rt):
    def broken(queue, source, target):
        raise ZeroDivisionError("mine")

    device, source, target = rt.devices[0], rt.array(ints(8)), rt.array(ints(8))
    with pytest.raises(ZeroDivisionError, match="mine"):
        await device.call(broken, aiocl.In(source), target[2:4])
    with pytest.raises(ZeroDivisionError):
        await target.read()
    equal(await source.read(), ints(8))
    equal(await target[4:].read(), ints(4, 4))
    device.write(target[2:4], ints(2, 2))
    equal(await device.call(get, target), ints(8))


@anyio_test
async def test_a_call_may_not_use_the_runtime_or_end_an_iteration(rt):
    device = rt.devices[0]
    with pytest.raises(aiocl.Error, match="thread"):
        await device.call(lambda queue: rt.zeros(1, "int32"))
    with pytest.raises(RuntimeError, match="StopIteration"):
        await device.call(lambda queue: next(iter(())))


@anyio_test
async def test_a_withdrawn_call_never_runs_and_a_cancelled_wait_leaves_it_running(rt, gates):
    device, ran = rt.devices[0], []
    withdrawn = device.call(ran.append, wait_for=gates.new())
    kept = device.call(lambda queue: 5, wait_for=gates.new())
    assert withdrawn.withdraw()
    with anyio.move_on_after(0):
        await kept
    gates.open()
    assert await kept == 5
    await rt.finish()
    assert not ran


@anyio_test
async def test_misuse_of_call_raises_at_once(rt):
    device, released = rt.devices[0], rt.zeros(1, "int32")
    released.release()
    for fn in (None, until):
        with pytest.raises(TypeError, match="plain function"):
            device.call(fn)
    with pytest.raises(ValueError, match="argument 1 has been released"):
        device.call(get, released)
    assert rt.stats().pending == 0


@pytest.mark.asyncio
@pytest.mark.parametrize("index", [0, 1])
async def test_scans_reductions_and_random_numbers_join_the_graph(index):
    def draw(queue, array):
        PhiloxGenerator(queue.context, seed=1).fill_uniform(array, a=0, b=100, queue=queue)

    def scan(queue, array):
        InclusiveScanKernel(queue.context, np.int32, "a + b", neutral="0")(array, queue=queue)

    async with aiocl.Runtime(two_devices()) as rt:
        device, other = rt.devices[index], rt.devices[1 - index]
        program = await rt.build(SOURCE)
        x = rt.empty(5000, "int32")
        device.call(draw, aiocl.Out(x))
        drawn = x.read()
        program.add(other, x.shape, None, x, 1)
        device.call(scan, x)
        largest = device.call(lambda queue, array: cla.max(array).get(), aiocl.In(x[3:77]))
        expected = np.cumsum(await drawn + 1)
        assert len(np.unique(await drawn)) > 90
        equal(await x.read(), expected)
        assert await largest == expected[76]


@pytest.mark.asyncio
async def test_an_outside_library_joins_the_graph(queue):
    cluda, fft = pytest.importorskip("reikna.cluda"), pytest.importorskip("reikna.fft")

    def transform(queue, result, signal):
        fft.FFT(signal).compile(cluda.ocl_api().Thread(queue))(result, signal)

    host = np.random.default_rng(0).random(512, np.float32).view(np.complex64)
    alone = cla.zeros(queue, host.shape, host.dtype)  # Not NumPy's: on PoCL 7.1 Reikna is wrong.
    transform(queue, alone, cla.to_device(queue, host))
    assert alone.get().all()
    async with aiocl.Runtime(queue.context) as rt:
        result = rt.empty(host.shape, host.dtype)
        rt.devices[0].call(transform, aiocl.Out(result), aiocl.In(rt.array(host)))
        equal(await result.read(), alone.get())


@anyio_test
async def test_an_adopted_context_is_used_and_outlives_the_runtime(queue):
    array = cla.to_device(queue, ints(16))
    async with aiocl.Runtime(queue.context) as rt:
        (device,) = rt.devices
        assert (device.context, device.cl) == (queue.context, queue.device)
        x = rt.adopt(array)
        assert (x.shape, x.dtype, x.locations) == ((16,), np.int32, (device,))
        (await rt.build(SOURCE)).add(device, x.shape, None, x, 2)
    assert rt.stats().devices[0].bytes_in == 0
    equal(array.get(), ints(16, 2))  # The kernel ran on the array's own memory.


@anyio_test
@pytest.mark.parametrize("recorded", [True, False], ids=["in_its_events", "only_in_its_queue"])
async def test_adoption_waits_for_pending_work(adopter, queue, recorded):
    array, gate = cla.to_device(queue, ints(4)), cl.UserEvent(queue.context)
    used = cl.CommandQueue(queue.context) if recorded else queue
    event = cl.enqueue_fill_buffer(used, array.data, np.int32(7), 0, 16, wait_for=[gate])
    if recorded:
        array.add_event(event)
    read = adopter.adopt(array).read()
    await settle()
    early = read.done()
    gate.set_status(0)
    equal(await read, [7] * 4)
    assert not early


@anyio_test
async def test_adopted_slices_of_one_array_stay_in_program_order(adopter, queue):
    device, program = adopter.devices[0], await adopter.build(SOURCE)
    array, expected = cla.to_device(queue, ints(2048)), ints(2048)
    for rows in (slice(3, 9), slice(1024, 2048), slice(0, 1500)):
        part = adopter.adopt(array[rows])
        program.add(device, part.shape, None, part, 1)
        device.call(double, part)
        expected[rows] = (expected[rows] + 1) * 2
    equal(await adopter.adopt(array).read(), expected)


@anyio_test
async def test_an_adopted_sub_buffer_is_ordered_with_its_parent(adopter, queue, gates):
    array = cla.to_device(queue, ints(2048))
    part = cla.Array(queue, (4,), "int32", data=array.data.get_sub_region(4096, 16))
    whole, part = adopter.adopt(array), adopter.adopt(part)
    equal(await part.read(), ints(4, 1024))
    adopter.devices[0].fill(whole, 5, wait_for=gates.new())
    read = part.read()
    await settle()
    gates.open()
    equal(await read, 5)


@anyio_test
async def test_odd_arrays_can_be_adopted(adopter, queue):
    pool = MemoryPool(ImmediateAllocator(queue))
    for host in (ints(0), np.array(3.5, "float32"), ints(30).reshape(5, 6)):
        for allocator in (None, pool):
            x = adopter.adopt(cla.to_device(queue, host, allocator).with_queue(None))
            gc.collect(0)  # Only the Buffer keeps the memory now.
            equal(await x.read(), host, strict=True)


@anyio_test
async def test_adopted_memory_is_never_reused_for_another_buffer(adopter, queue):
    array = cla.to_device(queue, ints(64))
    adopter.adopt(array).release()
    await adopter.finish()
    await adopter.devices[0].fill(adopter.empty(64, "int32"), -1)
    equal(array.get(), ints(64))


@anyio_test
async def test_an_adopted_array_migrates(rt, program):
    for home, away in (rt.devices, rt.devices[::-1]):
        x = rt.adopt(cla.to_device(cl.CommandQueue(home.context, home.cl), ints(1 << 19)))
        assert x.locations == (home,)
        program.add(away, x.shape, (64,), x, 1)
        program.add(home, x.shape, (64,), x, 1)
        equal(await x.read(), ints(1 << 19, 2))


@anyio_test
async def test_what_cannot_be_adopted_is_refused_with_the_reason(rt, adopter, queue):
    array = cla.to_device(queue, ints(12).reshape(3, 4))
    with pytest.raises(ValueError, match="another context"):
        rt.adopt(array)
    with pytest.raises(ValueError, match="stride of zero"):
        adopter.adopt(cla.Array(queue, (2, 4), "int32", data=array.data, strides=(0, 4)))
    with pytest.raises(TypeError, match=r"rt\.array"):
        adopter.adopt(ints(3))
    with pytest.raises(TypeError, match=r"rt\.adopt"):
        adopter.array(array)


@pytest.fixture(scope="module")
def original_output():
    return port("step1_pyopencl")


def port(step):
    command = [sys.executable, ROOT / f"examples/porting/{step}.py"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert run.returncode == 0, run.stderr
    return run.stdout.splitlines()


def test_the_unported_program_finds_a_plausible_walk(original_output):
    _, farthest, _, end = original_output[0].split()
    assert abs(int(end)) <= int(farthest) < 5000


@pytest.mark.parametrize("step", ["step2_mixed", "step3_aiocl"])
def test_each_step_of_the_port_gives_the_original_result(step, original_output):
    assert port(step)[0] == original_output[0]


@anyio_test
@pytest.mark.parametrize("rows", [slice(0, 1024), slice(512, 1024), slice(1, 513)])
async def test_an_array_that_a_call_hands_out_never_shows_another_buffer(either_driver, rt, rows):
    device, x = rt.devices[0], rt.array(np.ones(1024, "int32"))
    kept = await device.call(lambda queue, array: array[:8], x[rows])
    x.release()
    others = [rt.empty(n, "int32") for n in (1024, 512)]
    await aiocl.gather(*(device.fill(other, -7) for other in others))
    equal(kept.get(), 1)


@anyio_test
@pytest.mark.limits(memory_limit=3 * 4096, spill_limit=0)
async def test_the_memory_of_a_dropped_result_is_reused(rt):
    device = rt.devices[0]
    for _ in range(20):
        await device.call(lambda queue, array: array, aiocl.Out(rt.empty(1024, "int32")))
    assert rt.stats().devices[0].memory_used == 0


@anyio_test
async def test_the_error_of_a_call_keeps_no_device_memory(rt):
    def broken(queue, array):
        raise KeyError

    device = rt.devices[0]
    with pytest.raises(KeyError) as caught:
        await device.call(broken, rt.zeros(1024, "int32"))
    await until(lambda: rt.stats().devices[0].memory_pooled == 4096)
    assert caught.traceback[-1].name == "broken"
