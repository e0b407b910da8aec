"""Out-of-bag and held-out probability calibration."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.metrics import log_loss

import jaxnb
from jaxnb.core import calibration
from tests.support import (
    BAYES_PRESETS,
    KEY,
    assert_probabilities,
    fit_and_score,
    make_blobs,
    mark_slow_after,
    slow,
)


@pytest.mark.parametrize("preset", mark_slow_after(BAYES_PRESETS))
def test_calibration_corrects_duplicated_columns(preset, rng):
    y = rng.integers(2, size=4000)
    x = (rng.normal(size=4000) + y)[:, None]
    X = np.repeat(x, 20, axis=1)

    def compute_test_loss(X, cfg):
        return log_loss(y[1000:], fit_and_score(X[:1000], y[:1000], cfg, X[1000:]))

    assert compute_test_loss(X, preset(calibration="oob")) < 1.05 * compute_test_loss(
        x, jaxnb.naive_bayes()
    )
    assert compute_test_loss(X, preset()) > 1.5 * compute_test_loss(x, jaxnb.naive_bayes())


@slow
def test_separable_classes_give_finite_monotone_log_odds():
    X, y = np.r_[0:20, 40:60][:, None], np.arange(40) // 20
    params, query = jaxnb.fit(KEY, X, y), np.linspace(5, 55, 40)[:, None]
    for calibrated in (
        jaxnb.calibrate(params, X, y),
        jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(calibration="oob")),
    ):
        log_posterior = np.asarray(jaxnb.log_posterior(calibrated, query))
        assert np.isfinite(log_posterior).all()
        assert (np.diff(log_posterior[:, 1] - log_posterior[:, 0]) > 0).all()


def test_newton_solver_reaches_scipy_optimum(rng, monkeypatch):
    # Disable the confusion term, which is fitted after the Newton solver runs.
    monkeypatch.setattr(calibration, "MAX_CONFUSION_CLASSES", 0)
    y, weight = rng.integers(4, size=512), rng.uniform(0, 2, 512)
    signal = np.eye(4)[y][:, None] * [[[1.0], [0.5], [-1.0]]] + rng.normal(size=(512, 3, 4))
    log_posteriors = log_softmax(signal * [[[30.0], [0.5], [1.0]]], axis=2)
    knees = np.array(calibration.KNEES)
    basis = -np.log1p(-log_posteriors[..., None] / knees) / np.log1p(1 / knees)

    def compute_objective(point):
        basis_weight, bias = point[:9].reshape(3, 3), point[9:]
        log_p = log_softmax(np.einsum("rfkc,fc->rk", basis, basis_weight) + bias, axis=1)
        penalty = ((basis_weight - [1 / 3, 0, 0]) ** 2).sum() / calibration.WEIGHT_PRIOR_SD**2
        penalty += (bias**2).sum() / calibration.BIAS_PRIOR_SD**2
        return penalty / 2 - weight @ log_p[np.arange(512), y]

    optimum = minimize(compute_objective, np.zeros(13), bounds=[(0, None)] * 9 + [(None, None)] * 4)
    is_scored, class_size, is_fragile = np.ones(512, bool), np.ones(4), np.zeros(4, bool)
    actual = jax.jit(calibration.fit_calibrator)(
        log_posteriors, y, weight, is_scored, class_size, is_fragile
    )
    assert compute_objective(np.r_[actual.weight.ravel(), actual.bias]) < optimum.fun + 0.05
    assert (np.asarray(actual.weight)[2] < 1e-3).all()  # The third family is anticorrelated with y.


def test_calibration_learns_class_confusion(rng):
    X, y = make_blobs(2000)
    X += 3 * y[:, None]
    params = jaxnb.fit(KEY, X[:1000], y[:1000])
    calibrated = jaxnb.calibrate(params, X[1000:], (y[1000:] + 1) % 3)
    assert np.mean(jaxnb.predict(calibrated, X[:1000]) == (y[:1000] + 1) % 3) > 0.95


def make_imbalanced_data(rng, n_rows):
    y = rng.random(n_rows) < 0.1
    return rng.normal(size=(n_rows, 4)) + 0.5 * y[:, None], y


def compute_balanced_mean(posterior, y):
    return (posterior[y, 1].mean() + posterior[~y, 1].mean()) / 2


@slow
def test_calibration_learns_new_class_proportions(rng):
    X, y = make_imbalanced_data(rng, 4000)
    uncalibrated = jaxnb.fit(KEY, X[:2000], y[:2000], sample_weight=1 + 8 * y[:2000])
    calibrated = jaxnb.calibrate(uncalibrated, X[2000:], y[2000:])
    posterior = np.asarray(jaxnb.posterior(calibrated, X))
    assert posterior[:, 1].mean() == pytest.approx(0.1, abs=0.02)
    np.testing.assert_array_equal(jaxnb.predict(calibrated, X), posterior[:, 1] > 0.5)
    assert jaxnb.predict(calibrated, X).mean() < 0.05 < 0.2 < jaxnb.predict(uncalibrated, X).mean()


@slow
def test_rows_in_every_bag_do_not_bias_class_probabilities(rng):
    X, y = make_imbalanced_data(rng, 2000)
    cfg = jaxnb.pav_gnb(n_members=2, feature_fraction=1, bootstrap="balanced", calibration="oob")
    assert compute_balanced_mean(fit_and_score(X, y, cfg), y) == pytest.approx(0.5, abs=0.015)


@slow
def test_class_without_out_of_bag_rows_is_still_predicted(rng):
    y = np.arange(500) % 2
    X, groups = rng.normal(size=(500, 4)) + y[:, None], np.where(y == 1, -1, np.arange(500))
    cfg = jaxnb.pav_gnb(calibration="oob")
    params = jaxnb.fit(KEY, X, y, cfg, groups=groups)
    assert jaxnb.predict(params, X[y == 1]).mean() > 0.7
    with pytest.raises(ValueError, match="y has only one class"):
        jaxnb.calibrate(params, X[y == 0], y[y == 0])
    with pytest.raises(ValueError, match="Some classes have no out-of-bag rows"):
        jaxnb.tune(KEY, X, y, cfg, fractions=[0.5], groups=groups)


@slow
def test_calibration_subsample_preserves_class_proportions(rng):
    X, y = make_imbalanced_data(rng, 70_000)
    posterior = fit_and_score(X, y, jaxnb.pav_gnb(n_members=10, calibration="oob"))
    assert posterior[:, 1].mean() == pytest.approx(y.mean(), abs=0.005)


@slow
def test_calibration_preserves_user_prior(rng):
    X, y = make_imbalanced_data(rng, 2000)
    posterior = fit_and_score(X, y, jaxnb.pav_gnb(prior=[0.5, 0.5], calibration="oob"))
    assert compute_balanced_mean(posterior, y) == pytest.approx(0.5, abs=0.02)


@slow
def test_traced_calibration_matches_eager_with_single_row_class():
    X, y = make_blobs()
    y[0] = 3
    cfg = jaxnb.pav_gnb(n_members=20, calibration="oob", n_classes=4)
    traced = jax.jit(lambda X, y: jaxnb.posterior(jaxnb.fit(KEY, X, y, cfg), X))(X, y)
    assert_probabilities(traced)
    np.testing.assert_allclose(traced, fit_and_score(X, y, cfg), atol=1e-3)


def test_calibrate_rejects_unknown_label():
    X, y = make_blobs()
    with pytest.raises(
        ValueError, match="y contains 7 in row 89, but the model's classes are 0, 1, 2"
    ):
        jaxnb.calibrate(jaxnb.fit(KEY, X, y), X, [*y[:-1], 7])
