"""Kernels, devices and thin wrappers round the real driver, shared by the tests."""

import contextlib
import ctypes
import functools
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter
from pathlib import Path

import anyio
import numpy as np
import pyopencl as cl
import pytest

import aiocl
from aiocl._build import compiler
from aiocl._commands import device_state, routes, staging
from aiocl._core import progress, sweeper, timeline
from aiocl._core.node import Command
from aiocl._core.planner import Planner
from aiocl._driver import api, blocks, fills, gil, threads
from aiocl._driver.quirks import Quirks, kind_of
from aiocl._features.expressions import kernels as expressions
from aiocl._features.jobs import balancer
from aiocl._features.placing import costs
from aiocl._loop import BlockingTimer, Timer
from aiocl._memory import bounce, budget
from aiocl._runtime import waiting

ROOT = Path(__file__).parent.parent
UNDER_WINE = os.name == "nt" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
SPARE_SIGNAL = signal.SIGBREAK if os.name == "nt" else signal.SIGUSR1

SOURCE = """
kernel void add(global int *x, int k) { x[get_global_id(0)] += k; }
kernel void set(global int *x, int k) { x[get_global_id(0)] = k; }
kernel void mix_in(global const int *x, global int *y) {
    size_t i = get_global_id(0);
    y[i] = (int)((uint)y[i] * 3u + (uint)x[i]);
}
kernel void assign(global int *x, global int *y) { y[get_global_id(0)] = x[get_global_id(0)]; }
kernel void spin(global int *x, int n) {
    float v = x[0] & 1;
    for (int i = 0; i < n; i++) v = v * 0.999f + 0.5f;
    x[0] += v < 0 ? 2 : 1;
}
"""
# With this in its program, a kernel gets a copy of an unaligned view on every device.
WIDE_LOAD = "kernel void wide(global long16 *x) { *x += 1; }"


@functools.cache
def two_devices():
    """A GPU and a CPU where there are both; otherwise two halves of the first CPU."""
    devices = aiocl.find_devices()
    cpus = [device for device in devices if kind_of(device) == "cpu"]
    if kind_of(devices[0]) != "cpu" and cpus:
        return [devices[0], aiocl.find_devices("cpu")[0]]
    try:
        return aiocl.find_devices(devices[:1], at_least=2)
    except aiocl.NoDeviceError:
        return [devices[0], devices[0]]


def ints(n, start=0):
    return np.arange(start, start + n, dtype=np.int32)


async def until(condition):
    """Let the loop run until something holds. The test's timeout catches a hang."""
    while not condition():
        await anyio.sleep(0.001)


async def settle():
    """Give work that should not happen every chance to."""
    await anyio.sleep(0.02)


