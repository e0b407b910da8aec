"""Parse date objects and strings to Unix time in seconds. Naive values are treated as UTC."""

import datetime as dt
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

EPOCH = dt.datetime(1970, 1, 1)
# The two-digit years 50 to 68 are ambiguous: other parsers map them to 1950 to 1968.
AMBIGUOUS_YEARS = range(2050, 2069)
DATE_ORDERS = ("dmy", "mdy", "ymd")
MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
MONTH_NUMBERS = {name[:end]: n for n, name in enumerate(MONTHS, 1) for end in (3, 4, None)}

ISO = re.compile(r"\d{4}-\d\d-\d\d([T ].*)?")
# Matches a four-digit year only before the time, because a UTC offset also has four digits.
FULL_YEAR = re.compile(r"^[^:]*\d{4}")
DAY, MONTH_NAME = r"(?P<d>\d\d?)(?:st|nd|rd|th)?", rf"(?P<m>{'|'.join(MONTH_NUMBERS)})\.?"
YEAR, RECENT_YEAR = r"(?P<y>\d{4}|\d\d)", r"(?P<y>(?:19|20)\d\d)"
WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r" ?(?P<meridiem>[ap]m)? ?(?:z|utc|gmt)?(?P<offset>[+-]\d\d:?\d\d)?)?"
)
UNAMBIGUOUS_FORMATS = [
    re.compile(WEEKDAY + date_format + TIME, re.IGNORECASE)
    for date_format in (
        r"(?P<y>\d{4})[./-](?P<m>\d\d?)[./-](?P<d>\d\d?)",
        rf"{DAY}[ ./-]*{MONTH_NAME}[ ,/-]*{YEAR}",
        rf"{MONTH_NAME}[ /-]{DAY}[ ,/-]+{YEAR}",
        rf"(?P<y>\d{{4}})[ /-]{MONTH_NAME}[ /-]{DAY}",
        rf"{MONTH_NAME}[ /-]{RECENT_YEAR}",
        rf"{RECENT_YEAR}[/-](?P<m>\d\d)",
        rf"(?P<m>\d\d?)[/-]{RECENT_YEAR}",
    )
]
# Matches numeric dates whose field order may be ambiguous, but not version strings like 1.2.10.
AMBIGUOUS_FORMAT = re.compile(
    rf"(?!\d\.\d+\.\d\d$|\d+\.\d\.\d\d$)(\d\d?)([./-])(\d\d?)\2(\d{{4}}|\d\d){TIME}", re.IGNORECASE
)


def to_epoch_seconds(value: Any, order: str | None = None) -> float | None:
    """Return None if `value` is not a date, or if its century or field `order` is ambiguous."""
    if isinstance(value, str):
        seconds = parse_date(value.strip(), order)
        return None if infer_two_digit_year(value, seconds) in AMBIGUOUS_YEARS else seconds
    if isinstance(value, np.datetime64):
        return (value - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    value = getattr(value, "start_time", value)  # A pandas Period is represented by its start.
    if not isinstance(value, dt.date):
        return None
    return convert_datetime_to_seconds(
        value if isinstance(value, dt.datetime) else dt.datetime.combine(value, dt.time())
    )


def convert_datetime_to_seconds(timestamp: dt.datetime) -> float:
    return timestamp.timestamp() if timestamp.tzinfo else (timestamp - EPOCH).total_seconds()


def can_parse_date(value: object) -> bool:
    if isinstance(value, str):
        return any(parse_date(value.strip(), order) is not None for order in DATE_ORDERS)
    return to_epoch_seconds(value) is not None


def infer_two_digit_year(text: str, seconds: float | None) -> int:
    """Return the parsed year if `text` has a two-digit year, and 0 otherwise."""
    if seconds is None or FULL_YEAR.search(text):
        return 0
    return (EPOCH + dt.timedelta(seconds=seconds)).year


def has_ambiguous_century(values: Iterable[Any], order: str | None) -> bool:
    """Whether another century pivot would narrow the range of the two-digit years.

    For example, 35 and 71 are closer as 1935 and 1971 than as 2035 and 1971.
    """
    texts = (value for value in values if isinstance(value, str) and not FULL_YEAR.search(value))
    years = sorted({infer_two_digit_year(text, to_epoch_seconds(text, order)) for text in texts})
    return len(years) > 1 and np.diff(years).max() > 100 - (years[-1] - years[0])


def infer_date_order(values: Iterable[Any]) -> str | None:
    """Return the only field order consistent with `values`, such as "dmy" for 25/01/2024."""
    orders = set(DATE_ORDERS)
    for value in values:
        if isinstance(value, str) and AMBIGUOUS_FORMAT.fullmatch(value.strip()):
            orders = {o for o in orders if parse_date(value.strip(), o) is not None} or orders
            if len(orders) == 1:
                return orders.pop()
    return None


def parse_date(text: str, order: str | None) -> float | None:
    if ISO.fullmatch(text):
        try:
            return convert_datetime_to_seconds(dt.datetime.fromisoformat(text))
        except ValueError:
            pass  # The formats below accept other time formats, such as 3:04 PM.
    if match := AMBIGUOUS_FORMAT.fullmatch(text):
        candidates = {
            convert_fields_to_seconds(
                **dict(zip(keys, match.group(1, 3, 4), strict=True)), **match.groupdict("")
            )
            for keys in ([order] if order else DATE_ORDERS)
        } - {None}
        return candidates.pop() if len(candidates) == 1 else None
    match = next(
        filter(None, (date_format.fullmatch(text) for date_format in UNAMBIGUOUS_FORMATS)), None
    )
    return convert_fields_to_seconds(**match.groupdict("")) if match else None


def convert_fields_to_seconds(
    *, y: str, m: str, d: str = "1", hour: str, minute: str, second: str, meridiem: str, offset: str
) -> float | None:
    if len(y) == 2:
        y = ("20" if int(y) < 69 else "19") + y  # `strptime` uses the same century pivot.
    month, hours = MONTH_NUMBERS.get(m.lower(), m), int(hour or 0)
    if meridiem:
        hours = hours % 12 + 12 * (meridiem.lower() == "pm")
    text = f"{y}-{month:0>2}-{d:0>2}T{hours:02}:{minute:0>2}:{second:0>2}{offset}"
    try:
        return convert_datetime_to_seconds(dt.datetime.fromisoformat(text))
    except ValueError:
        return None
