"""Rows of one entity are detected from X alone, and do not count as independent evidence."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_blobs
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import adjusted_rand_score, log_loss

import jaxnb
from jaxnb.training.arguments import read_examples
from jaxnb.training.observations import resolve_observations
from tests.acceptance.base_table import (
    NEW_X,
    NEW_Y,
    compute_test_loss,
    simulate_customers,
    simulate_oversampling,
    simulate_rows,
)
from tests.support import KEY, slow

PANELS = {
    "300 x 10": dict(rows_each=10, varying_columns=[5]),
    "1000 x 3": dict(rows_each=3, varying_columns=[5]),
    "1500 x 2": dict(rows_each=2, varying_columns=[5]),
    "noise": dict(rows_each=10, noise=0.01),
    "two constant columns": dict(rows_each=10, varying_columns=[2, 3, 4, 5]),
    "noise and varying columns": dict(rows_each=10, varying_columns=[3, 4, 5], noise=0.01),
}
for_each_panel = pytest.mark.parametrize("panel", PANELS.values(), ids=PANELS)
for_each_model = pytest.mark.parametrize("preset", [jaxnb.additive, jaxnb.blend])


def detect_groups(X, y):
    return resolve_observations(read_examples(X, y, jaxnb.additive())).groups


@for_each_panel
def test_detected_groups_are_the_customers(panel, rng):
    X, y, customer = simulate_customers(rng, **panel)
    assert adjusted_rand_score(customer, detect_groups(X, y)) > 0.85


def test_customers_are_detected_in_a_mixed_frame(rng):
    customers = pd.DataFrame(
        {
            "age": rng.integers(18, 80, 400),
            "income": rng.lognormal(10, 1, 400).round(),
            "region": rng.choice([*"abcdefg", None], 400),
            "is_member": rng.random(400) < 0.5,
        }
    )
    X = customers.loc[customers.index.repeat(rng.integers(1, 15, 400))]
    X = X.assign(spend=rng.lognormal(size=len(X)).round(2), calls=rng.poisson(2, len(X)))
    assert adjusted_rand_score(X.index, detect_groups(X, rng.integers(2, size=len(X)))) > 0.95


@given(seed=st.integers(0, 2**16), n_rows=st.integers(40, 2000), n_columns=st.integers(2, 20))
def test_independent_rows_are_not_grouped(seed, n_rows, n_columns):
    rng = np.random.default_rng(seed)
    noise, factor = rng.normal(size=(n_rows, n_columns)), rng.normal(size=(n_rows, 1))
    clusters = 8 * rng.normal(size=(4, n_columns))[rng.integers(4, size=n_rows)]
    curve = np.c_[np.sin(9 * factor), np.cos(9 * factor), factor]
    for X in (noise, noise.round(2), factor + 0.01 * noise, clusters + noise, curve):
        assert detect_groups(X, np.arange(n_rows) % 2) is None


@pytest.mark.parametrize("n_classes", [20, 30, 60, 120])
def test_separated_classes_are_not_grouped(n_classes):
    assert detect_groups(*make_blobs(1200, 8, centers=n_classes, random_state=0)) is None


@pytest.mark.parametrize("n_classes", [2, 10])
def test_large_clusters_within_classes_are_not_grouped(n_classes):
    X, cluster = make_blobs(1200, 8, centers=40, random_state=0)
    assert detect_groups(X, cluster % n_classes) is None


def test_large_groups_are_entities_only_if_they_share_labels(rng):
    store = rng.integers(40, size=2000)
    X, effect = np.c_[rng.normal(size=(40, 2))[store], rng.normal(size=(2000, 4))], rng.random(40)
    assert detect_groups(X, rng.random(2000) < effect[store]) is None
    assert adjusted_rand_score(store, detect_groups(X, effect[store] > 0.5)) > 0.95


def test_detection_ignores_row_order_and_units(rng):
    X, y, _ = simulate_customers(rng, **PANELS["noise"])
    order = rng.permutation(len(y))
    moved = detect_groups(np.exp(X[order]) * 1e6, y[order])
    assert adjusted_rand_score(detect_groups(X, y)[order], moved) > 0.99


@for_each_model
@for_each_panel
@slow
def test_panel_loss_matches_explicit_groups(preset, panel, rng):
    X, y, customer = simulate_customers(rng, **panel)
    detected, explicit = (
        compute_test_loss(jaxnb.fit(KEY, X, y, preset(), groups=groups))
        for groups in (None, customer)
    )
    assert detected == pytest.approx(explicit, abs=0.02)
    assert detected < 0.62


@for_each_model
@slow
def test_an_identifier_does_not_hide_copies(preset, rng):
    X, y, _ = simulate_oversampling(rng, interpolates=False)
    without_identifier = compute_test_loss(jaxnb.fit(KEY, X, y, preset()))
    X[:, 5] = rng.permutation(len(y))
    query = np.c_[NEW_X[:, :5], rng.integers(len(y), size=len(NEW_X))]
    loss = compute_test_loss(jaxnb.fit(KEY, X, y, preset()), query)
    assert loss == pytest.approx(without_identifier, abs=0.02)
    assert loss < 0.6


def test_an_identifier_does_not_hide_copies_among_few_levels(rng):
    rows = np.r_[:300, np.arange(0, 300, 2).repeat(4)]
    X = np.c_[rng.integers(4, size=(300, 10))[rows], rng.permutation(len(rows))]
    assert np.mean(detect_groups(X, rows % 2) == rows) > 0.97


@for_each_model
@slow
def test_smote_loss_is_below_gradient_boosting(preset, rng):
    X, y, _ = simulate_oversampling(rng, interpolates=True)
    peer = HistGradientBoostingClassifier(random_state=0).fit(X, y).predict_proba(NEW_X)
    loss = compute_test_loss(jaxnb.fit(KEY, X, y, preset()))
    assert loss < min(log_loss(NEW_Y, peer), np.log(2))


def test_cross_validation_keeps_customers_in_one_fold(rng):
    X, y, customer = simulate_customers(rng, **PANELS["300 x 10"])
    fold = jaxnb.cross_validate(KEY, X, y, jaxnb.naive_bayes(), folds=3).fold
    assert (pd.Series(fold).groupby(customer).nunique() == 1).all()


@slow
def test_calibrated_forest_loss_matches_explicit_groups(rng):
    X, y, customer = simulate_customers(rng, **PANELS["300 x 10"])
    cfg = jaxnb.random_forest(calibration="oob")
    detected, explicit = (
        compute_test_loss(jaxnb.fit(KEY, X, y, cfg, groups=groups)) for groups in (None, customer)
    )
    assert detected == pytest.approx(explicit, abs=0.01)
    assert detected < 0.62


@slow
def test_summary_reports_detected_groups_only(rng, tmp_path):
    X, y, _ = simulate_customers(rng, **PANELS["300 x 10"])
    jaxnb.save(tmp_path / "model", jaxnb.fit(KEY, X, y, jaxnb.additive()))
    text = jaxnb.summary(jaxnb.load(tmp_path / "model"))
    assert "3,000 rows are copies or repeated records" in text
    assert "300 groups" in text

    overridden = jaxnb.fit(KEY, X, y, jaxnb.additive(), groups=range(len(y)))
    assert compute_test_loss(overridden) > 1
    for params in (overridden, jaxnb.fit(KEY, *simulate_rows(rng), jaxnb.additive())):
        assert "Dependent rows" not in jaxnb.summary(params)
