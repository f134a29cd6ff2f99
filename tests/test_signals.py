"""A signal whose handler raises may come at any moment."""

import signal
import sys

import anyio
import pytest

import aiocl
from tests.support import SOURCE, SPARE_SIGNAL, run_python, two_devices, wrap_driver

pytestmark = pytest.mark.anyio


class Interrupt(BaseException):
    pass


def interrupt(number, frame):
    raise Interrupt


@pytest.fixture
def handler():
    before = signal.signal(SPARE_SIGNAL, interrupt)
    yield
    signal.signal(SPARE_SIGNAL, before)


async def test_a_signal_at_each_line_of_an_enqueue_leaves_it_whole_or_undone(handler, rt, program):
    a, x = rt.devices[0], rt.zeros((2, 3), "int32")
    await a.prefetch(x)

    def trace(frame, event, arg):
        nonlocal lines_left
        if not frame.f_globals["__name__"].startswith("aiocl."):
            return None
        lines_left -= event == "line"
        if lines_left == 0:
            sys.settrace(None)
            signal.raise_signal(SPARE_SIGNAL)
        return trace

    interrupted = 0
    for at in range(1, 600, 3):
        lines_left, tracer = at, sys.gettrace()
        try:
            sys.settrace(trace)
            program.add(a, (3,), (1,), x[1], 1)
        except Interrupt:
            interrupted += 1
        finally:
            sys.settrace(tracer)
        await rt.finish()
        assert (await x[1].read() == rt.stats().devices[0].kernels).all()
    assert interrupted > 5
    assert rt.stats().pending == 0


async def test_a_handler_that_is_installed_later_waits_for_the_enqueue_too(
    rt, program, monkeypatch
):
    a, x = rt.devices[0], rt.zeros(1, "int32")
    before = signal.signal(SPARE_SIGNAL, interrupt)
    try:
        for _ in range(50):
            await program.add(a, (1,), None, x, 1)
        with monkeypatch.context() as patch, pytest.raises(Interrupt):
            wrap_driver(
                patch, "launch", lambda real, *v: signal.raise_signal(SPARE_SIGNAL) or real(*v)
            )
            program.add(a, (1,), None, x, 1)
    finally:
        signal.signal(SPARE_SIGNAL, before)
    assert await x.read() == [51]


async def test_closing_puts_the_handlers_back(handler):
    before = signal.getsignal(signal.SIGINT)
    async with aiocl.Runtime(two_devices()[-1:]) as rt:
        await rt.build(SOURCE)
        await anyio.sleep(0)
    assert (signal.getsignal(SPARE_SIGNAL), signal.getsignal(signal.SIGINT)) == (
        interrupt,
        before,
    )


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("run", "number"),
    [
        ("trio.run(main)", "SIGINT"),
        ("asyncio.run(main())", "SIGTERM"),
        ("uvloop.run(main())", "SIGTERM"),
    ],
)
def test_a_signal_at_a_random_moment_closes_the_runtime(anyio_backend, run, number):
    pytest.importorskip(run.split(".")[0])
    child = run_python(
        f"""
        import {run.split(".")[0]}, random, signal, sys, threading, numpy as np, aiocl
        from tests.support import signal_this_process, threads_in_use, two_devices
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        random.seed(1)

        async def main():
            async with aiocl.Runtime(two_devices()[-1:] * 2) as rt:
                runtimes.append(rt)
                a, b = rt.devices
                x, host = rt.zeros((64, 64), "int32"), np.ones((64, 64), "int32")
                delay = random.uniform(0.005, 0.02)
                threading.Timer(delay, signal_this_process, [signal.{number}]).start()
                while True:
                    for i in range(20):
                        a.write(x, host), a.fill(rt.empty(4, "int32"), 1), b.copy(x[i + 1], x[i])
                        read = x.read(out=host)
                    await read

        runtimes = []
        for _ in range(25):
            try:
                {run}
            except (KeyboardInterrupt, SystemExit):
                pass
        print(set(map(repr, runtimes)), [t for t in threads_in_use() if "aiocl" in t.name])
        """
    )
    assert child.stdout == "{'<Runtime, closed>'} []\n", child.stderr


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
def test_asyncio_keeps_its_own_ctrl_c_beside_a_runtime_and_after_it(anyio_backend):
    child = run_python("""
        import asyncio, signal, aiocl
        signal.signal(signal.SIGINT, signal.default_int_handler)

        async def main():
            signal.raise_signal(signal.SIGINT)
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                print("cancelled")

        with aiocl.Runtime("cpu") as rt:
            asyncio.run(main())
            rt.wait(rt.zeros(1, "int32").read())
            asyncio.run(main())
        with asyncio.Runner() as runner:
            rt = runner.run(aiocl.Runtime("cpu").open())
            runner.run(main())
            runner.run(rt.aclose())
        asyncio.run(main())
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """)
    assert child.stdout.split() == ["cancelled"] * 4 + ["True"], child.stderr


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("opening", ["with aiocl.Runtime(devices): stop()", "asyncio.run(main())"])
def test_a_signal_at_each_line_of_opening_leaves_no_thread(anyio_backend, opening):
    child = run_python(f"""
        import asyncio, gc, itertools, signal, sys, threading, time, aiocl
        from tests.support import SPARE_SIGNAL, threads_in_use, two_devices
        devices = two_devices()[-1:]
        signal.signal(SPARE_SIGNAL, lambda *_: sys.exit())

        def trace(frame, event, arg):
            global lines_left
            if frame.f_globals["__name__"].startswith(("aiocl.", "threading")):
                lines_left -= event == "line"
                if not lines_left:
                    stop()
                    signal.raise_signal(SPARE_SIGNAL)
                return trace

        def stop():
            sys.settrace(None)

        async def main():
            async with aiocl.Runtime(devices):
                stop()

        for at in itertools.count(1):
            lines_left = at
            try:
                sys.settrace(trace)
                {opening}
            except SystemExit:
                pass
            if lines_left:
                break
        gc.collect()
        deadline = time.monotonic() + 10
        while len(threads_in_use()) > 1 and time.monotonic() < deadline:
            time.sleep(0.01)
        print(at > 50, [*threads_in_use() - {{threading.main_thread()}}])
    """)
    assert child.stdout == "True []\n", child.stderr


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
def test_a_signal_that_is_sent_again_just_as_the_loop_falls_asleep_is_not_lost(anyio_backend):
    """Python then notes it, but nothing interrupts the sleep. `interrupt_main` does the same."""
    child = run_python(
        """
        import _thread, asyncio, signal, time, aiocl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_kill = lambda _, number: time.sleep(0.01) or _thread.interrupt_main(number)

        async def main():
            async with aiocl.Runtime("cpu"):
                asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
                await asyncio.sleep(600)

        asyncio.run(main())
        """,
        timeout=20,
    )
    assert child.stderr.endswith("KeyboardInterrupt\n")
