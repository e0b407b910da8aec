"""The original input values of explained rows, and their formatting."""

import datetime as dt
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxnb.backend.arrays import Matrix, is_traced
from jaxnb.tables.calendar import LEVELS
from jaxnb.tables.conversion import extract_column, factorize_table_column, match_columns
from jaxnb.tables.schema import Schema
from jaxnb.tables.sources import Table
from jaxnb.tables.values import Factorized, is_missing


@dataclass(frozen=True, eq=False, repr=False)
class RowValues:
    """Maps `[row, column]` indices to a Python value, or to None for a missing value.

    Values are converted lazily, because only a few values of a large table are reported.
    """

    numbers: Any
    # The non-numeric and the categorical columns. In `numbers`, an unseen level would be NaN.
    coded: dict[int, Factorized]

    @classmethod
    def from_table(cls, table: Table, matrix: Matrix, schema: Schema) -> "RowValues":
        if is_traced(matrix):
            return cls(matrix, {})
        table, table_indices = match_columns(table, schema)
        coded_columns = {
            *np.flatnonzero(~table.is_numeric[table_indices]).tolist(),
            *schema.input_schema.categories_by_column,
        }
        coded = {
            j: factorize_table_column(table, int(table_indices[j]), schema.get_name(j))
            for j in coded_columns
        }
        for j, calendar_column in schema.calendar_by_column.items():
            levels = np.array([*LEVELS[calendar_column.field], None], object)
            coded[j] = Factorized(
                levels, np.nan_to_num(extract_column(matrix, j), nan=-1).astype(int)
            )
        # Copy the arrays, which may be views of a table that the caller later modifies.
        coded = {j: column._replace(distinct=column.distinct.copy()) for j, column in coded.items()}
        return cls(matrix.copy(), coded)  # type: ignore[union-attr]

    def __getitem__(self, index: tuple[int, int]) -> Any:
        row, column = index
        factorized = self.coded.get(range(self.numbers.shape[1])[column])
        return to_python_value(
            factorized.distinct[factorized.codes[row]] if factorized else self.numbers[row, column]
        )


def to_python_value(value: Any) -> Any:
    if is_missing(value):
        return None
    # At nanosecond resolution, `item` would return an integer.
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value.astype(f"{value.dtype.kind}8[us]").item()
    return value.item() if isinstance(value, np.generic) else value


def format_value(value: Any) -> str:
    """Format `value` on one line, with floats rounded for display."""
    if value is None:
        return "missing"
    if isinstance(value, tuple):  # A pandas MultiIndex has tuples as names.
        return "/".join(map(format_value, value))
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.5g}"
    if isinstance(value, dt.datetime) and value.time() == dt.time():
        return str(value.date())
    return " ".join(str(value).split())
