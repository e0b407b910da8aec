"""Agreement with a float64 oracle that gets the same bags, and with scikit-learn and SciPy."""

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

import jaxnb
from jaxnb.learners import Rotated
from jaxnb.learners.blend import embedding, rotated
from jaxnb.runtime.blocks import encode_batch
from tests import oracle
from tests.contracts.cases import (
    CASES,
    KINDS,
    N_MEMBERS,
    N_QUERIES,
    N_ROWS,
    NAIVE_BAYES_CASES,
    NUMERIC_TABLE,
    Y,
    fit_case,
    fit_on_path,
    parametrize_cases,
    parametrize_paths,
    score_case,
)
from tests.support import (
    DATASET_NAMES,
    KEY,
    assert_close,
    assert_probabilities,
    fit_and_score,
    get_draw_counts,
    get_member_weights,
    make_blobs,
    make_single_member_config,
    mark_slow_after,
    needs_data,
    read_dataset,
    slow,
)

pytestmark = pytest.mark.optimized

DEFAULT_TOLERANCE = 1e-5
REAL_DATA_TOLERANCE = 2e-4
EXTREME_DATA_TOLERANCE = 1e-3
EXTREME_MEMBER_TOLERANCE = 5e-3


def fit_with_oracle(X, y, cfg, ddof, query=None, weight=None, prior=None):
    """Return jaxnb's params and the oracle's log scores for the same bags."""
    params = jaxnb.fit(KEY, X, y, cfg, sample_weight=weight)
    draws, columns = get_draw_counts(KEY, y, cfg, weight), jaxnb.members(params).columns
    query = X if query is None else query
    return params, oracle.compute_member_scores(X, y, draws, columns, query, ddof, weight, prior)


def assert_matches_oracle(params, X, scores, tolerance, pooling="mean"):
    expected = oracle.pool(scores, pooling)
    np.testing.assert_allclose(jaxnb.posterior(params, X), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("preset", "ddof", "pooling"),
    [
        (jaxnb.pav_gnb, 1, "mean"),
        (jaxnb.rf_nb, 0, "vote"),
        (jaxnb.rfb_nb, 0, "vote"),
        (jaxnb.bagged_nb, 0, "vote"),
        (jaxnb.naive_bayes, 0, "mean"),
    ],
)
def test_presets_match_oracle(preset, ddof, pooling, weighted, rng):
    X, y = make_blobs()
    weight = rng.uniform(0.2, 5, len(y)) if weighted else None
    params, scores = fit_with_oracle(X, y, preset(), ddof, weight=weight)
    assert_matches_oracle(params, X, scores, DEFAULT_TOLERANCE, pooling)
    members = jaxnb.member_posteriors(params, X)
    np.testing.assert_allclose(members, softmax(scores, axis=2), rtol=0, atol=DEFAULT_TOLERANCE)
    assert (jaxnb.predict(params, X) == np.argmax(jaxnb.posterior(params, X), axis=1)).all()


def test_log_pooling_with_prior_matches_oracle():
    X, y = make_blobs()
    prior = np.array([0.7, 0.2, 0.1])
    params, scores = fit_with_oracle(
        X, y, jaxnb.pav_gnb(pooling="log", prior=prior), 1, prior=prior
    )
    assert_matches_oracle(params, X, scores, DEFAULT_TOLERANCE, "log")


def test_log_posterior_matches_oracle_when_posterior_underflows():
    X, y = make_blobs()
    X += 30 * y[:, None]
    params, scores = fit_with_oracle(X, y, jaxnb.pav_gnb(), 1)
    expected = logsumexp(log_softmax(scores, axis=2), axis=0) - np.log(100)
    assert expected.min() < -200
    np.testing.assert_allclose(jaxnb.log_posterior(params, X), expected, 1e-3, 1e-3)


@slow
def test_variance_is_accurate_for_mostly_missing_column(rng):
    y, X = np.arange(4000) % 2, np.full((4000, 1), np.nan)
    X[2:42, 0] = rng.normal(1000 * y[2:42], 400 - 399 * y[2:42])
    X[42:60:2, 0] = rng.normal(0, 400, 9)
    variance = jaxnb.members(jaxnb.fit(KEY, X, y, jaxnb.naive_bayes())).variance[0, :, 0]
    np.testing.assert_allclose(variance, [np.nanvar(X[y == k]) for k in (0, 1)], rtol=1e-3)


def test_outlier_does_not_affect_members_that_exclude_it():
    X, y = make_blobs()
    X[3, 0] = 1e7
    params, scores = fit_with_oracle(X, y, jaxnb.pav_gnb(), 1)
    assert_matches_oracle(params, X, scores, DEFAULT_TOLERANCE)


