"""How drivers differ. docs/drivers.md lists what each driver does.

A GPU that nobody has measured gets the cautious answers, which are the defaults, but does not stage
if it shares the host's memory. An unknown CPU driver is trusted with no shortcut.
"""

from __future__ import annotations

import functools
import math
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pyopencl as cl

from aiocl._driver.child import run_python

_POCL = "Portable Computing Language"
_TRIAL = """
import sys, pyopencl as cl
platform = next(p for p in cl.get_platforms() if p.version == sys.argv[1])
context = cl.Context(platform.get_devices(cl.device_type.CPU)[:1])
program = cl.Program(context, "kernel void k(void) {}").build()
program.k(cl.CommandQueue(context), (1,), None).wait()
"""


@dataclass(frozen=True)
class Quirks:
    # `wait()` burns a core, so a thread naps between polls instead. But only it tells of a hang,
    # so the thread does call it once a command has run for this long. Zero where it sleeps.
    wait_after: float = 1.0
    # OUT_OF_RESOURCES, from a device that still works, means that it is short of memory.
    vague_shortage: bool = True
    # Ordinary host memory is slow and makes "non-blocking" copies block: use pinned slabs.
    stages: bool = True
    # A build or a release waits for running kernels and stalls the whole context meanwhile.
    needs_idle: bool = True
    # Kernels use a USE_HOST_PTR buffer in place. Such a driver runs copies on the threads
    # that run kernels, so while it is busy aiocl copies to and from the memory itself.
    in_place: bool = False
    # The same for an image. PoCL needs it: it aborts at any image copy on a sub-device.
    images_in_place: bool = False
    # A non-blocking copy of memory that the driver takes as it is (pinned, where it stages)
    # really returns at once, so the call may keep the GIL. Other GPUs may copy inside the call.
    prompt_copies: bool = False
    # A buffer gets its memory at its first use. If there is none, the commands that other threads
    # put in that queue meanwhile fail too. So a new buffer is first migrated, which fails alone.
    allocates_lazily: bool = False
    # PoCL 5 miscounts the users of a compiled kernel, and aborts, when one device launches it
    # at a new size while another runs it. So no two devices may get equal builds.
    builds_apart: bool = False
    # Its events' times are known to be in nanoseconds. Otherwise its clock is measured.
    counts_nanoseconds: bool = False


def quirks_of(device: cl.Device) -> Quirks:
    platform = device.platform.name
    if "NVIDIA" in platform:
        return Quirks(
            wait_after=math.inf,
            vague_shortage=False,
            prompt_copies=True,
            allocates_lazily=True,
            counts_nanoseconds=True,
        )
    if kind_of(device) == "cpu":
        known = platform == _POCL or "Intel" in platform
        return Quirks(
            wait_after=0.0,
            vague_shortage=False,
            stages=False,
            needs_idle=False,
            in_place=known,
            counts_nanoseconds=known,
            images_in_place=platform == _POCL,
            # PoCL's minimal device runs each command inside its enqueue.
            prompt_copies=known and not device.name.startswith(("basic", "cpu-min")),
            builds_apart=platform == _POCL and device.driver_version.startswith(("4.", "5.")),
        )
    return Quirks(stages=not uses_host_memory(device))


def kind_of(device: cl.Device) -> str:
    # Oclgrind claims every type at once; it runs on the CPU.
    if device.type & cl.device_type.CPU:
        return "cpu"
    return "gpu" if device.type & cl.device_type.GPU else "accelerator"


def leaks_with_each_thread(device: cl.Device) -> bool:
    """Intel's CPU driver keeps a compiler of 35 MB for every thread id that has built a program.
    Linux gives a new thread an old one's id, but Windows need not."""
    return sys.platform == "win32" and _is_intels_cpu_driver(device)


def crashes_at_a_release_in_a_build(device: cl.Device) -> bool:
    """Intel's CPU driver may crash or hang if a program is released while any other is built."""
    return _is_intels_cpu_driver(device)


def _is_intels_cpu_driver(device: cl.Device) -> bool:
    return "Intel" in device.platform.name and kind_of(device) == "cpu"


def lacks_linker(device: cl.Device) -> bool:
    """PoCL links each kernel at its first launch, and aborts if it finds no `ld`."""
    return (
        sys.platform == "linux"
        and device.platform.name == _POCL
        and kind_of(device) == "cpu"
        and shutil.which("ld") is None
        and not _survives_a_launch(device.platform.version)
    )


@functools.cache
def _survives_a_launch(platform_version: str) -> bool:
    """Some builds of PoCL bring a linker, or know where one is. Only a trial tells which."""
    if getattr(sys, "frozen", False):  # Its executable is the application itself.
        return False
    try:  # Without the cache, since a kernel from there needs no linker.
        trial = run_python(_TRIAL, platform_version, timeout=60, POCL_KERNEL_CACHE="0")
    except (subprocess.SubprocessError, OSError):
        return False
    return trial.returncode == 0


def misses_the_processor(device: cl.Device) -> bool:
    """PoCL's compiler calls an x86 processor newer than itself "generic", and builds nothing."""
    return device.platform.name == _POCL and bool(re.search(r"x86_64.*-generic$", device.version))


def cache_sees_headers(device: cl.Device) -> bool:
    """Others may key their cache on the main text alone, and so miss an edited header."""
    return device.platform.name == _POCL or "NVIDIA" in device.platform.name


def least_local_memory(device: cl.Device) -> int:
    """What the driver reports for a kernel that declares no `local` variable."""
    return 1 if "NVIDIA" in device.platform.name else 0


def has_doubles(device: cl.Device) -> bool:
    return "cl_khr_fp64" in device.extensions.split()


def exact_division_flags(device: cl.Device) -> list[str]:
    """By default a GPU's `/` and `sqrt` of floats may be a little off, even for 6 / 3."""
    is_able = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return ["-cl-fp32-correctly-rounded-divide-sqrt"] if is_able else []


def broken_image_formats(device: cl.Device) -> set[tuple[int, int]]:
    """PoCL lists one channel of halves, but its kernels read every such pixel as 234."""
    broken = cl.channel_order.R, cl.channel_type.HALF_FLOAT
    return {broken} if device.platform.name == _POCL else set()


def source_name(kernel_name: str) -> str:
    """PoCL renames a kernel that is called like a built-in: `mix` becomes `_cl_mix`."""
    return kernel_name.removeprefix("_cl_")


def uses_host_memory(device: cl.Device) -> bool:
    try:
        return kind_of(device) == "cpu" or bool(device.host_unified_memory)
    except cl.Error:  # The query is deprecated.
        return False
