"""Split Dask frames and arrays into delayed partitions of whole rows."""

from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.dataframe.dask_expr._expr import Blockwise


def get_partitions(collection: Any) -> list[Any]:
    """Return the delayed partitions of `collection`, without graph optimization.

    Optimization would plan X and y separately, which could misalign their rows.
    """
    if isinstance(collection, da.Array):
        return list(merge_column_chunks(collection).to_delayed(optimize_graph=False).ravel())
    check_frame(collection)
    return collection.to_delayed(optimize_graph=False)


def get_column(X: Any, name: str, column: Any) -> Any:
    if column not in getattr(X, "columns", ()):
        raise ValueError(
            f"{name} is {column!r}, but X has no such column. Pass the name of a column of a Dask "
            "frame, or one value per row."
        )
    return X[column]


def count_rows(count: Callable[[Any], Any], vector: Any, partitions: list[Any]) -> tuple[int, ...]:
    # An optimized series reads only its column. Optimization may move partition boundaries,
    # unless tuning is off and every operation maps one partition to one.
    if is_frame(vector) and all(isinstance(e, Blockwise) for e in vector.expr.walk()):
        with dask.config.set({"optimization.tune.active": False}):
            partitions = vector.to_delayed()
    return dask.compute(*map(dask.delayed(count), partitions))


def merge_column_chunks(array: da.Array) -> da.Array:
    is_split = array.ndim == 2 and array.numblocks[1] > 1
    return array.rechunk({1: -1}) if is_split else array


def is_frame(value: Any) -> bool:
    """Whether `value` is a Dask frame or series."""
    return hasattr(value, "map_partitions")


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc") and not is_frame(value)


def check_frame(X: Any) -> None:
    if not is_frame(X):
        raise TypeError(
            f"X is a {type(X).__name__}. Pass a Dask frame or array, or use jaxnb's "
            "in-memory functions."
        )


def has_known_chunks(*collections: Any) -> bool:
    """Whether all `collections` are Dask arrays with known chunk lengths."""
    return all(isinstance(c, da.Array) and not np.isnan(c.shape[0]) for c in collections)


def compute_partition_indexes(X: Any, tables: list[Any]) -> tuple[Any, ...]:
    """Return each partition's index. For an array, it is a range of the partition's length."""
    if has_known_chunks(X):
        return tuple(map(range, X.chunks[0]))
    if isinstance(X, da.Array):
        return tuple(map(range, dask.compute(*map(dask.delayed(len), tables))))
    return dask.compute(*(table.index for table in tables))
