"""The bins of numeric columns: by quantiles, or by the edges that `bin_edges` specifies."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, get_namespace, jit_if_traced, segment_sum
from jaxnb.backend.double_float import DoubleFloat, compute_midpoint, is_greater, sort_values
from jaxnb.learners.additive.round_numbers import find_round_numbers
from jaxnb.learners.binning import compute_quantile_ranks

BINS_PER_COLUMN = 128
MISSING_BIN = BINS_PER_COLUMN - 1
N_QUANTILE_BINS = 94
N_TAIL_BINS = 16  # Additional bins in each tail, which narrow geometrically toward the extreme.
# The edges of single-row bins would reveal every training value, by recursion from the minimum.
MIN_BIN_ROWS = 3


class NumericBins(NamedTuple):
    edges: Float[AnyArray, "numeric column_bins 2"]  # Upper edges; infinite from the last bin on.
    bin_medians: Float[AnyArray, "numeric column_bins 2"]
    rows: Int[AnyArray, "numeric column_bins"]  # Row counts; 0 for the missing-value bin.
    edge_tolerance: Float[AnyArray, " numeric"]
    edge_digits: Int[AnyArray, "numeric column_bins"] | None = None


@jit_if_traced("n_quantiles")
def bin_numeric_columns(
    values: Float[AnyArray, "numeric sample 2"],
    is_value: Bool[AnyArray, "numeric sample"],
    user_edges: Float[AnyArray, "numeric column_bins 2"] | None = None,
    is_date: Bool[AnyArray, " numeric"] | None = None,
    n_quantiles: int = N_QUANTILE_BINS,
) -> NumericBins:
    """Bin each column by `user_edges`, or else by quantiles. `is_date` enables round edges."""
    xp = get_namespace(values, is_value)
    ordered = sort_values(xp.where(is_value[..., None], values, np.nan))
    bins = assign_quantile_bins(ordered, ~xp.isnan(ordered[..., 0]), n_quantiles)
    binned = describe_bins(ordered, merge_small_bins(count_bins(ordered, bins)))
    if is_date is not None:
        # Each edge moves to the roundest number between the medians of its two bins.
        medians = binned.bin_medians
        edges, _ = find_round_numbers(medians, xp.roll(medians, -1, 1), is_date, binned.edges)
        binned = describe_bins(ordered, merge_small_bins(count_intervals(ordered, edges)), is_date)
    if user_edges is None:
        return binned
    # An interval without rows is merged with the next one, or with the previous one at the end.
    count = count_intervals(ordered, user_edges)
    order = xp.argsort(count == 0, axis=1, stable=True)
    user_bins = describe_bins(ordered, xp.take_along_axis(count, order, 1))
    edges = xp.take_along_axis(user_edges, order[..., None], 1)
    user_bins = user_bins._replace(
        edges=xp.where(xp.isinf(user_bins.edges[..., :1]), user_bins.edges, edges),
        edge_tolerance=0 * user_bins.edge_tolerance,
        edge_digits=binned.edge_digits,
    )
    has_edges = ~xp.isnan(user_edges[:, 0, 0])
    return jax.tree.map(
        lambda a, b: xp.where(has_edges.reshape(-1, *[1] * (a.ndim - 1)), a, b), user_bins, binned
    )


def count_bins(ordered: DoubleFloat, bins: AnyArray) -> Int[AnyArray, "numeric column_bins"]:
    """The number of non-missing values in each bin."""
    is_present, n_columns = ~get_namespace(ordered).isnan(ordered[..., 0]), len(ordered)
    bins = BINS_PER_COLUMN * np.arange(n_columns, dtype=np.int32)[:, None] + bins
    count = segment_sum(
        is_present.ravel().astype(np.int32), bins.ravel(), n_columns * BINS_PER_COLUMN
    )
    return count.reshape(n_columns, BINS_PER_COLUMN)


def count_intervals(
    ordered: DoubleFloat, edges: DoubleFloat
) -> Int[AnyArray, "numeric column_bins"]:
    return count_bins(
        ordered, compute_quantile_ranks(ordered.swapaxes(0, 1), edges.swapaxes(0, 1)).T
    )


def describe_bins(
    ordered: Float[AnyArray, "numeric sample 2"],
    count: Int[AnyArray, "numeric column_bins"],
    is_date: Bool[AnyArray, " numeric"] | None = None,
) -> NumericBins:
    """The bins that hold `count` consecutive sorted values each. `is_date` enables round edges."""
    xp, n_rows = get_namespace(ordered, count), ordered.shape[1]
    stop = xp.cumsum(count, 1, dtype=np.int32)

    def get_value_at_rank(rank: AnyArray, exists: AnyArray) -> DoubleFloat:
        selected = xp.take_along_axis(ordered, rank.clip(0, n_rows - 1)[..., None], 1)
        return xp.where(exists[..., None], selected, np.nan)

    below = get_value_at_rank(stop - 1, count > 0)
    above = get_value_at_rank(stop, stop < stop[:, -1:])
    edges = compute_midpoint(below, above)
    # Each edge is raised by more than its rounding error, so that the exact midpoint of two
    # training values always falls in the lower bin.
    gap, magnitude = (above - below).sum(2), xp.abs(edges[..., 0])
    margin = xp.fmin(2.0**-44 * magnitude, 2.0**-16 * gap)
    edges = xp.stack([edges[..., 0], edges[..., 1] + margin], -1)
    relative_gap = xp.where(gap < magnitude, gap, 1) / xp.where(gap < magnitude, magnitude, 1)
    # The tolerance is a power of two, because the exact gap would reveal the two adjacent values.
    tolerance = 2 ** xp.floor(xp.log2(relative_gap.min(1)) - 2)
    edges, digits = (
        (edges, None) if is_date is None else find_round_numbers(below, above, is_date, edges)
    )
    medians = get_value_at_rank(stop - 1 - count // 2, count > 0)
    return NumericBins(edges, medians, count, tolerance, digits)


def merge_small_bins(
    count: Int[AnyArray, "numeric column_bins"],
) -> Int[AnyArray, "numeric column_bins"]:
    """The row counts after merging each bin of fewer than `min_rows` rows with a neighbor.

    `min_rows` is MIN_BIN_ROWS, but 2 for a column with 3 to 5 non-missing rows, and 1 for fewer. A
    bin is large if it has at least `min_rows` rows. `can_start` marks the bins that may start a
    merged bin. The function is a vectorized equivalent of this loop for each column:

        first = 0
        while first < number of value bins:
            end = the smallest index with count[first:end].sum() >= min_rows
            while end < number of value bins and not can_start[end]:
                end += 1
            merged_count.append(count[first:end].sum())
            first = end  # successor[first]
    """
    xp, index = get_namespace(count), np.arange(BINS_PER_COLUMN, dtype=np.int32)[None]
    n_rows = count.sum(1, keepdims=True, dtype=np.int32)
    min_rows = xp.where(n_rows == 3, 2, (n_rows // 2).clip(1, MIN_BIN_ROWS))
    start = xp.cumsum(count, 1, dtype=np.int32) - count

    def take_bins(values: AnyArray, indices: AnyArray) -> AnyArray:
        return xp.take_along_axis(values, indices.clip(0, BINS_PER_COLUMN - 1), 1)

    def find_next_bin(mask: AnyArray) -> AnyArray:
        candidates = xp.where(mask, index, BINS_PER_COLUMN - 1)
        return xp.minimum.accumulate(candidates[:, ::-1], axis=1)[:, ::-1]

    # Fewer than `min_rows` rows before a large bin are merged into the smaller neighbor, so that a
    # frequent value keeps a separate bin.
    next_large = find_next_bin(count >= min_rows)
    next_count = take_bins(count, next_large)
    joins_next = (next_count > 0) & (next_count < take_bins(count, index - 1))
    n_before_large = take_bins(start, next_large) - start
    can_start = (next_large == index) | (n_before_large >= min_rows) | joins_next
    distances = xp.stack([take_bins(start, index + step) - start for step in range(MIN_BIN_ROWS)])
    n_skipped = (distances < min_rows[None]).sum(0, dtype=np.int32)
    successor = take_bins(find_next_bin(can_start), index + n_skipped)
    first_bins = xp.zeros_like(n_rows)
    # Pointer doubling lists the chain of successors of bin 0.
    while first_bins.shape[1] < BINS_PER_COLUMN:
        first_bins = xp.concatenate([first_bins, take_bins(successor, first_bins)], 1)
        successor = take_bins(successor, successor)
    return xp.diff(take_bins(start, first_bins), axis=1, append=n_rows)


def assign_quantile_bins(
    ordered: DoubleFloat, is_present: AnyArray, n_quantiles: int
) -> Int[AnyArray, "numeric sample"]:
    """Assign sorted values to quantile bins, with narrower bins in the tails.

    Equal values share a bin. A frequent value gets a separate bin, and counts as at most two bins'
    rows when the quantiles are computed.
    """
    xp, n_rows = get_namespace(ordered), is_present.shape[1]
    index = np.arange(n_rows, dtype=np.int32)[None]
    n_present = is_present.sum(1, keepdims=True, dtype=np.int32)
    is_new_value = xp.pad(is_greater(ordered[:, 1:], ordered[:, :-1]), [(0, 0), (1, 0)])
    start = xp.maximum.accumulate(xp.where(is_new_value, index, 0), axis=1)
    max_run_length = 2 * -(-n_present // n_quantiles)
    is_counted = is_present & (index - start < max_run_length)
    n_preceding = xp.cumsum(is_counted, 1, dtype=np.int32) - is_counted.astype(np.int32)
    n_counted = xp.maximum(is_counted.sum(1, keepdims=True, dtype=np.int32), 1)
    uniform_index = n_preceding * n_quantiles // n_counted

    def compute_tail_index(n_outside: AnyArray) -> AnyArray:
        """An index in [0, N_TAIL_BINS] that is logarithmic in the rank distance `n_outside`.

        The index is 1 at a distance of 2 rows, and N_TAIL_BINS from `max_width` rows on. The lower
        bound 1.5 keeps the logarithm finite, and maps the distances 0 and 1 to index 0. The offset
        1.001 is 1 plus a margin, so that rounding errors cannot lower an exact integer's floor.
        """
        max_width = xp.maximum(n_present.astype(np.float32) / n_quantiles, 4)
        steps = xp.log(xp.maximum(n_outside.astype(np.float32), 1.5) / 2) / xp.log(max_width / 2)
        return xp.floor(steps * (N_TAIL_BINS - 1) + 1.001).clip(0, N_TAIL_BINS).astype(np.int32)

    # A distinct value starts a bin if its quantile index exceeds that of the previous value. A
    # frequent value uses the index of its middle row, which differs from those of both neighbors.
    last_counted = xp.minimum(start + max_run_length - 1, n_rows - 1)
    reaches_limit = xp.take_along_axis(start, last_counted, 1) == start
    is_frequent = reaches_limit & (start + max_run_length <= n_present)
    quantile_index = uniform_index + compute_tail_index(index)
    quantile_index = quantile_index - compute_tail_index(n_present - index + 1)
    representative = xp.where(is_frequent, start + max_run_length // 2, start)
    value_index = xp.take_along_axis(quantile_index, representative, 1)
    starts_bin = xp.pad(value_index[:, 1:] > value_index[:, :-1], [(0, 0), (1, 0)])
    return xp.cumsum(starts_bin, 1, dtype=np.int32)
