"""What real drivers do (see docs/drivers.md), imitated round whichever one is here."""

import threading
import weakref

import anyio
import numpy as np
import pyopencl as cl
import pytest

import aiocl
from aiocl._build import compiler, signatures
from aiocl._driver import api, blocks
from aiocl._memory.pinned import SLAB
from tests.support import (
    SOURCE,
    driver_error,
    ints,
    needs_prompt_copies,
    pool_nothing,
    settle,
    stay_attentive,
    two_devices,
    until,
    wrap_driver,
)

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("like_a_gpu")]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def attentive(monkeypatch):
    """The wrappers here are round pyopencl's calls, and not round those that keep the GIL."""
    stay_attentive(monkeypatch)


@pytest.fixture
def spy(monkeypatch):
    """`spy(owner, name, note)` lists `note(*args)` for each call, made just before it."""

    def spy(owner, name, note):
        notes = []

        def spying(real, *args):
            notes.append(note(*args))
            return real(*args)

        if owner is api:
            wrap_driver(monkeypatch, name, spying)
        else:
            real = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *args: spying(real, *args))
        return notes

    return spy


def running(event):
    return api.query(event, api.STATUS) > 0


def on_the_loop():
    return threading.current_thread() is threading.main_thread()


async def test_no_thread_waits_on_a_running_kernel_where_that_spins(rt, program, faults, spy):
    waits = spy(api, "wait", running)
    x = rt.zeros(4, "int32")
    await rt.devices[0].prefetch(x)
    with faults.latch():
        op = program.add(rt.devices[0], (4,), None, x, 1)
        await settle()
    await op
    assert waits
    assert not any(waits)


async def test_completion_is_confirmed_by_a_wait_and_needs_no_callback(rt, program, spy):
    callbacks = spy(cl.Event, "set_callback", lambda *_: True)
    waited = spy(api, "wait", lambda event: event)
    op = program.add(rt.devices[0], (4,), None, rt.zeros(4, "int32"), 1)
    await op
    assert op.event in waited
    assert not callbacks


async def test_a_driver_that_starts_nothing_before_a_flush(rt, program, monkeypatch, spy):
    unflushed, launch, query = {}, api.launch, api.query

    def launching(queue, *args):
        event = launch(queue, *args)
        unflushed.setdefault(queue, []).append(event)
        return event

    def querying(event, what):
        queued = any(event in events for events in list(unflushed.values()))
        return cl.command_execution_status.QUEUED if queued else query(event, what)

    monkeypatch.setattr(api, "launch", launching)
    monkeypatch.setattr(api, "query", querying)
    spy(api, "flush", lambda queue: unflushed.pop(queue, None))
    x = rt.zeros(4, "int32")
    for _ in range(200):
        program.add(rt.devices[0], (4,), None, x, 1)
    assert (await x.read() == 200).all()


async def test_a_queue_never_gets_the_340_launches_that_block_it(rt, program, faults, spy):
    a, x = rt.devices[0], rt.zeros(4, "int32")
    await aiocl.gather(*(program.add(a, (4,), None, x, 1) for _ in range(1000)))
    launches = spy(api, "launch", lambda *_: True)
    with faults.latch():
        for _ in range(1000):
            program.add(a, (4,), None, x, 1)
        await settle()
        assert 0 < len(launches) < 340
    assert (await x.read() == 2000).all()


async def test_a_queue_never_gets_the_1020_copies_that_block_it(rt, monkeypatch, spy):
    writes, query = spy(api, "write", lambda *_: True), api.query
    with monkeypatch.context() as patch:
        patch.setattr(api, "query", lambda *args: query(*args) or 1)
        for _ in range(1100):
            rt.devices[0].write(rt.empty(4, "int32"), ints(4))
        assert 0 < len(writes) < 1020
    await rt.finish()


async def test_memory_is_not_released_beside_a_running_kernel(rt, program, faults, spy):
    a, x, garbage = rt.devices[0], rt.zeros(4, "int32"), rt.zeros(1024, "int32")
    await aiocl.gather(a.prefetch(x), a.prefetch(garbage))
    pool_nothing(a)
    releases = spy(blocks.Block, "release", lambda _: on_the_loop())
    with faults.latch():
        program.add(a, (4,), None, x, 1)
        garbage.release()
        await anyio.sleep(0.3)  # Until the release is overdue.
        assert not releases
    await until(lambda: releases)
    assert releases == [False]


