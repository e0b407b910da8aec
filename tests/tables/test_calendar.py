"""The hour, weekday and month that `additive()` and the blend derive from a timestamp."""

import datetime as dt
import pickle
import warnings
from dataclasses import replace
from zoneinfo import ZoneInfo

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from sklearn.metrics import log_loss

import jaxnb
from jaxnb.sklearn import AdditiveClassifier
from jaxnb.tables.calendar import compute_calendar_codes, to_local_seconds
from jaxnb.tables.time_zones import parse_utc_offset, tabulate_named_zone
from jaxnb.training.arguments import read_examples, read_query
from jaxnb.training.observations import resolve_observations

KEY = jax.random.key(0)
ZONE = "America/New_York"
CALENDAR_NAMES = ("time (hour)", "time (weekday)", "time (month)")


def simulate_events(n_rows, n_days=800, effect=1.0, seed=0):
    """Rows in time order, whose log odds are higher at night and on weekends in `ZONE`."""
    rng = np.random.default_rng(seed)
    seconds = 1_650_000_000 + np.sort(rng.integers(0, n_days * 86400, n_rows))
    time = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(ZONE)
    X = pd.DataFrame({"time": time, "amount": rng.normal(size=n_rows)})
    logit = X["amount"] + effect * (2.0 * (time.hour < 6) + 1.5 * (time.day_of_week >= 5) - 1)
    return X, (rng.logistic(size=n_rows) < logit).to_numpy()


def get_expected_codes(time):
    return np.stack([time.dt.hour, time.dt.day_of_week, time.dt.month - 1], 1)


def get_calendar_names(X, cfg=None, **keywords):
    y = np.arange(len(X)) % 2
    schema = read_examples(X, y, cfg or jaxnb.additive(), **keywords).schema
    return schema.column_names[schema.n_input_columns :]


def compute_later_log_loss(X, y, cfg, n_train_rows):
    params = jaxnb.fit(KEY, X[:n_train_rows], y[:n_train_rows], cfg)
    return log_loss(y[n_train_rows:], jaxnb.posterior(params, X[n_train_rows:])[:, 1])


@pytest.fixture(scope="module")
def events():
    X, y = simulate_events(1500)
    X.loc[::50, "time"] = pd.NaT
    return X, y


@pytest.fixture(scope="module")
def params(events):
    return jaxnb.fit(KEY, *events, jaxnb.additive())


@pytest.fixture(scope="module")
def later_rows():
    """Every half hour around both daylight-saving changes of a later year, and a missing value."""
    starts = pd.to_datetime(["2031-03-09", "2031-11-02", "2031-12-31 20:00"], format="ISO8601")
    times = [start + pd.Timedelta(minutes=30 * step) for start in starts for step in range(24)]
    time = pd.Series([*times, pd.NaT]).dt.tz_localize("UTC").dt.tz_convert(ZONE)
    return pd.DataFrame({"time": time, "amount": 0.5})


def to_seconds(X):
    return X.assign(time=(X["time"] - pd.Timestamp(0, tz="UTC")).dt.total_seconds())


@given(
    st.datetimes(dt.datetime(1901, 1, 1), dt.datetime(2099, 1, 1), timezones=st.just(dt.UTC)),
    st.sampled_from(["UTC", ZONE, "Australia/Lord_Howe", "Asia/Kathmandu", "Pacific/Apia"]),
)
def test_codes_match_datetime(instant, zone):
    local = instant.astimezone(ZoneInfo(zone))
    seconds = to_local_seconds(np.array([instant.timestamp()]), tabulate_named_zone(zone))
    codes = [compute_calendar_codes(seconds, field)[0] for field in ("hour", "weekday", "month")]
    assert codes == [local.hour, local.weekday(), local.month - 1]


