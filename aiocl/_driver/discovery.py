"""Finding and choosing devices."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import pyopencl as cl

from aiocl._driver import process
from aiocl._driver.quirks import kind_of, lacks_linker, misses_the_processor
from aiocl._errors import NoDeviceError

Selector: TypeAlias = "str | cl.Device | Iterable[cl.Device] | cl.Context | cl.CommandQueue | None"

_KINDS = ("gpu", "accelerator", "cpu")
_NO_DRIVER = (
    "No OpenCL device was found. Install your GPU's OpenCL driver, or a CPU driver: aiocl's "
    '"cpu" extra (pip install pocl-binary-distribution, on x86-64 Linux), '
    "apt install pocl-opencl-icd, conda install -c conda-forge pocl, or on Windows Intel's CPU "
    "Runtime for OpenCL."
)
_NO_LINKER = (
    "PoCL needs the linker `ld` to run kernels, and there is none on the PATH. "
    "Install binutils (apt install binutils, or dnf install binutils)."
)
_TOO_OLD = (
    "This PoCL is older than the processor, and cannot compile for it. Install a newer one: "
    "apt install pocl-opencl-icd, or conda install -c conda-forge pocl."
)

_log = logging.getLogger("aiocl")


def find_devices(
    selector: Selector = None, *, at_least: int = 1, repeat: bool = False
) -> list[cl.Device]:
    """List devices for a `Runtime`, GPUs first.

    Args:
        selector: `None` for all devices, or those that `AIOCL_DEVICES` or else `PYOPENCL_CTX`
            names;
            `"gpu"`, `"cpu"`, part of a device's or platform's name, or its number in
            `aiocl devices`, or several of these with commas; pyopencl devices; a context
            or a queue.
            Unless you list it yourself, a CPU beside a GPU gets half its cores.
        at_least: If fewer match, a CPU is split into sub-devices to make up the number.
        repeat: If there are still too few, list them again. A `Runtime` takes each entry for a
            device of its own, so a program for two devices then runs on one GPU.

    Raises:
        NoDeviceError: Too few devices match. The message says what to install.
    """
    if not isinstance(at_least, int):
        raise TypeError(f"at_least must be an int, not {type(at_least).__name__}.")
    if at_least < 1:
        raise ValueError(f"at_least must be 1 or more, not {at_least}.")
    selector = checked(selector)
    with process.using_drivers():
        found = _found(
            [selector.device] if isinstance(selector, cl.CommandQueue) else selector, at_least
        )
    if len(found) < at_least and not repeat:
        raise NoDeviceError(
            f"{at_least} devices were asked for, but even with each CPU split into its cores "
            f"there are only {len(found)}. With repeat=True, some are used twice."
        )
    return list(itertools.islice(itertools.cycle(found), max(at_least, len(found))))


def _found(selector: str | list[cl.Device] | cl.Context | None, at_least: int) -> list[cl.Device]:
    if isinstance(selector, cl.Context):
        devices = list(selector.devices)
    elif isinstance(selector, list):
        devices = selector
    else:
        devices = _matching(selector)
    defects = {device: defect for device in devices if (defect := defect_of(device))}
    usable = [device for device in devices if device not in defects]
    for device, defect in defects.items():
        if not usable or isinstance(selector, list | cl.Context):
            raise NoDeviceError(defect)
        # Nothing is lost if another driver runs the same processor.
        spare = kind_of(device) == "cpu" and "cpu" in map(kind_of, usable)
        level = logging.INFO if spare else logging.WARNING
        _log.log(level, "Leaving out %s. %s", device.name.strip(), defect)
    # A CPU device on all the cores starves the threads that feed a GPU.
    beside_gpu = not isinstance(selector, list | cl.Context) and kind_of(usable[0]) != "cpu"
    return _split(usable, at_least, 2 if beside_gpu else 1)


def checked(selector: Selector) -> str | list[cl.Device] | cl.Context | cl.CommandQueue | None:
    """Check a selector's form without touching a driver."""
    if selector is None or isinstance(selector, str | cl.Context | cl.CommandQueue):
        return selector
    devices = list(selector) if isinstance(selector, Iterable) else [selector]
    for device in devices:
        if not isinstance(device, cl.Device):
            hint = " For a number of devices, use at_least." if isinstance(device, int) else ""
            raise TypeError(
                'devices must be None, "gpu", "cpu", part of a name, a list of pyopencl.Device '
                f"(such as device.cl), a pyopencl.Context or a queue, but {device!r} was given."
                f"{hint}"
            )
    if not devices:
        raise ValueError("devices is an empty list. Pass None to use every device.")
    return devices


