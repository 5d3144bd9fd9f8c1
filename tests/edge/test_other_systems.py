"""The wheels, and the runtime on macOS and Windows. Zig's C compiler, from PyPI, builds the first two."""

import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorkiln
from devices import HERE, STRICT, call, runtime_folder
from support import Graph, assert_close, normal, oracle, require_tool
from tensorkiln.runtime.sources import runtime_sources

pytestmark = pytest.mark.long
PROJECT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """That of a venv with the tools and NumPy, and nothing of the compiler."""
    folder = tmp_path_factory.mktemp("venv")
    call(sys.executable, "-m", "venv", folder)
    call(folder / "bin/pip", "install", "build", "ziglang", "numpy")
    return folder / "bin/python"


@pytest.fixture
def expected(tmp_path):
    """The output of the model.kiln in `tmp_path` for the x.npy there. It is large enough for several threads."""
    g = Graph()
    model = g.model(g.Softmax(g.MatMul(g.input("x", ["n", 256]), normal(256, 256) / 16)))
    tensorkiln.compile(model).save(tmp_path / "model.kiln")
    np.save(tmp_path / "x.npy", x := normal(200, 256))
    return oracle(model, {"x": x})[0]


def test_a_wheel_runs_a_model_with_numpy_alone(python, tmp_path, expected):
    call(python, PROJECT / "scripts/build_wheels.py", tmp_path)
    for cpu, elf_machine in {"x86_64": 62, "aarch64": 183}.items():
        with zipfile.ZipFile(*tmp_path.glob(f"*-cp311-abi3-manylinux_2_17_{cpu}.whl")) as wheel:
            assert wheel.read("tensorkiln/runtime/_native.abi3.so")[18] == elf_machine
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    call(python, "-m", "pip", "install", "--no-deps", *tmp_path.glob(f"*_{HERE}.whl"), env=environment)
    script = """if True:
        import numpy, tensorkiln, tensorkiln.runtime.sources
        numpy.save("y.npy", *tensorkiln.load("model.kiln").run({"x": numpy.load("x.npy")}).values())
        print(*tensorkiln.runtime.sources.runtime_sources())
    """
    assert call(python, "-c", script, cwd=tmp_path, env=environment).split() == list(runtime_sources())
    assert_close(np.load(tmp_path / "y.npy"), expected)


@pytest.mark.parametrize("system", ["aarch64-macos", "x86_64-macos"])
def test_the_runtime_builds_for_macos(python, tmp_path, system):
    sources = runtime_folder() / "kiln.c", runtime_folder() / "kiln-run.c"
    call(python, "-m", "ziglang", "cc", "-target", system, *STRICT, *sources, "-o", tmp_path / "kiln-run")
    assert (tmp_path / "kiln-run").read_bytes()[:4] == b"\xcf\xfa\xed\xfe"


def test_the_runtime_runs_on_windows_under_wine(tmp_path, expected):
    if HERE != "x86_64":
        pytest.skip("no hardware: needs x86-64")
    toolchain = "-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={require_tool('x86_64-w64-mingw32-gcc')}"
    call(require_tool("cmake"), "-S", runtime_folder(), "-B", tmp_path, *toolchain)
    call("cmake", "--build", tmp_path)
    environment = os.environ | {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all"}
    arguments = "model.kiln", "x.npy", "-o", "out", "--threads", 3, "--runs", 50
    assert "median of 50" in call(require_tool("wine"), "kiln-run.exe", *arguments, cwd=tmp_path, env=environment)
    assert_close(np.load(tmp_path / "out/0.npy"), expected)
