"""examples/detector_service.py, over real sockets."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import anyio
import numpy as np
import pytest
from anyio.abc import SocketAttribute

from examples.detector_service import HOST, Detector, Service, ask
from tests.support import ROOT, until

pytestmark = pytest.mark.anyio

SHAPE, REGION = (64, 48), np.s_[4:60, 10:40]
RNG = np.random.default_rng(0)
DARK, FLAT = (
    RNG.uniform(90, 110, SHAPE).astype("float32"),
    RNG.uniform(1, 2, SHAPE).astype("float32"),
)
FLAT[20, 20] = 0
FRAMES = RNG.integers(50, 4000, (40, *SHAPE), "<u2")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextlib.asynccontextmanager
async def serving(rt, **limits):
    service = Service(rt, Detector(rt.array(DARK), rt.array(FLAT), REGION), **limits)
    listener = await anyio.create_tcp_listener(local_host=HOST)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(service.serve, listener)
        yield service, listener.extra(SocketAttribute.local_port)
        service.stop()


def framed(frame):
    return frame.nbytes.to_bytes(4, "little") + frame.tobytes()


async def answers_of(stream):
    return [json.loads(line) for line in b"".join([part async for part in stream]).splitlines()]


def check(answer, frame):
    with np.errstate(all="ignore"):
        roi = np.nan_to_num((frame - DARK) / FLAT, posinf=0, neginf=0).clip(0)[REGION]
    assert answer["peak"] == roi.max() == roi[tuple(answer["at"])]
    np.testing.assert_allclose(answer["profile"], roi.sum(axis=0), rtol=1e-5)


async def test_a_bad_frame_costs_no_other_frame_or_client(rt):
    async def client(port):
        frames = [b"short", *map(bytes, FRAMES[:20]), bytes(1 << 20), b"", *map(bytes, FRAMES[20:])]
        answers = [answer async for answer in ask(port, frames)]
        assert [answer["frame"] for answer in answers] == list(range(43))
        assert [each["frame"] for each in answers if "6,144" in each.get("error", "")] == [
            0,
            21,
            22,
        ]
        for answer, frame in zip(answers[1:21] + answers[23:], FRAMES, strict=True):
            check(answer, frame)

    async with serving(rt, timeout=60) as (_, port), anyio.create_task_group() as clients:
        for _ in range(3):
            clients.start_soon(client, port)
        async with await anyio.connect_tcp(HOST, port) as leaving:
            await leaving.send(framed(FRAMES[0]) * 5)
    assert all(device.kernels for device in rt.stats().devices)


@pytest.mark.parametrize("cause", ["ended within a frame", "No whole frame"])
async def test_a_client_that_stops_within_a_frame(rt, cause):
    async with serving(rt, timeout=0.3) as (_, port), await anyio.connect_tcp(HOST, port) as stream:
        await stream.send(framed(FRAMES[0]) + framed(FRAMES[1])[:100])
        if "ended" in cause:
            await stream.send_eof()
        first, second = await answers_of(stream)
    check(first, FRAMES[0])
    assert cause in second["error"]


async def test_busy_devices_hold_a_client_back_and_stopping_answers_what_was_taken(
    rt, gates, monkeypatch
):
    taken, receive = [], Service._receive

    async def noting(*args):
        taken.append(await receive(*args))
        return taken[-1]

    monkeypatch.setattr(Service, "_receive", noting)
    async with serving(rt, timeout=60, most_clients=1) as (service, port):
        rt.devices[0].write(service._detector.dark, DARK, wait_for=gates.new())
        async with await anyio.connect_tcp(HOST, port) as stream:
            with anyio.move_on_after(0.5) as held_back:
                await stream.send(framed(FRAMES[0]) * 10_000)
            await until(lambda: taken)
            async with await anyio.connect_tcp(HOST, port) as another:
                assert await answers_of(another) == [{"error": "There are too many clients."}]
            service.stop()
            gates.open()
            *answers, last = await answers_of(stream)
    assert "is stopping" in last["error"]
    assert held_back.cancelled_caught and len(answers) == len(taken) < 200
    check(answers[-1], FRAMES[0])


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
def test_the_command_stops_cleanly():
    command = [sys.executable, ROOT / "examples/detector_service.py", "--shape", "16", "16"]
    env = {**os.environ, "AIOCL_DEVICES": "0"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline().startswith("listening on 127.0.0.1:")
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.stdout.read(), server.wait()) == ("stopped\n", 0)
