"""A service for a detector's frames: each is corrected, cropped and reduced on any of the devices.

A client sends frames over TCP. Each is its length in bytes, as a little-endian uint32, and then
that many bytes of little-endian uint16 pixels. It gets one line of JSON for each frame, in order:
the results, or an error.

    python examples/detector_service.py --demo 100    # With a client of its own.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import signal
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import numpy as np
from anyio.abc import Listener, SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from numpy.typing import NDArray

import aiocl

HOST = "127.0.0.1"
PIXEL = np.dtype("<u2")
GONE = anyio.BrokenResourceError, anyio.ClosedResourceError, TimeoutError

Frame = NDArray[np.uint16] | str  # Its pixels, or what was wrong with it.
Answer = dict[str, Any]
log = logging.getLogger("detector")


@dataclass
class Detector:
    dark: aiocl.Buffer
    flat: aiocl.Buffer
    region: tuple[slice, slice]

    async def analyse(self, device: aiocl.Device, raw: Frame) -> Answer:
        """A job, so its expressions run on `device`."""
        if isinstance(raw, str):
            return {"error": raw}
        frame, region = device.runtime.array(raw), self.region
        roi = (frame[region] - self.dark[region]) / self.flat[region]
        roi[(roi < 0) | ~np.isfinite(roi)] = 0  # A dead pixel has a flat of zero.
        peak, at, profile = await aiocl.gather(roi.max(), roi.argmax(), roi.sum(axis=0))
        if not np.isfinite(profile).all():
            return {"error": "The sums overflow. Check the flat."}
        where = [int(each) for each in np.unravel_index(at, roi.shape)]
        return {"peak": float(peak), "at": where, "profile": profile.tolist()}


class Service:
    def __init__(
        self, rt: aiocl.Runtime, detector: Detector, timeout: float = 10, most_clients: int = 64
    ) -> None:
        self._rt = rt
        self._detector = detector
        self._timeout = timeout
        self._places = anyio.Semaphore(most_clients)
        self._stopping = False
        self._listening: set[anyio.CancelScope] = set()

    async def serve(self, listener: Listener[SocketStream]) -> None:
        """Until `stop`, and until every frame that has been taken is answered."""
        async with anyio.create_task_group() as clients, listener:
            with self._until_stopped():
                await listener.serve(self._attend, clients)

    def stop(self) -> None:
        self._stopping = True
        for scope in self._listening:
            scope.cancel()

    @contextlib.contextmanager
    def _until_stopped(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._listening.add(scope)
            if self._stopping:
                scope.cancel()
            try:
                yield
            finally:
                self._listening.remove(scope)

    async def _attend(self, stream: SocketStream) -> None:
        """`imap` takes only a few frames ahead. So if the devices or the client's reading fall
        behind, the socket fills up and the client has to wait."""
        async with stream:
            with contextlib.suppress(*GONE):
                if self._places.value:
                    async with self._places:
                        await self._answer(stream)
                else:
                    await self._send(stream, {"error": "There are too many clients."})
                # To close with frames unread would reset the connection, and lose the last answers.
                await stream.send_eof()
                with anyio.fail_after(1):
                    async for _ in stream:
                        pass

    async def _answer(self, stream: SocketStream) -> None:
        frames, number = self._frames(BufferedByteReceiveStream(stream)), 0
        async with contextlib.aclosing(frames), self._rt.imap(self._analyse, frames) as answers:
            async for answer in answers:
                await self._send(stream, {"frame": number} | answer)
                number += 1

    async def _analyse(self, device: aiocl.Device, raw: Frame) -> Answer:
        try:
            return await self._detector.analyse(device, raw)
        except aiocl.Error as error:
            log.exception("A frame failed.")
            return {"error": f"The device failed: {type(error).__name__}."}

    async def _send(self, stream: SocketStream, answer: Answer) -> None:
        with anyio.fail_after(self._timeout):
            await stream.send(json.dumps(answer).encode() + b"\n")

    async def _frames(self, stream: BufferedByteReceiveStream) -> AsyncGenerator[Frame, None]:
        while not self._stopping:
            frame: Frame | None = None
            try:
                with self._until_stopped(), anyio.fail_after(self._timeout):
                    frame = await self._receive(stream)
            except TimeoutError:
                yield f"No whole frame has come for {self._timeout:g} s."
            except anyio.IncompleteRead:
                yield "The stream has ended within a frame."
            if frame is None:
                break
            yield frame
        if self._stopping:
            yield "The service is stopping. Send this frame and the later ones again."

    async def _receive(self, stream: BufferedByteReceiveStream) -> Frame | None:
        """None at the end of the stream."""
        try:
            first = await stream.receive(1)
        except anyio.EndOfStream:
            return None
        length = left = int.from_bytes(first + await stream.receive_exactly(3), "little")
        shape, expected = self._detector.dark.shape, self._detector.dark.size * PIXEL.itemsize
        if length == expected:
            return np.frombuffer(await stream.receive_exactly(length), PIXEL).reshape(shape)
        while left:  # Skip it in pieces, to find the next frame.
            left -= len(await stream.receive_exactly(min(left, 1 << 16)))
        return f"The frame has {length:,} bytes, but {shape} pixels take {expected:,}."


async def ask(port: int, frames: Iterable[bytes]) -> AsyncIterator[Answer]:
    """A client. It sends while it receives, since the service reads only as fast as it answers."""
    reader, writer = await asyncio.open_connection(HOST, port, limit=1 << 24)

    async def send() -> None:
        for frame in frames:
            writer.write(len(frame).to_bytes(4, "little") + frame)
            await writer.drain()
        writer.write_eof()

    sending = asyncio.create_task(send())
    try:
        async for line in reader:
            yield json.loads(line)
    finally:
        sending.cancel()
        writer.close()


def calibration(path: Path | None, default: float, shape: tuple[int, ...]) -> NDArray[np.float32]:
    values = np.full(shape, default) if path is None else np.load(path)
    if not isinstance(values, np.ndarray) or values.shape != shape:
        raise ValueError(f"{path} must be a .npy file of the shape {shape}. See --shape.")
    return values.astype("float32")


async def main(options: argparse.Namespace) -> None:
    shape, (top, bottom, left, right) = tuple(options.shape), options.crop
    dark, flat = calibration(options.dark, 100, shape), calibration(options.flat, 1, shape)
    async with aiocl.Runtime() as rt:
        detector = Detector(rt.array(dark), rt.array(flat), np.s_[top:bottom, left:right])
        for device in rt.devices:  # The first frame on each builds the kernels.
            await rt.run(detector.analyse, np.zeros(shape, PIXEL), devices=device)
        service, loop = Service(rt, detector, options.timeout), asyncio.get_running_loop()
        listener = await anyio.create_tcp_listener(local_host=HOST, local_port=options.port)
        port = listener.extra(SocketAttribute.local_port)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(service.stop))
        print(f"listening on {HOST}:{port}", flush=True)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(service.serve, listener)
            if options.demo:
                rng = np.random.default_rng(0)
                frames = (
                    rng.poisson(120, shape).astype(PIXEL).tobytes() for _ in range(options.demo)
                )
                async for answer in ask(port, frames):
                    print({key: answer[key] for key in answer if key != "profile"})
                service.stop()
    print("stopped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Correct, crop and reduce a detector's frames.")
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (any that is free)")
    parser.add_argument(
        "--shape", type=int, nargs=2, default=[256, 256], metavar=("ROWS", "COLUMNS")
    )
    parser.add_argument("--crop", type=int, nargs=4, metavar=("TOP", "BOTTOM", "LEFT", "RIGHT"))
    parser.add_argument("--dark", type=Path, help="a .npy file to subtract (100 everywhere)")
    parser.add_argument("--flat", type=Path, help="a .npy file to divide by (1 everywhere)")
    parser.add_argument("--timeout", type=float, default=10, help="seconds for each frame (10)")
    parser.add_argument("--demo", type=int, default=0, metavar="N", help="send N frames, and stop")
    args = parser.parse_args()
    rows, columns = args.shape
    args.crop = args.crop or [rows // 8, rows - rows // 8, columns // 8, columns - columns // 8]
    if not (
        0 <= args.crop[0] < args.crop[1] <= rows and 0 <= args.crop[2] < args.crop[3] <= columns
    ):
        parser.error("--crop must be a region of at least one pixel within --shape")
    if not (rows * columns <= 1 << 26 and args.timeout > 0 and 0 <= args.port < 1 << 16):
        parser.error("--shape may have 2**26 pixels, --port 16 bits, and --timeout is above 0")
    try:
        asyncio.run(main(args))
    except (aiocl.Error, OSError, ValueError, EOFError) as error:
        raise SystemExit(f"error: {error}") from None
