"""The quick differential tests must catch each of these mistakes. With -s, they print the case that did."""

import functools
import inspect
import pkgutil
import textwrap

import pytest
from differential.cases import generate
from differential.sandbox import Sandbox
from differential.sweep import QUICK_SEEDS

# A function, a piece of its source, and what takes that piece's place, and the step whose graphs to try first.
BUGS = {
    "two transposes compose in the wrong order": (
        "compiler.passes.simplification:_simpler",
        "[inner.order[axis] for axis in order]",
        "[order[axis] for axis in inner.order]",
        "two_transposes",
    ),
    "reductions over different axes share a kernel": (
        "compiler.passes.epilogues:_Rows._same_rows",
        "primitive.axes == self._axes",
        "len(primitive.axes) == len(self._axes)",
        "two_reductions",
    ),
    "attention forgets that NaN weights become 0": (
        "compiler.passes.attention:_attention",
        "Attention(scores.score, guarded is not None)",
        "Attention(scores.score, False)",
        "attention",
    ),
    "a tile stores the padding of its last panel": (
        "targets.cpu.gemm.driver:write_gemm",
        "result, columns.mask)",
        "result)",
        "matmul",
    ),
    "a window reads one column too many": (
        "targets.cpu.windows:_is_inside",
        "d.less(right[-1], slide.x.shape[-1])",
        "d.at_most(right[-1], slide.x.shape[-1])",
        "depthwise_convolution",
    ),
    "a chain keeps one row too many": (
        "targets.cpu.chains:lower_chain",
        "source(first - 1, span)",
        "source(first - 1, span + 1)",
        "inverted_residual",
    ),
}


def mutant(path, old, new):
    """The function, and the code that it has with the bug."""
    function = pkgutil.resolve_name(f"tensorkiln.{path}")
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{path} has changed, so plant this bug anew"
    exec("from __future__ import annotations\n" + source.replace(old, new), dict(function.__globals__), scope)
    return function, scope[function.__name__].__code__


@pytest.mark.long
@pytest.mark.parametrize("bug", BUGS)
def test_it_is_caught(bug):
    *edit, likely = BUGS[bug]
    function, code = mutant(*edit)
    steps = sorted(QUICK_SEEDS, key=lambda step: getattr(step, "__name__", "") != likely)
    with Sandbox(functools.partial(setattr, function, "__code__", code)) as spoilt, Sandbox() as sound:
        for seed, step in ((number, first) for first in steps for number in QUICK_SEEDS[first]):
            if (failure := spoilt.check(case := generate(seed, step))) and not sound.check(case):
                print(f"{bug}: {failure.kind} at seed {seed} of {step.__name__ if step else 'the mixed graphs'}")
                return
    pytest.fail("every case passed")
