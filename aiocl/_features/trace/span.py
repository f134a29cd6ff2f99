"""One bar of a timeline."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Span:
    id: int
    name: str
    kind: str  # "kernel", "replay", "write", "read", "migration", "fill", "copy" or "call".
    device: int  # An index into the device names; the host comes last.
    queue: str
    start: float  # Microseconds since the trace began.
    end: float
    sources: tuple[int, ...]  # The ids of the spans whose data it used.
    details: dict[str, object]


QUEUES = ("upload", "compute", "download", "call")


def rows_of(spans: list[Span]) -> list[tuple[int, str, list[Span]]]:
    """A row for each device and queue, and more where the copy threads overlap transfers."""
    lanes: dict[tuple[int, int], list[list[Span]]] = {}
    for span in spans:
        rows = lanes.setdefault((span.device, QUEUES.index(span.queue)), [])
        row = next((row for row in rows if row[-1].end <= span.start), None)
        if row is None:
            rows.append([span])
        else:
            row.append(span)
    return [
        (device, QUEUES[queue], row)
        for device, queue in sorted(lanes)
        for row in lanes[device, queue]
    ]
