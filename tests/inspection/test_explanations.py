"""Per-row explanations, Shapley values and permutation importance."""

import datetime as dt
import json
from functools import partial
from math import comb

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.inspection import permutation_importance
from sklearn.naive_bayes import GaussianNB, MultinomialNB

import jaxnb
from jaxnb.evaluate.decomposition import Decomposition
from jaxnb.inspection import explanations, importance, masking, naive_bayes_attribution, shapley
from tests.support import KEY, make_blobs, mark_slow_after, slow

X, Y = make_blobs(200)
TABLE = pd.DataFrame(
    {"a": X[:, 0], "sign": np.where(X[:, 1] > 0, "+", "-"), "c": X[:, 2], "one": 1}
)
QUERY = TABLE[:12].astype(object)
QUERY.iloc[0, :2] = QUERY.iloc[1] = None
QUERY.iloc[2, 0] = 1e7


@pytest.mark.parametrize(
    "cfg",
    mark_slow_after(
        [
            jaxnb.pav_gnb(),
            jaxnb.pav_gnb(calibration="oob"),
            jaxnb.rfb_nb(),
            jaxnb.rfb_nb(pooling="log"),
        ]
    ),
)
def test_contributions_sum_to_the_posterior(cfg):
    params = jaxnb.fit(KEY, TABLE, Y, cfg)
    explanation = jaxnb.explain(params, QUERY.iloc[:, ::-1])
    assert explanation.columns == tuple(TABLE)
    total = explanation.baseline + explanation.contributions.sum(1)
    np.testing.assert_allclose(total, jaxnb.posterior(params, QUERY), atol=1e-5)
    np.testing.assert_array_equal(
        explanation.classes[total.argmax(1)], jaxnb.predict(params, QUERY)
    )
    assert not explanation.contributions[QUERY.isna()].any()
    assert not explanation.contributions[:, 3].any()  # Column 3 is constant.
    assert explanation.contributions[3:, :3].all()


@slow
def test_mean_pooled_contributions_are_additive_without_rescaling(monkeypatch):
    monkeypatch.setattr(
        naive_bayes_attribution,
        "rescale_contributions",
        lambda contributions, target: contributions,
    )
    monkeypatch.setattr(
        naive_bayes_attribution,
        "enforce_additivity",
        lambda base, contributions, total: (base + 0 * total, contributions),
    )
    # A new function object compiles separately, so no other test reuses the patched executable.
    monkeypatch.setattr(
        naive_bayes_attribution, "explain_block", partial(naive_bayes_attribution.explain_block)
    )
    params = jaxnb.fit(KEY, X, Y)
    explanation = jaxnb.explain(params, X[:16])
    np.testing.assert_allclose(explanation.baseline[0], np.bincount(Y) / 200, atol=1e-6)
    total = explanation.baseline + explanation.contributions.sum(1)
    np.testing.assert_allclose(total, jaxnb.posterior(params, X[:16]), atol=1e-5)


def test_single_member_contributions_are_proportional_to_log_odds():
    y = Y == 2
    reference_model = GaussianNB(var_smoothing=0).fit(X, y)
    log_density = -0.5 * (
        (X[:9, None] - reference_model.theta_) ** 2 / reference_model.var_
        + np.log(reference_model.var_)
    )
    log_odds = log_density[:, 1] - log_density[:, 0]
    change = reference_model.predict_proba(X[:9])[:, 1] - y.mean()
    actual = jaxnb.explain(jaxnb.fit(KEY, X, y, jaxnb.naive_bayes()), X[:9]).contributions[..., 1]
    np.testing.assert_allclose(actual, log_odds * (change / log_odds.sum(1))[:, None], atol=1e-4)


def test_sparse_rows_are_explained_and_importance_enforces_memory_limit():
    counts = sparse.csr_array(np.eye(4)[[0, 1, 2, 3, 0, 2]])
    params = jaxnb.fit(KEY, counts, [0, 0, 1, 1, 0, 1], jaxnb.naive_bayes())
    contributions = jaxnb.explain(params, counts[:1]).contributions[0, :, 0]
    np.testing.assert_allclose(contributions, [0.25, 0, 0, 0], atol=1e-6)
    with pytest.raises(ValueError, match=r"importance would need 16\.00 GB"):
        jaxnb.importance(KEY, params, counts, [0] * 6, n_swaps=10**9)


