"""Regression tests for unnecessary recompilation."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import jaxnb
from jaxnb.backend.namespace import use_backend
from tests.support import KEY, make_blobs, slow


@use_backend("jax")
def test_new_keys_names_and_similar_row_counts_do_not_recompile(compilations):
    keys = list(jax.random.split(KEY, 3))
    X, y = make_blobs(700, 71)
    jaxnb.posterior(jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(n_members=13)), X)
    assert compilations
    compilations.clear()
    for seed, (key, n_rows) in enumerate(zip(keys, [650, 701, 790], strict=True)):
        X, y = make_blobs(n_rows, 71, seed=seed)
        frame = pd.DataFrame(X).add_prefix(f"column {seed}.")
        params = jaxnb.fit(key, frame, y + seed, jaxnb.pav_gnb(n_members=13), sample_weight=1 + y)
        jaxnb.posterior(params, frame)
        jaxnb.predict(params, frame)
    assert not compilations


@slow
@use_backend("jax")
def test_batches_up_to_1000_rows_compile_at_most_four_executables(compilations):
    X, y = make_blobs(1000, 72)
    params = jaxnb.fit(KEY, X, y)
    X[900, 0] = float("nan")
    compilations.clear()
    for n_rows in [*range(1, 1000, 7), 1000]:
        jaxnb.posterior(params, X[:n_rows])
    assert 1 <= len(compilations) <= 4


@pytest.mark.parametrize(
    ("cfg", "n_columns", "convert"),
    [
        (jaxnb.pav_gnb(), 6, np.asarray),
        (jaxnb.pav_gnb(), 90, np.asarray),
        (jaxnb.bagged_nb(likelihood="multinomial"), 90, sparse.csr_array),
        (jaxnb.random_forest(n_members=4), 6, np.asarray),
        (jaxnb.additive(), 6, np.asarray),
        (jaxnb.blend(), 6, np.asarray),
    ],
)
@slow
def test_warm_up_prevents_compilation_for_any_batch_size(
    cfg, n_columns, convert, compilations, tmp_path
):
    X, y = make_blobs(300, n_columns)
    X = np.abs(X).round(0 if convert is sparse.csr_array else 5)
    jaxnb.save(tmp_path / "model", jaxnb.fit(KEY, convert(X), y, cfg))
    params = jaxnb.load(tmp_path / "model")
    jaxnb.warm_up(params, convert(X[:1]))
    compilations.clear()
    for n_rows in (1, 2, 17, 50, 129, 400, 1025, 2500, 4097, 13_000, 70_000):
        batch = np.resize(X, (n_rows, n_columns))
        jaxnb.predict(params, convert(batch))
        batch[-1, 0] = np.nan if convert is np.asarray else 0
        assert np.isfinite(jaxnb.posterior(params, convert(batch))).all()
    assert not compilations
