"""Debug mode."""

import gc
import inspect
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl import In, Out, Rows
from tests.support import UNDER_WINE, ints, run_python, until

pytestmark = [pytest.mark.anyio, pytest.mark.limits(debug=True)]

SOURCE = """
kernel void put(global int *x, int shift, int k) { x[(int)get_global_id(0) + shift] = k; }
kernel void add(global const int *a, global int *x) { x[get_global_id(0)] += a[get_global_id(0)]; }
kernel void smear(global const int *x, global int *y) {
    int i = get_global_id(0), last = get_global_size(0) - 1;
    y[i] = x[max(i - 2, 0)] + x[min(i + 2, last)];
}
kernel void flip(global int *y) { y[63 - get_global_id(0)] = get_global_id(0); }
kernel void race(global int *count, global int *y) { y[atomic_inc(count)] = get_global_id(0); }
kernel void lane(global int2 *x) { x[get_global_id(0)].x = 1; }
kernel void three(global int3 *x) { x[0].x = 1, x[0].y = 2, x[0].z = 3; }
typedef struct { char a; int b; } pair;
kernel void pairs(global pair *p) { p[get_global_id(0)].a = 1, p[get_global_id(0)].b = 2; }
kernel void look(read_only image2d_t m, constant int *c, local int *s, global int *x) {
    s[0] = c[0];
    x[0] = read_imagei(m, (int2)(1, 0)).x + s[0];
}
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def program(rt):
    return await rt.build(SOURCE)


def here():
    return re.escape(f"{__file__}:{inspect.currentframe().f_back.f_lineno}")


async def test_right_programs_give_the_same_results(either_driver, rt, program):
    for device in (*rt.devices, rt.auto):
        x, y = rt.array(ints(64)), rt.empty(64, "int32")
        for filler in np.frombuffer(b"\xa5\xa5\xa5\xa5ZZZZ", "int32"):
            program.put(device, 64, None, Out(y), 0, filler)
        program.put(device, 61, None, Out(y[3:]), 0, 1)
        program.put(device, 3, None, Out(y[:3]), 0, 2)
        program.add(device, 64, None, y, y)
        program.add(device, 32, None, x[:32], x[32:])
        program.smear.split(x=Rows(2), y=Rows())(rt.devices, 64, 4, y, Out(z := rt.empty_like(y)))
        program.pairs(device, 4, None, Out(rt.empty(4, np.dtype("i1, i4", align=True))))
        program.three(device, 1, None, Out(rt.empty(4, "int32")))
        program.race(device, 4096, 1, rt.zeros(1, "int32"), Out(rt.empty(4096, "int32")))
        assert_array_equal(await x.read(), [*range(32), *range(32, 96, 2)])
        assert_array_equal(await z.read(), [8] + [6] * 4 + [4] * 59)
        await rt.finish()


async def test_images_constants_and_local_memory_pass_through(rt, program):
    image, x = rt.image(ints(4, 6).reshape(2, 2)), rt.array(ints(4, 3))
    program.look(rt.devices[0], 1, 1, image, x[1:], aiocl.LocalMemory(4), Out(x[:1]))
    assert list(await x.read()) == [11, 4, 5, 6]


async def test_reductions_and_replays_work_and_are_checked(rt, program):
    total, x, out = (
        await rt.reduction("int32", "0", "a + b"),
        rt.zeros(20_000, "int32"),
        rt.zeros(1, "int32"),
    )
    with rt.record() as step:
        program.put(rt.devices[0], x.shape, None, Out(x), 0, 2)
        total(rt.devices[1], x, out=out)
    step.replay(2)
    assert await out.read() == 40_000
    assert [device.kernels for device in rt.stats().devices] == [2, 4]
    with rt.record() as step:
        _, line = program.put(rt.devices[0], 1, None, In(x), 0, 3), here()
    with pytest.raises(aiocl.AccessError, match=line):
        await step.replay(2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda p, d, x: p.put(d, 8, None, In(x), 2, -1), "only read, .* changed element 2"),
        (lambda p, d, x: p.put(d, 60, None, Out(x), 0, 1), "4 of its 64 .* from element 60"),
        (lambda p, d, x: p.lane(d, 32, None, Out(x)), "32 of its 32 .* not written in full"),
        (lambda p, d, x: p.put(d, 64, None, x, 1, 1), "64 elements, .* outside it, at element 64"),
        (lambda p, d, x: p.put(d, 8, None, Out(x[3:11]), -1, 1), "outside it, at element -1"),
        (lambda p, d, x: p.add(d, 32, None, x[32:], Out(x[:32])), "element 0 depends on what"),
    ],
    ids=["read", "unwritten", "a lane", "beyond", "before", "an Out that is read"],
)
async def test_a_wrong_access_names_the_argument_and_changes_nothing(rt, program, call, words):
    for device in rt.devices:
        x = rt.array(ints(64))
        with pytest.raises(aiocl.AccessError, match=rf"argument \d \(x\) .*{words}.*test_debug"):
            await call(program, device, x)
        if "read," in words:
            assert_array_equal(await x.read(), ints(64))


@pytest.mark.parametrize(("dtype", "c"), [("int8", "char"), ("int32", "int"), ("f4", "float")])
async def test_an_overrun_shows_whatever_an_ordinary_kernel_stores(rt, dtype, c):
    values = "a[i]", "y[i] + a[i] * b[i]", "min(a[i], b[i])", "max(y[i], z)", "min(y[i], z)"
    values += ("y[i] + 1e-7f",) if c == "float" else ()
    head = f"(global const {c} *a, global const {c} *b, global {c} *y) {{ int i = get_global_id(0);"
    source = [f"kernel void k{n}{head} {c} z = 0; y[i] = {v}; }}" for n, v in enumerate(values)]
    program = await rt.build("\n".join(source))
    for name in program:
        with pytest.raises(aiocl.AccessError, match=r"\(y\) has 59 .* outside it"):
            await program[name](rt.devices[0], 64, None, *(rt.zeros(59, dtype) for _ in range(3)))


async def test_one_stray_addition_shows_wherever_it_lands(rt):
    program = await rt.build("kernel void k(global float *y, int at) { y[at] += 1; }")
    for at in *range(-16, 0), *range(4, 20):
        with pytest.raises(aiocl.AccessError, match=f"outside it, at element {at}"):
            await program.k(rt.devices[0], 1, None, rt.zeros(4, "float32"), at)


@pytest.mark.parametrize("count", [1, 2])
async def test_a_split_launch_that_differs_from_one_fails(rt, program, count):
    x, y = rt.array(ints(64)), rt.empty(64, "int32")
    narrow = program.smear.split(x=Rows(1), y=Rows())
    with pytest.raises(aiocl.AccessError, match=r"^smear: argument 2 \(y\) .* 0:16.* element 15"):
        await narrow(rt.devices[:count], 64, 4, x, Out(y))
    with pytest.raises(aiocl.AccessError):
        await y.read()
    with pytest.raises(aiocl.AccessError, match="other rows than Rows"):
        await program.flip.split(y=Rows())(rt.devices[:count], 64, 4, x)


@pytest.mark.limits(debug=True, memory_limit=1 << 14)
@pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")
async def test_a_split_launch_that_fits_no_device_still_runs(rt, program):
    x = rt.array(ints(1 << 13))
    program.add.split(a=Rows(), x=Rows())(rt.devices, x.shape, 64, x, x)
    assert_array_equal(await x.read(), 2 * ints(1 << 13))


async def test_an_error_that_is_kept_holds_no_memory(rt, program):
    gc.disable()
    try:
        op = program.put(rt.devices[0], 1, None, Out(rt.empty(64, "int32")), 0, 1)
        [error] = await aiocl.gather(op, return_exceptions=True)
        await until(lambda: not rt.stats().devices[0].memory_used)
    finally:
        gc.enable()
    assert isinstance(error, aiocl.AccessError)


async def test_each_failure_names_the_line_of_its_enqueue(rt, program, gates, faults):
    device, x = rt.devices[0], rt.zeros(64, "int32")
    refused, line = program.put(device, 64, 7, x, 0, 1), here()
    read, line_of_read = x.read(), here()
    with pytest.raises(aiocl.DeviceError, match=f"does not divide.*{line}"):
        await refused
    with pytest.raises(aiocl.DeviceError, match=f"{line_of_read}.*{line}"):
        await read
    held, line = device.fill(x, 0, wait_for=gates.new()), here()
    held.withdraw()
    with pytest.raises(aiocl.WithdrawnError, match=line):
        await held
    call, line = device.call(lambda queue: 1 / 0), here()
    with pytest.raises(ZeroDivisionError, match=line):
        await call


async def test_the_truth_of_an_op_is_refused_only_in_debug_mode(rt, monkeypatch):
    with pytest.raises(TypeError, match="always true"):
        bool(rt.zeros(1, "int32").read())
    for value, debug in [("0", None), ("1", False)]:
        monkeypatch.setenv("AIOCL_DEBUG", value)
        async with aiocl.Runtime(rt.devices[-1].cl, debug=debug) as plain:
            assert plain.zeros(1, "int32").read()


@pytest.mark.skipif(UNDER_WINE, reason="there, a crashed process can leave its pipe open")
def test_a_kernel_that_crashes_the_process_is_named():
    code = """
        import aiocl, os
        if os.name == "posix": import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with aiocl.Runtime("cpu") as rt:
            program = rt.wait(rt.build("kernel void wild(global int *x) { x[1L << 44] = 1; }"))
            rt.wait(program.wild(rt.devices[0], 1, 1, rt.zeros(1, "int32")))
    """
    child = run_python(code, env={"AIOCL_DEBUG": "1"})
    assert child.returncode and "line 6 in kernel wild on" in child.stderr
