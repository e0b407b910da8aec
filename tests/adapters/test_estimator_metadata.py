"""The estimators take groups, directly and by metadata routing, and a scalar sample weight."""

import numpy as np
import pytest
import sklearn
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import jaxnb
from jaxnb.sklearn import AdditiveClassifier, BaggedNBClassifier, BlendClassifier, BNBDTClassifier
from tests.support import fit_and_score, make_blobs, mark_slow_after

X, Y = make_blobs(120)
GROUPS = np.arange(120) // 4
PRESETS = {
    "naive_bayes": (BaggedNBClassifier, jaxnb.pav_gnb),
    "additive": (AdditiveClassifier, jaxnb.additive),
    "bnbdt": (BNBDTClassifier, jaxnb.bnbdt),
    "blend": (BlendClassifier, jaxnb.blend),
}


def assert_fitted_with_groups(estimator, rows=slice(None), cfg=None, **keywords):
    expected = fit_and_score(X[rows], Y[rows], cfg, X, groups=GROUPS[rows], **keywords)
    np.testing.assert_allclose(estimator.predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize("estimator_and_preset", mark_slow_after(PRESETS))
def test_groups_are_passed_to_fit(estimator_and_preset):
    estimator_class, preset = estimator_and_preset
    estimator = estimator_class(random_state=0).fit(X, Y, groups=GROUPS)
    assert_fitted_with_groups(estimator, cfg=preset())


def test_groups_are_passed_to_fit_with_zero_weights():
    weight = np.arange(120) % 3
    estimator = BaggedNBClassifier(random_state=0).fit(X, Y, weight, GROUPS)
    assert_fitted_with_groups(estimator, sample_weight=weight)
    assert np.abs(estimator.predict_proba(X) - fit_and_score(X, Y, None)).max() > 0.01


def test_groups_are_routed_by_default():
    with sklearn.config_context(enable_metadata_routing=True):
        estimator, splitter = BaggedNBClassifier(random_state=0), GroupKFold(2)
        pipeline = make_pipeline(FunctionTransformer(), estimator)
        assert_fitted_with_groups(pipeline.fit(X, Y, groups=GROUPS))
        search = GridSearchCV(estimator, {"alpha": [1.0]}, cv=splitter)
        assert_fitted_with_groups(search.fit(X, Y, groups=GROUPS))
        options = {"return_estimator": True, "return_indices": True}
        result = cross_validate(pipeline, X, Y, cv=splitter, params={"groups": GROUPS}, **options)
        assert_fitted_with_groups(result["estimator"][0], result["indices"]["train"][0])


@pytest.mark.parametrize("weight", [2, 0.5, np.float32(3), np.array(2.0)], ids=repr)
def test_scalar_weight_equals_a_constant_vector(weight):
    estimator = BaggedNBClassifier(random_state=0).fit(X, Y, weight)
    np.testing.assert_allclose(estimator.predict_proba(X), fit_and_score(X, Y, None), atol=1e-6)
    assert estimator.score(X, Y, weight) == pytest.approx(np.mean(estimator.predict(X) == Y))


def test_scalar_weight_is_relative_to_other_batches():
    estimator = BaggedNBClassifier(bootstrap="poisson", random_state=0)
    estimator.partial_fit(X[:60], Y[:60], sample_weight=1).partial_fit(X[60:], Y[60:], None, 5)
    cfg, weight = jaxnb.pav_gnb(bootstrap="poisson"), np.repeat([1, 5], 60)
    expected = fit_and_score(X, Y, cfg, sample_weight=weight)
    np.testing.assert_allclose(estimator.predict_proba(X), expected, atol=1e-5)


def test_negative_scalar_weight_is_rejected():
    with pytest.raises(ValueError, match="sample_weight has a negative weight"):
        BaggedNBClassifier().fit(X, Y, -1.0)
