"""Partition rows into small clusters, such that no cluster's mean determines a row."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxnb.backend.arrays import (
    AnyArray,
    compute_observed_mask,
    divide_safely,
    fill_missing,
    get_namespace,
    jit_if_traced,
    segment_sum,
)
from jaxnb.backend.contraction import einsum
from jaxnb.backend.indexing import at
from jaxnb.backend.namespace import is_numpy_backend, lax, xp
from jaxnb.backend.rng import mix_bits
from jaxnb.core.data import Data
from jaxnb.learners.blend.embedding import Points

# Each distinct row seeds a cluster, up to DEFAULT_CLUSTERS or one per ROWS_PER_CLUSTER rows.
DEFAULT_CLUSTERS, MAX_CLUSTERS, ROWS_PER_CLUSTER = 2048, 8192, 16
MIN_CLUSTER_ROWS = 3
MERGE_BATCH_SIZE = 32
# Factors on the squared distance to a merge target that already has MIN_CLUSTER_ROWS rows, is of
# another class, or is of the same group.
FULL_PENALTY, OTHER_CLASS_PENALTY, SAME_GROUP_PENALTY = 2.0, 1e6, 1e9
# The number of rows per batch. A batch's distances to all seeds fit in the CPU cache.
ROW_BATCH_SIZE = 128
MASKED_DISTANCE = 1e12
MIN_FREQUENT_GROUPS = 10


class Patterns(NamedTuple):
    """The distinct rows of the training data. Labels are ignored."""

    # Duplicate rows have the same identifier, which is less than the number of rows.
    identifier: Int[AnyArray, " rows"]
    # Whether the row occurs in at least MIN_FREQUENT_GROUPS independent groups, so that it does not
    # identify any one group.
    is_frequent: Bool[AnyArray, " rows"]


class Clusters(NamedTuple):
    """The clusters before `merge_clusters`. Each cluster starts from a distinct row, its seed."""

    seeds: Points
    is_frequent: Bool[Array, " clusters"]  # A frequent seed forms a cluster without other rows.
    # A cluster's size is 1 for its seed, plus the number of its distinct rows from other groups.
    size: Float[Array, " clusters"]
    assignment: Int[Array, " rows"]  # Each row's cluster; out of range if it has none.
    is_first: Bool[Array, " rows"]  # Whether the row is the first of its duplicates.


def hash_rows(values: Float[AnyArray, "rows columns"]) -> UInt32[AnyArray, " rows"]:
    """A 32-bit hash of each row in float32, which can be traced without 64-bit types."""
    xp = get_namespace(values)
    # Canonicalize NaN and signed zero.
    bits = xp.where(values == 0, 0, fill_missing(values, np.inf)).view(np.uint32)
    salt = mix_bits(np.arange(1, bits.shape[1] + 1, dtype=np.uint32))
    return mix_bits(bits + salt[None]).sum(1, dtype=np.uint32)


@jit_if_traced()
def find_patterns(data: Data) -> Patterns:
    """Find duplicate rows by their hashes. A collision only assigns a row to another cluster."""
    xp, rows = get_namespace(data), data.rows
    hashes = hash_rows(xp.asarray(data.values, np.float32))
    group = xp.where(rows.rank >= 0, rows.group, -1)
    order = xp.lexsort((group, hashes))
    index = xp.searchsorted(hashes[order], hashes, side="left").astype(np.int32)
    is_new = xp.diff(index[order], prepend=-1) != 0
    is_new |= xp.diff(group[order], prepend=-1) != 0
    is_new &= group[order] >= 0
    n_groups = segment_sum(is_new.astype(np.int32), index[order], len(index))
    return Patterns(index, n_groups[index] >= MIN_FREQUENT_GROUPS)


def seed_clusters(
    points: Points, patterns: Patterns, scale: Float[Array, " coordinates"]
) -> Clusters:
    """Use the first distinct rows as seeds, and assign every other row to its nearest seed.

    `patterns` covers all training rows. The number of seeds does not depend on padding.
    """
    n_rows, pattern = len(points.y), xp.asarray(patterns.identifier)[points.row]
    indices, is_real = xp.arange(n_rows, dtype=xp.int32), points.weight > 0
    first = at(xp.full(len(patterns.identifier), n_rows, xp.int32))[pattern].min(indices)[pattern]
    is_first = is_real & (first == indices)
    n_distinct = is_first.sum(dtype=xp.int32)
    # `top_k` is a stable partition: the distinct rows come first, in their original order.
    _, distinct = lax.top_k(is_first.astype(xp.float32), n_rows)

    seed_rows = distinct[: max(DEFAULT_CLUSTERS, n_rows // ROWS_PER_CLUSTER)]
    n_seeds = xp.minimum(n_distinct, xp.maximum(DEFAULT_CLUSTERS, n_distinct // ROWS_PER_CLUSTER))
    is_seed = indices[: len(seed_rows)] < n_seeds
    seeds = jax.tree.map(lambda array: array[seed_rows], points)
    seeds = seeds._replace(weight=xp.where(is_seed, seeds.weight, 0))
    is_frequent = is_seed & xp.asarray(patterns.is_frequent)[seeds.row]
    is_eligible = is_seed & ~is_frequent

    def assign_batch(batch: Array, nearest: Array) -> Array:
        positions = n_seeds + batch * ROW_BATCH_SIZE + xp.arange(ROW_BATCH_SIZE, dtype=xp.int32)
        rows = at(distinct)[positions].get(mode="fill", fill_value=n_rows)
        z = at(points.z)[rows].get(mode="clip")
        nearest_seed = compute_argmin(compute_squared_distances(z, seeds.z, scale, is_eligible))
        return at(nearest)[rows].set(
            xp.where(is_eligible.any(), nearest_seed, MAX_CLUSTERS), mode="drop"
        )

    nearest = at(xp.zeros_like(indices))[distinct].set(indices)
    if n_rows > DEFAULT_CLUSTERS:
        n_batches = -((n_seeds - n_distinct) // ROW_BATCH_SIZE)
        nearest = lax.fori_loop(xp.int32(0), n_batches, assign_batch, nearest)
    index = xp.where(is_real, nearest[first], MAX_CLUSTERS)
    is_counted = is_first & (points.group != at(seeds.group)[index].get(mode="clip"))
    size = at(is_seed.astype(scale.dtype))[index].add(is_counted.astype(scale.dtype), mode="drop")
    return Clusters(seeds, is_frequent, size, index, is_first)


def merge_clusters(clusters: Clusters, scale: Float[Array, " coordinates"]) -> Int[Array, " rows"]:
    """Each row's final cluster, numbered from 0; -1 if too few distinct rows remain to form one.

    A cluster of size below MIN_CLUSTER_ROWS merges with its one or two nearest clusters. If merges
    in a batch conflict, only the first is applied.
    """
    seeds, size = clusters.seeds, xp.where(clusters.is_frequent, 0, clusters.size)
    n, y, group = len(size), seeds.y, seeds.group
    indices = xp.arange(n, dtype=xp.int32)
    size = xp.where(size.sum() >= MIN_CLUSTER_ROWS, size, 0)

    def is_small(size: Array) -> Array:
        return (size > 0) & (size < MIN_CLUSTER_ROWS)

    def compute_factor(is_penalized: Array, penalty: float) -> Array:
        """`penalty` or 1. On NumPy, `where` is several times slower."""
        return is_penalized.astype(scale.dtype) * (penalty - 1) + 1

    def merge_batch(state: tuple[Array, Array]) -> tuple[Array, Array]:
        size, parent = state
        _, small = lax.top_k(is_small(size).astype(size.dtype), min(MERGE_BATCH_SIZE, n))
        cost = xp.fmax(compute_squared_distances(seeds.z[small], seeds.z, scale, size > 0), 1e-6)
        size_factor = compute_factor(size >= MIN_CLUSTER_ROWS, FULL_PENALTY)
        cost *= xp.where(size > 0, size_factor, xp.inf)[None]
        cost *= compute_factor(y[None] != y[small, None], OTHER_CLASS_PENALTY)
        cost *= compute_factor(group[None] == group[small, None], SAME_GROUP_PENALTY)
        batch = indices[: len(small)]
        cost = at(cost)[batch, small].set(xp.inf)
        nearest = compute_argmin(cost)
        # Rows of one group may be nearly equal, and two of them would dominate the mean.
        cost *= compute_factor(group[None] == group[nearest, None], SAME_GROUP_PENALTY)
        second = compute_argmin(at(cost)[batch, nearest].set(xp.inf))
        target = xp.where(size[small] + size[nearest] >= MIN_CLUSTER_ROWS, nearest, second)
        triple, priority = xp.stack([small, nearest, target]), batch[None]
        first_claim = at(xp.full(n, n, xp.int32))[triple].min(priority)
        applies = (first_claim[triple] == priority).all(0) & is_small(size)[small]
        destination = at(indices)[xp.where(applies[None], triple, n)].set(target[None], mode="drop")
        return segment_sum(size, destination, n), destination[parent]

    size, parent = lax.while_loop(
        lambda state: is_small(state[0]).any(), merge_batch, (size, indices)
    )
    is_used = (size > 0) | clusters.is_frequent
    merged = xp.where(is_used[parent], xp.cumsum(is_used, dtype=xp.int32)[parent] - 1, -1)
    return at(merged)[clusters.assignment].get(mode="fill", fill_value=-1)


def compute_argmin(cost: Float[Array, "rows clusters"]) -> Int[Array, " rows"]:
    """`cost.argmin(1)`. In XLA, two `min` reductions are several times faster."""
    if is_numpy_backend():
        return cost.argmin(1).astype(xp.int32)
    indices = xp.arange(cost.shape[1], dtype=cost.dtype)[None]
    is_minimum = cost <= cost.min(1, keepdims=True)
    return xp.where(is_minimum, indices, MAX_CLUSTERS).min(1).astype(xp.int32)


def compute_centers(
    z: Float[Array, "rows coordinates"], index: Int[Array, " rows"], clusters: Clusters
) -> Float[AnyArray, "clusters coordinates"]:
    """The unweighted mean of each cluster's distinct rows, so that no row dominates it."""
    index, n_clusters = xp.where(clusters.is_first, index, -1), len(clusters.size)
    total, n_rows = (segment_sum(terms, index, n_clusters) for terms in (z, xp.ones_like(z[:, :1])))
    return divide_safely(total, n_rows)


