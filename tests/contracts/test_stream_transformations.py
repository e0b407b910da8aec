"""Streams under `lax.scan`, `jit` and `grad`."""

import jax
import numpy as np
import pytest
from jax import lax

import jaxnb
from jaxnb import stream
from tests.core.cases import CFG, MIXED, N_MEMBERS, SINGLE_MEMBER, WEIGHT, X, Y
from tests.support import KEY, assert_close, fit_and_score, slow


@pytest.mark.parametrize("starts_eagerly", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
@slow
def test_stream_under_scan_matches_batch_fit(weighted, starts_eagerly):
    options = {"likelihood": {3: "nominal"}, "n_classes": 3, "n_levels": 6}
    cfg = jaxnb.pav_gnb(n_members=N_MEMBERS, bootstrap="poisson", **options)
    table = MIXED.copy()
    table[:15, 3] %= 2  # Some levels, one class and a missing value appear in later batches.
    table[40, 0], y = np.nan, np.r_[Y[:15] % 2, Y[15:]]
    weight = WEIGHT * np.repeat([1, 9, 0, 1, 0.1, 3], 15) if weighted else None
    batches = jax.tree.map(lambda a: a.reshape(6, 15, *a.shape[1:]), (table, y, weight))

    def update_with_first_batch(batches):
        return stream.update(stream.start(KEY, cfg), *jax.tree.map(lambda a: a[0], batches))

    def scan_remaining_batches(state, batches):
        remaining = jax.tree.map(lambda a: a[1:], batches)
        return lax.scan(
            lambda state, batch: (stream.update(state, *batch), None), state, remaining
        )[0]

    if starts_eagerly:
        state = scan_remaining_batches(update_with_first_batch(batches), batches)
    else:
        state = jax.jit(
            lambda batches: scan_remaining_batches(update_with_first_batch(batches), batches)
        )(batches)
    assert state.n_batches == 6
    expected = fit_and_score(table, y, cfg, sample_weight=weight)
    assert_close(jaxnb.posterior(stream.finish(state), table), expected, 5e-5)


def test_traced_stream_requires_n_classes():
    with pytest.raises(ValueError, match="Pass n_classes"):
        jax.jit(lambda X, y: stream.update(stream.start(KEY, SINGLE_MEMBER), X, y))(X, Y)


def test_gradient_through_stream_update_raises():
    state = stream.update(stream.start(KEY, CFG), X, Y)
    with pytest.raises(TypeError, match="stream has no gradient"):
        jax.grad(lambda X: stream.update(state, X, Y).tally.class_weight.sum())(X.astype("f"))