def test_month_matches_numpy_on_every_day_of_five_centuries():
    days = np.arange("1600-01-01", "2101-01-01", dtype="datetime64[D]")
    codes = compute_calendar_codes(86400.0 * days.astype(int), "month")
    np.testing.assert_array_equal(codes, days.astype("datetime64[M]").astype(int) % 12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-03:30", -12600),
        ("2024-01-31T08+01", 3600),
        ("5 Jan 2024 3:04 PM GMT+0545", 20700),
        ("2024-01-31T08:00:00Z", None),
        ("Mon 1-2-24", None),
        ("2024-01-31", None),
    ],
)
def test_parse_utc_offset(text, expected):
    assert parse_utc_offset(text) == expected


CONVERSIONS = {
    "pandas": lambda X: X,
    "pandas_arrow": lambda X: pa.table(X).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "records": lambda X: pa.table(X).to_pylist(),
    "objects": lambda X: X.to_numpy(object),
    "text": lambda X: X.astype({"time": str}),
    "sparse": lambda X: X.astype({"amount": pd.SparseDtype(float, 0)}),
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_training_zone_applies_to_later_rows_in_any_zone(events, later_rows, convert):
    X, y = events
    params = jaxnb.fit(KEY, convert(X), y, jaxnb.additive(pairs=False))
    query = later_rows.assign(time=later_rows["time"].dt.tz_convert("Asia/Tokyo"))
    matrix = read_query(params, convert(query))
    matrix = matrix.toarray() if hasattr(matrix, "toarray") else matrix
    np.testing.assert_array_equal(matrix[:, 2:], get_expected_codes(later_rows["time"]))


@pytest.mark.parametrize("zone", [None, dt.timezone(dt.timedelta(hours=-3.5)), "dateutil/" + ZONE])
def test_naive_fixed_and_unnamed_zones(events, zone):
    X, y = events
    X = X.assign(time=X["time"].dt.tz_convert(zone))
    tables = [X, X.astype({"time": str})]
    if isinstance(zone, dt.timezone):
        tables.append(pa.table(X))
    if zone is None:
        tables.append(X[["time"]].to_numpy())
    for table in tables:
        matrix = read_examples(table, y, jaxnb.additive()).matrix
        np.testing.assert_array_equal(matrix[:, -3:], get_expected_codes(X["time"]))


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_query_without_the_training_zone_warns(events, later_rows, convert):
    X, y = events
    params = jaxnb.fit(KEY, convert(X[:200]), y[:200], jaxnb.additive(pairs=False))
    time = later_rows["time"]
    with pytest.warns(UserWarning, match="had the time zone .* in training, but now has none"):
        read_query(params, convert(later_rows.assign(time=time.dt.tz_localize(None))))
    with warnings.catch_warnings(action="error"):
        read_query(params, convert(later_rows))
        read_query(params, convert(later_rows.assign(time=time.dt.strftime("%Y-%m-%dT%H:%MZ"))))


@pytest.mark.parametrize("placeholder", ["0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z"])
def test_placeholder_date_does_not_change_the_zone(events, placeholder):
    time = events[0]["time"].dropna()
    X = pd.DataFrame({"time": [*map(str, time), placeholder]})
    matrix = read_examples(X, np.arange(len(X)) % 2, jaxnb.additive()).matrix
    np.testing.assert_array_equal(matrix[:-1, 1:], get_expected_codes(time))


def test_text_with_the_offsets_of_several_zones_uses_utc(events):
    time = events[0]["time"].dropna()
    texts = [str(t.tz_convert("Asia/Tokyo") if t.second % 2 else t) for t in time]
    examples = read_examples(pd.DataFrame({"time": texts}), time.dt.day > 9, jaxnb.additive())
    expected = get_expected_codes(time.dt.tz_convert("UTC"))
    np.testing.assert_array_equal(examples.matrix[:, 1:], expected)


@pytest.mark.parametrize(
    ("frequency", "n_rows", "expected"),
    [
        ("min", 1200, []),
        ("h", 72, ["hour"]),
        ("h", 24 * 90, ["hour", "weekday"]),
        ("D", 365, ["weekday"]),
        ("B", 600, ["weekday", "month"]),
        ("W", 150, ["month"]),
        ("MS", 60, ["month"]),
        ("YS", 60, []),
    ],
)
def test_only_covered_cycles_are_derived(frequency, n_rows, expected):
    X = pd.DataFrame({"time": pd.date_range("2020-01-01", periods=n_rows, freq=frequency)})
    assert get_calendar_names(X) == tuple(f"time ({field})" for field in expected)


def test_outliers_and_rows_of_weight_zero_do_not_cover_a_cycle(events):
    X = events[0].copy()
    assert get_calendar_names(X, sample_weight=X.index < 200) == CALENDAR_NAMES[:2]
    X.loc[1, "time"] = pd.Timestamp("1970-05-01", tz=ZONE)
    assert get_calendar_names(X[:200]) == CALENDAR_NAMES[:2]


def test_presets_and_the_calendar_keyword(events):
    X = events[0]
    assert get_calendar_names(X, jaxnb.blend()) == CALENDAR_NAMES
    for cfg in (jaxnb.pav_gnb(), jaxnb.bnbdt(), jaxnb.additive(calendar=False)):
        assert get_calendar_names(X, cfg) == ()
    assert get_calendar_names(X, jaxnb.blend(calendar=False)) == ()
    with pytest.raises(TypeError, match="calendar is 'hour'"):
        jaxnb.additive(calendar="hour")


def test_names_are_unique_and_need_no_input_names(events):
    X = events[0]
    assert get_calendar_names(X.assign(**{"time (hour)": 1}))[0] == "time (hour)_"
    assert get_calendar_names(X.to_numpy(object))[0] == "0 (hour)"


def test_explanations_and_scorecard_name_the_terms(events, params):
    X = events[0]
    explanation = jaxnb.explain(params, X[:2], names=["at", "sum"])
    assert explanation.columns[:5] == ("at", "sum", "at (hour)", "at (weekday)", "at (month)")
    time = X["time"][1]
    expected = [None, time.hour, time.day_name(), time.month_name()]
    assert [explanation.values[index] for index in [(0, 2), (1, 2), (1, 3), (1, 4)]] == expected
    np.testing.assert_allclose(explanation.posterior, jaxnb.posterior(params, X[:2]), atol=1e-6)
    shapley = jaxnb.explain(params, X[:2], background=X[:20], n_permutations=4)
    assert shapley.columns[2:] == CALENDAR_NAMES
    records = [r for r in jaxnb.scorecard(params) if r["term"] == "time (weekday)"]
    records.sort(key=lambda record: record["points"][True])
    assert {record["bin"] for record in records[-2:]} == {"Saturday", "Sunday"}


@pytest.mark.slow
def test_effect_plots_show_every_hour(events, params):
    term = jaxnb.plot.effect(params, "time (hour)", ax=Figure().subplots())
    pair = "time (hour)", "time (weekday)"
    dependence = jaxnb.plot.effect(params, pair, X=events[0], ax=Figure().subplots())
    for ax in (term, dependence):
        labels = [label.get_text() for label in ax.get_xticklabels()]
        assert labels == [*map(str, range(24)), "missing"]


def test_importance_matches_permuting_the_input_column(events, params):
    X, y = events

    def compute_brier_score(X):
        return 2 * np.mean((jaxnb.posterior(params, X)[:, 1] - y) ** 2)

    permutations = [np.random.default_rng(seed).permutation(len(X)) for seed in range(4)]
    expected = [
        np.mean([compute_brier_score(X.assign(**{name: X[name].array[p]})) for p in permutations])
        - compute_brier_score(X)
        for name in X
    ]
    importance = jaxnb.importance(KEY, params, X, y, n_swaps=6000)
    np.testing.assert_allclose(importance, expected, atol=0.015)


def test_estimator_attributes_follow_the_input_columns(events):
    estimator = AdditiveClassifier(random_state=0).fit(*events)
    assert estimator.params_.schema.n_columns == 5
    assert estimator.n_features_in_ == len(estimator.feature_importances_) == 2
    assert estimator.predict_proba(events[0]).shape == (1500, 2)


def test_drift_reports_only_the_input_columns(events, params, later_rows):
    plain = jaxnb.fit(KEY, *events, jaxnb.additive(pairs=False, calendar=False))
    actual, expected = jaxnb.drift(params, later_rows), jaxnb.drift(plain, later_rows)
    assert actual.columns == ("time", "amount")
    for field in ("missing", "training_missing", "out_of_range", "training_low", "psi"):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field))


