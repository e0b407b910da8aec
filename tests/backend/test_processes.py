"""Behavior in long-running and forked processes."""

import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnb
from tests.support import KEY, make_blobs

X, Y = make_blobs()


@pytest.mark.parametrize(
    "score", [jaxnb.posterior, jaxnb.log_posterior, jaxnb.member_posteriors, jaxnb.uncertainty]
)
def test_results_are_jax_arrays_only_for_jax_query(score):
    params = jaxnb.fit(KEY, X, Y)
    for result in jax.tree.leaves(score(params, X)):
        assert type(result) is np.ndarray
        assert result.flags.writeable
    assert all(isinstance(a, jax.Array) for a in jax.tree.leaves(score(params, jnp.asarray(X))))


def test_slicing_posterior_does_not_compile(compilations):
    params = jaxnb.fit(KEY, X, Y)
    jaxnb.posterior(params, X[:1])
    compilations.clear()
    assert [len(jaxnb.posterior(params, X[:n])[:, 1]) for n in range(16)] == list(range(16))
    assert not compilations


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_worker_raises_error_recommending_spawn():
    params, context = jaxnb.fit(KEY, X, Y), multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def run_worker():
        for call in (lambda: jaxnb.posterior(params, X), lambda: jaxnb.fit(KEY, X, Y)):
            with pytest.raises(RuntimeError) as error:
                call()
            messages.put(str(error.value))

    worker = context.Process(target=run_worker, daemon=True)
    worker.start()
    worker.join(30)
    assert worker.exitcode == 0
    assert all('get_context("spawn")' in messages.get() for _ in range(2))
