"""The photo filter and its command, on real JPEG and PNG files."""

import io
import re
import struct
import subprocess
import sys

import numpy as np
import pytest

from tests.support import ROOT

Image = pytest.importorskip("PIL.Image")
ImageOps = pytest.importorskip("PIL.ImageOps")
photo_filter = pytest.importorskip("examples.photo_filter")


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pipeline(*args, cwd):
    command = [sys.executable, "-W", "error", ROOT / "examples/photo_pipeline.py", *args]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=170)


def cartoon_of(data):
    return photo_filter.reference(photo_filter.decode(data))


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("1", 1, "PNG", (255, 255, 255, 255)),
        ("L", 90, "PNG", (90, 90, 90, 255)),
        ("L", 90, "JPEG", (90, 90, 90, 255)),
        ("LA", (90, 7), "PNG", (90, 90, 90, 7)),
        ("I;16", 90 * 257, "PNG", (90, 90, 90, 255)),
        ("P", (200, 100, 50), "PNG", (200, 100, 50, 255)),
        ("RGB", (200, 100, 50), "JPEG", (200, 100, 50, 255)),
        ("RGBA", (200, 100, 50, 7), "PNG", (200, 100, 50, 7)),
        ("CMYK", (255, 0, 255, 0), "JPEG", (0, 255, 0, 255)),
    ],
)
def test_every_kind_of_picture_decodes_to_its_colour(mode, colour, format, expected):
    pixels = photo_filter.decode(encoded(Image.new(mode, (5, 3), colour), format))
    assert (pixels.shape, pixels.dtype) == ((3, 5, 4), np.uint8)
    assert np.abs(pixels.astype(int) - expected).max() <= (2 if format == "JPEG" else 0)


@pytest.mark.parametrize("mode", ["P", "L", "I;16"])
def test_a_transparent_colour_stays_transparent(mode):
    pixels = photo_filter.decode(encoded(Image.new(mode, (2, 2), 0), transparency=0))
    assert not pixels[..., 3].any()


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_rotated_photo_comes_out_upright(format, orientation, turns):
    image, exif = Image.fromarray(noise(8, 24, 3)), Image.Exif()
    exif[0x0112] = orientation
    stored = photo_filter.decode(encoded(image, format))
    upright = photo_filter.decode(encoded(image, format, exif=exif))
    np.testing.assert_array_equal(upright, np.rot90(stored, turns))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tag_of_an_odd_type_does_not_hide_the_orientation(orientation):
    image, exif = Image.fromarray(noise(8, 24, 3)), Image.Exif()
    exif[0x0112] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(image, exif=exif))))
    tags = struct.pack("<HHII", 0x0112, 3, 1, orientation) + struct.pack(
        "<HHI4s", 0x011A, 2, 3, b"72"
    )
    odd = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    np.testing.assert_array_equal(photo_filter.decode(encoded(image, exif=odd))[..., :3], upright)


@pytest.mark.parametrize("exif", [b"Exif\0\0II*\0\x08", b"Exif\0\0nonsense"])
def test_damaged_exif_costs_no_picture(exif):
    pixels = noise(8, 24, 3)
    decoded = photo_filter.decode(encoded(Image.fromarray(pixels), exif=exif))
    np.testing.assert_array_equal(decoded[..., :3], pixels)


def test_bad_data_is_refused_with_the_cause():
    image = Image.fromarray(noise(64, 64, 3))
    for data, cause in [
        (b"", "empty"),
        (b"some text", "not a JPEG or PNG"),
        (encoded(image, "BMP"), "not a JPEG or PNG"),
        (encoded(image)[:2000], "damaged"),
        (encoded(image, "JPEG")[:1000], "damaged"),
    ]:
        with pytest.raises(photo_filter.UnreadableError, match=cause):
            photo_filter.decode(data)
    with pytest.raises(photo_filter.TooLargeError, match="4,095 pixels"):
        photo_filter.decode(encoded(image), max_pixels=4095)


@pytest.mark.anyio
async def test_the_filter_equals_numpy_at_any_size_on_every_device(rt):
    for pixels in (noise(1, 1, 4), noise(3, 130, 4), photo_filter.generate(101, 67)):
        for device in rt.devices:
            result = await photo_filter.apply_filter(device, pixels)
            np.testing.assert_array_equal(result, photo_filter.reference(pixels))
            np.testing.assert_array_equal(result[..., 3], pixels[..., 3])


def test_with_no_photo_it_draws_generated_ones_and_says_what_each_device_did(tmp_path):
    run = pipeline("--out", "new/folder", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "equals NumPy" in run.stdout
    counts = [int(count) for count in re.findall(r"(\d+) picture\(s\)", run.stdout)]
    assert sum(counts) == len(list((tmp_path / "new/folder").glob("*.png"))) > 0


def test_no_file_is_lost_or_overwritten_and_bad_ones_are_skipped(tmp_path):
    names = ["a/cat.png", "b/cat.png", "cat.jpg", "cat-cartoon.png", "é " + "x" * 245 + ".png"]
    photos = {
        name: encoded(Image.fromarray(noise(20, 30, 3, seed=i)), "JPEG" if "jpg" in name else "PNG")
        for i, name in enumerate(names)
    }
    files = {"empty.png": b"", "cut.jpg": photos["cat.jpg"][:700], **photos}
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)

    run = pipeline(*files, "missing.png", "a", "--out", ".", cwd=tmp_path)

    assert run.returncode == 1
    skipped = re.findall(r"^Skipped (.*?): ", run.stderr, re.MULTILINE)
    assert sorted(skipped) == ["a", "cut.jpg", "empty.png", "missing.png"]
    assert "Traceback" not in run.stderr
    assert {name: (tmp_path / name).read_bytes() for name in files} == files
    saved = re.findall(r"Saved (.*) \(device", run.stdout)
    for data, name in zip(photos.values(), saved, strict=True):
        result = photo_filter.decode((tmp_path / name).read_bytes())
        np.testing.assert_array_equal(result, cartoon_of(data))


def test_a_file_in_place_of_the_folder_is_named_and_kept(tmp_path):
    (tmp_path / "taken").write_text("mine")
    run = pipeline("--out", "taken", cwd=tmp_path)
    assert run.returncode == 1
    assert run.stderr.startswith("Cannot save to taken")
    assert (tmp_path / "taken").read_text() == "mine"
