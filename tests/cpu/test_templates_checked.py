"""Each template on random problems, in the checked build and with every machine's tiles, against NumPy alone."""

import pytest
from differential.cases import TEMPLATE_STEPS, generate
from differential.sandbox import Sandbox
from differential.sweep import QUICK_TEMPLATE_SEEDS, report


@pytest.mark.parametrize(
    "seeds", [QUICK_TEMPLATE_SEEDS, pytest.param(range(100, 300), marks=pytest.mark.long)], ids=len
)
@pytest.mark.parametrize("step", TEMPLATE_STEPS, ids=lambda step: step.__name__)
def test_random_problems(step, seeds):
    with Sandbox(asks_onnx_runtime=False) as sandbox:
        for seed in seeds:
            failure = sandbox.check(case := generate(seed, step))
            assert not failure, report(seed, case, failure, sandbox)
    assert sandbox.tally[TEMPLATE_STEPS[step]], f"no problem reached the template, only {sandbox.tally}"
