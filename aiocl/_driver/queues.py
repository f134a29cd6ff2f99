"""Finding other people's queues, so that a `device.call` can wait for what it has left in them.

OpenCL cannot list a context's queues, and pyopencl does not tell when it makes one. But each queue
object refers to its class. So that reference count shows when there is a new one, and only then are
the collector's objects searched, which takes some milliseconds.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, TypeVar

import pyopencl as cl

from aiocl._driver import api
from aiocl._driver.threads import wait_quietly

T = TypeVar("T")

_ATTRIBUTE = "_aiocl_handle"
_DOUBTS = 32  # Steps of one frame between taking the class and calling it.
_PATIENCE = 0.1  # Seconds of polling, before the driver's own wait.


class _Handle:
    """Hangs on a queue object, which allows no weak reference, and so lasts as long as that."""

    def __init__(self, pointer: int, queue: api.Queue | None) -> None:
        self.pointer = pointer
        self.queue = queue  # A second object for it. None for a queue that only aiocl uses.
        self.context = None
        with contextlib.suppress(api.Error):  # On Intel, a queue can outlive its context's handle.
            self.context = None if queue is None else queue.context.int_ptr


_handles: weakref.WeakSet[_Handle] = weakref.WeakSet()
_shared: weakref.WeakSet[_Handle] = weakref.WeakSet()  # Those that have a queue.
_lock = threading.RLock()
# The references to the class that are no queues. One may be only on its way to making a queue,
# which will take its place. So a greater number is believed only after two searches.
_unexplained = _proposed = -1
_alone: set[int] = set()  # Queues that are alone in their contexts, as of the last search.
_newest: list[object] = [_Handle]  # Made at the last search. `gc.freeze()` hides it, as any queue.
# Whether each kind of function has made a queue. It is missing while that is in doubt.
_makes_queues: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def keep_private(queue: api.Queue) -> api.Queue:
    """No function gets this queue, so no call waits for it."""
    with _lock:
        _handles.add(handle := _Handle(queue.int_ptr, None))
        setattr(queue, _ATTRIBUTE, handle)
    return queue


def beside(queue: api.Queue, context: api.Context) -> list[api.Queue]:
    """The other queues of this context in which a function may have left work."""
    with _lock:
        _keep_up()
        mine = context.int_ptr
        if (key := queue.int_ptr) in _alone:
            return []
        found = [h.queue for h in _shared if h.context == mine and h.queue and h.queue != queue]
        if not found:
            _alone.add(key)
        return found


def watching(
    kind: Hashable, function: Callable[[], T], kept: list[object], inputs: api.Event | None
) -> T:
    """Call it, and add the queues that it makes to `kept`, for `beside` to find them. It gets to
    use a new queue only once the event of its `inputs` is over.

    A queue may be released while its work goes on, and then nothing can wait for that. Only a
    profiling hook can step in before. That is slow. So it is used while the inputs are on their
    way, and otherwise only until a call of the function has neither made a queue nor named
    their class.
    """
    is_suspect = _makes_queues.get(kind) is not False
    if not is_suspect and inputs is None:
        return function()
    with _lock:
        _keep_up()
    count, former = sys.getrefcount(api.Queue), sys.getprofile()
    names_the_class, steps = False, 0
    holder, doubts = None, 0  # A frame that has taken the class, perhaps to call it.

    def look(frame: FrameType, event: str, _: object) -> None:
        nonlocal count, names_the_class, steps, holder, doubts
        if event == "call" and "CommandQueue" in frame.f_code.co_names:
            names_the_class |= not str(frame.f_globals.get("__name__")).startswith("pyopencl")
        acting = frame.f_back if event == "call" else frame
        if (now := sys.getrefcount(api.Queue)) != count or (doubts and acting is holder):
            with _lock:
                kept.extend(new := _search())
            holder, doubts = (acting, _DOUBTS) if now > count else (holder, max(doubts - 1, 0))
            count = sys.getrefcount(api.Queue)
            if new:
                doubts = 0
            if new and inputs is not None:
                wait_quietly(inputs, _PATIENCE)
        elif inputs is not None and not (is_suspect or kept or doubts):
            steps += 1
            if not steps % 16 and api.status_of(inputs) <= 0:
                sys.setprofile(former)

    sys.setprofile(look)
    try:
        result = function()
    finally:
        sys.setprofile(former)
        holder = None
    if kept or not (names_the_class or kind in _makes_queues):
        _makes_queues[kind] = bool(kept)
    return result


def _keep_up() -> None:
    """Under the lock, between functions."""
    global _unexplained, _proposed
    if _count() != _unexplained:
        _search()
        if (count := _count()) <= _unexplained or count == _proposed:
            _unexplained = count
        _proposed = count


def _search() -> list[api.Queue]:
    """Under the lock. Returns the objects of the queues that are new."""
    if _count() == _unexplained:
        return []
    _alone.clear()
    known, new = {handle.pointer: handle.queue for handle in _handles}, []
    known |= {handle.pointer: handle.queue for handle in _shared}
    for queue in _queue_objects():
        if _ATTRIBUTE in vars(queue):
            continue
        # One whose `with` block has ended still works, but warns of each use.
        with warnings.catch_warnings(action="ignore", category=cl.CommandQueueUsedAfterExit):
            pointer = queue.int_ptr
        if pointer not in known:  # Others are only further objects, as `event.command_queue` gives.
            known[pointer] = keep_private(api.Queue.from_int_ptr(pointer))
            new.append(queue)
        setattr(queue, _ATTRIBUTE, handle := _Handle(pointer, known[pointer]))
        _handles.add(handle)
        if handle.queue is not None:
            _shared.add(handle)
    return new


def _queue_objects() -> list[api.Queue]:
    global _newest
    found = gc.get_referrers(_Handle, *_classes())
    if not any(each is _newest for each in found):
        gc.unfreeze()
        found = gc.get_referrers(*_classes())
        gc.freeze()
    _newest = [_Handle]
    return [each for each in found if isinstance(each, api.Queue)]


def _classes() -> list[type]:
    return [api.Queue, *api.Queue.__subclasses__()]


def _count() -> int:
    return sum(map(sys.getrefcount, _classes())) - len(_handles)
