"""Views of rows: ordering and coherence go by range."""

import weakref

import numpy as np
import pytest

import aiocl
from aiocl import In, Out
from aiocl._build.alignment import alignment_of
from aiocl._build.preprocess import code_of
from aiocl._build.scan import Source
from aiocl._driver import api
from tests.support import (
    SOURCE,
    WIDE_LOAD,
    ints,
    refuse_entry_points,
    settle,
    two_devices,
    wrap_driver,
)

pytestmark = pytest.mark.anyio

ROW = 1024  # Elements in a row that starts aligned on every device.
equal = np.testing.assert_array_equal


def grid(rows, width=ROW):
    return ints(rows * width).reshape(rows, width)


def add(program, device, view, k, **options):
    return program.add(device, (view.size,), (1,), view, k, **options)


@pytest.fixture(params=["separate", "shared", "like a gpu"])
async def any_rt(request, anyio_backend):
    if request.param == "like a gpu":
        request.getfixturevalue("like_a_gpu")
    async with aiocl.Runtime(two_devices(), shared_context=request.param == "shared") as runtime:
        yield runtime


async def test_views_select_what_numpy_selects(rt):
    host = grid(6, 5)
    x = rt.empty(host.shape, host.dtype)
    rt.devices[0].write(x, host)
    for rows in np.s_[:, 2:, :3, 1:4, -2:, :-1, 0:6:1, 3, -1, np.int64(2) :, 4:2, 6:]:
        assert x[rows].shape == host[rows].shape
        equal(await x[rows].read(), host[rows])
    equal(await x[1:5][1:][0][2:4].read(), host[2, 2:4])
    equal(await x[2:4].reshape(-1)[3:7].view("uint8").read(), host.ravel()[13:17].view("uint8"))
    assert await x[2][3].read() == host[2, 3]
    equal([await row.read() for row in x], host)


@pytest.mark.parametrize("width", [ROW, 3], ids=["aligned", "unaligned"])
async def test_every_enqueue_changes_only_its_rows(any_rt, width):
    a, b = any_rt.devices
    program = await any_rt.build(SOURCE)
    host = grid(12, width)
    x, want = any_rt.array(host), host.copy()
    add(program, a, x[1:6], 100)
    want[1:6] += 100
    add(program, b, x[4:9], 1000)
    want[4:9] += 1000
    a.write(x[8:10], -host[:2])
    want[8:10] = -host[:2]
    b.fill(x[2], 7)
    want[2] = 7
    b.copy(x[10:], x[1:3])
    want[10:] = want[1:3]
    program.mix_in(a, (2 * width,), (1,), x[9:11], x[5:7])
    want[5:7] = want[5:7] * 3 + want[9:11]
    program.set(b, (width,), (1,), Out(x[7]), 5)
    want[7] = 5
    equal(await x[3:11].read(), want[3:11])
    equal(await x.read(), want)


@pytest.mark.parametrize("width", [ROW, 3], ids=["aligned", "unaligned"])
async def test_a_halo_exchange_moves_exactly_the_halo(any_rt, width):
    a, b = any_rt.devices
    program = await any_rt.build(SOURCE)
    x = any_rt.zeros((10, width), "int32")
    for step in range(1, 4):
        add(program, a, x[:5], 1)
        add(program, b, x[5:], 2)
        await aiocl.gather(a.prefetch(x[:6]), b.prefetch(x[4:]), b.prefetch(x[4:]))
        stats = any_rt.stats()
        assert (stats.migrations, stats.migrated_bytes) == (2 * step, 2 * step * x[0].nbytes)
    assert [device.bytes_in for device in stats.devices] == [3 * x[0].nbytes] * 2
    equal(await x.read(), np.repeat([3, 6], 5 * width).reshape(x.shape))


async def test_a_row_update_moves_only_that_row(rt):
    a, b = rt.devices
    x = rt.empty((8, ROW), "int32")
    a.write(x, grid(8))
    await b.prefetch(x)
    a.write(x[3], ints(ROW))
    assert (x.locations, x[3].locations, x[:3].locations) == ((a,), (a,), (a, b))
    await b.prefetch(x)
    assert rt.stats().migrated_bytes == x.nbytes + x[3].nbytes
    assert x.locations == (a, b)


async def test_a_buffer_split_over_devices_is_read_without_a_migration(rt):
    a, b = rt.devices
    x = rt.empty((4, 3), "int32")
    a.fill(x[:1], 1)
    b.fill(x[1:], 2)
    assert x.locations == ()
    equal(await x.read(out=np.empty((4, 3), ">i4", order="F")), [[1] * 3] + [[2] * 3] * 3)
    assert rt.stats().migrations == 0


