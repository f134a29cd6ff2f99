"""In debug mode: is the halo wide enough?

A block is computed again with its neighbours on one axis, and its result must stay the same.
Whole neighbours keep whatever the function expects of a block's sides, such as multiples of 8.
Where aiocl might have cut an axis but has not, the block's middle is computed alone.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import anyio.to_thread
import numpy as np
from numpy.typing import NDArray

from aiocl._driver.datasets import Box
from aiocl._errors import AccessError
from aiocl._features.blocks.operands import WHAT, Operands


async def check_halo(
    operands: Operands, box: Box, compute: Callable[[Box], Awaitable[NDArray[Any]]]
) -> None:
    grid = operands.grid
    for axis, (part, whole) in enumerate(zip(box, grid.shape, strict=True)):
        if part.stop - part.start == whole and grid.fixed[axis] is None:
            part = slice(whole // 3, whole - whole // 3 - (whole == 2))
        side = part.stop - part.start
        wide = slice(max(part.start - side, 0), min(part.stop + side, whole))
        if wide == part:
            continue
        narrow_box, wide_box = ((*box[:axis], each, *box[axis + 1 :]) for each in (part, wide))
        try:
            values, others = await compute(narrow_box), await compute(wide_box)
        except Exception:  # It need not work for a block that the caller never asked for.
            continue
        own = (*[slice(None)] * axis, slice(part.start - wide.start, part.stop - wide.start))
        # If it differs from itself too, it may be drawing random numbers.
        if await _differ(values, others[own]) and not await _differ(
            values, await compute(narrow_box)
        ):
            where = ", ".join(f"{each.start}:{each.stop}" for each in narrow_box)
            raise AccessError(
                f"{WHAT}: the halo of {grid.halo[axis]} on axis {axis} is too narrow: the result "
                f"for [{where}] changes when fn sees more of the array. Widen the halo, or keep "
                f"the axis whole with block={{{axis}: -1}}."
            )


async def _differ(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return await anyio.to_thread.run_sync(_are_apart, a, b)


def _are_apart(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """By more than rounding, which for an FFT depends on the shape."""
    if a.dtype.kind not in "fc":
        return not np.array_equal(a, b)
    rounding = float(np.finfo(a.dtype).eps) ** 0.75
    with np.errstate(all="ignore"):
        largest = np.abs(a).max(initial=0, where=np.isfinite(a))
        return not np.allclose(a, b, rtol=0, atol=rounding * largest, equal_nan=True)
