"""`install()`, and what a session imports. Each takes a Python of its own."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import tensorkiln
from sessions import TWO_OUTPUTS
from support import Graph, normal

AS_A_LIBRARY = """
import importlib.metadata, importlib.util, sys
import tensorkiln.onnxruntime
tensorkiln.onnxruntime.install()
tensorkiln.onnxruntime.install()

import onnxruntime
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoModel
from tensorkiln.onnxruntime.capi.onnxruntime_pybind11_state import Fail

assert InferenceSession is onnxruntime.InferenceSession is tensorkiln.InferenceSession
assert _pybind_state.Fail is Fail and issubclass(InvalidArgument, tensorkiln.Error)
assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
assert importlib.metadata.version("onnxruntime").split(".")[0] == onnxruntime.__version__.split(".")[0] == "1"
assert importlib.metadata.packages_distributions()["onnxruntime"] == ["onnxruntime"]
assert importlib.util.find_spec("onnxruntime.training") is None
assert InferenceSession("model.kiln").run(["z"], {"x": [[1, 2]]})[0].tolist() == [[-1, -2]]
session = InferenceSession("model.kiln")
assert (session._providers, session._provider_options) == (["CPUExecutionProvider"], {"CPUExecutionProvider": {}})
assert not {"onnx", "llvmlite", "tensorkiln.compiler"} & set(sys.modules)
"""


def python(code, folder, *options):
    return subprocess.run([sys.executable, *options, "-c", code], cwd=folder, check=True, stdout=subprocess.PIPE).stdout


@pytest.mark.posix
def test_libraries_find_it_where_onnx_runtime_is_not_installed(tmp_path):
    tensorkiln.compile(TWO_OUTPUTS).save(tmp_path / "model.kiln")
    numpy = importlib.metadata.distribution("numpy")
    for name in {file.parts[0] for file in numpy.files} - {".."}:
        (tmp_path / name).symlink_to(numpy.locate_file(name))
    (tmp_path / "tensorkiln").symlink_to(Path(tensorkiln.__file__).parent)
    (tmp_path / "onnxruntime_genai.py").touch()
    advice = """
for name, words in {"onnxruntime.transformers": "install onnxruntime", "onnxruntime_genai": "do not run in"}.items():
    try:
        sys.exit(f"imported {__import__(name)}")
    except (ImportError, UserWarning) as remark:
        assert words in str(remark)
"""
    python(AS_A_LIBRARY + advice, tmp_path, "-S", "-E", "-Werror")


@pytest.mark.linux
def test_it_hides_an_installed_onnx_runtime_but_for_its_tools(tmp_path):
    tensorkiln.compile(TWO_OUTPUTS).save(tmp_path / "model.kiln")
    g = Graph()
    onnx.save(g.model(g.MatMul(g.input("x", [1, 8]), normal(8, 8))), tmp_path / "model.onnx")
    tools = """
from onnxruntime.quantization import quantize_dynamic
quantize_dynamic("model.onnx", "int8.onnx")
assert "libonnxruntime" not in (maps := open("/proc/self/maps").read()) and "onnxruntime_pybind11" not in maps
"""
    python(AS_A_LIBRARY + tools, tmp_path)
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node}


@pytest.mark.long
def test_the_quantizer_for_four_bits_gives_what_it_gives_without_the_stand_in(tmp_path):
    pytest.importorskip("onnx_ir", reason="needs onnx_ir")
    g = Graph()
    onnx.save(g.model(g.MatMul(g.input("x", [1, 64]), normal(64, 8))), tmp_path / "model.onnx")
    quantize = """
import sys, onnx, onnxruntime
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
(quantizer := MatMulNBitsQuantizer(onnx.load("model.onnx"), block_size=32)).process()
print(quantizer.model.model.SerializeToString(), onnxruntime.InferenceSession.__module__.partition(".")[0])
"""
    real, ours = (python(x + quantize, tmp_path) for x in ("", "import tensorkiln.onnxruntime as o; o.install()"))
    assert b"MatMulNBits" in real and ours == real.replace(b" onnxruntime\n", b" tensorkiln\n") != real


def test_installing_too_late_warns(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    monkeypatch.setattr(sys, "modules", sys.modules.copy())
    with pytest.warns(UserWarning, match="before those imports"):
        tensorkiln.onnxruntime.install()
    assert sys.modules["onnxruntime"].InferenceSession is tensorkiln.InferenceSession


MAGIKA = """
import magika, numpy
paths = [numpy.__file__, sys.executable, magika.__file__, *sorted(map(str, site.glob("*.dist-info/*A*")))]
results = magika.Magika().identify_paths(paths)
answer([result.output.label for result in results], [result.score for result in results])
"""
SPEAK = """
import huggingface_hub, numpy, piper
name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
path, _ = (huggingface_hub.hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json"))
text = "The kiln is hot today. Please wait, and then take the pots out one at a time!"
chunks = list(piper.PiperVoice.load(path).synthesize(text, piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)))
"""
PIPER = (
    SPEAK
    + "answer([len(x.audio_float_array) for x in chunks], [float(y) for x in chunks for y in x.audio_float_array])"
)
SILERO = """
import numpy, silero_vad, torch
speech = numpy.load("speech.npy")
speech = numpy.interp(numpy.arange(0, len(speech), 22050 / 16000), numpy.arange(len(speech)), speech)
audio = torch.tensor(numpy.concatenate([speech, numpy.zeros(16000), speech]), dtype=torch.float32)
model = silero_vad.load_silero_vad(onnx=True)
spans = silero_vad.get_speech_timestamps(audio, model)
assert len(spans) >= 2
answer(spans, model.audio_forward(audio, 16000)[0].tolist())
"""
OPENING = """
import json, pathlib, sys
sys.path.insert(0, str(site := pathlib.Path({site!r})))
def answer(*values):
    print(json.dumps([sys.modules["onnxruntime"].InferenceSession.__module__, *values]))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("program", "tolerance"), [(MAGIKA, 1e-4), (SILERO, 1e-4), (PIPER, 1e-3)], ids=["magika", "silero-vad", "piper-tts"]
)
def test_a_library_gives_the_same_results_unchanged(program, tolerance, pytestconfig, tmp_path):
    site = pytestconfig.cache.mkdir("libraries")
    if not any(site.iterdir()):
        packages = "magika==1.0.3", "silero-vad==6.3", "piper-tts==1.8.0", "pathvalidate"
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, *packages], check=True
        )
    opening = OPENING.format(site=str(site))
    if program is SILERO:
        pytest.importorskip("torch", reason="needs torch")
        python(opening + SPEAK + "numpy.save('speech.npy', chunks[1].audio_float_array)", tmp_path)
    switches = "", "import tensorkiln.onnxruntime; tensorkiln.onnxruntime.install()"
    real, ours = (json.loads(python(opening + switch + program, tmp_path)) for switch in switches)
    assert real[0].startswith("onnxruntime.") and ours[0].startswith("tensorkiln.")
    assert ours[1] == real[1]
    assert ours[2] == pytest.approx(real[2], abs=tolerance)