def test_numeric_target_gets_the_calendar_terms(events, later_rows):
    X = events[0].dropna()
    cfg, rows = jaxnb.additive(loss="squared_error"), later_rows.dropna()
    params = jaxnb.fit(KEY, X, X["amount"] + 3.0 * (X["time"].dt.hour < 6), cfg)
    expected = rows["amount"] + 3.0 * (rows["time"].dt.hour < 6)
    np.testing.assert_allclose(jaxnb.predict(params, rows), expected, atol=0.2)


def test_monotone_accepts_a_calendar_term_and_holds_for_a_timestamp(events):
    X, y = events
    time = pd.date_range("2023-05-01", periods=24, freq="h", tz=ZONE)
    query = pd.DataFrame({"time": time, "amount": 0.0})
    for name in ("time (hour)", "time", -2):
        params = jaxnb.fit(KEY, X, y, jaxnb.additive(pairs=False, monotone={name: -1}))
        assert (np.diff(jaxnb.posterior(params, query)[:, 1]) <= 0).all()
        assert bool(params.schema.calendar) == (name == "time (hour)")


def test_compact_scorecard_prints_ranges_of_levels():
    params = jaxnb.fit(KEY, *simulate_events(4000), jaxnb.additive(max_total_bins=12))
    bins = {record["bin"] for record in jaxnb.scorecard(params)}
    assert bins >= {"0 to 5", "6 to 23", "Monday to Friday", "Saturday, Sunday"}


