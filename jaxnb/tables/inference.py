"""Infer each column's type and likelihood from the training rows, and reject ambiguous data."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import compress, filterfalse
from typing import Any, TypeAlias

import numpy as np

from jaxnb.backend.arrays import is_traced
from jaxnb.learners.naive_bayes.discrete import TOKEN_LIKELIHOODS
from jaxnb.tables.columns import get_ordered_levels, is_categorical
from jaxnb.tables.conversion import (
    check_record_keys,
    encode_levels,
    factorize_table_column,
    map_columns,
)
from jaxnb.tables.dates import (
    can_parse_date,
    has_ambiguous_century,
    infer_date_order,
    to_epoch_seconds,
)
from jaxnb.tables.labels import Labels
from jaxnb.tables.number_text import (
    describe_decimal_ambiguity,
    infer_decimal_mark,
    is_formatted_number,
    parse_number,
)
from jaxnb.tables.schema import Categories, Schema, find_columns
from jaxnb.tables.sources import ArrayTable, FrameTable, Table
from jaxnb.tables.sparse import infer_sparse_likelihoods
from jaxnb.tables.targets import NumericTarget
from jaxnb.tables.values import (
    AMBIGUOUS_MISSING_MARKERS,
    FORMATTED_NUMBER,
    LOCAL_DATE,
    Factorized,
    are_times,
    find_conflicting_spellings,
    format_values,
    is_missing,
    is_missing_marker,
    to_category,
    to_number,
)

# One likelihood for all numeric columns, or (column, likelihood) pairs.
Declared: TypeAlias = Hashable | tuple[tuple[Hashable, Hashable], ...]

ZERO_PADDED = re.compile(r"0\d+")
MAX_NUMERIC_CODES = 50
MIN_IDENTIFIER_ROWS = 50
MIN_LEVEL_ROWS = 2
MIN_FREE_TEXT_WORDS = 3  # The median word count of a free-text value.


def infer_schema(
    table: Table,
    target: Labels | NumericTarget,
    declared: Declared,
    retained_rows: np.ndarray | None,
    n_levels: int | None,
    known: dict[int, Hashable] | None = None,
) -> tuple[Schema, dict[int, Factorized]]:
    """Infer the schema of `retained_rows` (None for all rows).

    Args:
        known: The likelihoods that earlier batches have determined, by column.

    Returns:
        The schema, and the columns that were factorized to infer it.
    """
    check_record_keys(table)
    fixed = find_declared_likelihoods(table, declared) if isinstance(declared, tuple) else {}
    fixed |= known or {}
    numeric_likelihood = None if isinstance(declared, tuple) else declared
    likelihoods = initialize_likelihoods(table, retained_rows, fixed, numeric_likelihood)
    columns = find_columns_to_inspect(table, fixed, numeric_likelihood)
    source = table.values if isinstance(table, ArrayTable) else None
    names = range(table.shape[1]) if table.names is None else table.names
    factorized = {} if is_traced(source) else factorize_columns(table, columns, names)

    def inspect_column(column: int) -> tuple[Any, str, np.ndarray | None]:
        """Return the distinct non-missing values, the column type and any ordered levels."""
        if is_traced(source):
            return list_traced_levels(names[column], source, n_levels), "nominal", None
        present, n_present = find_observed_values(factorized[column], retained_rows)
        native = table.get_column(column) if source is None else None
        is_declared = fixed.get(column) is not None or numeric_likelihood == "nominal"
        skips_inference = is_declared or is_categorical(native) or not len(present)
        kind = (
            "nominal" if skips_inference else infer_column_type(names[column], present, n_present)
        )
        return present, kind, get_ordered_levels(native)

    categories, quantities = [], {}
    for column in columns:
        present, kind, ordered_levels = inspect_column(column)
        likelihood = fixed.get(column) or get_default_likelihood(kind, present, numeric_likelihood)
        likelihoods[column] = likelihood
        if likelihood == "nominal":
            categories.append(find_categories(column, present, ordered_levels))
        else:
            quantities[column] = present
    schema = Schema(table.names, tuple(likelihoods), tuple(categories), (), target)
    return add_value_formats(schema, quantities), factorized


def initialize_likelihoods(
    table: Table,
    retained_rows: np.ndarray | None,
    fixed: dict[int, Hashable],
    numeric_likelihood: Hashable,
) -> list[Hashable]:
    """Return each column's likelihood, assuming that the columns not in `fixed` are numeric."""
    n_columns = table.shape[1]
    if numeric_likelihood is None and len(fixed) < n_columns:
        likelihoods = infer_numeric_likelihoods(table, retained_rows, fixed)
    else:
        likelihoods = [numeric_likelihood] * n_columns
    for column, likelihood in fixed.items():
        likelihoods[column] = likelihood
    return likelihoods


