"""The terms of an additive model in the original units, as scorecard records and as effects."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxnb.backend.progress import show_progress
from jaxnb.evaluate.row_values import format_value, to_python_value
from jaxnb.inspection.additive_bins import Bin, build_condition, format_bin, merge_term_tables
from jaxnb.inspection.additive_terms import Term, average_bias, find_interactions
from jaxnb.inspection.effects import TERM_SEPARATOR, Effect, EffectAxis, convert_to_column_type
from jaxnb.inspection.model_structure import read_additive_params
from jaxnb.learners.additive.tabulation import TermTable, expand_logits
from jaxnb.model.params import Params, ParamsLike
from jaxnb.tables.profile import find_range_columns
from jaxnb.tables.schema import Schema
from jaxnb.tables.values import format_values


@show_progress
def scorecard(params: ParamsLike) -> list[dict[str, Any]]:
    """Return an entire additive model as records whose points sum to its logits.

    A row receives the points of each record whose `cells` conditions it satisfies. It matches no
    record of a term if its level is unseen, or if its value is missing and no training value was.
    Bins of equal score are merged, and a term whose scores are all 0 has no record.
    With two classes, the first has 0 points, so the points of the second are log odds. A
    numeric target has the one label "target", whose points sum to its mean or to its log mean.

    Args:
        params: A model fitted with `additive()`.

    Returns:
        One dict for the bias, then one per bin of each term, with the terms in order of decreasing
        mean absolute score. `term` and `bin` are display text, `rows` is the training row count,
        and `points` maps each label to its score. `cells` is machine-readable: it maps each column
        to `{"above": low, "up_to": high}`, with None for no bound, or to `{"one_of": [levels]}`,
        with None for a missing value. An interval that contains special values lists them under
        `"except"`. The `rows` of an interaction are estimates where the true count is under 3.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [{"calls": n} for n in (0, 0, 0, 4, 4, None)], list("nnnyyy")
        >>> for record in scorecard(jaxnb.fit(jax.random.key(0), X, y, jaxnb.additive()))[1:]:
        ...     print(record["term"], record["bin"], record["rows"], record["points"]["y"] > 0)
        calls up to 2 3 False
        calls above 2 2 True
        calls missing 1 True
    """
    params = read_additive_params("scorecard", params)
    schema = params.schema
    labels = list(map(to_python_value, schema.output_names))
    total_rows = float(np.asarray(params.model.class_size).sum())
    records = [build_record(schema, labels, (), (), total_rows, average_bias(params))]
    for term, merged in merge_term_tables(params).items():
        scores, _, row_counts = map(np.asarray, merged.table)
        for index in merged.list_table_indices():
            bins = merged.get_bins(index)
            records.append(
                build_record(schema, labels, term, bins, row_counts[index], scores[index])
            )
    return records


def build_record(
    schema: Schema,
    labels: Sequence[Hashable],
    term: Term,
    bins: Sequence[Bin],
    row_count: float,
    scores: np.ndarray,
) -> dict[str, Any]:
    """Build the record of `bins`, which has one bin per column. The empty `term` is the bias."""
    names = list(map(schema.get_name, term))
    conditions = (build_condition(schema, *item) for item in zip(term, bins, strict=True))
    return {
        "term": format_term(schema, term),
        "bin": format_bins(schema, term, bins),
        "rows": round(row_count),
        "points": dict(zip(labels, expand_logits(scores, len(labels)).tolist(), strict=True)),
        "cells": dict(zip(names, conditions, strict=True)),
    }


def format_term(schema: Schema, term: Term) -> str:
    return TERM_SEPARATOR.join(format_value(schema.get_name(j)) for j in term) or "(bias)"


def format_bins(schema: Schema, term: Term, bins: Sequence[Bin]) -> str:
    descriptions = (format_bin(schema, *item) for item in zip(term, bins, strict=True))
    return TERM_SEPARATOR.join(descriptions) or "all rows"


def get_additive_effect(params: Params, columns: Term) -> Effect:
    """Return the term of one column, or the interaction of two `columns`, as an `Effect`."""
    schema, terms, term = params.schema, merge_term_tables(params), tuple(sorted(columns))
    if term not in terms:
        pairs = [tuple(map(schema.get_name, pair)) for pair in find_interactions(params.model)]
        requested = tuple(map(schema.get_name, columns))
        alternative = f", or one of {format_values(pairs)}" if pairs else ""
        raise ValueError(
            f"params has no interaction term for the pair {requested}. Pass X for its partial "
            f"dependence{alternative}."
        )
    (bins_by_axis, table), axes = terms[term], []
    if term != columns:
        bins_by_axis, table = bins_by_axis[::-1], TermTable._make(a.swapaxes(0, 1) for a in table)
    for axis, (column, bins) in enumerate(zip(columns, bins_by_axis, strict=True)):
        row_counts = table.rows.swapaxes(axis, 0)
        shown = [i for i, bin_ in enumerate(bins) if not bin_.levels or row_counts[i].any()]
        table = TermTable._make(np.take(array, shown, axis) for array in table)
        axes.append(build_effect_axis(params, column, [bins[index] for index in shown]))
    scores, error, row_counts = map(np.asarray, table)
    values, errors = (
        np.asarray(expand_logits(array, schema.n_outputs)) for array in (scores, error)
    )
    return Effect(tuple(axes), values, row_counts, schema.output_names, schema.logit_scale, errors)


def build_effect_axis(params: Params, column: int, bins: list[Bin]) -> EffectAxis:
    schema, name = params.schema, params.schema.get_name(column)
    if column in schema.categories_by_column:
        return EffectAxis(name, "levels", tuple(format_bin(schema, column, bin_) for bin_ in bins))
    edges = add_outer_edges(params, column, [bin_ for bin_ in bins if not bin_.levels])
    extra_bins = [bin_ for bin_ in bins if bin_.levels]
    special = tuple(format_bin(schema, column, b) for b in extra_bins if b.levels != (None,))
    edges = convert_to_column_type(schema, column, edges)
    return EffectAxis(name, "edges", edges, len(extra_bins) > len(special), special)


def add_outer_edges(params: Params, column: int, intervals: list[Bin]) -> np.ndarray:
    """The edges of `intervals`, closed by the training range if it is known, or by a margin."""
    inner_edges = [bin_.low for bin_ in intervals[1:]]
    low, high, range_columns = math.nan, math.nan, find_range_columns(params.schema).tolist()
    if params.profile is not None and column in range_columns:
        low, high = np.asarray(params.profile.bounds)[:, range_columns.index(column)].tolist()
    if not inner_edges:
        return np.array([low, high] if math.isfinite(high - low) else [0.0, 0.0])
    width = (
        float(np.diff(inner_edges).mean()) if len(inner_edges) > 1 else abs(inner_edges[0]) or 1.0
    )
    # A bound can equal an edge, or lie inside it after the profile's rounding to float32.
    margin = min(width, np.ptp(inner_edges) / 4) or width
    # It can also be a special value, which is drawn separately.
    low = math.nan if intervals[0].excluded else low
    high = math.nan if intervals[-1].excluded else high
    low = low if -math.inf < low < inner_edges[0] else inner_edges[0] - margin
    high = high if inner_edges[-1] < high < math.inf else inner_edges[-1] + margin
    return np.array([low, *inner_edges, high])
