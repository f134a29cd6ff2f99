"""From a checked call to nodes in the graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from aiocl._driver import api
from aiocl._driver.blocks import Block
from aiocl._engine import staging
from aiocl._engine.commands import Fill
from aiocl._engine.foreign import Gate
from aiocl._engine.node import GIVEN, Node
from aiocl._engine.storage import ZEROS, HostSource, Storage
from aiocl._engine.transfers import Migration, Pack, Read, Write
from aiocl._engine.unit import Unit
from aiocl._plan.coherence import Run
from aiocl._plan.loans import Footprint
from aiocl._plan.ranges import FAILED, READ, READ_WRITE, WRITE

if TYPE_CHECKING:
    from aiocl._engine.core import Engine
    from aiocl._engine.graph import Graph

Prerequisites = Sequence[Node | api.Event]


class Planner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._graph = engine.graph
        # The arrays of `rt.array(copy=False)`, for as long as a buffer may still read them.
        self._lent: weakref.WeakKeyDictionary[HostSource, Footprint] = weakref.WeakKeyDictionary()
        self.adopted: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()

    def enqueue(self, node: Node, wait_for: Prerequisites) -> None:
        """Plan a node whose uses are all on its own device."""
        graph = self._graph
        after: list[Node] = []
        sources = self._nodes(wait_for) if wait_for else []
        unit: Any = node.unit
        for storage, lo, hi, mode in node.uses:
            storage.access(node, unit, lo, hi, mode, after, sources, self._migrate)
            if unit not in storage.blocks and node.kind != "join":
                unit.memory.promise(storage, node)
        if type(node) is Write:
            node.loan = graph.loans.read(node, node.array, after, sources)
        graph.add(node, after, sources)
        if graph.runnable or graph.cascades:
            graph.advance()

    def read(self, node: Read, lent: bool, wait_for: Prerequisites) -> None:
        graph = self._graph
        after: list[Node] = []
        sources = self._nodes(wait_for) if wait_for else []
        storage, lo, hi, _ = node.uses[0]
        whole = storage.whole
        if whole and len(whole.replicas) == 1 and hi - lo == storage.nbytes:  # As is usual.
            ((place, source),) = whole.replicas.items()
            whole.readers[node] = node
            node.parts = ((place, lo, hi),)
            sources.append(source)
        else:
            runs = storage.collect(node, lo, hi)
            node.parts = [(run.place, run.lo, run.hi) for run in runs]
            sources += [source for run in runs for source in run.sources]
        for place, _, _ in node.parts:
            if type(place) is Unit:
                node.unit = place
                break
        if lent:
            node.loan = graph.loans.write(node, node.array, after)
        graph.add(node, after, sources)
        for place, lo, hi in node.parts if self._lent else ():
            if type(place) is HostSource and place.lent and place.bytes is not None:
                # The array may be handed back to its owner before this read has run.
                keeper = Node("loan", None)
                keeper.internal = True
                keeper.loan = graph.loans.read(keeper, place.bytes[lo:hi], [], [])
                graph.add(keeper, [node], [])
        if graph.runnable or graph.cascades:
            graph.advance()

    def snapshot(self, array: NDArray[Any], copy: bool) -> Storage:
        """A buffer whose first replica is on the host."""
        engine, graph = self._engine, self._graph
        step = GIVEN
        for writer in graph.loans.writers(array):
            if writer.state < FAILED:
                raise ValueError(
                    "rt.array: a pending read is still writing this array. Await that Op "
                    "first, or use device.write(), which waits for it."
                )
            step = writer  # The array is spoiled, and so is the buffer.
        flat = None if copy else staging.as_bytes(array)
        if flat is not None:
            source = HostSource(flat, lent=True)
            if flat.size:
                self._lent[source] = Footprint(flat)
            storage = Storage(engine, array.nbytes, source, step)
            source.storage = weakref.ref(storage)
            return storage
        packed, flat = staging.packed_like(array)
        if copy or step is not GIVEN or not array.size:
            packed[...] = array
        else:
            step = Pack(engine, packed, array)
            after: list[Node] = []
            step.loan = graph.loans.read(step, array, after, [])
            graph.add(step, after, [])
            graph.advance()
        return Storage(engine, array.nbytes, HostSource(flat), step)

    def is_lent_to_a_buffer(self, array: NDArray[Any]) -> bool:
        """Whether some buffer's current data is in this array."""
        if not self._lent:
            return False
        footprint = Footprint(array)
        return any(
            lent.lo < footprint.hi
            and footprint.lo < lent.hi
            and lent.touches(footprint)
            and source.is_current()
            for source, lent in self._lent.items()
        )

    def adopt(self, unit: Unit, memory: api.Memory, events: Sequence[api.Event]) -> Storage:
        """Adopting the same memory again gives the same storage, or follows its release."""
        old = storage = self.adopted.get(memory.int_ptr)
        mode = READ_WRITE
        if storage is None or storage.released:
            storage = self.adopted[memory.int_ptr] = Storage(self._engine, memory.size)
            storage.scope = None  # Its data is older than any scope.
            unit.memory.adopt(storage, Block(memory, memory.size))
            mode = WRITE
        else:
            unit = next(u for u, block in storage.blocks.items() if block.adopted)
        node = Node("adopt", unit, [(storage, 0, storage.nbytes, mode)])
        node.internal = True
        self.enqueue(node, [*events, *([old.release] if old and old.release else [])])
        return storage

    def release(self, storage: Storage) -> None:
        storage.released = True
        node = _Release("release", None)
        node.storage, storage.release = storage, node
        node.internal = True
        after = list(storage.unfinished())
        storage.fuse(storage.segments[:]).replicas.clear()
        storage.whole = None  # Keeps the express launcher away.
        self._graph.add(node, after, [])
        self._graph.advance()

    def _nodes(self, wait_for: Prerequisites) -> list[Node]:
        return [p if isinstance(p, Node) else Gate(self._engine, p) for p in wait_for]

    def _migrate(
        self, storage: Storage, run: Run[Unit | HostSource, Node], cause: Node
    ) -> list[Node]:
        unit, origin = cause.unit, run.place
        assert unit is not None
        use = storage, run.lo, run.hi, READ
        node = Fill(unit, use, b"\0") if origin is ZEROS else Migration(unit, use, origin, cause)
        node.internal = True
        after: list[Node] = []
        if isinstance(origin, Unit):
            storage.moved = True
        elif origin.lent and origin.bytes is not None:
            node.loan = self._graph.loans.read(node, origin.bytes[run.lo : run.hi], after, [])
        sources = dict.fromkeys(s for s in run.sources if s.state < FAILED)
        if not sources or len(set(run.sources)) == 1:
            self._graph.add(node, after, run.sources)
            return [node] * len(run.sources)
        # The rows have several writers, and the failure of one must not spoil the others' rows.
        self._graph.add(node, [*after, *sources], [])
        arrivals = {}
        for source in sources:
            arrival = arrivals[source] = Node("arrival", None)
            arrival.internal = True
            self._graph.add(arrival, [node], [source, node])
        return [arrivals.get(source, node) for source in run.sources]


class _Release(Node):
    __slots__ = ("storage",)

    storage: Storage

    def dispatch(self, graph: Graph) -> None:
        storage = self.storage
        blocks, storage.blocks = storage.blocks, {}
        for unit, block in blocks.items():
            unit.memory.vacate(id(storage), storage.nbytes, storage.image, block)
        graph.retire(self)

    def let_go(self) -> None:
        del self.storage
