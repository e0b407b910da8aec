"""Tests of the research recipes in `examples/recipes.py`."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import norm

import jaxnb
from tests.support import KEY, ROOT, slow

pytestmark = slow

recipes = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "recipes.py")))
RNG = np.random.default_rng(0)
(X, Y), (X_NEW, Y_NEW) = recipes.simulate_multi_label(RNG), recipes.simulate_multi_label(RNG)
y, y_new = Y[:, 0], Y_NEW[:, 0]
# Four columns, each shifted by 1.5, put the classes 3 standard deviations apart.
BAYES_ACCURACY = norm.cdf(1.5)
MIN_ACCURACY = BAYES_ACCURACY - 3 * np.sqrt(BAYES_ACCURACY * (1 - BAYES_ACCURACY) / len(y_new))


def compute_log_loss(posterior):
    return -np.log(posterior[np.arange(len(y_new)), y_new]).mean()


@pytest.fixture(scope="module")
def baseline_posterior():
    return jaxnb.posterior(jaxnb.fit(KEY, X, y, recipes.CFG), X_NEW)


def test_bayesian_bootstrap_variance_matches_dirichlet_mean():
    members = jaxnb.members(recipes.fit_bayesian_bootstrap(KEY, X, y))
    expected = np.array([X[y == k].var(0) / (np.sum(y == k) + 1) for k in range(2)])
    ratio = members.mean.var(0, ddof=1) / expected
    assert abs(ratio.mean() - 1) < 4 * np.sqrt(2 / (recipes.N_MEMBERS - 1) / ratio.size)
    # The standard bootstrap has a similar variance, but its class sizes are integers.
    class_sizes = len(y) * members.prior[:, 0]
    assert np.abs(class_sizes - class_sizes.round()).mean() > 0.1


def test_mutual_information_selects_informative_columns(baseline_posterior):
    params = recipes.fit_with_mutual_information_columns(KEY, X, y)
    columns = jaxnb.members(params).columns
    assert (columns.sum(1) == 3).all()
    assert columns[:, :4].mean(0).min() > columns[:, 4:].mean(0).max()
    assert compute_log_loss(jaxnb.posterior(params, X_NEW)) < compute_log_loss(baseline_posterior)


def test_out_of_bag_weights_reduce_log_loss(baseline_posterior):
    assert compute_log_loss(recipes.pool_by_oob_accuracy(KEY, X, y, X_NEW)) < compute_log_loss(
        baseline_posterior
    )


def test_sweep_equals_separate_fits():
    fractions = [0.1, 0.3, 0.6, 1.0]
    for fraction, actual in zip(
        fractions, recipes.sweep_feature_fractions(KEY, X, y, X_NEW, fractions), strict=True
    ):
        cfg = jaxnb.pav_gnb(n_members=recipes.N_MEMBERS, feature_fraction=fraction)
        expected = jaxnb.posterior(jaxnb.fit(KEY, X, y, cfg), X_NEW)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_em_increases_likelihood_and_accuracy():
    partial_labels = np.where(np.arange(len(y)) < 30, y, -1)
    models, likelihoods = zip(*recipes.fit_semi_supervised(KEY, X, partial_labels), strict=True)
    assert np.diff(likelihoods).min() > -1e-5  # The float32 spacing at this magnitude is 4e-6.
    assert likelihoods[-1] > likelihoods[0]
    before, after = (np.mean(jaxnb.predict(models[i], X_NEW) == y_new) for i in (0, -1))
    assert after > max(before, MIN_ACCURACY)


def test_multi_label_equals_one_fit_per_label():
    actual = recipes.predict_multi_label(KEY, X, Y, X_NEW)
    for label in range(Y.shape[1]):
        params = jaxnb.fit(KEY, X, Y[:, label], jaxnb.pav_gnb(n_members=recipes.N_MEMBERS))
        np.testing.assert_allclose(
            actual[:, label], jaxnb.posterior(params, X_NEW)[:, 1], atol=1e-5
        )
    assert np.mean((actual > 0.5) == Y_NEW, axis=0).min() > MIN_ACCURACY


def test_main_prints_one_line_per_recipe(capsys):
    recipes.main()
    assert len(capsys.readouterr().out.splitlines()) == 6
