"""`variance_prior`, and hyperparameters as traced values that need no recompilation."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnb
from jaxnb.learners import NaiveBayes
from tests.core.cases import CFG, MIXED, N_MEMBERS, X, Y, fit_cached, make_cases
from tests.support import KEY, assert_close, fit_and_score, make_single_member_config, slow


@pytest.mark.parametrize("ddof", [0, pytest.param(1, marks=slow)])
@pytest.mark.parametrize("pseudo_count", [0, 0.5, 4, 1e6])
def test_variance_prior_shrinks_toward_pooled_variance(ddof, pseudo_count):
    degrees_of_freedom = np.bincount(Y)[:, None] - ddof
    sum_of_squares = np.array([((X[k == Y] - X[k == Y].mean(0)) ** 2).sum(0) for k in range(3)])
    expected = (
        sum_of_squares + pseudo_count * sum_of_squares.sum(0) / degrees_of_freedom.sum()
    ) / (degrees_of_freedom + pseudo_count)
    params = fit_cached(make_single_member_config(NaiveBayes(ddof, variance_prior=pseudo_count)))
    np.testing.assert_allclose(jaxnb.members(params).variance[0], expected, rtol=1e-5)


def test_single_row_class_gets_pooled_variance():
    y = np.r_[2, Y[1:] % 2]
    pooled = sum(X[y == k].var(0) * (y == k).sum() for k in (0, 1)) / 89
    params = jaxnb.fit(KEY, X, y, jaxnb.naive_bayes(variance_prior=1))
    np.testing.assert_allclose(jaxnb.members(params).variance[0, 2], pooled, rtol=1e-5)


SETTINGS = {"alpha": 0.5, "prior": (0.2, 0.3, 0.5), "feature_fraction": 0.5, "variance_prior": 2.0}
CHANGES = {"alpha": 9.0, "prior": (0.6, 0.3, 0.1), "feature_fraction": 0.75, "variance_prior": 50.0}


def score_with_settings(settings):
    cfg = jaxnb.pav_gnb(n_members=N_MEMBERS, likelihood={3: "nominal"}, **settings)
    return jaxnb.posterior(jaxnb.fit(KEY, MIXED, Y, cfg), MIXED)


def to_jax_arrays(settings):
    return {name: jnp.asarray(value) for name, value in settings.items()}


@slow
def test_hyperparameters_accept_tracers_and_jax_arrays():
    chex.clear_trace_counter()
    traced = jax.jit(chex.assert_max_traces(score_with_settings, n=1))
    for settings in (SETTINGS, *(SETTINGS | {name: value} for name, value in CHANGES.items())):
        expected = score_with_settings(settings)
        assert_close(score_with_settings(to_jax_arrays(settings)), expected)
        assert_close(traced(to_jax_arrays(settings)), expected)
    assert hash(jaxnb.pav_gnb(alpha=jnp.float32(0.5))) == hash(jaxnb.pav_gnb(alpha=0.5))


@slow
def test_hyperparameter_sweep_under_vmap_matches_separate_fits():
    stacked = {name: np.array([SETTINGS[name], CHANGES[name]]) for name in SETTINGS}
    assert_close(
        jax.vmap(score_with_settings)(stacked),
        [score_with_settings(SETTINGS), score_with_settings(CHANGES)],
    )


@slow
def test_forest_feature_fraction_can_be_traced():
    def score(fraction):
        cfg = jaxnb.random_forest(n_members=12, feature_fraction=fraction)
        return jaxnb.posterior(jaxnb.fit(KEY, X, Y, cfg), X + 0.3)

    assert_close(jax.jit(score)(0.5), score(0.5))


@pytest.mark.parametrize("name", CHANGES)
def test_changing_hyperparameter_does_not_recompile(name, compilations):
    before = score_with_settings(SETTINGS)
    compilations.clear()
    assert np.abs(score_with_settings(SETTINGS | {name: CHANGES[name]}) - before).max() > 1e-3
    assert not compilations


parametrize_models = pytest.mark.parametrize(
    "cfg",
    make_cases({"pav_gnb": CFG}, {"bnbdt": jaxnb.bnbdt(n_members=12), "blend": jaxnb.blend()}),
)


def fit_with_levels(cfg, n_levels, column):
    table = np.insert(X[:, :3], column, np.arange(90) % n_levels, axis=1)
    return fit_and_score(table, Y, replace(cfg, likelihood={column: "nominal"}))


@parametrize_models
@pytest.mark.parametrize(("n_levels", "column"), [(41, 3), (40, 1)], ids=["levels", "order"])
def test_changing_level_count_or_column_order_does_not_recompile(
    cfg, n_levels, column, compilations
):
    fit_with_levels(cfg, 40, 3)
    compilations.clear()
    fit_with_levels(cfg, n_levels, column)
    assert not compilations


@slow
def test_negative_traced_variance_prior_gives_nan():
    @jax.jit
    def compute_posterior(variance_prior):
        cfg = jaxnb.naive_bayes(variance_prior=variance_prior)
        return jaxnb.posterior(jaxnb.fit(KEY, X, Y, cfg), X)

    assert np.isnan(compute_posterior(-70.0)).all()
    assert np.isfinite(compute_posterior(1.0)).all()
