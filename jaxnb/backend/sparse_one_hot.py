"""The NumPy implementation of `one_hot`: SciPy CSR matrices, one per block of rows.

Blocks are multiplied on several threads, and bound the length of a float32 sum. They depend only
on the shape, so the results do not depend on the number of threads.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, get_float_dtype
from jaxnb.backend.threads import run_jobs

BLOCK_ROWS = 30_000  # Not a power of two, whose strides would collide in the CPU cache.
MAX_SEPARATE_VECTORS = 3  # Up to this width, SciPy is faster with one product per vector.
# A term is sparse if one bin has this fraction of a sample of the rows, as for a token's zeros.
MIN_MODE_FRACTION, MODE_SAMPLE_ROWS = 0.85, 64
MIN_ENTRIES_TO_SKIP_MODES = 2**19


class RowBlock(NamedTuple):
    """A block of the one-hot matrix: `matrix`, plus a 1 in every row at each of `modes`."""

    matrix: Any
    transpose: Any
    modes: Int[np.ndarray, " sparse_terms"] | None = None

    def sum_by_row(self, table: np.ndarray) -> Float[np.ndarray, "rows values"]:
        sums = multiply_sparse(self.matrix, table)
        return sums if self.modes is None else sums + table[self.modes].sum(0)

    def sum_by_bin(self, values: np.ndarray) -> Float[np.ndarray, "bins values"]:
        sums = multiply_sparse(self.transpose, values)
        if self.modes is not None:
            np.add.at(sums, self.modes, values.sum(0, dtype=float).astype(sums.dtype))
        return sums


@dataclass(frozen=True)
class SparseOneHot:
    """A matrix [n_rows, n_bins] with a 1 at `compute_bins(rows)[term, row]` for each term."""

    compute_bins: Callable[[slice], Int[np.ndarray, "terms rows"]]
    n_terms: int
    n_rows: int
    n_bins: int
    is_cached: bool  # Whether to retain the blocks for later products.
    cached_blocks: dict[int, RowBlock] = field(default_factory=dict)

    def sum_by_row(self, table: np.ndarray) -> Float[np.ndarray, "rows values"]:
        return np.concatenate(self.map_blocks(lambda block, _: block.sum_by_row(table)))

    def sum_by_bin(self, values: np.ndarray) -> Float[np.ndarray, "bins values"]:
        first, *others = self.map_blocks(lambda block, rows: block.sum_by_bin(values[rows]))
        return sum(others, first)

    def map_blocks(self, function: Callable[[RowBlock, slice], np.ndarray]) -> list[np.ndarray]:
        def process_block(start: int) -> np.ndarray:
            rows = slice(start, start + BLOCK_ROWS)
            block = self.cached_blocks.get(start) or self.build_block(self.compute_bins(rows))
            if self.is_cached:
                self.cached_blocks[start] = block
            return function(block, rows)

        return run_jobs(process_block, range(0, self.n_rows, BLOCK_ROWS), parallel=True)

    @cached_property
    def ones(self) -> np.ndarray:
        """The stored values, which all blocks share."""
        return np.ones(self.n_terms * min(self.n_rows, BLOCK_ROWS), get_float_dtype())

    def build_block(self, bins: Int[np.ndarray, "terms rows"]) -> RowBlock:
        from scipy.sparse import csr_array  # Imported late: the import takes 0.1 s.

        n_rows = bins.shape[1]
        if bins.size >= MIN_ENTRIES_TO_SKIP_MODES:
            modes, is_sparse = find_modes(bins)
            if is_sparse.mean() > 0.5:
                matrix = csr_array(subtract_modes(bins, modes, is_sparse), (n_rows, self.n_bins))
                return RowBlock(matrix, matrix.T, modes[is_sparse])
        indices = np.ascontiguousarray(bins.T, np.int32).ravel()
        row_starts = self.n_terms * np.arange(n_rows + 1, dtype=np.int32)
        matrix = csr_array((self.ones[: bins.size], indices, row_starts), (n_rows, self.n_bins))
        return RowBlock(matrix, matrix.T)


def compute_paired_histograms(
    compute_bins: Callable[[slice], Any], values: Float[AnyArray, "rows 2"], n_bins: int
) -> Any:
    """Return the terms' histograms [terms, bins, 2], twice as fast as a new `SparseOneHot`.

    The two values form a complex number, and `toarray` sums the entries that have the same index.
    """
    from scipy.sparse import csr_array

    numbers = np.ascontiguousarray(values).view(np.result_type(values, np.complex64)).ravel()

    def process_block(start: int) -> np.ndarray:
        rows = slice(start, start + BLOCK_ROWS)
        bins = compute_bins(rows)
        row_starts = bins.shape[1] * np.arange(len(bins) + 1, dtype=np.int32)
        entries = np.tile(numbers[rows], len(bins)), bins.ravel(), row_starts
        return csr_array(entries, (len(bins), n_bins)).toarray()

    histograms = run_jobs(process_block, range(0, len(values), BLOCK_ROWS), parallel=True)
    return np.sum(histograms, axis=0)[..., None].view(values.dtype)


def multiply_sparse(matrix: Any, dense: np.ndarray) -> np.ndarray:
    if 1 < dense.shape[1] <= MAX_SEPARATE_VECTORS:
        return np.stack([matrix @ vector for vector in dense.T], axis=1)
    return matrix @ dense


def find_modes(bins: Int[np.ndarray, "terms rows"]) -> tuple[np.ndarray, np.ndarray]:
    """Return each term's median bin in a sample, and whether it is that of most of the rows."""
    sample = np.sort(bins[:, :: max(bins.shape[1] // MODE_SAMPLE_ROWS, 1)], axis=1)
    modes = sample[:, sample.shape[1] // 2]
    return modes, (sample == modes[:, None]).mean(1) >= MIN_MODE_FRACTION


def subtract_modes(
    bins: Int[np.ndarray, "terms rows"],
    modes: Int[np.ndarray, " terms"],
    is_sparse: Bool[np.ndarray, " terms"],
) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """Return the COO entries of the one-hot matrix minus a 1 at each sparse term's mode."""
    is_stored = np.where(is_sparse, modes, -1)[None] != bins.T
    rows, terms = np.divmod(np.flatnonzero(is_stored), len(bins))
    has_mode = is_sparse[terms]
    values = np.repeat(np.array([1, -1], get_float_dtype()), [len(rows), has_mode.sum()])
    all_rows = np.concatenate([rows, rows[has_mode]], dtype=np.int32)
    return values, (all_rows, np.concatenate([bins[terms, rows], modes[terms[has_mode]]]))
