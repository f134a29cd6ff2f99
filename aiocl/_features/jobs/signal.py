"""Waking tasks that wait for a change."""

from __future__ import annotations

import anyio


class Signal:
    """An event that can be set again."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()
