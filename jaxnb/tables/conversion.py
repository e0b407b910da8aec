"""Convert a table to the numeric matrix that a schema describes."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxnb.backend.arrays import (
    AnyArray,
    Matrix,
    SparseMatrix,
    get_float_dtype,
    get_namespace,
    is_sparse,
    is_traced,
)
from jaxnb.backend.execution import is_on_accelerator
from jaxnb.backend.threads import run_jobs
from jaxnb.learners.naive_bayes.discrete import SPARSE_LIKELIHOODS, TOKEN_LIKELIHOODS
from jaxnb.tables import sparse
from jaxnb.tables.calendar import compute_calendar_codes, to_local_seconds
from jaxnb.tables.columns import factorize_column
from jaxnb.tables.dates import to_epoch_seconds
from jaxnb.tables.number_text import describe_decimal_ambiguity, infer_decimal_mark, parse_number
from jaxnb.tables.schema import Categories, Schema
from jaxnb.tables.sources import ArrayTable, FrameTable, Table
from jaxnb.tables.time_zones import is_naive
from jaxnb.tables.values import (
    BOOLEAN_TEXTS,
    Factorized,
    are_times,
    decode_bytes,
    find_conflicting_spellings,
    format_values,
    is_missing,
    is_missing_marker,
)

COUNT_LIKELIHOODS = ("poisson", *TOKEN_LIKELIHOODS)
EXAMPLE_DATES = {None: "2024-01-31", "dmy": "31/01/2024", "mdy": "01/31/2024", "ymd": "24/01/31"}
PARALLEL_MIN_ROWS = 20_000
UNSEEN_WARNING_MIN_ROWS = 20
UNSEEN_SIGNIFICANCE_LEVEL = 1e-6
EXAMPLE_NUMBERS = {None: "", ".": " such as 1,010.12", ",": " such as 1010,12"}


def read_matrix(
    table: Table, schema: Schema, factorized: dict[int, Factorized] | None = None
) -> Matrix:
    """Convert `table` to a [rows, columns] matrix, in CSR format if any column is sparse.

    Categories become codes, dates become seconds, and missing values become NaN.

    Args:
        factorized: For training rows, the columns of `table` that are already factorized.
    """
    matrix = read_input_columns(table, schema, factorized)
    return append_calendar_columns(matrix, schema)


def append_calendar_columns(matrix: Matrix, schema: Schema) -> Matrix:
    """Extend `matrix`, which has the input columns of `schema`, by its calendar columns."""
    if not schema.calendar:
        return matrix
    local_seconds = {
        source: to_local_seconds(extract_column(matrix, source), zone)
        for source, zone in schema.time_zones
    }
    xp = get_namespace(local_seconds)
    codes = [compute_calendar_codes(local_seconds[c.source], c.field) for c in schema.calendar]
    if not is_sparse(matrix):
        return xp.concatenate([matrix, xp.stack(codes, 1)], axis=1)
    is_calendar = np.arange(schema.n_columns) >= schema.n_input_columns
    return sparse.interleave_columns(matrix, xp.stack(codes, 1), is_calendar)


def extract_column(matrix: Any, column: int) -> Any:
    return matrix[:, [column]].toarray().ravel() if is_sparse(matrix) else matrix[:, column]


def read_input_columns(
    table: Table, schema: Schema, factorized: dict[int, Factorized] | None
) -> Matrix:
    time_zones, schema = schema.time_zones, schema.input_schema
    table, column_indices = match_columns(table, schema)
    source: Any = table.values if isinstance(table, ArrayTable) else None
    if is_traced(source):
        return encode_levels_on_device(source, schema)
    if is_on_accelerator(source):
        return validate_dense_matrix(encode_levels_on_device(source, schema), schema)
    reader = MatrixReader(table, column_indices, schema, factorized)
    matrix = reader.read_all_columns()
    if reader.unseen_columns:
        names = format_values(map(schema.get_name, sorted(reader.unseen_columns)))
        warnings.warn(
            f"No category in the columns {names} matches a training level, so all their values "
            "are scored as unseen. Check that their spelling and encoding match the training data.",
            stacklevel=2,
        )
    for column, zone in time_zones:
        values = table.get_column(int(column_indices[column]))
        if any(zone.offsets) and is_naive(values, extract_column(matrix, column)):
            warnings.warn(
                f"Column {schema.get_name(column)!r} had the time zone {zone.name} in training, "
                "but now has none, so it is read as UTC. If it is in local time, its hour and "
                "weekday are wrong. Attach its time zone, for example with tz_localize.",
                stacklevel=2,
            )
    return matrix


class MatrixReader:
    """Converts a table on the host, and records the columns in which every category is unseen.

    Its methods take schema column indices, which `column_indices` maps to those of `table`.
    """

    def __init__(
        self,
        table: Table,
        column_indices: np.ndarray,
        schema: Schema,
        factorized: dict[int, Factorized] | None,
    ) -> None:
        self.table, self.column_indices, self.schema = table, column_indices, schema
        self.factorized, self.is_query = factorized or {}, factorized is None
        self.is_numeric = table.is_numeric[column_indices]
        self.is_numeric[[*schema.categories_by_column, *schema.dates]] = False
        self.unseen_columns: list[int] = []

    def read_all_columns(self) -> Matrix:
        is_stored_sparse = self.table.is_sparse[self.column_indices]
        if not is_stored_sparse.any():
            return validate_dense_matrix(
                self.read_dense_matrix(np.arange(self.schema.n_columns)), self.schema
            )
        is_dense = ~(is_stored_sparse & self.is_numeric)
        matrix = self.table.read_sparse_numbers(self.column_indices[~is_dense])
        if is_dense.any():
            dense = self.read_dense_matrix(np.flatnonzero(is_dense))
            matrix = sparse.interleave_columns(matrix, dense, is_dense)
        return validate_sparse_matrix(matrix, self.schema)

    def read_dense_matrix(self, columns: np.ndarray) -> AnyArray:
        table, is_numeric = self.table, self.is_numeric[columns]
        if is_numeric.all():
            return table.read_numbers(self.column_indices[columns])
        matrix = np.empty((table.shape[0], len(columns)), order="F")
        if is_numeric.any():
            matrix[:, is_numeric] = table.read_numbers(self.column_indices[columns[is_numeric]])

        def fill_column(j: int) -> None:
            matrix[:, j] = self.encode_column(int(columns[j]))

        map_columns(fill_column, table, np.flatnonzero(~is_numeric).tolist())
        return matrix

    def encode_column(self, column: int) -> np.ndarray:
        values = self.factorized.get(column) or factorize_table_column(
            self.table, int(self.column_indices[column]), self.schema.get_name(column)
        )
        numbers = np.asarray(convert_distinct_values(values, self.schema, column), float)
        can_warn = self.is_query and len(values.codes) >= UNSEEN_WARNING_MIN_ROWS
        categories = self.schema.categories_by_column.get(column)
        if can_warn and categories and is_unexpectedly_unseen(values, numbers, categories):
            self.unseen_columns.append(column)
        return numbers.take(values.codes)


def is_unexpectedly_unseen(values: Factorized, codes: np.ndarray, categories: Categories) -> bool:
    """Whether no value matches a level, and dropped training levels cannot explain that."""
    if (codes < len(categories.non_missing_levels)).any():
        return False
    is_present = ~np.fromiter(map(is_missing, values.distinct), bool)
    n_present = int(is_present[values.codes].sum())
    return categories.dropped_fraction**n_present < UNSEEN_SIGNIFICANCE_LEVEL


def map_columns(function: Callable[[int], Any], table: Table, columns: list[int]) -> list[Any]:
    """Apply `function` to `columns`; in threads for a long frame, as hashing releases the GIL."""
    is_parallel = isinstance(table, FrameTable) and table.shape[0] >= PARALLEL_MIN_ROWS
    if is_parallel:
        return run_jobs(function, columns, parallel=True)
    return list(map(function, columns))


def factorize_table_column(table: Table, column: int, name: Hashable) -> Factorized:
    try:
        distinct, codes = factorize_column(table.get_column(column))
    except TypeError as error:
        raise TypeError(
            f"Column {name!r} contains nested values ({error}). Each value of the argument must be "
            "a string, a number, a boolean or a date: split the column, or drop it."
        ) from None
    if distinct.dtype.kind == "S" or (distinct.dtype == object and bytes in map(type, distinct)):
        distinct = np.fromiter(map(decode_bytes, distinct), object)
    return Factorized(distinct, codes)


def convert_distinct_values(factorized: Factorized, schema: Schema, column: int) -> Any:
    """Convert each distinct value of `column` to a code, a number or seconds."""
    if categories := schema.categories_by_column.get(column):
        return encode_levels(factorized.distinct, categories)
    distinct = factorized.distinct
    distinct = distinct if are_times(distinct) else distinct.tolist()
    is_date = column in schema.dates
    if are_times(distinct) and is_date == (distinct.dtype.kind == "M"):
        return convert_to_seconds(distinct)
    order, decimal_mark = dict(schema.date_orders).get(column), None
    if is_date:
        numbers = [
            np.nan if is_missing(value) else to_epoch_seconds(value, order) for value in distinct
        ]
    else:
        decimal_mark = dict(schema.decimal_marks).get(column) or infer_decimal_mark(distinct)
        numbers = [np.nan if is_missing(v) else parse_number(v, decimal_mark) for v in distinct]
    if None in numbers:
        numbers = [
            np.nan if is_missing_marker(v) else n for v, n in zip(distinct, numbers, strict=True)
        ]
    if schema.likelihoods[column] == "bernoulli":
        numbers = [
            BOOLEAN_TEXTS.get(str(v).strip().casefold(), n)
            for v, n in zip(distinct, numbers, strict=True)
        ]
    if None not in numbers:
        return numbers
    if not (is_date or decimal_mark) and (ambiguity := describe_decimal_ambiguity(distinct)):
        raise ValueError(f"Column {schema.get_name(column)!r} {ambiguity}")
    first_row = factorized.find_first_row(numbers.index(None))
    invalid = [value for value, number in zip(distinct, numbers, strict=True) if number is None]
    expected = (
        f"dates, such as {EXAMPLE_DATES[order]}"
        if is_date
        else f"numbers{EXAMPLE_NUMBERS[decimal_mark]}"
    )
    raise ValueError(
        f"Column {schema.get_name(column)!r} must contain {expected}, but contains "
        f"{format_values(invalid)} (the first in row {first_row}). "
        "Correct those values, or mark them as missing."
    )


def convert_to_seconds(times: np.ndarray) -> np.ndarray:
    durations = times - np.datetime64(0, "s") if times.dtype.kind == "M" else times
    return durations / np.timedelta64(1, "s")


def encode_levels(distinct: np.ndarray, categories: Categories) -> Any:
    """Return the code of each value in `distinct`, with one search for a binned column."""
    intervals = categories.intervals if distinct.dtype.kind in "iufMm" else None
    is_binned = intervals and len(intervals.codes) == len(categories.non_missing_levels)
    if intervals and is_binned and intervals.is_date == (distinct.dtype.kind == "M"):
        numbers = convert_to_seconds(distinct) if are_times(distinct) else distinct.astype(float)
        return fill_unmatched_codes(intervals.find_codes(numbers), numbers, categories)
    return list(map(categories.encode, distinct if are_times(distinct) else distinct.tolist()))


def fill_unmatched_codes(codes: AnyArray, values: AnyArray, categories: Categories) -> AnyArray:
    """Set the codes of missing `values`, and of the unseen ones, for which `codes` is NaN."""
    xp = get_namespace(codes, values)
    codes = xp.where(xp.isnan(codes), np.array(categories.unseen_code, codes.dtype), codes)
    return xp.where(xp.isnan(values), float(categories.missing_code), codes)


def encode_levels_on_device(matrix: Array, schema: Schema) -> Array:
    matrix = matrix.astype(get_float_dtype())
    if not schema.categories:
        return matrix
    codes = [encode_traced_levels(matrix[:, c.column], c, schema) for c in schema.categories]
    return matrix.at[:, np.array(list(schema.categories_by_column))].set(jnp.stack(codes, axis=1))


def encode_traced_levels(values: AnyArray, categories: Categories, schema: Schema) -> AnyArray:
    if (intervals := categories.intervals) and len(intervals.codes) == len(
        categories.non_missing_levels
    ):
        return fill_unmatched_codes(intervals.find_codes(values), values, categories)
    if any(isinstance(value, str) for value in categories.values):
        raise ValueError(
            f"Column {schema.get_name(categories.column)!r} has string levels, but X is traced "
            "and numeric. Score the table outside jit, or fit on numeric codes."
        )
    levels = np.array([*categories.non_missing_levels, np.inf], values.dtype)
    order = np.argsort(levels)  # Ordered levels are not necessarily ascending.
    index = jnp.searchsorted(levels[order], values)
    is_known = jnp.asarray(levels[order])[index] == values
    codes = jnp.where(is_known, jnp.asarray(order, values.dtype)[index], jnp.nan)
    return fill_unmatched_codes(codes, values, categories)


def validate_dense_matrix(matrix: AnyArray, schema: Schema) -> AnyArray:
    for block in schema.blocks:
        if block.likelihood in COUNT_LIKELIHOODS and (negative := matrix[:, block.index] < 0).any():
            row, column = divmod(int(negative.argmax()), negative.shape[1])
            column = int(block.columns[column])
            raise_negative_count(schema, row, column, float(matrix[row, column]))
    return matrix


def validate_sparse_matrix(matrix: Any, schema: Schema) -> SparseMatrix:
    """Reject infinite values and negative counts, and return `matrix` as canonical CSR.

    The result has the working precision if all columns are counts, and float64 otherwise.
    """
    only_counts = all(block.likelihood in SPARSE_LIKELIHOODS for block in schema.blocks)
    matrix = sparse.canonicalize_csr(matrix, get_float_dtype() if only_counts else np.float64)
    values = matrix.data
    if values.min(initial=0) >= 0 and values.max(initial=0) < np.inf:
        return matrix
    is_invalid = np.isinf(values) | (
        (values < 0) & schema.mask_likelihoods(COUNT_LIKELIHOODS)[matrix.indices]
    )
    if (invalid := np.flatnonzero(is_invalid)).size:
        row = int(np.searchsorted(matrix.indptr, invalid[0], side="right")) - 1
        raise_error = raise_infinite_value if np.isinf(values[invalid[0]]) else raise_negative_count
        raise_error(schema, row, matrix.indices[invalid[0]], values[invalid[0]])
    return matrix


def raise_negative_count(schema: Schema, row: int, column: int, value: float) -> None:
    raise ValueError(
        f"Negative values in data: column {schema.get_name(column)!r} is modelled as counts, "
        f"but row {row} contains {value:g}. Correct the value, or declare a different likelihood "
        "for the column."
    )


def raise_infinite_value(schema: Schema, row: int, column: int, value: float) -> None:
    raise ValueError(
        f"X contains infinity ({value}) in row {row}, column {schema.get_name(column)!r}. "
        "Replace it with a finite number, or with NaN if the value is unknown."
    )


def check_finite(matrix: Matrix, schema: Schema) -> None:
    """Reject infinite values in a dense `matrix`. `encode_on_host` runs its own check."""
    if is_sparse(matrix) or not (isinstance(matrix, np.ndarray) or is_on_accelerator(matrix)):
        return
    if (infinite := (np if isinstance(matrix, np.ndarray) else jnp).isinf(matrix)).any():
        row, column = divmod(int(infinite.argmax()), matrix.shape[1])
        raise_infinite_value(schema, row, column, float(matrix[row, column]))


def match_columns(table: Table, schema: Schema) -> tuple[Table, np.ndarray]:
    """Return a table and its indices of the input columns, matched by name if both have names."""
    schema = schema.input_schema
    records = table.records if isinstance(table, ArrayTable) else ()
    if table.names is None or schema.names is None or table.names == schema.names:
        widths = {table.shape[1], *map(len, records if schema.names is None else ())}
        if invalid_widths := widths - {schema.n_columns}:
            raise ValueError(
                f"X has {min(invalid_widths)} columns, but the model was fitted on "
                f"{schema.n_columns}. Pass the same columns in the same order."
            )
        return table, np.arange(schema.n_columns)
    if records:
        return build_table_from_records(records, schema.names), np.arange(schema.n_columns)
    column_indices = find_names(table.names, schema.names)
    if missing_names := [
        name for name, j in zip(schema.names, column_indices, strict=True) if j is None
    ]:
        raise ValueError(
            f"X is missing the columns {format_values(missing_names)}, which the model was "
            "fitted on. Add these columns to X, with NaN or None for unknown values."
        )
    return table, np.array(column_indices)


def find_names(available: Sequence[Hashable], expected: Sequence[Hashable]) -> list[int | None]:
    """Return the index in `available` of each name in `expected`, or None if it is absent.

    Names also match as stripped strings, because a round trip through a file can add whitespace to
    a header or convert it from numbers to text.
    """
    index_by_name, exact_names = {name: j for j, name in enumerate(available)}, set(expected)
    index_by_stripped_name = {
        str(name).strip(): j for name, j in index_by_name.items() if name not in exact_names
    }
    return [
        index_by_name[name]
        if name in index_by_name
        else index_by_stripped_name.pop(str(name).strip(), None)
        for name in expected
    ]


def build_table_from_records(
    records: Sequence[Mapping[Hashable, Any]], names: tuple[Hashable, ...]
) -> Table:
    """Match each record's keys to `names` separately, independently of the other records."""

    @cache
    def match_keys(keys: tuple[Hashable, ...]) -> list[Hashable]:
        column_indices = find_names(keys, names)
        missing_names = [name for name, j in zip(names, column_indices, strict=True) if j is None]
        if missing_names and (
            unknown := [key for j, key in enumerate(keys) if j not in column_indices]
        ):
            raise ValueError(
                f"X is missing the columns {format_values(missing_names)} in a record with the "
                f"unknown keys {format_values(unknown)}. Correct a misspelled key, or add the "
                "column with the value None."
            )
        return [object() if j is None else keys[j] for j in column_indices]

    rows = (map(record.get, match_keys(tuple(record))) for record in records)
    values = np.fromiter(chain.from_iterable(rows), object)
    return ArrayTable(values.reshape(len(records), len(names)), names)


def check_record_keys(table: Table) -> None:
    """Reject variant spellings of a record key, which training would read as separate columns."""
    records = table.records if isinstance(table, ArrayTable) else ()
    conflicts = find_conflicting_spellings(table.names) if records else []
    if conflicts and not any(record.keys() >= set(conflicts) for record in records):
        raise ValueError(
            f"X's records have the keys {format_values(conflicts)}. Use one spelling per key."
        )
