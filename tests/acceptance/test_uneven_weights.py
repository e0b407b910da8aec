"""Uneven sample weights neither flatten a model nor overstate its precision."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.metrics import log_loss

import jaxnb
from jaxnb.inspection.scorecard import get_additive_effect
from jaxnb.sklearn import AdditiveClassifier
from jaxnb.training.weights import truncate_weights
from tests.acceptance.base_table import (
    N_ROWS,
    NEW_X,
    NEW_Y,
    compute_effects,
    compute_test_loss,
    simulate_rows,
)
from tests.support import BAYES_PRESETS, KEY, slow

COUNT_X, COUNT_Y = pd.DataFrame({"segment": list("aabbcc")}), np.arange(6) % 2
COUNTS, TRUE_PROBABILITIES = np.array([9000, 1000, 5000, 5000, 1000, 9000]), [0.1, 0.5, 0.9]


def assert_spans_unit_interval(probabilities):
    assert probabilities.min() < 0.07
    assert probabilities.max() > 0.93


NOISY_CALIBRATOR = pytest.mark.xfail(
    reason="With an effective sample size of 148, the calibrator narrows the range to 0.66.",
    raises=AssertionError,
)


@pytest.mark.parametrize(
    ("preset", "seed"),
    [
        *((jaxnb.additive, seed) for seed in range(4)),
        *((jaxnb.blend, seed) for seed in range(3)),
        pytest.param(jaxnb.blend, 3, marks=NOISY_CALIBRATOR),
    ],
)
@slow
def test_extreme_weights_do_not_flatten_the_model(preset, seed):
    rng = np.random.default_rng(seed)
    X, y = simulate_rows(rng)
    for weight in (np.where(np.arange(N_ROWS) == 0, 700, 1), rng.lognormal(0, 2.5, N_ROWS)):
        params = jaxnb.fit(KEY, X, y, preset(), sample_weight=weight)
        assert np.ptp(jaxnb.posterior(params, NEW_X)[:, 1]) > 0.8
        assert compute_test_loss(params) < 0.65


@pytest.mark.parametrize("rare_count", [1, 2, 3])
@slow
def test_a_balanced_rare_class_does_not_flatten_the_others(rare_count, rng):
    X, y = simulate_rows(rng)
    y[:rare_count] = 2
    model = AdditiveClassifier(class_weight="balanced", random_state=0).fit(X, y)
    posterior = model.predict_proba(NEW_X)
    assert_spans_unit_interval(posterior[:, 1])
    assert log_loss(NEW_Y, posterior[:, 1] / posterior[:, :2].sum(1)) < 0.57


@slow
def test_weights_decide_between_opposite_effects(rng):
    X, y = simulate_rows(rng)
    is_heavy = np.arange(N_ROWS) % 5 == 0
    weight = np.where(is_heavy, 100, 1)
    params = jaxnb.fit(KEY, X, np.where(is_heavy, y, 1 - y), jaxnb.additive(), sample_weight=weight)
    assert compute_test_loss(params) < 0.57


@slow
def test_error_bands_cover_the_true_effects_under_lognormal_weights(rng):
    is_covered = []
    for _ in range(20):
        X, y = simulate_rows(rng)
        params = jaxnb.fit(KEY, X, y, jaxnb.additive(), sample_weight=rng.lognormal(0, 1.5, N_ROWS))
        for column, truth in enumerate(compute_effects(X).T):
            effect = get_additive_effect(params, (column,))
            bins = np.searchsorted(effect.positions[0].at[1:-1], X[:, column])
            error = effect.values[bins, 1] - (truth - truth.mean())
            is_covered.append(np.abs(error) <= 2 * effect.errors[bins, 1])
    assert np.mean(is_covered) > 0.93


@given(arrays(float, 40, elements=st.just(0.0) | st.floats(1e-6, 1e6)))
def test_truncation_keeps_class_totals_and_order(weight):
    y = np.arange(len(weight)) % 3
    truncated = truncate_weights(weight, y, 3)
    np.testing.assert_allclose(np.bincount(y, truncated), np.bincount(y, weight), rtol=1e-9)
    np.testing.assert_array_equal(truncated > 0, weight > 0)
    for label in range(3):
        assert (np.diff(truncated[y == label][np.argsort(weight[y == label])]) >= 0).all()


def test_truncation_reaches_its_fixed_point_also_when_traced():
    weight, y = np.float32([1e6, *[1] * 99]), np.zeros(100, np.int32)
    # The cap c solves c = (c + 99) / √100.
    for truncate in (truncate_weights, jax.jit(truncate_weights, static_argnums=2)):
        truncated = np.asarray(truncate(weight, y, 1))
        assert truncated[0] / truncated[1] == pytest.approx(11, rel=1e-4)


@pytest.mark.parametrize(
    "preset",
    [jaxnb.naive_bayes]
    + [pytest.param(p, marks=slow) for p in (jaxnb.pav_gnb, jaxnb.random_forest, jaxnb.additive)],
)
def test_a_table_of_counts_gives_its_frequencies(preset):
    params = jaxnb.fit(KEY, COUNT_X, COUNT_Y, preset(), sample_weight=COUNTS)
    posterior = jaxnb.posterior(params, COUNT_X[::2])
    np.testing.assert_allclose(posterior[:, 1], TRUE_PROBABILITIES, atol=0.01)


@slow
def test_a_streamed_table_of_counts_gives_its_frequencies():
    batches = [(COUNT_X[rows], COUNT_Y[rows], COUNTS[rows]) for rows in (slice(2), slice(2, 6))]
    posterior = jaxnb.posterior(jaxnb.fit_stream(KEY, batches), COUNT_X[::2])
    np.testing.assert_allclose(posterior[:, 1], TRUE_PROBABILITIES, atol=0.01)


@pytest.mark.parametrize("preset", BAYES_PRESETS[::2])
@slow
def test_drawn_bags_reproduce_the_fit_of_a_table_of_counts(preset):
    arguments = KEY, COUNT_X, COUNT_Y, preset(pooling="mean")
    bags = jaxnb.draw(*arguments, sample_weight=COUNTS)
    assert bags.rows.shape[1] == len(COUNT_Y)
    actual, expected = (
        jaxnb.posterior(jaxnb.fit(*arguments, sample_weight=COUNTS, bags=given_bags), COUNT_X)
        for given_bags in (bags, None)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@slow
def test_calibration_on_a_table_of_counts_gives_its_frequencies():
    overconfident = jaxnb.fit(KEY, COUNT_X, COUNT_Y, jaxnb.naive_bayes(), sample_weight=COUNTS**2)
    params = jaxnb.calibrate(overconfident, COUNT_X, COUNT_Y, sample_weight=COUNTS)
    posterior = jaxnb.posterior(params, COUNT_X[::2])
    np.testing.assert_allclose(posterior[:, 1], TRUE_PROBABILITIES, atol=0.01)
