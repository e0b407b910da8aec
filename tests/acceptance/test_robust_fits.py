"""Fits on tables with duplicate rows, tiny classes, frequency weights and extreme values."""

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from packaging.version import Version
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import recall_score, roc_auc_score
from sklearn.naive_bayes import GaussianNB

import jaxnb
from jaxnb.learners import Weighted
from jaxnb.training.arguments import read_examples
from jaxnb.training.observations import resolve_observations
from tests.support import KEY, fit_and_score, slow

CALIBRATED, BLEND, TREE = jaxnb.pav_gnb(calibration="oob"), jaxnb.blend(), jaxnb.decision_tree()
parametrize_oob_configs = pytest.mark.parametrize(
    "cfg", [CALIBRATED, BLEND], ids=["pav_gnb", "blend"]
)


def make_imbalanced_table(rng, n_rows, fraction, shift=0.5):
    y = (rng.random(n_rows) < fraction).astype(int)
    return rng.normal(size=(n_rows, 8)) + shift * y[:, None], y


def compute_recall(posterior, y):
    return recall_score(y, posterior.argmax(1))


def read_observations(X, y, weight=None):
    return resolve_observations(read_examples(X, y, CALIBRATED, weight))


@pytest.mark.parametrize("fraction", [0.04, 0.06, 0.3, 0.6])
def test_columns_missing_for_one_class_remain_informative(fraction, rng):
    y = rng.choice(3, 1000, p=[(1 - fraction) / 2, (1 - fraction) / 2, fraction])
    X = rng.normal(size=(1000, 8))
    X[:, :4] += 2.5 * (y == 1)[:, None]
    X[:, 4:] += 2.5 * (y == 2)[:, None]
    X[y == 2, :4] = np.nan
    assert np.mean(fit_and_score(X, y, jaxnb.pav_gnb()).argmax(1) == y) > 0.96


@pytest.mark.parametrize("class_size", [2, 3, 5, 8])
@slow
def test_calibration_preserves_accuracy_on_tiny_classes(class_size, rng):
    centers, y = 6 * rng.normal(size=(40, 8)), np.arange(40 * class_size) % 40
    X, query = centers[y] + rng.normal(size=(2, len(y), 8))
    raw, calibrated = (
        np.mean(fit_and_score(X, y, cfg, query).argmax(1) == y)
        for cfg in (jaxnb.pav_gnb(), CALIBRATED)
    )
    assert calibrated > raw - 0.05 > 0.5


@slow
def test_calibrated_tiny_class_has_high_recall_and_few_false_positives(rng):
    X, y = make_imbalanced_table(rng, 1000, 0.5, shift=0)
    X[:2], y[:2] = X[:2] + 20, 2
    posterior = fit_and_score(X, y, CALIBRATED)
    assert posterior[:2, 2].min() > 0.9
    assert posterior[2:, 2].mean() < 0.005


@slow
def test_calibration_reduces_log_loss_with_hundreds_of_classes(rng):
    centers, y = 0.8 * rng.normal(size=(600, 4)), np.arange(15_000) % 600
    # Each column is repeated, so naive Bayes counts its evidence four times.
    X = np.repeat(centers[y] + rng.normal(size=(15_000, 4)), 4, axis=1)
    cfgs = (jaxnb.pav_gnb(n_members=4, calibration=calibration) for calibration in (None, "oob"))
    raw, calibrated = (
        -np.log(fit_and_score(X[600:], y[600:], cfg, X[:600]).diagonal() + 1e-30).mean()
        for cfg in cfgs
    )
    assert calibrated < min(raw - 0.3, np.log(600))


def make_oversampled_table(rng):
    X, y = make_imbalanced_table(rng, 1000, 0.1)
    rows = np.r_[:1000, rng.choice(np.flatnonzero(y), 800)]
    return X[rows], y[rows], rows


@parametrize_oob_configs
@slow
def test_oversampled_fit_matches_fit_with_explicit_groups(cfg, rng):
    (X, y, groups), (query, query_y) = (
        make_oversampled_table(rng),
        make_imbalanced_table(rng, 4000, 0.1),
    )
    actual, grouped = (
        fit_and_score(X, y, cfg, query, groups=row_groups) for row_groups in (None, groups)
    )
    np.testing.assert_allclose(actual, grouped, atol=0.02)
    assert compute_recall(actual, query_y) > 0.6
    assert roc_auc_score(query_y, actual[:, 1]) > 0.78


