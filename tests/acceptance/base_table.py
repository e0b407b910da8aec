"""A simulated table with a known logit, and the dependent samples that users draw from it."""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit
from sklearn.metrics import log_loss

import jaxnb

N_ROWS = 3000  # All tables have the same shape, so that each model compiles once.


def compute_effects(X):
    return np.c_[1.2 * X[:, 0], -0.8 * X[:, 1], np.sin(2 * X[:, 2])]


def simulate_rows(rng, n_rows=N_ROWS):
    """Simulate rows on which a constant prediction has log loss 0.69, and the true model 0.52."""
    X = rng.normal(size=(n_rows, 6))
    return X, (rng.random(n_rows) < expit(compute_effects(X).sum(1))).astype(int)


def simulate_customers(rng, rows_each, varying_columns=(), noise=0.0, n_rows=N_ROWS):
    """Return X, y and each row's customer. A customer has one label."""
    X, y = simulate_rows(rng, n_rows // rows_each)
    customer = rng.permutation(np.arange(len(y)).repeat(rows_each))
    X = X[customer] + noise * rng.normal(size=(n_rows, 6))
    X[:, list(varying_columns)] = rng.normal(size=(n_rows, len(varying_columns)))
    return X, y[customer], customer


def simulate_oversampling(rng, interpolates):
    """Oversample a 10% class to 50% by copying or SMOTE. Also return each row's source row."""
    X, y = simulate_rows(rng, 2 * N_ROWS)
    majority, minority = X[y == 0][: N_ROWS // 2], X[y == 1][: N_ROWS // 18]
    source = rng.integers(len(minority), size=len(majority) - len(minority))
    added = minority[source]
    if interpolates:
        neighbors = KDTree(minority).query(added, 6)[1]
        target = minority[neighbors[np.arange(len(added)), rng.integers(1, 6, len(added))]]
        added = added + rng.random((len(added), 1)) * (target - added)
    source = np.r_[: len(majority) + len(minority), len(majority) + source]
    return np.r_[majority, minority, added], np.arange(N_ROWS) // len(majority), source


NEW_X, NEW_Y = simulate_rows(np.random.default_rng(1000), 8000)


def compute_test_loss(params, X=NEW_X):
    return log_loss(NEW_Y, jaxnb.posterior(params, X)[:, 1].astype(float))
