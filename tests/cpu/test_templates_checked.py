"""Each template on random problems, in the checked build and with every machine's tiles, against NumPy alone."""

import pytest
from devices import require_host
from differential.cases import TEMPLATE_STEPS
from differential.sandbox import Sandbox
from differential.sweep import QUICK_SEEDS, assert_all_right
from tensorkiln.targets.cpu.attention import scaled as scaled_attention
from tensorkiln.targets.cpu.gemm import scaled
from tensorkiln.targets.cpu.machines import MACHINES
from tensorkiln.targets.cpu.winograd import template as winograd


@pytest.mark.parametrize("seeds", [None, pytest.param(range(100, 300), marks=pytest.mark.long)], ids=["few", "many"])
@pytest.mark.parametrize("step", TEMPLATE_STEPS, ids=lambda step: step.__name__)
def test_random_problems(step, seeds):
    with Sandbox(asks_onnx_runtime=False) as sandbox:
        assert_all_right(sandbox, seeds or QUICK_SEEDS[step], step, llvm=seeds is not None)
    assert sandbox.tally[TEMPLATE_STEPS[step]], f"no problem reached the template, only {sandbox.tally}"


def scale_small_products_too():
    scaled._MIN_RUN = scaled._MIN_COLUMNS = scaled._MIN_WEIGHTS_OF_A_RUN = 1
    scaled_attention._LEAST_DEPTH = scaled_attention._LEAST_LENGTH = 1
    winograd._FEATURES_PER_SCALING = winograd._TERMS_PER_SCALING = 0


@pytest.mark.parametrize(
    "seeds", [range(8, 10), pytest.param(range(300, 340), marks=pytest.mark.long)], ids=["few", "many"]
)
@pytest.mark.parametrize("precision", ["high", "medium"])
def test_random_problems_at_a_lower_precision(precision, seeds):
    require_host(MACHINES["x86-64-v3"])
    with Sandbox(scale_small_products_too, asks_onnx_runtime=False) as sandbox:
        for step in TEMPLATE_STEPS:
            assert_all_right(sandbox, seeds, step, precision=precision)
    assert sandbox.tally["ScaledPanels"], f"no product was scaled, only {sandbox.tally}"
