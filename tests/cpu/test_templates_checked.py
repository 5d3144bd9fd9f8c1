"""Each template on random problems, in the checked build and with every machine's tiles, against NumPy alone."""

import pytest
from differential.cases import TEMPLATE_STEPS
from differential.sandbox import Sandbox
from differential.sweep import QUICK_SEEDS, assert_all_right


@pytest.mark.parametrize("seeds", [None, pytest.param(range(100, 300), marks=pytest.mark.long)], ids=["few", "many"])
@pytest.mark.parametrize("step", TEMPLATE_STEPS, ids=lambda step: step.__name__)
def test_random_problems(step, seeds):
    with Sandbox(asks_onnx_runtime=False) as sandbox:
        assert_all_right(sandbox, seeds or QUICK_SEEDS[step], step, llvm=seeds is not None)
    assert sandbox.tally[TEMPLATE_STEPS[step]], f"no problem reached the template, only {sandbox.tally}"


@pytest.mark.parametrize(
    "seeds", [range(8, 11), pytest.param(range(300, 360), marks=pytest.mark.long)], ids=["few", "many"]
)
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_random_problems_at_a_lower_precision(precision, seeds):
    with Sandbox(asks_onnx_runtime=False) as sandbox:
        for step in TEMPLATE_STEPS:
            assert_all_right(sandbox, seeds, step, precision=precision)
    assert sandbox.tally["ScaledPanels"], f"no product was scaled, only {sandbox.tally}"
