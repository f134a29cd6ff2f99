"""A trace's times as a table."""

from __future__ import annotations

import html
import math
import statistics
from dataclasses import dataclass

from aiocl._features.trace.span import Span

_HEADINGS = "Device", "Work", "Kind", "Count", "Total ms", "Median ms"
_WORDS = 3  # The columns that are not numbers.


@dataclass(frozen=True, slots=True)
class Row:
    device: str
    name: str
    kind: str
    count: int
    total: float
    median: float


class TraceSummary:
    """Where the time of a trace went. Print it, or let a notebook show it.

    Attributes:
        rows: One for each kernel or kind of transfer on each device, with the longest `total`
            first. Each has `device`, `name`, `kind`, `count`, and `total` and `median` in seconds.
        seconds: From the start of the first work to the end of the last.
        busy: For each device, the part of those seconds in which it ran or copied something.
    """

    def __init__(self, devices: list[str], spans: list[Span]) -> None:
        """The spans are in the order of their starts, and the last of `devices` is the host."""
        times: dict[tuple[int, str, str], list[float]] = {}
        worked, ends = [0.0] * len(devices), [-math.inf] * len(devices)
        for span in spans:
            key = span.device, span.name, span.kind
            times.setdefault(key, []).append((span.end - span.start) * 1e-6)
            worked[span.device] += max(span.end - max(span.start, ends[span.device]), 0) * 1e-6
            ends[span.device] = max(ends[span.device], span.end)
        rows = [
            Row(devices[device], name, kind, len(each), sum(each), statistics.median(each))
            for (device, name, kind), each in times.items()
        ]
        self.rows = tuple(sorted(rows, key=lambda row: -row.total))
        self.seconds = (max(ends) - spans[0].start) * 1e-6 if spans else 0.0
        self.busy = {
            device: min(seconds / self.seconds, 1.0) if seconds else 0.0
            for device, seconds in zip(devices[:-1], worked, strict=False)
        }

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (r.device, r.name, r.kind, f"{r.count:,}", _ms(r.total), _ms(r.median))
            for r in self.rows
        ]

    def _notes(self) -> list[str]:
        return [
            f"{device} was busy for {part:.0%} of {_ms(self.seconds)} ms."
            for device, part in self.busy.items()
        ]

    def __repr__(self) -> str:
        table = [_HEADINGS, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(widths[at]) if at < _WORDS else cell.rjust(widths[at])
                for at, cell in enumerate(cells)
            )
            for cells in table
        ]
        return "\n".join([*lines, "", *self._notes()])

    def _repr_html_(self) -> str:
        rows = [_tagged("th", _HEADINGS), *(_tagged("td", cells) for cells in self._cells())]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{table}</table>{_tagged('p', self._notes())}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f}"


def _tagged(tag: str, texts: tuple[str, ...] | list[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
