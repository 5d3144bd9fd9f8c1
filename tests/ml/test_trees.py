"""Tree ensembles, against ONNX Runtime and against their definition."""

import itertools
import operator
from collections import defaultdict

import numpy as np
import pytest
import tensorkiln
from onnx import numpy_helper
from support import Graph, assert_agrees, normal, oracle, run
from tensorkiln.api.compilation import Compilation
from tensorkiln.targets.registry import host_target

COMPARISONS = {"LEQ": operator.le, "LT": operator.lt, "GTE": operator.ge, "GT": operator.gt}
TESTS = COMPARISONS | {"EQ": operator.eq, "NEQ": operator.ne}
COLUMNS = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids falsenodeids".split()  # noqa: SIM905
VALUES = np.float32([-np.inf, -2, -1, -0.0, 0, 1e-45, 0.5, 1, 2, 3, np.inf, np.nan])


def listed(trees, prefix="target"):
    """Attributes from nested tuples: a split is (feature, mode, threshold, missing, yes, no), and a leaf is a dict."""
    lists = defaultdict(list)

    def add(tree, node, ids):
        number = next(ids)
        position, is_leaf = len(lists["nodes_nodeids"]), isinstance(node, dict)
        feature, mode, threshold, missing = (0, "", 0, 0) if is_leaf else node[:4]
        row = tree, number, feature, f"BRANCH_{mode}" if mode else "LEAF", float(threshold), missing, 0, 0
        for name, value in zip(COLUMNS, row, strict=True):
            lists[f"nodes_{name}"].append(value)
        if is_leaf:
            for target, weight in node.items():
                for name, value in {"treeids": tree, "nodeids": number, "ids": target, "weights": weight}.items():
                    lists[f"{prefix}_{name}"].append(value)
        else:
            lists["nodes_truenodeids"][position] = add(tree, node[4], ids)
            lists["nodes_falsenodeids"][position] = add(tree, node[5], ids)
        return number

    for tree, root in enumerate(trees):
        add(tree, root, itertools.count())
    return dict(lists)


def model_of(op, dtype=np.float32, outputs=1, opset=3, **attributes):
    g = Graph()
    results = getattr(g, op)(g.input("x", [None, None], dtype), domain="ai.onnx.ml", outputs=outputs, **attributes)
    model = g.model(*([results] if outputs == 1 else results))
    next(entry for entry in model.opset_import if entry.domain == "ai.onnx.ml").version = opset
    return model


def regressor(trees, n_targets=1, **options):
    return model_of("TreeEnsembleRegressor", n_targets=n_targets, **listed(trees) | options)


def grow(count, depth, modes=tuple(COMPARISONS), leaf=lambda rng: {0: rng.normal()}):
    rng = np.random.default_rng(count)

    def node(left):
        if not left or rng.random() < 0.1:
            return leaf(rng)
        # One side is shallow, so that deep trees stay small.
        children = [node(left - 1), node(min(left - 1, 2))][:: rng.choice([1, -1])]
        return int(rng.integers(4)), rng.choice(modes), rng.choice(VALUES[:-1]), int(rng.integers(2)), *children

    return [node(depth) for _ in range(count)]


def rows(count, dtype=np.float32):
    return {"x": np.random.default_rng(count).choice(VALUES, (count, 5)).astype(dtype)}


@pytest.mark.parametrize(("modes", "depth"), [(tuple(COMPARISONS), 5), (tuple(TESTS), 30)])
def test_same_bits_as_onnx_runtime_for_any_rows_and_threads(modes, depth):
    model = regressor(grow(37, depth, modes), base_values=[0.25])
    compiled = [tensorkiln.compile(model, threads=threads) for threads in (1, 3)]
    for count, each in itertools.product((1, 7, 8, 77, 2051), compiled):
        np.testing.assert_array_equal(*each.run(rows(count)).values(), *oracle(model, rows(count)))
    assert [x.shape for x in compiled[0].run(rows(0)).values()] == [(0, 1)]


