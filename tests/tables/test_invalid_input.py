"""Each error names the argument, the row or column and the fix, and precedes compilation."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxnb
from tests.support import KEY, TOY_X, TOY_Y, slow

INFINITE = np.array([[0, 1], [1, 1], [4, -np.inf], [5, 1]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": INFINITE}, r"X contains infinity \(-inf\) in row 2, column 1\. Replace"),
        ({"X": pd.DataFrame(INFINITE, columns=["a", "b"])}, r"row 2, column 'b'"),
        ({"X": TOY_X.ravel()}, r"X has shape \(4,\).*reshape"),
        ({"X": TOY_X[:0], "y": []}, "X has no rows"),
        ({"X": TOY_X[:, :0]}, "X has no columns"),
        ({"y": [0, np.nan, 1, 1]}, "y has a missing label in row 1. Drop"),
        ({"y": ["a", "a", None, "b"]}, "missing label in row 2"),
        ({"y": ["a", "a", np.nan, "b"]}, "missing label in row 2"),
        ({"y": ["a", "a", "b", " "]}, "missing label in row 3"),
        ({"y": pd.array(["a", pd.NA, "b", "b"], "string")}, "missing label in row 1"),
        ({"y": [0, 0, 1]}, "y has 3 values, but X has 4 rows"),
        ({"y": np.eye(4)}, r"y has shape \(4, 4\)"),
        ({"y": [1, 1, 1, 1]}, "y has only one class, 1. Pass"),
        ({"y": [0, 0, 1.5, 1]}, "y contains the non-integer label 1.5 in row 2.*bin the values"),
        ({"y": [0, 0, np.inf, 1]}, "y contains the non-integer label inf in row 2"),
        ({"y": [1, 1, "a", "a"]}, "y mixes labels of several types"),
        ({"sample_weight": [1, -1, 1, 1]}, "sample_weight has a negative weight, -1.0, in row 1"),
        ({"sample_weight": [1, 1, np.nan, 1]}, "sample_weight .* not finite, nan, in row 2"),
        ({"sample_weight": [0, 0, 0, 0]}, "sample_weight is zero in every row"),
        ({"sample_weight": [1, 1, 0, 0]}, "only one class, 0 in its rows of positive"),
        ({"sample_weight": [1, 1]}, "sample_weight has 2 values"),
        ({"sample_weight": list("abcd")}, "sample_weight is not numeric"),
        ({"cfg": jaxnb.pav_gnb(prior=[0.2, 0.3, 0.5])}, "prior has 3 values for 2 classes"),
        ({"cfg": jaxnb.pav_gnb(prior={0: 0.5, 2: 0.5})}, "prior has the labels 0, 2"),
        ({"cfg": jaxnb.pav_gnb(n_classes=3), "y": [0, 0, 7, 7]}, "n_classes is 3, but y has"),
        ({"cfg": jaxnb.pav_gnb}, "cfg is .* Pass a jaxnb.Config"),
        ({"key": 0}, r"key is int\. .*jax.random.key\(0\)"),
        ({"key": jax.random.split(KEY)}, r"key is an array of shape \(2,\)"),
        ({"mesh": 2}, "mesh is"),
    ],
)
def test_fit_rejects_invalid_arguments_before_compiling(overrides, message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxnb.fit(**{"key": KEY, "X": TOY_X, "y": TOY_Y} | overrides)
    assert not compilations


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_members": 0}, "n_members is 0. Pass an integer of at least 1"),
        ({"n_members": 2.5}, "n_members is 2.5"),
        ({"feature_fraction": 0}, r"feature_fraction is 0\..*\(0, 1\]"),
        ({"feature_fraction": 1.5}, "feature_fraction is 1.5"),
        ({"feature_fraction": np.nan}, "feature_fraction is nan"),
        ({"feature_fraction": "log2"}, "feature_fraction is 'log2'"),
        ({"bootstrap": True}, "bootstrap is True. Pass one of .*'stratified'"),
        ({"pooling": "max"}, "pooling is 'max'. Pass one of .*'mean'"),
        ({"prior": [0.5, 0.6]}, "prior sums to 1.1"),
        ({"prior": [-0.5, 1.5]}, r"prior\[0\] is -0.5"),
        ({"prior": "uniform"}, "prior is 'uniform'"),
        ({"alpha": -1}, "alpha is -1"),
        ({"screen": 0}, "screen is 0"),
        ({"likelihood": "normal"}, "likelihood is 'normal'. Pass one of .*'gaussian'"),
        ({"likelihood": {"age": ["kde"]}}, r"likelihood\['age'\] is"),
        ({"n_classes": 1}, "n_classes is 1"),
        ({"n_estimators": 5}, "'n_estimators' is not a keyword.*n_members"),
    ],
)
def test_preset_rejects_invalid_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxnb.pav_gnb(**options)


@pytest.mark.parametrize(
    "score", [jaxnb.posterior, jaxnb.log_posterior, jaxnb.predict, jaxnb.member_posteriors]
)
def test_scoring_rejects_invalid_arguments(score):
    params = jaxnb.fit(KEY, TOY_X, TOY_Y)
    with pytest.raises(ValueError, match="X has 2 columns, but the model was fitted on 1"):
        score(params, np.ones((3, 2)))
    with pytest.raises(ValueError, match=r"infinity \(inf\) in row 1, column 0"):
        score(params, [[1], [np.inf]])
    with pytest.raises(TypeError, match="params is a ndarray"):
        score(TOY_X, params)


def test_traced_labels_require_n_classes():
    with pytest.raises(ValueError, match=r"y is traced.*n_classes"):
        jax.jit(jaxnb.fit)(KEY, TOY_X, TOY_Y)


@slow
@pytest.mark.parametrize(
    ("y", "weight"),
    [([0, 0, 1, 2], [1, 1, 1, 1]), ([0, np.nan, 1, 1], [1, 1, 1, 1]), (TOY_Y, [1, -1, 1, 1])],
)
def test_invalid_traced_values_give_nan(y, weight):
    def compute_posterior(y, weight):
        cfg = jaxnb.pav_gnb(n_members=3, n_classes=2, pooling="vote")
        return jaxnb.posterior(jaxnb.fit(KEY, TOY_X, y, cfg, sample_weight=weight), TOY_X)

    assert np.isnan(jax.jit(compute_posterior)(np.array(y), np.array(weight))).all()
