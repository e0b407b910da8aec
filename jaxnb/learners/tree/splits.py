"""The search for a node's best split, over columns in random order."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float, Int, UInt32

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.rng import mix_bits
from jaxnb.backend.xla import (
    ONE,
    ZERO,
    Flag,
    Index,
    apply_if,
    read_at,
    run_loop,
    to_int32,
    while_loop,
    write_at,
)
from jaxnb.learners.tree.criteria import Objective, Scalar, SortedRows, find_best_split_point
from jaxnb.learners.tree.histogram import NodeHistogram, SortedNode, sort_node
from jaxnb.learners.tree.nodes import Features
from jaxnb.learners.tree.presorting import MISSING_RANK, PresortedIndices, Segment


class SplitCandidates(NamedTuple):
    """The columns that a member may use, and the parameters for sampling them at each node."""

    columns: Int[Array, " columns"]  # The first `n_usable` are in the member's subspace.
    n_usable: Index
    n_drawn: Index
    seed: UInt32[Array, ""]


class Split(NamedTuple):
    cost: Scalar  # Infinite until a split is found.
    column: Index
    last_left: Index  # The rows adjacent to the split point.
    first_right: Index
    missing_left: Index  # 1 if missing values of a numeric column go left, otherwise 0.


class Levels(NamedTuple):
    """The levels that occur in the node, if its best split is nominal."""

    n_levels: Index
    rows: Int[Array, " runs"]  # One row of each level, by ascending code.
    right_mask: Bool[Array, " ranks"]  # The last element is for missing values.


class SortedNodeRows(NamedTuple):
    """Scratch buffers for a node's rows, sorted by the class fraction of their level.

    A run is the rows of one level. The rows with a missing value also form a run.
    """

    run_starts: Int[Array, " runs"]
    run_fractions: Float[Array, " runs"]
    run_order: Int[Array, " runs"]
    merged: Int[Array, " runs"]
    rows: Int[Array, " rows"]
    keys: Int[Array, " rows"]

    @staticmethod
    def allocate_buffers(n_rows: int, n_levels: int, dtype: DTypeLike) -> "SortedNodeRows":
        n_runs = min(n_rows, n_levels + 1) + 1  # The extra element ends the last run.
        runs, rows = jnp.zeros(n_runs, jnp.int32), jnp.zeros(n_rows, jnp.int32)
        return SortedNodeRows(runs, jnp.zeros(n_runs, dtype), runs, runs, rows, rows)

    def to_sequence(self, size: Index) -> SortedRows:
        return SortedRows(size, lambda i: read_at(self.rows, i), lambda i: read_at(self.keys, i))


class SplitSearch(NamedTuple):
    """The best split so far, and the scratch buffers that all nodes reuse."""

    best: Split
    levels: Levels
    right_costs: Float[Array, " rows"]
    shuffled: Int[Array, " columns"]
    node_rows: SortedNodeRows

    @staticmethod
    def allocate_buffers(data: Features) -> "SplitSearch":
        (n_rows, n_columns), dtype = data.exact.shape[:2], data.dtype
        node_rows = SortedNodeRows.allocate_buffers(n_rows, data.depth, dtype)
        return SplitSearch(
            best=Split(jnp.zeros((), dtype), ZERO, ZERO, ZERO, ZERO),
            levels=Levels(ZERO, node_rows.run_starts, jnp.zeros(n_rows + 1, bool)),
            right_costs=jnp.zeros(n_rows, dtype),
            shuffled=jnp.zeros(n_columns, jnp.int32),
            node_rows=node_rows,
        )


def is_nominal_column(data: Features, column: Index) -> Flag:
    return read_at(data.is_nominal, column)


def make_split_predicate(
    data: Features, presorted: PresortedIndices, search: SplitSearch
) -> Callable[[Index], Flag]:
    """Return a predicate that maps a rank in the best split's column to whether it goes right."""
    split = search.best
    max_left_rank = presorted.get_rank(split.column, split.last_left)
    is_nominal = is_nominal_column(data, split.column)

    def is_right(rank: Index) -> Flag:
        right = rank > max_left_rank
        if not data.complete:
            right &= (rank != MISSING_RANK) | (split.missing_left == 0)
        if not data.depth:
            return right
        return jnp.where(is_nominal, read_at(search.levels.right_mask, rank), right)

    return is_right


