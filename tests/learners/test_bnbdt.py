"""BNBDT: the naive Bayes row filter, the estimator, and the paper checks on small data."""

from dataclasses import dataclass, replace

import bnbdt_noise
import bnbdt_sets
import bnbdt_table
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from common.published import CATALOGUE, Entry, Shape
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.estimator_checks import check_estimator

import jaxnb
from jaxnb.learners import Learner, NaiveBayes
from jaxnb.sklearn import BNBDTClassifier
from tests.adapters.test_sklearn import EXPECTED_FAILED_CHECKS
from tests.support import (
    KEY,
    fit_and_score,
    get_member_weights,
    make_blobs,
    make_single_member_config,
    slow,
)

N_MEMBERS = 12
BNBDT = jaxnb.bnbdt(n_members=N_MEMBERS)
X, Y = make_blobs(60, 4, 2)  # This shape shares executables with check_estimator.


def sum_leaf_weights_by_class(params):
    nodes = jax.device_get(params.model.ensembles[0].members)
    return [
        np.bincount(*tree, minlength=2) for tree in zip(nodes.labels, nodes.weights, strict=True)
    ]


@pytest.mark.parametrize("weighted", [False, True])
@slow
def test_filter_drops_rows_misclassified_by_gaussian_nb(weighted, rng):
    weight = rng.uniform(0.5, 1.5, 60) if weighted else np.ones(60)
    bags = get_member_weights(KEY, Y, BNBDT, weight)
    predictions = np.array([GaussianNB().fit(X, Y, bag).predict(X) for bag in bags])
    is_misclassified = (predictions != Y) & (bags > 0)
    assert is_misclassified.sum() > N_MEMBERS

    dropped_fraction = jaxnb.dropped_share(KEY, X, Y, BNBDT, sample_weight=weight)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(dropped_fraction, is_misclassified.sum(0) / (bags > 0).sum(0))
    params = jaxnb.fit(KEY, X, Y, BNBDT, sample_weight=weight)
    retained_weights = np.where(is_misclassified, 0, bags)
    expected = [np.bincount(Y, bag) for bag in retained_weights]
    np.testing.assert_allclose(sum_leaf_weights_by_class(params), expected, rtol=1e-5)
    is_correct = np.asarray(jaxnb.member_posteriors(params, X)).argmax(2) == Y
    assert is_correct[retained_weights > 0].all()


def test_dropped_share_is_nan_for_row_in_no_bag():
    dropped_fraction = jaxnb.dropped_share(KEY, X, Y, BNBDT, sample_weight=np.arange(60) != 3)
    assert np.isnan(dropped_fraction[3])


def test_filter_retains_class_whose_rows_are_all_misclassified():
    y = (np.arange(60) < 10).astype(int)  # With constant columns, only the prior matters.
    assert not jaxnb.dropped_share(KEY, 0 * X, y, BNBDT).any()


def test_filter_retains_rows_with_tied_top_score():
    cfg = jaxnb.bnbdt(n_members=N_MEMBERS, bootstrap="none")
    assert not jaxnb.dropped_share(KEY, 0 * X, np.arange(60) % 2, cfg).any()


@dataclass(frozen=True)
class MeanThreshold(Learner):
    """Predicts class 1 where the first column exceeds its mean."""

    def fit(self, key, shared, data, y, weight, columns):
        return jnp.average(data.values[:, 0], weights=weight)

    def log_scores(self, shared, member, data):
        return (data.values[:, :1] - member) * jnp.array([[-1.0, 1.0]])


def test_filter_drops_nothing_when_all_rows_are_misclassified():
    y = (X[:, 0] < X[:, 0].mean()).astype(int)
    cfg = make_single_member_config(jaxnb.Filtered(MeanThreshold(), jaxnb.Tree("entropy")))
    assert not jaxnb.dropped_share(KEY, X, y, cfg).any()
    params = jaxnb.fit(KEY, X, y, cfg)
    np.testing.assert_allclose(sum_leaf_weights_by_class(params), [np.bincount(y)])


@slow
def test_filtered_accepts_any_learner():
    cfg = make_single_member_config(jaxnb.Filtered(NaiveBayes(), NaiveBayes()))
    is_retained = GaussianNB().fit(X, Y).predict(X) == Y
    cfg = replace(cfg, families=(replace(cfg.families[0], pooling="mean"),))
    expected = GaussianNB().fit(X[is_retained], Y[is_retained]).predict_proba(X)
    np.testing.assert_allclose(fit_and_score(X, Y, cfg), expected, atol=1e-5)


