"""What needs no GPU at all: kernels become Numba source, then PTX, which ptxas takes."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from stand_in.models import package_of
from support import Graph, normal, require_tool
from tensorkiln.targets.cuda.assembler import assemble

ARCHITECTURES = (75, 80, 90, 120)
EVERY_GPU = "cuda:" + ",".join(f"sm_{number}" for number in ARCHITECTURES)


def test_a_fused_kernel_assembles():
    g = Graph()
    x = g.Add(g.Transpose(g.input("x", [7, "n"])), normal(7))
    package = package_of(g.model(g.Mul(x, g.Sigmoid(x))), EVERY_GPU)
    (source,) = package.sources.values()
    assert source.text.count("store(") == 1 and "exp(" in source.text
    assert re.findall(r"\.entry (\w+)", package.ptx()) == ["map_0"]
    for architecture in ARCHITECTURES:
        cubin = assemble(package.ptx(architecture), architecture)
        assert cubin.code.startswith(b"\x7fELF") and f"'map_0' for 'sm_{architecture}'" in cubin.report


def test_float32_needs_no_float64():
    g = Graph()
    x = g.input("x", ["n"])
    functions = [getattr(g, name)(x) for name in ("Exp", "Log", "Erf", "Tanh", "Sin", "Cos", "Atan", "Softplus")]
    ptx = package_of(g.model(g.Sum(*functions, g.Pow(x, x), g.Mul(x, 0.1)))).ptx()
    assert ".f32" in ptx and ".f64" not in ptx


def test_the_ptx_asks_for_no_later_driver_than_its_gpu_needs():
    g = Graph()
    package = package_of(g.model(g.Relu(g.input("x", [3]))), EVERY_GPU)
    assert [package.ptx(number).split()[1] for number in ARCHITECTURES] == ["8.0", "8.0", "8.0", "8.7"]


def layer(dtype, rows="n"):
    g = Graph()
    return g.model(g.Relu(g.MatMul(g.input("x", [rows, 256], dtype), normal(256, 256, dtype=dtype))))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_products_stay_in_registers(dtype):
    ptx = package_of(layer(dtype), "cuda:sm_80").ptx()
    assert "ld.global.v4" in ptx and ("mma" in ptx) == (dtype is np.float16)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", assemble(ptx, 80).report)) == {"0"}


def disassembled(cubin, folder):
    wheels = importlib.util.find_spec("nvidia")
    folders = [Path(root, "cu13", "bin") for root in (wheels.submodule_search_locations if wheels else [])]
    program = next(filter(None, (shutil.which("nvdisasm", path=x) for x in folders)), None) or require_tool("nvdisasm")
    (folder / "model.cubin").write_bytes(cubin.code)
    return subprocess.run([program, "-c", folder / "model.cubin"], capture_output=True, text=True, check=True).stdout


def loops_in(listing):
    """The opcodes from each label to a later branch back to it. ptxas pads with some that never run."""
    for loop in re.finditer(r"^(?=(\.L_x_\d+):(.*)BRA[^\n]*`\(\1\))", listing, re.MULTILINE | re.DOTALL):
        instructions = re.findall(r"\*/\s+(@\S+ )?([A-Z]+)", loop[2])
        yield [opcode for guard, opcode in instructions if guard != "@!PT "]


@pytest.mark.parametrize("architecture", [80, *(pytest.param(x, marks=pytest.mark.long) for x in (75, 90, 120))])
def test_the_float16_main_loop_has_no_scalar_load_from_shared_memory(architecture, tmp_path):
    cubin = assemble(package_of(layer(np.float16, 16384), f"cuda:sm_{architecture}").ptx(), architecture)
    loops = [loop for loop in loops_in(disassembled(cubin, tmp_path)) if "HMMA" in loop]
    main = min(loops, key=len)
    assert main.count("HMMA") == (64 if architecture >= 80 else 128) and main.count("LDSM") == 16
    assert main.count("LDGSTS") == (8 if architecture >= 80 else 0) and "LDS" not in main
    assert int(re.search(r"Used (\d+) registers", cubin.report)[1]) * 128 * 2 <= 1 << 16


def test_repeated_layers_share_their_kernels():
    g = Graph()
    x = g.input("x", [2, 40])
    for seed in range(3):
        x = g.Relu(g.MatMul(x, normal(40, 40, seed=seed)))
    assert list(package_of(g.model(x)).sources) == ["matmul_0"]


def test_names_from_the_model_stay_out_of_the_source():
    g, name = Graph(), "x');\nimport os #é"
    (source,) = package_of(g.model(g.Relu(g.input(name, [name])))).sources.values()
    assert re.fullmatch(r"[\w (),:=\n.-]*", source.text, re.ASCII) and "import " not in source.text
