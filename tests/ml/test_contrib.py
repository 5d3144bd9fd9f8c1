"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
import tensorkiln
from contrib_nodes import Fixed, build, check, integers
from support import Graph, assert_close, kernels_of, normal, oracle, run
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import host_target

X = normal(2, 5, 24)
FLAGS = np.int32([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])

# Layers


@pytest.mark.parametrize(
    ("op", "operands"), [("Gelu", []), ("BiasGelu", [normal(24)]), ("FastGelu", [normal(24)]), ("QuickGelu", [])]
)
def test_gelus(op, operands):
    check(op, X, *operands)


def test_fused_products():
    w, residual = Fixed(normal(4, 2, 3)), normal(2, 4, 24)
    check(
        "FusedConv",
        normal(2, 2, 24),
        w,
        normal(4),
        residual,
        pads=[1, 1],
        activation="Clip",
        activation_params=[-1.0, 2.0],
    )
    check(
        "FusedGemm", X[0], normal(3, 24), normal(3), transB=1, alpha=0.5, activation="LeakyRelu", activation_alpha=0.2
    )
    check("FusedMatMul", normal(5, 2, 24), normal(2, 3, 24), transBatchA=1, transB=1, alpha=0.5)


def test_normalizations():
    gain, shift, bias = (normal(24, seed=seed) for seed in range(3))
    check("SimplifiedLayerNormalization", X, gain, domain="", outputs=2, epsilon=0.1)
    for op, operands in ("SkipLayerNormalization", [shift, bias]), ("SkipSimplifiedLayerNormalization", [bias]):
        model, feeds = build(op, X, normal(5, 24), gain, *operands, outputs=4, epsilon=0.1)
        del model.graph.output[1:3]
        model.graph.node[0].output[1:3] = "", ""
        assert_close(run(model, feeds), oracle(model, feeds))


def test_embeddings():
    ids, tables = np.int32([[1, 0, 6, 2, 2], [3, 4, 5, 0, 0]]), [Fixed(normal(rows, 8)) for rows in (7, 6, 2)]
    check("EmbedLayerNormalization", ids, FLAGS, *tables, Fixed(normal(8)), Fixed(normal(8, seed=1)), FLAGS, outputs=3)
    tables = [Fixed(integers(*shape)) for shape in ((7, 8), (6, 8), (2, 8), (8,), (8,))]
    check("QEmbedLayerNormalization", ids, FLAGS, *tables, FLAGS, *[0.01] * 5, *[np.uint8(120)] * 5, outputs=2)


# Attention


@pytest.mark.parametrize(
    "mask", [FLAGS, np.int32([3, 5]), np.int32([4, 5, 1, 0]), np.tri(5, dtype=np.int32)[None].repeat(2, 0)]
)
def test_attention_masks(mask):
    check("Attention", X, Fixed(normal(24, 28) / 4), normal(28), mask, num_heads=2, qkv_hidden_sizes=[8, 8, 12])


def test_attention_with_a_past():
    operands = X, Fixed(normal(24, 24) / 4), normal(24), None, normal(2, 2, 2, 3, 4)
    check("Attention", *operands, num_heads=2, unidirectional=1, scale=0.3, outputs=2)


def test_quantized_attention():
    operands = integers(2, 5, 24), Fixed(integers(24, 24)), normal(24), 0.01, 0.003, FLAGS, np.uint8(120), np.uint8(130)
    check("QAttention", *operands, num_heads=2)


def test_multi_head_attention():
    k, v, pasts = normal(2, 3, 24), normal(2, 3, 24, seed=1), [normal(2, 3, 2, 8, seed=seed) for seed in (0, 1)]
    check(
        "MultiHeadAttention",
        X[:, :3],
        k,
        v,
        normal(72),
        FLAGS,
        normal(2, 1, 3, 5),
        *pasts,
        num_heads=3,
        outputs=3,
        unidirectional=1,
    )
    check("MultiHeadAttention", X, *pasts, normal(72), num_heads=3)


ANGLES = normal(12, 8)
TABLES = Fixed(np.cos(ANGLES)), Fixed(np.sin(ANGLES))


def grouped_operands(batch, queries, room, lengths, packed=False):
    q, k, v = (normal(batch, queries, heads * 16, seed=seed) for seed, heads in enumerate((4, 2, 2)))
    pasts = [normal(batch, 2, room, 16, seed=seed) if room else None for seed in (0, 1)]
    tokens = [np.concatenate([q, k, v], 2), None, None] if packed else [q, k, v]
    return *tokens, *pasts, np.int32(lengths) - 1, np.int32([max(lengths)])


