"""Out-of-bag posteriors, groups, and hyperparameter tuning on out-of-bag metrics."""

import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.special import softmax

import jaxnb
from jaxnb.learners import NaiveBayes
from tests.support import KEY, get_draw_counts, make_blobs, slow

X, Y = make_blobs()
THREE_SIGMA_OF_1000 = 3 * 0.5 / 1000**0.5


def compute_masked_mean(values, is_out_of_bag):
    with np.errstate(invalid="ignore"):
        return (values * is_out_of_bag[..., None]).sum(0) / is_out_of_bag.sum(0)[:, None]


@pytest.mark.parametrize("pooling", ["mean", "vote", "log"])
def test_oob_posterior_pools_members_that_did_not_draw_the_row(pooling):
    cfg, weight = jaxnb.pav_gnb(n_members=3, pooling=pooling), np.arange(90) % 5
    members = np.asarray(
        jaxnb.member_posteriors(jaxnb.fit(KEY, X, Y, cfg, sample_weight=weight), X)
    )
    is_out_of_bag = get_draw_counts(KEY, Y, cfg, weight) == 0
    expected = {
        "mean": compute_masked_mean(members, is_out_of_bag),
        "vote": compute_masked_mean(np.eye(3)[members.argmax(2)], is_out_of_bag),
        "log": softmax(compute_masked_mean(np.log(members), is_out_of_bag), axis=1),
    }[pooling]
    assert 0 < np.isnan(expected[:, 0]).sum() < 45
    actual = jaxnb.oob_posterior(KEY, X, Y, cfg, sample_weight=weight)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_rows_in_every_bag_are_excluded_from_metrics():
    cfg = jaxnb.pav_gnb(n_members=3)
    posterior = np.asarray(jaxnb.oob_posterior(KEY, X, Y, cfg))
    is_scored = ~np.isnan(posterior[:, 0])
    assert not is_scored.all()
    curve = jaxnb.oob_curve(KEY, X, Y, cfg)
    assert curve.n_members.tolist() == [1, 2, 3]
    recalls = [np.mean(posterior[is_scored & (k == Y)].argmax(1) == k) for k in range(3)]
    assert curve.accuracy[-1] == pytest.approx(np.average(recalls, weights=np.bincount(Y)))
    calibrated = jaxnb.fit(KEY, X, Y, jaxnb.pav_gnb(n_members=3, calibration="oob"))
    assert np.isfinite(jaxnb.posterior(calibrated, X)).all()


def test_oob_posterior_is_nan_without_bootstrap():
    assert np.isnan(jaxnb.oob_posterior(KEY, X, Y, jaxnb.rf_nb(n_members=3))).all()


@slow
def test_oob_posterior_is_unchanged_by_jit_and_sparse_input():
    counts, groups = np.abs(X).round(), np.arange(90) // 2
    cfg = jaxnb.pav_gnb(n_members=20, likelihood="multinomial", n_classes=3)

    def compute_oob_posterior(X, y, groups):
        return jaxnb.oob_posterior(KEY, X, y, cfg, groups=groups)

    expected = compute_oob_posterior(counts, Y, groups)
    np.testing.assert_allclose(
        jax.jit(compute_oob_posterior)(counts, Y, groups), expected, atol=1e-5
    )
    np.testing.assert_allclose(
        compute_oob_posterior(sparse.csr_array(counts), Y, groups), expected, atol=1e-5
    )


@slow
@pytest.mark.parametrize("bootstrap", ["stratified", "balanced"])
def test_oob_accuracy_on_random_labels_is_at_chance_level(bootstrap, rng):
    noise, y = rng.normal(size=(1000, 200)), np.arange(1000) % 2
    cfg = jaxnb.pav_gnb(bootstrap=bootstrap)
    assert np.mean(jaxnb.predict(jaxnb.fit(KEY, noise, y, cfg), noise) == y) > 0.65
    accuracy = np.mean(np.argmax(jaxnb.oob_posterior(KEY, noise, y, cfg), axis=1) == y)
    assert accuracy == pytest.approx(0.5, abs=THREE_SIGMA_OF_1000)


@pytest.mark.parametrize("bootstrap", ["stratified", "plain", "balanced", "poisson"])
def test_group_draw_counts_equal_those_of_its_first_row(bootstrap, rng):
    groups = rng.integers(40, size=90)
    first_rows = np.sort(np.unique(groups, return_index=True)[1])
    cfg = jaxnb.pav_gnb(bootstrap=bootstrap)
    draws = get_draw_counts(KEY, Y, cfg, groups=[f"subject {g}" for g in groups])
    group_indices = {groups[row]: index for index, row in enumerate(first_rows)}
    np.testing.assert_array_equal(
        draws, get_draw_counts(KEY, Y[first_rows], cfg)[:, [group_indices[g] for g in groups]]
    )


@slow
def test_near_duplicates_do_not_inflate_accuracy_unless_declared_independent(rng):
    subject = np.arange(1000) % 250
    noise, y = rng.normal(size=(250, 200))[subject], subject % 2
    noise += 0.01 * rng.normal(size=noise.shape)

    def compute_accuracies(groups):
        predicted = np.argmax(jaxnb.oob_posterior(KEY, noise, y, groups=groups), axis=1)
        cross_validation = jaxnb.cross_validate(KEY, noise, y, groups=groups)
        return np.mean(predicted == y), cross_validation.accuracy.mean()

    assert min(compute_accuracies(range(1000))) > 0.5 + 2 * THREE_SIGMA_OF_1000
    for groups in (subject, None):
        np.testing.assert_allclose(compute_accuracies(groups), 0.5, atol=2 * THREE_SIGMA_OF_1000)


def test_missing_group_is_rejected():
    with pytest.raises(ValueError, match="groups has a missing value in row 89"):
        jaxnb.fit(KEY, X, Y, groups=[*range(89), None])


def test_custom_pooling_function_is_rejected():
    with pytest.raises(ValueError, match="which a pooling function does not accept"):
        jaxnb.oob_posterior(KEY, X, Y, jaxnb.pav_gnb(n_members=3, pooling=lambda p: p.max(0)))


@slow
@pytest.mark.parametrize(
    ("overlap", "preset", "expected_fraction"),
    [
        ((0.4, 0.0), jaxnb.pav_gnb, 1.0),
        ((1.0, 0.9), jaxnb.pav_gnb, 0.05),
        ((0.4, 0.0), jaxnb.rf_nb, 1.0),
    ],
)
def test_tune_selects_fewer_columns_if_correlated(overlap, preset, expected_fraction):
    X, y, _ = jaxnb.datasets.simulate(KEY, 1000, 20, 2, overlap)
    tuning = jaxnb.tune(KEY, X, y, preset(pooling="mean"), fractions=[0.05, 1.0])
    assert tuning.cfg == preset(
        pooling="mean", feature_fraction=expected_fraction, n_members=tuning.n_members
    )
    remaining_brier = tuning.curve.brier[tuning.curve.n_members >= tuning.n_members]
    assert remaining_brier.max() <= 1.01 * tuning.scores[expected_fraction].brier
    assert 10 <= tuning.n_members < 100


def test_cross_fitted_oob_curve_ends_at_n_members():
    family = jaxnb.Family(NaiveBayes(), rows="folds", n_members=6)
    assert jaxnb.oob_curve(KEY, *make_blobs(), jaxnb.Config((family,))).n_members[-1] == 6
