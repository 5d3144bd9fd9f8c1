"""The options of sessions and runs, and the choice of a provider."""

import json
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorkiln
import tensorkiln.onnxruntime
from onnx import TensorProto
from sessions import CPU, CUDA, TWO_OUTPUTS, WITH_DEFAULT, X, either, either_failing, encoded, errors, parsed
from support import Graph, assert_close, normal


@either
def test_free_dimensions_can_be_overridden(ort):
    model = parsed("g (float[n, m, k] x) => (float[n, m, k] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 4)
    options.add_free_dimension_override_by_name("unheard", 9)
    options.add_free_dimension_override_by_denotation("data_channel", 3)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [4, 3, "k"]
    assert_close(session.run(None, {"x": normal(4, 3, 5)}), [-normal(4, 3, 5)])
    with pytest.raises(errors(ort).InvalidArgument):
        session.run(None, {"x": normal(1, 3, 5)})


@either
@pytest.mark.parametrize("way", ["shared", "external", "file in memory", "folder"])
def test_the_options_supply_weights(ort, way, tmp_path):
    g, options, new = Graph(), ort.SessionOptions(), normal(2, 200, seed=1)
    name = g.constant(normal(2, 200))
    model = g.model(g.MatMul(g.input("x", ["n", 2]), name))
    if way != "shared":
        onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    value, data = ort.OrtValue.ortvalue_from_numpy(new), new.tobytes()
    if way == "shared":
        options.add_initializer(name, value)
        options.add_initializer("of another model", value)
    elif way == "external":
        options.add_external_initializers([name], [value])
    elif way == "file in memory":
        options.add_external_initializers_from_files_in_memory(["weights"], [data], [len(data)])
    else:
        (tmp_path / "weights").write_bytes(data)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_close(ort.InferenceSession(model.SerializeToString(), options).run(None, {"x": X}), [X @ new])


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_the_options_have_the_same_fields_and_defaults(name):
    real, ours = (getattr(ort, name)() for ort in (onnxruntime, tensorkiln.onnxruntime))
    fields = {x: getattr(real, x) for x in dir(real) if not x.startswith("_") and not callable(getattr(real, x))}
    assert {x: getattr(ours, x) for x in fields} == {x: getattr(value, "value", value) for x, value in fields.items()}
    with pytest.raises(AttributeError):
        ours.misspelt = True


def test_the_enums_have_the_same_members():
    names = [x for x in tensorkiln.onnxruntime.__all__ if hasattr(getattr(onnxruntime, x, None), "__members__")]
    assert "GraphOptimizationLevel" in names
    for name in names:
        real, ours = (getattr(ort, name).__members__ for ort in (onnxruntime, tensorkiln.onnxruntime))
        assert ours == {key: int(member) for key, member in real.items()}


@either
@pytest.mark.filterwarnings("error")
def test_tuning_is_accepted_quietly(ort, tmp_path, capfd):
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.execution_mode, options.enable_cpu_mem_arena = ort.ExecutionMode.ORT_PARALLEL, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = ort.InferenceSession(TWO_OUTPUTS, options, [CPU], [{"arena_extend_strategy": 1}], disabled_optimizers=[])
    session.disable_fallback()
    session.set_providers([(CPU, {})])
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    assert session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") == "0"
    for runner in (session, ort.InferenceSession(options.optimized_model_filepath)):
        assert_close(runner.run(["z"], {"x": X}, ort.RunOptions()), [-X])
    assert capfd.readouterr().out == ""


def test_the_number_of_threads_is_honoured():
    options = tensorkiln.onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    assert tensorkiln.InferenceSession(TWO_OUTPUTS, options)._engine.model_for({})._threads == 3


def test_of_onnx_runtime_s_own_options_the_attributes_are_taken():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    with pytest.warns(UserWarning, match="add_ methods"):
        session = tensorkiln.InferenceSession(TWO_OUTPUTS, options)
    assert session._engine.model_for({})._threads == 3
    with pytest.raises(tensorkiln.Error, match="RunOptions"):
        session.run(None, {"x": X}, onnxruntime.RunOptions())
    with pytest.raises(tensorkiln.Error, match="by keyword"):
        tensorkiln.InferenceSession(TWO_OUTPUTS, [CPU])


def test_what_would_change_results_and_cannot_be_honoured_says_so(tmp_path):
    ort = tensorkiln.onnxruntime
    with pytest.raises(tensorkiln.Error, match=r"tensorkiln\.operator"):
        ort.SessionOptions().register_custom_ops_library("libortextensions.so")
    with pytest.raises(tensorkiln.Error, match="as inputs"):
        ort.LoraAdapter()
    with pytest.raises(tensorkiln.Error, match=r"pass the \.onnx"):
        ort.InferenceSession(b"\x14\0\0\0ORTM")
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(normal(3)))
    with pytest.raises(tensorkiln.Error, match=r"float32\[3\] for the initializer 'w', which is float32\[2\]"):
        ort.InferenceSession(WITH_DEFAULT, options)
    tensorkiln.compile(WITH_DEFAULT).save(tmp_path / "model.kiln")
    with pytest.raises(tensorkiln.Error, match="compiled in"):
        ort.InferenceSession(tmp_path / "model.kiln", options)


