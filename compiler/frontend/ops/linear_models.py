"""Linear models and support vector machines, as matrix products."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from ...ir import dims as d
from ...ir import tensors as t
from ...ir.arithmetic import clip, exp, maximum, power, tanh, where
from ...ir.builder import refusal
from ...ir.dtypes import DType
from ...ir.graph import Value
from ...ir.scalars import const
from ...ir.types import TensorType
from ...kernel.builder import KernelBuilder
from ...kernel.ir import Buffer
from ...routines.tracing import routine
from ..registry import operator
from .activations import sigmoid
from .gathers import gather
from .operands import Floats, require_one_of
from .scores import ML, as_rows, best_label, both_classes, class_labels, label_at, transformed

_MAX_SWEEPS = 100


def _matrix(numbers: Floats, rows: int, what: str) -> np.ndarray:
    if rows < 1 or not numbers or len(numbers) % rows:
        raise refusal(f"its {len(numbers)} {what} do not make {rows} equal rows")
    return np.array(numbers, np.float32).reshape(rows, -1)


def _vector(numbers: Floats, count: int, what: str, dtype: DType = DType.f32) -> Value:
    if len(numbers) != count:
        raise refusal(f"it needs {count} {what}, not {len(numbers)}")
    return t.constant(numbers, dtype)


def _affine(x: Value, coefficients: Floats, intercepts: Floats, targets: int) -> Value:
    scores = t.matmul(as_rows(x), t.constant(_matrix(coefficients, targets, "coefficients").T))
    return scores + _vector(intercepts, targets, "intercepts") if intercepts else scores


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value, *, targets: int, post_transform: str, coefficients: Floats = (), intercepts: Floats = ()
) -> Value:
    return transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *, coefficients: Floats, multi_class: int, post_transform: str, intercepts: Floats = (),
    classlabels_ints: Sequence[int] = (), classlabels_strings: Sequence[str] = (),
) -> list[Value]:  # fmt: skip
    del multi_class  # It tells how the model was trained; the transform does the rest.
    labels = class_labels(classlabels_ints, classlabels_strings)
    if len(labels) == 2 and len(intercepts) == 1:
        score = _affine(x, coefficients, intercepts, 1)
        return [label_at(labels, score > 0), both_classes(score, post_transform, is_probability=True)]
    scores = _affine(x, coefficients, intercepts, len(labels))
    return [best_label(labels, scores), transformed(scores, post_transform)]


def _similarities(x: Value, vectors: np.ndarray, kernel: str, parameters: Floats) -> Value:
    """[rows, vectors] in float64, since both a distance made of products and the sum that follows cancel."""
    require_one_of("kernel_type", kernel, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    if len(parameters) not in (0, 3):
        raise refusal("its kernel_params must be gamma, coef0 and degree")
    gamma, offset, degree = parameters or (0, 0, 0)
    rows, wide = as_rows(x, DType.f64), vectors.astype(np.float64)
    products = t.matmul(rows, t.constant(wide.T))
    match kernel:
        case "POLY":
            return power(products * gamma + offset, degree)
        case "SIGMOID":
            return tanh(products * gamma + offset)
        case "RBF":
            distances = t.reduce("add", rows * rows, [1]) + t.constant(np.sum(wide * wide, axis=1)) - 2 * products
            return t.cast(exp(t.cast(distances * -gamma, DType.f32)), DType.f64)
    return products


@operator("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *, kernel_type: str, n_supports: int, one_class: int, post_transform: str,
    coefficients: Floats = (), kernel_params: Floats = (), rho: Floats = (), support_vectors: Floats = (),
) -> Value:  # fmt: skip
    if n_supports:
        similar = _similarities(x, _matrix(support_vectors, n_supports, "support_vectors"), kernel_type, kernel_params)
        weights = t.unsqueeze(_vector(coefficients, n_supports, "coefficients", DType.f64), [1])
        score = t.cast(t.matmul(similar, weights) + _vector(rho, 1, "rho", DType.f64), DType.f32)
    else:
        score = _affine(x, coefficients, rho, 1)
    return where(score > 0, t.constant(1, DType.f32), -1) if one_class else transformed(score, post_transform)


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Value,
    *, kernel_type: str, post_transform: str, coefficients: Floats = (), kernel_params: Floats = (), rho: Floats = (),
    support_vectors: Floats = (), vectors_per_class: Sequence[int] = (), prob_a: Floats = (), prob_b: Floats = (),
    classlabels_ints: Sequence[int] = (), classlabels_strings: Sequence[str] = (),
) -> list[Value]:  # fmt: skip
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = _affine(x, coefficients, [*rho[:1]] * classes, classes)
        return [best_label(labels, scores), transformed(scores, post_transform)]
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise refusal(f"its vectors_per_class must give a count for each of its {classes} classes")
    vectors = _matrix(support_vectors, sum(vectors_per_class), "support_vectors")
    weights = _matrix(coefficients, classes - 1, "coefficients").T.astype(np.float64)
    if len(weights) != len(vectors):
        raise refusal(f"it needs {classes - 1} coefficients for each support vector")
    biases = _vector(rho, classes * (classes - 1) // 2, "rho", DType.f64)

    # Each pair of classes holds a duel, to whose score the vectors of both contribute.
    similar, ends = _similarities(x, vectors, kernel_type, kernel_params), np.cumsum([0, *vectors_per_class]).tolist()
    shares = [t.matmul(t.narrow(similar, 1, a, b - a), t.constant(weights[a:b])) for a, b in itertools.pairwise(ends)]
    joined, (first, second) = t.concat(shares, 1), np.triu_indices(classes, 1)
    duels = _pick(joined, first * (classes - 1) + second - 1) + _pick(joined, second * (classes - 1) + first)
    duels = t.cast(duels + biases, DType.f32)
    wins = t.reduce("add", _table(t.cast(duels > 0, DType.f32), classes), [2])
    label = best_label(labels, t.squeeze(wins, [2]))
    if prob_a or prob_b:
        logits = duels * _vector(prob_a, len(first), "prob_a") + _vector(prob_b, len(first), "prob_b")
        return [label, transformed(_couple(_table(clip(sigmoid(-logits), 1e-7, 1 - 1e-7), classes)), post_transform)]
    if classes > 2:
        return [label, transformed(duels, post_transform)]
    if post_transform == "LOGISTIC":
        return [label, t.concat([1 - sigmoid(duels), sigmoid(duels)], 1)]
    return [label, both_classes(duels, post_transform, is_probability=post_transform != "NONE")]


def _pick(x: Value, columns: np.ndarray) -> Value:
    return gather(x, t.constant(columns, DType.i64), axis=1)


def _table(duels: Value, classes: int) -> Value:
    """[rows, classes, classes]: each class's share of its duel with each other, from the first's share of each duel."""
    upper = np.triu(np.ones((classes, classes), bool), 1)
    numbers = np.zeros(upper.shape, np.int64)
    numbers[upper] = np.arange(upper.sum())
    shares = _pick(duels, numbers + numbers.T)
    return where(t.constant(upper), shares, where(t.constant(upper.T), 1 - shares, 0))


def _couple(shares: Value) -> Value:
    """Probabilities of classes from those of duels, by Wu, Lin and Weng's second method.

    It minimises p'Qp by coordinate descent, and stops when LIBSVM does: the answer depends on that.
    """
    rows, classes = shares.shape[0], int(shares.shape[1])
    losses = t.swap_last_axes(shares)
    form = where(t.constant(np.eye(classes, dtype=bool)), t.reduce("add", losses * losses, [2]), -(shares * losses))

    def couple(k: KernelBuilder, forms: Buffer, result: Buffer) -> None:
        zero, all_slopes = const(0, DType.f32), k.scratch("slopes", DType.f32, rows * classes)
        with k.parallel(rows, 32 * classes * classes) as row:
            q, p = k.pointer(forms, row * classes * classes), k.pointer(result, row * classes)
            slopes = k.pointer(all_slopes, row * classes)
            with k.loop(0, classes) as i:
                k.store(p, i, 1 / classes)
            with k.repeat(_MAX_SWEEPS):
                level, error = k.variable(zero), k.variable(zero)
                with k.loop(0, classes) as i:
                    k.store(slopes, i, zero)
                    with k.loop(0, classes) as j:
                        k.store(slopes, i, slopes[i] + q[i * classes + j] * p[j])
                    k.assign(level, level.value + p[i] * slopes[i])
                with k.loop(0, classes) as i:
                    k.assign(error, maximum(error.value, abs(slopes[i] - level.value)))
                k.break_if(error.value < 0.005 / classes)
                with k.loop(0, classes) as i:
                    curvature = q[i * (classes + 1)]
                    step = k.let((level.value - slopes[i]) / curvature)
                    k.store(p, i, p[i] + step)
                    k.assign(level, (level.value + step * (step * curvature + 2 * slopes[i])) / (1 + step) / (1 + step))
                    with k.loop(0, classes) as j:
                        k.store(slopes, j, (slopes[j] + step * q[i * classes + j]) / (1 + step))
                        k.store(p, j, p[j] / (1 + step))

    return routine(couple, [form], [TensorType(DType.f32, (rows, d.dim(classes)))])[0]
