"""What a Buffer and its views share: the coherence map, and memory on each device."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from aiocl._engine.node import GIVEN, Node
from aiocl._engine.scope import current_scope
from aiocl._plan.coherence import Coherence

if TYPE_CHECKING:
    from aiocl._driver.blocks import Block, Bytes
    from aiocl._driver.images import ImageSpec
    from aiocl._engine.core import Engine
    from aiocl._engine.unit import Unit


class HostSource:
    """A replica on the host, which is never written: a snapshot, a lent array, or zeros.

    Only the coherence map and pending copies refer to it, so it is freed once overwritten.
    """

    __slots__ = ("__weakref__", "bytes", "lent", "storage")

    lost = False
    name = "host"

    def __init__(self, data: Bytes | None, lent: bool = False) -> None:
        self.bytes = data  # None stands for zeros.
        self.lent = lent
        self.storage: weakref.ref[Storage] | None = None  # Set if lent.

    def is_current(self) -> bool:
        """Whether a later Op could still read it."""
        storage = self.storage() if self.storage else None
        return storage is not None and any(self in s.replicas for s in storage.segments)


ZEROS = HostSource(None)


class Storage(Coherence["Unit | HostSource", Node]):
    __slots__ = (
        "__weakref__",
        "blocks",
        "bounces",
        "engine",
        "image",
        "moved",
        "release",
        "released",
        "scope",
    )

    def __init__(
        self, engine: Engine, nbytes: int, source: HostSource | None = None, step: Node = GIVEN
    ) -> None:
        self.blocks: dict[Unit, Block] = {}
        self.engine = engine
        super().__init__(nbytes, {} if source is None else {source: step})
        self.scope = current_scope.get()
        self.image: ImageSpec | None = None
        self.released = False
        self.release: Node | None = None  # Frees the memory, after every pending use.
        self.moved = False  # Between devices, since a launch last looked.
        self.bounces = 0

    def __del__(self) -> None:
        """Any thread. No handle or pending node is left, so only leave a note."""
        if self.blocks:
            self.engine.note_dropped(id(self), self.nbytes, self.image, self.blocks)
