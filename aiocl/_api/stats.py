"""The snapshot that `rt.stats()` returns."""

from __future__ import annotations

from dataclasses import dataclass

from aiocl._runtime.engine import Engine


@dataclass(frozen=True, slots=True, kw_only=True)
class DeviceStats:
    """One device's part of `Stats`.

    Attributes:
        name: The device's name.
        kernels: Launches given to the driver.
        bytes_in: Bytes that have arrived, from the host or another device.
        bytes_out: Bytes that have left, likewise.
        evicted_bytes: Those of them that were written back to the host by eviction.
        memory_used: Bytes that live buffers take on the device.
        memory_pooled: Bytes that are free and kept for reuse.
    """

    name: str
    kernels: int
    bytes_in: int
    bytes_out: int
    evicted_bytes: int
    memory_used: int
    memory_pooled: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """What a runtime has done since it was opened.

    Attributes:
        pending: Ops that are not done.
        migrations: Finished moves of a buffer's data from one device to another.
        migrated_bytes: Their size together.
        view_copies: Views that were copied on a device to serve as arguments.
        view_copy_bytes: Their size together.
        devices: One entry for each of `rt.devices`.
    """

    pending: int
    migrations: int
    migrated_bytes: int
    view_copies: int
    view_copy_bytes: int
    devices: tuple[DeviceStats, ...]


def snapshot(engine: Engine) -> Stats:
    with engine.lock:
        for device in engine.devices:
            device.memory.collect()
        engine.pager.collect()
        counters = [device.counters for device in engine.devices]
        return Stats(
            pending=engine.graph.pending,
            migrations=sum(each.migrations for each in counters),
            migrated_bytes=sum(each.migrated_bytes for each in counters),
            view_copies=sum(each.view_copies for each in counters),
            view_copy_bytes=sum(each.view_copy_bytes for each in counters),
            devices=tuple(
                DeviceStats(
                    name=device.name,
                    kernels=device.counters.kernels,
                    bytes_in=device.counters.bytes_in,
                    bytes_out=device.counters.bytes_out,
                    evicted_bytes=device.counters.evicted_bytes,
                    memory_used=device.memory.used,
                    memory_pooled=device.memory.pool.nbytes,
                )
                for device in engine.devices
            ),
        )
