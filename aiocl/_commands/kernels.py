"""A kernel as one device has it, and setting its arguments."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from aiocl._build.limits import Limits
from aiocl._commands.device import DeviceState
from aiocl._core.node import Node
from aiocl._core.pace import UNKNOWN, Pace
from aiocl._driver import api, bare
from aiocl._driver.images import SamplerSpec
from aiocl._features.speed import Speed
from aiocl._memory.storage import Storage


@dataclass(frozen=True, slots=True)
class LocalBytes:
    """As an argument: this much local memory."""

    size: int


@dataclass(frozen=True, slots=True)
class SamplerValue:
    """As an argument: a sampler with these settings."""

    spec: SamplerSpec


class Entry(Pace):
    """One kernel on one device."""

    __slots__ = (
        "_costly",
        "_kernels",
        "device",
        "for_bands",
        "limits",
        "name",
        "pointers",
        "spares",
        "speeds",
        "with_offsets",
    )

    def __init__(
        self, device: DeviceState, name: str, kernels: dict[str, api.RawKernel], limits: Limits
    ) -> None:
        # A first launch may wait inside the driver for the running kernel (NVIDIA resizes
        # its stacks), so it goes into an empty queue.
        super().__init__(UNKNOWN, depth=1)
        self.device = device
        self.limits = limits
        # The twin that takes an offset after its arguments for each of its `pointers`.
        # An edited kernel behind a prelude is its own.
        self.with_offsets: Entry | None = None
        self.pointers: list[int] = []
        self.for_bands: dict[str, Entry] = {}  # Its twins that were built behind each prelude.
        self.speeds: dict[int, Speed] = {}  # For the cost model, by the size of a launch.
        self.name = name
        self._kernels: dict[str, Any] = kernels  # Emptied when the program is released.
        self.spares: list[str] = []  # The keys there of objects that were borrowed, and are free.
        self._costly: dict[int, object] = {}  # The last values that pyopencl is slow to set.

    def bind(self, node: Node, values: list[Any]) -> api.RawKernel:
        """Set the arguments. Each is a Storage, bytes, LocalBytes, SamplerValue, None or memory.

        The kernel holds no reference to them, so `values` must live until it is enqueued.
        """
        kernel: api.RawKernel = self._kernels[self.name]
        memory = self.device.memory
        index = -1
        for value in values:
            index += 1
            kind = type(value)
            if kind is Storage:
                storage: Storage = value
                block = storage.blocks.get(memory)
                api.set_object(kernel, index, (block or memory.block_of(storage, node, 0)).mem)
            elif kind is bytes:
                api.set_bytes(kernel, index, value)
            elif kind is LocalBytes or kind is SamplerValue:
                if value is not self._costly.get(index):
                    local = kind is LocalBytes
                    made = api.LocalMemory(value.size) if local else self.device.sampler(value.spec)
                    api.set_object(kernel, index, made)
                    self._costly[index] = value
            elif value is None:
                api.set_null(kernel, index)
            else:
                api.set_object(kernel, index, value)
        return kernel

    def borrow(self) -> str:
        """The key of a kernel object for one user. Any thread may put it among the `spares`."""
        if self.spares:
            return self.spares.pop()
        key = f"{self.name} {len(self._kernels)}"
        self._kernels[key] = bare.Kernel(self._kernels[self.name])
        return key

    def bind_borrowed(self, key: str, values: list[Any]) -> bare.Kernel:
        """`bind`, for that object. Each Storage must have its block."""
        kernel: bare.Kernel = self._kernels[key]
        kernel.bind([self._plain(value) for value in values])
        return kernel

    def _plain(self, value: Any) -> object:
        if type(value) is Storage:
            return value.blocks[self.device.memory].mem
        if type(value) is SamplerValue:
            return self.device.sampler(value.spec)
        return value.size if type(value) is LocalBytes else value
