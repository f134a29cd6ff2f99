"""Failures, and the ledger that keeps any from going unnoticed."""

from __future__ import annotations

import itertools
import logging
import weakref

from aiocl._engine.scope import current_scope
from aiocl._errors import Error, WithdrawnError, copy_error

_log = logging.getLogger("aiocl")


class Failure:
    """What went wrong first. Every node that fails for the same reason shares it."""

    def __init__(self, error: BaseException, origin: str, ledger: Ledger) -> None:
        self.error = error
        self.origin = origin
        self.sightings = 0
        self.serial = next(ledger.serials)
        self.withdrawal = isinstance(error, WithdrawnError)
        self.owed = not self.withdrawal  # The ledger still has to tell somebody.
        self.first: weakref.ref[object] | None = None  # The node that failed first.
        self._traceback = error.__traceback__
        self._ledger = ledger
        if self.owed:
            ledger.unseen.add(self)

    def see(self, dependent: str | None = None) -> BaseException:
        """The error to raise, for the Op that failed or for a `dependent` of it."""
        self.sightings += 1
        scope = current_scope.get()
        while scope is not None:
            scope.saw(self)
            scope = scope.parent
        self.owed = False
        error = self.error
        if dependent is None and not isinstance(error, Error):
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
        self.owed = False
        _log.error("%s failed, and nothing awaited it.", self.origin, exc_info=self.error)

    def __del__(self) -> None:
        """Any thread. No Op or Buffer leads to this failure now, so nobody can see it."""
        if self.owed:
            self.log()
            self._ledger.keep_if_first(self.serial, self.error)


class Ledger:
    """Knows the unseen failures. It keeps one error alive, however many there were."""

    def __init__(self) -> None:
        self.serials = itertools.count()
        self.unseen: weakref.WeakSet[Failure] = weakref.WeakSet()
        self._orphan: tuple[int, BaseException] | None = None

    def keep_if_first(self, serial: int, error: BaseException) -> None:
        if self._orphan is None or serial < self._orphan[0]:
            self._orphan = serial, error

    def report(self) -> BaseException | None:
        """Log the failures that nobody has seen, and return the first for raising."""
        owed = sorted((f for f in self.unseen if f.owed), key=lambda failure: failure.serial)
        self.unseen.clear()
        for failure in owed:
            failure.log()
        orphan, self._orphan = self._orphan, None
        if owed and (orphan is None or owed[0].serial < orphan[0]):
            return owed[0].see()
        return orphan and orphan[1]
