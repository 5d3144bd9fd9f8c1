"""Valid models, most as real exporters write them, that are easy to refuse or to get wrong."""

import numpy as np
import pytest
from fed_graphs import ML, MS, FedGraph, agrees, typed
from onnx import TensorProto, helper, numpy_helper

F16, F32, I64 = np.float16, np.float32, np.int64


def loop_body(g):
    """A Loop's body, its trip number, and its first output."""
    body = FedGraph(g)
    trip, going = body.parameter(I64, []), body.parameter(bool, [])
    return body, trip, typed(body.Identity(going), bool, [])


def filled(g, shape, value):
    return g.ConstantOfShape(shape, value=numpy_helper.from_array(np.array([value])))


def corners(g, count):
    low = (g.random(count, 2) + 1) * 20
    return np.concatenate([low, low + 12 + 6 * g.random(count, 2)], 1)


def squeezed_detections(count):
    g = FedGraph()
    spread = np.arange(6, dtype=F32)[:, None] * 100 + corners(g, 6)
    score = np.where(np.arange(6) < count, 0.9 - np.arange(6) / 100, 0.1).astype(F32)
    boxes, scores = g.fed(spread[None]), g.fed(score[None, None])
    chosen = g.NonMaxSuppression(boxes, scores, [100], [0.5], [0.5])
    index = g.Squeeze(g.Gather(chosen, [2], axis=1))
    found = g.Reshape(g.Gather(boxes, index, axis=1), [-1, 4])
    return g.finish(found, opset=13)


@agrees
def test_squeeze_after_nms_three_boxes():
    """A Squeeze without axes on a column of NonMaxSuppression's result; a Reshape restores the rank."""
    return squeezed_detections(3)


@agrees
def test_squeeze_after_nms_one_box():
    """The same with one box, so that the Squeeze gives a scalar. No dim can be pinned: the count depends on data."""
    return squeezed_detections(1)


@agrees
def test_squeeze_of_a_batch_of_one():
    """`linear(pool(x).squeeze())` with an open batch, run on one image."""
    g = FedGraph()
    pooled = g.Squeeze(g.GlobalAveragePool(g.fed(g.random(1, 8, 3, 3), ["batch", 8, 3, 3])))
    return g.finish(g.Reshape(g.MatMul(pooled, g.random(8, 2)), [-1, 2]))


@agrees
def test_slice_bounds_sliced_from_offsets():
    """`x[offsets[i:i+1] : offsets[i+1:i+2]]` with `i` known at run time, as the dynamo exporter writes EmbeddingBag."""
    g = FedGraph()
    x, offsets, i = g.fed(g.random(9, 4), ["rows", 4]), g.fed([0, 2, 7, 9]), g.fed([1])
    start, end = g.Slice(offsets, i, g.Add(i, 1)), g.Slice(offsets, g.Add(i, 1), g.Add(i, 2))
    return g.finish(g.Slice(x, start, end))


@agrees
def test_mean_of_an_empty_bag():
    """ReduceMean over no rows. ONNX leaves it undefined; ONNX Runtime and PyTorch's EmbeddingBag give 0."""
    g = FedGraph()
    rows = g.Gather(g.random(5, 4), g.fed(np.zeros(0, I64), ["ids"]))
    return g.finish(g.ReduceMean(rows, axes=[0], keepdims=0))


@agrees
def test_distances_by_cdist():
    """com.microsoft.CDist, which skl2onnx writes for neighbours and Gaussian processes under `optim="cdist"`."""
    g = FedGraph()
    queries, stored = g.random(4, 3), g.random(6, 3)
    return g.finish(g.CDist(g.fed(queries, [None, 3]), stored, domain=MS, metric="euclidean"))


@agrees
def test_hashed_categories():
    """com.microsoft.MurmurHash3, which skl2onnx writes for FeatureHasher. The empty string hashes to 0."""
    g = FedGraph()
    hashes = g.MurmurHash3(g.fed(np.array(["", "foo"], object), [None]), domain=MS, seed=0, positive=0)
    return g.finish(hashes)


