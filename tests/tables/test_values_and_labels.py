"""A value is parsed identically regardless of its table library, its batch and the other rows."""

import datetime as dt
import io
import warnings
from dataclasses import replace
from decimal import Decimal
from functools import cache

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import arff

import jaxnb
from jaxnb.tables.dates import to_epoch_seconds
from jaxnb.tables.schema import Categories
from tests.support import KEY, TOY_POSTERIOR, TOY_X, TOY_Y, fit_and_score

NAIVE_BAYES = jaxnb.naive_bayes()
ALTERNATING = np.arange(400) % 2


def make_frame(column_values):
    return pd.DataFrame({"x": column_values})


def predict_positive_class(column_values, y, query, cfg=NAIVE_BAYES):
    return fit_and_score(make_frame(column_values), y, cfg, make_frame(query))[:, 1]


def replace_levels(params, *values):
    schema = replace(params.schema, categories=(Categories(0, values),))
    return replace(params, schema=schema)


@pytest.mark.parametrize("n_rows", [3, 400])
@pytest.mark.parametrize("has_missing_in_training", [False, True])
def test_interval_levels_match_with_and_without_missing_values(has_missing_in_training, n_rows):
    complete, missing = (
        make_frame(pd.cut([20, 60] * 199 + [20, last], [0, 40, 80])) for last in (60, np.nan)
    )
    training_table, query = (missing, complete) if has_missing_in_training else (complete, missing)
    for table in (query[-n_rows:], pa.table(query[-n_rows:])):
        actual = fit_and_score(training_table, ALTERNATING, NAIVE_BAYES, table)
        assert actual[-3, 1] == pytest.approx(0.995, abs=1e-4)


def test_bytes_are_decoded_as_text():
    header = "@relation r\n@attribute sky {sun,rain}\n@attribute play {no,yes}\n@data\n"
    rows, _ = arff.loadarff(io.StringIO(header + "rain,no\nsun,yes\n" * 200))
    for X in (rows[["sky"]], pd.DataFrame(rows)[["sky"]]):
        actual = fit_and_score(X, rows["play"], NAIVE_BAYES, [{"sky": "sun"}, {"sky": b"sun"}])
        np.testing.assert_allclose(actual[:, 1], 201 / 202, rtol=1e-5)


@pytest.mark.parametrize(
    ("levels", "value"),
    [
        (("b'Sun'", "b'sun'"), b"sun"),
        (("(0, 40]", "(40, 80]"), pd.Interval(40.0, 80.0)),
        (("(0.0, 40.0]", "(40.0, 80.0]"), pd.Interval(40, 80)),
        (("10", "20"), 20),
        (("2024-01", "2024-02"), pd.Period("2024-02")),
        (("2024/01/05", "2024/01/06"), "2024/01/06"),
    ],
)
def test_legacy_level_spellings_match_query_values(levels, value):
    params = replace_levels(jaxnb.fit(KEY, make_frame(list("aabb")), TOY_Y, NAIVE_BAYES), *levels)
    assert jaxnb.posterior(params, make_frame([value]))[0, 1] == pytest.approx(0.75)


VECTORS_WITH_MISSING_VALUE = [
    pa.array(["a", None, "b", "b"]).dictionary_encode(),
    pa.chunked_array([pa.array(["a", None, "b", "b"]).dictionary_encode()]),
    pa.array([1, None, 2, 2]).dictionary_encode("encode"),
    pa.table({"y": pa.array([1, None, 2, 2]).dictionary_encode()}),
    pd.Series(pd.arrays.ArrowExtensionArray(pa.array([1, None, 2, 2]).dictionary_encode())),
    pl.Series(["a", None, "b", "b"], dtype=pl.Categorical),
    pl.Series([1, None, 2, 2], dtype=pl.Int128),
    np.ma.array([1, 7, 2, 2], mask=[0, 1, 0, 0]),
    np.ma.array(list("acbb"), mask=[0, 1, 0, 0]),
    [np.str_("a"), np.nan, np.str_("b"), np.str_("b")],
]


