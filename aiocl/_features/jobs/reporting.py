"""Reporting how far a map has come."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import TypeAlias

Report: TypeAlias = Callable[[int, int | None], object]
Progress: TypeAlias = bool | Report


def check_progress(progress: Progress) -> None:
    if not isinstance(progress, bool) and (
        not callable(progress) or inspect.iscoroutinefunction(progress)
    ):
        raise TypeError(
            f"progress must be a bool or a plain function of (done, total), not {progress!r}."
        )


@contextlib.contextmanager
def reporter(progress: Progress, total: int | None, unit: str = "job") -> Iterator[Report]:
    if progress is not True:
        yield (lambda done, total: None) if progress is False else progress
        return
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError(
            'progress=True needs tqdm. Install it, or aiocl\'s "progress" extra.'
        ) from None
    with tqdm(total=total, unit=unit) as bar:

        def report(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
