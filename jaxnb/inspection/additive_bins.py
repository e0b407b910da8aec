"""The bins of additive terms in the original units, as conditions and as display text.

A model stores a score for each bin of its grid. Stored bins with equal scores form one `Bin`: an
interval if they are neighbors in an ordered column, and otherwise a group of levels.
"""

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxnb.backend.double_float import from_double_float
from jaxnb.evaluate.row_values import format_value, to_python_value
from jaxnb.inspection.additive_terms import (
    Term,
    average_term_tables,
    count_interaction_bins,
    estimate_joint_counts,
)
from jaxnb.learners.additive.controls import ColumnRule
from jaxnb.learners.additive.grid import N_INTERACTION_BINS, Grid
from jaxnb.learners.additive.learner import Additive
from jaxnb.learners.additive.numeric_bins import MISSING_BIN
from jaxnb.learners.additive.tabulation import TermTable
from jaxnb.model.params import Params
from jaxnb.tables.schema import Categories, Schema

MAX_LISTED_LEVELS = 4
MIN_SIGNIFICANT_DIGITS = 5
EDGE_PRECISION = 2.0**-43  # The relative precision of a stored edge.
TableIndex = tuple[int, ...]  # An index into the table of a `MergedTerm`.


class Bin(NamedTuple):
    """A set of `levels`, in which None is a missing value, or else the interval (`low`, `high`]."""

    indices: tuple[int, ...]  # The stored bins, along one axis of the term's table.
    levels: tuple[Hashable, ...] = ()
    low: float = -math.inf
    high: float = math.inf
    tolerance: float = 0.0  # The maximum relative edge rounding that crosses no training value.
    excluded: tuple[Hashable, ...] = ()  # The special values that lie in the interval.


class MergedTerm(NamedTuple):
    """The bins of each column of a term, and a table that is indexed by positions in `bins`."""

    bins: list[list[Bin]]
    table: TermTable

    def get_bins(self, table_index: TableIndex) -> list[Bin]:
        return [bins[index] for bins, index in zip(self.bins, table_index, strict=True)]

    def list_table_indices(self) -> list[TableIndex]:
        """The indices into `table` that have rows or a nonzero score; none if all scores are 0."""
        scores, _, row_counts = self.table
        table_indices = product(*map(range, row_counts.shape)) if scores.any() else ()
        return [index for index in table_indices if row_counts[index] or scores[index].any()]


def merge_term_tables(params: Params) -> dict[Term, MergedTerm]:
    """All terms with their merged bins, in order of decreasing mean absolute score."""
    grid = cast(Grid, jax.device_get(params.model.ensembles[0].shared))
    tables, schema = average_term_tables(params), params.schema
    controls = cast(Additive, params.model.families[0].learner).controls
    rules = list(map(controls.get_rule, range(schema.n_columns)))
    column_bins = [list_column_bins(grid, schema, rule) for rule in rules]

    def merge_column(column: int) -> MergedTerm:
        bins, table = column_bins[column], tables[column,]
        separate = find_separate_bins(schema, rules[column], bins)
        bins = merge_equal_bins(bins, table.scores, separate, is_nominal(schema, column))
        return MergedTerm([bins], aggregate_table(table, bins, axis=0))

    def merge_pair(pair: Term) -> MergedTerm:
        table, bins_by_axis, marginals = tables[pair], [], []
        for axis, column in enumerate(pair):
            interaction_bins = grid.interaction_bins[grid.bins.first[column] :]
            bins = [
                b._replace(indices=(int(interaction_bins[b.indices]),)) for b in column_bins[column]
            ]
            scores, separate = table.scores.swapaxes(0, axis), {N_INTERACTION_BINS - 1}
            bins = merge_equal_bins(bins, scores, separate, is_nominal(schema, column))
            table = aggregate_table(table, bins, axis)
            counts = count_interaction_bins(grid, column, tables[column,].rows)
            bins_by_axis.append(bins)
            marginals.append(np.array([counts[list(bin_.indices)].sum() for bin_ in bins]))
        row_counts = estimate_joint_counts(table, marginals[0], marginals[1], controls.prunes_pairs)
        # Round the cumulative sum, so that the estimated counts preserve their total.
        cumulative_counts = np.floor(row_counts.cumsum() + 0.5)
        row_counts = np.diff(cumulative_counts, prepend=0).reshape(row_counts.shape)
        return MergedTerm(bins_by_axis, table._replace(rows=row_counts))

    merged = {term: merge_pair(term) if len(term) > 1 else merge_column(*term) for term in tables}
    return dict(sorted(merged.items(), key=lambda item: -sum_absolute_scores(item[1].table)))


