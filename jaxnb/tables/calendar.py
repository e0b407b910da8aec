"""Calendar columns: the local hour, weekday and month of a timestamp column.

They are ordered nominal columns that follow the input columns in the schema and in the matrix.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxnb.backend.arrays import AnyArray, get_namespace
from jaxnb.tables.dates import MONTHS
from jaxnb.tables.time_zones import DAY, HOUR, TimeZone

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
LEVELS: dict[str, tuple[Hashable, ...]] = {
    "hour": tuple(range(24)),
    "weekday": WEEKDAYS,
    "month": tuple(map(str.capitalize, MONTHS)),
}
EPOCH_WEEKDAY = WEEKDAYS.index("Thursday")
# The Gregorian calendar repeats every 400 years. One such era starts on 0000-03-01.
DAYS_PER_ERA, ERA_START_TO_EPOCH_DAYS = 146_097, 719_468
MAX_STEP_CYCLES = 4  # Monthly data, whose weekdays are arbitrary, has steps of at least 4 weeks.


@dataclass(frozen=True)
class CalendarColumn:
    """A column whose codes are the indices in `LEVELS[field]` of the timestamps in `source`."""

    source: int
    field: str


def name_calendar_columns(
    input_names: Sequence[Hashable], columns: Sequence[CalendarColumn]
) -> tuple[str, ...]:
    """Name each of `columns`, as in "created (hour)". Underscores make a used name unique."""
    names: list[str] = []
    for column in columns:
        source_name = input_names[column.source]
        parts = source_name if isinstance(source_name, tuple) else (source_name,)
        name = f"{'/'.join(map(str, parts))} ({column.field})"
        while name in input_names or name in names:
            name += "_"
        names.append(name)
    return tuple(names)


def to_local_seconds(seconds: Float[AnyArray, " rows"], zone: TimeZone) -> Float[AnyArray, " rows"]:
    xp, dtype = get_namespace(seconds), seconds.dtype
    if not zone.transitions:
        return seconds + zone.offsets[0]
    index = xp.searchsorted(np.array(zone.transitions, dtype), seconds, side="right")
    return seconds + xp.asarray(zone.offsets, dtype)[index]


def count_periods(local_seconds: Float[AnyArray, " rows"], field: str) -> Float[AnyArray, " rows"]:
    """Count the hours, days or months since a midnight, a Monday or a January. NaN stays NaN."""
    xp = get_namespace(local_seconds)

    def divide(dividend: Any, divisor: int) -> Any:
        return xp.floor(dividend / divisor)

    if field == "hour":
        return divide(local_seconds, HOUR)
    days = divide(local_seconds, DAY)
    if field == "weekday":
        return days + EPOCH_WEEKDAY
    # Hinnant's `civil_from_days`. Its years start in March, so that the leap day is last.
    era = divide(days + ERA_START_TO_EPOCH_DAYS, DAYS_PER_ERA)
    day = days + ERA_START_TO_EPOCH_DAYS - era * DAYS_PER_ERA
    year = divide(day - divide(day, 1460) + divide(day, 36524) - divide(day, 146096), 365)
    day_of_year = day - (365 * year + divide(year, 4) - divide(year, 100))
    return 12 * (400 * era + year) + divide(5 * day_of_year + 2, 153) + 2


def compute_calendar_codes(
    local_seconds: Float[AnyArray, " rows"], field: str
) -> Float[AnyArray, " rows"]:
    periods, n_levels = count_periods(local_seconds, field), len(LEVELS[field])
    return periods - n_levels * get_namespace(periods).floor(periods / n_levels)


def covers_cycle(local_seconds: Float[AnyArray, " rows"], field: str) -> bool:
    """Whether the timestamps can separate an effect of `field` from a trend.

    At least two of the observed levels, and half of them, must recur in another day, week or year.
    """
    n_levels = len(LEVELS[field])
    periods = np.unique(count_periods(local_seconds[np.isfinite(local_seconds)], field))
    cycle_counts = np.unique(periods % n_levels, return_counts=True)[1]
    if (cycle_counts > 1).sum() < max(2, len(cycle_counts) / 2):
        return False
    return bool(np.diff(periods).min() < MAX_STEP_CYCLES * n_levels)
