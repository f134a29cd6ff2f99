"""The worker's side: its runtime, and the task that runs one job. All on the worker's loop."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import anyio
import anyio.to_thread
from distributed import Reschedule, Worker, WorkerPlugin, get_worker

from aiocl import ClosedError, Device, DeviceLostError, NoDeviceError, Runtime
from aiocl._features.dask.parcels import Loss, Parcel, note_origin, pack_error, pack_result

_NAME = "aiocl"
_PLUGIN_PATIENCE = 30.0  # Seconds. A job may overtake the plugin that another call is sending.

current_runtime: ContextVar[Runtime] = ContextVar("aiocl.dask.runtime")


class RuntimePlugin(WorkerPlugin):
    """Opens one `Runtime` on each worker, late joiners included, and closes it at shutdown.

    `map` and `imap` register a plain one if the cluster has none. To choose the arguments,
    call `await client.register_plugin(RuntimePlugin(...))`; that replaces any earlier one.
    The runtime's limits on host memory follow from the worker's `memory_limit`.

    Args:
        devices: `None` for all of the worker's devices, narrowed by its `AIOCL_DEVICES`;
            `"gpu"`, `"cpu"` or part of a name; or a function that is called on each worker
            with the `distributed.Worker`, and returns anything that `Runtime` takes.
        shared_context: As for `Runtime`.
    """

    name = _NAME

    def __init__(
        self, devices: str | Callable[[Worker], Any] | None = None, *, shared_context: bool = False
    ) -> None:
        if not (devices is None or isinstance(devices, str) or callable(devices)):
            raise TypeError(
                'RuntimePlugin: devices must be None, "gpu", "cpu", part of a name or a function '
                f"of the worker, not {devices!r}. Device objects cannot leave their process."
            )
        self._devices = devices
        self._shared_context = shared_context

    async def setup(self, worker: Worker) -> None:
        """Called by Dask. A failure is kept for the jobs, so that their caller hears of it."""
        self._id = worker.id
        self._runtime: Runtime | None = None
        self._failure: Exception | None = None
        self._opened = anyio.Event()
        self._closing = False
        self._jobs: dict[object, anyio.CancelScope] = {}
        try:
            devices: Any = self._devices
            if callable(devices):
                devices = await anyio.to_thread.run_sync(devices, worker)
            runtime = Runtime(devices, shared_context=self._shared_context)
            if (room := _room_in(worker)) is not None:
                runtime._keep_within(room)
            self._runtime = await runtime.open()
        except Exception as error:
            self._failure = error
        finally:
            self._opened.set()

    async def teardown(self, worker: Worker) -> None:
        """Called by Dask. Jobs that still run go back to the scheduler."""
        self._closing = True
        for scope in self._jobs.values():
            scope.cancel()
        await self._opened.wait()
        if self._runtime is not None:
            await self._runtime.aclose()

    def transition(self, key: object, start: str, finish: str, **kwargs: Any) -> None:
        """Called by Dask, which marks a running task as cancelled but would let it run on."""
        if finish in ("released", "cancelled") and key in self._jobs:
            self._jobs[key].cancel()

    async def _run(self, parcel: Parcel, worker: str) -> object:
        with anyio.CancelScope() as self._jobs[parcel.key]:
            try:
                await self._opened.wait()
                if not self._closing:
                    return await self._run_on_devices(parcel, worker)
            finally:
                del self._jobs[parcel.key]
        raise Reschedule  # Dask forgets the task if nobody wants it, and otherwise runs it again.

    async def _run_on_devices(self, parcel: Parcel, worker: str) -> object:
        runtime = self._runtime
        if runtime is None:
            raise NoDeviceError(f"{worker} has no device. {self._failure}") from self._failure
        devices = [device for device in runtime.devices if device._matches(parcel.devices or "")]
        if not devices:
            names = ", ".join(f"{device.name} ({device.kind})" for device in runtime.devices)
            raise NoDeviceError(
                f"{worker} has no device that matches {parcel.devices!r}. It has: {names}. "
                "Leave it out with workers=."
            )
        current_runtime.set(runtime)
        fn, item = pickle.loads(parcel.fn), pickle.loads(parcel.item)
        began = False

        @functools.wraps(fn)  # The balancer times jobs by their function.
        def noting(device: Device, item: object) -> Any:
            nonlocal began
            began = True
            return fn(device, item)

        try:
            return await runtime.run(noting, item, devices=devices, idempotent=True)
        except DeviceLostError as error:
            if not all(device.lost for device in devices):
                raise
            note_origin(error, worker)
            return Loss(self._id, began, error)


def _room_in(worker: Worker) -> int | None:
    """The memory that the worker can still take before Dask pauses it."""
    memory = worker.memory_manager
    if not memory.memory_limit:
        return None
    most = int(memory.memory_limit * (memory.memory_pause_fraction or 1))
    return max(most - int(worker.monitor.get_process_memory()), most // 4)  # type: ignore[no-untyped-call, unused-ignore]


def default_plugin() -> RuntimePlugin:
    plugin = RuntimePlugin()
    plugin.idempotent = True  # Dask's word for "unless there is one already".
    return plugin


async def run_job(parcel: Parcel) -> bytes:
    """The Dask task. Being async, it runs on the worker's loop rather than in a thread."""
    worker = get_worker()
    label = f"Dask worker {worker.name}"
    if worker.name != worker.address:
        label += f" ({worker.address})"
    try:
        plugin = await _plugin_of(worker)
        if worker.state.tasks[parcel.key].state == "cancelled":  # Before the plugin knew of it.
            raise Reschedule
        return pack_result(await plugin._run(parcel, label))
    except Reschedule:
        raise
    except Exception as error:
        return pack_error(error, label)


async def _plugin_of(worker: Worker) -> RuntimePlugin:
    deadline = anyio.current_time() + _PLUGIN_PATIENCE
    while not isinstance(plugin := worker.plugins.get(_NAME), RuntimePlugin):
        if anyio.current_time() > deadline:
            raise ClosedError("The worker has no runtime: its RuntimePlugin was unregistered.")
        await anyio.sleep(0.01)
    return plugin
