"""Finds the fastest plan whose error on the kept samples is within the budget.

The squared errors of the sites roughly add up. So there is a ladder of plans, from the fastest to plain float, on
which each rung gives up the least time for the error that it removes. A few rungs are compiled and measured.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ...runtime.errors import Error
from ...runtime.model import Model
from .judging import Verdict
from .network import Network
from .options import Option, Plan
from .sites import Site

_MOST_TRIALS = 4
# A prediction aims this far inside the budget, and a rung must save this much more to be worth a trial.
_AIM, _WORTHWHILE = 0.97, 1.01


@dataclass(frozen=True)
class Trial:
    plan: Plan
    network: Network
    model: Model
    verdict: Verdict


@dataclass(frozen=True)
class _Rung:
    plan: Plan
    squared_error: float

    @property
    def saving(self) -> float:
        return sum(option.saving for option in self.plan.values())


def search(
    options: Mapping[Site, Sequence[Option]],
    sensitivities: Mapping[Site, float],
    fastest: Verdict,
    budget: float,
    attempt: Callable[[Plan], Trial],
) -> Trial:
    """`fastest` is the verdict on the first option of every site, which is over the budget."""
    ladder = _ladder(options, sensitivities)
    failed, passed, tried = 0, len(ladder), 0
    best, verdict, trials = None, fastest, 0
    while failed + 1 < passed and (best is None or trials < _MOST_TRIALS):
        # The last trial corrects the predictions. Without a pass, each further one aims lower.
        aim = budget * (_AIM if best else _AIM ** (trials + 1))
        allowed = ladder[tried].squared_error * (aim / min(max(verdict.bound, 1e-9), 1)) ** 2
        tried = next((n for n in range(failed + 1, passed) if ladder[n].squared_error <= allowed), passed - 1)
        if best and (
            ladder[tried].squared_error > allowed or ladder[tried].saving < _WORTHWHILE * ladder[passed].saving
        ):
            break
        trial = attempt(ladder[tried].plan)
        verdict = trial.verdict
        trials += 1
        if verdict.bound <= budget:
            best, passed = trial, tried
        else:
            failed = tried
        del trial  # A compiled model, which the next need not sit beside.
    if best is None:
        raise Error(
            f"no quantization meets max_error={budget:g}: even with all but one of its layers in float, the error may "
            f"be {verdict.bound:.2g}; allow that much, or keep the model in float"
        )
    return best


def _ladder(options: Mapping[Site, Sequence[Option]], sensitivities: Mapping[Site, float]) -> list[_Rung]:
    """Without the last rung, on which everything is float."""

    def squared_error(option: Option | None) -> float:
        if option is None:
            return 0
        fastest = options[option.site][0]
        return sensitivities[option.site] * (option.error / fastest.error if fastest.error else 1)

    def worth(step: tuple[Option, Option | None]) -> float:
        old, new = step
        return (squared_error(old) - squared_error(new)) / max(old.saving - (new.saving if new else 0), 1e-15)

    plan = {site: choices[0] for site, choices in options.items()}
    ladder = []
    while plan:
        ladder.append(_Rung(dict(plan), sum(map(squared_error, plan.values()))))
        steps = [
            (old, new) for site, old in plan.items() for new in (*options[site][options[site].index(old) + 1 :], None)
        ]
        old, new = max(steps, key=worth)
        if new:
            plan[old.site] = new
        else:
            del plan[old.site]
    return ladder
