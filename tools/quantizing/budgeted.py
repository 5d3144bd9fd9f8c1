"""Quantizes for the most speed within a budget of error."""

from __future__ import annotations

from collections.abc import Sequence

from ...compiler.frontend.ordering import describe
from ...compiler.lowering.target import Target
from ...runtime.errors import Error, ModelError
from ...runtime.model import Model
from .costs import Costs
from .judging import best_seconds, is_real, judge, outputs_of
from .layers import FloatLayer, Layer
from .network import Network
from .options import Plan, applied, options_of
from .report import Result
from .samples import Feeds, Samples
from .search import Trial, search
from .sensitivity import sensitivities
from .sites import Progress, Site, calibrated, find_sites

# The probe gets as many samples as the model of costs fits into so many seconds.
_PROBING_SECONDS, _LEAST_PROBED, _MOST_PROBED = 10, 2, 32
# Timings are noisy, so a result counts as slower only by a margin, and again and again.
_SLOWER, _TIMINGS = 1.1, 4


def quantize_within(
    budget: float,
    network: Network,
    layers: Sequence[Layer],
    left: Sequence[FloatLayer],
    samples: Samples,
    target: Target,
    say: Progress,
) -> Result:
    say("Compiling the model")
    source = network.compiled()
    references = list(outputs_of(source, samples.kept))
    if not any(is_real(output) for outputs in references for output in outputs.values()):
        raise ModelError("the model has no float output by which to measure the error; export it with its scores")

    costs = Costs.of(target)
    sites = calibrated(network, find_sites(layers), samples.calibration, say)
    all_options = {site: options_of(network, site, costs) for site in sites}
    options = {site: choices for site, choices in all_options.items() if choices}

    def attempt(plan: Plan) -> Trial:
        say(f"Trying {sum(len(site.layers) for site in plan)} of {len(layers)} layers in int8")
        quantized = applied(network, plan)
        model = quantized.compiled()
        return Trial(plan, quantized, model, judge(outputs_of(model, samples.kept), references))

    trial = attempt({site: choices[0] for site, choices in options.items()})
    errors: dict[Site, float] = {}
    if trial.verdict.bound > budget:
        run_seconds = sum(costs.seconds(site, None) for site in all_options)
        count = min(max(int(_PROBING_SECONDS / run_seconds / len(options)), _LEAST_PROBED), _MOST_PROBED)
        some = slice(None, None, max(len(references) // count, 1))
        errors = sensitivities(network, trial.plan, samples.kept[some], references[some], say)
        trial = search(options, errors, trial.verdict, budget, attempt)

    say("Timing")
    times = _timed(source, trial.model, samples.kept[0], must_gain=bool(trial.plan) and target.runs_here)
    modes = {layer: option.encoding.mode for site, option in trial.plan.items() for layer in site.layers}
    floats = [
        FloatLayer(describe(layer.node), _reason(errors.get(site)))
        for site in all_options
        if site not in trial.plan
        for layer in site.layers
    ]
    return Result(network, trial.network, samples, modes, [*floats, *left], budget, trial.verdict, times)


def _reason(squared_error: float | None) -> str:
    if squared_error is None:
        return "int8 would not make it faster"
    return f"int8 would save too little time for an error of {squared_error**0.5:.2g} by itself"


def _timed(source: Model, result: Model, sample: Feeds, must_gain: bool) -> list[float]:
    """A clock never changes the result, but it may refuse one."""
    for _ in range(_TIMINGS):
        before, after = best_seconds([source, result], sample)
        if after <= _SLOWER * before or not must_gain:
            return [before, after]
    raise Error(
        f"in int8 this model takes {after / before:.2g} times as long as in float, so keep it in float; "
        "weights='int8' would still make it smaller"
    )
