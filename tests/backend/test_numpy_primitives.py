"""The NumPy implementations of the backend's primitives agree with JAX's."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxnb.backend import one_hot, sparse_one_hot
from jaxnb.backend.arrays import segment_sum
from jaxnb.backend.compilation import jit
from jaxnb.backend.contraction import einsum
from jaxnb.backend.double_float import from_double_float, sort_values, to_double_float
from jaxnb.backend.indexing import at
from jaxnb.backend.key_splitting import split_key
from jaxnb.backend.linalg import solve_bounded_newton_step
from jaxnb.backend.namespace import lax, nn, use_backend, vmap, xp
from jaxnb.backend.rng import derive_key, generate_uniform

INDICES = np.array([3, -1, 0, 3, 9, 4], np.int32)  # For 5 rows, -1 and 9 are out of range.
DROP = {"mode": "drop", "wrap_negative_indices": False}
OPERATIONS = {
    "add": lambda x: at(x[:, 0])[INDICES].add(x[0], **DROP),
    "add at pairs": lambda x: at(x)[INDICES, INDICES[::-1]].add(x[0], **DROP),
    "min": lambda x: at(x[:, 0])[INDICES % 5].min(x[0]),
    "set": lambda x: (at(x)[:, 2].set(1), x),
    "fill": lambda x: at(x[:, 0])[abs(INDICES)].get(mode="fill", fill_value=7),
    "clip": lambda x: at(x)[abs(INDICES)].get(mode="clip"),
    "segment_sum": lambda x: segment_sum(x.T, INDICES, 5),
    "top_k with ties": lambda x: tuple(lax.top_k(abs(xp.round(x.ravel())), 12)),
    "cumulative extrema": lambda x: (lax.cummax(x, 1), lax.cummin(x, axis=1, reverse=True)),
    "scan": lambda x: lax.scan(lambda total, row: (total + row, total), x[0], x),
    "vmap": lambda x: vmap(lambda row, shared: {"sum": row + shared}, (0, None))(x, x[0]),
    "softmax": lambda x: (
        nn.softmax(99 * x, axis=1),
        nn.log_softmax(x, axis=0),
        nn.sigmoid(99 * x),
    ),
    "logsumexp of -inf": lambda x: nn.logsumexp(xp.where(x > 1, x, -np.inf), axis=0),
    "one_hot": lambda x: nn.one_hot(INDICES, 5, dtype=x.dtype, axis=0),
    "uniform": lambda x: generate_uniform(derive_key(np.uint32([1, 2]), 3), (4, 2), x.dtype),
    "newton": lambda x: solve_bounded_newton_step(einsum("ij,kj->ik", x, x), x[:, 0], 0 * x[:, 0]),
}


def assert_backends_agree(operation, *arguments):
    expected = jit()(operation)(*arguments)
    with use_backend("numpy"):
        actual = jit()(operation)(*arguments)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for result, reference in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert isinstance(result, np.ndarray)
        np.testing.assert_allclose(result, np.asarray(reference), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_primitive_matches_jax(operation, rng):
    assert_backends_agree(operation, rng.normal(size=(5, 6)).astype(np.float32))


@given(st.data())
def test_einsum_matches_numpy(data):
    sizes = {axis: data.draw(st.integers(0, 3)) for axis in "abcde"}
    terms = {axis: data.draw(st.sampled_from(["01", "02", "12", "012"])) for axis in sizes}
    left, right, result = (
        "".join(data.draw(st.permutations([axis for axis in sizes if term in terms[axis]])))
        for term in "012"
    )
    rng, subscripts = np.random.default_rng(0), f"...{left},...{right}->...{result}"
    operands = [rng.normal(size=[2, *map(sizes.get, axes)]) for axes in (left, right)]
    with use_backend("numpy"):
        actual = einsum(subscripts, *operands)
    np.testing.assert_allclose(actual, np.einsum(subscripts, *operands), atol=1e-12, strict=True)


def test_one_hot_products_match_jax_across_chunks(rng, monkeypatch):
    monkeypatch.setattr(one_hot, "MAX_SPARSE_ENTRIES", 2 * 30)
    monkeypatch.setattr(sparse_one_hot, "BLOCK_ROWS", 16)

    def compute_products(bins, values, tables):
        matrix = one_hot.OneHotMatrix(bins, 4)
        stacked = one_hot.StackedOneHot(lambda term, rows: bins[:, rows][term], 5, 4, 30)
        return (
            matrix.sum_by_bin(values),
            matrix.sum_by_row(tables[0]),
            stacked.add_by_row(values, lambda term: tables[term]),
            replace(stacked, n_terms=0).add_by_row(values, lambda term: tables[term]),
            stacked.map_histograms(lambda term, sums: sums * tables[term], values, tables),
        )

    values, tables = (rng.normal(size=shape).astype(np.float32) for shape in [(30, 2), (6, 4, 2)])
    assert_backends_agree(
        compute_products, rng.integers(4, size=(6, 30), dtype="i4"), values, tables
    )


@given(st.tuples(*[st.integers(0, 2**32 - 1)] * 2))
def test_split_key_matches_jax(words):
    key = jax.random.wrap_key_data(np.array(words, np.uint32))
    expected = jax.random.key_data(jax.random.split(key, 300))
    np.testing.assert_array_equal(split_key(key, 300), expected, strict=True)


@pytest.mark.parametrize("n_values", [1, 2, 5])
def test_one_hot_products_that_skip_modes_match_dense_matrix(n_values, rng, monkeypatch):
    monkeypatch.setattr(sparse_one_hot, "BLOCK_ROWS", 200)
    monkeypatch.setattr(sparse_one_hot, "MIN_ENTRIES_TO_SKIP_MODES", 0)
    # Five sparse terms, of which two have the same mode, and one dense term.
    is_mode = rng.random((6, 500)) < np.array([[0.97]] * 5 + [[0]])
    modes = np.array([[0], [3], [3], [8], [11], [0]])
    bins = np.where(is_mode, modes, rng.integers(12, size=(6, 500))).astype(np.int32)
    dense = (bins[..., None] == np.arange(12)).sum(0)
    values, table = (rng.normal(size=(n, n_values)).astype(np.float32) for n in (500, 12))
    matrix = one_hot.OneHotMatrix(bins, 12)
    with use_backend("numpy"):
        np.testing.assert_allclose(matrix.sum_by_bin(values), dense.T @ values, atol=1e-4)
        np.testing.assert_allclose(matrix.sum_by_row(table), dense @ table, atol=1e-5)
    assert all(block.matrix.nnz < 2 * 200 for block in matrix.sparse.cached_blocks.values())


def test_sorted_double_floats_match_float64_sort(rng):
    values = np.stack([1.7e9 + rng.integers(50, size=40), rng.normal(size=40)])
    values[1, :3] = np.nan
    actual = from_double_float(sort_values(to_double_float(values)))
    np.testing.assert_allclose(actual, np.sort(values), rtol=1e-14)
