"""Raw values of binned columns, numbers as text, label spellings and singleton levels."""

import enum
import io
import warnings

import jax
import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest

import jaxnb
from jaxnb import stream
from jaxnb.sklearn import BaggedNBClassifier
from jaxnb.sklearn.weights import apply_class_weight
from jaxnb.training.arguments import read_examples, read_held_out_examples, read_query
from tests.support import KEY, TOY_POSTERIOR, TOY_X, TOY_Y, slow

NAIVE_BAYES = jaxnb.naive_bayes()
ALTERNATING = np.arange(40) % 2


def make_frame(values):
    return pd.DataFrame({"x": values})


def make_batches(X, y, batch_size):
    return [
        (X[start : start + batch_size], y[start : start + batch_size])
        for start in range(0, len(y), batch_size)
    ]


def save_and_load(params, directory):
    jaxnb.save(directory / "model", params)
    return jaxnb.load(directory / "model")


AGES = pd.Series(np.arange(1.0, 81))
DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(AGES, "D")
BINNED_COLUMNS = {
    "cut": (AGES, pd.cut(AGES, [0, 20, 40, 80])),
    "closed left": (AGES, pd.cut(AGES, [-np.inf, 20, 40, np.inf], right=False)),
    "qcut": (AGES, pd.qcut(AGES, 4)),
    "dates": (DAYS, pd.cut(DAYS, pd.date_range("2024-01-01", periods=4, freq="30D"))),
    "time zone": (DAYS.dt.tz_localize("Asia/Tokyo"), pd.qcut(DAYS.dt.tz_localize("Asia/Tokyo"), 3)),
    "durations": (DAYS - DAYS[0], pd.cut(DAYS - DAYS[0], 3)),
}


@pytest.mark.parametrize("via_csv", [False, True])
@pytest.mark.parametrize("name", BINNED_COLUMNS)
def test_raw_values_score_as_their_intervals(name, via_csv, tmp_path):
    raw, binned = map(make_frame, BINNED_COLUMNS[name])
    if via_csv:
        binned = pd.read_csv(io.StringIO(binned.to_csv(index=False)))
    params = save_and_load(jaxnb.fit(KEY, binned, AGES > 30, NAIVE_BAYES), tmp_path)
    expected = jaxnb.posterior(params, binned)
    assert np.ptp(expected[:, 1]) > 0.8
    with warnings.catch_warnings(action="error"):
        for query in (raw, raw.astype(object), raw.astype(str)):
            np.testing.assert_array_equal(jaxnb.posterior(params, query), expected)
    assert jaxnb.drift(params, raw).unseen[0] == 0


@pytest.mark.parametrize("right", [False, True])
def test_interval_codes_match_pandas_on_edges_and_outside(right):
    edges, query = [0, 20, 40, 80], np.array([-1, 0, 0.5, 20, 40, 79, 80, 81, np.nan])
    params = jaxnb.fit(KEY, make_frame(pd.cut(AGES, edges, right=right)), AGES > 30, NAIVE_BAYES)
    expected = pd.cut(query, edges, right=right, labels=False)
    for read in (read_query, jax.jit(read_query)):
        np.testing.assert_array_equal(read(params, query[:, None])[:, 0], expected)


def test_raw_values_match_intervals_mixed_with_text_level():
    X = make_frame(["(0,40]", "(40,80]", "unknown", "unknown"])
    matrix = read_query(jaxnb.fit(KEY, X, TOY_Y, NAIVE_BAYES), make_frame([40, 41, 90]))
    np.testing.assert_array_equal(matrix[:, 0], [0, 1, np.nan])


PRICES = np.random.default_rng(0).lognormal(9, 0.6, 6000).astype(int)


