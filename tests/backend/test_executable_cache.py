"""Eviction of jaxnb's executables."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

import jaxnb
from jaxnb.backend import executable_cache
from jaxnb.backend.compilation import jit
from tests.support import KEY, make_blobs, slow

CACHE_LIMIT = 3


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """Use a separate cache, so that the executables of other tests are not evicted."""
    monkeypatch.setattr(executable_cache, "MAX_CACHED_EXECUTABLES", CACHE_LIMIT)
    for name in ("jitted_functions", "recently_used"):
        monkeypatch.setattr(executable_cache, name, type(getattr(executable_cache, name))())


@jit()
def double_values(values):
    return 2 * values


def compile_sizes(sizes):
    for size in sizes:
        np.testing.assert_array_equal(double_values(np.ones(size)), np.full(size, 2))


def test_eviction_frees_executables():
    initial_count = len(get_backend().live_executables())
    compile_sizes(range(1, 9))
    assert len(get_backend().live_executables()) <= initial_count + CACHE_LIMIT


def test_least_recently_used_executable_is_evicted(compilations):
    compile_sizes([1, 2, 3, 1, 4])
    assert len(compilations) == 4
    compile_sizes([1, 3, 4])
    assert len(compilations) == 4
    compile_sizes([2])
    assert len(compilations) == 5


def test_eviction_does_not_retrace_user_function(compilations):
    traced_shapes = []

    @jax.jit
    def quadruple_values(values):
        traced_shapes.append(values.shape)
        return double_values(double_values(values))

    values = jnp.arange(20.0)
    quadruple_values(values)
    compile_sizes(range(1, 6))
    compilations.clear()
    np.testing.assert_array_equal(quadruple_values(values), 4 * np.arange(20))
    assert traced_shapes == [(20,)]
    assert not compilations


@slow
def test_warm_up_pins_executables_for_lifetime_of_params(compilations):
    X, y = make_blobs()
    params = jaxnb.fit(KEY, X, y, jaxnb.pav_gnb())
    jaxnb.warm_up(params, X)
    compile_sizes(range(1, 6))
    compilations.clear()
    jaxnb.posterior(params, np.resize(X, (200_000, X.shape[1])))  # Too long for NumPy.
    assert not compilations

    compile_sizes(range(1, 6))
    assert len(executable_cache.jitted_functions) > CACHE_LIMIT
    reference = weakref.ref(params)
    del params
    gc.collect()
    assert reference() is None
    assert len(executable_cache.jitted_functions) == CACHE_LIMIT
