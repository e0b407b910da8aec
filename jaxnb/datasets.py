"""The simulated data of the PAV-GNB paper, with its true posterior.

Classes are equally likely. In class k = 0..K-1, every column is normal with mean k·δ and variance
1, and each pair of columns has correlation ρ. The paper does not specify its generator; this one
reproduces its accuracies.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxnb.backend.arrays import is_traced
from jaxnb.backend.progress import show_progress
from jaxnb.core.settings import read_integer, read_key

# The pair (δ, ρ) for each named class overlap.
OVERLAPS = {"none": (5.0, 0.0), "low": (3.5, 0.1), "moderate": (2.0, 0.5), "high": (1.0, 0.9)}


class Simulated(NamedTuple):
    """The result of `simulate`.

    Attributes:
        X: [rows, columns].
        y: [rows]. The labels.
        posterior: [rows, classes]. The true probabilities of the labels.
    """

    X: Float[np.ndarray, "rows columns"]
    y: Int[np.ndarray, " rows"]
    posterior: Float[np.ndarray, "rows classes"]


@show_progress
def simulate(
    key: Key[Array, ""],
    n_rows: int = 5000,
    n_columns: int = 100,
    n_classes: int = 3,
    overlap: str | tuple[float, float] = "moderate",
) -> Simulated:
    """Sample float32 rows, their labels and their true posterior, as NumPy arrays unless traced.

    Args:
        key: The PRNG key for all sampling.
        n_rows: The number of rows.
        n_columns: The number of columns.
        n_classes: The number of classes K. The labels are 0..K-1.
        overlap: "none", "low", "moderate" or "high", as in the paper; or the pair (δ, ρ).

    Returns:
        `Simulated(X, y, posterior)`: [rows, columns], [rows] and [rows, classes].

    Examples:
        >>> import jax
        >>> X, y, truth = simulate(jax.random.key(0), n_rows=200, n_columns=5, overlap="none")
        >>> X.shape, bool((truth.argmax(1) == y).all())
        ((200, 5), True)
    """
    shape = read_integer("n_rows", n_rows, 1), read_integer("n_columns", n_columns, 1)
    mean_shift, correlation = read_overlap(overlap)
    n_classes = read_integer("n_classes", n_classes, 2)

    def generate_dataset(key_data: np.ndarray) -> Simulated:
        generator = np.random.default_rng(np.asarray(key_data))
        y = generator.integers(n_classes, size=n_rows)
        X = generator.standard_normal(shape, np.float32)
        X *= np.float32(np.sqrt(1 - correlation))
        X += (mean_shift * y + np.sqrt(correlation) * generator.standard_normal(n_rows))[:, None]
        return Simulated(X, y, compute_true_posterior(X, n_classes, mean_shift, correlation))

    key_data: Any = jax.random.key_data(read_key(key))
    if not is_traced(key_data):
        return generate_dataset(key_data)
    # NumPy's generator is several times faster on a CPU. A traced key uses it through a callback,
    # so that it produces the same rows.
    output_specs = (shape, np.float32), (shape[:1], int), ((n_rows, n_classes), float)
    result = Simulated._make(
        jax.ShapeDtypeStruct(output_shape, jax.dtypes.canonicalize_dtype(dtype))
        for output_shape, dtype in output_specs
    )
    return jax.pure_callback(generate_dataset, result, key_data, vmap_method="sequential")


@show_progress
def compute_true_posterior(
    X: Float[np.ndarray, "rows columns"], n_classes: int, mean_shift: float, correlation: float
) -> Float[np.ndarray, "rows classes"]:
    """Return the Bayes posterior.

    The row mean is a sufficient statistic: in class k, it is N(k·δ, ρ + (1 - ρ)/p) for p columns.
    """
    distance = X.mean(1, dtype=np.float64, keepdims=True) - mean_shift * np.arange(n_classes)
    scores = -0.5 * distance**2 / (correlation + (1 - correlation) / X.shape[1])
    likelihoods = np.exp(scores - scores.max(1, keepdims=True))
    return likelihoods / likelihoods.sum(1, keepdims=True)


def read_overlap(overlap: str | tuple[float, float]) -> tuple[float, float]:
    pair = OVERLAPS.get(overlap) if isinstance(overlap, str) else overlap
    if pair is None or np.shape(pair) != (2,) or not 0 <= pair[1] <= 1:
        raise ValueError(
            f"overlap is {overlap!r}. Pass one of {tuple(OVERLAPS)}, or a pair (δ, ρ) with ρ "
            "from 0 to 1."
        )
    return pair
