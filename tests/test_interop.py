"""pyopencl's queues, arrays and forms of expressions, and libraries that are built on it."""

from importlib.util import find_spec

import anyio
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from numpy.testing import assert_array_equal
from pyopencl.tools import ScalarArg, VectorArg

import aiocl
from tests.support import ints, run_python, two_devices

pytestmark = pytest.mark.anyio


@pytest.fixture
def queue(rt):
    return cl.CommandQueue(rt.devices[0].context, rt.devices[0].cl)


def test_a_queue_gives_its_context_and_device():
    device = two_devices()[-1]
    queue = cl.CommandQueue(context := cl.Context([device]), device)
    theirs = cla.to_device(queue, ints(4))
    with aiocl.Runtime(queue) as rt:
        assert [(each.context, each.cl) for each in rt.devices] == [(context, queue.device)]
        with rt.borrow(theirs) as (x,):
            x += 1
    assert_array_equal(theirs.get(), ints(4) + 1)


async def test_borrowed_data_comes_back_from_any_device(either_driver, rt, program, queue):
    host = ints(12).reshape(3, 4)
    a, b, none = (
        cla.to_device(queue, host),
        cla.to_device(queue, host),
        cla.empty(queue, 0, "int32"),
    )
    for turn in (1, 2):
        async with rt.borrow(a, b.T[1:], none) as (x, y, _):
            program.add(rt.devices[1], 12, (1,), x, 5)
            y[...] = x[:, 1:].T
        assert_array_equal(a.get(), host + 5 * turn)
        assert_array_equal(b.get(), np.hstack([host[:, :1], host[:, 1:] + 5 * turn]))
        with pytest.raises(ValueError, match="released"):
            x.read()


async def test_it_comes_back_after_a_cancellation_too(rt, program, queue, gates):
    a = cla.to_device(queue, ints(4))

    async def open_later():
        await anyio.sleep(0.02)
        gates.open()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_later)
        with anyio.CancelScope() as scope:
            async with rt.borrow(a) as (x,):
                program.add(rt.devices[1], 4, (1,), x, 5, wait_for=gates.new())
                scope.cancel()
                await x
        assert scope.cancelled_caught and (a.get() == ints(4) + 5).all()


async def test_it_comes_back_if_the_runtime_closes_in_the_block(rt, program, queue):
    a = cla.to_device(queue, ints(4))
    async with rt.borrow(a) as (x,):
        await program.add(rt.devices[1], 4, (1,), x, 5)
        await rt.aclose()
    assert_array_equal(a.get(), ints(4) + 5)


def test_ctrl_c_waits_until_it_has_come_back():
    result = run_python("""
        import signal, time, aiocl, pyopencl as cl, pyopencl.array as cla
        from tests.support import signal_this_process

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

        def slowly(queue, x):
            time.sleep(0.1), signal_this_process(), time.sleep(0.2)
            x.fill(5)

        with aiocl.Runtime(aiocl.find_devices()[:1]) as rt:
            device = rt.devices[0]
            a = cla.zeros(cl.CommandQueue(device.context, device.cl), 2, "int32")
            try:
                with rt.borrow(a) as (x,):
                    device.call(slowly, x)
            except KeyboardInterrupt:
                print(a.get())
    """)
    assert result.stdout == "[5 5]\n", result.stderr


async def test_two_blocks_may_borrow_one_array(rt, queue):
    a = cla.to_device(queue, ints(4))
    async with rt.borrow(a) as (x,):
        async with rt.borrow(a[2:]) as (y,):
            y += 10
        x += 1
    assert a.get().tolist() == [1, 2, 13, 14]


async def test_leaving_raises_if_the_data_is_spoiled(rt, queue):
    with pytest.raises(ZeroDivisionError):
        async with rt.borrow(cla.to_device(queue, ints(4))) as (x,):
            rt.devices[0].call(lambda queue, x: 1 / 0, x)


async def test_a_bare_buffer_is_adopted_with_a_shape_and_a_dtype(rt, queue):
    memory = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=ints(7))
    assert_array_equal(await rt.adopt(memory, (2, 3), "int32").T, ints(6).reshape(2, 3).T)
    with pytest.raises(ValueError, match="take 32 bytes, but the buffer has 28"):
        rt.adopt(memory, 8, "int32")
    with pytest.raises(TypeError, match="needs a shape and a dtype"):
        rt.adopt(memory)


