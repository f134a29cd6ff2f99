"""Which arrays a worker can open. A pickled zarr array brings its metadata along, so a worker that
lacks its files would read the fill value, or write where nobody looks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

_SHARED = "LocalStore", "FsspecStore", "ObjectStore"  # Several processes may write to these.


def _store_of(array: Any) -> str:
    return type(array.store).__name__ if hasattr(array, "store_path") else ""


def is_only_here(array: Any) -> bool:
    return isinstance(array, np.ndarray) or hasattr(array, "file") or "Memory" in _store_of(array)


def workers_may_write(array: Any) -> bool:
    return _store_of(array) in _SHARED


def anchored(array: Any) -> Any:
    """The same array, by a path that does not depend on the working directory."""
    if _store_of(array) != "LocalStore" or Path(array.store.root).is_absolute():
        return array
    import zarr

    return zarr.open_array(
        Path(array.store.root).resolve(), path=array.path, mode="r" if array.read_only else "r+"
    )


def check_reachable(what: str, array: Any) -> None:
    """On the worker, in a thread."""
    if not workers_may_write(array):
        return
    import zarr

    try:
        zarr.open_array(array.store.with_read_only(True), path=array.path, mode="r")
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{what}: this worker finds no array at {array.store_path}. Save it in a place that "
            "all the workers can reach."
        ) from None
