"""What buffers and images have in common."""

from __future__ import annotations

import functools
import math
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    NoReturn,
    TypeVar,
)

import numpy as np
from numpy.typing import NDArray

from aiocl._api import checks
from aiocl._api.op import Op, WaitFor, prerequisites
from aiocl._commands.compute import Evict
from aiocl._commands.saving import Save
from aiocl._commands.transfers import Read, ReadInto
from aiocl._core.node import READ, Command, Use
from aiocl._core.planner import refuse_buffer
from aiocl._core.storage import Storage
from aiocl._driver import arrays, datasets, packing
from aiocl._driver.threads import in_helper_thread

if TYPE_CHECKING:
    import typing_extensions

    from aiocl._api.device import Device
    from aiocl._api.runtime import Runtime

    # With a default, a bare `Buffer` stays a complete annotation.
    S = typing_extensions.TypeVar("S", bound=np.generic, default=Any)
else:
    S = TypeVar("S", bound=np.generic)

Other = TypeVar("Other", bound=np.generic)

_LENT = (
    "read: out is lent to a buffer by rt.array(copy=False), and still holds its data. Read into "
    "another array, or release that buffer."
)


class Data(Generic[S]):
    """Its elements are in the bytes `_lo:_hi` of a storage. Only a `Strided` has gaps there."""

    __slots__ = (
        "__weakref__",
        "_dtype",
        "_hi",
        "_lo",
        "_runtime",
        "_shape",
        "_storage",
        "_whole",
    )

    _noun: ClassVar[str]

    def __init__(
        self,
        runtime: Runtime,
        storage: Storage,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        lo: int,
        hi: int,
    ) -> None:
        self._runtime = runtime
        self._storage = storage
        self._shape = shape
        self._dtype = dtype
        self._lo = lo
        self._hi = hi
        # The dtype again if this is all of a buffer, so that a launch checks both at once.
        self._whole = dtype if hi - lo == storage.nbytes > 0 else None

    @property
    def shape(self) -> tuple[int, ...]:
        """As in NumPy. Kernels see the elements in C order."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[S]:
        """The element type, always in native byte order."""
        return self._dtype

    @property
    def nbytes(self) -> int:
        """The size of the elements together."""
        return self._hi - self._lo

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._shape)

    @property
    def locations(self) -> tuple[Device, ...]:
        """The devices that hold all its current data once enqueued work is done."""
        if self._storage.released or self._hi == self._lo or self._runtime._lifecycle.closed:
            return ()
        engine, rows = self._runtime._engine, (self._storage, self._lo, self._hi)
        with engine.lock:
            places = [p for p in self._storage.places(*rows[1:]) if engine.pager.holds(p, *rows)]
        return tuple(device for device in self._runtime._devices if device._state in places)

    def read(self, out: NDArray[Any] | None = None, *, wait_for: WaitFor = None) -> Op[NDArray[S]]:
        """Copy the data to the host, from wherever it is.

        Args:
            out: An array of the same shape and element type to read into, in any layout. It
                is lent until the Op is done. By default a new one is made. An h5py or zarr array
                is written in pieces.
            wait_for: Ops or pyopencl events that must succeed first.
        """
        storage, runtime = self._storage, self._runtime
        if storage.owner is None:
            self._refuse("read")
        lo, hi, engine = self._lo, self._hi, runtime._engine
        if out is None:
            out, flat = packing.empty(self._shape, self._dtype)
            riders = engine.riders.get(storage.read_lane) if wait_for is None and lo < hi else None
            if riders is not None and (node := riders.read(storage, lo, hi, flat)) is not None:
                return Op(runtime, node, [out])
            command: Command = Read("read", engine.host, (storage, lo, hi, READ), out, flat)
        else:
            command = self._reading_into(out, (storage, lo, hi, READ))
        if self._lo == self._hi:
            command = Command("read")
        after = () if wait_for is None else prerequisites("read", wait_for, runtime)
        return Op(runtime, runtime._planner.submit(command, after), [out])

    def get(self) -> NDArray[S]:
        """`read`, blocking until the array is there. It is for notebooks and helpers.

        It works in any thread. In the event loop's, no other task runs meanwhile.
        """
        op = self.read()
        self._runtime._engine.waiting.block(op._node.is_done, op._node.waiting_list, math.inf)
        return op._outcome()

    def _reading_into(self, out: Any, use: Use) -> Command:
        engine = self._runtime._engine
        if isinstance(out, np.ndarray) or not datasets.is_dataset(out):
            array = self._checked_out(out)
            return ReadInto("read", engine.host, use, array, packing.as_bytes(array))
        stand_in = np.broadcast_to(np.zeros((), out.dtype), out.shape)
        checks.matching_array("read: out", stand_in, self._shape, self._dtype)
        datasets.check_writable("read: out", out)
        if engine.buffers.is_dataset_lent(datasets.identity_of(out)):
            raise ValueError(_LENT)
        return Save(engine.host, use, out)

    def _checked_out(self, out: NDArray[Any]) -> NDArray[Any]:
        if isinstance(out, arrays.Array):
            raise TypeError("read: out is a pyopencl array. Use to_pyopencl(), or rt.borrow() it.")
        array = checks.matching_array("read: out", out, self._shape, self._dtype)
        if not isinstance(out, np.ndarray) or not array.flags.writeable:
            raise ValueError("read: out is read-only. Pass a writable array, or none.")
        if array.size and self._runtime._engine.buffers.is_lent(array):
            raise ValueError(_LENT)
        return array

    def evict(self) -> Op[None]:
        """Move the data to the host once enqueued work on it is done, and free its device memory.

        It comes back when a device needs it. Evicting a view may take other rows with it.
        """
        storage, runtime = self._storage, self._runtime
        runtime._engine.admission.check()
        if storage.released:
            self._refuse("evict")
        if storage.is_adopted:
            raise ValueError(
                "evict: the buffer was adopted, so its memory is not aiocl's to free. Copy it "
                "to another buffer, and release it."
            )
        uses = [(storage, self._lo, self._hi, READ)]
        command = Evict("evict", None, uses) if self.nbytes else Command("evict")
        return Op(runtime, runtime._planner.submit(command))

    def release(self) -> None:
        """Give the memory back once enqueued work is done, and refuse any further use.

        Dropping the last reference does the same. Views of the buffer are released with it,
        and so are buffers adopted from the same OpenCL buffer.
        """
        storage, engine = self._storage, self._runtime._engine
        if storage.released or engine.admission.closing:
            return
        # A finaliser runs wherever its object is dropped, even inside the engine.
        in_finaliser = engine.lock.is_held() or in_helper_thread()
        if not in_finaliser:
            engine.admission.check()
        if self.nbytes != storage.nbytes and not storage.is_adopted:
            raise ValueError("release: this is a view of some rows. Release the whole buffer.")
        if in_finaliser:
            engine.progress.post(functools.partial(engine.buffers.release, storage))
        else:
            engine.buffers.release(storage)

    def _refuse(self, what: str) -> NoReturn:
        refuse_buffer(what, "the buffer", self._storage)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        name = self._noun.lower()
        raise TypeError(
            f"The data is not on the host. Use `await {name}.read()` or `{name}.get()`."
        )

    def __bool__(self) -> NoReturn:
        name = self._noun.lower()
        raise TypeError(
            f"The data is not on the host, so it is neither true nor false. Test `await {name}"
            f".read()`, or else `{name} is not None`, `{name} is other` or `{name}.size`."
        )

    def __reduce__(self) -> NoReturn:
        checks.refuse_pickling(
            self, "Read it first, with `await buffer.read()`, and pass the array."
        )

    def __repr__(self) -> str:
        storage = self._storage
        if storage.released or self._runtime._lifecycle.closed:
            where = "released"
        elif places := self.locations:
            where = "on " + ", ".join(device.name for device in places)
        else:
            with self._runtime._engine.lock:
                written = self.nbytes and storage.is_written(self._lo, self._hi)
            where = "on the host, or spread over devices" if written else "unwritten"
        return f"<{self._noun} {self._shape} {self._dtype}, {where}>"
