"""The mark that tells mypyc about a class, for the optional compiled build. Python ignores it."""

from __future__ import annotations

from typing import TYPE_CHECKING

__all__ = ["mypyc_attr"]

if TYPE_CHECKING:
    from mypy_extensions import mypyc_attr
else:

    def mypyc_attr(**_: bool) -> object:
        return lambda marked: marked