async def test_to_pyopencl_on_any_context(rt, queue):
    context = cl.Context([rt.devices[1].cl])
    foreign = cl.CommandQueue(context, rt.devices[1].cl)
    host = ints(6).reshape(2, 3)
    for target in (queue, foreign):
        x = rt.array(host)
        ops = [view.to_pyopencl(target) for view in (x, x.T, x[:0], x[1, 1])]
        x[...] = 0
        for op, expected in zip(ops, (host, host.T, host[:0], host[1, 1]), strict=True):
            array = await op
            assert array.queue is target and array.shape == expected.shape
            assert_array_equal(array.get(), expected)


async def test_an_error_about_a_pyopencl_array_names_the_call_that_takes_one(rt, program, queue):
    device, theirs, x = rt.devices[0], cla.to_device(queue, ints(4)), rt.array(ints(4))
    twice = await rt.elementwise("int *v", "v[i] *= 2")
    for attempt in (
        lambda: program.add(device, 4, None, theirs, 1),
        lambda: program.add(device, 4, None, theirs.data, 1),
        lambda: device.copy(x, theirs),
        lambda: device.write(x, theirs),
        lambda: twice(device, theirs),
        lambda: aiocl.In(theirs),
        lambda: x + theirs,
    ):
        with pytest.raises(TypeError, match=r"rt\.adopt\(\).*rt\.borrow\(\)"):
            attempt()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
class TestPyopenclsForms:
    async def test_of_an_elementwise_kernel(self, rt):
        arguments = [ScalarArg(np.int32, "k"), VectorArg(np.int32, "v", with_offset=True), "int *w"]
        operation = "if (i == 1) PYOPENCL_ELWISE_CONTINUE; t += v[i]"
        kernel = await rt.elementwise(
            arguments, operation, "named", [], loop_prep="int t = k", after_loop="w[i] = t"
        )
        w = rt.zeros(3, "int32")
        kernel(rt.devices[0], 10, rt.array(ints(3)), w)
        assert kernel.name == "named" and (await w).tolist() == [10, 10, 12]

    @pytest.mark.parametrize("length", [9, 100_000])
    async def test_range_and_slice(self, rt, length):
        device, host = rt.devices[0], ints(length)
        copy = await rt.elementwise("int *y, const int *x", "y[i] = x[i]")
        total = await rt.reduction(
            dtype_out="int64", neutral="0", reduce_expr="a + b", arguments="int *x"
        )
        x = rt.array(ints(length + 5))
        for part in np.s_[::3], np.s_[-2:1:-2], np.s_[4:4], np.s_[5 : 10**9]:
            for way in ({"slice": part}, {"range": slice(*part.indices(length))}):
                y, expected = rt.zeros(length, "int32"), np.zeros_like(host)
                copy(device, y, x, **way)
                expected[part] = host[part]
                assert_array_equal(await y, expected)
                assert await total(device, x[:length], **way) == host[part].sum()
        with pytest.raises(ValueError, match=f"has {length:,} elements, but i goes from 0"):
            copy(device, y, x, range=slice(length + 1))
        with pytest.raises(TypeError, match="either range= or slice="):
            copy(device, y, x, range=slice(1), slice=slice(1))

    async def test_a_range_needs_no_buffer(self, rt):
        total = await rt.reduction("int64", "0", "a + b", "k * i", "int k")
        assert await total(rt.devices[0], 2, range=slice(-3, 100_000)) == 2 * sum(
            range(-3, 100_000)
        )
        with pytest.raises(ValueError, match="Pass range="):
            total(rt.devices[0], 2)

    @pytest.mark.parametrize("length", [9, 100_000])
    async def test_arguments_in_neutral_and_reduce_expr(self, rt, length):
        device, x = rt.devices[0], rt.array(ints(length))
        modular = await rt.reduction(
            "int32", "0", "(a + b) % m", "a[i] % m", "int *a, int m", "sum"
        )
        greatest = await rt.reduction(
            "int32", "least[0]", "max(a, b)", "x[i]", "int *x, int *least"
        )
        assert await modular(device, x, 1009) == sum(range(length)) % 1009
        assert await greatest(device, x, rt.array(ints(2, 50))) == max(length - 1, 50)


