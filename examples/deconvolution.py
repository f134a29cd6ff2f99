"""Sharpen a picture by Richardson-Lucy deconvolution, with reikna's FFT and array expressions.

One iteration is four calls of the library, with arithmetic between them. It is recorded once, and
replayed. The result is then checked against SciPy.
"""

import argparse
import asyncio
import io
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from reikna.cluda import ocl_api
from reikna.fft import FFT
from scipy import fft, ndimage

import aiocl

Planes = NDArray[np.float32]  # Channels, rows and columns.

TINY = 1e-3  # Beside a brightest value of 1. It keeps rounding errors in the dark from growing.
MOST_VALUES = 1 << 26


class Fourier:
    """A function for `device.call`. It compiles in its first call, which is off the event loop."""

    def __init__(self) -> None:
        self._plan: Any = None

    def __call__(self, queue: Any, data: Any, inverse: bool = False) -> None:
        if self._plan is None:
            self._plan = FFT(data, axes=(1, 2)).compile(ocl_api().Thread(queue))
        self._plan(data, data, inverse)


def iteration(
    device: aiocl.Device, observed: aiocl.Buffer, transfer: aiocl.Buffer, estimate: aiocl.Buffer
) -> Callable[[], None]:
    """`transfer` is the spectrum of the blur, which is symmetric and so its own mirror image."""
    fourier = Fourier()

    def blurred(planes: aiocl.Buffer) -> aiocl.Buffer:
        spectrum = planes.astype("complex64")
        device.call(fourier, spectrum)
        spectrum *= transfer
        device.call(fourier, spectrum, inverse=True)
        return spectrum.real

    def improve() -> None:
        nonlocal estimate
        estimate *= blurred(observed / blurred(estimate))

    return improve


def transfer_of(shape: tuple[int, ...], sigma: float) -> NDArray[np.float32]:
    point = np.zeros(shape[-2:])
    point[0, 0] = 1
    return fft.fft2(ndimage.gaussian_filter(point, sigma, mode="wrap")).real.astype("float32")


async def deconvolve(device: aiocl.Device, planes: Planes, sigma: float, rounds: int) -> Planes:
    rt = device.runtime
    observed, estimate = rt.array(planes), rt.array(planes)
    improve = iteration(device, observed, rt.array(transfer_of(planes.shape, sigma)), estimate)
    device.prefetch(estimate)  # Expressions run where their data is.
    with rt.record() as step:
        improve()
    step.replay(rounds)
    return await estimate


def with_scipy(planes: Planes, sigma: float, rounds: int) -> NDArray[np.float64]:
    def blurred(values: NDArray[np.float64]) -> NDArray[np.float64]:
        return ndimage.gaussian_filter(values, sigma, mode="wrap", axes=(1, 2))

    estimate = planes.astype("float64")
    for _ in range(rounds):
        estimate *= blurred(planes / blurred(estimate))
    return estimate


def load(path: Path) -> Image.Image:
    """In a mode whose channels are intensities, and perhaps a last one of opacity."""
    with Image.open(path) as file:
        if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":  # A JPEG with a preview.
            raise ValueError(f"{path} has {file.n_frames} frames. Save each as a file of its own.")
        if file.mode.startswith("RGB") and any(";16" in str(tile[3]) for tile in file.tile):
            raise ValueError(f"{path} has 16-bit colours, which Pillow cuts. Save each as grey.")
        picture = ImageOps.exif_transpose(file)
    if picture.mode.startswith(("I", "F")):
        return picture
    is_grey = picture.mode in ("1", "L", "LA")
    if picture.mode in ("CMYK", "LAB"):
        picture.info.pop("icc_profile", None)
    return picture.convert(("L" if is_grey else "RGB") + "A" * picture.has_transparency_data)


def encoded(picture: Image.Image, like: Image.Image, target: Path) -> bytes:
    """In memory, so that a format which refuses the picture spoils no older file."""
    kind, file = Image.registered_extensions().get(target.suffix.lower()), io.BytesIO()
    if kind not in Image.SAVE:
        raise ValueError(f"{target} must end in a picture's extension, such as .png.")
    if (
        picture.mode.startswith(("I", "F"))
        and kind != "TIFF"
        and (kind, picture.mode) != ("PNG", "I;16")
    ):
        raise ValueError(f"{target} could not hold all the picture's bits. Use .tif.")
    picture.save(
        file, kind, **{key: like.info[key] for key in ("icc_profile", "dpi") if key in like.info}
    )
    return file.getvalue()


async def main(source: Path, target: Path, sigma: float, rounds: int) -> None:
    picture = load(source)
    encoded(picture.crop((0, 0, 1, 1)), picture, target)  # For its refusals.
    pixels = np.atleast_3d(np.array(picture))
    colours = pixels[..., :-1] if picture.mode.endswith("A") else pixels
    if not np.isfinite(colours).all():
        raise ValueError(f"{source} has values that are not finite.")
    # The method needs positive values. The FFT wraps round, and is quickest at powers of two.
    least = min(float(colours.min()), 0.0)
    scale, margin = float(colours.max()) - least or 1.0, int(8 * sigma) + 1
    height, width = colours.shape[:2]
    more = [(1 << (length + 2 * margin - 1).bit_length()) - length for length in (height, width)]
    if (height + more[0]) * (width + more[1]) * colours.shape[2] > MOST_VALUES:
        raise ValueError(
            f"{source} is too large: with its margins, it exceeds {MOST_VALUES:,} values."
        )
    planes = ((colours.transpose(2, 0, 1) - least) / scale + TINY).astype("float32")
    planes = np.pad(planes, [(0, 0), *((margin, each - margin) for each in more)], "symmetric")

    async with aiocl.Runtime() as rt:
        device, start = rt.devices[0], time.perf_counter()
        sharp = await deconvolve(device, planes, sigma, rounds)
        print(f"{rounds} iterations in {time.perf_counter() - start:.2f} s on {device.name}")
    if not (error := np.abs(sharp - with_scipy(planes, sigma, rounds)).max()) < 2e-3 * sharp.max():
        raise ArithmeticError(f"It differs from SciPy's result by {error:.2g}.")
    print("equal to SciPy's result, but for rounding")

    sharp = (sharp[:, margin : margin + height, margin : margin + width] - TINY) * scale + least
    if pixels.dtype.kind != "f":
        limits = np.iinfo(pixels.dtype)
        sharp = sharp.astype("float64").round().clip(limits.min, limits.max)
    colours[...] = sharp.transpose(1, 2, 0)
    result = Image.frombytes(picture.mode, picture.size, pixels.tobytes())
    target.write_bytes(encoded(result, picture, target))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Undo a Gaussian blur.")
    parser.add_argument("source", metavar="IN", type=Path, help="a picture: PNG, TIFF, JPEG, ...")
    parser.add_argument("target", metavar="OUT", type=Path, help="where to save the result")
    parser.add_argument("--sigma", type=float, default=1.5, help="of the blur, in pixels (1.5)")
    parser.add_argument("--iterations", type=int, default=20, help="more are sharper (20)")
    options = parser.parse_args()
    if not (0 < options.sigma <= 100 and 0 <= options.iterations <= 10_000):
        parser.error("--sigma must be above 0 and up to 100, and --iterations from 0 to 10000")
    try:
        if options.target.exists() and options.target.samefile(options.source):
            parser.error("OUT is the same file as IN")
        asyncio.run(main(options.source, options.target, options.sigma, options.iterations))
    except (
        aiocl.Error,
        ArithmeticError,
        OSError,
        ValueError,
        Image.DecompressionBombError,
    ) as error:
        raise SystemExit(f"error: {error}") from None
