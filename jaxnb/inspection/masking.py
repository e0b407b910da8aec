"""Masked samples: rows in which some values are replaced by those of other rows.

Sparse input stays sparse.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxnb.backend.arrays import Matrix, is_sparse
from jaxnb.backend.double_float import has_unseen_payload
from jaxnb.model.params import Params
from jaxnb.runtime.scoring import score_outputs

MAX_BATCH_VALUES = 2**22
# A dense matrix with at least `MIN_SPARSE_COLUMNS` columns, and a fraction of nonzero values of at
# most `MAX_SPARSE_DENSITY`, is converted to CSR.
MIN_SPARSE_COLUMNS = 256
MAX_SPARSE_DENSITY = 0.1


class Substitutions(NamedTuple):
    """Pairs of a row and a replacement row, and the values in which they differ, sorted by pair.

    Substituting an equal value has no effect, and most token counts and categories are equal.
    """

    pair: Int[np.ndarray, " substitutions"]
    column: Int[np.ndarray, " substitutions"]
    rank: Int[np.ndarray, " substitutions"]  # The index of the substitution within its pair.
    # `rows`, `replacements` and `ranks` are [pairs, columns], with one sparsity pattern if sparse.
    rows: Any
    replacements: Any
    ranks: Any  # -1 where a value is not substituted.

    @property
    def counts_by_pair(self) -> Int[np.ndarray, " pairs"]:
        return np.bincount(self.pair, minlength=self.rows.shape[0])

    def build_masked_samples(self, pair: np.ndarray, start: np.ndarray, stop: np.ndarray) -> Matrix:
        """The row of each `pair`, with the substitutions of rank in [`start`, `stop`) applied."""
        rows, replacements, ranks = self.rows[pair], self.replacements[pair], self.ranks[pair]
        if not is_sparse(self.rows):
            return np.where((start[:, None] <= ranks) & (ranks < stop[:, None]), replacements, rows)
        start, stop = (bound.repeat(np.diff(rows.indptr)) for bound in (start, stop))
        is_substituted = (start <= ranks.data) & (ranks.data < stop)
        rows.data = np.where(is_substituted, replacements.data, rows.data)
        rows.eliminate_zeros()
        return rows

    def score_masked_samples(
        self,
        params: Params,
        pair: np.ndarray,
        start: np.ndarray,
        stop: np.ndarray,
        score_rows: Callable[..., Any] = score_outputs,
    ) -> Float[np.ndarray, "samples classes"]:
        """The scores of `build_masked_samples`, computed in batches to limit memory use."""
        scores = np.empty((len(pair), params.schema.n_outputs))
        for chunk in make_chunks(len(pair), MAX_BATCH_VALUES // count_values_per_row(self.rows)):
            samples = self.build_masked_samples(pair[chunk], start[chunk], stop[chunk])
            scores[chunk] = score_rows(params, samples)
        return scores


def find_substitutions(
    rows: Any, replacements: Any, params: Params, priority: np.ndarray | None = None
) -> Substitutions:
    """Find where `rows` and `replacements` differ, in the columns that some member uses.

    Args:
        priority: [any, columns]. The substitutions of pair i are ranked by the values in
            `priority[i % len(priority)]`. By default they are in column order.
    """
    from scipy import sparse

    use_sparse = is_mostly_zero(rows) or is_mostly_zero(replacements)
    if use_sparse:
        rows, replacements = sparse.csr_array(rows), sparse.csr_array(replacements)
        stored = (rows != 0) + (replacements != 0)
        pair, column = stored.nonzero()
        row_values, replacement_values = (
            matrix[pair, column] if len(pair) else np.zeros(0) for matrix in (rows, replacements)
        )
    else:
        pair, column = np.indices(rows.shape).reshape(2, -1)
        row_values, replacement_values = np.ravel(rows), np.ravel(replacements)
    row_values, replacement_values = row_values.astype(float), replacement_values.astype(float)
    is_used: Any = np.concatenate([fitted.columns for fitted in params.model.ensembles]).any(0)
    is_equal = row_values == replacement_values
    is_equal |= np.isnan(row_values) & np.isnan(replacement_values)
    is_equal &= has_unseen_payload(row_values) == has_unseen_payload(replacement_values)
    flat_indices = np.flatnonzero(~is_equal & is_used[column])
    pair, column = pair[flat_indices], column[flat_indices]
    if priority is not None:
        order = np.lexsort((priority[pair % len(priority), column], pair))
        flat_indices, column = flat_indices[order], column[order]
    rank, ranks = np.arange(len(pair)) - np.searchsorted(pair, pair), np.full(len(row_values), -1)
    ranks[flat_indices] = rank

    def build_matrix(values: np.ndarray) -> Any:
        if use_sparse:
            return sparse.csr_array((values, stored.indices, stored.indptr), rows.shape)
        return values.reshape(rows.shape)

    return Substitutions(
        pair,
        column,
        rank,
        build_matrix(row_values),
        build_matrix(replacement_values),
        build_matrix(ranks),
    )


def is_mostly_zero(matrix: Any) -> bool:
    """Whether `matrix` is sparse, or is wide and has few enough nonzero values to convert."""
    if is_sparse(matrix):
        return True
    return (
        matrix.shape[1] >= MIN_SPARSE_COLUMNS
        and np.count_nonzero(matrix) <= MAX_SPARSE_DENSITY * matrix.size
    )


def count_values_per_row(matrix: Matrix) -> int:
    """An upper bound on the mean number of values per row; if sparse, of stored values."""
    return 1 + matrix.size // max(matrix.shape[0], 1)


def make_chunks(length: int, chunk_size: int) -> list[slice]:
    chunk_size = max(chunk_size, 1)
    return [slice(start, min(start + chunk_size, length)) for start in range(0, length, chunk_size)]


def select_representative_rows(
    posterior: Float[np.ndarray, "rows classes"], max_rows: int, offset: float = 0.5
) -> Int[np.ndarray, " sample"]:
    """Systematic sample of at most `max_rows` rows, sorted by predicted class and probability.

    Unlike a simple random sample, even a small systematic sample preserves the class proportions.
    """
    order = np.lexsort((posterior.max(1), posterior.argmax(1)))
    if len(order) <= max_rows:
        return order
    return order[((np.arange(max_rows) + offset) * len(order) / max_rows).astype(int)]
