"""Samples of `datasets.simulate` follow the specified Gaussian class distributions."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

from jaxnb.datasets import OVERLAPS, simulate
from tests.support import KEY


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_simulated_moments_and_posterior_match_the_distribution(overlap):
    step, correlation = OVERLAPS[overlap]
    covariance = correlation + (1 - correlation) * np.eye(4)
    X, y, posterior = simulate(KEY, 60_000, 4, 3, overlap)
    np.testing.assert_allclose(np.bincount(y) / len(y), 1 / 3, atol=0.01)
    noise = X - step * y[:, None]
    np.testing.assert_allclose(noise.mean(0), 0, atol=0.02)
    np.testing.assert_allclose(np.cov(noise.T), covariance, atol=0.03)
    densities = [multivariate_normal.logpdf(X, [k * step] * 4, covariance) for k in range(3)]
    np.testing.assert_allclose(posterior, softmax(densities, axis=0).T, atol=1e-9)


def test_the_same_key_gives_the_same_rows():
    np.testing.assert_array_equal(simulate(KEY, 5, 2).X, simulate(KEY, 5, 2).X)


def test_unknown_overlap_is_rejected():
    with pytest.raises(ValueError, match=r"overlap is 'some'. Pass one of"):
        simulate(KEY, overlap="some")
