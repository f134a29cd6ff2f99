"""Other people's events, as prerequisites."""

from __future__ import annotations

import functools
from time import perf_counter

from aiocl._core.graph import Graph
from aiocl._core.node import HELD, SUBMITTED, Command, Node
from aiocl._core.progress import Progress
from aiocl._driver import api
from aiocl._driver.threads import Poller, Watch
from aiocl._errors import DeviceError, DeviceLostError


def event_error(status: int) -> DeviceError:
    kind = DeviceLostError if status in api.LOST else DeviceError
    return kind(f"A pyopencl event failed with {api.code_name(status)}.", None, status)


class ForeignEvents:
    """Makes a node stand for each foreign event, so that no driver gets one in a wait list."""

    def __init__(self, graph: Graph, progress: Progress, poller: Poller) -> None:
        self._graph = graph
        self._progress = progress
        self._poller = poller
        self._watches: dict[Node, Watch] = {}
        graph.on_dropped = self._forget_sources

    def node_for(self, event: api.Event) -> Node:
        node = self._graph.stand_for(Command("an event in wait_for"))
        try:
            api.flush_queue_of(event)
            status = api.status_of(event)
        except api.Error as error:
            status = api.code_of(error)
        if status <= 0:
            self._end(node, status)
        else:
            report = functools.partial(self._progress.deliver, self._end, node)
            self._watches[node] = Watch(event, report, perf_counter())
            self._poller.add(self._watches[node])
        return node

    def _forget_sources(self, dropped: Node) -> None:
        """An event may never complete, so its node ends with the last that waits for it."""
        for node in dropped.sources:
            if node in self._watches and not any(
                other.state == HELD and other is not dropped
                for other in reversed(node.successors or [])
            ):
                self._poller.forget(self._watches[node])
                self._end(node, 0)

    def _end(self, node: Node, status: int) -> None:
        self._watches.pop(node, None)
        if node.state != SUBMITTED:
            return
        if status < 0:
            self._graph.fail_with(node, event_error(status))
        else:
            self._graph.retire((node,))
