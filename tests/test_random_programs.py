"""Random programs against NumPy, with placing, replays, threads, withdrawal and injected failures.

The model runs the enqueues one at a time in call order. Whether an Op was withdrawn is known
only later, so each step is logged, and the log is replayed whenever the runtime is drained.
"""

import contextlib
import contextvars
import ctypes
import gc
import logging
import os
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pyopencl as cl
import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import aiocl
from aiocl._core import node
from aiocl._driver import api, bare
from tests.support import (
    SOURCE,
    Gates,
    all_kernels_are_brief,
    driver_error,
    hold_every_command,
    ints,
    pretend_times,
    quick_switches,
    small_buffers_take_large_routes,
    two_devices,
    until,
)

ROWS = 384  # Room for views that are aligned on a GPU (128 ints) and on a CPU (32).
BUFFERS, HOSTS = 3, 2
AUTO = 2  # As a device's number.
REFUSED, FAILS = 1001, 1002  # As a kernel's argument, these make the driver misbehave.
RECORDED = ["add", "fill", "mix", "pool", "copy", "call", "call", "expression"]
SMEAR = """
kernel void smear(global const uint *x, global uint *y, int halo, int k) {
    int i = get_global_id(0), last = get_global_size(0) - 1;
    y[i] += x[max(i - halo, 0)] - x[min(i + halo, last)] * k;
}
kernel void pool(global const uint *x, global uint *y) {
    local uint sums[4];
    int i = get_global_id(0), me = get_local_id(0);
    sums[me] = x[i];
    for (int reach = get_local_size(0) / 2; reach; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (me < reach) sums[me] += sums[me + reach];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    y[i] += sums[0];
}
"""

devices, buffers, hosts = (st.integers(0, n - 1) for n in (2, BUFFERS, HOSTS))
starts = st.sampled_from([0, 32, 128, 256]) | st.integers(0, ROWS)
spans = st.just((0, ROWS)) | st.tuples(starts, starts).map(sorted)
gated = st.sampled_from([False, False, False, True])


class Model:
    """Values, and which of them are spoiled. Where only some bands of a launch may have failed,
    the rows are `doubtful`: spoiled, or else right."""

    def __init__(self, values):
        self.values = values.copy()
        self.spoiled = np.zeros(ROWS, bool)
        self.doubtful = np.zeros(ROWS, bool)


