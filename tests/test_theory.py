"""The variance formulas and error bounds of `jaxnb.theory`, checked on fitted ensembles."""

import jax
import numpy as np
import pytest
from common.estimates import estimate_with_jackknife
from common.refits import (
    make_fixed_sampler,
    make_simulation_sampler,
    score_refits,
    simulate_queries,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxnb
from jaxnb import theory
from jaxnb.training import pipeline
from tests.support import slow

N_MEMBERS, N_EXAMPLES = 30, 8
CFG = jaxnb.pav_gnb(n_members=N_MEMBERS)

overlaps = st.tuples(st.floats(0.3, 1.5), st.floats(0, 0.9))
first_seeds = st.integers(0, 2**20)


def sample_member_posteriors(overlap, first_seed, n_fits, n_classes=3, is_fixed=False):
    """Return member posteriors [fits, members, rows, classes] and the true posterior."""
    population = {"n_columns": 8, "n_classes": n_classes, "overlap": overlap}
    sample = make_simulation_sampler(120, **population)
    queries, _, true_posterior = simulate_queries(120, **population)
    seeds = range(first_seed, first_seed + n_fits)
    return score_refits(
        make_fixed_sampler(sample) if is_fixed else sample, CFG, queries, seeds
    ), true_posterior


def assert_inverse_variance_scaling(overlap, first_seed, n_members):
    members, _ = sample_member_posteriors(overlap, first_seed, n_fits=120, is_fixed=True)
    # Fits `a` and `b` estimate the member variance σ², and `c` and `d` the ensemble variance.
    a, b, c, d = np.split(members, 4)
    variance = ((a[:, 0] - b[:, 0]) ** 2 / 2).mean((1, 2))
    measured = (((c - d)[:, :n_members].mean(1)) ** 2 / 2).mean((1, 2))
    predicted = theory.ensemble_variance(variance, 0, n_members)
    log_ratio = estimate_with_jackknife(
        lambda mean: np.log(mean[0] / mean[1]), np.stack([measured, predicted], 1)
    )
    assert log_ratio.compute_tolerance(N_EXAMPLES) < np.log(n_members) / 2, (
        "tolerance cannot separate 1/T from 1/√T"
    )
    assert abs(log_ratio.value) < log_ratio.compute_tolerance(N_EXAMPLES), (
        "variance does not scale as 1/T"
    )


@slow
@settings(max_examples=N_EXAMPLES)
@given(overlaps, first_seeds, st.integers(8, N_MEMBERS))
def test_ensemble_variance_is_inversely_proportional_to_size(overlap, first_seed, n_members):
    assert_inverse_variance_scaling(overlap, first_seed, n_members)


@slow
def test_variance_check_detects_identical_members(monkeypatch):
    split_key = pipeline.split_key
    monkeypatch.setattr(  # Give every member the key of member 0.
        pipeline, "split_key", lambda key, n_keys: split_key(key, 1).repeat(n_keys, 0)
    )
    with pytest.raises(AssertionError, match="variance does not scale as 1/T"):
        assert_inverse_variance_scaling((1.0, 0.5), 0, N_MEMBERS)


def compute_error_rates_and_bounds(overlap, first_seed, n_members, n_classes):
    """Use the empirical distribution of 30 fits, for which the bounds must hold exactly."""
    members, true_posterior = sample_member_posteriors(overlap, first_seed, 30, n_classes)
    pooled = members[:, :n_members].mean(1, dtype=float)
    pooled /= pooled.sum(-1, keepdims=True)
    errors = (pooled.argmax(-1) != true_posterior.argmax(-1)).mean(0)
    order = np.argsort(-true_posterior, axis=1)
    pooled, true_posterior = (
        np.take_along_axis(pooled, order[None], 2),
        np.take_along_axis(true_posterior, order, 1),
    )
    bayes, margins = pooled[..., 0], pooled[..., :1] - pooled[..., 1:]
    margin, bias = true_posterior[:, 0] - true_posterior[:, 1], bayes.mean(0) - true_posterior[:, 0]
    paper = theory.paper_margin_bound(margin, bias, bayes.var(0))
    return errors, theory.Bounds(paper, theory.margin_bound(margins.mean(0), margins.var(0)))


@settings(max_examples=N_EXAMPLES)
@given(overlaps, first_seeds, st.integers(1, N_MEMBERS), st.sampled_from([2, 3]))
@slow
def test_bounds_hold_on_fitted_ensembles(overlap, first_seed, n_members, n_classes):
    errors, bounds = compute_error_rates_and_bounds(overlap, first_seed, n_members, n_classes)
    for bound in bounds if n_classes == 2 else [bounds.corrected]:
        assert (errors <= bound + 1e-9).all()
        assert bound.min() < 0.5


def test_tighter_bounds_are_violated_by_fitted_ensembles():
    errors, bounds = compute_error_rates_and_bounds((1.0, 0.5), 0, n_members=1, n_classes=2)
    assert (errors > bounds.corrected / 2).any()
    assert (errors > bounds.paper / 4).any()


def test_corrected_bound_is_attained():
    # A tie, which counts as an error, has probability 1/4.
    margins = np.array([0.0, 0.5, 0.5, 0.5])
    assert theory.margin_bound([margins.mean()], [margins.var()]) == pytest.approx(0.25)


def test_estimated_bounds_use_the_bayes_optimal_class(rng):
    means = np.array([[0.1, 0.8, 0.1], [0.1, 0.1, 0.8]])
    noise = rng.choice([-0.1, 0.1], (2000, 8, 1, 1)) * np.array([[-1, 1, 0], [0, -1, 1]])
    bounds = theory.estimate_bounds(means + noise, means, n_members=2)
    np.testing.assert_allclose(bounds.paper, 0.005 / 0.35**2, rtol=0.1)
    np.testing.assert_allclose(bounds.corrected, 0.02 / 0.51 + 0.005 / 0.495, rtol=0.1)


@pytest.mark.parametrize("correlation", [0, 0.3, 1])
def test_member_moments_recover_variance_and_correlation(rng, correlation):
    common, independent = rng.normal(size=(20_000, 1)), rng.normal(size=(20_000, 4))
    members = 2 * (correlation**0.5 * common + (1 - correlation) ** 0.5 * independent)
    moments = theory.member_moments(members)
    np.testing.assert_allclose(moments, (4, correlation), rtol=0.03, atol=0.01)
    assert theory.ensemble_variance(*moments, 4) == pytest.approx(members.mean(1).var(ddof=1))


def test_constant_members_have_no_variance():
    assert theory.member_moments(np.ones((3, 4))) == (0, 0)


@given(st.floats(0, 0.25), st.floats(1e-3, 1))
def test_members_needed_is_minimal(variance, error):
    required_members = theory.members_needed(variance, error)
    assert variance / required_members <= error**2 * (1 + 1e-12)
    assert required_members == 1 or variance / (required_members - 1) > error**2


@given(arrays(float, (5, 6, 2), elements=st.floats(0, 1, width=16)))
def test_brier_weights_satisfy_optimality_conditions(values):
    *members, true_posterior = values
    weights = theory.brier_weights(members, true_posterior)
    assert (weights >= 0).all()
    assert weights.sum() == pytest.approx(1)
    errors = (members - true_posterior).reshape(4, -1)
    # At the optimum, no gradient is below the weighted mean of the gradients.
    gradients = errors @ (weights @ errors)
    assert gradients.min() >= weights @ gradients - 1e-6


def test_exchangeable_and_equal_members_get_equal_weights(rng):
    members, true_posterior = rng.dirichlet([1, 1], (3, 5)), rng.dirichlet([1, 1], 5)
    rotations = np.concatenate([np.roll(members, shift, 0) for shift in range(3)], axis=1)
    np.testing.assert_allclose(
        theory.brier_weights(rotations, np.tile(true_posterior, (3, 1))), 1 / 3
    )
    np.testing.assert_allclose(
        theory.brier_weights(members[[0, 0, 0]], true_posterior), 1 / 3, atol=1e-4
    )


def test_theory_functions_are_unchanged_by_jit(rng):
    def evaluate_theory(members, true_posterior):
        required_members = theory.members_needed(members.var(), 0.05)
        return required_members, theory.estimate_bounds(members, true_posterior, 10)

    true_posterior = rng.dirichlet([1, 1, 1], 6)
    members = 0.7 * true_posterior + 0.3 * rng.dirichlet([1, 1, 1], (4, 5, 6))
    (required_members, bounds), expected = (
        jax.jit(evaluate_theory)(members, true_posterior),
        evaluate_theory(members, true_posterior),
    )
    assert required_members == expected[0]
    np.testing.assert_allclose(bounds, expected[1], rtol=1e-3)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (theory.ensemble_variance, (-1, 0, 5), "variance contains -1"),
        (theory.ensemble_variance, (1, 2, 5), "correlation contains 2"),
        (theory.ensemble_variance, (1, 0, [5, 0]), "n_members contains 0"),
        (theory.member_moments, (np.ones((1, 5)),), "posteriors has shape"),
        (theory.members_needed, (0.1, 0), "standard_error contains 0"),
        (theory.paper_margin_bound, (-0.1, 0, 0.1), "margin contains -0.1"),
        (theory.margin_bound, ([0.1], [np.nan]), "variance contains nan"),
        (theory.estimate_bounds, (np.ones((2, 3, 2)), np.ones((3, 2)), 5), "posteriors has shape"),
        (theory.brier_weights, (np.ones((2, 3, 2)), [0, 1, 1]), "and truth"),
    ],
)
def test_invalid_arguments_are_rejected(function, arguments, message):
    with pytest.raises(ValueError, match=f"{message}.*Pass"):
        function(*arguments)
