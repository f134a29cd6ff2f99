"""The ray tracer, on this host and on a Dask cluster."""

import asyncio
import re
import subprocess
import sys

import numpy as np
import pytest

import aiocl
from tests.support import ROOT, two_devices

Image = pytest.importorskip("PIL.Image")
raytracer = pytest.importorskip("examples.raytracer")

WIDTH, HEIGHT, SAMPLES = 100, 60, 2


def run(folder, *arguments):
    size = ["--width", WIDTH, "--height", HEIGHT, "--samples", SAMPLES, "--tile", 16]
    command = [sys.executable, ROOT / "examples/raytracer.py", *size, *arguments]
    return subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)


def pixels_of(path):
    with Image.open(path) as image:
        return np.asarray(image)


def assert_alike(picture, other):
    """Drivers round differently, which moves the odd ray across an edge."""
    assert picture.shape == other.shape
    assert np.mean(abs(picture.astype(int) - other) > 3) < 0.02


@pytest.fixture(scope="module")
def whole():
    async def render():
        async with aiocl.Runtime(two_devices()[:1]) as rt:
            (tile,) = raytracer.tiles(WIDTH, HEIGHT, WIDTH, SAMPLES)
            return await rt.run(raytracer.render_tile, tile)

    return asyncio.run(render())


def test_the_scene_has_a_red_sphere_on_the_left_and_a_blue_one_on_the_right(whole):
    assert [whole[27, x].argmax() for x in (23, 78)] == [0, 2]


@pytest.mark.anyio
async def test_ragged_tiles_from_all_devices_make_the_same_picture(rt, whole):
    work = raytracer.tiles(WIDTH, HEIGHT, 13, SAMPLES)
    pieces = await rt.map(raytracer.render_tile, work, idempotent=True)
    assert_alike(np.asarray(raytracer.assemble(work, pieces)), whole)


def assert_rendered(child, folder, whole):
    assert child.returncode == 0, child.stderr
    assert sum(map(int, re.findall(r"(\d+) by ", child.stdout))) == 7 * 4
    assert_alike(pixels_of(folder / "out/scene.png"), whole)
    assert pixels_of(folder / "out/scene-devices.png").shape[0] > HEIGHT


def test_it_saves_both_pictures(tmp_path, whole):
    assert_rendered(run(tmp_path), tmp_path, whole)


def test_it_starts_a_local_cluster(tmp_path, whole):
    pytest.importorskip("distributed")
    assert_rendered(run(tmp_path, "--local-cluster", 2), tmp_path, whole)


def test_it_uses_a_running_scheduler(tmp_path, whole):
    from tests.dask_support import local_cluster

    with local_cluster(1) as cluster:
        child = run(tmp_path, "--scheduler", cluster.scheduler_address)
        assert f"/{cluster.workers[0].pid} device" in child.stdout, child.stderr
    assert_rendered(child, tmp_path, whole)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--tile", "0"], "whole number"), (["--devices", "abacus"], "matches 'abacus'")],
)
def test_bad_arguments_are_named(tmp_path, arguments, words):
    child = run(tmp_path, *arguments)
    assert child.returncode != 0
    assert words in child.stderr
    assert "Traceback" not in child.stderr


def test_one_sliced_launch_draws_the_same(tmp_path, whole):
    child = run(tmp_path, "--sliced")
    assert child.returncode == 0, child.stderr
    assert "100/100" in child.stderr
    assert_alike(pixels_of(tmp_path / "out/scene.png"), whole)