LIBRARIES = """
import logging, numpy as np, pyopencl as cl, aiocl
from scipy import ndimage
logging.disable()
from silx.opencl import ocl
device = aiocl.find_devices()[0]
platform = cl.get_platforms().index(device.platform)
for at, each in enumerate(ocl.platforms):  # silx goes by names, which two PoCLs share.
    each.name += "" if at == platform else " (unused)"
"""
CONVOLVING = """
import gputools
from silx.opencl.convolution import Convolution
gputools.init_device(id_platform=platform, id_device=0, use_gpu=bool(device.type & 4))
rng = np.random.default_rng(0)
host, weights = rng.random((64, 96), "float32"), np.ones((3, 3), "float32") / 9

with aiocl.Runtime(gputools.get_device().queue) as rt:
    device, h = rt.devices[0], rt.array(weights)
    options = {"dont_use_textures": True}
    silx = Convolution(host.shape, weights, None, "reflect", device.context, extra_options=options)
    for mode, library in {
        "constant": lambda queue, x, h, y: gputools.convolve(x, h, res_g=y) is None,
        "reflect": lambda queue, x, h, y: silx(x, output=y) is None,
    }.items():
        x, y, expected = rt.array(host), rt.empty_like(host), host

        def step():
            device.call(library, aiocl.In(x + 1), aiocl.In(h), aiocl.Out(y))
            x[...] = y[::-1]

        with rt.record() as recording:
            step()
        step()
        recording.replay(5)
        for _ in range(6):
            expected = ndimage.convolve(expected + 1, weights, mode=mode)[::-1]
        np.testing.assert_allclose(x.get(), expected, rtol=1e-5)
"""
DEFINITIONS = """
import importlib
from pyopencl import array, elementwise, reduction, tools

made = []
kinds = {"elementwise": elementwise.ElementwiseKernel, "reduction": reduction.ReductionKernel}
for method, kind in kinds.items():
    def noting(self, context, *args, real=kind.__init__, method=method, **kwargs):
        made.append((method, args, kwargs, self, context))
        real(self, context, *args, **kwargs)
    kind.__init__ = noting

import gputools
gputools.init_device(id_platform=platform, id_device=0, use_gpu=bool(device.type & 4))
for name in ("deconv.deconv_rl", "deconv.deconv_rl_spatial", "fft.oclfft_convolve"):
    importlib.reload(importlib.import_module("gputools." + name))
from silx.opencl import reconstruction, statistics
statistics.Statistics(1000, "float32", ctx=gputools.get_device().context)
reconstruction.Backprojection.is_cpu = False  # silx 3.1 reads this, and never sets it.
reconstruction.TV((16, 16), ctx=gputools.get_device().context)

rng, queue, compared = np.random.default_rng(0), gputools.get_device().queue, set()
with aiocl.Runtime(queue) as rt:
    for method, args, kwargs, theirs, context in made:
        if context != queue.context or repr((args[:2], kwargs)) in compared:
            continue
        compared.add(repr((args[:2], kwargs)))
        ours, hosts = rt.wait(getattr(rt, method)(*args, **kwargs)), []
        for each in tools.parse_arg_list(kwargs.get("arguments") or args[0]):
            values = rng.random(250 * each.dtype.itemsize, "float32").view(each.dtype)
            hosts.append(values if isinstance(each, tools.VectorArg) else values[0])
        arrays = [array.to_device(queue, h) if h.ndim else h for h in hosts]
        buffers = [rt.array(h) if h.ndim else h for h in hosts]
        expected, got = theirs(*arrays), rt.wait(ours(rt.devices[0], *buffers))
        pairs = [(b.get(), a.get()) for a, b in zip(arrays, buffers) if a.ndim]
        for a, b in pairs if method == "elementwise" else [(got, expected.get())]:
            a, b = (np.frombuffer(each.tobytes(), "float32") for each in (a, b))
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-3)
print(len(compared))
"""


@pytest.mark.parametrize("code", [CONVOLVING, DEFINITIONS], ids=["convolving", "definitions"])
def test_gputools_and_silx_work_unchanged(code):
    if not all(map(find_spec, ("gputools", "silx"))):
        pytest.skip("they are not installed")
    result = run_python(LIBRARIES + code, timeout=170)
    assert result.returncode == 0, result.stderr
    assert code is CONVOLVING or int(result.stdout.split()[-1]) >= 10
