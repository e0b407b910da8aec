"""`Bags.columns` weights the log densities of naive Bayes. Other learners reject weights."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from scipy.special import log_softmax, softmax

import jaxnb
from jaxnb.inspection.densities import compute_class_densities
from tests.exported import score_onnx
from tests.support import KEY, make_blobs, mark_slow_after, slow

LIKELIHOODS = ["gaussian", "multinomial", "complement", "bernoulli", "poisson", "nominal"]
WEIGHTS = np.array([[0.3, 1, 0, 2.5], [1, 0.6, 0.1, 0]])
ROW_COUNT = 60
Y = np.arange(ROW_COUNT) % 3
X = np.random.default_rng(0).poisson(1 + 0.3 * np.outer(Y, [1, 2, -1, 0.5])).astype(float)


def compute_log_densities(likelihood, mask):
    """Return float64 log densities [rows, classes, columns] of a member fitted on all rows."""
    class_rows = [X[k == Y] for k in range(3)]
    sums, x = np.array([rows.sum(0) for rows in class_rows]), X[:, None]
    match likelihood:
        case "gaussian":
            return stats.norm.logpdf(x, sums / 20, [rows.std(0) for rows in class_rows])
        case "poisson":
            return stats.poisson.logpmf(x, (sums + 1) / 21)
        case "bernoulli" | "nominal":
            codes = X if likelihood == "nominal" else np.sign(X)
            level_counts = np.array([len(set(column)) for column in codes.T])
            matches = np.stack([(codes[:, None] == codes[k == Y]).sum(1) for k in range(3)], 1)
            return np.log((matches + 1) / (20 + level_counts))
    counts = 1 + (sums if likelihood == "multinomial" else sums.sum(0) - sums)
    sign = 1 if likelihood == "multinomial" else -1
    return sign * x * mask * np.log(counts / (counts @ mask)[:, None])


def compute_log_joint(likelihood, weights):
    pairs = zip(weights, WEIGHTS > 0, strict=True)
    return np.array([compute_log_densities(likelihood, m) @ w - np.log(3) for w, m in pairs])


def compute_posterior(likelihood):
    return softmax(compute_log_joint(likelihood, WEIGHTS), axis=2).mean(0)


def fit_weighted(likelihood, weights=WEIGHTS, table=X):
    cfg = jaxnb.naive_bayes(likelihood=likelihood)
    return jaxnb.fit(KEY, table, Y, cfg, bags=jaxnb.Bags(columns=weights))


def replace_weights(params, weights):
    (ensemble,) = params.model.ensembles
    edited = replace(ensemble, members=ensemble.members._replace(columns=weights))
    return replace(params, model=params.model._replace(ensembles=(edited,)))


@pytest.mark.parametrize("likelihood", mark_slow_after(LIKELIHOODS))
@pytest.mark.parametrize("path", mark_slow_after([None, "loops", "products", "plain"], 2))
def test_weighted_posterior_matches_oracle(likelihood, path):
    with jaxnb.runtime.force(path):
        actual = jaxnb.posterior(fit_weighted(likelihood), X)
    np.testing.assert_allclose(actual, compute_posterior(likelihood), atol=1e-5)


@slow
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_weights_apply_to_log_joint_members_and_files(likelihood, tmp_path):
    params, expected = fit_weighted(likelihood), compute_posterior(likelihood)
    joint = compute_log_joint(likelihood, WEIGHTS)
    np.testing.assert_allclose(jaxnb.log_joint(params, X), joint, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(jaxnb.members(params).columns, WEIGHTS, rtol=1e-6)
    jaxnb.save(tmp_path / "model", params)
    loaded = jaxnb.load(tmp_path / "model")
    np.testing.assert_allclose(jaxnb.posterior(loaded, X), expected, atol=1e-5)
    jaxnb.onnx.export(path := tmp_path / "model.onnx", params)
    np.testing.assert_allclose(score_onnx(path, pd.DataFrame(X)), expected, atol=1e-5)


@slow
@pytest.mark.parametrize("likelihood", ["multinomial", "complement", "bernoulli", "poisson"])
def test_weights_apply_to_sparse_input(likelihood):
    table = sparse.csr_array(X)
    actual = jaxnb.posterior(fit_weighted(likelihood, table=table), table)
    np.testing.assert_allclose(actual, compute_posterior(likelihood), atol=1e-5)


@slow
def test_kernel_density_log_joint_is_linear_in_the_weights():
    single_columns = jaxnb.log_joint(fit_weighted("kde", np.eye(4)), X) + np.log(3)
    expected = np.einsum("mc,crk->mrk", WEIGHTS, single_columns) - np.log(3)
    params = fit_weighted("kde")
    np.testing.assert_allclose(jaxnb.log_joint(params, X), expected, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(jaxnb.posterior(params, X), softmax(expected, 2).mean(0), atol=1e-5)


@slow
def test_weight_of_two_equals_a_duplicate_column_in_explain_and_importance():
    weighted = fit_weighted("gaussian", np.array([[2.0, 1, 1, 0]]))
    table = X[:, [0, 1, 2, 0]]
    expected = jaxnb.explain(fit_weighted("gaussian", np.ones((1, 4)), table), table).contributions
    actual = jaxnb.explain(weighted, X).contributions
    np.testing.assert_allclose(actual[:, 0], expected[:, 0] + expected[:, 3], atol=1e-5)
    padded = jaxnb.importance(KEY, weighted, X, Y, n_swaps=200)
    with jaxnb.runtime.force("products"):
        closed_form = jaxnb.importance(KEY, weighted, X, Y, n_swaps=200)
    np.testing.assert_allclose(closed_form, padded, atol=1e-5)


@slow
@pytest.mark.parametrize("likelihood", ["multinomial", "nominal"])
def test_plotted_densities_ignore_the_weights(likelihood):
    actual, expected = (
        compute_class_densities(fit_weighted(likelihood, w), 0).density
        for w in (WEIGHTS, WEIGHTS > 0)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@slow
@pytest.mark.parametrize("likelihood", ["gaussian", "multinomial", "poisson"])
@pytest.mark.parametrize("source", ["bags", "params"])
def test_gradient_matches_finite_differences_including_at_zero(likelihood, source):
    params = fit_weighted(likelihood)

    def compute_loss(weights):
        is_fit = source == "bags"
        model = fit_weighted(likelihood, weights) if is_fit else replace_weights(params, weights)
        return jax.numpy.log(jaxnb.member_posteriors(model, X)[:, np.arange(ROW_COUNT), Y]).mean()

    def compute_expected_loss(weights):
        log_posterior = log_softmax(compute_log_joint(likelihood, weights), axis=2)
        return log_posterior[:, np.arange(ROW_COUNT), Y].mean()

    expected = [
        (compute_expected_loss(WEIGHTS + step) - compute_expected_loss(WEIGHTS - step)) / 2e-6
        for step in 1e-6 * np.eye(8).reshape(8, 2, 4)
    ]
    np.testing.assert_allclose(
        jax.jit(jax.grad(compute_loss))(WEIGHTS).ravel(), expected, atol=1e-5
    )


def test_float_mask_equals_boolean_mask():
    models = [fit_weighted("gaussian", mask) for mask in (WEIGHTS > 0, 1.0 * (WEIGHTS > 0))]
    np.testing.assert_array_equal(*(jaxnb.posterior(params, X) for params in models))
    assert jaxnb.members(models[1]).columns.dtype == bool


@pytest.mark.parametrize("weight", [-0.5, np.nan, np.inf])
def test_invalid_weight_is_rejected(weight):
    with pytest.raises(ValueError, match=r"bags\.columns\[0, 1\] is"):
        fit_weighted("gaussian", np.array([[1, weight, 1, 1]]))


@pytest.mark.parametrize("preset", [jaxnb.random_forest, jaxnb.bnbdt, jaxnb.additive])
def test_other_learners_reject_weights(preset):
    with pytest.raises(ValueError, match=r"bags\.columns\[0, 0\] is 0\.3, but only NaiveBayes"):
        jaxnb.fit(KEY, X, Y, preset(), bags=jaxnb.Bags(columns=WEIGHTS))


@slow
@pytest.mark.parametrize(
    ("cfg", "invalid_weights"),
    [(jaxnb.naive_bayes(), [-0.5, np.nan, np.inf]), (jaxnb.decision_tree(max_depth=2), [0.3])],
)
def test_invalid_traced_weight_gives_nan(cfg, invalid_weights):
    table, y = make_blobs()

    def compute(weights):
        return jaxnb.posterior(jaxnb.fit(KEY, table, y, cfg, bags=jaxnb.Bags(None, weights)), table)

    mask, compiled = np.array([[1.0, 0, 1, 1]]), jax.jit(compute)
    np.testing.assert_allclose(compiled(mask), compute(mask), atol=1e-5)
    for weight in invalid_weights:
        assert np.isnan(compiled(np.array([[1, weight, 1, 1]]))).all()
