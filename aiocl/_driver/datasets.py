"""Arrays in files, such as h5py's and zarr's. aiocl imports neither, and only slices them."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, ...]

_MOST_KEPT = 256 << 20  # Bytes in one row of chunks.


def is_dataset(thing: Any) -> bool:
    is_array = isinstance(getattr(thing, "dtype", None), np.dtype) and hasattr(thing, "__getitem__")
    return is_array and hasattr(thing, "chunks") and isinstance(thing.shape, tuple)


def chunks_of(array: Any, first: str = "shards") -> tuple[int, ...]:
    """The pieces that are written, or else read, as a whole. Without any, single elements."""
    chunks = getattr(array, first, None) or getattr(array, "chunks", None)
    is_regular = isinstance(chunks, tuple) and all(type(each) is int for each in chunks)
    return tuple(max(each, 1) for each in chunks) if is_regular else (1,) * len(array.shape)  # type: ignore[union-attr]


def rows_together(array: Any, chunks: tuple[int, ...]) -> int:
    """A row of chunks, or as much of one as the host should hold."""
    row_bytes: int = math.prod(array.shape[1:]) * array.dtype.itemsize
    height = chunks[0] if chunks else 1
    return -(-height // max(-(-height * row_bytes // _MOST_KEPT), 1))


def identity_of(array: Any) -> Hashable:
    """It is equal for two objects that are known to stand for the same data."""
    array = getattr(array, "_dset", array)  # What h5py's `astype` wraps.
    if hasattr(array, "store_path"):  # zarr
        store = array.store_path.store
        is_local = "file" in getattr(getattr(store, "fs", None), "protocol", ())
        root = store.path if is_local else getattr(store, "root", None)
        return (Path(root) / array.path).resolve() if root else (str(store), array.path)
    if hasattr(array, "file") and hasattr(array, "id"):  # h5py
        return hash(array)
    return id(array)


def check_writable(what: str, array: Any) -> None:
    if isinstance(array, np.ndarray):
        is_writable = array.flags.writeable
    else:
        mode = getattr(getattr(array, "file", None), "mode", None)
        is_writable = (
            hasattr(array, "__setitem__") and mode != "r" and not getattr(array, "read_only", False)
        )
    if hasattr(array, "__dask_graph__"):
        raise TypeError(f"{what} is a Dask array, which would save nothing. Pass the one it reads.")
    if not is_writable:
        raise ValueError(f"{what} is read-only. Open it for writing, or pass another.")


class Reader:
    """Slices a dataset for several threads, which each take a small piece. A chunk is unpacked
    whole for any part of it, so the last two rows of chunks are kept."""

    def __init__(self, dataset: Any) -> None:
        self.shape: tuple[int, ...] = dataset.shape
        self.dtype: np.dtype[Any] = dataset.dtype
        self.identity = identity_of(dataset)
        self._dataset = dataset
        self._lock = threading.Lock()
        self._height = height = rows_together(dataset, chunks_of(dataset, "chunks"))
        self._rows = functools.lru_cache(2)(lambda at: dataset[at * height : (at + 1) * height])

    def __getitem__(self, box: Any) -> NDArray[Any]:
        height = self._height
        if height == 1 or not (box[0].start % height or box[0].stop % height or box[1:]):
            return np.asarray(self._dataset[box])
        parts = []
        for at in range(box[0].start // height, -(-box[0].stop // height)):
            with self._lock:
                rows = np.asarray(self._rows(at))
            own = slice(max(box[0].start - at * height, 0), box[0].stop - at * height)
            parts.append(rows[(own, *box[1:])])
        return parts[0] if len(parts) == 1 else np.concatenate(parts, dtype=parts[0].dtype)
