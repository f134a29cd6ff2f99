"""The command line: `aiocl devices` and `aiocl check`."""

from __future__ import annotations

import argparse
import json
import math
import signal
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import anyio
import numpy as np

import aiocl
from aiocl._driver import discovery, quirks
from aiocl._driver.child import run_python

_SOURCE = """
kernel void probe(global const int *x, global int *y) {
    size_t i = get_global_id(0);
    y[i] = 3 * x[i] + 1;
}
"""
_ANSWER = "aiocl-answer:"  # Marks a child's own line among whatever the driver prints.
_UPDATE = "Update or reinstall its driver, or leave it out by naming others in AIOCL_DEVICES."
_HIDDEN = (
    "If a driver is installed, it lists no device. Check that you may open the GPU (in a "
    "container, that it is passed through), and for PoCL that POCL_CACHE_DIR or ~/.cache is "
    "writable."
)


@dataclass(frozen=True)
class _Problem:
    what: str
    fix: str = ""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aiocl", description="Inspect the OpenCL devices.")
    parser.add_argument("--version", action="version", version=f"aiocl {aiocl.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    devices = commands.add_parser("devices", help="list the devices (the default)")
    devices.add_argument("--json", action="store_true", help="print JSON instead of a table")
    check = commands.add_parser("check", help="build and run a kernel on each device")
    check.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="give up on a device after this long (default: 60)",
    )
    options = parser.parse_args(argv)
    try:
        if options.command == "check":
            return _check(options.timeout)
        return _devices(getattr(options, "json", False))
    except KeyboardInterrupt:
        return 130


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a positive number of seconds, up to 86400"
        )
    return seconds


def _survey() -> tuple[list[dict[str, Any]], str | None]:
    """Every installed device, and why `Runtime()` would find none, if so."""
    try:
        selected, problem = aiocl.find_devices(), None
    except aiocl.NoDeviceError as error:
        selected, problem = [], str(error)
    rows = [
        {
            "index": index,
            "name": device.name.strip(),
            "kind": quirks.kind_of(device),
            "platform": device.platform.name.strip(),
            "version": device.version.strip(),
            "driver": device.driver_version.strip(),
            "compute_units": device.max_compute_units,
            "memory": device.global_mem_size,
            "largest_buffer": device.max_mem_alloc_size,
            "float64": quirks.has_doubles(device),
            "images": bool(device.image_support),
            # By name, since what is selected may be a sub-device.
            "selected": any(
                (d.platform, d.name) == (device.platform, device.name) for d in selected
            ),
        }
        for index, device in enumerate(discovery.installed())
    ]
    return rows, problem


def _devices(as_json: bool) -> int:
    rows, problem = _survey()
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print(_table(rows))
    if problem:
        print(problem, file=sys.stderr)
    return 1 if problem else 0


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [["#", "KIND", "NAME", "UNITS", "MEMORY", "MAX BUFFER", "DRIVER", "PLATFORM", "NOTES"]]
    for row in rows:
        notes = [f"no {feature}" for feature in ("float64", "images") if not row[feature]]
        lines.append(
            [
                *(str(row[field]) for field in ("index", "kind", "name", "compute_units")),
                *(f"{row[field] / 2**30:.1f} GiB" for field in ("memory", "largest_buffer")),
                row["driver"],
                row["platform"],
                ", ".join(notes if row["selected"] else ["not selected", *notes]),
            ]
        )
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def _check(timeout: float) -> int:
    """This process loads no driver, since a broken one may abort or hang it."""
    survey = _in_child("_survey()", timeout, "Update or remove the driver that was added last.")
    if isinstance(survey, _Problem):
        _report("listing the devices", survey)
        return 1
    rows, problem = survey
    failed = 0
    for row in rows:
        outcome = _in_child(f"_probe({row['index']})", timeout, _UPDATE)
        failure = _Problem(*outcome) if isinstance(outcome, list) else outcome
        _report(f"{row['index']}: {row['name']} ({row['platform']} {row['driver']})", failure)
        failed += failure is not None
    if problem and not (rows and failed == len(rows)):
        _report("choosing devices", _Problem(problem, "" if rows else _HIDDEN))
    return 1 if failed or problem else 0


def _report(subject: str, failure: _Problem | None) -> None:
    print(f"{'FAILED' if failure else 'ok':8}{subject}", flush=True)
    if failure:
        text = failure.what + (f"\nFix: {failure.fix}" if failure.fix else "")
        print(textwrap.indent(text, " " * 8), flush=True)


def _in_child(call: str, timeout: float, fix: str) -> Any:
    """What a function of this module returns in a new process, or how that process failed."""
    code = f"from aiocl._features import cli; cli._answer(cli.{call})"
    try:
        child = run_python(code, timeout=timeout)
    except subprocess.TimeoutExpired:
        return _Problem(
            f"There was no answer within {timeout:g} s.",
            f"If the machine is busy, raise --timeout. Otherwise the driver hangs. {fix}",
        )
    answers = [line for line in child.stdout.splitlines() if line.startswith(_ANSWER)]
    if answers and not child.returncode:
        return json.loads(answers[-1].removeprefix(_ANSWER))
    if child.returncode < 0:
        ending = f"The driver crashed the process: {signal.strsignal(-child.returncode)}."
    else:
        ending = f"The process ended with status {child.returncode}."
    return _Problem("\n".join([ending, *child.stderr.strip().splitlines()[-5:]]), fix)


def _answer(value: object) -> None:
    print(f"\n{_ANSWER}{json.dumps(value)}", flush=True)


def _probe(index: int) -> tuple[str, str] | None:
    """Child process. What is wrong with a device and how to fix it, or nothing."""
    device = discovery.installed()[index]
    if defect := discovery.defect_of(device):
        return "It cannot run kernels.", defect
    try:
        right = anyio.run(_compute, device)
    except aiocl.BuildError as error:
        return str(error), (
            "Check that the driver's compiler is installed, and that its cache folder (for PoCL, "
            f"POCL_CACHE_DIR or ~/.cache) is writable and not full. {_UPDATE}"
        )
    except aiocl.OutOfMemoryError as error:
        return str(error), "Stop the other programs that hold its memory."
    except aiocl.Error as error:
        return str(error), (
            "Check that no other program has it to itself, and that you may open it (in a "
            f"container, that it is passed through). {_UPDATE}"
        )
    return None if right else ("The kernel ran, but gave wrong results.", _UPDATE)


async def _compute(hardware: Any) -> bool:
    async with aiocl.Runtime([hardware]) as rt:
        program = await rt.build(_SOURCE)
        host = np.arange(1024, dtype="int32")
        y = rt.zeros(host.shape, host.dtype)
        program.probe(rt.devices[0], host.shape, None, rt.array(host), y)
        return np.array_equal(await y.read(), 3 * host + 1)
