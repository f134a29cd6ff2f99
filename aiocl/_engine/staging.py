"""Copying in the copy threads, piece by piece.

Each thread takes a piece from end to end: host memory to its own pinned slab to the device,
or back, or from one device to another. Several threads at once make the pipeline, and the
loop hears of a transfer only when it is over.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from aiocl._driver import api
from aiocl._driver.blocks import Block, Bytes
from aiocl._engine.pinned import SLAB, is_pinned

if TYPE_CHECKING:
    from aiocl._engine.core import Engine
    from aiocl._engine.unit import Unit

# Each piece costs its thread several turns at the GIL, so a few large ones beat many small.
_SMALLEST_PIECE = 1 << 20
_PIECES = 4

Conversion = tuple[NDArray[Any], NDArray[Any]]  # Target and source, for `numpy.copyto`.


def as_bytes(array: NDArray[Any]) -> Bytes | None:
    """The array's own bytes, if they are laid out as a kernel expects."""
    dtype = array.dtype
    if array.flags.c_contiguous and (
        dtype.isnative if dtype.names is None else dtype == native(dtype)
    ):
        return array.ravel().view(np.uint8)
    return None


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative and dtype.names is None else dtype.newbyteorder("=")


def packed_like(array: NDArray[Any]) -> tuple[NDArray[Any], Bytes]:
    """Room for a copy in C order and native byte order, and its bytes."""
    packed = np.empty(array.shape, native(array.dtype))
    return packed, packed.ravel().view(np.uint8)


@dataclass(slots=True)
class DeviceEnd:
    unit: Unit
    block: Block
    queue: api.Queue


End: TypeAlias = DeviceEnd | Bytes | None  # None is a source of zeros.


@dataclass(slots=True)
class Move:
    source: End
    source_at: int
    target: End
    target_at: int
    size: int


class Trouble(Exception):
    """What stopped a transfer, and on which device."""

    def __init__(self, unit: Unit | None, cause: BaseException | int) -> None:
        self.unit = unit
        self.error: BaseException = self if isinstance(cause, int) else cause
        self.code = cause if isinstance(cause, int) else None
        if isinstance(cause, api.Error):
            self.code = api.code_of(cause)
        elif isinstance(cause, MemoryError):
            self.code = api.ALLOCATION_FAILURE


class Haul:
    """One transfer's work: a conversion on the host, the moves, and another conversion."""

    def __init__(
        self,
        engine: Engine,
        moves: list[Move],
        first: Conversion | None = None,
        last: Conversion | None = None,
    ) -> None:
        self._engine = engine
        self._moves = moves
        self._first = first
        self._last = last
        self._pieces: deque[Move] = deque()
        self._runners = 0
        self._lock = threading.Lock()
        self._trouble: Trouble | None = None
        self._event: api.Event | None = None

    def _device_ends(self) -> list[DeviceEnd]:
        return [e for m in self._moves for e in (m.source, m.target) if isinstance(e, DeviceEnd)]

    def lost_unit(self) -> Unit | None:
        return next((end.unit for end in self._device_ends() if end.unit.lost), None)

    def start(self, done: Callable[[Trouble | None, api.Event | None], None], small: int) -> None:
        """`done` is called on the loop; at once, for a `small` copy within host memory."""
        engine = self._engine
        total = sum(move.size for move in self._moves)
        size = self._first[0].nbytes if self._first else total
        if size <= small and all(end.block.host is not None for end in self._device_ends()):
            self._convert(self._first)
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
        self._sources = {e.unit for m in self._moves if isinstance(e := m.source, DeviceEnd)}
        for unit in self._sources:
            unit.hauls += 1
        engine.hauls += 1
        if self._first is None:
            self._fan_out()
        else:
            engine.copiers.submit(self._convert_first)

    def _finish(self) -> None:
        self._engine.hauls -= 1
        for unit in self._sources:
            unit.hauls -= 1
        done, self._moves, self._first, self._last = self._done, [], None, None
        del self._done
        done(self._trouble, self._event)

    # From here on: copy threads.

    def _convert_first(self) -> None:
        self._convert(self._first)
        self._fan_out()

    def _fan_out(self) -> None:
        copiers = self._engine.copiers
        self._runners = count = max(min(len(self._pieces), copiers.count), 1)
        for _ in range(count):
            copiers.submit(self._run)

    def _run(self) -> None:
        with self._lock:
            piece = self._pieces.popleft() if self._pieces and not self._trouble else None
        if piece is not None:
            self._copy(piece)
            piece = None
        with self._lock:
            if self._pieces and not self._trouble:
                # To the back of the line, so that a small transfer never waits for long.
                self._engine.copiers.submit(self._run)
                return
            self._runners -= 1
            if self._runners:
                return
        self._pieces.clear()
        self._convert(self._last)
        self._engine.mailbox.post(self._finish)

    def _convert(self, conversion: Conversion | None) -> None:
        if conversion is not None and self._trouble is None:
            try:
                np.copyto(*conversion, casting="equiv")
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
        target = _window(move.target, move.target_at, move.size)
        assert target is not None
        if isinstance(source, DeviceEnd):
            direct = not isinstance(target, DeviceEnd) and _is_direct(source, target)
            slab: Any = target if direct else self._slab(move.size)
            self._command(api.read, source, slab, move.source_at)
            if direct:
                return
            source = slab
        elif (
            isinstance(target, DeviceEnd) and source is not None and not _is_direct(target, source)
        ):
            slab = self._slab(move.size)
            slab[:] = source
            source = slab
        if isinstance(target, DeviceEnd):
            self._command(api.write, target, source, move.target_at)
        else:
            target[:] = 0 if source is None else source

    def _slab(self, size: int) -> Bytes:
        return self._engine.pinned.slab()[:size]

    def _command(
        self, enqueue: Callable[..., api.Event], end: DeviceEnd, host: Any, at: int
    ) -> None:
        event = None
        try:
            with end.unit.haul_lock:
                event = enqueue(end.queue, end.block.mem, host, at, None, False)
                if end.unit.kind == "cpu":
                    # Oclgrind runs the command here, under the GIL; in `wait` it would race.
                    api.flush(end.queue)
            api.wait(event)  # It may spin, but a piece takes about as long as the shortest nap.
            status = api.query(event, api.STATUS)
        except api.Error as error:
            status = api.code_of(error) if event is None else min(api.status_of(event), -1)
        if status < 0:
            raise Trouble(end.unit, status)
        self._event = event


def _window(end: End, at: int, size: int) -> End:
    """The bytes themselves, wherever they are host memory."""
    if isinstance(end, DeviceEnd):
        return end if end.block.host is None else end.block.host[at : at + size]
    return None if end is None else end[at : at + size]


def _is_direct(end: DeviceEnd, host: Bytes) -> bool:
    return not end.unit.quirks.stages or is_pinned(host)
