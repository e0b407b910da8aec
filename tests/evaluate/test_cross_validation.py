"""Fold assignment, metrics and leakage in `cross_validate`."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, RepeatedStratifiedKFold
from sklearn.naive_bayes import GaussianNB

import jaxnb
from tests.support import KEY, fit_and_score, make_blobs, slow

X, Y = make_blobs(120)
CFG = jaxnb.pav_gnb(n_members=10)


def test_fold_metrics_match_sklearn(rng):
    weight = rng.uniform(0.5, 2, 120)
    result = jaxnb.cross_validate(KEY, X, Y, CFG, folds=4, sample_weight=weight)
    for fold in range(4):
        y, posterior, w = (a[result.fold == fold] for a in (Y, result.posterior, weight))
        expected = [
            metrics.accuracy_score(y, posterior.argmax(1), sample_weight=w),
            metrics.f1_score(y, posterior.argmax(1), average="weighted", sample_weight=w),
            metrics.log_loss(y, posterior, sample_weight=w),
            np.average(((posterior - np.eye(3)[y]) ** 2).sum(1), weights=w),
        ]
        np.testing.assert_allclose([score[fold] for score in result[:4]], expected, rtol=1e-5)
        auc = metrics.roc_auc_score(y, posterior, sample_weight=w, multi_class="ovr")
        assert result.auc[fold] == pytest.approx(auc)


@slow
def test_auc_with_tied_votes_matches_sklearn():
    result = jaxnb.cross_validate(KEY, X, Y, jaxnb.rfb_nb(n_members=10), folds=3)
    for fold, auc in enumerate(result.auc):
        y, posterior = Y[result.fold == fold], result.posterior[result.fold == fold]
        assert auc == pytest.approx(metrics.roc_auc_score(y, posterior, multi_class="ovr"))


@slow
def test_auc_ranks_rows_with_saturated_posteriors():
    repeated_columns, y = np.tile(X, 200), Y == 2
    train, test = np.arange(60), np.arange(60, 120)
    result = jaxnb.cross_validate(KEY, repeated_columns, y, jaxnb.naive_bayes(), [(train, test)])
    reference_model = GaussianNB().fit(repeated_columns[train], y[train])
    joint = reference_model.predict_joint_log_proba(repeated_columns[test])
    expected = metrics.roc_auc_score(y[test], joint[:, 1] - joint[:, 0])
    assert result.auc[0] == pytest.approx(expected)
    assert metrics.roc_auc_score(y[test], result.posterior[test, 1]) < expected


@pytest.mark.parametrize(
    ("splitter", "groups", "shape"),
    [
        (RepeatedStratifiedKFold(n_splits=3, n_repeats=2, random_state=0), None, (2, 120)),
        pytest.param(GroupKFold(3), np.arange(120) // 7, (120,), marks=slow),
    ],
)
def test_sklearn_splitter_defines_the_folds(splitter, groups, shape):
    result = jaxnb.cross_validate(KEY, X, Y, CFG, splitter, groups=groups)
    splits = list(splitter.split(X, Y, groups))
    explicit_result = jaxnb.cross_validate(KEY, X, Y, CFG, splits, groups=groups)
    np.testing.assert_array_equal(result.log_loss, explicit_result.log_loss)
    assert result.fold.shape == shape
    for index, (_, test) in enumerate(splits):
        assert (np.atleast_2d(result.fold)[index // 3, test] == index % 3).all()


@slow
def test_auc_is_nan_for_single_class_fold():
    result = jaxnb.cross_validate(KEY, X[:30], Y[:30], CFG, LeaveOneOut())
    assert np.isnan(result.auc).all()
    assert f"{result.accuracy.mean():.4f}" in repr(result)


@slow
def test_fold_model_equals_fit_on_training_rows(rng):
    table = pd.DataFrame(X).assign(city=rng.choice(list("abc"), 120))
    table.loc[:5, "city"] = "only in the first fold"
    table.loc[:29, 0] *= 1e6
    cfg = jaxnb.pav_gnb(n_members=30, likelihood={0: "kde"}, screen=4, calibration="oob")
    splits = list(KFold(4).split(X))
    result = jaxnb.cross_validate(KEY, table, Y, cfg, folds=splits)
    for train, test in splits[:2]:
        expected = fit_and_score(table.iloc[train], Y[train], cfg, table.iloc[test])
        np.testing.assert_allclose(result.posterior[test], expected, atol=1e-4)


@slow
def test_screening_does_not_leak_test_rows(rng):
    noise, y = rng.standard_normal((100, 20_000), np.float32), np.arange(100) % 2
    result = jaxnb.cross_validate(KEY, noise, y, jaxnb.pav_gnb(n_members=20, screen=50), folds=5)
    assert result.accuracy.mean() == pytest.approx(0.5, abs=0.15)


def test_folds_are_stratified_and_depend_only_on_the_key():
    result = jaxnb.cross_validate(KEY, X, Y, CFG, repeats=2)
    assert (result.accuracy.shape, result.posterior.shape) == ((20,), (2, 120, 3))
    for fold in result.fold:
        assert np.ptp(pd.crosstab(fold, Y).to_numpy(), axis=0).max() <= 1
    assert (result.fold[0] != result.fold[1]).any()
    relabeled = jaxnb.cross_validate(KEY, X, 2 - Y, jaxnb.naive_bayes())
    np.testing.assert_array_equal(relabeled.fold, result.fold[0])
    assert (jaxnb.cross_validate(jax.random.key(1), X, Y, CFG).fold != result.fold[0]).any()


def test_grouped_folds_do_not_split_groups_and_are_stratified():
    groups = np.arange(120) // 3
    result = jaxnb.cross_validate(KEY, X, groups % 3, CFG, folds=4, groups=groups)
    assert (np.ptp(result.fold.reshape(40, 3), axis=1) == 0).all()
    assert np.ptp(pd.crosstab(result.fold, groups % 3).to_numpy(), axis=0).max() <= 3


def test_cross_validate_reuses_fit_and_posterior_executables(compilations):
    X, y = make_blobs(200, 7)
    jaxnb.posterior(jaxnb.fit(KEY, X, y, CFG), X[:20])
    compilations.clear()
    jaxnb.cross_validate(KEY, X, y, CFG, repeats=2)
    assert not compilations


def test_untested_rows_are_nan_and_untrained_class_has_zero_probability():
    y = np.r_[3, Y[1:]]
    result = jaxnb.cross_validate(KEY, X, y, CFG, folds=[(range(20, 120), range(10))])
    assert result.posterior[0, 3] == 0
    assert np.isfinite(result[:4]).all()
    assert np.isnan(result.posterior[10:]).all()
    assert result.fold.tolist() == [0] * 10 + [-1] * 110


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds is 1. Pass an integer of at least 2"),
        ({"folds": 121}, "only 120 rows"),
        ({"groups": np.arange(120) % 4}, "only 4 groups"),
        ({"folds": KFold}, r"Pass a fold count, a list of \(train, test\)"),
        ({"folds": KFold(), "repeats": 2}, "repeats is 2, but folds are given"),
        ({"folds": [([0, 1], [1, 2])]}, r"folds\[0\] has row 1 in both"),
        ({"folds": [([0, 1], [-1])]}, "row indices from 0 to 119"),
        (
            {"folds": [([0], [1])], "groups": np.arange(120) // 2},
            "train indices contain other rows of the same group",
        ),
        ({"folds": [([0], [1])], "repeats": 2}, "repeats is 2, but folds are given"),
    ],
)
def test_invalid_folds_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        jaxnb.cross_validate(KEY, X, Y, CFG, **options)
