"""A session on the CUDA provider, and values that stay on the GPU."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import tensorkiln
import tensorkiln.onnxruntime as ort
from sessions import CPU, CUDA, TWO_OUTPUTS, X
from stand_in.models import TARGET
from support import assert_close


def test_cuda_is_taken_where_there_is_a_gpu(gpu):
    assert (ort.get_available_providers(), ort.get_device()) == ([CUDA, CPU], "GPU")
    session = ort.InferenceSession(TWO_OUTPUTS, providers=[CUDA, CPU])
    x = ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    for providers in ([CUDA, CPU], [CPU]):
        session.set_providers(providers)
        assert session.get_providers() == providers
        assert session._engine.model_for({})._facts["target"].startswith("cuda") == (CUDA in providers)
        assert_close(session.run(["z"], {"x": X}) + session.run(["z"], {"x": x}), [-X, -X])
    with pytest.warns(UserWarning, match="CUDA_VISIBLE_DEVICES"):
        session.set_providers([(CUDA, {"device_id": 1}), CPU])
    assert session.get_providers() == [CPU]


def test_bound_values_stay_on_the_gpu(gpu, tmp_path):
    tensorkiln.compile(TWO_OUTPUTS, target=TARGET).save(tmp_path / "model.kiln")
    session = ort.InferenceSession(tmp_path / "model.kiln")
    x, y = (ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32, "cuda") for _ in range(2))
    x.update_inplace(X)
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape(), x.data_ptr())
    binding.bind_ortvalue_output("y", y)
    binding.bind_output("z", "cuda")
    downloaded = gpu and gpu.counts.downloaded
    session.run_with_iobinding(binding)
    assert not gpu or gpu.counts.downloaded - downloaded < X.nbytes
    assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cuda"]
    assert_close([y.numpy(), *binding.copy_outputs_to_cpu()], [np.maximum(X, 0), np.maximum(X, 0), -X])

    binding.bind_ortvalue_input("x", binding.get_outputs()[1])
    binding.bind_ortvalue_output("z", ort.OrtValue.ortvalue_from_numpy(z := np.zeros_like(X)))
    session.run_with_iobinding(binding)
    assert_close(z, X)


def test_a_value_frees_its_memory_once_its_last_borrower_has_gone(driver):
    gc.collect()
    before = driver.counts.bytes
    borrowed = ort.OrtValue.from_dlpack(ort.OrtValue.ortvalue_from_numpy(X, "cuda"))
    assert_close(borrowed.numpy(), X)
    del borrowed
    assert driver.counts.bytes == before


_FORKING = """import ctypes, os, sys, warnings
import tensorkiln.onnxruntime as ort
model, *stand_in = sys.argv[1:]
for path in stand_in:
    (ctypes.c_int64 * 4).in_dll(ctypes.CDLL(path), "settings")[:] = 13000, 80, 1, 1 << 20

def in_a_worker(work):
    if not os.fork():
        print(work(), flush=True)
        os._exit(0)
    os.wait()

def device():
    return ort.OrtValue.ortvalue_from_shape_and_type([1], "float32", "cuda").device_name()

def fallback():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ort.InferenceSession(model, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    return [str(x.message) for x in said]

assert ort.get_device() == "GPU"
in_a_worker(device)
device()
in_a_worker(fallback)"""


def test_asking_for_the_providers_leaves_the_gpu_to_forked_workers(gpu, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(TWO_OUTPUTS)
    command = [sys.executable, "-c", _FORKING, path, *([gpu.path] if gpu else [])]
    early, late = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert early == "cuda"
    assert "runs on the CPU" in late and "after a fork" in late
