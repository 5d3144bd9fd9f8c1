"""`tensorkiln.quantize`."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from onnx import ModelProto, TensorProto

from ...compiler.frontend.ordering import describe
from ...compiler.frontend.reading import Source
from ...runtime.errors import Error, InputError
from ...targets.registry import find_targets
from ..wording import counted
from .budgeted import quantize_within
from .judging import best_seconds, judge, outputs_of
from .layers import FloatLayer, Layer, find_layers, refuse_quantized
from .network import Network
from .opsets import BY_CHANNEL, IN_BLOCKS, raise_opset
from .report import Result
from .samples import Feeds, Samples, input_ports, prepare
from .sites import Progress
from .weight_only import quantize_weights

DEFAULT_ERROR = 0.05
_LEAST_SAMPLES = 8
_BITS = {"int8": 8, "int4": 4}


def quantize(
    source: Source,
    samples: Iterable[Feeds] | Feeds | None = None,
    *,
    max_error: float | None = None,
    weights: str | None = None,
    target: str = "host",
) -> ModelProto:
    """Quantize an ONNX model, given as a path, as bytes or as a `ModelProto`, which is left as it is.

    `samples` are typical feeds, without labels. By them, each layer becomes int8 or stays float, for the most speed on
    the `target` within `max_error`: the relative L2 error of the worst float output, by default 0.05.

    `weights="int8"` or `"int4"` quantizes only the weights, all of them, as suits a language model. It needs no
    samples, but rounds better with them. A `max_error` is then only checked.
    """
    result = Request(samples, max_error, weights, target).run(Network.read(source), lambda _: None, is_reported=False)
    if not result.modes:
        warnings.warn("no layer of this model would be faster in int8, so it stays in float", stacklevel=2)
    return result.network.whole()


@dataclass(frozen=True)
class Request:
    """The arguments of `quantize`."""

    samples: Iterable[Feeds] | Feeds | None
    max_error: float | None
    weights: str | None
    target: str

    def __post_init__(self) -> None:
        if self.weights not in (None, *_BITS):
            raise Error(f"weights must be 'int8' or 'int4', not {self.weights!r}")
        if self.max_error is not None and not _is_positive(self.max_error):
            raise Error(f"max_error must be a positive number, such as 0.05 for 5%, not {self.max_error!r}")
        if self.samples is None and self._has_budget:
            raise InputError(
                f"measuring the error needs samples: give at least {_LEAST_SAMPLES} typical inputs, "
                "or ask only for weights of int8 or int4"
            )

    @property
    def _has_budget(self) -> bool:
        return self.weights is None or self.max_error is not None

    def run(self, network: Network, say: Progress, is_reported: bool) -> Result:
        """The network is brought to the opset of the result."""
        target = find_targets(self.target)[0]
        refuse_quantized(network)
        samples = Samples([], [])
        if self.samples is not None:
            samples = prepare(self.samples, input_ports(network.model.graph), _LEAST_SAMPLES)
            _require_enough(samples, _LEAST_SAMPLES if self._has_budget else 1)
        raise_opset(network, _opset_for(find_layers(network)[0], self.weights))
        layers, left = find_layers(network)
        if self.weights is None:
            return quantize_within(float(self.max_error or DEFAULT_ERROR), network, layers, left, samples, target, say)

        left += (FloatLayer(describe(x.node), "it is too small to gain anything") for x in layers if _is_depthwise(x))
        layers = [layer for layer in layers if not _is_depthwise(layer)]
        quantized, modes = quantize_weights(network, layers, _BITS[self.weights], samples.calibration, say)
        result = Result(network, quantized, samples, modes, left, self.max_error)
        if samples.kept and (is_reported or self.max_error):
            say("Comparing it with the source")
            result = _measured(result)
        if self.max_error and result.verdict and result.verdict.bound > self.max_error:
            remedy = "allow that much, or try weights='int8'" if self.weights == "int4" else "allow that much"
            raise Error(
                f"with {self.weights} weights the error may be {result.verdict.bound:.2g}, "
                f"over max_error={self.max_error:g}; {remedy}"
            )
        return result


def _is_depthwise(layer: Layer) -> bool:
    return layer.groups == layer.channels > 1


def _is_positive(number: object) -> bool:
    return isinstance(number, numbers.Real) and not isinstance(number, bool) and 0 < float(number) < math.inf


def _require_enough(samples: Samples, least: int) -> None:
    if (count := len(samples.calibration) + len(samples.kept)) < least:
        raise InputError(f"{counted(count, 'sample')} cannot calibrate a model; give at least {least}, and better 32")


def _opset_for(layers: Sequence[Layer], weights: str | None) -> int:
    return IN_BLOCKS if weights or any(layer.dtype != TensorProto.FLOAT for layer in layers) else BY_CHANNEL


def _measured(result: Result) -> Result:
    models, kept = [result.source.compiled(), result.network.compiled()], result.samples.kept
    verdict = judge(outputs_of(models[1], kept), outputs_of(models[0], kept))
    return replace(result, verdict=verdict, seconds=best_seconds(models, kept[0]))
