"""Draw saved results: python -m benchmarks.chart OUT.svg LABEL=RESULTS.json ..."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

# A row's name, its label, and whether the row is a time, so that less is better.
ROWS = [
    ("await a 2 ms kernel ÷ set_callback", "await a 2 ms kernel, vs set_callback", True),
    ("search, 64 callers: batched queries/s / to_thread", "batched search, vs to_thread", False),
    ("await an empty kernel ÷ to_thread", "await an empty kernel, vs to_thread", True),
    ("streaming ordinary arrays ÷ raw, three queues", "stream ordinary arrays, vs raw", False),
    ("requests/s from 64 tasks ÷ to_thread", "requests from 64 tasks, vs to_thread", False),
    ("streaming pinned arrays ÷ raw, three queues", "stream pinned arrays, vs raw", False),
    ("await a 2 ms kernel ÷ blocking wait()", "await a 2 ms kernel, vs blocking wait()", True),
    ("await an empty kernel ÷ blocking wait()", "await an empty kernel, vs blocking wait()", True),
    ("tracked launch ÷ raw launch", "tracked launch, vs raw launch", True),
    ("tracked launch ÷ CuPy's launch", "tracked launch, vs CuPy", True),
]


def main(out: str, *runs: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiocl"})
    figure, axes = plt.subplots(figsize=(9, 4.8), layout="constrained")
    height = 0.8 / len(runs)
    for index, run in enumerate(runs):
        label, path = run.split("=", 1)
        values = {row["name"]: row["value"] for row in json.loads(Path(path).read_text())["rows"]}
        speeds = {
            y + (index + 0.5) * height - 0.4: 1 / values[name] if is_time else values[name]
            for y, (name, _, is_time) in enumerate(ROWS)
            if name in values
        }
        widths = [speed - 1 for speed in speeds.values()]
        bars = axes.barh(list(speeds), widths, height, left=1, label=label)
        axes.bar_label(bars, [f"{speed:.2g}×" for speed in speeds.values()], padding=3, size=8)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16]
    axes.set(
        xscale="log", xlim=(0.25, 16), xlabel="aiocl's speed ÷ the baseline's; right is faster"
    )
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(ROWS)), [label for _, label, _ in ROWS])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
