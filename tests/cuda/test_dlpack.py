"""Arrays that stay on the GPU. A run's outputs are DLPack producers, so they also serve as its inputs here."""

import ctypes
import gc

import numpy as np
import pytest
import tensorkiln
from stand_in.models import TARGET
from support import Graph, assert_close, normal

CUDA = 2
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


def on_driver(driver, name, *arguments):
    library = driver.library
    library.cuCtxPushCurrent_v2(ctypes.c_void_p(1))
    assert getattr(library, name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)) == 0
    library.cuCtxPopCurrent_v2(None)


class Uploaded:
    """Another library's array. NumPy writes its capsule, which is then pointed at the GPU."""

    def __init__(self, driver, array, offset=0, device=0):
        self._array, self._offset, self._device, self._address = array, offset, device, ctypes.c_uint64()
        dense = np.ascontiguousarray(array)
        on_driver(driver, "cuMemAlloc_v2", ctypes.byref(self._address), dense.nbytes + offset + 1)
        on_driver(driver, "cuMemcpyHtoDAsync_v2", self._address.value + offset, dense.ctypes.data, dense.nbytes, 0)

    def __dlpack_device__(self):
        return CUDA, self._device

    def __dlpack__(self, stream):
        self.stream, capsule = stream, self._array.__dlpack__()
        tensor = Tensor.from_address(_pointer_of(capsule, b"dltensor"))
        tensor.data, tensor.device, tensor.byte_offset = self._address.value, (CUDA, self._device), self._offset
        return capsule


def downloaded(driver, array):
    """NumPy reads the capsule, once that has been pointed at a copy on the host."""
    capsule, copy = array.__dlpack__(stream=5, max_version=(1, 0)), np.empty(array.shape, array.dtype)
    tensor = Tensor.from_address(_pointer_of(capsule, b"dltensor"))
    assert tuple(tensor.device) == array.__dlpack_device__() == (CUDA, 0)
    on_driver(driver, "cuMemcpyDtoHAsync_v2", copy.ctypes.data, tensor.data, copy.nbytes, 0)
    tensor.data, tensor.device = copy.ctypes.data, (1, 0)
    return np.from_dlpack(type("Lender", (), {"__dlpack__": lambda *_, **__: capsule})()).copy()


def difference(target=TARGET):
    g = Graph()
    compiled = tensorkiln.compile(g.model(g.Sub(g.input("x", ["m", 3]), g.input("y", [3]))), target=target)
    return lambda x, y=(1, 2, 3): next(iter(compiled.run({"x": x, "y": y}).values()))


@pytest.mark.parametrize("offset", [0, 4])
def test_arrays_pass_through_without_touching_the_host(driver, offset):
    subtract, x, y = difference(), Uploaded(driver, normal(5, 3), offset), Uploaded(driver, normal(3))
    counts = driver.counts
    before = counts.uploaded, counts.downloaded, counts.awaited_producers + 4
    result = subtract(subtract(x, y), y)
    assert (counts.uploaded, counts.downloaded, counts.awaited_producers) == before and x.stream == 1
    assert_close(downloaded(driver, result), normal(5, 3) - normal(3) - normal(3))
    with pytest.raises(TypeError, match="on the GPU"):
        np.asarray(result)


def test_an_output_lives_as_long_as_its_last_holder(driver):
    subtract, x = difference(), Uploaded(driver, normal(5, 3))
    first, _ = subtract(x), subtract(x, (0, 0, 0))
    del subtract, _
    gc.collect()
    assert_close(downloaded(driver, first), normal(5, 3) - np.float32([1, 2, 3]))
    held, capsule = driver.counts.bytes, first.__dlpack__()
    del first
    assert driver.counts.bytes == held
    del capsule
    assert driver.counts.bytes == held - 5 * 3 * 4


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (normal(3, 5).T, {}, "not dense and row-major.*make it contiguous"),
        (normal(5, 3, dtype=np.float64), {}, "a GPU array of float64.*convert it to float32"),
        (normal(5, 3), {"device": 1}, "on device 1"),
        (normal(5, 4), {}, "extent of 4 on axis 1"),
    ],
)
def test_what_does_not_fit_is_refused(driver, array, options, message):
    with pytest.raises(tensorkiln.Error, match=f"input 'x'.*{message}"):
        difference()(Uploaded(driver, array, **options))


def test_a_cpu_model_refuses_them(driver):
    with pytest.raises(tensorkiln.Error, match="input 'x' is not in the host's memory"):
        difference("host")(Uploaded(driver, normal(5, 3)))
