"""JAX interoperability: gradients, pytree operations, debugging modes, export and meshes."""

import os
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import NamedSharding, PartitionSpec
from scipy.special import softmax
from scipy.stats import norm

import jaxnb
from jaxnb.learners import Learner
from tests.support import KEY, ROOT, fit_and_score, make_blobs, slow

X, Y = make_blobs()
CFG = jaxnb.pav_gnb(n_members=8, n_classes=3)
TREES = jaxnb.bnbdt(n_members=2, n_classes=3)


def run_script(script, **environment):
    command = [sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | environment, cwd=ROOT, check=True)


def assert_gradient_matches_finite_differences(compute_loss, point, rng):
    """Compare with float64 central differences along one random direction per argument."""
    with jax.enable_x64(True):
        compute_loss, gradients = jax.jit(compute_loss), jax.jit(jax.grad(compute_loss))(point)
        for name, gradient in gradients.items():
            direction = rng.normal(size=gradient.shape)
            forward, backward = (
                compute_loss(point | {name: point[name] + h * direction}) for h in (1e-6, -1e-6)
            )
            expected = float(forward - backward) / 2e-6
            assert float((gradient * direction).sum()) == pytest.approx(expected, rel=0.01), name
            assert abs(expected) > 1e-3, name


@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (2, {"calibration": "oob"}),
        (3, {"likelihood": "kde"}),
        (3, {"calibration": "oob"}),
        (3, {"calibration": "oob", "bootstrap": "none", "likelihood": "kde"}),
    ],
    ids=str,
)
@slow
def test_gradients_through_fit_match_finite_differences(n_classes, options, rng):
    X, y = make_blobs(n_classes=n_classes)

    def compute_loss(point):
        cfg = jaxnb.pav_gnb(n_members=8, **options)
        params = jaxnb.fit(KEY, point["X"], y, cfg, sample_weight=point["weight"])
        return jaxnb.log_posterior(params, point["query"])[:, 0].sum()

    point = {"X": X, "weight": rng.uniform(0.5, 2, 90), "query": X[:10] + 0.1}
    assert_gradient_matches_finite_differences(compute_loss, point, rng)


@slow
def test_hyperparameter_and_bag_gradients_match_finite_differences(rng):
    table = np.c_[X, np.abs(X).round()]
    table[3, 0] = np.nan
    kinds = {4: "nominal", 5: "poisson", 6: "multinomial", 7: "multinomial"}

    def compute_loss(point):
        settings = {name: point[name] for name in ("alpha", "variance_prior")}
        prior = jax.nn.softmax(point["prior"])
        cfg = jaxnb.pav_gnb(feature_fraction=1, likelihood=kinds, prior=prior, **settings)
        params = jaxnb.fit(KEY, table, Y, cfg, bags=jaxnb.Bags(point["rows"]))
        return jaxnb.log_posterior(params, table)[:, 0].sum()

    point = {"alpha": 0.7, "variance_prior": 2.0, "prior": np.zeros(3)}
    assert_gradient_matches_finite_differences(
        compute_loss, point | {"rows": rng.exponential(size=(3, 90))}, rng
    )


@slow
def test_gradient_is_continuous_at_zero_weight():
    def compute_loss(weight):
        params = jaxnb.fit(KEY, X, Y, jaxnb.naive_bayes(), sample_weight=weight)
        return jaxnb.log_posterior(params, X[:10])[:, 0].sum()

    at_zero, near_zero = (
        jax.jit(jax.grad(compute_loss))(np.r_[w, np.ones(89)]) for w in (0.0, 1e-5)
    )
    assert abs(float(near_zero[0])) > 0.01
    np.testing.assert_allclose(at_zero, near_zero, atol=1e-3)


@pytest.mark.parametrize("cfg", [TREES, jaxnb.blend()], ids=["trees", "blend"])
def test_gradient_through_tree_or_blend_fit_raises(cfg):
    with pytest.raises(TypeError, match="fit is not differentiable"):
        jax.grad(lambda X: jaxnb.posterior(jaxnb.fit(KEY, X, Y, cfg), X)[0, 0])(X)


@slow
def test_gradient_step_updates_members_and_posterior():
    params = jaxnb.fit(KEY, X, Y, CFG)
    gradient = jax.grad(lambda p: jaxnb.log_posterior(p, X)[np.arange(90), Y].mean())(params)
    updated = jax.tree.map(lambda leaf, leaf_gradient: leaf + 2 * leaf_gradient, params, gradient)
    mean, variance, columns, prior = jaxnb.members(updated)
    assert np.abs(mean - jaxnb.members(params).mean).max() > 0.01
    density = norm.logpdf(X[None, :, None], mean[:, None], variance[:, None] ** 0.5)
    scores = (density * columns[:, None, None]).sum(3) + np.log(prior)[:, None]
    for score in (jaxnb.posterior, jax.jit(jaxnb.posterior)):
        np.testing.assert_allclose(score(updated, X), softmax(scores, 2).mean(0), atol=1e-5)


def test_tree_map_selects_members():
    params, indices = jaxnb.fit(KEY, X, Y, CFG), np.array([7, 5, 6])
    selected = jax.tree.map(lambda leaf: leaf[indices] if len(leaf) == 8 else leaf, params)
    expected = jaxnb.member_posteriors(params, X)[indices].mean(0)
    np.testing.assert_allclose(jaxnb.posterior(selected, X), expected, atol=1e-6)
    assert "3 NaiveBayes members" in repr(selected)


