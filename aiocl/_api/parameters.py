"""What each kind of kernel parameter accepts. Prepared once per kernel, used at each call."""

from __future__ import annotations

import ctypes
import functools
import numbers
import struct
from typing import Any, NoReturn

import numpy as np

from aiocl._api import checks
from aiocl._api.access import check_usable
from aiocl._api.buffer import Buffer, Image, NeedsPacking, Strided
from aiocl._api.data import Data
from aiocl._api.sampler import Sampler
from aiocl._build.signatures import BUILT_IN, COMPLEX, FORMATS, Parameter
from aiocl._commands.device_state import DeviceState
from aiocl._commands.entry import LocalBytes, SamplerValue
from aiocl._core.node import READ, READ_WRITE
from aiocl._driver import api, images
from aiocl._driver.packing import native

# Types of which `struct` accepts only what a parameter should, so that it can do the checking.
NUMBERS = frozenset({int, float, np.float32, np.float64, np.int32, np.int64, np.uint32, np.uint64})
_REFUSALS = struct.error, OverflowError, TypeError
_DTYPES = {name: np.dtype("=" + code).name for name, code in FORMATS.items()}
_C_DATA = ctypes.Structure, ctypes.Union, ctypes.Array, ctypes._SimpleCData


class Target:
    """A kernel's name, the device that it is prepared for, and the planner of that device."""

    def __init__(self, kernel: str, device: DeviceState, owner: object) -> None:
        self.kernel = kernel
        self.device = device
        self.owner = owner


class Converter:
    """Turns one argument into a value for `Launch`."""

    def __init__(self, target: Target, position: int, parameter: Parameter) -> None:
        self.kernel = target.kernel
        self.device = target.device
        self.owner = target.owner
        self.position = position
        self.label = f"argument {position + 1} ({parameter.name})"
        self.parameter = parameter

    def convert(self, arg: Any) -> Any:
        """This base serves structs, of which only the size is known."""
        size = self.parameter.size
        if isinstance(arg, (*_C_DATA, bytes, bytearray)):
            data, what = bytes(arg), type(arg).__name__
        elif (
            isinstance(arg, np.generic | np.ndarray)
            and (arg.size == 1 or size is not None)
            and not arg.dtype.hasobject
        ):
            checks.refuse_masked(f"{self.kernel}: {self.label}", arg)
            data, what = np.asarray(arg).astype(native(arg.dtype)).tobytes(), str(arg.dtype)
        else:
            self.refuse(arg, "Pass a NumPy scalar or a ctypes.Structure of the same layout.")
        if size not in (None, len(data)):
            remedy = f"Pass a value of {size} bytes, with any padding that C adds."
            self.complain(f"got the {len(data)} bytes of {what}", remedy)
        return data

    def refuse(self, arg: object, remedy: str, kind: type[Exception] = TypeError) -> NoReturn:
        self.complain(f"got {type(arg).__name__}", remedy, kind)

    def complain(self, but: str, remedy: str, kind: type[Exception] = TypeError) -> NoReturn:
        parameter = self.parameter
        meaning = f" ({parameter.element} is {parameter.plain})" if parameter.plain else ""
        message = f'{self.kernel}: {self.label} is "{parameter}"{meaning} but {but}. {remedy}'
        raise kind(message) from None


class ScalarConverter(Converter):
    def __init__(self, target: Target, position: int, parameter: Parameter, code: str) -> None:
        super().__init__(target, position, parameter)
        self.code = code
        # With "=", struct itself refuses overflow and a float for an integer.
        self.pack = struct.Struct("=" + code).pack

    def convert(self, arg: Any) -> bytes:
        if type(arg) in NUMBERS:
            try:
                return self.pack(arg)
            except _REFUSALS:
                pass  # The code below explains it.
        if isinstance(arg, ctypes._SimpleCData):
            arg = arg.value
        if isinstance(arg, np.generic | np.ndarray) and arg.size == 1 and arg.dtype.kind in "biuf":
            checks.refuse_masked(f"{self.kernel}: {self.label}", arg)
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


class VectorConverter(ScalarConverter):
    def __init__(
        self, target: Target, position: int, parameter: Parameter, code: str, n: int
    ) -> None:
        super().__init__(target, position, parameter, code)
        self.length = n
        padding = f"{struct.calcsize('=' + code)}x" if n == 3 else ""
        self._pack_all = struct.Struct(f"={n}{code}{padding}").pack

    def convert(self, arg: Any) -> bytes:
        if type(arg) is np.void and arg.dtype.names:  # One of pyopencl's vectors.
            arg = arg.item()[: 3 if self.length == 3 else None]
        if type(arg) is tuple and NUMBERS.issuperset(map(type, arg)):
            try:
                return self._pack_all(*arg)
            except _REFUSALS:
                pass  # The code below explains it.
        if isinstance(arg, np.generic | np.ndarray | ctypes.Array):
            checks.refuse_masked(f"{self.kernel}: {self.label}", arg)
            array = np.asarray(arg).ravel()
            arg = array[0].item() if array.size == 1 else array.tolist()
            if array.dtype.names and self.length == 3:
                arg = arg[:3]  # pyopencl's 3-vectors carry their padding as a field.
        if isinstance(arg, numbers.Real | ctypes._SimpleCData):
            arg = (arg, 0) if self.parameter.type in COMPLEX else arg
        elif isinstance(arg, complex | np.complexfloating):
            arg = arg.real, arg.imag
        if not isinstance(arg, tuple | list | range):
            self.refuse(arg, f"Pass a sequence of {self.length} numbers.")
        if len(arg) != self.length:
            self.complain(f"got {len(arg)} numbers", f"Pass {self.length}.", ValueError)
        padded = [*arg, 0] if self.length == 3 else arg
        return b"".join([ScalarConverter.convert(self, number) for number in padded])