async def test_rows_that_will_be_overwritten_do_not_move(rt, program):
    a, b = rt.devices
    x = rt.empty((4, ROW), "int32")
    a.fill(x, 1)
    await program.set(b, (2 * ROW,), (1,), Out(x[1:3]), 9)
    assert rt.stats().migrations == 0
    equal((await x.read())[:, -1], [1, 9, 9, 1])


@pytest.mark.parametrize("width", [ROW, 3], ids=["aligned", "unaligned"])
async def test_disjoint_rows_do_not_wait_for_each_other(rt, program, gates, width):
    a, b = rt.devices
    x = rt.zeros((4, width), "int32")
    add(program, a, x[:2], 1, wait_for=gates.new())
    add(program, b, x[2:], 2)
    straddling = x[1:3].read()
    assert (await x[2:].read() == 2).all()
    await settle()
    assert not straddling.done()
    gates.open()
    equal((await straddling)[:, 0], [1, 2])


async def test_two_devices_compute_on_one_buffer_at_once(rt, program, faults):
    a, b = rt.devices
    x = rt.zeros((2, ROW), "int32")
    await x.read(wait_for=[add(program, a, x[0], 1), add(program, b, x[1], 1)])
    with faults.latch(a):
        slow = add(program, a, x[0], 1)
        await add(program, b, x[1], 2)
        assert slow.event is not None
        assert not slow.done()
    equal((await x.read())[:, 0], [2, 3])


async def test_a_writer_waits_for_a_reader_of_overlapping_rows(rt, gates):
    a, b = rt.devices
    x = rt.array(ints(10))
    before = x[:6].read(wait_for=gates.new())
    a.fill(x[5:7], -1)
    await b.fill(x[7:], -2)
    gates.open()
    equal(await before, ints(6))
    equal(await x.read(), [0, 1, 2, 3, 4, -1, -1, -2, -2, -2])


async def test_only_unaligned_views_are_copied_and_stats_count_them(either_driver, rt):
    device, program = rt.devices[0], await rt.build(SOURCE + WIDE_LOAD)
    x = rt.zeros(4 * ROW, "int32")
    await add(program, device, x[ROW : 2 * ROW + 1], 1)
    assert rt.stats().view_copies == 0
    await add(program, device, x[1:11], 1)
    assert (rt.stats().view_copies, rt.stats().view_copy_bytes) == (1, 40)


async def test_a_failure_spoils_only_its_rows_until_they_are_overwritten(rt, program, gates):
    a, b = rt.devices
    x = rt.array(ints(9))
    assert add(program, a, x[3:6], 1, wait_for=gates.new()).withdraw()
    gates.open()
    equal(await x[6:].read(), [6, 7, 8])
    b.fill(x[3:5], 0)
    equal(await x[:5].read(), [0, 1, 2, 0, 0])
    with pytest.raises(aiocl.WithdrawnError):
        await x[5:7].read()
    a.fill(x[5], 0)
    equal(await x.read(), [0, 1, 2, 0, 0, 0, 6, 7, 8])


async def test_empty_views_work_everywhere(rt, program):
    a, b = rt.devices
    x = rt.array(grid(3, 2))
    none = x[2:2]
    await aiocl.gather(
        a.write(none, np.empty((0, 2), "int32")),
        a.fill(none, 1),
        b.copy(none, x[3:]),
        b.prefetch(none),
        add(program, a, none, 1),
    )
    assert (await none.read()).shape == (0, 2)
    equal(await x.read(), grid(3, 2))


async def test_a_view_keeps_its_buffer_alive_and_is_released_with_it(rt):
    equal(await rt.array(ints(5))[3:].read(), [3, 4])
    x = rt.array(ints(5))
    view = x[1:]
    with pytest.raises(ValueError, match="whole buffer"):
        view.release()
    x.release()
    with pytest.raises(ValueError, match="released"):
        view.read()


async def test_bad_indices_raise_at_the_call(rt):
    x = rt.zeros((4, 2), "int32")
    with pytest.raises(ValueError, match="step cannot be zero"):
        x[::0]
    for rows in np.s_[4, -5, :5, 5:, -5:]:
        with pytest.raises(ValueError, match="out of range for axis 0, whose length is 4"):
            x[rows]
    for rows in np.s_[1.0, :2.5, "a", True, [0, 1], (0, 1.0), (0, (1,))]:
        with pytest.raises(TypeError, match="ints, slices"):
            x[rows]
    with pytest.raises(IndexError, match="too many"):
        x[0][0][0]