def find_columns_to_inspect(
    table: Table, fixed: dict[int, Hashable], numeric_likelihood: Hashable
) -> list[int]:
    """Return the columns that have a non-numeric dtype or are declared nominal."""
    is_selected = ~table.is_numeric | (numeric_likelihood == "nominal")
    is_selected[[j for j, likelihood in fixed.items() if likelihood == "nominal"]] = True
    return np.flatnonzero(is_selected).tolist()


def factorize_columns(
    table: Table, columns: list[int], names: Sequence[Hashable]
) -> dict[int, Factorized]:
    factorized = map_columns(lambda j: factorize_table_column(table, j, names[j]), table, columns)
    return dict(zip(columns, factorized, strict=True))


def add_value_formats(schema: Schema, values_by_column: dict[int, Any]) -> Schema:
    """Set the date columns, date orders and decimal marks that `values_by_column` implies."""
    dates, date_orders, decimal_marks = [], [], []
    for column, present in values_by_column.items():
        if can_parse_date(next(filterfalse(is_missing_marker, present), None)):
            dates.append(column)
            if not are_times(present) and (order := infer_date_order(present)):
                date_orders.append((column, order))
        elif not are_times(present) and (decimal_mark := infer_decimal_mark(present)):
            decimal_marks.append((column, decimal_mark))
    return replace(
        schema,
        dates=tuple(dates),
        date_orders=tuple(date_orders),
        decimal_marks=tuple(decimal_marks),
    )


def prepare_evidence_levels(
    schema: Schema, factorized: dict[int, Factorized], retained_rows: np.ndarray | None
) -> Schema:
    """Adapt the unordered columns' levels to the models that score missing values.

    A level of one row is dropped, as its score would disclose that row's label. None becomes the
    last level of each column that has, or may have, missing values. An index that is repeated in
    `retained_rows` counts as that many rows.
    """

    def adapt_levels(categories: Categories) -> Categories:
        if categories.ordered:
            return categories
        if values := factorized.get(categories.column):
            row_counts = count_level_rows(categories, values, retained_rows)
            categories = drop_rare_levels(categories, row_counts[:-1])
            if not row_counts[-1]:
                return categories
        return replace(categories, values=(*categories.values, None))

    return replace(schema, categories=tuple(map(adapt_levels, schema.categories)))


def count_level_rows(
    categories: Categories, values: Factorized, retained_rows: np.ndarray | None
) -> np.ndarray:
    """Count the `retained_rows` of each level. The last entry counts the missing values."""
    n_levels = len(categories.values)
    codes = np.nan_to_num(encode_levels(values.distinct, categories), nan=n_levels).astype(np.intp)
    indices = values.codes if retained_rows is None else values.codes[retained_rows]
    return np.bincount(codes, np.bincount(indices, minlength=len(codes)), minlength=n_levels + 1)


def drop_rare_levels(categories: Categories, row_counts: np.ndarray) -> Categories:
    """Drop levels below `MIN_LEVEL_ROWS` rows, except booleans, which the dtype defines."""
    is_rare = row_counts < MIN_LEVEL_ROWS
    if not is_rare.any() or are_booleans(list(categories.values)):
        return categories
    retained = categories.replace_levels(compress(categories.values, ~is_rare))
    return replace(retained, dropped_fraction=float(row_counts[is_rare].sum() / row_counts.sum()))