class LocalConverter(Converter):
    def __init__(self, target: Target, position: int, parameter: Parameter) -> None:
        super().__init__(target, position, parameter)
        self._last = LocalBytes(-1)  # A kernel does not set the same object twice.

    def convert(self, arg: Any) -> LocalBytes:
        if not isinstance(arg, api.LocalMemory):
            self.refuse(arg, "Pass aiocl.LocalMemory(nbytes).")
        last = self._last
        if arg.size != last.size:
            if not 0 < arg.size <= self.device.local_memory:
                remedy = f"{self.device.name} allows 1 to {self.device.local_memory:,}."
                self.complain(f"got {arg.size:,} bytes", remedy, ValueError)
            last = self._last = LocalBytes(arg.size)
        return last


_sampler_value = functools.cache(SamplerValue)


class SamplerConverter(Converter):
    def convert(self, arg: Any) -> SamplerValue:
        if isinstance(arg, api.Sampler):
            return _sampler_value(images.describe_sampler(arg))
        if not isinstance(arg, Sampler):
            self.refuse(arg, "Pass an aiocl.Sampler.")
        return _sampler_value((bool(arg.normalized_coords), arg.addressing, arg.filter))


class DataConverter(Converter):
    def __init__(
        self, target: Target, position: int, parameter: Parameter, mode: int | None
    ) -> None:
        super().__init__(target, position, parameter)
        # A write_only image counts as read too: the kernel may leave pixels as they were.
        self.mode = mode or (READ if parameter.read_only else READ_WRITE)
        self.guessed = mode is None and not parameter.read_only
        self.bounded = parameter.space == "constant"

    def check(self, arg: Any) -> None:
        self._check_kind(arg)
        if type(arg) is not Buffer or arg._storage.owner is not self.owner:
            check_usable(self.kernel, self.label, arg, self.device, self.owner)

    def takes_storage(self, data: Data) -> bool:
        """Whether the whole buffer can stand for this data."""
        if data._lo or data._storage.image is not None:
            return False
        return not self.bounded or data._hi == data._storage.nbytes

    def _check_kind(self, arg: Any) -> None:
        raise NotImplementedError


class PointerConverter(DataConverter):
    def __init__(
        self, target: Target, position: int, parameter: Parameter, mode: int | None
    ) -> None:
        super().__init__(target, position, parameter, mode)
        match = BUILT_IN.fullmatch(parameter.plain or parameter.element)
        self.element = match and np.dtype(_DTYPES[match[1]])
        self.threes = match is not None and match[2] == "3"

    def _check_kind(self, arg: Any) -> None:
        if type(arg) is Buffer and arg._dtype is self.element and not self.threes:
            return
        if isinstance(arg, Image):
            self.refuse(arg, "Copy the image to a Buffer with device.copy().")
        if type(arg) is Strided:
            raise NeedsPacking
        if type(arg) is not Buffer:
            self.refuse(arg, checks.way_to_a_buffer(arg))
        if self.element is None:
            self._check_records(arg._dtype)
        else:
            self._check_numbers(arg, self.element)

    def _check_records(self, dtype: np.dtype[Any]) -> None:
        """A buffer of plain numbers may be raw memory for any struct."""
        size = self.parameter.size
        if size and (dtype.itemsize > size or (dtype.names and dtype.itemsize < size)):
            but = f"the buffer's elements have {dtype.itemsize} bytes, and the struct has {size}"
            remedy = "Make the dtype with align=True, or pass the bytes with .view('uint8')."
            self.complain(but, remedy)

    def _check_numbers(self, buffer: Buffer, element: np.dtype[Any]) -> None:
        dtype = buffer._dtype
        if element.itemsize == 1:  # Bytes stand for anything.
            if dtype.kind == "U":
                remedy = "Use numpy.frombuffer(text.encode(), 'uint8')."
                self.complain("the buffer holds str, at 4 bytes for each character", remedy)
        elif not _fits(dtype, element):
            but = f"the buffer holds {dtype}"
            meant = COMPLEX.get(self.parameter.element, element)
            remedy = f'Make it with dtype="{meant}", or reinterpret it with .view().'
            self.complain(but, remedy)
        row = dtype.itemsize * (buffer._shape[-1] if buffer._shape and not dtype.names else 1)
        if self.threes and (row == 3 * element.itemsize or buffer.nbytes % (4 * element.itemsize)):
            remedy = "Pad each row to four, or take a pointer to scalars and use vload3."
            self.complain("the buffer is in threes, and a 3-vector spans four", remedy)


class ImageConverter(DataConverter):
    def _check_kind(self, arg: Any) -> None:
        spec = arg._storage.image if isinstance(arg, Data) else None
        if spec is None:
            self.refuse(arg, "Pass an Image, made with rt.image() or rt.empty_image().")
        if self.parameter.type != f"image{len(spec.region)}d_t":
            self.complain(
                f"the image is {len(spec.region)}-D",
                "aiocl has 2-D and 3-D images. Check the shape and the channels.",
            )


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


def converter_for(
    target: Target, position: int, parameter: Parameter, mode: int | None
) -> Converter:
    where = target, position, parameter
    if parameter.space == "local":
        return LocalConverter(*where)
    if parameter.type == "sampler_t":
        return SamplerConverter(*where)
    if parameter.takes_data:
        return (ImageConverter if parameter.image else PointerConverter)(*where, mode)
    if (match := BUILT_IN.fullmatch(parameter.plain or parameter.type)) is None:
        return Converter(*where)
    code = FORMATS[match[1]]
    return (
        VectorConverter(*where, code, int(match[2])) if match[2] else ScalarConverter(*where, code)
    )
