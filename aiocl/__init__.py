"""An async runtime for OpenCL: every enqueue is awaitable, and one loop drives all devices."""

import importlib as _importlib
import typing as _typing

from aiocl._api.access import In, InOut, Out
from aiocl._api.buffer import Buffer, Image
from aiocl._api.device import Device
from aiocl._api.gathering import as_completed, gather, wrap
from aiocl._api.op import Op, Profile
from aiocl._api.program import Kernel, Program
from aiocl._api.runtime import Runtime
from aiocl._api.sampler import Sampler
from aiocl._api.stats import DeviceStats, Stats
from aiocl._driver.api import LocalMemory
from aiocl._driver.discovery import find_devices
from aiocl._errors import (
    AccessError,
    BuildError,
    ClosedError,
    DeviceError,
    DeviceLostError,
    Error,
    NoDeviceError,
    OutOfMemoryError,
    OverloadedError,
    PerformanceWarning,
    WithdrawnError,
    WrongLoopError,
)
from aiocl._features.expressions.kernels import ElementwiseKernel, ReductionKernel
from aiocl._features.jobs.batcher import Batcher
from aiocl._features.placing.candidates import Auto
from aiocl._features.placing.sliced import SlicedKernel
from aiocl._features.placing.split import Rows, SplitKernel
from aiocl._features.replay.recording import Recording
from aiocl._features.trace.recorder import Trace
from aiocl._features.trace.table import TraceSummary

__version__ = "0.4.0"

__all__ = [
    "AccessError",
    "Auto",
    "Batcher",
    "Buffer",
    "BuildError",
    "ClosedError",
    "Device",
    "DeviceError",
    "DeviceLostError",
    "DeviceStats",
    "ElementwiseKernel",
    "Error",
    "Image",
    "In",
    "InOut",
    "Kernel",
    "LocalMemory",
    "NoDeviceError",
    "Op",
    "Out",
    "OutOfMemoryError",
    "OverloadedError",
    "PerformanceWarning",
    "Profile",
    "Program",
    "Recording",
    "ReductionKernel",
    "Rows",
    "Runtime",
    "Sampler",
    "SlicedKernel",
    "SplitKernel",
    "Stats",
    "Trace",
    "TraceSummary",
    "WithdrawnError",
    "WrongLoopError",
    "as_completed",
    "find_devices",
    "gather",
    "wrap",
]

if _typing.TYPE_CHECKING:
    from aiocl import dask as dask
else:

    def __getattr__(name: str) -> object:
        if name == "dask":  # On first use: Dask is optional, and slow to import.
            return _importlib.import_module("aiocl.dask")
        raise AttributeError(f"module 'aiocl' has no attribute {name!r}")
