"""Unsupervised quantile binning of numeric columns."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int

from jaxnb.backend.arrays import (
    AnyArray,
    fill_missing,
    get_namespace,
    round_up_row_count,
    select_evenly_spaced,
)
from jaxnb.backend.double_float import (
    compute_midpoint,
    is_greater,
    make_comparator,
    sort_double_floats,
)
from jaxnb.backend.indexing import at
from jaxnb.backend.loop_invariants import hoist_from_loop
from jaxnb.backend.namespace import xp
from jaxnb.backend.xla import prevent_fusion
from jaxnb.core.data import Data, count_unordered_levels

N_QUANTILES = 32
# A value is below, at, between or above the quantiles, so a frequent value has a separate rank.
N_RANKS = 2 * N_QUANTILES + 1
MAX_SAMPLE_ROWS = 1024
# Consecutive midpoints would reveal each value, by recursion from the stored minimum or maximum.
MIN_ROWS_PER_QUANTILE = 5


class Bins(NamedTuple):
    """The bins of all columns, concatenated, with the numeric columns first."""

    quantiles: Float[AnyArray, "edges numeric 2"]
    numeric: Int[AnyArray, " numeric"]  # The indices of the numeric columns.
    column: Int[AnyArray, " bins"]  # Each bin's column. Padding bins are empty.
    first: Int[AnyArray, " columns"]  # Each column's first bin.

    @hoist_from_loop
    @prevent_fusion  # Otherwise XLA recomputes the ranks for every member and class.
    def assign_bins(self, data: Data) -> Int[Array, "rows columns"]:
        """Each value's bin. Missing values get one additional bin, after all others."""
        x = data.values
        ranks = compute_quantile_ranks(take_columns(data.pairs, self.numeric), self.quantiles)
        is_all_numeric = len(self.numeric) == len(self.first)
        codes = ranks if is_all_numeric else at(xp.asarray(x, xp.int32))[:, self.numeric].set(ranks)
        return xp.where(xp.isnan(x), len(self.column), self.first[None] + codes)


def assign_bin_indices(
    levels: AnyArray, bins_per_numeric: int = N_RANKS, padded: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """The column of each bin, and the first bin of each column."""
    columns, n_levels = np.arange(len(levels), dtype=np.int32), int(levels.sum())
    column = np.concatenate(
        [np.repeat(columns[levels == 0], bins_per_numeric), np.repeat(columns, levels)]
    )
    first = np.unique(column, return_index=True)[1].astype(np.int32)
    return np.pad(column, (0, padded * (round_up_row_count(n_levels) - n_levels))), first


def find_numeric_columns(data: Data) -> np.ndarray:
    return np.flatnonzero(count_unordered_levels(data.blocks) == 0).astype(np.int32)


def sample_numeric_values(
    data: Data, numeric: AnyArray
) -> tuple[Float[Array, "sample numeric"], Float[Array, "sample numeric 2"]]:
    """The numeric values of evenly spaced training rows, as scaled floats and as double-floats.

    If a column is constant in the sample, its minimum and maximum replace the first two rows.
    """
    xp = get_namespace(data)
    rows = data.rows.sort_by_rank()[
        select_evenly_spaced(data.rows.class_size.sum(), MAX_SAMPLE_ROWS)
    ]
    values, rows = xp.asarray(data.values), xp.tile(rows[:, None], (1, len(numeric)))
    sample = values[rows, numeric[None]]
    # A rare binary feature, or one whose period divides the stride, would appear constant.
    is_constant = ~(fill_missing(sample, np.inf).min(0) < fill_missing(sample, -np.inf).max(0))
    if xp is not np or is_constant.any():
        extreme_rows = xp.stack(
            [fill_missing(values, np.inf).argmin(0), fill_missing(values, -np.inf).argmax(0)]
        )
        first_two = xp.where(
            is_constant[None], extreme_rows[:, numeric].astype(rows.dtype), rows[:2]
        )
        rows = xp.concatenate([first_two, rows[2:]])
    return values[rows, numeric[None]], xp.asarray(data.pairs)[rows, numeric[None]]


def take_columns(values: AnyArray, columns: Int[AnyArray, " selected"]) -> AnyArray:
    """Select the strictly increasing indices `columns`. A full-length selection is a no-op."""
    return values if len(columns) == values.shape[1] else xp.take(values, columns, 1, mode="clip")


def compute_quantile_edges(
    sample: Float[Array, "sample columns 2"], n_training_rows: AnyArray
) -> Float[Array, "edges columns 2"]:
    """Two edges around each quantile, at the midpoints to the adjacent distinct values.

    No value lies on an edge, so rounding cannot change the rank of a frequent value. A column with
    few values has fewer distinct quantiles, which repeat. `sample` repeats rows if
    `n_training_rows` is less than its length.
    """
    xp, n_rows = get_namespace(sample), len(sample)
    ordered = sort_double_floats(sample.swapaxes(0, 1))[1].swapaxes(0, 1)
    infinity = xp.full_like(ordered[:1], np.inf)
    # Midpoint i lies just below sorted value i. It is a valid edge only between distinct values.
    midpoints = xp.concatenate([-infinity, compute_midpoint(ordered[:-1], ordered[1:]), infinity])
    is_distinct = is_greater(ordered[1:], ordered[:-1])
    index = np.arange(1, n_rows, dtype=np.int32)[:, None]
    lower = xp.maximum.accumulate(xp.pad(xp.where(is_distinct, index, 0), [(1, 0), (0, 0)]))
    upper = xp.pad(xp.where(is_distinct, index, n_rows), [(0, 1), (0, 0)], constant_values=n_rows)
    upper = xp.minimum.accumulate(upper[::-1])[::-1]

    n_present = (~xp.isnan(sample[..., 0])).sum(0, dtype=np.int32)
    n_values = n_present * xp.minimum(n_training_rows, n_rows).astype(np.int32) // n_rows
    n_quantiles = xp.clip(n_values // MIN_ROWS_PER_QUANTILE, 1, N_QUANTILES)[None]
    odd_numbers = 2 * np.arange(N_QUANTILES, dtype=np.int32)[:, None] + 1
    quantile = odd_numbers * n_quantiles // (2 * N_QUANTILES)
    positions = (2 * quantile + 1) * n_present[None] // (2 * n_quantiles)
    selected = xp.concatenate(
        [xp.take_along_axis(bound, positions, axis=0) for bound in (lower, upper)]
    )
    return xp.take_along_axis(midpoints, xp.sort(selected, axis=0)[..., None], axis=0)


def compute_quantile_ranks(
    x: Float[AnyArray, "rows columns 2"], edges: Float[AnyArray, "edges columns 2"]
) -> AnyArray:
    """The number of `edges` below each value, from 0 to N_RANKS - 1; undefined if missing."""
    xp, (n_edges, n_columns, _) = get_namespace(x, edges), edges.shape
    if not n_columns:
        return xp.zeros(x.shape[:2], np.int32)
    # Columns with few distinct values, such as token counts, need fewer steps.
    while xp is np and n_edges > 1 and (np.asarray(edges)[n_edges // 2, :, 0] == np.inf).all():
        n_edges //= 2
    edges = edges[:n_edges]
    is_above_edge = make_comparator(x, xp.asarray(edges).swapaxes(0, 1).reshape(-1, 2))
    index = first = n_edges * np.arange(n_columns, dtype=np.int32)[None]
    # Binary search for each value among its column's edges.
    for step in [*(n_edges >> power for power in range(1, n_edges.bit_length())), 1]:
        index = index + step * is_above_edge(index + (step - 1)).astype(np.int32)
    return index - first
