"""Exported SQL gives the model's predictions in SQLite and DuckDB."""

import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest
import sqlglot

import jaxnb
from jaxnb import sql
from tests.support import KEY, assert_close, mark_slow_after, slow

TABLE = "loans \"2024\"; DROP TABLE 'x' --"
AMOUNT, CITY = 'amount"; --', "it's ? {city}"
CITIES = ["O'Hare", 'say "x"; --', "back\\slash\\", "Zürich", "İzmir", "%_", "/* a\nb */", "NULL"]


@pytest.fixture(params=["sqlite", "duckdb"])
def dialect(request):
    return request.param


def run_query(dialect, params, rows, **options):
    query = sql.export(params, TABLE, dialect=dialect, **options)
    if dialect == "sqlite":
        with closing(sqlite3.connect(":memory:")) as database:
            rows.to_sql(TABLE, database, index=False)
            return pd.read_sql(query, database)
    with duckdb.connect() as database:
        database.execute("SET TimeZone = 'Pacific/Auckland'")  # The result must not depend on it.
        # Older versions of DuckDB do not read pandas' string dtype.
        text_columns = [name for name in rows if isinstance(rows[name].dtype, pd.StringDtype)]
        database.register(TABLE, rows.astype(dict.fromkeys(text_columns, object)))
        return database.execute(query).df()


def assert_matches_posterior(dialect, params, rows):
    result = run_query(dialect, params, rows)
    assert list(result) == ["logit", "probability"]
    assert_close(result["probability"], jaxnb.posterior(params, rows)[:, 1])
    assert_close(result["logit"], np.diff(jaxnb.log_posterior(params, rows))[:, 0], 1e-4)


