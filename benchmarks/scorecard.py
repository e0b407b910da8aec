"""Compare `additive(max_total_bins=40)` with optbinning's Scorecard on two-class business tables.

Also compare the default model's record count and log loss with those of the unpruned model.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from practical_tables import MAX_SAMPLED_ROWS, make_splits, read_manifest, read_table
from real_sets import add_data_option
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from timing import print_header, print_row

import jaxnb

KEY = jax.random.key(0)
CONFIGS = {
    "max_total_bins=40": jaxnb.additive(max_total_bins=40),
    "pairs=False": jaxnb.additive(pairs=False),
    "default": jaxnb.additive(),
    "unpruned": jaxnb.Config((jaxnb.Family(jaxnb.learners.Additive(), "none", n_members=1),)),
}
COMPARISONS = (
    ("max_total_bins=40", "optbinning"),
    ("max_total_bins=40", "pairs=False"),
    ("default", "unpruned"),
)

# The posterior of the test rows, and a function that counts the model's records.
Prediction = tuple[np.ndarray, Callable[[], int]]


def run_jaxnb(cfg: jaxnb.Config, X: pd.DataFrame, y: np.ndarray, query: pd.DataFrame) -> Prediction:
    params = jaxnb.fit(KEY, X, y, cfg)
    return np.asarray(jaxnb.posterior(params, query)), lambda: len(jaxnb.scorecard(params)) - 1


def run_optbinning(X: pd.DataFrame, y: np.ndarray, query: pd.DataFrame) -> Prediction:
    """Fit at the default settings, but with the empirical weight of evidence for missing values."""
    from optbinning import BinningProcess, Scorecard

    nominal = list(X.select_dtypes("category"))
    X, query = (table.astype(dict.fromkeys(nominal, object)) for table in (X, query))
    binning = BinningProcess(list(X), categorical_variables=nominal)
    with warnings.catch_warnings(action="ignore"):
        model = Scorecard(binning, LogisticRegression()).fit(X, y, metric_missing="empirical")
        return model.predict_proba(query), lambda: int((model.table("detailed")["Count"] > 0).sum())


def measure_model(run: Callable[..., Prediction], X: pd.DataFrame, y: np.ndarray) -> pd.Series:
    """The mean log loss and record count over the splits, and the CPU time of the first call."""
    results = []
    for train, test in make_splits(y):
        start = time.process_time()
        posterior, count_records = run(X.iloc[train], y[train], X.iloc[test])
        seconds = time.process_time() - start
        results.append((log_loss(y[test], posterior[:, 1]), count_records(), seconds))
    losses, record_counts, times = np.transpose(results)
    return pd.Series({"loss": losses.mean(), "records": record_counts.mean(), "seconds": times[0]})


def print_summary(results: pd.DataFrame) -> None:
    loss, records, seconds = (results[name].unstack() for name in results)
    columns = "Log loss: median", "Geometric mean", "Worst table", "Median records", "Speed"
    print_header("Model", "Against", *columns)
    for model, reference in COMPARISONS:
        ratio = np.log(loss[model] / loss[reference])
        changes = [f"{np.expm1(x):+.2%}" for x in (ratio.median(), ratio.mean(), ratio.max())]
        sizes = f"{records[model].median():,.0f} against {records[reference].median():,.0f}"
        speed = np.exp(np.log(seconds[reference] / seconds[model]).mean())
        print_row([model, reference, *changes, sizes, f"{speed:.2f}×"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_option(parser)
    default_cache = Path(__file__).parent / "output" / "optbinning"
    parser.add_argument(
        "--cache", type=Path, default=default_cache, help="for optbinning's results"
    )
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    directory, results = arguments.data / "practical", {}
    for table in read_manifest(directory).query("task == 'binary'").index:
        X, y = read_table(directory, table, MAX_SAMPLED_ROWS)
        cache_path = arguments.cache / f"{table}.json"
        if not cache_path.exists():
            import optbinning  # noqa: F401  # The import is not timed.

            measure_model(run_optbinning, X, y).to_json(cache_path)
        results[table, "optbinning"] = pd.read_json(cache_path, typ="series")
        for name, cfg in CONFIGS.items():
            results[table, name] = measure_model(partial(run_jaxnb, cfg), X, y)
        for name in ("optbinning", *CONFIGS):
            print(table, name, *(f"{value:.5g}" for value in results[table, name]), flush=True)
    print_summary(pd.DataFrame.from_dict(results, orient="index"))


if __name__ == "__main__":
    main()
