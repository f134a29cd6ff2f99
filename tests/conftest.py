"""Fixtures. Async tests are marked `anyio`, and so run on asyncio, uvloop and trio."""

import asyncio
import gc
import os
from dataclasses import replace
from importlib.util import find_spec

os.environ.setdefault("POCL_AFFINITY", "1")  # Makes PoCL's sub-devices really independent.

import pytest

import aiocl
from aiocl._commands import device_state
from tests.support import (
    SOURCE,
    UNDER_WINE,
    Faults,
    Gates,
    imitate_gpu,
    reuse_nvidia_contexts,
    two_devices,
)

if os.environ.get("AIOCL_TEST_REUSE_CONTEXTS") == "1":
    reuse_nvidia_contexts()

LOOPS = [pytest.param("asyncio", id="asyncio"), pytest.param("trio", id="trio")]
if find_spec("uvloop"):
    LOOPS.append(pytest.param(("asyncio", {"use_uvloop": True}), id="uvloop"))


def pytest_collection_modifyitems(items):
    for item in items if UNDER_WINE else ():
        if "trio" in item.name or item.path.name == "test_balancer.py":
            item.add_marker(pytest.mark.skip(reason="trio does not start under Wine"))


def pytest_report_header():
    return "devices: " + ", ".join(device.name for device in two_devices())


@pytest.fixture(params=LOOPS)
def anyio_backend(request):
    return request.param


@pytest.fixture(autouse=True)
def minus_5_is_final(monkeypatch):
    """Tests inject it as a plain failure, which an unknown GPU would take for a shortage."""
    real = device_state.quirks_of
    monkeypatch.setattr(device_state, "quirks_of", lambda d: replace(real(d), vague_shortage=False))


@pytest.fixture
def caplog(caplog):
    """The futures that an earlier test has dropped log their failures when they are collected."""
    gc.collect()
    return caplog


@pytest.fixture
def gates():
    """`gates.new()` makes an event that holds an Op back until `gates.open()`."""
    gates = Gates()
    yield gates
    gates.open()


@pytest.fixture
def faults(monkeypatch):
    return Faults(monkeypatch)


@pytest.fixture
def like_a_gpu(monkeypatch):
    """Name it before `rt`, and the CPU devices are driven as a discrete GPU is."""
    imitate_gpu(monkeypatch)


@pytest.fixture(params=["native", "like_a_gpu"])
def either_driver(request, monkeypatch):
    """Run once on the devices as they are, and once driven as a discrete GPU is."""
    if request.param == "like_a_gpu":
        imitate_gpu(monkeypatch)


@pytest.fixture
async def rt(anyio_backend, gates, request):
    """A runtime on two devices. A stray exception in the loop fails the test."""
    stray = []
    if anyio_backend != "trio":
        asyncio.get_running_loop().set_exception_handler(lambda _, context: stray.append(context))
    limits = request.node.get_closest_marker("limits")
    async with aiocl.Runtime(two_devices(), **(limits.kwargs if limits else {})) as runtime:
        yield runtime
        gates.open()
    assert not stray


@pytest.fixture
async def program(rt):
    return await rt.build(SOURCE)
