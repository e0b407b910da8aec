"""Node histograms: a node's rows sorted by one column, computed on demand.

Rows with equal value and class are first merged into one entry, because no split can separate them.
For columns with few distinct values or many zeros, few entries remain to sort and search.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxnb.backend.xla import (
    ONE,
    ZERO,
    Index,
    apply_if,
    prevent_fusion,
    prevent_parallelism,
    read_at,
    run_loop,
    run_unrolled_loop,
    to_int32,
    write_at,
)
from jaxnb.learners.tree.criteria import Objective
from jaxnb.learners.tree.presorting import MISSING_RANK, PresortedIndices, Segment

T = TypeVar("T")

# XLA would split a longer reduction, and no longer emit a single kernel.
MAX_COMPARISON_SORT_SIZE = 32
LARGE_TABLE_ROWS = 2**15  # With more rows, a table's arrays exceed the CPU cache.
# In a table of over `LARGE_TABLE_ROWS` rows, only values of lower rank than this are merged.
MAX_MERGED_RANK = 4096
MAX_DIGIT_BITS = 11  # The digit width at which the radix sort's counts fit in the L1 cache.


class Entries(NamedTuple):
    """One entry for each distinct (value, class) pair of a column within a node."""

    rows: Int[Array, " entries"]  # One representative row per entry.
    ranks: Int[Array, " entries"]
    labels: Int[Array, " entries"]
    weights: Float[Array, " entries"]


class NodeHistogram(NamedTuple):
    """The scratch buffers for merging and sorting a node's rows."""

    class_starts: Int[Array, " classes"]  # Offsets into the node's segment.
    n_classes: Index
    # Weight sums, which are 0 between uses. The last slot is for missing values.
    sums: Float[Array, " slots"]
    entries: Entries
    # A double buffer of entry indices, for the radix sort.
    order: Int[Array, " twice_entries"]
    counts: Int[Array, " digits"]

    @staticmethod
    def allocate_buffers(objective: Objective) -> "NodeHistogram":
        capacity = max(len(objective.y) + 1, MAX_COMPARISON_SORT_SIZE)
        dtype = objective.weight.dtype
        indices, weights = jnp.zeros(capacity, jnp.int32), jnp.zeros(capacity, dtype)
        return NodeHistogram(
            class_starts=jnp.zeros(objective.n_classes + 1, jnp.int32),
            n_classes=ZERO,
            sums=jnp.zeros(capacity + MAX_MERGED_RANK, dtype),
            entries=Entries(indices, indices, indices, weights),
            order=jnp.zeros(2 * capacity, jnp.int32),
            counts=jnp.zeros(2**MAX_DIGIT_BITS, jnp.int32),
        )

    def locate_classes(self, node: Segment) -> "NodeHistogram":
        """Find where each class starts in `node`."""
        starts, count = node.find_runs(node.class_column, self.class_starts)
        return self._replace(class_starts=starts, n_classes=count)


class SortedNode(NamedTuple):
    """The input of one column's split search: a node's sorted rows, or its merged entries."""

    objective: Objective
    segment: Segment
    get_table_row: Callable[[Index], Index]  # Maps a row or an entry to a row of the table.


def sort_node(
    column: Index,
    node: Segment,
    objective: Objective,
    presorted: PresortedIndices,
    histogram: NodeHistogram | None,
) -> tuple[SortedNode, NodeHistogram | None]:
    """Sort `node` by `column`. Without a `histogram`, all columns are already sorted."""
    if histogram is None or presorted.value_ranks is None:
        return SortedNode(objective, node, lambda row: row), None
    histogram, count = merge_rows(column, node, objective, presorted, histogram)
    entries, is_small = histogram.entries, count <= MAX_COMPARISON_SORT_SIZE
    n_ranks = read_at(presorted.value_ranks.n_ranks, column)
    store_entry = make_comparison_sort_step(entries.ranks, count)
    order = run_loop(0, count * to_int32(is_small), store_entry, histogram.order)
    start, order, counts = apply_if(
        ~is_small,
        lambda buffers: sort_by_radix(entries.ranks, count, n_ranks, *buffers[1:]),
        (ZERO, order, histogram.counts),
    )
    # This single list serves any column index, because an index out of range reads the last.
    segment = Segment(PresortedIndices(order[None], entries.ranks[None]), start, start + count)
    merged = replace(objective, y=entries.labels, weight=entries.weights)
    sorted_node = SortedNode(merged, segment, lambda entry: read_at(entries.rows, entry))
    return sorted_node, histogram._replace(order=order, counts=counts)


