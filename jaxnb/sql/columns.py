"""SQL expressions that normalize the input columns as `jaxnb.tables` does, and match levels."""

import datetime as dt
import sys
from collections.abc import Hashable, Sequence
from enum import Enum, auto
from functools import cache

import numpy as np
from sqlglot import exp, parse_one

from jaxnb.sql.expressions import Expression, make_case, make_double
from jaxnb.tables.calendar import EPOCH_WEEKDAY, LEVELS
from jaxnb.tables.dates import to_epoch_seconds
from jaxnb.tables.schema import Categories, Schema
from jaxnb.tables.time_zones import DAY, HOUR, TimeZone
from jaxnb.tables.values import (
    MAX_EXACT_INTEGER,
    decode_bytes,
    fold_text,
    to_category,
    to_match_key,
    to_number,
)

TRIMMED_TEXT = "NULLIF(TRIM(CAST(x AS TEXT)), '')"
DAYS = f"CAST(FLOOR(x / {DAY}) AS INT)"
# In DuckDB's dialect, the map from `x` to each `Encoding`, with NULL for a missing value; and that
# from a local Unix time `x` to the code of each calendar field.
TEMPLATES = {
    # A NaN fails the comparison, whether the database sorts it last or leaves it unordered.
    "NUMBER": f"CASE WHEN CAST(x AS DOUBLE) <= {sys.float_info.max} THEN CAST(x AS DOUBLE) END",
    "SECONDS": "EPOCH(x)",
    "TEXT": TRIMMED_TEXT,
    "LOWERCASE_TEXT": f"LOWER({TRIMMED_TEXT})",
    "hour": f"(CAST(FLOOR(x / {HOUR}) AS INT) % 24 + 24) % 24",
    "weekday": f"({DAYS} % 7 + {7 + EPOCH_WEEKDAY}) % 7",
    "month": f"MONTH(DATE_ADD(DATE '1970-01-01', INTERVAL ({DAYS}) DAY)) - 1",
}
# JULIANDAY resolves only milliseconds, so the fraction of a second is read from the ISO text.
FRACTION = "CAST('0' || SUBSTR(x, 20) AS REAL)"
# Text such as "n/a" is missing, but "1,010" must fail. SQLite has no function that raises an error,
# so an invalid JSON path carries the message.
REJECT_DIGITS = "WHEN x GLOB '*[0-9]*' THEN JSON_TYPE('0', 'not {}: ' || x)"
HAS_UTC_OFFSET = rf"REGEXP_MATCHES({TRIMMED_TEXT}, ':\d\d[.\d]* ?[Z+-]')"
DIALECT_TEMPLATES = {
    # SQLite has dynamic types, and stores timestamps as text.
    "sqlite": {
        "NUMBER": "CASE WHEN x = CAST(x AS REAL) OR TYPEOF(x) = 'integer' THEN CAST(x AS REAL) "
        f"{REJECT_DIGITS.format('a number')} END",
        "SECONDS": "CASE WHEN x GLOB '[0-9][0-9][0-9][0-9]-[0-9][0-9]-*' AND JULIANDAY(x) > 0 "
        f"THEN ROUND((JULIANDAY(x) - 2440587.5) * {DAY} - {FRACTION}) + {FRACTION} "
        f"{REJECT_DIGITS.format('an ISO 8601 date')} END",
        "month": "CAST(STRFTIME('%m', FLOOR(x), 'unixepoch') AS INTEGER) - 1",
    },
    # This accepts ISO text too. Only a value with an offset is cast to TIMESTAMPTZ, which would
    # read the others in the session's time zone.
    "duckdb": {
        "SECONDS": f"CASE WHEN {HAS_UTC_OFFSET} THEN EPOCH(CAST(x AS TIMESTAMPTZ)) "
        f"ELSE EPOCH(CAST({TRIMMED_TEXT} AS TIMESTAMP)) END"
    },
}


class Encoding(Enum):
    """The form in which a column is compared with its bins."""

    NUMBER = auto()
    SECONDS = auto()
    CALENDAR_CODE = auto()
    TEXT = auto()
    LOWERCASE_TEXT = auto()
    UNCHANGED = auto()  # Booleans, and integers that a double cannot represent.


def select_encoding(schema: Schema, column: int) -> Encoding:
    if column in schema.calendar_by_column:
        return Encoding.CALENDAR_CODE
    if (categories := schema.categories_by_column.get(column)) is None:
        return Encoding.SECONDS if column in schema.dates else Encoding.NUMBER
    if categories.intervals and is_binned(categories):
        return Encoding.SECONDS if categories.intervals.is_date else Encoding.NUMBER
    values = [value for _, value in categories.iterate_original_values() if value is not None]
    if all(isinstance(value, dt.date | np.datetime64) for value in values):
        return Encoding.SECONDS if values else Encoding.TEXT
    if not any(isinstance(level, str) for level in categories.values):
        is_exact = all(
            not isinstance(level, int) or (type(level) is int and abs(level) <= MAX_EXACT_INTEGER)
            for level in categories.values
        )
        return Encoding.NUMBER if is_exact else Encoding.UNCHANGED
    folded_levels = {fold_text(str(level)) for level in categories.non_missing_levels}
    has_case_variants = len(folded_levels) < len(categories.non_missing_levels)
    return Encoding.TEXT if has_case_variants else Encoding.LOWERCASE_TEXT


