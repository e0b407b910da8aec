"""Choose the calendar columns of a training table, of a fold and of each member."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from jaxnb.backend.arrays import Matrix, is_sparse
from jaxnb.core.bags import Bags, Seed
from jaxnb.core.config import Config, Family
from jaxnb.core.data import Rows
from jaxnb.runtime.sequential import draw_bags
from jaxnb.tables.calendar import LEVELS, CalendarColumn, covers_cycle, to_local_seconds
from jaxnb.tables.conversion import extract_column
from jaxnb.tables.schema import Categories, Schema
from jaxnb.tables.sources import Table
from jaxnb.tables.time_zones import TimeZone, get_dtype_time_zone, infer_time_zone, is_tabulated
from jaxnb.tables.values import Factorized, are_times


def add_calendar_columns(
    schema: Schema,
    cfg: Config,
    table: Table,
    factorized: dict[int, Factorized],
    matrix: Matrix,
    retained_rows: np.ndarray | None,
) -> Schema:
    """Extend `schema` by the calendar fields whose cycles `retained_rows` (None for all) cover."""
    if not (cfg.calendar and schema.dates):
        return schema
    rows = slice(None) if retained_rows is None else retained_rows
    columns, zones = [], {}
    for source in schema.dates:
        seconds, (distinct, codes) = extract_column(matrix, source)[rows], factorized[source]
        zone = get_dtype_time_zone(table.get_column(source))
        zones[source] = zone or infer_zone_from_values(Factorized(distinct, codes[rows]), seconds)
        local_seconds = to_local_seconds(seconds, zones[source])
        columns += [CalendarColumn(source, f) for f in LEVELS if covers_cycle(local_seconds, f)]
    candidate = extend_schema(schema, columns, zones)
    # Calendar terms would break the monotonicity of a constrained timestamp.
    constrained = {
        candidate.find_column(name)
        for family in cfg.families
        for name, _ in getattr(family.learner, "monotone", ())
    }
    columns = [
        column
        for index, column in candidate.calendar_by_column.items()
        if column.source not in constrained or index in constrained
    ]
    return extend_schema(schema, columns, zones)


def infer_zone_from_values(values: Factorized, seconds: np.ndarray) -> TimeZone:
    if are_times(values.distinct) or not (mask := is_tabulated(seconds)).any():
        return TimeZone()
    codes, first_rows = np.unique(values.codes[mask], return_index=True)
    return infer_time_zone(values.distinct[codes].tolist(), seconds[mask][first_rows])


def expand_column_masks(
    bags: Bags, seeds: Seed, family: Family, rows: Rows, schema: Schema
) -> Bags:
    """Give a member the calendar columns of the timestamps in its mask of the input columns."""
    if not schema.calendar:
        return bags
    settings = "none", False, family.columns, schema.n_input_columns
    _, _, masks = draw_bags(seeds, Bags(columns=bags.columns), rows, *settings)
    return bags._replace(columns=masks[:, schema.source_columns])


def mask_uncovered_cycles(matrix: Matrix, schema: Schema, train_rows: np.ndarray) -> Matrix:
    """Return `matrix` with NaN in the calendar columns that a fit on `train_rows` would omit."""
    uncovered = []
    for index, column in schema.calendar_by_column.items():
        seconds = extract_column(matrix, column.source)[train_rows]
        zone = schema.get_time_zone(column.source)
        if not covers_cycle(to_local_seconds(seconds, zone), column.field):
            uncovered.append(index)
    if not uncovered:
        return matrix
    masked = cast(Any, matrix).tolil() if is_sparse(matrix) else np.array(matrix)
    masked[:, uncovered] = np.nan
    return masked.tocsr() if is_sparse(masked) else masked


def extend_schema(
    schema: Schema, columns: list[CalendarColumn], zones: dict[int, TimeZone]
) -> Schema:
    categories = (
        Categories(index, LEVELS[column.field], ordered=True)
        for index, column in enumerate(columns, schema.n_columns)
    )
    return replace(
        schema,
        likelihoods=schema.likelihoods + ("nominal",) * len(columns),
        categories=(*schema.categories, *categories),
        calendar=tuple(columns),
        time_zones=tuple({column.source: zones[column.source] for column in columns}.items()),
    )
