"""The plan with no driver and no loop: commands only note that they were started."""

from aiocl._core.coherence import record
from aiocl._core.failures import Ledger
from aiocl._core.graph import Graph
from aiocl._core.node import READ, Command


class Place:
    def __init__(self, name):
        self.name, self.lost = name, False


class Noted(Command):
    def start(self, node):
        self.started.append(node)


class Plan:
    def __init__(self):
        self.started, self.woken, self.dropped, self.migrations = [], [], [], []
        ledger = Ledger(lambda call: call())
        self.graph = Graph(self.woken.append, ledger, short_backlog=2)
        self.graph.on_dropped = self.dropped.append

    def node(self, device=None, uses=(), queue=None, internal=False):
        command = Noted("op", device, uses)
        command.timeline, command.started, command.migrates = queue, self.started, internal
        node = self.graph.new_node(command)
        node.internal = internal
        return node

    def add(self, after=(), sources=(), queue=None, uses=()):
        node = self.node(uses=uses, queue=queue)
        self.graph.add(node, list(after), list(sources))
        self.run()
        return node

    def use(self, device, *uses):
        """Plan a command. Its node's `after` and `sources` show what the map asked for."""
        node, after, sources = self.node(device, uses), [], []
        record(node, uses, after, sources, self._migrate, self.graph.join)
        self.graph.add(node, after, sources)
        self.run()
        return node

    def _migrate(self, coherence, run, cause):
        node = self.node(cause.device, [(coherence, run.lo, run.hi, READ)], internal=True)
        self.graph.add(node, [], list(run.sources))
        self.migrations.append((run.place, run.lo, run.hi, node))
        return [node] * len(run.segments)

    def run(self):
        while self.graph.runnable or self.graph.cascades:
            self.graph.advance()

    def submit(self, node, queue=None):
        node.timeline = queue
        self.graph.submitted(node, queue)
        self.run()

    def finish(self, *nodes):
        self.graph.retire(nodes)
        self.run()

    def fail(self, node):
        failure = self.graph.fail_with(node, OSError("broken"))
        failure.see()
        self.run()
        return failure
