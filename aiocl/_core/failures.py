"""Failures, and the ledger that keeps any from going unnoticed."""

from __future__ import annotations

import functools
import itertools
import logging
import weakref
from collections.abc import Callable

from aiocl._errors import Error, WithdrawnError, copy_error

_log = logging.getLogger("aiocl")


class Failure:
    """What went wrong first. Every node that fails for the same reason shares it."""

    def __init__(
        self,
        error: BaseException,
        first: object,
        origin: str,
        ledger: Ledger,
        site: str | None = None,
    ) -> None:
        """`site` is where the node was enqueued, if that is known."""
        if site is not None and isinstance(error, Error) and len(error.args) == 1:
            error.args = (f"{error.args[0]} It was enqueued at {site}.",)
        elif site is not None:
            error.add_note(f"{origin} was enqueued at {site}.")
        self.error = error
        self.first = weakref.ref(first)  # The node that failed first, which `origin` describes.
        self.origin = origin
        self.sightings = 0
        self.serial = next(ledger.serials)
        self.withdrawal = isinstance(error, WithdrawnError)
        self.owed = not self.withdrawal  # The ledger still has to tell somebody.
        self._traceback = error.__traceback__
        self._handed_over = False
        self._ledger = ledger
        if self.owed:
            ledger.unseen.add(self)

    def see(self) -> None:
        self.sightings += 1
        self.owed = False

    def error_for(self, dependent: str | None = None) -> BaseException:
        """The error to raise, for the Op that failed or for a `dependent` of it."""
        error = self.error
        if dependent is None and not isinstance(error, Error) and not self._handed_over:
            # The user's own exception. Its traceback will have frames whose buffers lead back
            # here, so only a copy is kept.
            self.error, self._handed_over = copy_error(error).with_traceback(self._traceback), True
            return error.with_traceback(self._traceback)
        # A copy, so that the frames of those who catch it do not pile up in one traceback.
        twin = copy_error(error)
        if dependent is not None:
            blame = f"{dependent} did not run, because it depends on {self.origin}"
            if twin is not error and len(twin.args) == 1 and isinstance(twin.args[0], str):
                twin.args = (f"{blame}. {error.args[0]}",)
            elif twin is not error:
                twin.add_note(f"{blame}.")
        return twin.with_traceback(self._traceback)

    def log(self) -> None:
        """Log it if nobody has seen it, and consider it told."""
        if self.owed:
            self.owed = False
            message = "%s failed, and nothing awaited it."
            self._ledger.outside(
                functools.partial(_log.error, message, self.origin, exc_info=self.error)
            )

    def __del__(self) -> None:
        """Any thread. No Op or Buffer leads to this failure now, so nobody can see it."""
        if self.owed:
            self._ledger.keep_if_first(self.serial, self.error)
            self.log()


class Ledger:
    """Knows the unseen failures. It keeps one error alive, however many there were."""

    def __init__(self, outside: Callable[[Callable[[], object]], None]) -> None:
        self.outside = outside  # Runs a call once the engine's lock is released.
        self.serials = itertools.count()
        self.unseen: weakref.WeakSet[Failure] = weakref.WeakSet()
        self._orphan: tuple[int, BaseException] | None = None

    def keep_if_first(self, serial: int, error: BaseException) -> None:
        if self._orphan is None or serial < self._orphan[0]:
            self._orphan = serial, error

    def report(self) -> Failure | BaseException | None:
        """Log the failures that nobody has seen, and return the first for raising."""
        owed = sorted((f for f in self.unseen if f.owed), key=lambda failure: failure.serial)
        self.unseen.clear()
        for failure in owed:
            failure.log()
        orphan, self._orphan = self._orphan, None
        if owed and (orphan is None or owed[0].serial < orphan[0]):
            return owed[0]
        return orphan and orphan[1]
