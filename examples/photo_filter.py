"""A cartoon filter as an aiocl job, with the decoding and encoding that go round it.

A picture is a `(height, width, 4)` array of uint8: red, green, blue and alpha.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

import aiocl

Pixels = NDArray[np.uint8]

KERNELS = Path(__file__).with_suffix(".cl")
LOCAL_SIZE = (16, 8)  # Fixed, or PoCL would compile again for each size of picture.
MAX_PIXELS = 80_000_000
UPRIGHT = {  # By EXIF's orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableError(ValueError):
    """The data is not a whole JPEG or PNG picture."""


class TooLargeError(UnreadableError):
    """The picture has more pixels than allowed."""


def decode(data: bytes, max_pixels: int = MAX_PIXELS) -> Pixels:
    """The upright picture in a JPEG or PNG file. It blocks, so call it in a thread."""
    with _opened(data, max_pixels) as image:
        image.load()
        turn = None
        # Not ImageOps.exif_transpose, which writes the other tags back and fails on odd ones.
        with suppress(Exception):  # Whatever is wrong with the EXIF, the pixels are good.
            turn = UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
        return _to_rgba(image if turn is None else image.transpose(turn))


def count_pixels(data: bytes, max_pixels: int = MAX_PIXELS) -> int:
    """From the file's header alone."""
    with _opened(data, max_pixels) as image:
        return image.width * image.height


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    if not data:
        raise UnreadableError("the file is empty")
    try:
        with Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as image:
            if image.width * image.height > max_pixels:
                raise Image.DecompressionBombError
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooLargeError(f"the picture has more than {max_pixels:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadableError("the file is not a JPEG or PNG picture") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's decoders raise all three.
        raise UnreadableError(f"the picture is damaged: {error}") from None


def _to_rgba(image: Image.Image) -> Pixels:
    if not image.mode.startswith("I"):
        return np.asarray(image.convert("RGBA"))
    deep = np.asarray(image)  # 16-bit grey, which Pillow would clip instead of scaling.
    alpha = np.where(deep == image.info.get("transparency", -1), 0, 255)
    return np.dstack([deep >> 8] * 3 + [alpha]).astype(np.uint8)


def encode(pixels: Pixels, format: str = "PNG") -> bytes:
    """The picture as a "PNG" or "JPEG" file. It blocks, so call it in a thread."""
    image = Image.fromarray(pixels)
    if format == "JPEG" or pixels[..., 3].min() == 255:
        image = image.convert("RGB")
    file = io.BytesIO()
    image.save(file, format, quality=92, compress_level=1)
    return file.getvalue()


async def apply_filter(device: aiocl.Device, pixels: Pixels) -> Pixels:
    """The job: one write, five launches and one read, of which only the read is awaited."""
    rt = device.runtime
    program = await rt.build(KERNELS, devices=device)  # Compiled once, then shared.
    height, width, _ = pixels.shape
    size = (width + -width % LOCAL_SIZE[0], height + -height % LOCAL_SIZE[1])
    launch = (device, size, LOCAL_SIZE)
    picture, across, smooth = (rt.empty(pixels.shape, "uint8") for _ in range(3))
    grey, edges = (rt.empty((height, width), "uint8") for _ in range(2))

    device.write(picture, pixels)
    program.blur(*launch, picture, aiocl.Out(across), width, height, 1, 0)
    program.blur(*launch, across, aiocl.Out(smooth), width, height, 0, 1)
    program.brightness(*launch, smooth, aiocl.Out(grey), width, height)
    program.find_edges(*launch, grey, aiocl.Out(edges), width, height)
    program.ink(*launch, smooth, edges, picture, width, height)
    return await picture.read()


def reference(pixels: Pixels) -> Pixels:
    """What `apply_filter` gives, to the last bit, in NumPy."""

    def correlate(array: NDArray[np.int32], taps: list[int], axis: int) -> NDArray[np.int32]:
        near = np.arange(array.shape[axis]) - len(taps) // 2
        return sum(tap * array.take(near + i, axis, mode="clip") for i, tap in enumerate(taps))

    smooth = pixels[..., :3].astype(np.int32)
    for axis in (1, 0):
        smooth = (correlate(smooth, [1, 4, 6, 4, 1], axis) + 8) >> 4
    grey = smooth @ np.array([77, 150, 29], np.int32) >> 8
    slopes = (correlate(correlate(grey, [-1, 0, 1], axis), [1, 2, 1], 1 - axis) for axis in (0, 1))
    edges = np.clip(3 * sum(map(np.abs, slopes)) - 96, 0, 255)
    colour = (smooth >> 5) * 255 // 7 * (255 - edges[..., None]) // 255
    return np.dstack([colour, pixels[..., 3]]).astype(np.uint8)


def generate(width: int = 960, height: int = 640, seed: int = 0) -> Pixels:
    """A picture of shaded balls against a sky, for when there is no photo at hand."""
    random = np.random.default_rng(seed)
    sky = np.linspace([70, 130, 220, 255], [250, 220, 180, 255], height)
    picture = np.repeat(sky[:, None].astype(np.uint8), width, axis=1)
    y, x = np.ogrid[:height, :width]
    for _ in range(12):
        radius = random.uniform(0.06, 0.2) * min(width, height)
        u, v = (x - random.uniform(0, width)) / radius, (y - random.uniform(0, height)) / radius
        inside = u**2 + v**2 < 1
        light = 1 - 0.3 * ((u + 0.4) ** 2 + (v + 0.4) ** 2)[inside]
        picture[inside, :3] = light[:, None] * random.uniform(60, 255, 3)
    return picture
