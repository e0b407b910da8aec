"""Assemble the query: nested SELECTs encode the inputs, sum the terms and apply the link."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from sqlglot import Dialect, ErrorLevel, exp

from jaxnb.backend.progress import show_progress
from jaxnb.inspection.additive_bins import MergedTerm, merge_term_tables
from jaxnb.inspection.additive_terms import Term, average_bias
from jaxnb.inspection.model_structure import read_additive_params
from jaxnb.model.description import format_count
from jaxnb.model.params import Params, ParamsLike
from jaxnb.sql.columns import derive_calendar_code, encode_input
from jaxnb.sql.expressions import (
    Expression,
    Projection,
    make_column,
    make_double,
    make_subquery,
    make_sum,
)
from jaxnb.sql.terms import ColumnLookup, build_term
from jaxnb.tables.schema import Schema
from jaxnb.tables.targets import NumericTarget
from jaxnb.tables.values import find_conflicting_spellings, format_values

SOURCE, INPUTS, LOGITS = "t", "x", "z"  # The aliases of the table and of the subqueries.
MAX_TABLE_NAME_PARTS = 3


@show_progress
def export(
    params: ParamsLike,
    table_name: str | Sequence[str],
    dialect: str = "duckdb",
    *,
    keep_columns: str | Sequence[str] = (),
    offset_column: str | Sequence[str] | None = None,
) -> str:
    """Return a SELECT statement that scores each row of a table with an additive model.

    Args:
        params: A model fitted with `additive()`.
        table_name: The table or view, such as "loans" or "risk.loans". Pass a tuple of its parts
            if one contains a dot. It needs the columns that the model's terms use.
        dialect: A dialect of sqlglot, such as "duckdb", "sqlite" or "postgres".
        keep_columns: Columns to copy to the result, such as a primary key.
        offset_column: For a model that was fitted with an offset, the column that has it; by
            default "offset". More than two classes need one column each.

    Returns:
        SQL text. For two classes, the result has the columns `logit` and `probability`, both of the
        second class. For more, it has `logit_<label>` and `probability_<label>`, and for a numeric
        target, `prediction`.

    Examples:
        >>> import jax, jaxnb, sqlite3
        >>> X, y = [{"calls": n} for n in (0, 0, 0, 4, 4, 4)], [0, 0, 0, 1, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.additive())
        >>> database = sqlite3.connect(":memory:")
        >>> _ = database.execute("CREATE TABLE customers AS SELECT 4 AS calls")
        >>> logit, probability = database.execute(export(params, "customers", "sqlite")).fetchone()
        >>> print(abs(probability - jaxnb.posterior(params, X)[-1, 1]) < 1e-6)
        True
        >>> database.close()
    """
    params = read_additive_params("sql.export", params)
    schema, sql_dialect = params.schema, read_dialect(dialect)
    table, dialect = read_table(table_name), type(sql_dialect).__name__.lower()
    keep_columns = read_column_names("keep_columns", keep_columns)
    offset_columns = read_offset_columns(schema, offset_column)
    terms = {
        term: merged
        for term, merged in merge_term_tables(params).items()
        if merged.list_table_indices()
    }
    columns = sorted({column for term in terms for column in term})

    inputs = Projection()
    copied_names, offsets = (
        [inputs.add_column(name, make_column(SOURCE, name)) for name in names]
        for names in (keep_columns, offset_columns)
    )
    select, encoded = select_encoded_columns(schema, columns, table, inputs, dialect)
    lookups = {j: ColumnLookup(params, j, make_column(INPUTS, encoded[j])) for j in columns}

    sums, logits = Projection.from_names(INPUTS, copied_names), []
    for index, addends in enumerate(list_logit_addends(params, terms, lookups)):
        addends += [make_column(INPUTS, name) for name in offsets[index : index + 1]]
        logits.append(make_column(LOGITS, sums.add_column("logit", make_sum(addends))))
    select = sums.build_select(make_subquery(select, INPUTS, dialect))

    outputs = Projection.from_names(LOGITS, copied_names)
    copied_by_lowercase = {name.lower(): name for name in copied_names}
    for name, value in list_outputs(params, logits):
        if conflict := copied_by_lowercase.get(name.lower()):
            raise ValueError(
                f"keep_columns has {conflict!r}, which is the name of a result column. Rename it "
                "in a view, or omit it."
            )
        outputs.add_column(name, value)
    select = outputs.build_select(make_subquery(select, LOGITS, dialect))
    return str(select.sql(sql_dialect, copy=False, pretty=True, unsupported_level=ErrorLevel.RAISE))


def read_dialect(dialect: Any) -> Dialect:
    try:
        return Dialect.get_or_raise(dialect)
    except ValueError:
        raise ValueError(
            f"dialect is {dialect!r}. Pass a dialect of sqlglot, such as 'duckdb', 'sqlite' or "
            "'postgres'."
        ) from None


def read_table(table_name: Any) -> Expression:
    parts = table_name.split(".") if isinstance(table_name, str) else table_name
    is_valid = isinstance(parts, list | tuple) and 1 <= len(parts) <= MAX_TABLE_NAME_PARTS
    if not is_valid or not all(isinstance(part, str) and part for part in parts):
        raise ValueError(
            f"table_name is {table_name!r}. Pass a name such as 'loans' or 'risk.loans', or a "
            "tuple of up to three non-empty parts."
        )
    table, database, catalog = [*parts[::-1], None, None][:MAX_TABLE_NAME_PARTS]
    alias = exp.to_identifier(SOURCE, quoted=True)
    return exp.table_(table, database, catalog, quoted=True, alias=alias)


def read_column_names(argument: str, names: Any) -> list[str]:
    result = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in result):
        raise ValueError(f"{argument} is {names!r}. Pass a column name, or a list of them.")
    return result


def read_offset_columns(schema: Schema, offset_column: Any) -> list[str]:
    if not schema.has_offset:
        if offset_column is not None:
            raise ValueError(
                f"offset_column is {offset_column!r}, but the model was fitted without an offset. "
                "Omit offset_column."
            )
        return []
    names = read_column_names("offset_column", "offset" if offset_column is None else offset_column)
    if len(names) != schema.n_logits:
        raise ValueError(
            f"offset_column is {offset_column!r}, but the model needs "
            f"{format_count(schema.n_logits, 'offset column')}. Pass one column name, or one per "
            "class in sorted order if there are more than two classes."
        )
    return names


def select_encoded_columns(
    schema: Schema, columns: list[int], table: Expression, inputs: Projection, dialect: str
) -> tuple[Expression, dict[int, str]]:
    """Select `inputs` and the encoded `columns` from `table`. Also return each column's alias."""
    source_columns = schema.source_columns.tolist()
    names = {source_columns[j]: str(schema.get_name(source_columns[j])) for j in columns}
    if conflicts := find_conflicting_spellings(names.values(), str.lower):
        raise ValueError(
            f"The model has the columns {format_values(conflicts)}, but SQL names are not "
            "case-sensitive. Rename one of them, and fit again."
        )
    aliases = {
        j: inputs.add_column(name, encode_input(schema, j, make_column(SOURCE, name), dialect))
        for j, name in names.items()
    }
    select = inputs.build_select(table)
    if not (calendar_columns := [j for j in columns if j in schema.calendar_by_column]):
        return select, aliases
    derived = Projection.from_names(INPUTS, inputs.names)
    for j in calendar_columns:
        seconds = make_column(INPUTS, aliases[source_columns[j]])
        code = derive_calendar_code(schema, j, seconds, dialect)
        aliases[j] = derived.add_column(str(schema.get_name(j)), code)
    return derived.build_select(make_subquery(select, INPUTS, dialect)), aliases


