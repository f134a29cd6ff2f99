"""Checking the sizes of a launch."""

from __future__ import annotations

from typing import Any

from aiocl._api import checks
from aiocl._build.limits import Limits, Size
from aiocl._commands.launch import Sizes

_TOO_LARGE = 1 << 63


class SizeCheck:
    __slots__ = ("_labels", "_limits", "_name", "last")

    def __init__(self, name: str, limits: Limits) -> None:
        self._name = name
        self._limits = limits
        self._labels = f"{name}: global_size", f"{name}: local_size", f"{name}: global_offset"
        # The last sizes as they were given, and as they were checked. The very same immutable
        # objects need no second check. It is one field, since threads share it.
        one = (1,)
        self.last: tuple[Any, Any, Any, Sizes] = (
            one,
            None,
            None,
            (one, limits.default_group(1), None),
        )

    def check(self, work: Any, group: Any, offset: Any) -> Sizes:
        last_work, last_group, last_offset, sizes = self.last
        # Most often only the global size is new, and the others still suit it.
        if group is last_group and offset is last_offset and type(work) is tuple:
            for length in work:
                if type(length) is not int or not 0 < length < _TOO_LARGE:
                    break
            else:
                if work == last_work:
                    return sizes
                if len(work) == len(sizes[0]):
                    sizes = work, sizes[1], offset
                    self.last = work, group, offset, sizes
                    return sizes
        checked = checks.shape_of(self._labels[0], work) or (1,)
        sides, offset = self._check_together(checked, group, offset)
        sizes = checked, sides or self._limits.default_group(len(checked)), offset
        if 0 not in checked:
            work, group = (
                work if type(work) is int else checked,
                group if type(group) is int else sides,
            )
            self.last = work, group, offset, sizes
        return sizes

    def _check_together(
        self, work: Size, local_size: Any, offset: Any
    ) -> tuple[Size | None, Size | None]:
        name, labels = self._name, self._labels
        group = None if local_size is None else checks.shape_of(labels[1], local_size)
        if len(work) > 3 or max(work + (group or ())) >= _TOO_LARGE:
            raise ValueError(
                f"{name}: global_size is {work}, but OpenCL takes at most three dimensions, "
                "each below 2**63. Flatten it, as in (x.size,)."
            )
        if group is not None and (len(group) != len(work) or 0 in group):
            raise ValueError(
                f"{name}: local_size is {group}, but must be None or {len(work)} positive "
                "number(s), like global_size."
            )
        if offset is not None:
            offset = checks.shape_of(labels[2], offset)
            if len(offset) != len(work) or max(offset) >= _TOO_LARGE:
                raise ValueError(f"{name}: global_offset needs {len(work)} number(s) below 2**63.")
        return group, offset
