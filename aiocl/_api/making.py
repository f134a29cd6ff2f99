"""Checking and making the buffers and images that `Runtime` offers."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from aiocl._api import checks
from aiocl._api.buffer import Buffer, Image
from aiocl._api.data import Data
from aiocl._checks import count_of
from aiocl._core.node import Node
from aiocl._core.storage import HostSource, Storage
from aiocl._driver import datasets, images, packing

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime


_SHAPE_OF = {what: f"{what}: shape" for what in ("empty", "zeros", "adopt")}
_PLAIN = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))


def blank(
    rt: Runtime, what: str, shape: checks.Shape, dtype: DTypeLike, source: HostSource | None
) -> Buffer:
    lengths, element = checks.shape_of(_SHAPE_OF[what], shape), checks.dtype_of(what, dtype)
    if (nbytes := math.prod(lengths) * element.itemsize) > checks.MOST_BYTES:
        checks.fitting(what, nbytes)
    return Buffer(rt, Storage(rt._planner, nbytes, source), lengths, element, 0, nbytes)


def layout_of(
    what: str, like: object, dtype: DTypeLike | None
) -> tuple[tuple[int, ...], DTypeLike]:
    if not isinstance(like, Data | np.ndarray):
        raise TypeError(f"{what} takes a Buffer or a NumPy array, not {type(like).__name__}.")
    return like.shape, like.dtype if dtype is None else dtype


def from_host(rt: Runtime, host: ArrayLike, copy: bool) -> Buffer:
    if type(host) is np.ndarray and host.dtype in _PLAIN and host.nbytes <= checks.MOST_BYTES:
        array, dtype = host, host.dtype
    elif is_settled_dataset(rt, host) and not copy:
        return _from_dataset(rt, datasets.Reader(host))
    else:
        array, dtype = _host_array("array", host)
    return Buffer(
        rt, rt._engine.buffers.from_host(array, dtype, copy), array.shape, dtype, 0, array.nbytes
    )


def is_settled_dataset(rt: Runtime, host: object) -> bool:
    """It raises for one that a pending read is writing."""
    if is_one := datasets.is_dataset(host):
        rt._engine.buffers.check_saved(datasets.identity_of(host))
    return is_one


def _from_dataset(rt: Runtime, reader: datasets.Reader) -> Buffer:
    dtype = checks.dtype_of("array", reader.dtype)
    nbytes = checks.fitting("array", math.prod(reader.shape) * dtype.itemsize)
    return Buffer(
        rt, rt._engine.buffers.from_dataset(reader, nbytes), reader.shape, dtype, 0, nbytes
    )


def converted(rt: Runtime, host: Any, dtype: DTypeLike, copy: bool) -> Buffer:
    element = checks.dtype_of("array", dtype)
    array = host if is_settled_dataset(rt, host) and not copy else checks.host_array("array", host)
    if packing.native(array.dtype) == element:
        return from_host(rt, array, copy)
    if not copy:
        raise ValueError(f"array: with copy=False, {array.dtype} cannot become {element}.")
    writer = rt._engine.buffers.writer_of(array)
    return written_by(writer, from_host(rt, np.asarray(host, element), True))


def written_by(writer: Node, snapshot: Buffer) -> Buffer:
    """For one of a converted array. It is spoiled if the original's writer has failed."""
    replicas = snapshot._storage.segments[0].replicas
    replicas.update(dict.fromkeys(replicas, writer))
    return snapshot


def image(rt: Runtime, host: ArrayLike, channels: int, normalized: bool) -> Image:
    array, dtype = _host_array("image", host)
    _check_channels("image", channels)
    if channels > 1 and array.shape[-1:] != (channels,):
        raise ValueError(
            f"image: with channels={channels}, the array's last axis must have that length, "
            f"but its shape is {array.shape}."
        )
    extent = array.shape[:-1] if channels > 1 else array.shape
    spec = _spec(rt, "image", extent, dtype, channels, normalized)
    storage = rt._engine.buffers.from_host(array, dtype, True)
    storage.image = spec
    return Image(rt, storage, array.shape, dtype, 0, array.nbytes)


def empty_image(
    rt: Runtime, shape: checks.Shape, dtype: DTypeLike, channels: int, normalized: bool
) -> Image:
    what = "empty_image"
    extent, element = checks.shape_of(f"{what}: shape", shape), checks.dtype_of(what, dtype)
    _check_channels(what, channels)
    if channels > 1 and len(extent) > 2 and extent[-1] == channels:
        extent = extent[:-1]  # It is an array's shape, with the channel axis.
    spec = _spec(rt, what, extent, element, channels, normalized)
    full = (*extent, channels) if channels > 1 else extent
    storage = Storage(rt._planner, checks.fitting(what, math.prod(full) * element.itemsize))
    storage.image = spec
    return Image(rt, storage, full, element, 0, storage.nbytes)


def _host_array(what: str, host: ArrayLike) -> tuple[NDArray[Any], np.dtype[Any]]:
    array = checks.host_array(what, host)
    dtype = checks.dtype_of(what, array.dtype)
    checks.fitting(what, array.nbytes)
    return array, dtype


def _check_channels(what: str, channels: int) -> None:
    if count_of(f"{what}: channels", channels) not in images.ORDERS:
        raise ValueError(f"{what}: channels must be 1, 2 or 4, not {channels}. Pad RGB to RGBA.")


def _spec(
    rt: Runtime,
    what: str,
    extent: tuple[int, ...],
    dtype: np.dtype[Any],
    channels: int,
    normalized: bool,
) -> images.ImageSpec:
    if len(extent) not in (2, 3) or 0 in extent:
        raise ValueError(
            f"{what}: an image is (height, width) or (depth, height, width) pixels, each at "
            f"least 1, not {extent}."
        )
    channel_type = images.CHANNEL_TYPES.get((dtype.name, bool(normalized)))
    if channel_type is None:
        names = ", ".join(
            name for name, scaled in images.CHANNEL_TYPES if scaled == bool(normalized)
        )
        which = "a normalized image" if normalized else "an image format"
        raise TypeError(f"{what}: {which} cannot hold {dtype}. Use one of: {names}.")
    spec = images.ImageSpec(extent[::-1], images.ORDERS[channels], channel_type)
    reasons = []
    for device in rt._engine.devices:
        if (reason := device.image_refusal(spec)) is None:
            return spec
        reasons.append(f"{device.name}: {reason}")
    raise ValueError(f"{what}: no device can hold this image. {'; '.join(dict.fromkeys(reasons))}.")