class Program(RuleBasedStateMachine):
    def __init__(self, portal, rt, kernels, cramped):
        super().__init__()
        self.call, self.rt, self.kernels = portal.call, rt, kernels
        self.cramped = cramped
        self.gates = Gates()
        self.log = []
        self.unordered = 0  # The log is in call order from here on.
        self.queued = []
        self.recordings = []
        self.scope_of_calls = contextvars.Context()
        zeros = np.zeros(ROWS, np.int32)
        self.buffers = self.call(
            lambda: [
                rt.zeros(ROWS, "int32"),
                rt.array(ints(ROWS)),
                rt.array(ints(ROWS, 7), copy=False),
            ]
        )
        self.models = [Model(zeros), Model(ints(ROWS)), Model(ints(ROWS, 7))]
        self.hosts = [ints(ROWS, 1000 * (i + 1)) for i in range(HOSTS)]
        self.host_models = [Model(host) for host in self.hosts]

    def enqueue(self, start, reads, target, compute, gate=False, fails=False):
        """`reads` and `target` are (model, slice); `compute` takes the values that are read."""

        context = self.scope_of_calls

        def step():
            op = context.run(start, self.gates.new() if gate else None)
            self.log.append([op, reads, target, compute, fails])

        self.queued.append(step)

    def flush(self):
        """Calls are made in bursts with no await between them, as programs make them."""
        queued, self.queued = self.queued, []
        self.call(lambda: [step() for step in queued])

    def view(self, index, span):
        rows = slice(*span)
        return self.buffers[index][rows], (self.models[index], rows)

    def device(self, index):
        return self.rt.auto if index == AUTO else self.rt.devices[index]

    @rule(
        d=devices | st.just(AUTO),
        b=buffers,
        span=spans,
        k=st.sampled_from([1, 2, 3, 4, 5, REFUSED, FAILS]),
        gate=gated,
        times=st.integers(1, 3),
    )
    def add(self, d, b, span, k, gate, times):
        x, place = self.view(b, span)
        device = self.device(d)
        for _ in range(times):
            self.enqueue(
                lambda w: self.kernels.add(device, x.shape, None, x, k, wait_for=w),
                [place],
                place,
                lambda v: v + k,
                gate,
                fails=k >= REFUSED and x.size > 0,
            )

    @rule(
        d=devices,
        b=buffers,
        span=spans,
        k=st.integers(0, 9),
        how=st.sampled_from(["fill", "kernel", "write"]),
        gate=gated,
    )
    def overwrite(self, d, b, span, k, how, gate):
        x, place = self.view(b, span)
        device = self.rt.devices[d]
        start = {
            "fill": lambda w: device.fill(x, k, wait_for=w),
            "kernel": lambda w: self.kernels.set(
                device, x.shape, None, aiocl.Out(x), k, wait_for=w
            ),
            "write": lambda w: device.write(x, np.broadcast_to(np.int32(k), x.shape), wait_for=w),
        }[how]
        self.enqueue(start, [], place, lambda: k, gate)

    @rule(
        d=devices,
        a=buffers,
        b=buffers,
        span=spans,
        at=starts,
        how=st.sampled_from(["kernel", "auto", "copy", "call"]),
        gate=gated,
    )
    def combine(self, d, a, b, span, at, how, gate):
        size = span[1] - span[0]
        at = min(at, ROWS - size)
        if a == b and at != span[0] and abs(at - span[0]) < size:
            return
        (x, source), (y, target) = self.view(a, span), self.view(b, (at, at + size))
        device, mix_in = self.rt.devices[d], self.kernels.mix_in
        if how in ("kernel", "auto"):
            device = self.rt.auto if how == "auto" else device
            self.enqueue(
                lambda w: mix_in(device, x.shape, None, x, y, wait_for=w),
                [source, target],
                target,
                lambda u, v: v * 3 + u,
                gate,
            )
        elif a == b and at == span[0]:
            self.enqueue(lambda w: device.prefetch(x, wait_for=w), [source], None, None, gate)
        elif how == "copy":
            self.enqueue(
                lambda w: device.copy(y, x, wait_for=w), [source], target, lambda u: u, gate
            )
        else:
            self.enqueue(
                lambda w: device.call(assign, aiocl.In(x), aiocl.Out(y), wait_for=w),
                [source],
                target,
                lambda u: u,
                gate,
            )

    @rule(
        d=devices,
        a=buffers,
        span=spans,
        at=starts,
        how=st.sampled_from(["kernel", "call", "copy", "expression"]),
        gate=gated,
    )
    def every_third(self, d, a, span, at, how, gate):
        """A strided view is ordered, and spoiled, by the range that encloses it."""
        size = (span[1] - span[0] - 1) // 3 * 3 + 1
        if size < 4:
            return
        at, device = min(at, ROWS - size), self.rt.devices[d]
        x, source = self.view(a, (span[0], span[0] + size))
        y, target = self.view((a + 1) % BUFFERS, (at, at + size))
        x, y = x[::-3], y[::3]
        start, factor = {
            "kernel": (lambda w: self.kernels.mix_in(device, x.shape, None, x, y, wait_for=w), 3),
            "call": (lambda w: device.call(assign, aiocl.In(x), aiocl.Out(y), wait_for=w), 0),
            "copy": (lambda w: device.copy(y, x, wait_for=w), 0),
            "expression": (lambda _: op_of(self.rt, lambda: np.add(x, y, out=y)), 1),
        }[how]

        def compute(u, v):
            v[::3] = v[::3] * factor + u[::-3]
            return v

        self.enqueue(start, [source, target], target, compute, gate)

    @rule(
        d=devices,
        b=buffers,
        h=hosts,
        span=spans,
        step=st.sampled_from([1, -1]),
        up=st.booleans(),
        gate=gated,
    )
    def transfer(self, d, b, h, span, step, up, gate):
        x, place = self.view(b, span)
        array, there = self.hosts[h][slice(*span)][::step], (self.host_models[h], slice(*span))
        if up:
            device = self.rt.devices[d]
            self.enqueue(
                lambda w: device.write(x, array, wait_for=w),
                [there],
                place,
                lambda v: v[::step],
                gate,
            )
        else:
            self.enqueue(
                lambda w: x.read(out=array, wait_for=w), [place], there, lambda v: v[::step], gate
            )

    @rule(
        on=st.sampled_from([(0, 1), (0, 1), (1, 0), (0,)]),
        a=buffers,
        span=spans,
        at=starts,
        halo=st.sampled_from([0, 1, 32]),
        k=st.sampled_from([1, 2, 3, REFUSED, FAILS]),
        gate=gated,
    )
    def split(self, on, a, span, at, halo, k, gate):
        size, b = span[1] - span[0], (a + 1) % BUFFERS
        at = min(at, ROWS - size)
        (x, source), (y, target) = self.view(a, span), self.view(b, (at, at + size))
        kernel = self.kernels.split("smear", x=aiocl.Rows(halo), y=aiocl.Rows())
        chosen, rows = [self.rt.devices[d] for d in on], np.arange(size)
        self.enqueue(
            lambda w: kernel(chosen, x.shape, (1,), x, y, halo, k, wait_for=w),
            [source, target],
            (*target, "in bands"),
            lambda u, v: (
                v + u[np.maximum(rows - halo, 0)] - u[np.minimum(rows + halo, size - 1)] * k
            ),
            gate,
            fails=k >= REFUSED and size > 0,
        )

    @rule(d=devices, in_bands=st.booleans(), a=buffers, span=spans, at=starts, gate=gated)
    def pool(self, d, in_bands, a, span, at, gate):
        size = (span[1] - span[0]) // 4 * 4
        at = min(at, ROWS - size)
        x, source = self.view(a, (span[0], span[0] + size))
        y, target = self.view((a + 1) % BUFFERS, (at, at + size))
        kernel, on = self.kernels.pool, self.rt.devices[d]
        if in_bands:
            kernel, on = kernel.split(x=aiocl.Rows(), y=aiocl.Rows()), self.rt.devices
        self.enqueue(
            lambda w: kernel(on, x.shape, (4,), x, y, wait_for=w),
            [source, target],
            (*target, "in bands") if in_bands else target,
            pooled,
            gate,
        )

    @rule(
        steps=st.lists(
            st.tuples(st.sampled_from(RECORDED), devices, buffers, spans, starts),
            min_size=1,
            max_size=4,
        ),
        one_device=st.booleans(),
        k=st.sampled_from([1, 2, 3, 4, REFUSED, FAILS]),
    )
    def record(self, steps, one_device, k):
        """Each step is modelled as what it reads, what it writes, and how."""
        self.flush()
        modelled = []
        with self.rt.record() as recording:
            for how, d, b, span, at in steps:
                device, size = self.rt.devices[steps[0][1] if one_device else d], span[1] - span[0]
                size -= size % 4 if how == "pool" else 0
                at = min(at, ROWS - size)
                (x, source), (y, target) = (
                    self.view((b + 1) % BUFFERS, (at, at + size)),
                    self.view(b, (span[0], span[0] + size)),
                )
                if how == "add":
                    self.kernels.add(device, y.shape, None, y, k)
                    modelled.append(([target], target, lambda v: v + k))
                elif how == "fill":
                    device.fill(y, 5)
                    modelled.append(([], target, lambda: 5))
                elif how == "mix":
                    self.kernels.mix_in(device, y.shape, None, x, y)
                    modelled.append(([source, target], target, lambda u, v: v * 3 + u))
                elif how == "pool":
                    self.kernels.pool(device, y.shape, (4,), x, y)
                    modelled.append(([source, target], target, pooled))
                elif how == "call":
                    device.call(assign, aiocl.In(x), aiocl.Out(y))
                    modelled.append(([source], target, lambda u: u))
                elif how == "expression":
                    y -= x[::-1]
                    modelled.append(([source, target], target, lambda u, v: v - u[::-1]))
                else:
                    device.copy(y, x)
                    modelled.append(([source], target, lambda u: u))
        fails = k >= REFUSED and any(how == "add" and hi > lo for how, _, _, (lo, hi), _ in steps)
        self.recordings.append((recording, modelled, fails))
        self.replay(0, 2, False)

    @rule(back=st.integers(0, 2), repeat=st.sampled_from([1, 1, 3, 40]), gate=gated)
    def replay(self, back, repeat, gate):
        if back < len(self.recordings):
            recording, modelled, fails = self.recordings[-1 - back]
            self.enqueue(
                lambda w: recording.replay(repeat, wait_for=w),
                modelled,
                "replay",
                repeat,
                gate,
                fails,
            )

    @rule(d=devices | st.just(AUTO), b=buffers, span=spans, own=st.booleans())
    def add_from_threads(self, d, b, span, own):
        """Additions commute, so their order among the threads does not matter. The loop's thread
        is one of them."""
        x, place = self.view(b, span)

        def work(k):
            device = self.device(k % 2 if own else d)
            ops = [self.kernels.add(device, x.shape, None, x, k) for _ in range(6)]
            if k > 1:  # Not for those: seeing a failure would free the host arrays of its spoils.
                self.rt.wait(self.rt.zeros(1, "int32").read())
            return [[op, [place], place, lambda v: v + k, False] for op in ops]

        self.flush()
        with ThreadPoolExecutor(3) as pool, quick_switches():
            made = list(pool.map(lambda k: self.call(work, k) if k == 1 else work(k), (1, 2, 3)))
        self.log += [entry for entries in made for entry in entries]
        self.unordered = len(self.log)

    @rule(priority=st.integers(-2, 2))
    def set_priority(self, priority):
        self.scope_of_calls = self.call(open_scope, self.rt, priority)

    @rule(d=devices, seconds=st.sampled_from([1e-8, 1e-3, 1e-3, 3e-3]))
    def change_speed(self, d, seconds):
        self.kernels.seconds[d] = seconds

    @rule(b=buffers, span=spans)
    def read(self, b, span):
        x, place = self.view(b, span)
        self.enqueue(lambda w: x.read(), [place], "result", None)

    @rule(d=devices, b=buffers, h=hosts, k=st.sampled_from([1, 2, REFUSED, FAILS]))
    def request(self, d, b, h, k):
        """The pattern whose transfers ride in the compute stream."""
        self.transfer(d, b, h, (0, ROWS), step=1, up=True, gate=False)
        self.add(d, b, (0, ROWS), k, gate=False, times=1)
        self.read(b, (0, ROWS))

    @rule(d=devices, b=buffers, span=spans, k=st.integers(0, 9), release=st.booleans())
    def renew(self, d, b, span, k, release):
        """Drop or release a buffer that is in use, and write rows of a new one through `Out`."""
        self.flush()
        self.recordings.clear()
        if release:
            self.call(self.buffers[b].release)
        self.buffers[b] = self.rt.zeros(ROWS, "int32")
        self.models[b] = Model(np.zeros(ROWS, np.int32))
        self.overwrite(d, b, span, k, "kernel", gate=False)

    @rule(d=devices, b=buffers, span=spans, gate=gated)
    def failing_call(self, d, b, span, gate):
        x, place = self.view(b, span)
        device = self.rt.devices[d]
        self.enqueue(lambda w: device.call(broken, x, wait_for=w), [place], place, None, gate, True)

    @rule(d=devices, b=buffers, k=st.sampled_from([REFUSED, FAILS]), at=st.integers(0, 70))
    def long_chain_that_fails(self, d, b, k, at):
        for value, times in [(1, at), (k, 1), (1, 80)]:
            self.add(d, b, (0, ROWS), value, gate=False, times=times)

    @rule(d=devices, a=buffers, b=buffers, share=st.booleans(), gate=gated)
    def scope(self, d, a, b, share, gate):
        """Work on a private buffer, which a scope that is left early may withdraw, unless its
        result is shared."""
        self.flush()
        (x, source), (y, target) = self.view(a, (0, ROWS)), self.view(b, (0, ROWS))
        device, mine = self.rt.devices[d], (Model(np.zeros(ROWS, np.int32)), slice(None))

        async def request():
            with contextlib.suppress(LookupError):
                async with self.rt.scope():
                    own = self.rt.empty(ROWS, "int32")
                    op = device.copy(own, x, wait_for=self.gates.new() if gate else None)
                    self.log.append([op, [source], mine, lambda u: u, False])
                    if share:
                        self.log.append([device.copy(y, own), [mine], target, lambda u: u, False])
                    raise LookupError
            if not share and "withdrawn" in repr(op):
                self.log[-1][4] = True

        self.call(request)

    @rule(b=buffers, span=spans)
    def evict(self, b, span):
        x, _ = self.view(b, span)
        if self.cramped:
            self.enqueue(lambda _: x.evict(), [], None, None)

    @rule(computing=st.booleans())
    def block_the_loop(self, computing):
        def step():
            end = time.perf_counter() + 0.007
            while time.perf_counter() < end:
                computing or time.sleep(0.001)

        self.queued.append(step)

    @rule(back=st.integers(1, 4))
    def withdraw(self, back):
        def step():
            if len(self.log) - back >= self.unordered and self.log[-back][0].withdraw():
                self.log[-back][4] = True

        self.queued.append(step)

    @rule()
    def cancel_a_wait(self):
        async def wait():
            with anyio.CancelScope() as scope:
                scope.cancel()
                await self.log[-1][0]
            assert scope.cancelled_caught

        self.flush()
        if self.log:
            self.call(wait)

    @rule(open_gates=st.booleans())
    def let_it_run(self, open_gates):
        self.flush()
        if open_gates:
            self.gates.open()
        self.call(anyio.sleep, 0.002)

    @rule()
    def check(self):
        for index in range(BUFFERS):
            self.read(index, (0, ROWS))
        self.flush()
        self.gates.open()
        log, self.log, self.unordered = self.log, [], 0
        outcomes = self.call(
            lambda: aiocl.gather(*(entry[0] for entry in log), return_exceptions=True)
        )
        for (op, reads, target, compute, by_itself), outcome in zip(log, outcomes, strict=True):
            fails = isinstance(outcome, aiocl.Error)
            if target == "replay":
                check_replay(reads, compute, by_itself, fails)
                continue
            must = by_itself or any(model.spoiled[rows].any() for model, rows in reads)
            may = must or any(model.doubtful[rows].any() for model, rows in reads)
            assert must <= fails <= may, (op, outcome)
            assert not isinstance(outcome, aiocl.OutOfMemoryError), op
            values = [model.values[rows].copy() for model, rows in reads]
            if target == "result":
                assert fails or (outcome == values[0]).all()
            elif target is not None:
                model, rows, *in_bands = target
                partly = bool(fails and in_bands and not by_itself)
                own_inputs = [source.spoiled[at] for source, at in reads]
                model.spoiled[rows] = np.any(own_inputs, axis=0) if partly else fails
                model.doubtful[rows] = partly
                if partly or not fails:
                    model.values[rows] = compute(*values)
        # Every failure has now been seen, which frees the host arrays of their spoils.
        for host, model in zip(self.hosts, self.host_models, strict=True):
            assert (host == model.values)[~model.spoiled].all()
            model.values[:], model.spoiled[:] = host, False

    def teardown(self):
        try:
            self.check()
        finally:
            self.gates.open()
            with contextlib.suppress(aiocl.Error):
                self.call(self.rt.finish)
        assert self.call(self.rt.stats).pending == 0


