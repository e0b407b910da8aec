"""Invariance to scale, offset, label names, zero-weight rows, batch size and ensemble size."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxnb
from tests.contracts.cases import (
    CASES,
    N_MEMBERS,
    N_ROWS,
    PATHS,
    SINGLE_MEMBER_CASES,
    Y,
    fit_case,
    fit_on_path,
    get_fit_path,
    parametrize_cases,
    score_case,
)
from tests.support import (
    BAYES_PRESETS,
    KEY,
    assert_close,
    fit_and_score,
    get_draw_counts,
    make_blobs,
    slow,
)

NUMERIC_CASES = [name for name, case in CASES.items() if {"gaussian", "kde"} & set(case.kinds)]
ENSEMBLE_CASES = [name for name in CASES if name not in SINGLE_MEMBER_CASES]
# A new shape compiles new executables, so only these cases use new shapes on the "plain" path.
# test_paths.py and test_oracle.py compare that path with the others for every case.
PLAIN_PATH_CASES = ("complete", "mixed", "forest")


def get_batch_test_paths(name):
    """The paths on which a case is scored with new batch sizes."""
    return PATHS if name in PLAIN_PATH_CASES else PATHS[1:]


def get_fit_test_paths(name):
    """The paths on which a case is fitted with new shapes: one for each distinct fit."""
    return [p for p in get_batch_test_paths(name) if get_fit_path(p) == p]


@pytest.mark.optimized
@parametrize_cases(NUMERIC_CASES, quick=[])
def test_posterior_is_invariant_to_scale_and_offset(name, path):
    case = CASES[name]
    for scale, offset in [(1e-7, 0), (1e20, 0), (1, 1.7e9)]:
        is_numeric = np.isin(case.kinds, ["gaussian", "kde"])
        table = np.where(is_numeric, case.table * scale + offset, case.table)
        params = fit_on_path(path, table[:N_ROWS], Y, case.cfg, sample_weight=case.weight * scale)
        actual = jaxnb.posterior(params, table[N_ROWS:])
        assert_close(actual, score_case(name, path), case.tolerance)


@pytest.mark.optimized
@parametrize_cases(CASES, quick=[])
def test_posterior_is_invariant_to_label_names(name, path):
    case, names = CASES[name], np.array(["c", "a", "b"])
    params = fit_on_path(path, case.X, names[Y], case.cfg, sample_weight=case.weight)
    actual = jaxnb.posterior(params, case.query)[:, [2, 0, 1]]
    assert_close(actual, score_case(name, path), case.tolerance)


@pytest.mark.optimized
@parametrize_cases(CASES, quick=["complete"], paths=get_fit_test_paths)
def test_zero_weight_rows_are_ignored(name, path):
    """The zero-weight rows contain outliers and a new level, and change the padded row count."""
    case, is_retained = CASES[name], np.arange(N_ROWS * 5 // 3) % 5 >= 2
    X = np.full((len(is_retained), len(case.kinds)), 1e9)
    y, weight = np.zeros(len(X), int), np.zeros(len(X))
    X[is_retained], y[is_retained], weight[is_retained] = case.X, Y, case.weight / 4
    actual = jaxnb.posterior(fit_on_path(path, X, y, case.cfg, sample_weight=weight), case.query)
    assert_close(actual, score_case(name, path), case.tolerance)


@pytest.mark.optimized
@parametrize_cases(CASES, quick=["complete", "forest-loops"], paths=get_batch_test_paths)
def test_posterior_is_invariant_to_batch_size(name, path):
    case, params, expected = CASES[name], fit_case(name, path), score_case(name, path)
    tolerance = min(case.tolerance, 1e-4)
    assert_close(jaxnb.posterior(params, case.query[7:8]), expected[7:8], tolerance)
    large_batch = jaxnb.posterior(params, np.tile(case.query, (5, 1)))
    assert_close(large_batch, np.tile(expected, (5, 1)), tolerance)
    assert jaxnb.posterior(params, case.query[:0]).shape == (0, 3)


@pytest.mark.optimized
@parametrize_cases(ENSEMBLE_CASES, quick=["complete"], paths=get_fit_test_paths)
def test_small_ensemble_is_prefix_of_large_ensemble(name, path):
    case = CASES[name]
    cfg = replace(case.cfg, families=(replace(*case.cfg.families, n_members=2),))
    small = fit_on_path(path, case.X, Y, cfg, sample_weight=case.weight)
    large = jaxnb.member_posteriors(fit_case(name, path), case.query)
    if name == "mixture":  # Its components are shared, so they depend on the bags of all members.
        scales = [fit.model.ensembles[0].members.scale for fit in (small, fit_case(name, path))]
        assert_close(scales[0], scales[1][:2], case.tolerance)
    else:
        assert_close(jaxnb.member_posteriors(small, case.query), large[:2], case.tolerance)
    assert len(np.unique(large, axis=0)) == N_MEMBERS


# Property-based tests of naive Bayes on the default path, over wider ranges of inputs

seeds = st.integers(0, 2**31 - 1)
configs = st.sampled_from(
    [
        jaxnb.pav_gnb(),
        jaxnb.naive_bayes(),
        jaxnb.rfb_nb(pooling="log"),
        jaxnb.pav_gnb(bootstrap="balanced"),
    ]
)


def make_column_strategy(values):
    return st.lists(values, min_size=4, max_size=4).map(np.array)


def make_zero_variance_data(seed):
    X, y = make_blobs(seed=seed)
    X[:, 0] = (X[:, 0] > 0) & (y > 0)
    return X, y


@given(
    seeds,
    configs,
    make_column_strategy(st.floats(-100, 100)),
    make_column_strategy(st.sampled_from([-1, 1])),
)
@slow
def test_naive_bayes_is_invariant_to_any_column_scale(seed, cfg, exponent, sign):
    X, y = make_zero_variance_data(seed)
    rescaled = fit_and_score(X * sign * 10.0**exponent, y, cfg)
    np.testing.assert_allclose(rescaled, fit_and_score(X, y, cfg), atol=2e-5)


@given(seeds, configs, make_column_strategy(st.floats(-1e9, 1e9)))
def test_naive_bayes_is_invariant_to_any_column_offset(seed, cfg, offset):
    X, y = make_zero_variance_data(seed)
    shifted = fit_and_score(X + offset, y, cfg)
    np.testing.assert_allclose(shifted, fit_and_score(X, y, cfg), atol=2e-5)


@given(
    seeds,
    configs,
    st.lists(st.integers(-(2**62), 2**62), min_size=3, max_size=3, unique=True)
    | st.lists(st.text("abcé中", min_size=1), min_size=3, max_size=3, unique=True),
)
def test_naive_bayes_is_invariant_to_any_label_names(seed, cfg, names):
    X, y = make_blobs(seed=seed)
    params = jaxnb.fit(KEY, X, [names[k] for k in y], cfg)
    assert params.classes.tolist() == sorted(names)
    renamed = np.asarray(jaxnb.posterior(params, X))[:, [sorted(names).index(n) for n in names]]
    np.testing.assert_allclose(renamed, fit_and_score(X, y, cfg), atol=2e-6)


@slow
@given(seeds, configs, st.integers(0, 2500), st.integers(0, 2500))
def test_naive_bayes_is_invariant_to_any_batch_size(seed, cfg, start, length):
    X, y = make_blobs(5000, seed=seed)
    params = jaxnb.fit(KEY, X[:90], y[:90], cfg)
    expected = np.asarray(jaxnb.posterior(params, X))
    batch_posterior = jaxnb.posterior(params, X[start : start + length])
    np.testing.assert_allclose(batch_posterior, expected[start : start + length], atol=5e-6)


@given(seeds, configs, st.floats(-200, 200))
def test_naive_bayes_is_invariant_to_any_weight_scale(seed, cfg, exponent):
    X, y = make_blobs(seed=seed)
    weight = np.random.default_rng(seed).exponential(size=len(y))
    scaled = fit_and_score(X, y, cfg, sample_weight=weight * 10.0**exponent)
    np.testing.assert_allclose(scaled, fit_and_score(X, y, cfg, sample_weight=weight), atol=1e-5)


@slow
@given(seeds, configs)
def test_naive_bayes_ignores_any_zero_weight_rows(seed, cfg):
    X, y = make_blobs(300, seed=seed)
    is_retained = np.random.default_rng(seed).permutation(300) < 90
    masked = fit_and_score(
        np.where(is_retained[:, None], X, 1e12), y, cfg, X, sample_weight=is_retained
    )
    np.testing.assert_allclose(
        masked, fit_and_score(X[is_retained], y[is_retained], cfg, X), atol=1e-5
    )


@slow
@given(seeds, st.sampled_from([jaxnb.pav_gnb, jaxnb.rfb_nb, jaxnb.rf_nb]))
def test_naive_bayes_ensemble_is_prefix_of_larger_ensemble_for_any_key(seed, preset):
    X, y = make_blobs()
    small, large = (
        jaxnb.member_posteriors(jaxnb.fit(jax.random.key(seed), X, y, preset(n_members=n)), X)
        for n in (7, 100)
    )
    np.testing.assert_allclose(small, large[:7], atol=1e-5)


@given(seeds)
def test_stratified_bootstrap_preserves_class_sizes(seed):
    _, y = make_blobs(seed=seed)
    draws = get_draw_counts(jax.random.key(seed), y, jaxnb.pav_gnb())
    assert (draws @ np.eye(3)[y] == np.bincount(y)).all()


@pytest.mark.parametrize("preset", BAYES_PRESETS)
def test_naive_bayes_presets_are_invariant_to_label_order(preset):
    X, y = make_blobs()
    before = fit_and_score(X, y - 1, preset())
    after = fit_and_score(X, np.array([2, 0, 1])[y], preset())
    np.testing.assert_allclose(after[:, [2, 0, 1]], before, atol=1e-6)
