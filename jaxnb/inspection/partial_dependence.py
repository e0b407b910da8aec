"""Partial dependence: the mean posterior when one or two columns are set to grid values.

With a numeric target or an offset, the logits are averaged instead, without the offset.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxnb.backend.arrays import Matrix, is_sparse
from jaxnb.backend.namespace import use_backend
from jaxnb.inspection.effects import Effect, EffectAxis, convert_to_column_type
from jaxnb.inspection.masking import (
    MAX_BATCH_VALUES,
    count_values_per_row,
    is_mostly_zero,
    make_chunks,
    select_representative_rows,
)
from jaxnb.model.outputs import needs_logits
from jaxnb.model.params import Params
from jaxnb.runtime.backend_selection import select_scoring_backend
from jaxnb.runtime.scoring import score_outputs
from jaxnb.tables.schema import Schema
from jaxnb.training.arguments import read_query

MAX_AVERAGED_ROWS = 200
MAX_GRID_POINTS = {1: 40, 2: 15}  # Maps the column count to the point limit per axis.
# The fraction of values trimmed from each tail, so that outliers do not widen the grid.
TAIL_FRACTION = 0.01


class Grid(NamedTuple):
    axis: EffectAxis
    values: Float[np.ndarray, " entries"]  # The grid values, encoded as in the input matrix.
    nearest: Int[np.ndarray, " rows"]  # The entry of each row; -1 if its level is not in the grid.


def compute_partial_dependence(params: Params, columns: Sequence[int], X: Any) -> Effect:
    matrix = read_query(params, X)
    if matrix.shape[0] == 0:
        raise ValueError("X has no rows. Pass rows to average over, such as the training rows.")
    grids = [
        build_grid(params.schema, column, column_values, MAX_GRID_POINTS[len(columns)])
        for column, column_values in zip(columns, extract_columns(matrix, columns).T, strict=True)
    ]
    mean_scores = compute_mean_scores(
        params, matrix, columns, [grid.values for grid in grids], MAX_AVERAGED_ROWS
    )
    counts = np.zeros(mean_scores.shape[:-1], int)
    nearest = np.array([grid.nearest for grid in grids])
    np.add.at(counts, tuple(nearest[:, (nearest >= 0).all(0)]), 1)
    axes = tuple(grid.axis for grid in grids)
    schema = params.schema
    scale = schema.logit_scale if needs_logits(schema) else "probability"
    values = mean_scores + schema.origin
    return Effect(axes, values, counts, schema.output_names, scale)


def build_grid(schema: Schema, column: int, values: np.ndarray, max_points: int) -> Grid:
    """Build a grid of the most frequent levels, or over the trimmed range of `values`."""
    is_missing, name = np.isnan(values), schema.get_name(column)
    has_missing, present = bool(is_missing.any()), values[~is_missing]
    points, counts = np.unique(present, return_counts=True)
    if categories := schema.categories_by_column.get(column):
        # If missing values have a level, NaN denotes an unseen level.
        if categories.non_missing_levels != categories.values:
            has_missing, is_missing = False, np.zeros_like(is_missing)
        if column not in schema.calendar_by_column:
            points = points[np.sort(np.argsort(-counts, stable=True)[:max_points])]
        nearest = np.where(np.isin(values, points), np.searchsorted(points, values), -1)
        levels = tuple(categories.values[int(code)] for code in points)
        axis = EffectAxis(name, "levels", levels, has_missing)
    else:
        if len(points) > max_points:
            low, high = np.quantile(present, [TAIL_FRACTION, 1 - TAIL_FRACTION], method="nearest")
            low, high = (low, high) if low < high else points[[0, -1]]
            points = points[(low <= points) & (points <= high)]
        if len(points) > max_points:
            # Quantiles of the distinct values, so that the grid is dense where the rows lie.
            points = points[np.linspace(0, len(points) - 1, max_points).round().astype(int)]
        nearest = np.searchsorted((points[:-1] + points[1:]) / 2, values)
        axis = EffectAxis(
            name, "points", convert_to_column_type(schema, column, points), has_missing
        )
    entries = np.append(points, np.nan) if has_missing else points
    return Grid(axis, entries, np.where(is_missing, len(points), nearest))


def extract_columns(matrix: Matrix, columns: Sequence[int]) -> Float[np.ndarray, "rows columns"]:
    values = matrix[:, list(columns)]
    return np.asarray(values.toarray() if is_sparse(values) else values, float)


def compute_mean_scores(
    params: Params,
    matrix: Matrix,
    columns: Sequence[int],
    grids: Sequence[np.ndarray],
    max_rows: int,
) -> Float[np.ndarray, "*entries classes"]:
    """The mean posterior or logits of up to `max_rows` representative rows, at each grid point."""
    scores = score_outputs(params, matrix)
    has_other_columns = len(columns) < matrix.shape[1]
    rows = matrix[select_representative_rows(scores, max_rows if has_other_columns else 1)]
    points = np.stack(np.meshgrid(*grids, indexing="ij"), axis=-1).reshape(-1, len(columns))
    n_rows, means = rows.shape[0], []
    for chunk in make_chunks(
        len(points), MAX_BATCH_VALUES // (n_rows * count_values_per_row(rows))
    ):
        repeated = rows[np.tile(np.arange(n_rows), chunk.stop - chunk.start)]
        samples = replace_columns(repeated, columns, points[chunk].repeat(n_rows, axis=0))
        with use_backend(select_scoring_backend(params, n_rows * len(points), is_sparse(samples))):
            sample_scores = score_outputs(params, samples)
        means.append(sample_scores.reshape(-1, n_rows, sample_scores.shape[1]).mean(1, dtype=float))
    return np.concatenate(means).reshape(*map(len, grids), -1)


def replace_columns(rows: Any, columns: Sequence[int], values: np.ndarray) -> Matrix:
    """Return a copy of `rows` with `columns` set to `values`; in CSR format if mostly zero."""
    from scipy import sparse

    if not is_mostly_zero(rows):
        rows = np.array(rows, float)
        rows[:, list(columns)] = values
        return rows
    rows = sparse.csr_array(rows, dtype=float, copy=True)
    rows.data[np.isin(rows.indices, columns)] = 0
    indptr = len(columns) * np.arange(len(values) + 1)
    return rows + sparse.csr_array(
        (values.ravel(), np.tile(columns, len(values)), indptr), rows.shape
    )
