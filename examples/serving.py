"""What the example servers share: limits, timeouts, disconnects, health and metrics."""

import argparse
import math
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio
import prometheus_client as prometheus
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import aiocl

CLIENT_LEFT = 499  # Never sent. It stands for a disconnect in the metrics, as in nginx's logs.


@dataclass(frozen=True)
class Limits:
    max_body: int
    max_requests: int
    timeout: float


def refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, {"Retry-After": "1"} if status == 503 else None)


class Guard:
    """Admits each POST and PUT, and cancels it at its deadline or when its client leaves.

    A server does not cancel a handler on a disconnect. Once this does, the `rt.scope()` round
    the handler's work withdraws what the device has not begun.
    """

    def __init__(
        self, app: ASGIApp, limits: Limits, registry: prometheus.CollectorRegistry
    ) -> None:
        self.app = app
        self.limits = limits
        self.active = 0
        self.seconds = prometheus.Histogram(
            "request_seconds", "Time to answer", ["status"], registry=registry
        )
        gauge = prometheus.Gauge("requests_active", "Accepted and unanswered", registry=registry)
        gauge.set_function(lambda: self.active)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] not in ("POST", "PUT"):
            return await self.app(scope, receive, send)
        limits, start, status = self.limits, time.perf_counter(), 500
        deadline = anyio.move_on_after(limits.timeout)

        async def respond(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, deadline.deadline = message["status"], math.inf
            await send(message)

        try:
            if int(dict(scope["headers"]).get(b"content-length", 0)) > limits.max_body:
                await self._too_large()(scope, receive, respond)
            elif self.active >= limits.max_requests:
                detail = f"Overloaded: {self.active} requests are in progress."
                await refusal(503, detail)(scope, receive, respond)
            else:
                self.active += 1
                try:
                    with deadline:
                        if not await self._handle(scope, receive, respond) and status == 500:
                            status = CLIENT_LEFT
                finally:
                    self.active -= 1
                if deadline.cancelled_caught:
                    detail = f"No answer within {limits.timeout:g} s."
                    await refusal(504, detail)(scope, receive, respond)
        finally:
            self.seconds.labels(status).observe(time.perf_counter() - start)

    def _too_large(self) -> Response:
        return refusal(413, f"The body is over the limit of {self.limits.max_body:,} bytes.")

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Returns whether the client stayed to the end."""
        body, more = bytearray(), True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return False
            body += message.get("body", b"")
            more = message.get("more_body", False)
            if len(body) > self.limits.max_body:  # A chunked body declares no length.
                await self._too_large()(scope, receive, send)
                return True
        unread = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await anyio.Event().wait()

        async def cancel_on_disconnect() -> None:
            await receive()  # After the body, there is no other message.
            tasks.cancel_scope.cancel()

        stayed = False
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_on_disconnect)
            await self.app(scope, replay, send)
            stayed = True
            tasks.cancel_scope.cancel()
        return stayed


@dataclass(eq=False)
class RuntimeMetrics:
    rt: aiocl.Runtime

    def collect(self) -> Iterator[Metric]:
        stats = self.rt.stats()
        yield GaugeMetricFamily("aiocl_pending_ops", "Ops that are not done", stats.pending)
        labels = ["device", "name"]
        up = GaugeMetricFamily("aiocl_device_up", "0 once it is lost", labels=labels)
        memory = GaugeMetricFamily("aiocl_memory_bytes", "In live buffers", labels=labels)
        kernels = CounterMetricFamily("aiocl_kernels", "Launches", labels=labels)
        for device, counts in zip(self.rt.devices, stats.devices, strict=True):
            values = [str(device.index), device.name]
            up.add_metric(values, not device.lost)
            memory.add_metric(values, counts.memory_used)
            kernels.add_metric(values, counts.kernels)
        yield from (up, memory, kernels)


def make_app(
    title: str,
    open_service: Callable[[aiocl.Runtime], AbstractAsyncContextManager[Any]],
    limits: Limits,
    devices: Any = None,
) -> FastAPI:
    """An app with /healthz and /metrics. Handlers find the service at `app.state.service`."""
    registry = prometheus.CollectorRegistry()
    prometheus.ProcessCollector(registry=registry)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with aiocl.Runtime(devices) as rt, open_service(rt) as service:
            app.state.rt, app.state.service = rt, service
            registry.register(RuntimeMetrics(rt))
            yield

    app = FastAPI(title=title, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.add_middleware(Guard, limits=limits, registry=registry)

    @app.exception_handler(aiocl.Error)
    async def runtime_error(request: Request, error: aiocl.Error) -> Response:
        passing = aiocl.OverloadedError | aiocl.OutOfMemoryError | aiocl.DeviceLostError
        return refusal(503 if isinstance(error, passing) else 500, str(error))

    @app.get("/healthz")
    async def healthz() -> Response:
        working = [device.name for device in app.state.rt.devices if not device.lost]
        if not working:
            return refusal(503, "Every device has been lost. Restart the process.")
        return JSONResponse({"devices": working})

    @app.get("/metrics")
    async def metrics() -> Response:
        text = prometheus.generate_latest(registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    return app


def positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, not {text}")
        return kind(text)

    return number


def command_line(name: str, description: str | None, limits: Limits) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m examples.{name}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on")
    add("--port", type=int, default=8000, help="0 picks a free one")
    add("--devices", help="gpu, cpu or part of a name")
    add("--max-body", type=positive(int), default=limits.max_body, help="bytes; more gets 413")
    add("--max-requests", type=positive(int), default=limits.max_requests, help="more get 503")
    add("--timeout", type=positive(float), default=limits.timeout, help="seconds until a 504")
    return parser


def limits_of(options: argparse.Namespace) -> Limits:
    return Limits(options.max_body, options.max_requests, options.timeout)


def serve(app: FastAPI, options: argparse.Namespace) -> None:
    """Run until SIGTERM or Ctrl-C, then finish the accepted requests."""
    # After its orderly shutdown uvicorn raises the signal again, which would read as a crash.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.run(
        app,
        host=options.host,
        port=options.port,
        # When it is busy, uvloop accepts connections slowly. They would queue unseen by Guard.
        loop="asyncio",
        lifespan="on",
        access_log=False,
        timeout_graceful_shutdown=math.ceil(options.timeout) + 1,
    )
