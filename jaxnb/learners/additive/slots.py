"""One index space for the scores of all terms that `compaction` may keep.

Each candidate column has BINS_PER_COLUMN slots, in the layout of a numeric column's bins: values,
special values, and last the missing value. A nominal column's missing level counts as special, and
its last slot holds the unseen levels. Each interaction follows, with one slot per joint bin.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, segment_sum
from jaxnb.backend.indexing import at, gather_rows
from jaxnb.backend.namespace import lax, xp
from jaxnb.backend.one_hot import OneHotMatrix
from jaxnb.learners.additive.controls import Controls
from jaxnb.learners.additive.grid import N_INTERACTION_BINS, Grid
from jaxnb.learners.additive.numeric_bins import BINS_PER_COLUMN, MISSING_BIN
from jaxnb.learners.additive.tabulation import AdditiveMember, TermTable


class Slots(NamedTuple):
    columns: Int[Array, " candidates"]  # The monotone columns come first.
    pairs: Int[AnyArray, "pairs 2"]
    has_edges: Bool[Array, " candidates"]  # Whether `bin_edges` names the column.
    is_value: Bool[Array, "candidates column_slots"]  # False for special and missing values.
    # Each bin's slot. It is at least `n_column_slots` if the column is not a candidate.
    bin_slot: Int[Array, " bins"]
    matrix: OneHotMatrix  # Each row's slot in each term.

    @property
    def n_column_slots(self) -> int:
        return len(self.columns) * BINS_PER_COLUMN

    def slice_columns(self, per_slot: Array) -> Float[Array, "candidates column_slots values"]:
        return per_slot[: self.n_column_slots].reshape(len(self.columns), BINS_PER_COLUMN, -1)

    def slice_pairs(self, per_slot: Array) -> Float[Array, "pairs bins bins values"]:
        shape = len(self.pairs), N_INTERACTION_BINS, N_INTERACTION_BINS, -1
        return per_slot[self.n_column_slots :].reshape(shape)


def build_slots(
    grid: Grid,
    controls: Controls,
    member: AdditiveMember,
    bin_hessian: Float[Array, "bins logits"],
    bins: Int[Array, "columns rows"],
    signs: np.ndarray,
) -> Slots:
    rules = list(map(controls.get_rule, range(len(bins))))
    has_edges = np.array([rule.edges is not None for rule in rules])
    n_value_slots = np.array([MISSING_BIN - len(rule.special_values) for rule in rules], np.int32)
    bin_gain = bin_hessian * member.columns.scores**2
    importance = segment_sum(bin_gain, grid.bin_columns, len(bins))
    columns = select_columns(controls, importance.sum(1), signs, has_edges)
    offsets = assign_slot_offsets(grid, member.columns, importance, n_value_slots, signs)
    offsets = move_special_levels(grid, controls, offsets)

    sizes = np.repeat([BINS_PER_COLUMN, N_INTERACTION_BINS**2], [len(columns), len(member.pairs)])
    starts = (np.cumsum(sizes) - sizes).astype(np.int32)
    first, second = (
        gather_rows(grid.interaction_bins, gather_rows(bins, side)) for side in member.pairs.T
    )
    column_offsets = gather_rows(offsets, gather_rows(bins, columns))
    row_slots = xp.concatenate([column_offsets, first * N_INTERACTION_BINS + second])
    unselected = xp.full(len(bins), len(columns) * BINS_PER_COLUMN, xp.int32)
    column_starts = at(unselected)[columns].set(starts[: len(columns)])
    return Slots(
        columns,
        member.pairs,
        xp.asarray(has_edges)[columns],
        xp.arange(BINS_PER_COLUMN, dtype=xp.int32)[None] < xp.asarray(n_value_slots)[columns, None],
        column_starts[grid.bin_columns] + offsets,
        OneHotMatrix(row_slots + starts[:, None], int(sizes.sum())),
    )


def select_columns(
    controls: Controls,
    importance: Float[Array, " columns"],
    signs: np.ndarray,
    has_edges: np.ndarray,
) -> Int[Array, " candidates"]:
    """The monotone columns, those with edges, and then the most important of the others."""
    masks = signs != 0, has_edges & (signs == 0), ~has_edges & (signs == 0)
    *required, others = (xp.asarray(np.flatnonzero(mask), xp.int32) for mask in masks)
    if controls.max_total_bins and len(others) > controls.max_total_bins:
        others = others[lax.top_k(importance[others], controls.max_total_bins)[1]]
    return xp.concatenate([*required, others])


def assign_slot_offsets(
    grid: Grid,
    table: TermTable,
    importance: Float[Array, "columns logits"],
    n_value_slots: np.ndarray,
    signs: np.ndarray,
) -> Int[Array, " bins"]:
    """Each bin's slot within its column. A bin without rows gets the last one.

    Levels are sorted by their score in the column's most important logit. If there are more levels
    than slots, consecutive ones share a slot.
    """
    column, has_rows = grid.bin_columns, table.rows > 0
    logit = importance.argmax(1)[column]
    scores = xp.take_along_axis(table.scores, logit[:, None], 1)[:, 0]
    order = xp.lexsort((xp.where(has_rows, scores, xp.inf), column))
    column_start = xp.searchsorted(column[order], column).astype(order.dtype)
    rank = (xp.argsort(order) - column_start).astype(xp.int32)
    n_levels = segment_sum(has_rows.astype(xp.int32), column, len(signs))[column]
    n_slots = xp.asarray(n_value_slots)[column]
    offsets = xp.where(
        (grid.is_nominal & (signs == 0))[column],
        rank * n_slots // xp.maximum(n_levels, n_slots),
        xp.arange(grid.bin_count, dtype=xp.int32) - xp.asarray(grid.bins.first)[column],
    )
    return xp.where(has_rows, offsets, MISSING_BIN)


def move_special_levels(
    grid: Grid, controls: Controls, offsets: Int[Array, " bins"]
) -> Int[Array, " bins"]:
    """Move a nominal column's special levels to the slots of a numeric column's special values."""
    special = [
        (rule.column, code, MISSING_BIN - 1 - index)
        for rule in controls.rules
        for index, code in enumerate(rule.special_values)
    ]
    column, code, offset = np.reshape(special, (-1, 3)).T
    column, offset = column.astype(np.int32), offset.astype(np.int32)
    # A numeric column's special values are not codes. They get an index that is out of range.
    bins = xp.asarray(grid.bins.first)[column] + code.clip(0, len(offsets)).astype(np.int32)
    bins = xp.where(grid.is_nominal[column], bins, len(offsets))
    return at(offsets)[bins].set(offset, mode="drop")