@pytest.mark.parametrize("targets", [1, 3])
def test_few_rows_share_out_the_trees_with_the_same_bits(targets, tmp_path):
    model = regressor(grow(301, 12, leaf=lambda rng: {int(rng.integers(targets)): rng.normal()}), targets)
    assert Compilation(model, host_target()).listing("kernels").count("parallel item") >= 4
    tensorkiln.compile(model).save(tmp_path / "model.kiln")
    alone, several, many = (tensorkiln.load(tmp_path / "model.kiln", threads=n) for n in (1, 2, 12))
    for count in (0, 1, 7, 8, 9, 47, 49, 1000):
        (expected,) = alone.run(rows(count)).values()
        for each in (several, many):
            np.testing.assert_array_equal(*each.run(rows(count)).values(), expected, strict=True)
    np.testing.assert_array_equal(*many.run(rows(47)).values(), *oracle(model, rows(47)))


@pytest.mark.parametrize(
    ("function", "targets", "each"), [("SUM", 23, 23), ("AVERAGE", 5, 1), ("MIN", 7, 2), ("MAX", 3, 1)]
)
def test_several_targets(function, targets, each):
    def leaf(rng):
        first = int(rng.integers(targets - each + 1))
        return {first + n: rng.normal() for n in range(each)}

    assert_agrees(regressor(grow(3, 4, leaf=leaf), targets, aggregate_function=function), rows(43))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_double_thresholds_are_exact(dtype):
    thresholds = [0.1, -0.1, 0.0, 1e-50, -1e-50, 0.5, 1e300, -1e300, np.inf, -np.inf, np.nan]
    splits = list(itertools.product(TESTS, thresholds))
    attributes = listed([(0, mode, value, 0, {n: 1.0}, {n: 0.0}) for n, (mode, value) in enumerate(splits)])
    attributes["nodes_values_as_tensor"] = numpy_helper.from_array(np.float64(attributes.pop("nodes_values")))
    with np.errstate(over="ignore"):
        near = np.array(thresholds).astype(dtype)
    x = np.concatenate([near, np.nextafter(near, dtype(np.inf)), np.nextafter(near, dtype(-np.inf))])
    (actual,) = run(model_of("TreeEnsembleRegressor", dtype, n_targets=len(splits), **attributes), {"x": x[:, None]})
    np.testing.assert_array_equal(actual, np.transpose([TESTS[mode](x.astype(float), value) for mode, value in splits]))


def test_integer_features():
    attributes = listed(grow(9, 4), "class")
    model = model_of("TreeEnsembleClassifier", np.int64, 2, classlabels_int64s=[0, 1], **attributes)
    assert_agrees(model, {"x": np.random.default_rng(0).integers(-3, 4, (20, 4))})


def test_chains_of_categories():
    """As LightGBM's exporter writes them. Links that lead to different subtrees must stay apart."""
    shared, other = (1, "LEQ", 0, 1, {0: 1.0}, {0: 2.0}), (1, "LEQ", 0, 0, {0: 1.0}, {0: 2.0})
    chain = {0: 4.0}
    for category in range(40):
        chain = (
            2 * (category == 30),
            "EQ",
            category - 2,
            int(category == 7),
            other if category == 4 else shared,
            chain,
        )
    x = np.float32(list(itertools.product([*range(-4, 42), 0.5, np.nan], [-1, 1, np.nan], [28, 0])))

    def follow(node, row):
        while not isinstance(node, dict):
            feature, mode, threshold, missing, yes, no = node
            node = yes if TESTS[mode](row[feature], threshold) or (missing and np.isnan(row[feature])) else no
        return node[0]

    np.testing.assert_array_equal(run(regressor([chain]), {"x": x})[0].ravel(), [follow(chain, row) for row in x])


def ensemble(**changes):
    attributes = {
        "n_targets": 2, "tree_roots": [0, 1], "nodes_featureids": [0, 1], "nodes_missing_value_tracks_true": [0, 1],
        "nodes_modes": np.uint8([6, 6]), "nodes_splits": np.float32([0, 0]),
        "membership_values": np.float32([0, 2, np.nan, -1, 0.5, np.inf, np.nan]),
        "nodes_truenodeids": [1, 0], "nodes_trueleafs": [0, 1], "nodes_falsenodeids": [2, 1],
        "nodes_falseleafs": [1, 1], "leaf_targetids": [0, 1, 0], "leaf_weights": np.float32([1, 10, 100]),
    } | changes  # fmt: skip
    packed = {name: numpy_helper.from_array(x) if isinstance(x, np.ndarray) else x for name, x in attributes.items()}
    return model_of("TreeEnsemble", opset=5, **packed)


