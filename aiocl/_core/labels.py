"""A value for each byte of a buffer."""

from __future__ import annotations

from typing import Any, Generic, Self, TypeVar

from aiocl._core.ranges import RangeMap

T = TypeVar("T")


class _Label:
    __slots__ = ("hi", "lo", "value")

    def __init__(self, lo: int, hi: int, value: Any) -> None:
        self.lo = lo
        self.hi = hi
        self.value = value

    def clone(self) -> Self:
        return type(self)(self.lo, self.hi, self.value)

    def matches(self, other: Self) -> bool:
        return bool(self.value == other.value)


class Labels(Generic[T]):
    """A value, or None, for each byte."""

    __slots__ = ("_map",)

    def __init__(self, nbytes: int) -> None:
        self._map = RangeMap(_Label(0, nbytes, None))

    def within(self, lo: int, hi: int) -> list[tuple[int, int, T | None]]:
        return [(max(s.lo, lo), min(s.hi, hi), s.value) for s in self._map.overlapping(lo, hi)]

    def pieces(self) -> list[tuple[int, int, T]]:
        """The ranges that have a value."""
        return [(s.lo, s.hi, s.value) for s in self._map.segments if s.value is not None]

    def set(self, lo: int, hi: int, value: T | None) -> None:
        self._map.fuse(self._map.cut(lo, hi)).value = value
        if self._map.whole is None:
            self._map.coalesce(lo, hi)
