"""Numerical stability of naive Bayes on ill-conditioned and degenerate inputs."""

import numpy as np
import pytest

import jaxnb
from tests.support import (
    BAYES_PRESETS,
    KEY,
    TOY_POSTERIOR,
    TOY_QUERY,
    TOY_X,
    TOY_Y,
    assert_probabilities,
    fit_and_score,
    make_blobs,
    slow,
)

parametrize_presets = pytest.mark.parametrize("preset", BAYES_PRESETS)


def assert_toy_posterior(X, query, y=TOY_Y, **kwargs):
    posterior = fit_and_score(X, y, jaxnb.naive_bayes(), query, **kwargs)
    assert posterior[0, 1] == pytest.approx(TOY_POSTERIOR, abs=1e-5)


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1e-7, 0), (1e20, 0), (1, 1.7e9), (1e-200, 0), (1e200, -1e201)]
)
def test_toy_posterior_is_invariant_to_scale_and_offset(scale, offset):
    assert_toy_posterior(TOY_X * scale + offset, TOY_QUERY * scale + offset)


def test_uninformative_large_scale_column_is_ignored():
    assert_toy_posterior(np.c_[TOY_X, [0, 1e6, 0, 1e6]], [[2.4, 0]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("query_value", [0.1, 7.0])
def test_constant_column_is_ignored(dtype, query_value):
    assert_toy_posterior(
        np.c_[TOY_X, [0.1] * 4].astype(dtype), np.array([[2.4, query_value]], dtype)
    )


@pytest.mark.parametrize("preset", [jaxnb.naive_bayes, jaxnb.pav_gnb])
def test_all_constant_columns_give_class_priors(preset):
    posterior = fit_and_score(np.full((4, 2), 3.3), [0, 1, 1, 1], preset(), [[3.3, 9]])
    np.testing.assert_allclose(posterior, [[0.25, 0.75]], atol=1e-6)


def test_zero_weight_outlier_is_ignored():
    assert_toy_posterior(
        np.r_[TOY_X, [[1e9]]], TOY_QUERY, [*TOY_Y, 0], sample_weight=[1, 1, 1, 1, 0]
    )


def test_zero_weight_class_is_excluded():
    params = jaxnb.fit(KEY, np.r_[TOY_X, [[9]]], [*TOY_Y, -1], sample_weight=[1, 1, 1, 1, 0])
    assert params.classes.tolist() == [0, 1]


def test_zero_weight_row_accepts_missing_label():
    assert_toy_posterior(
        np.r_[TOY_X, [[9]]], TOY_QUERY, [*"aabb", None], sample_weight=[1, 1, 1, 1, 0]
    )


def test_uniform_weights_give_toy_posterior():
    assert_toy_posterior(TOY_X, TOY_QUERY, sample_weight=[0.25] * 4)


@parametrize_presets
def test_uniform_weights_match_unweighted_fit(preset):
    weighted = fit_and_score(TOY_X, TOY_Y, preset(), TOY_QUERY, sample_weight=[0.25] * 4)
    np.testing.assert_array_equal(weighted, fit_and_score(TOY_X, TOY_Y, preset(), TOY_QUERY))


@parametrize_presets
def test_single_row_class_is_predicted(preset):
    X, y = [[-1, -1], [-2, -1], [-3, -2], [1, 1]], [1, 1, 1, 2]
    params = jaxnb.fit(KEY, X, y, preset())
    assert_probabilities(jaxnb.posterior(params, X))
    assert jaxnb.predict(params, X).tolist() == y


@parametrize_presets
def test_column_constant_within_one_class_is_informative(preset):
    X = np.array([[2.0]] * 6 + [[0], [1], [1.5], [2.5], [3], [4]])
    posterior = fit_and_score(X, [0] * 6 + [1] * 6, preset(), [[2.0], [3.5]])
    assert_probabilities(posterior)
    assert posterior[0, 0] > 0.7
    assert posterior[1, 1] > 0.9


@slow
@parametrize_presets
def test_posterior_is_finite_with_more_columns_than_rows(preset, rng):
    X = rng.normal(size=(80, 2000))
    params = jaxnb.fit(KEY, X, np.arange(80) % 2, preset())
    assert_probabilities(jaxnb.posterior(params, X))
    assert np.isfinite(jaxnb.log_posterior(params, X)).all()


@pytest.mark.parametrize("pooling", ["mean", "vote", "log"])
@pytest.mark.parametrize("distance", [1e6, -1e30, 1e308])
def test_posterior_is_finite_for_extreme_query(pooling, distance):
    X, y = make_blobs()
    X[y == 0, 0] *= 1e-6  # The class with the smallest variance overflows first.
    params = jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(pooling=pooling))
    query = np.full((1, 4), distance)
    assert_probabilities(jaxnb.posterior(params, query))
    assert np.isfinite(jaxnb.log_posterior(params, query)).all()


@pytest.mark.parametrize("pooling", ["mean", "vote", "log"])
def test_rare_class_absent_from_some_bags_is_predicted(pooling, rng):
    X, y = rng.normal(size=(1000, 2)), np.r_[2, 2, np.arange(998) % 2]
    X[:2] += 9
    params = jaxnb.fit(KEY, X, y, jaxnb.rfb_nb(pooling=pooling))
    lacks_rare_class = jaxnb.members(params).prior[:, 2] == 0
    assert lacks_rare_class.any()
    assert not np.asarray(jaxnb.member_posteriors(params, X))[lacks_rare_class, :, 2].any()
    assert np.isnan(jaxnb.members(params).mean[lacks_rare_class, 2]).all()
    posterior = jaxnb.posterior(params, X)
    assert posterior.shape == (1000, 3)
    assert_probabilities(posterior)
    assert jaxnb.predict(params, X[:2]).tolist() == [2, 2]


def test_prior_sum_tolerates_rounding_error():
    prior = [0.5, 0.5000000000000002]
    assert sum(prior) > 1
    posterior = fit_and_score(TOY_X, TOY_Y, jaxnb.naive_bayes(prior=prior), TOY_QUERY)
    assert posterior[0, 1] == pytest.approx(TOY_POSTERIOR, abs=1e-5)


def test_rare_value_is_preserved_at_large_scale():
    X, y = np.zeros((1000, 1)), np.arange(1000) % 2
    X[[3, 5, 7, 10]] = 1
    np.testing.assert_allclose(
        fit_and_score(X * 1e25, y, jaxnb.naive_bayes()),
        fit_and_score(X, y, jaxnb.naive_bayes()),
        atol=1e-5,
    )
