"""Loading of the papers' real datasets, which are not part of the repository."""

import argparse
import sys
from collections.abc import Collection

import numpy as np
import pandas as pd

from common.command import show_progress
from common.published import CATALOGUE
from common.sources import DatasetUnavailableError, fetch_from_openml, read_from_directory

FILE_FORMAT_HELP = (
    "To supply datasets, pass a directory of <name>.csv.gz files as --data. Each file needs a "
    "header row, the source's columns in order without identifiers, empty fields for missing "
    "values, and the label in a column named 'class'."
)


def load_datasets(
    arguments: argparse.Namespace, names: Collection[str]
) -> tuple[dict[str, tuple[pd.DataFrame, np.ndarray]], list[str]]:
    """Return each available dataset as (table, labels in 0..K-1), and the skipped names."""
    datasets, reasons = {}, {}
    for name in show_progress(names, "Loading"):
        try:
            if arguments.data is None:
                table, labels = fetch_from_openml(name, arguments.output)
            else:
                table, labels = read_from_directory(name, arguments.data)
        except DatasetUnavailableError as reason:
            reasons[name] = reason
        else:
            datasets[name] = table, np.unique(labels, return_inverse=True)[1]
    if reasons:
        print(f"Skipping {len(reasons)} of {len(names)} sets:")
        for name, reason in reasons.items():
            print(f"  {name}: {reason}. Source: {CATALOGUE[name].source}")
        print(FILE_FORMAT_HELP, flush=True)
    if len(datasets) < min(2, len(names)):  # A variance across datasets needs at least two.
        sys.exit(f"NOT RUN: {len(datasets)} of {len(names)} datasets could be loaded.")
    return datasets, list(reasons)


def encode_ordinal(table: pd.DataFrame) -> np.ndarray:
    """Encode each text column as 0, 1, … in sorted order. Missing values stay NaN."""

    def encode_column(column: pd.Series) -> pd.Series:
        is_numeric = pd.api.types.is_numeric_dtype(column)
        return column if is_numeric else column.rank(method="dense") - 1

    return table.apply(encode_column).to_numpy(float)
