"""Unit tests of a single tree. Most pad their rows to one shape to share executables."""

import itertools
import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax, xlogy
from sklearn.tree import DecisionTreeClassifier

from jaxnb.backend.double_float import argsort_stable, from_double_float, to_double_float
from jaxnb.core.data import Block, Data
from jaxnb.core.settings import count_from_fraction
from jaxnb.learners.tree.histogram import LARGE_TABLE_ROWS
from jaxnb.learners.tree.learner import Nodes, Tree, TreeShared, grow_tree
from jaxnb.learners.tree.nodes import Features
from jaxnb.learners.tree.presorting import sort_columns
from tests.support import mark_slow_after, slow

N_ROWS, N_COLUMNS, N_CLASSES = 400, 4, 4
NUMERIC, MIXED = (0, 0, 0, 0), (8, 0, 0, 8)
GINI, ENTROPY, FOREST = Tree(), Tree("entropy"), Tree(columns_per_node=0.25)
parametrize_criteria = pytest.mark.parametrize(
    "tree", mark_slow_after({"gini": GINI, "entropy": ENTROPY})
)


def make_data(X, levels):
    X, levels = np.asarray(X, float), np.array(levels, np.int32)
    numeric, nominal = (np.flatnonzero(mask).astype(np.int32) for mask in (levels == 0, levels))
    candidate_blocks = (
        Block("gaussian", numeric),
        Block("nominal", nominal, levels[nominal], int(levels.max())),
    )
    blocks = tuple(block for block in candidate_blocks if len(block.columns))
    return Data(jnp.asarray(X), blocks, not np.isnan(X).any(), exact=to_double_float(X))


@jax.jit
def score_members(shared, members, data):
    return GINI.scan(shared, members, data).stack_scores()


@partial(jax.jit, static_argnums=0)
def compute_log_scores(tree, shared, nodes, data):
    return tree.log_scores(shared, nodes, data)


def make_padded_data(X, levels):
    X = np.asarray(X, float).reshape(len(X), -1)
    X = np.pad(X, [(0, max(N_ROWS - len(X), 0)), (0, len(levels) - X.shape[1])])
    return replace(make_data(X, levels), complete=levels == NUMERIC)


class FittedTree(NamedTuple):
    tree: Tree
    shared: TreeShared
    nodes: Nodes
    levels: tuple[int, ...]

    def predict_proba(self, X):
        scores = compute_log_scores(GINI, self.shared, self.nodes, make_padded_data(X, self.levels))
        assert np.isfinite(scores).all()
        return softmax(np.asarray(scores), axis=1)[: len(X)]

    def predict(self, X):
        return self.predict_proba(X).argmax(axis=1)

    def apply_root_split(self, X):
        """Whether each row goes to the root's right child, computed without jaxnb."""
        nodes = self.nodes
        x = X[:, nodes.column[0]]
        right = x > from_double_float(nodes.threshold[0])
        if self.levels[nodes.column[0]]:
            listed = np.isin(x, nodes.codes[nodes.list_start[0] : nodes.list_stop[0]])
            right = listed == nodes.listed_right[0]
        return np.where(np.isnan(x), nodes.missing_right[0], right)


def make_fit_arguments(tree, X, y, weight=None, levels=NUMERIC, columns=None):
    data = make_padded_data(X, levels)
    padding = (0, len(data.values) - len(y))
    weight = np.pad(np.ones(len(y)) if weight is None else np.asarray(weight, float), padding)
    y = np.pad(y, padding).astype(np.int32)
    columns = np.ones(len(levels), bool) if columns is None else np.array(columns)
    weight = weight.astype(data.values.dtype)
    shared = tree.prepare(data, y, weight, N_CLASSES)
    return shared, data, y, weight, columns


def fit_tree(tree, X, y, weight=None, levels=NUMERIC, columns=None, seed=0):
    shared, *inputs = make_fit_arguments(tree, X, y, weight, levels, columns)
    nodes = tree.fit(jax.random.key(seed), shared, *inputs)
    return FittedTree(tree, shared, jax.device_get(nodes), levels)


