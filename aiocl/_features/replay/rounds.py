"""A replay that is more than one batch, as a composite Op.

1. To other work, it is one command that reads the recording's inputs and writes its outputs.
2. The members on one device follow each other. Between devices they are planned as any commands
   are, but on coherence maps of the replay's own, since the real ones already show its end.
3. A recording's second round is cut into batches only when its first has ended, and has shown
   what they take.
4. To stop it, the members of the rounds that have not begun are retired unrun. Each of those is
   still blocked, so it is in no line and has no memory.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from aiocl._commands.migrations import Mover
from aiocl._core.coherence import Coherence, record, record_read, settle
from aiocl._core.composite import Composite, share_done_of
from aiocl._core.graph import Graph
from aiocl._core.node import GIVEN, HELD, READ, RETIRED, Command, Node, is_sound
from aiocl._core.planner import Planner
from aiocl._core.segments import Run
from aiocl._core.storage import Storage
from aiocl._features.replay.batches import NAME, Script

_AHEAD = 32  # Members.


class Replay(Composite):
    __slots__ = ("_rounds", "_script")

    def __init__(self, graph: Graph, mover: Mover, script: Script, repeat: int) -> None:
        device = script.devices[0] if len(script.devices) == 1 else None
        super().__init__(graph, NAME, device, script.usage.uses, ahead=_AHEAD)
        self._script = script
        self._rounds = _Rounds(graph, mover, script, repeat)

    def share_done(self) -> float:
        return self._rounds.share_done()

    def stop(self) -> int:
        """Returns the number of rounds that it will have run."""
        return self._rounds.stop()

    def plan(self, node: Node, planner: Planner, after: list[Node], sources: list[Node]) -> None:
        """Rule 1."""
        graph, usage = planner.graph, self._script.usage
        for device, uses in usage.inputs.items():
            arrival = graph.helper(Command(NAME, device, uses))
            needed: list[Node] = []
            planner.record(arrival, uses, [], needed)
            graph.add(arrival, [], needed)
            sources.append(arrival)
        for use in self.uses:
            if use[3] == READ:
                record_read(node, use)
        for device, uses in usage.outputs.items():
            planner.record(node, uses, after, sources, device)
        self.feed = self._rounds.members(node)


class _Rounds:
    def __init__(self, graph: Graph, mover: Mover, script: Script, repeat: int) -> None:
        self._graph = graph
        self._mover = mover
        self._script = script
        self._end = repeat * len(script.steps)
        self._last: dict[object, Node] = {}  # The newest member on each device.
        self._maps: dict[Storage, Coherence] = {}
        self._storages: dict[Coherence, Storage] = {}
        self._uses: dict[Node, list[Any]] = {}  # Of each member, in those maps.
        self._arrivals: list[Node] = []
        # Of each member that may be pending: its steps, and the graph's serial just before it.
        self._pending: deque[tuple[Node, range, int]] = deque()
        self._made = 0  # Steps.
        if len(script.devices) > 1:
            self._make_maps()

    def share_done(self) -> float:
        pending = self._pending
        while pending and is_sound(pending[0][0]):
            pending.popleft()
        if not pending:
            return self._made / self._end
        node, steps, _ = pending[0]
        return (steps.start + len(steps) * share_done_of(node)) / self._end

    def stop(self) -> int:
        """Rule 4."""
        length, unbegun = len(self._script.steps), []
        for member, steps, serial in reversed(self._pending):
            nodes = _made_with(member, serial)
            if not all(node.state == HELD and node.blockers for node in nodes):
                break
            unbegun.append((steps.start, nodes))
        begun = unbegun[-1][0] if unbegun else self._made
        self._end = max(-(-begun // length), 1) * length
        for start, nodes in unbegun:
            if start >= self._end:
                self._graph.retire(nodes)
                self._pending.pop()
                self._made = start
        return self._end // length

    def members(self, op: Node) -> Iterator[Sequence[Node]]:
        script = self._script
        while (at := self._made) < self._end:
            if at == len(script.steps) and not script.is_timed:  # Rule 3.
                yield ()
                script.is_timed = True
                continue
            command, count = script.cut(at, self._end if script.is_timed else len(script.steps))
            self.share_done()  # It forgets those that are over.
            self._made, serial = at + count, self._graph.serial
            member = self._add(op, command)
            self._pending.append((member, range(at, at + count), serial))
            # A migration is a member too, so that the replay does not end before it.
            arrivals, self._arrivals = self._arrivals, []
            yield [*arrivals, member]
        if not script.is_timed:
            yield ()
            script.is_timed = True

    def _add(self, op: Node, command: Command) -> Node:
        """Rule 2."""
        node = self._graph.member_of(op, command)
        after: list[Node] = []
        sources = [self._last.get(command.device, GIVEN)]
        if self._maps:
            for member in [member for member in self._uses if member.state == RETIRED]:
                settle(member, self._uses.pop(member))
            uses = [(self._maps[storage], lo, hi, mode) for storage, lo, hi, mode in command.uses]
            self._uses[node] = uses
            record(node, self._uses[node], after, sources, self._bring, self._graph.join)
        self._graph.add(node, after, sources)
        self._last[command.device] = node
        return node

    def _bring(self, coherence: Coherence, run: Run, cause: Node) -> Sequence[Node]:
        arrivals = self._mover.migrate(self._storages[coherence], run, cause)
        self._arrivals += dict.fromkeys(arrivals)
        return arrivals

    def _make_maps(self) -> None:
        for storage, _, _, _ in self._script.usage.uses:
            if storage not in self._maps:
                coherence = self._maps[storage] = Coherence(storage.nbytes, {})
                self._storages[coherence] = storage
        for device, uses in self._script.usage.inputs.items():
            for storage, lo, hi, _ in uses:
                for segment in self._maps[storage].cut(lo, hi):
                    segment.replicas[device] = GIVEN


def _made_with(member: Node, serial: int) -> list[Node]:
    """It, and the migrations that were planned for it since that serial."""
    nodes = [member]
    for node in nodes:
        nodes += [
            each
            for each in {*node.sources, *node.after}
            if each.serial > serial and each not in nodes
        ]
    return nodes
