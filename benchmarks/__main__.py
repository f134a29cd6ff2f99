"""Run benchmarks: python -m benchmarks [--json FILE] [NAME ...]"""

from __future__ import annotations

import argparse
import asyncio
import dataclasses
import importlib
import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row, main_device

NAMES = [
    "programs",
    "crowded",
    "latency",
    "everyday",
    "arrays",
    "history",
    "streaming",
    "spilling",
    "blocks",
    "slicing",
    "stalls",
    "growth",
    "balance",
    "placing",
    "contexts",
    "search",
    "cluster",
]
_MARK = "row:"


def run_here(name: str) -> None:
    def report(row: Row) -> None:
        print(_MARK + json.dumps(dataclasses.asdict(row)), flush=True)

    outcome = importlib.import_module(f"benchmarks.{name}").run(report)
    if inspect.iscoroutine(outcome):
        asyncio.run(outcome)


def verdict(row: Row) -> str:
    if not row.target:
        return ""
    relation, bound = row.target.split()
    met = row.value >= float(bound) if ">" in relation else row.value <= float(bound)
    return f"{row.target} {'ok' if met else 'MISSED'}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--json", type=Path, help="also save the rows here")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        run_here(options.here)
        return 0
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")

    device = main_device()
    machine = f"{device.name.strip()}, driver {device.driver_version}, {os.cpu_count()} host cores"
    print(machine)
    rows, status = [], 0
    for name in options.names or NAMES:
        command = [sys.executable, "-m", "benchmarks", "--here", name]
        # Without this, PoCL's sub-devices share their cores.
        pinned = name in ("crowded", "blocks", "balance", "placing", "contexts")
        env = {"POCL_AFFINITY": str(int(pinned)), **os.environ}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout or ():
                if not line.startswith(_MARK):
                    print(line, end="")
                    continue
                row = Row(**json.loads(line.removeprefix(_MARK)))
                rows.append(dataclasses.asdict(row))
                figure = f"{row.value:.3g} {row.unit}"
                print(f"{row.name:58}{figure:>12}  {verdict(row):15}{row.detail}", flush=True)
        status = status or child.returncode
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1) + "\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