async def test_a_tile_is_a_view_and_bad_indices_of_one_are_named(rt, program):
    tiles = rt.zeros((2, 3, 32), "int32")
    program.add(rt.devices[1], (32,), (1,), tiles[1, 2], 7)
    assert (await tiles.read()).sum(axis=2).tolist() == [[0, 0, 0], [0, 0, 7 * 32]]
    with pytest.raises(IndexError, match="4 indices are too many"):
        tiles[0, 0, 0, 0]
    with pytest.raises(ValueError, match="index 3 is out of range for axis 1"):
        tiles[0, 3]


async def test_overlapping_views_are_refused_if_one_is_written(rt, program):
    device = rt.devices[0]
    x = rt.array(ints(8))
    with pytest.raises(ValueError, match="overlap"):
        program.mix_in(device, (4,), (1,), x[:4], x[3:7])
    with pytest.raises(ValueError, match="overlap"):
        device.copy(x[:4], x[1:5])
    assert rt.stats().pending == 0

    await program.mix_in(device, (0,), None, x[:4], In(x[3:7]))
    program.mix_in(device, (4,), (1,), x[1:5], x[1:5])
    equal(await x.read(), [0, 4, 8, 12, 16, 5, 6, 7])


async def test_the_first_rows_of_a_large_table_fit_in_constant_memory(rt, monkeypatch):
    sizes, set_object = [], api.set_object

    def noting(kernel, index, memory):
        sizes.append(memory.size)
        set_object(kernel, index, memory)

    program = await rt.build("kernel void k(constant int *t, global int *x) { *x = t[3]; }")
    table, x = rt.array(ints(1 << 16)), rt.empty(1, "int32")
    monkeypatch.setattr(api, "set_object", noting)
    for device in rt.devices:
        program.k(device, (1,), None, table[:16], x)
        assert await x.read() == [3]
    assert max(sizes) < 1 << 16


async def test_one_view_may_be_a_constant_and_a_written_argument(like_a_gpu, rt):
    program = await rt.build("kernel void k(constant int *t, global int *x) { x[0] = t[1]; }")
    for device in rt.devices:
        x = rt.array(ints(64))
        program.k(device, (1,), None, x[:4], x[:4])
        assert (await x.read())[0] == 1


async def test_a_failure_does_not_spread_to_the_rows_that_migrate_with_it(rt, gates):
    a, b = rt.devices
    x, y = rt.empty((3, 128), "int32"), rt.empty((2, 128), "int32")
    await a.fill(x, 5)
    doomed, gate = a.fill(x[0], 6, wait_for=gates.new()), gates.new()
    a.fill(x[1], 7, wait_for=gate)
    whole, healthy = b.prefetch(x), b.copy(y, x[1:])
    assert doomed.withdraw()
    gates.open()
    await healthy
    with pytest.raises(aiocl.WithdrawnError):
        await whole
    equal((await y.read())[:, 0], [7, 5])
    assert rt.stats().migrations == 1


ALL_KINDS = """
typedef struct { int gain; float unused; } options;
kernel __attribute__((reqd_work_group_size(4, 1, 1)))
void blend(global const int *a, options o, local int *scratch, global const int4 *b,
           global int *null, global int *restrict out) {
    local int own[4];
    size_t i = get_local_id(0);
    scratch[i] = a[i];
    own[i] = b[i].x;
    barrier(CLK_LOCAL_MEM_FENCE);
    out[i] = o.gain * scratch[3 - i] + own[3 - i] + (null != 0);
}
"""


@pytest.mark.parametrize("compiler", ["willing", "refusing"])
async def test_aligned_views_that_overlap_cost_no_copy(like_a_gpu, rt, monkeypatch, compiler):
    if compiler == "refusing":
        refuse_entry_points(monkeypatch)
    program, host = await rt.build(ALL_KINDS), grid(4, 32)
    options = np.array((10, 0), [("gain", "i4"), ("unused", "f4")])
    for device in rt.devices:
        x = rt.array(host)
        program.blend(device, 4, 4, x[1:3], options, aiocl.LocalMemory(16), x[2:3], None, x[3])
        equal((await x.read())[3, :4], (10 * host[1, :4] + host[2, :16:4])[::-1])
    assert rt.stats().view_copies == (0 if compiler == "willing" else 6)


