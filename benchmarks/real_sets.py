"""Loading, subsampling and encoding of the papers' 66 real datasets."""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
import pandas as pd

MAX_SAMPLED_ROWS = 4000


def add_data_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data", type=Path, default=Path("../shared/data"), help="the directory of the datasets"
    )


def list_dataset_names(data_directory: Path) -> list[str]:
    names = sorted(path.name.removesuffix(".csv.gz") for path in data_directory.glob("*.csv.gz"))
    if not names:
        raise SystemExit(
            f"No .csv.gz files in {data_directory}. Pass the dataset directory as --data."
        )
    return names


def read_dataset(data_directory: Path, name: str) -> tuple[pd.DataFrame, pd.Series]:
    table = pd.read_csv(data_directory / f"{name}.csv.gz", keep_default_na=False, na_values=[""])
    return table.drop(columns="class"), table["class"]


def sample_rows(
    X: pd.DataFrame, labels: pd.Series, max_rows: int | None = MAX_SAMPLED_ROWS
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return at most `max_rows` shuffled rows and their integer-encoded labels."""
    rows = np.random.default_rng(0).permutation(len(X))[:max_rows]
    return X.iloc[rows], np.unique(labels.iloc[rows], return_inverse=True)[1]


def encode_ordinal(X: pd.DataFrame) -> np.ndarray:
    """Encode text columns as ranks, for models that require numeric input. NaN stays NaN."""
    return X.apply(lambda c: c if c.dtype.kind in "if" else c.rank(method="dense")).to_numpy(float)