@pytest.mark.parametrize("y", [PRICES, PRICES // 5, 100.0 * PRICES, PRICES[:100]], ids=range(4))
def test_numeric_target_is_rejected(y):
    X = np.zeros((len(y), 1))
    with pytest.raises(ValueError, match=r"regression target.* categorical dtype.* n_classes="):
        jaxnb.fit(KEY, X, y, NAIVE_BAYES)
    with pytest.raises(ValueError, match="regression target"):
        BaggedNBClassifier().fit(X, y)
    n_classes = len(set(y))
    for labels, cfg in [
        (pd.Categorical(y), NAIVE_BAYES),
        (y, jaxnb.naive_bayes(n_classes=n_classes)),
    ]:
        assert len(read_examples(X, labels, cfg).schema.labels) == n_classes


@pytest.mark.parametrize("y", [np.arange(9000) // 3, np.arange(9000) // 3 * 17, PRICES[:10]])
def test_small_classes_and_tiny_tables_are_accepted(y):
    assert len(read_examples(np.zeros((len(y), 1)), y, NAIVE_BAYES).schema.labels) == len(set(y))


@slow
def test_stream_checks_class_sizes_over_all_batches():
    X = np.arange(180.0)[:, None]
    assert (
        len(jaxnb.fit_stream(KEY, make_batches(X, np.arange(180) % 60, 60), NAIVE_BAYES).classes)
        == 60
    )
    with pytest.raises(ValueError, match="regression target"):
        jaxnb.fit_stream(KEY, make_batches(X, PRICES[:180], 60), NAIVE_BAYES)


@pytest.mark.parametrize(
    ("label", "variant"),
    [("good", "good "), ("good", " good"), ("café", "cafe\u0301"), ("so so", "so\xa0so")],
)
def test_label_variants_are_one_class(label, variant):
    y = ["bad", "bad", variant, label]
    first, second = (TOY_X[:3], y[:3]), (TOY_X[3:], y[3:])
    states = [stream.update(stream.start(KEY, NAIVE_BAYES), *batch) for batch in (first, second)]
    for params in (
        jaxnb.fit(KEY, TOY_X, y, NAIVE_BAYES),
        jaxnb.fit_stream(KEY, [first, second], NAIVE_BAYES),
        jaxnb.fit_stream(KEY, [second, first], NAIVE_BAYES),
        stream.finish(stream.merge(*states)),
    ):
        assert params.classes.tolist() == ["bad", label]
        assert jaxnb.posterior(params, [[2.4]])[0, 1] == pytest.approx(TOY_POSTERIOR, abs=1e-5)
    np.testing.assert_array_equal(read_held_out_examples(TOY_X, y, params.schema).y, TOY_Y)
    declared = read_examples(TOY_X, pd.Categorical(y), NAIVE_BAYES)
    assert declared.schema.labels.to_array()[declared.y].tolist() == y
    np.testing.assert_array_equal(read_held_out_examples(TOY_X, y, declared.schema).y, declared.y)


def test_score_and_class_weight_match_label_variants():
    y = ["a", "a", "b", "b "]
    assert BaggedNBClassifier(bootstrap="none", random_state=0).fit(TOY_X, y).score(TOY_X, y) == 1
    np.testing.assert_array_equal(apply_class_weight({"b ": 3}, y, None), [1, 1, 3, 3])


def test_label_with_single_spelling_is_not_normalized():
    assert jaxnb.fit(KEY, TOY_X, ["a ", "a ", "b", "b"], NAIVE_BAYES).classes.tolist() == [
        "a ",
        "b",
    ]


def test_partial_fit_matches_label_variants_to_classes():
    estimator = BaggedNBClassifier(n_members=1, bootstrap="none", random_state=0)
    estimator.partial_fit(TOY_X, ["a", "a", " b", " b"], classes=["a", "b"])
    assert estimator.predict(TOY_X).tolist() == ["a", "a", "b", "b"]


@pytest.mark.parametrize(
    ("label", "typo"),
    [
        *(("good", typo) for typo in ("good.", "Good!", "good ,", "good\0", "**good**", '"good"')),
        (">50K", ">50K."),
        ("not spam", "not_spam"),
    ],
)
def test_labels_that_differ_in_punctuation_are_rejected(label, typo):
    X, y = np.zeros((40, 1)), 20 * ["bad"] + 19 * [label] + [typo]
    with pytest.raises(ValueError, match="differ only in case, punctuation"):
        jaxnb.fit(KEY, X, y, NAIVE_BAYES)
    with pytest.raises(ValueError, match="differ only in case, punctuation"):
        jaxnb.fit_stream(KEY, make_batches(X, y, 39), NAIVE_BAYES)
    assert len(read_examples(X, pd.Categorical(y), NAIVE_BAYES).schema.labels) == 3


@pytest.mark.parametrize(
    "text",
    [
        "A+ A- A",
        "C C++ C#",
        "<=50K >50K",
        "1 -1",
        ".5 5",
        ". , ? !",
        "1.1 11 1-1",
        "A A' A*",
        "* ** ***",
    ],
)
def test_labels_that_differ_in_signs_are_accepted(text):
    y = text.split()
    assert read_examples(np.zeros((len(y), 1)), y, NAIVE_BAYES).schema.labels.values == tuple(
        sorted(y)
    )


AMOUNTS = np.array([-1234567.5, 0.25, 1010.12, 12.0])


@pytest.mark.parametrize(
    ("separator", "decimal_mark"),
    [(",", "."), ("", ","), (".", ","), (" ", ","), ("\u202f", ","), ("'", "."), ("\xa0", ".")],
)
def test_formatted_numbers_are_read(separator, decimal_mark, tmp_path):
    translation = str.maketrans({",": separator, ".": decimal_mark})
    X = make_frame([*(f"{amount:,}".translate(translation) for amount in AMOUNTS), "n/a"])
    y = [*TOY_Y, 0]
    np.testing.assert_array_equal(read_examples(X, y, NAIVE_BAYES).matrix[:, 0], [*AMOUNTS, np.nan])
    for params in (
        jaxnb.fit(KEY, X, y, NAIVE_BAYES),
        jaxnb.fit_stream(KEY, make_batches(X, y, 3), NAIVE_BAYES),
    ):
        matrix = read_query(save_and_load(params, tmp_path), make_frame(["1,234", "1.234", 1.234]))
        expected = [1234, 1.234] if decimal_mark == "." else [1.234, 1234]
        np.testing.assert_array_equal(matrix[:, 0], [*expected, 1.234])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1 234", "−5"], [1234, -5]),
        (["12,34,567", "1,234"], [1234567, 1234]),
        (["0,125", "1,234"], [0.125, 1.234]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1.234", "2.500.000"], [1234, 2500000]),
    ],
)
def test_unambiguous_number_format_is_inferred(texts, expected):
    np.testing.assert_array_equal(
        read_examples(make_frame(texts), [0, 1], NAIVE_BAYES).matrix[:, 0], expected
    )
    params = jaxnb.fit(KEY, make_frame(TOY_X[:, 0]), TOY_Y, NAIVE_BAYES)
    np.testing.assert_array_equal(read_query(params, make_frame(texts))[:, 0], expected)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["1,234", "12"], r"'x' has an ambiguous decimal mark: '1,234' could be 1234 or 1\.234"),
        (["1.5", "1,5"], r"'x' mixes decimal marks, as in '1\.5', '1,5'"),
    ],
)
def test_ambiguous_numbers_are_rejected(texts, message):
    for cfg in (NAIVE_BAYES, jaxnb.naive_bayes(likelihood={"x": "gaussian"})):
        with pytest.raises(ValueError, match=message):
            jaxnb.fit(KEY, make_frame(texts), [0, 1], cfg)
    with pytest.raises(ValueError, match=message):
        jaxnb.posterior(
            jaxnb.fit(KEY, make_frame(TOY_X[:, 0]), TOY_Y, NAIVE_BAYES), make_frame(texts)
        )


