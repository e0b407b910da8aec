"""Products with one-hot matrices, whose rows have one nonzero entry per term.

On JAX, a product is a loop over the terms, of gathers or histograms. On NumPy, it is a product
with SciPy CSR matrices (`sparse_one_hot`), which are built on first use.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxnb.backend.execution import is_accelerator_backend
from jaxnb.backend.indexing import gather_rows, get_row
from jaxnb.backend.namespace import is_numpy_backend
from jaxnb.backend.sparse_one_hot import BLOCK_ROWS, SparseOneHot, compute_paired_histograms

MAX_SPARSE_ENTRIES = 2**19  # Per CSR matrix of a `StackedOneHot`, which bounds temporary memory.
ROWS_PER_SUM = 2**16  # The maximum length of a float32 sum, which bounds its rounding error.


def compute_histogram(
    bins: Int[Array, "terms rows"], values: Float[Array, "rows values"], n_bins: int
) -> Float[Array, "bins values"]:
    """Add each row of `values` to the bin `bins[term, row]`, for every term, on JAX."""
    n_rows, n_values = values.shape
    first_bin = n_bins * (lax.iota(jnp.int32, n_rows) // ROWS_PER_SUM)
    sums = jnp.zeros((-(-n_rows // ROWS_PER_SUM) * n_bins, n_values), values.dtype)

    def add_values(sums: Array, indices: Array, updates: Array) -> Array:
        return sums.at[indices].add(updates, mode="promise_in_bounds", wrap_negative_indices=False)

    def add_term(term: Array, sums: Array) -> Array:
        return add_values(sums, first_bin + get_row(bins, term), values)

    if is_accelerator_backend():
        sums = add_values(sums, first_bin[None] + bins, values[None])
    else:  # On a CPU, one scatter per term is several times faster than one for all terms.
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(len(bins)), add_term, sums)
    return sums.reshape(-1, n_bins, n_values).sum(0)


@dataclass(frozen=True)
class OneHotMatrix:
    """A matrix [rows, n_bins] with a 1 at `bins[term, row]` for each term."""

    bins: Int[Array, "terms rows"]
    n_bins: int

    @cached_property
    def sparse(self) -> Any:
        bins: Any = self.bins
        shape = len(bins), bins.shape[1], self.n_bins
        return SparseOneHot(lambda rows: bins[:, rows], *shape, is_cached=True)

    def sum_by_row(self, table: Float[Array, "bins values"]) -> Float[Array, "rows values"]:
        """Multiply by `table`: for each row, sum the table's entries at the row's bins."""
        if is_numpy_backend():
            return self.sparse.sum_by_row(table)

        def add_term(term: Array, total: Array) -> Array:
            return total + gather_rows(table, get_row(self.bins, term))

        zeros = jnp.zeros((self.bins.shape[1], table.shape[1]), table.dtype)
        return lax.fori_loop(jnp.int32(0), jnp.int32(len(self.bins)), add_term, zeros)

    def sum_by_bin(self, values: Float[Array, "rows values"]) -> Float[Array, "bins values"]:
        """Multiply the transpose by `values`, which gives their histogram."""
        if is_numpy_backend():
            return self.sparse.sum_by_bin(values)
        return compute_histogram(self.bins, values, self.n_bins)


@dataclass(frozen=True)
class StackedOneHot:
    """One matrix [rows, n_bins] for each of `n_terms` terms, whose bins are computed on demand.

    Each callback receives a term's index. On NumPy it receives a vector of indices, and must return
    the terms' results along a first axis. `compute_bins` also receives a slice of the rows.
    """

    compute_bins: Callable[[Array, slice], Int[Array, "*terms rows"]]
    n_terms: Int[Array, ""] | int
    n_bins: int
    n_rows: int
    is_cached: bool = False  # Whether NumPy retains the sparse matrices for later products.

    def build_chunks(self) -> Iterator[tuple[Any, Any]]:
        """Yield the indices of consecutive terms, and their matrices joined along the bins."""
        chunk_size = max(MAX_SPARSE_ENTRIES // min(self.n_rows, BLOCK_ROWS), 1)
        for start in range(0, self.n_terms, chunk_size):
            terms: Any = np.arange(int(self.n_terms), dtype=np.int32)[start : start + chunk_size]
            shape = len(terms), self.n_rows, len(terms) * self.n_bins
            yield terms, SparseOneHot(partial(self.join_bins, terms), *shape, self.is_cached)

    def join_bins(self, terms: Any, rows: slice) -> Any:
        return self.compute_bins(terms, rows) + self.n_bins * (terms - terms[0])[:, None]

    @cached_property
    def cached_chunks(self) -> list[tuple[Any, Any]]:
        return list(self.build_chunks())

    @property
    def chunks(self) -> Iterable[tuple[Any, Any]]:
        return self.cached_chunks if self.is_cached else self.build_chunks()

    def add_by_row(
        self, total: Float[Array, "rows values"], compute_table: Callable[[Array], Array]
    ) -> Float[Array, "rows values"]:
        """Add each term's table, of `n_bins` rows after flattening, at each row's bin."""
        if is_numpy_backend():
            for terms, matrix in self.chunks:
                total = total + matrix.sum_by_row(compute_table(terms).reshape(matrix.n_bins, -1))
            return total

        def add_term(term: Array, total: Array) -> Array:
            table = compute_table(term).reshape(self.n_bins, -1)
            return total + gather_rows(table, self.compute_bins(term, slice(None)))

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.n_terms), add_term, total)

    def map_histograms(
        self,
        function: Callable[[Array, Float[Array, "*terms bins values"]], Array],
        values: Float[Array, "rows values"],
        initial: Array,
    ) -> Array:
        """Return `initial`, with `function(term, histogram of values)` at each term's index."""
        if is_numpy_backend():
            results: Any = initial.copy()
            for terms, matrix in self.chunks:
                if values.shape[1] == 2 and not self.is_cached:
                    compute_bins = partial(self.compute_bins, terms)
                    histograms = compute_paired_histograms(compute_bins, values, self.n_bins)
                else:
                    histograms = matrix.sum_by_bin(values).reshape(len(terms), self.n_bins, -1)
                results[terms] = function(terms, histograms)
            return results

        def store_result(term: Array, results: Array) -> Array:
            bins = self.compute_bins(term, slice(None))
            histogram = compute_histogram(bins[None], values, self.n_bins)
            return lax.dynamic_update_index_in_dim(results, function(term, histogram), term, 0)

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.n_terms), store_result, initial)
