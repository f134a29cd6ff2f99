"""What a Buffer and its views share: the coherence map, and memory on each device."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar, TypeAlias

from aiocl._core.coherence import Coherence
from aiocl._core.node import GIVEN, Node
from aiocl._core.scopes import current_scope
from aiocl._driver.blocks import Block, Bytes
from aiocl._driver.images import ImageSpec
from aiocl._driver.packing import Unpacked

OnHost: TypeAlias = Bytes | Unpacked | None  # None stands for zeros.


class HostSource:
    """A replica on the host, which no command writes: a snapshot, a lent array, or zeros.

    Only the coherence map and pending copies refer to it, so it is freed once overwritten.
    """

    __slots__ = ("__weakref__", "bytes", "lent_to", "may_be_taken")

    lost: ClassVar[bool] = False
    is_host: ClassVar[bool] = True

    def __init__(self, data: OnHost, may_be_taken: bool | None = None) -> None:
        self.bytes = data
        # A CPU device may make this memory its own. False once one has, and None if none can.
        self.may_be_taken = may_be_taken
        self.lent_to: weakref.ref[Storage] | None = None  # Set if the array is the user's.

    def is_current(self) -> bool:
        """Whether a later Op could still read a lent array."""
        storage = self.lent_to() if self.lent_to else None
        return storage is not None and any(self in s.replicas for s in storage.segments)

    def borrowers_work(self) -> list[Node]:
        """Nodes that together come after every pending use of the buffer that it is lent to."""
        if (storage := self.lent_to() if self.lent_to else None) is None:
            return []
        return [storage.release] if storage.release else list(storage.unfinished())


ZEROS = HostSource(None)


class Storage(Coherence):
    __slots__ = ("blocks", "image", "owner", "paged", "scope")

    release: Node | None = None  # Frees the memory, after every pending use.
    moved = False  # Between devices, since a launch last looked.
    moves = 0  # How often a launch has found that.
    is_adopted = False  # One of its blocks is somebody else's memory.

    def __init__(
        self, owner: object, nbytes: int, source: HostSource | None = None, node: Node = GIVEN
    ) -> None:
        Coherence.__init__(self, nbytes, {} if source is None else {source: node})
        self.owner = owner  # The planner that it belongs to, or None once it is released.
        self.blocks: dict[Any, Block] = {}  # By DeviceMemory, which alone writes this.
        self.paged = False  # The pager has its blocks, and must admit each command that uses it.
        self.scope = current_scope.get()
        self.image: ImageSpec | None = None

    @property
    def released(self) -> bool:
        return self.owner is None
