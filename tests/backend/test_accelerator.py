"""The code path for accelerator arrays, tested on the CPU by mocking `get_platform`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnb
from jaxnb.backend import execution
from jaxnb.core.config import needs_host
from jaxnb.tables import scaling
from tests.support import KEY, fit_and_score, make_blobs, slow

X, Y = make_blobs(300)
X = np.c_[X, Y % 2 + 3 * (X[:, 0] > 0)].astype(np.float32)
X[5, 1] = np.nan
NOMINAL = {"likelihood": {4: "nominal"}, "n_members": 10}


@pytest.mark.parametrize("calibration", [None, "oob"])
@slow
def test_device_arrays_are_encoded_on_device(calibration, monkeypatch):
    cfg = jaxnb.pav_gnb(calibration=calibration, **NOMINAL)
    expected = fit_and_score(X, Y, cfg)
    monkeypatch.setattr(execution, "get_platform", lambda: "gpu")
    monkeypatch.delattr(scaling, "encode_on_host")
    params = jaxnb.fit(KEY, jnp.asarray(X), jnp.asarray(Y), cfg)
    actual = jaxnb.posterior(params, jnp.asarray(X))
    assert isinstance(actual, jax.Array)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_array_equal(jaxnb.predict(params, jnp.asarray(X)), expected.argmax(1))
    with pytest.raises(ValueError, match=r"infinity .* in row 7, column 2"):
        jaxnb.posterior(params, jnp.asarray(X).at[7, 2].set(np.inf))


@slow
def test_trees_cross_validation_and_jit_accept_device_arrays(monkeypatch):
    tree, bayes = jaxnb.decision_tree(max_depth=2), jaxnb.pav_gnb(**NOMINAL)

    def compute_posteriors(X):
        traced = jax.jit(lambda key: jaxnb.posterior(jaxnb.fit(key, X, Y, bayes), X))(KEY)
        folds = jaxnb.cross_validate(KEY, X, Y, bayes, 2)
        return fit_and_score(X, Y, tree), folds.posterior, traced

    expected = compute_posteriors(X)
    monkeypatch.setattr(execution, "get_platform", lambda: "gpu")
    np.testing.assert_allclose(compute_posteriors(jnp.asarray(X)), expected, atol=1e-5)


def test_trees_use_cpu_when_default_platform_is_gpu(monkeypatch):
    monkeypatch.setattr("jaxnb.backend.execution.get_platform", lambda: "gpu")
    with execution.use_host_device(needs_host(jaxnb.pav_gnb().families)):
        assert jax.config.jax_default_device is None
    with execution.use_host_device(needs_host(jaxnb.bnbdt().families)):
        assert jax.config.jax_default_device.platform == "cpu"
