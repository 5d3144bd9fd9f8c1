"""Small valid models, of the kinds that ONNX compilers and runtimes have got wrong for their users."""

import numpy as np
import onnx
from fed_graphs import ML, FedGraph, agrees, typed
from onnx import helper, numpy_helper

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def batch_norm(g, x, channels):
    scale, bias, mean, variance = g.random(4, channels)
    return g.BatchNormalization(x, scale, bias, mean, variance + 1.5, epsilon=1e-2)


def stumps(g, splits, classes):
    """TreeEnsembleClassifier attributes: one tree for each (feature, mode, threshold, NaN goes to the true side)."""
    nodes, leaves = [], []
    for tree, (feature, mode, threshold, missing) in enumerate(splits):
        nodes.append((tree, 0, feature, mode, threshold, 1, 2, int(missing)))
        nodes += [(tree, leaf, 0, "LEAF", 0.0, 0, 0, 0) for leaf in (1, 2)]
        leaves += [(tree, leaf, label, float(g.random())) for leaf in (1, 2) for label in range(classes)]
    node_fields = ["treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids"]
    names = [f"nodes_{x}" for x in (*node_fields, "missing_value_tracks_true")]
    names += [f"class_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*leaves, strict=True)], strict=True))


# Resizing, pooling and convolution


@agrees
def test_resize_align_corners():
    """Linear Resize with align_corners, up along one axis and down along the other."""
    g = FedGraph()
    x = g.fed(g.random(1, 3, 5, 9))
    y = g.Resize(x, "", "", [1, 3, 12, 4], mode="linear", coordinate_transformation_mode="align_corners")
    return g.finish(y)


@agrees
def test_average_pool_ceil_mode():
    """count_include_pad counts the declared padding, not the overhang that ceil_mode adds."""
    g = FedGraph()
    x = g.fed(g.random(2, 3, 6, 8))
    y = g.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1)
    return g.finish(y, opset=19)


@agrees
def test_conv_same_upper():
    """SAME_UPPER with a stride and symbolic extents: the padding is uneven and known only at run time."""
    g = FedGraph()
    x = g.fed(g.random(1, 3, 10, 7), [1, 3, "height", "width"])
    y = g.Conv(x, g.random(5, 3, 3, 4), g.random(5), strides=[2, 2], auto_pad="SAME_UPPER")
    return g.finish(y, g.MaxPool(y, kernel_shape=[2, 3], strides=[2, 2], auto_pad="SAME_UPPER"))


@agrees
def test_conv_1d_dilated():
    """A causal 1-D Conv with a dilation, a stride and groups."""
    g = FedGraph()
    x = g.fed(g.random(2, 6, 29), ["batch", 6, "time"])
    return g.finish(g.Conv(x, g.random(4, 3, 3), g.random(4), dilations=[4], strides=[3], pads=[8, 0], group=2))


@agrees
def test_conv_transpose_grouped():
    """Grouped ConvTranspose with output_padding, and unequal channel counts in and out."""
    g = FedGraph()
    x, w = g.fed(g.random(2, 6, 4, 5)), g.random(6, 4, 3, 2)
    y = g.ConvTranspose(x, w, g.random(12), group=3, strides=[2, 3], pads=[1, 0, 1, 1], output_padding=[1, 2])
    return g.finish(y)


# Indexing and shapes


@agrees
def test_slice_to_int64_max():
    """An end of INT64_MAX means "to the end", and survives adding a step to it."""
    g = FedGraph()
    x = g.fed(g.random(1, 2, 6, 8), [1, 2, "height", "width"])
    quarters = [g.Slice(x, [i, j], [INT64_MAX] * 2, [2, 3], [2, 2]) for i in (0, 1) for j in (0, 1)]
    return g.finish(g.Concat(*quarters, axis=1))


@agrees
def test_slice_negative_steps():
    """Backward slices: a whole axis, a stride from beyond the end, and one that selects nothing."""
    g = FedGraph()
    x = g.fed(g.random(4, 11), ["rows", "columns"])
    flipped = g.Slice(x, [-1], [INT64_MIN], [0], [-1])
    return g.finish(g.Slice(flipped, [100], [1], [-1], [-4]), g.Slice(x, [2], [-1], [1], [-1]))


@agrees
def test_gather_negative_indices():
    """Negative indices that arrive at run time count from the end."""
    g = FedGraph()
    x = g.fed(g.random(2, 7, 3), [2, "rows", 3])
    return g.finish(g.Gather(x, g.fed([[-1, 0, -7], [6, -3, 2]]), axis=1))


