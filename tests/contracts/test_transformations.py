"""jaxnb functions compose with the caller's jit, vmap and grad."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnb
from tests import oracle
from tests.support import (
    KEY,
    TOY_POSTERIOR,
    TOY_QUERY,
    TOY_X,
    TOY_Y,
    fit_and_score,
    get_draw_counts,
    make_blobs,
    mark_slow_after,
    slow,
)

X, Y = make_blobs()
CFG = jaxnb.pav_gnb(n_members=5, n_classes=3)


def run_pipeline(key, X, y, weight, cfg=CFG):
    return jaxnb.posterior(jaxnb.fit(key, X, y, cfg, sample_weight=weight), X)


@pytest.mark.parametrize(
    "traced", mark_slow_after([("X", "y", "weight"), (), ("key",), ("X",), ("y",), ("weight",)], 2)
)
def test_jit_over_any_argument_matches_eager(traced):
    arguments = {"key": KEY, "X": X, "y": Y, "weight": np.arange(90.0) % 4}
    jitted = jax.jit(lambda traced_arguments: run_pipeline(**arguments | traced_arguments))
    actual = jitted({name: arguments[name] for name in traced})
    np.testing.assert_allclose(actual, run_pipeline(**arguments), atol=1e-5)


@pytest.mark.parametrize("score", [jaxnb.predict, jaxnb.log_posterior, jaxnb.member_posteriors])
@slow
def test_params_pass_through_jit_boundary(score):
    cfg = jaxnb.rfb_nb(n_members=5, n_classes=3)
    params = jax.jit(jaxnb.fit, static_argnames="cfg")(KEY, X, Y, cfg)
    expected = score(jaxnb.fit(KEY, X, Y, cfg), X)
    np.testing.assert_allclose(score(params, X), expected, atol=1e-5)
    np.testing.assert_allclose(jax.jit(score)(params, X), expected, atol=1e-5)


@slow
def test_vmap_over_keys_and_params_preserves_large_offset():
    keys, shifted = jax.random.split(KEY, 3), X + 1.7e9
    stack = jax.vmap(lambda key: jaxnb.fit(key, shifted, Y, CFG))(keys)
    actual = jax.vmap(lambda params: jaxnb.posterior(params, shifted))(stack)
    np.testing.assert_allclose(actual, [run_pipeline(key, X, Y, None) for key in keys], atol=1e-5)
    assert "stacked" in repr(stack)
    with pytest.raises(ValueError, match="stack of models"):
        jaxnb.posterior(stack, X)


@slow
def test_vmap_over_datasets_matches_separate_fits():
    Xs, ys = map(np.stack, zip(*(make_blobs(seed=seed) for seed in range(3)), strict=True))
    actual = jax.vmap(run_pipeline, (None, 0, 0, None))(KEY, Xs, ys, None)
    expected = [run_pipeline(KEY, X, y, None) for X, y in zip(Xs, ys, strict=True)]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@slow
@pytest.mark.parametrize("scale", [1e-25, 1e20])
def test_traced_input_is_invariant_to_extreme_scale(scale):
    def compute_posterior(X, query):
        return jaxnb.posterior(jaxnb.fit(KEY, X, TOY_Y, jaxnb.naive_bayes()), query)

    actual = jax.jit(compute_posterior)(TOY_X * scale, TOY_QUERY * scale)
    assert float(actual[0, 1]) == pytest.approx(TOY_POSTERIOR, abs=1e-5)


@pytest.mark.parametrize("pooling", ["mean", "log"])
@slow
def test_gradients_match_oracle_finite_differences(pooling, rng):
    cfg = jaxnb.pav_gnb(n_members=5, pooling=pooling)
    draws, columns = get_draw_counts(KEY, Y, cfg), jaxnb.members(jaxnb.fit(KEY, X, Y, cfg)).columns
    point = (X, rng.uniform(0.5, 2, 90), X[:10] + 0.1)

    def compute_loss(X, weight, query):
        params = jaxnb.fit(KEY, X, Y, cfg, sample_weight=weight)
        return jaxnb.log_posterior(params, query)[:, 0].sum()

    def compute_oracle_loss(X, weight, query):
        scores = oracle.compute_member_scores(X, Y, draws, columns, query, 1, weight)
        return np.log(oracle.pool(scores, pooling)[:, 0]).sum()

    for index, gradient in enumerate(jax.jit(jax.grad(compute_loss, (0, 1, 2)))(*point)):
        direction = rng.normal(size=gradient.shape)
        forward, backward = (
            compute_oracle_loss(
                *(a + step * direction if i == index else a for i, a in enumerate(point))
            )
            for step in (1e-5, -1e-5)
        )
        directional_derivative = (np.asarray(gradient) * direction).sum()
        assert directional_derivative == pytest.approx((forward - backward) / 2e-5, rel=1e-3)


@slow
@pytest.mark.parametrize("pooling", ["mean", "log"])
def test_gradients_are_finite_on_degenerate_data(pooling):
    degenerate = np.c_[X, np.ones(90), Y == 0, np.where(Y == 1, np.nan, X[:, 0])]
    cfg = jaxnb.rfb_nb(n_members=8, pooling=pooling)
    y = np.r_[3, Y[1:]]  # Class 3 has one row, so some bags omit the class.
    gradient = jax.grad(lambda X: (run_pipeline(KEY, X, y, None, cfg) ** 2).sum())(degenerate)
    chex.assert_tree_all_finite(gradient)
    assert np.asarray(gradient).any()


def test_gradient_with_respect_to_params_is_finite_and_nonzero():
    gradient = jax.grad(lambda p: jaxnb.posterior(p, X)[0, 0])(jaxnb.fit(KEY, X, Y, CFG))
    chex.assert_tree_all_finite(gradient)
    assert np.asarray(gradient.model.ensembles[0].members.prior).any()


def test_fit_accepts_jax_arrays_and_legacy_prng_keys():
    actual = fit_and_score(jnp.asarray(X), jnp.asarray(Y), CFG, key=jax.random.PRNGKey(0))
    np.testing.assert_allclose(actual, fit_and_score(X, Y, CFG), atol=1e-5)


@slow
@pytest.mark.optimized
def test_large_traced_table_handles_missing_values_and_zero_variance():
    complete, y = make_blobs(3000, 90)
    complete /= 1 + y[:, None] / 20
    incomplete = np.where(
        np.arange(complete.size).reshape(complete.shape) % 1001 == 1000, np.nan, complete
    )
    with_indicator = np.c_[complete[:, 1:], y == 0]  # A zero variance needs a pass over all rows.
    jitted = jax.jit(run_pipeline)
    expected = [
        run_pipeline(KEY, table, y, None) for table in (complete, incomplete, with_indicator)
    ]
    for table, posterior in zip((complete, incomplete, with_indicator), expected, strict=True):
        np.testing.assert_allclose(jitted(KEY, table, y, None), posterior, atol=2e-5)
    stacked = jax.vmap(jitted, (None, 0, None, None))(
        KEY, np.stack([complete, incomplete]), y, None
    )
    np.testing.assert_allclose(stacked, expected[:2], atol=2e-5)


def test_gradients_of_large_jitted_query_match_oracle(rng):
    params, query = jaxnb.fit(KEY, X, Y, CFG), make_blobs(300, seed=1)[0]
    draws, columns = get_draw_counts(KEY, Y, CFG), jaxnb.members(params).columns
    direction = rng.normal(size=query.shape)
    forward, backward = (
        oracle.pool(
            oracle.compute_member_scores(X, Y, draws, columns, query + h * direction, 1), "mean"
        )
        for h in (1e-5, -1e-5)
    )
    directional_derivative = (forward - backward)[:, 0] / 2e-5
    score = jax.jit(lambda query: jaxnb.posterior(params, query)[:, 0])
    gradient = jax.grad(lambda query: score(query).sum())(query)
    np.testing.assert_allclose(
        (np.asarray(gradient) * direction).sum(1), directional_derivative, atol=1e-4
    )
    np.testing.assert_allclose(
        jax.jvp(score, (query,), (direction,))[1], directional_derivative, atol=1e-4
    )


@slow
@pytest.mark.optimized
def test_jitted_function_can_close_over_params_or_data():
    """Captured arrays become constants, which XLA moves into loop bodies."""
    X, y = make_blobs(600, 5)
    params = jaxnb.fit(KEY, X, y)
    actual = jax.jit(lambda X: jaxnb.posterior(params, X))(X)
    np.testing.assert_allclose(actual, jaxnb.posterior(params, X), atol=1e-5)
    for cfg in (jaxnb.pav_gnb(), jaxnb.decision_tree()):
        actual = jax.jit(lambda key, cfg=cfg: run_pipeline(key, X, y, None, cfg))(KEY)
        np.testing.assert_allclose(actual, run_pipeline(KEY, X, y, None, cfg), atol=1e-5)
    jitted_closure = jax.jit(lambda query: jaxnb.posterior(jaxnb.fit(KEY, X, y, cfg), query))
    np.testing.assert_allclose(jitted_closure(X), actual, atol=1e-5)
