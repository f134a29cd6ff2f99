"""Talking to a client, whose loop is the caller's own or runs in another thread."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from distributed import Client

_ATTEMPTS = 3
_PARTING_SECONDS = 5.0  # A cluster that has stopped answering must not hold up an exit.


class Link:
    def __init__(self, what: str, client: Client) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"{what}: client must be a distributed.Client, not {client!r}.")
        if client.status != "running":
            raise ValueError(
                f"{what}: the client is {client.status}. "
                "Use it inside `async with Client(..., asynchronous=True)`."
            )
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            raise RuntimeError(f"{what}: Dask needs asyncio or uvloop, and not trio.") from None
        self.client: Any = client

    def start(self, call: Callable[[], Awaitable[Any]]) -> asyncio.Future[Any]:
        """Run `call` on the client's loop, where every client's methods are awaitable.

        Never cancel the future: the client shares one request among all who are gathering.
        """

        async def run() -> Any:
            return await call()

        loop = self.client.loop.asyncio_loop
        future = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    async def ask(self, call: Callable[[], Awaitable[Any]]) -> Any:
        return await asyncio.shield(self.start(call))

    async def register(self, plugin: object) -> None:
        """The scheduler's broadcast fails if any worker dies under it, so try again."""
        for left in reversed(range(_ATTEMPTS)):
            try:
                await self.ask(lambda: self.client.register_plugin(plugin))
                return
            except OSError:
                if not left:
                    raise

    @staticmethod
    async def part(*farewells: asyncio.Future[Any]) -> None:
        """Wait for the last requests of a call, even a cancelled one, whatever comes of them."""
        with anyio.CancelScope(shield=True):
            await asyncio.wait(farewells, timeout=_PARTING_SECONDS)
