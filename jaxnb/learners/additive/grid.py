"""The grid of an additive model: each column's bins, interaction bins and basis functions.

The grid is computed from the feature values alone, without the labels.

The bins of all columns share one index space, with this layout:

1. The j-th numeric column has the indices 128j to 128j + 127 (BINS_PER_COLUMN is 128): its value
   bins, then unused bins, and its missing-value bin at 128j + 127. Its special values, if any,
   have the bins from 128j + 126 downward.
2. Each nominal column follows, with one bin per level.
3. Empty padding bins round up the number of levels.
4. The last index is a sentinel bin for unseen levels. Its score is always 0.
"""

from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, get_namespace, is_traced, jit_if_traced, segment_sum
from jaxnb.backend.double_float import DoubleFloat, is_unseen_level, to_double_float
from jaxnb.backend.indexing import at
from jaxnb.backend.namespace import xp
from jaxnb.backend.rng import mix_bits
from jaxnb.backend.threads import run_jobs
from jaxnb.core.data import Data, count_unordered_levels
from jaxnb.learners.additive.bases import N_CONTRASTS, Bases, build_contrasts, build_smooth_basis
from jaxnb.learners.additive.controls import ColumnRule, Controls
from jaxnb.learners.additive.numeric_bins import (
    BINS_PER_COLUMN,
    MISSING_BIN,
    N_QUANTILE_BINS,
    NumericBins,
    bin_numeric_columns,
)
from jaxnb.learners.binning import Bins, assign_bin_indices, find_numeric_columns, take_columns

# The number of interaction bins per column. The last bin is for missing values or unseen levels.
N_INTERACTION_BINS = 24
MAX_SAMPLE_ROWS = 2**16
VALUES_PER_JOB = 2**17


class Grid(NamedTuple):
    """The bins of all columns. The module docstring describes their index layout."""

    bins: Bins
    interaction_bins: Int[AnyArray, " bins"]
    # Each bin's median; NaN for an unused bin. Medians are training values, so a fitted model
    # stores None.
    bin_medians: Float[AnyArray, "numeric column_bins 2"] | None
    bases: Bases | None
    # The relative rounding of a column's edges that keeps every training value in its bin.
    edge_tolerance: Float[AnyArray, " numeric"] | None = None
    # Each column's special values, padded with NaN; None if no column has any.
    special_values: Float[AnyArray, "numeric special 2"] | None = None
    # The level of each upper edge (`round_numbers`) if edges are rounded; not stored.
    edge_digits: Int[AnyArray, "numeric column_bins"] | None = None

    @property
    def first_special_bin(self) -> int:
        """A numeric column's bins from this index on are for special and missing values."""
        return MISSING_BIN - (0 if self.special_values is None else self.special_values.shape[1])

    @property
    def is_nominal(self) -> Bool[Array, " columns"]:
        return xp.asarray(self.bins.first) >= len(self.bins.numeric) * BINS_PER_COLUMN

    @property
    def bin_count(self) -> int:
        """The total number of bins, including the padding bins and the sentinel bin."""
        return len(self.interaction_bins)

    @property
    def bin_columns(self) -> Int[Array, " bins"]:
        """Each bin's column index; 0 for the padding bins and the sentinel bin."""
        return xp.pad(self.bins.column, (0, 1))

    def assign_bins(self, data: Data) -> Int[Array, "rows columns"]:
        first = self.bins.first[None]
        is_missing = xp.isnan(data.values) & ~is_unseen_level(data.pairs)
        has_missing_bin = ~self.is_nominal[None]
        bins = xp.where(
            is_missing & has_missing_bin, first + MISSING_BIN, self.bins.assign_bins(data)
        )
        if self.special_values is None:
            return bins
        numeric = self.bins.numeric
        special = find_special_bins(take_columns(data.pairs, numeric), self.special_values)
        special = at(xp.zeros_like(bins))[:, numeric].set(special)
        return xp.where(special > 0, first + special, bins)

    def get_numeric_bin_mask(self) -> Bool[Array, " bins"]:
        """A mask of the used numeric value bins. It requires `bin_medians` to be set."""
        is_used = ~xp.isnan(cast(Array, self.bin_medians)[..., 0]).ravel()
        return xp.pad(is_used, (0, self.bin_count - len(is_used)))


