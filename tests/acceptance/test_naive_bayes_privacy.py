"""The arrays of a naive Bayes ensemble contain no training values."""

import numpy as np
import pytest

import jaxnb
from tests.support import KEY, mark_slow_after


@pytest.mark.parametrize("likelihood", mark_slow_after(["gaussian", "kde"]))
def test_centers_are_not_training_values(likelihood, rng):
    # With comonotone columns, the medians of a class are one row.
    X, y = np.exp(np.outer(rng.normal(size=90), [0.2, 0.4, 0.6, 0.8])), np.arange(90) % 3
    params = jaxnb.fit(KEY, X, y, jaxnb.naive_bayes(likelihood=likelihood))
    (shared,) = params.model.ensembles[0].shared
    centers = np.atleast_2d(params.units.decode_mean(shared.center))
    assert np.abs(centers[:, None] - X).min() > 1e-6
    if likelihood == "gaussian":
        np.testing.assert_allclose(centers, [X[y == k].mean(0) for k in range(3)], rtol=1e-5)


def test_absent_class_and_empty_bag_store_no_training_values(rng):
    X, y = rng.normal(size=(90, 4)), np.arange(90) % 3
    bags = jaxnb.Bags(np.stack([y >= 0, y > 0, y < 0]))
    params = jaxnb.fit(KEY, X, y, jaxnb.naive_bayes(), bags=bags)
    (normal,) = params.model.ensembles[0].members.blocks
    means = params.units.decode_mean(normal.mean[:2]).reshape(-1, 1, 4)
    assert np.abs(means - X).min() > 1e-6
    np.testing.assert_array_equal(normal.mean[2], 0)
