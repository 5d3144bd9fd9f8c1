"""The operators for ensembles of decision trees."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir import tensors as t
from ...ir.arithmetic import equal, where
from ...ir.builder import refusal
from ...ir.dtypes import FLOATS, DType
from ...ir.graph import Value
from ...ir.scalars import identity_of
from ..registry import operator
from ..trees.forest import Forest, Leaves, Test
from ..trees.walk import evaluate
from .operands import Floats, require_one_of
from .scores import ML, TRANSFORMS, as_rows, best_label, both_classes, class_labels, label_at, transformed

Integers = Sequence[int]
Tensor = np.ndarray | None

# In the order in which TreeEnsemble numbers them.
_COMBINERS = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}
_LEAF = -1
_TESTS = {f"BRANCH_{test.name}": test.value for test in Test if test is not Test.MEMBER} | {"LEAF": _LEAF}
_MAX_ID = 2**31


def _aggregate(forest: Forest, x: Value, function: str) -> Value:
    scores = evaluate(forest, x)
    if function in ("MIN", "MAX"):
        return where(equal(scores, float(identity_of(forest.leaves.combiner, x.dtype).attr)), 0, scores)
    return scores / max(len(forest.roots), 1) if function == "AVERAGE" else scores


def _columns(what: str, *lists: Integers | np.ndarray) -> list[np.ndarray]:
    if len({len(numbers) for numbers in lists}) > 1:
        raise refusal(f"the attributes of its {what} must all have the same length")
    return [numbers if isinstance(numbers, np.ndarray) else np.array(numbers, np.int64) for numbers in lists]


def _require_ids(what: str, ids: np.ndarray, limit: int | np.ndarray = _MAX_ID) -> None:
    if np.any((ids < 0) | (ids >= limit)):
        raise refusal(f"one of its {what} is out of range")


@operator("TreeEnsemble", domain=ML)
def tree_ensemble(
    x: Value,
    *, tree_roots: Integers, nodes_featureids: Integers, nodes_modes: np.ndarray, nodes_splits: np.ndarray,
    nodes_truenodeids: Integers, nodes_trueleafs: Integers, nodes_falsenodeids: Integers, nodes_falseleafs: Integers,
    leaf_targetids: Integers, leaf_weights: np.ndarray, aggregate_function: int, post_transform: int,
    n_targets: int = 1, nodes_missing_value_tracks_true: Integers = (), membership_values: Tensor = None,
    nodes_hitrates: Tensor = None,
) -> Value:  # fmt: skip
    del nodes_hitrates  # A hint for speed.
    require_one_of("aggregate_function", aggregate_function, range(len(_COMBINERS)))
    require_one_of("post_transform", post_transform, range(len(TRANSFORMS)))
    rows, function = as_rows(x, x.dtype.compute), list(_COMBINERS)[aggregate_function]
    features, tests, thresholds, missing, *branches = _columns(
        "nodes", nodes_featureids, nodes_modes.ravel().astype(np.int64), nodes_splits.ravel().astype(np.float64),
        nodes_missing_value_tracks_true or [0] * len(nodes_featureids),
        nodes_truenodeids, nodes_falsenodeids, nodes_trueleafs, nodes_falseleafs,
    )  # fmt: skip
    targets, weights = _columns("leaves", leaf_targetids, leaf_weights.ravel().astype(rows.dtype.numpy))
    ids, is_leaf = np.column_stack(branches[:2]), np.column_stack(branches[2:]) != 0
    roots = np.array(tree_roots, np.int64)
    _require_ids("features", features)
    _require_ids("modes", tests, len(Test))
    _require_ids("roots", roots, len(tests))
    _require_ids("branches", ids, np.where(is_leaf, len(weights), len(tests)))
    leaves = Leaves.of(len(weights), np.arange(len(weights)), targets, weights, n_targets, _COMBINERS[function])
    members = _members(np.flatnonzero(tests == Test.MEMBER), membership_values)
    forest = Forest(roots, features, tests, thresholds, missing != 0, np.where(is_leaf, ~ids, ids), members, leaves)
    return t.cast(transformed(_aggregate(forest, rows, function), TRANSFORMS[post_transform]), x.dtype)


def _members(splits: np.ndarray, listed: Tensor) -> dict[int, frozenset[float]]:
    values = np.zeros(0) if listed is None else listed.ravel().astype(np.float64)
    sets = [part[~np.isnan(part)] for part in np.split(values, np.flatnonzero(np.isnan(values)))]
    if len(sets) - (len(sets[-1]) == 0) != len(splits):
        raise refusal(f"its membership_values must hold {len(splits)} sets, each followed by a NaN")
    return {split: frozenset(found.tolist()) for split, found in zip(splits.tolist(), sets, strict=False)}


def _numbers(floats: Floats, tensor: Tensor) -> np.ndarray:
    """An attribute that may come as a tensor instead, for the sake of float64."""
    return np.array(floats, np.float64) if tensor is None else tensor.ravel().astype(np.float64)


def _listed_forest(
    nodes: Sequence[Integers], modes: Sequence[str], thresholds: np.ndarray, missing: Integers,
    votes: Sequence[Integers], weights: np.ndarray, target_count: int, combiner: str,
) -> Forest:  # fmt: skip
    """From the older operators' lists, in which a node is named by its tree's id and its own.

    `nodes` are those two, the features, and the ids of both branches. `votes` are those two and the targets.
    """
    for mode in set(modes):
        require_one_of("nodes_modes", mode, _TESTS)
    trees, ids, features, yes, no, tests, thresholds, holds = _columns(
        "nodes", *nodes, [_TESTS[mode] for mode in modes], thresholds, missing or [0] * len(modes)
    )
    leaf_trees, leaf_ids, targets, weights = _columns("leaves", *votes, weights)
    is_split = tests != _LEAF
    _require_ids("features", features[is_split])
    _require_ids("trees or nodes", np.concatenate([trees, ids, yes[is_split], no[is_split], leaf_trees, leaf_ids]))
    names, positions = np.unique(trees * _MAX_ID + ids, return_index=True)
    if len(names) < len(ids):
        raise refusal("two nodes of one tree have the same id")
    references = np.where(is_split, np.cumsum(is_split) - 1, -np.cumsum(~is_split))

    def find(tree: np.ndarray, node: np.ndarray) -> np.ndarray:
        wanted = tree * _MAX_ID + node
        found = np.searchsorted(names, wanted)
        if np.any(np.append(names, -1)[found] != wanted):
            raise refusal("a branch or a weight refers to a node that its tree lacks")
        return np.asarray(references[positions[found]])

    voters = find(leaf_trees, leaf_ids)
    counts = voters < 0  # Old exporters also gave weights to splits.
    leaves = Leaves.of(
        int(np.sum(~is_split)), ~voters[counts], targets[counts], weights[counts], target_count, combiner
    )
    children = np.column_stack([find(trees[is_split], branch[is_split]) for branch in (yes, no)])
    roots = references[np.sort(np.unique(trees, return_index=True)[1])]
    return Forest(
        roots, features[is_split], tests[is_split], thresholds[is_split], holds[is_split] != 0, children, {}, leaves
    )


def _rows_for(x: Value, thresholds: Tensor) -> Value:
    """Integers are compared as numbers of the thresholds' type."""
    is_double = x.dtype is DType.f64 if x.dtype in FLOATS else thresholds is not None and thresholds.itemsize == 8
    return as_rows(x, DType.f64 if is_double else DType.f32)


