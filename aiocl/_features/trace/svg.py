"""A timeline as one self-contained picture. ElementTree keeps every name text."""

from __future__ import annotations

import itertools
import math
from xml.etree.ElementTree import Element, SubElement, tostring

from aiocl._features.trace.span import Span, rows_of

_WIDTH, _LEFT, _RIGHT = 1100, 96, 24
_ROW, _BAR, _HEADING, _TOP = 24, 18, 26, 30
_CHARACTER = 6.6  # A safe width for one character of a label.
_MAX_ARROWS = 400  # More would hide the bars.
_INK, _FAINT, _FAILED = "#1f2328", "#d8dee4", "#cf222e"
_COLOURS = {
    "write": "#8ec3f5", "kernel": "#8fd6a0", "replay": "#8fd6a0", "read": "#f6c177",
    "migration": "#d9a7ee", "fill": "#c8cfd6", "copy": "#c8cfd6", "call": "#84d6d6",
}  # fmt: skip


def render(names: list[str], spans: list[Span]) -> str:
    root = Element(
        "svg",
        {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "11"},
    )
    _add(root, "rect", width="100%", height="100%", fill="white")
    marker = _add(
        _add(root, "defs"),
        "marker",
        id="aiocl-arrow",
        viewBox="0 0 6 6",
        refX=6,
        refY=3,
        markerWidth=6,
        markerHeight=6,
        orient="auto",
    )
    _add(marker, "path", d="M0 0L6 3L0 6z", fill=_INK)
    grid = _add(root, "g")
    labels = Element("g", {"fill": _INK, "pointer-events": "none"})
    first = min((span.start for span in spans), default=0.0)
    length = max(max((span.end for span in spans), default=0.0) - first, 1.0)
    scale = (_WIDTH - _LEFT - _RIGHT) / length

    y, previous = _TOP, (-1, "")
    boxes: dict[int, tuple[float, float, float]] = {}
    for device, queue, row in rows_of(spans):
        if device != previous[0]:
            _add(
                root,
                "text",
                names[device],
                x=8,
                y=y + 18,
                fill=_INK,
                font_weight="bold",
                font_size=12,
            )
            y += _HEADING
        if (device, queue) != previous:
            _add(root, "text", queue, x=20, y=y + 13, fill=_INK)
        previous = device, queue
        drawn_to, bars = -1.0, []
        for span in row:
            left = _LEFT + (span.start - first) * scale
            width = max((span.end - span.start) * scale, 1.0)
            if left + width > drawn_to + 0.5 or span.kind == "migration":  # Else it is hidden.
                _bar(root, span, left, y, width)
                boxes[span.id] = left, left + width, y + _BAR / 2
                drawn_to = left + width
                bars.append((span, left, drawn_to))
        _label_row(labels, bars, y)
        y += _ROW
    if not spans:
        _add(root, "text", "Nothing finished while the trace was on.", x=8, y=y + 18, fill=_INK)
        y += _HEADING

    _arrows(root, spans, boxes)
    root.append(labels)
    _axis(grid, length, scale, y)
    _legend(root, spans, y + 8)
    root.attrib |= {
        "width": str(_WIDTH),
        "height": str(y + 30),
        "viewBox": f"0 0 {_WIDTH} {y + 30}",
    }
    return tostring(root, encoding="unicode")


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = SubElement(parent, tag)
    for name, value in attributes.items():
        element.set(
            name.replace("_", "-"), f"{value:.1f}" if isinstance(value, float) else str(value)
        )
    if text is not None:  # XML has no way to write control characters.
        element.text = "".join(c if c.isprintable() else " " for c in text)
    return element


def _labels(span: Span) -> list[str]:
    """What to call a span, from the shortest to the fullest."""
    labels = [span.name]
    if isinstance(size := span.details.get("bytes"), int):
        labels.append(f"{labels[-1]} {_size(size)}")
    if "band" in span.details:
        labels.append(f"{labels[-1]} [{span.details['band']}]")
    if "cause" in span.details:
        labels.append(f"{labels[-1]} for {span.details['cause']}")
    return labels


def _bar(root: Element, span: Span, x: float, y: float, width: float) -> None:
    details = span.details
    colour = _FAILED if "error" in details else _COLOURS[span.kind]
    edge = "white" if width > 4 else "none"
    bar = _add(root, "rect", x=x, y=y, width=width, height=_BAR, fill=colour, stroke=edge)
    more = "".join(f"; {k}: {v}" for k, v in details.items() if k not in ("bytes", "cause", "band"))
    _add(bar, "title", f"{_labels(span)[-1]}; {_time(span.end - span.start)}{more}")


def _label_row(layer: Element, bars: list[tuple[Span, float, float]], y: float) -> None:
    """Label each bar inside. A migration that is too short for that is labelled beside."""
    taken_to = float(_LEFT)
    for index, (span, left, right) in enumerate(bars):
        places = [(left + 4, right - left - 4, "start")]
        if span.kind == "migration":
            following = bars[index + 1][1] if index + 1 < len(bars) else _WIDTH
            places += [(right + 4, following - right - 4, "start")]
            places += [(left - 4, left - taken_to - 4, "end")]
        taken_to = right
        for text, (x, room, anchor) in itertools.product(reversed(_labels(span)), places):
            if len(text) * _CHARACTER < room:
                _add(layer, "text", text, x=x, y=y + 13, text_anchor=anchor)
                if anchor == "start":
                    taken_to = max(right, x + len(text) * _CHARACTER)
                break


def _arrows(root: Element, spans: list[Span], boxes: dict[int, tuple[float, float, float]]) -> None:
    # Within a row the order is plain to see.
    pairs = [
        (boxes[source], boxes[span.id])
        for span in spans
        for source in span.sources
        if source in boxes and span.id in boxes and boxes[source][2] != boxes[span.id][2]
    ]
    group = _add(root, "g", stroke=_INK, stroke_width=0.7, opacity=0.5)
    for (_, x1, y1), (x2, _, y2) in pairs[:: len(pairs) // _MAX_ARROWS + 1]:
        _add(group, "line", x1=x1, y1=y1, x2=x2, y2=y2, marker_end="url(#aiocl-arrow)")


def _axis(grid: Element, length: float, scale: float, bottom: float) -> None:
    power = 10 ** math.floor(math.log10(length / 10))
    step = next(n * power for n in (1, 2, 5, 10, 20) if length / (n * power) <= 10)
    for tick in range(int(length / step) + 1):
        x = _LEFT + tick * step * scale
        _add(grid, "line", x1=x, y1=_TOP - 6, x2=x, y2=bottom, stroke=_FAINT)
        _add(grid, "text", _time(tick * step), x=x, y=_TOP - 10, fill=_INK, text_anchor="middle")


def _legend(root: Element, spans: list[Span], y: float) -> None:
    present = {span.kind for span in spans}
    for index, kind in enumerate(kind for kind in _COLOURS if kind in present):
        x = _LEFT + 100 * index
        _add(root, "rect", x=x, y=y, width=12, height=12, fill=_COLOURS[kind])
        _add(root, "text", kind, x=x + 17, y=y + 10, fill=_INK)


def _time(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= 0.9995 * size:  # Else 999.7 is rounded to "1e+03".
            return f"{microseconds / size:.3g} {unit}"
    return f"{microseconds:.3g} µs" if microseconds else "0"


def _size(nbytes: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= size:
            return f"{nbytes / size:.4g} {unit}"
    return f"{nbytes} B"
