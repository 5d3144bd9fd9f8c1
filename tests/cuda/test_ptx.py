"""What needs no GPU at all: kernels become Numba source, then PTX, which ptxas takes."""

import re

import numpy as np
import pytest
from stand_in.models import package_of
from support import Graph, normal
from tensorkiln.targets.cuda.assembler import assemble

ARCHITECTURES = (75, 80, 90)


def test_a_fused_kernel_assembles():
    g = Graph()
    x = g.Add(g.Transpose(g.input("x", [7, "n"])), normal(7))
    package = package_of(g.model(g.Mul(x, g.Sigmoid(x))))
    (source,) = package.sources.values()
    assert source.text.count("store(") == 1 and "exp(" in source.text
    assert re.findall(r"\.entry (\w+)", package.ptx()) == ["map_0"]
    for architecture in ARCHITECTURES:
        cubin = assemble(package.ptx(), architecture)
        assert cubin.code.startswith(b"\x7fELF") and f"'map_0' for 'sm_{architecture}'" in cubin.report


def test_float32_needs_no_float64():
    g = Graph()
    x = g.input("x", ["n"])
    functions = [getattr(g, name)(x) for name in ("Exp", "Log", "Erf", "Tanh", "Sin", "Cos", "Atan", "Softplus")]
    ptx = package_of(g.model(g.Sum(*functions, g.Pow(x, x), g.Mul(x, 0.1)))).ptx()
    assert ".f32" in ptx and ".f64" not in ptx


@pytest.mark.parametrize(
    ("dtype", "target", "instruction"),
    [
        (np.float32, "cuda:sm_75", "fma.rn.f32"),
        (np.float16, "cuda:sm_80", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
    ],
)
def test_products_stay_in_registers(dtype, target, instruction):
    g = Graph()
    product = g.MatMul(g.input("x", ["n", 256], dtype), normal(256, 256, dtype=dtype))
    ptx = package_of(g.model(g.Relu(product)), target).ptx()
    assert instruction in ptx and "ld.global.v4" in ptx and ("mma" in ptx) == (dtype is np.float16)
    for architecture in ARCHITECTURES[dtype is np.float16 :]:
        report = assemble(ptx, architecture).report
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}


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
