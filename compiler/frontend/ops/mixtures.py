"""ONNX Runtime's mixtures of experts: each token takes a weighted sum of a few of many two-layer networks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import clip, maximum, minimum, where
from ...ir.builder import refusal
from ...ir.dims import Dim, Shape
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.packed import Unpack
from ...ir.primitives import Elements, Reshape, Transpose
from ...ir.quantized import Dequantize
from ...ir.scalars import const
from ...ir.types import TensorType
from ..registry import operator
from .activations import gelu, relu, swish
from .contrib import MICROSOFT, refuse_unless_absent, require_reals
from .experts import Experts, multiply_by_chosen
from .gathers import gather_elements
from .normalization import softmax
from .operands import require_one_of, require_rank, require_shape
from .packed_weights import FIELD_TYPES, zero_points_of
from .sorting import top_k

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": relu,
    "gelu": functools.partial(gelu, approximate="tanh"),
    "silu": functools.partial(swish, alpha=1),
    "identity": lambda x: x,
}
_SEPARATE, _INTERLEAVED, _CONCATENATED = range(3)
_COLUMNS_LAST = Transpose((0, 2, 1))


@dataclass(frozen=True)
class _Activation:
    name: str
    fusion: int
    alpha: float
    beta: float
    limit: float

    def features_for(self, width: Dim) -> Dim:
        """How many the first layer must make."""
        require_one_of("activation_type", self.name, [*_ACTIVATIONS, "swiglu"])
        require_one_of("swiglu_fusion", self.fusion, (_SEPARATE, _INTERLEAVED, _CONCATENATED))
        return 2 * width if self.name == "swiglu" and self.fusion != _SEPARATE else width

    def __call__(self, x: Value, linear: Value | None = None) -> Value:
        """Of [tokens, choices, features]. `linear` is the result of a third layer, which `x` gates."""
        if self.name != "swiglu":
            return _ACTIVATIONS[self.name](x) * (1 if linear is None else linear)
        if (linear is None) == (self.fusion == _SEPARATE):
            raise refusal("its SwiGLU needs fc3_experts_weights exactly when swiglu_fusion is 0")
        if linear is None:
            shape = (*x.shape[:2], x.shape[2] // 2)
            second, step = (d.dim(1), 2) if self.fusion == _INTERLEAVED else (shape[2], 1)
            x, linear = (t.strided(x, [0, 0, start], [1, 1, step], shape) for start in (0, second))
        return swish(minimum(x, self.limit), alpha=self.alpha) * (clip(linear, -self.limit, self.limit) + self.beta)


def _tokens(x: Value, router: Value) -> tuple[Value, Value]:
    """[tokens, features] and [tokens, experts]."""
    require_reals(x, router)
    require_rank(x, 2, 3)
    require_rank(router, 2, 2, "router_probs")
    count = d.product(x.shape[:-1])
    router = require_shape(router, (count, router.shape[1]), "router_probs")
    return t.reshape(x, (count, x.shape[-1])), t.cast(router, DType.f32)


def _choose(router: Value, count: int) -> Value:
    if count < 1:
        raise refusal("its k must be positive")
    return top_k(router, t.constant([count]), axis=1)[1]


def _mix(tokens: Value, choices: Value, shares: Value, layers: Sequence[Experts], activation: _Activation) -> Value:
    """`layers` are the first, the last and any third."""
    first, last, *third = layers
    hidden = activation(*(multiply_by_chosen(tokens, layer, choices) for layer in (first, *third)))
    uses = choices.tensor.size
    results = multiply_by_chosen(t.reshape(hidden, (uses, hidden.shape[2])), last, t.reshape(choices, (uses, 1)))
    results = t.reshape(results, (*choices.shape, tokens.shape[1]))
    return t.reduce("add", results * t.unsqueeze(t.cast(shares, results.dtype), [2]), [1])


def _layer_shapes(tokens: Value, router: Value, last_size: Dim, activation: _Activation) -> list[Shape]:
    """[experts, N, K]. Old files state the last two extents in the other order, though their bytes are the same."""
    experts, features = router.shape[1], tokens.shape[1]
    width = last_size // (experts * features)
    return [(experts, activation.features_for(width), features), (experts, features, width), (experts, width, features)]


@operator("MoE", domain=MICROSOFT)
def mixture_of_experts(
    x: Value, router: Value, first: Value, first_bias: Value | None, last: Value, last_bias: Value | None = None,
    third: Value | None = None, third_bias: Value | None = None,
    *, k: int = 1, normalize_routing_weights: int = 0, use_sparse_mixer: int = 0, activation_type: str = "relu",
    swiglu_fusion: int = 0, activation_alpha: float = 1, activation_beta: float = 0, swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Value:  # fmt: skip
    refuse_unless_absent(use_sparse_mixer=use_sparse_mixer, swiglu_limit_after_activation=swiglu_limit_after_activation)
    require_reals(first, last, third, first_bias, last_bias, third_bias)
    activation = _Activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    tokens, router = _tokens(x, router)
    shapes = _layer_shapes(tokens, router, last.tensor.size, activation)
    layers = [
        Experts((shape[0], shape[2], shape[1]), [t.reshape(weights, shape)], _COLUMNS_LAST.of, bias)
        for shape, weights, bias in zip(shapes, (first, last, third), (first_bias, last_bias, third_bias), strict=True)
        if weights is not None
    ]
    choices = _choose(router, k)
    if normalize_routing_weights:
        shares = softmax(gather_elements(router, choices, axis=1), [1])
    else:
        shares = gather_elements(softmax(router, [1]), choices, axis=1)
    return t.cast(t.reshape(_mix(tokens, choices, shares, layers, activation), x.shape), x.dtype)


def _quantized_layer(
    shape: Shape, bits: int, packed: Value, scales: Value | None, zero_points: Value | None, bias: Value | None
) -> Experts:
    """The weights stay packed."""
    require_one_of("expert_weight_bits", bits, FIELD_TYPES)
    if scales is None or d.product(shape).value in (None, 0) or packed.dtype is not DType.u8:
        raise refusal("each of its layers needs scales, and weights of a fixed size in bytes")
    require_reals(scales, bias)
    experts, columns, depth = map(int, shape)
    blocks = (scales.tensor.size.value or 0) // (experts * columns)
    if not blocks or depth % blocks or depth * bits % 8:
        raise refusal(f"its scales must cut each row of {depth} weights into equal blocks, and a row must fill bytes")
    stored = [t.reshape(packed, [experts * columns * depth * bits // 8]), t.reshape(scales, (experts, columns, blocks))]
    if zero_points is not None:
        rows, length = (experts * columns, blocks) if zero_points.rank == 3 else (experts, columns)
        stored.append(t.reshape(zero_points_of(zero_points, rows, length, bits), (experts, columns, blocks)))

    def decode(fields: Elements, steps: Elements, zeros: Elements | None = None) -> Elements:
        type = TensorType(FIELD_TYPES[bits], shape)
        values = Unpack(type).of(fields) if bits < 8 else Reshape(shape).of(fields)
        middle = Elements(replace(steps.type, dtype=DType.u8), lambda _: const(2 ** (bits - 1), DType.u8))
        return _COLUMNS_LAST.of(Dequantize(bits, depth // blocks, axis=2).of(values, zeros or middle, steps))

    return Experts(d.shape_of((experts, depth, columns)), stored, decode, bias)


@operator("QMoE", domain=MICROSOFT)
def quantized_mixture_of_experts(
    x: Value, router: Value, first: Value, first_scales: Value, first_bias: Value | None,
    last: Value, last_scales: Value, last_bias: Value | None = None,
    third: Value | None = None, third_scales: Value | None = None, third_bias: Value | None = None,
    first_zeros: Value | None = None, last_zeros: Value | None = None, third_zeros: Value | None = None,
    router_weights: Value | None = None, *float_scales: Value | None,
    k: int = 1, normalize_routing_weights: int = 0, use_sparse_mixer: int = 0, activation_type: str = "relu",
    swiglu_fusion: int = 0, activation_alpha: float = 1, activation_beta: float = 0, swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0, expert_weight_bits: int = 4, fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0, fc3_expert_weight_bits: int = 0, block_size: int = 0, quant_type: str = "int",
    accuracy_level: int = 0, weights_prepacked: int = -1,
) -> Value:  # fmt: skip
    del block_size, accuracy_level  # The scales' shape gives the one, and float32 meets the other.
    refuse_unless_absent(use_sparse_mixer=use_sparse_mixer, swiglu_limit_after_activation=swiglu_limit_after_activation)
    if quant_type != "int" or float_scales or weights_prepacked == 1:
        raise refusal("its weights are in a GPU's format; build the model for the CPU")
    activation = _Activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    tokens, router = _tokens(x, router)
    bits = [n or expert_weight_bits for n in (fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)]
    require_one_of("expert_weight_bits", bits[1], FIELD_TYPES)
    shapes = _layer_shapes(tokens, router, last.tensor.size * (8 // bits[1]), activation)
    layers = [
        _quantized_layer(shapes[0], bits[0], first, first_scales, first_zeros, first_bias),
        _quantized_layer(shapes[1], bits[1], last, last_scales, last_zeros, last_bias),
    ]
    if third is not None:
        layers.append(_quantized_layer(shapes[2], bits[2], third, third_scales, third_zeros, third_bias))

    choices = _choose(router, k)
    if router_weights is None:
        # ONNX Runtime's CPU kernel normalises these whatever the attribute says.
        shares = softmax(gather_elements(router, choices, axis=1), [1])
    else:
        require_reals(router_weights)
        given = t.cast(require_shape(router_weights, router.shape, "router_weights"), DType.f32)
        shares = gather_elements(given, choices, axis=1)
        if normalize_routing_weights:
            total = t.reduce("add", shares, [1])
            shares = where(abs(total) > 0, shares / total, 0)
        shares = maximum(shares, 0)
    return t.cast(t.reshape(_mix(tokens, choices, shares, layers, activation), x.shape), x.dtype)
