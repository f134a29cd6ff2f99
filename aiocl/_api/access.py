"""Saying how one call uses a buffer, and merging the uses of a call."""

from __future__ import annotations

from typing import ClassVar

from aiocl._api.checks import way_to_a_buffer
from aiocl._api.data import Data
from aiocl._commands.device_state import DeviceState
from aiocl._core.node import READ, READ_WRITE, WRITE, Use
from aiocl._core.planner import refuse_buffer


class Access:
    __slots__ = ("_data",)

    _mode: ClassVar[int]

    def __init__(self, buffer: Data) -> None:
        if not isinstance(buffer, Data):
            raise TypeError(
                f"{type(self).__name__}() takes a Buffer or an Image, not {type(buffer).__name__}. "
                f"{way_to_a_buffer(buffer)}"
            )
        self._data = buffer

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._data!r})"


class In(Access):
    """`In(x)`: this call only reads `x`, whatever the signature says."""

    __slots__ = ()
    _mode = READ


class Out(Access):
    """`Out(x)`: this call overwrites all of `x`, so its old contents need not be moved."""

    __slots__ = ()
    _mode = WRITE


class InOut(Access):
    """`InOut(x)`: this call reads and writes `x`."""

    __slots__ = ()
    _mode = READ_WRITE


def check_usable(
    what: str, argument: str, data: object, device: DeviceState, owner: object
) -> None:
    if not isinstance(data, Data):
        raise TypeError(
            f"{what}: {argument} must be a Buffer, not {type(data).__name__}. "
            f"{way_to_a_buffer(data)}"
        )
    storage = data._storage
    if storage.owner is not owner:
        refuse_buffer(what, argument, storage)
    if storage.image is not None and (reason := device.image_refusal(storage.image)):
        raise ValueError(f"{what}: {device.name} cannot hold {argument}: {reason}.")


def add_use(what: str, uses: list[Use], data: Data, mode: int) -> int | None:
    """Merge one argument into a call's uses, and return its index; `None` if it is empty."""
    storage, lo, hi = data._storage, data._lo, data._hi
    if lo == hi:
        return None
    same = None
    for index, (other, other_lo, other_hi, other_mode) in enumerate(uses):
        if other is not storage or hi <= other_lo or other_hi <= lo:
            continue
        if (lo, hi) == (other_lo, other_hi):
            same = index
        elif (mode | other_mode) & WRITE:
            raise ValueError(
                f"{what}: two arguments are overlapping but unequal views of one buffer, and "
                "one of them is written. Pass disjoint views, or one view that covers both."
            )
    if same is None:
        uses.append((storage, lo, hi, mode))
        return len(uses) - 1
    uses[same] = storage, lo, hi, mode | uses[same][3]
    return same
