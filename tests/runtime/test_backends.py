"""Small jobs run on NumPy, with the results of the JAX backend."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import jaxnb
from jaxnb.inspection.densities import compute_class_densities
from jaxnb.learners import Additive, NaiveBayes
from jaxnb.runtime import force
from jaxnb.runtime.backend_selection import select_fit_backend, select_scoring_backend
from tests.runtime.tables import make_table
from tests.support import (
    KEY,
    assert_close,
    fit_and_score,
    make_blobs,
    make_single_member_config,
    slow,
)

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or jax.device_count() > 1, reason="NumPy runs on one CPU device"
)


def make_mixed_table(rng, n_rows, n_columns, n_classes):
    values = rng.normal(size=(n_rows, n_columns))
    latent = 2 * values[:, 0] + 2 * values[:, 1] * values[:, 2] + rng.logistic(size=n_rows)
    values[rng.random(values.shape) < 0.05] = np.nan
    X = pd.DataFrame(values).add_prefix("x")
    X = X.assign(city=rng.choice([*"abcdef", None], n_rows), flag=rng.normal(latent, 4) > 0)
    return X, pd.qcut(latent, n_classes, labels=False)


@pytest.mark.parametrize("preset", [jaxnb.pav_gnb, jaxnb.rfb_nb, jaxnb.additive, jaxnb.blend])
def test_small_job_compiles_nothing(preset, rng, compilations):
    X, y = make_mixed_table(rng, 1100, 3, 2)
    params = jaxnb.fit(KEY, X, y, preset())
    assert (jaxnb.predict(params, X) == y).mean() > 0.7
    assert jaxnb.explain(params, X[:1], background=X[:10]) is not None
    assert not compilations


@slow
@pytest.mark.parametrize(
    ("cfg", "shape", "has_groups"),
    [
        (jaxnb.additive(monotone={"x0": 1, "flag": 1}), (600, 52, 2), True),
        (jaxnb.additive(calibration="oob"), (600, 4, 4), False),
        (jaxnb.blend(), (300, 130, 3), True),
        (jaxnb.blend(), (2600, 3, 2), False),
    ],
    ids=["wide monotone", "calibrated", "wide blend", "long blend"],
)
def test_backends_fit_the_same_model(cfg, shape, has_groups, rng):
    X, y = make_mixed_table(rng, *shape)
    options = {"sample_weight": rng.integers(4, size=len(y))}
    if has_groups:
        options["groups"] = rng.integers(len(y) // 2, size=len(y))
    with force("numpy"):
        actual = fit_and_score(X, y, cfg, **options)
    with force("loops"):
        expected = fit_and_score(X, y, cfg, **options)
    assert_close(actual, expected, 1e-3)


NAIVE_BAYES_CASES = {
    "shrunk": ((300, 3, (3, 40), 5, 0.1), jaxnb.pav_gnb(n_members=130, variance_prior=5.0)),
    "absent classes": ((12, 2, (3,), 5), jaxnb.bagged_nb(variance_prior=10.0)),
    "log pooling": ((90, 0, (2, 5, 4), 3), jaxnb.bagged_nb(pooling="log")),
    "no bootstrap": ((300, 63, (), 8, 0.02), jaxnb.rf_nb()),
    "one member": ((500, 1, (3,) * 70, 2), jaxnb.naive_bayes()),
    "poisson": ((40, 2, (), 4), jaxnb.pav_gnb(bootstrap="poisson")),
    "balanced": ((200, 3, (100,), 3, 0.1), jaxnb.pav_gnb(bootstrap="balanced")),
    "screened": ((200, 20, (3, 9), 3, 0.1), jaxnb.pav_gnb(screen=5, feature_fraction=0.6)),
}


@slow
@pytest.mark.parametrize(("shape", "cfg"), NAIVE_BAYES_CASES.values(), ids=NAIVE_BAYES_CASES)
def test_backends_agree_on_naive_bayes(shape, cfg):
    X, y = make_table(0, *shape)
    rows = np.arange(len(y))
    options = {"sample_weight": rows % 7, "groups": rows // 2} if len(y) > 50 else {}

    def compute_results(path):
        with force(path):
            params = jaxnb.fit(KEY, X, y, cfg, **options)
            bags = jaxnb.draw(KEY, X, y, cfg, **options)
            return bags, (params, jaxnb.posterior(params, X)), jaxnb.log_joint(params, X)

    bags, actual, log_joint = compute_results("numpy")
    expected_bags, expected, expected_log_joint = compute_results("loops")
    # A log density near 0 can be a sum of float32 terms of about 1,000.
    np.testing.assert_allclose(log_joint, expected_log_joint, rtol=1e-4, atol=1e-3)
    chex.assert_trees_all_equal(bags, expected_bags)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


@slow
@pytest.mark.parametrize("preset", ["decision_tree", "bagged_dt", "random_forest", "bnbdt"])
def test_backends_agree_on_tree_scores(preset):
    X, y = make_table(0, 300, 3, (3, 40, 5), 5, 0.1)
    params, query = (
        jaxnb.fit(KEY, X, y, getattr(jaxnb, preset)()),
        make_table(1, 99, 3, (3, 50, 5), 5, 0.1)[0],
    )
    with force("loops"):
        expected = jaxnb.member_posteriors(params, query)
    assert_close(jaxnb.member_posteriors(params, query), expected, 1e-6)


@slow
@pytest.mark.parametrize("pooling", ["mean", "log"])
def test_backends_agree_on_inspection(pooling):
    X, y = make_table(0, 100, 3, (4,), 3, 0.1)
    params = jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(n_members=20, pooling=pooling))

    def inspect_model(path):
        with force(path):
            contributions = jaxnb.explain(params, X).contributions
            return contributions, jaxnb.uncertainty(params, X), jaxnb.importance(KEY, params, X, y)

    chex.assert_trees_all_close(inspect_model("numpy"), inspect_model("loops"), atol=1e-4)


def test_small_tables_of_any_shape_compile_nothing(compilations):

    @given(
        st.integers(30, 3000),
        st.integers(0, 50),
        st.lists(st.integers(2, 60), min_size=1, max_size=2),
        st.integers(2, 8),
        st.integers(2, 100),
    )
    def check_posterior_shape(n_rows, n_numeric, levels, n_classes, n_members):
        X, y = make_table(1, n_rows, n_numeric, levels, n_classes, missing=0.05)
        params = jaxnb.fit(KEY, X, y, jaxnb.pav_gnb(n_members=n_members))
        assert jaxnb.posterior(params, X).shape == (n_rows, n_classes)

    check_posterior_shape()
    assert not compilations


def test_small_streams_sparse_tables_and_evaluations_compile_nothing(rng, compilations):
    X, y = make_table(0, 131, 2, (3,), 2)
    params = jaxnb.fit(KEY, X, y)
    compilations.clear()
    streamed = jaxnb.fit_stream(KEY, [(X[:70], y[:70]), (X[70:], y[70:])])
    assert_close(jaxnb.posterior(streamed, X), jaxnb.posterior(params, X), 0.1)
    jaxnb.uncertainty(params, X)
    jaxnb.oob_posterior(KEY, X, y)
    jaxnb.importance(KEY, jaxnb.calibrate(params, X, y), X, y)
    jaxnb.pool(jaxnb.member_posteriors(params, X))
    counts = sparse.csr_array(rng.poisson(0.1, (131, 90)))
    fit_and_score(counts, y, jaxnb.pav_gnb(likelihood="multinomial"))
    assert not compilations


@slow
def test_jax_array_selects_compiled_scoring(compilations):
    X, y = make_blobs(77, 6)
    params = jaxnb.fit(KEY, X, y, jaxnb.additive())
    expected, query = jaxnb.posterior(params, X), jax.device_put(X)
    compilations.clear()
    with force("numpy"):
        assert_close(jaxnb.posterior(params, query), expected)
    assert not compilations
    assert_close(jaxnb.posterior(params, query), expected)
    assert len(compilations) == 1


@slow
def test_warm_up_does_not_change_results():
    X, y = make_blobs(77, 6)
    params = jaxnb.fit(KEY, X, y)
    expected = jaxnb.posterior(params, X)
    jaxnb.warm_up(params, X)
    np.testing.assert_array_equal(jaxnb.posterior(params, X), expected)


@slow
def test_float32_model_scores_under_x64():
    X, y = make_table(0, 100, 2, (3,), 2)
    params = jaxnb.fit(KEY, X, y)
    expected = jaxnb.posterior(params, X)
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        assert_close(jaxnb.posterior(jax.tree.map(np.array, params), X), expected)


def test_user_code_and_large_jobs_select_jax():
    @dataclass(frozen=True)
    class Subclass(Additive):
        pass

    params = jaxnb.fit(KEY, *make_blobs())

    def select_for_config(cfg, n_rows=100):
        return select_fit_backend(cfg.families, params.schema, n_rows)

    for cfg in (jaxnb.additive(), jaxnb.pav_gnb(), jaxnb.bnbdt(), jaxnb.blend(trees=True)):
        assert select_for_config(cfg, 10**7) == "jax"
    two_class_schema = jaxnb.fit(KEY, [[0], [1], [4], [5]], [0, 0, 1, 1]).schema
    assert select_fit_backend(jaxnb.additive().families, two_class_schema, 10**8) == "numpy"
    for cfg in (jaxnb.additive(), jaxnb.pav_gnb(), jaxnb.bnbdt()):
        assert select_for_config(cfg) == "numpy"
    assert [select_scoring_backend(params, n) for n in (1, 10**7)] == ["numpy", "jax"]
    with force("numpy"):
        assert select_for_config(jaxnb.additive(), 10**7) == "numpy"
        assert select_for_config(jaxnb.random_forest(), 10**7) == "jax"
        assert select_for_config(make_single_member_config(Subclass())) == "jax"
        assert select_for_config(jaxnb.pav_gnb(pooling=lambda p: jnp.max(p, 0))) == "jax"
    with force("loops"):
        assert select_for_config(jaxnb.additive()) == "jax"


def test_filters_and_class_densities_compile_nothing(compilations):
    X, y = make_blobs(90, 3)
    params = jaxnb.fit(KEY, X, y)
    compilations.clear()
    assert jaxnb.dropped_share(KEY, X, y).shape == y.shape
    assert len(compute_class_densities(params, 0).density) == len(params.classes)
    assert not compilations


@slow
@pytest.mark.parametrize(("rows", "n_members"), [("plain", 3), ("none", 3), ("stratified", 1)])
def test_backends_agree_on_filtered_naive_bayes(rows, n_members):
    X, y = make_table(0, 120, 2, (3,), 3, 0.1)
    learner = jaxnb.Filtered(NaiveBayes(), NaiveBayes())
    cfg = jaxnb.Config((jaxnb.Family(learner, rows, jaxnb.Subspace(0.7), n_members),))

    def compute_results(path):
        with force(path):
            return fit_and_score(X, y, cfg), np.nan_to_num(jaxnb.dropped_share(KEY, X, y, cfg))

    chex.assert_trees_all_close(compute_results("numpy"), compute_results("loops"), atol=1e-5)


def test_explaining_few_rows_of_wide_table_compiles_nothing(compilations):
    X, y = make_blobs(60, 1000)
    params = jaxnb.fit(KEY, X, y)
    compilations.clear()
    assert jaxnb.explain(params, X[:30]).contributions.shape[:2] == (30, 1000)
    assert not compilations


@pytest.mark.parametrize("n_columns", [2, 1000])
def test_column_terms_count_toward_job_size(n_columns):
    params, n_rows = jaxnb.fit(KEY, *make_blobs(60, n_columns)), 2**20 // (n_columns + 12)
    n_rows = min(n_rows, 50_000)
    assert select_scoring_backend(params, n_rows) == "numpy"
    assert select_scoring_backend(params, n_rows, n_column_terms=1) == "jax"


@slow
def test_tree_with_many_classes_per_leaf(rng):
    X, y = rng.normal(size=(800, 1)), np.arange(800) % 80
    params = jaxnb.fit(KEY, X, y, jaxnb.decision_tree(max_depth=1))
    is_left = X[:, 0] <= params.model.ensembles[0].members.threshold[0, 0, 0]
    left, right = (np.bincount(y[rows], minlength=80) / rows.sum() for rows in (is_left, ~is_left))
    assert_close(jaxnb.posterior(params, X), np.where(is_left[:, None], left, right), 1e-6)
    assert [select_scoring_backend(params, n) for n in (800, 100_000)] == ["numpy", "jax"]


def test_forced_numpy_pools_jax_array_without_compilation(rng, compilations):
    posteriors = rng.dirichlet(np.ones(3), (7, 11)).astype(np.float32)
    on_device = jax.device_put(posteriors)
    with force("numpy"):
        assert_close(jaxnb.pool(on_device), posteriors.mean(0))
    assert not compilations


def test_dropped_share_accepts_table_of_counts():
    X, y = pd.DataFrame({"level": list("aabb")}), np.array([0, 1, 0, 1])
    fractions = jaxnb.dropped_share(KEY, X, y, sample_weight=[60, 6, 5, 50])
    np.testing.assert_array_equal(fractions, [0, 1, 1, 0])
