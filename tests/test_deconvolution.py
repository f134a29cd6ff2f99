"""examples/deconvolution.py."""

import asyncio
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from scipy import ndimage

import aiocl
from tests.support import ROOT

Image = pytest.importorskip("PIL.Image")
pytest.importorskip("reikna")


@pytest.mark.filterwarnings("ignore")  # reikna's own.
@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 2), ("uint16", 1)])
def test_it_undoes_a_blur_and_keeps_the_kind_of_picture(tmp_path, capsys, dtype, channels):
    from examples.deconvolution import Fourier, main

    device = aiocl.find_devices()[0]
    queue = cl.CommandQueue(_context := cl.Context([device]), device)
    Fourier()(queue, ones := cla.to_device(queue, np.ones((1, 64, 64), "complex64")))
    if not np.allclose(ones.get(), np.fft.fft2(np.ones((1, 64, 64))), atol=0.1):
        pytest.skip("this driver gets reikna's FFT wrong in plain pyopencl, as PoCL 7.1 does")
    sharp = np.zeros((30, 36))
    sharp[10:20, 8:12] = sharp[5:8, 20:30] = np.iinfo(dtype).max * 0.7
    blurred = ndimage.gaussian_filter(sharp, 1.5).round().astype(dtype)
    opacity = np.full_like(blurred, 99)
    Image.fromarray(np.dstack([blurred, opacity][:channels]).squeeze()).save(tmp_path / "in.png")
    asyncio.run(main(tmp_path / "in.png", tmp_path / "out.png", 1.5, 30))
    with Image.open(tmp_path / "out.png") as picture:
        result = np.atleast_3d(np.array(picture))
    assert "equal to SciPy's" in capsys.readouterr().out
    assert result.shape == (30, 36, channels) and (result[..., 1:] == 99).all()
    assert np.abs(result[..., 0] - sharp).mean() < 0.6 * np.abs(blurred - sharp).mean()


@pytest.mark.parametrize(
    ("mode", "frames", "target", "cause"),
    [
        ("RGBA", 1, "out.jpg", "cannot write mode RGBA"),
        ("I;16", 1, "out.gif", "all the picture's bits"),
        ("L", 1, "out.psd", "extension"),
        ("L", 3, "out.png", "has 3 frames"),
    ],
)
def test_nothing_is_lost_to_a_format(tmp_path, mode, frames, target, cause):
    from examples.deconvolution import main

    picture = Image.new(mode, (8, 8))
    picture.save(tmp_path / "in.tif", save_all=True, append_images=[picture] * (frames - 1))
    (tmp_path / target).write_text("older")
    with pytest.raises((ValueError, OSError), match=cause):
        asyncio.run(main(tmp_path / "in.tif", tmp_path / target, 1.5, 1))
    assert (tmp_path / target).read_text() == "older"


@pytest.mark.parametrize(
    ("target", "cause"), [("in.png", "same file"), ("out.png", "cannot identify")]
)
def test_bad_input_is_refused(tmp_path, target, cause):
    (tmp_path / "in.png").write_text("no picture")
    command = [sys.executable, ROOT / "examples/deconvolution.py", "in.png", target]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["no picture"]
