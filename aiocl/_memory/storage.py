"""What a Buffer and its views share: the coherence map, and memory on each device."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar, TypeAlias

from aiocl._core.coherence import Coherence
from aiocl._core.node import GIVEN, Node
from aiocl._core.scopes import current_scope
from aiocl._driver.blocks import Block, Bytes
from aiocl._driver.images import ImageSpec
from aiocl._driver.layout import Unpacked
from aiocl._native import mypyc_attr

OnHost: TypeAlias = Bytes | Unpacked | None  # None stands for zeros.


@mypyc_attr(weakrefs=True)
class HostSource:
    """A replica on the host, which no command writes: a snapshot, a lent array, or zeros.

    Only the coherence map and pending copies refer to it, so it is freed once overwritten.
    """

    __slots__ = ("__weakref__", "bytes", "lent_to", "may_be_taken")

    lost: ClassVar[bool] = False

    def __init__(self, data: OnHost, may_be_taken: bool = False) -> None:
        self.bytes = data
        self.may_be_taken = may_be_taken  # A CPU device may make this memory its own.
        self.lent_to: weakref.ref[Storage] | None = None  # Set if the array is the user's.

    def is_current(self) -> bool:
        """Whether a later Op could still read a lent array."""
        storage = self.lent_to() if self.lent_to else None
        return storage is not None and any(self in s.replicas for s in storage.segments)


ZEROS = HostSource(None)


class Storage(Coherence):
    __slots__ = (
        "blocks",
        "bounces",
        "image",
        "moved",
        "owner",
        "release",
        "scope",
        "seen_in",
        "sharing",
    )

    def __init__(
        self, owner: object, nbytes: int, source: HostSource | None = None, node: Node = GIVEN
    ) -> None:
        Coherence.__init__(self, nbytes, {} if source is None else {source: node})
        self.owner = owner  # The planner that it belongs to, or None once it is released.
        self.blocks: dict[Any, Block] = {}  # By DeviceMemory, which alone writes this.
        self.scope = current_scope.get()
        self.image: ImageSpec | None = None
        self.release: Node | None = None  # Frees the memory, after every pending use.
        self.moved = False  # Between devices, since a launch last looked.
        self.bounces = 0
        self.seen_in = 0  # The number of the last launch that had it as an argument.
        self.sharing: Any = None  # How the last split launch shared its rows among devices.

    @property
    def released(self) -> bool:
        return self.owner is None
