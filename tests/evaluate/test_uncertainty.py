"""The estimates of `uncertainty` match the variation between fits with different keys."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from common.estimates import estimate_with_jackknife
from scipy import stats

import jaxnb
from jaxnb.evaluate import uncertainty as estimators
from tests.support import KEY, make_blobs, mark_slow_after, slow

# N_MEMBERS is not a power of two, so that means over members have rounding error.
N_MEMBERS, N_REFITS = 30, 150
ROWS, LABELS = make_blobs(120 + 380 * N_REFITS, 8)
X, Y = ROWS[:120], LABELS[:120]
# Each refit gets separate queries: the estimates are unbiased only on average over rows, and
# the number of rows near a decision boundary varies between query sets.
QUERIES = np.split(ROWS[120:], N_REFITS)
POOLINGS = ["mean", "vote", "log"]


def make_config(pooling, **options):
    return jaxnb.pav_gnb(n_members=N_MEMBERS, pooling=pooling, **options)


def fit_model(pooling, y=Y, **options):
    return jaxnb.fit(KEY, X, y, make_config(pooling, **options))


@pytest.fixture(scope="module", params=mark_slow_after(POOLINGS))
def refits(request):
    """Uncertainty estimates and posteriors of N_REFITS fits, and posteriors with different keys."""
    cfg = make_config(request.param)
    results = []
    for seed, queries in enumerate(QUERIES):
        first, second = (jaxnb.fit(jax.random.key(2 * seed + i), X, Y, cfg) for i in range(2))
        posteriors = jaxnb.posterior(first, queries), jaxnb.posterior(second, queries)
        results.append((jaxnb.uncertainty(first, queries), *posteriors))
    return jax.tree.map(lambda *leaves: np.array(leaves), *results)


def assert_ratio_is_one(estimated, observed):
    """Assert that the ratio of the means over refits is 1, with a jackknife tolerance below 0.5."""
    ratio = estimate_with_jackknife(
        lambda mean: mean[0] / mean[1], np.stack([estimated, observed], 1)
    )
    assert abs(ratio.value - 1) < ratio.compute_tolerance() < 0.5


@pytest.mark.parametrize(("low", "high"), [(0, 1), (0.01, 0.1), (0.1, 0.3), (0.3, 1)])
@slow
def test_label_change_matches_observed_rate_across_keys(refits, low, high):
    estimates, first, second = refits
    is_changed = first.argmax(-1) != second.argmax(-1)
    is_in_range = (estimates.label_change >= low) & (estimates.label_change <= high)
    assert_ratio_is_one(
        (estimates.label_change * is_in_range).sum(1), (is_changed * is_in_range).sum(1)
    )


@slow
def test_low_label_change_implies_low_observed_rate(refits):
    estimates, first, second = refits
    is_stable = estimates.label_change < 0.01
    assert is_stable.any()
    assert (first.argmax(-1) != second.argmax(-1))[is_stable].mean() < 0.01


@slow
def test_standard_error_matches_posterior_std_across_keys(refits):
    estimates, first, second = refits
    assert_ratio_is_one(
        (estimates.standard_error**2).mean((1, 2)), ((first - second) ** 2 / 2).mean((1, 2))
    )


@pytest.mark.parametrize("pooling", ["mean", "vote"])
def test_spread_and_standard_error_match_member_statistics(pooling):
    params = fit_model(pooling)
    members = np.asarray(jaxnb.member_posteriors(params, X), float)
    terms = members if pooling == "mean" else np.eye(3)[members.argmax(-1)]
    result = jaxnb.uncertainty(params, X)
    np.testing.assert_allclose(result.spread, members.std(0, ddof=1), atol=1e-5)
    np.testing.assert_allclose(result.standard_error, stats.sem(terms), atol=1e-5)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_extreme_and_all_missing_rows_give_finite_results(pooling):
    queries = X * np.geomspace(1, 1e30, len(X))[:, None]
    queries[0] = np.nan
    for field in jaxnb.uncertainty(fit_model(pooling), queries):
        assert ((field >= 0) & (field <= 1)).all()


@slow
def test_log_pooling_ignores_members_that_lack_a_class():
    y = np.where(np.arange(len(Y)) < 2, 2, Y % 2)
    params = fit_model("log", y, bootstrap="plain")
    assert (jaxnb.members(params).prior[:, 2] == 0).any()
    result = jaxnb.uncertainty(params, X)
    assert all(np.isfinite(field).all() for field in result)
    assert result.label_change.max() > 0.1


def test_three_way_tie_has_label_change_of_two_thirds():
    votes = np.eye(3, dtype=np.float32)[np.arange(30) % 3, :, None]
    probability = estimators.estimate_label_change(
        votes.mean(0), votes - votes.mean(0), votes[0] > 0
    )
    np.testing.assert_allclose(probability, [2 / 3], rtol=1e-5)


@pytest.mark.parametrize("degrees_of_freedom", [1, 4, 99])
def test_student_tail_matches_scipy(degrees_of_freedom):
    t = np.linspace(0, 8, 33, dtype=np.float32)
    np.testing.assert_allclose(
        estimators.compute_student_t_tail(t, degrees_of_freedom),
        stats.t.sf(t, degrees_of_freedom),
        atol=0.015,
    )


def test_single_member_uncertainty_is_zero_if_deterministic_and_nan_otherwise():
    def compute_uncertainty(cfg):
        return np.column_stack(jaxnb.uncertainty(jaxnb.fit(KEY, X, Y, cfg), X))

    assert (compute_uncertainty(jaxnb.naive_bayes()) == 0).all()
    assert np.isnan(compute_uncertainty(jaxnb.rf_nb(n_members=1))).all()


def test_identical_members_have_zero_uncertainty():
    params = fit_model("mean", np.arange(len(X)) % 3)
    # With no evidence, every member returns its prior, which the stratified bootstrap preserves.
    result = jaxnb.uncertainty(params, np.full_like(X, np.nan))
    np.testing.assert_allclose(np.column_stack(result), 0, atol=1e-6)


def test_uncertainty_is_unchanged_by_jit_and_batch_size():
    params = fit_model("mean")
    expected = np.tile(np.column_stack(jaxnb.uncertainty(params, X)), (3, 1))
    for function in (jaxnb.uncertainty, jax.jit(jaxnb.uncertainty)):
        result = np.column_stack(function(params, np.tile(X, (3, 1))))
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_custom_pooling_calibration_and_multiple_families_are_rejected():
    with pytest.raises(ValueError, match=r"with a function.*Refit with several keys"):
        jaxnb.uncertainty(fit_model(lambda posteriors: posteriors.max(0)), X)
    with pytest.raises(ValueError, match="params is calibrated"):
        jaxnb.uncertainty(jaxnb.calibrate(fit_model("mean"), X, Y), X)
    cfg = make_config("mean")
    with pytest.raises(ValueError, match=r"2 families.*Refit with several keys"):
        jaxnb.uncertainty(jaxnb.fit(KEY, X, Y, replace(cfg, families=cfg.families * 2)), X)
