"""`pool`: weighted averages of member posteriors."""

import jax
import numpy as np
import pytest

import jaxnb
from tests import oracle
from tests.core.cases import N_MEMBERS, X, fit_cached
from tests.support import assert_close, slow


@pytest.mark.parametrize("pooling", ["mean", "vote", "log"])
def test_pool_computes_weighted_average(pooling, rng):
    members = rng.dirichlet([1, 1, 1], (N_MEMBERS, 20))
    assert_close(jaxnb.pool(members, pooling), oracle.pool(np.log(members), pooling))
    for weights in (
        rng.integers(1, 4, (N_MEMBERS, 1)),
        rng.integers(4, size=(N_MEMBERS, 20)) + np.eye(N_MEMBERS, 1, 0, int),
    ):
        repeats = np.broadcast_to(weights, (N_MEMBERS, 20))
        duplicates = [np.repeat(members[:, [row]], repeats[:, row], axis=0) for row in range(20)]
        expected = np.concatenate(
            [oracle.pool(np.log(row_members), pooling) for row_members in duplicates]
        )
        assert_close(jaxnb.pool(members, pooling, 0.3 * weights.squeeze()), expected)


@pytest.mark.parametrize(
    "pooling", ["mean", *(pytest.param(h, marks=slow) for h in ("vote", "log", lambda p: p.max(0)))]
)
def test_pooled_member_posteriors_match_posterior(pooling):
    params = fit_cached(jaxnb.pav_gnb(n_members=N_MEMBERS, pooling=pooling))
    assert_close(
        jaxnb.pool(jaxnb.member_posteriors(params, X), pooling), jaxnb.posterior(params, X)
    )


def test_jitted_pool_returns_nan_for_zero_weight_row(rng):
    members = rng.dirichlet([1, 1, 1], (N_MEMBERS, 20))
    weights = np.ones((N_MEMBERS, 1)) * (np.arange(20) > 0)
    actual = jax.jit(lambda *args: jaxnb.pool(args[0], weights=args[1]))(members, weights)
    assert np.isnan(actual[0]).all()
    assert_close(actual[1:], members.mean(0)[1:])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((2, 3)),), r"posteriors has the shape \(2, 3\)"),
        ((np.ones((2, 3, 2)), "median"), "how is 'median'"),
        ((np.ones((2, 3, 2)), "mean", [1, 1, 1]), r"weights has the shape \(3,\)"),
        ((np.ones((2, 3, 2)), "mean", [1, -1]), "weights contains -1. Pass non-negative"),
        ((np.ones((2, 3, 2)), "mean", [1, np.nan]), "weights contains nan. Pass non-negative"),
    ],
)
def test_pool_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxnb.pool(*arguments)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_pool_is_invariant_to_weight_scale(scale):
    actual = jaxnb.pool([[[0.9, 0.1]], [[0.1, 0.9]]], weights=scale * np.array([3, 1]))
    assert_close(actual, [[0.7, 0.3]])
