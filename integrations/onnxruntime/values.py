"""`OrtValue`: a value that stays where it is between runs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...runtime import dlpack
from ...runtime.signature import DTYPE_NAMES, STRING, numpy_dtype
from . import memory
from .description import element_name
from .devices import OrtMemoryInfo, names_the_gpu
from .errors import BadType, Misuse
from .gpu import GpuTensor
from .memory import Tensor


class OrtValue:
    """A tensor on the host or the GPU; or, from a run, any output. `type` is that of one which is no tensor."""

    def __init__(self, content: Any, type: str = "") -> None:
        self._gpu_output = content if isinstance(content, dlpack.GpuArray) else None
        self._content = content if self._gpu_output is None else memory.borrow(content)
        self._type = type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU, it shares the memory of a dense array."""
        if not isinstance(numpy_obj, np.ndarray):
            raise Misuse(f"an OrtValue is made from a NumPy array, not a {type(numpy_obj).__name__}")
        array = np.require(numpy_obj, dtype_of(numpy_obj.dtype), ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
        return cls(array)._on(names_the_gpu(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """The same bits, as a type that NumPy lacks."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), dtype_of(onnx_element_type)
        if dtype.itemsize != array.itemsize:
            raise Misuse(f"the bits of {dtype} need an array of uint{8 * dtype.itemsize}, not of {array.dtype}")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        if memory_info is not None:
            device_type, device_id = memory_info.name.replace("CudaPinned", "Cpu"), memory_info.device_id
        allocate = GpuTensor.empty if names_the_gpu(device_type, device_id) else np.zeros
        return cls(allocate(shape_of(shape), dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(memory.borrow(data))

    def has_value(self) -> bool:
        return self._content is not None

    def is_tensor(self) -> bool:
        return isinstance(self._content, Tensor)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return self.has_value() and "seq(tensor" in self._type

    def device_name(self) -> str:
        return "cuda" if isinstance(self._content, GpuTensor) else "cpu"

    def data_type(self) -> str:
        return f"tensor({element_name(self.element_type())})" if self.is_tensor() else self._type

    def element_type(self) -> int:
        return memory.CODES.get(self._tensor.dtype.name, STRING)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def data_ptr(self) -> int:
        return memory.address_of(self._tensor)

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def numpy(self) -> np.ndarray:
        """The memory itself on the CPU, and a copy from the GPU."""
        tensor = self._tensor
        return tensor.download() if isinstance(tensor, GpuTensor) else tensor.view()

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        """Copies as many elements of the same type into this value's memory."""
        if not isinstance(data, np.ndarray | OrtValue):
            raise BadType(f"update_inplace takes a NumPy array or an OrtValue, not a {type(data).__name__}")
        own, new = self._tensor, data._tensor if isinstance(data, OrtValue) else data
        if (new.dtype, math.prod(new.shape)) != (own.dtype, math.prod(own.shape)):
            raise Misuse(f"cannot copy {new.dtype}{list(new.shape)} into a value of {own.dtype}{list(own.shape)}")
        if isinstance(own, GpuTensor):
            own.fill(new)
        elif not own.flags.writeable:
            raise Misuse("this value shares a read-only array; make it from a copy")
        else:
            own[...] = np.asarray(data).reshape(own.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, *, stream: int | None = None) -> object:
        """Runs and copies have finished when they return, so the tensor is ready on any `stream`."""
        if self._gpu_output is not None:  # It has to know on which streams it is read.
            return self._gpu_output.__dlpack__(stream=stream)
        return memory.lend(self._tensor)

    def __dlpack_device__(self) -> tuple[int, int]:
        return memory.GPU if isinstance(self._content, GpuTensor) else memory.HOST

    @property
    def _tensor(self) -> Tensor:
        if not isinstance(self._content, Tensor):
            raise Misuse(f"this OrtValue holds {self._type if self.has_value() else 'nothing'}, not a tensor")
        return self._content

    def _on(self, gpu: bool) -> OrtValue:
        """Itself, or a copy on the other device. Only tensors of numbers go to the GPU."""
        if isinstance(self._content, GpuTensor):
            return self if gpu else OrtValue(self.numpy())
        if not (gpu and self.is_tensor()) or self._content.dtype == object:
            return self
        uploaded = GpuTensor.empty(self._content.shape, self._content.dtype)
        uploaded.fill(self._content)
        return OrtValue(uploaded)

    def _as_feed(self, gpu: bool) -> Any:
        """For a model on the `gpu` or not. Such a model takes a tensor there through DLPack."""
        return self if gpu and isinstance(self._content, GpuTensor) else self._on(False)._content


def dtype_of(element_type: Any) -> np.dtype[Any]:
    """From a NumPy type or ONNX's number for one. ONNX Runtime packs those under a byte, and Tensorkiln does not."""
    try:
        is_code = isinstance(element_type, numbers.Integral)
        name = DTYPE_NAMES[int(element_type)] if is_code else np.dtype(element_type).name
    except (KeyError, TypeError):
        name = ""
    if name not in dlpack.TYPES:
        raise Misuse(f"an OrtValue cannot be made of {element_type}; feed strings and types under a byte as arrays")
    return numpy_dtype(memory.CODES[name])


def shape_of(shape: Any) -> tuple[int, ...]:
    if not np.iterable(shape) or not all(isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape):
        raise Misuse(f"a shape must be a list of sizes, with no open dims, not {shape!r}")
    return tuple(map(int, shape))


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise Misuse(f"cannot copy {len(src)} values into {len(dst)}")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)
