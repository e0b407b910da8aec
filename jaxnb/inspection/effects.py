"""The effect of one or two columns on a model's output, in the original units of the data."""

from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

from jaxnb.evaluate.decomposition import Scale
from jaxnb.evaluate.row_values import format_value
from jaxnb.tables.schema import Schema

TERM_SEPARATOR = " × "


class EffectAxis(NamedTuple):
    """The grid of an effect along one column.

    Attributes:
        name: The column name.
        kind: "points" and "levels" have one entry per item of `at`. "edges" has one entry per
            interval between consecutive items.
        at: The points, edges or levels. Points and edges are finite, increasing numbers or
            `datetime64` values.
        has_missing: Whether there is an extra last entry for missing values.
        special_values: The labels of extra entries for special values, before the missing one.
    """

    name: Hashable
    kind: Literal["points", "edges", "levels"]
    at: Any
    has_missing: bool = False
    special_values: tuple[str, ...] = ()

    @property
    def extra_labels(self) -> list[str]:
        """The labels of the entries after the first `n_present`."""
        return [*self.special_values, *["missing"] * self.has_missing]

    @property
    def n_present(self) -> int:
        """The number of entries, excluding those for special and missing values."""
        return max(len(self.at) - (self.kind == "edges"), 0)


class Effect(NamedTuple):
    """Model outputs on a grid, with one `EffectAxis` for each of its one or two columns."""

    positions: tuple[EffectAxis, ...]
    values: Float[np.ndarray, "*entries classes"]
    counts: Shaped[np.ndarray, " *entries"]  # The row count of each entry.
    classes: np.ndarray
    scale: Scale
    errors: Float[np.ndarray, "*entries classes"] | None = None  # Standard errors of the outputs.


def resolve_effect_columns(schema: Schema, column: Any) -> tuple[int, ...]:
    """Return the indices of the one or two columns that `column` selects.

    A tuple that is itself a column name selects that column, not a pair.
    """
    if isinstance(column, str) and column not in (schema.names or ()):
        column = parse_term_name(schema, column)
    is_name = isinstance(column, tuple) and column in (schema.names or ())
    if is_name or not isinstance(column, tuple | list):
        return (schema.find_column(column),)
    columns = tuple(map(schema.find_column, column))
    if len(columns) != 2 or columns[0] == columns[1]:
        raise ValueError(f"column is {column!r}. Pass one column, or two different columns.")
    return columns


def parse_term_name(schema: Schema, term: str) -> Any:
    """Parse a scorecard `term` into one or two column names. An unknown `term` is returned."""
    names = {format_value(name): name for name in map(schema.get_name, range(schema.n_columns))}
    parts = term.split(TERM_SEPARATOR)  # A column's name may contain the separator too.
    for index in range(1, len(parts)):
        first, second = TERM_SEPARATOR.join(parts[:index]), TERM_SEPARATOR.join(parts[index:])
        if first in names and second in names:
            return [names[first], names[second]]
    return names.get(term, term)


def convert_to_column_type(schema: Schema, column: int, values: np.ndarray) -> np.ndarray:
    """Convert `values` from seconds to `datetime64` if `column` is a date column."""
    return np.round(1e3 * values).astype("datetime64[ms]") if column in schema.dates else values
