"""Tables from pandas, Polars, Arrow and records, with mixed dtypes and missing values."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

import jaxnb
from jaxnb.training.arguments import read_examples
from tests.support import (
    KEY,
    TOY_POSTERIOR,
    TOY_X,
    TOY_Y,
    fit_and_score,
    make_blobs,
    slow,
)

NAIVE_BAYES = jaxnb.naive_bayes()


def to_records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


parametrize_table_libraries = pytest.mark.parametrize(
    "make_table", [pd.DataFrame, pl.DataFrame, pa.table, to_records]
)


def make_customer_columns(n_rows=80):
    """Return columns of every kind, as Python lists with None for a missing value, and labels."""
    rng = np.random.default_rng(0)
    y = np.arange(n_rows) % 2
    days = (rng.integers(400, size=n_rows) + 100 * y).tolist()
    columns = {
        "spend": (rng.normal(size=n_rows) + y).round(3).tolist(),
        "visits": rng.poisson(20 + 5 * y).tolist(),
        "plan": np.array(["basic", "plus", "yes"])[rng.integers(2, size=n_rows) + y].tolist(),
        "paperless": (rng.random(n_rows) < 0.3 + 0.4 * y).tolist(),
        "joined": [dt.date(2020, 1, 1) + dt.timedelta(day) for day in days],
    }
    for offset, values in enumerate(columns.values()):
        values[3 + offset :: 11] = [None] * len(values[3 + offset :: 11])
    return columns, y


COLUMNS, Y = make_customer_columns()
FRAME = pd.DataFrame(COLUMNS)


@pytest.fixture(scope="module")
def params():
    return jaxnb.fit(KEY, FRAME, Y, NAIVE_BAYES)


def assert_same_model(table, params):
    expected = jaxnb.posterior(params, FRAME)
    np.testing.assert_allclose(fit_and_score(table, Y, NAIVE_BAYES), expected, atol=1e-5)
    np.testing.assert_allclose(jaxnb.posterior(params, table), expected, atol=1e-5)


def test_default_likelihoods_follow_column_dtypes(params):
    assert params.schema.likelihoods == ("gaussian", "gaussian", "nominal", "nominal", "gaussian")
    joined = pd.to_datetime(FRAME["joined"][Y == 0]).mean().timestamp()
    assert jaxnb.members(params).mean[0, 0, 4] == pytest.approx(joined, abs=10)


@parametrize_table_libraries
def test_all_table_libraries_give_the_same_model(make_table, params):
    assert_same_model(make_table(COLUMNS), params)


@pytest.mark.parametrize(
    "table",
    [
        FRAME.convert_dtypes(),
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.astype(object),
        FRAME.to_numpy(),
        FRAME.to_records(index=False),
        pa.record_batch(COLUMNS),
        FRAME.astype({"plan": "category", "joined": "datetime64[ns]", "spend": "float32"}),
        FRAME.assign(joined=pd.to_datetime(FRAME.joined, utc=True).dt.tz_convert("Asia/Tokyo")),
        FRAME.assign(spend=[None if v is None else Decimal(str(v)) for v in COLUMNS["spend"]]),
        FRAME.set_axis(range(500, 420, -1)),
        pl.DataFrame(COLUMNS).cast({"plan": pl.Categorical, "joined": pl.Datetime("ms", "UTC")}),
        pl.DataFrame(COLUMNS).cast({"plan": pl.Enum(["yes", "unused", "plus", "basic"])}),
        pa.table(COLUMNS | {"plan": pa.array(COLUMNS["plan"]).dictionary_encode()}),
        [{k: "" if v is None else f" {v} " for k, v in row.items()} for row in to_records(COLUMNS)],
        [{k: v for k, v in row.items() if v is not None} for row in to_records(COLUMNS)],
    ],
    ids=range(15),
)
def test_model_is_independent_of_dtypes_and_text_formatting(table, params):
    assert_same_model(table, params)


def test_missing_query_value_is_marginalized():
    X = np.c_[TOY_X, [3, 1, 8, 9]]
    assert fit_and_score(X, TOY_Y, NAIVE_BAYES, [[2.4, None]])[0, 1] == pytest.approx(
        TOY_POSTERIOR, abs=1e-5
    )


def test_all_missing_training_row_affects_only_the_prior():
    members = jaxnb.members(jaxnb.fit(KEY, np.r_[TOY_X, [[np.nan]]], [*TOY_Y, 0], NAIVE_BAYES))
    np.testing.assert_allclose(members.mean.ravel(), [0.5, 4.5])
    np.testing.assert_allclose(members.variance.ravel(), [0.25, 0.25])
    np.testing.assert_allclose(members.prior, [[0.6, 0.4]], rtol=1e-6)


def test_all_missing_query_gives_the_prior():
    y = np.arange(80) % 4 == 0
    posterior = fit_and_score(FRAME, y, NAIVE_BAYES, [dict.fromkeys(COLUMNS)])
    np.testing.assert_allclose(posterior, [[0.75, 0.25]], atol=1e-6)


@pytest.mark.parametrize("likelihood", ["gaussian", "kde", "nominal", "poisson"])
def test_column_missing_for_one_class_still_separates_other_classes(likelihood):
    y = np.arange(90) % 3
    X = np.where(y == 2, np.nan, np.arange(90) % 4 + 5 * y)[:, None]
    posterior = fit_and_score(X, y, jaxnb.naive_bayes(likelihood=likelihood), [[1], [6]])
    assert posterior.argmax(1).tolist() == [0, 1]


def test_all_missing_singleton_class_preserves_other_class_ratios():
    X, y = make_blobs()
    posterior = fit_and_score(np.r_[X, np.full((1, 4), np.nan)], [*y, 3], NAIVE_BAYES, X)[:, :3]
    proportions = posterior / posterior.sum(1, keepdims=True)
    np.testing.assert_allclose(proportions, fit_and_score(X, y, NAIVE_BAYES), atol=1e-5)


@pytest.mark.filterwarnings("ignore:No category")
@pytest.mark.parametrize(
    ("spelling", "expected_level"), [("gold", None), ("YES", "yes"), (" ", None)]
)
def test_query_levels_are_normalized_or_treated_as_missing(spelling, expected_level, params):
    np.testing.assert_array_equal(
        jaxnb.posterior(params, FRAME.assign(plan=spelling)),
        jaxnb.posterior(params, FRAME.assign(plan=expected_level)),
    )


def test_level_only_in_zero_weight_rows_is_unseen(params):
    longer = pd.concat([FRAME, FRAME[:1].assign(plan="gold")])
    masked = fit_and_score(longer, [*Y, 0], NAIVE_BAYES, sample_weight=np.arange(81) < 80)
    np.testing.assert_allclose(masked, jaxnb.posterior(params, longer), atol=1e-5)


@pytest.mark.parametrize("pooling", ["mean", "log"])
def test_zero_likelihood_for_all_classes_gives_uniform_posterior(pooling):
    X, cfg = [["a", "x"], ["b", "y"]], jaxnb.naive_bayes(alpha=0, pooling=pooling)
    posterior = fit_and_score(X, [0, 1], cfg, [["a", "y"], ["a", "x"]])
    np.testing.assert_allclose(posterior, [[0.5, 0.5], [1, 0]], atol=1e-5)


def test_query_column_order_and_extra_columns_are_ignored(params):
    query = FRAME.assign(id=[f"c{i}" for i in range(80)], label=Y).iloc[:, ::-1]
    np.testing.assert_array_equal(jaxnb.posterior(params, query), jaxnb.posterior(params, FRAME))


@pytest.mark.parametrize("code", [1, 1.0, "1", "01"])
def test_single_row_query_is_independent_of_dtype(code):
    table = pd.DataFrame({"x": [0, 1, 4, np.nan, 5], "code": [0, 0, 2, 1, 1]})
    params = jaxnb.fit(KEY, table, [0, 0, 1, 1, 1], jaxnb.naive_bayes(likelihood={1: "nominal"}))
    row = pd.DataFrame({"x": pd.Series([None], dtype=object), "code": [code]})
    expected = np.asarray(jaxnb.posterior(params, table))[3:4]
    assert expected[0, 1] == pytest.approx(3 * (3 / 6) / (3 * (3 / 6) + 2 * (1 / 5)))
    np.testing.assert_array_equal(jaxnb.posterior(params, row), expected)


def test_whitespace_is_stripped_and_empty_text_is_missing():
    y, cfg = [0, 0, 1, 1, 1], NAIVE_BAYES
    actual = fit_and_score([[" yes"], ["yes"], ["no "], [""], ["  "]], y, cfg)
    expected = fit_and_score([["yes"], ["yes"], ["no"], [None], [None]], y, cfg)
    np.testing.assert_array_equal(actual, expected)


@parametrize_table_libraries
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            [*map(str, range(78)), "?", "1,5,"],
            r"'odd' appears to be numeric, but contains the text '1,5,'",
        ),
        ([f"{i + 1},500" for i in range(80)], "'odd' has an ambiguous decimal mark"),
        ([f"${i % 20}.50" for i in range(80)], "'odd' appears to be numeric"),
        ([f"user {i}" for i in range(80)], "'odd' appears to be an identifier"),
        ([f"0{i % 9 + 1}/02/2024" for i in range(80)], "'odd' appears to contain dates"),
        (["01/02/2024", "03/02/2024"] * 40, "'odd' appears to contain dates"),
        ([f"{i % 28 + 1:02}/01/24" for i in range(80)], "'odd' appears to contain dates"),
        ([*map(str, range(79)), "-"], "'odd' appears to be numeric, but contains the text '-'"),
        (["Yes", "yes", "no", "no"] * 20, "'odd' has the categories 'Yes', 'yes'"),
    ],
)
def test_ambiguous_text_is_rejected_unless_declared_nominal(make_table, values, message):
    with pytest.raises(ValueError, match=message + r".*likelihood=\{'odd': 'nominal'\}"):
        jaxnb.fit(KEY, make_table({"odd": values}), Y)
    declared = jaxnb.fit(
        KEY, make_table({"odd": values}), Y, jaxnb.naive_bayes(likelihood={0: "nominal"})
    )
    assert set(declared.schema.categories[0].values) == set(values)


def test_free_text_error_contains_runnable_code():
    notes = [f"order {i} came {'late' if k else 'early'} again" for i, k in enumerate(Y)]
    table = pd.DataFrame({"note": [None, *notes[1:]], "plan": "basic"}, index=range(80, 0, -1))
    with pytest.raises(ValueError, match="'note' appears to be free text") as error_info:
        jaxnb.fit(KEY, table, Y)
    namespace = {"X": table, "pd": pd, "CountVectorizer": CountVectorizer}
    exec(str(error_info.value).split("`")[1], namespace)
    schema = read_examples(namespace["X"], Y, jaxnb.naive_bayes()).schema
    assert schema.likelihoods[0] == "nominal"
    assert set(schema.likelihoods[1:]) <= {"multinomial", "bernoulli"}


@pytest.mark.parametrize("values", [["2", "3", "4", "5more"], ["01", "02", "03", "10"]])
def test_low_cardinality_text_codes_are_nominal(values):
    params = jaxnb.fit(KEY, pd.DataFrame({"doors": values * 20}), Y, NAIVE_BAYES)
    assert params.schema.likelihoods == ("nominal",)


def test_categorical_dtype_is_case_sensitive():
    table = pd.DataFrame({"gene": pd.Categorical(["A", "a"] * 40)})
    params = jaxnb.fit(KEY, table, table["gene"], NAIVE_BAYES)
    assert jaxnb.predict(params, table[:2]).tolist() == ["A", "a"]


@pytest.mark.parametrize("variant", ["YES", "YES."])
def test_near_duplicate_labels_are_rejected(variant):
    with pytest.raises(ValueError, match=f"y has the labels '{variant}', 'yes'.*categorical dtype"):
        jaxnb.fit(KEY, TOY_X, ["no", "no", "yes", variant])


@pytest.mark.parametrize(
    "table",
    [pd.DataFrame(np.c_[TOY_X, TOY_X], columns=["x", "x"]), pa.table([TOY_Y] * 2, ["x", "x"])],
)
def test_duplicate_column_names_are_rejected(table):
    with pytest.raises(ValueError, match="two columns named 'x'"):
        jaxnb.fit(KEY, table, TOY_Y)


@pytest.mark.parametrize("make_table", [np.array, sparse.csr_array])
def test_multinomial_posterior_matches_worked_example(make_table):
    X = make_table([[2, 1, 0, 0, 0, 0], [2, 0, 1, 0, 0, 0], [1, 0, 0, 1, 0, 0], [1, 0, 0, 0, 1, 1]])
    cfg = jaxnb.naive_bayes(likelihood="multinomial")
    posterior = fit_and_score(X, list("YYYN"), cfg, make_table([[3, 0, 0, 0, 1, 1]]))
    assert posterior[0, 1] == pytest.approx(0.68976, abs=1e-5)


@pytest.mark.parametrize("make_table", [np.array, sparse.csr_array])
def test_bernoulli_binarizes_counts(make_table):
    cfg, flags = jaxnb.naive_bayes(likelihood="bernoulli"), np.array([[0], [0], [1], [1]])
    posterior = fit_and_score(make_table(3 * flags), TOY_Y, cfg)
    np.testing.assert_array_equal(posterior, fit_and_score(make_table(flags), TOY_Y, cfg))
    assert posterior[3, 1] == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"spend": ["1.5"] * 79 + ["lots"]},
            "'spend' must contain numbers, but contains 'lots'.*row 79",
        ),
        ({"joined": 20200101}, "'joined' must contain dates"),
        ({"joined": "01/02/2020"}, "'joined' must contain dates, such as 2024-01-31"),
        ({"plan": [["basic"]] * 80}, "'plan' contains nested values"),
    ],
)
def test_query_that_violates_schema_is_rejected(overrides, message, params):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxnb.posterior(params, FRAME.assign(**overrides))


@pytest.mark.parametrize(
    ("likelihood", "message"),
    [
        ({"spend": "poisson"}, "column 'spend' is modelled as counts, but row"),
        ({"plan": "gaussian"}, "'plan' must contain numbers"),
        ({"age": "kde"}, "likelihood has an invalid key: X has no column 'age'"),
    ],
)
def test_incompatible_likelihood_is_rejected(likelihood, message):
    with pytest.raises(ValueError, match=message):
        jaxnb.fit(KEY, FRAME, Y, jaxnb.pav_gnb(likelihood=likelihood))


@slow
def test_size_limits_raise_before_compiling(compilations):
    with pytest.raises(ValueError, match=r"10,001 classes, and the limit is 10,000.* GB"):
        jaxnb.fit(KEY, np.zeros((20_002, 1)), np.arange(20_002) // 2)
    with pytest.raises(ValueError, match=r"would take 20\.40 GB, and the limit is 4 GB"):
        jaxnb.fit(KEY, sparse.csr_array((50, 10**6)), np.arange(50))
    with pytest.raises(ValueError, match="1,000,001 levels, and the limit is 1,000,000"):
        ids = np.arange(1_000_001)
        jaxnb.fit(KEY, ids[:, None], ids % 2, jaxnb.naive_bayes(likelihood="nominal"))
    assert not compilations


@pytest.mark.parametrize(
    ("training_level", "query_level"),
    [(True, "1"), (1, "TRUE"), ("Z\u00fcrich", "Zu\u0308rich"), (10**17 + 1, 10**17 + 1)],
)
def test_equivalent_level_spellings_match(training_level, query_level):
    other = type(training_level)(10**17 * (training_level == query_level))
    table = pd.DataFrame({"code": [other, other, training_level, training_level], "x": 0.5})
    cfg = jaxnb.naive_bayes(likelihood={"code": "nominal"})
    for n_rows in (1, 2):
        query = pd.DataFrame({"code": [query_level] * n_rows, "x": 0.5})
        assert fit_and_score(table, TOY_Y, cfg, query)[0, 1] == pytest.approx(0.75)


def test_global_poisson_likelihood_skips_date_columns():
    cfg = jaxnb.naive_bayes(likelihood="poisson")
    params = jaxnb.fit(KEY, FRAME[["visits", "joined"]], Y, cfg)
    assert params.schema.likelihoods == ("poisson", "gaussian")


def test_query_column_cannot_match_two_training_columns():
    params = jaxnb.fit(KEY, pd.DataFrame({"a": TOY_X[:, 0], "a ": TOY_X[:, 0]}), TOY_Y, NAIVE_BAYES)
    with pytest.raises(ValueError, match="X is missing the columns 'a '"):
        jaxnb.posterior(params, pd.DataFrame({"a": [1]}))


@parametrize_table_libraries
@pytest.mark.parametrize("likelihood", ["gaussian", "nominal"])
def test_durations_are_read_as_seconds(make_table, likelihood):
    cfg, seconds = jaxnb.naive_bayes(likelihood=likelihood), [0.5, 1, 1, 4, 5, None]
    table = make_table({"wait": [s and dt.timedelta(seconds=s) for s in seconds]})
    y, numbers = [0, 0, 0, 1, 1, 1], pd.DataFrame({"wait": seconds})
    expected = fit_and_score(numbers, y, cfg)
    np.testing.assert_allclose(fit_and_score(table, y, cfg), expected, atol=1e-6)
    np.testing.assert_allclose(fit_and_score(table, y, cfg, numbers), expected, atol=1e-6)


@pytest.mark.parametrize("make_table", [np.array, pd.DataFrame])
def test_text_in_numeric_object_column_is_rejected(make_table):
    values = np.array([[0.0], [1], [None], [Decimal(4)], [5], [6.5], ["1_0"]], object)
    with pytest.raises(ValueError, match="appears to be numeric, but contains the text '1_0'"):
        jaxnb.fit(KEY, make_table(values), np.arange(7) % 2, NAIVE_BAYES)


@slow
def test_multithreaded_encoding_of_long_frame_matches_serial_encoding(params):
    long_frame = pd.concat([FRAME] * 300)
    assert jaxnb.fit(KEY, long_frame, np.tile(Y, 300), NAIVE_BAYES).schema == params.schema
    actual = jaxnb.posterior(params, long_frame)[-80:]
    np.testing.assert_allclose(actual, jaxnb.posterior(params, FRAME), atol=1e-5)
