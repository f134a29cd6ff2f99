"""The HTTP half of the search benchmark. Run as a program, it is one of the two servers."""

from __future__ import annotations

import asyncio
import contextlib
import json
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Report, Row, main_device
from benchmarks.search import CALLERS, Floats, RawIndex, make_matrix

ROUNDS = 3
SECONDS = 1.0
OVERLOAD_SECONDS = 4.0
MAX_CONNECTIONS = 800  # Below the usual limit on open files.


class Client:
    """The least that speaks HTTP: a library would be slower than the server that it measures."""

    def __init__(self, port: int, query: Floats) -> None:
        body = json.dumps({"vector": query.tolist()})
        self.request = (
            "POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}"
        ).encode()
        self.port = port
        self.idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self.room = asyncio.Semaphore(MAX_CONNECTIONS)
        self.latencies: list[float] = []
        self.refused = 0

    async def ask(self, since: float) -> None:
        async with self.room:
            reader, writer = (
                self.idle.pop()
                if self.idle
                else await asyncio.open_connection("127.0.0.1", self.port)
            )
            writer.write(self.request)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
            self.idle.append((reader, writer))
        if head.startswith(b"HTTP/1.1 200"):
            self.latencies.append(time.perf_counter() - since)
        elif head.startswith(b"HTTP/1.1 503"):
            self.refused += 1
        else:
            raise AssertionError(head + body)

    async def saturate(self) -> float:
        """Each caller asks again when it has its answer. Returns requests/s."""
        start, before = time.perf_counter(), len(self.latencies)

        async def caller() -> None:
            while (now := time.perf_counter()) < start + SECONDS:
                await self.ask(now)

        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        self.hang_up()
        return (len(self.latencies) - before) / (time.perf_counter() - start)

    async def flood(self, rate: float) -> None:
        """Requests come on time whatever the server does, and are timed from then."""
        start = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for number in range(int(rate * OVERLOAD_SECONDS)):
                due = start + number / rate
                if due > time.perf_counter():
                    await asyncio.sleep(due - time.perf_counter())
                tasks.create_task(self.ask(due))
        self.hang_up()

    def hang_up(self) -> None:
        while self.idle:
            self.idle.pop()[1].close()

    def milliseconds(self, percentile: float) -> float:
        return 1e3 * float(np.percentile(self.latencies, percentile))


@contextlib.contextmanager
def server(threads: int) -> Iterator[int]:
    """The aiocl service, or with `threads`, the baseline. Gives its port."""
    command = [sys.executable, "-m", "benchmarks.search_http", str(threads)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as child:
        try:
            yield int(child.stdout.readline())
        finally:
            child.terminate()


async def compare(report: Report, query: Floats, threads: int) -> None:
    with server(0) as port, server(threads) as raw_port:
        for each in (port, raw_port):
            await Client(each, query).saturate()  # Waits for the start, and warms up.
        clients = {"aiocl": Client(port, query), "to_thread": Client(raw_port, query)}
        rounds = [[await client.saturate() for client in clients.values()] for _ in range(ROUNDS)]
        rates = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
        flooded = Client(port, query)
        await flooded.flood(2 * rates[0])

    detail = "; ".join(
        f"{name} {rate:,.0f}/s, p50 {c.milliseconds(50):.1f} ms, p99 {c.milliseconds(99):.1f} ms"
        for (name, c), rate in zip(clients.items(), rates, strict=True)
    )
    report(Row("search over HTTP: requests/s / to_thread", rates[0] / rates[1], detail=detail))
    # The server admits twice CALLERS. With no limit, the wait would grow to OVERLOAD_SECONDS.
    report(
        Row(
            "search over HTTP: p99 at twice capacity / at capacity",
            flooded.milliseconds(99) / clients["aiocl"].milliseconds(99),
            target="<= 4",
            detail=f"p99 {flooded.milliseconds(99):.1f} ms for {len(flooded.latencies):,} "
            f"accepted; {flooded.refused:,} got 503",
        )
    )


def serve(threads: int) -> None:
    import uvicorn

    from examples.search_service.app import create_app

    device = main_device()
    matrix = make_matrix(device)
    app = create_app(matrix, devices=[device])

    @contextlib.asynccontextmanager
    async def raw_lifespan(_: object) -> AsyncIterator[None]:
        app.state.service = RawIndex(device, matrix, threads)
        yield

    if threads:
        app.router.lifespan_context = raw_lifespan
    # Naming the protocol makes asyncio turn off Nagle's algorithm, as for uvicorn's own socket.
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(MAX_CONNECTIONS)
        print(listener.getsockname()[1], flush=True)
        config = uvicorn.Config(app, loop="asyncio", log_level="warning", timeout_keep_alive=60)
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    serve(int(sys.argv[1]))
