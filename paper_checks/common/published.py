"""The tables in `published/`: the dataset catalog and the BNBDT paper's accuracies."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

PUBLISHED_DIRECTORY = Path(__file__).resolve().parents[1] / "published"


class Shape(NamedTuple):
    rows: int
    columns: int
    classes: int
    # The row count of the largest class distinguishes target columns with equal class counts.
    largest_class: int

    def __str__(self) -> str:
        return "{} × {} in {} classes, the largest of {} rows".format(*self)


class Entry(NamedTuple):
    source: str
    shape: Shape
    nominal: tuple[int, ...]  # Zero-based column indices, because names differ between sources.
    openml: int | None


def read_table(name: str, **options: Any) -> pd.DataFrame:
    return pd.read_csv(
        PUBLISHED_DIRECTORY / name, index_col=0, comment="#", keep_default_na=False, **options
    )


def read_entry(row: pd.Series) -> Entry:
    return Entry(
        row["source"],
        Shape(*(int(row[field]) for field in Shape._fields)),
        tuple(int(position) - 1 for position in row["nominal"].split()),
        int(row["openml"]) if row["openml"] else None,
    )


CATALOGUE = {name: read_entry(row) for name, row in read_table("sets.csv", dtype=str).iterrows()}
BNBDT_TABLE = read_table("bnbdt.csv")
