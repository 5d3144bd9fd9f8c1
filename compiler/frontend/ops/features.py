"""The operators of ai.onnx.ml that prepare numeric features."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import equal, is_nan, sqrt, where
from ...ir.builder import refusal
from ...ir.dims import Index
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.primitives import Elements
from ...ir.scalars import Expr, when
from ..registry import operator
from .gathers import gather
from .operands import require_one_of, require_rank, stretched
from .scores import ML


def _per_feature(numbers: Sequence[float], x: Value, what: str) -> Value:
    """One number serves for all features."""
    return stretched(t.constant(numbers, x.dtype), x.shape, what)


@operator("Scaler", domain=ML)
def scaler(x: Value, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Value:
    x = t.cast(x, DType.f64 if x.dtype is DType.f64 else DType.f32)
    return t.cast((x - _per_feature(offset, x, "its offset")) * _per_feature(scale, x, "its scale"), DType.f32)


@operator("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: str) -> Value:
    require_one_of("norm", norm, ("MAX", "L1", "L2"))
    require_rank(x, 1, 2)
    x, last = t.cast(x, DType.f32), [x.rank - 1]
    if norm == "MAX":
        size = t.reduce("max", x, last)
    else:
        size = t.reduce("add", abs(x), last) if norm == "L1" else sqrt(t.reduce("add", x * x, last))
    return x / where(equal(size, 0), 1, size)


@operator("Imputer", domain=ML)
def imputer(
    x: Value,
    *, replaced_value_float: float, replaced_value_int64: int,
    imputed_value_floats: Sequence[float] = (), imputed_value_int64s: Sequence[int] = (),
) -> Value:  # fmt: skip
    is_float = x.dtype in FLOATS
    marker = replaced_value_float if is_float else replaced_value_int64
    imputed = imputed_value_floats if is_float else imputed_value_int64s
    if not imputed:
        raise refusal(f"for an input of {x.dtype.numpy}, it needs imputed_value_{'floats' if is_float else 'int64s'}")
    is_missing = is_nan(x) if math.isnan(marker) else equal(x, marker)
    return where(is_missing, _per_feature(imputed, x, "its imputed value"), x)


@operator("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float) -> Value:
    return t.cast(t.cast(x, x.dtype if x.dtype in FLOATS else DType.f64) > threshold, x.dtype)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    require_rank(x, 1)
    return gather(t.unsqueeze(x, [0]) if x.rank == 1 else x, t.reshape(indices, [indices.tensor.size]), axis=-1)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*parts: Value, inputdimensions: Sequence[int] = ()) -> Value:
    if len(inputdimensions) != len(parts) or min(inputdimensions) < 0:
        raise refusal(f"its inputdimensions must give a width for each of its {len(parts)} inputs")

    def cut_or_padded(index: Index, part: Elements) -> Expr:
        return when(d.less(index[1], part.shape[1]), part[index], 0)

    columns = []
    for part, width in zip(parts, inputdimensions, strict=True):
        rows = (part.shape[0], d.product(part.shape[1:])) if part.rank > 1 else (d.dim(1), part.tensor.size)
        columns.append(t.generate(DType.f32, (rows[0], width), cut_or_padded, t.reshape(part, rows)))
    return t.concat(columns, 1)