async def test_no_build_enters_a_context_beside_its_running_kernel(rt, program, faults, spy):
    a, x = rt.devices[0], rt.zeros(4, "int32")
    await a.prefetch(x)
    builds = spy(compiler, "_Program", lambda context, *_: context == a.context)
    drafts = spy(compiler.Binary, "loader", lambda _: True)
    async with anyio.create_task_group() as tasks:
        with faults.latch():
            program.add(a, (4,), None, x, 1)
            tasks.start_soon(lambda: rt.build(SOURCE + "\n", devices=a))
            await until(lambda: drafts)
            await settle()
            assert builds == [False]
    assert builds == [False, True]


async def test_the_event_of_an_unfinished_copy_is_never_dropped(rt, monkeypatch):
    class Watched:
        """Stands for an event, which allows no weak reference."""

        def __init__(self, event):
            self.event = event

    write, query, guards = api.write, api.query, []

    def writing(*args):
        holder = Watched(write(*args))
        guards.append(weakref.ref(holder))
        return holder

    with monkeypatch.context() as patch:
        wait, finished = api.wait, threading.Event()
        patch.setattr(api, "write", writing)
        patch.setattr(api, "wait", lambda held: wait(held.event))
        patch.setattr(
            api, "query", lambda h, what: query(h.event, what) if finished.is_set() else 1
        )
        with anyio.move_on_after(0.005):
            await rt.devices[0].write(rt.empty(4, "int32"), ints(4))
        assert [guard() is not None for guard in guards] == [True]
        finished.set()
        await rt.finish()


async def test_a_large_ordinary_array_reaches_the_driver_in_slabs_off_the_loop(rt, spy):
    host = ints(3 * SLAB // 4 + 1)
    out = np.empty_like(host)

    def note(queue, memory, array, *_):
        ordinary = np.may_share_memory(array, host) or np.may_share_memory(array, out)
        return on_the_loop() or ordinary or array.nbytes > SLAB

    writes, reads = spy(api, "write", note), spy(api, "read", note)
    x = rt.empty(host.shape, "int32")
    rt.devices[0].write(x, host)
    assert np.array_equal(await x.read(out=out), host)
    assert set(writes) == set(reads) == {False}


async def test_memory_is_pinned_in_another_context_and_off_the_loop(rt, spy):
    contexts = [device.context for device in rt.devices]
    pins = spy(cl, "enqueue_map_buffer", lambda q, *_: on_the_loop() or q.context in contexts)
    await rt.pinned(1 << 20, "uint8")
    assert set(pins) == {False}


@pytest.mark.parametrize("nbytes", [256, 1 << 16])
async def test_a_small_write_that_copies_at_the_enqueue_gets_fresh_data(rt, monkeypatch, nbytes):
    a, n, read, query, late = rt.devices[0], nbytes // 4, api.read, api.query, {}
    x, y, host = rt.empty(n, "int32"), rt.empty(n, "int32"), np.zeros(n, "int32")
    await a.write(x, ints(n))

    def reading(queue, memory, array, *rest):
        event = read(queue, memory, arrived := np.empty_like(array), *rest)
        late[event] = array, arrived
        return event

    def querying(event, what):
        if (status := query(event, what)) == 0 and event in late:
            np.copyto(*late.pop(event))
        return status

    monkeypatch.setattr(api, "read", reading)
    monkeypatch.setattr(api, "query", querying)
    x.read(out=host)
    a.write(y, host)
    assert np.array_equal(await y.read(), ints(n))


async def test_no_wait_list_reaches_the_driver(rt, program, gates, spy):
    launches = spy(api, "launch", lambda *args: args[5:])
    x = rt.zeros(4, "int32")
    first = program.add(rt.devices[0], (4,), None, x, 1, wait_for=gates.new())
    second = program.add(rt.devices[1], (4,), None, x, 1, wait_for=first)
    gates.open()
    await second
    assert launches == [(), ()]


@pytest.mark.parametrize("call", ["launch", "write", "fill"])
async def test_a_shortage_that_shows_only_at_the_enqueue_is_retried(rt, program, faults, call):
    a, x, y = rt.devices[0], rt.array(ints(4)), rt.zeros(4, "int32")
    faults.refuse(call, api.ALLOCATION_FAILURE)
    program.mix_in(a, (4,), None, x, y)
    assert np.array_equal(await y.read(), ints(4))


@pytest.mark.parametrize("call", ["flush", "query", "wait"])
async def test_after_a_fault_any_call_may_raise(rt, program, monkeypatch, faults, call):
    a, b = rt.devices
    x, real = rt.zeros(4, "int32"), getattr(api, call)
    await a.prefetch(x)

    def faulting(thing, *rest):
        if thing.context == a.context:
            raise driver_error(-9999)
        return real(thing, *rest)

    monkeypatch.setattr(api, call, faulting)
    with faults.latch(a if call == "flush" else b):  # Without its flush, a kernel may never end.
        program.add(a, (4,), None, x, 1)
        with pytest.raises(aiocl.DeviceLostError):
            await x.read()
    b.fill(x, 3)
    assert (await x.read() == 3).all()


async def test_a_program_loaded_from_a_binary_need_not_know_its_parameters(rt, monkeypatch):
    parameter, contexts = signatures._parameter, [device.context for device in rt.devices]

    def forgetful(kernel, index):
        if kernel.context in contexts:
            raise driver_error(cl.status_code.KERNEL_ARG_INFO_NOT_AVAILABLE)
        return parameter(kernel, index)

    monkeypatch.setattr(signatures, "_parameter", forgetful)
    assert "global const int *x" in repr((await rt.build(SOURCE)).mix_in)


async def test_a_platform_listed_twice_counts_once(monkeypatch):
    once, platforms = aiocl.find_devices(), cl.get_platforms()
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms * 2)
    assert aiocl.find_devices() == once


