"""Encode a batch of rows, and score it in cache-sized blocks within one executable."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxnb.backend.arrays import (
    MIN_SIZE_TO_COMPILE,
    Matrix,
    is_sparse,
    pad_rows,
    round_down_to_power_of_two,
)
from jaxnb.backend.double_float import to_double_float
from jaxnb.backend.execution import (
    ExecutionPath,
    get_block_sizes,
)
from jaxnb.backend.namespace import lax, xp
from jaxnb.backend.xla import branch_on_missing
from jaxnb.core.config import needs_exact_values, needs_host
from jaxnb.core.data import Data
from jaxnb.core.ensemble import Model
from jaxnb.model.params import Params
from jaxnb.runtime.kernels import attach_kernels
from jaxnb.runtime.sparse import (
    PrecomputedScores,
)
from jaxnb.tables.scaling import encode_rows

# A function of the model, a block of `Data` and any further per-row arrays. Those arrays and its
# results have the rows on the first axis.
RowFunction: TypeAlias = Callable[..., Any]

VALUES_IN_CACHE, MAX_BLOCK_VALUES = 2**20, 2**26
DEFAULT_BLOCK_SIZE = 256
LARGE_BLOCK_SIZE = 1024  # Amortizes the per-member overhead of a scan.


def encode_batch(
    params: Params, matrix: Matrix, rows: range, size: int, detect_complete: bool = True
) -> Data:
    """Scale the `rows` of `matrix`, and pad them to `size`.

    Without `detect_complete`, the result is marked as if it had missing values.
    """
    if is_sparse(matrix):
        matrix, rows = matrix[rows.start : rows.stop].toarray(), range(len(rows))
    values, complete = encode_rows(matrix, rows, params.units, size, params.schema)
    exact = None
    if needs_exact_values(params.model.families):
        exact = pad_rows(to_double_float(matrix[rows.start : rows.stop]), size)
    return Data(values, params.schema.blocks, complete and detect_complete, exact=exact)


def is_costly(model: Model) -> bool:
    return any(family.learner.is_costly for family in model.families)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def score_in_loops(function: RowFunction, model: Model, data: Data, *per_row: Array) -> Any:
    """Score with the CPU loop kernels, specialized for complete data where possible."""

    def score_blocks(complete: bool) -> Any:
        return score_in_blocks(function, "loops", model, replace(data, complete=complete), *per_row)

    is_unchecked = not data.complete and data.values.size >= MIN_SIZE_TO_COMPILE
    if is_unchecked:
        return branch_on_missing(score_blocks, data.values)
    return score_blocks(data.complete)


@partial(score_in_loops.defjvp, symbolic_zeros=True)
def compute_scoring_jvp(function: RowFunction, primals: Any, tangents: Any) -> Any:
    """Differentiate the matrix-product path, as reverse mode cannot handle dynamic trip counts."""
    leaves, structure = jax.tree.flatten(primals)
    nonzero_tangents = {
        index: tangent
        for index, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def score_perturbed_inputs(perturbed: dict[int, Array]) -> Any:
        arguments = (perturbed.get(index, leaf) for index, leaf in enumerate(leaves))
        return score_in_blocks(function, "products", *jax.tree.unflatten(structure, arguments))

    perturbed_primals = {index: leaves[index] for index in nonzero_tangents}
    return jax.jvp(score_perturbed_inputs, (perturbed_primals,), (nonzero_tangents,))


def score_in_blocks(
    function: RowFunction, path: ExecutionPath, model: Model, data: Data, *per_row: Array
) -> Any:
    """Apply `function` block by block, so that [members, rows, classes] is never materialized."""
    if path in ("numpy", "plain") or isinstance(data, PrecomputedScores):
        return function(model, data, *per_row)
    size = choose_block_size(model, data, path == "loops")
    return map_blocks(
        partial(function, attach_kernels(model, data.blocks, path == "loops")), size, data, *per_row
    )


def choose_block_size(model: Model, data: Data, use_loops: bool) -> int:
    """Choose the number of rows for which the scores and the features fit in the CPU cache.

    Each block reads the entire model, so models with many columns or trees get larger blocks.
    """
    n_classes, n_columns = len(model.class_size), data.values.shape[1]
    values_per_row = n_classes * max(model.n_members, n_columns)
    min_size = 64
    if n_columns >= 64:
        min_size = DEFAULT_BLOCK_SIZE * (2 if n_columns >= 512 else 1)
    size = max(
        round_down_to_power_of_two(get_block_sizes().values_per_block // values_per_row), min_size
    )
    if is_costly(model):
        size = get_block_sizes().costly_block_rows
    elif needs_host(model.families):
        size = LARGE_BLOCK_SIZE
    elif use_loops and any(block.likelihood == "gaussian" for block in data.blocks):
        cacheable_rows = round_down_to_power_of_two(
            VALUES_IN_CACHE // (n_classes * model.n_members)
        )
        size = max(size, min(cacheable_rows, LARGE_BLOCK_SIZE), 128)
    return min(size, round_down_to_power_of_two(MAX_BLOCK_VALUES // values_per_row))


def map_blocks(function: Callable[..., Any], size: int, data: Data, *per_row: Array) -> Any:
    """Compute `function(data, *per_row)` for `size` rows at a time."""
    n_rows = data.values.shape[0]
    if not isinstance(n_rows, int) or n_rows <= size:
        return function(data, *per_row)

    def split_into_blocks(array: Array) -> Array:
        padding = [(0, -n_rows % size)] + [(0, 0)] * (array.ndim - 1)
        return xp.pad(array, padding).reshape(-1, size, *array.shape[1:])

    blocks = jax.tree.map(split_into_blocks, (data.values, data.exact, *per_row))
    results = lax.map(lambda b: function(replace(data, values=b[0], exact=b[1]), *b[2:]), blocks)
    return jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2)[:n_rows], results)
