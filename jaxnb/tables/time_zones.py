"""Infer a timestamp column's time zone, and tabulate its UTC offsets."""

import datetime as dt
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

import numpy as np

from jaxnb.tables.columns import get_column_dtype, read_column, unwrap_pandas_column
from jaxnb.tables.values import UTC_EPOCH

HOUR, DAY = 3600, 86400
# Offsets are tabulated from 1900 to 2100. No offset in the IANA database lasts less than the step.
TABULATED_SECONDS = range(-25567 * DAY, 47482 * DAY, 3 * DAY)
# Matches the UTC offset after a time of day, but not the last field of a date such as 1-2-24.
UTC_OFFSET = re.compile(r"(?:^|(?:\dT\d|:\d\d)[^+-]*)([+-])(\d\d):?(\d\d)?$")


@dataclass(frozen=True)
class TimeZone:
    """A zone's UTC offsets, stored so that scoring does not depend on a time zone database.

    `offsets[i]` applies from `transitions[i - 1]` until just before `transitions[i]`.
    """

    name: str = field(default="UTC", compare=False)  # For display only.
    transitions: tuple[int, ...] = ()  # Increasing Unix times, in seconds.
    offsets: tuple[int, ...] = (0,)  # Local time minus UTC, in seconds.


def get_dtype_time_zone(column: Any) -> TimeZone | None:
    """Return the zone of a pandas, Polars or PyArrow `column`, if its dtype has one."""
    dtype = get_column_dtype(unwrap_pandas_column(column))
    zone = getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)
    if not isinstance(zone, str):
        return zone and tabulate_zone(zone)
    offset = parse_utc_offset(zone)
    return tabulate_named_zone(zone) if offset is None else make_fixed_zone(offset)


def is_tabulated(seconds: np.ndarray) -> np.ndarray:
    """Mask out NaN and placeholders such as 9999-12-31, whose zone is often arbitrary."""
    return (seconds >= TABULATED_SECONDS.start) & (seconds < TABULATED_SECONDS.stop)


def is_naive(column: Any, seconds: np.ndarray) -> bool:
    """Whether `column`, whose Unix times are `seconds`, has no zone, judged by one value."""
    rows = np.flatnonzero(is_tabulated(seconds))
    if not rows.size or get_dtype_time_zone(column):
        return False
    value = read_column(column)[rows[0]]
    if isinstance(value, str):
        text = value.strip().lower()
        return not text.endswith(("z", "utc", "gmt")) and parse_utc_offset(text.upper()) is None
    return isinstance(value, dt.date | np.datetime64) and getattr(value, "tzinfo", None) is None


def infer_time_zone(values: Sequence[Any], seconds: np.ndarray) -> TimeZone:
    """Infer the zone of date objects or strings, whose Unix times are `seconds`.

    The result is UTC if no single zone has all of their offsets.
    """
    zones = [getattr(value, "tzinfo", None) for value in values]
    if zones[0] is not None and all(zone == zones[0] for zone in zones):
        return tabulate_zone(zones[0])
    offsets = np.fromiter(map(get_value_offset, values), int)
    if offsets.min() == offsets.max():
        return make_fixed_zone(int(offsets[0]))
    return find_matching_zone(seconds, offsets) or TimeZone()


def get_value_offset(value: Any) -> int:
    if isinstance(value, str):
        return parse_utc_offset(value.strip()) or 0
    offset = value.utcoffset() if isinstance(value, dt.datetime) else None
    return round(offset.total_seconds()) if offset else 0


def parse_utc_offset(text: str) -> int | None:
    """Return the offset in seconds of `text`, such as "+01:00" or "2024-01-31 08:00-0500"."""
    if not (match := UTC_OFFSET.search(text)):
        return None
    sign, hours, minutes = match.groups("0")
    return int(f"{sign}1") * (HOUR * int(hours) + 60 * int(minutes))


def find_matching_zone(seconds: np.ndarray, offsets: np.ndarray) -> TimeZone | None:
    """Find an IANA zone that has `offsets` at the Unix times `seconds`.

    Matching zones can differ at later times, so the result has the most common later offsets.
    """
    order = np.argsort(seconds)
    seconds, offsets = seconds[order], offsets[order]
    # The rows around each change of offset, and a sample of the others, suffice to test a zone.
    changes = np.flatnonzero(np.diff(offsets))
    rows = np.r_[changes, changes + 1, np.unique(seconds // (7 * DAY), return_index=True)[1]]
    observed = list(zip(seconds[rows].tolist(), offsets[rows].tolist(), strict=True))
    later_seconds = (seconds[-1] + 7 * DAY * np.arange(520)).clip(max=TABULATED_SECONDS.stop)
    later_offsets = {
        zone.key: tuple(get_utc_offset(zone, time) for time in later_seconds.tolist())
        for zone in load_named_zones()
        if all(get_utc_offset(zone, time) == offset for time, offset in observed)
    }
    counts = Counter(later_offsets.values())
    name = max(later_offsets, key=lambda name: counts[later_offsets[name]], default=None)
    return None if name is None else tabulate_named_zone(name)


@cache
def load_named_zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in sorted(available_timezones() - {"localtime"})]


def get_utc_offset(zone: dt.tzinfo, seconds: float) -> int:
    return get_value_offset((UTC_EPOCH + dt.timedelta(seconds=seconds)).astimezone(zone))


def make_fixed_zone(offset: int) -> TimeZone:
    return TimeZone(str(dt.timezone(dt.timedelta(seconds=offset))), (), (offset,))


def tabulate_zone(zone: dt.tzinfo) -> TimeZone:
    if (fixed_offset := zone.utcoffset(None)) is not None:
        return make_fixed_zone(round(fixed_offset.total_seconds()))
    # zoneinfo stores the name in `key`, and pytz in `zone`.
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return tabulate_named_zone(name) if name else find_transitions(zone, "local time")


@cache
def tabulate_named_zone(name: str) -> TimeZone:
    return make_fixed_zone(0) if name == "UTC" else find_transitions(ZoneInfo(name), name)


def find_transitions(zone: dt.tzinfo, name: str) -> TimeZone:
    """Sample the offsets of `zone`, and locate each change to the second by bisection."""
    transitions, offsets = [], [get_utc_offset(zone, TABULATED_SECONDS.start)]
    for stop in TABULATED_SECONDS:
        if (offset := get_utc_offset(zone, stop)) != offsets[-1]:
            interval = range(stop - TABULATED_SECONDS.step, stop + 1)
            index = bisect_left(
                interval, True, key=lambda t: get_utc_offset(zone, t) != offsets[-1]
            )
            transitions.append(interval[index])
            offsets.append(offset)
    return TimeZone(name, tuple(transitions), tuple(offsets))