def test_stream_keeps_its_decimal_mark():
    def start_stream(texts):
        return stream.update(stream.start(KEY, NAIVE_BAYES), make_frame(texts), [0, 1])

    comma, point = start_stream(["0,0", "4.000,0"]), start_stream(["1.000", "5.000"])
    params = stream.finish(stream.update(comma, make_frame(["1.000", "5.000"]), [0, 1]))
    assert jaxnb.posterior(params, [[2400]])[0, 1] == pytest.approx(TOY_POSTERIOR, abs=1e-5)
    with pytest.raises(
        ValueError, match=r"must contain numbers such as 1,010\.12, but contains '1,5'"
    ):
        stream.update(point, make_frame(["1,5"]), [0])
    with pytest.raises(ValueError, match="decimal mark ',' in one batch"):
        stream.merge(comma, point)


@pytest.mark.parametrize(
    ("level", "variants"),
    [
        ("New\xa0York", ["New York", "new york", " New  York"]),
        ("New\tYork", ["New York\r\n", "New\xa0York"]),
        ("New \t York\n", ["New York"]),
        ("New York\n", ["NEW YORK"]),
        ("Cafe\u0301", ["Café", "CAFE\u0301"]),
        (pd.Interval(0.0, 40.0), ["(0, 40]"]),
        (pd.Timestamp("2024-01-05 08:00"), []),
    ],
    ids=range(7),
)
def test_onnx_matches_training_spellings(level, variants, tmp_path):
    X = make_frame(pd.Categorical(["other", level] * 20))
    jaxnb.onnx.export(path := tmp_path / "model.onnx", jaxnb.fit(KEY, X, ALTERNATING, NAIVE_BAYES))
    query = np.array([str(level), *variants, "unseen", "\t"], object)
    (posterior,) = onnxruntime.InferenceSession(path).run(["posterior"], {"x": query})
    np.testing.assert_allclose(posterior[:-2, 1], 21 / 22, atol=1e-5)
    np.testing.assert_allclose(posterior[-2:, 1], 0.5, atol=1e-5)