def list_logit_addends(
    params: Params, terms: dict[Term, MergedTerm], lookups: dict[int, ColumnLookup]
) -> list[list[Expression]]:
    """For each logit, its bias and the score of each term."""
    return [
        [make_double(value), *(build_term(lookups, *item, logit) for item in terms.items())]
        for logit, value in enumerate(average_bias(params))
    ]


def list_outputs(params: Params, logits: list[Expression]) -> list[tuple[str, Expression]]:
    """The name and the value of each result column."""
    target = params.schema.target
    if isinstance(target, NumericTarget):
        return [("prediction", logits[0] if target.link == "identity" else exp.Exp(this=logits[0]))]
    class_logits = [exp.convert(0), *logits] if len(logits) == 1 else logits
    # A class with a prior of 0 has no probability, whatever its logit.
    priors = np.asarray(params.model.ensembles[0].members.prior)
    possible_classes = np.flatnonzero(priors.any(0)).tolist()

    def build_probability(k: int) -> Expression:
        """1 / Σ_j exp(logit_j - logit_k), which tends to 0 where the standard softmax overflows."""
        if k not in possible_classes:
            return make_double(0)
        odds = [exp.Exp(this=class_logits[j] - class_logits[k]) for j in possible_classes if j != k]
        total = exp.Paren(this=make_sum([make_double(1), *odds]))
        return exp.Div(this=make_double(1), expression=total, typed=True)

    if len(logits) == 1:
        return [("logit", logits[0]), ("probability", build_probability(1))]
    return [
        *((f"logit_{label}", logits[k]) for k, label in enumerate(target.values)),
        *((f"probability_{label}", build_probability(k)) for k, label in enumerate(target.values)),
    ]
