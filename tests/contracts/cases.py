"""One fitted model per learner and execution path, shared by the contract tests."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest

import jaxnb
from jaxnb.runtime import force
from tests.support import KEY, make_blobs, slow

FORCED_PATHS = ("plain", "products", "loops")
PATHS = (*FORCED_PATHS, None)  # None is the default, which runs these small tables on NumPy.
N_ROWS, N_QUERIES, N_MEMBERS = 120, 300, 6
KINDS = ["gaussian", "nominal", "poisson", "multinomial", "bernoulli", "multinomial"] * 2
LIKELIHOODS = ("gaussian", "nominal", "bernoulli", "poisson", "multinomial")


class Case(NamedTuple):
    cfg: jaxnb.Config
    kinds: list[str]
    table: np.ndarray  # The training rows, followed by the query rows.
    tolerance: float
    weight: np.ndarray = np.random.default_rng(1).uniform(0.5, 2, N_ROWS)

    @property
    def X(self):
        return self.table[:N_ROWS]

    @property
    def query(self):
        return self.table[N_ROWS:]


NUMERIC_TABLE, LABELS = make_blobs(N_ROWS + N_QUERIES)
NUMERIC_TABLE = NUMERIC_TABLE.astype(np.float32).astype(float)  # sklearn's trees use float32.
Y = LABELS[:N_ROWS]


def make_table(kinds):
    """A table with missing values, and with query levels that are absent from the training rows."""
    rng = np.random.default_rng(0)
    table = 1.0 * rng.poisson(rng.uniform(0.2, 1.5, (3, len(kinds)))[LABELS])
    is_numeric = np.isin(kinds, ["gaussian", "kde"])
    table[:, is_numeric] += rng.normal(size=(len(table), is_numeric.sum()))
    table[-5:] += 1000 * (np.array(kinds) == "nominal")
    return np.where(rng.random(table.shape) < 0.15, np.nan, table)


def make_naive_bayes_case(kinds, tolerance=1e-5):
    cfg = jaxnb.pav_gnb(n_members=N_MEMBERS, likelihood=dict(enumerate(kinds)), alpha=0.5)
    return Case(cfg, kinds, make_table(kinds), tolerance)


def make_family_case(family, tolerance):
    kinds = ["gaussian", "gaussian", "nominal", "gaussian"]
    return Case(jaxnb.Config((family,), {2: "nominal"}), kinds, make_table(kinds), tolerance)


CASES = {
    "complete": Case(
        jaxnb.pav_gnb(n_members=N_MEMBERS), ["gaussian"] * 4, NUMERIC_TABLE, 1e-5, np.ones(N_ROWS)
    ),
    "mixed": make_naive_bayes_case(KINDS),
    **{kind: make_naive_bayes_case([kind] * 4) for kind in LIKELIHOODS},
    "kde": make_naive_bayes_case(["kde"] * 4, 1e-3),
    "tree": make_family_case(*jaxnb.decision_tree().families, 1e-6),
    "bagged": make_family_case(*jaxnb.bagged_dt(n_members=N_MEMBERS).families, 1e-6),
    "forest": make_family_case(*jaxnb.random_forest(n_members=N_MEMBERS).families, 1e-6),
    "bnbdt": make_family_case(*jaxnb.bnbdt(n_members=N_MEMBERS).families, 1e-6),
    **{type(f.learner).__name__.lower(): make_family_case(f, 2e-3) for f in jaxnb.blend().families},
    "additive": make_family_case(*jaxnb.additive().families, 2e-3),
    "bagged_additive": make_family_case(*jaxnb.additive(n_members=N_MEMBERS).families, 2e-3),
}
# These cases are fitted on all rows, so additional members would be identical.
SINGLE_MEMBER_CASES = ("tree", "additive")
NAIVE_BAYES_CASES = ("complete", "mixed", *LIKELIHOODS)


def parametrize_cases(names, quick, paths=PATHS):
    """Parametrize by case name and path.

    `paths` is a sequence, or a function of the case name that returns one. Parameters are marked
    `slow` unless `quick` contains their "name" or "name-path".
    """
    parameters = []
    for name in names:
        for path in paths(name) if callable(paths) else paths:
            test_id = f"{name}-{path or 'default'}"
            marks = () if name in quick or test_id in quick else slow
            parameters.append(pytest.param(name, path, id=test_id, marks=marks))
    return pytest.mark.parametrize(("name", "path"), parameters)


def parametrize_paths(*quick, paths=PATHS):
    """Parametrize by path. Paths that are not in `quick` are marked `slow`."""
    parameters = [
        pytest.param(path, id=path or "default", marks=() if path in quick else slow)
        for path in paths
    ]
    return pytest.mark.parametrize("path", parameters)


def get_fit_path(path):
    """Map "products" to "loops": they differ only in scoring, but would compile separately."""
    return "loops" if path == "products" else path


def fit_on_path(path, X, y, cfg, sample_weight=None):
    with force(get_fit_path(path)):
        return jaxnb.fit(KEY, X, y, cfg, sample_weight=sample_weight)


@cache
def fit_case(name, path):
    case = CASES[name]
    return fit_on_path(path, case.X, Y, case.cfg, case.weight)


def score_case(name, path):
    with force(path):
        return jaxnb.posterior(fit_case(name, path), CASES[name].query)