def defect_of(device: cl.Device) -> str | None:
    """Why aiocl cannot use a device, and what to do about it."""
    if misses_the_processor(device):
        return _TOO_OLD
    if lacks_linker(device):
        return _NO_LINKER
    if re.match(r"OpenCL 1\.[01]\b", device.version) or not device.compiler_available:
        return (
            f"aiocl needs OpenCL 1.2 and a compiler, which the driver of {device.name.strip()} "
            "lacks. Update it, or name other devices in AIOCL_DEVICES."
        )
    return None


def matches(device: cl.Device, index: int, selector: str) -> bool:
    """Whether a selector names the device that is at `index` in its list."""

    def is_meant(term: str) -> bool:
        if term in _KINDS:
            return kind_of(device) == term
        if re.fullmatch(r"[0-9]{1,2}", term):  # A longer number is a model, such as 4090.
            return int(term) == index
        return term in device.name.lower() or term in device.platform.name.lower()

    terms = [term.strip().lower() for term in selector.split(",") if term.strip()]
    return not terms or any(map(is_meant, terms))


def installed() -> list[cl.Device]:
    """Every device once, GPUs first."""
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        return []
    found: dict[int, cl.Device] = {}
    for platform in platforms:
        try:
            found.update((d.int_ptr, d) for d in platform.get_devices() if d.available)
        except cl.Error as error:  # A driver without its hardware must not hide the others.
            _log.debug("%s lists no device: %s", platform.name, error)
    return sorted(found.values(), key=lambda device: _KINDS.index(kind_of(device)))


def _matching(text: str | None) -> list[cl.Device]:
    devices = installed()
    if not devices:
        raise NoDeviceError(_NO_DRIVER)
    origin, allowed = repr(text), devices
    if text is None:
        text = os.environ.get("AIOCL_DEVICES", "")
        origin = f"AIOCL_DEVICES={text!r}"
        if not text and (theirs := os.environ.get("PYOPENCL_CTX")):
            origin, allowed = f"PYOPENCL_CTX={theirs!r}", _chosen_by_pyopencl()
    chosen = [d for at, d in enumerate(devices) if d in allowed and matches(d, at, text)]
    if not chosen:
        names = ", ".join(f"{device.name.strip()} ({kind_of(device)})" for device in devices)
        raise NoDeviceError(f"No OpenCL device matches {origin}. There are: {names}.")
    return chosen


def _chosen_by_pyopencl() -> list[cl.Device]:
    try:
        return list(cl.choose_devices(interactive=False))
    except (cl.Error, RuntimeError):
        return []


def _split(devices: list[cl.Device], at_least: int, share: int) -> list[cl.Device]:
    """Cut CPUs into enough parts, which together have a `share`th of the cores if they can."""
    result: list[cl.Device] = []
    missing = at_least - len(devices)
    for device in devices:
        parts = [device]
        if (missing > 0 or share > 1) and kind_of(device) == "cpu":
            count = min(max(missing, 0) + 1, device.max_compute_units)
            cores = max(device.max_compute_units // share // count, 1)
            parts = list(_partition(device, cores)[:count])
            missing -= len(parts) - 1
        result += parts
    return result


@functools.cache  # Also keeps sub-devices alive: PoCL frees one that is still in use.
def _partition(device: cl.Device, cores: int) -> tuple[cl.Device, ...]:
    equally: Any = [cl.device_partition_property.EQUALLY, cores]
    try:
        return tuple(device.create_sub_devices(equally))
    except cl.Error:
        return (device,)
