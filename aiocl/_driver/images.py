"""OpenCL images and samplers."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from aiocl._driver import api
from aiocl._driver.blocks import Bytes
from aiocl._driver.quirks import broken_image_formats

ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
# By dtype and whether kernels see integers scaled to floats.
CHANNEL_TYPES = {
    ("float32", False): "FLOAT",
    ("float16", False): "HALF_FLOAT",
    **{(f"int{bits}", False): f"SIGNED_INT{bits}" for bits in (8, 16, 32)},
    **{(f"uint{bits}", False): f"UNSIGNED_INT{bits}" for bits in (8, 16, 32)},
    **{(f"int{bits}", True): f"SNORM_INT{bits}" for bits in (8, 16)},
    **{(f"uint{bits}", True): f"UNORM_INT{bits}" for bits in (8, 16)},
}
ADDRESSING = ("none", "clamp_to_edge", "clamp", "repeat", "mirrored_repeat")
FILTERS = ("nearest", "linear")


@dataclass(frozen=True, slots=True)
class ImageSpec:
    region: tuple[int, ...]  # Width first, as OpenCL counts.
    order: str
    channel_type: str

    def format(self) -> cl.ImageFormat:
        return cl.ImageFormat(
            getattr(cl.channel_order, self.order), getattr(cl.channel_type, self.channel_type)
        )

    def allocate(self, context: api.Context, over: Bytes | None) -> api.Memory:
        flags = cl.mem_flags.READ_WRITE | (0 if over is None else cl.mem_flags.USE_HOST_PTR)
        return cl.create_image(context, flags, self.format(), self.region, hostbuf=over)

    def copy(self, queue: api.Queue, target: api.Memory, source: api.Memory) -> api.Event:
        """From a buffer to an image, or the other way."""
        enqueue: Any = cl.enqueue_copy
        origin = (0,) * len(self.region)
        event: api.Event = enqueue(
            queue, target, source, offset=0, origin=origin, region=self.region
        )
        return event


class ImageLimits:
    """The sizes and formats of image that one device has, by number of dimensions."""

    def __init__(self, context: api.Context, device: api.Hardware) -> None:
        self._largest: dict[int, tuple[int, ...]] = {}
        self._formats: dict[int, set[tuple[int, int]]] = {}
        if not device.image_support:
            return
        self._largest[2] = device.image2d_max_width, device.image2d_max_height
        self._largest[3] = (
            device.image3d_max_width,
            device.image3d_max_height,
            device.image3d_max_depth,
        )
        for ndim, kind in ((2, cl.mem_object_type.IMAGE2D), (3, cl.mem_object_type.IMAGE3D)):
            formats = cl.get_supported_image_formats(context, cl.mem_flags.READ_WRITE, kind)
            listed = {(f.channel_order, f.channel_data_type) for f in formats}
            self._formats[ndim] = listed - broken_image_formats(device)

    def refusal(self, spec: ImageSpec) -> str | None:
        """Why the device cannot hold such an image, if it cannot."""
        ndim = len(spec.region)
        if not self._largest:
            return "it has no image support"
        if any(map(operator.gt, spec.region, self._largest[ndim])):
            return f"its largest size of {ndim}-D image is {self._largest[ndim][::-1]}"
        wanted = spec.format()
        if (wanted.channel_order, wanted.channel_data_type) not in self._formats[ndim]:
            return f"it lacks the format {spec.order} {spec.channel_type}"
        return None


SamplerSpec = tuple[bool, str, str]  # Normalized coordinates, addressing, filter.


def describe_sampler(sampler: api.Sampler) -> SamplerSpec:
    return (
        bool(sampler.normalized_coords),
        api.constant_name(cl.addressing_mode, sampler.addressing_mode).lower(),
        api.constant_name(cl.filter_mode, sampler.filter_mode).lower(),
    )


def make_sampler(context: api.Context, spec: SamplerSpec) -> api.Sampler:
    normalized, addressing, filtering = spec
    return cl.Sampler(
        context,
        normalized,
        getattr(cl.addressing_mode, addressing.upper()),
        getattr(cl.filter_mode, filtering.upper()),
    )
