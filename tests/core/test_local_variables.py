"""A kernel that declares `local` variables is right on a view, in a band and in a replay."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiocl
from tests.support import has_offsets, ints, reports_no_local_memory, until

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore::aiocl.PerformanceWarning")]

BODY = """
    int l = get_local_id(0), g = get_global_id(0);
    t[l] = x[g];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int h = get_local_size(0) / 2; h; h /= 2) {
        if (l < h) t[l] += t[l + h];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    y[g] = t[0];
"""
LOCAL = "local int t[32];" + BODY
IN_A_MACRO = LOCAL.replace("\n", "\\\n")
PARAMETERS = "global const int *x, global int *y"
FORMS = {
    "plain": f"kernel void sums({PARAMETERS}) {{ {LOCAL} }}",
    "asks for its group": f"kernel void sums({PARAMETERS}) {{ {LOCAL} (void)get_group_id(0); }}",
    "qualified": f"""
        kernel void sums(global const int *restrict const x, global int *const y);
        void other(void) {{ }}
        __kernel void __attribute__((reqd_work_group_size(32, 1, 1))) sums // (not here) {{
        (global const int *restrict const x,
        #if 1
         global int *const y
        #endif
        ) /* {{ */ {{ {LOCAL} y[g] += sizeof("void sums() {{") - 14; }}""",
    "pasted name": f"#define MAKE(end) kernel void su##end({PARAMETERS}) {{ {IN_A_MACRO} }}\n"
    "MAKE(ms) MAKE(re)",
    "name from a macro": f"#define CAT(a, b) a##b\n#define ALL {PARAMETERS}\n"
    f"kernel void CAT(su, ms)(ALL) {{ {LOCAL} }}",
    "type from a macro": f"#define KERNEL kernel void\nKERNEL sums({PARAMETERS}) {{ {LOCAL} }}",
    "head from a macro": f"#define KERNEL(k) kernel void k\n"
    f"KERNEL(sums)({PARAMETERS}) {{ {LOCAL} }}",
    "two heads": f"#define SUMS sums\n#ifndef NEVER\nkernel void sums({PARAMETERS})\n#else\n"
    f"kernel void SUMS(global const uint *x, global uint *y)\n#endif\n{{ {LOCAL} }}",
    "pragma": f"kernel void sums({PARAMETERS}) {{\n#pragma OPENCL FP_CONTRACT OFF\n{LOCAL} }}",
    "beside one that fails": f"""
        kernel void inner({PARAMETERS}) {{ {LOCAL} }}
        kernel void outer({PARAMETERS}) {{ inner(x, y); }}
        kernel void sums({PARAMETERS}) {{
            int g = get_global_id(0);
            y[g] = 0;
            for (int k = 0; k < 32; k++) y[g] += x[g / 32 * 32 + k];
        }}""",
    "one byte": f"""kernel void sums({PARAMETERS}) {{
        local char mine;
        int g = get_global_id(0), first = g - get_local_id(0), sum = 0;
        for (int k = 0; k < 32; k++) {{
            if (g == first + k) mine = x[g];
            barrier(CLK_LOCAL_MEM_FENCE);
            sum += mine;
            barrier(CLK_LOCAL_MEM_FENCE);
        }}
        y[g] = sum;
    }}""",
}
OUT_OF_SIGHT = f"#define HEAD kernel void sums({PARAMETERS})\nHEAD {{ {LOCAL} }}"
CHOSEN_BY_THE_COMPILER = "#ifdef __OPENCL_VERSION__\n#define SHARED local\n#endif\n"
DATA = ints(1 << 16) % 101
SUMS = np.repeat(DATA.reshape(-1, 32).sum(axis=1), 32)


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def in_bands(rt, kernel, *more, on=0):
    y = rt.empty(DATA.shape, "int32")
    split = kernel.split(x=aiocl.Rows(), y=aiocl.Rows())
    await split(rt.devices[on], DATA.shape, (32,), rt.array(DATA), aiocl.Out(y), *more)
    return await y.read()


@pytest.mark.limits(memory_limit=DATA.nbytes)
@pytest.mark.parametrize("form", FORMS)
async def test_it_works_through_data_larger_than_the_device(rt, form):
    program = await rt.build(FORMS[form], options="-Werror")
    for on in 0, 1:
        assert_array_equal(await in_bands(rt, program.sums, on=on), SUMS)


@pytest.mark.limits(memory_limit=DATA.nbytes)
async def test_so_does_one_in_a_header_and_one_with_a_local_argument(like_a_gpu, rt, tmp_path):
    (tmp_path / "sums.h").write_text(FORMS["plain"])
    source = f'#include "sums.h"\nkernel void given({PARAMETERS}, local int *t) {{ {BODY} }}'
    program = await rt.build(source, include_dirs=tmp_path)
    assert_array_equal(await in_bands(rt, program.sums), SUMS)
    assert_array_equal(await in_bands(rt, program.given, aiocl.LocalMemory(128)), SUMS)


@pytest.mark.limits(debug=True)
async def test_debug_mode_checks_its_bands(rt):
    kernel = (await rt.build(FORMS["asks for its group"])).sums
    y = rt.empty(DATA.shape, "int32")
    kernel.split(x=aiocl.Rows(), y=aiocl.Rows())(rt.devices, y.shape, (32,), rt.array(DATA), y)
    assert_array_equal(await y.read(), SUMS)


@pytest.mark.parametrize(
    ("source", "copies"),
    [
        (FORMS["plain"], 0),
        (OUT_OF_SIGHT, 2),
        ("typedef local int shared;\n" + OUT_OF_SIGHT.replace("local int", "shared"), 2),
        (CHOSEN_BY_THE_COMPILER + OUT_OF_SIGHT.replace("local int", "SHARED int"), 2),
    ],
    ids=["edited", "out of sight", "by a typedef", "by a macro"],
)
async def test_a_view_is_copied_only_if_the_kernel_cannot_be_edited(
    like_a_gpu, rt, monkeypatch, source, copies
):
    reports_no_local_memory(monkeypatch)
    x, y = rt.array(DATA), rt.zeros(DATA.shape, "int32")
    (await rt.build(source)).sums(rt.devices[0], (len(x) - 64,), (32,), x[64:], y[64:])
    assert_array_equal(await y.read(), np.where(ints(len(x)) < 64, 0, SUMS))
    assert rt.stats().view_copies == copies


@pytest.mark.limits(memory_limit=DATA.nbytes)
async def test_bands_of_a_kernel_that_cannot_be_edited_say_why_they_do_not_fit(rt):
    with pytest.raises(aiocl.OutOfMemoryError, match="declares local variables"):
        await in_bands(rt, (await rt.build(OUT_OF_SIGHT)).sums)


async def test_a_replayed_reduction_of_a_view_stays_right_once_it_goes_in_batches(rt):
    device, total = rt.devices[0], await rt.reduction("int32", "0", "a + b")
    x, out = rt.array(DATA[:256]), rt.empty((), "int32")
    with rt.record() as step:
        total(device, x[32:96], out=out)
    await step.replay()
    await until(lambda: has_offsets(step))
    for _ in range(3):
        device.fill(out, -1)
        step.replay(repeat=2)
        assert await out.read() == DATA[32:96].sum()