def find_split(
    objective: Objective,
    data: Features,
    presorted: PresortedIndices,
    candidates: SplitCandidates,
    node: Segment,
    node_index: Index,
    should_search: Flag,
    buffers: tuple[SplitSearch, NodeHistogram | None],
) -> tuple[SplitSearch, NodeHistogram | None]:
    """Search `n_drawn` random columns of `node`, and more if none of them has a valid split."""
    search, histogram = buffers
    if histogram is not None:
        histogram = apply_if(
            should_search, lambda histogram: histogram.locate_classes(node), histogram
        )
    n_usable = candidates.n_usable * to_int32(should_search)
    seed = mix_bits(candidates.seed + node_index.astype(jnp.uint32))
    shuffled = shuffle_items(candidates.columns, n_usable, seed, search.shuffled)

    def is_unfinished(state: tuple) -> Flag:
        n_searched, cost = state[0], state[1].best.cost
        return (
            (n_searched < n_usable)
            & (cost > 0)
            & ((n_searched < candidates.n_drawn) | (cost == jnp.inf))
        )

    def search_column(state: tuple) -> tuple:
        n_searched, search, histogram = state
        column = read_at(shuffled, n_searched)
        sorted_node, histogram = sort_node(column, node, objective, presorted, histogram)
        is_splittable = sorted_node.segment.has_distinct_values(column)
        is_nominal = is_nominal_column(data, column)
        if data.has_numeric_columns:
            search = search_thresholds(
                sorted_node, column, is_splittable & ~is_nominal, data.complete, search
            )
        if data.depth:
            search_subsets = partial(search_level_subsets, objective, node, sorted_node, column)
            search = apply_if(is_splittable & is_nominal, search_subsets, search)
        return n_searched + 1, search, histogram

    no_split = search.best._replace(cost=jnp.full_like(search.best.cost, jnp.inf))
    search = search._replace(best=no_split, shuffled=shuffled)
    return while_loop(is_unfinished, search_column, (ZERO, search, histogram))[1:]


def shuffle_items(
    items: Int[Array, " columns"],
    count: Index,
    seed: UInt32[AnyArray, ""],
    shuffled: Int[Array, " columns"],
) -> Int[Array, " columns"]:
    """Write the first `count` items to `shuffled` in a random order (inside-out Fisher-Yates)."""

    def insert_item(i: Index, shuffled: Array) -> Array:
        index = lax.rem(to_int32(mix_bits(seed + i.astype(jnp.uint32)) >> 1), i + 1)
        return write_at(
            write_at(shuffled, i, value=read_at(shuffled, index)), index, value=read_at(items, i)
        )

    return run_loop(0, count, insert_item, shuffled)


def search_thresholds(
    sorted_node: SortedNode, column: Index, should_search: Flag, complete: bool, search: SplitSearch
) -> SplitSearch:
    """Search a numeric column, with any missing values first on the right and then on the left."""
    node = sorted_node.segment
    n_missing = ZERO if complete else node.count_missing_values(column)

    def search_missing_side(missing_left: Index, search: SplitSearch) -> SplitSearch:
        def rotate_index(i: Index) -> Index:
            if complete:
                return i
            shifted = i - missing_left * n_missing
            return jnp.where(shifted < 0, shifted + node.size, shifted)

        sequence = SortedRows(
            node.size,
            lambda i: node.get_row(column, rotate_index(i)),
            lambda i: node.get_rank(column, rotate_index(i)),
        )
        return search_sequence(sorted_node, sequence, column, missing_left, search)[0]

    n_sides = to_int32(should_search) * (1 + to_int32(n_missing > 0))
    return run_loop(0, n_sides, search_missing_side, search)


def search_level_subsets(
    objective: Objective, node: Segment, sorted_node: SortedNode, column: Index, search: SplitSearch
) -> SplitSearch:
    """Search a nominal column, with its levels sorted by the fraction of each class in turn.

    For two classes, one such order contains the optimal subset (Breiman et al., 1984). For more
    classes, the orders contain the optimal subset for each one-vs-rest problem.
    """
    segment = sorted_node.segment
    starts, n_runs = segment.find_runs(column, search.node_rows.run_starts)
    classes = node.class_column
    last_class = node.get_rank(classes, node.size - 1)

    def search_class_order(state: tuple[Index, SplitSearch]) -> tuple[Index, SplitSearch]:
        start, search = state
        label = read_at(objective.y, node.get_row(classes, start))
        node_rows = sort_runs_by_fraction(
            sorted_node.objective, segment, column, label, n_runs, search.node_rows
        )
        sequence = node_rows.to_sequence(segment.size)
        search, n_left = search_sequence(
            sorted_node, sequence, column, ZERO, search._replace(node_rows=node_rows)
        )

        def record_level(index: Index, levels: Levels) -> Levels:
            run = read_at(node_rows.run_order, index)
            first = read_at(node_rows.run_starts, run)
            right = index >= sequence.get_sort_key(n_left)
            rows = write_at(
                levels.rows, run, value=sorted_node.get_table_row(segment.get_row(column, first))
            )
            right_mask = write_at(levels.right_mask, segment.get_rank(column, first), value=right)
            return Levels(n_runs, rows, right_mask)

        search = search._replace(
            levels=run_loop(0, n_runs * to_int32(n_left > 0), record_level, search.levels)
        )
        stop = node.find_run_end(classes, start)
        has_two_classes = (start == 0) & (node.get_rank(classes, stop) == last_class)
        return jnp.where(has_two_classes | (n_runs == 2), node.size, stop), search

    search = search._replace(node_rows=search.node_rows._replace(run_starts=starts))
    return while_loop(lambda state: state[0] < node.size, search_class_order, (ZERO, search))[1]


