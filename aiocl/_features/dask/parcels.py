"""What travels between the caller and a worker.

Jobs, items and outcomes go as bytes that aiocl pickles itself. So a Buffer is refused where it
is, with its own message; Dask does not look inside items for keys or futures; and an error
arrives whole, whereas Dask rebuilds one with a long message and loses its attributes.
"""

from __future__ import annotations

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import Any

import cloudpickle  # type: ignore[import-untyped, unused-ignore]

from aiocl._errors import Error


class Parcel:
    """One job on its way out. `key` is its Dask task's."""

    def __init__(self, key: str, fn: bytes, item: bytes, devices: str | None) -> None:
        self.key = key
        self.fn = fn
        self.item = item
        self.devices = devices


@dataclass
class Loss:
    """In place of a job's outcome: its worker has lost every device that it may use."""

    worker: str  # Its id.
    during_job: bool
    error: Exception


def pack(value: object, what: str) -> bytes:
    try:
        return cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL)  # type: ignore[no-any-return, unused-ignore]
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"{what} cannot be sent: {error}") from None


def pack_result(result: object) -> bytes:
    return pack((result, None), "The job's result")


def note_origin(error: Exception, worker: str) -> None:
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    error.add_note(f"Raised on {worker}, at:\n{frames}")


def pack_error(error: Exception, worker: str) -> bytes:
    note_origin(error, worker)
    for form in (error, _WithoutInit(error)):
        with contextlib.suppress(Exception):
            packed = pack((None, form), "The job's error")
            if str(pickle.loads(packed)[1]) == str(error):
                return packed
    stand_in = Error(f"The job raised {error!r}, which cannot be pickled.")
    stand_in.__notes__ = error.__notes__
    return pack((None, stand_in), "The job's error")


def unpack_outcome(packed: bytes) -> Any:
    result, error = pickle.loads(packed)
    if error is not None:
        raise error
    return result


class _WithoutInit:
    """Pickles an error whose `__init__` takes something other than its `args`."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args), vars(self._error)


def _rebuild(kind: type[Exception], args: tuple[object, ...]) -> Exception:
    return kind.__new__(kind, *args)
