"""What needs a process of its own: import, missing drivers, fork, Ctrl-C and exit."""

import importlib.util
import os
import sys
import textwrap

import pyopencl as cl
import pytest

import aiocl
from aiocl._driver import discovery, process, quirks
from aiocl._driver.quirks import kind_of
from tests.support import driver_error, run_python

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

# It leaves ten minutes of work pending.
BUSY = """
import anyio, asyncio, sys, aiocl
from tests.support import SOURCE, ints, spins_for, two_devices

async def load(rt):
    device, program = rt.devices[0], await rt.build(SOURCE)
    n, x = await spins_for(program, device, 0.1), rt.zeros(1 << 20, "int32")
    for _ in range(6000):
        program.spin(device, (1,), None, x, n)
    rt.devices[1].write(rt.empty(1 << 22, "int32"), ints(1 << 22))
    await anyio.sleep(0.01)
    print("busy", flush=True)
    return x
"""


def test_the_exports_are_these():
    assert sorted(aiocl.__all__) == sorted(
        """AccessError ElementwiseKernel Recording ReductionKernel TraceSummary
        Auto Batcher Buffer BuildError ClosedError Device DeviceError DeviceLostError DeviceStats
        Error Image In InOut Kernel LocalMemory NoDeviceError Op Out OutOfMemoryError
        OverloadedError PerformanceWarning Profile Program Rows Runtime Sampler SplitKernel Stats
        SlicedKernel Trace WithdrawnError WrongLoopError as_completed find_devices
        gather wrap""".split()  # noqa: SIM905
    )
    assert {name for name in vars(aiocl) if name[0] != "_"} - {"dask"} == set(aiocl.__all__)
    for name in aiocl.__all__:
        assert name == "LocalMemory" or getattr(aiocl, name).__doc__, name
        assert not name.endswith("Error") or issubclass(getattr(aiocl, name), aiocl.Error)


def test_importing_touches_no_driver_and_starts_no_thread():
    child = run_python("""
        import sys, threading, pyopencl
        pyopencl.get_platforms = pyopencl._cl.get_platforms = None
        import aiocl
        aiocl.Runtime("gpu")
        print(threading.active_count(), {"trio", "tqdm", "distributed"} & set(sys.modules))
    """)
    assert child.stdout == "1 set()\n", child.stderr


@pytest.mark.anyio
async def test_with_no_driver_the_error_says_what_to_install(monkeypatch):
    def no_platforms():
        raise driver_error(-1001)

    monkeypatch.setattr(discovery.cl, "get_platforms", no_platforms)
    with pytest.raises(aiocl.NoDeviceError, match="pip install.*apt install"):
        await aiocl.Runtime().open()


def pocl_cpus():
    found = [d for d in aiocl.find_devices() if "Portable" in d.platform.name]
    if sys.platform != "linux" or not (cpus := [d for d in found if kind_of(d) == "cpu"]):
        pytest.skip("no PoCL")
    return cpus


def test_without_ld_on_the_path_pocl_runs_or_is_refused_and_never_aborts(tmp_path):
    for version in {device.platform.version for device in pocl_cpus()}:
        child = run_python(
            f"""
            import anyio, aiocl
            from aiocl._features import cli
            from aiocl._driver.discovery import installed

            device = next(d for d in installed() if d.platform.version == {version!r})
            try:
                cli._answer = print
                anyio.run(cli._run, device, ["kernel"])
            except aiocl.NoDeviceError as error:
                print("binutils" in str(error))
            """,
            env={"PATH": str(tmp_path), "POCL_KERNEL_CACHE": "0"},
        )
        assert (child.returncode, child.stdout) == (0, "True\n"), child.stderr


@pytest.mark.parametrize("aborts", [False, True])
def test_a_trial_decides_whether_pocl_needs_ld_on_the_path(monkeypatch, aborts):
    device = pocl_cpus()[0]
    monkeypatch.setattr(quirks.shutil, "which", lambda name: None)  # The trial still finds it.
    monkeypatch.setattr(quirks, "_survives_a_launch", quirks._survives_a_launch.__wrapped__)
    if aborts:
        monkeypatch.setattr(quirks, "_TRIAL", "import os; os.kill(os.getpid(), 9)")
        with pytest.raises(aiocl.NoDeviceError, match="binutils"):
            aiocl.find_devices([device])
    else:
        assert aiocl.find_devices([device]) == [device]


def test_a_pocl_that_is_older_than_the_processor_is_left_out(monkeypatch):
    good = pocl_cpus()[0]

    class Old:
        version = "OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-generic"

        def __getattr__(self, name):
            return getattr(good, name)

    monkeypatch.delenv("AIOCL_DEVICES", raising=False)
    monkeypatch.setattr(discovery, "installed", lambda: [Old(), good])
    assert aiocl.find_devices() == aiocl.find_devices("cpu") == [good]
    with pytest.raises(aiocl.NoDeviceError, match="older than the processor.*apt install"):
        aiocl.find_devices("0")


@posix_only
def test_a_forked_child_is_refused_and_the_parent_goes_on():
    child = run_python("""
        import anyio, os, sys, aiocl
        from tests.support import SOURCE, two_devices

        async def main():
            async with aiocl.Runtime(two_devices()) as rt:
                a, program, x = rt.devices[0], await rt.build(SOURCE), rt.zeros(1, "int32")
                await program.add(a, (1,), None, x, 1)
                if not os.fork():
                    for use in (x.read, lambda: program.add(a, 1, None, x, 1), aiocl.find_devices):
                        try:
                            use()
                        except aiocl.Error as error:
                            print("spawn" in str(error), flush=True)
                    os._exit(0)
                print(os.wait()[1])
                program.add(a, (1,), None, x, 1)
                print(await x.read())

        anyio.run(main)
    """)
    assert child.stdout.split() == ["True", "True", "True", "0", "[2]"], child.stderr