@pytest.mark.parametrize(
    "vector", VECTORS_WITH_MISSING_VALUE, ids=range(len(VECTORS_WITH_MISSING_VALUE))
)
def test_missing_label_group_or_weight_is_rejected(vector):
    with pytest.raises(ValueError, match="y has a missing label in row 1"):
        jaxnb.fit(KEY, TOY_X, vector, NAIVE_BAYES)
    with pytest.raises(ValueError, match="y has a missing label in row 1"):
        jaxnb.fit_stream(KEY, [(TOY_X, vector)], NAIVE_BAYES)
    with pytest.raises(ValueError, match="groups has a missing value in row 1"):
        jaxnb.fit(KEY, TOY_X, TOY_Y, NAIVE_BAYES, groups=vector)
    with pytest.raises(ValueError, match=r"sample_weight (is not numeric|has .* in row 1)"):
        jaxnb.fit(KEY, TOY_X, TOY_Y, NAIVE_BAYES, sample_weight=vector)


@pytest.mark.parametrize("name", ["y", "sample_weight", "groups"])
def test_fit_rejects_mismatched_index_order(name):
    X, series = pd.DataFrame(TOY_X).iloc[[2, 0, 3, 1]], pd.Series(TOY_Y + 1)
    with pytest.raises(
        ValueError, match=f"X and {name} contain the same labels in a different order"
    ):
        jaxnb.fit(KEY, X, **{"y": TOY_Y, name: series})
    expected = fit_and_score(TOY_X[X.index], TOY_Y[X.index], NAIVE_BAYES, [[2.4]])
    np.testing.assert_array_equal(
        fit_and_score(X, series.loc[X.index], NAIVE_BAYES, [[2.4]]), expected
    )


def test_calibrate_rejects_mismatched_index_order():
    with pytest.raises(ValueError, match="same labels in a different order"):
        jaxnb.calibrate(
            jaxnb.fit(KEY, TOY_X, TOY_Y, NAIVE_BAYES), pd.DataFrame(TOY_X)[::-1], pd.Series(TOY_Y)
        )


@pytest.mark.parametrize("other_records", [[], [{"a": 1, "b": 2}], [{"id": 7, "b": 2, "a ": 1}]])
def test_absent_record_key_is_a_missing_value(other_records):
    params = jaxnb.fit(KEY, pd.DataFrame({"a": TOY_X[:, 0], "b": [3, 1, 8, 9]}), TOY_Y, NAIVE_BAYES)
    actual = jaxnb.posterior(params, [{"a": 2.4}, *other_records])
    assert actual[0, 1] == pytest.approx(TOY_POSTERIOR, abs=1e-5)
    with pytest.raises(
        ValueError, match="is missing the columns 'b' in a record with the unknown keys"
    ):
        jaxnb.posterior(params, [{"a": 2.4, "bb": 1}, *other_records])


def test_inconsistent_record_key_case_is_rejected():
    with pytest.raises(ValueError, match="keys 'Age', 'age'"):
        jaxnb.fit(KEY, [{"age": 0}, {"age": 1}, {"Age": 4}, {"age": 5}], TOY_Y, NAIVE_BAYES)


@pytest.mark.parametrize(
    "marker", ["n/a", "NaN", "NA", "null", "?", "#N/A", " N/A ", "#VALUE!", "#DIV/0!"]
)
def test_missing_markers_apply_only_to_numeric_columns(marker):
    y = [*TOY_Y, 0, 1]
    actual = predict_positive_class(["0", "1", "4", "5", marker, marker], y, ["2.4", marker])
    np.testing.assert_allclose(actual, [TOY_POSTERIOR, 0.5], atol=1e-5)
    assert predict_positive_class(["EU", "EU", marker, marker], TOY_Y, [marker]) == pytest.approx(
        0.75
    )


@pytest.mark.parametrize(
    "text",
    [
        *("2024/01/25 15:04", "2024.1.25 3:04 PM", "25 Jan 2024 15:04:00", "25-JAN-24 15:04"),
        *("January 25th, 2024, 3:04pm", "Thu, 25 Jan 2024 16:04:00 +0100", "25.01.2024 15:04"),
        *("1/25/2024 15:04", "1/25/24 15:04", "2024-01-25T15:04:00Z", "25Jan2024 15:04 UTC"),
    ],
)
def test_date_formats_are_parsed(text):
    assert to_epoch_seconds(text) == dt.datetime(2024, 1, 25, 15, 4, tzinfo=dt.UTC).timestamp()


