"""Indexed reads and functional updates, on either backend."""

import math
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxnb.backend.arrays import AnyArray
from jaxnb.backend.namespace import is_numpy_backend

MAX_GATHER_SIZE = 2**18  # NumPy's `take` copies its indices to int64, so large ones are split.


def at(array: AnyArray) -> Any:
    """Return `array.at`, JAX's interface for indexed updates that return a new array."""
    return NumpyIndexer(np.asarray(array)) if is_numpy_backend() else jnp.asarray(array).at


def gather_rows(table: AnyArray, indices: Int[AnyArray, "*shape"]) -> Array:
    """Return `table[indices]`, for `indices` that are non-negative and in range."""
    if is_numpy_backend() and indices.size > MAX_GATHER_SIZE and indices.ndim == 2:
        chunks = np.array_split(indices, -(-indices.size // MAX_GATHER_SIZE), axis=1)
        results = [table.take(chunk, axis=0, mode="clip") for chunk in chunks]
        return np.concatenate(results, axis=1)  # type: ignore[return-value]
    if is_numpy_backend():
        return table.take(indices, axis=0, mode="clip")  # type: ignore[return-value]
    return at(table)[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def gather_elements(array: AnyArray, indices: Int[AnyArray, "*batch n"]) -> Array:
    """Return `array[indices]`, inside or outside a kernel. An index out of range is clipped.

    On JAX, there are no batch axes.
    """
    if is_numpy_backend():
        return gather_rows(array, indices)
    dimension_numbers = jax.lax.GatherDimensionNumbers((), (0,), (0,))
    indices = indices.astype(jnp.uint32)[:, None]
    return jax.lax.gather(array, indices, dimension_numbers, (1,), mode="promise_in_bounds")


def get_row(array: Array, index: Array) -> Array:
    """Return `array[index]`. On NumPy, `index` may be a vector."""
    if is_numpy_backend():
        return array[index]
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def gather_by_column(
    table: Float[AnyArray, "*batch levels columns"], indices: Int[AnyArray, "rows columns"]
) -> Float[Array, "*batch rows columns"]:
    """Return `table[..., indices[i, j], j]`, or 0 for an index of at least `levels`.

    On JAX, there are no batch axes.
    """
    if not is_numpy_backend():
        return jnp.take_along_axis(table, indices, 0, fill_value=0)
    n_levels, n_columns = table.shape[-2:]
    values = table[..., indices.clip(0, n_levels - 1), np.arange(n_columns)]
    return np.where(indices < n_levels, values, 0)  # type: ignore[return-value]


def scatter_rows(
    weight: Float[AnyArray, "*batch rows"], index: tuple[AnyArray, ...], shape: tuple[int, ...]
) -> Float[Array, "*batch_and_shape"]:
    """Sum each row's `weight` into an array of `shape`, at each of the row's indices.

    The arrays of `index` broadcast to [rows, columns], and an index that is too large is dropped.
    On JAX, there are no batch axes.
    """
    if not is_numpy_backend():
        return jnp.zeros(shape, weight.dtype).at[index].add(weight[:, None], mode="drop")
    from scipy.sparse import csr_array  # The import takes 0.1 s.

    flat_index = np.ravel_multi_index(index, shape, "clip")
    is_valid = reduce(np.logical_and, map(np.less, index, shape))
    row_starts = np.arange(len(flat_index) + 1) * flat_index.shape[1]
    entries = is_valid.astype(weight.dtype).ravel(), flat_index.ravel(), row_starts
    one_hot = csr_array(entries, (len(flat_index), math.prod(shape)))
    return (weight @ one_hot).reshape(weight.shape[:-1] + shape)


def write_by_column(
    table: Float[Array, "*batch levels columns"],
    indices: Int[Array, "*batch columns"],
    values: Float[Array, "*batch columns"],
) -> Float[Array, "*batch levels columns"]:
    """Set `table[..., indices[..., j], j]` to `values[..., j]`, unless that index is negative.

    On NumPy, `table` is updated in place, so that the cost is independent of `levels`.
    """
    if not is_numpy_backend():
        levels = jnp.arange(table.shape[-2], dtype=indices.dtype)
        return jnp.where(levels[:, None] == indices[..., None, :], values[..., None, :], table)
    is_valid = indices >= 0
    *batch, columns = np.nonzero(is_valid)
    index: Any = *batch, indices[is_valid], columns
    np.asarray(table)[index] = values[is_valid]
    return table


def count_indices(
    indices: Int[AnyArray, "*batch draws"], is_valid: Bool[AnyArray, " draws"], size: int
) -> UInt8[Array, "*batch size"]:
    """Count the occurrences of each index where `is_valid`. On JAX, there are no batch axes."""
    if not is_numpy_backend():
        return at(jnp.zeros(size, jnp.uint8))[jnp.where(is_valid, indices, -1)].add(
            1, mode="drop", wrap_negative_indices=False
        )
    offsets = np.arange(math.prod(indices.shape[:-1])).reshape(*indices.shape[:-1], 1) * size
    valid_indices = indices if is_valid.all() else indices.compress(is_valid, -1)
    counts = np.bincount((valid_indices + offsets).ravel(), minlength=offsets.size * size)
    return counts.astype(np.uint8).reshape(*indices.shape[:-1], size)  # type: ignore[return-value]


class NumpyIndexer:
    """The subset of `jax.Array.at` that jaxnb uses.

    With `mode` "drop", "fill" or "clip", each index must be an integer array. An index is then out
    of range if it is negative or too large.
    """

    def __init__(self, array: np.ndarray, index: Any = None) -> None:
        self.array, self.index = array, index

    def __getitem__(self, index: Any) -> "NumpyIndexer":
        return NumpyIndexer(self.array, index)

    def get(self, mode: str, fill_value: Any = None) -> np.ndarray:
        values = self.array.take(self.index, axis=0, mode="clip")
        if mode != "fill":
            return values
        return np.where((self.index >= 0) & (self.index < len(self.array)), values, fill_value)

    def set(self, values: Any, **options: Any) -> np.ndarray:
        return self.apply_update(np.ndarray.__setitem__, values, options.get("mode"))

    def add(self, values: Any, **options: Any) -> np.ndarray:
        return self.apply_update(np.add.at, values, options.get("mode"))

    def min(self, values: Any, **options: Any) -> np.ndarray:
        return self.apply_update(np.minimum.at, values, options.get("mode"))

    def apply_update(self, update: Any, values: Any, mode: str | None) -> np.ndarray:
        result, index, values = self.array.copy(), self.index, np.asarray(values, self.array.dtype)
        if mode == "drop":
            index = index if isinstance(index, tuple) else (index,)
            *index, values = np.broadcast_arrays(*index, values)
            in_range = [(i >= 0) & (i < n) for i, n in zip(index, result.shape, strict=True)]
            is_valid = np.logical_and.reduce(in_range)
            index, values = tuple(i[is_valid] for i in index), values[is_valid]
        update(result, index, values)
        return result