def test_rare_binary_columns_match_oracle(rng):
    y = rng.integers(3, size=600)
    X = 1.0 * (rng.random((600, 30)) < 0.004 * (1 + y[:, None]))
    params, scores = fit_with_oracle(X, y, jaxnb.pav_gnb(n_members=20), 1)
    assert_matches_oracle(params, X, scores, EXTREME_DATA_TOLERANCE)


@slow
def test_wide_table_matches_float64_reference(rng):
    X, query, y = rng.normal(size=(100, 20_000)), rng.normal(size=(400, 20_000)), np.arange(100) % 2
    cfg = jaxnb.pav_gnb(n_members=10)
    params = jaxnb.fit(KEY, X, y, cfg)
    scores = np.empty((10, 400, 2))
    for t, draw_counts in enumerate(get_draw_counts(KEY, y, cfg).astype(int)):
        column_mask = jaxnb.members(params).columns[t]
        for k in range(2):
            bag = np.repeat(X[:, column_mask], draw_counts * (y == k), axis=0)
            mean, variance = bag.mean(0), bag.var(0, ddof=1)
            distance = (query[:, column_mask] - mean) ** 2 @ (1 / variance)
            scores[t, :, k] = -0.5 * (distance + np.log(variance).sum())
    assert_matches_oracle(params, query, scores, EXTREME_DATA_TOLERANCE)
    members = jaxnb.member_posteriors(params, query)
    np.testing.assert_allclose(
        members, softmax(scores, axis=2), rtol=0, atol=EXTREME_MEMBER_TOLERANCE
    )


@slow
@pytest.mark.parametrize("n_rows", [100, 400])
def test_wide_table_with_large_variance_matches_gaussian_nb(n_rows, rng):
    """Each column adds a large, similar term to every class score, which float32 would round."""
    X, y = 100 * rng.normal(size=(600 + n_rows, 20_000)), np.arange(600) % 2
    X, query = X[:600], X[600:]
    expected = GaussianNB(var_smoothing=0).fit(X, y).predict_proba(query)
    actual = fit_and_score(X, y, jaxnb.naive_bayes(), query)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=EXTREME_MEMBER_TOLERANCE)


@slow
def test_x64_matches_oracle_to_float64_precision():
    X, y = make_blobs(13_000)  # This row count uses worker threads, which must inherit x64.
    with jax.enable_x64(True):
        params, scores = fit_with_oracle(X, y, jaxnb.pav_gnb(n_members=160), 1, query=X[:50])
        posterior = np.asarray(jaxnb.posterior(params, X))
    np.testing.assert_allclose(posterior[:50], oracle.pool(scores, "mean"), rtol=0, atol=1e-11)


