"""Fit a directory of Parquet files in one pass, both as a stream and on a Dask cluster.

Without arguments, it first writes simulated rows to a temporary directory.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import dask.dataframe as dd
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
from dask.utils import natural_sort_key
from distributed import Client

import jaxnb

KEY = jax.random.key(0)


def write_simulated_data(directory: Path) -> None:
    X, y, _ = jaxnb.datasets.simulate(KEY, n_rows=40_000, n_columns=8)
    table = pd.DataFrame(X).add_prefix("sensor ")
    table["site"] = np.array(["north", "east", "south", "west"])[y + (X[:, 0] > 2)]
    table["state"] = np.array(["idle", "running", "overloaded"])[y]
    dd.from_pandas(table, npartitions=4).to_parquet(directory, write_index=False)


def iter_batches(
    files: list[str], columns: list[str], target: str
) -> Iterator[tuple[pa.Table, pa.Array]]:
    for file in files:
        for batch in pyarrow.dataset.dataset(file).to_batches(columns=[*columns, target]):
            yield batch.select(columns), batch[target]


def compare_stream_and_dask(
    directory: Path, target: str, dropped_columns: list[str], n_workers: int
) -> None:
    files = sorted(map(str, directory.glob("*.parquet")), key=natural_sort_key)
    if not files:
        raise ValueError(f"{directory} contains no .parquet files.")
    frame = dd.read_parquet(files)
    non_features = target, *dropped_columns
    if missing_columns := [name for name in non_features if name not in frame.columns]:
        raise ValueError(
            f"The files have no column {missing_columns[0]!r}. Pass one of {list(frame.columns)}."
        )
    columns = [name for name in frame.columns if name not in non_features]

    streamed = jaxnb.fit_stream(KEY, iter_batches(files, columns, target))
    print(streamed)

    # For a real cluster, pass the address of its scheduler instead.
    with Client(n_workers=n_workers, host="127.0.0.1", dashboard_address=None):
        labeled = dd.read_parquet(files, columns=[*columns, target])
        distributed = jaxnb.dask.fit(KEY, labeled, target)
        scored = frame.assign(_predicted=jaxnb.dask.predict(distributed, frame))
        is_correct = scored.map_partitions(
            lambda partition: partition["_predicted"] == partition[target], meta=(None, bool)
        )
        print(f"Accuracy on the training rows: {is_correct.mean().compute():.3f}")

    first_rows = frame.head(1000)
    difference = jaxnb.posterior(streamed, first_rows) - jaxnb.posterior(distributed, first_rows)
    print(f"The two models' posteriors differ by at most {np.abs(difference).max():.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("target", nargs="?", default="state", help="the column to predict")
    parser.add_argument("--drop", nargs="+", default=[], help="columns to ignore, such as an ID")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.directory or Path(temporary_directory)
        if arguments.directory is None:
            write_simulated_data(directory)
        try:
            compare_stream_and_dask(directory, arguments.target, arguments.drop, arguments.workers)
        except (OSError, ValueError) as error:
            sys.exit(str(error))


if __name__ == "__main__":  # Dask's worker processes import this file again.
    main()
