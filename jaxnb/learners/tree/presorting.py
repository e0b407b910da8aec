"""Presorted indices: the rows are sorted by each column once, for all members.

A node occupies the same segment of each column's index list, and splits partition the segments
stably, so no node sorts floating-point values. The class label is treated as an additional, last
column. With a `NodeHistogram`, only that column's list is maintained.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxnb.backend.arrays import AnyArray, get_namespace, is_traced
from jaxnb.backend.double_float import DoubleFloat, is_greater, sort_double_floats, to_double_float
from jaxnb.backend.rng import mix_bits
from jaxnb.backend.threads import run_jobs
from jaxnb.backend.xla import (
    ONE,
    ZERO,
    Flag,
    Index,
    find_first_index,
    make_index,
    read_at,
    run_loop,
    run_unrolled_loop,
    to_int32,
    while_loop,
    write_at,
)
from jaxnb.learners.tree.nodes import select_index_dtype

MISSING_RANK = np.int32(2**31 - 1)  # The rank of NaN, which sorts last.
VALUES_PER_SORT_JOB = 2**18  # Values per thread-pool job. A NumPy call cannot be interrupted.
TIE_SAMPLE_SIZE = 64


class ValueRanks(NamedTuple):
    """The rank of each value, for `NodeHistogram`. Row-major, so that small nodes stay cached."""

    ranks: Int[AnyArray, " values"]  # Stored in the smallest dtype, with -1 for `MISSING_RANK`.
    n_ranks: Int[AnyArray, " columns"]  # The rank count, excluding `MISSING_RANK`.


class PresortedIndices(NamedTuple):
    rows: Int[AnyArray, "lists rows"]  # Row indices, by ascending value.
    ranks: Int[AnyArray, "lists rows"]  # Each row's rank. Equal values have equal ranks.
    value_ranks: ValueRanks | None = None  # If set, `rows` and `ranks` have only the class list.
    # The row and column counts without padding, if any.
    unpadded_shape: tuple[Index, Index] | None = None

    @property
    def n_rows(self) -> Index:
        return self.unpadded_shape[0] if self.unpadded_shape else make_index(self.rows.shape[1])

    @property
    def n_lists(self) -> Index:
        if self.unpadded_shape and not self.value_ranks:
            return self.unpadded_shape[1] + 1
        return make_index(len(self.rows))

    def to_value_ranks(self) -> "PresortedIndices":
        """Convert to the form that `NodeHistogram` uses: value ranks, and only the class list."""
        ranks = get_namespace(self).where(self.ranks == MISSING_RANK, -1, self.ranks)[:-1]
        n_ranks = ranks.max(1, initial=0) + 1
        value_ranks = ValueRanks(
            ranks.astype(select_index_dtype(ranks.shape[1])).T.ravel(), n_ranks
        )
        return PresortedIndices(self.rows[-1:], self.ranks[-1:], value_ranks)

    def estimate_tie_fraction(self, row_mask: Bool[AnyArray, " rows"]) -> float:
        """Estimate the fraction of values that are frequent in their column, from a regular sample.

        Only rows in `row_mask` are used, because padding rows are copies and would all be ties.
        """
        rows = np.asarray(self.rows[:-1])
        rows = rows[np.asarray(row_mask)[rows]].reshape(len(rows), -1)
        sampled = rows[:, :: max(rows.shape[1] // TIE_SAMPLE_SIZE, 1)]
        increases = np.diff(np.take_along_axis(self.ranks[:-1], sampled, 1))
        return float((increases == 0).sum() / max(increases.size, 1))

    def get_rank(self, column: Index, row: Index) -> Index:
        if self.value_ranks is None:
            return read_at(self.ranks, column, row)
        n_columns = self.unpadded_shape[1] if self.unpadded_shape else len(self.value_ranks.n_ranks)
        return to_int32(read_at(self.value_ranks.ranks, row * n_columns + column)) & MISSING_RANK


class Segment(NamedTuple):
    """The rows of one node: the range from `start` to `stop` of every index list."""

    presorted: PresortedIndices
    start: Index
    stop: Index

    @property
    def size(self) -> Index:
        return self.stop - self.start

    @property
    def class_column(self) -> Index:
        return self.presorted.n_lists - ONE

    def get_row(self, column: Index, i: Index) -> Index:
        """Return the index of the row with the node's i-th lowest value in `column`."""
        return read_at(self.presorted.rows, column, self.start + i)

    def get_rank(self, column: Index, i: Index) -> Index:
        return read_at(self.presorted.ranks, column, self.get_row(column, i))

    def has_distinct_values(self, column: Index) -> Flag:
        return self.get_rank(column, ZERO) != self.get_rank(column, self.size - 1)

    def find_run_end(self, column: Index, i: Index) -> Index:
        """Return the end of the run of values that equal the node's i-th lowest value."""
        rank = self.get_rank(column, i)
        return find_first_index(i, self.size, lambda j: self.get_rank(column, j) != rank)

    def find_runs(self, column: Index, starts: Int[Array, " runs"]) -> tuple[Array, Index]:
        """Write the start of each run of equal values to `starts`, and count the runs."""

        def close_run(state: tuple[Array, Index, Index]) -> tuple[Array, Index, Index]:
            starts, count, start = state
            stop = self.find_run_end(column, start)
            return write_at(starts, count + 1, value=stop), count + 1, stop

        return while_loop(lambda state: state[2] < self.size, close_run, (starts, ZERO, ZERO))[:2]

    def count_missing_values(self, column: Index) -> Index:
        last = self.size - 1
        return find_first_index(
            ZERO, self.size, lambda i: self.get_rank(column, last - i) != MISSING_RANK
        )


