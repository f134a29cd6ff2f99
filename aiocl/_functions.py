"""Telling which of the users' functions can be expected to behave alike."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any


def kind_of(fn: Callable[..., Any]) -> Hashable:
    """Closures of one def are one kind, whatever wraps them."""
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    kind: Any = getattr(fn, "__code__", type(fn))
    return kind  # type: ignore[no-any-return]
