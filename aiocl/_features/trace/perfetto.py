"""The Trace Event format, which Perfetto and Chrome read."""

from __future__ import annotations

import json

from aiocl._features.trace.span import Span, rows_of


def render(names: list[str], spans: list[Span]) -> str:
    events: list[dict[str, object]] = []
    places: dict[int, tuple[Span, dict[str, int]]] = {}
    for device in sorted({span.device for span in spans}):
        events.append(
            {"ph": "M", "name": "process_name", "pid": device + 1, "args": {"name": names[device]}}
        )
    for tid, (device, queue, row) in enumerate(rows_of(spans), 1):
        track = {"pid": device + 1, "tid": tid + len(names)}
        events.append({"ph": "M", "name": "thread_name", **track, "args": {"name": queue}})
        for span in row:
            places[span.id] = span, track
            timing = {"ts": span.start, "dur": span.end - span.start}
            events.append(
                {
                    "ph": "X",
                    "name": span.name,
                    "cat": span.kind,
                    **track,
                    **timing,
                    "args": span.details,
                }
            )
    for span, track in places.values():
        for source, source_track in (places[id_] for id_ in span.sources if id_ in places):
            # A flow is bound to the slices that enclose its two times.
            flow = {"name": "data", "cat": "dependency", "id": len(events)}
            events.append(
                {"ph": "s", **flow, **source_track, "ts": (source.start + source.end) / 2}
            )
            events.append(
                {"ph": "f", "bp": "e", **flow, **track, "ts": (span.start + span.end) / 2}
            )
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
