"""The express launcher: the common launch, written out for one signature.

A tracked launch should cost little more than a raw one, which is a few microseconds. Loops
over arguments and calls between layers cost several times that, so this module generates
straight-line code. It handles only plain numbers and whole buffers that need no migration.
If the window has room and queue order takes care of every prerequisite, it submits directly;
otherwise it goes to the planner. On any doubt, before changing anything, it defers to
`Launcher.launch`, which defines what a launch means.

Nothing of the user's enters the generated text: it depends only on the kinds of slots.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from itertools import combinations
from threading import get_ident
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np

from aiocl._driver import api
from aiocl._engine.commands import Launch
from aiocl._engine.scope import current_scope
from aiocl._handles.buffer import Buffer
from aiocl._handles.op import Op
from aiocl._handles.parameters import PointerSlot, ScalarSlot, Slot
from aiocl._plan.ranges import READ, RETIRED, SUBMITTED, WRITE

if TYPE_CHECKING:
    from aiocl._handles.program import Launcher

_TEMPLATE = """
def launch(global_size, local_size, args, global_offset, wait_for):
    while get_ident() == engine.express_thread and wait_for is global_offset is None:
        count = len(inflight)
        direct = count < lane.limit and count < entry.depth
        if not direct and count and lane.make_room():
            engine.keep_up()
            count = len(inflight)
            direct = count < lane.limit and count < entry.depth
        if graph.pending >= max_pending or len(args) != {count}:
            break
        {unpack}
        {checks}
        work, group = launcher.sizes
        if global_size is not work or local_size is not group:
            launcher.check_sizes(global_size, local_size)
            work, group = launcher.sizes
        if 0 in work:
            break
        try:
            {packs}
        except refusals:
            break
        if not direct or ready or runnable:
            if {aliased}:
                break
            engine.admit()
            node = Launch(build, entry, ({uses}), ({values}), (work, group, None))
            enqueue(node, ())
            return Op(runtime, node)
        try:
            kernel = kernels[name]
            {sets}
            event = api.launch(lane.queue, kernel, work, group)
        except api.Error as error:
            return launcher.refused(api.code_of(error), global_size, local_size, args)
        node = new(Launch)
        node.name = name
        node.unit = unit
        node.uses = node.after = ()
        node.values = ({storages})
        node.build = build
        node.state = {submitted}
        node.lane = lane
        node.pace = entry
        node.blockers = 0
        node.sources = ({sources})
        node.event = event
        node.internal = False
        node.successors = node.failure = node.waiters = node.scope = node.loan = None
        node.times = node.binding = node.earlier_events = None
        node.epoch = epoch = graph.epoch
        inflight.append(node)
        epoch.add(node)
        graph.pending += 1
        {records}
        if count:
            lane.unflushed = True
        else:
            lane.start()
        unit.kernels += 1
        scope = get_scope()
        if scope is not None:
            scope.enter(node, graph)
        if not completion.scheduled:
            completion.wake()
        op = new(Op)
        op._runtime = runtime
        op._node = node
        op._result = None
        return op
    return general(global_size, local_size, args, global_offset, wait_for)
"""

# A buffer of another runtime has no replica under `unit`, and a released one no `whole`.
_CHECK_BUFFER = f"""
if type(a#) is not Buffer or a#._whole_dtype is not slot#.accepted:
    break
storage# = a#._storage
segment# = storage#.whole
if segment# is None:
    break
source# = segment#.replicas.get(unit)
if source# is None or source#.failure is not None:
    break
block# = storage#.blocks.get(unit)
if block# is None or (
    source#.state != {RETIRED} and (source#.state != {SUBMITTED} or source#.lane is not lane)
):
    direct = False
