"""Define a custom likelihood: the exponential distribution, for waiting times."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jaxnb
from jaxnb.learners import Density, Likelihood, Sums


@dataclass(frozen=True)
class Exponential(Likelihood):
    """log p(x) = log(rate) - rate · x, which is linear in the one feature x."""

    def features(self, shared: None, x: jax.Array, label: jax.Array) -> jax.Array:
        return x[:, None]  # [rows, features, columns]

    def smooth(self, shared: None, sums: Sums, columns: jax.Array) -> Density:
        # One pseudo-observation of x = 1 keeps the rate finite for a class with no in-bag rows.
        rate = (sums.weight + 1) / (sums.features[:, 0] + 1)
        return Density(slope=-rate[:, None], offset=jnp.log(rate))


rng = np.random.default_rng(0)
y = rng.integers(2, size=2000)
X = rng.exponential(1 + y[:, None], (len(y), 10))
X[rng.random(X.shape) < 0.1] = np.nan  # jaxnb handles missing values for any likelihood.

for name, likelihood in {"Gaussian": "gaussian", "exponential": Exponential()}.items():
    cfg = jaxnb.bagged_nb(likelihood=likelihood, pooling="mean")
    result = jaxnb.cross_validate(jax.random.key(0), X, y, cfg)
    print(f"Accuracy with the {name} likelihood: {result.accuracy.mean():.3f}")