def check_replay(steps, repeat, by_itself, fails):
    """It needs the rows that it reads before it writes them, and fails as a whole."""
    written, must, may = {}, by_itself, by_itself
    for reads, (target, rows), _ in steps:
        for model, at in reads:
            needed = ~written.get(model, np.zeros(ROWS, bool))[at]
            must |= model.spoiled[at][needed].any()
            may |= (model.spoiled | model.doubtful)[at][needed].any()
        written.setdefault(target, np.zeros(ROWS, bool))[rows] = True
    assert must <= fails <= may
    for reads, (target, rows), compute in [] if fails else steps * repeat:
        target.values[rows] = compute(*(model.values[at].copy() for model, at in reads))
    for model, rows in written.items():
        model.spoiled[rows], model.doubtful[rows] = fails, False


def op_of(rt, expression):
    """An array expression gives no Op, but the model needs its outcome."""
    nodes, submit = [], rt._planner.submit
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rt._planner, "submit", lambda command: nodes.append(submit(command)))
        expression()
    return aiocl.Op(rt, *nodes)


def pooled(x, y):
    return y + np.repeat(x.reshape(-1, 4).sum(axis=1, dtype=np.int32), 4)


async def open_scope(rt, priority):
    """The context of a task in a scope that is never left, and so takes nothing back."""
    await rt.scope(priority=priority).__aenter__()
    return contextvars.copy_context()