def test_sets_and_subtrees_that_trees_share():
    x = rows(200)["x"]
    second = np.where((np.isin(x[:, 1], [-1, 0.5, np.inf]) | np.isnan(x[:, 1]))[:, None], [1, 0], [0, 10])
    first = np.where(np.isin(x[:, :1], [0, 2]), second, [100, 0])
    np.testing.assert_array_equal(run(ensemble(), {"x": x})[0], first + second)


@pytest.mark.parametrize(
    ("labels", "leaf", "options"),
    [
        ([5, 7], lambda rng: {0: rng.random() / 4}, {}),
        ([5, 7], lambda rng: {0: rng.normal()}, {"base_values": [0.3]}),
        ([5, 7], lambda rng: {0: rng.normal()}, {"post_transform": "LOGISTIC"}),
        ([5, 7], lambda rng: {1: rng.normal()}, {"post_transform": "SOFTMAX"}),
        ([9, -1, 4], lambda rng: {int(rng.integers(3)): rng.random()}, {"post_transform": "SOFTMAX_ZERO"}),
        ([9, -1, 4], lambda rng: dict(enumerate(rng.random(3) / 5)), {"post_transform": "PROBIT"}),
    ],
)
def test_classifier(labels, leaf, options):
    attributes = listed(grow(4, 3, leaf=leaf), "class") | options
    assert_agrees(
        model_of("TreeEnsembleClassifier", outputs=2, classlabels_int64s=labels, **attributes), rows(50), tolerance=1e-4
    )


def test_two_scored_classes_give_the_better_label():
    attributes = listed([(0, "LT", 0, 0, {0: 0.9, 1: 0.1}, {0: 0.2, 1: 0.8})], "class")
    model = model_of("TreeEnsembleClassifier", outputs=2, classlabels_int64s=[5, 7], **attributes)
    assert run(model, {"x": np.float32([[-1], [1]])})[0].tolist() == [5, 7]


def test_trees_that_are_only_leaves():
    assert run(regressor([{0: 1.0}, {0: 2.0}]), rows(9))[0].tolist() == [[3]] * 9


STUMP = [(3, "LEQ", 0, 0, {0: 1.0}, {0: 2.0})]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (regressor(STUMP, nodes_truenodeids=[0, 0, 0]), "cycle"),
        (regressor(STUMP, nodes_truenodeids=[9, 0, 0]), "its tree lacks"),
        (regressor(STUMP, nodes_nodeids=[0, 1, 1]), "same id"),
        (regressor(STUMP, nodes_featureids=[-1, 0, 0]), "features is out of range"),
        (regressor(STUMP, nodes_values=[0.0]), "same length"),
        (regressor(STUMP, nodes_modes=["BRANCH_NEAR", "LEAF", "LEAF"]), "BRANCH_NEAR"),
        (regressor(STUMP, target_ids=[0, 1]), "none of its 1 targets"),
        (regressor(STUMP, base_values=[1.0, 2.0]), "2 base values"),
        (ensemble(tree_roots=[2]), "roots"),
        (ensemble(nodes_falsenodeids=[3, 1]), "branches"),
        (ensemble(membership_values=np.float32([0, np.nan])), "2 sets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_trees_are_refused(model, cause):
    with pytest.raises(tensorkiln.Error, match=cause):
        tensorkiln.compile(model)


def test_too_few_features_are_refused():
    with pytest.raises(tensorkiln.Error, match="read 4 features, but its input has 3"):
        run(regressor(STUMP), {"x": normal(2, 3)})


def test_string_labels():
    attributes = listed(grow(4, 3, leaf=lambda rng: dict(enumerate(rng.random(3)))), "class")
    model = model_of("TreeEnsembleClassifier", outputs=2, classlabels_strings=["yes", "", "naïve"], **attributes)
    assert run(model, rows(30))[0].tolist() == oracle(model, rows(30))[0].tolist()