def test_params_are_read_only():
    params = jaxnb.fit(KEY, X, Y, CFG)
    with pytest.raises(ValueError, match="read-only"):
        params.units.origin[:] += 1
    assert not any(np.asarray(leaf).flags.writeable for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize("mode", [jax.disable_jit, jax.debug_nans, jax.checking_leaks])
@pytest.mark.parametrize(
    "cfg",
    [CFG, TREES, jaxnb.pav_gnb(n_members=8, calibration="oob"), jaxnb.blend()],
    ids=["pav_gnb", "bnbdt", "calibrated", "blend"],
)
@slow
def test_debugging_modes_preserve_posterior(mode, cfg):
    expected = fit_and_score(X, Y, cfg)
    with mode() if mode is jax.checking_leaks else mode(True):
        np.testing.assert_allclose(fit_and_score(X, Y, cfg), expected, atol=1e-3)
        if cfg == CFG:
            actual = jax.jit(lambda X, y: jaxnb.posterior(jaxnb.fit(KEY, X, y, cfg), X))(X, Y)
            np.testing.assert_allclose(actual, expected, atol=1e-5)


@slow
def test_first_import_inside_jit_succeeds():
    run_script("""
import jax, numpy as np
X, y = np.arange(8.0)[:, None], np.arange(8) // 4
def predict_labels(X):
    import jaxnb
    return jaxnb.predict(jaxnb.fit(jax.random.key(0), X, y), X)
assert jax.jit(predict_labels)(X).tolist() == predict_labels(X).tolist() == y.tolist()
""")


@pytest.mark.parametrize(
    "cfg",
    [
        CFG,
        TREES,
        jaxnb.blend(),
        jaxnb.naive_bayes(likelihood={0: "kde", 3: "nominal"}),
    ],
    ids=["pav_gnb", "bnbdt", "blend", "mixed"],
)
@slow
def test_export_supports_symbolic_batch_size(cfg):
    table = np.c_[X[:, :3], X[:, 3].round()].astype(np.float32)
    params = jaxnb.fit(KEY, table, Y, cfg)
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("rows, 4"), np.float32)
    exported = export.export(jax.jit(lambda X: jaxnb.posterior(params, X)))(rows)
    assert "xla_cpu_small_call" not in exported.mlir_module()
    np.testing.assert_allclose(
        exported.call(table[:7]), jaxnb.posterior(params, table[:7]), atol=1e-4
    )


def check_explicit_axes():
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    sharding, keys = NamedSharding(mesh, PartitionSpec("batch")), jax.random.split(KEY, 2)
    for cfg in (CFG, TREES):

        def compute_posterior(key, X, cfg=cfg):
            return jaxnb.posterior(jaxnb.fit(key, X, Y, cfg), X)

        expected = np.array([compute_posterior(key, X) for key in keys])
        rows, sharded_keys = jax.device_put((jnp.asarray(X), keys), sharding)
        posteriors = [compute_posterior(keys[0], rows), jax.jit(compute_posterior)(keys[0], rows)]
        stacks = [jax.jit(jax.vmap(compute_posterior, (0, None)))(sharded_keys, X)]
        with jax.set_mesh(mesh):
            key = jax.random.wrap_key_data(np.asarray(jax.random.key_data(keys))[0])
            posteriors += [
                compute_posterior(key, X),
                compute_posterior(key, rows),
                jax.jit(compute_posterior)(key, rows),
            ]
            stacks += [
                jax.jit(jax.vmap(compute_posterior, (0, None)))(sharded_keys, X),
                jax.vmap(compute_posterior, (0, None))(sharded_keys, X),
            ]
        for posterior in posteriors:
            np.testing.assert_allclose(posterior, expected[0], atol=1e-5)
        for stack in stacks:
            np.testing.assert_allclose(stack, expected, atol=1e-5)


@slow
def test_explicit_mesh_axes_preserve_posterior():
    run_script(f"import {__name__} as t; t.check_explicit_axes()", JAX_NUM_CPU_DEVICES="2")


def test_simulate_under_vmap_matches_separate_calls():
    keys = jax.random.split(KEY, 3)
    actual = jax.vmap(lambda key: jaxnb.datasets.simulate(key, 20, 4))(keys)
    for index, key in enumerate(keys):
        for stacked, expected in zip(actual, jaxnb.datasets.simulate(key, 20, 4), strict=True):
            np.testing.assert_allclose(stacked[index], expected, atol=1e-6)


@dataclass(frozen=True)
class SmoothedPrior(Learner):
    """Predicts the class proportions, with a pseudo-count of `prior` per class."""

    prior: float = 0.5

    def fit(self, key, shared, data, y, weight, columns):
        return jnp.bincount(y, weight, length=3) + self.prior

    def log_scores(self, shared, member, data):
        return jnp.broadcast_to(jnp.log(member), (len(data.values), 3))


def test_learner_can_define_field_named_prior():
    family = jaxnb.Family(SmoothedPrior(), rows="none", n_members=1)
    expected = (np.bincount(Y) + 0.5) / 91.5
    np.testing.assert_allclose(fit_and_score(X, Y, jaxnb.Config((family,)))[0], expected, atol=1e-6)
    calibrated = fit_and_score(X, Y, jaxnb.Config((family,), calibration="oob"))
    np.testing.assert_allclose(calibrated[0], expected, atol=0.02)
