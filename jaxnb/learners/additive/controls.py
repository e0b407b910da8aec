"""The user's controls over the bins and interactions of an additive model, with validation."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxnb.backend.arrays import is_traced
from jaxnb.core.data import Data
from jaxnb.core.settings import read_integer

# A column has 127 bins for its intervals and special values.
MAX_EDGES, MAX_SPECIAL_VALUES = 94, 32
MIN_PAIR_RECORDS = 4
LEVELS_HINT = "levels of that column. An unordered level with one training row is dropped"

ValuesByColumn: TypeAlias = tuple[tuple[Any, tuple[Any, ...]], ...]


class ColumnRule(NamedTuple):
    """One column's controls, in its encoded values: numbers, Unix time or level codes."""

    column: int
    edges: tuple[float, ...] | None = None  # None if the fit chooses the edges.
    # In a nominal column whose levels may be grouped, these include the missing level.
    special_values: tuple[float, ...] = ()
    is_date: bool = False


class Controls(NamedTuple):
    """The keywords of `jaxnb.additive` that determine the bins and the interactions.

    Attributes:
        max_total_bins: The maximum number of scorecard records beside the bias.
        max_bins: The maximum number of bins per column, beside missing and special values.
        bin_edges: (column, increasing edges) pairs.
        special_values: (column, values that each have a separate bin) pairs.
        max_pairs: The maximum number of interactions; by default it depends on the column count.
        pairs: The column pairs to use instead of an interaction search.
        prunes_pairs: Whether to drop the interactions and interaction bins with negligible gain.
        rules: The controls by column, which `resolve_controls` derives for a table.
    """

    max_total_bins: int | None = None
    max_bins: int | None = None
    bin_edges: ValuesByColumn = ()
    special_values: ValuesByColumn = ()
    max_pairs: int | None = None
    pairs: tuple[tuple[Any, Any], ...] = ()
    prunes_pairs: bool = False
    rules: tuple[ColumnRule, ...] = ()

    @property
    def limits_bins(self) -> bool:
        return self.max_total_bins is not None or self.max_bins is not None

    def get_rule(self, column: int) -> ColumnRule:
        return next((rule for rule in self.rules if rule.column == column), ColumnRule(column))


def read_controls(
    pairs: Any, max_total_bins: Any, max_bins: Any, bin_edges: Any, special_values: Any
) -> Controls:
    """Validate the keywords of `jaxnb.additive`, as far as that is possible without a table."""
    if max_total_bins is not None:
        max_total_bins = read_integer("max_total_bins", max_total_bins, minimum=2)
    if max_bins is not None:
        max_bins = read_integer("max_bins", max_bins, minimum=2)
    controls = Controls(
        max_total_bins,
        max_bins,
        read_values_by_column("bin_edges", bin_edges, "{'age': [25, 40, 60]}"),
        read_values_by_column("special_values", special_values, "{'age': [-1]}"),
    )
    pairs = max_total_bins is None if pairs is None else pairs
    if isinstance(pairs, bool | np.bool_):
        return controls._replace(max_pairs=None if pairs else 0)
    if isinstance(pairs, Integral):
        return controls._replace(max_pairs=read_integer("pairs", pairs, minimum=0))
    listed = tuple(map(read_sequence, read_sequence(pairs) or ()))
    if read_sequence(pairs) is None or any(pair is None or len(pair) != 2 for pair in listed):
        raise TypeError(
            f"pairs is {pairs!r}. Pass True, False, a maximum count, or a list of column pairs "
            "such as [('age', 'income')]."
        )
    return controls._replace(max_pairs=len(listed), pairs=listed)  # type: ignore[arg-type]


def read_sequence(values: Any) -> tuple[Any, ...] | None:
    """Return `values` as a hashable tuple, or None if it is a scalar, a string or a mapping."""
    if isinstance(values, jax.Array):
        values = np.asarray(values)
    is_scalar = not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    if is_scalar or isinstance(values, str | bytes | Mapping):
        return None
    return tuple(sorted(values, key=repr) if isinstance(values, set | frozenset) else values)


def read_values_by_column(argument: str, mapping: Any, example: str) -> ValuesByColumn:
    if mapping is None:
        return ()
    if not hasattr(mapping, "items"):
        raise TypeError(f"{argument} is {mapping!r}. Pass a dict of lists, such as {example}.")
    items = []
    for name, values in mapping.items():
        sequence = read_sequence(values)
        if sequence is None or not all(isinstance(value, Hashable) for value in sequence):
            raise TypeError(f"{argument}[{name!r}] is {values!r}. Pass a list, as in {example}.")
        items.append((name, tuple(map(convert_numpy_scalar, sequence))))
    return tuple(sorted(items, key=repr))


def convert_numpy_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "Mm" else value


def resolve_controls(controls: Controls, schema: Any, monotone: Iterable[int]) -> Controls:
    """Validate `controls` against the table's `schema`, and derive the rules of its columns."""
    edges, special_values = {}, {}
    for column, label, values in find_columns("bin_edges", controls.bin_edges, schema):
        edges[column] = encode_edges(schema, column, label, values, controls.max_bins)
    for column, label, values in find_columns("special_values", controls.special_values, schema):
        special_values[column] = encode_special_values(schema, column, label, values)
    dates = set(schema.dates if controls.limits_bins else ())
    for levels in schema.categories if controls.limits_bins else ():
        if not levels.ordered and not math.isnan(levels.missing_code):
            codes = special_values.get(levels.column, ())
            special_values[levels.column] = (*codes, float(levels.missing_code))
    rules = tuple(
        ColumnRule(column, edges.get(column), special_values.get(column, ()), column in dates)
        for column in sorted({*edges, *special_values, *dates})
    )
    return controls._replace(
        pairs=resolve_pairs(controls.pairs, schema, set(monotone)), rules=rules
    )