async def test_a_view_that_would_misalign_a_vector_is_copied(either_driver, rt):
    program = await rt.build("kernel void k(global int *x) { *(global int16 *)x += 1; }")
    for device in rt.devices:
        x = rt.zeros(64, "int32")
        program.k(device, 1, 1, x[4:20])
        equal(np.flatnonzero(await x.read()), range(4, 20))
    assert rt.stats().view_copies == 2


async def test_a_gpu_takes_any_view_of_a_program_without_wide_loads_in_place(like_a_gpu, rt):
    program, x = await rt.build(SOURCE), rt.zeros(64, "int32")
    for start in range(1, 20):
        add(program, rt.devices[0], x[start : start + 3], 1)
    equal(await x.read(), np.convolve([0] + [1] * 19 + [0] * 44, [1, 1, 1])[:64])
    assert rt.stats().view_copies == 0


PASTING = "#define PASTE(a, b) a##b\n#define CAT(a, b) PASTE(a, b)\n"


@pytest.mark.parametrize(
    ("top", "body", "alignment"),
    [
        ("", "x[0] = 1;", 4),
        ("", "float4 v = vload4(0, x), w = (float4)(1); x[0] = v.x + w.y;", 4),
        ("", "size_t i = get_global_id(0); x[i] = (double)i;", 4),
        ("float4 twice(float4 v) { return 2 * v; }", "x[0] = twice(1).x;", 4),
        ("", "*(global float4 *)x = 1;", 16),
        ("", "*(global float3 const *)x;", 16),
        ("", "global float8 v, *p = (global void *)x;", 32),
        ("", "global float2 (*p)[2] = (global void *)x;", 8),
        ("", "atom_inc((global long *)x);", 8),
        ("", "fract((float4)(1), (global void *)x);", 16),
        ("typedef float16 row;", "*(global row *)x = 1;", 64),
        ("struct s { char c; double2 d; };", "((global struct s *)x)->d = 1;", 16),
        ("#define V(n) float##n", "*(global V(8) *)x = 1;", 32),
        ("#ifdef __NV_CL_C_VERSION\n#define P float4\n#endif", "*(global P *)x = 1;", 16),
        ("typedef struct { global float *next; } link;", "*(global link *)x;", 8),
        ("", "*(global float *global *)x = x;", 8),
        ("", "*(global int64_t *)x = 1;", 8),
        ("", "*(global long long *)x = 1;", 128),
        ("", "*(global __int128 *)x = 1;", 128),
        (PASTING + "#ifdef cl_khr_fp64\n#define T double\n#endif", "*(global CAT(T, 4) *)x;", 128),
        (PASTING + "#ifdef __AMD__\n#define N 8\n#endif", "*(global CAT(float, N) *)x;", 128),
        ("#ifdef __AMD__\n#define V(t) t##4\n#endif", "*(global V(float) *)x;", 128),
        ("#ifdef __AMD__\n#include <theirs.h>\n#endif", "*(global theirs *)x;", 128),
        ("", "float4 v = 1; *(global __typeof__(v) *)x = v;", 128),
        ("typedef float f __attribute__((aligned(32)));", "x[0] = 1;", 128),
        ("", "x[0] = vloada_half4(0, (global void *)x).x;", 128),
    ],
)
def test_a_program_needs_the_alignment_of_its_widest_pointer(top, body, alignment):
    text = f"{top}\nkernel void k(global float *x) {{ {body} }}"
    assert alignment_of(code_of(Source(text, [], {}))) == alignment


async def test_a_launchs_views_live_until_the_driver_has_it(rt, program, monkeypatch):
    """Each launch takes a new alias, so one of them pushes its other argument's out of the cache.
    A kernel's argument is no reference to it."""
    cpu, x, arguments = rt.devices[-1], rt.array(grid(200)), {}
    if not cpu._state.quirks.in_place:
        pytest.skip("Only a device that uses host memory in place has aliases.")

    def setting(real, kernel, index, memory):
        arguments[index] = weakref.ref(memory.hostbuf)
        real(kernel, index, memory)

    def launching(real, *args):
        assert all(argument() is not None for argument in arguments.values())
        return real(*args)

    wrap_driver(monkeypatch, "set_object", setting)
    wrap_driver(monkeypatch, "launch", launching)
    await cpu.prefetch(x)
    for row in range(2, 200):
        await program.assign(cpu, (ROW,), None, x[1], x[row])
    equal(await x[1:].read(), np.tile(grid(200)[1], (199, 1)))