@contextlib.contextmanager
def quick_switches():
    """Threads take turns as often as they can."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def link(path, target):
    with contextlib.suppress(OSError):
        path.symlink_to(target)
    if not path.is_symlink():
        pytest.skip("symbolic links cannot be made here")


def signal_this_process(number=signal.SIGINT):
    """On Windows, `os.kill` would end it, and Ctrl-C arrives in a thread of its own anyway."""
    if os.name == "nt":
        signal.raise_signal(number)
    else:
        os.kill(os.getpid(), number)


def threads_in_use():
    return {thread for thread in threading.enumerate() if thread.name != "aiocl-spare"}


def run_python(code, *, env=None, timeout=120):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **(env or {})},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def compute_queue(device):
    return device._state.compute.queue


def stages(device):
    return device._state.quirks.stages


def needs_prompt_copies(device):
    if not device._state.quirks.prompt_copies:
        pytest.skip("this driver's large copies all go through the copy threads")


def pool_nothing(device):
    """Freed memory then goes back to the driver."""
    device._state.memory.pool.cap = 0


def sweep_quickly(monkeypatch):
    monkeypatch.setattr(sweeper, "_ROUND", 0.05)


def idle_host_memory(rt):
    engine = rt._engine
    return engine.snapshots._pool.nbytes + engine.pinned._pool.nbytes + engine.bounces._size


def limit_allocations(device, nbytes):
    """As on a device whose largest buffer is this small."""
    device._state.memory.max_allocation = nbytes


def others_hold_memory(monkeypatch, left, lazily=True):
    """The driver has only `left[0]` bytes. NVIDIA's says so at a buffer's first use.

    Returns a list that gets the thread of each refusal.
    """
    sizes, backed, bound, lock = {}, set(), set(), threading.RLock()
    release, refusals = blocks.Block.release, []

    def back(*memories):
        with lock:
            new = {memory.int_ptr for memory in memories} & sizes.keys() - backed
            if new and sum(sizes[pointer] for pointer in backed | new) > left[0]:
                refusals.append(threading.current_thread().name)
                raise driver_error(-4)
            backed.update(new)

    def allocating(real, *args):
        block = real(*args)
        with lock:
            sizes[block.mem.int_ptr] = block.size
            backed.discard(block.mem.int_ptr)
        if not lazily:
            back(block.mem)
        return block

    def releasing(block):
        with lock:
            backed.discard(block.mem.int_ptr)
        release(block)

    def using(real, *args):
        back(*(arg for arg in args if isinstance(arg, cl.Buffer)))
        return real(*args)

    def migrating(real, queue, memories):
        back(*memories)
        return real(queue, memories)

    def binding(real, kernel, index, value):
        if isinstance(value, cl.Buffer):
            bound.add(value)
        real(kernel, index, value)

    def launching(real, *args):
        memories = list(bound)
        bound.clear()
        back(*memories)
        return real(*args)

    monkeypatch.setattr(blocks.Block, "release", releasing)
    wrappers = {"allocate": allocating, "set_object": binding, "launch": launching}
    wrappers["migrate"] = migrating
    for call in ("write", "read", "copy", "fill", *wrappers):
        wrap_driver(monkeypatch, call, wrappers.get(call, using))
    return refusals


def count_pinned(monkeypatch, size):
    """Returns a set that has the pinned blocks of this size, while they exist."""
    alive, make, release = set(), blocks.Pinned.__init__, blocks.Pinned.release

    def making(pinned, queue, nbytes):
        make(pinned, queue, nbytes)
        if nbytes == size:
            alive.add(pinned)

    def releasing(pinned):
        release(pinned)
        alive.discard(pinned)

    monkeypatch.setattr(blocks.Pinned, "__init__", making)
    monkeypatch.setattr(blocks.Pinned, "release", releasing)
    return alive


def in_a_container(monkeypatch, folder, memberships):
    """`folder` stands for the tree of control groups."""
    if os.name == "nt":
        pytest.skip("Windows has no control groups")
    (folder / "memberships").write_text(memberships)
    monkeypatch.setattr(budget, "_MEMBERSHIPS", folder / "memberships")
    monkeypatch.setattr(budget, "_GROUPS", folder)


def all_kernels_are_brief(monkeypatch):
    """A transfer then rides behind any kernel that it waits for."""
    monkeypatch.setattr(routes, "_BRIEF", 60.0)
    monkeypatch.setattr(routes, "_BRIEF_AWAY", 60.0)


def small_buffers_take_large_routes(monkeypatch):
    for name, nbytes in [("INLINE", 0), ("SMALL", 32), ("BOUNCE", 64)]:
        monkeypatch.setattr(routes, name, nbytes)
    monkeypatch.setattr(staging, "SLAB", 512)


def no_bounce_buffers(monkeypatch):
    monkeypatch.setattr(bounce, "_SMALLEST", 1 << 40)


def hold_every_command(monkeypatch):
    """No command goes straight onto a timeline. Each waits in the graph until the next poll."""
    keep_up, plan = Planner._keep_up, Planner._plan

    def refusing(planner):
        keep_up(planner)
        planner.graph.follow_until = 0
        return False

    def holding(planner, command, wait_for):
        gate = planner.graph.stand_for(Command("the next poll"))
        planner.progress.post(lambda: planner.graph.retire((gate,)))
        return plan(planner, command, [*wait_for, gate])

    monkeypatch.setattr(Planner, "_keep_up", refusing)
    monkeypatch.setattr(Planner, "_follow", lambda planner, command: None)
    monkeypatch.setattr(Planner, "_plan", holding)


def without_time(monkeypatch):
    """The runtime's steps then depend on no clock: each command is brief, and is over when it is
    first asked about, and the caller never seems to have been away."""
    query = api.query

    def waiting_query(event, what):
        event.wait()
        return query(event, what)

    monkeypatch.setattr(api, "query", waiting_query)
    for module, names in [
        (progress, ["_ATTENTION", "_COLLECT_EVERY", "_LATE"]),
        (device_state, ["_KERNEL_WINDOW", "_COPY_WINDOW"]),
        (routes, ["_BRIEF"]),
        (balancer, ["_BRIEF"]),
        (timeline, ["_TRIFLE"]),
    ]:
        for name in names:
            monkeypatch.setattr(module, name, 600.0)


def stay_attentive(monkeypatch):
    """However late the progress thread wakes, the loop does not count as away."""
    monkeypatch.setattr(progress, "_LATE", 1e9)


def refuse_entry_points(monkeypatch):
    """The compiler refuses the second build, in which kernels take offsets."""
    real = compiler._Program

    def refusing(context, source, *binaries):
        if not binaries and b"aiocl_offset_" in source:
            source += b"\n#error no offsets"
        return real(context, source, *binaries)

    monkeypatch.setattr(compiler, "_Program", refusing)


def has_offsets(recording):
    """Whether the second build is ready, with which its first launch takes views in a batch."""
    return recording._script.steps[0].command.entry.with_offsets is not None


def fills_reach(monkeypatch, nbytes):
    """The driver is lost at a fill that ends at this byte or later, as NVIDIA's is at 2**31."""

    def filling(real, queue, memory, pattern, offset, size):
        if offset + size >= nbytes:
            raise driver_error(-9999)
        return real(queue, memory, pattern, offset, size)

    monkeypatch.setattr(fills, "REACH", nbytes)
    wrap_driver(monkeypatch, "fill", filling)


