"""Validate and encode one batch, extending the previous batches' classes and levels."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnb.backend.arrays import AnyArray, reject_gradient
from jaxnb.core.config import Config
from jaxnb.model.description import get_display_name
from jaxnb.tables.columns import is_categorical
from jaxnb.tables.conversion import check_finite, find_names, match_columns, read_matrix
from jaxnb.tables.inference import (
    find_declared_likelihoods,
    find_observed_values,
    infer_column_type,
    infer_schema,
    sort_levels,
)
from jaxnb.tables.labels import (
    Labels,
    check_spelling,
    factorize_labels,
    find_label_codes,
    merge_spellings,
    read_vector,
    sort_labels,
    unwrap_single_column,
)
from jaxnb.tables.schema import Categories, Schema
from jaxnb.tables.sources import Table, open_table
from jaxnb.tables.values import format_values, is_missing_marker, to_category, to_match_key
from jaxnb.tables.vectors import check_index_alignment, check_weights, find_retained_rows
from jaxnb.training.arguments import Examples, check_limits, densify_if_needed, read_examples

LABEL_COLUMN = -1  # The pseudo-index of y in `guessed`.
DATE_ORDER_CONFLICT = (
    "dates in the order {} in one batch and {} in another. Convert it to a datetime dtype, or use "
    "the ISO format, as in 2024-01-31."
)
DECIMAL_MARK_CONFLICT = (
    "the decimal mark {!r} in one batch and {!r} in another. Convert it to a numeric dtype."
)


class Description(NamedTuple):
    """The schema of some rows, and the column information needed to merge it with another."""

    schema: Schema
    guessed: tuple[int, ...]
    present_counts: np.ndarray  # The number of non-missing values in each column.

    def has_only_missing_markers(self, column: int) -> bool:
        """Whether all inferred levels of `column` are markers such as "n/a".

        They become missing values if a later batch has numbers or dates in that column.
        """
        categories = self.schema.categories_by_column.get(column)
        return bool(
            categories and column in self.guessed and all(map(is_missing_marker, categories.values))
        )

    def get_known_likelihoods(self) -> dict[int, Hashable]:
        """Return the likelihoods that the observed values have determined, by column."""
        observed = np.flatnonzero(self.present_counts).tolist()
        likelihoods = self.schema.likelihoods
        return {j: likelihoods[j] for j in observed if not self.has_only_missing_markers(j)}


class Batch(NamedTuple):
    """The rows of positive weight with unscaled weights, in a schema that extends the stream's."""

    examples: Examples
    guessed: tuple[int, ...]


def read_batch(
    cfg: Config, previous: Description | None, X: Any, y: Any, sample_weight: Any
) -> Batch | None:
    """Encode a batch, or return None if it has no row of positive weight."""
    if isinstance(X, list | tuple) and not X and not len(y):
        return None
    check_index_alignment(X, y=y, sample_weight=sample_weight)
    table = open_table(X)
    n_rows = table.shape[0]
    weight = np.ones(n_rows) if sample_weight is None else check_weights(sample_weight, n_rows)
    if not weight.any():
        read_vector(y, "y", n_rows)
        return None
    if table.shape[1] == 0:
        raise ValueError("X has no columns. Pass at least one column.")
    retained_rows = find_retained_rows(weight)
    labels, codes = read_batch_labels(y, n_rows, retained_rows, cfg.n_classes)

    known = {}
    if previous is not None:
        table, known = align_columns(table, previous.schema), previous.get_known_likelihoods()
    schema, factorized = infer_schema(
        table, labels, cfg.likelihood, retained_rows, cfg.n_levels, known
    )
    schema = expand_levels(schema, cfg.n_levels)
    guessed = find_guessed_columns(table, y, schema, factorized, cfg)
    if previous is None:
        check_limits(schema, cfg)
    else:
        present_counts = np.full(schema.n_columns, float(n_rows))
        for column, values in factorized.items():
            _, present_counts[column] = find_observed_values(values, retained_rows)
        # Known columns keep their types, and `read_matrix` rejects any values that conflict.
        present_counts[[j for j in known if j not in schema.categories_by_column]] = 0
        decimal_marks = dict(schema.decimal_marks) | dict(previous.schema.decimal_marks)
        schema = replace(schema, decimal_marks=tuple(sorted(decimal_marks.items())))
        schema, guessed = join_schemas(previous, Description(schema, guessed, present_counts), cfg)
        if schema.labels != labels:
            codes = find_label_codes(labels.values, schema.labels.values).take(codes)
    try:
        matrix = read_matrix(table, schema, factorized)
    except ValueError as error:
        advice = " If the first batches implied the wrong column type, declare it in likelihood."
        raise ValueError(f"{error}{advice if known else ''}") from None
    matrix = densify_if_needed(matrix, schema, cfg)
    if retained_rows is not None:
        check_finite(matrix, schema)
        matrix, codes, weight = matrix[retained_rows], codes[retained_rows], weight[retained_rows]
    return Batch(Examples(matrix, codes, weight, None, schema), guessed)


