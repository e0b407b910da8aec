"""Parse numbers with a decimal comma or digit grouping: 1,010.12, 1.010,12 or 1'010.12."""

import re
from collections.abc import Iterable
from typing import Any

from jaxnb.tables.values import NUMBER, format_values, is_missing, is_missing_marker, to_number

# Digit group separators, in addition to whichever of "." and "," is not the decimal mark.
GROUP_SEPARATORS = " \xa0\u2009\u202f'’"


def compile_number_format(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    separator = f"[{group_mark}{GROUP_SEPARATORS}]"
    thousands = rf"[1-9]\d{{0,2}}(?P<separator>{separator})\d{{3}}(?:(?P=separator)\d{{3}})*"
    lakhs = rf"[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}" if group_mark == "," else "(?!)"
    return re.compile(
        rf"(?P<sign>[+−-]?)(?=[{decimal_mark}]?\d)(?P<integer>{thousands}|{lakhs}|\d*)"
        rf"(?:[{decimal_mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?"
    )


NUMBER_FORMATS = {".": compile_number_format(".", ","), ",": compile_number_format(",", ".")}


def parse_number(value: Any, decimal_mark: str | None) -> float | None:
    """Parse `value` with `decimal_mark`, or return None if it is not a number.

    Without a `decimal_mark`, text must be a float literal or contain neither mark.
    """
    if not isinstance(value, str):
        return to_number(value)
    has_mark = "." in value or "," in value
    if decimal_mark is None and (has_mark or value.isdecimal()):
        return to_number(value)
    if match := NUMBER_FORMATS[decimal_mark or "."].fullmatch(value.strip()):
        parts = match.groupdict("")
        sign, digits = parts["sign"].replace("−", "-"), re.sub(r"\D", "", parts["integer"])
        return float(f"{sign}{digits}.{parts['fraction']}{parts['exponent']}")
    return None if has_mark else to_number(value)


def select_texts(values: Iterable[Any]) -> list[str]:
    return [
        v.strip()
        for v in values
        if isinstance(v, str) and not (is_missing(v) or is_missing_marker(v))
    ]


def infer_decimal_mark(values: Iterable[Any]) -> str | None:
    """Return the only decimal mark with which all strings in `values` parse as numbers.

    The result is None if there is no such mark, or if the strings are float literals that need
    none. Literals that could also be grouped integers, such as 1.234, imply a decimal point.
    """
    texts = select_texts(v for v in values if isinstance(v, str) and ("." in v or "," in v))
    if all(map(NUMBER.fullmatch, texts)):
        return "." if texts and can_parse_numbers(texts, ",") else None
    marks = [mark for mark in NUMBER_FORMATS if can_parse_numbers(texts, mark)]
    return marks[0] if len(marks) == 1 else None


def can_parse_numbers(texts: list[str], decimal_mark: str) -> bool:
    return all(parse_number(text, decimal_mark) is not None for text in texts)


def is_formatted_number(text: str) -> bool:
    return any(parse_number(text, mark) is not None for mark in NUMBER_FORMATS)


def describe_decimal_ambiguity(values: Iterable[Any]) -> str | None:
    """Return an error description if each string in `values` parses, but with no unique mark."""
    texts = select_texts(values)
    if not all(map(is_formatted_number, texts)):
        return None
    if not (unparsable := [text for text in texts if parse_number(text, None) is None]):
        return None
    advice = "Convert the column to numbers, as with decimal= and thousands= in pandas.read_csv."
    point, comma = ([t for t in texts if parse_number(t, other) is None] for other in ",.")
    if point and comma:
        return f"mixes decimal marks, as in {format_values([point[0], comma[0]])}. {advice}"
    if point or comma:
        return None
    text = unparsable[0]
    candidates = " or ".join(f"{parse_number(text, mark):.15g}" for mark in NUMBER_FORMATS)
    return f"has an ambiguous decimal mark: {text!r} could be {candidates}. {advice}"