@slow
def test_duplicates_do_not_inflate_oob_or_cross_validation_accuracy(rng):
    rows = np.arange(1000) % 250
    X, y = rng.normal(size=(250, 200))[rows], rows % 2
    oob = np.mean(jaxnb.oob_posterior(KEY, X, y).argmax(1) == y)
    folds = jaxnb.cross_validate(KEY, X, y).accuracy.mean()
    np.testing.assert_allclose([oob, folds], 0.5, atol=3 * 0.5 / 250**0.5)


def test_coincidentally_equal_rows_are_not_grouped(rng):
    levels = rng.choice(3, (2000, 4), p=[0.7, 0.2, 0.1])
    one_hot = np.eye(3)[levels].reshape(2000, -1)
    mostly_zero = rng.normal(size=(2000, 6)) * (rng.random((2000, 1)) < 0.6)
    for X in (levels, one_hot, mostly_zero, levels[:, :1]):
        for y in ((X[:, 0] > 0).astype(int), rng.integers(2, size=2000)):
            groups = read_observations(X, y).groups
            assert groups is None or len(np.unique(groups)) > 0.97 * 2000


def test_duplicates_are_detected_with_few_levels_and_missing_values(rng):
    X, y = 1.0 * rng.integers(4, size=(300, 8)), np.arange(300) % 2
    X[X == 3] = np.nan
    rows = np.r_[:300, np.repeat(np.arange(0, 300, 2), 4)]
    assert np.mean(read_observations(X[rows], y[rows]).groups == rows) > 0.97


@pytest.mark.parametrize("n_binary_columns", [0, 1, 3])
def test_duplicates_are_detected_from_one_continuous_column(n_binary_columns, rng):
    X, y, rows = make_oversampled_table(rng)
    X = np.c_[X[:, 0], X[:, 1 : 1 + n_binary_columns] > 0]
    assert np.mean(read_observations(X, y).groups == rows) > 0.95


def test_heavily_duplicated_rows_are_grouped(rng):
    X, y = make_imbalanced_table(rng, 1000, 0.1)
    rows = np.r_[:1000, np.flatnonzero(y)[:5].repeat(160)]
    np.testing.assert_array_equal(read_observations(X[rows], y[rows]).groups, rows)


FREQUENCY_TABLE = pd.DataFrame({"a": list("xxxxyyyy"), "b": list("uuvvuuvv")}), np.arange(8) % 2
COUNTS = np.array([90, 10, 70, 30, 30, 70, 10, 90])


@parametrize_oob_configs
@pytest.mark.parametrize(
    "weight", [COUNTS, 1000 * COUNTS, COUNTS / 400], ids=["counts", "large counts", "fraction"]
)
@slow
def test_frequency_table_posterior_matches_class_proportions(cfg, weight):
    posterior = fit_and_score(*FREQUENCY_TABLE, cfg, sample_weight=weight)
    np.testing.assert_allclose(posterior[::2, 1], [0.1, 0.3, 0.7, 0.9], atol=0.15)


@slow
def test_frequency_table_is_evaluated_per_observation():
    oob = jaxnb.oob_posterior(KEY, *FREQUENCY_TABLE, CALIBRATED, sample_weight=COUNTS)
    folds = jaxnb.cross_validate(KEY, *FREQUENCY_TABLE, CALIBRATED, sample_weight=COUNTS)
    for posterior in (oob, folds.posterior):
        np.testing.assert_allclose(posterior[::2, 1], [0.1, 0.3, 0.7, 0.9], atol=0.15)
    assert folds.accuracy.mean() == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize("rows", [np.r_[:8, 0], np.r_[:8, :8]], ids=["one repeat", "stacked"])
def test_frequency_table_with_repeated_rows_is_expanded(rows):
    examples = read_observations(
        FREQUENCY_TABLE[0].iloc[rows], FREQUENCY_TABLE[1][rows], COUNTS[rows]
    )
    np.testing.assert_array_equal(np.bincount(examples.source), COUNTS[rows])


@pytest.mark.parametrize("n_columns", [2, 8, 12])
def test_weighted_raw_rows_are_not_expanded(n_columns, rng):
    X, y = rng.integers(2, size=(1000, n_columns)), rng.integers(2, size=1000)
    for weight in (1 + 8 * y, rng.integers(1, 9, 1000)):
        assert len(read_observations(X, y, weight).y) == 1000


