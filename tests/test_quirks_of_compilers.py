"""NVIDIA's, Intel's and PoCL 5's compilers, imitated in a thin wrapper round the real one."""

import contextlib
import re
import threading
from pathlib import Path

import anyio
import pyopencl as cl
import pytest

import aiocl
from aiocl._build import compiler
from aiocl._commands import builds
from aiocl._driver.quirks import has_doubles
from tests.support import SOURCE, driver_error, run_python, spins_for, two_devices, until

pytestmark = pytest.mark.anyio


async def test_a_log_that_ignores_line_marks_still_names_the_users_line(rt, monkeypatch, tmp_path):
    real = compiler._Program

    def without_marks(context, source, *binaries):
        if not binaries:
            source = b'#line 1 "<kernel>"\n' + re.sub(rb"(?m)^#line .*", b"", source)
        return real(context, source, *binaries)

    monkeypatch.setattr(compiler, "_Program", without_marks)
    (tmp_path / "a.h").write_text("\n\nconstant int a = in_header;\n")
    (tmp_path / "k.cl").write_text('#include "a.h"\nconstant int b = in_file;\n')
    with pytest.raises(aiocl.BuildError) as caught:
        await rt.build(tmp_path / "k.cl", defines={"N": 1}, devices=rt.devices[-1])
    assert re.search(r"a\.h:3:.*in_header", caught.value.log)
    assert re.search(r"k\.cl:2:.*in_file", caught.value.log)


async def test_a_program_without_kernels_is_not_asked_for_their_names(rt, monkeypatch):
    real = compiler._Program.get_info

    def crashing(program, what):
        assert what != cl.program_info.KERNEL_NAMES or real(program, cl.program_info.NUM_KERNELS)
        return real(program, what)

    monkeypatch.setattr(compiler._Program, "get_info", crashing)
    assert list(await rt.build("float twice(float x) { return 2 * x; }")) == []


async def test_a_kernel_without_parameters_runs_where_the_compiler_chokes_on_it(rt, monkeypatch):
    real = compiler._Program

    def choking(context, source, *binaries):
        if not binaries and b"idle(void)" in source:
            source += b"#error ptxas fatal"
        return real(context, source, *binaries)

    monkeypatch.setattr(compiler, "_Program", choking)
    program = await rt.build("kernel void idle(void) {}")
    for device in rt.devices:
        await program.idle(device, (1,), None)
    assert [device.kernels for device in rt.stats().devices] == [1, 1]


@pytest.mark.parametrize("shared_context", [False, True])
async def test_one_kernel_runs_at_two_sizes_on_two_halves_of_pocl_5(monkeypatch, shared_context):
    """The real one aborts unless the builds differ. An older one shows that they do."""
    pocl = [d for d in aiocl.find_devices("cpu") if "Portable" in d.platform.name]
    if not pocl or pocl[0].max_compute_units < 2:
        pytest.skip("no PoCL with two cores")
    flags, init = set(), compiler.Binary.__init__

    def noting(binary, context, devices, options, *contents):
        flags.add(options)
        init(binary, context, devices, options, *contents)

    monkeypatch.setattr(compiler.Binary, "__init__", noting)
    monkeypatch.setattr(cl.Device, "driver_version", "5.0+debian")
    halves = aiocl.find_devices(pocl[:1], at_least=2)
    async with aiocl.Runtime(halves, shared_context=shared_context) as rt:
        (a, b), program = rt.devices, await rt.build(SOURCE)
        n, x, y = await spins_for(program, a, 0.1), rt.zeros(1, "int32"), rt.zeros(1, "int32")
        program.spin(a, (1,), (1,), x, n)
        await anyio.sleep(0.02)
        program.spin(b, (2,), (1,), y, n)
        assert await x.read() == [1]
    assert len(flags) == 2


async def test_two_runtimes_on_pocl_5_get_builds_of_their_own(monkeypatch):
    device, flags, init = two_devices()[-1], set(), compiler.Binary.__init__
    if "Portable" not in device.platform.name:
        pytest.skip("no PoCL")
    monkeypatch.setattr(compiler.Binary, "__init__", lambda *v: flags.add(v[3]) or init(*v))
    monkeypatch.setattr(cl.Device, "driver_version", "5.0+debian")
    for _ in range(2):
        async with aiocl.Runtime(device) as one, aiocl.Runtime(device) as other:
            await one.build(SOURCE), await other.build(SOURCE)
    assert len(flags) == 2


