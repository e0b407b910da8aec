"""`edit_term` and `remove_terms` change exactly the requested scores."""

import numpy as np
import pandas as pd
import pytest

import jaxnb
from tests.support import KEY, assert_close, mark_slow_after


def make_table(n_rows=1500):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "age": np.where(rng.random(n_rows) < 0.1, np.nan, rng.integers(2, 8, n_rows) * 10),
            "home": rng.choice(["own", "rent", "other"], n_rows),
            "late": rng.integers(0, 3, n_rows),
        }
    )
    age = (X["age"].fillna(20) - 45) / 20
    signal = age * (2 * (X["home"] == "own") - 0.3) + X["late"] + (X["home"] == "rent") - 1
    return X, (signal + rng.logistic(size=n_rows)).to_numpy()


X, LATENT = make_table()
Y = np.where(LATENT > 0, "yes", "no")


@pytest.fixture(scope="module", params=mark_slow_after([1, 3]))
def params(request):
    return jaxnb.fit(KEY, X, Y, jaxnb.additive(n_members=request.param))


def get_records(params, term):
    return [record for record in jaxnb.scorecard(params) if record["term"] == term]


def compute_logits(params, rows=X):
    return np.diff(jaxnb.log_posterior(params, rows))[:, 0]


def compute_contributions(params):
    explanation = jaxnb.explain(params, X)
    contributions = explanation.contributions[..., -1]
    return dict(zip(explanation.columns, contributions.T, strict=True))


@pytest.mark.parametrize(
    ("term", "text", "columns"),
    [
        ("age", "age", "age"),
        (1, "home", "home"),
        ("age × home", "age × home", ("age", "home")),
        (("home", "age"), "age × home", ("age", "home")),
    ],
)
def test_tripled_scores_triple_only_that_contribution(params, term, text, columns):
    logits, contribution = compute_logits(params), compute_contributions(params)[columns]
    scores = [3 * record["points"]["yes"] for record in get_records(params, text)]
    edited = jaxnb.edit_term(params, term, scores)
    assert_close(compute_logits(edited), logits + 2 * contribution)
    assert_close([record["points"]["yes"] for record in get_records(edited, text)], scores)
    np.testing.assert_array_equal(compute_logits(params), logits)


def test_dict_edits_only_the_named_bins_and_survives_saving(params, tmp_path):
    edited = jaxnb.edit_term(jaxnb.edit_term(params, "age", {"missing": 2.5}), "(bias)", -1)
    jaxnb.save(tmp_path / "model", edited)
    contributions = compute_contributions(params)
    contributions["age"] = np.where(X["age"].isna(), 2.5, contributions["age"])
    assert_close(compute_logits(jaxnb.load(tmp_path / "model")), sum(contributions.values()) - 1)


def test_removed_terms_contribute_zero_and_leave_the_scorecard(params):
    edited, contributions = (
        jaxnb.remove_terms(params, ["late", ("age", "home")]),
        compute_contributions(params),
    )
    removed = contributions["late"] + contributions["age", "home"]
    assert_close(compute_logits(edited), compute_logits(params) - removed)
    assert not get_records(edited, "late") + get_records(edited, "age × home")
    assert compute_logits(edited).mean() == pytest.approx(compute_logits(params).mean(), abs=1e-4)
    assert not get_records(jaxnb.remove_terms(params, "age"), "age")


def test_edited_model_no_longer_uses_the_stored_training_scores(params):
    assert jaxnb.drift(jaxnb.edit_term(params, "(bias)", 3), X).score_psi < 0.02


def test_several_classes_take_one_score_per_class():
    params = jaxnb.fit(KEY, X, np.digitize(LATENT, [-1, 1]), jaxnb.additive(pairs=False))
    points = [record["points"] for record in get_records(params, "late")]
    edited = jaxnb.edit_term(params, "late", [points[0], points[1], [1, 2, 4]])
    is_edited = X["late"] == 2
    assert_close(*(jaxnb.posterior(model, X[~is_edited]) for model in (edited, params)))
    assert_close(jaxnb.explain(edited, X[is_edited][:1]).contributions[0, 2], [1, 2, 4])
    with pytest.raises(ValueError, match="Pass one finite number per class"):
        jaxnb.edit_term(params, "late", [0, 1, 2])


def test_numeric_target_is_edited_in_its_own_units():
    params = jaxnb.fit(KEY, X, 1e9 + LATENT, jaxnb.additive(loss="squared_error", pairs=False))
    edited = jaxnb.edit_term(jaxnb.remove_terms(params, ["age", "home"]), "late", [0, 10, 30])
    edited = jaxnb.edit_term(edited, "(bias)", {"all rows": {"target": 1e9 + 0.5}})
    assert_close(jaxnb.predict(edited, X), 1e9 + 0.5 + np.array([0, 10, 30])[X["late"]])


def test_calendar_term_is_edited_by_name():
    rows = pd.DataFrame({"at": pd.date_range("2024-01-01", periods=700, freq="D")})
    params = jaxnb.fit(KEY, rows, rows["at"].dt.day_of_week == 6, jaxnb.additive(pairs=False))
    (sunday,) = (r for r in get_records(params, "at (weekday)") if r["bin"] == "Sunday")
    edited = jaxnb.edit_term(params, "at (weekday)", {"Sunday": sunday["points"][True] - 2})
    change = compute_logits(edited, rows[:7]) - compute_logits(params, rows[:7])
    assert_close(change, [0, 0, 0, 0, 0, 0, -2])


@pytest.mark.parametrize(
    ("term", "scores", "message"),
    [
        ("income", [0], "term is 'income', but the model has no such term"),
        (("age", "age"), [0], r"term is \('age', 'age'\)"),
        ("late", [0, 1], "scores has length 2, but the term 'late' has 3 records"),
        ("late", [0, np.nan, 1], "scores has nan for the bin"),
        ("late", [0, "high", 1], "scores has 'high' for the bin"),
        ("home", {"boat": 1}, "scores has the key 'boat', which matches 0 bins"),
    ],
)
def test_invalid_edits_name_the_parameter_and_the_value(params, term, scores, message):
    with pytest.raises(ValueError, match=message):
        jaxnb.edit_term(params, term, scores)


def test_unknown_term_and_other_models_are_rejected(params):
    with pytest.raises(ValueError, match="An item of terms is 'income'"):
        jaxnb.remove_terms(params, ["age", "income"])
    with pytest.raises(ValueError, match="remove_terms requires an additive model"):
        jaxnb.remove_terms(jaxnb.fit(KEY, X, Y, jaxnb.naive_bayes()), ["age"])


def test_tuple_that_names_an_interaction_is_ambiguous(params):
    with pytest.raises(ValueError, match=r"terms is \('home', 'age'\), which can mean one"):
        jaxnb.remove_terms(params, ("home", "age"))
    assert not get_records(jaxnb.remove_terms(params, ("home", "age", "late")), "home")


def test_series_of_scores_is_matched_by_bin_text(params):
    names = [record["bin"] for record in get_records(params, "home")]
    scores = pd.Series([1.0, 2.0, 3.0], names)
    for series in (scores[::-1], scores.set_axis([7, 5, 6])):
        records = get_records(jaxnb.edit_term(params, "home", series), "home")
        assert {record["bin"]: record["points"]["yes"] for record in records} == scores.to_dict()
    with pytest.raises(ValueError, match="scores has length 1"):
        jaxnb.edit_term(params, "home", "123")
