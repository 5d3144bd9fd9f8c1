"""Arrays that stay on the GPU. A run's outputs are DLPack producers, so they also serve as its inputs here."""

import ctypes
import gc

import numpy as np
import pytest
import tensorkiln
from stand_in.models import TARGET, counting
from support import Graph, assert_close, normal
from tensorkiln.onnxruntime import OrtValue

CUDA, DEFAULT_STREAM = 2, 1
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


def on_driver(library, name, *arguments):
    context = ctypes.c_void_p()
    assert library.cuInit(0) == library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    library.cuCtxPushCurrent_v2(context)
    assert getattr(library, name)(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)) == 0
    library.cuCtxPopCurrent_v2(ctypes.byref(context))


def new_stream(library):
    non_blocking = 1
    on_driver(library, "cuStreamCreate", ctypes.byref(stream := ctypes.c_uint64()), non_blocking)
    return stream.value


class Uploaded:
    """Another library's array, made on a stream of its own. Its capsule is NumPy's, pointed at the GPU."""

    def __init__(self, library, array, offset=0, device=0):
        self._library, self._array, self._offset, self._device = library, array, offset, device
        self._address, self._ready = ctypes.c_uint64(), ctypes.c_uint64()
        dense, stream = np.ascontiguousarray(array), new_stream(library)
        on_driver(library, "cuMemAlloc_v2", ctypes.byref(self._address), dense.nbytes + offset + 1)
        on_driver(
            library, "cuMemcpyHtoDAsync_v2", self._address.value + offset, dense.ctypes.data, dense.nbytes, stream
        )
        on_driver(library, "cuEventCreate", ctypes.byref(self._ready), 0)
        on_driver(library, "cuEventRecord", self._ready, stream)
        on_driver(library, "cuStreamDestroy_v2", stream)

    def __dlpack_device__(self):
        return CUDA, self._device

    def __dlpack__(self, stream=None):
        """Like PyTorch, it orders nothing for a consumer that names no stream."""
        if stream is not None:
            on_driver(self._library, "cuStreamWaitEvent", stream, self._ready, 0)
        capsule = self._array.__dlpack__()
        tensor = Tensor.from_address(_pointer_of(capsule, b"dltensor"))
        tensor.data, tensor.device, tensor.byte_offset = self._address.value, (CUDA, self._device), self._offset
        return capsule


def start_download(library, array, stream):
    """As a consumer that lets go as soon as it has queued its work."""
    capsule, copy = array.__dlpack__(stream=stream, max_version=(1, 0)), np.empty(array.shape, array.dtype)
    tensor = Tensor.from_address(_pointer_of(capsule, b"dltensor"))
    assert tuple(tensor.device) == array.__dlpack_device__() == (CUDA, 0)
    assert [*(ctypes.c_int64 * tensor.ndim).from_address(tensor.shape)] == [*array.shape]
    on_driver(library, "cuMemcpyDtoHAsync_v2", copy.ctypes.data, tensor.data, copy.nbytes, stream)
    return copy


def downloaded(library, array):
    copy = start_download(library, array, DEFAULT_STREAM)
    on_driver(library, "cuStreamSynchronize", DEFAULT_STREAM)
    return copy


def difference(target=TARGET):
    g = Graph()
    compiled = tensorkiln.compile(g.model(g.Sub(g.input("x", ["m", 3]), g.input("y", [3]))), target=target)
    return lambda x, y=(1, 2, 3): next(iter(compiled.run({"x": x, "y": y}).values()))


@pytest.mark.parametrize("offset", [0, 4])
def test_arrays_pass_through_without_touching_the_host(gpu, library, offset):
    subtract, x, y = difference(), Uploaded(library, normal(5, 3), offset), Uploaded(library, normal(3))
    with counting(gpu) as counts:
        result = subtract(subtract(x, y), y)
    assert not gpu or counts.uploaded == counts.downloaded == 0
    assert_close(downloaded(library, result), normal(5, 3) - normal(3) - normal(3))
    with pytest.raises(TypeError, match="on the GPU"):
        np.asarray(result)


def test_an_output_lives_as_long_as_its_last_holder(gpu, library):
    subtract, x = difference(), Uploaded(library, normal(5, 3))
    first, _ = subtract(x), subtract(x, (0, 0, 0))
    del subtract, _
    gc.collect()
    assert_close(downloaded(library, first), normal(5, 3) - np.float32([1, 2, 3]))
    capsule = first.__dlpack__()
    with counting(gpu) as while_lent:
        del first
    with counting(gpu) as afterwards:
        del capsule
    assert not gpu or while_lent.bytes == 0 > afterwards.bytes


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_outputs_are_reused_once_their_readers_are_done(gpu, library, has_own_stream):
    subtract, x = difference(), Uploaded(library, normal(5, 3))
    stream = new_stream(library) if has_own_stream else DEFAULT_STREAM
    subtract(x)
    with counting(gpu) as counts:
        copies = [start_download(library, subtract(x, (n, n, n)), stream) for n in range(3)]
    assert not gpu or (counts.allocations == 0 and bool(counts.context_waits) == has_own_stream)
    del subtract
    gc.collect()
    on_driver(library, "cuStreamSynchronize", stream)
    assert_close(copies, [normal(5, 3) - n for n in range(3)])


def test_an_ort_value_waits_for_the_stream_that_made_it(library):
    assert_close(OrtValue.from_dlpack(Uploaded(library, normal(5, 3))).numpy(), normal(5, 3))


def test_the_stand_in_catches_memory_that_is_freed_or_used_too_soon(driver):
    library, array = driver.library, Uploaded(driver.library, normal(3))
    on_driver(library, "cuMemsetD8Async", array._address, 0, 1, DEFAULT_STREAM)
    assert "before another stream has finished" in driver.violation
    driver.reset()
    on_driver(library, "cuMemFree_v2", array._address)
    assert "freed before" in driver.violation
    driver.reset()


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (normal(3, 5).T, {}, "not dense and row-major.*make it contiguous"),
        (normal(5, 3, dtype=np.float64), {}, "a GPU array of float64.*convert it to float32"),
        (normal(5, 3), {"device": 1}, "on device 1"),
        (normal(5, 4), {}, "extent of 4 on axis 1"),
    ],
)
def test_what_does_not_fit_is_refused(library, array, options, message):
    with pytest.raises(tensorkiln.Error, match=f"input 'x'.*{message}"):
        difference()(Uploaded(library, array, **options))


def test_a_cpu_model_refuses_them(library):
    with pytest.raises(tensorkiln.Error, match="input 'x' is not in the host's memory"):
        difference("host")(Uploaded(library, normal(5, 3)))
