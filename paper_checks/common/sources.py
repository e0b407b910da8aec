"""Reading of one dataset from a directory or from OpenML, as numeric and text columns."""

from http.client import HTTPException
from pathlib import Path

import pandas as pd
from sklearn.datasets import fetch_openml

from common.published import CATALOGUE, Shape


class DatasetUnavailableError(Exception):
    """A dataset cannot be loaded, or does not match its catalog entry."""


def read_from_directory(name: str, data_directory: Path) -> tuple[pd.DataFrame, pd.Series]:
    path, entry = data_directory / f"{name}.csv.gz", CATALOGUE[name]
    if not path.is_file():
        raise DatasetUnavailableError(f"file not found: {path}")
    table = pd.read_csv(path, keep_default_na=False, na_values=[""], low_memory=False)
    if "class" not in table:
        raise DatasetUnavailableError(f"{path} has no column named 'class'")
    labels = table.pop("class")
    if table.shape[1] != entry.shape.columns:  # Nominal columns are identified by index.
        raise DatasetUnavailableError(
            f"{path} has {table.shape[1]} columns; expected {entry.shape.columns}"
        )
    return table, labels


def fetch_from_openml(name: str, cache_directory: Path) -> tuple[pd.DataFrame, pd.Series]:
    entry = CATALOGUE[name]
    if entry.openml is None:
        raise DatasetUnavailableError("no OpenML identifier is known")
    source = f"OpenML dataset {entry.openml}"
    try:
        # The default parser fails on categories named true and false, which the zoo dataset has.
        fetched = fetch_openml(
            data_id=entry.openml, as_frame=True, parser="liac-arff", data_home=cache_directory
        )
    except (OSError, HTTPException, ValueError) as error:
        raise DatasetUnavailableError(f"{source} could not be fetched: {error}") from error
    table, labels = fetched.data, fetched.target
    if labels is None:  # No declared target: assume the last column. The shape check verifies it.
        table, labels = table.iloc[:, :-1], table.iloc[:, -1]
    class_counts = convert_to_numeric_or_text(labels).value_counts(dropna=False)
    shape = Shape(*table.shape, len(class_counts), class_counts.max())
    if shape != entry.shape:
        raise DatasetUnavailableError(f"{source} is {shape}; expected {entry.shape}")
    table = table.apply(convert_to_numeric_or_text)
    # The shape check misses reordered columns, but text in a numeric column reveals them.
    for index, column in enumerate(table):
        if index not in entry.nominal and not pd.api.types.is_numeric_dtype(table[column]):
            raise DatasetUnavailableError(
                f"{source} has text in {column!r}, which is numeric in the paper's dataset"
            )
    return table, convert_to_numeric_or_text(labels)


def convert_to_numeric_or_text(column: pd.Series) -> pd.Series:
    """Convert to numeric if all values parse. OpenML declares some grades and years categorical."""
    values = column.astype(object)
    try:
        return pd.to_numeric(values)
    except ValueError:
        return values