def broken(queue, x):
    raise aiocl.Error("on purpose")


def assign(queue, x, y):
    if x.size:
        cl.enqueue_copy(queue, y.data, x.data, byte_count=x.nbytes)


def sabotage(faults, monkeypatch):
    """Make launches of `add` misbehave, by the value of their last argument."""
    values = {}
    set_bytes = api.set_bytes

    def noting(kernel, index, value):
        if len(value) == 4:  # Not the offset of a view.
            values[kernel.int_ptr] = np.frombuffer(value, np.int32)[0]
        set_bytes(kernel, index, value)

    def noting_bare(kernel, index, value):
        if len(value) == 4:
            values[kernel.pointer] = np.frombuffer(value, np.int32)[0]
        set_bare(kernel, index, value)

    def value_of(arguments):
        return values.get(ctypes.cast(arguments[1], ctypes.c_void_p).value)

    def launching(queue, arguments):
        value = value_of(arguments)
        if value == REFUSED:
            raise driver_error(-5)
        event = launch(queue, arguments)
        if value == FAILS:
            faults.end_with(event, -5)
        return event

    def launching_quietly(queue, stand_in, launches):
        for index, arguments in enumerate(launches):
            if value_of(arguments) in (REFUSED, FAILS):
                quietly(queue, stand_in, launches[:index])
                raise driver_error(-5)
        quietly(queue, stand_in, launches)

    quietly = bare.launch
    monkeypatch.setattr(bare, "launch", launching_quietly)
    set_bare, launch = bare.set_bytes, bare.launch_with_event
    monkeypatch.setattr(bare, "set_bytes", noting_bare)
    monkeypatch.setattr(bare, "launch_with_event", launching)
    monkeypatch.setattr(api, "set_bytes", noting)
    faults.refuse("launch", -5, times=-1, when=lambda _, k, *__: values.get(k.int_ptr) == REFUSED)
    faults.fail("launch", -5, times=-1, when=lambda _, k, *__: values.get(k.int_ptr) == FAILS)