async def test_a_sub_devices_queue_is_its_own_and_not_its_parents(rt):
    for device, hardware in zip(rt.devices, two_devices(), strict=True):
        op = device.fill(rt.empty(4, "int32"), 1)
        await op
        assert op.event.command_queue.device == hardware


async def test_a_kernel_that_pocl_renames_keeps_its_name(rt):
    pocl = [device for device in rt.devices if "Portable" in device.cl.platform.name]
    if not pocl:
        pytest.skip("no PoCL")
    program = await rt.build("kernel void mix(global int *x) { *x = 7; }", devices=pocl)
    x = rt.zeros(1, "int32")
    program.mix(pocl[0], (1,), None, x)
    assert await x.read() == [7]


async def test_nothing_empty_reaches_the_driver(rt, program, faults):
    for call in ("allocate", "launch", "write", "read", "copy", "fill"):
        faults.refuse(call, -30, times=-1)
    a, x = rt.devices[0], rt.empty(0, "int32")
    a.write(x, ints(0))
    a.fill(x, 1)
    a.copy(x, rt.zeros(0, "int32"))
    program.add(a, x.shape, None, x, 1)
    assert (await x.read()).shape == (0,)


async def test_a_failed_unmap_does_not_abort_the_process(monkeypatch):
    class Mapping:
        def release(self):
            tries.append(on_the_loop())
            raise driver_error(-9999)

    tries = []
    async with aiocl.Runtime(two_devices()[:1]) as rt:
        next(iter(rt._engine.pinned._own))._mapping = Mapping()
    assert tries == [False]


async def test_a_kernel_is_submitted_before_the_uploads_it_would_wait_for(rt, program, monkeypatch):
    needs_prompt_copies(rt.devices[0])
    a, calls, query = rt.devices[0], [], api.query
    host, xs = await rt.pinned(1 << 19, "int32"), [rt.empty(1 << 19, "int32") for _ in range(3)]
    host[:] = 0
    for name in ("write", "launch"):
        wrap_driver(monkeypatch, name, lambda real, *v, n=name: calls.append(n) or real(*v))
    with monkeypatch.context() as patch:
        patch.setattr(api, "query", lambda *args: query(*args) or 1)
        for x in xs:
            a.write(x, host)
            program.add(a, (1,), None, x, 1)
    await rt.finish()
    assert calls[:3] == ["write", "write", "launch"]