def infer_numeric_likelihoods(
    table: Table, retained_rows: np.ndarray | None, fixed: dict[int, Hashable]
) -> list[Hashable]:
    """Return "gaussian" for each column, except for sparse count and binary columns."""
    likelihoods, is_undetermined = (
        np.full(table.shape[1], "gaussian", object),
        table.is_sparse.copy(),
    )
    is_undetermined[[j for j, kind in fixed.items() if kind not in TOKEN_LIKELIHOODS]] = False
    if is_undetermined.any():
        matrix = table.read_sparse_numbers(np.flatnonzero(is_undetermined))
        likelihoods[is_undetermined] = infer_sparse_likelihoods(
            matrix if retained_rows is None else matrix[retained_rows],
            has_other_columns=not is_undetermined.all(),
            is_frame=isinstance(table, FrameTable),
        )
    return likelihoods.tolist()


def get_default_likelihood(kind: str, present: list[Any], numeric_likelihood: Hashable) -> Hashable:
    if kind == "number" or (kind == "date" and numeric_likelihood == "kde"):
        return numeric_likelihood or "gaussian"
    if kind == "date":
        return "gaussian"  # Count and binary likelihoods do not apply to timestamps.
    return "bernoulli" if numeric_likelihood == "bernoulli" and are_booleans(present) else "nominal"


def find_declared_likelihoods(table: Table, declared: tuple[Any, ...]) -> dict[int, Hashable]:
    likelihood_by_column = dict(declared)
    error_subject = "likelihood has an invalid key: X"
    columns = find_columns(list(likelihood_by_column), table.names, table.shape[1], error_subject)
    return dict(zip(columns, likelihood_by_column.values(), strict=True))


def list_traced_levels(name: Hashable, source: Any, n_levels: int | None) -> list[Any]:
    if source.dtype == bool:
        return [False, True]
    if n_levels is None:
        raise ValueError(
            f"Column {name!r} is nominal, but X is traced, so its levels cannot be inferred. "
            "Pass n_levels to the preset, with codes 0..n_levels-1."
        )
    return list(range(n_levels))


def find_observed_values(column: Factorized, retained_rows: np.ndarray | None) -> tuple[Any, int]:
    """Return the distinct non-missing values in `retained_rows`, and their total row count."""
    distinct, codes = (
        column.distinct,
        column.codes if retained_rows is None else column.codes[retained_rows],
    )
    counts = np.bincount(codes, minlength=len(distinct))
    if are_times(distinct):
        is_observed = (counts > 0) & ~np.isnat(distinct)
        observed = distinct[is_observed]
    else:
        distinct = distinct.tolist()
        is_observed = (counts > 0) & ~np.fromiter(map(is_missing, distinct), bool)
        observed = list(compress(distinct, is_observed))
    return observed, int(counts[is_observed].sum())


def are_booleans(present: list[Any]) -> bool:
    return all(isinstance(value, bool | np.bool_) for value in present)


def find_categories(column: int, present: list[Any], ordered: np.ndarray | None) -> Categories:
    originals = present if ordered is None else list(filterfalse(is_missing, ordered))
    levels = list(map(to_category, originals))
    values = sort_levels(levels) if ordered is None else tuple(dict.fromkeys(levels))
    categories = Categories(column, values, ordered=ordered is not None)
    return categories.record_original_values(zip(levels, originals, strict=True))


def sort_levels(levels: Iterable[Hashable]) -> tuple[Hashable, ...]:
    distinct: set[Any] = set(levels)
    return tuple(sorted(distinct, key=lambda value: (isinstance(value, str), value)))


