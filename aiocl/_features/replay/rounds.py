"""A replay that is more than one batch: one node, whose members are made as their turn nears.

1. To other work, the node is one command that reads the recording's inputs and writes its outputs.
2. It starts when those are ready, and stays held until its last member has retired. So it can be
   withdrawn, and with it the members that no driver has yet.
3. The members on one device follow each other. Between devices they are planned as any commands
   are, but on coherence maps of the replay's own, since the real ones already show its end.
4. At the first failure it makes no more members.
5. A recording's second round is cut into batches only when its first has ended, and has shown
   what they take.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aiocl._core.coherence import Coherence, Migrate, Run, record, record_read, settle
from aiocl._core.graph import Graph
from aiocl._core.groups import Group
from aiocl._core.node import GIVEN, HELD, READ, RETIRED, Command, Node, Use
from aiocl._features.replay.batches import NAME, Script

_AHEAD = 32  # Members. It makes more when half of them are over.


class Replay(Group):
    __slots__ = (
        "_end",
        "_graph",
        "_last",
        "_maps",
        "_migrate",
        "_next",
        "_script",
        "_storages",
        "_uses",
    )

    def __init__(self, graph: Graph, script: Script, repeat: int, migrate: Migrate) -> None:
        super().__init__(NAME, graph.fail)
        self.device = script.devices[0] if len(script.devices) == 1 else None
        self.uses = script.usage.uses
        self._graph = graph
        self._script = script
        self._migrate = migrate
        self._next, self._end = 0, repeat * len(script.steps)
        self._last: dict[Any, Node] = {}  # The newest member on each device.
        self._maps: dict[Any, Coherence] = {}
        self._storages: dict[Coherence, Any] = {}
        self._uses: dict[Node, list[Use]] = {}  # Of each member, in those maps.
        if self.device is None:
            self._make_maps()

    def kept(self) -> Sequence[tuple[Any, Any]]:
        return self._script.kept

    def can_be_withdrawn(self) -> bool:
        return self._next < self._end or any(member.state == HELD for member in self.nodes)

    def enter(self, node: Node, awaited: list[Node]) -> None:
        """Rule 1."""
        graph, usage = self._graph, self._script.usage
        after: list[Node] = []
        sources = awaited.copy()
        for device, uses in usage.inputs.items():
            arrival = graph.helper(Command(NAME, device, uses))
            needed: list[Node] = []
            record(arrival, uses, [], needed, self._migrate, graph.join)
            graph.add(arrival, [], needed)
            sources.append(arrival)
        for use in self.uses:
            if use[3] == READ:
                record_read(node, use, [], sources)
        for device, uses in usage.outputs.items():
            record(node, uses, after, sources, self._migrate, graph.join, device)
        graph.add(node, after, sources)

    def start(self, node: Node) -> bool:
        if not Group.start(self, node):
            return False
        for member in self.nodes if self._uses else ():
            if member.state == RETIRED:
                settle(member, self._uses.pop(member, ()))
        self.nodes = [member for member in self.nodes if member.state != RETIRED]
        script = self._script
        if self._next and not self.nodes:
            script.is_timed = True
        end = self._end if script.is_timed else len(script.steps)
        while self._next < end and len(self.nodes) < _AHEAD:
            command, count = script.cut(self._next, end)
            self._next += count
            self._add(node, command)
        if not self.nodes:
            return True
        more = self._next < self._end
        self._graph.go_on(
            node, self.nodes, self.nodes[: (len(self.nodes) + 1) // 2 if more else None]
        )
        return False

    def _add(self, op: Node, command: Command) -> None:
        """Rule 3."""
        node = self._graph.helper(command)
        node.op, node.priority = op, op.priority
        after: list[Node] = []
        sources = [self._last.get(command.device, GIVEN)]
        if self._maps:
            uses = [(self._maps[storage], lo, hi, mode) for storage, lo, hi, mode in command.uses]
            self._uses[node] = uses
            record(node, uses, after, sources, self._bring, self._graph.join)
        self._graph.add(node, after, sources)
        self._last[command.device] = node
        self.nodes.append(node)

    def _bring(self, coherence: Any, run: Run, cause: Node) -> Sequence[Node]:
        """A migration is a member too, so that the replay does not end before it."""
        arrivals = self._migrate(self._storages[coherence], run, cause)
        self.nodes += dict.fromkeys(arrivals)
        return arrivals

    def _make_maps(self) -> None:
        for storage, _, _, _ in self.uses:
            if storage not in self._maps:
                coherence = self._maps[storage] = Coherence(storage.nbytes, {})
                self._storages[coherence] = storage
        for device, uses in self._script.usage.inputs.items():
            for storage, lo, hi, _ in uses:
                for segment in self._maps[storage].cut(lo, hi):
                    segment.replicas[device] = GIVEN
