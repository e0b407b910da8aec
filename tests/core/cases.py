"""Data, configs and cached fits that the core tests share to limit compilation."""

from functools import cache

import jax
import numpy as np
import pytest

import jaxnb
from tests.support import KEY, make_blobs, slow

N_MEMBERS = 5
X, Y = make_blobs()
MIXED = np.c_[X[:, :3], np.digitize(X[:, 3], [-1, 0, 1])]
WEIGHT = np.random.default_rng(0).uniform(0.2, 5, 90) * (np.arange(90) % 7 > 0)
CFG, SINGLE_MEMBER = jaxnb.pav_gnb(n_members=N_MEMBERS, n_classes=3), jaxnb.naive_bayes()
FOREST = jaxnb.random_forest(n_members=12)
TWO_FAMILIES = jaxnb.Config(
    CFG.families + jaxnb.rfb_nb(n_members=N_MEMBERS, pooling="mean").families
)
OTHER_KEY = jax.random.key(1)


def make_cases(quick_cases, slow_cases):
    """Test parameters from two dicts of id to value. Those in `slow_cases` are marked `slow`."""
    params = [pytest.param(value, id=name) for name, value in quick_cases.items()]
    return params + [pytest.param(value, id=name, marks=slow) for name, value in slow_cases.items()]


@cache
def fit_cached(cfg):
    return jaxnb.fit(KEY, X, Y, cfg)