@pytest.mark.parametrize("shared_context", [False, True], ids=["separate", "shared"])
@pytest.mark.parametrize("routes", ["own", "gpu", "threads", "gpu-threads", "platforms"])
def test_random_programs_match_numpy(anyio_backend, shared_context, routes, request):
    run_programs(request, anyio_backend, routes, shared_context=shared_context)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("routes", "shared_context", "room"),
    [
        ("own", False, 2),
        ("own", True, 2.5),
        ("gpu", False, 3),
        ("gpu", True, 2),
        ("threads", True, 4),
        ("gpu-threads", False, 2),
        ("platforms", False, 2),
    ],
)
def test_random_programs_with_room_for_a_few_buffers(
    anyio_backend, routes, shared_context, room, request
):
    limit = int(room * 4 * ROWS)
    stats = run_programs(
        request, anyio_backend, routes, shared_context=shared_context, memory_limit=limit
    )
    assert all(device.evicted_bytes for device in stats.devices)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("routes", "room"), [("own", None), ("gpu", None), ("gpu-threads", None), ("gpu", 3)]
)
def test_random_programs_with_every_command_held(anyio_backend, routes, room, request, monkeypatch):
    hold_every_command(monkeypatch)
    limits = {"memory_limit": room * 4 * ROWS} if room else {}
    stats = run_programs(request, anyio_backend, routes, **limits)
    assert all(device.kernels for device in stats.devices)