def launches_reach(monkeypatch, items):
    """The driver refuses a global size of this many, as AMD's does one of 2**32."""

    def launching(real, queue, kernel, work, *rest):
        if max(work) >= items:
            raise driver_error(-63)
        return real(queue, kernel, work, *rest)

    monkeypatch.setattr(expressions, "_MOST_ITEMS", items // 2)
    wrap_driver(monkeypatch, "launch", launching)


def lacks_doubles(monkeypatch):
    """The device does not list them, and its compiler refuses them."""
    real, extensions = compiler._Program, cl.Device.extensions

    def refusing(context, source, *binaries):
        lack = b"#undef cl_khr_fp64\n" + b"".join(
            b"#define double%s double_is_missing\n" % width for width in (b"", b"2", b"4")
        )
        return real(context, source, *binaries) if binaries else real(context, lack + source)

    without = property(lambda device: extensions.fget(device).replace("cl_khr_fp64", ""))
    monkeypatch.setattr(cl.Device, "extensions", without)
    monkeypatch.setattr(compiler, "_Program", refusing)


def reports_no_local_memory(monkeypatch):
    """As PoCL 5, whatever variables a kernel declares."""
    real = cl.Kernel.get_work_group_info

    def telling(kernel, what, device):
        return 0 if what == cl.kernel_work_group_info.LOCAL_MEM_SIZE else real(kernel, what, device)

    monkeypatch.setattr(cl.Kernel, "get_work_group_info", telling)


def no_timers(monkeypatch):
    """As on macOS."""

    def missing(*_, **__):
        raise OSError

    for kind in Timer, BlockingTimer:
        monkeypatch.setattr(kind, "__init__", missing)


def expect_steady(kernel, device, seconds):
    """Make the runtime believe that the kernel always takes this long."""
    entry = kernel._entry(device)
    entry.seconds, entry.steady = seconds, 100


def pretend_times(monkeypatch, rt, seconds):
    """The driver reports `seconds[i]` for each work-item of a launch on device `i`."""
    reported, times_of = {}, api.times_of

    def launching(real, queue, kernel, work, *rest):
        event = real(queue, kernel, work, *rest)
        for device in rt.devices:
            if queue is compute_queue(device):
                reported[event] = int(seconds[device.index] * math.prod(work) * 1e9)
        return event

    def telling(event):
        times = times_of(event)
        return (*times[:3], times[2] + reported[event]) if times and event in reported else times

    wrap_driver(monkeypatch, "launch", launching)
    monkeypatch.setattr(api, "times_of", telling)


def pretend_bandwidth(monkeypatch, bytes_per_second):
    """Every copy that has been timed seems to have gone at this rate."""
    real = costs._time_of

    def telling(node, speed, units):
        seconds = real(node, speed, units)
        return seconds and (seconds if node.command.kind == "kernel" else units / bytes_per_second)

    monkeypatch.setattr(costs, "_time_of", telling)


def pretend_widths(rt, *lanes):
    """How many work-items each device seems to run at once."""
    for device, count in zip(rt.devices, lanes, strict=True):
        device._state.lanes = count


def spans_of(trace, path, name):
    """The details of each span of that name, and its device's number."""
    trace.save(path / "trace.json")
    events = json.loads((path / "trace.json").read_text())["traceEvents"]
    return [
        e["args"] | {"on": e["pid"] - 1} for e in events if e["ph"] == "X" and e["name"] == name
    ]


@contextlib.contextmanager
def naps_taken():
    """Lists each time that one of the runtime's threads goes to sleep between polls."""
    naps, sleep, read = [], threads.Bell.sleep, BlockingTimer.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads.Bell, "sleep", lambda *args: naps.append(1) or sleep(*args))
        patch.setattr(BlockingTimer, "read", lambda timer: naps.append(1) or read(timer))
        yield naps


