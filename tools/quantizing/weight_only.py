"""Quantizes the weights alone, in blocks, one site at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from ...runtime.pages import release_file_pages
from .editing import Editor
from .forms import Encoding, Mode, Quantized, emit
from .layers import Layer, Weights
from .network import Network
from .rounding import Feedback, Grid, round_weights
from .samples import Feeds
from .sites import Progress, Site, calibrated, find_sites

BLOCK = 32
# Where a norm has the gain that it multiplies its result by.
_GAIN_INPUTS = {
    "Mul": (0, 1),
    "LayerNormalization": (1,),
    "RMSNormalization": (1,),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2,),
    "SkipSimplifiedLayerNormalization": (2,),
}
_MOST_IMBALANCE = 4
# The weights whose scales float16 holds well.
_LEAST_FOR_HALF, _MOST_FOR_HALF = 2.0**-10, 2.0**10
_SAMPLED_COLUMNS = 2048


def quantize_weights(
    network: Network, layers: Sequence[Layer], bits: int, samples: Sequence[Feeds], say: Progress
) -> tuple[Network, dict[Layer, Mode]]:
    makers = {name: node for node in network.model.graph.node for name in node.output}
    tensors = {tensor.name: tensor for tensor in network.model.graph.initializer}
    products = find_sites([layer for layer in layers if not layer.is_table])
    tables = find_sites([layer for layer in layers if layer.is_table])
    # Smaller tables hold positions or rotations, which every token depends on. They take little room in bytes.
    vocabulary = max((math.prod(site.first.weights.shape) for site in tables), default=0)
    total = len({layer.weights for layer in layers})

    done: dict[Weights, Quantized] = {}
    # Tables go last, so that a tied one takes what was chosen for its head.
    for site in calibrated(network, [*products, *tables], samples, say):
        say(f"Rounding weights: {len(done)} of {total}")
        if pending := list({layer.weights: layer for layer in site.layers if layer.weights not in done}.values()):
            is_small_table = site.first.is_table and math.prod(site.first.weights.shape) < vocabulary
            needs_bytes = site.first.is_conv or is_small_table
            sizes = _input_sizes(network, site, makers, tensors)
            done |= _quantize_site(network, site, pending, 8 if needs_bytes else bits, sizes)
    forms = {layer: functools.partial(emit, layer, done[layer.weights]) for layer in layers}
    return Editor(network).replace(forms), {layer: done[layer.weights].encoding.mode for layer in layers}


def _input_sizes(
    network: Network, site: Site, makers: Mapping[str, NodeProto], tensors: Mapping[str, TensorProto]
) -> np.ndarray | None:
    """How large each channel of a matmul's input is: by the samples, or else by the gain of the norm that made it."""
    if site.moments:
        return np.asarray(np.sqrt(site.moments[site.first].second.diagonal()))
    maker = makers.get(site.first.node.input[0])
    names = [maker.input[place] for place in _GAIN_INPUTS.get(maker.op_type, ())] if maker else []
    gains = (tensors[name] for name in names if name in tensors)
    gain = next((x for x in gains if list(x.dims) == [site.first.weights.shape[0]]), None)
    return None if gain is None else np.abs(network.array(gain).astype(np.float32))


def _quantize_site(
    network: Network, site: Site, layers: Sequence[Layer], bits: int, sizes: np.ndarray | None
) -> dict[Weights, Quantized]:
    matrices = [layer.matrix(network) for layer in layers]
    sampled = [x[:, :: max(x.shape[1] // _SAMPLED_COLUMNS, 1)].astype(np.float32, order="C") for x in matrices]
    if bits == 4:
        sizes = _floored(np.ones(len(sampled[0]), np.float32) if sizes is None else sizes)
        encoding = Encoding(Mode.FOUR_BIT_WEIGHTS, _balancing_factors(sizes, np.hstack(sampled), site.first))
    else:
        encoding = Encoding(Mode.WEIGHTS)
    feedbacks = {moments: Feedback.of(moments.second, moments.count) for moments in set(site.moments.values())}

    done = {}
    for layer, matrix, part in zip(layers, matrices, sampled, strict=True):
        ones = np.ones(len(matrix), np.float32)
        factors = ones if encoding.factors is None else 1 / encoding.factors
        importance = np.square(sizes) if bits == 4 and sizes is not None else ones
        feedback = feedbacks[site.moments[layer]] if site.moments else None
        rounded = round_weights(matrix, _grid(layer, bits, part), factors, importance, feedback)
        done[layer.weights] = Quantized(encoding, rounded)
        release_file_pages(matrix)
    return done


def _floored(sizes: np.ndarray) -> np.ndarray:
    return np.asarray(sizes + 0.1 * sizes.mean() + np.finfo(np.float32).eps)


def _balancing_factors(input_sizes: np.ndarray, weights: np.ndarray, layer: Layer) -> np.ndarray:
    """Rows that are small, or that meet large inputs, grow so as to get finer steps, and their inputs shrink to match.

    This is the idea of AWQ (Lin et al., 2023). No factor is over 1, so an input of half precision cannot overflow.
    """
    factors = np.sqrt(_floored(np.sqrt(np.square(weights).mean(1))) / input_sizes)
    factors = np.clip(factors / np.median(factors), 1 / _MOST_IMBALANCE, _MOST_IMBALANCE)
    return np.asarray(factors / factors.max()).astype(layer.numpy_dtype).astype(np.float32)


def _grid(layer: Layer, bits: int, weights: np.ndarray) -> Grid:
    if layer.is_conv:
        return Grid(8, None, layer.numpy_dtype)
    largest = np.abs(weights).max(0)
    fits_half = np.median(largest) > _LEAST_FOR_HALF and largest.max() < _MOST_FOR_HALF
    is_halved = layer.dtype == TensorProto.FLOAT and fits_half
    return Grid(bits, BLOCK, np.dtype(np.float16) if is_halved else layer.numpy_dtype)
