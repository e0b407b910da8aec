"""Datasets, folds and checkpoints shared by the two BNBDT checks."""

import argparse
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
from common.command import make_parser
from common.data import load_datasets
from common.folds import make_test_masks
from common.published import BNBDT_TABLE, CATALOGUE
from sklearn.model_selection import StratifiedKFold


class Dataset(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray

    def make_fold_masks(self, n_folds: int, repeat: int = 0) -> np.ndarray:
        """Return the test rows of stratified folds as boolean masks [folds, rows]."""
        return make_test_masks(StratifiedKFold(n_folds, shuffle=True, random_state=repeat), self.y)


def make_bnbdt_parser(description: str | None) -> argparse.ArgumentParser:
    parser = make_parser(description, data=True)
    parser.add_argument("--full", action="store_true", help="use all of the paper's datasets")
    parser.add_argument(
        "--resume", action="store_true", help="reuse the checkpoints of an earlier run"
    )
    return parser


def load_complete_datasets(
    arguments: argparse.Namespace, default_names: tuple[str, ...]
) -> tuple[dict[str, Dataset], list[str]]:
    """Return the datasets without incomplete rows, as in the paper, and the skipped names."""
    loaded, skipped = load_datasets(
        arguments, BNBDT_TABLE.index if arguments.full else default_names
    )
    datasets = {}
    for name, (table, y) in loaded.items():
        is_complete = table.notna().all(axis=1).to_numpy()
        dtypes = {table.columns[index]: "category" for index in CATALOGUE[name].nominal}
        codes = np.unique(y[is_complete], return_inverse=True)[1]
        datasets[name] = Dataset(table[is_complete].astype(dtypes), codes)
    return datasets, skipped


def run_with_checkpoint(
    arguments: argparse.Namespace, function: Callable[..., Any], *inputs: Any
) -> Any:
    """Save and return `function(*inputs)`. jaxnb is under test, so only --resume reuses results."""
    cache_key = [
        (value.X.to_csv(), value.y) if isinstance(value, Dataset) else repr(value)
        for value in inputs
    ]
    path = arguments.output / function.__name__ / f"{joblib.hash(cache_key)}.npy"
    if not (arguments.resume and path.is_file()):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{uuid.uuid4().hex}.npy")
        np.save(temporary_path, function(*inputs))
        temporary_path.replace(path)
    return np.load(path)