def test_original_values_are_preserved_by_streams_and_files(tmp_path):
    X, y = make_frame(["b", "c\n", "b ", "c\n", "a", "b\t"]), ALTERNATING[:6]
    states = [
        stream.update(stream.start(KEY, NAIVE_BAYES), *batch) for batch in make_batches(X, y, 2)
    ]
    merged = stream.finish(stream.merge(states[2], stream.merge(*states[:2])))
    streamed = jaxnb.fit_stream(KEY, make_batches(X, y, 2), NAIVE_BAYES)
    for params in (jaxnb.fit(KEY, X, y, NAIVE_BAYES), merged, streamed):
        (categories,) = save_and_load(params, tmp_path).schema.categories
        originals = [set(categories.get_original_values(code)) for code in range(3)]
        assert originals == [{"a"}, {"b", "b ", "b\t"}, {"c\n"}]


def test_original_values_do_not_affect_equality():
    models = [jaxnb.fit(KEY, make_frame([a, a, "b", "b"]), TOY_Y, NAIVE_BAYES) for a in ("a", "a ")]
    assert models[0].schema == models[1].schema
    assert jaxnb.posterior(jaxnb.concatenate(models), [["b"]])[0, 1] == pytest.approx(0.75)


def test_original_values_omit_types_that_cannot_be_saved(tmp_path):
    levels = list(enum.Enum("Size", "SMALL LARGE"))
    X = make_frame([levels[label] for label in TOY_Y])
    params = save_and_load(jaxnb.fit(KEY, X, TOY_Y, NAIVE_BAYES), tmp_path)
    np.testing.assert_array_equal(jaxnb.predict(params, X), TOY_Y)


def make_surname_table():
    rng = np.random.default_rng(0)
    surnames = [f"surname {index}" for index in range(1141)]
    X = pd.DataFrame(
        {
            "mixed": pd.Categorical([*surnames, *["Smith ", "Jones"] * 100]),
            "unique": pd.Categorical([f"surname {index}\n" for index in range(1341)]),
        }
    )
    return X, np.r_[rng.integers(2, size=1141), np.arange(200) % 2]


