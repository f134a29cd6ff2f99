"""The argument check that the public objects, jobs and Dask share."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

Integer: TypeAlias = "int | np.integer[Any]"


def count_of(what: str, value: object, least: int = 1) -> int:
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}.")
    if value < least:
        raise ValueError(f"{what} must be {least} or more, not {value}.")
    return int(value)
