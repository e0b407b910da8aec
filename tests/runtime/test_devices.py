"""Sharding tests. They use a subprocess because JAX fixes the device count at startup."""

import os
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np

import jaxnb
from tests.support import KEY, ROOT, fit_and_score, make_blobs, slow


def shard_naive_bayes():
    X, y = make_blobs(3000)
    single_device_mesh = jax.make_mesh((1,), ("one",))
    for n_members in (12, 7):
        cfg = jaxnb.pav_gnb(n_members=n_members)
        params = jaxnb.fit(KEY, X, y, cfg)
        expected = fit_and_score(X, y, cfg, mesh=single_device_mesh)
        np.testing.assert_allclose(jaxnb.posterior(params, X), expected, atol=1e-5)
        if n_members == 12:
            shards = params.model.ensembles[0].members.prior.addressable_shards
            assert [shard.data.shape for shard in shards] == [(4, 3)] * 3
            np.testing.assert_allclose(jax.jit(jaxnb.posterior)(params, X), expected, atol=1e-5)
    key_on_second_device = jax.device_put(KEY, jax.devices()[1])
    np.testing.assert_allclose(
        fit_and_score(X, y, cfg, key=key_on_second_device), expected, atol=1e-5
    )
    fit = jax.jit(lambda key: jaxnb.fit(key, X, y, cfg, mesh=jax.make_mesh((2,), ("members",))))
    np.testing.assert_allclose(jaxnb.posterior(fit(KEY), X), expected, atol=1e-5)
    return expected


def shard_other_learners():
    """The member counts, 4 and 2, are not divisible by the 3 devices."""
    return fit_and_score(*make_blobs(120), OTHER_LEARNERS, mesh=jax.make_mesh((3,), ("members",)))


OTHER_LEARNERS = jaxnb.Config(
    (
        *(replace(family, n_members=4) for family in jaxnb.blend().families),
        *jaxnb.additive(n_members=2).families,
        *jaxnb.bnbdt(n_members=2).families,
    )
)


def run_on_three_devices(function, path):
    script = f"import numpy, {__name__} as t; numpy.save({str(path)!r}, t.{function.__name__}())"
    flags = {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], env=os.environ | flags, cwd=ROOT, check=True)
    return np.load(path)


def test_sharded_naive_bayes_matches_single_device(tmp_path):
    actual = run_on_three_devices(shard_naive_bayes, tmp_path / "posterior.npy")
    expected = fit_and_score(*make_blobs(3000), jaxnb.pav_gnb(n_members=7))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@slow
def test_other_learners_match_single_device_on_mesh(tmp_path):
    actual = run_on_three_devices(shard_other_learners, tmp_path / "posterior.npy")
    np.testing.assert_allclose(actual, fit_and_score(*make_blobs(120), OTHER_LEARNERS), atol=1e-4)