def check_budget(controls: Controls, data: Data) -> None:
    """Raise if `bin_edges` and `pairs` need more than `max_total_bins` records."""
    if controls.max_total_bins is None:
        return
    n_records = MIN_PAIR_RECORDS * len(controls.pairs)
    for column, edges, special_values, _ in controls.rules:
        if edges is not None:
            values = data.values[:, column]
            has_missing = not data.complete and (is_traced(values) or np.isnan(values).any())
            n_records += len(edges) + 1 + len(special_values) + int(has_missing)
    if n_records > controls.max_total_bins:
        arguments = {"bin_edges": controls.bin_edges, "pairs": controls.pairs}
        names = " and ".join(name for name, value in arguments.items() if value)
        raise ValueError(
            f"max_total_bins is {controls.max_total_bins}, but {names} require {n_records} bins, "
            "including those of special and missing values. Increase max_total_bins, or shorten "
            f"{names}."
        )


def find_column(argument: str, name: Any, schema: Any) -> int:
    try:
        return schema.find_column(name)
    except ValueError as error:
        raise ValueError(f"{argument} names an unknown column. {error}") from None


def find_columns(
    argument: str, items: ValuesByColumn, schema: Any
) -> Iterator[tuple[int, str, tuple[Any, ...]]]:
    """Yield each item's column index, its label for error messages, and its values."""
    columns = [find_column(argument, name, schema) for name, _ in items]
    for column, (name, values) in zip(columns, items, strict=True):
        if columns.count(column) > 1:
            raise ValueError(f"{argument} names column {name!r} twice. Pass one list for it.")
        yield column, f"{argument}[{name!r}]", values


def encode_value(schema: Any, column: int, label: str, value: Any) -> float:
    encoded, expected = None, "finite numbers"
    if categories := schema.categories_by_column.get(column):
        encoded, expected = categories.encode(value), LEVELS_HINT
    elif column in schema.dates:
        encoded, expected = schema.encode_date(column, value), "dates"
    elif isinstance(value, Real):
        encoded = float(value)
    if encoded is None or not math.isfinite(encoded):
        raise ValueError(f"{label} contains {value!r}. Pass {expected}.")
    return float(encoded)


def encode_edges(
    schema: Any, column: int, label: str, values: tuple[Any, ...], max_bins: int | None
) -> tuple[float, ...]:
    """Encode the inner edges. The outer edges -inf and inf, as in `pandas.cut`, are optional."""
    categories = schema.categories_by_column.get(column)
    if categories and not categories.ordered:
        raise ValueError(
            f"{label} is {list(values)}, but the categories of that column have no order. Convert "
            "the column to a numeric or ordered categorical dtype."
        )
    is_outer = [isinstance(value, float) and math.isinf(value) for value in values]
    edges = [
        value if outer else encode_value(schema, column, label, value)
        for value, outer in zip(values, is_outer, strict=True)
    ]
    if any(low >= high for low, high in pairwise(edges)):
        raise ValueError(f"{label} is {list(values)}. Pass strictly increasing edges.")
    inner_edges = tuple(filter(math.isfinite, edges))
    if len(inner_edges) > MAX_EDGES:
        raise ValueError(f"{label} has {len(inner_edges)} edges. Pass at most {MAX_EDGES}.")
    if max_bins is not None and len(inner_edges) >= max_bins:
        raise ValueError(
            f"{label} is {list(values)}, which makes {len(inner_edges) + 1} bins, but max_bins is "
            f"{max_bins}. Increase max_bins, or pass fewer edges."
        )
    return inner_edges


def encode_special_values(
    schema: Any, column: int, label: str, values: tuple[Any, ...]
) -> tuple[float, ...]:
    """Encode `values` without None and NaN, because a missing value always has a separate bin."""
    present = (v for v in values if v is not None and not (isinstance(v, float) and math.isnan(v)))
    encoded = sorted({encode_value(schema, column, label, value) for value in present})
    if len(encoded) > MAX_SPECIAL_VALUES:
        raise ValueError(f"{label} has {len(encoded)} values. Pass at most {MAX_SPECIAL_VALUES}.")
    return tuple(encoded)


def resolve_pairs(
    pairs: tuple[tuple[Any, Any], ...], schema: Any, monotone: set[int]
) -> tuple[tuple[int, int], ...]:
    resolved = set()
    for pair in pairs:
        first, second = sorted(find_column("pairs", name, schema) for name in pair)
        if first == second:
            raise ValueError(f"pairs contains {pair!r}. Pass two different columns in each pair.")
        if constrained := monotone & {first, second}:
            raise ValueError(
                f"pairs contains {pair!r}, but monotone names "
                f"{schema.get_name(min(constrained))!r}, and an interaction would violate that "
                "constraint. Remove the column from pairs or from monotone."
            )
        resolved.add((first, second))
    return tuple(sorted(resolved))
