"""Draw saved results: python -m benchmarks.chart OUT.svg LABEL=RESULTS.json ..."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

# A row's name, its label, and whether the row is a time, so that less is better.
ROWS = [
    ("200 ms of kernels beside a host that is pure Python", "kernels beside host Python", True),
    ("20 rounds beside tasks that are pure Python", "rounds beside other tasks", True),
    ("the job at 32 MiB, through rt.map", "32 MiB jobs, through rt.map", True),
    ("the job at 8 MiB, through rt.map", "8 MiB jobs, through rt.map", True),
    ("the job at 1 MiB, through rt.map", "1 MiB jobs, through rt.map", True),
    ("the job at 4 KiB, through rt.map", "4 KiB jobs, through rt.map", True),
    ("the job at 4 KiB, in a loop", "4 KiB jobs, in a loop", True),
    ("conjugate gradients, 7 launches a turn", "conjugate gradients, 4,096 unknowns", True),
    ("replayed conjugate gradients / pyopencl", "the same, replayed", True),
    ("a launch: bare", "tiny launches", True),
    ("a launch: an aligned view", "tiny launches on aligned views", True),
    ("a launch: an unaligned view", "tiny launches on unaligned views", True),
    ("streaming ordinary arrays ÷ raw, three queues", "streaming 1 GiB", False),
    ("search, 64 callers: batched queries/s / to_thread", "batched search, vs to_thread", False),
    ("await an empty kernel ÷ to_thread", "await an empty kernel, vs to_thread", True),
    ("requests/s from 64 tasks ÷ to_thread", "requests from 64 tasks, vs to_thread", False),
]


def main(out: str, *runs: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "aiocl"})
    figure, axes = plt.subplots(figsize=(9, 7.5), layout="constrained")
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
    ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10]
    axes.set(xscale="log", xlim=(0.08, 10), xlabel="aiocl's speed ÷ pyopencl's; right is faster")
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
