"""Building the same nodes once for each value that a rank or a length may have in a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from ...runtime.errors import ModelError
from ..ir.builder import new_region
from ..ir.control import Check
from ..ir.graph import Value
from ..ir.limits import LimitError
from ..ir.types import Type

Case = TypeVar("Case")
# Provided for where nothing bounds a rank.
MAX_OPEN_RANK = 5


def working_cases(cases: Iterable[Case], build: Callable[[Case], list[Value]]) -> dict[Case, list[Type]]:
    """The types of the results in each case that can work, found by building it and throwing that away."""
    working: dict[Case, list[Type]] = {}
    failing: dict[Case, list[Type]] = {}
    errors = []
    for case in cases:
        with new_region() as trial:
            try:
                types = [value.type for value in build(case)]
                fails = any(isinstance(x.primitive, Check) and x.primitive.condition == 0 for x in trial.nodes)
                (failing if fails else working)[case] = types
            except LimitError:
                raise
            except ModelError as error:
                errors.append(error)
        trial.discard()
    if not working and not failing:
        raise errors[-1]
    return working or dict([next(iter(failing.items()))])
