"""The transforms of minimal filtering along one axis, for three taps.

The correlation is evaluated at 0, at pairs of opposite points, and at infinity, in that order. A pair shares
its even and its odd part, which halves the arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from ....compiler.ir.arithmetic import fma
from ....compiler.ir.scalars import Expr

TAPS = 3


@dataclass(frozen=True)
class ToomCook:
    """From `inputs` neighbours, by as many products, to `outputs` results."""

    pairs: tuple[float, ...]

    @property
    def inputs(self) -> int:
        return 2 * len(self.pairs) + 2

    @property
    def outputs(self) -> int:
        return self.inputs - TAPS + 1

    @property
    def filter_matrix(self) -> np.ndarray:
        points = [0, *(sign * point for point in self.pairs for sign in (1, -1))]
        finite = [np.power(p, range(TAPS)) / np.prod([p - other for other in points if other != p]) for p in points]
        return np.array([*finite, np.eye(TAPS)[-1]])

    def of_data(self, x: Sequence[Expr]) -> list[Expr]:
        squares = [point * point for point in self.pairs]
        middle = []
        for point in self.pairs:
            others = polyfromroots([square for square in squares if square != point * point])
            even, odd = _weighted(others, x[2:-1:2]), _weighted(others, x[1:-1:2])
            middle += [_weighted([point, 1], [odd, even]), _weighted([-point, 1], [odd, even])]
        return [_weighted(polyfromroots(squares), x[::2]), *middle, _weighted(polyfromroots(squares), x[1::2])]

    def of_products(self, m: Sequence[Expr]) -> list[Expr]:
        pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
        results = []
        for power in range(self.outputs):
            parts = [a - b if power % 2 else a + b for a, b in pairs]
            ends = [m[0]] if power == 0 else [m[-1]] if power == self.outputs - 1 else []
            results.append(_weighted([point**power for point in self.pairs] + [1] * len(ends), parts + ends))
        return results

    def finished(self, result: Expr) -> Expr:
        """After `of_products` along both axes."""
        return result


@dataclass(frozen=True)
class _WholeToomCook(ToomCook):
    """In integers, and exact. Transformed bytes fit 16 bits: data grows 100 times at most, and filters 144 times.

    Each axis multiplies the result by 24. Sums wrap at 32 bits, and that does no harm to a result under 2**25:
    a factor of 9 has an inverse, and only the factor of 64 costs bits.
    """

    @property
    def filter_matrix(self) -> np.ndarray:
        # The last row would overflow, so `of_products` makes up for it.
        return np.asarray(np.rint(super().filter_matrix * np.array([24] * 5 + [6])[:, None]))

    def of_products(self, m: Sequence[Expr]) -> list[Expr]:
        return super().of_products([*m[:-1], m[-1] * 4])

    def finished(self, result: Expr) -> Expr:
        return (result * pow(9, -1, 2**32)) >> 6


def _weighted(weights: Iterable[float], terms: Sequence[Expr]) -> Expr:
    *others, (weight, total) = zip(map(float, weights), terms, strict=True)
    total = total if weight == 1 else total * weight
    for weight, term in others:
        total = total + term if weight == 1 else total - term if weight == -1 else fma(term, weight, total)
    return total


F2 = ToomCook((1,))
# These points lose about half as much accuracy as the usual 1 and 2, and are still exact in binary.
F4 = ToomCook((0.625, 1.5))
WHOLE_F4 = _WholeToomCook((1, 2))
WHOLE_RESULT_LIMIT = 2**25