def test_model_without_closed_form_requires_background():
    params = jaxnb.fit(KEY, X, Y, jaxnb.Config(jaxnb.naive_bayes().families * 2))
    with pytest.raises(ValueError, match=r"explain requires background.* Pass background="):
        jaxnb.explain(params, X)


def test_importance_matches_sklearn_permutation_importance():
    def compute_negative_brier(model, X, y):
        return -((model.predict_proba(X) - np.eye(3)[y]) ** 2).sum(1).mean()

    reference_model = permutation_importance(
        GaussianNB().fit(X, Y), X, Y, scoring=compute_negative_brier, n_repeats=200, random_state=0
    )
    actual = jaxnb.importance(KEY, jaxnb.fit(KEY, X, Y, jaxnb.naive_bayes()), X, Y, n_swaps=40_000)
    np.testing.assert_allclose(actual, reference_model.importances_mean, atol=0.01)


@slow
def test_closed_form_importance_matches_generic_importance(monkeypatch):
    params = jaxnb.fit(KEY, TABLE, Y, jaxnb.pav_gnb(calibration="oob"))
    closed_form = jaxnb.importance(KEY, params, TABLE, Y)
    monkeypatch.setattr(importance, "is_one_family", lambda model, protocol: False)
    np.testing.assert_allclose(closed_form, jaxnb.importance(KEY, params, TABLE, Y), atol=1e-5)
    assert closed_form[3] == 0


def test_sparse_rows_are_densified_for_nominal_column():
    params = jaxnb.fit(
        KEY, [[1], [1], [2], [2]], [0, 0, 1, 1], jaxnb.naive_bayes(likelihood="nominal")
    )
    explanation = jaxnb.explain(params, sparse.csr_array([[1.0]]))
    np.testing.assert_allclose(explanation.contributions, [[[0.25, -0.25]]], atol=1e-6)


@pytest.mark.parametrize("invalid_label", [-1, None])
def test_importance_ignores_label_of_zero_weight_row(invalid_label):
    params, weight = jaxnb.fit(KEY, X, Y), np.arange(200) > 0
    actual, expected = (
        jaxnb.importance(KEY, params, X, y, sample_weight=weight)
        for y in ([invalid_label, *Y[1:]], Y)
    )
    np.testing.assert_array_equal(actual, expected)


# Baseline


@slow
def test_calibrated_baseline_equals_base_rate(rng):
    latent = rng.normal(size=(4000, 1))
    table = latent + 0.3 * rng.normal(size=(4000, 6))  # The six columns are strongly correlated.
    y = rng.logistic(size=4000) < 1.5 * latent[:, 0] - 3.7
    params = jaxnb.fit(KEY, table, y, jaxnb.pav_gnb(calibration="oob"))
    posterior = np.asarray(jaxnb.posterior(params, table))
    closed_form, sampled = (jaxnb.explain(params, table[:50], background=b) for b in (None, table))
    for explanation in (closed_form, sampled):
        np.testing.assert_allclose(explanation.baseline[:, 1], y.mean(), rtol=0.05)
        np.testing.assert_allclose(explanation.posterior, posterior[:50], atol=1e-6)
    np.testing.assert_allclose(sampled.baseline[0], posterior.mean(0), atol=1e-5)


# Shapley values


def compute_exact_shapley(predict, row, background):
    """Return Shapley values of shape [columns, classes], by enumerating all coalitions."""
    n = len(row)
    coalitions = (np.arange(2**n)[:, None] >> np.arange(n) & 1).astype(bool)
    masked_samples = np.where(coalitions[:, None], row, background).reshape(-1, n)
    predictions = np.asarray(predict(masked_samples), float)
    coalition_values = predictions.reshape(2**n, len(background), -1).mean(1)
    return np.array(
        [
            sum(
                (coalition_values[s + 2**j] - coalition_values[s])
                / (n * comb(n - 1, int(coalitions[s].sum())))
                for s in np.flatnonzero(~coalitions[:, j])
            )
            for j in range(n)
        ]
    )


@pytest.fixture(scope="module")
def naive_bayes_params():
    return jaxnb.fit(KEY, X, Y, jaxnb.naive_bayes())


