"""Points, weight of evidence and information value, against pandas."""

import pickle

import numpy as np
import pandas as pd
import pytest

import jaxnb
from jaxnb.evaluate.reasons import truncate_text
from tests.inspection.test_editing import LATENT, X, Y
from tests.support import KEY, assert_close, mark_slow_after

QUERY = X[:400].assign(home=X["home"][:400].mask(X.index[:400] % 9 == 0, "<boat>"))


CONFIGS = {
    "budget": jaxnb.additive([("age", "home")], max_total_bins=40, special_values={"age": [40]}),
    "two members": jaxnb.additive(n_members=2),
}


@pytest.fixture(scope="module", params=mark_slow_after(CONFIGS))
def params(request):
    return jaxnb.fit(KEY, X, Y, request.param)


def match_rows(rows, cells):
    is_match = pd.Series(True, rows.index)
    for column, condition in cells.items():
        values = rows[column]
        if "one_of" in condition:
            is_match &= values.isin(condition["one_of"]) | (
                values.isna() & (None in condition["one_of"])
            )
        else:
            low, high = condition["above"], condition["up_to"]
            is_match &= values > (-np.inf if low is None else low)
            is_match &= values <= (np.inf if high is None else high)
            is_match &= ~values.isin(condition.get("except", []))
    return is_match


def test_points_and_statistics_match_pandas(params):
    table = jaxnb.make_points_table(params, QUERY, Y[:400], base_score=500, base_odds=19, pdo=40)
    actual, scorecard = pd.DataFrame(table.records()), pd.DataFrame(jaxnb.scorecard(params))
    assert "age × home" in set(actual["term"])
    pd.testing.assert_frame_equal(actual[["term", "bin"]], scorecard[["term", "bin"]])

    points = -40 / np.log(2) * scorecard["points"].str["yes"]
    points[0] += 500 - 40 * np.log2(19)
    np.testing.assert_array_equal(actual["points"], points.round())
    assert actual["points"].dtype.kind == "i"

    is_match = pd.DataFrame([match_rows(QUERY, cells) for cells in scorecard["cells"]])
    counts = is_match.astype(float) @ pd.get_dummies(Y[:400]).astype(float)
    fractions = counts.replace(0, 0.5) / counts.loc[0]
    has_rows = counts.sum(axis=1) > 0
    woe = np.log(fractions["no"] / fractions["yes"]).where(has_rows, 0)
    iv = (fractions["no"] - fractions["yes"]) * woe
    np.testing.assert_array_equal(actual["count"], counts.sum(axis=1))
    assert_close(actual["event_rate"], counts["yes"] / counts.sum(axis=1), 1e-12)
    assert_close(actual[["woe", "iv"]], np.c_[woe, iv], 1e-12)
    assert table.information_values == pytest.approx(dict(iv[1:].groupby(actual["term"]).sum()))
    np.testing.assert_array_equal(table.score(QUERY), actual["points"] @ is_match.astype(int))


def test_score_follows_the_odds_up_to_rounding(params):
    table = pickle.loads(pickle.dumps(jaxnb.make_points_table(params, X, Y)))
    posterior = jaxnb.posterior(params, QUERY)
    expected = 600 + 20 * np.log2(posterior[:, 0] / posterior[:, 1] / 50)
    assert_close(table.score(QUERY), expected, 0.5 * (1 + len(table.information_values)))
    assert table.score(QUERY[:0]).shape == (0,)


def test_table_prints_every_record_and_escapes_html():
    rows = X.rename(columns={"home": "<b>"})
    table = jaxnb.make_points_table(jaxnb.fit(KEY, rows, Y, jaxnb.additive(pairs=False)), rows, Y)
    lines = repr(table).splitlines()[2:]
    for record, line in zip(table.records(), lines, strict=False):
        assert record["bin"] in line
        assert f" {record['points']} " in line
    assert "&lt;b&gt;" in table._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pdo": 0}, "pdo is 0. Pass a positive number"),
        ({"base_odds": -1}, "base_odds is -1"),
        ({"base_score": "600"}, "base_score is '600'"),
        ({"y": ["no"] * len(X)}, "y has only one class"),
    ],
)
def test_invalid_arguments_are_named(params, options, message):
    with pytest.raises(ValueError, match=message):
        jaxnb.make_points_table(params, X, **{"y": Y} | options)


@pytest.mark.parametrize(
    ("y", "cfg", "offset", "message"),
    [
        (X["late"], jaxnb.additive(pairs=False), None, "requires two classes, but params has 3"),
        (LATENT, jaxnb.additive(loss="squared_error"), None, "make_points_table.*numeric"),
        (Y, jaxnb.additive(pairs=False), LATENT / 10, "make_points_table.*an offset"),
        (Y, jaxnb.naive_bayes(), None, "make_points_table requires an additive model"),
    ],
)
def test_other_models_are_rejected(y, cfg, offset, message):
    offset = None if offset is None else offset[:200]
    params = jaxnb.fit(KEY, X[:200], y[:200], cfg, offset=offset)
    with pytest.raises(ValueError, match=message):
        jaxnb.make_points_table(params, X, y)


def test_table_prints_every_level_of_a_group():
    rows = pd.DataFrame({"region": [f"region-{index % 30:02}" for index in range(1500)]})
    labels = rows.index % 30 < 12
    params = jaxnb.fit(KEY, rows, labels, jaxnb.additive(max_total_bins=2))
    text = " ".join(repr(jaxnb.make_points_table(params, rows, labels)).split())
    for group in (rows["region"][labels].unique(), rows["region"][~labels].unique()):
        assert f"Group of {len(group)} levels in region: {', '.join(group)}" in text


@pytest.mark.parametrize("count", ["12", "1,234"])
def test_truncated_group_label_keeps_its_level_count(count):
    label = truncate_text(f"north, south, east, west and {count} more", 20)
    assert label.endswith(f"…{count} more") and len(label) == 20