@pytest.mark.parametrize(
    ("operands", "options"),
    [
        (grouped_operands(2, 5, 0, [5, 5]), {"softcap": 2.0, "local_window_size": 2}),
        ((*grouped_operands(2, 1, 6, [7, 4], packed=True), *TABLES), {"do_rotary": 1}),
        ((*grouped_operands(1, 3, 9, [7]), *TABLES), {"do_rotary": 1, "rotary_interleaved": 1, "smooth_softmax": 1}),
        ((*grouped_operands(1, 2, 3, [5]), None, None, None, normal(1, 4, 2, 5), normal(4)), {"scale": 0.1}),
    ],
)
def test_group_query_attention(operands, options):
    check("GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **options)


@pytest.mark.parametrize("options", [{"local_window_size": 0}, {"local_window_size": 2, "causal": 0}])
def test_a_window_that_has_no_meaning_is_refused(options):
    model, _ = build("GroupQueryAttention", *grouped_operands(1, 5, 0, [5]), num_heads=4, kv_num_heads=2, **options)
    with pytest.raises(tensorkiln.Error, match="local_window_size"):
        tensorkiln.compile(model)


def test_lengths_beyond_the_cache_are_refused():
    model, feeds = build("GroupQueryAttention", *grouped_operands(1, 1, 3, [9]), num_heads=4, kv_num_heads=2)
    with pytest.raises(tensorkiln.Error, match=r"implies 9 tokens.*a past of 3"):
        run(model, feeds)


def test_rotary_embedding():
    check("RotaryEmbedding", normal(2, 3, 32), np.int64([4]), *TABLES)
    positions, options = (
        np.int64([[3, 0, 11], [1, 2, 3]]),
        {"rotary_embedding_dim": 16, "num_heads": 2, "interleaved": 1},
    )
    check("RotaryEmbedding", normal(2, 2, 3, 20), positions, *TABLES, **options)
    with pytest.raises(tensorkiln.Error, match="position 12 is outside"):
        run(*build("RotaryEmbedding", normal(2, 3, 32), np.int64([10]), *TABLES))


@pytest.mark.parametrize(
    "model",
    [
        build("MultiHeadAttention", X, X, X, None, FLAGS, num_heads=3, unidirectional=1)[0],
        build("GroupQueryAttention", *grouped_operands(2, 1, 6, [7, 4]), num_heads=4, kv_num_heads=2, softcap=3.0)[0],
        build(
            "Attention", X, X[..., :8], X[..., :8], normal(5, 5), domain="", q_num_heads=3, kv_num_heads=1, is_causal=1
        )[0],
    ],
    ids=["multi-head", "group-query", "standard"],
)
def test_attention_is_one_kernel(model):
    kernels = kernels_of(model)
    assert "attention" in kernels and "matmul" not in kernels


def test_unsupported_features_are_refused():
    with pytest.raises(tensorkiln.Error, match="do_rotary is not supported"):
        tensorkiln.compile(build("Attention", X, normal(24, 24), num_heads=2, do_rotary=1)[0])


# Quantized operators

A, B = integers(2, 3, 6, 7), integers(2, 3, 6, 7, seed=1)
IN, OUT = (0.021, np.uint8(120)), (0.033, np.uint8(100))


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        ("QLinearAdd", (A, *IN, B[0, 0, 0], *OUT, *OUT), {}),
        ("QLinearMul", (A, *IN, B, *OUT, *OUT), {}),
        ("QLinearWhere", (A > 99, A, *IN, B, *OUT, *OUT), {}),
        ("QLinearConcat", (*OUT, A, *IN, B, *OUT), {"axis": -2}),
        ("QLinearSigmoid", (A, *IN, 1 / 256, np.uint8(0)), {}),
        ("QLinearLeakyRelu", (A, *IN, *OUT), {"alpha": 0.3}),
        ("QLinearSoftmax", (A, *IN, 1 / 256, np.uint8(0)), {"opset": 13, "axis": 1}),
        ("QLinearGlobalAveragePool", (A, *IN, *OUT), {"channels_last": 1}),
        ("QLinearAveragePool", (A, *IN, *OUT), {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("NhwcMaxPool", (A,), {"kernel_shape": [2, 2], "strides": [1, 2]}),
        ("QLinearConv", (A, *IN, Fixed(integers(4, 7, 2, 2)), 0.002, np.uint8(128), *OUT), {"channels_last": 1}),
        (
            "QGemm",
            (A[0, 0], *IN, Fixed(B[0, 0]), 0.002, np.uint8(128), np.int32([900] * 6), *OUT),
            {"transB": 1, "alpha": 2.0},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_quantized_results_differ_only_in_ties(op, operands, options):
    model, feeds = build(op, *operands, **options)
    (actual,), (expected,) = run(model, feeds), oracle(model, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    difference = np.abs(actual.astype(int) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.02


def test_products_with_real_results():
    b, scales, zeros = Fixed(integers(24, 9)), Fixed(np.abs(normal(9))), Fixed(integers(9))
    check("DynamicQuantizeMatMul", X, b, scales, zeros, normal(9))
    check("MatMulIntegerToFloat", integers(2, 5, 24), b, 0.02, scales, np.uint8(99), zeros, normal(9))
    check("QGemm", integers(24, 5), *IN, b, scales, zeros, transA=1)


@pytest.mark.parametrize("shape", [(5,), (5, 1)])
@pytest.mark.parametrize("order", [1, -1])
def test_the_scales_of_a_product_come_in_either_order(shape, order):
    scales = [Fixed(np.abs(normal(*shape))), 0.02][::order]
    check("MatMulIntegerToFloat", integers(5, 24), Fixed(integers(24, 5)), *scales)


def test_quantized_lstm():
    parameters = [Fixed(np.float32([0.002])), Fixed(np.uint8([128]))] * 2
    weights = Fixed(integers(1, 24, 16)), Fixed(integers(1, 4, 16))
    check("DynamicQuantizeLSTM", X, *weights, *[None] * 5, *parameters, hidden_size=4, outputs=3, tolerance=0.02)


@pytest.mark.parametrize(
    ("bits", "size", "zeros", "wrap"),
    [(4, 32, None, Fixed), (4, 16, "packed", Fixed), (4, 64, "real", Fixed), (8, 32, "packed", Fixed),
     (2, 16, None, Fixed), (4, 32, "packed", np.asarray)],
)  # fmt: skip
def test_matmul_n_bits(bits, size, zeros, wrap):
    depth, columns = 80, 70
    blocks = -(-depth // size)
    zero_points = {"packed": integers(columns, -(-blocks * bits // 8)), "real": normal(columns, blocks) + 8}.get(zeros)
    weights = integers(columns, blocks, size * bits // 8), normal(columns, blocks, seed=1), zero_points
    operands = [None if x is None else wrap(x) for x in weights]
    options = {"K": depth, "N": columns, "bits": bits, "block_size": size}
    model, feeds = build("MatMulNBits", normal(67, 1, depth), *operands, None, Fixed(normal(columns)), **options)
    compiled = tensorkiln.compile(model)
    (together,) = compiled.run(feeds).values()
    assert_close(together, *oracle(model, feeds))
    np.testing.assert_array_equal(*compiled.run(feeds | {"x0": feeds["x0"][:1]}).values(), together[:1])


def test_gather_block_quantized():
    indices, scales = np.int64([[4, 0], [-1, 2]]), Fixed(normal(5, 3))
    check("GatherBlockQuantized", Fixed(integers(5, 24)), indices, scales, Fixed(integers(5, 2)), block_size=16)
    check("GatherBlockQuantized", Fixed(integers(5, 40, dtype=ml_dtypes.int4)), indices, scales, block_size=16)


def test_packed_layers_share_their_code():
    g = Graph()
    x = g.input("x", [None, 32])
    for seed in range(3):
        x = g.MatMulNBits(
            x, integers(32, 1, 16, seed=seed), normal(32), K=32, N=32, block_size=32, domain="com.microsoft"
        )
    program = Compilation(g.model(x), host_target()).program
    assert [kernel.name for kernel in program.kernels].count("matmul") == 1


@pytest.mark.parametrize(
    ("op", "operands", "kind"),
    [("Gelu", [FLAGS], "floats"), ("RotaryEmbedding", [normal(2, 3, 32), normal(2, 3), *TABLES], "integers")],
)
def test_operands_of_the_wrong_kind_are_refused(op, operands, kind):
    with pytest.raises(tensorkiln.Error, match=f"{op}.*where it needs {kind}"):
        tensorkiln.compile(build(op, *operands)[0])
