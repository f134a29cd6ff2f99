"""What a command that needs device memory tells about that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

from aiocl._commands.device_state import DeviceState
from aiocl._core.node import Command, Node, Use
from aiocl._core.queued import Queued
from aiocl._core.storage import HostSource, Storage


class Work(Queued):
    __slots__ = ()

    device: DeviceState
    is_series: ClassVar[bool] = False  # Its parts must run in order, and need room only one by one.

    def hold(self, node: Node) -> None:
        """It claims the memory that it lacks, so that no later command takes its room."""
        memory = self.device.memory
        for storage, _, _, _ in self.needs():
            if memory not in storage.blocks and not memory.claim(storage, node):
                self.device.on_shortage(None, 0)

    def drop(self, node: Node) -> None:
        for storage, _, _, _ in self.needs():
            self.device.memory.cancel_claim(storage, node)

    def needs(self) -> Sequence[Use]:
        """The memory that it needs on its device, and what it does to that memory."""
        return self.uses

    # Only the pager asks these.

    def origins(self) -> Sequence[tuple[DeviceState, int, int]]:
        """The ranges of its first use that it fetches from devices, evicted or not."""
        return ()

    def host_source(self) -> HostSource | None:
        """The replica on the host that it does nothing but upload."""
        return None

    def copy_size(self, storage: Storage, lo: int, hi: int, block: range, refused: bool) -> int:
        """The room that it needs to copy a view, if its block has these bytes of the buffer.

        If it has been `refused`, that may have been for a copy that was not foreseen.
        """
        return 0

    def way_to_need_less(self) -> str:
        """What to tell the user if it cannot fit its device."""
        return "Pass views of fewer rows, in several calls"

    def parts(self, nbytes: int) -> Iterator[Command] | None:
        """Commands for ranges of at most `nbytes`, which together do the same, if there are any."""
        return None


def device_of(work: Node | Command) -> DeviceState:
    assert isinstance(work.device, DeviceState)
    return work.device