def count_classes(
    index: Int[Array, " rows"], y: Array, weight: Array, shape: tuple[int, int]
) -> Float[Array, "classes clusters"]:
    """The sum of `weight` by class and cluster. Rows without a cluster are skipped."""
    zeros = xp.zeros(shape, weight.dtype)
    return at(zeros)[y, index].add(weight, mode="drop", wrap_negative_indices=False)


def compute_squared_distances(
    rows: Float[AnyArray, "rows coordinates"],
    centers: Float[AnyArray, "centers coordinates"],
    scale: Float[AnyArray, " coordinates"],
    is_used: Bool[AnyArray, " centers"],
    complete: bool = True,
) -> Float[Array, "rows centers"]:
    """Σ scale² · (row - center)² over each row's observed coordinates.

    `centers` has no missing values. A center outside `is_used` gets about MASKED_DISTANCE.
    """
    # Only the rows are scaled, which avoids a copy of the larger array of centers.
    rows, observed = fill_missing(rows, 0, complete), compute_observed_mask(rows, complete)
    weight = scale[None] ** 2
    row_norms = (weight * rows**2).sum(1, keepdims=True)
    center_norms = einsum("rd,cd->rc", weight if complete else weight * observed, centers**2)
    center_norms = xp.where(is_used[None], center_norms, MASKED_DISTANCE)
    return einsum("rd,cd->rc", -2 * weight * rows, centers) + center_norms + row_norms
