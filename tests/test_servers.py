"""The example servers, over HTTP.

Most tests run uvicorn in this process, so that they can hold or break the driver under it.
"""

# ruff: noqa: E402

import asyncio
import contextlib
import dataclasses
import json
import re
import signal
import sys

import numpy as np
import pytest

for module in ("fastapi", "httpx", "PIL", "prometheus_client", "uvicorn"):
    pytest.importorskip(module)

import httpx
import uvicorn

from examples import photo_filter
from examples.image_service import app as image
from examples.search_service import app as search
from tests.support import ROOT, two_devices, until

pytestmark = pytest.mark.asyncio

MATRIX = np.random.default_rng(0).integers(-9, 9, (500, 4)).astype("float32")
PIXELS = photo_filter.generate(90, 60)
PHOTO = photo_filter.encode(PIXELS)
JSON = {"Content-Type": "application/json"}


def client_of(port):
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120)


@contextlib.asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, ws="none"))
    task = asyncio.create_task(server.serve())
    await until(lambda: server.started or task.done())
    try:
        async with client_of(server.servers[0].sockets[0].getsockname()[1]) as client:
            yield client
    finally:
        server.should_exit = True
        await task
    assert not server.lifespan.shutdown_failed


def search_app(**limits):
    return search.create_app(MATRIX, dataclasses.replace(search.LIMITS, **limits), two_devices())


def image_app(devices=1, **limits):
    limits = dataclasses.replace(image.LIMITS, **limits)
    return image.create_app(limits, two_devices()[:devices], max_pixels=10_000)


@contextlib.asynccontextmanager
async def begin_post(client, path, length, first_part=b""):
    """A request that is sent by hand, so that it can stop half way."""
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Content-Length: {length}\r\n\r\n".encode() + first_part)
    with contextlib.closing(writer):
        yield reader, writer


async def until_metric(client, line):
    while line not in (await client.get("/metrics")).text:
        await asyncio.sleep(0.005)


def refused(response, status, cause):
    assert response.status_code == status, response.text
    assert cause in response.json()["detail"]
    return True


async def test_concurrent_searches_equal_numpys_and_see_an_update():
    async with serving(search_app()) as client:
        assert (await client.get("/")).json() == {"rows": 500, "dims": 4}
        matrix = MATRIX.copy()
        matrix[7] = MATRIX[0]
        assert (await client.put("/rows/7", json={"vector": matrix[7].tolist()})).status_code == 204
        matrix[9:12] = MATRIX[1:4]
        bulk = {"first": 9, "vectors": matrix[9:12].tolist()}
        assert (await client.put("/rows", json=bulk)).status_code == 204
        assert refused(await client.put("/rows", json=bulk | {"first": 498}), 422, "not among")
        responses = await asyncio.gather(
            *(client.post("/search", json={"vector": q.tolist(), "k": 5}) for q in MATRIX[:20])
        )
    for query, response in zip(MATRIX, responses, strict=False):
        distances = ((matrix - query) ** 2).sum(axis=1)
        rows = np.argsort(distances, kind="stable")[:5]
        assert response.json() == {"rows": rows.tolist(), "distances": distances[rows].tolist()}


async def test_a_bad_query_or_row_gets_a_4xx_that_names_the_cause():
    causes = {
        '{"vector": [1, 2, 3]}': "length 4, not 3",
        '{"vector": []}': "length 4, not 0",
        '{"vector": [1, 2, 3, NaN]}': "NaN",
        '{"vector": [1, 2, 3, 1e999]}': "infinity",
        '{"vector": [1, 2, 3, 1e30]}': "beyond",
        '{"vector": [1, 2, 3, "4"]}': "vector.3",
        '{"vector": NaN}': "list",
        '{"vector": [1, 2': "JSON",
        "{}": "vector",
        "": "body",
    }
    good = {"vector": [1, 2, 3, 4]}
    async with serving(search_app()) as client:
        for body, cause in causes.items():
            assert refused(await client.post("/search", content=body, headers=JSON), 422, cause)
            assert refused(await client.put("/rows/0", content=body, headers=JSON), 422, cause)
        for k in (0, 101):
            assert refused(await client.post("/search", json={**good, "k": k}), 422, "1 to 100")
        for row in (-1, 500):
            assert refused(await client.put(f"/rows/{row}", json=good), 422, "0 to 499")
        assert refused(await client.post("/search", data=good), 415, "Content-Type")
        found = await client.post("/search", json={"vector": MATRIX[0].tolist(), "k": 1})
        assert found.json() == {"rows": [0], "distances": [0]}


async def test_a_photo_comes_back_filtered_in_its_own_format():
    async with serving(image_app(devices=2)) as client:
        assert "10,000 pixels" in (await client.get("/")).text
        responses = await asyncio.gather(*(client.post("/filter", content=PHOTO) for _ in range(8)))
        jpeg = await client.post("/filter", content=photo_filter.encode(PIXELS, "JPEG"))
        await until_metric(client, 'request_seconds_count{status="200"} 9.0')
    for response in responses:
        assert response.headers["Content-Type"] == "image/png"
        assert response.headers["X-Device"][0] in "01"
        assert (photo_filter.decode(response.content) == photo_filter.reference(PIXELS)).all()
    assert jpeg.headers["Content-Type"] == "image/jpeg"
    assert photo_filter.decode(jpeg.content).shape == PIXELS.shape