async def test_rows_of_a_new_buffer_survive_a_driver_whose_sub_buffers_lose_them(monkeypatch):
    def detached(memory, origin, size):
        return cl.Buffer(memory.context, cl.mem_flags.READ_WRITE, size)

    devices = two_devices()[:1]
    monkeypatch.setattr(cl.Platform, "name", "NVIDIA CUDA")
    monkeypatch.setattr(cl.Buffer, "get_sub_region", detached)
    async with aiocl.Runtime(devices) as rt:
        (device,), program, x = rt.devices, await rt.build(SOURCE), rt.zeros((8, 1024), "int32")
        program.set(device, (4096,), (1,), aiocl.Out(x[2:6]), 7)
        program.add(device, (1024,), (1,), x[4], 1)
        device.call(lambda queue, row: row.set(row.get() + 2), x[5])
        assert (await x.read())[:, 0].tolist() == [0, 0, 7, 7, 8, 9, 0, 0]


async def test_a_log_that_ignores_line_marks_in_copies_names_the_users_line(
    rt, monkeypatch, tmp_path
):
    write = Path.write_bytes
    (tmp_path / "a.h").write_text("\n\nconstant int a = in_header;\n", "utf-16")
    monkeypatch.setattr(
        Path, "write_bytes", lambda p, data: write(p, re.sub(rb"#line .*", b"", data))
    )
    with pytest.raises(aiocl.BuildError, match=re.escape(f"{tmp_path / 'a.h'}:3:")):
        await rt.build('#include "a.h"', include_dirs=tmp_path, devices=rt.devices[-1])


async def test_a_dropped_const_is_noticed_where_the_log_forgets_warnings(rt, monkeypatch):
    log = compiler.Binary.log
    monkeypatch.setattr(compiler.Binary, "log", lambda b: log(b) if "error" in log(b) else "")
    source = "kernel void k(global const int *x) { global int *p = x; *p = 7; }"
    program = await rt.build(source, devices=rt.devices[-1])  # NVIDIA's compiler refuses it.
    x = rt.zeros(1, "int32")
    program.k(rt.devices[-1], 1, 1, x)
    assert await x.read() == [7]


async def test_an_entry_point_keeps_the_type_of_a_local_argument(like_a_gpu, rt, monkeypatch):
    """NVIDIA aligns the memory for that type, and loses the device at a misaligned store."""
    real = compiler._Program

    def aligning(context, source, *binaries):
        if not binaries and re.search(rb"local (void|char) ?\*", source):
            source += b"\n#error misaligned"
        return real(context, source, *binaries)

    monkeypatch.setattr(compiler, "_Program", aligning)
    program = await rt.build("""
        typedef struct { long n; } wide;
        kernel void k(global int *x, volatile local wide *t) { t->n = 7; *x = t->n; }
    """)
    program.k(rt.devices[0], 1, 1, (x := rt.zeros(64, "int32"))[32:], aiocl.LocalMemory(8))
    assert (await x.read())[32] == 7 and not rt.stats().view_copies


@pytest.mark.parametrize("fault", ["loader", "load"])
async def test_a_binary_that_does_not_load_is_built_from_source(like_a_gpu, rt, monkeypatch, fault):
    def refusing(*_):
        raise driver_error(cl.status_code.INVALID_BINARY)

    monkeypatch.setattr(compiler.Binary, fault, refusing)
    program, x = await rt.build(SOURCE), rt.zeros((2, 32), "int32")
    program.add(rt.devices[0], 32, None, x[1], 3)
    assert (await x.read())[:, 0].tolist() == [0, 3]


async def test_a_kernel_with_doubles_builds_for_the_devices_that_have_them(rt, monkeypatch):
    (a, b), real = rt.devices, compiler._Program
    if a.cl == b.cl or not has_doubles(b.cl):
        pytest.skip("no two devices of which the second has doubles")

    def single(context, source, *binaries):
        if not binaries and context in (a.context, a._state.context.scratch):
            source += b"\n#error use of type 'double' requires cl_khr_fp64 support"
        return real(context, source, *binaries)

    monkeypatch.setattr(compiler, "_Program", single)
    monkeypatch.setattr(builds, "has_doubles", lambda device: device != a.cl)
    source, x = "kernel void k(global double *x) { *x = 0.1; }", rt.zeros(1, "float64")
    program = await rt.build(source)
    with pytest.raises(aiocl.BuildError, match="(?s)has no double precision.*cl_khr_fp64"):
        program.k(a, 1, 1, x)
    program.k(b, 1, 1, x)
    assert await x.read() == [0.1]
    with pytest.raises(aiocl.BuildError, match="cl_khr_fp64"):
        await rt.build(source, devices=a)
    with pytest.raises(aiocl.BuildError, match="mistake"):
        await rt.build(source + "mistake")