def test_shapley_values_match_exact_enumeration(naive_bayes_params):
    reference_model = GaussianNB(var_smoothing=0).fit(X, Y)
    explanation = jaxnb.explain(
        naive_bayes_params, X[:3], background=X[100:110], n_permutations=4000
    )
    expected = [
        compute_exact_shapley(reference_model.predict_proba, row, X[100:110]) for row in X[:3]
    ]
    np.testing.assert_allclose(explanation.contributions, expected, atol=2e-3)
    np.testing.assert_allclose(
        explanation.baseline[0], reference_model.predict_proba(X[100:110]).mean(0), atol=1e-5
    )
    np.testing.assert_allclose(
        explanation.posterior, reference_model.predict_proba(X[:3]), atol=1e-5
    )


def test_one_permutation_is_exact_when_two_values_differ(naive_bayes_params):
    background = np.where([True, False, True, False], X[1], X[:1])
    explanation = jaxnb.explain(naive_bayes_params, X[:1], background=background, n_permutations=1)
    expected = compute_exact_shapley(
        GaussianNB(var_smoothing=0).fit(X, Y).predict_proba, X[0], background
    )
    np.testing.assert_allclose(explanation.contributions[0], expected, atol=1e-5)
    assert not explanation.contributions[0, [1, 3]].any()


@slow
@pytest.mark.parametrize(
    "cfg",
    [jaxnb.random_forest(n_members=10), jaxnb.rfb_nb(), jaxnb.blend()],
    ids=["forest", "votes", "blend"],
)
def test_shapley_values_match_enumeration_with_levels_and_missing_values(cfg):
    table = TABLE.assign(a=TABLE["a"].mask(np.arange(200) % 7 == 0))
    params, values = jaxnb.fit(KEY, table, Y, cfg), table.to_numpy()
    explanation = jaxnb.explain(params, table[:2], background=table[100:108], n_permutations=4000)
    predict = partial(jaxnb.posterior, params)
    expected = [compute_exact_shapley(predict, row, values[100:108]) for row in values[:2]]
    np.testing.assert_allclose(explanation.contributions, expected, atol=5e-3)
    np.testing.assert_allclose(explanation.posterior, predict(table[:2]), atol=1e-5)
    assert not explanation.contributions[:, 3].any()


def test_background_subsampling_is_unbiased(naive_bayes_params):
    reference_model = GaussianNB(var_smoothing=0).fit(X, Y)
    explain = partial(jaxnb.explain, naive_bayes_params, X[:1], background=X, n_permutations=32)
    runs = [explain(key=key) for key in jax.random.split(KEY, 50)]
    actual = np.array([explanation.contributions[0] for explanation in runs])
    error = actual.mean(0) - compute_exact_shapley(reference_model.predict_proba, X[0], X)
    assert (np.abs(error) < 4 * actual.std(0) / np.sqrt(50)).all()
    np.testing.assert_allclose(
        runs[0].baseline[0], reference_model.predict_proba(X).mean(0), atol=1e-5
    )
    np.testing.assert_allclose(runs[0].posterior, reference_model.predict_proba(X[:1]), atol=1e-5)


def test_shapley_values_depend_on_key_but_not_on_batching(naive_bayes_params, monkeypatch):
    explain = partial(jaxnb.explain, naive_bayes_params, background=X, n_permutations=16)
    batch_contributions = explain(X[:5]).contributions
    np.testing.assert_allclose(explain(X[4:5]).contributions[0], batch_contributions[4], atol=1e-6)
    assert (
        np.abs(explain(X[:5], key=jax.random.key(1)).contributions - batch_contributions).max()
        > 1e-3
    )
    monkeypatch.setattr(shapley, "VALUES_PER_JOB", 200)
    monkeypatch.setattr(masking, "MAX_BATCH_VALUES", 70)
    np.testing.assert_allclose(explain(X[:5]).contributions, batch_contributions, atol=1e-6)


def test_empty_query_and_query_equal_to_background_have_no_contributions(naive_bayes_params):
    assert jaxnb.explain(naive_bayes_params, X[:0], background=X).contributions.shape == (0, 4, 3)
    explanation = jaxnb.explain(naive_bayes_params, X[:1], background=X[:1])
    assert explanation.reasons() == []
    np.testing.assert_allclose(explanation.baseline, jaxnb.posterior(naive_bayes_params, X[:1]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"background": X[:0]}, "background has no rows"),
        ({"background": X[:, :2]}, "background must have the same format as X.* has 2 columns"),
        ({"background": X + np.inf}, "background must have the same format as X.* infinity"),
        ({"background": X, "n_permutations": 0}, "n_permutations is 0"),
        ({"names": ["a"]}, "names has 1 entries, but the model has 4 columns"),
        ({"names": {"a": 3, "b": 2, "c": 1, "d": 0}}, "names is a dict"),
    ],
)
def test_invalid_explain_arguments_are_rejected(arguments, message, naive_bayes_params):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxnb.explain(naive_bayes_params, X[:1], **arguments)


