"""The beginnings and the end of a buffer: snapshots, lent arrays, adopted memory, and release.

The user's threads call these, without the lock.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocl._commands import routes
from aiocl._commands.device_state import DeviceState
from aiocl._commands.transfers import Host
from aiocl._core.admission import Admission
from aiocl._core.node import FAILED, GIVEN, READ_WRITE, WRITE, Command, Node
from aiocl._core.planner import Planner, Prerequisites
from aiocl._core.priorities import LOWEST
from aiocl._core.storage import HostSource, Storage
from aiocl._driver import api, packing
from aiocl._driver.blocks import Block, host_memory
from aiocl._driver.datasets import Reader
from aiocl._memory.host import HostPool
from aiocl._paging.pager import Pager

_BYTE = np.dtype(np.uint8)


class Buffers:
    def __init__(
        self, admission: Admission, planner: Planner, host: Host, pager: Pager, snapshots: HostPool
    ) -> None:
        self._admission = admission
        self._planner = planner
        self._graph = planner.graph
        self._host = host
        self._lock = host.lock
        self._pager = pager
        self._snapshots = snapshots
        self._adopted: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()

    def from_host(self, array: NDArray[Any], dtype: np.dtype[Any], copy: bool) -> Storage:
        """A buffer whose first replica is on the host. `dtype` is the array's, in native order."""
        nbytes, node = array.nbytes, self.writer_of(array) if self._graph.loans.writes else GIVEN
        if copy and nbytes <= routes.INLINE and array.dtype is dtype and dtype.names is None:
            source = HostSource(np.frombuffer(array.tobytes(), _BYTE))
        elif copy or not nbytes:
            source = self._snapshot(array)
        else:
            source = HostSource(packing.source_of(array))
            storage = Storage(self._planner, nbytes, source, node)
            source.lent_to = weakref.ref(storage)
            with self._lock:
                self._host.lent.add(source, array)
            return storage
        return Storage(self._planner, nbytes, source, node)

    def from_dataset(self, reader: Reader, nbytes: int) -> Storage:
        """Its rows are read when they are needed."""
        source = HostSource(packing.Unpacked(reader, 0, nbytes))
        storage = Storage(self._planner, nbytes, source)
        source.lent_to = weakref.ref(storage)
        with self._lock:
            self._host.lent.add_dataset(source, reader.identity)
        return storage

    def check_saved(self, identity: Hashable) -> None:
        """Before a dataset is read."""
        if (node := self._host.saves.get(identity)) is not None and not node.is_done():
            raise ValueError("A pending read is still writing this dataset. Await that Op first.")

    def is_dataset_lent(self, identity: Hashable) -> bool:
        with self._lock:
            return any(source.is_current() for source in self._host.lent.of_dataset(identity))

    def writer_of(self, array: NDArray[Any]) -> Node:
        """One that has failed spoils the buffer."""
        with self._lock:
            writers = self._graph.loans.writers(array)
            if any(node.state < FAILED for node in writers):
                raise ValueError(
                    "A pending read is still writing this array. Await that "
                    "Op first, or use device.write(), which waits for it."
                )
        return writers[-1] if writers else GIVEN

    def _snapshot(self, array: NDArray[Any]) -> HostSource:
        """Into pinned memory for a GPU, or else into memory that a CPU device can take over."""
        if (flat := packing.as_bytes(array)) is None:
            packed, flat = packing.packed_like(array)
            packed[...] = array
            return HostSource(flat)
        if flat.size <= routes.INLINE:
            return HostSource(flat.copy())
        threads, pinned = self._host.threads, None
        with self._lock:
            if threads.pinned.queue is None:
                memory = self._snapshots.lend(flat.size)
            elif (pinned := self._host.bounces.take_for_snapshot(flat.size)) is None:
                memory = host_memory(flat.size)
            else:
                memory = pinned
        threads.copy(memory, flat)
        return HostSource(memory, may_be_taken=True if pinned is None else None)

    def is_lent(self, array: NDArray[Any]) -> bool:
        """Whether some buffer's current data is in this array."""
        with self._lock:
            return any(source.is_current() for source in self._host.lent.within(array))

    def adopt(self, device: DeviceState, memory: api.Memory, events: Prerequisites) -> Storage:
        """Adopting the same memory again gives the same storage, or follows its release."""
        planner = self._planner
        with self._lock:
            if self._admission.closing:
                self._admission.refuse()
            old = storage = self._adopted.get(memory.int_ptr)
            mode = READ_WRITE
            if storage is None or storage.released:
                storage = self._adopted[memory.int_ptr] = Storage(planner, memory.size)
                storage.is_adopted = True
                storage.scope = None  # Its data is older than any scope.
                device.memory.assign(storage, Block(memory, memory.size, adopted=True))
                mode = WRITE
            else:
                device = next(m.place for m, block in storage.blocks.items() if block.adopted)
            uses = [(storage, 0, storage.nbytes, mode)]
            node = self._graph.new_node(Command("adopt", device, uses))
            after: list[Node] = []
            sources = planner.nodes_of([*events, *([old.release] if old and old.release else [])])
            planner.record(node, uses, after, sources)
            self._add(node, after, sources)
        return storage

    def release(self, storage: Storage) -> None:
        with self._lock:
            if not (storage.released or self._admission.closing):
                storage.owner = None
                storage.release = self._graph.new_node(_Release(storage, self._pager))
                storage.release.priority = LOWEST  # It hurries nothing.
                after = list(storage.unfinished())
                storage.clear()
                self._add(storage.release, after, [])

    def _add(self, node: Node, after: list[Node], sources: list[Node]) -> None:
        node.internal = True
        self._graph.add(node, after, sources)
        self._graph.advance()
        self._host.threads.progress.nudge()


class _Release(Command):
    __slots__ = ("_pager", "_storage")

    def __init__(self, storage: Storage, pager: Pager) -> None:
        super().__init__("release")
        self._storage = storage
        self._pager = pager

    def start(self, node: Node) -> bool:
        for memory in list(self._storage.blocks):
            memory.vacate(self._storage)
        self._pager.forget(self._storage)
        return True