def is_nominal(schema: Schema, column: int) -> bool:
    return column in schema.categories_by_column and not schema.categories_by_column[column].ordered


def find_separate_bins(schema: Schema, rule: ColumnRule, bins: list[Bin]) -> set[int]:
    """The indices that are never merged: bins from `bin_edges`, and special or missing values."""
    n_special = len(rule.special_values)
    special = (
        map(int, rule.special_values)
        if is_nominal(schema, rule.column)
        else range(MISSING_BIN - n_special, MISSING_BIN)
    )
    is_fixed = rule.edges is not None
    return {*special, *(bin_.indices[0] for bin_ in bins if is_fixed or None in bin_.levels)}


def sum_absolute_scores(table: TermTable) -> float:
    """The sum of a term's absolute scores over the training rows."""
    return float((table.rows[..., None] * np.abs(table.scores)).sum())


def merge_equal_bins(bins: list[Bin], scores: Any, separate: set[int], nominal: bool) -> list[Bin]:
    """Merge `bins`, which have one index each, if their entries in `scores` are equal."""
    groups: dict[Hashable, list[Bin]] = {}
    run, previous_scores = 0, None
    for bin_ in bins:
        (index,) = bin_.indices
        bin_scores = (scores[index] + 0.0).tobytes()  # Adding 0 normalizes a negative zero.
        run, previous_scores = run + (bin_scores != previous_scores), bin_scores
        group = (index,) if index in separate else bin_scores if nominal else run
        groups.setdefault(group, []).append(bin_)
    return list(map(join_bins, groups.values()))


def join_bins(bins: list[Bin]) -> Bin:
    return bins[0]._replace(
        indices=tuple(dict.fromkeys(index for bin_ in bins for index in bin_.indices)),
        levels=tuple(level for bin_ in bins for level in bin_.levels),
        high=bins[-1].high,
        excluded=tuple(value for bin_ in bins for value in bin_.excluded),
    )


def aggregate_table(table: TermTable, bins: list[Bin], axis: int) -> TermTable:
    """Reduce `axis` to one entry per bin, with the total row count and the mean standard error."""
    indices = np.array([index for bin_ in bins for index in bin_.indices], int)
    starts = np.cumsum([0] + [len(bin_.indices) for bin_ in bins])[:-1]  # `bins` may be empty.
    scores, error, row_counts = (np.take(array, indices, axis) for array in table)
    weight = row_counts[..., None] + 1e-9
    return TermTable(
        np.take(scores, starts, axis),
        np.add.reduceat(weight * error, starts, axis) / np.add.reduceat(weight, starts, axis),
        np.add.reduceat(row_counts, starts, axis),
    )


def list_column_bins(grid: Grid, schema: Schema, rule: ColumnRule) -> list[Bin]:
    """One `Bin` for each stored bin of the column of `rule`."""
    column, categories = rule.column, schema.categories_by_column.get(rule.column)
    if categories and not categories.ordered:
        codes = range(len(categories.values))
        return [Bin((code,), get_levels(categories, [code])) for code in codes]
    numeric_index = np.searchsorted(grid.bins.numeric, column)
    stored_edges = np.asarray(grid.bins.quantiles[:, numeric_index])
    inner_edges = from_double_float(stored_edges[np.isfinite(stored_edges[:, 0])])
    edges = [-math.inf, *(restore_edge(rule, edge) for edge in inner_edges), math.inf]
    tolerance = 0.0 if grid.edge_tolerance is None else float(grid.edge_tolerance[numeric_index])

    def decode_values(values: Sequence[float]) -> tuple[Hashable, ...]:
        if categories:
            return get_levels(categories, list(map(int, values)))
        return tuple(convert_number(schema, column, value) for value in values)

    bins = []
    for index, (low, high) in enumerate(pairwise(edges)):
        special = [value for value in rule.special_values if low < value <= high]
        if categories:
            codes = range(len(categories.non_missing_levels))
            levels = decode_values([c for c in codes if low < c <= high and c not in special])
            bins += [Bin((index,), levels)] if levels else []
        else:
            bins.append(Bin((index,), (), low, high, tolerance, decode_values(special)))
    for index, value in enumerate(rule.special_values):
        bins.append(Bin((MISSING_BIN - 1 - index,), decode_values([value])))
    return [*bins, Bin((MISSING_BIN,), (None,))]