@pytest.mark.parametrize("text", ["01/02/2024", "25/01/24", "31/02/2024", "1.13.10", "May", "2-3"])
def test_ambiguous_or_invalid_dates_are_not_parsed(text):
    assert to_epoch_seconds(text) is None


@pytest.mark.parametrize("date_format", ["%Y/%m/%d", "%d %b %Y", "%d/%m/%Y", "%m/%d/%Y"])
def test_text_dates_use_the_field_order_from_training(date_format, tmp_path):
    days = pd.Timestamp("2024-01-30") + pd.to_timedelta(TOY_X[:, 0], "D")
    jaxnb.save(
        tmp_path / "model",
        jaxnb.fit(KEY, make_frame(days.strftime(date_format)), TOY_Y, NAIVE_BAYES),
    )
    query = make_frame([dt.datetime(2024, 2, 1, 9, 36).strftime(f"{date_format} %H:%M")])
    actual = jaxnb.posterior(jaxnb.load(tmp_path / "model"), query)
    assert actual[0, 1] == pytest.approx(TOY_POSTERIOR, abs=1e-5)


def test_months_and_times_are_parsed_from_text():
    assert to_epoch_seconds("02/2024") == to_epoch_seconds("2024-02-01")
    actual = predict_positive_class(["00:00", "01:00", "4:00", "05:00:00"], TOY_Y, ["2:24 AM"])
    assert actual == pytest.approx(TOY_POSTERIOR, abs=1e-5)
    with pytest.raises(ValueError, match="mixes numbers with times, such as '08:00'"):
        jaxnb.fit(KEY, make_frame(["1", "2", "3", "08:00"]), TOY_Y, NAIVE_BAYES)


@pytest.mark.parametrize(
    ("year", "message"), [(55, "cannot be parsed unambiguously"), (35, "an ambiguous century")]
)
def test_ambiguous_century_is_rejected(year, message):
    with pytest.raises(ValueError, match=message):
        jaxnb.fit(KEY, make_frame([f"25/01/{year}", "13/12/71"] * 2), TOY_Y, NAIVE_BAYES)


def test_two_digit_years_near_2000_are_parsed():
    column_values = ["25/01/98", "25/01/99", "25/01/02", "25/01/03"]
    np.testing.assert_allclose(
        predict_positive_class(column_values, TOY_Y, ["25/01/1998", "25/01/03"]), [0, 1], atol=1e-5
    )
    with pytest.raises(ValueError, match="but contains '25/01/55'"):
        predict_positive_class(column_values, TOY_Y, ["25/01/55"])


def test_query_with_different_date_order_is_rejected():
    with pytest.raises(ValueError, match="dates, such as 31/01/2024, but contains '01/25/2024'"):
        predict_positive_class([f"{day}/01/2024" for day in (1, 2, 25, 26)], TOY_Y, ["01/25/2024"])


@pytest.mark.parametrize("variant", ["ｇｏｏｄ", "good\u200b"])
def test_labels_that_differ_in_unicode_form_are_rejected(variant):
    with pytest.raises(ValueError, match=r"y has the labels 'good', .* differ only in"):
        jaxnb.fit(KEY, TOY_X, ["bad", "bad", "good", variant])
    assert predict_positive_class(
        ["bad", "bad", "good", "good"], TOY_Y, [variant]
    ) == pytest.approx(0.75)


def test_integer_text_is_numeric():
    column_values, y = ["10", "80", "20", "90"] * 100, ALTERNATING
    np.testing.assert_allclose(
        predict_positive_class(column_values, y, ["85", "15"]), [1, 0], atol=1e-6
    )


LETTERS = list("dbface")  # The level order differs from the alphabetical order.
ORDERED = {
    "pandas": lambda column_values: make_frame(
        pd.Categorical(column_values, LETTERS, ordered=True)
    ),
    "polars": lambda column_values: pl.DataFrame(
        {"x": pl.Series(column_values, dtype=pl.Enum(LETTERS))}
    ),
    "arrow from polars": lambda column_values: pa.table(ORDERED["polars"](column_values)),
    "arrow": lambda column_values: pa.table(ORDERED["pandas"](column_values)),
    "pandas on arrow": lambda column_values: ORDERED["arrow"](column_values).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
}


