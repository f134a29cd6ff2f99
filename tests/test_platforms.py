"""Machines with one device, other ways to choose one, and a loader that cannot be found."""

import subprocess
import sys

import pyopencl as cl
import pytest

import aiocl
from aiocl._driver import discovery, loader
from tests.support import ROOT, run_python, two_devices

LIKE_A_MAC = """
import pytest, runpy, sys
from aiocl._driver import discovery
from tests.support import lacks_doubles
one = discovery.find_devices()[:1]
discovery.installed, discovery._partition = lambda: one, lambda device, cores: (device,)
lacks_doubles(pytest.MonkeyPatch())
"""


def test_a_device_that_cannot_be_split_is_repeated_only_on_request(monkeypatch):
    monkeypatch.setattr(discovery, "_partition", lambda device, cores: (device,))
    one = two_devices()[:1]
    assert aiocl.find_devices(one, at_least=3, repeat=True) == one * 3
    with pytest.raises(aiocl.NoDeviceError, match="repeat=True"):
        aiocl.find_devices(one, at_least=2)


@pytest.mark.parametrize(
    "command",
    [
        "tests/test_docs.py README.md",
        "tests/test_docs.py docs/tutorial.md",
        "tests/test_docs.py docs/data.md",
        "examples/two_devices.py",
        "examples/where_is_my_data.py",
        "examples/photo_pipeline.py",
    ],
)
def test_it_runs_on_one_device_without_doubles(command, tmp_path):
    arguments = [str(ROOT / each) for each in command.split()]
    child = run_python(
        f"{LIKE_A_MAC}\nimport os; os.chdir({str(tmp_path)!r}); sys.argv = {arguments}\n"
        "sys.path.append(os.path.dirname(sys.argv[0]))\n"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    assert child.returncode == 0, child.stderr


def test_pyopencl_ctx_chooses_unless_something_else_does(monkeypatch):
    monkeypatch.delenv("AIOCL_DEVICES", raising=False)
    every = aiocl.find_devices()
    platform = cl.get_platforms().index(every[-1].platform)
    monkeypatch.setenv("PYOPENCL_CTX", f"{platform}:0")
    assert aiocl.find_devices() == cl.choose_devices(interactive=False)
    monkeypatch.setenv("PYOPENCL_CTX", "abacus")
    with pytest.raises(aiocl.NoDeviceError, match="PYOPENCL_CTX='abacus'"):
        aiocl.find_devices()
    assert aiocl.find_devices("") == every
    monkeypatch.setenv("AIOCL_DEVICES", "gpu,accelerator,cpu")
    assert aiocl.find_devices() == every


def test_the_loader_that_pyopencl_links_is_found():
    assert loader.LOADER is not None


def test_without_the_loader_pyopencls_own_calls_serve():
    child = run_python("""
        import ctypes, numpy, pyopencl, pytest
        real, ctypes.CDLL = ctypes.CDLL, lambda path: real(path + ".missing")
        import aiocl
        ctypes.CDLL = real
        from aiocl._core import progress
        from aiocl._driver import loader
        from tests.support import SOURCE, fills_reach, ints, two_devices
        progress._LATE = -1  # The loop always seems to be away, so copies would keep the GIL.
        fills_reach(pytest.MonkeyPatch(), 64)
        for debug in False, True:
            with aiocl.Runtime(two_devices(), debug=debug) as rt:
                a, program, x = rt.devices[0], rt.wait(rt.build(SOURCE)), rt.empty(99, "int32")
                a.fill(x, 5), a.write(x[:9], ints(9))
                with rt.record() as step:
                    program.add(a, (99,), None, x, 1), program.add(a, (99,), None, x, 2)
                step.replay(300)
                print(loader.LOADER, x.get()[[8, -1]])
    """)
    assert child.stdout == "None [908 905]\n" * 2, child.stderr


def test_make_py_lists_its_commands():
    child = subprocess.run([sys.executable, ROOT / "make.py"], capture_output=True, text=True)
    assert child.returncode == 1 and "demo " in child.stderr