@agrees
def test_reshape_zero_and_minus_one():
    """In Reshape, 0 copies an extent and -1 takes the rest, whether the shape is a constant or an input."""
    g = FedGraph()
    heads = g.Reshape(g.fed(g.random(2, 5, 12), ["batch", "time", 12]), [0, 0, -1, 4])
    merged = g.Reshape(g.Transpose(heads, perm=[0, 2, 1, 3]), g.fed([-1, 0, 10]))
    return g.finish(heads, typed(merged, np.float32, [None] * 3))


@agrees
def test_concat_empty_cache():
    """A decoder's first step: the cache has length 0."""
    g = FedGraph()
    past, new = g.fed(g.random(1, 2, 0, 4), [1, 2, "past", 4]), g.fed(g.random(1, 2, 3, 4), [1, 2, "new", 4])
    keys = g.Concat(past, new, axis=2)
    return g.finish(keys, g.MatMul(new, g.Transpose(keys, perm=[0, 1, 3, 2])))


@agrees
def test_top_k_at_run_time():
    """TopK over what NonZero kept, with a k that depends on how many that was."""
    g = FedGraph()
    scores = g.fed(g.random(20))
    kept = g.GatherND(scores, g.Transpose(g.NonZero(g.Greater(scores, 0.5))))
    values, indices = g.TopK(kept, g.Min(g.Shape(kept), [15]), outputs=2)
    return g.finish(values, indices)


@agrees
def test_non_max_suppression():
    """NonMaxSuppression decides the number of rows, and a Gather follows it."""
    g = FedGraph()
    corners = g.random(1, 24, 2)
    boxes = g.fed(np.concatenate([corners, corners + 1], axis=2))
    selected = g.NonMaxSuppression(boxes, g.fed(g.random(1, 2, 24)), [100], [0.3], [0.1])
    return g.finish(selected, g.Gather(boxes, g.Gather(selected, 2, axis=1), axis=1))


# Arithmetic


@agrees
def test_softmax_opset_11():
    """Before opset 13, Softmax defaults to axis 1 and normalises over all the axes from there on."""
    g = FedGraph()
    return g.finish(g.Softmax(g.fed(g.random(2, 5, 3, 2))), opset=11, ir_version=6)


@agrees
def test_integer_division_truncates():
    """Integer Div rounds towards zero: at run time, by a constant power of two, and when folded."""
    g = FedGraph()
    a, b = [13, -13, 13, -13, -1, -12, 2**53 + 1], [5, 5, -5, -5, 9, 3, 1]
    x = g.fed(a)
    return g.finish(g.Div(x, g.fed(b)), g.Div(x, 4), g.Add(x, g.Div(a, b)))


@agrees
def test_pow_negative_base():
    """A negative base with a whole exponent has a real power, with the right sign."""
    g = FedGraph()
    x = g.fed([-1500.0, -2.5, -1.0, -0.25, -3.0, 0.0, 1.75])
    return g.finish(g.Pow(x, 2.0), g.Pow(x, 3.0), g.Pow(x, g.fed([1.0, 5.0, -3.0, -2.0, 0.0, 0.0, 4.0])))


@agrees
def test_float16_mean():
    """The mean of many float16 values is finite, although their sum would not fit in float16."""
    g = FedGraph()
    x = g.rng.permuted(np.tile(np.float16([24, 40]), (1, 3, 2048)), axis=2).reshape(1, 3, 64, 64)
    return g.finish(g.ReduceMean(g.fed(x), axes=[2, 3]))


@agrees
def test_attention_masked_row():
    """A row masked wholly with -inf gives NaN, which the model itself then replaces with 0."""
    g = FedGraph()
    q, k, v = (g.fed(g.random(1, 2, 6, 8)) for _ in range(3))
    visible = np.tri(6, dtype=bool) & (np.arange(6) >= 2)  # Causal, with two tokens of padding on the left.
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), 0.35)
    weights = g.Softmax(g.Add(scores, g.Where(g.fed(visible), 0.0, -np.inf)))
    return g.finish(g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), v))


@agrees
def test_layer_norm_large_mean():
    """The variance survives a mean far larger than the spread; one row is constant."""
    g = FedGraph()
    x = (3000 + g.rng.integers(-12, 13, (4, 64))).astype(np.float32)
    x[3] = 3001
    return g.finish(g.LayerNormalization(g.fed(x), g.random(64), g.random(64) + 3))


