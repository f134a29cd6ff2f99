"""Plain scripts, and calls from other threads than the loop's."""

import asyncio
import concurrent.futures
import contextlib
import gc
import signal
import threading

import anyio
import numpy as np
import pytest
import trio
from anyio.to_thread import run_sync
from numpy.testing import assert_array_equal

import aiocl
from aiocl._api.futures import TaskFutures
from tests.support import SOURCE, ints, quick_switches, run_python, threads_in_use, two_devices

anyio_test = pytest.mark.anyio


@pytest.fixture
def plain(gates):
    with aiocl.Runtime(two_devices()) as rt:
        yield rt
        gates.open()


async def forever(ended):
    try:
        await anyio.sleep_forever()
    finally:
        ended.set()


def test_a_script_needs_no_loop_and_leaves_nothing_behind():
    threads, handler = threads_in_use(), signal.getsignal(signal.SIGINT)
    host = np.zeros(4, "int32")

    async def job(device, k):
        program.add(device, (4,), None, y := rt.array(ints(4)), k)
        return (await y.read())[0]

    with aiocl.Runtime(two_devices()) as rt:
        program, x = rt.wait(rt.build(SOURCE)), rt.array(ints(4))
        assert rt.wait(program.add(rt.devices[0], (4,), None, x, 1)) is None
        assert rt.wait(rt.map(job, range(5))) == [0, 1, 2, 3, 4]
        assert_array_equal(rt.submit(x.read()).result(), ints(4, 1))
        x.read(out=host)
        late = rt.submit(rt.run(job, 7))
    assert late.result(0) == 7 and list(host) == [1, 2, 3, 4]
    assert threads_in_use() <= threads and signal.getsignal(signal.SIGINT) is handler
    for use in (
        lambda: rt.wait(rt.finish()),
        rt.__enter__,
        lambda: aiocl.Runtime().wait(job(0, 0)),
    ):
        with pytest.raises(aiocl.ClosedError):
            use()


def test_an_exit_raises_an_unseen_failure_and_an_exception_takes_work_back(gates):
    with pytest.raises(ZeroDivisionError), aiocl.Runtime(two_devices()) as rt:
        rt.devices[0].call(lambda queue: 1 / 0)
    with pytest.raises(LookupError), aiocl.Runtime(two_devices()) as rt:
        held = rt.devices[0].fill(rt.empty(1, "int32"), 0, wait_for=gates.new())
        endless = rt.submit(anyio.sleep_forever())
        raise LookupError
    with pytest.raises(aiocl.WithdrawnError):
        rt.wait(held)
    assert isinstance(endless.exception(0), aiocl.ClosedError)
    with pytest.raises(aiocl.NoDeviceError), aiocl.Runtime("no such device"):
        pass


@anyio_test
async def test_a_thread_may_use_a_runtime_of_any_loop(rt, program, gates):
    x, started, ended = rt.zeros(1, "int32"), threading.Event(), threading.Event()

    async def fail(error):
        raise error

    async def start():
        started.set()
        await forever(ended)

    def work():
        held = program.add(rt.devices[0], 1, 1, x, 1, wait_for=gates.new())
        for awaitable in (held, aiocl.gather(held)):
            with pytest.raises(TimeoutError):
                rt.wait(awaitable, timeout=0.01)
        for error in (KeyError, SystemExit, TimeoutError):
            with pytest.raises(error, match="its own"):
                rt.wait(fail(error("its own")))
        future = rt.submit(start())
        started.wait()
        assert future.cancel() and concurrent.futures.wait([future]).done and ended.is_set()
        assert not held.done()
        gates.open()
        return rt.wait(x.read())

    assert await run_sync(work) == 1


def test_a_child_task_that_exits_leaves_the_loop_running(plain):
    async def leave():
        raise SystemExit(3)

    async def parent():
        await asyncio.gather(leave())

    with pytest.raises(SystemExit, match="3"):
        plain.wait(parent())
    assert plain.wait(plain.finish()) is None


@pytest.mark.parametrize("kind", [ZeroDivisionError, aiocl.WithdrawnError])
def test_a_failure_that_no_future_was_asked_for_is_logged(plain, caplog, kind):
    async def fail():
        raise kind

    assert plain.submit(plain.devices[0].call(lambda queue: [][0])).exception()
    plain.submit(fail())
    while not caplog.records:
        gc.collect()
    assert [record.exc_info[0] for record in caplog.records] == [kind]


def test_an_exit_waits_for_what_submitted_work_submits_in_turn():
    async def relay(left):
        await anyio.sleep(0.02)
        return rt.submit(relay(left - 1)) if left else "end"

    with aiocl.Runtime(two_devices()) as rt:
        future = rt.submit(relay(2))
    assert future.result(0).result(0).result(0) == "end"
    assert {name for name in dir(future) if name[0] != "_"} <= set(dir(concurrent.futures.Future))