def is_binned(categories: Categories) -> bool:
    """Whether the levels are `pandas.cut` intervals. A database has the unbinned values instead."""
    values = (value for _, value in categories.iterate_original_values() if value is not None)
    return categories.intervals is not None and all(hasattr(value, "closed") for value in values)


def encode_input(schema: Schema, column: int, value: Expression, dialect: str) -> Expression:
    """Convert the `value` of an input `column` to its encoding."""
    encoding = select_encoding(schema, column)
    if encoding is Encoding.UNCHANGED:
        return value
    return fill_template(encoding.name, value, dialect)


def derive_calendar_code(
    schema: Schema, column: int, seconds: Expression, dialect: str
) -> Expression:
    """Compute the calendar `column` from the encoded timestamp `seconds`."""
    calendar_column = schema.calendar_by_column[column]
    local_seconds = add_utc_offset(seconds, schema.get_time_zone(calendar_column.source))
    return fill_template(calendar_column.field, local_seconds, dialect)


def fill_template(name: str, value: Expression, dialect: str) -> Expression:
    tree = parse_template(name, dialect).copy()
    for placeholder in list(tree.find_all(exp.Column)):
        placeholder.replace(value.copy())
    return tree


@cache
def parse_template(name: str, dialect: str) -> Expression:
    if template := DIALECT_TEMPLATES.get(dialect, {}).get(name):
        return parse_one(template, dialect)
    return parse_one(TEMPLATES[name], "duckdb")


def add_utc_offset(seconds: Expression, zone: TimeZone) -> Expression:
    """Convert Unix time to local time, without depending on the database's time zone tables."""

    def search_offsets(start: int, stop: int) -> Expression:
        if stop - start == 1:
            return exp.convert(zone.offsets[start])
        middle = (start + stop) // 2
        is_earlier = seconds < zone.transitions[middle - 1]
        return make_case(
            [(is_earlier, search_offsets(start, middle))], search_offsets(middle, stop)
        )

    return exp.Paren(this=seconds + search_offsets(0, len(zone.offsets)))


class LevelMatcher:
    """Builds the conditions that one encoded column has one of several levels."""

    def __init__(self, schema: Schema, column: int, value: Expression) -> None:
        self.value, self.encoding = value, select_encoding(schema, column)
        self.calendar_column = schema.calendar_by_column.get(column)
        categories = schema.categories_by_column.get(column)
        self.binned_categories = categories if categories and is_binned(categories) else None

    def match_levels(self, levels: Sequence[Hashable]) -> Expression:
        """`levels` are training values or special values, with None for a missing value."""
        present = [level for level in levels if level is not None]
        conditions = [self.value.is_(exp.null())] if len(present) < len(levels) else []
        if self.binned_categories:
            conditions += [self.match_interval(self.binned_categories, level) for level in present]
        elif present:
            literals = [literal for level in present for literal in self.list_literals(level)]
            conditions.append(exp.In(this=self.value.copy(), expressions=literals))
        return exp.or_(*conditions, copy=False)

    def match_interval(self, categories: Categories, level: Hashable) -> Expression:
        intervals: Expression = categories.intervals
        (index,) = np.flatnonzero(intervals.codes == categories.encode(level))
        low, high = (
            make_double(np.clip(ends[index], -sys.float_info.max, sys.float_info.max))
            for ends in (intervals.low, intervals.high)
        )
        return exp.and_(
            self.value >= low if intervals.includes_low[index] else self.value > low,
            self.value <= high if intervals.includes_high[index] else self.value < high,
        )

    def list_literals(self, level: Hashable) -> list[Expression]:
        """The literals of the forms that `level` can have in the encoded column."""
        if self.calendar_column:
            return [exp.convert(LEVELS[self.calendar_column.field].index(level))]
        if self.encoding is Encoding.SECONDS:
            return [make_double(to_epoch_seconds(level))]
        if self.encoding is Encoding.NUMBER:
            number = float(to_number(level) or 0)
            # A fraction also matches its rounding in a float32 column.
            rounded = number if number.is_integer() else float(np.float32(number))
            return list(map(make_double, dict.fromkeys([number, rounded])))
        if self.encoding is Encoding.UNCHANGED:
            return [exp.convert(to_category(level))]
        texts = [str(decode_bytes(level)).strip(" "), str(to_category(level))]
        if self.encoding is Encoding.TEXT:
            return list(map(exp.Literal.string, dict.fromkeys(texts)))
        if texts[1].lower() in ("true", "false"):  # SQLite stores booleans as integers.
            texts.append(str(to_match_key(texts[1])))
        # Databases differ in the lowercase of other characters than ASCII.
        return [
            exp.Literal.string(text) if text.isascii() else exp.Lower(this=exp.Literal.string(text))
            for text in dict.fromkeys(text.lower() if text.isascii() else text for text in texts)
        ]
