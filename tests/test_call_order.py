"""`device.call` follows and is followed by queue order, and can be recorded."""

import threading

import pyopencl as cl
import pytest

import aiocl
from aiocl._commands.foreign import Caller
from aiocl._driver import api
from tests.support import ints, settle, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def trips(monkeypatch):
    made, travel = [], Caller._travel
    monkeypatch.setattr(Caller, "_travel", lambda caller: made.append(1) or travel(caller))
    return made


def double(queue, x):
    x *= 2


async def warmed(rt, program, function=double):
    """A buffer of zeros, once the runtime knows that the call and the launch are brief."""
    device, x = rt.devices[0], rt.zeros(4, "int32")
    for _ in range(12):
        device.call(function, x)
        await program.add(device, 4, (1,), x, 0)
    return device, x


def chain(program, device, x, gate, function=double, times=10):
    device.prefetch(x, wait_for=gate)
    for _ in range(times):
        device.call(function, x)
        program.add(device, 4, (1,), x, 1)


@pytest.fixture
def brief(monkeypatch):
    """Name it before `rt`. However slow the machine is, no window is full."""
    monkeypatch.setattr("aiocl._commands.device_state._KERNEL_WINDOW", 600.0)


async def test_a_chain_of_calls_and_launches_is_one_trip(
    brief, either_driver, rt, program, gates, trips
):
    device, x = await warmed(rt, program)
    await until(lambda: not device._state.calls.running)
    trips.clear()
    chain(program, device, x, gates.new())
    gates.open()
    assert (await x == 1023).all() and len(trips) == 1


async def test_with_another_queue_about_the_inputs_are_complete(brief, rt, program, gates):
    theirs = cl.CommandQueue(rt.devices[0].context, rt.devices[0].cl)
    seen = []

    def look(queue, x):
        seen.append((x.get(theirs)[0], len(rt.devices[0]._state.call_timeline.inflight)))

    device, x = await warmed(rt, program, look)
    seen.clear()
    chain(program, device, x, gates.new(), look)
    gates.open()
    await rt.finish()
    assert seen == [(k, 0) for k in range(10)]


@pytest.mark.parametrize("keeps", [False, True])
async def test_a_queue_that_is_made_within_a_trip_finds_the_inputs_complete(
    brief, rt, program, gates, keeps
):
    device, kept, seen, armed = rt.devices[0], [], [], []

    def through_a_new_queue(x):
        kept.append(cl.CommandQueue(device.context, device.cl))
        seen.append(x.get(kept[-1] if keeps else kept.pop())[0])

    def look(queue, x):
        if armed and armed.pop():
            through_a_new_queue(x)

    _, x = await warmed(rt, program, look)
    armed += [True, False]
    device.call(look, x, wait_for=gates.new())
    program.spin(device, (1,), None, x, 20_000_000)
    device.call(look, x)
    gates.open()
    await rt.finish()
    assert seen == [1]


async def test_a_function_that_blocks_keeps_nothing_else_waiting(brief, rt, program, gates):
    go_on, blocks = threading.Event(), []

    def maybe_block(queue, x):
        if blocks and blocks.pop():
            go_on.wait(60)

    device, x = await warmed(rt, program, maybe_block)
    blocks += [True, False]
    device.call(maybe_block, x, wait_for=gates.new())
    between = program.add(device, 4, (1,), x, 1)
    last = device.call(maybe_block, x)
    gates.open()
    try:
        await between
        await program.add(device, 4, (1,), rt.zeros(4, "int32"), 1)
        await settle()
        assert not last.done()
    finally:
        go_on.set()


@pytest.mark.parametrize("how", ["refuse", "fail"])
@pytest.mark.parametrize("code", [-5, -9999])
async def test_a_failure_within_a_trip_follows_the_data(
    brief, rt, program, gates, faults, how, code
):
    device, x = await warmed(rt, program)
    first = device.call(double, x, wait_for=gates.new())
    launch = program.add(device, 4, (1,), x, 1)
    later = [device.call(double, x), program.add(device, 4, (1,), x, 1), x.read()]
    getattr(faults, how)("launch", code, times=-1)
    gates.open()
    outcomes = await aiocl.gather(first, launch, *later, return_exceptions=True)
    assert all(isinstance(each, aiocl.DeviceError) for each in outcomes[1:])
    assert device.lost == (code in api.LOST) and (outcomes[0] is None or device.lost)


async def test_a_replay_calls_the_function_in_each_round(either_driver, rt, program):
    device, x, calls = rt.devices[0], rt.array(ints(4)), []

    def counted(queue, v, *, factor):
        calls.append(queue)
        v *= factor
        return v

    with rt.record() as step:
        device.call(counted, x[::-1], factor=-1)
        program.add(device, 4, (1,), x, 1)
        device.call(counted, x, factor=-1)
        x += 3
    assert not calls
    await step.replay(150)
    assert (await x == ints(4) + 300).all() and len(calls) == 300 and len(set(calls)) == 1


async def test_an_exception_in_a_recorded_call_fails_the_replay(rt, program):
    device, x, calls = rt.devices[0], rt.zeros(4, "int32"), []

    def flaky(queue, v):
        calls.append(1)
        if len(calls) == 20:
            raise LookupError("the twentieth")

    with rt.record() as step:
        device.call(flaky, x)
        program.add(device, 4, (1,), x, 1)
    with pytest.raises(LookupError, match="twentieth"):
        await step.replay(100)
    with pytest.raises(LookupError):
        await x
    device.fill(x, 0)
    step.replay(5)
    assert (await x == 5).all() and len(calls) == 25


async def test_a_long_replay_lets_other_calls_in_and_can_be_withdrawn(rt, program):
    device, x = await warmed(rt, program)
    with rt.record() as step:
        device.call(double, x)
        program.add(device, 4, (1,), x, 1)
    endless = step.replay(10**9)
    await settle()
    assert await device.call(lambda queue: 7) == 7
    assert endless.withdraw()
    await rt.finish()
