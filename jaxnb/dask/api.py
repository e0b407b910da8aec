"""Fit and score Dask frames and arrays by map-reduce over their partitions."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce
from typing import Any

import dask
import dask.array as da
import jax
import numpy as np
from jaxtyping import Array, Key

from jaxnb import api, stream
from jaxnb.backend.arrays import get_float_dtype
from jaxnb.backend.progress import show_progress
from jaxnb.core.config import Config
from jaxnb.dask.pairing import pair_with_rows
from jaxnb.dask.partitions import (
    check_frame,
    compute_partition_indexes,
    count_rows,
    get_column,
    get_partitions,
    has_known_chunks,
    merge_column_chunks,
)
from jaxnb.model.outputs import check_no_offset
from jaxnb.model.params import Params, ParamsLike, read_params

MERGE_FAN_IN = 8


@show_progress
def fit(
    key: Key[Array, ""], X: Any, y: Any, cfg: Config | None = None, *, sample_weight: Any = None
) -> Params:
    """Fit the partitions in parallel. The result equals that of `jaxnb.fit_stream` on them.

    Args:
        key: The PRNG key for all random sampling.
        X: A Dask frame or array.
        y: The name of a column of X, which is excluded from the features; a Dask series or array
            with X's partitions; or labels in memory.
        cfg: A config that can be streamed; by default `pav_gnb()`.
        sample_weight: Relative weights of the rows, in any of the forms that `y` accepts.

    Returns:
        The model, in memory.

    Raises:
        ValueError: If y is not a name, and its values are not known to be in X's row order.

    Examples:
        >>> import jax, jaxnb
        >>> X = da.from_array(np.array([[0.0], [1.0], [4.0], [5.0]]), chunks=(2, 1))
        >>> params = jaxnb.dask.fit(jax.random.key(0), X, [0, 0, 1, 1], jaxnb.naive_bayes())
        >>> print(f"{jaxnb.posterior(params, [[2.4]])[0, 1]:.3f}")
        0.168
    """
    empty_state, tables = stream.start(key, cfg), get_partitions(X)
    arguments = {"y": y} | ({} if sample_weight is None else {"sample_weight": sample_weight})
    column_names = {name: column for name, column in arguments.items() if np.isscalar(column)}
    vectors = arguments | {
        name: get_column(X, name, column) for name, column in column_names.items()
    }
    # The indexes are computed lazily and cached, because computing them may read all of X.
    get_indexes = cache(partial(compute_partition_indexes, X, tables))
    vector_partitions = {
        name: get_partitions(vector)
        if name in column_names
        else pair_with_rows(name, vector, X, tables, get_indexes)
        for name, vector in vectors.items()
    }
    # Bootstrap counts are keyed by row index, so a first pass over the labels or weights counts
    # each partition's rows.
    if sample_weight is not None:
        sizes = count_rows(
            np.count_nonzero, vectors["sample_weight"], vector_partitions["sample_weight"]
        )
    else:
        sizes = (
            X.chunks[0]
            if has_known_chunks(X)
            else count_rows(len, vectors["y"], vector_partitions["y"])
        )
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    states = [
        dask.delayed(count_partition)(
            OpaquePytree(replace(empty_state, next_row=start, n_batches=partition_index)),
            table,
            column_names,
            **{
                name: partitions[partition_index]
                for name, partitions in vector_partitions.items()
                if name not in column_names
            },
        )
        for partition_index, (start, table) in enumerate(zip(starts, tables, strict=True))
    ]
    return stream.finish(build_merge_tree(states).compute())


def posterior(params: ParamsLike, X: Any) -> Any:
    """Lazily apply `jaxnb.posterior` to each partition of `X`.

    Args:
        params: A fitted model.
        X: A Dask frame or array.

    Returns:
        A lazy [rows, classes] array, or a frame with one column per class.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> lazy = jaxnb.dask.posterior(params, da.from_array(np.array([[2.4]])))
        >>> print(lazy.compute().round(3))
        [[0.832 0.168]]
    """
    params = read_params(params)
    params.schema.require_labels("posterior")
    return score_partitions(
        api.posterior, params, X, np.zeros((0, len(params.classes)), get_float_dtype())
    )


def predict(params: ParamsLike, X: Any) -> Any:
    """Lazily apply `jaxnb.predict` to each partition of `X`.

    Args:
        params: A fitted model.
        X: A Dask frame or array.

    Returns:
        A lazy array or series with one label per row.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[0.0], [1.0], [4.0], [5.0]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> lazy = jaxnb.dask.predict(params, da.from_array(np.array([[2.4], [2.6]])))
        >>> print(lazy.compute())
        [0 1]
    """
    params = read_params(params)
    empty = np.zeros(0) if params.schema.is_numeric_target else params.classes[:0]
    return score_partitions(api.predict, params, X, empty)


class OpaquePytree:
    """Wraps a pytree so that Dask does not traverse its fields for tasks and rebuild it.

    It also propagates the caller's `jax_enable_x64` setting to the workers.
    """

    def __init__(self, content: Any) -> None:
        self.content, self.x64 = content, get_float_dtype() == np.float64

    def call_function(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with jax.enable_x64(self.x64):
            return function(self.content, *arguments, **keywords)


def count_partition(
    state: OpaquePytree, X: Any, column_names: dict[str, Any], **vectors: Any
) -> stream.Stream:
    # Select the columns in this task, so that a recomputed shuffle cannot misalign them with X.
    if column_names:
        vectors |= {name: X[column] for name, column in column_names.items()}
        X = X.drop(columns=list(column_names.values()))
    return state.call_function(stream.update, X, **vectors)


def build_merge_tree(states: list[Any]) -> Any:
    """Merge the delayed streams `states` by tree reduction."""
    while len(states) > 1:
        groups = (states[i : i + MERGE_FAN_IN] for i in range(0, len(states), MERGE_FAN_IN))
        states = [dask.delayed(merge_streams)(*group) for group in groups]
    return states[0]


def merge_streams(*states: stream.Stream) -> stream.Stream:
    return reduce(stream.merge, states)


def score_partitions(
    function: Callable[..., Any], params: Params, X: Any, empty_result: np.ndarray
) -> Any:
    check_no_offset("jaxnb.dask", params.schema, "Call jaxnb.predict in map_partitions.")
    # All tasks share one copy of the params in the graph.
    model = dask.delayed(OpaquePytree(jax.device_get(params)))
    if isinstance(X, da.Array):
        axes, classes = (
            "rk"[: empty_result.ndim],
            dict(zip("k", empty_result.shape[1:], strict=False)),
        )
        arguments = function, None, model, None, merge_column_chunks(X), "rc"
        return da.blockwise(
            score_array, axes, *arguments, new_axes=classes, concatenate=True, meta=empty_result
        )
    check_frame(X)
    meta = convert_to_pandas(empty_result, X._meta.index[:0], params)
    return X.map_partitions(score_frame, function, model, meta=meta)


def score_array(function: Callable[..., Any], params: OpaquePytree, X: Any) -> np.ndarray:
    return np.asarray(params.call_function(function, X))


def score_frame(X: Any, function: Callable[..., Any], params: OpaquePytree) -> Any:
    return convert_to_pandas(score_array(function, params, X), X.index, params.content)


def convert_to_pandas(result: np.ndarray, index: Any, params: Params) -> Any:
    import pandas as pd

    if result.ndim == 1:
        return pd.Series(result, index, name="prediction")
    return pd.DataFrame(result, index, params.classes)
