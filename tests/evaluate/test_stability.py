"""The population stability index in `drift`, against pandas."""

import json
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import jaxnb
from jaxnb.tables.histograms import MIN_BIN_ROWS, assign_bins, fit_histograms
from tests.support import KEY, ROOT, mark_slow_after, slow


def make_loans(n_rows, seed, risk_shift=0.0):
    """Applicants whose columns depend on a latent risk, and whether they default."""
    rng = np.random.default_rng(seed)
    risk = rng.normal(risk_shift, 1, n_rows)
    income = np.exp(10 - 0.3 * risk + rng.normal(0, 0.5, n_rows))
    X = pd.DataFrame(
        {
            "utilization": 1 / (1 + np.exp(-risk - rng.normal(size=n_rows))),
            "income": np.where(rng.random(n_rows) < 0.1, np.nan, income),
            "late": rng.poisson(np.exp(0.5 * risk - 1.5)),
            "home": rng.choice(["rent", "own", "other"], n_rows, p=[0.6, 0.3, 0.1]),
            "branch": [f"b{number}" for number in rng.zipf(1.3, n_rows) % 500],
        }
    )
    logit = -5 + 4 * X["utilization"] + 0.6 * X["late"] - 0.5 * (X["home"] == "own")
    return X, (rng.random(n_rows) < 1 / (1 + np.exp(-logit))).to_numpy()


X, Y = make_loans(4000, 0)
FRESH, SHIFTED = make_loans(4000, 1)[0], make_loans(4000, 2, risk_shift=1.2)[0]


@pytest.fixture(scope="module")
def params():
    return jaxnb.fit(KEY, X, Y, jaxnb.additive())


def compute_expected_psi(training, new):
    if pd.api.types.is_float_dtype(training):
        edges = [-np.inf, *pd.Series(training).quantile(np.arange(1, 10) / 10).unique(), np.inf]
        training, new = (pd.Series(pd.cut(values, edges)) for values in (training, new))
    expected, actual = (s.value_counts(normalize=True, dropna=False) for s in (training, new))
    return ((actual - expected) * np.log(actual / expected)).sum()


def compute_expected_score_psi(params, training, new):
    return compute_expected_psi(*(jaxnb.posterior(params, rows)[:, 1] for rows in (training, new)))


def test_psi_matches_pandas(params):
    new = SHIFTED.assign(home=SHIFTED["home"].where(SHIFTED["late"] == 0, "other"))
    report = jaxnb.drift(params, new)
    psi = pd.DataFrame(report.records()).set_index("column")["psi"]
    for column in ("utilization", "income", "home"):
        assert psi[column] == pytest.approx(compute_expected_psi(X[column], new[column]), rel=0.01)
    assert report.score_psi == pytest.approx(compute_expected_score_psi(params, X, new), rel=0.01)
    assert not report.is_score_estimated
    expected_means = [jaxnb.posterior(params, rows)[:, 1].mean() for rows in (X, new)]
    means = [*report.training_mean_prediction, *report.mean_prediction]
    np.testing.assert_allclose(means, expected_means, rtol=1e-5)


def test_training_rows_have_a_psi_of_zero_after_saving(params, tmp_path):
    jaxnb.save(tmp_path / "model", params)
    for model in (params, jaxnb.load(tmp_path / "model"), pickle.loads(pickle.dumps(params))):
        report = jaxnb.drift(model, X)
        np.testing.assert_allclose([*report.psi, report.score_psi], 0, atol=1e-9)


