"""The operators of ai.onnx.ml that look values up, or take or give maps."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal
from ...ir.boxes import entries, zipped
from ...ir.builder import check, message, refusal
from ...ir.dims import DimLike
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.lookups import pick, position_in
from ...routines.tracing import routine
from ..registry import operator
from .casts import convert
from .gathers import gather
from .operands import require_one_of, require_rank
from .scores import ML


def _one_list(
    what: str,
    strings: Sequence[str] | None,
    integers: Sequence[int] | None,
    floats: Sequence[float] | None = None,
    tensor: np.ndarray | None = None,
) -> np.ndarray:
    forms = (strings, object), (integers, np.int64), (floats, np.float32), (tensor, None)
    given = [np.array(items, dtype).ravel() for items, dtype in forms if items is not None]
    given = [items for items in given if items.size] or given[:1]
    if len(given) != 1:
        raise refusal(f"it needs exactly one list of {what}")
    return given[0]


def _positions(keys: np.ndarray, x: Value) -> Value:
    dtype = DType.of(keys.dtype)
    if dtype is not x.dtype:
        raise refusal(f"its keys are {dtype}, but its input is {x.dtype}")
    return position_in(keys, x)


def _translate(x: Value, keys: np.ndarray, values: np.ndarray, default: object) -> Value:
    if len(keys) != len(values):
        raise refusal(f"it has {len(keys)} keys, but {len(values)} values")
    return pick(np.append(values, np.array([default], values.dtype)), _positions(keys, x))


@operator("CategoryMapper", domain=ML, for_strings=True)
def category_mapper(
    x: Value,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int,
    default_string: str,
) -> Value:
    strings, integers = np.array(cats_strings, object), np.array(cats_int64s, np.int64)
    if x.dtype is DType.string:
        return _translate(x, strings, integers, default_int64)
    return _translate(x, integers, strings, default_string)


@operator("LabelEncoder", domain=ML, for_strings=True)
def class_encoder(x: Value, *, classes_strings: Sequence[str] = (), default_int64: int, default_string: str) -> Value:
    numbers = range(len(classes_strings))
    return category_mapper(
        x, cats_int64s=numbers, cats_strings=classes_strings, default_int64=default_int64, default_string=default_string
    )


@operator("LabelEncoder", since=2, domain=ML, for_strings=True)
def label_encoder(
    x: Value,
    *,
    keys_strings: list[str] | None = None,
    keys_int64s: list[int] | None = None,
    keys_floats: list[float] | None = None,
    keys_tensor: np.ndarray | None = None,
    values_strings: list[str] | None = None,
    values_int64s: list[int] | None = None,
    values_floats: list[float] | None = None,
    values_tensor: np.ndarray | None = None,
    default_string: str,
    default_int64: int,
    default_float: float,
    default_tensor: np.ndarray | None = None,
) -> Value:
    keys = _one_list("keys", keys_strings, keys_int64s, keys_floats, keys_tensor)
    values = _one_list("values", values_strings, values_int64s, values_floats, values_tensor)
    if default_tensor is None:
        default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
        return _translate(x, keys, values, default)
    if default_tensor.size != 1 or default_tensor.dtype != values.dtype:
        raise refusal("its default_tensor must be one element of the type of its values")
    return _translate(x, keys, values, default_tensor.item())


@operator("OneHotEncoder", domain=ML, for_strings=True)
def one_hot_encoder(
    x: Value, *, cats_int64s: list[int] | None = None, cats_strings: list[str] | None = None, zeros: int
) -> Value:
    categories = _one_list("categories", cats_strings, cats_int64s)
    positions = _positions(categories, x if x.dtype is DType.string else t.cast(x, DType.i64))
    if not zeros:
        last = t.dim_of(t.reduce("max", positions, range(x.rank)))
        check(d.less(last, len(categories)), "its input has a category that it does not know")
    columns = t.iota([len(categories)], 0)
    return t.cast(equal(t.unsqueeze(positions, [x.rank]), columns), DType.f32)


def _place(values: Value, positions: Value, count: DimLike, padding: Value) -> Value:
    """One row, with each value at its position unless that is beyond the end."""

    def place_values(k: KernelBuilder, source: Buffer, where_to: Buffer, fill: Buffer, result: Buffer) -> None:
        with k.loop(0, count) as i:
            k.store(result, i, fill[0])
        with k.loop(0, values.tensor.size) as i:
            position = k.bind(where_to[i])
            k.require(d.at_most(0, position), message("its map has the negative key {}", position))
            with k.branch(d.less(position, count)):
                k.store(result, position, source[i])

    return routine(place_values, [values, positions, padding], [TensorType(values.dtype, d.shape_of([1, count]))])[0]


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Value, *, int64_vocabulary: list[int] | None = None, string_vocabulary: list[str] | None = None
) -> Value:
    (keys, values), vocabulary = entries(x), _one_list("keys", string_vocabulary, int64_vocabulary)
    row = _place(values, _positions(vocabulary, keys), len(vocabulary), t.scalar(0, values.dtype))
    last = {key: position for position, key in enumerate(vocabulary)}
    return row if len(last) == len(vocabulary) else gather(row, t.constant([last[key] for key in vocabulary]), axis=1)


@operator("CastMap", domain=ML)
def cast_map(x: Value, *, cast_to: str, map_form: str, max_map: int) -> Value:
    dtypes = {"TO_FLOAT": DType.f32, "TO_INT64": DType.i64, "TO_STRING": DType.string}
    require_one_of("cast_to", cast_to, dtypes)
    require_one_of("map_form", map_form, ("DENSE", "SPARSE"))
    keys, values = entries(x)
    values, padding = convert(values, dtypes[cast_to]), convert(t.constant(0), dtypes[cast_to])
    if map_form == "SPARSE":
        check(d.less(0, max_map), "its max_map must be positive")
        return _place(values, keys, max_map, padding)
    smaller = t.cast(keys < t.unsqueeze(keys, [1]), DType.i64)
    return _place(values, t.reduce("add", smaller, [1]), keys.shape[0], padding)


@operator("ZipMap", domain=ML)
def zip_map(
    x: Value, *, classlabels_int64s: list[int] | None = None, classlabels_strings: list[str] | None = None
) -> Value:
    labels = _one_list("labels", classlabels_strings, classlabels_int64s)
    require_rank(x, 1)
    columns = t.agree(x.shape[-1], d.dim(len(labels)), "its columns and its labels")
    return zipped(t.constant(labels), t.reshape(x, [d.product(x.shape[:-1]), columns]))
