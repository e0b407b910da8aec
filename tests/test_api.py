"""The public API: data frames, label types, summaries and user-defined components."""

import copy
from dataclasses import FrozenInstanceError, dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import softmax
from sklearn.neighbors import NearestCentroid

import jaxnb
from jaxnb.learners import Learner
from tests.support import KEY, TOY_QUERY, TOY_X, TOY_Y, fit_and_score, make_blobs

X, Y = make_blobs()
COLUMNS = dict(zip("abcd", X.T, strict=True))


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frame_columns_are_matched_by_name(convert):
    query = convert({"id": np.arange(90), **dict(reversed(COLUMNS.items()))})
    actual = fit_and_score(convert(COLUMNS), Y, jaxnb.pav_gnb(), query)
    np.testing.assert_allclose(actual, fit_and_score(X, Y, jaxnb.pav_gnb()), atol=1e-6)
    with pytest.raises(ValueError, match="X is missing the columns 'b', 'c', 'd'"):
        fit_and_score(convert(COLUMNS), Y, jaxnb.pav_gnb(), convert({"a": X[:, 0]}))


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["no", "yes"]),
        np.array(["no", "yes"], object),
        np.array(["no", "yes"], np.dtypes.StringDType()),
        np.array([b"no", b"yes"]),
        np.array([True, False]),
        np.array([2**40, -3]),
        np.array([7, 200], np.uint8),
        np.array([1.0, 2.0], np.float32),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]"),
    ],
)
def test_predictions_have_the_dtype_of_y(labels):
    predicted = jaxnb.predict(jaxnb.fit(KEY, TOY_X, labels[TOY_Y]), TOY_X)
    assert predicted.dtype == labels.dtype
    np.testing.assert_array_equal(predicted, labels[TOY_Y])


@pytest.mark.parametrize(
    "convert", [list, pd.Series, pd.Categorical, pl.Series, pa.array, pd.DataFrame]
)
def test_labels_are_accepted_in_any_container(convert):
    y = ["low", "low", "high", "high"]
    assert jaxnb.predict(jaxnb.fit(KEY, TOY_X, convert(y)), TOY_X).tolist() == y


@pytest.mark.parametrize("convert", [dict, pd.Series])
def test_prior_mapping_is_matched_by_label(convert):
    by_label = jaxnb.naive_bayes(prior=convert({"b": 0.9, "a": 0.1}))
    params = jaxnb.fit(KEY, TOY_X, list("bbaa"), by_label)
    np.testing.assert_allclose(jaxnb.posterior(params, [[2.5]]), [[0.1, 0.9]], atol=1e-5)


def test_calls_do_not_mutate_or_alias_their_arguments():
    arguments = [np.float32(X * 1e4), Y.copy(), np.arange(90.0)]
    originals = copy.deepcopy(arguments)
    params = jaxnb.fit(KEY, *arguments[:2], sample_weight=arguments[2])
    posterior = np.asarray(jaxnb.posterior(params, arguments[0]))
    for argument, original in zip(arguments, originals, strict=True):
        np.testing.assert_array_equal(argument, original)
        argument[:] = 0  # This would change `params` if it stored a view of the argument.
    np.testing.assert_array_equal(jaxnb.posterior(params, originals[0]), posterior)
    with pytest.raises(FrozenInstanceError):
        params.model = None


def test_member_statistics_are_in_original_units(rng):
    offset_values = rng.normal(1.7e9, [1.0, 1e-3, 1e5], (90, 3))
    members = jaxnb.members(jaxnb.fit(KEY, offset_values, Y, jaxnb.naive_bayes()))
    for k in range(3):
        rows = offset_values[k == Y]
        np.testing.assert_allclose(members.variance[0, k], rows.var(0), rtol=1e-4)
        assert (np.abs(members.mean[0, k] - rows.mean(0)) < 1e-3 * rows.std(0)).all()


def test_summary_names_the_classes_and_columns():
    params = jaxnb.fit(KEY, pd.DataFrame({"dose": TOY_X[:, 0]}), list("aabb"), jaxnb.naive_bayes())
    text = jaxnb.summary(params)
    assert text.startswith(str(params))
    assert " ".join(text.splitlines()[-1].split()) == "dose gaussian 100% 0.5 ± 0.5 4.5 ± 0.5"


def test_str_of_large_model_is_truncated(rng):
    params = jaxnb.fit(KEY, rng.normal(size=(400, 300)), np.arange(400) % 40, jaxnb.naive_bayes())
    assert len(str(params)) < 300
    assert "and 34 more" in str(params)
    assert "jaxnb model" in str(jax.tree.map(jnp.shape, params))


def test_custom_pooling_function_is_applied():
    params = jaxnb.fit(KEY, X, Y, jaxnb.pav_gnb(pooling=lambda p: jnp.median(p, axis=0)))
    median = np.median(jaxnb.member_posteriors(params, X), axis=0)
    expected = median / median.sum(1, keepdims=True)
    np.testing.assert_allclose(jaxnb.posterior(params, X), expected, atol=1e-6)
    with pytest.raises(ValueError, match="reduce over axis 0"):
        fit_and_score(TOY_X, TOY_Y, jaxnb.pav_gnb(pooling=lambda p: p.mean(1)), TOY_QUERY)


@dataclass(frozen=True)
class CentroidLearner(Learner):
    def prepare(self, data, y, weight, n_classes):
        return jnp.arange(n_classes)

    def fit(self, key, classes, data, y, weight, columns):
        class_weights = jnp.where(y[None] == classes[:, None], weight[None], 0)
        return class_weights @ data.values / class_weights.sum(1, keepdims=True)

    def log_scores(self, classes, centroids, data):
        return -((data.values[:, None] - centroids[None]) ** 2).sum(2)


def test_custom_learner_matches_nearest_centroid():
    cfg = jaxnb.Config((jaxnb.Family(CentroidLearner(), rows="none", n_members=1),))
    predicted = jaxnb.predict(jaxnb.fit(KEY, X, Y, cfg), X)
    np.testing.assert_array_equal(predicted, NearestCentroid().fit(X, Y).predict(X))


def test_families_draw_independently_and_pool_by_geometric_mean():
    params = jaxnb.fit(KEY, X, Y, jaxnb.Config(jaxnb.pav_gnb(n_members=5).families * 2))
    first, second = np.split(np.asarray(jaxnb.member_posteriors(params, X)), 2)
    assert not np.allclose(first, second, atol=0.01)
    expected = softmax((np.log(first.mean(0)) + np.log(second.mean(0))) / 2, axis=1)
    np.testing.assert_allclose(jaxnb.posterior(params, X), expected, atol=1e-5)
