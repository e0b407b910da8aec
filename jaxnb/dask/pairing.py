"""Pair labels and weights with the rows of a Dask collection, or reject them."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd
from dask.core import flatten

from jaxnb.dask.frame_order import find_frame_orders, find_pandas_orders
from jaxnb.dask.partitions import get_partitions, has_known_chunks, is_frame, is_pandas
from jaxnb.dask.task_order import INPUT_ORDER, RowOrders, find_task_orders, get_name
from jaxnb.tables.labels import check_aligned, read_vector

COLUMN_NAME_ADVICE = (
    "Keep {0} as a column of X's frame from the start, and pass that frame and the column's name, "
    "as in jaxnb.dask.fit(key, frame, {0}='name')."
)


def pair_with_rows(
    name: str, vector: Any, X: Any, tables: list[Any], indexes: Callable[[], tuple[Any, ...]]
) -> list[Any]:
    """Split `vector` as X's partitions `tables`, if its values are known to be in X's row order."""
    has_common_order = not find_row_orders(X).isdisjoint(find_row_orders(vector))
    is_lazy, has_index = dask.is_dask_collection(vector), is_frame(vector) or is_pandas(vector)
    # Otherwise only the indexes can prove it.
    if not (has_common_order or (has_source_index(X, tables) and (has_index or not is_lazy))):
        raise make_order_error(name)
    if not (has_common_order or has_index):
        if not all(isinstance(index, pd.RangeIndex) for index in indexes()):
            raise make_order_error(name)
        vector = pd.Series(read_vector(vector, name, len(vector)))  # Indexed by row number.
    if not is_lazy or has_known_chunks(vector, X):
        parts = split_vector(name, vector, indexes())
    elif len(parts := get_partitions(vector)) != len(tables):
        counts = f"{name} has {len(parts):,} partitions, but X has {len(tables):,}."
        raise ValueError(f"{counts} {COLUMN_NAME_ADVICE.format(name)}")
    pairs = list(zip(tables, parts, strict=True))
    if not has_common_order:
        return [
            dask.delayed(check_index_proves_order)(name, *pair, number == 0 and len(pairs) > 1)
            for number, pair in enumerate(pairs)
        ]
    if is_frame(X) and is_frame(vector):
        return [dask.delayed(check_indexes_match)(name, *pair) for pair in pairs]
    return parts


def find_row_orders(values: Any) -> RowOrders:
    if is_frame(values):
        return find_frame_orders(values)
    if isinstance(values, da.Array):
        keys = flatten(values.__dask_keys__())
        return find_task_orders(values.__dask_graph__(), keys, has_known_chunks(values))
    return find_pandas_orders(values.index) if is_pandas(values) else frozenset({INPUT_ORDER})


def has_source_index(X: Any, tables: list[Any]) -> bool:
    """A join or a reset generates an index without divisions, and `from_dask_array` one with."""
    if not (is_frame(X) and X.known_divisions):
        return False
    return not any("from-dask-array" in get_name(key) for key in tables[0].dask)


def split_vector(name: str, vector: Any, indexes: tuple[Any, ...]) -> list[Any]:
    """Values in memory, or an array of known chunks, in parts as long as the indexes."""
    sizes = tuple(map(len, indexes))
    if len(vector) != sum(sizes):
        raise ValueError(
            f"{name} has {len(vector):,} values, but X has {sum(sizes):,} rows. "
            "Pass one value per row of X."
        )
    if isinstance(vector, da.Array):
        return get_partitions(vector.rechunk({0: sizes}))
    if is_pandas(vector) and not isinstance(indexes[0], range):
        try:
            check_aligned(indexes[0].append(list(indexes[1:])).to_series(), **{name: vector})
        except ValueError:  # Its advice is for a frame in memory.
            raise make_order_error(name) from None
    values = vector.iloc if is_pandas(vector) else read_vector(vector, name, len(vector))
    borders = pairwise(np.cumsum([0, *sizes]))
    return [dask.delayed(values[start:stop], traverse=False) for start, stop in borders]


def is_positional(index: pd.Index) -> bool:
    """Whether `index` may have been reset, and so says nothing about the row order."""
    return np.array_equal(index, np.arange(len(index)))


def check_indexes_match(name: str, X: Any, values: Any) -> Any:
    if not (X.index.equals(values.index) or is_positional(X.index) or is_positional(values.index)):
        advice = COLUMN_NAME_ADVICE.format(name)
        raise ValueError(f"X and {name} differ in a partition's index. {advice}")
    return values


def check_index_proves_order(name: str, X: Any, values: Any, is_first_of_several: bool) -> Any:
    """Row numbers start at 0 in the first partition; a reset index does so in the others too."""
    index = X.index
    is_equal = index.equals(values.index) and index.names == values.index.names
    may_be_reset = len(index) > 1 and index.name is None and is_positional(index)
    if not (is_equal and index.is_unique) or (may_be_reset and not is_first_of_several):
        raise make_order_error(name)
    return values


def make_order_error(name: str) -> ValueError:
    return ValueError(
        f"{name} may be in another order than X's rows: one of them went through an operation that "
        "is not known to preserve the row order, such as a sort, sample, join, persist, "
        f"map_partitions or map_blocks. {COLUMN_NAME_ADVICE.format(name)} For arrays, apply such "
        "operations to one array that holds both, and slice its columns afterwards."
    )