@agrees
def test_lstm_bidirectional_lengths():
    """In a padded batch, each direction of an LSTM sees only a sequence's own steps."""
    g = FedGraph()
    x, lengths = g.fed(g.random(6, 3, 4), ["time", "batch", 4]), g.fed(np.int32([4, 6, 1]), ["batch"])
    weights = g.random(2, 20, 4), g.random(2, 20, 5), g.random(2, 40)
    _, hidden, cell = g.LSTM(x, *weights, lengths, hidden_size=5, direction="bidirectional", outputs=3)
    g.nodes[-1].output[0] = ""
    return g.finish(hidden, cell)


# Tempting rewrites


@agrees
def test_zero_pad_then_max_pool():
    """Zeros from Pad can win a maximum, which MaxPool's own padding cannot."""
    g = FedGraph()
    padded = g.Pad(g.fed(g.random(1, 4, 7, 7) - 1), [0, 0, 1, 1, 0, 0, 1, 1])
    return g.finish(g.MaxPool(padded, kernel_shape=[3, 3], strides=[2, 2]))


@agrees
def test_batch_norm_shared_weights():
    """Three Convs share their initializers, so folding a BatchNormalization into one must not touch the others."""
    g = FedGraph()
    w, b = g.constant(g.random(4, 3, 3, 3)), g.constant(g.random(4))
    first, second, third = (g.Conv(g.fed(g.random(1, 3, size, size)), w, b) for size in (8, 6, 4))
    return g.finish(g.Relu(batch_norm(g, first, 4)), batch_norm(g, second, 4), third)


@agrees
def test_intermediate_is_output():
    """Values in the middle of a fusable chain, a spelt-out GELU after a MatMul, are outputs too."""
    g = FedGraph()
    product = g.MatMul(g.fed(g.random(2, 5, 8)), g.random(8, 12))
    x = g.Add(product, g.random(12))
    erf = g.Erf(g.Div(x, 2**0.5))
    return g.finish(g.Mul(g.Mul(x, g.Add(erf, 1.0)), 0.5), erf, product)


@agrees
def test_dequantize_between_transposes():
    """Per-channel scales and zero points keep to their axis when the Transposes around them cancel."""
    g = FedGraph()
    stored = g.Transpose(g.rng.integers(-100, 100, (4, 4, 3, 3), dtype=np.int8), perm=[1, 0, 2, 3])
    w = g.DequantizeLinear(stored, [0.01, 0.002, 0.005, 0.02], np.int8([0, -9, 4, 20]), axis=1)
    return g.finish(g.Conv(g.fed(g.random(1, 4, 6, 6)), g.Transpose(w, perm=[1, 0, 2, 3])))


# Control flow and functions


@agrees
def test_loop_zero_trips():
    """A Loop that never runs returns its initial state, and a scan output of shape [0, 3]."""
    g = FedGraph()
    body = FedGraph(g)
    _, going, state = body.parameter(np.int64, []), body.parameter(bool, []), body.parameter(np.float32, [3])
    step = body.returning(body.Identity(going), body.Add(state, 1.0), body.Neg(state))
    final, history = g.Loop(g.fed(0), True, g.fed(g.random(3)), body=step, outputs=2)
    return g.finish(typed(final, np.float32, [3]), typed(history, np.float32, ["trips", 3]))


@agrees
def test_if_different_shapes():
    """The branches of an If give different extents; each is taken once."""
    g = FedGraph()
    x, results = g.fed(g.random(3, 4)), []
    for flag in (True, False):
        a, b = FedGraph(g), FedGraph(g)
        longer, shorter = a.returning(a.Concat(x, x, axis=0)), b.returning(b.ReduceMax(x, axes=[0]))
        results.append(g.Add(g.If(g.fed(flag), then_branch=longer, else_branch=shorter), g.random(4)))
    return g.finish(*results)


@agrees
def test_subgraph_captures():
    """An If inside a Loop reads an initializer and a value that nothing in the main graph uses."""
    g = FedGraph()
    w, offset = g.constant(g.random(4, 4)), g.Tanh(g.fed(g.random(2, 4)))
    body, a, b = FedGraph(g), FedGraph(g), FedGraph(g)
    i, going, state = body.parameter(np.int64, []), body.parameter(bool, []), body.parameter(np.float32, [2, 4])
    early, late = a.returning(a.MatMul(state, w)), b.returning(b.Add(state, offset))
    step = body.returning(body.Identity(going), body.If(body.Less(i, 2), then_branch=early, else_branch=late))
    final = g.Loop(g.fed(5), True, g.fed(g.random(2, 4)), body=step)
    return g.finish(typed(final, np.float32, [2, 4]))


