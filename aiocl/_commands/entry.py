"""A kernel as one device has it, and setting its arguments."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from aiocl._build import offsets
from aiocl._build.limits import Limits
from aiocl._build.signatures import Parameter
from aiocl._commands.device_state import DeviceState
from aiocl._core.node import Node
from aiocl._core.pace import UNKNOWN, Pace
from aiocl._driver import api, bare
from aiocl._driver.images import SamplerSpec

Memories = dict[int, api.Memory]  # By the position of an argument.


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
        "__weakref__",
        "_buffers",
        "_calls",
        "_numbers",
        "_others",
        "alignment",
        "device",
        "for_bands",
        "kept",
        "kernels",
        "limits",
        "name",
        "pointers",
        "spares",
        "with_offsets",
    )

    def __init__(
        self,
        device: DeviceState,
        name: str,
        kernels: dict[str, api.RawKernel],
        limits: Limits,
        signature: tuple[Parameter, ...],
    ) -> None:
        # A first launch may wait inside the driver for the running kernel (NVIDIA resizes
        # its stacks), so it never goes behind a long one.
        super().__init__(UNKNOWN, depth=1)
        self.device = device
        self.limits = limits
        self.name = name
        # The twin that takes an offset after its arguments for each of its `pointers`.
        # An edited kernel behind a prelude is its own.
        self.with_offsets: Entry | None = None
        self.pointers: list[int] = []
        self.alignment = offsets.ALIGNMENT  # Of those offsets.
        self.for_bands: dict[str, Entry] = {}  # Its twins that were built behind each prelude.
        self.kernels: dict[str, Any] = kernels  # Emptied when the program is released.
        self.spares: list[Entry] = []  # Those that were borrowed, and are free.
        self._calls: Any = api  # The module whose functions set its arguments.
        # The positions of each kind of argument.
        self._buffers = [at for at, parameter in enumerate(signature) if parameter.takes_data]
        self._others = [
            at
            for at, each in enumerate(signature)
            if each.space == "local" or each.type == "sampler_t"
        ]
        self._numbers = sorted({*range(len(signature))} - {*self._buffers, *self._others})
        self.kept: dict[int, object] = {}  # Those others, as they were last set.

    def take_offsets(self, pointers: list[int], alignment: int) -> None:
        first = len(self._buffers) + len(self._others) + len(self._numbers)
        self.pointers, self.alignment = pointers, alignment
        self._numbers += range(first, first + len(pointers))

    def bind(self, node: Node, values: Sequence[Any], given: Memories | None) -> Any:
        """Set the arguments. A value is a Storage, None, bytes, LocalBytes or a SamplerValue, but
        some buffers' positions may be `given` other memory.

        The kernel holds no reference to those, so they must live until it is enqueued.
        """
        kernel, memory, calls = self.kernels[self.name], self.device.memory, self._calls
        for at in self._buffers:
            storage = values[at]
            if given is not None and at in given:
                calls.set_object(kernel, at, given[at])
            elif storage is None:
                calls.set_null(kernel, at)
            else:
                block = storage.blocks.get(memory) or memory.block_of(storage, node, 0)
                calls.set_object(kernel, at, block.mem)
        for at in self._numbers:
            calls.set_bytes(kernel, at, values[at])
        for at in self._others:
            if values[at] is not self.kept.get(at):
                self.keep(at, values[at])
        return kernel

    def keep(self, at: int, value: LocalBytes | SamplerValue) -> None:
        """Set an argument of a kind that pyopencl is slow to set."""
        local = isinstance(value, LocalBytes)
        made = api.LocalMemory(value.size) if local else self.device.sampler(value.spec)  # type: ignore[union-attr]
        self._calls.set_object(self.kernels[self.name], at, made)
        self.kept[at] = value

    def borrow(self) -> Entry:
        """A copy for one user, whose kernel object keeps its arguments between launches. Any thread
        may put it among the `spares`."""
        if self.spares:
            return self.spares.pop()
        own, original = copy.copy(self), self.kernels[self.name]
        own.name = f"{self.name} {len(self.kernels)}"
        own._calls, own.kept, own.spares, own.with_offsets, own.for_bands = bare, {}, [], None, {}
        kernel = self.kernels[own.name] = bare.KernelObject(original)
        if original.num_args and not (self._buffers or self._others or self._numbers):
            bare.set_bytes(kernel, 0, bytes(4))  # The parameter that pads an empty signature.
        return own
