"""Class weights, log odds, importances and threads of the estimators."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.special import expit, logsumexp
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import permutation_importance
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils.class_weight import compute_sample_weight

import jaxnb
from jaxnb.backend.threads import count_free_cores
from jaxnb.sklearn import (
    AdditiveClassifier,
    BaggedNBClassifier,
    BlendClassifier,
    BNBDTClassifier,
    importances,
)
from tests.support import make_blobs, mark_slow_after, slow

X, Y = make_blobs(120)
LABELS = np.array(["a", "b", "c"])[Y]
ESTIMATORS = {
    "bagged": BaggedNBClassifier(random_state=0),
    "bnbdt": BNBDTClassifier(20, random_state=0),
    "additive": AdditiveClassifier(random_state=0),
    "blend": BlendClassifier(random_state=0),
}
parametrize_estimators = pytest.mark.parametrize("estimator", mark_slow_after(ESTIMATORS, 0))


def make_single_member_estimator(**options):
    """Return an estimator that equals GaussianNB, except that its variances use ddof=1."""
    return BaggedNBClassifier(1, feature_fraction=1.0, bootstrap="none", **options)


@pytest.mark.parametrize("class_weight", ["balanced", {"a": 5, "c": 0.5}], ids=str)
def test_class_weight_matches_sklearn_sample_weight(class_weight):
    weight = compute_sample_weight(class_weight, LABELS)
    expected = BaggedNBClassifier(random_state=0).fit(X, LABELS, weight).predict_proba(X)
    weighted = BaggedNBClassifier(class_weight=class_weight, random_state=0).fit(X, LABELS)
    np.testing.assert_allclose(weighted.predict_proba(X), expected, atol=1e-6)


@slow
def test_class_weight_multiplies_sample_weight(rng):
    weight = rng.integers(3, size=120)
    y, totals = np.where(weight > 0, LABELS, None), np.bincount(Y, weight)
    for class_weight, prior in [("balanced", np.ones(3)), ({"a": 0, "b": 2}, totals * [0, 2, 1])]:
        model = make_single_member_estimator(class_weight=class_weight).fit(X, y, weight)
        actual = jaxnb.members(model.params_).prior[0]
        np.testing.assert_allclose(actual, prior / prior.sum(), atol=1e-6)


@parametrize_estimators
def test_heavily_weighted_class_is_predicted_for_uninformative_features(estimator, rng):
    noise, query = rng.normal(size=(2, *X.shape))  # The shape of X reuses its executables.
    for n_classes in (2, 3):
        class_weight = dict.fromkeys(range(n_classes), 1e-4) | {0: 1000}
        model = clone(estimator).set_params(class_weight=class_weight)
        assert np.mean(model.fit(noise, np.arange(len(X)) % n_classes).predict(query) == 0) > 0.9


@slow
def test_partial_fit_applies_class_weight():
    class_weight = {"a": 5, "c": 0.5}
    streamed = make_single_member_estimator(class_weight=class_weight)
    for label in "bac":
        streamed.partial_fit(X[label == LABELS], LABELS[label == LABELS])
    fitted = make_single_member_estimator(class_weight=class_weight).fit(X, LABELS)
    expected = fitted.predict_proba(X)
    np.testing.assert_allclose(streamed.predict_proba(X), expected, atol=1e-5)
    with pytest.raises(AttributeError, match="neither partial_fit nor a pickle"):
        _ = streamed.feature_importances_
    with pytest.raises(ValueError, match="partial_fit receives one batch per call"):
        make_single_member_estimator(class_weight="balanced").partial_fit(X, Y)


@pytest.mark.parametrize(
    ("class_weight", "message"),
    [
        ("auto", "Pass 'balanced', a dict by label"),
        ({"a": -1}, r"class_weight\['a'\] is -1"),
        ({"a": np.nan}, "Pass a finite, non-negative weight"),
        ({"A": 2}, "has the labels 'A', but the classes are 'a', 'b', 'c'"),
    ],
)
def test_invalid_class_weight_is_rejected(class_weight, message):
    with pytest.raises(ValueError, match=message):
        BaggedNBClassifier(class_weight=class_weight).fit(X, LABELS)


@pytest.mark.parametrize("n_classes", mark_slow_after([3, 2]))
def test_log_odds_are_accurate_when_probabilities_saturate(n_classes):
    y, query = np.minimum(Y, n_classes - 1), np.r_[X[:60], 30 * X[:60]]
    reference_model = GaussianNB(var_smoothing=0).fit(X, y)
    reference_model.var_ *= (reference_model.class_count_ / (reference_model.class_count_ - 1))[
        :, None
    ]
    joint = reference_model.predict_joint_log_proba(query)
    log_complement = [logsumexp(np.delete(joint, k, 1), axis=1) for k in range(n_classes)]
    expected = joint - np.transpose(log_complement)
    assert (expit(expected) == 1).sum() > 30
    actual = make_single_member_estimator().fit(X, y).decision_function(query)
    expected = expected[:, 1] if n_classes == 2 else expected
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


@parametrize_estimators
def test_log_odds_are_finite_and_agree_with_the_probabilities(estimator):
    for weight in (None, Y > 0, Y == 1):
        model = clone(estimator).fit(X, Y, weight)
        log_odds = model.decision_function(X)
        assert np.isfinite(log_odds).all()
        np.testing.assert_array_equal(log_odds.argmax(1), model.predict(X))
        # The BNBDT tolerance is half a vote.
        tolerance = 0.5 / 20 if isinstance(model, BNBDTClassifier) else 1e-5
        np.testing.assert_allclose(expit(log_odds), model.predict_proba(X), atol=tolerance)


def make_mixed_table(rng, n_rows=400):
    """Return a table and labels. Only the columns `spend` and `plan` are informative."""
    y = rng.integers(2, size=n_rows)
    columns = {
        "height": rng.normal(size=n_rows),
        "spend": np.where(rng.random(n_rows) < 0.1, np.nan, rng.normal(1.5 * y)),
        "city": rng.choice(["north", "south", "east"], n_rows),
        "plan": np.where(rng.random(n_rows) < 0.15 + 0.7 * y, "monthly", "yearly"),
        "age": rng.integers(20, 70, n_rows),
    }
    return pd.DataFrame(columns), np.array(["stays", "leaves"])[y]


@parametrize_estimators
def test_select_from_model_selects_informative_columns(estimator, rng):
    selector = SelectFromModel(estimator, max_features=2, threshold=0).fit(*make_mixed_table(rng))
    selector = pickle.loads(pickle.dumps(selector))
    assert selector.get_feature_names_out().tolist() == ["spend", "plan"]


@slow
def test_rfe_selects_informative_columns(rng):
    encoder = make_column_transformer((TargetEncoder(), ["city", "plan"]), remainder="passthrough")
    pipeline = make_pipeline(
        encoder, RFE(BaggedNBClassifier(random_state=0), n_features_to_select=2)
    )
    names = pipeline.fit(*make_mixed_table(rng)).get_feature_names_out()
    assert [name.split("__")[1] for name in names] == ["plan", "spend"]


@slow
def test_importances_match_normalized_permutation_importance(rng):
    table, labels = make_mixed_table(rng, 5000)
    y = (labels == "leaves").astype(int)
    model = BaggedNBClassifier(random_state=0).fit(table, y)
    permutation_result = permutation_importance(
        model, table, y, scoring="neg_brier_score", random_state=0
    )
    expected = permutation_result.importances_mean / permutation_result.importances_mean.sum()
    np.testing.assert_allclose(model.feature_importances_, expected, atol=0.05)


@pytest.mark.parametrize(
    "convert",
    mark_slow_after(
        [
            np.asarray,
            np.ndarray.tolist,
            pl.DataFrame,
            lambda X: pd.DataFrame(X, index=range(len(X), 0, -1)),
            lambda X: pa.table(dict(zip("abcd", X.T, strict=True))),
            lambda X: [dict(zip("abcd", row, strict=True)) for row in X],
            sparse.coo_array,
        ]
    ),
)
def test_importances_are_recomputed_after_refit(convert, monkeypatch):
    monkeypatch.setattr(importances, "MAX_SAMPLE_ROWS", 100)
    model = BaggedNBClassifier(random_state=0)
    for column in (1, 3):
        model.fit(convert(X + 9.0 * np.outer(Y, np.arange(4) == column)), LABELS)
        assert model.feature_importances_.argmax() == column
        assert model.feature_importances_.sum() == pytest.approx(1)


@slow
def test_importances_identify_informative_token_in_sparse_frame(rng):
    y, token_counts = np.arange(300) % 2, rng.poisson(0.05, (300, 250))
    token_counts[:, 7] = 3 * y * rng.integers(2, size=300)
    frame = pd.DataFrame.sparse.from_spmatrix(sparse.csr_matrix(token_counts))
    model = make_single_member_estimator().fit(frame, y, np.arange(300) > 9)
    del frame[7]
    assert model.feature_importances_.argmax() == 7


@pytest.mark.parametrize("is_cheap", [True, False])
def test_pickle_contains_no_training_rows(is_cheap, monkeypatch):
    monkeypatch.setattr(importances, "MAX_SAMPLE_ROWS", 100)
    monkeypatch.setattr(importances, "MAX_CHEAP_COLUMNS", 4 if is_cheap else 3)
    model = BaggedNBClassifier(random_state=0).fit(X, Y)
    dumped = pickle.dumps(model)
    assert not any(row.tobytes() in dumped for row in X)
    loaded = pickle.loads(dumped)
    if is_cheap:
        np.testing.assert_array_equal(loaded.feature_importances_, model.feature_importances_)
    else:
        with pytest.raises(AttributeError, match="before pickling"):
            _ = loaded.feature_importances_
        assert model.feature_importances_.any()


def test_fit_and_html_repr_do_not_compute_importances(monkeypatch):
    monkeypatch.setattr(
        jaxnb, "importance", lambda *_, **__: pytest.fail("jaxnb.importance was called.")
    )
    model = BaggedNBClassifier(random_state=0).fit(X, Y)
    assert "BaggedNBClassifier" in model._repr_html_()
    assert "predict" in dir(model)
    assert not hasattr(clone(model), "feature_importances_")


def test_n_jobs_limits_threads_in_each_call(monkeypatch):
    thread_counts = []

    def record_thread_count(function):
        return lambda *a, **k: thread_counts.append(count_free_cores()) or function(*a, **k)

    for name in ("fit", "predict", "posterior"):
        monkeypatch.setattr(jaxnb, name, record_thread_count(getattr(jaxnb, name)))
    model = BaggedNBClassifier(n_jobs=1, random_state=0).fit(X, Y)
    model.predict(X), model.predict_proba(X)
    assert thread_counts == [1, 1, 1]
