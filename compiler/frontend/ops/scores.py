"""What the classifiers and regressors of ai.onnx.ml share: their input, their transforms and their labels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...ir import tensors as t
from ...ir.arithmetic import equal, exp, log, sqrt, where
from ...ir.builder import refusal
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.integers import as_dim
from .activations import sigmoid
from .normalization import softmax
from .operands import require_one_of, require_rank
from .reductions import position_of_extreme

ML = "ai.onnx.ml"
# In the order in which TreeEnsemble numbers them.
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_rows(x: Value, dtype: DType = DType.f32) -> Value:
    """[rows, features]. A vector is one row."""
    require_rank(x, 1, 2)
    return t.cast(t.unsqueeze(x, [0]) if x.rank == 1 else x, dtype)


def transformed(scores: Value, transform: str) -> Value:
    require_one_of("post_transform", transform, TRANSFORMS)
    match transform:
        case "SOFTMAX":
            return softmax(scores, [1])
        case "LOGISTIC":
            return sigmoid(scores)
        case "SOFTMAX_ZERO":
            weights = where(abs(scores) > 1e-7, exp(scores - t.reduce("max", scores, [1])), 0)
            total = t.reduce("add", weights, [1])
            return weights / where(equal(total, 0), 1, total)
        case "PROBIT":
            return _probit(scores)
    return scores


def _probit(p: Value) -> Value:
    """With Winitzki's approximation of the inverse error function, which ONNX's reference uses too."""
    x, a = 2 * p - 1, 0.147
    logarithm = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * a) + logarithm * 0.5
    size = sqrt(sqrt(middle * middle - logarithm / a) - middle) * math.sqrt(2)
    return where(x < 0, -size, size)


def both_classes(score: Value, transform: str, is_probability: bool) -> Value:
    """Both columns of a binary classifier that computes only the second, by ONNX Runtime's rules."""
    require_one_of("post_transform", transform, TRANSFORMS)
    pair = t.concat([1 - score if is_probability and transform != "LOGISTIC" else -score, score], 1)
    return pair if transform.startswith("SOFTMAX") else transformed(pair, transform)


def class_labels(integers: Sequence[int] | None, strings: Sequence[str] | None) -> np.ndarray:
    if bool(integers) == bool(strings):
        raise refusal("it needs class labels, either as integers or as strings")
    return np.array(integers, np.int64) if integers else np.array(strings, object)


def label_at(labels: np.ndarray, position: Value) -> Value:
    """[rows] from positions or truth values of [rows, 1]."""
    table = t.constant(labels)
    return t.generate(table.dtype, position.shape[:1], lambda i, x, at: x[(as_dim(at[*i, 0]),)], table, position)


def best_label(labels: np.ndarray, scores: Value) -> Value:
    """The first in a tie."""
    return label_at(labels, position_of_extreme("max", scores, 1))