"""
_CHECK_WRITTEN = """
readers = segment#.readers
if len(segment#.replicas) != 1 or (readers and (len(readers) != 1 or lane not in readers)):
    direct = False
"""
_CHECK_NUMBER = """
if type(a#) not in numbers:
    break
"""
_SET_BUFFER = """
if block# is not bound[#]:
    api.set_object(kernel, #, block#.mem)
    bound[#] = block#
"""
_SET_NUMBER = """
if value# != bound[#]:
    api.set_bytes(kernel, #, value#)
    bound[#] = value#
"""
_RECORD_READ = "segment#.readers[lane] = node"
# A reader that stays listed under `lane` is ahead of this node, and so does no harm.
_RECORD_WRITE = "segment#.replicas[unit] = node"

_NUMBER = 0
# Types for which `struct` accepts exactly what `ScalarSlot.convert` does, or less.
_NUMBERS = frozenset({int, float, np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64})


def specialise(launcher: Launcher) -> Callable[..., Op[None]]:
    """A faster equivalent of `launcher.launch`, if the signature allows one."""
    kinds = tuple(_kind(slot) for slot in launcher.slots)
    if None in kinds:
        return launcher.launch
    entry = launcher.entry
    unit = entry.unit
    engine, lane = unit.engine, unit.compute
    names: dict[str, Any] = {
        "__name__": __name__, "api": api,
        "Buffer": Buffer, "Launch": Launch, "Op": Op, "new": object.__new__,
        "get_ident": get_ident, "get_scope": current_scope.get, "numbers": _NUMBERS,
        "refusals": (struct.error, OverflowError, TypeError),
        "launcher": launcher, "general": launcher.launch, "runtime": launcher.runtime,
        "build": launcher.build, "entry": entry, "name": entry.name, "kernels": entry.kernels,
        "bound": entry.bound, "unit": unit, "lane": lane, "inflight": lane.inflight,
        "enqueue": engine.planner.enqueue,
        "ready": lane.ready, "engine": engine, "max_pending": engine.max_pending,
        "graph": engine.graph, "runnable": engine.graph.runnable, "completion": engine.completion,
    }  # fmt: skip
    for index, slot in enumerate(launcher.slots):
        names[f"slot{index}"] = slot
        if isinstance(slot, ScalarSlot):
            names[f"pack{index}"] = slot.pack
    exec(_compile(kinds), names)
    launch: Callable[..., Op[None]] = names.pop("launch")
    return launch


def _kind(slot: Slot) -> int | None:
    if type(slot) is PointerSlot:
        return slot.mode
    return _NUMBER if type(slot) is ScalarSlot else None


@functools.lru_cache(maxsize=256)
def _compile(kinds: tuple[int, ...]) -> CodeType:
    def lines(snippet: str, wanted: Callable[[int], object], depth: int = 2) -> str:
        text = "\n".join(
            snippet.strip().replace("#", str(i)) for i, kind in enumerate(kinds) if wanted(kind)
        )
        return (text + "\n").replace("\n", "\n" + "    " * depth)

    def buffers(kind: int) -> bool:
        return kind != _NUMBER

    def numbers(kind: int) -> bool:
        return kind == _NUMBER

    def written(kind: int) -> int:
        return kind & WRITE

    data = [i for i, kind in enumerate(kinds) if buffers(kind)]
    source = _TEMPLATE.format(
        count=len(kinds),
        submitted=SUBMITTED,
        unpack="(" + "".join(f"a{i}, " for i in range(len(kinds))) + ") = args",
        checks=lines(_CHECK_BUFFER, buffers)
        + lines(_CHECK_WRITTEN, written)
        + lines(_CHECK_NUMBER, numbers),
        packs=lines("value# = pack#(a#)", numbers, 3) + "pass",
        aliased=" or ".join(f"storage{i} is storage{j}" for i, j in combinations(data, 2)) or False,
        uses="".join(f"(storage{i}, 0, storage{i}.nbytes, {kinds[i]}), " for i in data),
        values="".join(
            f"{data.index(i)}, " if i in data else f"value{i}, " for i in range(len(kinds))
        ),
        sets=lines(_SET_BUFFER, buffers, 3) + lines(_SET_NUMBER, numbers, 3),
        storages="".join(f"storage{i}, " for i in data),
        sources="".join(f"source{i}, " for i, kind in enumerate(kinds) if kind & READ),
        records=lines(_RECORD_READ, lambda kind: kind == READ) + lines(_RECORD_WRITE, written),
    )
    return compile(source, "<aiocl express launcher>", "exec")