async def test_a_bad_upload_gets_a_4xx_that_names_the_cause():
    large = photo_filter.encode(np.zeros((101, 100, 4), "uint8"))

    async def chunks():
        for _ in range(3):
            yield bytes(20_000)

    async with serving(image_app(max_body=50_000)) as client:
        for body, status, cause in [
            (b"", 400, "empty"),
            (b"a shopping list", 400, "not a JPEG or PNG"),
            (PHOTO[: len(PHOTO) // 2], 400, "damaged"),
            (large, 413, "10,000 pixels"),
            (bytes(50_001), 413, "50,000 bytes"),
            (chunks(), 413, "50,000 bytes"),
        ]:
            assert refused(await client.post("/filter", content=body), status, cause)
        async with begin_post(client, "/filter", 10**9) as (reader, _):
            assert b"413" in await reader.readline()  # Before any of the body is sent.
        assert (await client.post("/filter", content=PHOTO)).status_code == 200


async def test_overload_gets_a_503_while_accepted_requests_wait(faults):
    query = {"vector": [1, 2, 3, 4]}
    async with serving(search_app(max_requests=3, timeout=120)) as client:
        with faults.latch():
            accepted = asyncio.gather(*(client.post("/search", json=query) for _ in range(3)))
            await until_metric(client, "requests_active 3.0")
            response = await client.post("/search", json=query)
            assert refused(response, 503, "Overloaded")
            assert response.headers["Retry-After"] == "1"
            assert (await client.get("/healthz")).status_code == 200
        assert [response.status_code for response in await accepted] == [200] * 3
        assert (await client.post("/search", json=query)).status_code == 200


@pytest.mark.parametrize("ending", ["disconnect", "timeout"])
async def test_a_disconnect_or_timeout_withdraws_the_held_work(faults, ending):
    app = image_app(timeout=1 if ending == "timeout" else 120)
    async with serving(app) as client:
        rt = app.state.rt
        before = rt.stats().devices[0]
        with faults.latch():
            async with begin_post(client, "/filter", len(PHOTO), PHOTO) as (reader, _):
                await until(lambda: rt.stats().devices[0].kernels > before.kernels)
                if ending == "timeout":
                    assert b"504" in await reader.readline()
            await until_metric(client, f'status="{504 if ending == "timeout" else 499}"')
        await rt.finish()
        after = rt.stats().devices[0]
        assert after.kernels - before.kernels < 5
        assert after.bytes_out == before.bytes_out
        await until_metric(client, "requests_active 0.0")


async def test_the_service_outlives_one_device_and_healthz_fails_with_the_last(faults):
    app = image_app(devices=2)
    async with serving(app) as client:
        first, second = app.state.rt.devices
        faults.lose(first)
        while not first.lost:
            assert (await client.post("/filter", content=PHOTO)).status_code == 200
        assert (await client.get("/healthz")).json() == {"devices": [second.name]}
        faults.lose(second)
        assert refused(await client.post("/filter", content=PHOTO), 503, "lost")
        assert refused(await client.get("/healthz"), 503, "lost")
        metrics = (await client.get("/metrics")).text
        assert re.findall(r"^aiocl_device_up.* (\S+)$", metrics, re.M) == ["0.0", "0.0"]


@contextlib.asynccontextmanager
async def command(name, *arguments):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", f"examples.{name}", "--port", "0", *arguments),
        cwd=ROOT,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def log_line(process, pattern):
    log = ""
    async for line in process.stderr:
        log += line.decode()
        if match := re.search(pattern, log):
            return match
    pytest.fail(log)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
@pytest.mark.parametrize("name", ["image_service", "search_service"])
async def test_one_command_starts_it_and_sigterm_finishes_accepted_requests(name, tmp_path):
    path, body, arguments = "/filter", PHOTO, []
    if name == "search_service":
        np.save(tmp_path / "my matrix.npy", MATRIX)
        path, body = "/search", json.dumps({"vector": [1, 2, 3, 4]}).encode()
        arguments = [tmp_path / "my matrix.npy"]
    async with command(name, "--timeout", "60", *arguments) as process:
        port = int((await log_line(process, r"http://127\.0\.0\.1:(\d+)"))[1])
        async with client_of(port) as client, begin_post(client, path, len(body)) as streams:
            await until_metric(client, "requests_active 1.0")
            process.send_signal(signal.SIGTERM)
            await log_line(process, "Waiting for connections to close")
            streams[1].write(body)
            assert (await streams[0].read()).startswith(b"HTTP/1.1 200")
        assert b"Traceback" not in await process.stderr.read()
        assert await process.wait() == 0


async def test_a_file_that_is_no_matrix_is_named(tmp_path):
    (tmp_path / "notes.npy").write_text("not an array")
    async with command("search_service", tmp_path / "notes.npy") as process:
        await log_line(process, r"cannot use .*notes\.npy")
        assert await process.wait() == 2


async def test_a_vector_of_strings_is_refused_at_its_first():
    with pytest.raises(ValueError, match="1 validation error"):
        search.Query(vector=["a"] * 1000)


async def test_pictures_are_admitted_by_their_pixels(monkeypatch):
    real, running, most = image.filter_job, [], []

    async def noting(device, pixels):
        running.append(None)
        most.append(len(running))
        await asyncio.sleep(0.05)
        try:
            return await real(device, pixels)
        finally:
            running.pop()

    monkeypatch.setattr(image, "filter_job", noting)
    for pixels, expected in [(2 * 90 * 60, 2), (100, 1)]:
        app = image.create_app(devices=two_devices()[:1], pixels_at_once=pixels)
        async with serving(app) as client:
            most.clear()
            posts = [client.post("/filter", content=PHOTO) for _ in range(6)]
            assert {response.status_code for response in await asyncio.gather(*posts)} == {200}
        assert max(most) == expected
