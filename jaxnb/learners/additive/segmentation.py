"""Optimal merging of a term's bins along one axis, and of several terms under a budget.

Giving a set of bins one score, their Hessian-weighted mean, reduces the loss by about

    gain = (Σ hessian · score)² / (2 · Σ hessian)

against a score of 0. Dynamic programming finds the partition into k intervals with the largest
total gain, for every k (Fisher, 1958). A nominal column's levels are first sorted by score.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.contraction import einsum
from jaxnb.backend.namespace import lax, xp

MIN_HESSIAN = 1e-3
N_POWER_ITERATIONS = 3


class Axes(NamedTuple):
    """The bins of several terms along one axis. Any other axis is flattened with the logits."""

    sums: Float[Array, "axes bins scores"]  # Hessian · score.
    hessian: Float[Array, "axes bins scores"]
    row_count: Float[Array, "axes bins"]
    is_mergeable: Bool[Array, "axes bins"]  # These bins precede those that stay separate.
    is_nominal: Bool[Array, " axes"]
    edge_cost: Float[Array, "axes bins"]  # The penalty for an edge below each bin.


class Segmentations(NamedTuple):
    """The best partition of each axis's mergeable bins into 1 to `max_groups` groups."""

    gain: Float[Array, "axes max_groups"]  # Includes the separate bins; -inf if infeasible.
    size: Int[Array, "axes max_groups"]  # The number of groups and of separate bins with rows.
    # The start of the last group in the best partition of the sorted bins up to each boundary.
    last_start: Int[Array, "max_groups axes boundaries"]
    position: Int[Array, "axes bins"]  # Each bin's position after sorting.
    is_mergeable: Bool[Array, "axes bins"]

    def assign_groups(self, n_groups: Int[Array, " axes"]) -> Int[Array, "axes bins"]:
        """Each bin's group, from 0. The group of a bin that stays separate is its own index."""
        max_groups, n_axes, n_boundaries = self.last_start.shape

        def find_start(stop: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            group, last_start = inputs
            start = xp.take_along_axis(last_start, stop[:, None], 1)[:, 0]
            start = xp.where(group < n_groups, start, stop)
            return start, start

        groups = xp.arange(max_groups, dtype=xp.int32)
        stop = xp.full(n_axes, n_boundaries - 1, xp.int32)
        _, starts = lax.scan(find_start, stop, (groups[::-1], self.last_start[::-1]))
        group = (starts[..., None] <= self.position[None]).sum(0, dtype=xp.int32) - 1
        return xp.where(self.is_mergeable, group, xp.arange(n_boundaries - 1, dtype=xp.int32)[None])


class Options(NamedTuple):
    """The alternatives for each of several terms. Option 0 drops the term."""

    value: Float[Array, "terms options"]  # The gain minus the penalty; -inf if not allowed.
    size: Int[Array, "terms options"]  # The number of records.
    segmentations: Segmentations


def compute_gain(sums: Array, hessian: Array) -> Array:
    """The gain of one score per entry, summed over the last axis."""
    return (sums**2 / (hessian + MIN_HESSIAN)).sum(-1) / 2


def segment_axes(axes: Axes, max_groups: int, min_rows: Array | float) -> Segmentations:
    """Partition each of `axes` into groups of at least `min_rows` rows, or into a single group."""
    position = compute_positions(compute_sort_keys(axes))
    n_bins, n_scores = axes.sums.shape[1:]
    # Entry i of `cumulative` sums the mergeable bins whose position is less than i.
    is_before = (
        position[:, None] < np.arange(n_bins + 1, dtype=np.int32)[None, :, None]
    ) & axes.is_mergeable[:, None]
    per_bin = xp.concatenate([axes.sums, axes.hessian, axes.row_count[..., None]], 2)
    cumulative = einsum("aib,abs->ais", is_before.astype(per_bin.dtype), per_bin)

    def compute_interval_gains(cumulative: Array) -> Array:
        """The gain of the bins from each start to each stop, indexed by [stop, start]."""
        parts = xp.split(cumulative, [n_scores, 2 * n_scores], axis=1)
        sums, hessian, row_count = (values[:, None] - values[None] for values in parts)
        is_full_axis = np.eye(n_bins + 1, k=-n_bins, dtype=bool)
        is_feasible = (row_count[..., 0] >= min_rows) | is_full_axis
        return xp.where(is_feasible, compute_gain(sums, xp.abs(hessian)), -xp.inf)

    interval_gain = lax.map(compute_interval_gains, cumulative)
    start_cost = xp.pad(axes.edge_cost[:, 1:], [(0, 0), (1, 1)])

    def add_group(best: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        total = interval_gain + (best - start_cost)[:, None]
        start = total.argmax(2).astype(xp.int32)
        best = xp.take_along_axis(total, start[..., None], 2)[..., 0]
        return best, (best[:, -1], start)

    empty_gain = xp.pad(
        xp.zeros_like(start_cost[:, :1]), [(0, 0), (0, n_bins)], constant_values=-xp.inf
    )
    _, (gain, last_start) = lax.scan(add_group, empty_gain, length=max_groups)
    separate_gain = xp.where(axes.is_mergeable, 0, compute_gain(axes.sums, axes.hessian)).sum(1)
    has_rows = axes.row_count > 0
    n_groups = xp.arange(1, max_groups + 1, dtype=xp.int32)[None]
    size = xp.where((has_rows & axes.is_mergeable).any(1, keepdims=True), n_groups, 0)
    size = size + (has_rows & ~axes.is_mergeable).sum(1, keepdims=True, dtype=xp.int32)
    return Segmentations(
        gain.T + separate_gain[:, None], size, last_start, position, axes.is_mergeable
    )


def compute_positions(keys: Float[Array, "axes bins"]) -> Int[Array, "axes bins"]:
    """Each key's position after a stable sort. XLA compiles comparisons faster than a sort."""
    is_earlier = np.tri(keys.shape[1], k=-1, dtype=bool)[None]
    key, other = keys[:, :, None], keys[:, None]
    return ((other < key) | (other == key) & is_earlier).sum(2, dtype=xp.int32)


def compute_sort_keys(axes: Axes) -> Float[Array, "axes bins"]:
    """The index of an ordered bin, and a level's score along the first principal component."""
    weight = xp.where(axes.is_mergeable, axes.hessian.mean(2), 0)[..., None]
    mean = axes.sums.sum(1, keepdims=True) / (axes.hessian.sum(1, keepdims=True) + MIN_HESSIAN)
    scores = (axes.sums - mean * axes.hessian) / (axes.hessian + MIN_HESSIAN)
    direction = (weight * scores**2).sum(1)
    direction = (direction == direction.max(1, keepdims=True)).astype(scores.dtype)

    def run_power_iteration(_: Array, direction: Array) -> Array:
        direction = einsum("abs,ab->as", weight * scores, einsum("abs,as->ab", scores, direction))
        return direction / (xp.abs(direction).max(1, keepdims=True) + 1e-30)

    direction = lax.fori_loop(0, N_POWER_ITERATIONS, run_power_iteration, direction)
    index = xp.arange(scores.shape[1], dtype=scores.dtype)[None]
    keys = xp.where(axes.is_nominal[:, None], einsum("abs,as->ab", scores, direction), index)
    return xp.where(axes.is_mergeable, keys, xp.inf)


def choose_options(options: list[Options], budget: Array, max_budget: int) -> Int[Array, " terms"]:
    """Choose one option per term, for the largest total value within a total size of `budget`.

    This is the multiple-choice knapsack problem. `max_budget` is a static upper bound on `budget`,
    or 0 if the size is unlimited.
    """
    n_options = max(terms.size.shape[1] for terms in options)

    def concatenate_terms(tables: list[Array]) -> Array:
        widths = ([(0, 0), (0, n_options - table.shape[1])] for table in tables)
        return xp.concatenate(list(map(partial(xp.pad, mode="edge"), tables, widths)))

    value = concatenate_terms([terms.value for terms in options])
    size = concatenate_terms([terms.size for terms in options])
    if not max_budget:
        return value.argmax(1).astype(xp.int32)
    budgets = xp.arange(max_budget + 1, dtype=xp.int32)

    def add_term(best: Array, term: tuple[Array, Array]) -> tuple[Array, Array]:
        option_value, option_size = term
        remainder = budgets[:, None] - option_size[None]
        total = xp.where(remainder >= 0, best[remainder.clip(0)] + option_value[None], -xp.inf)
        return total.max(1), total.argmax(1).astype(xp.int32)

    def choose_option(remainder: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        option_by_budget, option_size = inputs
        option = option_by_budget[remainder]
        return remainder - option_size[option], option

    _, best_options = lax.scan(add_term, xp.zeros(max_budget + 1, value.dtype), (value, size))
    return lax.scan(choose_option, budget, (best_options[::-1], size[::-1]))[1][::-1]
