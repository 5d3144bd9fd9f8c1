"""Seeded graphs of mixed operators in the checked build. `tests/differential/sweep.py` runs any number more."""

import numpy as np
import pytest
from differential import comparing
from differential.cases import TEMPLATE_STEPS, Build, Case, generate
from differential.comparing import Failure, check
from differential.data import sample
from differential.printing import as_test
from differential.sandbox import Sandbox
from differential.shrinking import shrink
from differential.sweep import QUICK_SEEDS, assert_all_right
from support import Graph


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox() as sandbox:
        yield sandbox


@pytest.mark.parametrize("step", [x for x in QUICK_SEEDS if x not in TEMPLATE_STEPS], ids=lambda x: x and x.__name__)
def test_a_few(sandbox, step):
    assert_all_right(sandbox, QUICK_SEEDS[step], step)


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, 20_000, 500))
def test_many(sandbox, first):
    assert_all_right(sandbox, range(first, first + 500), llvm=True)


def test_a_seed_always_gives_the_same_case():
    assert as_test(generate(7), "case") == as_test(generate(7), "case") != as_test(generate(8), "case")


def verdict_on(model, feeds, spoil):
    """As if ONNX Runtime could not run it, and the compiled model gave `spoil` of its result."""

    class Spoilt:
        def compile(self, model):
            self._compiled = Build().compile(model)
            self.program = self._compiled.program
            return self

        def run(self, *arguments):
            return {name: spoil(x) for name, x in self._compiled.run(*arguments).items()}

    failure, _ = check(Case(model, [feeds], (Spoilt(),)), [None])
    return failure and failure.kind


@pytest.mark.parametrize(
    ("build", "error", "verdict"),
    [
        (lambda g, x: g.Mul(x, 3.0), 2**-23, "wrong result"),
        (lambda g, x: g.Tanh(x), 2**-22, None),
        (lambda g, x: g.Tanh(x), 1e-5, "wrong result"),
        (lambda g, x: g.Softmax(g.MatMul(x, sample("plain", "float32", (24, 9), 0.2))), 1e-4, "wrong result"),
    ],
)
def test_the_tolerance_is_that_of_rounding(build, error, verdict):
    g, x = Graph(), sample("plain", "float32", (5, 24))
    model = g.model(build(g, g.input("x", x.shape)), opset=23)
    assert verdict_on(model, {"x": x}, lambda y: y * np.float32(1 + error)) == verdict


@pytest.mark.parametrize(("x", "verdict"), [(3, None), (3.5, "wrong result")])
def test_only_an_element_on_a_discontinuity_is_excused(x, verdict):
    g = Graph()
    model = g.model(g.Floor(g.Exp(g.Log(g.input("x", [1])))), opset=23)
    assert verdict_on(model, {"x": np.float32([x])}, lambda y: np.float32([2])) == verdict


@pytest.mark.parametrize(("peak", "verdict"), [(-np.exp(-66), None), (0, "wrong result")])
def test_the_arbiter_keeps_the_digits_of_a_peak_s_log_softmax(peak, verdict):
    g = Graph()
    model = g.model(g.Gather(g.LogSoftmax(g.input("x", [2]), axis=0), np.int64([0]), axis=0), opset=23)
    assert verdict_on(model, {"x": np.float32([66, 0])}, lambda y: np.float32([peak])) == verdict


def test_a_failure_shrinks_to_a_test_that_runs():
    def has_matmul(case):
        return Failure("matmul") if any(node.op_type == "MatMul" for node in case.model.graph.node) else None

    case = next(case for case in map(generate, range(99)) if has_matmul(case) and len(case.model.graph.node) > 5)
    small, _ = shrink(case, has_matmul(case), has_matmul)
    assert ([node.op_type for node in small.model.graph.node], len(small.feeds)) == (["MatMul"], 1)
    scope = {"Graph": Graph, "Build": Build, "np": np, "sample": sample, "assert_right": comparing.assert_right}
    exec(as_test(small, "it") + "\ntest_it()", scope)


class Misbehaving:
    def __init__(self, source):
        self._source = source

    def compile(self, model):
        exec(self._source)


def test_the_sandbox_survives_a_crash_and_a_hang():
    case = generate(3)
    with Sandbox(cpu_seconds=1) as sandbox:
        for source, kind in [("import ctypes; ctypes.string_at(8)", "crash"), ("while True: pass", "hang")]:
            assert sandbox.check(Case(case.model, case.feeds, (Misbehaving(source),))).kind == kind
        assert sandbox.check(Case(case.model, case.feeds, ())) is None
