"""The command line: `aiocl devices` and `aiocl check`."""

from __future__ import annotations

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import anyio

import aiocl
from aiocl._driver import discovery, quirks
from aiocl._driver.child import run_python
from aiocl._features.trials import TRIALS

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
    check = commands.add_parser("check", help="try each device with a few small cases")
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
            "selected": any(device in (each, each.parent_device) for each in selected),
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
    fix = "Update or remove the driver that was added last."
    answers, crash = _in_child("_answer(cli._survey())", timeout, fix)
    if crash is not None:
        _report("listing the devices", [crash])
        return 1
    rows, problem = answers[0]
    failed = 0
    for row in rows:
        passed, failures = _try(row["index"], timeout)
        subject = f"{row['index']}: {row['name']} ({row['platform']} {row['driver']})"
        _report(subject + (f". Passed: {', '.join(passed)}" if passed else ""), failures)
        failed += bool(failures)
    if problem and not (rows and failed == len(rows)):
        _report("choosing devices", [_Problem(problem, "" if rows else _HIDDEN)])
    return 1 if failed or problem else 0


def _try(index: int, timeout: float) -> tuple[list[str], list[_Problem]]:
    """After a trial has failed, a new process takes the others, unless it was the first."""
    passed: list[str] = []
    failures: list[_Problem] = []
    left = list(TRIALS)
    while left and (passed or not failures):
        # Timed commands take another path than a program's usually do, so the clock goes alone.
        names = [name for name in left if name != "clock"] or left
        answers, failure = _in_child(f"_probe({index}, {names})", timeout, _UPDATE)
        if answers and isinstance(answers[-1], list):
            failure = _Problem(*answers.pop())
        for name, answer in zip(names, answers, strict=False):
            passed.append(name if answer is True else f"{name} ({answer})")
        name = [*names, "closing"][len(answers)]
        left = left[min(len(answers) + 1, len(names)) :]
        if failure is not None:
            failures.append(_Problem(f"{name}: " * bool(passed) + failure.what, failure.fix))
    return passed, failures


def _report(subject: str, failures: list[_Problem]) -> None:
    print(f"{'FAILED' if failures else 'ok':8}{subject}", flush=True)
    for failure in failures:
        text = failure.what + (f"\nFix: {failure.fix}" if failure.fix else "")
        print(textwrap.indent(text, " " * 8), flush=True)


def _in_child(call: str, timeout: float, fix: str) -> tuple[list[Any], _Problem | None]:
    """The answers of a function of this module in a new process, and how that process failed."""
    try:
        child = run_python(f"from aiocl._features import cli; cli.{call}", timeout=timeout)
    except subprocess.TimeoutExpired as late:
        printed = late.stdout or ""  # On POSIX it is bytes, whatever was asked for.
        return _answers_in(os.fsdecode(printed)), _Problem(
            f"There was no answer within {timeout:g} s.",
            f"If the machine is busy, raise --timeout. Otherwise the driver hangs. {fix}",
        )
    if (answers := _answers_in(child.stdout)) and not child.returncode:
        return answers, None
    if child.returncode >= 0xC0000000:  # On Windows.
        ending = f"The driver crashed the process: {child.returncode:#x}."
    elif child.returncode < 0:
        ending = f"The driver crashed the process: {signal.strsignal(-child.returncode)}."
    else:
        ending = f"The process ended with status {child.returncode}."
    return answers, _Problem("\n".join([ending, *child.stderr.strip().splitlines()[-5:]]), fix)


def _answers_in(printed: str) -> list[Any]:
    lines = (line for line in printed.splitlines() if line.startswith(_ANSWER))
    return [json.loads(line.removeprefix(_ANSWER)) for line in lines]


def _answer(value: object) -> None:
    print(f"\n{_ANSWER}{json.dumps(value)}", flush=True)


def _probe(index: int, names: list[str]) -> None:
    """Child process. It answers for each trial that passes, and then for one that has failed."""
    if failure := _failure_of(discovery.installed()[index], names):
        _answer(failure)


def _failure_of(device: Any, names: list[str]) -> tuple[str, str] | None:
    """What is wrong, and how to fix it."""
    if defect := discovery.defect_of(device):
        return "It cannot run kernels.", defect
    try:
        right = anyio.run(_run, device, names)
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
    return None if right else ("It ran, but gave wrong results.", _UPDATE)


async def _run(hardware: Any, names: list[str]) -> bool:
    async with aiocl.Runtime([hardware], profile="clock" in names, debug=False) as rt:
        for name in names:
            if not (outcome := await TRIALS[name](rt, rt.devices[0])):
                return False
            _answer(outcome)
    return True