@slow
def test_closed_form_explanation_is_unchanged_by_jit(naive_bayes_params):
    actual = jax.jit(lambda params, X: jaxnb.explain(params, X).contributions)(
        naive_bayes_params, X[:4]
    )
    np.testing.assert_allclose(
        actual, jaxnb.explain(naive_bayes_params, X[:4]).contributions, atol=1e-5
    )


# Token counts


def fit_token_model(has_gaussian_column):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=60)
    counts = rng.poisson(rng.gamma(0.3, 0.15, (2, 300))[y]).astype(float)
    if has_gaussian_column:
        counts[:, 7] = rng.normal(y - 5, 1)
        counts[::9, [7, 20]] = np.nan
    likelihood = {
        j: "gaussian" if has_gaussian_column and j == 7 else "multinomial" for j in range(300)
    }
    cfg = jaxnb.pav_gnb(n_members=5, feature_fraction=0.8, likelihood=likelihood)
    return jaxnb.fit(KEY, sparse.csr_array(counts), y, cfg), counts, y


@slow
@pytest.mark.parametrize("has_gaussian_column", [False, True])
def test_sparse_token_counts_match_dense_explanations(has_gaussian_column, monkeypatch):
    params, counts, y = fit_token_model(has_gaussian_column)

    def compute_attributions(table):
        explanation = jaxnb.explain(params, table[:3], background=table, n_permutations=60)
        return explanation.contributions, jaxnb.importance(KEY, params, table, y, n_swaps=300)

    monkeypatch.setattr(importance, "VALUES_IN_CACHE", 10 * 2**11)  # Force several batches.
    from_sparse, from_dense = (
        compute_attributions(sparse.csr_matrix(counts)),
        compute_attributions(counts),
    )
    monkeypatch.setattr(masking, "MIN_SPARSE_COLUMNS", 10**6)
    for *actual, expected in zip(
        from_sparse, from_dense, compute_attributions(counts), strict=True
    ):
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(actual, [expected] * 2, atol=1e-5)


def test_token_importance_equals_brier_increase_over_all_row_pairs():
    counts, y = np.eye(4)[[0, 1, 2, 3, 0, 2]], np.array([0, 0, 1, 1, 0, 1])
    reference_model = MultinomialNB().fit(counts, y)
    target_rows, background_rows = np.indices((6, 6)).reshape(2, -1)

    def compute_brier(is_substituted):
        rows = np.where(is_substituted, counts[background_rows], counts[target_rows])
        return (
            ((reference_model.predict_proba(rows) - np.eye(2)[y[target_rows]]) ** 2).sum(1).mean()
        )

    expected = [
        compute_brier(is_substituted) - compute_brier(False)
        for is_substituted in np.eye(4, dtype=bool)
    ]
    params = jaxnb.fit(KEY, sparse.csr_array(counts), y, jaxnb.naive_bayes())
    actual = jaxnb.importance(KEY, params, sparse.csr_array(counts), y, n_swaps=60_000)
    np.testing.assert_allclose(actual, expected, atol=0.003)


def test_reasons_use_custom_token_names():
    counts, tokens = sparse.csr_array(np.eye(4)[[0, 1, 2, 3, 0, 2]]), ["win", "free", "see", "you"]
    params = jaxnb.fit(KEY, counts, [0, 0, 1, 1, 0, 1], jaxnb.naive_bayes())
    (reason,) = jaxnb.explain(params, counts[1:2], names=np.array(tokens)).reasons()
    assert (reason["column"], reason["value"]) == ("free", 1)
    empty = sparse.csr_array((1, 4))
    assert jaxnb.explain(params, empty, background=empty).reasons() == []


# Reasons


@pytest.mark.parametrize("label", [0, 1])
def test_supporting_reasons_are_the_largest_contributions_toward_the_label(label, rng):
    values = rng.normal(size=(200, 4))
    params = jaxnb.fit(KEY, values, 1 * (values.sum(1) > 0), jaxnb.additive(pairs=False))
    explanation = jaxnb.explain(params, values[:40])
    toward_label = explanation.contributions[..., label] - explanation.contributions[..., 1 - label]
    expected = [
        (row, column)
        for row, contributions in pd.DataFrame(toward_label).iterrows()
        for column in contributions[contributions > 0].nlargest(2).index
    ]
    reasons = explanation.reasons(2, label=label, supporting_only=True)
    assert [(reason["row"], reason["column"]) for reason in reasons] == expected
    assert len(expected) < len(explanation.reasons(2, label=label)) == 80


