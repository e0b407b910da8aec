"""Rows of thousands of tokens match a float64 oracle: dense, sparse and in ONNX Runtime."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import softmax
from sklearn.naive_bayes import BernoulliNB, ComplementNB, MultinomialNB

import jaxnb
from tests.exported import assert_close, score_onnx
from tests.support import KEY, slow

ORACLES = {"multinomial": MultinomialNB, "complement": ComplementNB, "bernoulli": BernoulliNB}
VOCABULARY_SIZE = 2000


@cache
def generate_documents():
    """Draw Zipf counts. The queries lie between two close classes; the third class is distant."""
    rng, y = np.random.default_rng(0), np.arange(300) % 3
    noise = np.array([[0.02], [0.02], [1]]) * rng.normal(size=(3, VOCABULARY_SIZE))
    frequencies = softmax(noise - np.log(np.arange(1, VOCABULARY_SIZE + 1)), axis=1)
    queries = rng.multinomial([0, 10] + [500] * 48 + [5000] * 200, frequencies[:2].mean(0))
    return rng.multinomial(5000, frequencies[y]).astype(float), y, queries.astype(float)


@slow
@pytest.mark.parametrize("likelihood", [*ORACLES, "poisson"])
def test_long_rows_match_oracle(likelihood, tmp_path):
    X, y, queries = generate_documents()
    if likelihood == "poisson":
        rates = np.array([(X[y == k].sum(0) + 1) / 101 for k in range(3)])
        expected = softmax(queries @ np.log(rates).T - rates.sum(1), axis=1)
    else:
        expected = ORACLES[likelihood]().fit(X, y).predict_proba(queries)
    params = jaxnb.fit(KEY, X, y, jaxnb.naive_bayes(likelihood=likelihood))
    jaxnb.onnx.export(path := tmp_path / "model.onnx", params)
    dense, exported = jaxnb.posterior(params, queries), score_onnx(path, pd.DataFrame(queries))
    for actual in (dense, exported, jaxnb.posterior(params, sparse.csr_array(queries))):
        assert_close(actual, expected)
    assert_close(exported, dense)


@slow
@pytest.mark.parametrize("seed", range(8))
def test_fractional_counts_match_oracle(seed):
    X, y, queries = generate_documents()
    rng = np.random.default_rng(seed)
    alpha, weights = rng.uniform(0.01, 1), rng.uniform(0.5, 1.5, len(y))
    expected = MultinomialNB(alpha=alpha).fit(X, y, weights / weights.mean()).predict_proba(queries)
    cfg = jaxnb.naive_bayes(likelihood="multinomial", alpha=alpha)
    params = jaxnb.fit(KEY, X, y, cfg, sample_weight=weights)
    assert_close(jaxnb.posterior(params, sparse.csr_array(queries)), expected)