def merge_rows(
    column: Index,
    node: Segment,
    objective: Objective,
    presorted: PresortedIndices,
    histogram: NodeHistogram,
) -> tuple[NodeHistogram, Index]:
    """Merge the node's rows into entries, class by class. Also return the number of entries."""

    def get_slot(rank: Index, entry: Index) -> Index:
        """Give high ranks of a large table separate slots: merging them would miss the cache."""
        if len(objective.y) <= LARGE_TABLE_ROWS:
            return rank
        is_merged = (rank < MAX_MERGED_RANK) | (rank == MISSING_RANK)
        return jnp.where(is_merged, rank, MAX_MERGED_RANK + entry)

    def merge_class(class_index: Index, state: tuple) -> tuple:
        sums, entries, order, first = state
        start = read_at(histogram.class_starts, class_index)
        stop = read_at(histogram.class_starts, class_index + 1)
        label = read_at(objective.y, node.get_row(node.class_column, start))
        offset = node.start + start  # Loop-invariant, so computed outside `add_row`.

        def add_row(i: Index, state: tuple) -> tuple:
            sums, rows, ranks, count = state
            row = read_at(node.presorted.rows, node.class_column, offset + i)
            rank = presorted.get_rank(column, row)
            slot = get_slot(rank, count)
            previous_sum = prevent_fusion(read_at)(sums, slot)
            sums = write_at(sums, slot, value=previous_sum + read_at(objective.weight, row))
            # Branchless: the entry is always written, and `count` advances only if it is new.
            rows, ranks = write_at(rows, count, value=row), write_at(ranks, count, value=rank)
            return sums, rows, ranks, count + to_int32(previous_sum == 0)

        def collect_entry(entry: Index, state: tuple) -> tuple:
            sums, labels, weights, order = state
            slot = get_slot(read_at(ranks, entry), entry)
            weight = prevent_fusion(read_at)(sums, slot)
            return (
                # The data dependency on `weight` makes XLA schedule the read before the write.
                write_at(sums, slot, value=weight - weight),
                write_at(labels, entry, value=label),
                write_at(weights, entry, value=weight),
                write_at(order, entry, value=entry),
            )

        sums, rows, ranks, count = run_unrolled_loop(
            stop - start, add_row, (sums, *entries[:2], first)
        )[1]
        sums, labels, weights, order = run_loop(
            first, count, collect_entry, (sums, *entries[2:], order)
        )
        return sums, Entries(rows, ranks, labels, weights), order, count

    state = histogram.sums, histogram.entries, histogram.order, ZERO
    sums, entries, order, count = run_loop(0, histogram.n_classes, merge_class, state)
    return histogram._replace(sums=sums, entries=entries, order=order), count


def make_comparison_sort_step(ranks: Int[Array, " entries"], count: Index) -> Callable[..., Array]:
    """Return a loop step that stores an entry at its sorted index, from one vector comparison."""

    @prevent_parallelism
    def store_entry(entry: Index, order: Array) -> Array:
        others, rank = np.arange(MAX_COMPARISON_SORT_SIZE, dtype=np.int32), read_at(ranks, entry)
        is_below = ranks[:MAX_COMPARISON_SORT_SIZE] - to_int32(others < entry) < rank
        return write_at(order, (is_below & (others < count)).sum(dtype=jnp.int32), value=entry)

    return store_entry


def sort_by_radix(
    ranks: Int[Array, " entries"],
    count: Index,
    n_ranks: Index,
    order: Int[Array, " twice_entries"],
    counts: Int[Array, " digits"],
) -> tuple[Index, Array, Array]:
    """Stably sort the first `count` entries of `order` by rank, with an LSD radix sort.

    Returns the offset of the sorted entries in `order`, then `order` and `counts`.
    """
    # `MISSING_RANK` has all bits set, so it sorts last for any number of bits.
    n_bits = 32 - lax.clz(n_ranks)
    max_width = jnp.minimum(32 - lax.clz(count), MAX_DIGIT_BITS)
    n_passes = lax.div(n_bits + max_width - 1, max_width)
    width = lax.div(n_bits + n_passes - 1, n_passes)
    n_digits = ONE << width

    def loop_over_entries(step: Callable[[Index, T], T], state: T) -> T:
        """Unroll only for large tables, where overlapping memory loads amortizes compile time."""
        if len(ranks) > LARGE_TABLE_ROWS:
            return run_unrolled_loop(count, step, state)[1]
        return run_loop(0, count, step, state)

    def sort_by_digit(iteration: Index, state: tuple) -> tuple:
        source, order, counts = state
        target = len(ranks) - source

        def get_digit(entry: Index) -> Index:
            return (read_at(ranks, entry) >> (iteration * width)) & (n_digits - 1)

        def count_entry(entry: Index, counts: Array) -> Array:
            return write_at(counts, get_digit(entry), value=read_at(counts, get_digit(entry)) + 1)

        def accumulate_count(i: Index, state: tuple[Array, Index]) -> tuple[Array, Index]:
            counts, total = state
            total += prevent_fusion(read_at)(counts, i)
            return write_at(counts, i, value=total), total

        def scatter_entry(i: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
            order, ends = state
            entry = prevent_fusion(read_at)(order, source + count - 1 - i)
            slot = prevent_fusion(read_at)(ends, get_digit(entry)) - 1
            return write_at(order, slot, value=entry), write_at(ends, get_digit(entry), value=slot)

        counts = run_loop(0, n_digits, lambda i, counts: write_at(counts, i, value=0), counts)
        counts = loop_over_entries(count_entry, counts)
        ends, _ = run_loop(0, n_digits, accumulate_count, (counts, target))
        return target, *loop_over_entries(scatter_entry, (order, ends))

    return run_loop(0, n_passes, sort_by_digit, (ZERO, order, counts))
