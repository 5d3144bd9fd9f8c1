"""The generated graphs of tests/differential, on the GPU."""

from dataclasses import replace

import pytest
from differential.cases import Build, generate
from differential.comparing import check, onnx_runtime_results
from differential.printing import as_test
from differential.shrinking import shrink
from stand_in.models import ON_HARDWARE, TARGET

QUICK_SEEDS, SEEDS = 3, 400


def failure_of(case):
    return check(case, onnx_runtime_results(case))[0]


@pytest.mark.parametrize("seed", [pytest.param(x, marks=[pytest.mark.long] * (x >= QUICK_SEEDS)) for x in range(SEEDS)])
def test_a_graph(gpu, seed):
    target = "cuda:sm_75" if seed % 4 == 3 and not ON_HARDWARE else TARGET
    case = replace(generate(seed), builds=(Build(gpu=target),))
    if failure := failure_of(case):
        case, failure = shrink(case, failure, failure_of)
        pytest.fail(f"{failure.kind}: {failure.detail}\n\n{as_test(case, f'seed_{seed}')}")