def test_an_exit_does_not_wait_for_a_thread_that_keeps_calling():
    async def handle():
        rt.submit(anyio.sleep(0.05))
        served.set()

    def client():
        with contextlib.suppress(aiocl.Error):
            while True:
                rt.wait(handle())

    served, thread = threading.Event(), threading.Thread(target=client, daemon=True)
    with aiocl.Runtime(two_devices()) as rt:
        thread.start()
        served.wait()
    thread.join(10)
    assert not thread.is_alive()


def test_futures_that_an_exception_cuts_short_are_not_logged(gates, caplog):
    async def in_a_group(op):
        async with anyio.create_task_group():
            await op

    with pytest.raises(LookupError), aiocl.Runtime(two_devices()) as rt:
        held = rt.devices[0].fill(rt.empty(1, "int32"), 0, wait_for=gates.new())
        futures = [rt.submit(each) for each in (held, in_a_group(held), anyio.sleep_forever())]
        rt.wait(anyio.sleep(0.01))
        raise LookupError
    assert all(future.done() for future in futures)
    del futures
    gc.collect()
    assert not caplog.records


@anyio_test
async def test_futures_that_a_cancelled_exit_cuts_short_are_not_logged(rt, gates, caplog):
    held = rt.devices[0].fill(rt.empty(1, "int32"), 0, wait_for=gates.new())
    future = rt.submit(held)
    await anyio.sleep(0.05)
    with anyio.move_on_after(0.05):
        await rt.aclose()
    while not future.done():
        await anyio.sleep(0.01)
    await anyio.sleep(0.01)
    del future
    gc.collect()
    assert not caplog.records


def test_work_that_comes_too_late_for_a_normal_exit_is_logged(caplog, monkeypatch):
    def submit_late(futures):
        finish(futures)
        rt.submit(anyio.sleep_forever())

    finish = TaskFutures.finish
    monkeypatch.setattr(TaskFutures, "finish", submit_late)
    with aiocl.Runtime(two_devices()) as rt:
        pass
    gc.collect()
    assert [record.exc_info[0] for record in caplog.records] == [aiocl.ClosedError]


@pytest.mark.parametrize("logged", [[], [OSError]])
def test_a_cancelled_coroutine_is_logged_if_its_clean_up_fails(caplog, logged):
    started = threading.Event()

    async def work():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            for kind in logged:
                raise kind

    with aiocl.Runtime(two_devices()) as rt:
        future = rt.submit(work())
        assert started.wait(60) and future.cancel()
        with pytest.raises(TimeoutError):
            rt.wait(work(), timeout=0.5)
    del future
    gc.collect()
    assert [record.exc_info[0] for record in caplog.records] == logged * 2


@anyio_test
async def test_cancelling_a_coroutine_with_a_task_group_logs_nothing(rt, anyio_backend, caplog):
    started, ended = anyio.Event(), anyio.Event()
    open_group = trio.open_nursery if anyio_backend == "trio" else anyio.create_task_group

    async def work():
        try:
            async with open_group() as group:
                group.start_soon(anyio.sleep_forever)
                started.set()
                await anyio.sleep_forever()
        finally:
            ended.set()

    future = rt.submit(work())
    await started.wait()
    assert future.cancel()
    await ended.wait()
    await anyio.sleep(0.01)
    del future
    gc.collect()
    assert not caplog.records


def test_a_coroutine_that_a_recording_thread_waits_for_is_recorded(plain):
    x = plain.zeros(1, "int32")

    async def bump():
        (await plain.build(SOURCE)).add(plain.devices[0], 1, 1, x, 1)

    with plain.record() as step:
        plain.wait(bump())
    step.replay(5)
    assert plain.wait(x.read()) == 5


def test_a_coroutine_that_outlives_a_recording_runs_as_usual(plain):
    x, left, ended = plain.zeros(1, "int32"), threading.Event(), threading.Event()

    async def slow_to_end():
        try:
            await anyio.sleep_forever()
        finally:
            await run_sync(left.wait)
            plain.devices[0].fill(x, 7)
            await x.read()
            ended.set()

    with pytest.raises(TimeoutError), plain.record():
        plain.wait(slow_to_end(), timeout=0.5)
    left.set()
    assert ended.wait(20) and plain.wait(x.read()) == 7


