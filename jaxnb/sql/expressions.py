"""Constructors of sqlglot expressions. User text becomes only literals and quoted identifiers."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from sqlglot import exp

Expression: TypeAlias = Any  # The base class of sqlglot's nodes differs between its versions.


def make_double(value: Any) -> Expression:
    """Return a literal with an exponent, without which DuckDB would parse it as a DECIMAL."""
    text = str(value + 0.0)  # The shortest text that identifies a float of its precision.
    return exp.Literal(this=text if "e" in text else f"{text}e0", is_string=False)


def make_column(table: str, name: str) -> Expression:
    """Return a qualified column. SQLite would read an unknown unqualified one as a string."""
    return exp.column(name, table, quoted=True)


def make_case(branches: Iterable[tuple[Expression, Expression]], default: Expression) -> Expression:
    ifs = [exp.If(this=condition, true=result) for condition, result in branches]
    return exp.Case(ifs=ifs, default=default) if ifs else default


def make_sum(terms: Sequence[Expression]) -> Expression:
    """Add `terms` in a balanced tree, because databases limit the depth of an expression."""
    if len(terms) == 1:
        return terms[0]
    left, right = make_sum(terms[: len(terms) // 2]), make_sum(terms[len(terms) // 2 :])
    return exp.Add(this=left, expression=exp.Paren(this=right) if len(terms) > 2 else right)


class Projection:
    """The columns of a SELECT, with names that are unique regardless of case."""

    def __init__(self) -> None:
        self.columns: dict[str, Expression] = {}  # The aliases, by their lowercase names.

    @staticmethod
    def from_names(table: str, names: Iterable[str]) -> "Projection":
        projection = Projection()
        for name in names:
            projection.add_column(name, make_column(table, name))
        return projection

    @property
    def names(self) -> list[str]:
        return [column.alias for column in self.columns.values()]

    def add_column(self, name: str, value: Expression) -> str:
        """Add `value`, and return its name, with a numeric suffix if `name` is in use."""
        alias, suffix = name, 1
        while not alias or alias.lower() in self.columns:
            alias, suffix = f"{name}_{suffix}", suffix + 1
        identifier = exp.to_identifier(alias, quoted=True)
        self.columns[alias.lower()] = exp.Alias(this=value, alias=identifier)
        return alias

    def build_select(self, source: Expression) -> Expression:
        columns = list(self.columns.values()) or [exp.convert(1).as_("one")]
        return exp.Select(expressions=columns).from_(source, copy=False)


def make_subquery(select: Expression, alias: str, dialect: str) -> Expression:
    # An OFFSET stops SQLite from evaluating a column again at each reference.
    if dialect == "sqlite":
        select = select.limit(-1, copy=False).offset(0, copy=False)
    return select.subquery(exp.to_identifier(alias, quoted=True), copy=False)
