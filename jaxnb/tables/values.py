"""Missing-value detection, parsing and normalization of individual table values."""

import ast
import datetime as dt
import math
import re
import unicodedata
from collections.abc import Callable, Hashable
from contextlib import suppress
from decimal import Decimal
from itertools import filterfalse
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxnb.tables.dates import to_epoch_seconds

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]?[iI]nf(inity)?")
# Matches a number with a decimal comma, grouped digits, a currency, a percent sign or brackets.
FORMATTED_NUMBER = re.compile(r"[(<>~+−$€£¥\s-]*\d[\d.,'’\s]*[%$€£¥)−\s-]*")
MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
LOCAL_DATE = re.compile(
    rf"(\d{{1,4}}([./-]\d{{1,2}}[./-]|[ ./-]+{MONTH}[ ,./-]+)|{MONTH} \d{{1,2}},? )"
    rf"\d{{1,4}}([T ,].*)?"
)
BOOLEAN_TEXTS = {"false": 0, "true": 1}
TIME_OF_DAY = re.compile(
    r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?([ap]m)?", re.IGNORECASE
)
EXCEL_ERRORS = ("#n/a", "#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!", "#spill!")
MISSING_MARKERS = frozenset(["?", "na", "n/a", "<na>", "nan", "nat", "null", "\\n", *EXCEL_ERRORS])
# These markers can also denote 0, so they are not treated as missing values.
AMBIGUOUS_MISSING_MARKERS = frozenset(["-", "--", "—", ".", "none"])
INTERVAL = re.compile(r"[(\[][^ ,]+, [^ ,]+[)\]]")
ZERO_WIDTH_CHARACTERS = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
NUMBER_TYPES = frozenset([float, int, Decimal, np.float64, np.float32, np.int64, np.int32])
MAX_EXACT_INTEGER = 2**53  # Larger integers are not all distinct in float64.
UTC_EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


class Factorized(NamedTuple):
    """A dictionary-encoded column, so that each distinct value is processed once."""

    distinct: Any  # A sequence of the distinct values.
    codes: np.ndarray  # Each row's index into `distinct`.

    def find_first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))


def factorize_values(values: np.ndarray) -> Factorized:
    if values.shape == (1,) and isinstance(values[0], Hashable):
        return Factorized(values, np.zeros(1, np.intp))
    if values.dtype.kind in "biu" and len(values) and 0 <= values.min() <= values.max() < 2**16:
        # For small integers, `bincount` is much faster than sorting.
        codes = values.astype(np.intp, copy=False)
        is_observed = np.bincount(codes) > 0
        codes = codes if is_observed.all() else (is_observed.cumsum() - 1).take(codes)
        return Factorized(np.flatnonzero(is_observed).astype(values.dtype), codes)
    if values.dtype.kind not in "OT":
        distinct = np.unique(values)
        return Factorized(distinct, np.searchsorted(distinct, values))
    items = values.tolist()
    code_by_value = {value: code for code, value in enumerate(dict.fromkeys(items))}
    if len(code_by_value) == len(items):
        return Factorized(values, np.arange(len(items)))
    codes = np.fromiter(map(code_by_value.__getitem__, items), np.int32, len(items))
    return Factorized(np.fromiter(code_by_value, object, len(code_by_value)), codes)


def are_numbers(values: np.ndarray) -> bool:
    """Whether the object array `values` contains a number, and only numbers, None or NaN."""
    if type(next(filterfalse(is_missing, values), None)) not in NUMBER_TYPES:
        return False
    return set(map(type, values.tolist())) <= NUMBER_TYPES | {type(None)}


def are_times(values: Any) -> bool:
    """Whether `values` is a datetime64 or timedelta64 array, which converts without a loop."""
    return isinstance(values, np.ndarray) and values.dtype.kind in "Mm"


