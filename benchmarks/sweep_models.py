"""The models of `sweep.py`: every family of operators, at common and awkward shapes and types, with open dims."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ML = "ai.onnx.ml"
Feeds = dict[str, np.ndarray]


class Graph:
    """`g.Relu(x)` adds a node. An operand is a name, a `Fed`, the shape of a weight as a tuple, or a constant."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.proto = onnx.GraphProto(name="sweep")
        self.feeds: Feeds = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return functools.partial(self.node, op)

    def node(self, op: str, *operands: Any, outputs: int = 1, **attributes: Any) -> Any:
        inputs = [self.operand(x) for x in operands]
        names = [f"y{len(self.proto.node)}_{number}" for number in range(outputs)]
        self.proto.node.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def operand(self, x: Any) -> str:
        if isinstance(x, str):
            return x
        if isinstance(x, Fed):
            name = f"x{len(self.feeds)}"
            self.feeds[name] = array = x.make(self.random)
            dims = [n if axis in x.fixed else f"{name}_{axis}" for axis, n in enumerate(array.shape)]
            self.proto.input.append(helper.make_tensor_value_info(name, _type_of(array), dims))
            return name
        array = self.random.standard_normal(x, np.float32) / 8 if isinstance(x, tuple) else np.asarray(x)
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        self.proto.initializer.append(numpy_helper.from_array(array, f"w{len(self.proto.initializer)}"))
        return self.proto.initializer[-1].name

    def model(self, results: str | list[str]) -> onnx.ModelProto:
        names = [results] if isinstance(results, str) else results
        self.proto.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(ML, 3)]
        return helper.make_model(self.proto, ir_version=10, opset_imports=opsets)


Build = Callable[[Graph], Any]


def _type_of(array: np.ndarray) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


@dataclass(frozen=True)
class Fed:
    """An input. Its dims are open, but for the `fixed` axes."""

    make: Callable[[np.random.Generator], np.ndarray]
    fixed: tuple[int, ...] = ()


def normal(*shape: int, dtype: Any = np.float32, fixed: tuple[int, ...] = ()) -> Fed:
    return Fed(lambda random: random.standard_normal(shape, np.float32).astype(dtype, copy=False), fixed)


def uniform(low: float, high: float, *shape: int, fixed: tuple[int, ...] = ()) -> Fed:
    return Fed(lambda random: random.random(shape, np.float32) * (high - low) + low, fixed)


def below(limit: int, *shape: int, dtype: Any = np.int64, fixed: tuple[int, ...] = ()) -> Fed:
    return Fed(lambda random: random.integers(0, limit, shape, dtype), fixed)


def flags(share: float, *shape: int) -> Fed:
    return Fed(lambda random: random.random(shape, np.float32) < share)


def given(value: Any, dtype: Any = np.float32) -> Fed:
    return Fed(lambda _: np.array(value, dtype), (0,))


def image(*shape: int, dtype: Any = np.float32) -> Fed:
    if np.issubdtype(dtype, np.integer):
        return below(256, *shape, dtype=dtype, fixed=(1,))
    return normal(*shape, dtype=dtype, fixed=(1,))


def rows(count: int, width: int, dtype: Any = np.float32) -> Fed:
    return normal(count, width, dtype=dtype, fixed=(1,))


def boxes(*leading: int, side: float) -> Fed:
    def make(random: np.random.Generator) -> np.ndarray:
        corners = random.random((*leading, 2), np.float32) * side * 0.8
        return np.concatenate([corners, corners + random.random(corners.shape, np.float32) * side * 0.2], -1)

    return Fed(make, (len(leading),))


def one(op: str, *operands: Any, **attributes: Any) -> Build:
    return lambda g: g.node(op, *operands, **attributes)


