"""The draws have the distributions that the papers prescribe."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxnb
from jaxnb.backend.rng import map_to_range
from jaxnb.runtime import fitting
from tests.support import (
    KEY,
    TOY_X,
    TOY_Y,
    assert_probabilities,
    fit_and_score,
    get_draw_counts,
    make_blobs,
    slow,
)

SIGNIFICANCE_LEVEL = 1e-4


@pytest.mark.parametrize("bootstrap", ["plain", "stratified"])
def test_draw_counts_are_binomial_and_independent(bootstrap):
    _, y = make_blobs(400)
    draws = get_draw_counts(KEY, y, jaxnb.pav_gnb(n_members=1000, bootstrap=bootstrap))
    assert (draws.sum(1) == 400).all()
    population_size = 400 if bootstrap == "plain" else np.bincount(y)[y]
    population_size = np.broadcast_to(population_size, 400)
    expected = 1000 * stats.binom.pmf(
        np.arange(5)[:, None], population_size, 1 / population_size
    ).sum(1)
    observed = np.bincount(np.minimum(draws, 5).astype(int).ravel())
    assert (
        stats.chisquare(observed, [*expected, draws.size - expected.sum()]).pvalue
        > SIGNIFICANCE_LEVEL
    )
    assert stats.chisquare(draws.sum(0)).pvalue > SIGNIFICANCE_LEVEL
    correlations = np.corrcoef(draws)[np.triu_indices(1000, 1)]
    assert correlations.std() == pytest.approx(400**-0.5, rel=0.03)
    assert np.abs(correlations).max() < 0.32  # The bound exceeds six standard deviations.


def test_plain_bootstrap_varies_class_sizes():
    _, y = make_blobs(400)
    fraction = np.mean(y == 0)
    sizes = get_draw_counts(KEY, y, jaxnb.rfb_nb(n_members=1000))[:, y == 0].sum(1)
    assert sizes.var() == pytest.approx(400 * fraction * (1 - fraction), rel=0.2)


def test_poisson_draw_counts_follow_poisson_distribution():
    _, y = make_blobs(400)
    draws = get_draw_counts(KEY, y, jaxnb.pav_gnb(n_members=1000, bootstrap="poisson"))
    observed = np.bincount(np.minimum(draws, 6).astype(int).ravel())
    expected = draws.size * np.append(stats.poisson.pmf(range(6), 1), stats.poisson.sf(5, 1))
    assert stats.chisquare(observed, expected).pvalue > SIGNIFICANCE_LEVEL


@slow
def test_empty_poisson_bag_gives_valid_posterior():
    cfg = jaxnb.pav_gnb(n_members=1000, bootstrap="poisson")
    assert not get_draw_counts(KEY, TOY_Y, cfg).any(1).all()
    assert_probabilities(fit_and_score(TOY_X, TOY_Y, cfg))


@pytest.mark.parametrize(("sizes", "draws_per_class"), [((300, 60, 40), 40), ((300, 98, 2), 30)])
def test_balanced_bootstrap_draws_equally_from_each_class(sizes, draws_per_class, rng):
    y = rng.permutation(np.repeat([0, 1, 2], sizes))
    cfg = jaxnb.pav_gnb(n_members=1000, bootstrap="balanced")
    draws = get_draw_counts(KEY, y, cfg)
    assert (draws @ np.eye(3)[y] == draws_per_class).all()
    assert stats.chisquare(draws[:, y == 0].sum(0)).pvalue > SIGNIFICANCE_LEVEL
    np.testing.assert_array_equal(get_draw_counts(KEY, 2 - y, cfg), draws)


@slow
def test_consecutive_seeds_give_distinct_bags():
    _, y = make_blobs()
    draws = np.concatenate(
        [get_draw_counts(jax.random.key(s), y, jaxnb.pav_gnb()) for s in range(20)]
    )
    assert len(np.unique(draws, axis=0)) == 2000


def test_column_subsets_are_uniformly_distributed():
    X, y = make_blobs(n_columns=6)
    columns = jaxnb.members(jaxnb.fit(KEY, X, y, jaxnb.rf_nb(n_members=5000))).columns
    subsets, counts = np.unique(columns, axis=0, return_counts=True)
    assert (subsets.sum(1) == 3).all()
    assert len(subsets) == 20
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize(
    ("fraction", "size"), [(0.29, 29), (np.float32(0.29), 29), (0.001, 1), ("sqrt", 10), (1, 100)]
)
def test_feature_fraction_determines_column_count(fraction, size):
    X, y = make_blobs(n_columns=100)
    params = jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(n_members=3, feature_fraction=fraction))
    assert (jaxnb.members(params).columns.sum(1) == size).all()


def test_map_to_range_returns_high_word_of_product(rng):
    edges = [1, 2, 65_535, 65_536, 2**31 - 1]
    pairs = [*itertools.product([0, *edges, 2**32 - 1], edges), *rng.integers(1, 2**31, (999, 2))]
    bits, limit = np.array(pairs, np.uint64).T
    actual = map_to_range(jnp.asarray(bits.astype(np.uint32)), jnp.asarray(limit.astype(np.int32)))
    np.testing.assert_array_equal(actual, bits * limit >> np.uint64(32))


@slow
@pytest.mark.parametrize("limit", ["MAX_BATCH_BYTES", "MIN_DRAWS_FOR_THREADS"])
def test_batched_and_threaded_fits_match_default_fit(limit, monkeypatch):
    X, y = make_blobs()
    cfg = jaxnb.pav_gnb(n_members=11)
    expected = fit_and_score(X, y, cfg)
    monkeypatch.setattr(fitting, limit, 700)
    with jaxnb.runtime.force("loops"):  # A padded fit uses neither batches nor threads.
        np.testing.assert_allclose(fit_and_score(X, y, cfg), expected, atol=1e-6)
