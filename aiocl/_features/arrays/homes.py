"""Where an array expression runs: on its job's device, or else where its data is."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from aiocl._api.data import Data
from aiocl._commands.device_state import DeviceState
from aiocl._core.node import READ
from aiocl._driver.quirks import has_doubles
from aiocl._errors import DeviceLostError
from aiocl._features.jobs.running import current_slot
from aiocl._features.placing.costs import holders_of

if TYPE_CHECKING:
    from aiocl._api.runtime import Runtime


class Homes:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._engine = runtime._engine
        self._devices = self._engine.devices
        self._with_doubles = [each for each in self._devices if has_doubles(each.hardware)]
        # Set if there is nothing to choose.
        self.only = self._devices[0] if len(self._devices) == len(self._with_doubles) == 1 else None

    def choose(self, what: str, operands: Sequence[Data], needs_doubles: bool) -> DeviceState:
        able = self._with_doubles if needs_doubles else self._devices
        if len(able) == 1:
            return able[0]
        if not able:
            names = ", ".join(dict.fromkeys(device.name for device in self._devices))
            raise TypeError(
                f"{what} needs float64, which {names} lacks. Convert with .astype('float32') "
                "first, or pass dtype='float32'."
            )
        if (slot := current_slot.get()) is not None:
            device: DeviceState | None = slot.load.device._state  # type: ignore[attr-defined]
            if device in able:
                return device
        if device := self.of_data(operands, able) or next((d for d in able if not d.lost), None):
            return device
        raise DeviceLostError(f"{what}: every device that it could run on has been lost.")

    def of_data(
        self, operands: Sequence[Data], able: Sequence[DeviceState] = ()
    ) -> DeviceState | None:
        """The one that has most of it, if any has some."""
        able, recorders = able or self._devices, self._runtime._recorders
        tape = recorders.callers() if recorders.tapes else None
        if tape is None:
            for device in able:
                for data in operands:
                    segment = data._storage.whole
                    if segment is None or device not in segment.replicas:
                        break
                else:
                    if not device.lost:
                        return device
        held: Counter[object] = Counter()
        with self._engine.lock:
            for data in operands:
                if tape is not None and data._storage in tape.writers:  # No map shows that yet.
                    held[tape.writers[data._storage]] += data._hi - data._lo
                elif data._lo < data._hi:
                    for places, nbytes, _ in holders_of(
                        [(data._storage, data._lo, data._hi, READ)]
                    ):
                        held.update(dict.fromkeys(places, nbytes))
        holders = [device for device in able if held[device] and not device.lost]
        return max(holders, key=held.__getitem__, default=None)
