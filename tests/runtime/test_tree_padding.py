"""Small tree fits are padded to share executables without changing the results."""

import chex
import jax
import numpy as np
import pytest

import jaxnb
from jaxnb.backend.arrays import concatenate_padded_arrays
from jaxnb.backend.namespace import use_backend
from jaxnb.runtime import cache, fitting, limit_threads, packed_trees, padded_trees, scoring
from tests.runtime.tables import make_table
from tests.support import KEY, slow

FOREST = jaxnb.random_forest(n_members=27)


def fail_if_called(*_):
    raise AssertionError("Expected the padded implementation, but the unpadded one was called.")


def assert_same_trees(*models):
    """Compare exactly, except for the unused capacity, which depends on the row layout."""
    trees = [params.model.ensembles[0].members for params in models]
    for arrays in zip(*trees, strict=True):
        chex.assert_trees_all_equal_dtypes(*arrays)
        np.testing.assert_array_equal(*np.split(concatenate_padded_arrays(*arrays), 2))


def fit_unpadded_trees(monkeypatch, *args, **options):
    with monkeypatch.context() as patch:
        patch.setattr(padded_trees, "MAX_PADDED_TREES", 0)
        return jaxnb.fit(KEY, *args, **options)


def fit_padded(monkeypatch, *args, **options):
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "fit_members_sequentially", fail_if_called)
        return jaxnb.fit(KEY, *args, **options)


def assert_packing_preserves_posterior(params, X, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(scoring, "score_in_batches", fail_if_called)
        actual = jaxnb.posterior(params, X)
    with jaxnb.runtime.force("loops"):
        expected = jaxnb.posterior(params, X)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


SLOW_CASES = {
    "few numeric columns": ((40, 2, (), 2), FOREST),
    "max numeric columns": ((4000, 64, (), 8), jaxnb.random_forest(n_members=11)),
    "only nominal columns": (
        (1100, 0, (2, 128, 4), 3),
        jaxnb.bagged_dt(n_members=3, feature_fraction=0.7),
    ),
    "filter": ((300, 3, (3, 40), 5, 0.1), jaxnb.bnbdt(n_members=27)),
    "limits": ((500, 4, (9,), 3, 0.1), jaxnb.decision_tree(max_depth=2, min_leaf_weight=5)),
    "balanced": ((200, 2, (), 3), jaxnb.bagged_dt(n_members=4, bootstrap="balanced")),
    "stratified": ((90, 1, (), 7), jaxnb.bagged_dt(n_members=4, bootstrap="stratified")),
}


@pytest.mark.parametrize(
    ("shape", "cfg"),
    [
        pytest.param((300, 3, (3, 40, 5), 5, 0.1), FOREST, id="mixed"),
        *(pytest.param(*case, id=name, marks=slow) for name, case in SLOW_CASES.items()),
    ],
)
def test_padding_preserves_trees_and_posterior(shape, cfg, monkeypatch):
    X, y = make_table(0, *shape)
    padded, unpadded = (fit(monkeypatch, X, y, cfg) for fit in (fit_padded, fit_unpadded_trees))
    assert_same_trees(padded, unpadded)
    assert_packing_preserves_posterior(padded, make_table(1, *shape)[0], monkeypatch)


@slow
def test_padding_preserves_weighted_grouped_fit_within_rounding(monkeypatch):
    X, y = make_table(0, 300, 3, (3, 40), 5, 0.1)
    options = {"sample_weight": np.arange(300) % 5, "groups": np.arange(300) // 2}
    fits = (fit(monkeypatch, X, y, FOREST, **options) for fit in (fit_padded, fit_unpadded_trees))
    with use_backend("jax"):  # The same row layout gives the same sums of weights.
        chex.assert_trees_all_close(*fits, rtol=1e-6)


@slow
def test_padding_preserves_oob_posterior(monkeypatch):
    X, y = make_table(0, 300, 3, (3, 40, 5), 5, 0.1)
    padded = jaxnb.oob_posterior(KEY, X, y, FOREST)
    monkeypatch.setattr(padded_trees, "MAX_PADDED_TREES", 0)
    np.testing.assert_array_equal(padded, jaxnb.oob_posterior(KEY, X, y, FOREST))


@slow
def test_padding_preserves_trees_under_x64(monkeypatch):
    X, y = make_table(0, 100, 2, (3,), 2)
    float32_params = jaxnb.fit(KEY, X, y, FOREST)
    # numpy_dtype_promotion is thread-local, so worker threads would not inherit it.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), limit_threads(1):
        padded, unpadded = (
            fit(monkeypatch, X, y, FOREST) for fit in (fit_padded, fit_unpadded_trees)
        )
        assert_same_trees(padded, unpadded)
        assert_packing_preserves_posterior(padded, X, monkeypatch)
        assert_packing_preserves_posterior(jax.tree.map(np.array, float32_params), X, monkeypatch)


@pytest.mark.parametrize("pooling", ["mean", pytest.param("vote", marks=slow)])
def test_empty_tree_assigns_no_probability_to_padded_classes(pooling, monkeypatch):
    X, y = make_table(0, 2, 1, (3,), 2)
    cfg = jaxnb.random_forest(bootstrap="poisson", pooling=pooling)
    params = jaxnb.fit(KEY, X, y, cfg)
    assert not np.asarray(params.model.ensembles[0].members.weights).any(1).all()
    assert_packing_preserves_posterior(params, X, monkeypatch)


def test_multiple_packs_and_batches_match_unpacked_posterior(monkeypatch):
    X, y = make_table(0, 3000, 3, (3, 40, 5), 5, 0.1)
    params = jaxnb.fit(KEY, X, y, FOREST)
    (fitted,) = params.model.ensembles
    assert len(packed_trees.pack_trees(fitted.family, fitted.members, 5)) > 1
    assert_packing_preserves_posterior(params, X, monkeypatch)


def test_packed_model_cache_evicts_oldest_entries():
    X, y = make_table(0, 50, 2, (), 2)
    cfg = jaxnb.decision_tree()
    models = [jaxnb.fit(KEY, X, y, cfg) for _ in range(cache.MAX_PADDED_MODELS + 3)]
    first, *_ = (jaxnb.posterior(params, X) for params in models)
    assert sum(map(bool, map(cache.derived_cache.get, models))) == cache.MAX_PADDED_MODELS
    np.testing.assert_array_equal(jaxnb.posterior(models[0], X), first)


def test_small_tables_share_executables_and_fit_precompiles_scorer(compilations, monkeypatch):
    monkeypatch.setattr(packed_trees, "precompiled_signatures", set())
    jaxnb.fit(KEY, *make_table(0, 100, 2, (3,), 2), FOREST)
    compilations.clear()
    for n_members, shape in [
        (1, (30, 1, (2,), 2)),
        (100, (700, 50, (60, 3), 8, 0.05)),
        (13, (3000, 0, (5, 100), 3)),
    ]:
        X, y = make_table(1, *shape)
        params = jaxnb.fit(KEY, X, y, jaxnb.random_forest(n_members=n_members))
        assert jaxnb.posterior(params, X).shape == (shape[0], shape[3])
    assert not compilations
