"""Asking a kernel's text which dimension stands for rows, where a split's sizes cannot tell."""

from __future__ import annotations

import functools
import struct
from typing import Any

from aiocl._build.preprocess import code_of
from aiocl._build.signatures import BUILT_IN, FORMATS
from aiocl._commands.launch import Launch
from aiocl._features.placing.strides import row_dimension

_MOST_ANSWERS = 256


class RowDimensions:
    """The answers for one kernel, by the sizes and the numbers that they came from."""

    def __init__(self) -> None:
        self._answers: dict[object, int | None] = {}
        self._positions: tuple[int, ...] = ()  # Of the numbers that any answer has needed.

    def of(self, launch: Launch, written: tuple[str, ...]) -> int | None:
        try:
            return self._answers[self._key(launch, written)]
        except KeyError:
            pass
        numbers: dict[str, Any] = {}
        for position, parameter in enumerate(launch.signature()):
            match = BUILT_IN.fullmatch(parameter.plain or parameter.type)
            if match and parameter.space == "private" and FORMATS[match[1]] not in "efd":
                read = functools.partial(self._number, launch, position, FORMATS[match[1]])
                numbers[parameter.name] = read
        work, group, _ = launch.sizes
        code, kernel = code_of(launch.build.source), launch.entry.name
        answer = row_dimension(code, kernel, written, numbers, work, group or (1,) * len(work))
        if len(self._answers) >= _MOST_ANSWERS:
            self._answers.clear()
        self._answers[self._key(launch, written)] = answer
        return answer

    def _key(self, launch: Launch, written: tuple[str, ...]) -> object:
        return launch.sizes, written, *[(at, launch.values[at]) for at in self._positions]

    def _number(self, launch: Launch, position: int, code: str) -> int | tuple[int, ...]:
        if position not in self._positions:
            self._positions += (position,)
        lanes = tuple(lane for (lane,) in struct.iter_unpack("=" + code, launch.values[position]))
        return lanes if len(lanes) > 1 else lanes[0]
