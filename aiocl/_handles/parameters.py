"""What each kind of kernel parameter accepts. Prepared once per kernel, used at each call."""

from __future__ import annotations

import re
import struct
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from aiocl._driver import api, images
from aiocl._driver.compiler import Parameter
from aiocl._engine.commands import Bounded, LocalBytes
from aiocl._engine.node import Use
from aiocl._engine.staging import native
from aiocl._engine.unit import Unit
from aiocl._handles.access import Access, add_use, check_usable
from aiocl._handles.buffer import Buffer, Data, Image
from aiocl._plan.ranges import READ, READ_WRITE

_FORMATS = {
    "char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I",
    "long": "q", "ulong": "Q", "half": "e", "float": "f", "double": "d",
}  # fmt: skip
_BUILT_IN = re.compile(rf"({'|'.join(_FORMATS)})(2|3|4|8|16)?")


@dataclass(frozen=True, slots=True)
class Sampler:
    """A value for a `sampler_t` parameter, good on every device.

    Attributes:
        normalized_coords: Whether coordinates run from 0 to 1 instead of counting pixels.
        addressing: `"none"`, `"clamp_to_edge"`, `"clamp"`, `"repeat"` or `"mirrored_repeat"`.
        filter: `"nearest"` or `"linear"`.
    """

    normalized_coords: bool = False
    addressing: str = "clamp_to_edge"
    filter: str = "nearest"

    def __post_init__(self) -> None:
        for name, choices in (("addressing", images.ADDRESSING), ("filter", images.FILTERS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        if "repeat" in self.addressing and not self.normalized_coords:
            raise ValueError(f"addressing={self.addressing!r} needs normalized_coords=True.")


class Slot:
    """Turns one argument into a value for `Launch`, adding to the call's uses."""

    def __init__(self, kernel: str, position: int, parameter: Parameter) -> None:
        self.kernel = kernel
        self.label = f"argument {position} ({parameter.name})"
        self.parameter = parameter

    def convert(self, arg: Any, unit: Unit, uses: list[Use]) -> Any:
        """This base serves typedefs and structs, whose layout only the caller knows."""
        if isinstance(arg, np.generic | np.ndarray) and arg.size == 1 and not arg.dtype.hasobject:
            if (size := self.parameter.size) not in (None, arg.nbytes):
                remedy = f"Pass a NumPy scalar of {size} bytes, with any padding that C adds."
                self.complain(f"got the {arg.nbytes} bytes of {arg.dtype}", remedy)
            return np.asarray(arg).astype(native(arg.dtype)).tobytes()
        self.refuse(arg, "Pass a NumPy scalar of the same layout, such as numpy.float32(2).")

    def refuse(self, arg: object, remedy: str, kind: type[Exception] = TypeError) -> NoReturn:
        self.complain(f"got {type(arg).__name__}", remedy, kind)

    def complain(self, but: str, remedy: str, kind: type[Exception] = TypeError) -> NoReturn:
        raise kind(
            f'{self.kernel}: {self.label} is "{self.parameter}" but {but}. {remedy}'
        ) from None


class ScalarSlot(Slot):
    def __init__(self, kernel: str, position: int, parameter: Parameter, code: str) -> None:
        super().__init__(kernel, position, parameter)
        self.code = code
        # With "=", struct itself refuses overflow and a float for an integer.
        self.pack = struct.Struct("=" + code).pack

    def convert(self, arg: Any, unit: Unit, uses: list[Use]) -> bytes:
        if isinstance(arg, np.generic | np.ndarray) and arg.size == 1 and arg.dtype.kind in "biuf":
            arg = float(arg.item()) if arg.dtype.kind == "f" else arg.item()
        whole = self.code not in "efd"
        if not isinstance(arg, int if whole else int | float):
            self.refuse(arg, "Pass an int." if whole else "Pass a real number.")
        try:
            return self.pack(arg)
        except (struct.error, OverflowError):
            shown = arg if abs(arg) < 1e300 else "the number"  # str() refuses a huge int.
            fix = "signed" if arg < 0 and self.code.isupper() else "wider"
            self.complain(f"{shown} does not fit", f"Declare a {fix} type.", ValueError)


class VectorSlot(ScalarSlot):
    def __init__(self, kernel: str, position: int, parameter: Parameter, code: str, n: int) -> None:
        super().__init__(kernel, position, parameter, code)
        self.length = n

    def convert(self, arg: Any, unit: Unit, uses: list[Use]) -> bytes:
        if isinstance(arg, np.generic | np.ndarray):
            array = np.asarray(arg).ravel()
            arg = array[0].item() if array.size == 1 else array.tolist()
            if array.dtype.names and self.length == 3:
                arg = arg[:3]  # pyopencl's 3-vectors carry their padding as a field.
        if isinstance(arg, complex):
            arg = arg.real, arg.imag
        if not isinstance(arg, tuple | list | range):
            self.refuse(arg, f"Pass a sequence of {self.length} numbers.")
        if len(arg) != self.length:
            self.complain(f"got {len(arg)} numbers", f"Pass {self.length}.", ValueError)
        padded = [*arg, 0] if self.length == 3 else arg
        return b"".join([ScalarSlot.convert(self, number, unit, uses) for number in padded])


class LocalSlot(Slot):
    def convert(self, arg: Any, unit: Unit, uses: list[Use]) -> LocalBytes:
        if not isinstance(arg, api.LocalMemory):
            self.refuse(arg, "Pass aiocl.LocalMemory(nbytes).")
        # PoCL aborts the process instead of refusing.
        if not 0 < arg.size <= unit.local_memory:
            remedy = f"{unit.name} allows 1 to {unit.local_memory:,}."
            self.complain(f"got {arg.size:,} bytes", remedy, ValueError)
        return LocalBytes(arg.size)


class SamplerSlot(Slot):
    def convert(self, arg: Any, unit: Unit, uses: list[Use]) -> images.SamplerSpec:
        if isinstance(arg, api.Sampler):
            return images.describe_sampler(arg)
        if not isinstance(arg, Sampler):
            self.refuse(arg, "Pass an aiocl.Sampler.")
        return bool(arg.normalized_coords), arg.addressing, arg.filter


class DataSlot(Slot):
    def __init__(self, kernel: str, position: int, parameter: Parameter, mode: int | None) -> None:
        super().__init__(kernel, position, parameter)
        # A write_only image counts as read too: the kernel may leave pixels as they were.
        self.mode = mode or (READ if parameter.read_only else READ_WRITE)
        self.guessed = mode is None and not parameter.read_only

    def convert(self, arg: Any, unit: Unit, uses: list[Use]) -> int | None:
        mode = self.mode
        if isinstance(arg, Access):
            arg, mode = arg._data, arg._mode
        if not self.check(arg):
            return None
        check_usable(self.kernel, self.label, arg, unit)
        index = add_use(self.kernel, uses, arg, mode)
        # All of a constant argument's memory counts against a small limit.
        return index if index is None or self.parameter.space != "constant" else Bounded(index)

    def check(self, arg: Any) -> bool:
        """Refuse what is plainly wrong. Returns False for a null pointer."""
        raise NotImplementedError


class PointerSlot(DataSlot):
    def __init__(self, kernel: str, position: int, parameter: Parameter, mode: int | None) -> None:
        super().__init__(kernel, position, parameter, mode)
        match = _BUILT_IN.fullmatch(parameter.type[:-1])
        anything = match is None or match[1] in ("char", "uchar")
        self.element = None if match is None or anything else np.dtype("=" + _FORMATS[match[1]])
        self.accepted: object = object()  # The last dtype that passed.

    def check(self, arg: Any) -> bool:
        if type(arg) is not Buffer:
            if arg is None:
                return False
            if isinstance(arg, Image):
                self.refuse(arg, "Copy the image to a Buffer with device.copy().")
            self.refuse(arg, "Pass a Buffer, made with rt.array() or rt.empty().")
        if arg._dtype is not self.accepted:
            if self.element is not None and not _fits(arg._dtype, self.element):
                remedy = f'Make it with dtype="{self.element}", or reinterpret it with .view().'
                self.complain(f"the buffer holds {arg._dtype}", remedy)
            self.accepted = arg._dtype
        return True


class ImageSlot(DataSlot):
    def check(self, arg: Any) -> bool:
        spec = arg._storage.image if isinstance(arg, Data) else None
        if spec is None:
            self.refuse(arg, "Pass an Image, made with rt.image() or rt.empty_image().")
        if self.parameter.type != f"image{len(spec.region)}d_t":
            self.complain(
                f"the image is {len(spec.region)}-D",
                "aiocl has 2-D and 3-D images. Check the shape and the channels.",
            )
        return True


def _fits(dtype: np.dtype[Any], element: np.dtype[Any]) -> bool:
    if dtype.names is not None:  # pyopencl's vector types, and records of one type.
        return any(_fits(dtype[name].base, element) for name in dtype.names)
    if dtype.kind == "c":
        return element.kind == "f" and dtype.itemsize == 2 * element.itemsize
    if dtype.kind == "V":
        return True
    if element.itemsize == 2 and dtype.itemsize == 2 and element.kind == "f":
        return dtype.kind in "fu"  # Halves are often kept as uint16.
    return dtype.itemsize == element.itemsize and (dtype.kind == "f") == (element.kind == "f")


def takes_data(parameter: Parameter) -> bool:
    if parameter.type.endswith("*"):
        return parameter.space != "local"
    return parameter.image or parameter.space in ("global", "constant")


def slot_for(kernel: str, position: int, parameter: Parameter, mode: int | None) -> Slot:
    where = kernel, position, parameter
    if parameter.space == "local":
        return LocalSlot(*where)
    if parameter.type == "sampler_t":
        return SamplerSlot(*where)
    if takes_data(parameter):
        return (ImageSlot if parameter.image else PointerSlot)(*where, mode)
    if match := _BUILT_IN.fullmatch(parameter.type):
        code = _FORMATS[match[1]]
        return VectorSlot(*where, code, int(match[2])) if match[2] else ScalarSlot(*where, code)
    return Slot(*where)
