"""The additive model's shortcuts for long tables do not change its predictions."""

import numpy as np
import pytest

import jaxnb
from jaxnb.backend import sparse_one_hot
from jaxnb.learners.additive import solver
from jaxnb.runtime import limit_threads
from tests.support import KEY


@pytest.fixture
def table(rng):
    X = rng.normal(size=(3000, 4))
    X[:, 3] = 0.8 * X[:, 0] + 0.6 * X[:, 3]
    return X, X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 3] > rng.logistic(size=len(X))


def fit_and_score(X, y):
    return jaxnb.posterior(jaxnb.fit(KEY, X, y, jaxnb.additive()), X)


def test_early_stopping_takes_fewer_steps_to_same_posterior(table, monkeypatch):
    step_sizes, run_line_search = [], solver.run_line_search

    def record_step(*arguments):
        step_sizes.append(run_line_search(*arguments))
        return step_sizes[-1]

    monkeypatch.setattr(solver, "run_line_search", record_step)
    expected, full_count = fit_and_score(*table), len(step_sizes)
    step_sizes.clear()
    monkeypatch.setattr(solver, "MIN_ROWS_TO_STOP_EARLY", 0)
    assert np.abs(fit_and_score(*table) - expected).mean() < 1e-3
    assert len(step_sizes) < full_count


def test_row_blocks_change_only_rounding_for_any_thread_count(table, monkeypatch):
    expected = fit_and_score(*table)
    monkeypatch.setattr(sparse_one_hot, "BLOCK_ROWS", 700)
    actual = fit_and_score(*table)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    with limit_threads(1):
        np.testing.assert_array_equal(fit_and_score(*table), actual)
