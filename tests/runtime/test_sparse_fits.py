"""Sparse tables that mix counts with numeric and nominal columns."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxnb
from jaxnb.sklearn import BaggedNBClassifier, BlendClassifier, BNBDTClassifier
from tests.support import KEY, fit_and_score, slow


@pytest.mark.parametrize(
    ("scaler", "estimator"),
    [
        ("passthrough", BaggedNBClassifier(random_state=0)),
        (StandardScaler(), BaggedNBClassifier(random_state=0)),
        (StandardScaler(), BNBDTClassifier(12, random_state=0)),
        (StandardScaler(), BlendClassifier(random_state=0)),
    ],
    ids=str,
)
@slow
def test_pipeline_with_sparse_transformer_output_is_accurate(scaler, estimator, rng):
    y = np.arange(800) % 2
    table = pd.DataFrame({"heat": rng.normal(37 + 2 * y, 0.5), "ward": rng.integers(10, size=800)})
    columns = ColumnTransformer([("heat", scaler, ["heat"]), ("ward", OneHotEncoder(), ["ward"])])
    assert sparse.issparse(columns.fit_transform(table))
    pipeline = make_pipeline(columns, estimator).fit(table[:400], y[:400])
    assert pipeline.score(table[400:], y[400:]) > 0.95


@slow
def test_mixed_sparse_table_matches_dense_table(rng):
    y, weight = np.arange(90) % 3, 1.0 + np.arange(90) % 4
    X = 1.0 * rng.poisson(0.3 + 0.3 * (y[:, None] == np.arange(9) % 3))
    X[:, 2], X[:, 5] = 1.7e9 + rng.normal(y), (y + rng.integers(2, size=90)) % 3
    X[4, 2] = X[5, 0] = np.nan
    kinds = dict.fromkeys(range(9), "multinomial") | {2: "gaussian", 5: "nominal", 7: "poisson"}
    cfg = jaxnb.pav_gnb(n_members=8, bootstrap="poisson", likelihood=kinds)
    rows = sparse.csr_array(X)
    expected = fit_and_score(X, y, cfg, sample_weight=weight)
    batches = [
        (rows[batch_rows], y[batch_rows], weight[batch_rows])
        for batch_rows in (slice(45), slice(45, None))
    ]
    for params in (
        jaxnb.fit(KEY, rows, y, cfg, sample_weight=weight),
        jaxnb.fit(KEY, X, y, cfg, sample_weight=weight),
        jaxnb.fit_stream(KEY, batches, cfg),
    ):
        for query in (rows, X):
            np.testing.assert_allclose(jaxnb.posterior(params, query), expected, atol=1e-5)
    folds = (jaxnb.cross_validate(KEY, table, y, cfg, 2).posterior for table in (rows, X))
    np.testing.assert_allclose(*folds, atol=1e-5)