def infer_column_type(name: Hashable, present: list[Any], n_present: int) -> str:
    """Return "number", "date" or "nominal" for a column whose dtype does not determine it."""
    if are_times(present):
        return "number" if to_epoch_seconds(present[0]) is None else "date"
    values = list(filterfalse(is_missing_marker, present))
    if are_booleans(values):
        return "nominal"
    nominal_advice = f"If its values are categories, pass likelihood={{{name!r}: 'nominal'}}."
    decimal_mark = infer_decimal_mark(values)
    if all(parse_number(value, decimal_mark) is not None for value in values):
        if problem := describe_mixed_times(values):
            raise ValueError(f"Column {name!r} {problem} {nominal_advice}")
        return "nominal" if are_zero_padded_codes(values) else "number"
    order = infer_date_order(values)
    if all(to_epoch_seconds(value, order) is not None for value in values):
        if has_ambiguous_century(values, order):
            raise ValueError(
                f"Column {name!r} has two-digit years with an ambiguous century. Convert it to a "
                f"datetime dtype, or use the ISO format, as in 2024-01-31. {nominal_advice}"
            )
        return "date"
    texts = list(dict.fromkeys(map(str, map(to_category, present))))
    non_missing = list(filterfalse(is_missing_marker, texts))
    cardinality_problem = describe_high_cardinality(name, texts, n_present)
    ambiguity = describe_decimal_ambiguity(values)
    for problem in (
        ambiguity,
        describe_invalid_dates(non_missing, order),
        describe_invalid_numbers(non_missing),
        cardinality_problem,
    ):
        if problem:
            raise ValueError(f"Column {name!r} {problem} {nominal_advice}")
    if conflicts := find_conflicting_spellings(texts):
        raise ValueError(
            f"Column {name!r} has the categories {format_values(conflicts)}, which differ only "
            "in case or Unicode form. Normalize them. "
            + nominal_advice.replace("its values are", "they are different")
        )
    return "nominal"


def are_zero_padded_codes(numbers: list[Any]) -> bool:
    """Whether `numbers` are few digit strings, some with leading zeros, which indicate codes."""
    return (
        len(numbers) <= MAX_NUMERIC_CODES
        and all(isinstance(value, str) and value.strip().isdecimal() for value in numbers)
        and any(ZERO_PADDED.fullmatch(value.strip()) for value in numbers)
    )


def describe_mixed_times(numbers: list[Any]) -> str | None:
    texts = [value for value in numbers if isinstance(value, str)]
    times = [text for text in texts if ":" in text]
    if len(times) in (0, len(texts)):
        return None
    return f"mixes numbers with times, such as {format_values(times, 3)}. Use one format."


def describe_invalid_dates(texts: list[str], order: str | None) -> str | None:
    n_dates = sum(bool(LOCAL_DATE.fullmatch(text)) for text in texts)
    if (n_dates < 5 or 3 * n_dates < 2 * len(texts)) and not all(map(can_parse_date, texts)):
        return None
    unparsable = [text for text in texts if to_epoch_seconds(text, order) is None]
    return (
        f"appears to contain dates, but {format_values(unparsable, 3)} cannot be parsed "
        "unambiguously. Convert it to a datetime dtype, or use the ISO format, as in 2024-01-31."
    )


def describe_invalid_numbers(texts: list[str]) -> str | None:
    unparsed = [text for text in texts if to_number(text) is None]
    words = [text for text in unparsed if not FORMATTED_NUMBER.fullmatch(text)]
    n_numbers = len(texts) - len(words)
    has_only_markers = all(word.casefold() in AMBIGUOUS_MISSING_MARKERS for word in words)
    if not (n_numbers >= max(5, 2 * len(words)) or (n_numbers >= 4 and has_only_markers)):
        return None
    invalid = list(filterfalse(is_formatted_number, unparsed)) or unparsed
    return (
        f"appears to be numeric, but contains the text {format_values(invalid)}. Correct those "
        "values, or pass them to the file reader as missing-value markers."
    )


def describe_high_cardinality(name: Hashable, texts: list[str], n_present: int) -> str | None:
    """Return an error description if almost all values are distinct: identifiers or free text."""
    if n_present < MIN_IDENTIFIER_ROWS or len(texts) < 0.9 * n_present:
        return None
    cause = f"{len(texts):,} of its {n_present:,} values are distinct, such as {texts[0][:40]!r}"
    if np.median([len(text.split()) for text in texts[:1000]]) < MIN_FREE_TEXT_WORDS:
        return f"appears to be an identifier: {cause}. Drop the column."
    return (
        f"appears to be free text: {cause}. Drop the column, or replace it with token counts from "
        f"scikit-learn's vectorizer: `counts = CountVectorizer().fit_transform(X.pop({name!r})"
        ".fillna('')); X = X.join(pd.DataFrame.sparse.from_spmatrix(counts, X.index)"
        ".add_prefix('word '))`. Keep the vectorizer, to transform new rows."
    )
