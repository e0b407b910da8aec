"""Data and helpers that several test files use."""

import os
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxnb

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("JAXNB_DATA", ROOT.parent / "shared" / "data"))
DATASET_NAMES = sorted(path.name.removesuffix(".csv.gz") for path in DATA.glob("*.csv.gz"))
needs_data = pytest.mark.skipif(not DATASET_NAMES, reason="set JAXNB_DATA to the papers' data sets")
slow = pytest.mark.slow

KEY = jax.random.key(0)
BAYES_PRESETS = [jaxnb.pav_gnb, jaxnb.rf_nb, jaxnb.rfb_nb, jaxnb.naive_bayes, jaxnb.bagged_nb]

# Two classes with means 0.5 and 4.5 and variance 0.25. At 2.4 the log odds are -1.6.
TOY_X, TOY_Y, TOY_QUERY = (
    np.array([[0.0], [1], [4], [5]]),
    np.array([0, 0, 1, 1]),
    np.array([[2.4]]),
)
TOY_POSTERIOR = 1 / (1 + np.exp(1.6))


def mark_slow_after(values, count=1):
    """Mark all but the first `count` test parameters as `slow`. A dict's keys are their ids."""
    ids_and_values = (
        values.items() if isinstance(values, dict) else ((None, value) for value in values)
    )
    return [
        pytest.param(value, id=name, marks=() if index < count else slow)
        for index, (name, value) in enumerate(ids_and_values)
    ]


def read_dataset(name):
    table = pd.read_csv(DATA / f"{name}.csv.gz", keep_default_na=False, na_values=[""])
    return table.drop(columns="class"), table["class"]


def make_blobs(n_rows=90, n_columns=4, n_classes=3, seed=0):
    """Gaussian classes that overlap and have unequal sizes and variances."""
    rng = np.random.default_rng(seed)
    proportions = np.arange(2, n_classes + 2)
    y = rng.choice(n_classes, n_rows, p=proportions / proportions.sum())
    scale = rng.uniform(0.7, 1.4, (n_classes, n_columns))
    center = rng.normal(0, 0.7, (n_classes, n_columns))
    return center[y] + scale[y] * rng.normal(size=(n_rows, n_columns)), y


def fit_and_score(X, y, cfg, query=None, key=KEY, **kwargs):
    params = jaxnb.fit(key, X, y, cfg, **kwargs)
    return np.asarray(jaxnb.posterior(params, X if query is None else query))


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def assert_probabilities(posterior):
    posterior = np.asarray(posterior)
    assert np.isfinite(posterior).all()
    assert (posterior >= 0).all()
    np.testing.assert_allclose(posterior.sum(-1), 1, atol=1e-5)


def make_single_member_config(learner):
    """A config with one member that is fitted on all rows."""
    return jaxnb.Config((jaxnb.Family(learner, rows="none", n_members=1),))


def get_draw_counts(key, y, cfg, sample_weight=None, groups=None):
    """How often each member of `fit` draws each row: [members, rows], in float64."""
    X = np.arange(len(y))[:, None]  # Any distinct rows give the same draws.
    bags = jaxnb.draw(
        key, X, y, jaxnb.Config(cfg.families), sample_weight=sample_weight, groups=groups
    )
    return bags.rows.astype(float)


def get_member_weights(key, y, cfg, weight):
    """Each row's weight in each member of `fit`: [members, rows]."""
    return get_draw_counts(key, y, cfg, weight) * weight / weight[weight > 0].mean()