def _plus_base(scores: Value, base: np.ndarray) -> Value:
    targets = int(scores.shape[1])
    if len(base) > targets:
        raise refusal(f"it has {len(base)} base values for {targets} targets or classes")
    return scores + t.constant(np.pad(base, (0, targets - len(base))), scores.dtype) if len(base) else scores


@operator("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    x: Value,
    *, aggregate_function: str, post_transform: str, n_targets: int = 1,
    nodes_treeids: Integers = (), nodes_nodeids: Integers = (), nodes_featureids: Integers = (),
    nodes_truenodeids: Integers = (), nodes_falsenodeids: Integers = (), nodes_modes: Sequence[str] = (),
    nodes_values: Floats = (), nodes_values_as_tensor: Tensor = None, nodes_missing_value_tracks_true: Integers = (),
    target_treeids: Integers = (), target_nodeids: Integers = (), target_ids: Integers = (),
    target_weights: Floats = (), target_weights_as_tensor: Tensor = None,
    base_values: Floats = (), base_values_as_tensor: Tensor = None,
    nodes_hitrates: Floats = (), nodes_hitrates_as_tensor: Tensor = None,
) -> Value:  # fmt: skip
    del nodes_hitrates, nodes_hitrates_as_tensor  # Hints for speed.
    require_one_of("aggregate_function", aggregate_function, _COMBINERS)
    rows = _rows_for(x, nodes_values_as_tensor)
    forest = _listed_forest(
        [nodes_treeids, nodes_nodeids, nodes_featureids, nodes_truenodeids, nodes_falsenodeids],
        nodes_modes, _numbers(nodes_values, nodes_values_as_tensor), nodes_missing_value_tracks_true,
        [target_treeids, target_nodeids, target_ids],
        _numbers(target_weights, target_weights_as_tensor).astype(rows.dtype.numpy),
        n_targets, _COMBINERS[aggregate_function],
    )  # fmt: skip
    scores = _plus_base(_aggregate(forest, rows, aggregate_function), _numbers(base_values, base_values_as_tensor))
    return t.cast(transformed(scores, post_transform), DType.f32)