def sort_columns(
    values: DoubleFloat, y: AnyArray, weight: AnyArray, n_classes: int
) -> PresortedIndices:
    """Sort and rank each column, in NumPy unless traced: XLA's CPU sort is several times slower."""
    xp = get_namespace(values, y, weight)
    values, y, weight = map(xp.asarray, (values, y, weight))
    n_chunks = 1 if xp is jnp else min(1 + values.size // VALUES_PER_SORT_JOB, values.shape[1])
    chunks = run_jobs(sort_lists, xp.array_split(values.swapaxes(0, 1), n_chunks), parallel=True)
    ranks = xp.concatenate([chunk.ranks for chunk in chunks])
    class_ranks = rank_classes(ranks, y, weight > 0, n_classes)
    classes = sort_lists(to_double_float(class_ranks)[y][None])
    return jax.tree.map(lambda *lists: xp.concatenate(lists), *chunks, classes)


def sort_lists(lists: DoubleFloat) -> PresortedIndices:
    xp = get_namespace(lists)
    rows, sorted_values = sort_double_floats(lists.copy())  # The copy makes each list contiguous.
    increases = is_greater(sorted_values, xp.roll(sorted_values, 1, axis=1))
    rank = xp.where(
        xp.isnan(sorted_values[..., 0]), MISSING_RANK, xp.cumsum(increases, axis=1, dtype=np.int32)
    )
    return PresortedIndices(rows, scatter_by_row(rows, rank))


def scatter_by_row(rows: AnyArray, values: AnyArray) -> AnyArray:
    """Invert the permutations `rows`: result[l, rows[l, i]] = values[l, i]."""
    if is_traced(rows, values):
        return jnp.put_along_axis(values, rows, values, axis=1, inplace=False)
    result = np.empty(values.shape, np.int32)
    np.put_along_axis(result, np.asarray(rows), values, axis=1)
    return result


def rank_classes(ranks: AnyArray, y: AnyArray, has_weight: AnyArray, n_classes: int) -> AnyArray:
    """Rank the classes by a checksum of their rows' `ranks` [columns, rows].

    Ties between nominal splits are resolved in favor of the first class that is tried. This order
    makes the result independent of the label names, and of the columns' units and level codes.
    """
    xp = get_namespace(ranks, y, has_weight)
    salt = mix_bits(xp.arange(1, len(ranks) + 1, dtype=np.uint32))[:, None]
    row_checksum = mix_bits(mix_bits(ranks.astype(np.uint32) + salt).sum(axis=0, dtype=np.uint32))
    by_class = xp.argsort(y)
    cumulative = xp.pad(
        xp.cumsum(xp.where(has_weight, row_checksum, 0)[by_class], dtype=np.uint32), (1, 0)
    )
    boundaries = xp.searchsorted(y[by_class], xp.arange(n_classes + 1, dtype=y.dtype))
    return xp.argsort(xp.argsort(xp.diff(cumulative[boundaries]), stable=True))


def build_root_segment(presorted: PresortedIndices, row_mask: Bool[Array, " rows"]) -> Segment:
    """Build the root segment by moving the rows in `row_mask` to the front of each list."""

    def filter_list(column: Index, state: tuple[Array, Index]) -> tuple[Array, Index]:
        def append_selected_row(i: Index, state: tuple[Array, Index]) -> tuple[Array, Index]:
            rows, count = state
            row = read_at(presorted.rows, column, i)
            rows = write_at(rows, column, count, value=row)
            return rows, count + to_int32(read_at(row_mask, row))

        return run_loop(0, presorted.n_rows, append_selected_row, (state[0], ZERO))

    rows, count = run_loop(
        0, presorted.n_lists, filter_list, (jnp.zeros_like(presorted.rows), ZERO)
    )
    return Segment(presorted._replace(rows=rows), ZERO, count)


def partition_segment(
    node: Segment,
    right_mask: Bool[Array, " rows"],
    n_left: Index,
    scratch: Int[Array, " rows"],
) -> tuple[Int[Array, "lists rows"], Int[Array, " rows"]]:
    """Stably partition the node's segment of every list, with the left child's rows first."""

    def partition_list(column: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, scratch = state
        current = node._replace(presorted=node.presorted._replace(rows=rows))

        def scatter_row(i: Index, state: tuple[Array, Index]) -> tuple[Array, Index]:
            scratch, n_right = state
            row = current.get_row(column, i)
            right = to_int32(read_at(right_mask, row))
            # Branchless, because a branch would be mispredicted half of the time.
            left_slot, right_slot = i - n_right, n_left + n_right
            slot = left_slot + (-right & (right_slot - left_slot))
            return write_at(scratch, slot, value=row), n_right + right

        def copy_row_back(i: Index, rows: Array) -> Array:
            return write_at(rows, column, node.start + i, value=read_at(scratch, i))

        # A column that is constant in this node is constant in its children, so it is skipped.
        size = node.size * to_int32(current.has_distinct_values(column))
        _, (scratch, _) = run_unrolled_loop(size, scatter_row, (scratch, ZERO))
        return run_unrolled_loop(size, copy_row_back, rows)[1], scratch

    return run_loop(
        0, node.presorted.n_lists, partition_list, (jnp.asarray(node.presorted.rows), scratch)
    )