def elementwise(n: int) -> dict[str, Build]:
    size = 100_000 * n
    x, positive = normal(size), uniform(0.1, 4, size)
    unary = ["Relu", "Sigmoid", "Tanh", "Exp", "Erf", "Gelu", "Softplus", "Mish", "Elu", "Sin", "Tan", "Atan", "Round"]
    return {op.lower(): one(op, x) for op in unary} | {
        "log": one("Log", positive),
        "sqrt": one("Sqrt", positive),
        "asin": one("Asin", uniform(-1, 1, size)),
        "exp_double": one("Exp", normal(size, dtype=np.float64)),
        "power_fed": one("Pow", x, given(2)),
        "power_fraction": one("Pow", positive, 2.2),
        "power_of_pairs": one("Pow", positive, x),
        "add": one("Add", normal(100 * n, 1000), normal(100 * n, 1000)),
        "add_half": one("Add", normal(size, dtype=np.float16), normal(size, dtype=np.float16)),
        "add_bytes": one("Add", below(99, 4 * size, dtype=np.uint8), below(99, 4 * size, dtype=np.uint8)),
        "add_column": one("Add", normal(100 * n, 1000), normal(100 * n, 1)),
        "add_short_rows": one("Add", normal(size // 2, 3), normal(size // 2, 3)),
        "scale_pixels": one("Mul", normal(1, 54 * n, 960, 3, fixed=(3,)), [0.5, 0.25, 2.0]),
        "outer_difference": one("Sub", normal(50 * n, 1, 2, fixed=(1, 2)), normal(1, 1000, 2, fixed=(0, 2))),
        "divide_integers": one("Div", below(10**6, size), [7]),
        "modulo_fed": one("Mod", below(10**6, size, dtype=np.int32), given([1000], np.int32)),
        "modulo_floats": one("Mod", x, 0.3, fmod=1),
        "compare": one("Less", x, x),
        "where": one("Where", flags(0.5, size), x, x),
        "logical_and": one("And", flags(0.5, 4 * size), flags(0.5, 4 * size)),
        "cast_to_half": one("Cast", x, to=TensorProto.FLOAT16),
        "cast_to_int64": one("Cast", x, to=TensorProto.INT64),
        "cast_from_bytes": one("Cast", below(256, size, dtype=np.uint8), to=TensorProto.FLOAT),
        "prelu": one("PRelu", image(1, 32, 18 * n, 180), (32, 1, 1)),
        "quantize": one("QuantizeLinear", x, 0.05, np.uint8(128)),
        "quantize_dynamically": one("DynamicQuantizeLinear", x, outputs=3),
        "dequantize_channels": one("DequantizeLinear", image(1, 32, 18 * n, 180, dtype=np.uint8), (32,)),
    }


def movement(n: int) -> dict[str, Build]:
    photo, far = normal(1, 3, 72 * n, 1280), 2**62
    return {
        "transpose_square": one("Transpose", normal(100 * n, 1024)),
        "transpose_heads": one("Transpose", normal(n, 128, 12, 64), perm=[0, 2, 1, 3]),
        "transpose_bytes": one("Transpose", below(256, 200 * n, 2000, dtype=np.uint8)),
        "channels_last": one("Transpose", photo, perm=[0, 2, 3, 1]),
        "channels_last_fixed": one("Transpose", image(1, 3, 72 * n, 1280), perm=[0, 2, 3, 1]),
        "channels_first": one("Transpose", normal(1, 72 * n, 1280, 3), perm=[0, 3, 1, 2]),
        "channels_first_bytes": one(
            "Transpose", below(256, 1, 72 * n, 1280, 3, dtype=np.uint8, fixed=(3,)), perm=[0, 3, 1, 2]
        ),
        "pad_constant": one("Pad", photo, [0, 0, 8, 8] * 2),
        "pad_reflect": one("Pad", photo, [0, 0, 8, 8] * 2, mode="reflect"),
        "pad_edge_small": one("Pad", image(n, 256, 20, 20), [0, 0, 1, 1] * 2, mode="edge"),
        "pad_pixels": one("Pad", normal(1, 72 * n, 1280, 3), [0, 8, 8, 0] * 2),
        "pad_fed": one("Pad", photo, given([0, 0, 8, 8] * 2, np.int64)),
        "slice_crop": one("Slice", photo, [10, 10], [-10, -10], [2, 3]),
        "slice_every_other": one("Slice", photo, [0, 1], [far, far], [2, 3], [2, 2]),
        "slice_reversed": one("Slice", photo, [-1], [-far], [3], [-1]),
        "slice_columns": one("Slice", normal(20_000 * n, 6), [0], [4], [1]),
        "concat_rows": one("Concat", normal(50 * n, 1000), normal(50 * n, 1000), axis=0),
        "concat_columns": one("Concat", *[normal(25_000 * n, 1)] * 4, axis=1),
        "split_columns": one("Split", rows(25_000 * n, 4), axis=1, num_outputs=4, outputs=4),
        "tile": one("Tile", normal(10 * n, 100), [10, 10]),
        "expand": one("Expand", normal(100 * n, 1), [1, 1000]),
        "depth_to_space": one("DepthToSpace", image(1, 12, 36 * n, 640), blocksize=2, mode="CRD"),
        "space_to_depth": one("SpaceToDepth", image(1, 3, 72 * n, 1280), blocksize=2),
        "triangle": one("Trilu", normal(n, 320, 320)),
        "one_hot": one("OneHot", below(100, 1000 * n), 100, [0.0, 1.0]),
        "reverse_sequence": one("ReverseSequence", normal(100, 4 * n, 256), below(100, 4 * n)),
    }


def indexing(n: int) -> dict[str, Build]:
    size = 100_000 * n
    keys = {"keys_int64s": range(0, 70_000, 7), "values_int64s": range(10_000)}
    return {
        "gather_rows": one("Gather", normal(50_000, 128), below(50_000, 2000 * n)),
        "gather_short_rows": one("Gather", normal(50_000, 3), below(50_000, size // 4)),
        "gather_scalars": one("Gather", normal(50_000), below(50_000, size)),
        "gather_columns": one("Gather", normal(200 * n, 1000), below(1000, 300), axis=1),
        "gather_embeddings": one("Gather", (30_000, 64), below(30_000, n, 512)),
        "gather_elements": one("GatherElements", normal(100 * n, 1000), below(1000, 100 * n, 500), axis=1),
        "gather_nd": one("GatherND", normal(300, 300, 16), below(300, 5000 * n, 2, fixed=(1,))),
        "scatter_add": one(
            "ScatterElements", normal(10_000), below(10_000, size // 2), normal(size // 2), reduction="add"
        ),
        "scatter_messages": one(
            "ScatterElements", normal(1000, 64), below(1000, 1000 * n, 64), normal(1000 * n, 64), reduction="max"
        ),
        "scatter_rows": one(
            "ScatterND",
            normal(1000 * n, 64),
            Fed(lambda random: random.permutation(1000 * n)[: 500 * n, None], (1,)),
            normal(500 * n, 64),
        ),
        "non_zero": one("NonZero", flags(0.5, 100 * n, 1000)),
        "non_zero_sparse": one("NonZero", flags(0.001, 100 * n, 1000)),
        "compress": one("Compress", normal(size // 4, 4), flags(0.3, size // 4), axis=0),
        "label_integers": one("LabelEncoder", below(70_000, size // 2), domain=ML, **keys),
        "one_hot_encoder": one("OneHotEncoder", below(20, 5000 * n), domain=ML, cats_int64s=range(20)),
    }


def reductions(n: int) -> dict[str, Build]:
    square, short, tall = normal(200 * n, 2048), normal(50_000 * n, 3), normal(20_000 * n, 16)
    planes = image(1, 64, 13 * n, 128)
    return {
        "sum_all": one("ReduceSum", square),
        "sum_rows": one("ReduceSum", square, [1]),
        "sum_first_axis": one("ReduceSum", square, [0]),
        "sum_middle_axis": one("ReduceSum", normal(n, 512, 384), [1]),
        "sum_short_rows": one("ReduceSum", short, [1]),
        "sum_few_columns": one("ReduceSum", short, [0]),
        "sum_few_rows": one("ReduceSum", normal(3, 100_000 * n), [0]),
        "sum_integers": one("ReduceSum", below(99, 100 * n, 1000), [1]),
        "mean_channels": one("ReduceMean", planes, [0, 2, 3]),
        "mean_half": one("ReduceMean", normal(200 * n, 1024, dtype=np.float16), [1]),
        "max_rows": one("ReduceMax", square, [1]),
        "max_first_axis": one("ReduceMax", tall, [0]),
        "max_short_rows": one("ReduceMax", rows(25_000 * n, 8), [1]),
        "length_of_points": one("ReduceL2", rows(50_000 * n, 3), [1]),
        "log_sum_exp": one("ReduceLogSumExp", normal(100 * n, 1000), [1]),
        "arg_max_rows": one("ArgMax", square, axis=1),
        "arg_max_one_row": one("ArgMax", normal(1, 100_000 * n), axis=1),
        "arg_max_short": one("ArgMax", short, axis=1),
        "arg_max_channels": one("ArgMax", normal(1, 21, 26 * n, 256), axis=1),
        "cumulative_sum": one("CumSum", normal(100 * n, 1000), 1),
        "cumulative_sum_down": one("CumSum", normal(100 * n, 1000), 0),
        "cumulative_sum_long": one("CumSum", below(99, 100_000 * n), 0),
        "softmax": one("Softmax", normal(100 * n, 1000)),
        "softmax_long": one("Softmax", normal(n, 128_000)),
        "softmax_one_row": one("Softmax", normal(1, 25_000 * n)),
        "softmax_short": one("Softmax", short),
        "softmax_two_classes": one("Softmax", rows(50_000 * n, 2)),
        "softmax_channels": one("Softmax", normal(1, 21, 26 * n, 256), axis=1),
        "log_softmax": one("LogSoftmax", normal(100 * n, 1000)),
        "hardmax": one("Hardmax", normal(1000 * n, 100)),
        "layer_norm": one("LayerNormalization", rows(100 * n, 768), (768,), (768,)),
        "layer_norm_short": one("LayerNormalization", rows(4000 * n, 24), (24,), (24,)),
        "instance_norm": one("InstanceNormalization", planes, (64,), (64,)),
        "instance_norm_photo": one("InstanceNormalization", image(1, 3, 72 * n, 1280), (3,), (3,)),
        "group_norm": one("GroupNormalization", planes, (64,), (64,), num_groups=8),
        "batch_norm": one("BatchNormalization", planes, (64,), (64,), (64,), np.ones(64)),
        "lp_norm": one("LpNormalization", normal(200 * n, 384)),
        "local_response_norm": one("LRN", image(1, 96, 6 * n, 55), size=5),
    }


def sorting(n: int) -> dict[str, Build]:
    size = 20_000 * n
    return {
        "top_1": one("TopK", normal(100 * n, 1000), [1], outputs=2),
        "top_5": one("TopK", normal(100 * n, 1000), [5], outputs=2),
        "top_50_of_one_row": one("TopK", normal(1, 15_000 * n), [50], outputs=2),
        "top_1000": one("TopK", normal(1, size), [1000], outputs=2),
        "top_2_of_8": one("TopK", normal(5000 * n, 8), [2], outputs=2),
        "top_of_columns": one("TopK", normal(100 * n, 500), [10], axis=0, outputs=2),
        "top_of_ascending": one("TopK", Fed(lambda _: np.arange(size, dtype=np.float32)), [100], outputs=2),
        "sort": one("TopK", normal(1, size), [size], outputs=2),
        "sort_rows": one("TopK", normal(100 * n, 100), [100], outputs=2),
        "sort_integers": one("TopK", below(2**40, size), [size], largest=0, outputs=2),
        "unique_few": one("Unique", below(100, size), outputs=4),
        "unique_many": one("Unique", normal(size // 4), outputs=4),
        "unique_unsorted": one("Unique", below(5000, size), sorted=0, outputs=4),
        "unique_rows": one("Unique", below(30, 1000 * n, 3), axis=0, outputs=4),
        "suppress_one_class": one(
            "NonMaxSuppression", boxes(1, 2000 * n, side=1), uniform(0, 1, 1, 1, 2000 * n), [300], [0.5]
        ),
        "suppress_classes": one(
            "NonMaxSuppression", boxes(1, 840 * n, side=1), uniform(0, 1, 1, 80, 840 * n), [100], [0.5], [0.99]
        ),
    }


def windows(n: int) -> dict[str, Build]:
    plane, photo, features = image(1, 1, 72 * n, 1280), image(1, 3, 72 * n, 1280), image(1, 64, 11 * n, 112)
    halving = {"kernel_shape": [2, 2], "strides": [2, 2]}
    overlapping = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    return {
        "max_pool": one("MaxPool", features, **overlapping),
        "max_pool_halving": one("MaxPool", features, **halving),
        "max_pool_plane": one("MaxPool", plane, kernel_shape=[9, 9], pads=[4] * 4),
        "max_pool_bytes": one("MaxPool", image(1, 3, 72 * n, 1280, dtype=np.uint8), **overlapping),
        "max_pool_indices": one("MaxPool", features, outputs=2, **halving),
        "max_pool_signal": one("MaxPool", image(1, 2, 100_000 * n), kernel_shape=[4], strides=[4]),
        "max_pool_volume": one("MaxPool", image(1, 8, 4 * n, 64, 64), kernel_shape=[2] * 3, strides=[2] * 3),
        "average_pool": one("AveragePool", features, kernel_shape=[3, 3], pads=[1] * 4),
        "average_pool_photo": one("AveragePool", photo, **halving),
        "average_pool_wide": one("AveragePool", image(1, 3, 26 * n, 256), kernel_shape=[15, 15], pads=[7] * 4),
        "global_pool": one("GlobalAveragePool", image(n, 2048, 7, 7)),
        "global_max_pool": one("GlobalMaxPool", features),
        "depthwise": one("Conv", features, (64, 1, 3, 3), group=64, pads=[1] * 4),
        "depthwise_megapixels": one("Conv", image(1, 16, 72 * n, 1280), (16, 1, 3, 3), group=16, pads=[1] * 4),
        "depthwise_signal": one("Conv", image(1, 256, 300 * n), (256, 1, 31), group=256, pads=[15, 15]),
        "blur_photo": one("Conv", photo, (3, 1, 5, 5), group=3, pads=[2] * 4),
        "filter_plane": one("Conv", plane, (1, 1, 3, 3), pads=[1] * 4),
        "filter_signal": one("Conv", image(1, 1, 16_000 * n), (1, 1, 101), pads=[50, 50]),
        "columns_to_image": one("Col2Im", normal(n, 16 * 9, 62 * 62), [64, 64], [3, 3]),
    }


def resampling(n: int) -> dict[str, Build]:
    photo, features = image(1, 3, 72 * n, 1280), image(1, 64, 6 * n, 64)
    doubled, shrunk = [1.0, 1.0, 2.0, 2.0], [1.0, 1.0, 0.3, 0.3]
    return {
        "resize_nearest": one("Resize", features, "", doubled),
        "resize_nearest_photo": one("Resize", photo, "", shrunk),
        "resize_linear": one("Resize", features, "", doubled, mode="linear"),
        "resize_linear_photo": one("Resize", photo, "", shrunk, mode="linear"),
        "resize_linear_pixels": one(
            "Resize", below(256, 1, 72 * n, 1280, 3, dtype=np.uint8), "", [1.0, 0.5, 0.5, 1.0], mode="linear"
        ),
        "resize_cubic": one("Resize", image(1, 3, 26 * n, 256), "", doubled, mode="cubic"),
        "resize_antialiased": one("Resize", photo, "", shrunk, mode="linear", antialias=1),
        "grid_sample": one("GridSample", image(1, 3, 256, 256), uniform(-1, 1, 1, 26 * n, 256, 2, fixed=(3,))),
        "grid_sample_features": one("GridSample", image(8, 32, 64, 64), uniform(-1, 1, 8, 30 * n, 4, 2, fixed=(3,))),
        "roi_align": one(
            "RoiAlign",
            image(1, 256, 50, 50),
            boxes(10 * n, side=50),
            below(1, 10 * n),
            output_height=7,
            output_width=7,
            sampling_ratio=2,
        ),
    }


def same_padding(g: Graph, height: int) -> str:
    """TensorFlow's SAME, worked out in floats from the size of the image."""
    x = g.Relu(g.Conv(image(1, 3, height, 300), (16, 3, 3, 3), pads=[1] * 4))
    for _ in range(3):
        size = g.Slice(g.Shape(x), [2], [4])
        steps = g.Cast(g.Ceil(g.Div(g.Cast(size, to=TensorProto.FLOAT), 2.0)), to=TensorProto.INT64)
        total = g.Max(g.Sub(g.Add(g.Mul(steps, [2]), [1]), size), [0])
        before = g.Div(total, [2])
        x = g.Pad(x, g.Concat([0, 0], before, [0, 0], g.Sub(total, before), axis=0))
        x = g.Relu(g.Conv(x, (16, 16, 3, 3), strides=[2, 2]))
    return x


def products(n: int) -> dict[str, Build]:
    features, same = image(1, 64, 6 * n, 56), {"pads": [1] * 4}
    return {
        "matmul": one("MatMul", rows(25 * n, 512), (512, 512)),
        "matmul_fed": one("MatMul", normal(30 * n, 300), normal(300, 300)),
        "matmul_double": one("MatMul", normal(30 * n, 300, dtype=np.float64), normal(300, 300, dtype=np.float64)),
        "matmul_small_batches": one("MatMul", normal(2000 * n, 4, 4), normal(2000 * n, 4, 4)),
        "matmul_points": one("MatMul", rows(20_000 * n, 3), (3, 3)),
        "long_dot": one("MatMul", normal(1, 100_000 * n), normal(100_000 * n, 1)),
        "matrix_by_column": one("MatMul", normal(200 * n, 2048), normal(2048, 1)),
        "row_by_matrix": one("MatMul", normal(1, 2048), normal(2048, 200 * n)),
        "query_by_documents": one("Gemm", rows(1, 384), rows(1000 * n, 384), transB=1),
        "gram_matrix": one("Gemm", normal(5000 * n, 16), normal(5000 * n, 16), transA=1),
        "einsum_heads": one("Einsum", normal(n, 64, 8, 32), normal(n, 64, 8, 32), equation="bqhd,bkhd->bhqk"),
        "matmul_integers": one(
            "MatMulInteger", below(256, 25 * n, 512, dtype=np.uint8, fixed=(1,)), np.ones((512, 512), np.int8)
        ),
        "conv": one("Conv", features, (64, 64, 3, 3), **same),
        "conv_pointwise": one("Conv", features, (128, 64, 1, 1)),
        "conv_dilated": one("Conv", features, (64, 64, 3, 3), dilations=[4, 4], pads=[4] * 4),
        "conv_stem": one("Conv", image(1, 3, 22 * n, 224), (32, 3, 7, 7), strides=[2, 2], pads=[3] * 4),
        "conv_to_three_channels": one("Conv", image(1, 32, 26 * n, 256), (3, 32, 3, 3), **same),
        "conv_small_groups": one("Conv", image(1, 128, 6 * n, 56), (128, 4, 3, 3), group=32, **same),
        "conv_signal": one("Conv", image(1, 64, 400 * n), (64, 64, 7), pads=[3, 3]),
        "conv_volume": one("Conv", image(1, 16, 2 * n, 32, 32), (16, 16, 3, 3, 3), pads=[1] * 6),
        "conv_transpose": one("ConvTranspose", features, (64, 32, 4, 4), strides=[2, 2], **same),
        "conv_transpose_odd": one("ConvTranspose", features, (64, 32, 3, 3), strides=[2, 2], **same),
        "conv_transpose_volume": one("ConvTranspose", image(1, 32, 2 * n, 16, 16), (32, 16, 2, 2, 2), strides=[2] * 3),
        "conv_after_float_sizes": lambda g: same_padding(g, 30 * n),
        "lstm": one("LSTM", normal(10 * n, 4, 64, fixed=(2,)), (1, 512, 64), (1, 512, 128), hidden_size=128),
        "gru": one("GRU", normal(10 * n, 1, 64, fixed=(2,)), (1, 384, 64), (1, 384, 128), hidden_size=128),
    }


def signals(n: int) -> dict[str, Build]:
    return {
        "fourier": one("DFT", normal(20 * n, 512, 1, fixed=(1, 2)), onesided=1),
        "spectrogram": one("STFT", normal(1, 4000 * n, 1, fixed=(2,)), 160, np.hanning(400)),
        "determinant": one("Det", normal(1000 * n, 3, 3, fixed=(1, 2))),
        "cross_entropy": one("SoftmaxCrossEntropyLoss", normal(50 * n, 1000), below(1000, 50 * n)),
        "scaler": one("Scaler", rows(5000 * n, 10), domain=ML, offset=[0.5] * 10, scale=[2.0] * 10),
        "normalizer": one("Normalizer", rows(5000 * n, 10), domain=ML, norm="L2"),
    }


def models(n: int) -> dict[str, Build]:
    """The job of each grows in proportion to `n`, or as a sort does."""
    families = elementwise, movement, indexing, reductions, sorting, windows, resampling, products, signals
    return {f"{family.__name__}/{name}": build for family in families for name, build in family(n).items()}
