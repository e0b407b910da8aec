"""Independent refits, which sample the distribution that the theory describes."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import numpy as np

import jaxnb

# Maps a seed to training rows and labels. A sampler that ignores the seed fixes the data.
Sampler: TypeAlias = Callable[[int], tuple[np.ndarray, np.ndarray]]

QUERY_SEED = 2**30  # The query seed is larger than the seed of any fit.


def make_simulation_sampler(n_rows: int, **settings: Any) -> Sampler:
    return lambda seed: jaxnb.datasets.simulate(jax.random.key(seed), n_rows, **settings)[:2]


def simulate_queries(n_rows: int, **settings: Any) -> jaxnb.datasets.Simulated:
    return jaxnb.datasets.simulate(jax.random.key(QUERY_SEED), n_rows, **settings)


def make_fixed_sampler(sample: Sampler) -> Sampler:
    rows = sample(QUERY_SEED + 1)
    return lambda seed: rows


def score_refits(
    sample: Sampler,
    cfg: jaxnb.Config,
    queries: np.ndarray,
    seeds: Iterable[int],
    score: Callable[[jaxnb.Params, Any], Any] = jaxnb.member_posteriors,
) -> np.ndarray:
    """Fit once per seed and stack the results of `score`.

    With the default `score`, the shape is [fits, members, rows, classes].
    """
    fits = (jaxnb.fit(jax.random.key(seed), *sample(seed), cfg) for seed in seeds)
    return np.array([np.asarray(score(params, queries)) for params in fits])