@agrees
def test_repeat_interleave_by_sequences():
    """As the TorchScript exporter writes it: a Loop whose Expand takes its shape from a piece of a split vector."""
    g = FedGraph()
    data, repeats = g.random(4, 3), [2, 0, 1, 3]
    x, counts = g.fed(data, ["rows", 3]), g.fed(repeats, ["rows"])
    ones = filled(g, g.Shape(counts), I64(1))
    rows, numbers = g.SplitToSequence(x, ones), g.SplitToSequence(counts, ones)
    body, trip, going = loop_body(g)
    body.inputs.append(helper.make_tensor_sequence_value_info("so_far", TensorProto.FLOAT, None))
    shape = body.Concat(body.SequenceAt(numbers, trip), [3], axis=0)
    longer = body.SequenceInsert("so_far", body.Expand(body.SequenceAt(rows, trip), shape))
    graph = body.returning(going, helper.make_tensor_sequence_value_info(longer, TensorProto.FLOAT, None))
    result = g.Loop(g.SequenceLength(rows), True, g.SequenceEmpty(), body=graph)
    return g.finish(g.ConcatFromSequence(result, axis=0))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@agrees
def test_threshold_at_the_lowest_float():
    """CatBoost splits off missing values at the lowest float32. It must compile with warnings as errors."""
    g = FedGraph()
    y = g.TreeEnsembleRegressor(
        g.fed([[np.nan], [0.0], [-np.inf]], ["N", 1]), domain=ML, n_targets=1,
        nodes_treeids=[0] * 3, nodes_nodeids=range(3), nodes_featureids=[0] * 3,
        nodes_values=[float(np.finfo(F32).min), 0.0, 0.0], nodes_modes=["BRANCH_GT", "LEAF", "LEAF"],
        nodes_truenodeids=[2, 0, 0], nodes_falsenodeids=[1, 0, 0],
        target_treeids=[0, 0], target_nodeids=[1, 2], target_ids=[0, 0], target_weights=[1.0, 2.0],
    )  # fmt: skip
    return g.finish(y)


@agrees
def test_attention_with_unused_rotary_size():
    """com.microsoft.Attention with a rotary_embedding_dim, which means nothing without do_rotary."""
    g = FedGraph()
    data, w, bias = g.random(2, 3, 4), g.random(4, 12), g.random(12)
    return g.finish(g.Attention(g.fed(data), w, bias, domain=MS, num_heads=1, rotary_embedding_dim=32))


@agrees
def test_image_scaler():
    """ImageScaler, an experimental operator that ONNX dropped and ONNX Runtime still runs."""
    g = FedGraph()
    data, bias = g.random(1, 3, 2, 2), F32([0.25, 0.5, -1])
    return g.finish(g.ImageScaler(g.fed(data), scale=2.0, bias=bias.tolist()), opset=8, ir_version=7)


@agrees
def test_half_rms_norm_with_an_outlier():
    """Language models have activations in the thousands, whose mean square does not fit float16."""
    g = FedGraph()
    data = np.zeros((2, 1024), F16)
    data[:, 7] = 10000
    x = g.fed(data, ["rows", 1024])
    return g.finish(g.Div(x, g.Sqrt(g.ReduceMean(g.Pow(x, np.array(2, F16)), axes=[-1]))))


@agrees
def test_gram_matrix_of_a_photograph():
    """Two million terms in each sum."""
    g = FedGraph()
    x = g.fed(g.rng.random((3, 1080 * 1920), F32), [3, "pixels"])
    return g.finish(g.Gemm(x, x, transB=1))


@agrees
def test_convolution_beside_missing_data():
    """Rasters mark missing pixels with a huge value. Outputs whose windows do not hold one must not feel it."""
    g = FedGraph()
    data = g.random(1, 64, 64, 64)
    data[:, :, :, 33] = -1e9
    y = g.Conv(g.fed(data, [1, 64, "height", "width"]), g.random(64, 64, 3, 3) / 100, pads=[1] * 4)
    return g.finish(g.Gather(y, [*range(32), *range(35, 64)], axis=3))