def replace_yield(monkeypatch, replacement):
    monkeypatch.setattr(waiting, "yield_core", replacement)


def wrap_driver(monkeypatch, call, wrapper):
    """Replace a driver call, and its twin that keeps the GIL, with `wrapper(real, *args)`."""
    for module in (blocks,) if call == "allocate" else (api, gil):
        if real := getattr(module, call, None):
            monkeypatch.setattr(module, call, functools.partial(wrapper, real))


def driver_error(code):
    return cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=code, routine="test"))


class Gates:
    def __init__(self):
        self._context = cl.Context([two_devices()[-1]])
        self._shut = []

    def new(self):
        self._shut.append(cl.UserEvent(self._context))
        return self._shut[-1]

    def open(self, gate=None, status=0):
        for each in list(self._shut) if gate is None else [gate]:
            self._shut.remove(each)
            each.set_status(status)


class Faults:
    """Makes the real driver misbehave on request."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self._statuses = {}
        self._latched = None
        self._unlatched = threading.Event()
        query, wait, launch = api.query, api.wait, api.launch

        def querying(event, what):
            if self._latched and event in self._latched:
                return cl.command_execution_status.RUNNING
            status = query(event, what)
            return self._statuses.get(event, 0) if status == 0 else status

        def waiting(event):
            if self._latched and event in self._latched:
                self._unlatched.wait(60)
            wait(event)

        def launching(*args):
            event = launch(*args)
            if self._latched is not None and self._latching(args[0]):
                self._latched.add(event)
            return event

        monkeypatch.setattr(api, "query", querying)
        monkeypatch.setattr(api, "wait", waiting)
        monkeypatch.setattr(api, "launch", launching)

    @contextlib.contextmanager
    def latch(self, device=None, events=()):
        """Kernels launched in this block, on `device` or on any, seem to run until it ends."""
        queue = device and compute_queue(device)
        self._latching = lambda used: queue is None or used is queue
        self._unlatched.clear()
        self._latched = set(events)
        try:
            yield
        finally:
            self._latched = None
            self._unlatched.set()

    def refuse(self, call, code, *, times=1, when=lambda *args: True):
        """The driver refuses "launch", "write", "read", "copy", "fill" or "allocate"."""

        def refusing(real, *args):
            nonlocal times
            if times and when(*args):
                times -= 1
                raise driver_error(code)
            return real(*args)

        wrap_driver(self._monkeypatch, call, refusing)

    def fail(self, call, code, *, times=1, when=lambda *args: True):
        """The driver accepts the command, and its event ends with a negative status."""

        def failing(real, *args):
            nonlocal times
            event = real(*args)
            if times and when(*args):
                times -= 1
                self.end_with(event, code)
            return event

        wrap_driver(self._monkeypatch, call, failing)

    def end_with(self, event, code):
        self._statuses[event] = code

    def lose(self, device):
        """From now on the device refuses every command, as NVIDIA's do after a fault."""
        queues = [timeline.queue for timeline in device._state.timelines]
        queues += [*device._state.staging_queues.values(), device._state.call_queue]
        for call in ("launch", "write", "read", "copy", "fill"):
            self.refuse(call, -9999, times=-1, when=lambda q, *_: any(q is mine for mine in queues))


