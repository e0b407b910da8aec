"""The estimators match the functional API and work inside scikit-learn's meta-estimators."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingClassifier, VotingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxnb
from jaxnb.sklearn import AdditiveClassifier, BaggedNBClassifier, BlendClassifier, BNBDTClassifier
from tests.support import assert_probabilities, fit_and_score, make_blobs, slow

X, Y = make_blobs(120)
TABLE = pd.DataFrame(X).add_prefix("x").assign(sign=np.where(X[:, 0] > 0, "up", None))
EXPECTED_FAILED_CHECKS = {
    f"check_sample_weight_equivalence_on_{kind}_data": "repeated rows are drawn separately"
    for kind in ("dense", "sparse")
}


@pytest.mark.parametrize(
    "estimator", [BaggedNBClassifier(), AdditiveClassifier(), BlendClassifier()], ids=repr
)
@slow
def test_estimator_passes_sklearn_checks(estimator):
    results = check_estimator(
        estimator, expected_failed_checks=EXPECTED_FAILED_CHECKS, on_fail=None
    )
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(result["status"] == "passed" for result in results) > 40


def test_estimator_matches_functional_api():
    estimator = BaggedNBClassifier(alpha=2, random_state=3).fit(TABLE, Y)
    expected = fit_and_score(TABLE, Y, jaxnb.pav_gnb(alpha=2), key=jax.random.key(3))
    np.testing.assert_allclose(estimator.predict_proba(TABLE), expected, atol=1e-6)
    assert estimator.feature_names_in_.tolist() == list(TABLE)


@slow
def test_partial_fit_matches_poisson_bootstrap_fit():
    estimator, cfg = BaggedNBClassifier(random_state=3), jaxnb.pav_gnb(bootstrap="poisson")
    order = np.argsort(Y, stable=True)
    table, y = TABLE.iloc[order], Y[order]
    estimator.partial_fit(table[:10], y[:10], classes=[0, 1, 2])
    np.testing.assert_array_equal(estimator.predict_proba(TABLE)[0], [1, 0, 0])
    estimator.partial_fit(table[:0], y[:0]).partial_fit(table[10:], y[10:])
    expected = fit_and_score(table, y, cfg, TABLE, key=jax.random.key(3))
    np.testing.assert_allclose(estimator.predict_proba(TABLE), expected, atol=1e-5)
    with pytest.raises(ValueError, match="labels 3, which are not in classes"):
        estimator.partial_fit(table[10:], y[10:] + 1)
    with pytest.raises(ValueError, match=r"stream_.cfg. alpha was 1.0, and is 2. Restore"):
        estimator.set_params(alpha=2).partial_fit(table, y)
    with pytest.raises(AttributeError) as error_info:
        estimator.fit(TABLE, Y).partial_fit(TABLE, Y)
    assert "stores no sufficient statistics" in str(error_info.value.__cause__)


@slow
def test_parallel_grid_search_matches_serial_scores():
    pipeline = make_pipeline(StandardScaler(), BaggedNBClassifier(random_state=0))
    grid = {"baggednbclassifier__pooling": ["mean", "log"]}
    scores = [
        GridSearchCV(
            pipeline, grid, scoring="neg_log_loss", cv=2, n_jobs=n_jobs, error_score="raise"
        )
        .fit(X, Y)
        .cv_results_["mean_test_score"]
        for n_jobs in (1, 2)
    ]
    np.testing.assert_allclose(*scores, rtol=1e-5)


def test_calibrated_classifier_cv_beats_majority_baseline():
    calibrated = CalibratedClassifierCV(BaggedNBClassifier(random_state=0), cv=2).fit(TABLE, Y)
    assert_probabilities(calibrated.predict_proba(TABLE))
    assert calibrated.score(TABLE, Y) > np.bincount(Y).max() / len(Y)


SEPARABLE_X, LABELS = X + 20.0 * Y[:, None], np.array(["a", "b", "c"])[Y]


@pytest.mark.parametrize("weighted_classes", [[1, 2], [1]], ids=str)
@pytest.mark.parametrize(
    "estimator",
    [
        BaggedNBClassifier(10, random_state=0),
        BaggedNBClassifier(10, prior={"a": 0.5, "b": 0.3, "c": 0.2}, random_state=0),
        BaggedNBClassifier(10, calibration="oob", random_state=0),
        BNBDTClassifier(10, random_state=0),
        BlendClassifier(random_state=0),
    ],
    ids=["bagged", "prior", "calibrated", "bnbdt", "blend"],
)
@slow
def test_zero_weight_class_keeps_its_probability_column(estimator, weighted_classes):
    has_weight = np.isin(Y, weighted_classes)
    posterior = estimator.fit(SEPARABLE_X, LABELS, has_weight).predict_proba(SEPARABLE_X)
    assert estimator.classes_.tolist() == estimator.params_.classes.tolist() == ["a", "b", "c"]
    assert_probabilities(posterior)
    np.testing.assert_allclose(posterior[:, weighted_classes].sum(1), 1)
    np.testing.assert_allclose(
        np.exp(estimator.predict_log_proba(SEPARABLE_X)), posterior, atol=1e-5
    )
    np.testing.assert_array_equal(estimator.predict(SEPARABLE_X)[has_weight], LABELS[has_weight])


def test_meta_estimators_predict_correct_labels_with_zero_weight_class():
    member, has_weight = BaggedNBClassifier(10, random_state=0), Y > 0
    voting = VotingClassifier([("one", member), ("other", member)], voting="soft")
    for meta_estimator in (voting, BaggingClassifier(member, 3, random_state=0)):
        meta_estimator.fit(SEPARABLE_X, LABELS, sample_weight=1.0 * has_weight)
        np.testing.assert_array_equal(
            meta_estimator.predict(SEPARABLE_X)[has_weight], LABELS[has_weight]
        )
        assert not meta_estimator.predict_proba(SEPARABLE_X)[:, 0].any()


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [2, 1, 0]], ids=str)
def test_partial_fit_keeps_zero_weight_class(order):
    estimator = BaggedNBClassifier(10, random_state=0)
    for k in order:
        estimator.partial_fit(SEPARABLE_X[k == Y], LABELS[k == Y], sample_weight=Y[k == Y])
    assert estimator.classes_.tolist() == ["a", "b", "c"]
    np.testing.assert_allclose(
        estimator.predict_proba(SEPARABLE_X[Y > 0]), np.eye(3)[Y[Y > 0]], atol=1e-6
    )


def test_zero_weight_row_may_have_missing_label():
    estimator = BaggedNBClassifier(10).fit(X, np.where(Y > 0, LABELS, None), Y)
    assert estimator.classes_.tolist() == ["b", "c"]


@pytest.mark.filterwarnings("ignore:A column-vector y")
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_fit_rejects_mismatched_index_order(method):
    y, reversed_table = pd.Series(Y), TABLE[::-1]
    for labels, weight in [(y, None), (y.to_frame(), None), (y, Y), (Y, y), (Y, y.to_frame() + 1)]:
        with pytest.raises(ValueError, match="same labels in a different order"):
            getattr(BaggedNBClassifier(10), method)(reversed_table, labels, sample_weight=weight)


def test_score_rejects_mismatched_index_order():
    y, model = pd.Series(Y), BaggedNBClassifier(10).fit(TABLE, Y)
    assert model.score(TABLE[::-1], y[::-1]) == np.mean(model.predict(TABLE) == Y)
    with pytest.raises(ValueError, match="same labels in a different order"):
        model.score(TABLE[::-1], y)