@pytest.mark.filterwarnings("error")
def test_without_a_gpu_the_cpu_is_taken_only_where_it_is_listed(monkeypatch):
    monkeypatch.setattr("tensorkiln.integrations.onnxruntime.gpu._DRIVER", "no such library")
    ort = tensorkiln.onnxruntime
    assert (ort.get_available_providers(), ort.get_device()) == ([CPU], "CPU")
    session = ort.InferenceSession(TWO_OUTPUTS, providers=["TensorrtExecutionProvider", (CUDA, {"device_id": 0}), CPU])
    with pytest.raises(tensorkiln.Error, match=f"no NVIDIA GPU.*list {CPU}"):
        session.set_providers([CUDA])
    assert session.get_providers() == [CPU]
    assert_close(session.run(["z"], {"x": X}), [-X])
    with pytest.warns(UserWarning, match="uses the CPU"):
        session.set_providers(["CoreMLExecutionProvider"])
    for providers, options in ((CPU, None), ([3], None), ([CPU], [{}, {}]), ([(CPU, {})], [{}])):
        with pytest.raises(ValueError, match="provider"):
            session.set_providers(providers, options)


def test_a_kiln_for_another_machine_is_refused_when_it_is_opened(tmp_path):
    tensorkiln.compile(TWO_OUTPUTS, target="armv7").save(path := tmp_path / "model.kiln")
    with pytest.raises(tensorkiln.Error, match="armv7, which this CPU cannot run"):
        tensorkiln.InferenceSession(path)
    with pytest.raises(tensorkiln.Error, match=f"list {CPU}"):
        tensorkiln.InferenceSession(path, providers=[CUDA])


@either_failing
def test_terminate_stops_a_run_until_it_is_cleared(ort):
    session = ort.InferenceSession(
        encoded("""g (int64 trips, float x) => (float y) {
            y = Loop(trips, "", x) <body = b (int64 i, bool go, float a) => (bool on, float c) {
                on = Identity(go)
                c = Cos(a)
            }>
        }""")
    )
    options, x = ort.RunOptions(), np.array(0, np.float32)
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    for trips in (2**62, 1):
        with pytest.raises(errors(ort).Fail):
            session.run(None, {"trips": np.array(trips), "x": x}, options)
    options.terminate = False
    assert session.run(None, {"trips": np.array(1), "x": x}, options) == [1]


@either
def test_run_async_calls_back_with_the_outputs_or_the_error(ort):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(TWO_OUTPUTS, options)
    session.run_async(["z"], {"x": X}, lambda *answer: answers.put(answer), "mine")
    outputs, *rest = answers.get(timeout=60)
    assert_close(outputs, [-X])
    assert rest == ["mine", ""]
    session.run_async(None, {"x": X[0]}, lambda *answer: answers.put(answer), None)
    outputs, _, message = answers.get(timeout=60)
    assert outputs == [] and "x" in message


@either
def test_profiling_writes_a_trace_of_the_runs(ort, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "trace")
    session = ort.InferenceSession(TWO_OUTPUTS, options)
    for _ in range(3):
        session.run(None, {"x": X})
    path = Path(session.end_profiling())
    assert path.parent == tmp_path
    assert sum(event["name"] == "model_run" and event["dur"] >= 0 for event in json.loads(path.read_text())) == 3


def test_set_seed_repeats_the_random_operators(monkeypatch):
    monkeypatch.setattr("tensorkiln.integrations.onnxruntime.environment._seed", None)
    source = encoded(f"g () => (float[9] y) {{ y = RandomNormal<shape = [9], dtype = {TensorProto.FLOAT}>() }}")
    unseeded = tensorkiln.InferenceSession(source).run(None, {})
    tensorkiln.onnxruntime.set_seed(5)
    first, second = (tensorkiln.InferenceSession(source).run(None, {}) for _ in range(2))
    assert np.array_equal(first, second) and not np.array_equal(first, unseeded)