def reuse_nvidia_contexts():
    """Each process takes turns with four. NVIDIA's driver makes only a few a second in all."""
    make, made, turns = api.make_context, {}, itertools.cycle(range(4))

    def reusing(devices):
        if "NVIDIA" not in devices[0].platform.name:
            return make(devices)
        key = next(turns), *(device.int_ptr for device in devices)
        if key not in made:
            made[key] = make(devices)
        return cl.Context.from_int_ptr(made[key].int_ptr)

    api.make_context = reusing


def imitate_gpu(monkeypatch, **more):
    """Give CPU devices a GPU's quirks, and make small writes copy the array at the enqueue."""
    real_quirks, write = device_state.quirks_of, api.write

    def quirks_of(device):
        real = real_quirks(device)
        like_nvidia = {"wait_after": math.inf}
        kept = (
            "prompt_copies",
            "builds_apart",
            "allocates_lazily",
            "vague_shortage",
            "counts_nanoseconds",
        )
        return Quirks(**{name: getattr(real, name) for name in kept} | like_nvidia | more)

    def eager_write(queue, memory, array, *rest):
        return write(queue, memory, array.copy() if array.nbytes <= 1 << 16 else array, *rest)

    monkeypatch.setattr(device_state, "quirks_of", quirks_of)
    monkeypatch.setattr(api, "write", eager_write)


async def spins_for(program, device, seconds):
    """The argument that makes the `spin` kernel take about this long."""
    x = device.runtime.zeros(1, "int32")
    await program.spin(device, (1,), None, x, 1)
    times = []
    for _ in range(3):  # Other processes may be using the device.
        start = time.perf_counter()
        await program.spin(device, (1,), None, x, 2_000_000)
        times.append(time.perf_counter() - start)
    return int(2_000_000 * seconds / min(times))


@contextlib.contextmanager
def counting_steps():
    """Counts this thread's lines of Python: a measure of cost that no clock disturbs."""
    steps, before = [0], sys.gettrace()

    def count(*_):
        steps[0] += 1
        return count

    sys.settrace(count)
    try:
        yield steps
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def counting_bytecodes():
    """Counts those that this thread runs outside the tests' own files, by function."""
    counts, before, tests = Counter(), sys.gettrace(), str(ROOT / "tests")

    def step(frame, event, _):
        counts[frame.f_code.co_qualname] += event == "opcode"
        return step

    def enter(frame, *_):
        frame.f_trace_opcodes = True
        return None if frame.f_code.co_filename.startswith(tests) else step

    sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this in `settrace`.
    sys.settrace(enter)
    try:
        yield counts
    finally:
        sys.settrace(before)
