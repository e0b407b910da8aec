"""The weighted, rotated and mixture learners, and their blend."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss

import jaxnb
from jaxnb.learners import Mixture, Rotated, Weighted
from jaxnb.learners.blend import clustering
from jaxnb.learners.blend.embedding import fit_embedding
from jaxnb.sklearn import BlendClassifier
from jaxnb.training.arguments import read_examples
from jaxnb.training.encoding import encode_examples
from tests.support import (
    KEY,
    assert_probabilities,
    fit_and_score,
    make_blobs,
    make_single_member_config,
    slow,
)

BLEND = jaxnb.blend()


def make_mixed_table(seed=0):
    X, y = make_blobs(120, 3, seed=seed)
    rng = np.random.default_rng(seed)
    kind = np.array(list("abcd"))[y + rng.integers(2, size=120)]
    return pd.DataFrame(X).assign(kind=kind).mask(rng.random((120, 4)) < 0.1), y


TABLE, Y = make_mixed_table()


@pytest.fixture(scope="module")
def params():
    return jaxnb.fit(KEY, TABLE, Y, BLEND)


def compute_parity_labels(X):
    return (X[:, :3] > 0).sum(1) % 2


def compute_checkerboard_labels(X):
    return (4 * stats.norm.cdf(X[:, :2])).astype(int).sum(1) % 2


@slow
@pytest.mark.optimized
def test_learned_metric_detects_interactions_among_noise_columns(rng):
    X = rng.normal(size=(4000, 8))
    for y in (compute_parity_labels(X), compute_checkerboard_labels(X)):
        forest = RandomForestClassifier(30, random_state=0).fit(X[:2000], y[:2000])
        actual = fit_and_score(X[:2000], y[:2000], BLEND, X[2000:]).argmax(1)
        assert np.mean(actual == y[2000:]) > max(forest.score(X[2000:], y[2000:]) - 0.03, 0.8)


@slow
def test_noise_features_do_not_leak_labels(rng):
    X, y = rng.normal(size=(1100, 300)), np.arange(1100) % 2
    assert log_loss(y[100:], fit_and_score(X[:100], y[:100], BLEND, X[100:])) < 0.72
    out_of_bag = np.asarray(jaxnb.oob_posterior(KEY, X[:100], y[:100], BLEND))
    assert np.mean(out_of_bag.argmax(1) == y[:100]) == pytest.approx(0.5, abs=0.15)


@slow
def test_every_family_detects_sparse_signal_in_wide_table(rng):
    X, y = rng.normal(size=(1100, 300)), np.arange(1100) % 2
    X[:, -3:] += 2 * y[:, None]  # The Bayes accuracy is 0.958.
    members = jaxnb.member_posteriors(jaxnb.fit(KEY, X[:100], y[:100], BLEND), X[100:])
    for family in np.split(np.asarray(members), 3):
        assert np.mean(family.mean(0).argmax(1) == y[100:]) > 0.8


@slow
def test_weighted_learner_corrects_duplicated_columns(rng):
    y = rng.integers(2, size=3000)
    x = rng.normal(size=(3000, 2)) + y[:, None]
    X = x[:, [0, 0, 0, 0, 0, 0, 0, 1]]
    true_probability = stats.logistic.cdf(x.sum(1) - 1)
    weighted, naive = (
        np.abs(fit_and_score(X, y, cfg)[:, 1] - true_probability).mean()
        for cfg in (make_single_member_config(Weighted()), jaxnb.naive_bayes())
    )
    assert weighted < naive / 4


@slow
def test_hinge_features_fit_nonlinear_boundary(rng):
    X = rng.normal(size=(1120, 4))
    y = ((X[:, :2] ** 2).sum(1) > 1.39).astype(int)  # Linear accuracy is at most 0.6.
    posterior = fit_and_score(X[:120], y[:120], make_single_member_config(Rotated()), X[120:])
    assert np.mean(posterior.argmax(1) == y[120:]) > 0.75


@slow
@pytest.mark.optimized
def test_large_bag_is_clustered_into_nearest_components(rng):
    X = rng.normal(size=(6000, 2))
    y = (rng.random(6000) < np.where(X[:, 0] * X[:, 1] > 0, 0.9, 0.1)).astype(int)
    params = jaxnb.fit(KEY, X, y, make_single_member_config(Mixture()))
    counts = np.asarray(params.model.ensembles[0].members.counts[0]).T
    assert 1000 < len(counts) <= clustering.DEFAULT_CLUSTERS
    assert counts.sum(1)[counts.any(1)].min() == 3
    np.testing.assert_allclose(counts.sum(0), np.bincount(y))
    assert np.mean(jaxnb.predict(params, X) == (X[:, 0] * X[:, 1] > 0)) > 0.97


@slow
@pytest.mark.optimized
def test_component_count_ignores_zero_weight_rows(rng):
    X, y = rng.normal(size=(44_000, 2)), np.arange(44_000) % 2
    weight = 1.0 * (np.arange(44_000) < 40_000)
    params = jaxnb.fit(KEY, X, y, make_single_member_config(Mixture()), sample_weight=weight)
    counts = np.asarray(params.model.ensembles[0].members.counts[0])
    assert counts.sum() == 40_000
    assert 0.9 * 40_000 / 16 < counts.any(0).sum() <= 40_000 // 16


def test_posterior_is_invariant_to_scale_labels_and_zero_weight_rows(params):
    expected = np.asarray(jaxnb.posterior(params, TABLE))
    rescaled = TABLE.copy()
    rescaled[0], rescaled[1] = rescaled[0] * 1e20, rescaled[1] + 1.7e9
    longer = pd.concat([rescaled[:8].assign(kind="unseen"), rescaled])
    weight = 7.0 * (np.arange(128) >= 8)
    actual = fit_and_score(longer, 2 - np.r_[Y[:8], Y], BLEND, rescaled, sample_weight=weight)
    np.testing.assert_allclose(actual[:, ::-1], expected, atol=2e-3)


@slow
def test_all_missing_row_gives_member_priors_after_complete_training():
    params = jaxnb.fit(KEY, TABLE.ffill().bfill(), Y, BLEND)
    members = jaxnb.member_posteriors(params, [dict.fromkeys(TABLE)])[:, 0]
    priors = np.concatenate([ensemble.members.prior for ensemble in params.model.ensembles])
    np.testing.assert_allclose(members, priors, atol=0.002)


@slow
@pytest.mark.parametrize("learner", [Rotated(), Mixture()], ids=["rotated", "mixture"])
def test_missingness_is_informative_at_any_batch_size(learner, rng):
    X, y = rng.normal(size=(240, 3)), np.arange(240) % 2
    X[y == 1, 0] = np.nan
    params = jaxnb.fit(KEY, X[:120], y[:120], make_single_member_config(learner))
    posterior = np.asarray(jaxnb.posterior(params, X[120:]))
    assert np.mean(posterior.argmax(1) == y[120:]) > 0.95
    np.testing.assert_allclose(jaxnb.posterior(params, X[120:129]), posterior[:9], atol=1e-4)


@slow
def test_additive_members_replace_weighted_members_on_large_tables(params):
    X, y = make_blobs(1030, 2, 2)
    large_table_params = jaxnb.fit(KEY, X, y, BLEND)
    assert "6 Weighted members" in repr(params)
    assert "6 Additive members" in repr(large_table_params)


def test_embedding_separates_binary_values_and_all_levels():
    X = np.c_[np.arange(2048) % 2, np.arange(2048) % 100]
    cfg = jaxnb.blend(likelihood={1: "nominal"})
    (data,), _ = encode_examples(read_examples(X, np.arange(2048) % 3, cfg))
    z = np.asarray(fit_embedding(data)(data))
    assert (len(np.unique(z[:, 0])), len(np.unique(z[:, 1:], axis=0))) == (2, 100)


@slow
def test_grouped_fit_supports_single_row_class():
    y = np.r_[2, Y[1:] % 2]
    posterior = fit_and_score(TABLE, y, BLEND, groups=np.arange(120) // 3)
    assert_probabilities(posterior)
    assert posterior[:, 2].min() > 0


@slow
def test_tiny_and_constant_tables_give_valid_posterior():
    # The minimum component size is three rows.
    X, y = np.array([[-1, -1], [-2, -1], [-3, -2], [1, 1], [2, 1], [3, 2]]), [1, 1, 1, 2, 2, 2]
    assert jaxnb.predict(jaxnb.fit(KEY, X, y, BLEND), X).tolist() == y
    X, y = X[:4], y[:4]
    minority_probability = fit_and_score(X, y, BLEND, X)[:, 1]
    # The prior of the minority class is 0.25.
    assert minority_probability[3] > 0.25 > minority_probability[:3].max()
    assert_probabilities(fit_and_score(0 * X, y, BLEND, 1e30 * X))


@slow
def test_jitted_fit_matches_eager_fit(params):
    codes = TABLE.assign(kind=TABLE["kind"].rank(method="dense") - 1).to_numpy(float)
    cfg = jaxnb.blend(likelihood={3: "nominal"}, n_classes=3, n_levels=4)
    traced = jax.jit(lambda X, y: jaxnb.posterior(jaxnb.fit(KEY, X, y, cfg), X))(codes, Y)
    np.testing.assert_allclose(traced, jaxnb.posterior(params, TABLE), atol=2e-3)


def test_estimator_matches_functional_api(params):
    table = TABLE.rename(columns=str)
    actual = BlendClassifier(random_state=0).fit(table, Y).predict_proba(table)
    np.testing.assert_allclose(actual, jaxnb.posterior(params, TABLE), atol=1e-6)


@slow
def test_summary_and_importance_support_blend(params):
    assert jaxnb.summary(params).count("weight ") == 3
    assert jaxnb.importance(KEY, params, *make_mixed_table(), n_swaps=120).argmax() == 3


def test_unsupported_operations_raise(params):
    for function, cause in ((jaxnb.explain, "Pass background="), (jaxnb.uncertainty, "famil")):
        with pytest.raises(ValueError, match=cause):
            function(params, TABLE)
    with pytest.raises(ValueError, match=r"cfg has \d+ families"):
        jaxnb.tune(KEY, TABLE, Y, BLEND)
    with pytest.raises(ValueError, match=r"the limit is 4 GB.* Use naive_bayes\(\)"):
        jaxnb.fit(KEY, np.zeros((2000, 200)), pd.Categorical(np.arange(2000)), BLEND)
    with pytest.raises(ValueError, match="a blend only distinguishes nominal from numeric"):
        jaxnb.blend(likelihood="kde")
