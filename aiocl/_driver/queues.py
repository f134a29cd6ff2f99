"""Finding other people's queues, so that a `device.call` can wait for what it has left in them.

OpenCL cannot list a context's queues, and pyopencl does not tell when it makes one. But each queue
object refers to its class. So that reference count shows when there is a new one, and only then are
the collector's objects searched, which takes some milliseconds.
"""

from __future__ import annotations

import gc
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import pyopencl as cl

from aiocl._driver import api

T = TypeVar("T")

_ATTRIBUTE = "_aiocl_handle"


class _Handle:
    """Hangs on a queue object, which allows no weak reference, and so lasts as long as that."""

    def __init__(self, queue: api.Queue | None) -> None:
        self.queue = queue  # A second object for it. None for a queue that only aiocl uses.
        self.context = None if queue is None else queue.context.int_ptr


_handles: weakref.WeakSet[_Handle] = weakref.WeakSet()
_shared: weakref.WeakSet[_Handle] = weakref.WeakSet()  # Those that have a queue.
_lock = threading.Lock()
_unexplained = -1  # The references to the class that were no queues, at the last search.
# Whether each kind of function made a queue in its first call.
_makes_queues: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def keep_private(queue: api.Queue) -> api.Queue:
    """No function gets this queue, so no call waits for it."""
    _handles.add(handle := _Handle(None))
    setattr(queue, _ATTRIBUTE, handle)
    return queue


def beside(queue: api.Queue, context: api.Context) -> list[api.Queue]:
    """The other queues of this context in which a function may have left work."""
    with _lock:
        _search()
        mine = context.int_ptr
        return [h.queue for h in _shared if h.context == mine and h.queue and h.queue != queue]


def watching(kind: Hashable, function: Callable[[], T], kept: list[object]) -> T:
    """Call it, and add the queues that it makes to `kept`, for `beside` to find them.

    A queue may be released while its work goes on, and then nothing can wait for that. Only a
    profiling hook can step in before. That is slow, so it is used in a function's first call,
    and after that only if it has made a queue.
    """
    if not _makes_queues.get(kind, True):
        return function()
    with _lock:
        _search()
    count, former = sys.getrefcount(api.Queue), sys.getprofile()

    def look(*_: object) -> None:
        nonlocal count
        if sys.getrefcount(api.Queue) != count:
            with _lock:
                kept.extend(_search())
            count = sys.getrefcount(api.Queue)

    sys.setprofile(look)
    try:
        result = function()
    finally:
        sys.setprofile(former)
    _makes_queues.setdefault(kind, bool(kept))
    return result


def _search() -> list[api.Queue]:
    """Under the lock. Returns the queue objects that are new."""
    global _unexplained
    if _count() == _unexplained:
        return []
    found = [each for each in gc.get_referrers(*_classes()) if isinstance(each, api.Queue)]
    new = [queue for queue in found if _ATTRIBUTE not in vars(queue)]
    for queue in new:
        # One whose `with` block has ended still works, but warns of each use.
        with warnings.catch_warnings(action="ignore", category=cl.CommandQueueUsedAfterExit):
            handle = _Handle(keep_private(api.Queue.from_int_ptr(queue.int_ptr)))
        setattr(queue, _ATTRIBUTE, handle)
        _handles.add(handle)
        _shared.add(handle)
    _unexplained = _count()
    return new


def _classes() -> list[type]:
    return [api.Queue, *api.Queue.__subclasses__()]


def _count() -> int:
    return sum(map(sys.getrefcount, _classes())) - len(_handles)