@slow
def test_likelihood_configures_filter(rng):
    y = np.arange(60) % 2  # Class 1 is bimodal, with the mean and variance of class 0.
    x = np.where(
        y == 1,
        rng.choice([-1, 1], 60),
        np.resize([0, 0, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0, 0, 0, -2, 0], 60),
    )
    table = np.pad((x + 0.01 * rng.normal(size=60))[:, None], [(0, 0), (0, 3)])
    gaussian, kernel = (
        jaxnb.dropped_share(KEY, table, y, jaxnb.bnbdt(n_members=400, likelihood=likelihood)).mean()
        for likelihood in ("gaussian", "kde")
    )
    assert kernel < 0.1
    # A NumPy simulation of 12,000 bags drops 0.261 of the rows; the standard error at 400 is 0.011.
    assert gaussian == pytest.approx(0.261, abs=0.044)


def test_invalid_filters_are_rejected():
    with pytest.raises(TypeError, match=r"filter is .* Pass a learner"):
        jaxnb.Filtered(NaiveBayes, jaxnb.Tree())
    with pytest.raises(ValueError, match="cfg has no filter"):
        jaxnb.dropped_share(KEY, X, Y, jaxnb.bagged_dt())


@slow
def test_estimator_passes_sklearn_checks():
    estimator = BNBDTClassifier(n_members=N_MEMBERS)
    results = check_estimator(
        estimator, expected_failed_checks=EXPECTED_FAILED_CHECKS, on_fail=None
    )
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 40


def test_estimator_matches_functional_api():
    assert BNBDTClassifier().build_key_and_config()[1] == jaxnb.bnbdt()
    estimator = BNBDTClassifier(N_MEMBERS, random_state=3).fit(X, Y)
    expected = fit_and_score(X, Y, BNBDT, key=jax.random.key(3))
    np.testing.assert_allclose(estimator.predict_proba(X), expected, atol=1e-6)


def test_win_tie_loss_counts_use_t_test_threshold():
    noise = np.resize([1.0, -1.0], 10)  # The standard error is 1/3; the critical t is 2.262.
    difference = np.array([noise + 0.76, noise + 0.75, 0 * noise, noise - 0.76, 0 * noise - 1])
    assert bnbdt_table.count_wins_ties_losses(difference, 0 * difference) == "1/2/2"


def test_label_noise_flips_exact_fraction(rng):
    y = np.arange(1000) % 3
    assert (bnbdt_noise.flip_labels(rng, y, 0.2) != y).sum() == 200


@slow
def test_paper_checks_run_resume_and_report_failure(tmp_path, monkeypatch, capsys):
    for name in ("toy", "copy"):
        pd.DataFrame(X).assign(**{"class": Y}).to_csv(tmp_path / f"{name}.csv.gz", index=False)
        shape = Shape(*X.shape, 2, np.bincount(Y).max())
        monkeypatch.setitem(CATALOGUE, name, Entry("a test", shape, (), None))
    # The mock published error is unattainable on this data.
    published = pd.DataFrame({"bnbdt_mean": [1, 1]}, ["toy", "copy"])
    for module in (bnbdt_sets, bnbdt_table):
        monkeypatch.setattr(module, "BNBDT_TABLE", published)
    monkeypatch.setattr(bnbdt_table, "MIN_DATASETS", 2)  # Two datasets suffice for a verdict.
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(bnbdt_table, "N_FOLDS", 2)
    monkeypatch.setattr(
        bnbdt_table, "METHODS", dict.fromkeys(bnbdt_table.METHODS, (BNBDT, "bnbdt"))
    )
    monkeypatch.setattr(bnbdt_noise, "METHODS", dict.fromkeys(bnbdt_noise.METHODS, BNBDT))
    argv = ["--full", "--resume", "--data", str(tmp_path), "--output", str(tmp_path)]
    assert bnbdt_table.main(argv) == 1
    assert bnbdt_noise.main(argv) == 0
    first_output = capsys.readouterr().out
    monkeypatch.delattr(jaxnb, "cross_validate")
    bnbdt_table.main(argv)
    bnbdt_noise.main(argv)
    assert capsys.readouterr().out == first_output
    assert len(list(tmp_path.glob("bnbdt_*.png"))) == 2
