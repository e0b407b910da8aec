"""Encode the labels, categories and column names whose types are not JSON-serializable."""

import datetime as dt
from collections.abc import Callable
from operator import attrgetter, call
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np


class ScalarType(NamedTuple):
    """A scalar class, and its conversion to and from values that `encode_structure` supports."""

    # `module` is a module name, so that pandas is imported only for files with pandas scalars.
    module: str
    name: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any, Any], Any]  # `decode` takes the class and the result of `encode`.


def get_time_zone(timestamp: dt.datetime) -> str | dt.timedelta | None:
    """Return the time zone name or fixed UTC offset of `timestamp`.

    The result is independent of DST, because both endpoints of an interval must have the same zone.
    """
    if (zone := timestamp.tzinfo) is None:
        return None
    # zoneinfo stores the name in `key`, and pytz in `zone`.
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or zone.utcoffset(None) or dt.timedelta(0)


def decode_timestamp(cls: Any, fields: tuple[np.datetime64, str | dt.timedelta | None]) -> Any:
    utc, zone = fields
    if zone is None:
        return cls(utc)
    tzinfo = ZoneInfo(zone) if isinstance(zone, str) else dt.timezone(zone)
    return cls(utc, tz="UTC").tz_convert(tzinfo)


def encode_numpy_time(time: Any) -> tuple[int, tuple[str, int]]:
    return int(time.astype(np.int64)), np.datetime_data(time.dtype)


def decode_fields(cls: Any, fields: tuple[Any, ...]) -> Any:
    return cls(*fields)


def decode_isoformat(cls: Any, text: str) -> Any:
    return cls.fromisoformat(text)


# Subclasses precede their base classes, because `encode_structure` uses the first matching type.
SCALARS = {
    "interval": ScalarType(
        "pandas", "Interval", attrgetter("left", "right", "closed"), decode_fields
    ),
    "period": ScalarType(
        "pandas",
        "Period",
        attrgetter("ordinal", "freqstr"),
        lambda period, fields: period(ordinal=fields[0], freq=fields[1]),
    ),
    "timestamp": ScalarType(
        "pandas", "Timestamp", lambda t: (t.asm8, get_time_zone(t)), decode_timestamp
    ),
    "pandas_timedelta": ScalarType("pandas", "Timedelta", attrgetter("asm8"), call),
    "datetime64": ScalarType("numpy", "datetime64", encode_numpy_time, decode_fields),
    "timedelta64": ScalarType("numpy", "timedelta64", encode_numpy_time, decode_fields),
    "datetime": ScalarType("datetime", "datetime", dt.datetime.isoformat, decode_isoformat),
    "date": ScalarType("datetime", "date", dt.date.isoformat, decode_isoformat),
    "time": ScalarType("datetime", "time", dt.time.isoformat, decode_isoformat),
    "timedelta": ScalarType(
        "datetime", "timedelta", attrgetter("days", "seconds", "microseconds"), decode_fields
    ),
    "bytes": ScalarType("builtins", "bytes", bytes.hex, lambda _, text: bytes.fromhex(text)),
    "decimal": ScalarType("decimal", "Decimal", str, call),
}
