"""The scorecard, explanations and effect plots of an additive model."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import jaxnb
from jaxnb.sklearn import AdditiveClassifier
from tests.support import KEY, slow

GRADES = pd.CategoricalDtype(["poor", "fair", "good"], ordered=True)


def make_loan_table(n_rows, seed, step_in_tenths=1):
    """Round `debt` to `step_in_tenths` / 10, so that a finer query can fall on a bin edge."""
    rng = np.random.default_rng(seed)
    debt, job = rng.normal(size=n_rows), rng.integers(15, size=n_rows)
    grade = rng.integers(3, size=n_rows)
    day, is_missing = rng.integers(900, size=n_rows), rng.random((2, n_rows)) < 0.1
    logit = debt * np.where(job % 2, 2, -2) + day / 450 - grade + 2 * is_missing.sum(0)
    X = pd.DataFrame(
        {
            "debt": np.where(
                is_missing[0], np.nan, (10 * debt / step_in_tenths).round() * step_in_tenths / 10
            ),
            "job": pd.Series([f"job {j}" for j in job]).mask(is_missing[1]),
            "grade": pd.Categorical.from_codes(grade, dtype=GRADES),
            "opened": pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D"),
        }
    )
    return X, np.where(rng.random(n_rows) < expit(logit), "late", "good")


X, Y = make_loan_table(900, 0, step_in_tenths=2)
QUERY = make_loan_table(300, 1)[0]
QUERY.loc[:9, "job"], QUERY.loc[10:19, "opened"] = "astronaut", pd.NaT


@pytest.fixture(scope="module")
def params():
    return jaxnb.fit(KEY, X, Y, jaxnb.additive())


def sum_scorecard(records, table):
    logits = np.zeros((len(table), len(records[0]["points"])))
    values = {name: column.to_numpy() for name, column in table.items()}
    for name, dates in table.select_dtypes("datetime").items():
        values[f"{name} (weekday)"] = dates.dt.day_name().to_numpy()
        values[f"{name} (month)"] = dates.dt.month_name().to_numpy()
    for record in records:
        is_inside = np.ones(len(table), bool)
        for name, bin_spec in record["cells"].items():
            x, is_missing = values[name], pd.isna(values[name])
            if "one_of" in bin_spec:
                is_inside &= np.where(
                    is_missing, None in bin_spec["one_of"], [v in bin_spec["one_of"] for v in x]
                )
            else:
                low, high = (np.array(bin_spec[side], x.dtype) for side in ("above", "up_to"))
                is_inside &= ~is_missing & ~(x <= low) & ~(x > high)
        logits[is_inside] += list(record["points"].values())
    return logits


def test_scorecard_sums_to_the_posterior(params):
    records = jaxnb.scorecard(params)
    actual = softmax(sum_scorecard(records, QUERY), axis=1)
    np.testing.assert_allclose(actual, jaxnb.posterior(params, QUERY), atol=1e-5)
    rows = pd.DataFrame(records).groupby("term", sort=False)["rows"].sum()
    assert list(rows.index[:2]) == ["(bias)", "debt × job"]
    assert (rows == len(X)).all()


def test_explanation_is_exact_and_names_interactions(params):
    explanation = jaxnb.explain(params, QUERY)
    log_odds = (explanation.baseline + explanation.contributions.sum(1))[:, 1]
    np.testing.assert_allclose(expit(log_odds), jaxnb.posterior(params, QUERY)[:, 1], atol=1e-5)
    assert explanation.scale == "log odds"
    assert explanation.columns[np.abs(explanation.contributions).sum((0, 2)).argmax()] == (
        "debt",
        "job",
    )
    assert "debt × job = " in repr(jaxnb.explain(params, QUERY[20:]))


def test_missing_value_has_a_score_only_if_seen_in_training(params):
    explanation = jaxnb.explain(params, QUERY)
    for rows, column in ((slice(10), 1), (slice(10, 20), 3)):
        assert not explanation.contributions[rows][
            :, [column in term for term in explanation.terms]
        ].any()
    for column, name in enumerate(["debt", "job"]):
        assert explanation.contributions[QUERY[name].isna(), column, 1].min() > 0.5


def test_effect_plots_match_scorecard(params):
    records = pd.DataFrame(jaxnb.scorecard(params))
    scores = [class_scores["late"] for class_scores in records.query("term == 'debt'")["points"]]
    ax = jaxnb.plot.effect(params, "debt")
    np.testing.assert_allclose(ax.lines[0].get_ydata()[::2], scores[:-1])
    assert ax.get_xticklabels()[-1].get_text() == "missing"
    assert ax.collections  # The error band is drawn as a collection.
    image = jaxnb.plot.effect(params, ("debt", "job")).images[0]
    transposed_image = jaxnb.plot.effect(params, ("job", "debt")).images[0]
    np.testing.assert_array_equal(image.get_array(), transposed_image.get_array().T)
    labels = jaxnb.plot.effect(params, "grade").get_xticklabels()
    assert [label.get_text() for label in labels] == list(GRADES.categories)
    plt.close("all")


def test_scorecard_is_equal_for_loaded_model_and_estimator(params, tmp_path):
    jaxnb.save(tmp_path / "model", params)
    assert jaxnb.scorecard(jaxnb.load(tmp_path / "model")) == jaxnb.scorecard(params)
    estimator = AdditiveClassifier(random_state=0).fit(X, Y)
    assert jaxnb.scorecard(estimator) == jaxnb.scorecard(params)


@slow
def test_multiclass_ensemble_scorecard_sums_to_the_posterior():
    y = np.where(X["grade"] == "poor", "refused", Y)
    params = jaxnb.fit(KEY, X, y, jaxnb.additive(n_members=3))
    expected, explanation = jaxnb.posterior(params, QUERY), jaxnb.explain(params, QUERY)
    actual = softmax(sum_scorecard(jaxnb.scorecard(params), QUERY), axis=1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(explanation.posterior, expected, atol=1e-5)


@slow
def test_standard_errors_match_observed_errors(rng):
    level, true_scores = rng.integers(200, size=8000), rng.normal(0, 0.7, 200)
    y = rng.random(8000) < expit(true_scores[level])
    params = jaxnb.fit(KEY, level[:, None], y, jaxnb.additive(likelihood="nominal"))
    scores, error, _ = (field[0, :200] for field in params.model.ensembles[0].members.columns)
    z_scores = (scores[:, 0] - (true_scores - true_scores[level].mean())) / error[:, 0]
    assert np.std(z_scores) == pytest.approx(1, abs=0.15)


@slow
def test_non_additive_model_and_unfitted_interaction_are_rejected():
    with pytest.raises(ValueError, match="scorecard requires an additive model"):
        jaxnb.scorecard(jaxnb.fit(KEY, X, Y, jaxnb.naive_bayes()))
    with pytest.raises(ValueError, match="no interaction term for the pair"):
        jaxnb.plot.effect(jaxnb.fit(KEY, X, Y, jaxnb.additive(pairs=False)), ("debt", "job"))