def get_levels(categories: Categories, codes: Sequence[int]) -> tuple[Hashable, ...]:
    return tuple(value for code in codes for value in categories.get_original_values(code))


def restore_edge(rule: ColumnRule, edge: float) -> float:
    """Undo the rounding error of a stored `edge`: 0.150000000000009 becomes 0.15."""
    if rule.edges:
        return min(rule.edges, key=lambda user_edge: abs(user_edge - edge))
    rounded = float(f"{edge:.11g}")
    return rounded if abs(rounded - edge) <= EDGE_PRECISION * abs(edge) else float(edge)


def convert_number(schema: Schema, column: int, number: float, tolerance: float = 0.0) -> Any:
    """`number` as a float, or for a date `column` as a datetime; None if it is infinite."""
    if math.isinf(number):
        return None
    if column not in schema.dates:
        return number
    max_error = (tolerance or EDGE_PRECISION) * abs(number)
    milliseconds = round(1e3 * number)
    is_exact = abs(milliseconds / 1e3 - number) <= max_error
    microseconds = 1000 * milliseconds if is_exact else round(1e6 * number)
    return to_python_value(np.datetime64(microseconds, "us"))


def convert_bounds(schema: Schema, column: int, bin_: Bin) -> dict[str, Any]:
    """The edges of `bin_` as Python numbers or datetimes, with None for an infinite edge."""
    edges = {"above": bin_.low, "up_to": bin_.high}
    return {side: convert_number(schema, column, x, bin_.tolerance) for side, x in edges.items()}


def build_condition(schema: Schema, column: int, bin_: Bin) -> dict[str, Any]:
    if bin_.levels:
        return {"one_of": list(bin_.levels)}
    bounds = convert_bounds(schema, column, bin_)
    return bounds | {"except": list(bin_.excluded)} if bin_.excluded else bounds


def join_labels(labels: Sequence[str], max_listed: int = MAX_LISTED_LEVELS) -> str:
    n_more = len(labels) - max_listed
    return ", ".join(labels[:max_listed]) + (f" and {n_more:,} more" if n_more > 0 else "")


def format_bin(schema: Schema, column: int, bin_: Bin) -> str:
    if bin_.levels:
        # Distinct levels can have the same text.
        labels = list(dict.fromkeys(map(format_value, bin_.levels)))
        if column in schema.calendar_by_column and len(labels) > 2:
            codes = np.array(list(map(schema.categories_by_column[column].encode, bin_.levels)))
            if (np.diff(codes) == 1).all():
                return f"{labels[0]} to {labels[-1]}"
        return join_labels(labels)

    def format_edge(edge: Any) -> str:
        """Round `edge` to as few digits as possible without crossing a training value."""
        if not isinstance(edge, float):
            return format_value(edge)
        max_error = min(bin_.tolerance * abs(edge), 0.01)
        candidates = (float(f"{edge:.{digits}g}") for digits in range(MIN_SIGNIFICANT_DIGITS, 18))
        shortest = next(rounded for rounded in candidates if abs(rounded - edge) <= max_error)
        return str(shortest).removesuffix(".0")

    bounds = convert_bounds(schema, column, bin_).items()
    phrases = (
        f"{side.replace('_', ' ')} {format_edge(edge)}" for side, edge in bounds if edge is not None
    )
    return ", ".join(phrases) or "any number"
