"""Copying in the copy threads, piece by piece.

Each thread takes a piece from end to end: host memory to its own pinned slab to the device,
or back, or from one device to another. Several threads at once make the pipeline, and the
graph hears of a transfer only when it is over.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocl._commands.device_state import DeviceState
from aiocl._core.limiter import Limiter
from aiocl._core.progress import Progress
from aiocl._core.storage import OnHost
from aiocl._driver import api
from aiocl._driver.blocks import Block, Bytes
from aiocl._driver.packing import Unpacked
from aiocl._driver.threads import Workers, wait_quietly
from aiocl._memory.pinned import SLAB, PinnedMemory, is_pinned

# Each piece costs its thread several turns at the GIL, so a few large ones beat many small.
_SMALLEST_PIECE = 1 << 20
_PIECES = 4

Conversion = Callable[[], object]  # It takes the bytes on to an array of another kind.


@dataclass(frozen=True, slots=True)
class CopyThreads:
    workers: Workers
    pinned: PinnedMemory
    progress: Progress
    on_host: Limiter  # For transfers that involve no device.

    def copy(self, target: Bytes, source: Bytes) -> None:
        """Any thread, without the lock. Copy now, with the help of the threads that are free."""
        if source.size < 2 * _SMALLEST_PIECE:
            target.data[:] = source.data
        else:
            self.copy_rows(target, source)

    def copy_rows(self, target: NDArray[Any], source: NDArray[Any]) -> None:
        """The same, for arrays of one shape in any layout, with at least one row."""
        count = max(min(source.nbytes // _SMALLEST_PIECE, self.workers.count + 1, _PIECES), 1)
        step = -(-len(source) // count)
        pieces = deque(
            (target[at : at + step], source[at : at + step]) for at in range(0, len(source), step)
        )
        count = len(pieces)
        done: SimpleQueue[None] = SimpleQueue()

        def work() -> None:
            with contextlib.suppress(IndexError):  # No piece is left.
                while True:
                    np.copyto(*pieces.popleft())
                    done.put(None)

        for _ in range(count - 1):
            self.workers.submit(work)
        work()
        for _ in range(count):
            done.get()


@dataclass(slots=True)
class DeviceEnd:
    device: DeviceState
    block: Block
    queue: api.Queue


End: TypeAlias = DeviceEnd | OnHost


@dataclass(slots=True)
class Move:
    source: End
    source_at: int
    target: End
    target_at: int
    size: int


class Trouble(Exception):
    """What stopped a transfer, and on which device."""

    def __init__(self, device: DeviceState | None, cause: BaseException | int) -> None:
        self.device = device
        self.error: BaseException = self
        self.code = cause if isinstance(cause, int) else None
        if isinstance(cause, api.Error | MemoryError):
            self.code = api.code_of(cause)
        if isinstance(cause, BaseException):  # Its frames hold OpenCL objects.
            self.error = cause.with_traceback(None)


class StagedCopy:
    """One transfer's work: the moves, and then perhaps a conversion on the host."""

    def __init__(
        self, threads: CopyThreads, moves: list[Move], last: Conversion | None = None
    ) -> None:
        self._threads = threads
        self._moves = moves
        self._last = last
        self._pieces: deque[Move] = deque()
        self._runners = 0
        self._lock = threading.Lock()
        self._trouble: Trouble | None = None
        self._event: api.Event | None = None

    def start(self, done: Callable[[Trouble | None, api.Event | None], None], small: int) -> None:
        """`done` is called under the engine's lock; at once, for a `small` copy on the host."""
        ends = [e for m in self._moves for e in (m.source, m.target) if isinstance(e, DeviceEnd)]
        if lost := [end.device for end in ends if end.device.lost]:
            done(Trouble(lost[0], api.DEVICE_NOT_AVAILABLE), None)
            return
        total = sum(move.size for move in self._moves)
        is_filed = any(type(m.source) is Unpacked and m.source.dataset for m in self._moves)
        if total <= small and not is_filed and all(end.block.host is not None for end in ends):
            for move in self._moves:
                self._copy(move)
            self._convert(self._last)
            done(self._trouble, None)
            return
        step = min(max(total // _PIECES, _SMALLEST_PIECE) & -4096, SLAB)
        self._pieces.extend(
            Move(m.source, m.source_at + at, m.target, m.target_at + at, min(step, m.size - at))
            for m in self._moves
            for at in range(0, m.size, step)
        )
        self._done = done
        # A download is also work in the source's context, which must not be taken for idle.
        self._origins = {e.device for m in self._moves if isinstance(e := m.source, DeviceEnd)}
        for device in self._origins:
            device.as_origin.enter()
        copiers = self._threads.workers
        self._runners = count = max(min(len(self._pieces), copiers.count), 1)
        for _ in range(count):
            copiers.submit(self._run)

    def _finish(self) -> None:
        for device in self._origins:
            device.as_origin.leave()
        done, self._moves, self._last = self._done, [], None
        del self._done
        done(self._trouble, self._event)

    # From here on: copy threads.

    def _run(self) -> None:
        with self._lock:
            piece = self._pieces.popleft() if self._pieces and not self._trouble else None
        if piece is not None:
            self._copy(piece)
            piece = None
        with self._lock:
            if self._pieces and not self._trouble:
                # To the back of the line, so that a small transfer never waits for long.
                self._threads.workers.submit(self._run)
                return
            self._runners -= 1
            if self._runners:
                return
        self._pieces.clear()
        self._convert(self._last)
        self._threads.progress.deliver(self._finish)

    def _convert(self, conversion: Conversion | None) -> None:
        if conversion is not None and self._trouble is None:
            try:
                conversion()
            except Exception as error:
                self._trouble = Trouble(None, error)

    def _copy(self, move: Move) -> None:
        try:
            self._move(move)
        except Trouble as trouble:
            self._trouble = trouble.with_traceback(None)
        except Exception as error:
            self._trouble = Trouble(None, error)

    def _move(self, move: Move) -> None:
        source = _window(move.source, move.source_at, move.size)
        target: Any = _window(move.target, move.target_at, move.size)
        if isinstance(source, DeviceEnd):
            direct = _is_direct(source, target)
            slab = target if direct else self._slab(move.size)
            self._command(api.read, source, slab, move.source_at)
            if direct:
                return
            source = slab
        elif isinstance(target, DeviceEnd) and not _is_direct(target, source):
            source = _assign(self._slab(move.size), source)
        if isinstance(target, DeviceEnd):
            self._command(api.write, target, source, move.target_at)
        else:
            _assign(target, source)

    def _slab(self, size: int) -> Bytes:
        return self._threads.pinned.slab()[:size]

    def _command(
        self, enqueue: Callable[..., api.Event], end: DeviceEnd, host: Any, at: int
    ) -> None:
        event = None
        try:
            with end.device.staging_lock:
                event = enqueue(end.queue, end.block.mem, host, at, None, False)
                if end.device.kind == "cpu":
                    # Oclgrind runs the command here, under the GIL; in `wait` it would race.
                    api.flush(end.queue)
            api.wait(event)  # It may spin, but a piece takes about as long as the shortest nap.
            status = api.query(event, api.STATUS)
        except api.Error as error:
            status = api.code_of(error) if event is None else wait_quietly(event, 0.0) or -1
        if status < 0:
            if api.is_vague(status):
                with end.device.staging_lock:
                    end.device.check_up(end.queue)
            raise Trouble(end.device, status)
        self._event = event


def _window(end: End, at: int, size: int) -> End:
    """The bytes themselves, wherever they are host memory."""
    if isinstance(end, DeviceEnd):
        return end if end.block.host is None else end.block.host[at : at + size]
    return None if end is None else end[at : at + size]


def _is_direct(end: DeviceEnd, other: End) -> bool:
    return isinstance(other, np.ndarray) and (not end.device.quirks.stages or is_pinned(other))


def _assign(target: Bytes, source: OnHost) -> Bytes:
    if isinstance(source, Unpacked):
        source.copy_to(target)
    else:
        target[:] = 0 if source is None else source
    return target
