"""The image service's routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse

import aiocl
from examples import photo_filter
from examples.image_service.budget import Budget
from examples.photo_filter import Pixels
from examples.serving import Limits, make_app, refusal

LIMITS = Limits(max_body=20_000_000, max_requests=16, timeout=30.0)
MAX_PIXELS = 50_000_000
PIXELS_AT_ONCE = 100_000_000
PAGE = Path(__file__).with_name("index.html").read_text(encoding="utf-8")


async def filter_job(device: aiocl.Device, pixels: Pixels) -> tuple[Pixels, aiocl.Device]:
    return await photo_filter.apply_filter(device, pixels), device


@asynccontextmanager
async def open_service(rt: aiocl.Runtime, pixels_at_once: int) -> AsyncIterator[Budget]:
    """Compile for every device now, so that no request pays for it."""
    for device in rt.devices:
        await filter_job(device, np.zeros((64, 64, 4), np.uint8))
    yield Budget(pixels_at_once)


def create_app(
    limits: Limits = LIMITS,
    devices: Any = None,
    max_pixels: int = MAX_PIXELS,
    pixels_at_once: int = PIXELS_AT_ONCE,
) -> FastAPI:
    app = make_app(
        "aiocl photo filter", lambda rt: open_service(rt, pixels_at_once), limits, devices
    )

    @app.get("/")
    async def page() -> HTMLResponse:
        stated = f"{limits.max_body:,} bytes and {max_pixels:,} pixels"
        return HTMLResponse(PAGE.replace("{limits}", stated))

    @app.exception_handler(photo_filter.UnreadableError)
    async def unreadable(request: Request, error: photo_filter.UnreadableError) -> Response:
        status = 413 if isinstance(error, photo_filter.TooLargeError) else 400
        return refusal(status, f"Cannot filter this: {error}.")

    @app.post("/filter")
    async def filter_photo(request: Request) -> Response:
        """The body is a JPEG or PNG file, and so is the answer."""
        data = await request.body()
        count = await anyio.to_thread.run_sync(photo_filter.count_pixels, data, max_pixels)
        async with app.state.service.taking(count):
            return await answer(data)

    async def answer(data: bytes) -> Response:
        pixels = await anyio.to_thread.run_sync(photo_filter.decode, data, max_pixels)
        # A job runs in a scope. It changes nothing shared, so it may be redone elsewhere.
        filtered, device = await app.state.rt.run(
            filter_job, pixels, cost=1 + pixels.size / 1e6, idempotent=True
        )
        kind = "PNG" if data.startswith(b"\x89PNG") else "JPEG"
        name = f"{device.index}: {device.name}".encode("ascii", "replace").decode()
        return Response(
            await anyio.to_thread.run_sync(photo_filter.encode, filtered, kind),
            media_type=f"image/{kind.lower()}",
            headers={"X-Device": name.strip()},
        )

    return app