def read_batch_labels(
    y: Any, n_rows: int, retained_rows: np.ndarray | None, n_classes: int | None
) -> tuple[Labels, AnyArray]:
    """Factorize `y`. A subset of 0..n_classes-1 is expanded, so that shapes stay constant."""
    labels, codes = factorize_labels(y, n_rows, retained_rows, n_classes=None)
    if n_classes and set(labels.values) < set(range(n_classes)) and "b" not in labels.dtype:
        return factorize_labels(y, n_rows, retained_rows, n_classes)
    return labels, codes


def find_guessed_columns(
    table: Table, y: Any, schema: Schema, candidates: Iterable[int], cfg: Config
) -> tuple[int, ...]:
    """Return `LABEL_COLUMN` and the nominal `candidates`, unless a dtype or `cfg` declares them."""
    likelihood = cfg.likelihood
    declared = find_declared_likelihoods(table, likelihood) if isinstance(likelihood, tuple) else {}
    guessed = [] if is_categorical(unwrap_single_column(y)) else [LABEL_COLUMN]
    for column in candidates:
        is_declared = column in declared or likelihood == "nominal"
        if column in schema.categories_by_column and not (
            is_declared or is_categorical(table.get_column(column))
        ):
            guessed.append(column)
    return tuple(guessed)


def expand_levels(schema: Schema, n_levels: int | None) -> Schema:
    if n_levels is None:
        return schema
    codes = tuple(range(n_levels))
    expanded = (
        c.replace_levels(codes) if set(c.values) < set(codes) else c for c in schema.categories
    )
    return replace(schema, categories=tuple(expanded))


def read_traced_batch(
    cfg: Config, schema: Schema | None, X: Any, y: Any, sample_weight: Any
) -> Batch:
    """Encode a traced batch. Its values cannot be inspected, so `schema` cannot be extended."""
    if cfg.n_classes is None or (schema and schema.labels.values != tuple(range(cfg.n_classes))):
        raise ValueError(
            f"The classes of a traced stream cannot be inferred (n_classes={cfg.n_classes}). "
            "Pass n_classes to the preset, with labels 0..n_classes-1."
        )
    gradient_error = "A stream has no gradient. Use jaxnb.fit, which is differentiable."
    X, sample_weight = (
        reject_gradient(gradient_error, argument) for argument in (X, sample_weight)
    )
    matrix, codes = jax.device_put((jnp.asarray(X), jnp.asarray(y)))
    examples = read_examples(matrix, codes, cfg, sample_weight)
    if schema is not None:
        examples = examples._replace(matrix=read_matrix(open_table(matrix), schema), schema=schema)
    # Undo the normalization of the weights, which must be comparable across batches.
    scale = 1 if sample_weight is None else jnp.asarray(sample_weight, examples.weight.dtype).max()
    weight = jnp.where(scale == 0, 0, examples.weight * scale)
    matrix = jnp.asarray(examples.matrix)
    return Batch(examples._replace(matrix=matrix, weight=weight, is_masked=False), ())


def align_columns(table: Table, schema: Schema) -> Table:
    """Reorder and rename the columns of `table` to match `schema`."""
    matched, column_indices = match_columns(table, schema)
    if table.names and schema.names and table.names != schema.names:
        matched_indices = [j for j in find_names(table.names, schema.names) if j is not None]
        check_no_extra_columns(np.delete(np.fromiter(table.names, object), matched_indices))
    return matched.select_columns(column_indices, schema.names)


def check_no_extra_columns(extra_names: np.ndarray) -> None:
    if len(extra_names):
        raise ValueError(
            f"X has the columns {format_values(extra_names)}, which are not in earlier batches. "
            "Drop these columns, or add them to every batch, with NaN or None for unknown values."
        )


def join_schemas(a: Description, b: Description, cfg: Config) -> tuple[Schema, tuple[int, ...]]:
    """Return the merged schema and guessed columns of `a` and `b`, validated as in `fit`."""
    first, second = a.schema, b.schema
    guessed = tuple(sorted({*a.guessed, *b.guessed}))
    if first == second:
        pairs = zip(first.categories, second.categories, strict=True)
        merged = tuple(merge_original_values(left, left, right) for left, right in pairs)
        if any(new is not old for new, old in zip(merged, first.categories, strict=True)):
            return replace(first, categories=merged), guessed
        return first, guessed
    if (first.names, first.n_columns) != (second.names, second.n_columns):
        left, right = (format_values(s.names or range(s.n_columns)) for s in (first, second))
        raise ValueError(
            f"The batches or partitions have different columns: {left} and {right}. "
            "Use the same columns in every batch."
        )
    likelihoods, categories, dates = [], [], []
    for column in range(first.n_columns):
        likelihood, is_date = join_column_types(a, b, column)
        likelihoods.append(likelihood)
        if is_date:
            dates.append(column)
        if likelihood == "nominal":
            categories.append(join_nominal_column(a, b, column, column in guessed))
    labels = join_labels(first.labels, second.labels, LABEL_COLUMN in guessed)
    fields = tuple(likelihoods), tuple(categories), tuple(dates), labels
    schema = Schema(
        first.names,
        *fields,
        join_value_formats(first, second, "date_orders", DATE_ORDER_CONFLICT),
        join_value_formats(first, second, "decimal_marks", DECIMAL_MARK_CONFLICT),
    )
    check_limits(schema, cfg)
    return schema, guessed


