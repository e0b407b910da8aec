"""The bootstrap variants: stratified, plain, balanced and Poisson.

Each `make_*_sampler` precomputes what all members share, and returns a `RowSampler`, which maps a
member's key to the number of times that the member draws each row. On NumPy, it maps a batch of
keys. The counts are uint8, which fit in the CPU cache: a row's expected count is at most 30.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt8

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.indexing import at, count_indices
from jaxnb.backend.namespace import xp
from jaxnb.backend.rng import derive_key, generate_bits, get_key_data, map_to_range, mix_bits
from jaxnb.backend.xla import prevent_fusion
from jaxnb.core.data import Rows

RowSampler: TypeAlias = Callable[[Key[Array, ""]], UInt8[Array, " rows"]]

# The minimum draws per class, so that one rare class does not undersample all other classes.
MIN_BALANCED_ROWS = 30
# The Poisson(1) CDF, scaled by 2^32. Inverting it is much faster than `jax.random.poisson`.
POISSON_CDF = np.cumsum([2**32 / math.e / math.factorial(k) for k in range(12)]).astype(np.uint32)


def make_stratified_sampler(rows: Rows) -> RowSampler:
    """Sample with replacement within each class, which preserves the class sizes.

    Each row i of class k makes one draw, of the row with the index

        class_start[k] + floor(hash(key, rank[i]) · class_size[k] / 2^32)

    where hash is `generate_bits`.
    """
    start, size = rows.class_start[rows.label], rows.class_size[rows.label]
    return lambda key: count_indices(
        start + map_to_range(generate_bits(key, rows.rank), size), rows.rank >= 0, len(start)
    )


def make_plain_sampler(rows: Rows) -> RowSampler:
    """Sample n of the n rows with replacement."""
    indices = xp.arange(len(rows.rank), dtype=xp.int32)
    n_rows = rows.class_size.sum(dtype=np.int32)
    index_by_rank = at(indices)[rows.rank].set(indices, mode="drop", wrap_negative_indices=False)

    def sample_ranks(key: Key[Array, ""], n_rows: Int[AnyArray, ""]) -> Int[AnyArray, " rows"]:
        return map_to_range(generate_bits(key, indices), n_rows)

    def sample_rows(key: Key[Array, ""]) -> UInt8[Array, " rows"]:
        # XLA would not vectorize the hash if it were fused with the gather below.
        ranks = prevent_fusion(sample_ranks)(key, n_rows)
        drawn = at(index_by_rank)[ranks].get(mode="promise_in_bounds")
        return count_indices(drawn, indices < n_rows, len(indices))

    return sample_rows


def make_balanced_sampler(rows: Rows) -> RowSampler:
    """Sample the same number of rows from each class, with replacement.

    That number is the size of the smallest class, raised to `MIN_BALANCED_ROWS` and limited to the
    mean class size. A larger number would put every row of the smallest class in every bag.
    """
    start, size = rows.class_start, rows.class_size
    min_class_size = xp.where(size > 0, size, size.max()).min()
    draws_per_class = xp.minimum(
        xp.maximum(min_class_size, MIN_BALANCED_ROWS), size.sum() // len(size)
    )
    counter = xp.arange(max(len(rows.rank) // len(size), 1), dtype=xp.int32)
    is_valid = (counter[None] < xp.maximum(draws_per_class, 1)) & (size[:, None] > 0)
    # The rank of its first row identifies a class independently of the label order.
    first_rank = xp.take(rows.rank, start, mode="clip")

    def sample_rows(key: Key[Array, ""]) -> UInt8[Array, " rows"]:
        # If fused, each class's key would be derived again for every draw.
        keys = prevent_fusion(derive_key)(get_key_data(key)[..., None, :], first_rank)
        drawn = start[:, None] + map_to_range(generate_bits(keys, counter[None]), size[:, None])
        return count_indices(drawn.reshape(*drawn.shape[:-2], -1), is_valid.ravel(), len(rows.rank))

    return sample_rows


def make_poisson_sampler(rows: Rows) -> RowSampler:
    """Sample an independent Poisson(1) draw count for each row."""

    def sample_rows(key: Key[Array, ""]) -> UInt8[Array, " rows"]:
        bits = generate_bits(key, rows.rank)
        return reduce(xp.add, ((bits > threshold).astype(xp.uint8) for threshold in POISSON_CDF))

    return sample_rows


def thin_draws(
    key: Key[Array, ""], draws: AnyArray, rank: AnyArray, weight: AnyArray
) -> Float[Array, " rows"]:
    """Randomly drop low-weight rows from a bag, and reweight the others by inverse probability.

    A row of weight w is retained with probability min(1, (1 - exp(-w)) / (1 - exp(-v))), where
    v = Σ w² / Σ w. Inclusion probabilities are then proportional to those of a weighted
    bootstrap. Unlike in a weighted bootstrap, a high-weight row can still be out-of-bag.
    """
    bits = generate_bits(derive_key(key, 0), mix_bits(rank.astype(xp.uint32)))
    uniform = (bits >> 12).astype(weight.dtype) / 2**20
    reference_weight = (weight**2).sum() / weight.sum()
    keep_probability = xp.where(
        weight >= reference_weight, 1, xp.expm1(-weight) / xp.expm1(-reference_weight)
    )
    is_dropped = uniform >= keep_probability
    reweighted = draws.astype(weight.dtype) / xp.maximum(keep_probability, 2**-20)
    return xp.where(is_dropped, 0, reweighted)


SAMPLER_FACTORIES = {
    "stratified": make_stratified_sampler,
    "plain": make_plain_sampler,
    "balanced": make_balanced_sampler,
    "poisson": make_poisson_sampler,
}
