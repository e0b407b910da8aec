"""Levels that are intervals, as `pandas.cut` and its equivalents format them."""

import re
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxnb.backend.arrays import AnyArray, get_namespace
from jaxnb.tables.dates import to_epoch_seconds
from jaxnb.tables.number_text import parse_number
from jaxnb.tables.values import to_number

INTERVAL_TEXT = re.compile(r"([(\[])([^,]+),([^,]+)([)\]])")
DURATION_TEXT = re.compile(r"(-?\d+) days(?: \+?(\d\d:\d\d:\d\d(?:\.\d+)?))?")
SECONDS_PER_DAY = 86_400


class Interval(NamedTuple):
    low: float
    high: float
    includes_low: bool
    includes_high: bool
    is_date: bool


class IntervalIndex(NamedTuple):
    """Disjoint intervals in ascending order. Dates and durations are in seconds."""

    low: np.ndarray
    high: np.ndarray
    includes_low: np.ndarray
    includes_high: np.ndarray
    codes: np.ndarray  # The code of each interval's level.
    is_date: bool

    def find_codes(self, numbers: AnyArray) -> AnyArray:
        """Return the code of the interval that contains each of `numbers`, or NaN."""
        xp, last = get_namespace(numbers), len(self.codes) - 1
        low, high, codes = (xp.asarray(a, numbers.dtype) for a in (self.low, self.high, self.codes))
        includes_low, includes_high = xp.asarray(self.includes_low), xp.asarray(self.includes_high)
        index = xp.minimum(xp.searchsorted(high, numbers), last)
        is_on_open_end = (numbers == high[index]) & ~includes_high[index]
        index = xp.minimum(index + is_on_open_end.astype(index.dtype), last)
        is_above = xp.where(includes_low[index], numbers >= low[index], numbers > low[index])
        is_below = xp.where(includes_high[index], numbers <= high[index], numbers < high[index])
        return xp.where(is_above & is_below, codes[index], np.nan)

    def find_code(self, value: Any) -> float:
        number = to_epoch_seconds(value) if self.is_date else parse_quantity(value)
        return np.nan if number is None else float(self.find_codes(np.array([number], float))[0])


def build_interval_index(levels: Sequence[Hashable]) -> IntervalIndex | None:
    """Index the `levels` that are intervals. Return None if there are none, or if two overlap."""
    parsed = ((parse_interval(level), code) for code, level in enumerate(levels))
    entries = sorted((interval, code) for interval, code in parsed if interval)
    if not entries:
        return None
    intervals, codes = zip(*entries, strict=True)
    for left, right in pairwise(intervals):
        has_common_endpoint = left.high == right.low and left.includes_high and right.includes_low
        if left.high > right.low or has_common_endpoint or left.is_date != right.is_date:
            return None
    low, high, includes_low, includes_high, is_date = map(np.array, zip(*intervals, strict=True))
    return IntervalIndex(low, high, includes_low, includes_high, np.array(codes), bool(is_date[0]))


def parse_interval(level: Hashable) -> Interval | None:
    if not (isinstance(level, str) and (match := INTERVAL_TEXT.fullmatch(level))):
        return None
    for parse_end in (parse_quantity, to_epoch_seconds):
        low, high = parse_end(match[2]), parse_end(match[3])
        if low is not None and high is not None and low <= high:
            return Interval(
                low, high, match[1] == "[", match[4] == "]", parse_end is to_epoch_seconds
            )
    return None


def parse_quantity(value: Any) -> float | None:
    """Parse a number, or a duration such as pandas' "1 days 12:00:00" to seconds."""
    if isinstance(value, str) and (match := DURATION_TEXT.fullmatch(value.strip())):
        return SECONDS_PER_DAY * int(match[1]) + (to_number(match[2]) or 0)
    return parse_number(value, decimal_mark=None)
