"""The operators that onnxruntime-genai's builder writes for hybrid models and mixtures, against ONNX Runtime."""

import numpy as np
import pytest
import tensorkiln
from contrib_nodes import Fixed, build, check, integers
from one_node import between
from support import assert_close, normal, oracle, run

EXPERTS, FEATURES, WIDTH = 5, 64, 32
TOKENS, ROUTER = normal(2, 7, FEATURES), normal(14, EXPERTS)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}


def test_causal_convolutions():
    weights = Fixed(normal(6, 1, 3)), Fixed(normal(6))
    check("CausalConvWithState", normal(2, 6, 5), *weights, normal(2, 6, 2), outputs=2, activation="silu")
    check(
        "CausalConvWithState", normal(2, 1, 2, 3), *weights, normal(2, 4, 2, 3), outputs=2, channels_last=1, dilation=2
    )


@pytest.mark.parametrize(("queries", "keys", "states"), [(2, 2, 4), (4, 2, 2), (4, 1, 2)])
def test_linear_attention(queries, keys, states):
    q, k, v = normal(2, 5, queries * 8), normal(2, 5, keys * 8, seed=1) / 3, normal(2, 5, states * 20)
    gates = -abs(normal(2, 5, states)), abs(normal(2, 5, states, seed=1))
    heads = {"q_num_heads": queries, "kv_num_heads": states}
    check("LinearAttention", q, k, v, normal(2, states, 8, 20), *gates, outputs=2, **heads)


def test_gates():
    x, y = normal(2, 5, 24), normal(2, 5, 24, seed=1)
    check("LinearAttentionGate", 30 * x, Fixed(normal(24)), Fixed(normal(24, seed=1)), y, outputs=2)
    check("GatedRMSNorm", x, Fixed(normal(8)), y, epsilon=0.1)
    check("GatedAdd", x, y, normal(2, 5, 1))


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (normal(2, 5, 48), {"num_heads": 2, "rotary_embedding_dim": 16, "mrope_layout": 1, "scale": 0.5}),
        (normal(2, 3, 5, 16), {"interleaved": 1}),
    ],
)
def test_multimodal_rotary_embedding(x, attributes):
    tables = (Fixed(normal(9, 8, seed=seed)) for seed in range(2))
    check("MRotaryEmbedding", x, between(0, 9, 3, 2, 5), *tables, mrope_section=[5, 2, 1], **attributes)


def layer(columns, depth):
    return Fixed(normal(EXPERTS, columns, depth) / 4), Fixed(normal(EXPERTS, columns))


@pytest.mark.parametrize(
    ("columns", "attributes"),
    [
        (WIDTH, {"activation_type": "gelu", "k": 2}),
        (2 * WIDTH, SWIGLU | {"swiglu_limit": 2.0, "k": 3, "normalize_routing_weights": 1}),
    ],
)
def test_a_mixture(columns, attributes):
    check("MoE", TOKENS, ROUTER, *layer(columns, FEATURES), *layer(FEATURES, WIDTH), **attributes)


@pytest.mark.long
def test_each_way_to_store_a_gate_gives_the_same_mixture():
    gate, linear = (normal(EXPERTS, WIDTH, FEATURES, seed=seed) / 4 for seed in range(2))

    def mixture(fusion, first, third=None):
        operands = Fixed(first.reshape(EXPERTS, -1, FEATURES)), None, *layer(FEATURES, WIDTH), third
        return build("MoE", TOKENS, ROUTER, *operands, k=2, **SWIGLU | {"swiglu_fusion": fusion})

    expected = oracle(*mixture(1, np.stack([gate, linear], 2)))
    assert_close(run(*mixture(2, np.stack([gate, linear], 1))), expected)
    assert_close(run(*mixture(0, gate, Fixed(linear))), expected)


def quantized_mixture(bits, block, has_zero_points, *router_weights, **attributes):
    layers, zero_points = [], []
    for columns, depth in (2 * WIDTH, FEATURES), (FEATURES, WIDTH):
        scales = (EXPERTS, columns, depth // block) if block else (EXPERTS, columns)
        layers += integers(EXPERTS, columns, depth * bits // 8), normal(*scales) / 2**bits, normal(EXPERTS, columns)
        zero_points.append(Fixed(integers(*scales[:-1], -(-scales[-1] * bits // 8))) if has_zero_points else None)
    operands = *map(Fixed, layers), None, None, None, *zero_points, None, *router_weights
    attributes |= {"block_size": block} if block else {}
    return build("QMoE", TOKENS, ROUTER, *operands, k=2, expert_weight_bits=bits, **SWIGLU, **attributes)


@pytest.mark.parametrize(
    ("bits", "block", "has_zero_points"),
    [
        (4, 32, False),
        (8, 0, False),
        *(pytest.param(*case, marks=pytest.mark.long) for case in [(4, 16, True), (2, 16, True), (4, 0, True)]),
    ],
)
def test_a_quantized_mixture(bits, block, has_zero_points):
    model, feeds = quantized_mixture(bits, block, has_zero_points)
    assert_close(run(model, feeds), oracle(model, feeds))


def test_a_mixture_that_chooses_by_one_score_and_weighs_by_another():
    model, feeds = quantized_mixture(4, 0, False, normal(14, EXPERTS, seed=1), normalize_routing_weights=1)
    assert_close(run(model, feeds), oracle(model, feeds))


def test_a_mixture_for_a_gpu_is_refused():
    with pytest.raises(tensorkiln.Error, match="build the model for the CPU"):
        run(*quantized_mixture(4, 32, False, weights_prepacked=1))
