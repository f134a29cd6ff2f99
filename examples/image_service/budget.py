"""Admitting pictures by their pixels: a file of 200 kB can take more than 1 GiB to filter."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio


class Budget:
    """Takers wait in order. One that wants more than the total gets all of it."""

    def __init__(self, total: int) -> None:
        self._total = self._left = total
        self._turn = anyio.Lock()
        self._freed = anyio.Event()

    @asynccontextmanager
    async def taking(self, amount: int) -> AsyncIterator[None]:
        amount = min(amount, self._total)
        async with self._turn:
            while self._left < amount:
                self._freed = anyio.Event()
                await self._freed.wait()
            self._left -= amount
        try:
            yield
        finally:
            self._left += amount
            self._freed.set()