def test_pairs_accepts_calendar_terms(events):
    pair = "time (hour)", "time (weekday)"
    params = jaxnb.fit(KEY, *events, jaxnb.additive(pairs=[pair]))
    assert jaxnb.explain(params, events[0][:1]).columns[5:] == (pair,)


def test_calendar_columns_follow_the_mask_of_their_timestamp(events, later_rows):
    X, y = events
    cfg = jaxnb.additive(pairs=False, n_members=6, feature_fraction=0.5)
    bags, params = jaxnb.draw(KEY, X, y, cfg), jaxnb.fit(KEY, X, y, cfg)
    masks = params.model.ensembles[0].columns
    np.testing.assert_array_equal(masks, bags.columns[:, [0, 1, 0, 0, 0]])
    bags = jaxnb.Bags(columns=np.array([[False, True]]))
    params = jaxnb.fit(KEY, X, y, jaxnb.additive(), bags=bags)
    assert np.ptp(jaxnb.posterior(params, later_rows)[:, 1]) == 0


def test_dependent_rows_are_detected_from_the_input_columns(events):
    X, y = events
    rows = np.r_[:1500, :500]
    groups = [
        resolve_observations(read_examples(X.iloc[rows], y[rows], cfg)).groups
        for cfg in (jaxnb.additive(), jaxnb.additive(calendar=False))
    ]
    np.testing.assert_array_equal(*groups)
    np.testing.assert_array_equal(groups[0][1501:1550], groups[0][1:50])


def test_cross_validation_omits_a_cycle_that_the_fold_does_not_cover(events):
    X, y = events
    y = y | (X["time"].dt.month < 7).to_numpy()
    cfg, train, test = jaxnb.additive(pairs=False), np.arange(600), np.arange(600, 1500)
    result = jaxnb.cross_validate(KEY, X, y, cfg, folds=[(train, test)])
    expected = jaxnb.posterior(jaxnb.fit(KEY, X[:600], y[:600], cfg), X[600:])
    assert np.abs(result.posterior[test] - expected).mean() < 0.02


