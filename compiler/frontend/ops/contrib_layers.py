"""The layers that ONNX Runtime's optimisers fuse. They are taken apart again, since fusion here is general."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import clip, equal
from ...ir.builder import check, refusal
from ...ir.dtypes import DType
from ...ir.graph import Value
from ..registry import operator
from ..weights import element_type
from . import activations as a
from .activations import ACTIVATIONS
from .contrib import MICROSOFT, require_integers, require_reals
from .convolutions import conv
from .gathers import gather
from .linear import gemm, matmul
from .normalization import inverse_rms, standardise
from .operands import axis_in, require_one_of, require_rank, require_same_type, require_shape, stretched
from .quantization import dequantize
from .windows import Integers


def _sum(x: Value, *terms: Value | None) -> Value:
    """In the compute type. The terms broadcast to `x`."""
    require_reals(x, *terms)
    total = t.cast(x, x.dtype.compute)
    for term in terms:
        if term is not None:
            total += stretched(t.cast(term, total.dtype), x.shape, "its bias or skip")
    return total


# Activations


@operator("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return t.cast(a.gelu(_sum(x, bias), approximate="none"), x.dtype)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return t.cast(a.gelu(_sum(x, bias), approximate="tanh"), x.dtype)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    require_reals(x)
    return a.swish(x, alpha=alpha)


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    require_rank(x, 1)
    total, half = _sum(x, bias), x.shape[-1] // 2
    check(d.equal(x.shape[-1], 2 * half), "its {} features cannot be halved", x.shape[-1])
    value, gate = (t.narrow(total, x.rank - 1, start, half) for start in (0, half))
    return t.cast(value * a.gelu(gate, approximate="none"), x.dtype)


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(matmul(x, weights), bias)


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value) -> Value:
    require_reals(x)
    require_rank(x, 1)
    return x + require_shape(y, x.shape, "Y") * require_shape(gate, (*x.shape[:-1], 1), "its gate")


# Products


def _activated(x: Value, name: str, parameters: Sequence[float | None]) -> Value:
    require_reals(x)
    further: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
        "": (lambda x: x, {}),
        "clip": (clip, {"low": -float("inf"), "high": float("inf")}),
        "hardswish": (a.hard_swish, {}),
        "selu": (a.selu, {"alpha": 1.6732632, "gamma": 1.050701}),
    }
    require_one_of("activation", name.lower(), ACTIVATIONS | further)
    function, defaults = (ACTIVATIONS | further)[name.lower()]
    given = {key: value for key, value in zip(defaults, parameters, strict=False) if value is not None}
    result: Value = function(x, **defaults | given)
    return result


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Value, w: Value, bias: Value | None = None, residual: Value | None = None,
    *, activation: str = "", activation_params: Sequence[float] = (), auto_pad: str = "NOTSET", group: int = 1,
    kernel_shape: Integers = None, pads: Integers = None, strides: Integers = None, dilations: Integers = None,
) -> Value:  # fmt: skip
    result = conv(
        x, w, bias,
        auto_pad=auto_pad, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides, dilations=dilations,
    )  # fmt: skip
    return t.cast(_activated(_sum(result, residual), activation, activation_params), x.dtype)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Value, b: Value, c: Value | None = None,
    *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0, activation: str = "",
    activation_alpha: float | None = None, activation_beta: float | None = None, activation_gamma: float | None = None,
) -> Value:  # fmt: skip
    product = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(product, activation, [activation_alpha, second])


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    require_reals(a, b)

    def arranged(x: Value, swaps: int, rows_lead: int) -> Value:
        if x.rank < 2:
            return x
        x = t.transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1]) if rows_lead else x
        return t.swap_last_axes(x) if swaps else x

    return matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)) * alpha


# Normalizations


def _affine(x: Value, gain: Value, shift: Value | None) -> Value:
    require_reals(gain)
    return t.cast(_sum(x * stretched(t.cast(gain, x.dtype), x.shape, "its scale"), shift), gain.dtype)


@operator("SimplifiedLayerNormalization")
@operator("SimplifiedLayerNormalization", domain=MICROSOFT)
def simplified_layer_normalization(
    x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = DType.f32
) -> list[Value]:
    wide = _sum(x)
    inverse = inverse_rms(wide, range(axis_in(axis, x.rank), x.rank), epsilon)
    return [_affine(wide * inverse, gain, None), t.cast(inverse, element_type(stash_type, "stash_type"))]


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value, skip: Value, gain: Value, shift: Value | None = None, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    require_rank(x, 1)
    total = _sum(x, bias, skip)
    result, mean, inverse = standardise(total, [x.rank - 1], epsilon)
    return [_affine(result, gain, shift), mean, inverse, t.cast(total, x.dtype)]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    require_rank(x, 1)
    total = _sum(x, bias, skip)
    inverse = inverse_rms(total, [x.rank - 1], epsilon)
    return [
        _affine(total * inverse, gain, None),
        t.full(inverse.shape, 0, inverse.dtype),
        inverse,
        t.cast(total, x.dtype),
    ]


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(x: Value, gain: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5) -> Value:
    """Each run of as many features as there are gains has a norm of its own."""
    require_one_of("activation", activation, ("silu", "swish", "sigmoid"))
    require_rank(x, 1)
    require_rank(gain, 1, 1, "its scale")
    shape = (*x.shape[:-1], x.shape[-1] // gain.shape[0], gain.shape[0])
    runs, gates = (t.reshape(_sum(y), shape) for y in (x, require_shape(gate, x.shape, "its gate")))
    opening = a.sigmoid(gates) if activation == "sigmoid" else a.swish(gates, alpha=1)
    return t.cast(t.reshape(runs * inverse_rms(runs, [x.rank], epsilon) * _sum(gain) * opening, x.shape), x.dtype)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Value, segment_ids: Value | None, words: Value, places: Value, segments: Value | None,
    gain: Value, shift: Value, mask: Value | None = None, positions: Value | None = None,
    *, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> list[Value]:  # fmt: skip
    del mask_index_type  # It only tells shape inference whether there is a second output.
    require_integers(ids, segment_ids, mask, positions)
    require_rank(ids, 2, 2, "input_ids")
    require_rank(words, 2, 2, "word_embedding")
    require_same_type(words, places, segments, gain, shift)
    if (segment_ids is None) != (segments is None):
        raise refusal("its segment_ids and segment_embedding go together")
    terms = [gather(places, t.iota(ids.shape[1:], 0) if positions is None else positions, axis=0)]
    if segments is not None and segment_ids is not None:
        terms.append(gather(segments, segment_ids, axis=0))
    total = _sum(gather(words, ids, axis=0), *terms)
    return [_affine(standardise(total, [2], epsilon)[0], gain, shift), _lengths(mask, ids), t.cast(total, words.dtype)]


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    ids: Value, segment_ids: Value | None, words: Value, places: Value, segments: Value | None,
    gain: Value, shift: Value, mask: Value | None,
    word_scale: Value, place_scale: Value, segment_scale: Value | None, gain_scale: Value, shift_scale: Value,
    word_zero: Value, place_zero: Value, segment_zero: Value | None, gain_zero: Value, shift_zero: Value,
    *, epsilon: float = 1e-12,
) -> list[Value]:  # fmt: skip
    require_integers(ids, segment_ids, mask)
    require_rank(ids, 2, 2, "input_ids")
    require_rank(words, 2, 2, "word_embedding")
    lookups = [(words, ids, word_scale, word_zero), (places, t.iota(ids.shape[1:], 0), place_scale, place_zero)]
    if segments is not None and segment_ids is not None and segment_scale is not None and segment_zero is not None:
        lookups.append((segments, segment_ids, segment_scale, segment_zero))
    elif segments is not None or segment_ids is not None:
        raise refusal("its segments need ids, a table, a scale and a zero point")
    total = _sum(*(dequantize(gather(table, which, axis=0), scale, zero) for table, which, scale, zero in lookups))
    gain, shift = dequantize(gain, gain_scale, gain_zero), dequantize(shift, shift_scale, shift_zero)
    return [_affine(standardise(total, [2], epsilon)[0], gain, shift), _lengths(mask, ids)]


def _lengths(mask: Value | None, ids: Value) -> Value:
    if mask is None:
        return t.full(ids.shape[:1], 0, DType.i32)
    is_token = equal(require_shape(mask, ids.shape, "its mask"), 1)
    return t.squeeze(t.reduce("add", t.cast(is_token, DType.i32), [1]), [1])
