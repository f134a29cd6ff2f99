"""Notebooks: a real Jupyter kernel, and the reprs that it shows."""

import subprocess
import sys

import numpy as np
import pytest

import aiocl
from tests.support import ROOT, ints, two_devices

OPEN = """
import gc, os, signal, threading, anyio, aiocl
rt = await aiocl.Runtime(aiocl.find_devices()[:1]).open()
device = rt.devices[0]
program = await rt.build("kernel void add(global int *x) { x[get_global_id(0)] += 1; }")
x = rt.zeros(4, "int32")
await program.add(device, 4, None, x)
"""
# Run in a process of its own, because a Jupyter client keeps an event loop and signal handlers.
EXECUTE = """
import sys, nbclient, nbformat
from jupyter_client import AsyncKernelManager

notebook = nbformat.read(sys.argv[1], 4)
client = nbclient.NotebookClient(notebook, timeout=60, allow_errors=True, kernel_name="python3")
client.km = AsyncKernelManager(kernel_name="python3", transport="ipc" if sys.platform != "win32"
                               else "tcp")
client.km.kernel_spec.argv[0] = sys.executable
client.execute(cleanup_kc=True)
nbformat.write(notebook, "done.ipynb")
"""


@pytest.fixture
def execute(tmp_path):
    """Runs a notebook, or cells of code, and gives each code cell's outputs."""
    pytest.importorskip("ipykernel")
    pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")

    def run(*sources, path=tmp_path / "cells.ipynb"):
        if sources:
            cells = [nbformat.v4.new_code_cell(source) for source in sources]
            nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
        command = [sys.executable, "-c", EXECUTE, path]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
        assert done.returncode == 0, done.stderr
        cells = nbformat.read(tmp_path / "done.ipynb", 4).cells
        return [cell.outputs for cell in cells if cell.cell_type == "code"]

    return run


def shown(outputs):
    return "".join(
        output.get("ename") or output.get("text") or output["data"]["text/plain"]
        for output in outputs
    ).strip()


def test_the_example_runs_and_shows_a_timeline(execute):
    cells = execute(path=ROOT / "examples/notebook.ipynb")
    outputs = [output for cell in cells for output in cell]
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert shown(cells[0]).startswith("<Runtime on ")
    assert "#####" in shown(cells[3]) and ", ..., " in shown(cells[3])
    assert "escape" in cells[4][0].data["image/svg+xml"]


def test_running_the_opening_cell_again_frees_the_old_runtime(execute):
    settled = """
    def ours():
        return {t.name for t in threading.enumerate() if "aiocl" in t.name} - {"aiocl-spare"}
    await rt.aclose()
    with anyio.fail_after(60):
        while ours():
            gc.collect()
            await anyio.sleep(0.01)
    print("no thread is left")
    """
    *opening, mixed, kept, left = execute(
        OPEN + "old = x\nassert any(t.name.startswith('aiocl') for t in threading.enumerate())",
        *[OPEN + "program.add(device, 4, None, x);"] * 4,
        "try: program.add(device, 4, None, old)\nexcept ValueError as error: print(error)",
        "print(await old.read(), await x.read())\ndel old",
        settled,
    )
    assert not any(opening)
    assert "another runtime" in shown(mixed)
    assert shown(kept) == "[1 1 1 1] [2 2 2 2]"
    assert shown(left) == "no thread is left"


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT, as Jupyter does elsewhere")
def test_an_interrupt_leaves_the_runtime_usable(execute):
    waiting = """
    import pyopencl as cl
    def interrupt_in(seconds):
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
    gate = cl.UserEvent(device.context)
    op = program.add(device, 4, None, x, wait_for=gate)
    interrupt_in(0.2)
    await op
    """
    # Nearly all of this loop's time is spent inside enqueues.
    enqueuing = """
    before, count = rt.stats().devices[0].kernels, 0
    interrupt_in(0.02)
    while True:
        program.add(device, 4, None, x)
        device.copy(rt.empty(2, "int32"), x[1:3])
        count += 1
    """
    checking = """
    await rt.finish()
    stats = rt.stats()
    ran = stats.devices[0].kernels
    print(stats.pending, ran - before - count in (0, 1), (await x.read() == ran).all())
    """
    _, interrupted, resumed, *rest = execute(
        OPEN,
        waiting,
        "gate.set_status(0)\nawait op\nprint(await x.read())",
        *[enqueuing, checking] * 10,
    )
    assert shown(interrupted) in ("CancelledError", "KeyboardInterrupt")
    assert shown(resumed) == "[2 2 2 2]"
    assert [shown(cell) for cell in rest] == ["KeyboardInterrupt", "0 True True"] * 10


@pytest.mark.anyio
async def test_reprs_say_what_a_handle_is_and_where_its_data_is(rt, program, gates):
    a, b = rt.devices
    x = rt.empty((2, 3), "int32")
    assert repr(rt) == f"<Runtime on {a.name}, {b.name}; 0 pending>"
    assert repr(b) == f"<Device 1: {b.name} ({b.kind})>"
    assert repr(program).startswith("<Program with kernels: ") and "mix_in" in repr(program)
    assert repr(program.mix_in) == "<Kernel mix_in(global const int *x, global int *y)>"
    assert repr(x) == "<Buffer (2, 3) int32, unwritten>"
    assert repr(rt.empty_image((2, 3), "uint8", channels=4)) == "<Image (2, 3, 4) uint8, unwritten>"

    op = program.set(a, 6, None, aiocl.Out(x), 1, wait_for=gates.new())
    assert repr(op) == f"<Op set on {a.name}, held>"
    assert repr(aiocl.In(x)) == f"In(<Buffer (2, 3) int32, on {a.name}>)"
    gates.open()
    await op
    assert repr(op) == f"<Op set on {a.name}, done>"
    op = a.fill(x, 0, wait_for=gates.new())
    op.withdraw()
    assert repr(op) == f"<Op fill on {a.name}, withdrawn>"
    x.release()
    assert repr(x) == "<Buffer (2, 3) int32, released>"


@pytest.mark.anyio
async def test_reprs_work_before_opening_and_after_closing():
    rt = aiocl.Runtime(two_devices())
    assert repr(rt) == "<Runtime, not open>"
    async with rt:
        x = rt.array(ints(3))
        program = await rt.build("kernel void nothing(int k) {}")
        handles = [rt.devices[0], x, x.read(), program, program.nothing]
    assert repr(rt) == "<Runtime, closed>"
    assert all(repr(handle).startswith(f"<{type(handle).__name__} ") for handle in handles)


@pytest.mark.anyio
async def test_numpy_is_told_to_read_a_buffer_first(rt):
    for convert in (np.asarray, bool, rt.array):
        with pytest.raises(TypeError, match=r"await buffer\.read\(\)"):
            convert(rt.array(ints(3)))