def test_saved_and_pickled_models_keep_the_zone(params, later_rows, tmp_path):
    expected = jaxnb.posterior(params, later_rows)
    jaxnb.save(tmp_path / "model.safetensors", params)
    for copy in (jaxnb.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(params))):
        assert copy.schema == params.schema
        np.testing.assert_array_equal(jaxnb.posterior(copy, later_rows), expected)


@pytest.mark.slow
def test_take_concatenate_and_calibrate(events, params, later_rows):
    expected = jaxnb.posterior(params, later_rows)
    copy = jaxnb.take(jaxnb.concatenate([params, params]), [1])
    np.testing.assert_allclose(jaxnb.posterior(copy, later_rows), expected, atol=1e-5)
    calibrated = jaxnb.calibrate(params, *simulate_events(1500, seed=1))
    np.testing.assert_allclose(jaxnb.posterior(calibrated, later_rows), expected, atol=0.1)


@pytest.mark.slow
def test_traced_seconds_give_the_same_posterior(params, later_rows):
    # float32 resolves 128 seconds, so the times must not lie on the hour.
    rows = later_rows.assign(time=later_rows["time"] + pd.Timedelta(minutes=10))
    posterior = jax.jit(jaxnb.posterior)(params, jnp.asarray(to_seconds(rows).to_numpy()))
    np.testing.assert_allclose(posterior, jaxnb.posterior(params, rows), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [jaxnb.additive, jaxnb.blend])
def test_onnx_derives_the_calendar_columns(events, later_rows, preset, tmp_path):
    params, rows = jaxnb.fit(KEY, *events, preset()), pd.concat([events[0][:200], later_rows])
    jaxnb.onnx.export(tmp_path / "model.onnx", params)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [tensor.name for tensor in session.get_inputs()] == ["time", "amount"]
    inputs = {name: column.to_numpy() for name, column in to_seconds(rows).items()}
    (posterior,) = session.run(["posterior"], inputs)
    np.testing.assert_allclose(posterior, jaxnb.posterior(params, rows), atol=1e-4)


@pytest.mark.slow
def test_raw_timestamp_matches_manual_features_on_later_dates():
    X, y = simulate_events(8000, n_days=240)
    manual = X.assign(hour=X["time"].dt.hour, weekday=X["time"].dt.day_of_week)
    plain_cfg = jaxnb.additive(calendar=False)
    loss = compute_later_log_loss(X, y, jaxnb.additive(), 5000)
    assert loss < 1.002 * compute_later_log_loss(manual, y, plain_cfg, 5000)
    assert loss < 0.9 * compute_later_log_loss(X, y, plain_cfg, 5000)


@pytest.mark.slow
def test_timestamp_without_effects_costs_under_half_a_percent():
    ratios = []
    for seed in range(4):
        X, y = simulate_events(6000, n_days=1600, effect=0, seed=seed)
        with_calendar, without_calendar = (
            compute_later_log_loss(X, y, jaxnb.additive(calendar=calendar), 3000)
            for calendar in (True, False)
        )
        ratios.append(with_calendar / without_calendar)
    assert np.mean(ratios) < 1.005


def test_sparse_fold_omits_uncovered_cycles(rng):
    counts = {f"w{i}": pd.arrays.SparseArray(rng.poisson(0.1, 200), fill_value=0) for i in range(5)}
    X = pd.DataFrame(counts).assign(t=pd.date_range("2020-01-01", periods=200, freq="3h"))
    cfg = jaxnb.naive_bayes(likelihood=dict.fromkeys(counts, "poisson"))
    y, cfg = rng.integers(2, size=200), replace(cfg, calendar=True)
    result = jaxnb.cross_validate(KEY, X, y, cfg, folds=[(np.arange(40), np.arange(40, 200))])
    expected = jaxnb.posterior(jaxnb.fit(KEY, X[:40], y[:40], cfg), X[40:])
    np.testing.assert_allclose(result.posterior[40:], expected, atol=1e-5)
