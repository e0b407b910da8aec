"""Infer the likelihoods of sparse columns, and combine sparse with dense columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnb.backend.arrays import AnyArray, SparseMatrix, view_sparse_rows

# The maximum ratio between the mean counts of tokens that are adjacent in rank.
MAX_COUNT_RATIO = 3
# A column whose mean exceeds the largest count by this factor is continuous.
OUTLIER_FACTOR = 10
# An outlier column needs this many non-zero values, to exclude tokens repeated in a few documents.
MIN_OUTLIER_VALUES = 5
MAX_VALUE = 2.0**60  # The square of this limit is finite in float32.
MIN_DOCUMENTS = 20  # With fewer documents, it is plausible that no token repeats.
# The minimum number of rare columns from which the scale of the token counts is estimated.
MIN_VOCABULARY_SIZE = 20
# The variance-to-mean ratio of a count is at least 1, unless the row sums are fixed.
MIN_DISPERSION = 0.75
MAX_BINARY_FRACTION = 0.8


def is_sparse_dtype(dtype: Any) -> bool:
    """Whether `dtype` is a pandas sparse dtype with fill value 0. Others are read as dense."""
    fill = getattr(dtype, "fill_value", None)
    return isinstance(fill, int | float | np.number | np.bool_) and fill == 0 and dtype.kind != "O"


def from_pandas(arrays: Sequence[Any], n_rows: int) -> SparseMatrix:
    from scipy import sparse

    if not arrays:
        return sparse.csr_matrix((n_rows, 0))
    values = np.concatenate([array.sp_values for array in arrays])
    rows = np.concatenate([array.sp_index.indices for array in arrays])
    starts = np.cumsum([0, *(array.npoints for array in arrays)])
    return sparse.csc_matrix((values, rows, starts), (n_rows, len(arrays))).tocsr()


def canonicalize_csr(matrix: Any, dtype: Any) -> SparseMatrix:
    """Return `matrix` as CSR with sorted indices and no duplicates, without mutating it."""
    if not matrix.has_canonical_format:
        matrix = matrix.astype(np.float64, copy=True)
        matrix.sum_duplicates()
    return view_sparse_rows(matrix, values=matrix.data.astype(dtype, copy=False))


def interleave_columns(matrix: Any, dense: AnyArray, is_dense: np.ndarray) -> SparseMatrix:
    """Merge `matrix` and `dense` into one CSR matrix; `is_dense` marks the columns of `dense`."""
    from scipy import sparse

    stacked = sparse.hstack([matrix, sparse.csr_matrix(dense)], format="csr", dtype=np.float64)
    column_indices = np.argsort(is_dense, stable=True).astype(stacked.indices.dtype)
    return type(matrix)(
        (stacked.data, column_indices[stacked.indices], stacked.indptr), stacked.shape
    )


def infer_sparse_likelihoods(matrix: Any, *, has_other_columns: bool, is_frame: bool) -> np.ndarray:
    """Return each column's likelihood.

    A multinomial models only proportions, so it requires several count columns.
    """
    is_continuous, is_binary = classify_sparse_columns(matrix)
    likelihoods = np.where(is_continuous, "gaussian", "multinomial")
    n_counts = np.sum(~is_continuous & ~is_binary)
    is_tabular = has_other_columns or is_continuous.any() or len(likelihoods) == 1
    if (is_tabular and n_counts < 2) or (is_frame and n_counts == 0):
        return np.where(is_binary, "bernoulli", "gaussian")
    return likelihoods


def classify_sparse_columns(matrix: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the continuous columns and of the binary columns.

    A column is continuous if it has a negative value, is mostly non-zero without being a frequent
    token, or has values much larger than the token counts.
    """
    matrix = canonicalize_csr(matrix, np.result_type(matrix.dtype, np.float32))
    (n_rows, n_columns), values = matrix.shape, matrix.data

    def count_by_column(entries: Any) -> np.ndarray:
        return sum_by_column(entries) if entries.any() else np.zeros(n_columns)

    def sum_by_column(entries: np.ndarray) -> np.ndarray:
        return np.ones(n_rows) @ view_sparse_rows(matrix, values=entries.astype(float))

    is_negative = count_by_column(values < 0) > 0
    n_present = np.maximum(n_rows - count_by_column(np.isnan(values)), 1)
    if not 0 <= values.min(initial=0) <= values.max(initial=0) <= MAX_VALUE:
        values = np.nan_to_num(values, posinf=0, neginf=0).clip(0, MAX_VALUE)
    n_nonzero = count_by_column(values > 0)
    is_frequent = 2 * n_nonzero > n_present
    is_integer = ~is_negative & (count_by_column(values != np.rint(values)) == 0)
    is_in_unit_interval = ~is_negative & (count_by_column(values > 1) == 0)
    is_binary = is_integer & is_in_unit_interval

    mean = sum_by_column(values) / n_present
    variance = sum_by_column(values**2) / n_present - mean**2
    # The threshold is at least three standard errors below the Poisson dispersion of 1.
    min_dispersion = np.minimum(MIN_DISPERSION, 1 - 3 * np.sqrt(2 / n_present))
    may_be_count = is_integer & (variance >= min_dispersion * mean)
    # The geometric mean of the non-zero values is robust to one long document.
    geometric_mean = np.exp(
        sum_by_column(np.log(values + (values == 0))) / np.maximum(n_nonzero, 1)
    )
    is_rare = ~is_frequent & ~is_negative & (n_nonzero > 0)
    start = np.median(geometric_mean[is_rare]) if is_rare.sum() >= MIN_VOCABULARY_SIZE else 1
    max_count = find_max_token_count(geometric_mean[is_rare | may_be_count], max(start, 1))

    is_token, is_rare_integer = is_binary.copy(), is_rare & is_integer
    # Integer columns among one-hot columns are features such as ages or ratings. In token counts,
    # by contrast, some rare tokens repeat within a document.
    n_binary_entries = n_nonzero[is_rare_integer & is_binary].sum()
    has_repeats = n_binary_entries <= MAX_BINARY_FRACTION * n_nonzero[is_rare_integer].sum()
    if n_rows < MIN_DOCUMENTS or has_repeats:
        is_token |= may_be_count & (geometric_mean <= max_count)
    is_fraction = is_in_unit_interval & ~is_integer
    if is_fraction.any() and has_unit_rows(view_sparse_rows(matrix, values=values), is_fraction):
        is_token |= is_fraction
    is_outlier = (geometric_mean > OUTLIER_FACTOR * max_count) & (n_nonzero >= MIN_OUTLIER_VALUES)
    return is_negative | is_outlier | (is_frequent & ~is_token), is_binary


def find_max_token_count(geometric_means: np.ndarray, start: float) -> float:
    """Return the last of the sorted `geometric_means` before a gap above `MAX_COUNT_RATIO`.

    Token counts have no such gap, whereas a feature such as age is separated from them by one.
    """
    sorted_means = np.unique(np.r_[start, geometric_means[geometric_means > start], np.inf])
    return sorted_means[np.argmax(sorted_means[1:] > MAX_COUNT_RATIO * sorted_means[:-1])]


def has_unit_rows(matrix: Any, columns: np.ndarray) -> bool:
    """Whether `columns` are L1- or L2-normalized per row in one or more blocks, as in tf-idf."""
    norms = (matrix.power(p) @ columns.astype(float) for p in (2, 1))
    return any(np.allclose(norm, norm.round(), rtol=0, atol=1e-4) for norm in norms)