@needs_data
@pytest.mark.parametrize("name", mark_slow_after(DATASET_NAMES, 2))
def test_real_datasets_fit_unprocessed_and_match_oracle(name):
    (table, labels), cfg = read_dataset(name), jaxnb.pav_gnb(n_members=20)
    query_rows = slice(None, None, 1 + len(table) // 1000)
    is_numeric = [dtype.kind in "if" for dtype in table.dtypes]
    params = jaxnb.fit(KEY, table, labels, cfg)
    assert_probabilities(jaxnb.posterior(params, table[query_rows]))
    assert [kind == "gaussian" for kind in params.schema.likelihoods] == is_numeric
    if any(is_numeric):
        X, y = table.loc[:, is_numeric].to_numpy(float), np.unique(labels, return_inverse=True)[1]
        params, scores = fit_with_oracle(X, y, cfg, 1, X[query_rows])
        assert_matches_oracle(params, X[query_rows], scores, REAL_DATA_TOLERANCE)


@pytest.mark.parametrize("load", mark_slow_after([load_breast_cancer, load_iris, load_wine]))
def test_naive_bayes_matches_sklearn_gaussian_nb(load, rng):
    X, y = load(return_X_y=True)
    weight = rng.uniform(0.5, 2, len(y))
    reference = GaussianNB(var_smoothing=0).fit(X, y, sample_weight=weight)
    params = jaxnb.fit(KEY, X, y, jaxnb.naive_bayes(), sample_weight=weight)
    np.testing.assert_allclose(
        jaxnb.posterior(params, X), reference.predict_proba(X), atol=REAL_DATA_TOLERANCE
    )
    members = jaxnb.members(params)
    np.testing.assert_allclose(members.mean[0], reference.theta_, rtol=1e-5)
    np.testing.assert_allclose(members.variance[0], reference.var_, rtol=1e-4)
    np.testing.assert_allclose(members.prior[0], reference.class_prior_, rtol=1e-5)


@slow
@needs_data
def test_pima_accuracy_matches_published_value():
    X, y = read_dataset("pima")
    accuracies = []
    for split, key in enumerate(jax.random.split(KEY, 20)):
        X_fit, X_test, y_fit, y_test = train_test_split(X, y, test_size=0.3, random_state=split)
        posterior = fit_and_score(X_fit, y_fit, jaxnb.pav_gnb(), X_test, key)
        accuracies.append(np.mean(posterior.argmax(1) == y_test))
    assert np.mean(accuracies) == pytest.approx(0.762, abs=0.02)


# Each learner on each execution path


def compute_oracle_scores(X, y, cfg, query, weight=None, kinds=None):
    """The oracle's member log scores for a `pav_gnb` config."""
    rows, columns = jaxnb.draw(KEY, X, y, cfg, sample_weight=weight)
    alpha = cfg.families[0].learner.alpha
    return oracle.compute_member_scores(
        X, y, rows.astype(float), columns, query, 1, weight, kinds=kinds, alpha=alpha
    )


@parametrize_cases(NAIVE_BAYES_CASES, quick=["complete", "mixed"])
def test_naive_bayes_posterior_matches_oracle(name, path):
    case = CASES[name]
    scores = compute_oracle_scores(case.X, Y, case.cfg, case.query, case.weight, case.kinds)
    assert_close(score_case(name, path), oracle.pool(scores, "mean"), case.tolerance)


@parametrize_cases(NAIVE_BAYES_CASES, quick=["complete"])
def test_member_posteriors_and_traced_query_match_oracle(name, path):
    case, params = CASES[name], fit_case(name, path)
    scores = compute_oracle_scores(case.X, Y, case.cfg, case.query, case.weight, case.kinds)
    assert_close(jaxnb.member_posteriors(params, case.query), softmax(scores, 2), case.tolerance)
    traced = jax.jit(jaxnb.posterior)(params, case.query)
    assert_close(traced, oracle.pool(scores, "mean"), case.tolerance)


@parametrize_paths()
@pytest.mark.parametrize("pooling", ["vote", "log"])
def test_vote_and_log_pooling_match_oracle(path, pooling):
    case, cfg = CASES["gaussian"], jaxnb.pav_gnb(n_members=N_MEMBERS, pooling=pooling)
    expected = oracle.pool(compute_oracle_scores(case.X, Y, cfg, case.query), pooling)
    assert_close(jaxnb.posterior(fit_on_path(path, case.X, Y, cfg), case.query), expected, 1e-5)


@parametrize_paths()
def test_high_cardinality_mixed_table_matches_oracle(path, rng):
    y = rng.integers(3, size=600)
    X = 1.0 * rng.poisson(rng.uniform(0.2, 1.2, (3, 12))[y])
    X[:, ::6] += rng.normal(size=(600, 2))
    X[:, 7] = rng.integers(150, size=600) + 20 * y
    X[rng.random(X.shape) < 0.15] = np.nan
    query = np.r_[X, X[:5] + 1000 * (np.array(KINDS) == "nominal")]
    weight = rng.uniform(0.5, 2, 600)
    cfg = jaxnb.pav_gnb(n_members=12, likelihood=dict(enumerate(KINDS)), alpha=0.5)
    params = fit_on_path(path, X, y, cfg, sample_weight=weight)
    expected = oracle.pool(compute_oracle_scores(X, y, cfg, query, weight, KINDS), "mean")
    assert_close(jaxnb.posterior(params, query), expected, 1e-5)
    assert_close(jax.jit(jaxnb.posterior)(params, query), expected, 1e-5)


@parametrize_paths()
@pytest.mark.parametrize("n_columns", [2, 3])
def test_long_narrow_table_matches_oracle(path, n_columns):
    """Regression test: jax 0.10.2 computes wrong sums for these shapes after row 32,768."""
    X, y = make_blobs(40_001, n_columns)
    cfg = jaxnb.pav_gnb(n_members=6, feature_fraction=1)
    params = fit_on_path(path, X, y, cfg)
    expected = oracle.pool(compute_oracle_scores(X, y, cfg, X), "mean")
    assert_close(jaxnb.posterior(params, X), expected, 1e-5)
    assert_close(jax.jit(jaxnb.posterior)(params, X), expected, 1e-5)


@parametrize_paths("loops")
def test_kde_approximates_scipy_gaussian_kde(path, rng):
    y, query = np.arange(1000) % 2, np.linspace(-3, 3, 50)
    x = rng.normal(size=1000) + 2.5 * y * rng.choice([-1, 1], 1000)
    exact = np.array([stats.gaussian_kde(x[y == k], 0.9 * 500**-0.2)(query) for k in (0, 1)])
    params = fit_on_path(path, x[:, None], y, jaxnb.naive_bayes(likelihood="kde"))
    assert_close(jaxnb.posterior(params, query[:, None])[:, 1], exact[1] / exact.sum(0), 0.03)


# With this minimum leaf weight and non-uniform sample weights, no two splits tie.
MIN_LEAF_WEIGHT, MAX_DEPTH, WEIGHT = 8, 3, CASES["tree"].weight
DEPTH_LIMITED_CONFIGS = {
    "tree": jaxnb.decision_tree(max_depth=MAX_DEPTH, min_leaf_weight=MIN_LEAF_WEIGHT),
    "forest": jaxnb.random_forest(
        n_members=N_MEMBERS, max_depth=MAX_DEPTH, min_leaf_weight=MIN_LEAF_WEIGHT
    ),
    "bnbdt": jaxnb.bnbdt(n_members=N_MEMBERS, max_depth=MAX_DEPTH, min_leaf_weight=MIN_LEAF_WEIGHT),
}


def fit_sklearn_tree(X, weight, criterion="gini", depth=MAX_DEPTH):
    limits = {"max_depth": depth, "min_weight_fraction_leaf": MIN_LEAF_WEIGHT / weight.sum()}
    return DecisionTreeClassifier(criterion=criterion, random_state=0, **limits).fit(X, Y, weight)


def predict_with_sklearn_splits(nodes, node, weight):
    """Predict with scikit-learn's best split of the column that each node sampled."""
    if nodes.left[node] == 0:
        return np.tile(np.bincount(Y, weight) / weight.sum(), (N_QUERIES, 1))
    x = NUMERIC_TABLE[:, nodes.column[node], None]
    is_right = x > fit_sklearn_tree(x[:N_ROWS], weight, depth=1).tree_.threshold[0]
    left, right = (
        predict_with_sklearn_splits(
            nodes, nodes.left[node] + side, weight * (is_right[:N_ROWS, 0] == side)
        )
        for side in (0, 1)
    )
    return np.where(is_right[N_ROWS:], right, left)


@parametrize_cases(DEPTH_LIMITED_CONFIGS, quick=["tree-plain", "forest-products", "bnbdt-loops"])
def test_trees_match_sklearn(name, path):
    X, query, cfg = NUMERIC_TABLE[:N_ROWS], NUMERIC_TABLE[N_ROWS:], DEPTH_LIMITED_CONFIGS[name]
    params = fit_on_path(path, X, Y, cfg, sample_weight=WEIGHT)
    bags = get_member_weights(KEY, Y, cfg, WEIGHT)
    if name == "tree":
        expected = [fit_sklearn_tree(X, bags[0]).predict_proba(query)]
    elif name == "bnbdt":
        scores = oracle.compute_member_scores(X, Y, bags, np.ones((N_MEMBERS, 4), bool), X, ddof=0)
        filtered_bags = bags * (scores.argmax(2) == Y)
        expected = [
            fit_sklearn_tree(X, bag, "entropy").predict_proba(query) for bag in filtered_bags
        ]
    else:
        nodes = jax.device_get(params.model.ensembles[0].members)
        trees = [type(nodes)(*fields) for fields in zip(*nodes, strict=True)]
        assert all(np.count_nonzero(tree.left) >= 3 for tree in trees)
        expected = list(map(predict_with_sklearn_splits, trees, [0] * N_MEMBERS, bags))
    assert_close(jaxnb.member_posteriors(params, query), expected, 1e-6)
    pooled = oracle.pool(np.log(np.array(expected) + 1e-9), cfg.families[0].pooling)
    assert_close(jaxnb.posterior(params, query), pooled, 1e-6)


@parametrize_paths()
def test_rotated_member_matches_gaussian_on_hinge_features(path):
    X, y = make_blobs(120, 4)
    X[:, 1] += X[:, 0] * (y - 1)
    params = fit_on_path(path, X, y, make_single_member_config(Rotated()))
    (ensemble,) = params.model.ensembles
    z = np.asarray(ensemble.shared(encode_batch(params, X, range(120), 120)), float)
    scale, directions, offsets = (np.asarray(array[0], float) for array in ensemble.members.hinges)
    # The stored mean is rounded for privacy.
    center = np.asarray(ensemble.members.view.mean[0], float)
    assert_close(center, z.mean(0), embedding.MEAN_STEP)
    z = (z - center) * scale
    z = np.c_[z, np.maximum(z @ directions + offsets, 0)]
    scatter = sum(np.cov(z[y == k].T, ddof=0) * size for k, size in enumerate(np.bincount(y)))
    ridge = rotated.RIDGE_ROWS + 120 * rotated.RIDGE_FRACTION
    pooled = (scatter + ridge * np.eye(z.shape[1])) / 120
    log_densities = np.array(
        [stats.multivariate_normal(z[y == k].mean(0), pooled).logpdf(z) for k in range(3)]
    )
    deficits = (log_densities.max(0) - log_densities).T
    scores = np.log(np.bincount(y) + 0.1) - 5 * np.log1p(deficits / 5)
    assert_close(jaxnb.posterior(params, X), softmax(scores, axis=1), 1e-4)
