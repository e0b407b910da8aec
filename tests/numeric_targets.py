"""Simulated tables with a numeric target."""

import numpy as np
import pandas as pd

import jaxnb
from tests.support import KEY

LOSSES = ["squared_error", "poisson", "gamma"]


def make_features(n_rows):
    """Return a table, and a signal with a nonlinear term, a nominal term and an interaction."""
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.uniform(-2, 2, (n_rows, 4)), columns=["a", "b", "c", "noise"])
    X["kind"] = rng.choice(list("uvw"), n_rows)
    return X, (0.3 * X.a * X.b + 0.6 * np.sin(1.5 * X.c) + 0.6 * (X.kind == "u")).to_numpy()


def sample_target(loss, logits):
    rng = np.random.default_rng(2)
    if loss == "squared_error":
        return rng.normal(logits, 0.3)
    mean = np.exp(logits)
    return rng.poisson(mean).astype(float) if loss == "poisson" else rng.gamma(8, mean / 8)


def fit_model(X, y, loss="squared_error", **per_row):
    return jaxnb.fit(KEY, X, y, jaxnb.additive(loss=loss), **per_row)