def test_a_timeout_cancels_a_coroutine(plain):
    ended = threading.Event()
    with pytest.raises(TimeoutError, match="cancelled"):
        plain.wait(forever(ended), timeout=0.1)
    assert ended.wait(60)
    for timeout, error in [(-1, ValueError), (float("nan"), ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="timeout"):
            plain.wait(plain.finish(), timeout)
    with pytest.raises(TypeError, match="Call it"):
        plain.wait(plain.finish)


@anyio_test
async def test_blocking_the_runtimes_own_loop_raises(rt):
    x = rt.zeros(1, "int32")
    future = rt.submit(x.read())
    for use in (lambda: rt.wait(x.read()), lambda: rt.wait(rt.finish()), future.result):
        with pytest.raises(aiocl.WrongLoopError, match="would block.*await"):
            use()
    with pytest.raises(aiocl.WrongLoopError, match="async with"), rt.scope():
        pass
    assert await run_sync(future.result) == 0


def test_an_await_from_another_loop_says_what_to_do(plain):
    x = plain.zeros(1, "int32")

    async def main():
        for use in (x.read, plain.finish, plain.throttle, lambda: plain.build(SOURCE)):
            with pytest.raises(aiocl.WrongLoopError, match=r"wrap_future\(rt.submit"):
                await use()
        return await asyncio.wrap_future(plain.submit(x.read()))

    assert asyncio.run(main()) == 0


def test_a_loop_that_does_not_run_serves_only_ops():
    loop = asyncio.new_event_loop()
    rt = loop.run_until_complete(aiocl.Runtime(two_devices()).open())
    try:
        assert rt.wait(rt.zeros(1, "int32").read()) == 0
        with pytest.raises(aiocl.WrongLoopError, match="not running"):
            rt.wait(rt.finish())
    finally:
        loop.run_until_complete(rt.aclose())
        loop.close()


def test_a_scope_in_a_thread_waits_raises_and_takes_back(plain, gates):
    device = plain.devices[0]

    async def fill():
        return device.fill(plain.empty(1, "int32"), 0, wait_for=gates.new())

    with pytest.raises(ZeroDivisionError), plain.scope():
        device.call(lambda queue: 1 / 0)
    with pytest.raises(LookupError), plain.scope(priority=1):
        held = plain.wait(fill())
        raise LookupError
    assert "withdrawn" in repr(held)
    with plain.scope():
        op = plain.wait(fill())
        threading.Timer(0.01, gates.open).start()
    assert "done" in repr(op)


def test_threads_that_share_a_kernel_keep_their_own_sizes_and_arguments(plain):
    source = """
    kernel void note(global int *a, global int *b, local int *s) {
        if (!get_global_id(0)) s[0] = get_local_size(0), a[0] += s[0], b[1] += get_global_size(0);
    }"""
    note, shared = plain.wait(plain.build(source)).note, plain.zeros(2, "int32")
    size, groups = (64,), [(1,), (2,), (4,), (8,)]

    def work(k):
        x, local = plain.zeros(2, "int32"), aiocl.LocalMemory(4 << k)
        for turn in range(300):
            note(plain.devices[0], size, groups[k], x, x, local)
            op = note(plain.auto, size, groups[k], shared, shared, local)
            if turn % 50 == 0:
                plain.wait(op)
        return list(plain.wait(x.read()))

    with concurrent.futures.ThreadPoolExecutor(4) as pool, quick_switches():
        assert list(pool.map(work, range(4))) == [[300 << k, 300 * 64] for k in range(4)]
    assert list(plain.wait(shared.read())) == [300 * 15, 1200 * 64]


@pytest.mark.parametrize("ending", ["release", "close"])
def test_a_call_that_another_thread_overtakes_is_refused(plain, ending):
    program, x = plain.wait(plain.build(SOURCE)), plain.zeros(1, "int32")

    class Late(aiocl.InOut):
        """It is looked at after the call has begun."""

        @property
        def _mode(self):
            if not other.ident:
                other.start()
                other.join()
            return 3

    other = threading.Thread(
        target=x.release if ending == "release" else lambda: plain.wait(plain.aclose())
    )
    with pytest.raises(ValueError if ending == "release" else aiocl.ClosedError):
        program.mix_in(plain.devices[0], 1, 1, x, Late(plain.zeros(1, "int32")))


@pytest.mark.parametrize("awaited", ["held", "aiocl.gather(held)"])
def test_ctrl_c_ends_a_wait_and_leaves_the_runtime_usable(awaited):
    child = run_python(f"""
        import aiocl, signal, threading
        from tests.support import Gates, signal_this_process, two_devices
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with aiocl.Runtime(two_devices()) as rt:
            gates, x = Gates(), rt.empty(1, "int32")
            held = rt.devices[0].fill(x, 7, wait_for=gates.new())
            try:
                threading.Timer(0.1, signal_this_process).start()
                rt.wait({awaited})
            except KeyboardInterrupt:
                gates.open()
            print(rt.wait(x.read()))
    """)
    assert (child.stdout, child.stderr, child.returncode) == ("[7]\n", "", 0)


def test_a_script_may_end_with_its_runtime_open():
    child = run_python("""
        import aiocl
        rt = aiocl.Runtime().__enter__()
        print(rt.wait(rt.zeros(1, "int32").read()))
    """)
    assert (child.stdout, child.stderr, child.returncode) == ("[0]\n", "", 0)


def test_a_thread_is_not_refused_for_its_name(plain):
    with concurrent.futures.ThreadPoolExecutor(thread_name_prefix="aiocl-call") as pool:
        assert pool.submit(lambda: plain.wait(plain.zeros(1, "int32").read())).result() == 0
