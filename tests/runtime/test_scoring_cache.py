"""A posterior does not depend on the JAX settings of earlier calls."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxnb
from tests.support import KEY, mark_slow_after

# The config, the number of columns and the type of the query, for each cached form of a model.
CASES = {
    "sparse": (jaxnb.naive_bayes(likelihood="bernoulli"), 5, sparse.csr_array),
    "derived": (jaxnb.pav_gnb(), 700, np.asarray),
    "padded": (jaxnb.naive_bayes(), 5, np.asarray),
    "packed": (jaxnb.decision_tree(max_depth=2), 5, np.asarray),
}


@pytest.mark.parametrize("case", mark_slow_after(CASES))
def test_x64_posterior_is_independent_of_earlier_float32_calls(case, rng):
    cfg, column_count, convert = case
    X, y = rng.poisson(1, (60, column_count)) * rng.random((60, column_count)), np.arange(60) % 3
    query = convert(rng.permuted(X, axis=0))
    with jax.enable_x64(True):
        params = jax.device_get(jaxnb.fit(KEY, X, y, cfg))
        expected = jaxnb.posterior(replace(params), query)
    jaxnb.posterior(params, query)
    if cfg is CASES["padded"][0]:
        jaxnb.warm_up(params, query)
    with jax.enable_x64(True):
        actual = jaxnb.posterior(params, query)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected)
