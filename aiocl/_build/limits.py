"""The sizes and the local memory that a kernel allows on a device."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from aiocl._build.signatures import required_group
from aiocl._driver import api
from aiocl._driver.quirks import least_local_memory

Size = tuple[int, ...]

_LOCAL_SLACK = 64  # NVIDIA reports a few bytes more than the kernel declares.


@dataclass(frozen=True, slots=True)
class Limits:
    group_size: int  # The most work-items in a group,
    sides: Size  # and along each of its dimensions.
    required: Size  # Its `reqd_work_group_size`, if it has one.
    own_local_memory: int  # For the `local` variables that it declares.
    declares_local: bool  # The driver tells of some, however small.

    def default_group(self, dimensions: int) -> Size | None:
        return self.required[:dimensions] or None

    def allows(self, group: Size) -> bool:
        return math.prod(group) <= self.group_size and all(map(operator.le, group, self.sides))

    def complaint(self, work: Size, group: Size | None) -> str:
        """Why a driver may have refused these sizes."""
        if group is None:
            return f"The global size is {work}."
        if self.required and (*group, 1, 1)[:3] != self.required:
            return f"The local size is {group}, but the kernel requires {self.required}."
        if any(side > most for side, most in zip(group, self.sides, strict=False)):
            return f"The local size is {group}, but the device allows at most {self.sides}."
        if math.prod(group) > self.group_size:
            return (
                f"The local size {group} has {math.prod(group):,} work-items, but this kernel "
                f"allows {self.group_size:,} on this device."
            )
        if any(total % side for total, side in zip(work, group, strict=True)):
            return f"The local size {group} does not divide the global size {work}."
        return f"The global size is {work}, and the local size {group}."


def limits_of(kernel: api.RawKernel, device: api.Hardware) -> Limits:
    """Ask before any argument is set, since `local` arguments would count too."""
    info: Any = cl.kernel_work_group_info
    most = int(kernel.get_work_group_info(info.WORK_GROUP_SIZE, device))
    local = int(kernel.get_work_group_info(info.LOCAL_MEM_SIZE, device))
    required = required_group(kernel, device)
    return Limits(
        min(most, math.prod(required)) if required else most,
        tuple(device.max_work_item_sizes),
        required,
        local - local % _LOCAL_SLACK,
        local > least_local_memory(device),
    )
