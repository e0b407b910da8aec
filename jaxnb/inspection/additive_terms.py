"""The terms of an additive model, averaged over its members."""

import jax
import numpy as np

from jaxnb.backend.arrays import AnyArray, divide_safely
from jaxnb.core.ensemble import Model
from jaxnb.learners.additive.grid import N_INTERACTION_BINS, Grid
from jaxnb.learners.additive.numeric_bins import BINS_PER_COLUMN
from jaxnb.learners.additive.tabulation import TermTable
from jaxnb.model.params import Params

Term = tuple[int, ...]  # One or two column indices.
PROPORTIONAL_FITTING_ITERATIONS = 50


def find_interactions(model: Model) -> dict[Term, list[tuple[int, int]]]:
    """Map each interaction to the (member index, slot index) pairs that store it."""
    slots_by_term: dict[Term, list[tuple[int, int]]] = {}
    pairs = np.asarray(model.ensembles[0].members.pairs)
    for member, slot in np.argwhere(pairs.any(2)).tolist():
        slots_by_term.setdefault(tuple(pairs[member, slot].tolist()), []).append((member, slot))
    return slots_by_term


def average_bias(params: Params) -> np.ndarray:
    """The bias of each logit, averaged over the members, plus the target's origin."""
    member_bias = np.asarray(params.model.ensembles[0].members.bias)
    return member_bias.mean(0, dtype=float) + params.schema.origin


def average_term_tables(params: Params) -> dict[Term, TermTable]:
    """The table of each term, averaged over the members. A column's bins are indexed from 0.

    The row counts of an interaction are the stored ones, in which small counts are 0.
    """
    (fitted,), tables = jax.device_get(params.model.ensembles), dict[Term, TermTable]()
    mean = TermTable._make(array.mean(0, dtype=float) for array in fitted.members.columns)
    for column, offset in enumerate(fitted.shared.bins.first.tolist()):
        categories = params.schema.categories_by_column.get(column)
        n_bins = (
            BINS_PER_COLUMN if categories is None or categories.ordered else len(categories.values)
        )
        tables[column,] = TermTable._make(array[offset : offset + n_bins] for array in mean)
    for pair, slots in find_interactions(params.model).items():
        scores, error, row_counts = (
            array[*zip(*slots, strict=True)] for array in fitted.members.interactions
        )
        scores = scores.sum(0) / params.model.n_members
        tables[pair] = TermTable(scores, error.mean(0), row_counts.mean(0, dtype=float))
    return tables


def count_interaction_bins(grid: Grid, column: int, row_counts: AnyArray) -> np.ndarray:
    """Aggregate the per-bin `row_counts` of `column` by interaction bin."""
    return np.bincount(
        grid.interaction_bins[grid.bins.first[column] :][: len(row_counts)],
        row_counts,
        N_INTERACTION_BINS,
    )


def estimate_joint_counts(
    table: TermTable, first_marginal: np.ndarray, second_marginal: np.ndarray, is_pruned: bool
) -> np.ndarray:
    """Estimate the small counts, which are stored as 0, by iterative proportional fitting.

    A joint bin without a score gets no estimate, and so has no record in the scorecard. If the
    table `is_pruned`, each other joint bin has at least one row (`mask_scored_joint_bins`).
    """
    is_unknown = (table.rows == 0) & np.any(table.scores, axis=2)
    stored = np.asarray(table.rows + (is_unknown & is_pruned))
    first_marginal = (first_marginal - stored.sum(1)).clip(0)
    second_marginal = (second_marginal - stored.sum(0)).clip(0)
    estimate = np.asarray(is_unknown, float)
    for _ in range(PROPORTIONAL_FITTING_ITERATIONS):
        estimate *= divide_safely(second_marginal, estimate.sum(0))[None]
        estimate *= divide_safely(first_marginal, estimate.sum(1))[:, None]
    return stored + estimate
