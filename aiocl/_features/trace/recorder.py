"""Collecting finished work from the engine, and putting it on one clock."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter_ns

from aiocl._core.node import Node
from aiocl._core.pace import times_of
from aiocl._features.trace import perfetto, svg
from aiocl._features.trace.span import Span
from aiocl._features.trace.table import TraceSummary
from aiocl._runtime.engine import Engine

_QUEUE_OF = {"write": "upload", "migration": "upload", "read": "download", "call": "call"}
_MAX_ARROWS = 8  # Into one span.
_RECENT = 4096  # Finished work that an arrow can still start from.


@dataclass(slots=True)
class _Record:
    id: int
    sources: tuple[int, ...]
    kind: str
    details: dict[str, object]
    name: str = ""
    device: int = 0
    start: int = 0
    end: int = 0
    on_device_clock: bool = False


def _origins(node: Node) -> Iterator[Node]:
    """Its sources, and those behind the runtime's own joins, which get no span."""
    for source in node.sources:
        yield source
        if source.internal and source.command.kind == "join" and source.sources:
            yield from source.sources


def _note_error(record: _Record, error: BaseException) -> None:
    record.details["error"] = str(error)  # This may run the user's code.


class _Recorder:
    def __init__(self, engine: Engine, max_events: int) -> None:
        self.names = [f"{device.index}: {device.name}" for device in engine.devices] + ["host"]
        self.records: deque[_Record] = deque(maxlen=max_events)
        self.count = 0
        self.began = perf_counter_ns()
        # What to add to a device's time to get the host's. A command is queued just after
        # the host notes the time, so the largest difference seen is the closest.
        self.offsets: dict[int, int] = {}
        self._outside = engine.lock.outside
        self._ids = itertools.count()
        self._open: dict[Node, _Record] = {}
        self._recent: OrderedDict[Node, int] = OrderedDict()

    def added(self, node: Node) -> None:
        known = (r.id if (r := self._open.get(s)) else self._recent.get(s) for s in _origins(node))
        ids = dict.fromkeys(id_ for id_ in known if id_ is not None)
        command = node.command
        arrows = tuple(ids)[:_MAX_ARROWS]
        self._open[node] = _Record(next(self._ids), arrows, command.kind, command.details())

    def concluded(self, node: Node) -> None:
        record = self._open.pop(node, None)
        if record is None or node.times is None:
            return  # It began before the trace, never ran, or needed no command.
        record.name = node.name
        record.device = len(self.names) - 1 if node.device is None else node.device.index
        record.start, record.end = node.times
        if node.failure is not None:
            self._outside(functools.partial(_note_error, record, node.failure.error))
        if record.start == record.end and (times := times_of(node)):
            offset = record.start - times[0]
            self.offsets[record.device] = max(self.offsets.get(record.device, offset), offset)
            record.start, record.end, record.on_device_clock = times[2], times[3], True
        elif record.end <= record.start:
            record.end = perf_counter_ns()
        self.records.append(record)
        self.count += 1
        self._recent[node] = record.id
        if len(self._recent) > _RECENT:
            self._recent.popitem(last=False)

    def stop(self) -> None:
        self._open.clear()
        self._recent.clear()

    def spans(self) -> list[Span]:
        spans = []
        for r in list(self.records):  # Another thread may be adding one.
            shift = (self.offsets[r.device] if r.on_device_clock else 0) - self.began
            start, end = (r.start + shift) / 1e3, (r.end + shift) / 1e3
            queue = _QUEUE_OF.get(r.kind, "compute")
            spans.append(
                Span(r.id, r.name, r.kind, r.device, queue, start, end, r.sources, r.details)
            )
        return sorted(spans, key=lambda span: span.start)


class Trace:
    """What the devices did: the work that was enqueued and finished inside `with rt.trace()`.

    In a notebook it shows itself as a picture.
    """

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __len__(self) -> int:
        return len(self._recorder.records)

    @property
    def dropped(self) -> int:
        """How many early events were dropped to stay within `max_events`."""
        return self._recorder.count - len(self)

    def summary(self) -> TraceSummary:
        """The times of each kernel and kind of transfer, and how busy the devices were."""
        return TraceSummary(self._recorder.names, self._recorder.spans())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.json` for Perfetto, or a self-contained `.svg` picture."""
        path = Path(path)
        render = {".json": perfetto.render, ".svg": svg.render}.get(path.suffix.lower())
        if render is None:
            raise ValueError(f"save: path must end in .json or .svg, but is {str(path)!r}.")
        path.write_text(render(self._recorder.names, self._recorder.spans()), encoding="utf-8")

    def _repr_svg_(self) -> str:
        return svg.render(self._recorder.names, self._recorder.spans())

    def __repr__(self) -> str:
        return f"<Trace of {len(self)} events, {self.dropped} dropped>"


@contextlib.contextmanager
def recording(engine: Engine, max_events: int) -> Iterator[Trace]:
    recorder = _Recorder(engine, max_events)
    engine.observe(recorder, True)
    try:
        yield Trace(recorder)
    finally:
        engine.observe(recorder, False)
        recorder.stop()