@agrees
def test_nested_function_attributes():
    """An attribute passes through two local functions, and differs between two calls."""
    imports = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    leaky, call = helper.make_node("LeakyRelu", ["x"], ["y"]), helper.make_node("Leak", ["x"], ["y"], domain="local")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    call.attribute.add(name="slope", ref_attr_name="gain", type=onnx.AttributeProto.FLOAT)
    inner = helper.make_function("local", "Leak", ["x"], ["y"], [leaky], imports, ["slope"])
    outer = helper.make_function("local", "Block", ["x"], ["y"], [call], imports, ["gain"])
    g = FedGraph()
    x = g.fed(g.random(3, 5), name="x")
    return g.finish(*(g.Block(x, gain=gain, domain="local") for gain in (0.25, 3.0)), functions=[inner, outer])


# The edges of a graph


@agrees
def test_initializers_listed_as_inputs():
    """IR version 3 lists the weights among the inputs, and nobody feeds them; the branches hold Constants."""
    g = FedGraph()
    w = g.named(g.parameter(np.float32, [4, 3]), g.random(4, 3))
    a, b = FedGraph(g), FedGraph(g)
    first, second = (x.returning(x.Constant(value=numpy_helper.from_array(g.random(3)))) for x in (a, b))
    bias = g.If(g.fed(False), then_branch=first, else_branch=second)
    return g.finish(g.Add(g.MatMul(g.fed(g.random(2, 4)), w), bias), opset=8, ir_version=3)


@agrees
def test_output_is_input():
    """An input is returned under its own name, with no node between."""
    g = FedGraph()
    x, state = g.fed(g.random(2, 3)), g.fed(g.random(5))
    return g.finish(g.Relu(x), typed(state, np.float32, [5]))


@agrees
def test_output_appears_twice():
    """One value is listed twice among the outputs, and once more through an Identity."""
    g = FedGraph()
    x = g.fed(g.random(2, 3))
    y = typed(g.Exp(x), np.float32, [2, 3])
    return g.finish(y, g.Neg(x), y, g.Identity(y.name))


@agrees
def test_stale_value_info():
    """The batch was made symbolic after export, and value_info still says 1."""
    g = FedGraph()
    hidden = g.Relu(g.MatMul(g.fed(g.random(4, 6), ["batch", 6]), g.random(6, 5)))
    model, feeds = g.finish(g.MatMul(hidden, g.random(5, 2)))
    model.graph.value_info.append(typed(hidden, np.float32, [1, 5]))
    return model, feeds


@agrees
def test_odd_names():
    """Names with punctuation, digits and spaces, some of which differ in nothing else."""
    g = FedGraph()
    a, b, c = (g.fed(g.random(3), name=name) for name in ("net/in:0", "net_in_0", "net.in.0"))
    total = 'größe "%s" 1'
    g.nodes += [
        helper.make_node("Sub", [a, b], ["17"]),
        helper.make_node("Mul", ["17", g.named("layer-1/w:0", g.random(3))], ["return"]),
        helper.make_node("Add", ["return", c], [total]),
    ]
    return g.finish(total, "return")


# Classical machine learning


@agrees
def test_trees_missing_values_zip_map():
    """A classifier routes NaN node by node, and returns string labels and a ZipMap."""
    g = FedGraph()
    x, labels = g.random(8, 2), ["low", "middle", "high"]
    x[[0, 1, 2, 2], [0, 1, 0, 1]] = np.nan
    trees = stumps(g, [(0, "BRANCH_LEQ", 0.0, True), (1, "BRANCH_LEQ", 0.3, False), (1, "BRANCH_LT", -0.2, True)], 3)
    label, scores = g.TreeEnsembleClassifier(
        g.fed(x, ["rows", 2]), **trees, classlabels_strings=labels, post_transform="SOFTMAX", domain=ML, outputs=2
    )
    number = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    maps = helper.make_map_type_proto(onnx.TensorProto.STRING, number)
    zipped = g.ZipMap(scores, classlabels_strings=labels, domain=ML)
    return g.finish(label, helper.make_value_info(zipped, helper.make_sequence_type_proto(maps)))


@agrees
def test_label_encoders():
    """LabelEncoder from strings to integers and from integers to integers, with keys it has not seen."""
    g = FedGraph()
    towns = g.fed(np.array(["Oslo", "", "Köln", "oslo", "Lima"], dtype=object))
    codes = g.LabelEncoder(towns, keys_strings=["Lima", "Köln", "Oslo"], values_int64s=[70, -4, 2**40], domain=ML)
    ranks = g.LabelEncoder(codes, keys_int64s=[2**40, 70, -4], values_int64s=[0, 1, 2], default_int64=9, domain=ML)
    return g.finish(codes, ranks)
