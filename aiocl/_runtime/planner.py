"""The one entry for every command: from a checked call to nodes in the graph.

The user's threads call the public methods, without the lock.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from threading import get_ident
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocl._commands import routes
from aiocl._commands.compute import Evict, Fill
from aiocl._commands.device import DeviceState
from aiocl._commands.foreign import ForeignEvents
from aiocl._commands.transfers import Arrival, Means, Migration, Read, Write
from aiocl._core.coherence import Run, record, record_eviction, record_read
from aiocl._core.groups import Group
from aiocl._core.node import (
    FAILED,
    GIVEN,
    HELD,
    READ,
    READ_WRITE,
    WRITE,
    Command,
    Node,
    Use,
    is_sound,
)
from aiocl._core.priorities import LOWEST
from aiocl._core.progress import Progress
from aiocl._driver import api, layout
from aiocl._driver.blocks import Block, Bytes, host_memory
from aiocl._errors import OverloadedError
from aiocl._features.debug.checking import Checked
from aiocl._features.debug.debugger import Debugger
from aiocl._features.replay.batches import NAME, Script
from aiocl._features.replay.recorders import Recorders, is_recorded, no_run
from aiocl._features.replay.rounds import Replay
from aiocl._loop.signals import deferred
from aiocl._memory.host import HostPool
from aiocl._memory.lent import LentArrays
from aiocl._memory.storage import HostSource, Storage
from aiocl._paging.pager import Pager
from aiocl._runtime.admission import Admission

Prerequisites = Sequence[Node | api.Event]

# In a long burst of enqueues the caller polls this often, or four times as often if they are held.
_POLL_EVERY = 32


class Planner:
    def __init__(
        self,
        admission: Admission,
        means: Means,
        pager: Pager,
        snapshots: HostPool,
        progress: Progress,
        events: ForeignEvents,
        max_pending: int,
        debugger: Debugger | None,
    ) -> None:
        self.means = means
        self.moves = 0  # Migrations planned so far.
        self.debugger = debugger
        self.recorders = Recorders()
        self._admission = admission
        self._graph = means.graph
        self._lock = means.lock
        self._pager = pager
        self._snapshots = snapshots
        self._progress = progress
        self._events = events
        self._max_pending = max_pending
        self._countdown = 0  # Enqueues until the next poll, or until `max_pending` may be reached.
        self._migrate = self._plan_migration
        self._join = self._graph.join
        self._lent = LentArrays()
        self._adopted: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()

    def enqueue(
        self,
        command: Command,
        wait_for: Prerequisites,
        array: NDArray[Any] | None = None,
        is_stage: bool = False,
    ) -> Node:
        """Plan a command whose uses are all on its own device. It reads the host's `array`.

        Only the caller's next command needs the output of a *stage*, so that is no Op. The caller
        then has the node `serve` that one, so that the two are withdrawn together.
        """
        lock, graph = self._lock, self._graph
        if get_ident() != self._admission.thread or lock.is_held():
            self._admission.check()
        lock.acquire()
        try:
            if self._admission.watchful:
                command = self._look_again(command)
                if self.recorders.takes and (take := self.recorders.callers()) is not None:
                    return take.add([command], wait_for)
            self._countdown -= 1
            if self._countdown < 0 or perf_counter() > self._progress.poll_by:
                self._keep_up()
            node = Node(command, is_stage)
            if is_stage:
                node.priority = graph.callers_priority()
            after: list[Node] = []
            sources = self._nodes(wait_for) if wait_for else []
            record(node, command.uses, after, sources, self._migrate, self._join)
            if array is not None:
                self._borrow(node, array, sources)
            graph.add(node, after, sources, True)
            if graph.runnable or graph.cascades:
                graph.advance()
            if node.state == HELD:
                self._hold(node)
            return node
        finally:
            lock.release()
            if lock.afterwards or deferred:
                lock.released()

    def enqueue_together(self, commands: Sequence[Command], wait_for: Prerequisites) -> Node:
        """Plan commands, each on its own device, as one Op."""
        if len(commands) == 1:
            return self.enqueue(commands[0], wait_for)
        self._admission.check()
        graph = self._graph
        with self._lock:
            commands = [self._look_again(command) for command in commands]
            if (take := self.recorders.callers()) is not None:
                return take.add(commands, wait_for)
            self._keep_up()
            group = Group(commands[0].name, graph.fail)
            op, awaited = Node(group), self._nodes(wait_for)
            for command in commands:
                group.nodes.append(self._add_helper(command, awaited, op))
                if isinstance(command, Checked):  # The bands might crash where it fails.
                    awaited = group.nodes[-1:]
            graph.add(op, group.nodes.copy(), [])
            graph.advance()
            for node in group.nodes:
                if node.state == HELD:
                    self._hold(node)
            return op

    def _add_helper(self, command: Command, awaited: list[Node], op: Node) -> Node:
        node = self._graph.helper(command)
        node.op, node.priority = op, self._graph.callers_priority()
        after: list[Node] = []
        sources = awaited.copy()
        record(node, command.uses, after, sources, self._migrate, self._join)
        self._graph.add(node, after, sources, True)
        return node

    def replay(self, script: Script, repeat: int, wait_for: Prerequisites) -> Node:
        """One batch is an ordinary command."""
        with self._lock:
            self._check_again(NAME, ())
            command, count = script.cut(0, repeat * len(script.steps))
        if count == repeat * len(script.steps):
            return self.enqueue(command, wait_for)
        with self._lock:
            self._check_again(NAME, script.usage.uses)
            self._keep_up()
            replay = Replay(self._graph, script, repeat, self._migrate)
            node = Node(replay)
            replay.enter(node, self._nodes(wait_for))
            self._graph.advance()
            self._progress.nudge()
            return node

    def read(
        self, use: Use, array: NDArray[Any], flat: Bytes | None, lent: bool, wait_for: Prerequisites
    ) -> Node:
        """Plan a read, which takes each range from wherever it is. `array` may be `lent`."""
        self._admission.check()
        graph = self._graph
        storage: Storage = use[0]
        with self._lock:
            if self._admission.watchful:
                self._check_again("read", (use,))
                self.recorders.refuse("read")
            self._countdown -= 1
            if self._countdown < 0 or perf_counter() > self._progress.poll_by:
                self._keep_up()
            runs = storage.locate(use[1], use[2])
            if not runs:
                raise ValueError(
                    "read: nothing has been written to this buffer. Write it first, or make it "
                    "with rt.zeros()."
                )
            ranges = [(run.place, run.lo, run.hi) for run in runs]
            node = Node(Read("read", self.means, use, ranges, array, flat))
            after = self._former_borrowers(array) if lent else []
            sources = self._nodes(wait_for) if wait_for else []
            record_read(node, use, runs, sources)
            if lent:
                node.loan = graph.loans.write(node, array, after)
            graph.add(node, after, sources, True)
            if graph.runnable or graph.cascades:
                graph.advance()
            return node

    def _former_borrowers(self, array: NDArray[Any]) -> list[Node]:
        """The pending uses of buffers that `array` was lent to. They may have yet to read it."""
        found: list[Node] = []
        for source in self._lent.within(array):
            if (storage := source.lent_to() if source.lent_to else None) is not None:
                found += [storage.release] if storage.release else storage.unfinished()
        return found

    def _look_again(self, command: Command) -> Command:
        self._check_again(command.name, command.uses)
        return command if self.debugger is None else self.debugger.checked(command)

    def _check_again(self, what: str, uses: Sequence[Use]) -> None:
        """Under the lock. Another thread may have come between the call's checks and this."""
        if self._admission.closing:
            self._admission.refuse()
        for use in uses:
            if use[0].owner is None:
                raise ValueError(f"{what}: another thread has just released one of its buffers.")

    def _keep_up(self) -> None:
        """While the caller enqueues, the loop does not run, and the devices must not wait."""
        self._progress.attend(demand=True)
        self._countdown = min(self._max_pending - self._graph.pending, _POLL_EVERY) - 1
        if self._countdown < 0:
            raise OverloadedError(
                f"{self._max_pending:,} Ops are pending, which is max_pending. Await some, "
                "or pace the producer with `await rt.throttle()`."
            )

    def _hold(self, node: Node) -> None:
        # A burst begins with a short queue, which would run dry before the usual poll.
        self._countdown = min(self._countdown, self._graph.pending) - 3
        if node.command.kind != "join":
            memory = node.device.memory
            for storage, _, _, _ in node.command.uses:
                if memory not in storage.blocks and not memory.claim(storage, node):
                    self._pager.start()
                    self._graph.advance()

    def drop(self, node: Node) -> None:
        """Under the lock. A node has failed without starting, so it waits for nothing now."""
        for source in node.sources:
            self._events.forget(source, node)
        for storage, _, _, _ in node.command.uses if node.device is not None else ():
            node.device.memory.cancel_claim(storage, node)

    def _nodes(self, wait_for: Prerequisites) -> list[Node]:
        for each in wait_for:
            if isinstance(each, Node) and is_recorded(each):
                raise no_run(each)
        return [p if isinstance(p, Node) else self._events.node_for(p) for p in wait_for]

    def _borrow(self, node: Node, array: NDArray[Any], sources: list[Node]) -> None:
        """`node` reads a host array. It may do so as early as its enqueue, whatever the queue
        order, so a join stands between it and whatever fills the array."""
        after: list[Node] = []
        writers: list[Node] = []
        node.loan = self._graph.loans.read(node, array, after, writers)
        if after or writers:
            sources.append(self._join(after, writers))

    def _plan_migration(self, storage: Storage, run: Run, cause: Node) -> Sequence[Node]:
        graph, device, origin = self._graph, cause.device, run.place
        use = storage, run.lo, run.hi, READ
        after: list[Node] = []
        for segment in run.segments:
            if device in segment.replicas:  # A copy that is doomed may still be writing there.
                after.append(segment.replicas[device])
        sources = run.sources if len(run.sources) == 1 else list(dict.fromkeys(run.sources))
        as_one = len(sources) == 1 or all(map(is_sound, sources))
        if type(origin) is DeviceState:
            storage.moved = True
            self.moves += 1
            if as_one and graph.gate is None and routes.is_relayed(origin, device, use):
                host = np.empty(run.hi - run.lo, np.uint8)
                ranges = [(origin, run.lo, run.hi)]
                read = graph.helper(Read("migration", self.means, use, ranges, host, host))
                graph.add(read, [], sources, True)
                after, sources = [*after, read], [read]
                node = graph.helper(Arrival(self.means, device, use, host, cause.name, origin))
            else:
                node = graph.helper(Migration(self.means, device, use, origin, cause.name))
        elif origin.bytes is None:
            node = graph.helper(Fill(device, use, b"\0", origin))
        else:
            data = origin.bytes[run.lo : run.hi]
            node = graph.helper(Write("upload", self.means, device, use, data, cause.name, origin))
        if as_one:
            # It may start now, so that its cause can follow it at once.
            graph.add(node, after, sources, True)
            return [node] * len(run.sources)
        # The rows have several writers, and the failure of one must not spoil the others' rows.
        # So the copy only waits for them, and each one's rows arrive through a join of their own.
        graph.add(node, after + sources, [])
        rows: dict[Node, list[Use]] = {source: [] for source in sources}
        for source, segment in zip(run.sources, run.segments, strict=True):
            rows[source].append((storage, segment.lo, segment.hi, READ))
        arrivals = {source: graph.join([node], [source, node], rows[source]) for source in sources}
        return [arrivals[source] for source in run.sources]

    def snapshot(self, array: NDArray[Any], copy: bool) -> Storage:
        """A buffer whose first replica is on the host."""
        graph, node = self._graph, GIVEN
        if graph.loans.writes:
            with self._lock:
                for node in graph.loans.writers(array):  # One that has failed spoils the buffer.
                    if node.state < FAILED:
                        raise ValueError(
                            "rt.array: a pending read is still writing this array. Await that "
                            "Op first, or use device.write(), which waits for it."
                        )
        if copy or not array.nbytes:
            return Storage(self, array.nbytes, self._copy_of(array), node)
        source = HostSource(layout.source_of(array))
        storage = Storage(self, array.nbytes, source, node)
        source.lent_to = weakref.ref(storage)
        with self._lock:
            self._lent.add(source, array)
        return storage

    def _copy_of(self, array: NDArray[Any]) -> HostSource:
        """Into pinned memory for a GPU, or else into memory that a CPU device can take over."""
        if (flat := layout.as_bytes(array)) is None:
            packed, flat = layout.packed_like(array)
            packed[...] = array
            return HostSource(flat)
        if flat.size <= routes.INLINE:
            return HostSource(flat.copy())
        threads, pinned = self.means.threads, None
        with self._lock:
            if threads.pinned.queue is None:
                memory = self._snapshots.lend(flat.size)
            elif (pinned := self.means.bounces.take_for_snapshot(flat.size)) is None:
                memory = host_memory(flat.size)
            else:
                memory = pinned
        threads.copy(memory, flat)
        return HostSource(memory, may_be_taken=pinned is None)

    def is_lent_to_a_buffer(self, array: NDArray[Any]) -> bool:
        """Whether some buffer's current data is in this array."""
        with self._lock:
            return any(source.is_current() for source in self._lent.within(array))

    def adopt(self, device: DeviceState, memory: api.Memory, events: Prerequisites) -> Storage:
        """Adopting the same memory again gives the same storage, or follows its release."""
        with self._lock:
            self._check_again("adopt", ())
            old = storage = self._adopted.get(memory.int_ptr)
            mode = READ_WRITE
            if storage is None or storage.released:
                storage = self._adopted[memory.int_ptr] = Storage(self, memory.size)
                storage.scope = None  # Its data is older than any scope.
                device.memory.assign(storage, Block(memory, memory.size, adopted=True))
                mode = WRITE
            else:
                device = next(m.place for m, block in storage.blocks.items() if block.adopted)
            uses = [(storage, 0, storage.nbytes, mode)]
            node = Node(Command("adopt", device, uses), internal=True)
            after: list[Node] = []
            sources = self._nodes([*events, *([old.release] if old and old.release else [])])
            record(node, uses, after, sources, self._migrate, self._join)
            self._add(node, after, sources)
        return storage

    def release(self, storage: Storage) -> None:
        with self._lock:
            if not (storage.released or self._admission.closing):
                storage.owner = None
                storage.release = Node(_Release(storage, self._pager), internal=True)
                storage.release.priority = LOWEST  # It hurries nothing.
                after = list(storage.unfinished())
                storage.clear()
                self._add(storage.release, after, [])

    def evict(self, use: Use) -> Node:
        if use[1] == use[2]:
            return self.enqueue(Command("evict"), ())
        with self._lock:
            self._check_again("evict", (use,))
            self._keep_up()
            self._pager.start()
            node = Node(Evict("evict", None, (use,)))
            after: list[Node] = []
            record_eviction(node, use, after, self._join)
            self._add(node, after, [])
        return node

    def withdraw(self, node: Node) -> bool:
        with self._lock:
            withdrawn = self._graph.withdraw(node)
            self._graph.advance()
            self._progress.nudge()
            return withdrawn

    def _add(self, node: Node, after: list[Node], sources: list[Node]) -> None:
        self._graph.add(node, after, sources)
        self._graph.advance()
        self._progress.nudge()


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