def run_programs(request, anyio_backend, routes, **settings_of_runtime):
    monkeypatch, faults, caplog = map(request.getfixturevalue, ["monkeypatch", "faults", "caplog"])
    chosen, cramped = two_devices(), "memory_limit" in settings_of_runtime
    if "gpu" in routes:
        request.getfixturevalue("like_a_gpu")
    if "threads" in routes:  # Small buffers then take the routes of large ones.
        small_buffers_take_large_routes(monkeypatch)
        monkeypatch.setattr(node, "FEW", 1)  # And a few uses count as a crowd.
    else:
        all_kernels_are_brief(monkeypatch)
    if routes == "platforms":
        chosen = list({device.platform: device for device in aiocl.find_devices()}.values())[:2]
        if len(chosen) < 2:
            pytest.skip("only one OpenCL platform is installed")
    sabotage(faults, monkeypatch)
    caplog.set_level(logging.CRITICAL, "aiocl")
    backend, options = (anyio_backend, {}) if isinstance(anyio_backend, str) else anyio_backend
    with (
        warnings.catch_warnings(action="ignore", category=aiocl.PerformanceWarning),
        start_blocking_portal(backend, options) as portal,
        portal.wrap_async_context_manager(aiocl.Runtime(chosen, **settings_of_runtime)) as rt,
    ):
        kernels = FixedGroups(portal.call(rt.build, SOURCE + SMEAR))
        pretend_times(monkeypatch, rt, kernels.seconds)
        run_state_machine_as_test(
            seed(zlib.crc32(request.node.name.encode()))(
                lambda: Program(portal, rt, kernels, cramped)
            ),
            settings=settings(
                max_examples=int(os.environ.get("AIOCL_TEST_EXAMPLES", "12")),
                stateful_step_count=50,
                deadline=None,
                database=None,
                phases=[Phase.generate],
                suppress_health_check=list(HealthCheck),
            ),
        )
        portal.call(until, lambda: gc.collect() >= 0 and not memory_used(rt))
        return portal.call(rt.stats)


def memory_used(rt):
    return sum(device.memory_used for device in rt.stats().devices)


class FixedGroups:
    """PoCL compiles anew for each local size that it picks, so always give it the same."""

    def __init__(self, program):
        self._program = program
        self.pool = program.pool
        self.seconds = [1e-3, 1e-3]  # What a work-item seems to take, or bands would not pay.

    def split(self, name, **rows):
        return self._program[name].split(**rows)

    def __getattr__(self, name):
        kernel = self._program[name]
        return lambda device, size, _, *args, **kwargs: kernel(device, size, (1,), *args, **kwargs)