@pytest.mark.parametrize("make_table", ORDERED.values(), ids=ORDERED)
def test_ordered_levels_keep_their_order(make_table):
    column_values = [LETTERS[i] for i in (0, 3, 2, 5)] * 100
    params = jaxnb.fit(KEY, make_table(column_values), ALTERNATING, NAIVE_BAYES)
    assert params.schema.categories == (Categories(0, tuple(LETTERS), ordered=True),)
    assert params.schema.blocks[0].ordered
    actual = jaxnb.posterior(params, make_table(LETTERS))
    np.testing.assert_allclose(
        actual,
        fit_and_score(make_frame(column_values), ALTERNATING, NAIVE_BAYES, make_frame(LETTERS)),
    )


def test_forest_uses_order_of_level_absent_from_training():
    make_table, cfg = ORDERED["pandas"], jaxnb.random_forest(n_members=4)
    X = make_table([LETTERS[i] for i in (0, 3, 2, 5)] * 100)
    actual = fit_and_score(X, ALTERNATING, cfg, make_table([LETTERS[1], LETTERS[4]]))
    np.testing.assert_allclose(actual[:, 1], [0, 1], atol=0.02)


def test_ordered_codes_are_encoded_under_jit():
    params = jaxnb.fit(
        KEY, make_frame(pd.Categorical([9, 9, 2, 2], [9, 5, 2], ordered=True)), TOY_Y, NAIVE_BAYES
    )
    actual = jax.jit(jaxnb.posterior)(params, np.array([[9.0], [5], [2], [7]]))
    np.testing.assert_allclose(actual[:, 1], [0.25, 0.5, 0.75, 0.5], atol=1e-6)


def test_periods_are_read_as_dates():
    days = pd.PeriodIndex([pd.Period("2024-01-01", "D") + int(n) for n in TOY_X[:, 0]])
    assert predict_positive_class(days, TOY_Y, ["2024-01-03 09:36"]) == pytest.approx(
        TOY_POSTERIOR, abs=1e-5
    )


@pytest.mark.parametrize(
    "X",
    [
        TOY_X.astype(">f8"),
        pd.DataFrame(TOY_X.astype(">f8")),
        pl.DataFrame({"x": pl.Series([0, 1, 4, 5], dtype=pl.Int128)}),
        pl.DataFrame({"^a$": TOY_X[:, 0]}),
    ],
    ids=range(4),
)
def test_big_endian_int128_and_regex_named_columns_are_read(X):
    actual = fit_and_score(X, TOY_Y.astype(">i4"), NAIVE_BAYES, [[2.4]])
    assert actual[0, 1] == pytest.approx(TOY_POSTERIOR, abs=1e-5)


def test_column_with_only_unseen_levels_warns_once():
    X = pd.DataFrame({"plan": list("aabb"), "x": TOY_X[:, 0]})
    params, query = (
        jaxnb.fit(KEY, X, TOY_Y, NAIVE_BAYES),
        pd.DataFrame({"plan": ["c", None] * 10, "x": 1}),
    )
    with pytest.warns(
        UserWarning, match="No category in the columns 'plan' matches a training level"
    ) as recorded_warnings:
        jaxnb.posterior(params, query)
    assert len(recorded_warnings) == 1
    with warnings.catch_warnings(action="error"):
        jaxnb.posterior(params, query[1:])
        jaxnb.posterior(params, query.assign(plan=None))
        jaxnb.posterior(params, query.assign(plan=["a"] + 19 * ["c"]))
        longer = pd.concat([X.assign(plan=None), query])
        jaxnb.fit(KEY, longer, np.arange(24) % 2, NAIVE_BAYES, sample_weight=np.arange(24) < 4)


