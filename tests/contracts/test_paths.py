"""Every execution path gives the same results.

test_oracle.py and test_invariances.py also run each learner on each path.
"""

import jax
import numpy as np
import pytest

import jaxnb
from jaxnb.runtime import force, kernels
from tests.contracts.cases import (
    CASES,
    FORCED_PATHS,
    NAIVE_BAYES_CASES,
    NUMERIC_TABLE,
    PATHS,
    fit_case,
    parametrize_cases,
    parametrize_paths,
    score_case,
)
from tests.support import KEY, assert_close, assert_probabilities, slow

pytestmark = pytest.mark.optimized

# The references in test_oracle.py cover missing and nominal values only for naive Bayes.
CASES_WITHOUT_ORACLE = [name for name in CASES if name not in NAIVE_BAYES_CASES]


@parametrize_paths(*FORCED_PATHS, paths=FORCED_PATHS)
@pytest.mark.parametrize("n_rows", [19, 259])
def test_forced_path_selects_expected_kernels(path, n_rows, monkeypatch):
    """Each forced path runs different kernels. No other test traces these shapes."""
    params, called = fit_case("complete", path), set()
    for name in ("derive_terms", "build_gaussian_scan"):

        def record_call(*args, name=name, function=getattr(kernels, name)):  # noqa: B008
            called.add(name)
            return function(*args)

        monkeypatch.setattr(kernels, name, record_call)
    jax.eval_shape(jaxnb.posterior, params, NUMERIC_TABLE[:n_rows])
    expected = ["derive_terms", "build_gaussian_scan"][: FORCED_PATHS.index(path)]
    assert sorted(called) == sorted(expected)


def test_force_rejects_unknown_path():
    with pytest.raises(ValueError, match=r"path is 'fast'\. Pass one of"):
        force("fast")


@parametrize_cases(CASES_WITHOUT_ORACLE, quick=[], paths=PATHS[1:])
def test_optimized_path_matches_reference_path(name, path):
    expected = score_case(name, "plain")
    assert_probabilities(expected)
    assert expected.std(0).min() > 0.02
    assert_close(score_case(name, path), expected, CASES[name].tolerance)


@pytest.mark.parametrize(
    ("n_columns", "n_classes"),
    [(30, 3), (7, 19), (1500, 2)],
)
@slow
def test_loops_path_matches_products_path(n_columns, n_classes, rng):
    y = np.arange(400) % n_classes
    X = rng.normal(size=(400, n_columns)) + y[:, None] / n_columns + 300 * (y == 0)[:, None]
    X[:, 1], X[:, 2] = 5.0, rng.integers(3, size=400)
    cfg = jaxnb.pav_gnb(n_members=10, likelihood={2: "nominal"})
    params, complete = jaxnb.fit(KEY, X, y, cfg), X.astype(np.float32)
    incomplete = np.where(rng.random(X.shape) < 0.05, np.nan, complete)
    incomplete[0], incomplete[1] = 1e20, np.nan
    with force("products"):
        expected = jax.jit(jaxnb.posterior)(params, np.concatenate([complete, incomplete]))
    with force("loops"):
        actual = np.concatenate([jaxnb.posterior(params, rows) for rows in (complete, incomplete)])
    assert_probabilities(actual)
    actual, expected = np.delete([actual, expected], 400, axis=1)  # Rounding dominates at 1e20.
    assert_close(actual, expected, 2e-4 if n_columns > 100 else 1e-5)