def is_missing(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value.strip()
    # `value != value` is True for NaN and NaT, and is NA for pandas' NA.
    differs = value != value
    return value is None or not isinstance(differs, bool | np.bool_) or bool(differs)


def is_missing_marker(value: Any) -> bool:
    """Whether `value` is text such as "n/a", which means missing in a numeric or date column."""
    return isinstance(value, str) and (value.strip().lower() in MISSING_MARKERS or value == "None")


def decode_bytes(value: Any) -> Any:
    """Decode `value` if it is bytes; otherwise return it unchanged."""
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


def to_number(value: Any) -> float | None:
    if isinstance(value, str):
        return float(value) if NUMBER.fullmatch(value.strip()) else parse_time_of_day(value.strip())
    if isinstance(value, dt.timedelta | np.timedelta64):
        return (
            value / np.timedelta64(1, "s")
            if isinstance(value, np.generic)
            else value.total_seconds()
        )
    if isinstance(value, dt.time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    return float(value) if isinstance(value, Real | Decimal | np.bool_) else None


def parse_time_of_day(text: str) -> float | None:
    """Return the seconds since midnight, or None if `text` is not a time of day."""
    if not (match := TIME_OF_DAY.fullmatch(text)):
        return None
    hour, minute, second, meridiem = match.groups("")
    hours = int(hour) % 12 + 12 * (meridiem.lower() == "pm") if meridiem else int(hour)
    return 3600 * hours + 60 * int(minute) + float(second or 0)


def to_category(value: Any) -> Hashable:
    """Normalize `value` to stripped text, a boolean, or a number (an int if it is integral)."""
    if isinstance(value, str | bytes):
        return normalize_category_text(str(decode_bytes(value)))
    if isinstance(value, bool | np.bool_):
        return bool(value)
    # Each library formats durations differently.
    if isinstance(value, dt.timedelta | np.timedelta64):
        value = to_number(value)
    if isinstance(value, Real):
        return int(value) if math.isfinite(value) and value == int(value) else float(value)  # type: ignore[call-overload]
    if isinstance(value, dt.date | np.datetime64):
        return (UTC_EPOCH + dt.timedelta(seconds=to_epoch_seconds(value) or 0)).isoformat()
    return normalize_category_text(str(value))


def normalize_category_text(text: str) -> str:
    """Remove formatting that depends on the dtype: b'sun' becomes sun.

    Likewise, the interval (0.0, 40.0] becomes (0, 40].
    """
    if text.startswith("b'") and text.endswith("'"):
        with suppress(SyntaxError, ValueError):
            text = str(decode_bytes(ast.literal_eval(text)))
    text = normalize_text(text)
    return re.sub(r"\.0(?=[,)\]])", "", text) if INTERVAL.fullmatch(text) else text


def normalize_text(text: str) -> str:
    """Apply Unicode NFC, strip `text`, and collapse each run of whitespace to one space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def fold_text(text: str) -> str:
    """Remove differences of case, whitespace and Unicode form, such as full-width letters."""
    return " ".join(
        unicodedata.normalize("NFKC", text).translate(ZERO_WIDTH_CHARACTERS).casefold().split()
    )


def to_match_key(category: Hashable) -> Hashable:
    """Return a key that is equal for equivalent forms of `category`.

    Examples are "YES" and "yes", "01" and 1, and "TRUE" and True.
    """
    category = fold_text(category) if isinstance(category, str) else category
    if (boolean := BOOLEAN_TEXTS.get(str(category).casefold())) is not None:
        return boolean
    if isinstance(category, str) and category.isdecimal():
        return int(category)
    if (number := to_number(category)) is not None:
        # Round to float32 precision, in case the training or query column was downcast.
        return int(number) if number.is_integer() else f"{number:.7g}"
    seconds = to_epoch_seconds(str(category).upper())
    return category if seconds is None else ("date", seconds)


def find_conflicting_spellings(values: Any, fold: Callable[[str], str] = fold_text) -> list[str]:
    """Return the first group of strings in `values` that are equal after `fold`."""
    spellings: dict[str, list[str]] = {}
    for value in map(decode_bytes, values):
        if isinstance(value, str):
            spellings.setdefault(fold(value), []).append(str(value))
    return next((sorted(group) for group in spellings.values() if len(group) > 1), [])


def format_values(values: Any, max_count: int = 6) -> str:
    values = [v.item() if isinstance(v, np.generic) else v for v in values]
    suffix = f" and {len(values) - max_count:,} more" if len(values) > max_count else ""
    return ", ".join(repr(value)[:80] for value in values[:max_count]) + suffix
