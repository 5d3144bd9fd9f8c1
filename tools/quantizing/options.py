"""The ways in which each site could be quantized, with what each saves and costs."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from .algebra import matmul
from .costs import Costs
from .editing import Editor, Form
from .encodings import Candidate, ErrorModel
from .forms import Encoding, Mode, Quantized, emit
from .layers import Layer
from .network import Network
from .rounding import Grid, round_weights
from .sites import Site

# A smaller saving is within what the model of costs gets wrong.
_LEAST_SAVING = 0.1


@dataclass(frozen=True, eq=False)
class Option:
    """`saving` is in seconds. `error` is a mean square, and compares only with those of the same site."""

    network: Network
    site: Site
    encoding: Encoding
    error: float
    saving: float

    @functools.cached_property
    def forms(self) -> dict[Layer, Form]:
        quantize = self._quantized if self.site.first.groups == 1 else self._quantized_groups
        return {layer: functools.partial(emit, layer, quantize(layer)) for layer in self.site.layers}

    def _quantized(self, layer: Layer) -> Quantized:
        encoding, matrix, moments = self.encoding, layer.matrix(self.network), self.site.moments.get(layer)
        factors, offsets = _by_row(encoding.factors, 1, len(matrix)), _by_row(encoding.offsets, 0, len(matrix))
        grid = Grid(8, None, layer.numpy_dtype) if encoding.mode is Mode.WEIGHTS else Grid(8)
        feedback = moments.centred_feedback if moments else None
        rounded = round_weights(matrix, grid, 1 / factors, np.ones_like(factors), feedback)
        if moments is None:
            return Quantized(encoding, rounded)
        # At the mean input, the result is exactly the float one.
        encoded_mean = moments.mean * factors + offsets
        ours = matmul(encoded_mean[None], rounded.values) * rounded.scales.astype(np.float32)
        return Quantized(encoding, rounded, (matmul(moments.mean[None], matrix) - ours)[0])

    def _quantized_groups(self, layer: Layer) -> Quantized:
        """Each column meets only its own group's channels."""
        assert self.site.ranges and self.encoding.factors is not None
        matrix = layer.matrix(self.network) / _by_weight(self.encoding.factors, layer)
        ones = np.ones(len(matrix), np.float32)
        rounded = round_weights(matrix, Grid(8), ones, ones)
        encoded_mean = _by_weight(self.site.ranges.mean * self.encoding.factors, layer)
        return Quantized(self.encoding, rounded, (encoded_mean * (matrix - rounded.values * rounded.scales)).sum(0))


# The sites that are not in it stay float.
Plan = Mapping[Site, Option]


def options_of(network: Network, site: Site, costs: Costs) -> list[Option]:
    """Those that save time, the fastest first. Each is more accurate than the one before it."""
    in_float = costs.seconds(site, None)
    options: list[Option] = []
    timed = [(costs.seconds(site, candidate.encoding.mode), candidate) for candidate in _candidates(network, site)]
    for time, candidate in sorted(timed, key=lambda pair: pair[0]):
        if time < in_float * (1 - _LEAST_SAVING) and (not options or candidate.error < options[-1].error):
            options.append(Option(network, site, candidate.encoding, candidate.error, in_float - time))
    return options


def applied(network: Network, plan: Plan) -> Network:
    return Editor(network).replace({layer: form for option in plan.values() for layer, form in option.forms.items()})


def _candidates(network: Network, site: Site) -> Iterator[Candidate]:
    first = site.first
    if site.ranges is None:
        if first.groups > 1:
            return
        # Rounding the input as well as the weights about doubles the error, and outliers double it again.
        yield Candidate(Encoding(Mode.WEIGHTS), 1)
        if not (first.is_table or first.is_conv):
            yield Candidate(Encoding(Mode.DYNAMIC), 4)
        return
    model = ErrorModel(site.ranges, [layer.by_channel(network) for layer in site.layers], first)
    yield model.static()
    if not first.is_conv:
        yield model.dynamic()
        yield model.weights_only()


def _by_weight(by_channel: np.ndarray, layer: Layer) -> np.ndarray:
    depth, columns = layer.weights.shape
    by_group = by_channel.reshape(layer.groups, -1).T
    return by_group.repeat(depth // len(by_group), 0).repeat(columns // layer.groups, 1)


def _by_row(by_channel: np.ndarray | None, default: float, depth: int) -> np.ndarray:
    if by_channel is None:
        return np.full(depth, default, np.float32)
    return by_channel.repeat(depth // len(by_channel))
