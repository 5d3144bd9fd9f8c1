"""The generated graphs of tests/differential, on the GPU."""

from dataclasses import replace

import pytest
from differential.cases import TEMPLATE_STEPS, Build, generate
from differential.comparing import check, onnx_runtime_results
from differential.printing import as_test
from differential.shrinking import shrink
from stand_in.models import ON_HARDWARE, TARGET

# Mixed graphs, and small ones that start with each step that a template serves.
SEEDS = {None: 400} | dict.fromkeys(TEMPLATE_STEPS, 8)
QUICK = {(None, 0), (None, 1), (None, 2)}


def cases():
    for step, count in SEEDS.items():
        for seed in range(count):
            marks = [] if (step, seed) in QUICK else [pytest.mark.long]
            yield pytest.param(step, seed, marks=marks, id=f"{step.__name__ if step else 'mixed'}-{seed}")


def failure_of(case):
    return check(case, onnx_runtime_results(case))[0]


@pytest.mark.parametrize(("step", "seed"), list(cases()))
def test_a_graph(gpu, step, seed):
    target = "cuda:sm_75" if seed % 4 == 3 and not ON_HARDWARE else TARGET
    case = replace(generate(seed, step), builds=(Build(gpu=target),))
    if failure := failure_of(case):
        case, failure = shrink(case, failure, failure_of)
        pytest.fail(f"{failure.kind}: {failure.detail}\n\n{as_test(case, f'seed_{seed}')}")
