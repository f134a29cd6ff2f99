"""In a square or a cube, the sizes do not show which dimension stands for rows. The kernel does."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from aiocl import Rows
from tests.support import ints

pytestmark = pytest.mark.anyio

N = 32
HELPERS = """
#define AT(a, r, c) (a)[(r) * n + (c)]
#ifndef SIDE
#define SIDE 32
#endif
#if defined(COLUMN_MAJOR) || SIDE < 8
#define place(r, c, n) ((c) * (n) + (r))
#else
int place(int r, int c, int n) { return mad24(r, n, c); }
#endif
constant int WIDTH = 32;
enum { HALF = 16, FULL = 2 * HALF };
void put(global int *to, int value) { *to = value; }
"""
IDS = "int row = get_global_id(ROW), column = get_global_id(1 - ROW);"
FORMS = [
    IDS + "b[row * n + column] = a[row * n + column] + 1;",
    IDS + "if (row >= n) return; AT(b, row, column) = AT(a, row, column) + 1;",
    IDS + "int i = place(row, column, get_global_size(0)); put(&b[i], a[i] + 1);",
    IDS + "size_t i = row; i *= SIDE; i += column; *(b + i) = a[i] + 1;",
    IDS + "global int *line = b + (row << 5); a += row * n; line[column] = a[column] + 1;",
    IDS + "row = min(row, n - 1); atomic_xchg(b + column + row * n, AT(a, row, column) + 1);",
    IDS + "int i = 0; i = convert_int(row) * WIDTH + column; b[i] = a[i] + 1;",
    IDS + "if (row >= n) row = n - 1; b[row * FULL + column] = AT(a, row, column) + 1;",
    IDS + "int2 p, q = {row, column}; p.x = column; p.y = q.x;"
    "AT(b, p.y, p.x) = AT(a, row, column) + 1;",
    IDS + "size_t pitch = (n * sizeof(int) + 15) & ~15;"
    "*(global int *)((global char *)b + row * pitch + 4 * column) = AT(a, row, column) + 1;",
    """int2 at = (int2)(get_group_id(1 - ROW) * get_local_size(1 - ROW) + get_local_id(1 - ROW),
                        get_global_id(ROW));
       for (int k = 0; k < 1; k++) b[at.y * n + at.x + k] = a[at.y * n + at.x] + 1;""",
]
UNCLEAR = [
    IDS + "int w = a[1] - a[0] + n - 1; b[row * w + column] = a[row * w + column] + 1;",
    IDS + "int i = row * n + column; if (!n) i = column * SIDE + row; b[i] = a[i] + 1;",
    IDS + "global int *line = b + row * (a[1] - a[0]) * n;"
    "if (n < 0) AT(b, column, row) = 0; else line[column] = AT(a, row, column) + 1;",
]


def source_of(bodies):
    head = "(global const int *a, global int *b, int n)"
    return HELPERS + "".join(f"kernel void k{k}{head} {{ {b} }}" for k, b in enumerate(bodies))


async def run(rt, kernel, *numbers, shape=(N, N), group=(4, 4), **options):
    host, out = ints(np.prod(shape)).reshape(shape), rt.zeros(shape, "int32")
    split = kernel.split(a=Rows(), b=Rows(), **options)
    op = split(rt.devices, shape, group, rt.array(host), out, *numbers)
    assert_array_equal(await out.read(), host + 1, kernel.name)
    return op


@pytest.mark.parametrize("row", [0, 1])
async def test_a_square_is_cut_along_its_rows(twins, seconds, row):
    program = await twins.build(source_of(FORMS), defines={"ROW": row})
    for name in program:
        assert (await run(twins, program[name], N)).device is None
    await run(twins, program.k0, N, group=None)
    await run(twins, program.k0, N, dim=row)
    with pytest.raises(ValueError, match=f"dim is {1 - row}, but .* Split with dim={row}"):
        await run(twins, program.k0, N, dim=1 - row)


async def test_a_cube_follows_the_strides_of_each_call(twins, seconds):
    program = await twins.build("""
        kernel void k(global const int *a, global int *b, int4 strides, int unused) {
            int i = get_global_id(0) * strides.x + get_global_id(1) * strides.y;
            i += get_global_id(2) * strides.z;
            b[i] = a[i] + 1;
        }
    """)
    split, host = program.k.split(a=Rows(), b=Rows()), ints(512).reshape(8, 8, 8)
    for unused, strides in enumerate(itertools.permutations([1, 8, 64])):
        out = twins.zeros(host.shape, "int32")
        op = split(
            twins.devices, host.shape, (2, 2, 2), twins.array(host), out, (*strides, 0), unused
        )
        assert_array_equal(await out.read(), host + 1)
        assert op.device is None


async def test_sizes_that_are_rounded_up_can_make_a_square(twins, seconds):
    program = await twins.build(
        source_of(
            [IDS + "if (row < 30 && column < n) AT(b, row, column) = AT(a, row, column) + 1;"]
        ),
        defines={"ROW": 0},
    )
    host, out = ints(30 * 29).reshape(30, 29), twins.zeros((30, 29), "int32")
    program.k0.split(a=Rows(), b=Rows())(twins.devices, (N, N), (4, 4), twins.array(host), out, 29)
    assert_array_equal(await out.read(), host + 1)


@pytest.mark.parametrize("name", ["k0", "k1", "k2"])
async def test_a_kernel_that_does_not_show_it_runs_whole_until_it_is_told(twins, seconds, name):
    kernel = (await twins.build(source_of(UNCLEAR), defines={"ROW": 0}))[name]
    with pytest.warns(aiocl.PerformanceWarning, match=r"one device.*split\(dim=\.\.\.\)"):
        assert (await run(twins, kernel, N)).device is not None
    if name == "k1":  # The others read the first row.
        assert (await run(twins, kernel, N, dim=0)).device is None


@pytest.mark.limits(memory_limit=4 * N * N)
async def test_or_is_refused_if_it_does_not_fit_whole(twins):
    kernel = (await twins.build(source_of(UNCLEAR), defines={"ROW": 0})).k1
    with pytest.raises(ValueError, match=r"Name it with split\(dim=\.\.\.\)"):
        await run(twins, kernel, N)
