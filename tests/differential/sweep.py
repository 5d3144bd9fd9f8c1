"""Checks the graphs of a range of seeds: `cd tests && python -m differential.sweep 0 20000`.

It goes on after a failure, and its lines of progress say from which seed to resume.
"""

import time
from dataclasses import replace

import click
from differential.cases import TEMPLATE_STEPS, generate
from differential.growing import STEPS
from differential.printing import as_test
from differential.sandbox import Sandbox
from differential.shrinking import shrink

# What every run of the tests checks: the seeds of mixed graphs, and of those that start with each step.
QUICK_SEEDS = {None: range(80)} | {step: range(round(2.5 * weight**0.5)) for step, weight, _, _ in STEPS}
QUICK_SEEDS |= dict.fromkeys(TEMPLATE_STEPS, range(8))
_SEEDS_PER_LINE = 100
# The share of runs that may be waived, because ONNX leaves their result open.
_MOST_UNDEFINED = 0.02
_STEPS = {function.__name__: function for function, *_ in STEPS}


def report(seed, case, failure, sandbox):
    """The failure, with a small test that shows it."""
    tally = sandbox.tally.copy()
    case, failure = shrink(case, failure, sandbox.check)
    sandbox.tally = tally
    return f"seed {seed}: {failure.kind}: {failure.detail}\n\n{as_test(case, f'seed_{seed}')}\n"


def built_with(case, llvm, precision):
    """With `llvm`, every build has the pipeline that users get."""
    builds = (replace(x, llvm_optimises=x.llvm_optimises or llvm, precision=precision) for x in case.builds)
    return replace(case, builds=tuple(builds))


def assert_all_right(sandbox, seeds, step=None, llvm=False, precision="highest"):
    """Without `llvm`, LLVM optimises only one graph in ten, which is several times faster."""
    before = sandbox.tally.copy()
    for seed in seeds:
        case = built_with(generate(seed, step), llvm, precision)
        failure = sandbox.check(case)
        assert not failure, report(seed, case, failure, sandbox)
    tally = sandbox.tally - before
    assert tally["runs with no defined result"] <= 1 + _MOST_UNDEFINED * tally["runs"], f"too much is waived: {tally}"


@click.command(help=__doc__)
@click.argument("first", type=int)
@click.argument("end", type=int, required=False)
@click.option("--shrink/--no-shrink", "shrinks", default=True, help="Whether to shrink each failure to a small test.")
@click.option("--step", type=click.Choice(list(_STEPS)), metavar="NAME", help="Make small graphs that start with it.")
@click.option("--llvm", is_flag=True, help="Let LLVM optimise every graph, not one in ten, to find its faults too.")
@click.option("--precision", type=click.Choice(["highest", "high", "medium"]), default="highest")
def sweep(first, end, shrinks, step, llvm, precision):
    end, failed, start = first + 1 if end is None else end, [], time.monotonic()
    with Sandbox() as sandbox:
        for seed in range(first, end):
            case = built_with(generate(seed, _STEPS.get(step)), llvm, precision)
            sandbox.tally["nodes"] += len(case.model.graph.node)
            if failure := sandbox.check(case):
                failed.append(seed)
                print(report(seed, case, failure, sandbox) if shrinks else f"seed {seed}: {failure}", flush=True)
            if (seed + 1) % _SEEDS_PER_LINE == 0 or seed + 1 == end:
                counts = ", ".join(f"{count:,} {name}" for name, count in sandbox.tally.items())
                seconds = time.monotonic() - start
                print(f"seeds {first} to {seed} in {seconds:.0f} s: {len(failed)} failed; {counts}", flush=True)
    raise SystemExit(f"failed: {failed}" if failed else 0)


if __name__ == "__main__":
    sweep()