@pytest.mark.parametrize("preset", [jaxnb.additive, jaxnb.blend])
def test_schema_drops_singleton_levels(preset):
    X = pl.DataFrame(
        {
            "town": ["a ", "b", "c ", "c", "d", "d", None],
            "grade": pl.Series([*"aaaaaab"], dtype=pl.Enum([*"abc"])),
            "flag": [True, *[False] * 6],
        }
    )
    weight = [1, 1, 1, 1, 1, 0, 1]
    town, grade, flag = read_examples(X, ALTERNATING[:7], preset(), weight).schema.categories
    assert (town.values, grade.values, flag.values) == (("c", None), (*"abc",), (False, True))
    assert {value for _, value in town.original_values} == {"c", "c "}
    assert read_examples(X, ALTERNATING[:7], NAIVE_BAYES).schema.categories[0].values == (*"abcd",)


@slow
@pytest.mark.parametrize("preset", [jaxnb.additive, jaxnb.blend])
def test_singleton_level_is_neither_stored_nor_scored(preset, tmp_path):
    X, y = make_surname_table()
    with warnings.catch_warnings(action="error"):
        params = save_and_load(jaxnb.fit(KEY, X, y, preset()), tmp_path)
        posterior = np.asarray(jaxnb.posterior(params, X))
    assert b"surname" not in (tmp_path / "model").read_bytes()
    unseen = jaxnb.posterior(params, [{"mixed": "new", "unique": "new"}])
    np.testing.assert_allclose(posterior[:1141], np.repeat(unseen, 1141, axis=0), atol=1e-6)
    np.testing.assert_array_equal(posterior[1141:].argmax(1), y[1141:])
    jaxnb.onnx.export(path := tmp_path / "model.onnx", params)
    inputs = {name: X[name].to_numpy(object) for name in X}
    (exported,) = onnxruntime.InferenceSession(path).run(["posterior"], inputs)
    np.testing.assert_allclose(exported, posterior, atol=1e-4)
    if preset is jaxnb.additive:
        assert "surname" not in f"{jaxnb.scorecard(params)}{jaxnb.summary(params)}"
        assert "surname" not in jaxnb.sql.export(params, "people")
        assert "surname" not in str(jaxnb.make_points_table(params, X, y))


@slow
def test_drift_and_cross_validation_account_for_dropped_levels():
    X, y = make_surname_table()
    X.loc[:9, "mixed"] = None
    result = jaxnb.drift(jaxnb.fit(KEY, X, y, jaxnb.additive()), X)
    np.testing.assert_allclose(result.training_missing, [10 / 1341, 0], atol=1e-6)
    np.testing.assert_allclose(result.training_unseen, [1131 / 1341, 1], atol=1e-6)
    np.testing.assert_allclose(result.change, 0, atol=1e-6)
    assert "(100.0% unseen in training)" in repr(result)

    rows = np.arange(1341)
    X["mixed"] = pd.Categorical(np.where(rows < 1141, rows // 2, 2000 + y))
    train, test = rows[(rows % 2 == 0) | (rows > 1141)], rows[1:1141:2]
    folds = jaxnb.cross_validate(KEY, X, y, jaxnb.additive(), [(train, test)])
    assert np.ptp(folds.posterior[test, 1]) < 1e-6


@pytest.mark.parametrize(
    ("weight", "expected"), [([500, 1, 1, 1], "ac"), ([5, 5, 1, 1], "c"), ([2.5, 1, 1, 1], "c")]
)
def test_frequency_weights_count_as_rows_of_a_level(weight, expected):
    schema = read_examples(make_frame([*"abcc"]), TOY_Y, jaxnb.additive(), weight).schema
    assert schema.categories[0].values == (*expected,)
