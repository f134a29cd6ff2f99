"""Ray-trace one scene in tiles, on every device of this host or of a Dask cluster.

Saves the picture, and a second one that shows which device drew each tile. With --sliced, one
device draws it all in one long launch, which shows its progress and yields to Ctrl-C.
"""

import argparse
import asyncio
import collections
import colorsys
import contextlib
import os
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from tqdm import tqdm

import aiocl

# As text, so that it travels with the job to hosts that lack the file.
SOURCE = Path(__file__).with_suffix(".cl").read_text()
GROUP = 8  # A fixed local size: with None, PoCL would compile again for each size of tile.

Pixels = NDArray[np.uint8]


class Tile(NamedTuple):
    left: int
    top: int
    width: int
    height: int
    picture: tuple[int, int]  # The width and height of the whole.
    samples: int  # Rays for each pixel.


def tiles(width: int, height: int, size: int, samples: int = 16) -> list[Tile]:
    """Cut a picture into squares, with smaller pieces at the right and bottom edges."""
    return [
        Tile(x, y, min(size, width - x), min(size, height - y), (width, height), samples)
        for y in range(0, height, size)
        for x in range(0, width, size)
    ]


async def launch(
    device: aiocl.Device, tile: Tile, sliced: bool = False
) -> tuple[aiocl.Op[None], aiocl.Buffer]:
    rt = device.runtime
    program = await rt.build(SOURCE)  # Compiled once; later calls share that build.
    render = program.render.sliced() if sliced else program.render
    rgb = rt.empty((tile.height, tile.width, 3), "uint8")
    grid = [-(-length // GROUP) * GROUP for length in (tile.width, tile.height)]
    op = render(device, grid, (GROUP, GROUP), aiocl.Out(rgb), tile[:4], tile.picture, tile.samples)
    return op, rgb


async def render_tile(device: aiocl.Device, tile: Tile) -> Pixels:
    """The job. It has no side effect, so it may run twice."""
    _, rgb = await launch(device, tile)
    return await rgb.read()


def signature_of(device: aiocl.Device) -> str:
    return f"{socket.gethostname()}/{os.getpid()} device {device.index}: {device.name}"


async def render_and_sign(device: aiocl.Device, tile: Tile) -> tuple[Pixels, str]:
    return await render_tile(device, tile), signature_of(device)


async def in_one_launch(whole: Tile, selector: str | None) -> tuple[Pixels, str]:
    async with aiocl.Runtime(aiocl.find_devices(selector)[:1]) as rt:
        op, rgb = await launch(rt.devices[0], whole, sliced=True)
        with tqdm(total=100, unit="%") as bar:
            while bar.n < 100 and not (op.done() and op.exception()):
                await asyncio.wait([op], timeout=0.1)
                bar.update(int(100 * op.progress) - bar.n)
        return await rgb.read(), signature_of(rt.devices[0])


async def on_this_host(work: list[Tile], selector: str | None) -> list[tuple[Pixels, str]]:
    devices = aiocl.find_devices(selector, at_least=2, repeat=True)
    async with aiocl.Runtime(devices) as rt:
        return await rt.map(render_and_sign, work, idempotent=True)


async def on_a_cluster(
    work: list[Tile], selector: str | None, scheduler: str | None, workers: int | None
) -> list[tuple[Pixels, str]]:
    run = aiocl.dask.map  # Without Dask, this says what to install.
    from distributed import Client, LocalCluster

    async with contextlib.AsyncExitStack() as stack:
        cluster = scheduler or await stack.enter_async_context(
            LocalCluster(
                n_workers=workers,
                threads_per_worker=3,  # The jobs in flight on each worker.
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # Its health check.
                asynchronous=True,
            )
        )
        client = await stack.enter_async_context(Client(cluster, asynchronous=True))
        return await run(client, render_and_sign, work, devices=selector)


def assemble(work: list[Tile], pieces: list[Pixels]) -> Image.Image:
    picture = Image.new("RGB", work[0].picture)
    for tile, pixels in zip(work, pieces, strict=True):
        picture.paste(Image.fromarray(pixels), (tile.left, tile.top))
    return picture


def who_drew_what(picture: Image.Image, work: list[Tile], signatures: list[str]) -> Image.Image:
    """The picture in grey, with each tile in its device's colour and a key below."""
    names = sorted(set(signatures))
    chart = Image.new("RGB", (picture.width, picture.height + 20 * len(names) + 8), "white")
    chart.paste(picture.convert("L"))
    draw = ImageDraw.Draw(chart, "RGBA")
    for index, name in enumerate(names):
        hue = 0.58 + index / len(names)
        colour = tuple(int(255 * part) for part in colorsys.hsv_to_rgb(hue % 1, 0.9, 0.95))
        mine = [tile for tile, by in zip(work, signatures, strict=True) if by == name]
        for x, y, width, height, *_ in mine:
            draw.rectangle((x, y, x + width - 1, y + height - 1), (*colour, 120), (0, 0, 0, 50))
        y = picture.height + 8 + 20 * index
        draw.rectangle((8, y, 20, y + 12), colour)
        draw.text((28, y), f"{len(mine)} tiles, {name}", "black")
    return chart


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 16384:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 16384")
    return int(text)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR")
    parser.add_argument("--width", type=positive, default=960)
    parser.add_argument("--height", type=positive, default=540)
    parser.add_argument("--tile", type=positive, default=64, help="a tile's side, in pixels")
    parser.add_argument("--samples", type=positive, default=16, help="rays for each pixel")
    parser.add_argument("--devices", help='"gpu", "cpu" or part of a name; by default, all')
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask cluster")
    where.add_argument("--local-cluster", type=positive, metavar="N", help="start N Dask workers")
    where.add_argument("--sliced", action="store_true", help="one launch, on one device")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    side = max(options.width, options.height) if options.sliced else options.tile
    work = tiles(options.width, options.height, side, options.samples)
    start = time.perf_counter()
    if options.sliced:
        results = [await in_one_launch(work[0], options.devices)]
    elif options.scheduler or options.local_cluster:
        results = await on_a_cluster(
            work, options.devices, options.scheduler, options.local_cluster
        )
    else:
        results = await on_this_host(work, options.devices)
    print(f"{len(work)} tiles in {time.perf_counter() - start:.2f} s, start-up included")

    signatures = [signature for _, signature in results]
    for name, count in sorted(collections.Counter(signatures).items()):
        print(f"{count:6} by {name}")
    picture = assemble(work, [pixels for pixels, _ in results])
    chart = who_drew_what(picture, work, signatures)
    for image, name in ((picture, "scene.png"), (chart, "scene-devices.png")):
        image.save(options.out / name)
        print("saved", options.out / name)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (aiocl.NoDeviceError, ImportError, OSError) as error:
        sys.exit(f"raytracer: {error}")