@operator("TreeEnsembleClassifier", domain=ML)
def tree_classifier(
    x: Value,
    *, post_transform: str, classlabels_int64s: Integers = (), classlabels_strings: Sequence[str] = (),
    nodes_treeids: Integers = (), nodes_nodeids: Integers = (), nodes_featureids: Integers = (),
    nodes_truenodeids: Integers = (), nodes_falsenodeids: Integers = (), nodes_modes: Sequence[str] = (),
    nodes_values: Floats = (), nodes_values_as_tensor: Tensor = None, nodes_missing_value_tracks_true: Integers = (),
    class_treeids: Integers = (), class_nodeids: Integers = (), class_ids: Integers = (),
    class_weights: Floats = (), class_weights_as_tensor: Tensor = None,
    base_values: Floats = (), base_values_as_tensor: Tensor = None,
    nodes_hitrates: Floats = (), nodes_hitrates_as_tensor: Tensor = None,
) -> list[Value]:  # fmt: skip
    del nodes_hitrates, nodes_hitrates_as_tensor  # Hints for speed.
    rows, labels = _rows_for(x, nodes_values_as_tensor), class_labels(classlabels_int64s, classlabels_strings)
    weights, base = _numbers(class_weights, class_weights_as_tensor), _numbers(base_values, base_values_as_tensor)
    # Exporters give a binary classifier weights for one class, usually the first, which then score the second.
    voted = set(class_ids)
    is_one_sided = len(labels) == 2 and len(voted) == 1
    has_one_score = is_one_sided and voted == {0} and len(base) < 2
    forest = _listed_forest(
        [nodes_treeids, nodes_nodeids, nodes_featureids, nodes_truenodeids, nodes_falsenodeids],
        nodes_modes, _numbers(nodes_values, nodes_values_as_tensor), nodes_missing_value_tracks_true,
        [class_treeids, class_nodeids, class_ids], weights.astype(rows.dtype.numpy),
        1 if has_one_score else len(labels), "add",
    )  # fmt: skip
    scores, is_probability = _plus_base(evaluate(forest, rows), base), bool(np.all(weights >= 0))
    if is_one_sided:
        label = label_at(labels, t.narrow(scores, 1, min(voted), 1) > (0.5 if is_probability else 0))
    else:
        label = best_label(labels, scores)
    if has_one_score:
        result = both_classes(scores, post_transform, is_probability)
    else:
        result = transformed(scores, post_transform)
    return [label, t.cast(result, DType.f32)]
