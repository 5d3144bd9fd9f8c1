"""`OrtValue` and `IOBinding` on the CPU, side by side with ONNX Runtime's."""

import gc

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import tensorkiln.onnxruntime
from onnx import TensorProto
from sessions import TWO_OUTPUTS, X, either, either_failing, encoded
from support import assert_close, normal

FACTS = "shape", "data_type", "element_type", "device_name", "tensor_size_in_bytes", "__dlpack_device__"
QUESTIONS = "has_value", "is_tensor", "is_sparse_tensor", "is_tensor_sequence"


@pytest.mark.parametrize("element_type", [np.float32, np.float64, np.bool_, np.uint16, 7, 10, 16, 17, 18, 19, 20, 24])
def test_a_value_is_described_alike(element_type):
    ours, real = (
        x.OrtValue.ortvalue_from_shape_and_type([2, 3], element_type) for x in (tensorkiln.onnxruntime, onnxruntime)
    )
    assert [getattr(ours, name)() for name in FACTS + QUESTIONS] == [
        getattr(real, name)() for name in FACTS + QUESTIONS
    ]


@either
def test_a_value_shares_its_array(ort):
    value = ort.OrtValue.ortvalue_from_numpy(array := X.copy())
    assert value.data_ptr() == array.ctypes.data == np.asarray(value).ctypes.data
    value.update_inplace(-X)
    assert_close([array, value.numpy()], [-X, -X])
    assert_close(ort.OrtValue.ortvalue_from_numpy(X.T).numpy(), X.T)
    with pytest.raises(RuntimeError):
        value.update_inplace(X[:1])
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(np.array(["text"]))


@pytest.mark.parametrize("type", [TensorProto.BFLOAT16, TensorProto.INT16])
def test_values_pass_to_and_from_onnx_runtime_through_dlpack(type):
    bits = np.arange(6, dtype=np.int16).reshape(2, 3) * 999
    ours = tensorkiln.onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits.copy(), type)
    address, real = ours.data_ptr(), onnxruntime.OrtValue.from_dlpack(ours)
    assert (real.data_ptr(), real.shape(), real.element_type()) == (address, [2, 3], type)
    back = tensorkiln.onnxruntime.OrtValue.from_dlpack(real.__dlpack__()).numpy()
    del ours, real
    gc.collect()
    assert (back.ctypes.data, back.dtype) == (address, ml_dtypes.bfloat16 if type == TensorProto.BFLOAT16 else np.int16)
    assert_close(back.view(np.int16), bits)


@either
def test_values_go_in_and_come_out(ort):
    source = encoded(
        "g (float[n, 2] x) => (float[n, 2] y, seq(float[n, 2]) s) { y = Neg(x)  s = SequenceConstruct(x) }"
    )
    session, feeds = ort.InferenceSession(source), {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    y, s = session.run_with_ort_values(None, feeds)
    assert (s.is_tensor(), s.is_tensor_sequence(), s.data_type()) == (False, True, "seq(tensor(float))")
    assert_close([y.numpy(), *session.run(["y"], {"x": y})], [-X, X])


@either
def test_bound_outputs_come_in_the_order_of_binding(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("z")
    binding.bind_output("y", "cpu")
    assert [value.has_value() for value in binding.get_outputs()] == [False, False]
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    binding.copy_outputs_to_cpu()[0][...] = 0
    assert_close(binding.copy_outputs_to_cpu(), [-X, np.maximum(X, 0)])
    assert_close(binding.get_outputs()[0].numpy(), -X)


@either
def test_bound_memory_is_read_and_written_at_each_run(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    x, y, z = X.copy(), np.zeros_like(X), ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
    binding = session.io_binding()
    binding.bind_input(
        name="x", device_type="cpu", device_id=0, element_type=np.float32, shape=x.shape, buffer_ptr=x.ctypes.data
    )
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("z", z)
    for seed in range(2):
        x[...] = normal(3, 2, seed=seed)
        session.run_with_iobinding(binding)
        assert_close([y, z.numpy()], [np.maximum(x, 0), -x])


def test_one_buffer_may_be_both_an_input_and_an_output():
    session = tensorkiln.InferenceSession(encoded("g (float[n, n] x) => (float[n, n] y) { y = Transpose(x) }"))
    state, binding = tensorkiln.onnxruntime.OrtValue.ortvalue_from_numpy(normal(40, 40)), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    assert_close(state.numpy(), normal(40, 40).T)


@either_failing
def test_a_binding_that_cannot_work_is_a_runtime_error(ort):
    session = ort.InferenceSession(TWO_OUTPUTS)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="unheard"):
        binding.bind_cpu_input("unheard", X)
    binding.bind_cpu_input("x", X)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    for shape, dtype in (([2, 2], np.float32), ([2, 3], np.float32), ([6], np.float32), ([3, 2], np.int32)):
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype))
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
    with pytest.raises(ValueError, match="session"):
        ort.InferenceSession(TWO_OUTPUTS).run_with_iobinding(binding)
    with pytest.raises(ValueError, match="shape"):
        binding.bind_output("y", buffer_ptr=X.ctypes.data)