def search_sequence(
    sorted_node: SortedNode,
    sequence: SortedRows,
    column: Index,
    missing_left: Index,
    search: SplitSearch,
) -> tuple[SplitSearch, Index]:
    """Update the best split if `sequence` has a better one. Also return its `n_left`, or 0."""
    (cost, n_left), right_costs = find_best_split_point(
        sorted_node.objective, sequence, search.best.cost, search.right_costs
    )

    def make_split(_: Split) -> Split:
        below, above = (
            sorted_node.get_table_row(sequence.get_row(i)) for i in (n_left - 1, n_left)
        )
        return Split(cost, column, below, above, missing_left)

    best = apply_if(n_left > 0, make_split, search.best)
    return search._replace(best=best, right_costs=right_costs), n_left


def sort_runs_by_fraction(
    objective: Objective,
    node: Segment,
    column: Index,
    label: Index,
    n_runs: Index,
    node_rows: SortedNodeRows,
) -> SortedNodeRows:
    """Sort the runs by their weight fraction of class `label`, and list their rows in order."""
    starts = node_rows.run_starts

    def compute_run_fraction(run: Index, state: tuple[Array, Array]) -> tuple[Array, Array]:
        def add_row(i: Index, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            row = node.get_row(column, i)
            weight = read_at(objective.weight, row)
            has_label = (read_at(objective.y, row) == label).astype(weight.dtype)
            return sums[0] + weight * has_label, sums[1] + weight

        fractions, order = state
        zero = jnp.zeros((), fractions.dtype)
        class_weight, total = run_loop(
            read_at(starts, run), read_at(starts, run + 1), add_row, (zero, zero)
        )
        return write_at(fractions, run, value=class_weight / total), write_at(order, run, value=run)

    def append_run(index: Index, state: tuple[Array, Array, Index]) -> tuple[Array, Array, Index]:
        def append_row(i: Index, state: tuple[Array, Array, Index]) -> tuple[Array, Array, Index]:
            rows, keys, count = state
            return (
                write_at(rows, count, value=node.get_row(column, i)),
                write_at(keys, count, value=index),
                count + 1,
            )

        run = read_at(order, index)
        return run_loop(read_at(starts, run), read_at(starts, run + 1), append_row, state)

    fractions, order = run_loop(
        0, n_runs, compute_run_fraction, (node_rows.run_fractions, node_rows.run_order)
    )
    order, merged = merge_sort_items(order, n_runs, fractions, node_rows.merged)
    rows, keys, _ = run_loop(0, n_runs, append_run, (node_rows.rows, node_rows.keys, ZERO))
    return SortedNodeRows(starts, fractions, order, merged, rows, keys)


def merge_sort_items(
    items: Int[Array, " runs"],
    count: Index,
    keys: Float[Array, " runs"],
    merged: Int[Array, " runs"],
) -> tuple[Int[Array, " runs"], Int[Array, " runs"]]:
    """Stably sort the first `count` items by `keys[item]`, with `merged` as a scratch buffer."""

    def merge_adjacent_runs(state: tuple[Array, Array, Index]) -> tuple[Array, Array, Index]:
        items, merged, width = state

        def take_lower_item(slot: Index, state: tuple[Array, Index]) -> tuple[Array, Index]:
            merged, left = state
            start = slot & -(2 * width)
            middle, stop = start + width, jnp.minimum(start + 2 * width, count)
            left = jnp.where(slot == start, start, left)
            right = middle + slot - left
            is_ordered = read_at(keys, read_at(items, left)) <= read_at(keys, read_at(items, right))
            from_left = (left < middle) & ((right >= stop) | is_ordered)
            item = read_at(items, jnp.where(from_left, left, right))
            return write_at(merged, slot, value=item), left + to_int32(from_left)

        merged, _ = run_loop(0, count, take_lower_item, (merged, ZERO))
        items = run_loop(
            0, count, lambda i, items: write_at(items, i, value=read_at(merged, i)), items
        )
        return items, merged, 2 * width

    return while_loop(lambda state: state[2] < count, merge_adjacent_runs, (items, merged, ONE))[:2]