@posix_only
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("import aiocl; use_pyopencl()", "", "fork"),
        ("use_pyopencl()", "", "fork"),
        ("import aiocl", "use_pyopencl()", "[1]"),
        ("", "use_pyopencl()", "[1]"),
    ],
)
def test_a_fork_after_pyopencl_is_refused_and_one_before_it_works(before, after, expected):
    if before == "use_pyopencl()" and sys.platform != "linux":
        pytest.skip("only Linux tells of a fork before the import")
    child = run_python(f"""
        import os, pyopencl as cl
        def use_pyopencl():
            return [platform.get_devices() for platform in cl.get_platforms()]
        {before}
        if not os.fork():
            {after}
            import aiocl
            aiocl._driver.process._PATIENCE = {0.3 if expected == "fork" else 60}
            try:
                with aiocl.Runtime() as rt:
                    rt.devices[0].fill(x := rt.empty(1, "int32"), 1)
                    print(rt.wait(x.read()))
            except aiocl.WrongLoopError as error:
                print(error)
        else:
            print("ended with", os.wait()[1])
    """)
    assert expected in child.stdout and "ended with 0" in child.stdout, child.stderr


def test_a_driver_that_refuses_every_call_after_a_fork_is_explained(monkeypatch):
    def refusing(*_):
        raise driver_error(-33)

    monkeypatch.setattr(process, "_was_forked", lambda: True)
    monkeypatch.setattr(cl.Platform, "get_devices", refusing)
    monkeypatch.setattr(cl.Platform, "name", property(refusing))
    with pytest.raises(aiocl.WrongLoopError, match="INVALID_DEVICE.*forked"):
        aiocl.find_devices()


@pytest.mark.parametrize(("thread", "expected"), [(True, "gevent has replaced"), (False, "5")])
def test_under_gevent_it_works_with_real_threads_and_refuses_others(thread, expected):
    if not importlib.util.find_spec("gevent"):
        pytest.skip("gevent is not installed")
    child = run_python(
        f"""
        from gevent import monkey
        monkey.patch_all(thread={thread})
        import aiocl, gevent, numpy as np
        try:
            with aiocl.Runtime() as rt:
                total = rt.wait(rt.reduction("int32", "0", "a + b"))
                request = lambda: rt.wait(total(rt.devices[0], rt.array(np.ones(5, "int32"))))
                print(*{{each.get() for each in [gevent.spawn(request) for _ in range(20)]}})
        except aiocl.WrongLoopError as error:
            print(error)
    """,
        timeout=30,
    )
    assert child.stdout.startswith(expected) and not child.returncode, child.stderr


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("waiting", ["await x.read()", "pass"], ids=["in an await", "at the exit"])
def test_ctrl_c_ends_a_busy_program(backend, waiting):
    code = BUSY + textwrap.dedent(f"""
        import signal, threading
        from tests.support import signal_this_process
        signal.signal(signal.SIGINT, signal.default_int_handler)

        async def main():
            async with aiocl.Runtime(two_devices()) as rt:
                x = await load(rt)
                threading.Timer(0.01, signal_this_process).start()
                {waiting}
        try:
            {"asyncio.run(main())" if backend == "asyncio" else "anyio.run(main, backend='trio')"}
        except KeyboardInterrupt:
            sys.exit(42)
    """)
    child = run_python(code, timeout=60)
    assert (child.stdout, child.returncode) == ("busy\n", 42), child.stderr
    assert "Traceback" not in child.stderr


def test_ctrl_c_on_trio_while_closing_frees_nothing_under_a_running_kernel():
    child = run_python("""
        import anyio, signal, threading, time, aiocl
        from tests.support import SOURCE, signal_this_process, spins_for, two_devices
        signal.signal(signal.SIGINT, signal.default_int_handler)

        async def main():
            async with aiocl.Runtime(two_devices()[-1:]) as rt:
                device, program = rt.devices[0], await rt.build(SOURCE)
                n, x = await spins_for(program, device, 1), rt.zeros(1 << 20, "int32")
                await device.prefetch(x)
                ops.append(program.spin(device, (1,), None, x, n))
                threading.Timer(0.1, signal_this_process).start()
                raise KeyError
        ops = []
        try:
            anyio.run(main, backend="trio")
        except KeyboardInterrupt:
            print(ops[0].event.command_execution_status)
    """)
    assert (child.returncode, child.stdout) == (0, "0\n"), child.stderr


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)"])
def test_exit_with_an_open_runtime_and_work_in_flight_is_clean(ending):
    code = BUSY + textwrap.dedent(f"""
        async def main():
            await load(await aiocl.Runtime(two_devices()).open())
            {ending}
        asyncio.run(main())
    """)
    # Registered before aiocl's own handler, so it runs after it.
    last = "import atexit; atexit.register(lambda: print(len(threads_in_use())))\n"
    last += "from tests.support import threads_in_use\n"
    child = run_python(last + code, timeout=60)
    assert (child.returncode, child.stdout) == (0, "busy\n1\n"), child.stderr
    assert "Traceback" not in child.stderr
