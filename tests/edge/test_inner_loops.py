"""The inner loops of matmul and convolution on CPUs that are not at hand, read from their assembly.

`pytest -s -m long tests/edge/test_inner_loops.py` prints llvm-mca's estimates.
"""

import functools
import re

import pytest
from devices import call
from support import Graph, normal, require_tool
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import find_targets

OPERATIONS = {
    "matmul": lambda g: g.MatMul(g.input("x", ["rows", 384]), normal(384, 384)),
    "conv 1x1": lambda g: g.Conv(g.Conv(g.input("x", ["n", 96, 28, 28]), normal(96, 96, 1, 1)), normal(192, 96, 1, 1)),
    "conv 3x3": lambda g: g.Conv(g.input("x", ["n", 64, 56, 56]), normal(192, 64, 3, 3), strides=[2, 2], pads=[1] * 4),
    "first conv": lambda g: g.Conv(g.input("x", ["n", 3, 224, 224]), normal(32, 3, 3, 3), strides=[2, 2], pads=[1] * 4),
    "winograd": lambda g: g.Conv(g.input("x", ["n", 96, 56, 56]), normal(96, 96, 3, 3), pads=[1] * 4),
}
TRIPLES = {"neoverse-n1": ("aarch64", "neoverse-n1"), "x86-64-v4": ("x86_64", "icelake-server")}


def fmas(lines):
    return [line for line in lines if re.match(r"\s*(fmla|vfmadd\d+ps)\s", line)]


@functools.cache
def tile_loops(target, operation):
    """The loops without branches that have at least one multiply-add for every sum of a nearly full tile."""
    g, (chosen,) = Graph(), find_targets(target)
    text = Compilation(g.model(OPERATIONS[operation](g)), chosen).listing("asm")
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\s.*\n)*?)\t(?:j\w+|b\.\w+|cbn?z)\t(?:\w+, )?\1$", text, re.MULTILINE)
    bodies = [[line for line in body.splitlines() if re.match(r"\t[a-z]", line)] for _, body in loops]
    mr, vectors = chosen.machine.microkernels[0].tiles[0]
    least = (mr - 1) * vectors
    tiles = [
        body
        for body in bodies
        if len(fmas(body)) >= least and not re.search(r"fadd|vaddps|sub(ps)?\t[%v]", "".join(body))
    ]
    assert tiles
    return tiles


@pytest.mark.parametrize("target", TRIPLES)
@pytest.mark.parametrize(
    "operation", ["matmul", *(pytest.param(x, marks=pytest.mark.long) for x in list(OPERATIONS)[1:])]
)
def test_they_spill_nothing(target, operation):
    for body in tile_loops(target, operation):
        assert not [line for line in body if re.search(r"\[sp\b|%rsp", line)]


@pytest.mark.long
@pytest.mark.parametrize("target", TRIPLES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_they_come_near_a_loop_of_multiply_adds(target, operation):
    triple, cpu = TRIPLES[target]

    def cycles(lines):
        report = call(require_tool("llvm-mca-19"), f"-mtriple={triple}", f"-mcpu={cpu}", input="\n".join(lines) + "\n")
        return int(re.search(r"Total Cycles:\s+(\d+)", report)[1])

    for body in tile_loops(target, operation):
        template = "fmla v{0}.4s, v30.4s, v31.4s" if triple == "aarch64" else "vfmadd231ps %zmm30, %zmm31, %zmm{0}"
        share = cycles([template.format(n % 24) for n in range(len(fmas(body)))]) / cycles(body)
        print(f"{cpu}, {operation}: {len(fmas(body))} of {len(body)} instructions, {share:.0%} of multiply-adds alone")
        assert share >= 0.85