def make_loans(n_rows, seed):
    """Columns of every kind, with missing values, and their effect on the logit."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            AMOUNT: rng.integers(-20, 60, n_rows) / 10,
            "logit": rng.lognormal(size=n_rows),
            CITY: rng.choice(CITIES, n_rows),
            "grade": pd.Categorical(rng.choice([*"BCD"], n_rows), [*"ABCD"], ordered=True),
            "owner": pd.array(rng.random(n_rows) < 0.4, "boolean"),
            "branch": pd.Categorical(rng.integers(1, 5, n_rows)),
            "opened": pd.Timestamp("1969-06-01")
            + pd.to_timedelta(rng.integers(0, 300 * 86400 * 10**6, n_rows), "us"),
        }
    )
    city = X[CITY].map(CITIES.index)
    logit = (
        (X[AMOUNT] - 2) * (0.3 + 0.8 * (city % 2) - 0.9 * X["owner"].astype(float))
        + np.log(X["logit"]) * (X[AMOUNT] - 2) / 2
        + (city - 3.5) / 3
        + (X["grade"].cat.codes - X["branch"].cat.codes) / 1.5
        + 2 * (X["opened"].rank(pct=True) - 0.5)
    )
    is_missing = rng.random(X.shape) < [0.05, 0, 0.05, 0.05, 0.05, 0.05, 0.05]
    return X.mask(is_missing), logit.to_numpy() + rng.logistic(size=n_rows)


X, LATENT = make_loans(3000, 0)
QUERY = make_loans(300, 1)[0]


@pytest.fixture(scope="module")
def params():
    params = jaxnb.fit(KEY, X, LATENT > 0, jaxnb.additive())
    terms = {tuple(record["cells"]) for record in jaxnb.scorecard(params)}
    assert terms >= {*zip(X), (AMOUNT, CITY), (AMOUNT, "logit")}
    return params


def test_query_matches_posterior_with_missing_values_and_special_characters(dialect, params):
    assert_matches_posterior(dialect, params, QUERY)


def test_unseen_levels_and_other_spellings_match_posterior(dialect, params):
    rows = QUERY.assign(
        **{CITY: np.resize(["Paris", " o'hare ", "", "  ", "Zürich", "null"], len(QUERY))},
        grade=np.resize(["A", "b", "E", None], len(QUERY)),
        branch=np.resize([1, 2, 9, np.nan, 4], len(QUERY)),
        logit=QUERY["logit"].where(QUERY.index % 7 > 0),
    )
    assert_matches_posterior(dialect, params, rows)


@pytest.mark.parametrize("column", [AMOUNT, "logit", "opened"])
def test_values_on_and_beside_each_edge_match_posterior(dialect, params, column):
    conditions = [record["cells"].get(column, {}) for record in jaxnb.scorecard(params)]
    edges = pd.Series([condition.get("up_to") for condition in conditions]).dropna().unique()
    assert len(edges) > 3
    if column == "opened":
        values = [pd.DatetimeIndex(edges) + pd.Timedelta(n, "us") for n in (-1, 0, 1)]
    else:
        values = [np.nextafter(edges, -np.inf), edges, np.nextafter(edges, np.inf), edges + 1e-9]
    rows = QUERY.sample(len(edges) * len(values), replace=True, random_state=0)
    assert_matches_posterior(dialect, params, rows.assign(**{column: np.concatenate(values)}))


@pytest.mark.parametrize(
    "text_format", ["%Y-%m-%d", "%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%dT%H:%M:%S-09:30"]
)
def test_dates_as_iso_text_match_posterior(dialect, params, text_format):
    rows = QUERY.assign(opened=QUERY["opened"].dt.strftime(text_format))
    assert_matches_posterior(dialect, params, rows)


@pytest.mark.parametrize(("column", "text"), [("logit", "1,010.5"), ("opened", "7/23/13 21:36")])
def test_unparsed_text_fails_the_query(dialect, params, column, text):
    with pytest.raises((pd.errors.DatabaseError, duckdb.Error, sqlite3.Error), match=text):
        run_query(dialect, params, QUERY.assign(**{column: text}))


def test_nan_in_duckdb_and_text_in_sqlite_are_read_as_in_python(rng):
    values = pd.DataFrame({"x": np.where(rng.random(300) < 0.2, np.nan, rng.normal(10, 3, 300))})
    params = jaxnb.fit(KEY, values, values["x"].fillna(5) > 10, jaxnb.additive())
    expected = jaxnb.posterior(params, pd.DataFrame({"x": [np.nan, 9, 12.5]}))[:, 1]
    for dialect, database, definition in [
        ("duckdb", duckdb.connect(), "(x DOUBLE); INSERT INTO t VALUES ('NaN'), (9), (12.5)"),
        ("sqlite", sqlite3.connect(":memory:"), "(x TEXT); INSERT INTO t VALUES (''), (9), (12.5)"),
    ]:
        with closing(database):
            for statement in f"CREATE TABLE t {definition}".split(";"):
                database.execute(statement)
            result = database.execute(sql.export(params, "main.t", dialect)).fetchall()
        assert_close([probability for _, probability in result], expected)


@pytest.mark.parametrize("max_total_bins", mark_slow_after([120, None]))
def test_given_edges_and_special_values_match_posterior(dialect, max_total_bins):
    def add_special_values(rows):
        is_special = rows.index % 10 == 0
        return rows.assign(opened=rows["opened"].mask(is_special, pd.Timestamp("1900-01-01")))

    cfg = jaxnb.additive(
        pairs=[(AMOUNT, "owner")],
        max_total_bins=max_total_bins,
        bin_edges={AMOUNT: [-1, 0.3, 2, 4.1]},
        special_values={AMOUNT: [0.1, 2, 99], "opened": ["1900-01-01"], "grade": ["C"]},
    )
    params = jaxnb.fit(KEY, add_special_values(X), LATENT > 0, cfg)
    amounts = [-1, 0.3, 0.1 + 0.2, 0.30001, 2, 4.1, 0.1, float(np.float32(0.1)), 99, 98, np.nan]
    rows = add_special_values(QUERY).assign(**{AMOUNT: np.resize(amounts, len(QUERY))})
    assert_matches_posterior(dialect, params, rows)


@pytest.mark.parametrize(
    "levels",
    [
        ["a", "A", "b"],
        ["True", "False", "unknown"],
        [2**60, 2**60 + 1, -3],
        [0.1, 0.25, 1e-9],
        list(pd.to_datetime(["2020-01-01", "2021-06-01", "1950-01-01"])),
    ],
    ids=["case", "boolean text", "large integers", "floats", "dates"],
)
def test_nominal_levels_of_each_type_match_posterior(dialect, levels):
    rows = pd.DataFrame({0: levels * 30})
    cfg = jaxnb.additive(likelihood={0: "nominal"})
    params = jaxnb.fit(KEY, rows, [0, 1, 0] * 20 + [0, 1, 1] * 10, cfg)
    assert len(jaxnb.scorecard(params)) == 4
    assert_matches_posterior(dialect, params, rows)


def test_pandas_intervals_are_matched_against_unbinned_values(dialect):
    ages = pd.DataFrame({"age": np.arange(200) % 100.0})
    binned = ages.assign(age=pd.cut(ages["age"], [10, 30, 60, np.inf]))
    params = jaxnb.fit(KEY, binned, ages["age"] > 35, jaxnb.additive())
    assert_matches_posterior(dialect, params, ages.mask(ages == 5))


@pytest.mark.parametrize("zone", mark_slow_after([None, "America/New_York", "Asia/Kathmandu"]))
def test_calendar_terms_use_local_time(dialect, zone, rng):
    def make_rows(start, n_hours):
        hours = pd.to_timedelta(rng.integers(0, 4 * n_hours, 3000) / 4, "h")
        return pd.DataFrame({"at": pd.Timestamp(start, tz=zone) + hours}).mask(
            rng.random((3000, 1)) < 0.02
        )

    rows = make_rows("2021-01-01", 3 * 8760)
    times = rows["at"].dt
    logit = np.sin(times.hour / 3) + (times.day_of_week > 4) + np.cos(times.month)
    params = jaxnb.fit(KEY, rows, logit > rng.logistic(size=3000), jaxnb.additive())
    terms = {record["term"] for record in jaxnb.scorecard(params)}
    assert terms >= {"at (hour)", "at (weekday)", "at (month)"}
    assert_matches_posterior(dialect, params, make_rows("1960-01-01", 90 * 8760))


@slow
def test_several_classes_get_a_logit_and_a_probability_each(dialect):
    labels = np.array(["a'; --", "b", "c"])
    cfg = jaxnb.additive(n_members=2)
    params = jaxnb.fit(KEY, X[:600], labels[np.digitize(LATENT[:600], [-1, 1])], cfg)
    result = run_query(dialect, params, QUERY.assign(id=QUERY.index), keep_columns=["id", "logit"])
    names = [f"{prefix}_{label}" for prefix in ("logit", "probability") for label in labels]
    assert list(result) == ["id", "logit", *names]
    assert_close(result[["id", "logit"]], np.c_[QUERY.index, QUERY["logit"]], 0)
    assert_close(result[names[3:]], jaxnb.posterior(params, QUERY))


@pytest.mark.parametrize("loss", ["log_loss", "squared_error", "poisson", "gamma"])
def test_numeric_targets_and_offsets_match_predict(dialect, loss, rng):
    targets = {"log_loss": LATENT > 0, "squared_error": 1e9 + LATENT}
    y, cfg = targets.get(loss, np.exp(LATENT / 4)), jaxnb.additive(loss=loss, pairs=False)
    params = jaxnb.fit(KEY, X[:500], y[:500], cfg, offset=rng.normal(0, 0.1, 500))
    offset = rng.normal(size=len(QUERY))
    result = run_query(dialect, params, QUERY.assign(known=offset), offset_column="known")
    if loss == "log_loss":
        assert_close(result["probability"], jaxnb.posterior(params, QUERY, offset=offset)[:, 1])
    else:
        assert_close(result["prediction"], jaxnb.predict(params, QUERY, offset=offset), 1e-4)


def test_edited_model_needs_only_the_columns_that_it_uses(dialect, params):
    terms = {tuple(record["cells"]) for record in jaxnb.scorecard(params)[1:]}
    for retained in ({("owner",)}, set()):
        edited = jaxnb.remove_terms(params, terms - retained)
        result = run_query(dialect, edited, QUERY[["owner"]])
        assert_close(result["probability"], jaxnb.posterior(edited, QUERY)[:, 1])


@slow
def test_thousands_of_terms_and_levels_stay_within_expression_limits(dialect, rng):
    wide = pd.DataFrame(rng.integers(0, 2, (300, 1100))).add_prefix("x")
    y = np.arange(300) % 2
    wide = wide.where(rng.random(wide.shape) < 0.9, pd.Series(y), axis=0)
    params = jaxnb.fit(KEY, wide, y, jaxnb.additive(pairs=False))
    assert len({record["term"] for record in jaxnb.scorecard(params)}) > 1000
    assert_matches_posterior(dialect, params, wide[:20])

    rows, latent = make_loans(20_000, 2)
    codes = rng.integers(0, 3000, len(rows))
    rows["shop"] = [f"shop {code}" for code in codes]
    params = jaxnb.fit(KEY, rows, latent + 3 * np.sin(codes) > 0, jaxnb.additive())
    assert len(jaxnb.scorecard(params)) > 3000
    assert_matches_posterior(dialect, params, rows[:200])


@slow
@pytest.mark.parametrize("dialect", ["postgres", "mysql", "bigquery", "snowflake"])
def test_other_dialects_give_one_select(dialect, params):
    (statement,) = sqlglot.parse(sql.export(params, TABLE, dialect), dialect)
    assert statement.named_selects == ["logit", "probability"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dialect": "excel"}, "dialect is 'excel'"),
        ({"table_name": "a..b"}, r"table_name is 'a\.\.b'"),
        ({"table_name": None}, "table_name is None"),
        ({"keep_columns": [1]}, r"keep_columns is \[1\]"),
        ({"keep_columns": "logit"}, "keep_columns has 'logit'"),
        ({"offset_column": "x"}, "offset_column is 'x', but the model was fitted without"),
    ],
)
def test_invalid_arguments_are_named(params, options, message):
    with pytest.raises(ValueError, match=message):
        sql.export(params, **{"table_name": "t"} | options)


def test_unsupported_models_are_rejected():
    rows, y = pd.DataFrame({"a": np.arange(60) % 2, "A": np.arange(60) % 3}), np.arange(60) % 6 < 1
    with pytest.raises(ValueError, match="the columns 'A', 'a', but SQL names are not case-sens"):
        sql.export(jaxnb.fit(KEY, rows, y, jaxnb.additive()), "t")
    with pytest.raises(ValueError, match=r"sql\.export requires an additive model"):
        sql.export(jaxnb.fit(KEY, rows, y, jaxnb.naive_bayes()), "t")
