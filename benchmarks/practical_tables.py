"""Loading and splitting of the 17 business tables, and the peer models' results on them."""

import os
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

MAX_SAMPLED_ROWS, MIN_SINGLE_SPLIT_ROWS = 10_000, 4000
PEERS = ("CatBoost", "EBM", "LightGBM", "forest", "logistic regression")


class Result(NamedTuple):
    posterior: np.ndarray  # The posteriors of the test rows of all splits, concatenated.
    seconds: float  # The time to fit and score one split.


def read_manifest(data_directory: Path) -> pd.DataFrame:
    tables = pd.read_csv(data_directory / "manifest.csv", index_col="name").fillna("")
    return tables.query("task in ('binary', 'multiclass')")


def read_table(
    data_directory: Path, name: str, max_rows: int | None
) -> tuple[pd.DataFrame, np.ndarray]:
    """Read a table with categorical dtypes, timestamps as seconds, and no text identifiers."""
    entry = read_manifest(data_directory).loc[name]
    missing_markers = ["", entry.missing_markers.strip("'")]
    X = pd.read_csv(
        data_directory / f"{name}.csv.gz", keep_default_na=False, na_values=missing_markers
    )
    X = X.sample(frac=1, random_state=0)[:max_rows].reset_index(drop=True)
    y = np.unique(X.pop("target"), return_inverse=True)[1]
    integer_coded = entry.integer_coded_categories
    for column, values in list(X.items()):
        is_integer_coded = integer_coded == "all" or column in integer_coded.split(";")
        if is_integer_coded or values.dtype.kind not in "ifb":
            text = values.astype(str).where(values.notna())
            if text.dropna().str.fullmatch(r"\d+/\d+/\d+ [\d:]+").all():
                timestamps = pd.to_datetime(text, format="mixed")
                X[column] = (timestamps - pd.Timestamp(0)).dt.total_seconds()
            elif text.is_unique:
                del X[column]
            else:
                X[column] = text.astype("category")
    return X, y


def make_splits(y: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    single_split = StratifiedShuffleSplit(1, test_size=0.3, random_state=0)
    splitter = single_split if len(y) >= MIN_SINGLE_SPLIT_ROWS else StratifiedKFold(3)
    return list(splitter.split(y, y))


def make_peer(name: str, X: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
    """Return the peer `name` with default settings, and `X` in the format that it requires."""
    nominal, is_nominal = list(X.select_dtypes("category")), {"dtype_include": "category"}
    if name == "CatBoost":
        from catboost import CatBoostClassifier

        model = CatBoostClassifier(cat_features=nominal, verbose=0, allow_writing_files=False)
        return model, X.assign(**{c: X[c].astype(object).fillna("") for c in nominal})
    if name == "EBM":
        from interpret.glassbox import ExplainableBoostingClassifier

        return ExplainableBoostingClassifier(n_jobs=1), X
    if name == "LightGBM":
        from lightgbm import LGBMClassifier

        return LGBMClassifier(verbose=-1, n_jobs=-1), X.set_axis(range(X.shape[1]), axis=1)
    if name == "forest":
        encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)
        steps = encoder, "passthrough", RandomForestClassifier(n_jobs=-1, random_state=0)
    else:
        numeric_pipeline = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
        steps = OneHotEncoder(handle_unknown="ignore"), numeric_pipeline, LogisticRegression()
    preprocessor = make_column_transformer(
        (steps[0], make_column_selector(**is_nominal)), remainder=steps[1]
    )
    return make_pipeline(preprocessor, steps[2]), X


def run_peer(X: pd.DataFrame, y: np.ndarray, name: str, cache_path: Path) -> Result:
    """Evaluate the peer `name`. Some peers take minutes, so cache the result at `cache_path`."""
    if not cache_path.exists():
        posteriors, times = [], []
        # EBM's bags are independent, so it runs on one core and perfect scaling is assumed.
        clock = time.perf_counter if name != "EBM" else lambda: time.process_time() / os.cpu_count()
        for train, test in make_splits(y):
            (model, X_peer), start = make_peer(name, X), clock()
            with warnings.catch_warnings(action="ignore"):
                model.fit(X_peer.iloc[train], y[train])
                posteriors.append(model.predict_proba(X_peer.iloc[test]))
            times.append(clock() - start)
        np.savez(cache_path, posterior=np.concatenate(posteriors), seconds=min(times))
    with np.load(cache_path) as file:
        return Result(file["posterior"], float(file["seconds"]))
