"""The value of a `sampler_t` parameter."""

from __future__ import annotations

from dataclasses import dataclass

from aiocl._driver import images


@dataclass(frozen=True, slots=True)
class Sampler:
    """A value for a `sampler_t` parameter, good on every device.

    Attributes:
        normalized_coords: Whether coordinates run from 0 to 1 instead of counting pixels.
        addressing: `"none"`, `"clamp_to_edge"`, `"clamp"`, `"repeat"` or `"mirrored_repeat"`.
        filter: `"nearest"` or `"linear"`.
    """

    normalized_coords: bool = False
    addressing: str = "clamp_to_edge"
    filter: str = "nearest"

    def __post_init__(self) -> None:
        for name, choices in (("addressing", images.ADDRESSING), ("filter", images.FILTERS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        if "repeat" in self.addressing and not self.normalized_coords:
            raise ValueError(f"addressing={self.addressing!r} needs normalized_coords=True.")
