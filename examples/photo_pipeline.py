"""Turn photos into cartoons, on all devices at once.

Results are saved as PNG under new names, so no file is ever overwritten. A file that cannot
be read is named and skipped, and the exit status is then 1.
"""

import argparse
import asyncio
import itertools
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import photo_filter
from photo_filter import Pixels

import aiocl

Source = Path | int  # A file, or the seed of a generated picture.


@dataclass
class Cartoon:
    source: Source
    device: aiocl.Device
    before: Pixels
    after: Pixels
    png: bytes


def load(source: Source) -> Pixels:
    if isinstance(source, int):
        return photo_filter.generate(seed=source)
    return photo_filter.decode(source.read_bytes())


async def draw(device: aiocl.Device, source: Source) -> Cartoon | None:
    """The job. An exception would cancel the others, so a bad file gives None instead."""
    try:
        before = await asyncio.to_thread(load, source)
    except (OSError, photo_filter.UnreadableError) as error:
        print(f"Skipped {source}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
        return None
    after = await photo_filter.apply_filter(device, before)
    png = await asyncio.to_thread(photo_filter.encode, after)
    return Cartoon(source, device, before, after, png)


def save(cartoon: Cartoon, folder: Path) -> Path:
    source = cartoon.source
    stem = f"generated{source}" if isinstance(source, int) else source.stem
    stem = stem.encode(errors="replace")[:200].decode(errors="ignore")  # Names have a limit.
    for number in itertools.count(1):
        path = folder / (f"{stem}-cartoon.png" if number == 1 else f"{stem}-cartoon-{number}.png")
        try:
            with path.open("xb") as file:
                file.write(cartoon.png)
        except FileExistsError:
            continue
        return path


async def check(cartoon: Cartoon) -> None:
    expected = await asyncio.to_thread(photo_filter.reference, cartoon.before)
    if not np.array_equal(cartoon.after, expected):
        raise ArithmeticError(f"{cartoon.device.name} and NumPy drew different pictures.")
    print("The first picture equals NumPy's.")


async def main(sources: list[Source], folder: Path) -> int:
    """Returns the number of files skipped."""
    folder.mkdir(parents=True, exist_ok=True)
    drawn: Counter[aiocl.Device] = Counter()
    async with (
        aiocl.Runtime(aiocl.find_devices(at_least=2, repeat=True)) as rt,
        rt.imap(draw, sources) as cartoons,
    ):
        async for cartoon in cartoons:
            if cartoon is None:
                continue
            if not drawn:
                await check(cartoon)
            drawn[cartoon.device] += 1
            path = await asyncio.to_thread(save, cartoon, folder)
            print(f"Saved {path} (device {cartoon.device.index})")

    for device, did in zip(rt.devices, rt.stats().devices, strict=True):
        print(
            f"Device {device.index}, {device.name}: {drawn[device]} picture(s), {did.kernels} "
            f"kernels, {did.bytes_in / 1e6:.1f} MB in, {did.bytes_out / 1e6:.1f} MB out"
        )
    return len(sources) - drawn.total()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "photos", nargs="*", type=Path, metavar="PHOTO", help="JPEG or PNG (default: generated)"
    )
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="default: out")
    args = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # A file's name need not be valid text.
    try:
        skipped = asyncio.run(main(args.photos or list(range(1, 9)), args.out))
    except OSError as error:
        sys.exit(f"Cannot save to {args.out}: {error.strerror}")
    except aiocl.Error as error:
        sys.exit(str(error))
    sys.exit(1 if skipped else 0)