def test_where_each_thread_that_builds_is_a_leak_later_runtimes_use_the_same_threads():
    child = run_python("""
        import gc, threading, weakref, aiocl
        from aiocl._build import compiler
        from aiocl._commands import device_state
        from aiocl._runtime import engine
        from tests.support import SOURCE, threads_in_use, two_devices
        engine.leaks_with_each_thread = device_state.leaks_with_each_thread = lambda _: True
        real, builders, callers = compiler._Program, set(), set()
        compiler._Program = lambda *args: builders.add(threading.current_thread()) or real(*args)
        for _ in range(5):
            with aiocl.Runtime(two_devices()[-1:]) as rt:
                rt.wait(rt.build(SOURCE))
                callers.add(rt.wait(rt.devices[0].call(lambda _: threading.current_thread())))
        last, rt = weakref.ref(rt._engine), None
        gc.collect(), gc.collect()
        print(len(builders) in (1, 2), len(callers), len(threads_in_use()), last())
    """)
    assert (child.returncode, child.stdout) == (0, "True 1 1 None\n"), child.stderr


@pytest.fixture
def touchy(monkeypatch):
    """Intel's CPU driver. It notes each release, with the number of builds under way."""

    class Driver:
        building, releases, allowed = [], [], threading.Event()

    class Program(compiler._Program):
        def _build(self, **how):
            Driver.building.append(None)
            try:
                assert Driver.allowed.wait(60)
                real._build(self, **how)
            finally:
                Driver.building.pop()

        def __del__(self):
            Driver.releases.append(len(Driver.building))

    real = compiler._Program
    monkeypatch.setattr(compiler, "_Program", Program)
    monkeypatch.setattr(compiler, "crashes_at_a_release_in_a_build", lambda _: True)
    Driver.allowed.set()
    yield Driver
    Driver.allowed.set()


async def test_a_runtime_closes_during_anothers_build_and_its_program_goes_afterwards(touchy):
    cpu = two_devices()[-1:]
    async with aiocl.Runtime(cpu) as first, aiocl.Runtime(cpu) as second:
        await first.build("kernel void k(global int *x) {}")
        touchy.allowed.clear()
        async with anyio.create_task_group() as tasks:
            for name in "ab":
                tasks.start_soon(second.build, f"kernel void {name}(global int *x) {{}}")
            await until(lambda: len(touchy.building) == 2)
            await first.aclose()
            meanwhile = list(touchy.releases)
            touchy.allowed.set()
        assert (meanwhile, touchy.releases) == ([], [0])


async def test_neither_old_nor_failed_nor_probing_programs_go_during_a_build(touchy, monkeypatch):
    monkeypatch.setattr(builds, "_RECENT", 1)

    async def build(rt, value):
        for body in (f"*x = v + {value}", f"mistake{value}"):
            with contextlib.suppress(aiocl.BuildError):
                await rt.build(f"typedef int T; kernel void k(global T *x, T v) {{ {body}; }}")

    async with aiocl.Runtime(two_devices()[-1:]) as rt, anyio.create_task_group() as tasks:
        for value in range(3):
            tasks.start_soon(build, rt, value)
    assert len(touchy.releases) >= 9 and not any(touchy.releases)


async def test_a_program_that_is_forgotten_while_closing_waits_for_the_builds_too(
    touchy, monkeypatch
):
    monkeypatch.setattr(builds, "_RECENT", 1)
    cpu = two_devices()[-1:]
    async with aiocl.Runtime(cpu) as first, aiocl.Runtime(cpu) as second:
        held = [await first.build(f"kernel void {name}(global int *x) {{}}") for name in "ab"]
        stop = first._engine.builds.stop_compiling
        monkeypatch.setattr(first._engine.builds, "stop_compiling", lambda: (held.clear(), stop()))
        touchy.allowed.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(second.build, "kernel void k(global int *x) {}")
            await until(lambda: touchy.building)
            await first.aclose()
            touchy.allowed.set()
        assert touchy.releases == [0, 0]
