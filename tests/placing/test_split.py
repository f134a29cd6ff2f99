"""What a split launch means: the result of one launch, as one Op."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl import In, Out, Rows
from tests.support import ints, limit_allocations, refuse_entry_points, settle, spans_of, until

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")]

# This one asks for nothing but its own place.
PLAIN = """
kernel void smooth(global const int *src, global int *dst, global const int *weights,
                   int w, int h) {
    int x = get_global_id(0), y = get_global_id(1);
    if (x >= w || y >= h) return;
    int sum = 0;
    for (int k = -2; k <= 2; k++) sum += weights[k + 2] * src[clamp(y + k, 0, h - 1) * w + x];
    dst[y * w + x] = sum % 1000;
}
kernel void add(global int *x, int k, int n) { if (get_global_id(0) < n) x[get_global_id(0)] += k; }
kernel void twice(global const int *x, global int *y) {
    y[get_global_id(0)] = 2 * x[get_global_id(0)];
}
kernel void quads(global const uchar *x, global uchar *y) {
    size_t i = get_global_id(0);  // Rows of 12 bytes, read in aligned pieces of 16.
    for (size_t at = 12 * i; at < 12 * i + 12; at++) {
        union { uint4 all; uchar each[16]; } piece = {((global const uint4 *)x)[at / 16]};
        y[at] = piece.each[at % 16];
    }
}
"""
CURIOUS = """
#define ASK(what, d) get_##what(d)
size_t groups(uint d) { return get_num_groups(d); }
kernel void tell(global long *out, int dim) {
    size_t at = get_global_id(dim);
    for (uint d = 0; d < 3; d++) if (d != dim) at = at * ASK(global_size, d) + get_global_id(d);
    global long *mine = out + 22 * at;
    *mine++ = get_work_dim();
    #pragma unroll  // Or PoCL 7.1 does not link it.
    for (uint d = 0; d < 3; d++) {
        *mine++ = get_global_id(d);
        *mine++ = ASK(global_size, d);
        *mine++ = get_group_id(d);
        *mine++ = groups(d);
        *mine++ = get_global_offset(d);
        *mine++ = get_local_id(d);
        *mine++ = get_local_size(d);
    }
}
"""
WEIGHTS = np.int32([1, 2, 3, 4, 5])


def smoothed(image, steps=1):
    for _ in range(steps):
        padded = np.pad(image, ((2, 2), (0, 0)), mode="edge")
        image = sum(w * padded[k : k + len(image)] for k, w in enumerate(WEIGHTS)) % 1000
    return image


async def smooth(rt, image, steps, group=(4, 2), source=PLAIN, at=0, **options):
    """The buffers are views that begin `at` rows into larger ones."""
    kernel = (await rt.build(source, **options)).smooth.split(src=Rows(halo=2), dst=Rows())
    h, w = image.shape
    src, dst = rt.array(np.pad(image, ((at, 0), (0, 0))))[at:], rt.empty((h + at, w), "int32")[at:]
    size = (w + -w % group[0], h + -h % group[1]) if group else (w, h)
    weights = rt.array(np.pad(WEIGHTS, (at, 0)))[at:]
    for _ in range(steps):
        kernel(rt.devices, size, group, src, Out(dst), weights, w, h)
        src, dst = dst, src
    return await src.read()


@pytest.fixture
async def plain(twins):
    return await twins.build(PLAIN)


@pytest.fixture
def add(twins, plain):
    kernel = plain.add.split(x=Rows())
    return lambda x, k=1, **more: kernel(twins.devices, x.shape, (1,), x, k, len(x), **more)


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize("shape", [(40, 32), (37, 7), (1, 5), (3, 32)], ids=str)
async def test_a_stencil_equals_numpy(either_driver, rt, shape, at):
    image = ints(np.prod(shape)).reshape(shape)
    assert_array_equal(await smooth(rt, image, 3, at=at), smoothed(image, 3))


async def test_without_a_local_size_both_devices_get_a_band(twins):
    image = ints(67 * 96).reshape(67, 96)
    assert_array_equal(await smooth(twins, image, 1, group=None), smoothed(image))
    assert [device.kernels for device in twins.stats().devices] == [1, 1]


@pytest.mark.parametrize("entry_points", [True, False])
@pytest.mark.parametrize(
    ("work", "group", "dim"),
    [((12,), (2,), 0), ((8, 6), (2, 3), 0), ((4, 12), (2, 3), -1), ((2, 4, 6), (2, 1, 3), 2)],
    ids=str,
)
async def test_a_kernel_sees_the_whole_launch(rt, monkeypatch, work, group, dim, entry_points):
    if not entry_points:
        refuse_entry_points(monkeypatch)
    tell = (await rt.build(CURIOUS, options="-Werror -cl-std=CL1.1")).tell
    shape = work[dim], np.prod(work) // work[dim], 22
    one, banded = rt.empty(shape, "int64"), rt.empty(shape, "int64")
    op = tell.split(dim, out=Rows())(rt.devices, work, group, banded, dim % len(work))
    tell(rt.devices[0], work, group, one, dim % len(work))
    assert op.device is None
    assert_array_equal(await banded.read(), await one.read())


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (CURIOUS, "-cl-std=CL3.0", "OpenCL C 2"),
        ("#undef get_glo\\ \nbal_size\n" + PLAIN, "-w", "undef get_global_size"),
        ("#undef get_global_size\n" + PLAIN, "", "undef get_global_size"),
        ('#if 0\nasm("mov.u32 %0, %ctaid.x;");\n#endif\n' + PLAIN, "", "%ctaid"),
    ],
    ids=["a second build", "spliced", "undef", "assembly"],
)
async def test_a_kernel_that_might_see_only_its_band_is_refused(twins, source, options, reason):
    program = await twins.build(source, options=options)
    with pytest.raises(ValueError, match=f"cannot be split.*{reason}"):
        program[next(iter(program))].split()


async def test_a_program_that_asks_nothing_needs_no_second_build(twins):
    image, source = ints(320).reshape(40, 8), PLAIN + "// get_global_size(1)"
    result = await smooth(twins, image, 2, source=source, options="-cl-std=CL3.0")
    assert_array_equal(result, smoothed(image, 2))


@pytest.mark.parametrize("source", [PLAIN, PLAIN + CURIOUS], ids=["plain", "curious"])
@pytest.mark.parametrize("width", [32, 37], ids=["aligned", "odd"])
@pytest.mark.parametrize("count", [1, 2])
async def test_arrays_of_four_times_the_limit_go_through(either_driver, rt, count, width, source):
    image = ints(512 * width).reshape(512, width)
    devices = [device.cl for device in rt.devices[:count]]
    async with aiocl.Runtime(devices, memory_limit=image.nbytes // 4) as small:
        assert_array_equal(await smooth(small, image, 3, source=source), smoothed(image, 3))
    assert (small.stats().view_copies > 0) == (width == 37)


@pytest.mark.limits(memory_limit=4096)
async def test_rows_keep_their_alignment_in_pieces(twins, plain):
    data = np.random.default_rng(0).integers(0, 256, (1024, 12), "uint8")
    y = twins.empty(data.shape, "uint8")
    quads = plain.quads.split(x=Rows(halo=2), y=Rows())
    quads(twins.devices[0], (1024,), (1,), twins.array(data), Out(y))
    assert_array_equal(await y.read(), data)


async def test_a_buffer_larger_than_an_allocation_goes_through(twins, add):
    for device in twins.devices:
        limit_allocations(device, 1024)
    x = twins.array(ints(1000))
    await add(x)
    assert_array_equal(await x.read(), ints(1000, 1))


@pytest.mark.limits(memory_limit=4096)
@pytest.mark.parametrize("cause", ["a row", "no entry points"])
async def test_what_cannot_fit_even_in_pieces_fails_once(twins, monkeypatch, cause):
    refuse_entry_points(monkeypatch)
    shape = (4, 2048) if cause == "a row" else (512, 8)
    advice = "smaller local size" if cause == "a row" else "all the rows before its own"
    with pytest.raises(aiocl.OutOfMemoryError, match=f"memory_limit is 4,096.*{advice}"):
        await smooth(twins, ints(np.prod(shape)).reshape(shape), 1)


@pytest.mark.limits(memory_limit=4096)
async def test_bands_of_about_half_the_room_go_through(twins, add, seconds):
    for length in range(980, 1030):
        x = twins.array(ints(4000))[:length]  # Too large to be allocated whole.
        await add(x)
        assert_array_equal(await x.read(), ints(length, 1))


async def test_the_local_size_does_not_depend_on_the_number_of_bands(twins):
    tell, answers = (await twins.build(CURIOUS)).tell.split(out=Rows()), []
    for devices in (twins.devices, twins.devices[0]):
        out = twins.empty((512, 22), "int64")
        tell(devices, (512,), None, Out(out), 0)
        answers.append(await out.read())
    assert_array_equal(*answers)


async def test_a_program_that_declares_what_bands_redefine_says_so(twins):
    source = "size_t __attribute__((overloadable)) get_global_linear_id(int w) { return w; }"
    add = (await twins.build(source + PLAIN)).add.split(x=Rows())
    with pytest.raises(aiocl.BuildError, match=r"add cannot be split.*declares or defines"):
        await add(twins.devices, (64,), (1,), twins.zeros(64, "int32"), 1, 64)


async def test_the_edges_work(twins, plain):
    add, x = plain.add.split(x=Rows()), twins.zeros(100, "int32")
    await add(twins.devices, (0,), None, x[:0], 1, 0)
    await add(twins.devices, (8,), (8,), x[:0], 1, 0)
    await add(twins.devices, (1,), None, x[:1], 1, 1)
    for size, group in [(104, (8,)), (110, (10,)), (128, None), (128, (128,))]:
        await add(twins.auto, (size,), group, x, 1, 100)
    assert (await x.read()).tolist() == [5] + [4] * 99
    plain.twice.split(x=Rows(), y=Rows())(twins.devices, (100,), (1,), x, x)
    assert (await x.read())[-1] == 8
    with pytest.raises(aiocl.DeviceError, match="does not divide"):
        await add(twins.devices, (100,), (8,), x, 1, 100)


async def test_bad_calls_are_named_and_enqueue_nothing(rt, twins, plain):
    x, y, on = twins.zeros(64, "int32"), twins.zeros(64, "int32"), twins.devices
    rows, halo, twice = Rows(), Rows(halo=1), plain.twice
    for call, kind, message in [
        (lambda: twice.split(z=rows), ValueError, "no buffer or image parameter 'z'"),
        (lambda: plain.add.split(k=rows), ValueError, "no buffer or image parameter 'k'"),
        (lambda: twice.split(x=1), TypeError, r"x must be aiocl.Rows"),
        (lambda: twice.split(dim=3), ValueError, "at most three"),
        (lambda: twice.split(dim="y"), TypeError, "dim must be an int"),
        (lambda: Rows(-1), ValueError, "halo must be 0 or more"),
        (lambda: Rows(1.0), TypeError, "halo must be an int"),
        (lambda: twice.split(1, y=rows)(on, 64, None, x, y), ValueError, "dim is 1"),
        (lambda: twice.split(x=rows)(on, 64, None, x, y), ValueError, r"y=aiocl.Rows\(\)"),
        (lambda: twice.split(y=halo)(on, 64, None, x, y), ValueError, "can have no halo"),
        (lambda: twice.split(y=rows)(on, 32, None, x, y), ValueError, "has 64 rows"),
        (lambda: twice.split(y=rows)(on, 96, 16, x, y), ValueError, "has 64 rows"),
        (lambda: twice.split(y=rows)(on, 64, None, x, y.reshape(32, 2)), ValueError, "32 rows"),
        (lambda: twice.split(y=rows)(on, (1, 80), None, x, y), ValueError, "has 64 rows"),
        (lambda: twice.split(x=rows, y=rows)(on, (8, 8), None, x, y[:8]), ValueError, "Reshape it"),
        (lambda: twice.split(y=rows)(on, 1, None, x, y[0]), ValueError, "0-d"),
        (lambda: twice.split(x=halo, y=rows)(on, 64, None, x, x), ValueError, "second buffer"),
        (lambda: twice.split(y=rows)(on, 64, None, In(x), x), ValueError, "second buffer"),
        (lambda: twice.split(y=rows)(on, 1 << 31, None, x, y), ValueError, r"2\*\*31"),
        (lambda: twice.split(y=rows)([], 64, None, x, y), ValueError, "devices is empty"),
        (lambda: twice.split(y=rows)(rt.devices, 64, None, x, y), ValueError, "another runtime"),
        (lambda: twice.split(y=rows)(on, 64, None, x), TypeError, "takes 2 argument"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert twins.stats().pending == 0


@pytest.mark.parametrize("how", ["refuse", "fail"])
@pytest.mark.parametrize("failing", [1, 2])
async def test_failing_bands_are_one_failure_of_the_op(twins, add, faults, how, failing):
    x = twins.zeros(64, "int32")
    getattr(faults, how)("launch", -5, times=failing)
    async with twins.scope():
        with pytest.raises(aiocl.DeviceError, match=r"^add failed on"):
            await add(x)
    with pytest.raises(aiocl.DeviceError, match="depends on add"):
        await x.read()
    await twins.finish()


async def test_a_failure_that_nobody_awaited_is_raised(twins, add, faults):
    faults.fail("launch", -5)
    add(twins.zeros(64, "int32"))
    with pytest.raises(aiocl.DeviceError, match=r"^add failed on"):
        await twins.finish()


async def test_a_lost_device_gets_no_more_bands(twins, add, faults):
    await add(twins.zeros(64, "int32"))
    faults.lose(twins.devices[1])
    with pytest.raises(aiocl.DeviceLostError):
        await add(twins.zeros(64, "int32"))
    x = twins.zeros(64, "int32")
    assert add(x).device is twins.devices[0]
    assert (await x.read() == 1).all()


async def test_it_is_one_op_that_is_withdrawn_whole_or_not_at_all(twins, add, gates, faults):
    x, y = twins.zeros(64, "int32"), twins.zeros(64, "int32")
    held = add(x, wait_for=gates.new())
    assert twins.stats().pending == 1
    assert held.withdraw()
    for op in (held, x[:1].read(), x[-1:].read()):
        with pytest.raises(aiocl.WithdrawnError):
            await op
    twins.devices[1].fill(y[-1:], 0, wait_for=gates.new())
    half = add(y)
    assert (await y[:1].read())[0] == 1
    assert not half.withdraw()
    assert not half.done()
    gates.open()
    assert (await y.read() == 1).all()


async def test_a_band_that_fails_early_does_not_let_the_others_pass_their_event(twins, add, gates):
    x = twins.zeros(64, "int32")
    spoiling = twins.devices[0].fill(x[:1], 0, wait_for=gates.new())
    op = add(x, wait_for=gates.new())
    spoiling.withdraw()
    await settle()
    assert twins.stats().devices[1].kernels == 0
    gates.open()
    with pytest.raises(aiocl.WithdrawnError):
        await op


@pytest.mark.parametrize("outcome", ["private", "shared", "needed"])
async def test_a_scope_takes_it_back_only_if_nothing_needs_it(twins, plain, add, gates, outcome):
    older, twice = twins.zeros(64, "int32"), plain.twice.split(x=Rows(), y=Rows())
    with contextlib.suppress(LookupError):
        async with twins.scope():
            own = twins.empty(64, "int32")
            fill = twins.devices[0].fill(own, 3, wait_for=gates.new())
            op = twice(twins.devices, (64,), (1,), own, older) if outcome == "shared" else add(own)
            if outcome == "needed":
                twins.devices[1].copy(older[-1:], own[-1:])
            raise LookupError
    gates.open()
    results = await aiocl.gather(fill, op, return_exceptions=True)
    assert [type(r) is aiocl.WithdrawnError for r in results] == [outcome == "private"] * 2
    assert (await older.read())[-1] == {"private": 0, "shared": 6, "needed": 4}[outcome]


async def test_closing_withdraws_the_bands_that_are_held(rt, gates):
    with contextlib.suppress(LookupError):
        async with aiocl.Runtime([rt.devices[-1].cl] * 2) as twins:
            add, x = (await twins.build(PLAIN)).add.split(x=Rows()), twins.zeros(64, "int32")
            twins.devices[1].fill(x[-1:], 0, wait_for=gates.new())
            op = add(twins.devices, (64,), (1,), x, 1, 64)
            await until(lambda: twins.stats().devices[0].kernels)
            raise LookupError
    assert "withdrawn" in repr(op)


async def test_a_trace_shows_the_bands(twins, add, tmp_path):
    with twins.trace() as trace:
        await add(twins.zeros(64, "int32"))
    spans = sorted(spans_of(trace, tmp_path, "add"), key=lambda span: span["on"])
    assert spans == [{"band": "0:32", "on": 0}, {"band": "32:64", "on": 1}]
    assert "add [32:64]" in trace._repr_svg_()
