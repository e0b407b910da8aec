"""Sum log likelihoods over thousands of tokens or columns, accurately in float32.

Only terms that are common to all classes are dropped, so posteriors are unchanged.
"""

import operator

import jax
from jaxtyping import Array, Float

from jaxnb.backend.arrays import AnyArray, divide_safely, stop_gradient
from jaxnb.backend.namespace import xp
from jaxnb.core.data import Block
from jaxnb.learners.naive_bayes.discrete import SPARSE_LIKELIHOODS, TOKEN_LIKELIHOODS
from jaxnb.learners.naive_bayes.likelihood import (
    BlockValues,
    Density,
    FeatureMap,
    compute_log_likelihood,
)

MAX_NARROW_COLUMNS = 64  # A float32 sum of this many log probabilities is accurate to about 1e-5.
QUANTUM = 2**-8  # A float32 sum of integer multiples of QUANTUM is exact up to 65,536.


def has_long_sums(block: Block) -> bool:
    """Whether the block's log likelihood can be large and its features are class-independent."""
    is_wide = len(block.columns) > MAX_NARROW_COLUMNS
    is_discretized = block.likelihood in ("bernoulli", "poisson", "nominal", "kde")
    return block.likelihood in TOKEN_LIKELIHOODS or (is_wide and is_discretized)


def center_coefficients(
    block: Block, density: Density, prior: Float[AnyArray, " classes"]
) -> Density:
    """Subtract the prior-weighted mean over the classes from `density`, if `has_long_sums`."""

    def subtract_mean(values: AnyArray) -> Array:
        class_axis = prior.ndim - 1
        weights = xp.expand_dims(prior, tuple(range(prior.ndim, values.ndim))).astype(values.dtype)
        total, total_weight = (
            a.sum(class_axis, keepdims=True) for a in (weights * values, weights)
        )
        return xp.subtract(values, stop_gradient(divide_safely(total, total_weight)))

    return jax.tree.map(subtract_mean, density) if has_long_sums(block) else density


def sum_log_likelihood(
    block: Block,
    features: FeatureMap,
    inputs: BlockValues,
    density: Density,
    prior: Float[AnyArray, " classes"],
) -> Float[Array, "classes rows"]:
    """`compute_log_likelihood`, up to a constant per row.

    After centering, two close classes still have large sums if a third is distant. So for counts,
    the coefficients are split into a quantized part, whose sum is exact, and a small remainder.
    """
    if block.likelihood not in SPARSE_LIKELIHOODS or not has_long_sums(block):
        return compute_log_likelihood(features, inputs, density)
    quantized = jax.tree.map(lambda values: xp.floor(values / QUANTUM + 0.5) * QUANTUM, density)
    remainder = jax.tree.map(operator.sub, density, quantized)
    exact_sum = compute_log_likelihood(features, inputs, quantized)
    maximum = xp.where(prior[..., None] != 0, exact_sum, -xp.inf).max(-2, keepdims=True)
    return (exact_sum - stop_gradient(maximum)) + compute_log_likelihood(
        features, inputs, remainder
    )