def make_dataset(seed, n=N_ROWS, levels=NUMERIC, n_classes=N_CLASSES):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, N_COLUMNS)).astype(np.float32)
    y = (2 * X[:, 0] + X[:, 1] * X[:, 2] + rng.normal(size=n)).astype(int) % n_classes
    if levels == MIXED:
        X[:, [0, 3]] = np.floor(3 * X[:, [0, 3]]) % 8
        X[rng.random(X.shape) < 0.1] = np.nan
    return X, y, rng.uniform(0.2, 1.8, n).astype(np.float32)


def compute_split_impurity(tree, y, weight, right):
    """The weighted impurity, summed over both children, in float64."""
    sides = np.array([np.bincount(y[s], weight[s], minlength=N_CLASSES) for s in (right, ~right)])
    proportions = sides / sides.sum(axis=1, keepdims=True)
    if tree.criterion == "gini":
        return (sides * (1 - proportions)).sum()
    return -xlogy(sides, proportions).sum()


def compute_leaf_weights(nodes):
    leaves = np.flatnonzero(nodes.left[: nodes.left.max() + 2] == 0)
    return np.array([nodes.weights[nodes.list_start[i] : nodes.list_stop[i]].sum() for i in leaves])


def assert_same_nodes(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def count_matching_splits(fitted, X, y, weight):
    """Compare each node with scikit-learn's split of its rows; only a tie may differ."""
    tree, nodes, matches = fitted.tree, fitted.nodes, 0
    pending = [(0, np.flatnonzero(weight > 0))]
    while pending:
        node, rows = pending.pop()
        fraction = tree.min_leaf_weight / weight[rows].sum()
        reference = DecisionTreeClassifier(
            criterion=tree.criterion,
            max_depth=1,
            min_weight_fraction_leaf=min(fraction, 0.5),
            random_state=0,
        )
        reference = reference.fit(X[rows], y[rows], weight[rows]).tree_
        assert (nodes.left[node] > 0) == (reference.node_count > 1 and fraction <= 0.5)
        if nodes.left[node] == 0:
            continue
        right = X[rows, nodes.column[node]] > from_double_float(nodes.threshold[node])
        reference_right = X[rows, reference.feature[0]] > reference.threshold[0]
        if nodes.column[node] == reference.feature[0] and (right == reference_right).all():
            threshold = from_double_float(nodes.threshold[node])
            assert threshold == pytest.approx(reference.threshold[0], rel=1e-6)
            matches += 1
        else:
            actual, expected = (
                compute_split_impurity(tree, y[rows], weight[rows], r)
                for r in (right, reference_right)
            )
            assert actual == pytest.approx(expected, rel=1e-5)
        pending += [(nodes.left[node], rows[~right]), (nodes.left[node] + 1, rows[right])]
    return matches


@parametrize_criteria
@pytest.mark.parametrize("weights", ["fractional", "bootstrap"])
def test_splits_match_sklearn(tree, weights):
    X, y, weight = make_dataset(0)
    if weights == "bootstrap":
        weight = np.random.default_rng(0).poisson(1.0, N_ROWS).astype(float)
    fitted = fit_tree(tree, X, y, weight)
    assert count_matching_splits(fitted, X, y, weight) > 40
    np.testing.assert_allclose(
        fitted.predict_proba(X)[weight > 0], np.eye(N_CLASSES)[y[weight > 0]], atol=1e-6
    )


def test_min_leaf_weight_matches_sklearn():
    X, y, weight = make_dataset(1)
    fitted = fit_tree(Tree(min_leaf_weight=7.5), X, y, weight)
    assert count_matching_splits(fitted, X, y, weight) > 20
    assert compute_leaf_weights(fitted.nodes).min() >= 7.5


@slow
def test_depth_limited_probabilities_match_sklearn_on_large_table():
    X, y, weight = make_dataset(2, n=40_000)
    y = np.where(X[:, 1] > 0.5, y // 2, y)
    fitted = fit_tree(Tree("entropy", max_depth=2), X, y, weight)
    reference = DecisionTreeClassifier(criterion="entropy", max_depth=2, random_state=0)
    expected = reference.fit(X, y, weight).predict_proba(X)
    assert len(compute_leaf_weights(fitted.nodes)) == 4
    np.testing.assert_allclose(fitted.predict_proba(X), expected, atol=2e-4)


@slow
def test_depth_zero_gives_class_proportions():
    X, y, weight = make_dataset(3)
    proportions = fit_tree(Tree(max_depth=0), X, y, weight).predict_proba(X)
    np.testing.assert_allclose(proportions[0], np.bincount(y, weight) / weight.sum(), rtol=1e-5)


def enumerate_level_splits(x):
    """All binary partitions of the levels of `x`. Missing values count as one level."""
    levels, index = np.unique(x, return_inverse=True)
    choices = itertools.product([False, True], repeat=len(levels) - 1)
    return [np.array([False, *choice])[index] for choice in choices if any(choice)]


@parametrize_criteria
@pytest.mark.parametrize("seed", range(4))
@slow
def test_binary_nominal_split_matches_brute_force(tree, seed):
    X, y, weight = make_dataset(seed, levels=MIXED, n_classes=2)
    fitted = fit_tree(tree, X, y, weight, MIXED, columns=[False, False, False, True])
    best = min(
        compute_split_impurity(tree, y, weight, right) for right in enumerate_level_splits(X[:, 3])
    )
    impurity = compute_split_impurity(tree, y, weight, fitted.apply_root_split(X))
    assert impurity == pytest.approx(best, rel=1e-5)


@parametrize_criteria
@pytest.mark.parametrize("seed", range(4))
def test_multiclass_nominal_split_is_no_worse_than_one_vs_rest(tree, seed):
    X, y, weight = make_dataset(seed, levels=MIXED)
    fitted = fit_tree(tree, X, y, weight, MIXED, columns=[True, False, False, False])
    impurity = compute_split_impurity(tree, y, weight, fitted.apply_root_split(X))
    splits = enumerate_level_splits(X[:, 0])
    for k in range(N_CLASSES):
        best = min(
            splits,
            key=lambda right: compute_split_impurity(tree, (y == k).astype(int), weight, right),
        )
        assert impurity <= compute_split_impurity(tree, y, weight, best) * (1 + 1e-5)


@parametrize_criteria
@pytest.mark.parametrize("seed", range(4))
def test_thresholds_with_missing_values_match_brute_force(tree, seed):
    X, y, weight = make_dataset(seed, levels=MIXED)
    fitted = fit_tree(tree, X, y, weight, MIXED, columns=[False, True, False, False])
    x = X[:, 1]
    sides = [np.where(np.isnan(x), side, x > t) for t in x[~np.isnan(x)] for side in (False, True)]
    best = min(compute_split_impurity(tree, y, weight, right) for right in sides if right.any())
    impurity = compute_split_impurity(tree, y, weight, fitted.apply_root_split(X))
    assert impurity == pytest.approx(best, rel=1e-5)


@pytest.mark.parametrize("column", [0, 1], ids=["nominal", "numeric"])
def test_tree_splits_on_missingness_alone(column):
    X = np.zeros((4, 2))
    X[:, column] = [1, 2, np.nan, np.nan]
    fitted = fit_tree(GINI, X, [0, 0, 1, 1], [2, 2, 1, 1], MIXED)
    X[:, column] = [0, 7, 1, np.nan]
    np.testing.assert_array_equal(fitted.predict(X), [0, 0, 0, 1])


@pytest.mark.parametrize("majority_class", [0, 1])
def test_unseen_values_go_to_child_with_larger_weight(majority_class):
    y = np.array([0, 0, 0, 1])
    weight = np.where(y == majority_class, 5.0, 1.0)
    nominal = fit_tree(GINI, [2, 2, 4, 5], y, weight, MIXED)
    np.testing.assert_array_equal(nominal.predict([0, 3, 7, np.nan]), majority_class)
    numeric = fit_tree(GINI, [[0, 1], [0, 2], [0, 3], [0, 4]], y, weight, MIXED)
    assert numeric.predict([[0, np.nan]]) == majority_class


@slow
def test_high_cardinality_nominal_column_is_fitted_exactly():
    rng = np.random.default_rng(0)
    x, level_labels = rng.integers(3000, size=6000), rng.integers(N_CLASSES, size=3000)
    fitted = fit_tree(GINI, x, level_labels[x], levels=(3000,))
    np.testing.assert_array_equal(fitted.predict(x), level_labels[x])


@slow
def test_level_lists_fit_capacity_in_worst_case():
    y, weight = np.arange(32, dtype=np.int32), (0.3 ** np.arange(32)).astype(np.float32)
    data = make_data(y[:, None], (32,))
    shared = GINI.prepare(data, y, weight, 32)
    nodes = GINI.fit(jax.random.key(0), shared, data, y, weight, np.ones(1, bool))
    assert len(nodes.codes) / 3 < int(nodes.list_stop.max()) < len(nodes.codes)
    np.testing.assert_array_equal(compute_log_scores(GINI, shared, nodes, data).argmax(axis=1), y)


@parametrize_criteria
def test_mixed_tree_reproduces_training_labels(tree):
    X, y, weight = make_dataset(4, levels=MIXED)
    X[:, 1] = np.nan_to_num(X[:, 1], nan=np.random.default_rng(0).normal(size=N_ROWS))
    np.testing.assert_array_equal(fit_tree(tree, X, y, weight, MIXED).predict(X), y)


@parametrize_criteria
def test_xor_is_fitted_with_zero_gain_split(tree):
    X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1]
    np.testing.assert_array_equal(fit_tree(tree, X, y).predict(X), y)


def test_tree_with_one_leaf_per_row_fits_capacity():
    x, y = np.arange(N_ROWS), np.arange(N_ROWS) % 2
    fitted = fit_tree(GINI, x, y)
    assert len(compute_leaf_weights(fitted.nodes)) == N_ROWS
    np.testing.assert_array_equal(fitted.predict(x), y)


def test_extreme_and_adjacent_values_are_separated():
    one = np.float32(1)
    after = np.nextafter(one, 2 * one)
    x = np.array([-np.inf, -3e38, one, after, np.nextafter(after, 2 * one), 3e38, 3.4e38, np.inf])
    y = np.arange(len(x)) % 2
    np.testing.assert_array_equal(fit_tree(GINI, x, y).predict(x), y)


@parametrize_criteria
def test_extreme_weight_range_gives_pure_leaves(tree):
    X, y, _ = make_dataset(5, levels=MIXED)
    X[:, 1] = np.arange(N_ROWS)
    weight = 10.0 ** np.random.default_rng(5).uniform(-12, 2, N_ROWS)
    np.testing.assert_array_equal(fit_tree(tree, X, y, weight, MIXED).predict(X), y)


@pytest.mark.parametrize("tree", [GINI, FOREST], ids=["gini", "forest"])
def test_zero_weight_rows_are_ignored(tree):
    X, y, weight = make_dataset(6)
    is_retained = np.random.default_rng(6).random(N_ROWS) < 0.7
    assert_same_nodes(
        fit_tree(tree, X, y, weight * is_retained).nodes,
        fit_tree(tree, X[is_retained], y[is_retained], weight[is_retained]).nodes,
    )


@parametrize_criteria
@pytest.mark.parametrize("levels", [NUMERIC, MIXED])
def test_all_zero_weights_give_uniform_probabilities(tree, levels):
    X, y, _ = make_dataset(9, levels=levels)
    fitted = fit_tree(tree, X, y, np.zeros(N_ROWS), levels)
    np.testing.assert_allclose(fitted.predict_proba(X), 1 / N_CLASSES, 1e-6)


def test_splits_use_only_selected_columns():
    X, y, _ = make_dataset(10)
    nodes = fit_tree(FOREST, X, y, columns=[False, True, False, True]).nodes
    assert set(nodes.column[nodes.left > 0]) == {1, 3}
    assert not fit_tree(FOREST, X, y, columns=[False] * 4).nodes.left.any()


def test_column_sampling_skips_constant_columns():
    X, y, _ = make_dataset(11)
    np.testing.assert_array_equal(fit_tree(FOREST, X[:, 0], y).predict(X[:, 0]), y)


@slow
@pytest.mark.parametrize("tree", [GINI, FOREST], ids=["ties", "draws"])
def test_equivalent_columns_are_selected_uniformly(tree):
    X, y = np.repeat([[0], [1]], N_COLUMNS, axis=1), [0, 1]
    roots = [fit_tree(tree, X, y, seed=seed).nodes.column[0] for seed in range(400)]
    # The tolerance is four standard deviations.
    np.testing.assert_allclose(np.bincount(roots), 100, atol=35)


@pytest.mark.parametrize(("columns_per_node", "count"), [(1.0, 100), ("sqrt", 10), (0.29, 29)])
def test_columns_per_node_determines_column_count(columns_per_node, count):
    tree = Tree(columns_per_node=columns_per_node)
    assert count_from_fraction(tree.fraction, np.int32(100)) == count


def assert_histogram_matches_presorted(tree, X, y, weight, levels):
    shared, *inputs = make_fit_arguments(tree, X, y, weight, levels)
    assert shared.presorted.value_ranks is not None
    all_sorted = replace(shared, presorted=sort_columns(inputs[0].pairs, *inputs[1:3], N_CLASSES))
    assert_same_nodes(*(tree.fit(jax.random.key(0), s, *inputs) for s in (shared, all_sorted)))


@pytest.mark.parametrize("levels", mark_slow_after({"numeric": NUMERIC, "mixed": MIXED}))
def test_histogram_and_presorted_search_grow_same_forest_tree(levels):
    X, y, weight = make_dataset(16, levels=levels)
    # Column 1 has low cardinality, and column 2 has many zeros.
    X[:, 1], X[:, 2] = np.round(X[:, 1]), np.maximum(X[:, 2], 0)
    assert_histogram_matches_presorted(FOREST, X, y, np.ceil(weight), levels)


@slow
@pytest.mark.parametrize(
    "tree", [Tree("entropy"), Tree(min_leaf_weight=3)], ids=["entropy", "gini"]
)
def test_histogram_and_presorted_search_match_on_large_table(tree):
    X, y, _ = make_dataset(17, n=LARGE_TABLE_ROWS + 1000, levels=MIXED)
    X[:, 1] = np.maximum(np.round(X[:, 1], 1), 0)  # Column 2 remains continuous.
    weight = np.random.default_rng(17).poisson(0.1, len(y))  # Small integers sum exactly.
    assert_histogram_matches_presorted(tree, X, y, weight, MIXED)


@pytest.mark.parametrize(
    ("n", "decimals", "uses_histograms"),
    [(20_000, 0, True), (20_000, 6, False), (N_ROWS, 0, False)],
)
def test_histograms_are_used_only_for_large_tables_with_ties(n, decimals, uses_histograms):
    X, y, _ = make_dataset(18, n)
    shared, *_ = make_fit_arguments(GINI, X.round(decimals), y)
    assert (shared.presorted.value_ranks is not None) == uses_histograms


def test_padding_rows_do_not_count_as_ties():
    X, y, _ = make_dataset(18, 20_000)
    X[8000:] = X[0]
    assert make_fit_arguments(GINI, X, y, np.arange(len(y)) < 8000)[0].presorted.value_ranks is None


def test_argsort_is_stable_with_missing_values_last(rng):
    values = [np.nan, -np.nan, -0.0, 0.0, -1e-30, 1e15, -1e15, -1, -2, 3]
    columns = rng.choice(np.array(values, np.float32), (300, 3)).T
    np.testing.assert_array_equal(argsort_stable(columns), np.argsort(columns, axis=1, stable=True))


def test_finish_shrinks_model_and_preserves_scores():
    X, y, weight = make_dataset(13, levels=MIXED)
    fits = [fit_tree(GINI, X[:n], y[:n], weight[:n], MIXED) for n in (20, 100)]
    stacked = jax.tree.map(lambda *fields: np.stack(fields), *(f.nodes for f in fits))
    shared, members = GINI.finish(fits[0].shared, stacked)
    assert shared.presorted is None
    assert sum(a.nbytes for a in members) < sum(a.nbytes for a in stacked) / 3
    scores = score_members(shared, members, make_padded_data(X, MIXED))
    np.testing.assert_allclose(np.exp(scores), [f.predict_proba(X).T for f in fits], rtol=1e-5)


@slow
def test_x64_separates_values_equal_in_float32():
    with jax.enable_x64():
        X, y = np.column_stack([np.arange(8) % 2, 1 + 1e-12 * np.arange(8)]), np.arange(8) // 2
        np.testing.assert_array_equal(fit_tree(ENTROPY, X, y).predict(X), y)


def make_kernel_arguments(tree, *dataset, **kwargs):
    shared, data, *inputs = make_fit_arguments(tree, *dataset, **kwargs)
    settings = tree.criterion, None, 0.0, None
    return (
        *settings,
        jax.random.key(0),
        shared,
        Features.from_data(data),
        *inputs,
        np.int32(N_COLUMNS),
        None,
    )


def lower_grow_tree(*args):
    return jax.jit(grow_tree.__wrapped__, static_argnums=range(4)).lower(*args)


@pytest.mark.parametrize("tree", mark_slow_after({"gini": GINI, "forest": FOREST}))
def test_incremental_growth_matches_single_call(tree, monkeypatch):
    expected = fit_tree(tree, *make_dataset(16))
    monkeypatch.setattr("jaxnb.learners.tree.learner.VALUES_PER_CALL", 1000)
    assert_same_nodes(fit_tree(tree, *make_dataset(16)).nodes, expected.nodes)


@slow
def test_tree_is_independent_of_compiler_hints(monkeypatch):
    criterion, _, min_leaf_weight, *inputs = make_kernel_arguments(GINI, *make_dataset(14, n=40))
    hinted = grow_tree(criterion, None, min_leaf_weight, *inputs)
    monkeypatch.setattr("jaxnb.backend.xla.set_xla_metadata", lambda result, **_: result)
    # A new max_depth forces a retrace.
    unhinted = lower_grow_tree(criterion, N_ROWS, min_leaf_weight, *inputs)
    executable = unhinted.compile({"xla_disable_hlo_passes": "small-while-loop-hoisting"})
    assert "xla_cpu_small_call" not in executable.as_text()
    assert_same_nodes(executable(*inputs[1:]), hinted)


def assert_no_loop_copies_a_large_array(lowered):
    """A copy in a loop body makes each iteration linear in the table size."""
    computations = dict(re.findall(r"^%(\S+) (.*?)^}", lowered.compile().as_text(), re.M | re.S))
    loop_bodies = re.findall(r"body=%([\w.-]+)", "".join(computations.values()))
    assert len(loop_bodies) >= 5
    for name in loop_bodies:
        callees = set(re.findall(r"to_apply=%([\w.-]+)", computations[name]))
        loop_bodies += callees - set(loop_bodies)
        shapes = re.findall(r"\[([\d,]+)\]\S* copy\(", computations[name])
        assert all(np.prod(list(map(int, shape.split(",")))) < N_ROWS for shape in shapes)


@slow
@pytest.mark.parametrize("tree", [GINI, ENTROPY, FOREST], ids=["gini", "entropy", "forest"])
def test_growth_loops_copy_no_large_array(tree):
    inputs = make_kernel_arguments(tree, *make_dataset(15, levels=MIXED), levels=MIXED)
    assert_no_loop_copies_a_large_array(lower_grow_tree(*inputs))


def test_scoring_loops_copy_no_large_array():
    X, y, weight = make_dataset(15, levels=MIXED)
    fitted = fit_tree(GINI, X, y, weight, MIXED)
    members = jax.tree.map(lambda array: np.stack([array] * 3), fitted.nodes)
    lowered = score_members.lower(fitted.shared, members, make_data(X[:16], MIXED))
    assert_no_loop_copies_a_large_array(lowered)


@pytest.mark.parametrize(
    "setting",
    [
        {"criterion": "gain"},
        {"max_depth": -1},
        {"max_depth": 2.5},
        {"min_leaf_weight": np.nan},
        {"columns_per_node": 0.0},
        {"columns_per_node": 3},
        {"columns_per_node": "log2"},
    ],
)
def test_invalid_settings_raise_descriptive_error(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Tree(**setting)