@pytest.mark.parametrize(
    "cfg",
    mark_slow_after(
        {
            "additive": jaxnb.additive(pairs=False),
            "pav_gnb": jaxnb.pav_gnb(),
            "random_forest": jaxnb.random_forest(n_members=20),
            "blend": jaxnb.blend(),
        }
    ),
)
def test_fresh_sample_is_stable_and_shifted_sample_is_flagged(cfg):
    params = jaxnb.fit(KEY, X, Y, cfg)
    fresh, shifted = jaxnb.drift(params, FRESH), jaxnb.drift(params, SHIFTED)
    assert max(*fresh.psi, fresh.score_psi) < 0.02
    assert ": stable" in repr(fresh)
    # Held-out rows are the reference, because a forest overfits the scores of its training rows.
    expected = compute_expected_score_psi(params, FRESH, SHIFTED)
    assert shifted.score_psi == pytest.approx(expected, rel=0.2)
    assert "major shift" in repr(shifted)
    assert repr(shifted).splitlines()[1].startswith("utilization")


def test_small_risky_segment_that_doubles_the_predicted_rate_is_flagged(params):
    probability = jaxnb.posterior(params, FRESH)[:, 1]
    riskiest = FRESH.iloc[np.argsort(-probability)[:20]]
    report = jaxnb.drift(params, pd.concat([FRESH, *[riskiest] * 40]))
    assert report.mean_prediction[0] > 1.9 * report.training_mean_prediction[0]
    assert ": stable" not in repr(report)


def test_few_rows_are_not_reported_as_a_shift(params):
    for n_rows in (1, 20):
        assert "too few rows" in repr(jaxnb.drift(params, FRESH[:n_rows]))


@pytest.mark.parametrize(
    "change",
    [
        {"utilization": np.nan},
        {"utilization": FRESH["utilization"] * 100},
        {"late": 0, "home": "own"},
        {"home": "boat", "income": FRESH["income"].fillna(0)},
    ],
)
def test_estimated_training_scores_survive_a_faulty_column(params, change):
    edited = jaxnb.edit_term(params, "(bias)", [-2.0])
    report = jaxnb.drift(edited, FRESH.assign(**change))
    assert report.is_score_estimated
    expected = jaxnb.posterior(edited, X)[:, 1].mean()
    assert report.training_mean_prediction[0] == pytest.approx(expected, rel=0.1)
    assert all(report.psi[list(X).index(column)] > 0.25 for column in change)


def test_calibrated_model_keeps_the_exact_score_histogram(params, tmp_path):
    rows, labels = make_loans(2000, 3)
    calibrated = jaxnb.calibrate(params, rows, labels | (rows.index % 5 == 0))
    jaxnb.save(tmp_path / "model", calibrated)
    report = jaxnb.drift(jaxnb.load(tmp_path / "model"), SHIFTED)
    assert not report.is_score_estimated
    expected = compute_expected_score_psi(calibrated, X, SHIFTED)
    assert report.score_psi == pytest.approx(expected, rel=0.01)
    expected_mean = jaxnb.posterior(calibrated, X)[:, 1].mean()
    assert report.training_mean_prediction[0] == pytest.approx(expected_mean, rel=0.05)


def test_reference_rows_replace_the_training_rows(params):
    report = jaxnb.drift(params, X, reference=SHIFTED)
    expected = compute_expected_score_psi(params, SHIFTED, X)
    assert report.score_psi == pytest.approx(expected, rel=0.01)
    with pytest.raises(ValueError, match="reference has no rows"):
        jaxnb.drift(params, X, reference=X[:0])


def test_older_file_needs_reference_rows():
    params = jaxnb.load(ROOT / "tests/saved_models/v4/additive.safetensors")
    rows = json.loads((ROOT / "tests/saved_models/v4/rows.json").read_text())["mixed"]
    report = jaxnb.drift(params, rows)
    assert np.isnan([*report.psi, report.score_psi]).all()
    assert "reference=X_train" in repr(report)
    assert jaxnb.drift(params, rows, reference=rows).score_psi == 0