# Three values of each kind, with its dtypes in Arrow, in pandas, in Polars and in NumPy.
STEPS = (0, 1, 3)
KINDS = {
    "float": ([0.5, 1.5, 4.0], pa.float32(), ["Float64", "Sparse"], pl.Float32, ">f8"),
    "int": ([1, 2, 7], pa.uint8(), ["Int64"], pl.Int128, "i2"),
    "long code": ([2**60 + n for n in STEPS], pa.int64(), ["Int64"], pl.Int128, "i8"),
    "decimal": ([Decimal(n) / 2 for n in STEPS], pa.decimal128(5, 1), [], pl.Decimal(5, 1), "O"),
    "bool": ([False, True, True], pa.bool_(), ["boolean"], pl.Boolean, "?"),
    "text": (["a", "NA", "ç"], pa.string_view(), ["string[python]"], pl.Categorical, "U2"),
    "bytes": ([b"a", b"b", b"c"], pa.large_binary(), [], pl.Binary, "S1"),
    "time": ([dt.time(n) for n in STEPS], pa.time32("s"), [], pl.Time, "O"),
    "duration": ([dt.timedelta(n) for n in STEPS], pa.duration("s"), ["m8[ns]"], None, "m8[ns]"),
    "date": (
        [dt.datetime(2024, 1, 1 + n) for n in STEPS],
        pa.timestamp("ms", "Asia/Tokyo"),
        ["M8[ns]", "datetime64[ns, UTC]", "period[D]"],
        pl.Date,
        "M8[ns]",
    ),
}
LEVELS = np.array([0, 0, 1, 0, 2, 1, 2, 2])


def make_tables(kind, column_values):
    """Return the same table in each library and dtype. Its second column is all missing."""
    values, arrow_dtype, pandas_dtypes, polars_dtype, numpy_dtype = KINDS[kind]
    base_array = pa.array(column_values, pa.array(values).type)
    arrays = [
        base_array,
        base_array.cast(arrow_dtype),
        *map(base_array.dictionary_encode, ("mask", "encode")),
    ]
    missing, objects = [np.nan] * len(column_values), pd.Series(column_values, dtype=object)
    filled = np.array(
        [values[0] if value is None else value for value in column_values], numpy_dtype
    )
    masked = np.ma.array(np.rec.fromarrays([filled, missing], names="^x$,z").view(np.ndarray))
    masked["^x$"][objects.isna()] = np.ma.masked
    columns = [(pa.table, pa.chunked_array([a[:1], a[1:]])) for a in arrays]
    columns += [(pa.record_batch, base_array), (pl.DataFrame, pl.from_arrow(base_array))]
    columns += (
        [(pl.DataFrame, pl.from_arrow(base_array).cast(polars_dtype))] if polars_dtype else []
    )
    columns += [(pd.DataFrame, pd.arrays.ArrowExtensionArray(arrays[i])) for i in (0, 2, 3)]
    columns += [
        (pd.DataFrame, objects.astype(dtype)) for dtype in (object, "category", *pandas_dtypes)
    ]
    return [
        *(make_table({"^x$": column, "z": missing}) for make_table, column in columns),
        masked,
        [{"^x$": value} for value in column_values],
        np.array([column_values, missing], object).T,
    ]


@cache
def fit_reference(kind, is_nominal):
    """Return the config, the model, and the posteriors of the three values and a missing value."""
    values = KINDS[kind][0]
    likelihood = "nominal" if is_nominal else "gaussian"
    cfg = jaxnb.naive_bayes(likelihood={"^x$": likelihood, "z": "gaussian"})
    records = [{"^x$": value, "z": None} for value in [*(values[i] for i in LEVELS), None]]
    params = jaxnb.fit(KEY, records, np.arange(9) // 4 % 2, cfg)
    expected = np.concatenate([jaxnb.posterior(params, [{"^x$": c}]) for c in [*values, None]])
    assert expected[0, 1] < expected[3, 1] < expected[2, 1]
    return cfg, params, expected


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=4), st.booleans(), st.booleans())
def test_posterior_is_independent_of_table_format_and_other_rows(kind, rows, is_long, is_nominal):
    is_nominal |= kind in ("long code", "text", "bytes")
    _, params, expected = fit_reference(kind, is_nominal)
    rows = rows * (1200 // len(rows) if is_long else 1)
    column_values = [[*KINDS[kind][0], None][row] for row in rows]
    for index, table in enumerate(make_tables(kind, column_values)):
        actual = jaxnb.posterior(params, table)
        np.testing.assert_allclose(actual, expected[rows], atol=1e-5, err_msg=f"table {index}")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("n_repeats", [1, 150])
def test_schema_is_independent_of_table_format(kind, n_repeats):
    cfg, params, _ = fit_reference(kind, kind in ("long code", "text", "bytes"))
    column_values = [*(KINDS[kind][0][i] for i in LEVELS), None] * n_repeats
    for table in make_tables(kind, column_values)[:-2]:
        assert jaxnb.fit(KEY, table, np.arange(len(column_values)) % 2, cfg).schema == params.schema
