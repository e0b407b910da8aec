"""Per-column missing fractions and ranges of the training data, for drift detection."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import (
    AnyArray,
    Matrix,
    SparseMatrix,
    divide_safely,
    get_float_dtype,
    get_namespace,
    is_sparse,
    is_traced,
)
from jaxnb.backend.compilation import jit
from jaxnb.backend.threads import run_jobs
from jaxnb.learners.naive_bayes.discrete import TOKEN_LIKELIHOODS
from jaxnb.tables.schema import Schema
from jaxnb.tables.vectors import find_retained_rows

RANGELESS_LIKELIHOODS = ("nominal", "bernoulli", *TOKEN_LIKELIHOODS)
# The block size is small enough for a block to stay in the CPU cache between reductions.
VALUES_PER_BLOCK, MIN_BLOCK_ROWS = 2**18, 256
VALUES_PER_LOOP, REDUCTION_CHUNKS = 2**10, 16
FLOAT32_MAX = float(np.finfo(np.float32).max)


class Profile(NamedTuple):
    """Statistics of the training rows of positive weight. The shapes depend only on the schema.

    An unknown range is (-inf, inf), and the range of a column without values is (inf, -inf).
    """

    missing: Float[AnyArray, " columns"]  # The fraction of missing values.
    # The minimum and maximum of each column in `find_range_columns`.
    bounds: Float[AnyArray, "2 range_columns"]

    @staticmethod
    def from_bounds(missing: AnyArray, low: AnyArray, high: AnyArray) -> "Profile":
        bounds = round_to_float32(get_namespace(low, high).stack([low, high]))
        return Profile(missing.astype(get_float_dtype()), bounds.astype(get_float_dtype()))


def round_to_float32(values: AnyArray) -> AnyArray:
    """Round to float32, so that a downcast copy of the training data stays within its range."""
    xp = get_namespace(values)
    return xp.where(xp.isinf(values), values, values.clip(-FLOAT32_MAX, FLOAT32_MAX)).astype(
        np.float32
    )


def find_range_columns(schema: Schema) -> Int[np.ndarray, " range_columns"]:
    return np.flatnonzero(~schema.mask_likelihoods(RANGELESS_LIKELIHOODS))


def compute_profile(matrix: Matrix, weight: AnyArray, schema: Schema) -> Profile:
    retained_rows, range_columns = find_retained_rows(weight), find_range_columns(schema)
    if is_sparse(matrix):
        return compute_sparse_profile(
            matrix if retained_rows is None else matrix[retained_rows], range_columns
        )
    if isinstance(matrix, np.ndarray) and not is_traced(weight):
        return compute_host_profile(matrix, retained_rows, schema, range_columns)
    values = restore_missing_values(matrix, schema)
    values = round_to_float32(values.astype(float)) if isinstance(values, np.ndarray) else values
    return compute_device_profile(values, weight != 0, range_columns)


def restore_missing_values(values: AnyArray, schema: Schema) -> AnyArray:
    """Replace the codes of missing levels with NaN, and the NaN of dropped levels with -1."""
    if dropped := [c.column for c in schema.categories if c.dropped_fraction]:
        xp, has_dropped = get_namespace(values), np.isin(np.arange(schema.n_columns), dropped)
        values = xp.where(xp.isnan(values) & has_dropped[None], -1, values)
    missing_codes = {
        c.column: c.missing_code for c in schema.categories if c.non_missing_levels != c.values
    }
    if not missing_codes:
        return values
    codes = np.array(
        [[missing_codes.get(j, np.nan) for j in range(schema.n_columns)]], values.dtype
    )
    return get_namespace(values).where(values == codes, np.nan, values)


def compute_host_profile(
    matrix: np.ndarray, row_indices: np.ndarray | None, schema: Schema, range_columns: np.ndarray
) -> Profile:
    """Profile `row_indices` (None for all rows) in one pass, reducing blocks in parallel."""
    n_rows = len(matrix if row_indices is None else row_indices)
    block_rows = max(VALUES_PER_BLOCK // matrix.shape[1], MIN_BLOCK_ROWS)

    def reduce_block(start: int) -> np.ndarray:
        rows = slice(start, start + block_rows)
        block: Any = matrix[rows if row_indices is None else row_indices[rows]]
        block = restore_missing_values(block, schema)
        low, missing_count = reduce_columns(np.minimum, block), np.zeros(block.shape[1])
        if np.isnan(low).any():
            missing_count = reduce_columns(np.add, np.isnan(block))
            low = reduce_columns(np.fmin, block)
        return np.array([missing_count, low, reduce_columns(np.fmax, block)], float)

    blocks = run_jobs(reduce_block, range(0, n_rows, block_rows), parallel=True)
    missing_counts, lows, highs = np.stack(blocks, axis=1)
    low, high = np.fmin.reduce(lows, initial=np.inf), np.fmax.reduce(highs, initial=-np.inf)
    return Profile.from_bounds(
        missing_counts.sum(0) / n_rows, low[range_columns], high[range_columns]
    )


def reduce_columns(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Reduce over axis 0, batching short rows to amortize NumPy's per-row loop overhead."""
    vector_width = min(VALUES_PER_LOOP // values.shape[1], math.isqrt(len(values)))
    if vector_width > 1 and values.flags.c_contiguous:
        n_full_rows = len(values) // vector_width * vector_width
        partial_result = operation.reduce(
            values[:n_full_rows].reshape(-1, vector_width, values.shape[1])
        )
        values = np.concatenate([partial_result, values[n_full_rows:]])
    return operation.reduce(values)


@jit()
def compute_device_profile(
    values: Array, is_retained: Bool[Array, " rows"], range_columns: Int[Array, " range_columns"]
) -> Profile:
    values = lax.stop_gradient(values.astype(get_float_dtype()))
    is_present = ~jnp.isnan(values) & is_retained[:, None]
    n_rows = is_retained.sum(dtype=values.dtype)

    def reduce_chunks(operation: Any, terms: Array | int, identity: float) -> Array:
        """Combine row chunks element-wise first, because XLA reduces over axis 0 slowly."""
        terms = jnp.where(is_present, terms, identity).astype(values.dtype)
        size = len(terms) // REDUCTION_CHUNKS
        chunks = [terms[chunk * size : (chunk + 1) * size] for chunk in range(REDUCTION_CHUNKS)]
        return jnp.concatenate([reduce(operation, chunks), terms[REDUCTION_CHUNKS * size :]])

    missing = divide_safely(n_rows - reduce_chunks(jnp.add, 1, 0).sum(0), n_rows)
    low, high = (
        reduce_chunks(jnp.minimum, values, np.inf),
        reduce_chunks(jnp.maximum, values, -np.inf),
    )
    return Profile.from_bounds(missing, low.min(0)[range_columns], high.max(0)[range_columns])


def compute_sparse_profile(matrix: SparseMatrix, range_columns: np.ndarray) -> Profile:
    is_missing, (n_rows, n_columns) = np.isnan(matrix.data), matrix.shape
    missing = np.bincount(matrix.indices[is_missing], minlength=n_columns) / n_rows
    low, high = np.full(n_columns, np.inf), np.full(n_columns, -np.inf)
    if len(range_columns):
        has_zero = np.bincount(matrix.indices, minlength=n_columns) < n_rows
        low[has_zero] = high[has_zero] = 0
        columns, values = matrix.indices[~is_missing], matrix.data[~is_missing].astype(float)
        np.minimum.at(low, columns, values)
        np.maximum.at(high, columns, values)
    return Profile.from_bounds(missing, low[range_columns], high[range_columns])


def join_profiles(profiles: Sequence[Any], n_rows: Sequence[AnyArray]) -> Profile | None:
    """Merge `profiles`, weighted by `n_rows`. Return None if any profile is None."""
    if any(profile is None for profile in profiles):
        return None
    xp = get_namespace(profiles, n_rows)
    sizes = xp.stack([xp.asarray(size, get_float_dtype()) for size in n_rows])
    missing = (sizes[:, None] * xp.stack([p.missing for p in profiles])).sum(0) / sizes.sum()
    low, high = zip(*(xp.asarray(profile.bounds) for profile in profiles), strict=True)
    return Profile.from_bounds(missing, reduce(xp.minimum, low), reduce(xp.maximum, high))