def find_special_bins(
    values: Float[AnyArray, "rows numeric 2"], special_values: Float[AnyArray, "numeric special 2"]
) -> Int[AnyArray, "rows numeric"]:
    """The index of each special value's bin within its column, and 0 for any other value."""
    xp, high, low = get_namespace(values, special_values), values[..., 0], values[..., 1]
    bins = xp.zeros(high.shape, np.int32)
    for index in range(special_values.shape[1]):
        special_high, special_low = (special_values[None, :, index, part] for part in (0, 1))
        # A fraction such as 999.9 also matches its rounding in a float32 column.
        is_rounded = (low == 0) & (special_high != xp.floor(special_high))
        is_equal = (high == special_high) & ((low == special_low) | is_rounded)
        bins = xp.where(is_equal, MISSING_BIN - 1 - index, bins)
    return bins


def stack_values(values_by_column: list[tuple[float, ...]], size: int, fill: float) -> DoubleFloat:
    """Pad each column's values with `fill` to `size`, and convert them to double-floats."""
    padded = np.full((len(values_by_column), size), fill)
    for row, values in zip(padded, values_by_column, strict=True):
        row[: len(values)] = values
    return to_double_float(padded)


def fit_grid(data: Data, controls: Controls) -> Grid:
    numeric = find_numeric_columns(data)
    column, first = assign_bin_indices(count_unordered_levels(data.blocks), BINS_PER_COLUMN)
    nominal = np.setdiff1d(np.arange(len(first), dtype=np.int32), numeric)
    rows, is_real = sample_rows(data)
    rules = list(map(controls.get_rule, numeric.tolist()))
    n_special = max((len(rule.special_values) for rule in rules), default=0)
    special_values = stack_values([rule.special_values for rule in rules], n_special, np.nan)

    def bin_column_chunk(indices: np.ndarray) -> NumericBins:
        xp, chunk_rules = get_namespace(data), [rules[index] for index in indices]
        values = take_columns(xp.asarray(data.pairs), numeric[indices])
        values = xp.take(values, rows, 0, mode="clip").swapaxes(0, 1)
        is_value = is_real[None] & (
            find_special_bins(values.swapaxes(0, 1), special_values[indices]).T == 0
        )
        is_date = np.array([rule.is_date for rule in chunk_rules], bool)
        return bin_numeric_columns(
            values,
            is_value,
            stack_user_edges(chunk_rules) if controls.bin_edges else None,
            is_date if controls.limits_bins else None,
            N_QUANTILE_BINS - n_special,
        )

    n_chunks = 1 if is_traced(data) else max(len(numeric) * len(rows) // VALUES_PER_JOB, 1)
    chunks = run_jobs(
        bin_column_chunk, np.array_split(np.arange(len(numeric)), n_chunks), parallel=True
    )
    binned = jax.tree.map(lambda *leaves: get_namespace(leaves).concatenate(leaves), *chunks)
    codes = get_namespace(data).asarray(data.values)[rows[None], nominal[:, None]]
    bins = Bins(binned.edges.swapaxes(0, 1), numeric, column, first)
    # Rows outside the sample may lie arbitrarily close to an edge.
    is_sampled = data.rows.class_size.sum() > MAX_SAMPLE_ROWS
    tolerance = get_namespace(data).where(is_sampled, 0, binned.edge_tolerance)
    return build_grid(bins, binned, nominal, codes, is_real)._replace(
        edge_tolerance=tolerance,
        special_values=special_values if n_special else None,
        edge_digits=binned.edge_digits,
    )


def stack_user_edges(rules: list[ColumnRule]) -> Float[AnyArray, "numeric column_bins 2"]:
    """Each column's edges from `bin_edges`, padded with inf; NaN for a column without an entry."""
    edges = stack_values([rule.edges or () for rule in rules], BINS_PER_COLUMN, np.inf)
    edges[[rule.edges is None for rule in rules]] = np.nan
    return edges


@jit_if_traced()
def sample_rows(data: Data) -> tuple[Int[AnyArray, " sample"], AnyArray]:
    """A systematic sample of at most MAX_SAMPLE_ROWS rows, and a mask that excludes padding."""
    xp, n_rows = get_namespace(data), data.rows.class_size.sum(dtype=np.int32)
    index = np.arange(min(data.rows.capacity, MAX_SAMPLE_ROWS), dtype=np.uint32)
    stride = -(-n_rows // MAX_SAMPLE_ROWS)
    # Without jitter, a column whose period divides the stride would appear constant.
    rank = index.astype(np.int32) * stride + (mix_bits(index) >> 1).astype(np.int32) % stride
    return xp.take(data.rows.sort_by_rank(), rank, mode="clip"), rank < n_rows


@jit_if_traced()
def build_grid(
    bins: Bins, binned: NumericBins, nominal: AnyArray, codes: AnyArray, is_real: AnyArray
) -> Grid:
    """Complete the grid with the interaction bins and the basis functions."""
    xp, dtype, n_columns = get_namespace(bins, codes), codes.dtype, len(bins.first)
    n_bins, n_rows = len(bins.column) + 1, is_real.sum(dtype=np.int32)
    is_known = is_real[None] & ~xp.isnan(codes)
    level_bins = bins.first[nominal][:, None] + xp.where(is_known, codes, 0).astype(np.int32)
    count = segment_sum(is_known.ravel().astype(np.int32), level_bins.ravel(), n_bins)
    n_missing = n_rows - binned.rows.sum(1, keepdims=True, dtype=np.int32)
    numeric_count = xp.concatenate([binned.rows[:, :-1], n_missing], 1).ravel()
    count = xp.concatenate([numeric_count, count[len(numeric_count) :]])

    column = xp.pad(bins.column, (0, 1))
    merged = assign_interaction_bins(binned.rows)
    interaction_bins = xp.concatenate([merged.ravel(), rank_levels(count, column)[merged.size :]])
    fraction = segment_sum(
        count, column * N_INTERACTION_BINS + interaction_bins, n_columns * N_INTERACTION_BINS
    ).astype(dtype)
    fraction = fraction.reshape(n_columns, N_INTERACTION_BINS) / n_rows.astype(dtype)

    contrasts = build_contrasts(fraction, bins.numeric, nominal)
    smooth = build_smooth_basis(binned.bin_medians, binned.rows.astype(dtype))
    return Grid(bins, interaction_bins, binned.bin_medians, Bases(smooth, contrasts))


def assign_interaction_bins(
    count: Int[AnyArray, "numeric column_bins"],
) -> Int[AnyArray, "numeric column_bins"]:
    """Each numeric bin's interaction bin.

    Interaction bins have about equal row counts, and a frequent value has a separate one.
    """
    xp, n_bins = get_namespace(count), N_INTERACTION_BINS - 1
    width = xp.minimum(count * n_bins, 2 * count.sum(1, keepdims=True, dtype=np.int32)) // 2
    midpoints = xp.cumsum(width, 1, dtype=np.int32) - (width + 1) // 2
    total_width = xp.maximum(width.sum(1, keepdims=True, dtype=np.int32), 1)
    quantile_index = midpoints * n_bins // total_width
    starts_bin = xp.pad(quantile_index[:, 1:] > quantile_index[:, :-1], [(0, 0), (1, 0)])
    return xp.where(count > 0, xp.cumsum(starts_bin, 1, dtype=np.int32), N_INTERACTION_BINS - 1)


def rank_levels(count: Int[AnyArray, " bins"], column: AnyArray) -> Int[AnyArray, " bins"]:
    """Each level's interaction bin: its rank by frequency, clipped to N_CONTRASTS."""
    xp = get_namespace(count, column)
    order = xp.lexsort((-count, column))
    rank = xp.argsort(order).astype(np.int32) - xp.searchsorted(column[order], column).astype("i4")
    return xp.where(count > 0, xp.minimum(rank, N_CONTRASTS), N_INTERACTION_BINS - 1)