@slow
def test_stream_sparse_and_traced_fits_need_reference_rows():
    cfg, columns = jaxnb.naive_bayes(likelihood="gaussian"), ["utilization", "late"]
    training, shifted = X[columns].to_numpy(), SHIFTED[columns].to_numpy()
    params = jaxnb.fit(KEY, training, Y, cfg)
    traced = jax.jit(lambda values: jaxnb.fit(KEY, values, Y, cfg))(training)
    assert jax.tree.map(np.shape, traced.distributions) == jax.tree.map(
        np.shape, params.distributions
    )
    counts_cfg = jaxnb.naive_bayes(likelihood="multinomial")
    for model, convert in [
        (traced, np.asarray),
        (jaxnb.fit_stream(KEY, [(training, Y)], cfg), np.asarray),
        (jaxnb.fit(KEY, scipy.sparse.csr_array(training), Y, counts_cfg), scipy.sparse.csr_array),
    ]:
        assert np.isnan(jaxnb.drift(model, convert(shifted)).score_psi)
        report = jaxnb.drift(model, convert(shifted), reference=convert(training))
        expected = compute_expected_score_psi(model, training, shifted)
        assert report.score_psi == pytest.approx(expected, rel=0.01)


def test_several_classes_report_the_largest_psi():
    labels = np.where(Y, "default", np.where(X["income"] > 25_000, "prepaid", "current"))
    params = jaxnb.fit(KEY, X, labels, jaxnb.additive(pairs=False))
    training, shifted = (jaxnb.posterior(params, rows).T for rows in (X, SHIFTED))
    expected = max(map(compute_expected_psi, training, shifted))
    assert jaxnb.drift(params, SHIFTED).score_psi == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("loss", ["log_loss", "squared_error", "poisson"])
def test_score_of_a_model_with_an_offset_and_timestamps_excludes_the_offset(loss, rng):
    def add_timestamps(rows):
        hours = pd.to_timedelta(rng.integers(0, 2000, len(rows)), "h")
        return rows.assign(applied=pd.Timestamp("2024-01-01", tz="Europe/Paris") + hours)

    def predict(rows):
        if loss == "log_loss":
            return jaxnb.posterior(params, rows, offset=0)[:, 1]
        return jaxnb.predict(params, rows, offset=0)

    training, shifted = add_timestamps(X), add_timestamps(SHIFTED)
    cfg = jaxnb.additive(loss=loss, pairs=False)
    params = jaxnb.fit(KEY, training, 1 * Y, cfg, offset=rng.normal(0, 0.1, len(Y)))
    report = jaxnb.drift(params, shifted)
    assert len(report.psi) == len(report.records()) == shifted.shape[1]
    expected = compute_expected_psi(predict(training), predict(shifted))
    assert report.score_psi == pytest.approx(expected, rel=0.02)
    assert report.mean_prediction == pytest.approx((predict(shifted).mean(),), rel=1e-5)
    assert ("Mean prediction" in repr(report)) == (loss != "log_loss")


def test_edges_reveal_no_training_value(rng):
    # Beside the frequent value 0, a midpoint would be half of a training value.
    values = np.where(rng.random((300, 20)) < 0.5, 0, rng.lognormal(size=(300, 20)))
    edges = fit_histograms(values).edges
    assert not np.isin([edges, 2 * edges.clip(max=1e9)], values.astype(np.float32)).any()


@given(
    st.lists(
        st.tuples(st.floats(width=32, allow_infinity=False) | st.just(np.nan), st.integers(1, 40)),
        min_size=1,
        max_size=60,
    ),
    st.integers(1, 3),
)
def test_stored_counts_match_the_edges_and_no_bin_is_small(runs, n_columns):
    values = np.repeat(*zip(*runs, strict=True)).astype(np.float32)
    columns = [values, -values, np.full_like(values, np.nan)][:n_columns]
    for column, edges, counts in zip(columns, *fit_histograms(np.stack(columns, 1)), strict=True):
        bins = assign_bins(column, edges, is_nominal=False)
        np.testing.assert_array_equal(np.bincount(bins, minlength=len(counts)), counts)
        value_counts = counts[:-1][counts[:-1] > 0]
        assert len(value_counts) <= 1 or value_counts.min() >= MIN_BIN_ROWS