def test_reasons_list_largest_contributions_with_query_values():
    params = jaxnb.fit(KEY, TABLE, Y)
    explanation = jaxnb.explain(params, QUERY.iloc[:, ::-1])
    reasons = pd.DataFrame(json.loads(json.dumps(explanation.reasons(2, label=1))))
    assert list(reasons) == ["row", "rank", "label", "column", "value", "contribution"]
    assert 1 not in set(reasons["row"])  # All values of row 1 are missing.
    for row in range(3, 12):
        row_reasons = reasons[reasons["row"] == row]
        contributions = pd.Series(explanation.contributions[row, :, 1], [*TABLE])
        assert list(row_reasons["column"]) == list(contributions.abs().nlargest(2).index)
        assert list(row_reasons["contribution"]) == list(contributions[row_reasons["column"]])
        assert list(row_reasons["value"]) == list(QUERY.loc[row, row_reasons["column"]])
    predicted = jaxnb.predict(params, QUERY)
    assert all(reason["label"] == predicted[reason["row"]] for reason in explanation.reasons())
    assert str(explanation).endswith("and 7 more; .reasons() has them all")
    with pytest.raises(ValueError, match=r"label is 'x'\. Pass one of 0, 1, 2"):
        explanation.reasons(label="x")


@pytest.fixture
def interaction_explanation(monkeypatch):
    """An explanation from a stubbed log-odds decomposition whose last term is an interaction."""
    contributions = np.array([[0.5, 0, -0.25, 0.125, 2], [-0.5, 0, 0, 0, -1]])[..., None] * [-1, 1]
    terms = (0,), (1,), (2,), (3,), (1, 3)
    decomposition = Decomposition(np.array([[0.0, -2]] * 2), contributions / 2, "log odds", terms)
    monkeypatch.setattr(
        explanations, "select_closed_form", lambda params: lambda params, matrix: decomposition
    )
    table = pd.DataFrame(
        {
            ("client", "age"): [41.3, 20, 30, 50],
            ("client", "city"): ["Oslo", "Rome", "Oslo", "Rome"],
            ("plan", "start"): pd.to_datetime(["2024-01-31", None, "2021-03-01", "2020-01-01"]),
            ("plan", "paid"): [True, False, False, True],
        }
    ).astype({("plan", "start"): "M8[ns]"})
    params = jaxnb.fit(KEY, table, ["no", "no", "yes", "yes"], jaxnb.naive_bayes())
    table.iloc[1, :2] = np.nan, "Atlantis"
    explanation = jaxnb.explain(params, table[:2])
    table.iloc[0] = table.iloc[3]  # Mutating the table must not change the explanation.
    return explanation


def test_reasons_support_log_odds_and_interactions(interaction_explanation):
    np.testing.assert_allclose(interaction_explanation.posterior[:, 1], expit([0.375, -3.5]))
    actual = [
        (r["column"], r["value"], r["contribution"]) for r in interaction_explanation.reasons()
    ]
    pair = ("client", "city"), ("plan", "paid")
    assert actual == [
        (pair, ("Oslo", True), 2),
        (("client", "age"), 41.3, 0.5),
        (("plan", "start"), dt.datetime(2024, 1, 31), -0.25),
        (pair, ("Atlantis", False), -1),
        (("client", "age"), None, -0.5),
    ]
    assert interaction_explanation.reasons(1, label="no")[0]["contribution"] == -2


def test_explanation_text_uses_one_class_for_all_rows(interaction_explanation):
    assert str(interaction_explanation).splitlines() == [
        "Explanation of 2 rows, in log odds",
        "row 0: P(yes) from 0.119 to 0.593",
        "   +2.000  client/city × plan/paid = Oslo, True",
        "   +0.500  client/age = 41.3",
        "   -0.250  plan/start = 2024-01-31",
        "   +0.125  plan/paid = True",
        "row 1: P(yes) from 0.119 to 0.029",
        "   -1.000  client/city × plan/paid = Atlantis, False",
        "   -0.500  client/age = missing",
    ]
