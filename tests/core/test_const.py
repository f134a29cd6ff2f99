"""A write through a `const` pointer is never lost, and a read through one does not count as one."""

import numpy as np
import pytest

import aiocl
from aiocl._build import compiler

pytestmark = pytest.mark.anyio

HELPERS = """
#define AS(T, p) ((global T *)(p))
#define SET(element, value) *(global int *)&(element) = value
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#ifdef NEVER
#define note(p)
#else
void note(global int *p) { *p = 7; }
#endif
#ifdef __NO_SUCH_COMPILER__
#define TWICE(v) (2 * (v))
#define FIRST int unused
#define UNSURE(element) 0
#else
#define TWICE(v) ((v) + (v))
#define FIRST int a, int b
#define UNSURE(element) SET(element, 7)
#endif
typedef global int *pointer;
typedef int row[2];
float corner(float m[2][2]) { return m[0][0]; }
void put_last(FIRST, global int *p, global int *q) { *p = 7; }
typedef struct { int all[2]; } pair;
int peek(global int *p) { return *p; }
void put(int value, global int *p) { *p = value; }
void put_next(global const int *p) { put(7, p - 1); }
global int *plain(global const int *p) { return (global int *)p; }
"""
WRITES = [
    "put(7, x);",
    "note((global int *)x);",
    "put_last(0, 0, (global int *)x, y);",
    "put(7, ((global row *)x)[0]);",
    "put(7, ((global int (*)[2])x)[0]);",
    "put_next(x + 1);",
    "*(global int *)x = 7;",
    "((global int2 *)x)[0].x = 7;",
    "AS(int, x)[0] += 7;",
    "SET(x[0], 7);",
    "UNSURE(x[0]);",
    "for (int k = 0; k < 7; k++) ++*AS(int, x);",
    "for (int k = 0; k < 7; k++) ((pointer)x)[0]++;",
    "global void *p = (global void *)x; *(global int *)p = 7;",
    "global int *p = y, *q = x; if (!p) p = q; else (*q) = 7;",
    "global int *p, *q; p = q = (global int *)x + 1; *--p = 7;",
    "global int *both[2] = {y, x}; *both[1] = 7;",
    "*(y ? (global int *)x : y) = 7;",
    "plain(x)[0] = 7;",
    "put(7, ((global const pair *)x)->all);",
    "put(7, ((global const pair *)x)[0].all);",
    "vstore2((int2)(7, 0), 0, (global int *)x);",
    "atomic_xchg((volatile global int *)x, 7);",
    "local int t[1]; t[0] = 7; event_t e = async_work_group_copy((global int *)x, t, 1, 0);"
    " wait_group_events(1, &e);",
]
# The compiler sees no `const` dropped in these.
UNSEEN_WRITES = [
    "*(global int *)(size_t)x = 7;",
    "ulong at = (ulong)&x[1]; *(global int *)(at - 4) = 7;",
    "union { global const int *a; global int *b; } u; u.a = x; *u.b = 7;",
    "**(global int **)(void *)&x = 7;",
]
READS = [
    "*y = x[0] + *x + vload2(0, x).x;",
    "*y = ((global int2 *)x)[0].y + AS(int, x)[1];",
    "*y = peek(x + 1) + *plain(x);",
    "global int *p = (global int *)x, *q = p + 1; for (; p < q; p++) y[*p] = *q;",
    "y[x[0]] = LARGER(x[0], 1) * x[1] & x[0];",
    "*y = ((y[1] >> 1) & x[0]) + sizeof(*x);",
    "*y = (size_t)x % 16 ? 0 : ((global pair *)x)->all[1];",
    "*y = TWICE((int)((global int2 *)x)[0].x);",
    "global const int *p = x + 2; *y = (int)(p - x) + x[((size_t)x & 15) / 4];",
    "if (x != 0) *(global int *)y = x[0];",
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def kernels(bodies, parameters="global const int *x, global int *y"):
    return "".join(f"kernel void k{n}({parameters}) {{ {b} }}\n" for n, b in enumerate(bodies))


async def counts_as_written(rt, kernel, wrap=lambda x: x):
    """Device 1 keeps its replica only if the launch on device 0 counts as a read."""
    x = rt.zeros(4, "int32")
    rt.devices[1].prefetch(x)
    await kernel(rt.devices[0], 1, 1, wrap(x), rt.zeros(4, "int32"))
    return rt.devices[1] not in x.locations


@pytest.mark.parametrize("options", ["", "-w"])
@pytest.mark.parametrize(
    ("helpers", "bodies"), [(HELPERS, WRITES), ("", UNSEEN_WRITES)], ids=[0, 1]
)
async def test_a_write_survives_a_migration_and_an_eviction(rt, helpers, bodies, options):
    program = await rt.build(helpers + kernels([*bodies, "*y = *x;"]), options=options)
    (a, b), get = rt.devices, program[f"k{len(bodies)}"]
    for n, body in enumerate(bodies):
        x, y = rt.array(np.zeros(4, "int32")), rt.zeros(4, "int32")
        b.prefetch(x)
        program[f"k{n}"](a, 1, 1, x, y)
        get(b, 1, 1, x, y)
        x.evict()
        assert (await y.read())[0] == (await x.read())[0] == 7, body


async def test_readers_stay_readers_beside_a_kernel_that_writes(rt):
    program = await rt.build(HELPERS + kernels([*READS, WRITES[0]]))
    written = [await counts_as_written(rt, program[f"k{n}"]) for n in range(len(READS) + 1)]
    assert written == [False] * len(READS) + [True]


async def test_only_the_parameter_that_is_written_counts_and_the_user_has_the_last_word(rt):
    source = kernels(
        ["*(global int *)y = *(global int *)x;"], "global const int *x, global const int *y"
    )
    assert not await counts_as_written(rt, (await rt.build(source)).k0)
    kernel = (await rt.build(kernels(["if (*y) *(global int *)x = 1;"]))).k0
    assert await counts_as_written(rt, kernel)
    assert not await counts_as_written(rt, kernel, aiocl.In)
    assert not await counts_as_written(rt, kernel.declare(x="in"))


@pytest.mark.parametrize(("cast", "written"), [("", False), ("(global int *)", True)])
async def test_the_compiler_decides_where_the_text_cannot_be_followed(rt, cast, written):
    braces = "\n#ifdef __NO_SUCH_COMPILER__\n{\n#else\n{\n#endif\n"
    program = await rt.build(kernels([f"{braces} *y = *{cast}x; }}"]))
    assert await counts_as_written(rt, program.k0) == written


@pytest.mark.parametrize("body", ['\n#include "body.h"\n', "global int2 *p = x; p->x = 7;"])
async def test_a_write_in_a_header_or_through_another_type_counts(rt, tmp_path, body):
    (tmp_path / "body.h").write_text("*(global int *)x = 7;")
    lenient = '#pragma clang diagnostic warning "-Wincompatible-pointer-types"\n'
    program = await rt.build(lenient + kernels([body]), include_dirs=tmp_path)
    assert await counts_as_written(rt, program.k0)


async def test_a_pragma_or_a_macro_that_makes_the_kernel_hides_nothing(rt):
    program = await rt.build("""
        #pragma clang diagnostic ignored "-Wcast-qual"
        #define MAKE(n, ...) kernel void k##n(global const int *x, global int *y) { __VA_ARGS__; }
        MAKE(0, *y = 1, *(global int *)x = 7)
        MAKE(1, *y = 1, y[1] = *(global int *)x)
    """)
    assert [await counts_as_written(rt, kernel) for kernel in (program.k0, program.k1)] == [1, 0]


async def test_plain_readers_cost_no_further_build(rt, monkeypatch):
    real, texts = compiler._Program, []
    monkeypatch.setattr(compiler, "_Program", lambda *args: texts.append(args[1]) or real(*args))
    await rt.build(HELPERS + kernels(READS), devices=rt.devices[-1])
    await rt.reduction("int32", "0", "a + b", devices=rt.devices[-1])
    assert texts and not any(b"cast-qual" in text for text in texts if isinstance(text, bytes))
