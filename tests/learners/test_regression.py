"""Numeric targets and offsets: the losses against scikit-learn, accuracy and invariances."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit, softmax
from sklearn.linear_model import GammaRegressor, PoissonRegressor, Ridge

import jaxnb
from jaxnb.backend.namespace import use_backend
from jaxnb.backend.one_hot import OneHotMatrix
from jaxnb.learners.additive import grid, numeric_bins, solver
from jaxnb.learners.additive.controls import Controls
from jaxnb.learners.additive.numeric_losses import NUMERIC_LOSSES
from jaxnb.learners.additive.terms import Coefficients, Design
from jaxnb.training.arguments import read_examples
from jaxnb.training.encoding import encode_examples
from tests.numeric_targets import LOSSES, fit_model, make_features, sample_target
from tests.support import KEY, slow

X, SIGNAL = make_features(3000)
TRAIN, TEST = slice(1000), slice(1000, None)


def compute_rmse(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2))


@pytest.mark.parametrize("loss", LOSSES)
def test_solver_matches_sklearn_with_fixed_prior_variances(loss, rng):
    n_rows, penalty = 200, 3.0
    table, weight = X[["a", "b", "kind"]][:n_rows], rng.uniform(0.5, 2, n_rows).astype(np.float32)
    y = sample_target(loss, SIGNAL[:n_rows]).astype(np.float32)
    with use_backend("numpy"):
        (data,), _ = encode_examples(read_examples(table, y, jaxnb.additive(loss=loss)), exact=True)
        shared = grid.fit_grid(data, Controls())
        bins = shared.assign_bins(data).T
        (basis, contrasts), interaction_bins = shared.bases, shared.interaction_bins[bins]
        pairs, columns = np.array([[0, 1]], np.int32), OneHotMatrix(bins, shared.bin_count)
        design = Design(
            shared.bases, columns, interaction_bins.astype(np.uint8), pairs, np.int32(1)
        )
        objective = NUMERIC_LOSSES[loss](y[:, None], weight[:, None])
        n_contrasts = contrasts.shape[2]
        shapes = (shared.bin_count, 1), (2, basis.shape[2], 1), (1, n_contrasts, n_contrasts, 1)
        zeros = Coefficients(*(np.zeros(shape, np.float32) for shape in shapes))
        precision = Coefficients(*(array + penalty for array in zeros))
        point = solver.Iterate(zeros, np.zeros(1, np.float32), np.zeros((n_rows, 1), np.float32))
        for _ in range(30):
            hessian = objective.compute_derivatives(point.logits)[1]
            sums = columns.sum_by_bin(hessian), design.sum_by_interaction(hessian, 2)
            posterior = solver.build_laplace_approximation(design, precision, *sums)
            is_free = np.ones(shared.bin_count, bool)
            point = solver.run_conjugate_gradients(objective, design, posterior, is_free, point)

    first, second = (contrasts[j][interaction_bins[j]] for j in range(2))
    features = np.c_[
        np.eye(shared.bin_count)[bins].sum(0),
        *(basis[j][bins[j] % numeric_bins.BINS_PER_COLUMN] for j in range(2)),
        np.einsum("ra,rb->rab", first, second).reshape(n_rows, -1),
    ]
    # scikit-learn's generalized linear models penalize the mean loss, and Ridge the total.
    options = {"alpha": penalty / weight.sum(), "solver": "newton-cholesky", "tol": 1e-10}
    oracle = {
        "squared_error": Ridge(penalty),
        "poisson": PoissonRegressor(**options),
        "gamma": GammaRegressor(**options),
    }[loss].fit(features, y.astype(float), weight.astype(float))
    expected = features @ oracle.coef_ + oracle.intercept_
    np.testing.assert_allclose(point.logits[:, 0], expected, atol=2e-3)


@pytest.mark.parametrize("loss", LOSSES)
def test_fit_recovers_the_mean_beside_an_offset(loss, rng):
    offset = rng.normal(3, 1, len(X)) if loss != "poisson" else rng.normal(0.5, 1, len(X))
    y = sample_target(loss, SIGNAL + offset)
    params = fit_model(X[TRAIN], y[TRAIN], loss, offset=offset[TRAIN])
    link = (lambda mean: mean) if loss == "squared_error" else np.log
    logits = link(jaxnb.predict(params, X[TEST], offset=offset[TEST]))
    assert compute_rmse(logits, (SIGNAL + offset)[TEST]) < 0.3 * SIGNAL.std()
    terms = link(jaxnb.predict(params, X[TEST], offset=0))
    np.testing.assert_allclose(logits - terms, offset[TEST], atol=1e-9)


@pytest.mark.parametrize("loss", LOSSES)
def test_training_residuals_have_weighted_mean_zero(loss, rng):
    y, weight = sample_target(loss, SIGNAL[TRAIN]), rng.uniform(0.2, 1, 1000)
    mean = jaxnb.predict(fit_model(X[TRAIN], y, loss, sample_weight=weight), X[TRAIN])
    residual = y / mean - 1 if loss == "gamma" else y - mean
    assert abs(np.average(residual, weights=weight)) < 1e-5


@pytest.mark.parametrize("n_classes", [2, 3])
def test_classifier_corrects_the_logits_of_another_model(n_classes, rng):
    offset = rng.normal(size=(len(X), n_classes)) + 4 * np.arange(n_classes)
    terms = np.outer(2 * SIGNAL - 4, np.arange(n_classes))
    expected = softmax(offset + terms, axis=1)
    y = (rng.random((len(X), 1)) > expected.cumsum(1)).sum(1)
    offset = offset[:, 1] - offset[:, 0] if n_classes == 2 else offset
    params = jaxnb.fit(KEY, X[TRAIN], y[TRAIN], jaxnb.additive(), offset=offset[TRAIN])
    query = {"params": params, "X": X[TEST], "offset": offset[TEST]}
    posterior = jaxnb.posterior(**query)
    assert np.abs(posterior - expected[TEST]).mean() < 0.07
    np.testing.assert_allclose(np.exp(jaxnb.log_posterior(**query)), posterior, atol=1e-6)
    np.testing.assert_allclose(jaxnb.member_posteriors(**query)[0], posterior, atol=1e-6)
    np.testing.assert_allclose(jaxnb.explain(**query).posterior, posterior, atol=1e-5)
    np.testing.assert_array_equal(jaxnb.predict(**query), posterior.argmax(1))


def test_exact_offset_leaves_only_the_intercept_to_fit(rng):
    offset = 3 * SIGNAL[TRAIN]
    y = rng.random(1000) < expit(offset)
    intercept = brentq(lambda bias: (y - expit(bias + offset)).sum(), -5, 5)
    params = jaxnb.fit(KEY, X[TRAIN], y, jaxnb.additive(), offset=offset)
    error = jaxnb.posterior(params, X[TEST], offset=0)[:, 1] - expit(intercept)
    assert np.abs(error).mean() < 0.02


def test_offset_follows_the_rows_of_a_count_table():
    table = pd.DataFrame({"kind": list("aabbcc")})
    offset, counts = np.repeat([-1.0, 0, 1], 2), [731, 269, 500, 500, 269, 731]
    params = jaxnb.fit(
        KEY, table, [0, 1] * 3, jaxnb.additive(), sample_weight=counts, offset=offset
    )
    np.testing.assert_allclose(jaxnb.posterior(params, table, offset=0), 0.5, atol=0.01)


@settings(max_examples=10)
@given(st.integers(-20, 20), st.sampled_from([-1.7, 3.0]), st.sampled_from([0, -30, 1e4, 1e10]))
def test_squared_error_is_equivariant_to_unit_and_origin(exponent, factor, relative_origin):
    table, y = X[:300], sample_target("squared_error", SIGNAL[:300])
    unit = factor * 10.0**exponent
    if abs(unit * relative_origin) > 1e29:
        unit /= 1e10
    expected = jaxnb.predict(fit_model(table, y), X[TEST])
    actual = jaxnb.predict(fit_model(table, unit * (y + relative_origin)), X[TEST])
    np.testing.assert_allclose(actual / unit - relative_origin, expected, atol=1e-3)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_log_link_is_equivariant_to_the_units_of_target_and_exposure(loss, rng):
    table, offset = X[:300], rng.normal(size=300)
    y = sample_target(loss, SIGNAL[:300] + offset)
    expected = jaxnb.predict(fit_model(table, y, loss, offset=offset), table, offset=offset)
    params = fit_model(table, 1e9 * y, loss, offset=offset + 40)
    actual = jaxnb.predict(params, table, offset=offset + 40)
    np.testing.assert_allclose(actual / 1e9, expected, rtol=1e-3)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("extreme_value", [60, 1e6, 1e300])
def test_one_extreme_target_does_not_flatten_the_model(loss, extreme_value):
    y = sample_target(loss, SIGNAL[TRAIN])
    expected = jaxnb.predict(fit_model(X[TRAIN], y, loss), X[TEST])
    y[7] = extreme_value
    actual = jaxnb.predict(fit_model(X[TRAIN], y, loss), X[TEST])
    assert compute_rmse(actual, expected) < 0.2 * expected.std()


def test_small_level_with_extreme_targets_is_fitted(rng):
    table = pd.DataFrame({"kind": ["large"] * 8 + ["small"] * 992, "a": X.a[TRAIN]})
    mean = np.where(table.kind == "large", 1e4, 10)
    params = fit_model(table, mean + rng.normal(size=1000))
    np.testing.assert_allclose(jaxnb.predict(params, table)[:8], 1e4, rtol=0.02)


def test_rare_events_keep_their_rate(rng):
    rate = np.where(X.kind == "u", 0.05, 0.005)
    y = rng.poisson(rate)
    mean = jaxnb.predict(fit_model(X, y, "poisson"), X)
    np.testing.assert_allclose(mean.sum(), y.sum(), rtol=1e-4)
    assert mean[X.kind == "u"].mean() > 4 * mean[X.kind != "u"].mean()


@pytest.mark.parametrize("seed", range(3))
def test_aggregated_counts_keep_their_effects(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"area": np.repeat(list("abcd"), 3), "age": np.tile(list("uvw"), 4)})
    rate = np.outer([0.05, 0.1, 0.12, 0.2], [1.5, 1, 0.7]).ravel()
    exposure = rng.lognormal(9, 1, 12)
    params = fit_model(table, rng.poisson(rate * exposure), "poisson", offset=np.log(exposure))
    np.testing.assert_allclose(jaxnb.predict(params, table, offset=0), rate, rtol=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_few_large_exposures_do_not_flatten_the_model(seed):
    rng = np.random.default_rng(seed)
    table, exposure = rng.normal(size=(300, 6)), rng.lognormal(0, 2.5, 300)
    log_rate = 1.5 + 0.5 * table[:, 0] - 0.3 * table[:, 1]
    y = rng.poisson(exposure * np.exp(log_rate))
    rate = jaxnb.predict(fit_model(table, y, "poisson", offset=np.log(exposure)), table, offset=0)
    assert compute_rmse(np.log(rate), log_rate) < log_rate.std() / 3


@pytest.mark.parametrize("seed", range(3))
def test_few_large_weights_do_not_turn_noise_into_an_effect(seed):
    rng = np.random.default_rng(seed)
    table, y, weight = rng.normal(size=(300, 6)), rng.normal(size=300), rng.lognormal(0, 2, 300)
    assert jaxnb.predict(fit_model(table, y, sample_weight=weight), table).std() < 0.1


@pytest.mark.parametrize("loss", LOSSES)
def test_noise_gives_a_nearly_constant_prediction(loss):
    y = sample_target(loss, np.zeros(300))
    assert jaxnb.predict(fit_model(X[:300], y, loss), X[TEST]).std() < 0.05 * y.std()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("n_rows", [1, 50])
def test_constant_target_is_predicted(loss, n_rows):
    params = fit_model(X[:n_rows], np.full(n_rows, 2.7), loss)
    np.testing.assert_allclose(jaxnb.predict(params, X[:100]), 2.7, rtol=1e-5)


def test_noise_free_target_is_interpolated(rng):
    table = rng.integers(6, size=(500, 3))
    y = table[:, 0] ** 2 - 3.0 * table[:, 1]
    assert compute_rmse(jaxnb.predict(fit_model(table, y), table), y) < 0.005 * y.std()


@pytest.mark.parametrize("loss", LOSSES)
def test_rows_of_weight_zero_are_ignored(loss, rng):
    table, offset, is_kept = X[:400], rng.normal(size=400), np.arange(400) % 4 > 0
    y = sample_target(loss, SIGNAL[:400] + offset)
    expected = fit_model(table[is_kept], y[is_kept], loss, offset=offset[is_kept])
    y[~is_kept], offset[~is_kept] = np.nan, -np.inf
    actual = fit_model(table, y, loss, sample_weight=is_kept, offset=offset)
    actual, expected = (jaxnb.predict(params, X[TEST], offset=0) for params in (actual, expected))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


def test_groups_prevent_fitting_the_noise_of_each_group(rng):
    groups = np.arange(1000) // 20
    table = rng.normal(size=(50, 5))[groups] + 0.2 * rng.normal(size=(1000, 5))
    y = rng.normal(size=50)[groups] + 0.2 * rng.normal(size=1000)
    grouped, independent = (
        jaxnb.predict(fit_model(table, y, groups=value), rng.normal(size=(500, 5))).std()
        for value in (groups, np.arange(1000))
    )
    assert grouped < independent / 2


def test_copied_rows_share_a_fold():
    rows = np.tile(np.arange(150), 2)
    y = sample_target("squared_error", SIGNAL[:150])[rows]
    cfg = jaxnb.additive(pairs=False, loss="squared_error")
    fold = jaxnb.cross_validate(KEY, X.iloc[rows], y, cfg, folds=3).fold
    np.testing.assert_array_equal(fold[:150], fold[150:])


@pytest.mark.parametrize("loss", LOSSES)
def test_monotone_constraint_holds(loss):
    y = sample_target(loss, SIGNAL[TRAIN])
    params = jaxnb.fit(KEY, X[TRAIN], y, jaxnb.additive(monotone={"c": +1}, loss=loss))
    mean = jaxnb.predict(params, X.iloc[[0] * 200].assign(c=np.linspace(-3, 3, 200)))
    assert (np.diff(mean) >= 0).all()
    assert mean[-1] > mean[0]


def test_members_average_their_logits():
    y = sample_target("poisson", SIGNAL[:300])
    params = jaxnb.fit(KEY, X[:300], y, jaxnb.additive(loss="poisson", n_members=3))
    members = [jaxnb.take(params, [index]) for index in range(3)]
    expected = np.exp(np.log([jaxnb.predict(member, X[:50]) for member in members]).mean(0))
    for model in (params, jaxnb.concatenate(members)):
        np.testing.assert_allclose(jaxnb.predict(model, X[:50]), expected, rtol=1e-5)
    other = replace(params, schema=replace(params.schema, has_offset=True))
    with pytest.raises(ValueError, match="differ in their targets"):
        jaxnb.concatenate([params, other])


@slow
@pytest.mark.parametrize("loss", [*LOSSES, "log_loss"])
def test_traced_fit_matches_numpy(loss, rng):
    matrix, offset = X[["a", "b", "c"]][:300].to_numpy(np.float32), rng.normal(size=300)
    is_binary = loss == "log_loss"
    y = sample_target("squared_error" if is_binary else loss, SIGNAL[:300] + offset)
    y = (y > 0).astype(np.int32) if is_binary else y
    cfg = jaxnb.additive(
        loss=loss, pairs=loss == "squared_error", n_classes=2 if is_binary else None
    )
    score = jaxnb.posterior if is_binary else jaxnb.predict

    def fit_and_score(matrix, y, offset):
        return score(jaxnb.fit(KEY, matrix, y, cfg, offset=offset), matrix, offset=offset)

    actual = jax.jit(fit_and_score)(*map(jnp.asarray, (matrix, y, offset)))
    np.testing.assert_allclose(actual, fit_and_score(matrix, y, offset), rtol=2e-3, atol=2e-3)


@slow
def test_compiled_fit_matches_numpy(rng):
    table, offset = X[:300], rng.normal(size=300)
    y = sample_target("poisson", SIGNAL[:300] + offset)
    expected = jaxnb.predict(fit_model(table, y, "poisson", offset=offset), table, offset=offset)
    with jaxnb.runtime.force("products"):
        actual = jaxnb.predict(fit_model(table, y, "poisson", offset=offset), table, offset=offset)
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


@slow
def test_gradient_with_respect_to_the_target_raises():
    matrix, cfg = X[["a"]][:30].to_numpy(), jaxnb.additive(pairs=False, loss="squared_error")
    with pytest.raises((TypeError, ValueError), match="fit is not differentiable"):
        jax.grad(lambda y: jaxnb.predict(jaxnb.fit(KEY, matrix, y, cfg), matrix).sum())(
            jnp.asarray(SIGNAL[:30])
        )