def test_soft_label_rows_are_grouped(rng):
    X, fraction = rng.normal(size=(100, 4)), rng.random(100)
    examples = read_observations(np.r_[X, X], np.arange(200) // 100, np.r_[fraction, 1 - fraction])
    np.testing.assert_array_equal(examples.groups, np.arange(200) % 100)


@slow
def test_class_weight_increases_forest_recall(rng):
    (X, y), (query, query_y) = (
        make_imbalanced_table(rng, 2000, 0.05, 0.8),
        make_imbalanced_table(rng, 20_000, 0.05, 0.8),
    )
    weight = np.where(y, 19, 1)
    unweighted, weighted = (
        compute_recall(fit_and_score(X, y, jaxnb.random_forest(), query, sample_weight=w), query_y)
        for w in (None, weight)
    )
    reference_model = RandomForestClassifier(random_state=0)
    reference_posterior = reference_model.fit(X, y, weight).predict_proba(query)
    assert weighted > unweighted + 0.08
    if Version(sklearn.__version__) >= Version("1.9"):  # Earlier versions bootstrap uniformly.
        assert weighted == pytest.approx(compute_recall(reference_posterior, query_y), abs=0.05)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([0, 1, 2, 3, *[999_999_999] * 5], [0, 0, 1, 1, 0, 0, 0, 0, 0]),
        ([1e-25, 1e-22, 1e-12, 0.5, 0.5, 0.5], [0, 1, 0, 1, 1, 1]),
        ([0, 1e-300, 1e-200, 1e-50, 1, 1e50, 1e300, -1e300], [0, 1] * 4),
        ([0, 1, 2, 3, 1.7e12, 1.7e12 + 1, 1.7e12 + 2, 1.7e12 + 3], [0, 1] * 4),
    ],
)
@slow
def test_trees_and_rank_bins_separate_values_of_any_magnitude(x, y):
    X = np.array(x, float)[:, None]
    np.testing.assert_array_equal(fit_and_score(X, y, TREE).argmax(1), y)
    ranks = jaxnb.Config((jaxnb.Family(Weighted(), rows="none", n_members=1),))
    rows = np.arange(450) % len(y)  # All cases share one row count, and so one executable.
    np.testing.assert_array_equal(fit_and_score(X[rows], np.take(y, rows), ranks, X).argmax(1), y)


@pytest.mark.parametrize("n_outliers", [1, 8])
@slow
def test_bnbdt_filter_is_robust_to_outliers(n_outliers, rng):
    X, y = make_imbalanced_table(rng, 400, 0.5, shift=2)
    query = X.copy()
    X[np.flatnonzero(y)[:n_outliers], 0] = -3.4e38
    members = jaxnb.member_posteriors(jaxnb.fit(KEY, X, y, jaxnb.bnbdt(n_members=12)), query)
    assert (members.argmax(2) == y).mean(1).min() > 0.85


@slow
def test_balanced_bootstrap_recall_is_preserved_by_stream_and_calibration(rng):
    (X, y), (query, query_y) = (
        make_imbalanced_table(rng, 2000, 0.05, 0.4),
        make_imbalanced_table(rng, 8000, 0.05, 0.4),
    )
    cfg = jaxnb.pav_gnb(bootstrap="balanced")
    expected = compute_recall(fit_and_score(X, y, cfg, query), query_y)
    assert expected > 0.6
    for params in (
        jaxnb.fit_stream(KEY, [(X[:900], y[:900]), (X[900:], y[900:])], cfg),
        jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(bootstrap="balanced", calibration="oob")),
    ):
        assert compute_recall(jaxnb.posterior(params, query), query_y) == pytest.approx(
            expected, abs=0.07
        )


@pytest.mark.parametrize(("offset", "scale"), [(1.7e9, 1), (0, 1e-60), (1e200, 1e195)])
@slow
def test_traced_zero_weight_rows_do_not_affect_the_scaler(offset, scale, rng):
    y = np.arange(100) % 2
    X, weight = np.zeros((100, 2)), 1.0 * (np.arange(100) >= 60)
    X[60:] = offset + scale * (rng.normal(size=(40, 2)) + 2 * y[60:, None])

    def fit_weighted(weight):
        return jaxnb.fit(KEY, X, y, jaxnb.naive_bayes(), sample_weight=weight)

    actual, expected = (
        jaxnb.posterior(f(weight), X[60:]) for f in (jax.jit(fit_weighted), fit_weighted)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("std", [0, 1e8])
def test_classes_far_from_the_median_keep_their_precision(std, rng):
    y = np.repeat([0, 1, 2], [20, 20, 60])
    X = np.where(y == 2, rng.normal(1e9, std, 100), rng.normal(4 * y))[:, None]
    expected = GaussianNB(var_smoothing=0).fit(X[:40], y[:40]).predict_proba(X[:40])
    actual = fit_and_score(X, y, jaxnb.naive_bayes())[:40, :2]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
