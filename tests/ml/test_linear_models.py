"""Linear models, support vector machines and the preparation of features, against ONNX Runtime."""

import numpy as np
import pytest
import tensorkiln
from support import Graph, assert_agrees, normal, run

X = normal(19, 4)
KERNELS = {"LINEAR": [0.0, 0, 0], "POLY": [0.3, 0.5, 3], "RBF": [0.4, 0, 0], "SIGMOID": [0.2, -0.1, 0]}


def numbers(count, seed=0):
    return normal(count, seed=seed).tolist()


def model_of(op, x=X, **attributes):
    g, count = Graph(), 1 + op.endswith("Classifier")
    source = g.input("x", [None] * x.ndim, x.dtype)
    results = getattr(g, op)(source, domain="ai.onnx.ml", outputs=count, **attributes)
    return g.model(*([results] if count == 1 else results))


def check(op, x=X, **attributes):
    assert_agrees(model_of(op, x, **attributes), {"x": x}, tolerance=3e-5)


@pytest.mark.parametrize(
    ("rows", "labels", "transform"), [(3, [4, 2, 9], "SOFTMAX"), (1, [4, 2], "LOGISTIC"), (1, [4, 2], "NONE")]
)
def test_linear_classifier(rows, labels, transform):
    weights = {"coefficients": numbers(4 * rows), "intercepts": numbers(rows)}
    check("LinearClassifier", classlabels_ints=labels, post_transform=transform, **weights)


def test_linear_regressor():
    check("LinearRegressor", targets=3, coefficients=numbers(12), intercepts=numbers(3))
    check("LinearRegressor", X[0], coefficients=numbers(4))


@pytest.mark.parametrize(("kernel", "one_class"), [("POLY", 0), ("RBF", 1), ("SIGMOID", 0)])
def test_svm_regressor(kernel, one_class):
    weights = {"support_vectors": numbers(24), "coefficients": numbers(6), "rho": [0.1]}
    check(
        "SVMRegressor", n_supports=6, one_class=one_class, kernel_type=kernel, kernel_params=KERNELS[kernel], **weights
    )


def test_distances_survive_large_features():
    weights = {"support_vectors": (normal(24) + 3000).tolist(), "coefficients": numbers(6), "rho": [0.1]}
    check("SVMRegressor", X + 3000, n_supports=6, kernel_type="RBF", kernel_params=KERNELS["RBF"], **weights)


@pytest.mark.parametrize(
    ("counts", "kernel", "has_probabilities", "transform"),
    [([3, 2], "RBF", False, "NONE"), ([3, 2], "RBF", False, "LOGISTIC"), ([3, 2], "LINEAR", True, "NONE"),
     ([2, 3, 1, 2], "POLY", False, "NONE"), ([2, 3, 1, 2], "RBF", True, "NONE")],
)  # fmt: skip
def test_svm_classifier(counts, kernel, has_probabilities, transform):
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    check(
        "SVMClassifier", vectors_per_class=counts, classlabels_ints=[7, 3, 5, 1][:classes], post_transform=transform,
        kernel_type=kernel, kernel_params=KERNELS[kernel], support_vectors=numbers(4 * sum(counts)),
        coefficients=numbers((classes - 1) * sum(counts)), rho=[x / 9 for x in numbers(pairs)],
        **({"prob_a": numbers(pairs, 1), "prob_b": numbers(pairs, 2)} if has_probabilities else {}),
    )  # fmt: skip


def test_svm_without_support_vectors():
    check(
        "SVMClassifier",
        classlabels_ints=[7, 3, 5],
        coefficients=numbers(12),
        rho=[0.2],
        kernel_params=KERNELS["LINEAR"],
    )


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm):
    check("Normalizer", np.float32([[-1, -2], [0, 0], [-3, 1]]), norm=norm)


def test_scaler():
    check("Scaler", offset=numbers(4), scale=numbers(4, 1))
    check("Scaler", np.int64([[3, -8]]), offset=[0.5], scale=[2.0])


def test_imputer():
    check("Imputer", np.where(X > 0, X, np.nan), replaced_value_float=np.nan, imputed_value_floats=numbers(4))
    check("Imputer", np.int64([[3, -1], [-1, 0]]), replaced_value_int64=-1, imputed_value_int64s=[9])


def test_feature_vectorizer_cuts_and_pads():
    g = Graph()
    parts = g.input("a", [None, None]), g.input("b", [None, 2])
    model = g.model(g.FeatureVectorizer(*parts, inputdimensions=[3, 4], domain="ai.onnx.ml"))
    assert_agrees(model, {"a": X, "b": normal(19, 2)})


def test_parameters_that_do_not_fit_are_refused():
    with pytest.raises(tensorkiln.Error, match="its offset has an extent of 3"):
        run(model_of("Scaler", offset=numbers(3), scale=numbers(3)), {"x": X})
    with pytest.raises(tensorkiln.Error, match="7 coefficients"):
        tensorkiln.compile(model_of("LinearRegressor", targets=2, coefficients=numbers(7)))
