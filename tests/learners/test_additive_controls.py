"""Bin budgets, given edges, special values and the choice of interactions in the additive model."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import jaxnb
from jaxnb.backend.double_float import from_double_float, to_double_float
from jaxnb.backend.namespace import use_backend
from jaxnb.learners.additive.round_numbers import find_round_numbers
from jaxnb.learners.additive.segmentation import Axes, segment_axes
from jaxnb.sklearn import AdditiveClassifier
from tests.exported import assert_close, score_onnx
from tests.support import KEY, slow

GRADES = pd.CategoricalDtype(["poor", "fair", "good", "unrated"], ordered=True)


def make_credit_table(n_rows, seed):
    """Return the table, the labels and the true logits. Its only interaction is age × home."""
    rng = np.random.default_rng(seed)
    age, income = rng.integers(18, 80, n_rows), rng.lognormal(10.5, 0.5, n_rows)
    arrears = np.where(rng.random(n_rows) < 0.15, -9, rng.poisson(2, n_rows))
    job, day, grade = (rng.integers(n, size=n_rows) for n in (12, 900, 4))
    home = rng.choice(np.array(["owns", "rents", None]), n_rows)
    is_missing = rng.random(n_rows) < 0.1
    logit = np.where(arrears < 0, 2.5, 0.4 * arrears) + job % 3 * 0.7 + day / 900 - 0.4 * grade - 2
    logit += np.where(is_missing, 1, 10.5 - np.log(income)) + 2.5 * (age < 35) * (home == "rents")
    table = pd.DataFrame(
        {
            "age": age,
            "income": np.where(is_missing, np.nan, income),
            "arrears": arrears,
            "job": [f"job {code}" for code in job],
            "home": home,
            "grade": pd.Categorical.from_codes(grade, dtype=GRADES),
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"),
            "noise": rng.normal(size=n_rows),
        }
    )
    return table, (rng.random(n_rows) < expit(logit)).astype(int), logit


X, Y, LOGIT = make_credit_table(3000, seed=0)
QUERY, QUERY_Y, _ = make_credit_table(2000, seed=1)
QUERY.loc[:9, "job"], QUERY.loc[10:19, "age"], QUERY.loc[20:29, "arrears"] = "pilot", np.nan, -8
KEYWORDS = {
    "max_total_bins": 40,
    "max_bins": 5,
    "bin_edges": {"age": [25, 35, 50]},
    "special_values": {"arrears": [-9, -8], "job": ["job 3"], "grade": ["unrated"]},
    "monotone": {"arrears": +1, "income": -1},
    "pairs": [("home", "age")],
    "calendar": False,
}


def fit_additive(table=X, y=Y, **keywords):
    return jaxnb.fit(KEY, table, y, jaxnb.additive(**keywords))


@pytest.fixture(scope="module")
def params():
    return fit_additive(**KEYWORDS)


@pytest.fixture(scope="module")
def default_params():
    return fit_additive(calendar=False)


def match_rows(record, table):
    is_inside = np.ones(len(table), bool)
    for name, cell in record["cells"].items():
        values = table[name]
        if "one_of" in cell:
            levels = [level for level in cell["one_of"] if level is not None]
            is_inside &= np.where(values.isna(), None in cell["one_of"], values.isin(levels))
        else:
            is_inside &= values.notna() & ~values.isin(cell.get("except", []))
            is_inside &= True if cell["above"] is None else values > cell["above"]
            is_inside &= True if cell["up_to"] is None else values <= cell["up_to"]
    return np.asarray(is_inside)


def sum_records(params, table):
    return sum(
        np.outer(match_rows(record, table), list(record["points"].values()))
        for record in jaxnb.scorecard(params)
    )


def assert_sums_to_posterior(params, table=QUERY):
    expected = jaxnb.posterior(params, table)
    np.testing.assert_allclose(softmax(sum_records(params, table), axis=1), expected, atol=1e-5)


def get_cells(params, term):
    return [record["cells"][term] for record in jaxnb.scorecard(params) if record["term"] == term]


def get_pairs(params):
    return {
        tuple(record["cells"]) for record in jaxnb.scorecard(params) if len(record["cells"]) > 1
    }


def compute_logits(params, table):
    return np.diff(np.asarray(jaxnb.log_posterior(params, table), float))[:, 0]


def compute_test_loss(params):
    return log_loss(QUERY_Y, np.asarray(jaxnb.posterior(params, QUERY))[:, 1])


def test_all_keywords_combine_and_sum_by_hand_to_the_posterior(params):
    assert_sums_to_posterior(params)
    records = jaxnb.scorecard(params)
    assert 30 < len(records) <= 41
    assert [match_rows(record, X).sum() for record in records] == [r["rows"] for r in records]
    assert [cell["up_to"] for cell in get_cells(params, "age")] == [25, 35, 50, None]
    assert {"one_of": [-9]} in get_cells(params, "arrears")
    assert {"one_of": ["job 3"]} in get_cells(params, "job")
    assert {"one_of": ["unrated"]} in get_cells(params, "grade")
    assert get_pairs(params) == {("age", "home")}


def test_compact_model_is_nearly_as_accurate_as_the_default(params, default_params):
    assert compute_test_loss(params) < 1.03 * compute_test_loss(default_params)


def test_monotone_columns_stay_monotone_and_special_values_are_exempt(params):
    def compute_curve(name, values):
        return compute_logits(params, X.iloc[[0] * len(values)].assign(**{name: values}))

    arrears, income = (
        compute_curve("arrears", range(12)),
        compute_curve("income", np.sort(X["income"].dropna())),
    )
    assert np.diff(arrears).min() >= 0 and np.diff(income).max() <= 0
    assert np.ptp(arrears) > 1 and np.ptp(income) > 1
    special, neighbor = compute_curve("arrears", [-9, -9.5])
    assert special - neighbor == pytest.approx(2.5, abs=0.6)


def test_monotone_holds_on_given_edges_when_the_data_contradict_it():
    edges = [25, 35, 50, 65]
    y = np.where(X["age"].between(36, 50), 1, Y)
    params = fit_additive(X[["age"]], y, monotone={"age": +1}, bin_edges={"age": edges}, max_bins=5)
    assert np.diff(compute_logits(params, pd.DataFrame({"age": range(100)}))).min() >= 0
    assert [cell["up_to"] for cell in get_cells(params, "age")] == [*edges, None]


def test_chosen_edges_are_round(params):
    edges = [cell["up_to"] for cell in get_cells(params, "income") if cell.get("up_to")]
    assert len(edges) > 1 and all(edge % 500 == 0 for edge in edges)
    dates = [cell["up_to"] for cell in get_cells(params, "opened")[:-1]]
    assert dates and all(date == pd.Timestamp(date).normalize() for date in dates)


@pytest.mark.parametrize("budget", [2, 7, 20])
def test_budget_limits_the_record_count(budget):
    params = fit_additive(max_total_bins=budget, calendar=False)
    assert budget - 1 <= len(jaxnb.scorecard(params)) - 1 <= budget
    assert not get_pairs(params)
    assert_sums_to_posterior(params)


def test_missing_level_has_a_separate_record_within_the_budget():
    params = fit_additive(X[["home"]], (X["home"] == "rents") ^ (X["noise"] > 1), max_total_bins=3)
    assert [cell["one_of"] for cell in get_cells(params, "home")] == [["owns"], ["rents"], [None]]


def test_merged_scores_match_logistic_regression_on_the_merged_bins():
    params = fit_additive(max_total_bins=20, calendar=False)
    design = np.column_stack([match_rows(record, X) for record in jaxnb.scorecard(params)[1:]])
    expected = LogisticRegression(C=100).fit(design, Y).predict_proba(design)
    assert np.abs(jaxnb.posterior(params, X) - expected).mean() < 0.02


def test_duplicate_columns_do_not_waste_the_budget():
    table = pd.concat([X[["income", "job"]], *(X["arrears"].rename(i) for i in "abcd")], axis=1)
    losses = [
        log_loss(Y, jaxnb.posterior(fit_additive(part, max_total_bins=12), part))
        for part in (table, table.iloc[:, :3])
    ]
    assert losses[0] < 1.01 * losses[1]


@slow
@pytest.mark.parametrize("keywords", [{"max_total_bins": 25}, {"max_bins": 3}])
def test_limits_serve_several_classes(keywords):
    y = np.where((X["job"] > "job 6") & (X["noise"] > 0), 2, Y)
    params = fit_additive(X, y, calendar=False, **keywords)
    assert_sums_to_posterior(params)
    assert len(jaxnb.scorecard(params)) <= 1 + keywords.get("max_total_bins", np.inf)
    assert get_cells(params, "noise") and get_cells(params, "arrears")
    bins = pd.DataFrame(
        (record["term"], name, str(cell))
        for record in jaxnb.scorecard(params)
        for name, cell in record["cells"].items()
        if None not in cell.get("one_of", ())
    )
    assert bins.groupby([0, 1])[2].nunique().max() <= keywords.get("max_bins", 25)


@slow
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "gamma"])
def test_keywords_serve_numeric_targets(loss, rng):
    mean = 1000 * LOGIT if loss == "squared_error" else np.exp(LOGIT / 2)
    y = {
        "squared_error": lambda: rng.normal(mean, 300),
        "poisson": lambda: rng.poisson(mean),
        "gamma": lambda: rng.gamma(4, mean / 4),
    }[loss]()
    params = fit_additive(X, y, loss=loss, **KEYWORDS)
    logits, prediction = sum_records(params, X)[:, 0], jaxnb.predict(params, X)
    expected = logits if loss == "squared_error" else np.exp(logits)
    np.testing.assert_allclose(prediction, expected, atol=1e-5 * np.abs(mean).max())
    assert len(jaxnb.scorecard(params)) <= 41
    assert np.corrcoef(logits, LOGIT)[0, 1] > 0.96


def test_many_levels_are_grouped(rng):
    level = rng.integers(400, size=6000)
    y = rng.random(6000) < np.where(level % 2, 0.95, 0.05)
    params = fit_additive(pd.DataFrame({"shop": pd.Categorical(level)}), y, max_total_bins=2)
    parities = [[int(level) % 2 for level in cell["one_of"]] for cell in get_cells(params, "shop")]
    assert sorted(np.mean(group).round(1) for group in parities) == [0, 1]


def test_given_edges_need_no_limit_and_are_exact():
    edges = [-np.inf, -1 / 3, 0.1, 50, 60, np.inf]  # No row lies above 50.
    dates = ["2020-06-01", pd.Timestamp("2021-06-01")]
    bin_edges = {"noise": edges, "opened": dates, "grade": ["fair"]}
    params = fit_additive(bin_edges=bin_edges, special_values={"arrears": [-9]}, calendar=False)
    assert [cell["up_to"] for cell in get_cells(params, "noise")] == [-1 / 3, 0.1, None]
    assert [cell["up_to"] for cell in get_cells(params, "opened")[:2]] == list(
        map(pd.Timestamp, dates)
    )
    assert [cell["one_of"] for cell in get_cells(params, "grade")] == [
        ["poor", "fair"],
        ["good", "unrated"],
    ]
    assert_sums_to_posterior(params, QUERY.assign(noise=np.resize(edges[1:-1], len(QUERY))))


def test_fractional_special_value_matches_in_float32():
    values = np.where(X["arrears"] < 0, 999.9, X["arrears"]).astype(np.float32)[:, None]
    records = jaxnb.scorecard(fit_additive(values, special_values={0: [999.9]}))
    assert (records[-1]["bin"], records[-1]["rows"]) == ("999.9", (X["arrears"] < 0).sum())


def test_pairs_is_a_maximum_count_or_a_list():
    assert get_pairs(fit_additive(pairs=1, calendar=False)) == {("age", "home")}
    listed = [("income", "job"), ("age", "noise")]
    assert get_pairs(fit_additive(pairs=listed, calendar=False)) == set(listed)


def test_budget_can_be_spent_on_a_pure_interaction(rng):
    table = pd.DataFrame(rng.normal(size=(1000, 3)), columns=list("abc"))
    y = table["a"] * table["b"] > 0
    params = fit_additive(table, y, max_total_bins=6, pairs=True)
    assert len(jaxnb.scorecard(params)) <= 7
    assert (jaxnb.predict(params, table) == y).mean() > 0.93


def test_default_is_shorter_than_the_unpruned_model_and_has_no_empty_record(default_params):
    family = jaxnb.Family(jaxnb.learners.Additive(), "none", n_members=1)
    unpruned, records = (
        jaxnb.fit(KEY, X, Y, jaxnb.Config((family,))),
        jaxnb.scorecard(default_params),
    )
    assert len(records) < len(jaxnb.scorecard(unpruned)) / 2
    assert compute_test_loss(default_params) < 1.003 * compute_test_loss(unpruned)
    assert all(record["rows"] > 0 and match_rows(record, X).any() for record in records)
    assert ("age", "home") in get_pairs(default_params)


@slow
def test_small_table_has_no_empty_record(rng):
    table = pd.DataFrame(rng.normal(size=(120, 3)), columns=list("abc"))
    table["b"] += 2 * table["a"]  # Correlated columns have empty cells.
    y = table["a"] * table["b"] + table["c"] > 1
    records = jaxnb.scorecard(fit_additive(table, y, pairs=[("a", "b")]))
    assert "a × b" in {record["term"] for record in records}
    assert all(record["rows"] > 0 for record in records)


def test_weights_groups_and_cross_validation(rng):
    cfg, weight = jaxnb.additive(**KEYWORDS), np.where(Y, 3.0, 1.0) * rng.uniform(0.9, 1.1, len(Y))
    weighted = jaxnb.fit(KEY, X, Y, cfg, sample_weight=weight, groups=np.arange(len(Y)) // 2)
    assert_sums_to_posterior(weighted)
    mean = np.average(jaxnb.posterior(weighted, X)[:, 1], weights=weight)
    assert mean == pytest.approx(np.average(Y, weights=weight), abs=0.01)
    held_out = jaxnb.cross_validate(KEY, X, Y, cfg, folds=3).posterior
    assert log_loss(Y, held_out) < 1.06 * log_loss(Y, expit(LOGIT))


def test_calibration_matches_platt_scaling_and_keeps_the_scorecard(params, rng):
    logits = compute_logits(params, QUERY)
    y = (rng.random(len(logits)) < expit(0.6 * logits - 1)).astype(int)
    calibrated = jaxnb.calibrate(params, QUERY, y)
    expected = LogisticRegression(C=1e4).fit(logits[:, None], y).predict_proba(logits[:, None])
    np.testing.assert_allclose(jaxnb.posterior(calibrated, QUERY), expected, atol=3e-3)
    assert_sums_to_posterior(calibrated)
    cells = [
        [record["cells"] for record in jaxnb.scorecard(model)] for model in (params, calibrated)
    ]
    assert cells[0] == cells[1]
    # The slope stays positive, so that calibration never reverses a monotone term.
    reversed_logits = compute_logits(jaxnb.calibrate(params, QUERY, 1 - y), QUERY)
    assert np.corrcoef(reversed_logits, logits)[0, 1] > 0.9


@slow
def test_out_of_bag_calibration_keeps_the_budget():
    params = fit_additive(calibration="oob", **KEYWORDS)
    assert_sums_to_posterior(params)
    assert len(jaxnb.scorecard(params)) <= 41


def test_saved_model_and_estimator_have_the_same_scorecard(params, tmp_path):
    jaxnb.save(tmp_path / "model", params)
    loaded = jaxnb.load(tmp_path / "model")
    estimator = clone(AdditiveClassifier(**KEYWORDS, random_state=0)).fit(X, Y)
    assert jaxnb.scorecard(loaded) == jaxnb.scorecard(estimator) == jaxnb.scorecard(params)
    np.testing.assert_array_equal(jaxnb.posterior(loaded, QUERY), jaxnb.posterior(params, QUERY))


@slow
def test_onnx_export_matches_the_posterior(params, tmp_path):
    jaxnb.onnx.export(tmp_path / "model.onnx", params)
    assert_close(score_onnx(tmp_path / "model.onnx", QUERY), jaxnb.posterior(params, QUERY))


@slow
def test_traced_fit_matches_numpy():
    table = X[["age", "income", "arrears", "noise"]][:1000].to_numpy(np.float32)
    cfg = jaxnb.additive(
        pairs=[(0, 3)],
        monotone={1: -1},
        max_total_bins=20,
        bin_edges={0: [25, 35, 50]},
        special_values={2: [-9]},
        n_classes=2,
    )
    traced = jax.jit(lambda X, y: jaxnb.fit(KEY, X, y, cfg))(table, Y[:1000])
    expected = jaxnb.fit(KEY, table, Y[:1000], cfg)
    cells = [[record["cells"] for record in jaxnb.scorecard(model)] for model in (traced, expected)]
    assert cells[0] == cells[1]
    np.testing.assert_allclose(
        jaxnb.posterior(traced, table), jaxnb.posterior(expected, table), atol=1e-3
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"max_total_bins": 1}, "max_total_bins is 1"),
        ({"max_bins": 2.5}, "max_bins is 2.5"),
        ({"max_bins": 4, "n_members": 3}, "n_members is 3"),
        ({"bin_edges": [1, 2]}, r"bin_edges is \[1, 2\]"),
        ({"bin_edges": {"age": 30}}, r"bin_edges\['age'\] is 30"),
        ({"bin_edges": {"age": [40, 30]}}, r"bin_edges\['age'\] is \[40, 30\].*increasing"),
        ({"bin_edges": {"age": [30, np.nan]}}, r"bin_edges\['age'\] contains nan"),
        ({"bin_edges": {"age": range(200)}}, r"bin_edges\['age'\] has 200 edges"),
        ({"bin_edges": {"opened": [3]}}, r"bin_edges\['opened'\] contains 3. Pass dates"),
        ({"bin_edges": {"job": ["job 1"]}}, r"bin_edges\['job'\].*no order"),
        ({"bin_edges": {"agee": [30]}}, "bin_edges names an unknown column.*'agee'"),
        ({"bin_edges": {"age": [30], 0: [40]}}, "bin_edges names column .* twice"),
        ({"bin_edges": {"age": [30, 40]}, "max_bins": 2}, "makes 3 bins, but max_bins is 2"),
        (
            {"bin_edges": {"income": [1e4, 5e4]}, "max_total_bins": 3},
            "is 3, but bin_edges.* 4 bins",
        ),
        ({"special_values": {"age": ["n/a"]}}, r"special_values\['age'\] contains 'n/a'"),
        ({"special_values": {"job": ["pilot"]}}, r"special_values\['job'\] contains 'pilot'"),
        ({"pairs": -1}, "pairs is -1"),
        ({"pairs": ("age", "job")}, r"pairs is \('age', 'job'\)"),
        ({"pairs": [("age", "age")]}, r"pairs contains \('age', 'age'\)"),
        ({"pairs": [("age", "jobb")]}, "pairs names an unknown column.*'jobb'"),
        ({"pairs": [("age", "job")], "monotone": {"age": 1}}, "but monotone names 'age'"),
    ],
)
def test_invalid_keyword_is_named_with_its_value(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_additive(X[:200], Y[:200], **keywords)


@given(st.integers(0, 2**32), st.booleans())
def test_segmentation_matches_exhaustive_search(seed, is_nominal):
    rng = np.random.default_rng(seed)
    scores, hessian = rng.normal(size=6), rng.uniform(10, 100, 6)

    def compute_gain(groups):
        sums, totals = (np.bincount(groups, values) for values in (hessian * scores, hessian))
        return (sums[totals > 0] ** 2 / totals[totals > 0]).sum() / 2

    candidates = itertools.product(range(3), repeat=6)
    expected = max(compute_gain(g) for g in candidates if is_nominal or list(g) == sorted(g))
    ones = np.ones((1, 6))
    per_bin = (hessian * scores)[None, :, None], hessian[None, :, None]
    with use_backend("numpy"):
        result = segment_axes(
            Axes(*per_bin, ones, ones > 0, np.array([is_nominal]), 0 * ones), 3, 1.0
        )
        groups = result.assign_groups(np.array([3], np.int32))[0]
    assert compute_gain(groups) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (29, 30, 29),
        (-0.2, 7, 0),
        (48_211.5, 52_007, 50_000),
        (-1.38, -1.27, -1.3),
        (40.71271, 40.71293, 40.7128),
        (2.9e-7, 3.1e-7, 3e-7),
        (0.3, 0.31, 0.305),  # 0.3 is rejected, because it is less than its float32 rounding.
    ],
)
def test_roundest_number_is_found(low, high, expected):
    bounds = (to_double_float(np.full((1, 1), value)) for value in (low, high))
    result, _ = find_round_numbers(*bounds, np.array([False]), np.zeros((1, 1, 2), np.float32))
    assert from_double_float(result).item() == pytest.approx(expected, rel=1e-13, abs=0)