def join_column_types(a: Description, b: Description, column: int) -> tuple[Hashable, bool]:
    """Return (likelihood, is_date) for `column`, ignoring `a` or `b` if it has no values."""
    observed = [part for part in (a, b) if part.present_counts[column]] or [a]
    informative = [part for part in observed if not part.has_only_missing_markers(column)]
    schemas = [part.schema for part in informative or observed[:1]]
    types = [(schema.likelihoods[column], column in schema.dates) for schema in schemas]
    if types[0] != types[-1]:
        left, right = (describe_column_type(schema, column) for schema in schemas)
        raise ValueError(
            f"Column {a.schema.get_name(column)!r} is {left} in one batch and {right} in another. "
            "Use the same dtype in every batch, or declare the column in likelihood."
        )
    return types[0]


def join_nominal_column(
    a: Description, b: Description, column: int, is_guessed: bool
) -> Categories:
    name = a.schema.get_name(column)
    mappings = a.schema.categories_by_column, b.schema.categories_by_column
    categories = [mapping[column] for mapping in mappings if column in mapping]
    first, last = categories[0], categories[-1]
    joined = join_categories(name, first, last)
    if is_guessed and joined != first:
        n_present = a.present_counts[column] + b.present_counts[column]
        check_nominal_type(name, joined.values, n_present)
    return merge_original_values(joined, first, last)


def describe_column_type(schema: Schema, column: int) -> str:
    if categories := schema.categories_by_column.get(column):
        return f"nominal ({format_values(categories.values[::-1], 3)})"
    return "dates" if column in schema.dates else get_display_name(schema.likelihoods[column])


def join_value_formats(
    a: Schema, b: Schema, field_name: str, conflict_message: str
) -> tuple[tuple[int, str], ...]:
    """Merge the (column, format) pairs in `field_name`. The message takes two conflicting ones."""
    formats = dict(getattr(a, field_name))
    for column, value_format in getattr(b, field_name):
        if formats.setdefault(column, value_format) != value_format:
            conflict = conflict_message.format(formats[column], value_format)
            raise ValueError(f"Column {a.get_name(column)!r} has {conflict}")
    return tuple(sorted(formats.items()))


def merge_original_values(joined: Categories, a: Categories, b: Categories) -> Categories:
    """Record the original values of `a` and `b` in `joined`, which has the levels of both."""
    if joined.original_values == a.original_values == b.original_values:
        return joined
    return joined.record_original_values(
        [*a.iterate_original_values(), *b.iterate_original_values()]
    )


def join_categories(name: Hashable, a: Categories, b: Categories) -> Categories:
    """Merge the levels of `a` and `b`. An ordering is kept if it includes all levels of both."""
    for superset, other in ((a, b), (b, a)):
        if superset.ordered and set(other.values) <= set(superset.values):
            return superset
    return Categories(a.column, join_levels(name, a.values, b.values))


def join_levels(
    name: Hashable, a: tuple[Hashable, ...], b: tuple[Hashable, ...]
) -> tuple[Hashable, ...]:
    """Return the union of the levels `a` and `b`, matching numbers to equivalent text.

    A file reader may parse the code 1 as a number in one batch and as text in the next.
    """
    if set(b) <= set(a):
        return a
    texts: dict[Hashable, list[str]] = {}
    for text in sorted(value for value in {*a, *b} if isinstance(value, str)):
        texts.setdefault(to_match_key(text), []).append(text)
    levels = []
    for value in (*a, *b):
        spellings = [] if isinstance(value, str) else texts.get(to_match_key(value), [])
        if len(spellings) > 1:
            raise ValueError(
                f"Column {name!r} has {value!r}, which matches several levels: "
                f"{format_values(spellings)}. Read the column as text in every batch."
            )
        levels += [] if spellings else [value]
    return sort_levels(map(to_category, levels))


def join_labels(a: Labels, b: Labels, merge_variants: bool) -> Labels:
    values = sort_labels(np.fromiter({*a.values, *b.values}, object))
    if merge_variants:
        for part in (a, b):  # Classes from a categorical dtype cannot be merged after counting.
            check_spelling(part.values)
        values = sort_labels(merge_spellings(values))
        check_spelling(values)
    dtype = (
        a.dtype if a.dtype == b.dtype else np.concatenate([a.to_array(), b.to_array()]).dtype.str
    )
    return Labels(tuple(np.fromiter(values, dtype, len(values)).tolist()), dtype)


def check_nominal_type(name: Hashable, values: tuple[Hashable, ...], n_present: float) -> None:
    has_text = any(isinstance(value, str) for value in values)
    if has_text and (kind := infer_column_type(name, list(values), int(n_present))) != "nominal":
        raise ValueError(
            f"Column {name!r} was inferred as nominal from earlier batches, but is now inferred "
            f"as {kind}. Pass likelihood={{{name!r}: 'nominal'}} or 'gaussian', or convert its "
            "dtype."
        )
