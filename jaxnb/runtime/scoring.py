"""Score a table of any length with few executables and bounded memory.

`score_matrix` decides which implementation runs for which input. The host splits the rows into
batches, and on JAX an executable splits each batch into cache-sized blocks.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxnb.backend.arrays import (
    AnyArray,
    Matrix,
    is_sparse,
    is_traced,
    pad_rows,
)
from jaxnb.backend.compilation import compile_function, is_transformed, jit
from jaxnb.backend.double_float import to_double_float
from jaxnb.backend.execution import (
    ExecutionPath,
    choose_path,
    force,
    get_block_sizes,
    is_accelerator_backend,
    is_on_accelerator,
    is_reference_path,
    spans_devices,
    use_host_device,
)
from jaxnb.backend.namespace import is_numpy_backend, use_backend
from jaxnb.backend.threads import run_jobs
from jaxnb.core.config import needs_exact_values, needs_host
from jaxnb.core.data import Data
from jaxnb.core.ensemble import Model, compute_posterior
from jaxnb.core.learner import Linear, supports_protocol
from jaxnb.model.outputs import select_scoring_function
from jaxnb.model.params import Params
from jaxnb.runtime.backend_selection import select_scoring_backend
from jaxnb.runtime.blocks import (
    DEFAULT_BLOCK_SIZE,
    LARGE_BLOCK_SIZE,
    RowFunction,
    encode_batch,
    is_costly,
    score_in_blocks,
    score_in_loops,
)
from jaxnb.runtime.cache import get_cached_value
from jaxnb.runtime.kernels import attach_kernels
from jaxnb.runtime.packed_trees import can_pack_trees, compute_packed_posterior
from jaxnb.runtime.sparse import (
    PrecomputedScores,
    build_sparse_scorer,
    check_untraced_inputs,
    supports_sparse,
)
from jaxnb.tables.conversion import check_finite
from jaxnb.tables.scaling import encode_on_device

# Encodes a range of a matrix's rows, padded to a batch size.
BatchEncoder: TypeAlias = Callable[[Matrix, range, int], Data | PrecomputedScores]

# Batch sizes, keyed by the minimum number of query rows for which each is used.
SMALL_BATCHES, LARGE_BATCHES = {0: 16, 48: 128}, {384: 1024, 12_288: 4096}
# Thresholds on the multiplications per row. Padding rows are expensive above `HIGH_ROW_COST`, and
# dispatch overhead dominates a batch below `LOW_ROW_COST`.
LOW_ROW_COST, HIGH_ROW_COST = 2**11, 2**17
# The estimated number of values read per sparse row, or per row by one nonlinear member.
ESTIMATED_VALUES_READ = 16
NUMPY_BATCH_VALUES, MAX_NUMPY_BATCH_SIZE, COSTLY_NUMPY_BATCH_SIZE = 2**18, 2048, 512
# Up to this number of coefficients per batch, derived terms are recomputed instead of cached.
MAX_UNCACHED_TERMS = 2**17


class BatchPlan(NamedTuple):
    """How the rows of one query are split into batches."""

    size: int
    is_large: bool  # Whether batches are large enough to be scored on several threads.
    row_cost: int  # Estimated multiplications per row.


def score_matrix(
    function: RowFunction,
    params: Params,
    matrix: Matrix,
    *per_row: AnyArray,
    fit_row_count: float = math.inf,
    needs_dense_values: bool = False,
    n_column_terms: int = 0,
) -> Any:
    """Apply `function` to all rows. The result is in NumPy unless traced or on an accelerator.

    Args:
        fit_row_count: The number of training rows, if this call is a step of a fit.
        needs_dense_values: Whether `function` reads the feature values, so that sparse rows must be
            densified.
        n_column_terms: The number of terms that `function` computes per member, row and column.
    """
    if is_transformed():
        return compute_unbatched_scores(function, params, matrix, *per_row)
    if function is compute_posterior and not per_row and can_pack_trees(params, matrix):
        return compute_packed_posterior(params, matrix)
    if is_reference_path() and not is_sparse(matrix):
        return compute_unbatched_scores(function, params, matrix, *per_row)
    families, blocks = params.model.families, params.schema.blocks
    stays_sparse = (
        is_sparse(matrix) and not needs_dense_values and supports_sparse(families, blocks)
    )
    with use_backend(select_scoring_backend(params, matrix.shape[0], stays_sparse, n_column_terms)):
        return score_in_batches(function, params, matrix, per_row, stays_sparse, fit_row_count)


def score_outputs(params: Params, matrix: Matrix) -> Any:
    """Return [rows, outputs]: the posterior, or the logits if `needs_logits(params.schema)`."""
    return score_matrix(select_scoring_function(params.schema), params, matrix)


def score_in_batches(
    function: RowFunction,
    params: Params,
    matrix: Matrix,
    per_row: tuple[AnyArray, ...],
    stays_sparse: bool,
    fit_row_count: float,
) -> Any:
    """Score batches of rows on the active backend. On JAX they are padded to standard sizes.

    If `stays_sparse`, SciPy multiplies the token counts. Otherwise each batch is densified.
    """
    plan = plan_batches(params.model, matrix)
    model, path = prepare_model(params.model, matrix.shape[0], plan)
    is_parallel = plan.is_large and not spans_devices(model)  # Concurrent collectives can deadlock.
    # On NumPy, linear members' operations are so short that threads would contend for the GIL.
    is_parallel = is_parallel and not (path == "numpy" and is_linear(model))
    encode: BatchEncoder
    if stays_sparse:
        model, encode = get_cached_value(params, "sparse", partial(build_sparse_scorer, params))
    else:
        model, encode = build_dense_scorer(params, model, path, plan)
    if all(family.learner.is_long_to_compile for family in model.families):
        fit_row_count = 0
    compiled = compile_function(score_in_blocks, fit_row_count, "function", "path")

    def score_batch(rows: range) -> Any:
        size = len(rows) if path == "numpy" else plan.size
        extras = (pad_rows(array[rows.start : rows.stop], size) for array in per_row)
        with use_host_device(needs_host(model.families)):
            return compiled(function, path, model, encode(matrix, rows, size), *extras)

    return run_batches(score_batch, matrix, plan.size, is_parallel)


def plan_batches(model: Model, matrix: Matrix) -> BatchPlan:
    row_cost, n_rows = estimate_row_cost(model, matrix), matrix.shape[0]
    if is_numpy_backend():
        return BatchPlan(choose_numpy_batch_size(model, matrix), True, row_cost)
    small, large = get_batch_sizes(model, row_cost)
    size = max(size for min_rows, size in (small | large).items() if n_rows >= min_rows)
    return BatchPlan(size, size in large.values(), row_cost)


def choose_numpy_batch_size(model: Model, matrix: Matrix) -> int:
    """Choose a size that amortizes NumPy's overhead per call, and keeps the arrays in the cache."""
    if is_costly(model):
        return COSTLY_NUMPY_BATCH_SIZE
    width = ESTIMATED_VALUES_READ if is_sparse(matrix) else matrix.shape[1]
    values_per_row = len(model.class_size) * max(model.n_members, 2 * width)
    return min(max(NUMPY_BATCH_VALUES // values_per_row, 128), MAX_NUMPY_BATCH_SIZE)


def prepare_model(model: Model, n_rows: int, plan: BatchPlan) -> tuple[Model, ExecutionPath]:
    """Gather a CPU-sharded model if there are several batches, and choose the execution path."""
    if is_numpy_backend():
        return model, "numpy"
    if n_rows > plan.size and not is_accelerator_backend() and spans_devices(model):
        # CPU devices share memory, so splitting the rows is faster than splitting the members.
        model = jax.device_put(jax.device_get(model))
    return model, choose_path(n_rows, not spans_devices(model))


def build_dense_scorer(
    params: Params, model: Model, path: ExecutionPath, plan: BatchPlan
) -> tuple[Model, BatchEncoder]:
    """Return the model, with cached terms if they are costly to derive, and a batch encoder."""
    # Treating a batch as incomplete halves the number of executables, and adds little run time for
    # small batches and costly learners.
    detect_complete = plan.is_large and not is_costly(model)
    n_terms = plan.row_cost * -(-plan.size // DEFAULT_BLOCK_SIZE)
    if path == "numpy" or (is_linear(model) and path != "plain" and n_terms > MAX_UNCACHED_TERMS):
        blocks, use_loops = params.schema.blocks, path == "loops"
        derive = partial(jit("use_loops")(attach_kernels), model, blocks, use_loops)
        model = get_cached_value(params, (path, spans_devices(model)), derive)
    return model, partial(encode_batch, params, detect_complete=detect_complete)


def run_batches(
    score_batch: Callable[[range], Any], matrix: Matrix, size: int, is_parallel: bool
) -> Any:
    """Call `score_batch` for each range of `size` rows, and concatenate the unpadded results."""
    n_rows, keep_on_device = matrix.shape[0], is_on_accelerator(matrix)

    def score_and_trim_batch(rows: range) -> Any:
        # Slice in NumPy if possible: JAX would compile a slice for every row count.
        return jax.tree.map(
            lambda leaf: (leaf if keep_on_device else np.asarray(leaf))[: len(rows)],
            score_batch(rows),
        )

    if n_rows <= size:
        return score_and_trim_batch(range(n_rows))
    batches = [range(start, min(start + size, n_rows)) for start in range(0, n_rows, size)]
    is_parallel = is_parallel and not keep_on_device
    results = run_jobs(score_and_trim_batch, batches, parallel=is_parallel, unit="batch")
    xp = jnp if keep_on_device else np
    return jax.tree.map(lambda *leaves: xp.concatenate(leaves), *results)


def is_linear(model: Model) -> bool:
    return all(supports_protocol(family.learner, Linear) for family in model.families)


def estimate_row_cost(model: Model, matrix: Matrix) -> int:
    """Estimate the number of multiplications that scoring one row takes."""
    values_per_row = ESTIMATED_VALUES_READ if is_sparse(matrix) else matrix.shape[1]
    return len(model.class_size) * sum(
        len(e.columns)
        * (values_per_row if supports_protocol(e.family.learner, Linear) else ESTIMATED_VALUES_READ)
        for e in model.ensembles
    )


def get_batch_sizes(model: Model, row_cost: int) -> tuple[dict[int, int], dict[int, int]]:
    """Return the small and the large batch sizes, keyed by the minimum query rows for each."""
    small, large = SMALL_BATCHES, LARGE_BATCHES
    if is_costly(model):  # Each executable takes over a second to compile.
        small, large = {}, {0: get_block_sizes().costly_block_rows}
    elif is_accelerator_backend():
        large = large | {49_152: 65_536}
    elif row_cost >= HIGH_ROW_COST:
        large = {384: DEFAULT_BLOCK_SIZE, 1536: 2 * DEFAULT_BLOCK_SIZE, 6144: LARGE_BLOCK_SIZE}
    elif row_cost <= LOW_ROW_COST:  # Padding a large batch is cheap at a low `row_cost`.
        small, large = {0: 16, 17: 128}, {129: 1024, 3072: 4096, max(8193, 128 * row_cost): 16_384}
    return small, large


def compute_unbatched_scores(
    function: RowFunction, params: Params, matrix: Matrix, *per_row: AnyArray
) -> Any:
    """Score all rows in one executable, which may be part of the caller's trace."""
    model, schema, n_rows = params.model, params.schema, matrix.shape[0]
    if is_sparse(matrix):
        check_untraced_inputs(params, per_row)
    if not is_sparse(matrix) and is_traced(matrix, params.units):
        check_finite(matrix, schema)
        exact = to_double_float(matrix) if needs_exact_values(model.families) else None
        data = Data(encode_on_device(matrix, params.units), schema.blocks, False, exact=exact)
    else:
        data = encode_batch(params, matrix, range(n_rows), n_rows)
    # The sharding of a trace is unknown, and `vmap` can combine small inputs into a large one.
    is_single_device = jax.device_count() == 1 and jax.sharding.get_abstract_mesh().empty
    path = choose_path(
        n_rows, is_single_device and isinstance(n_rows, int) and n_rows >= DEFAULT_BLOCK_SIZE
    )
    # A pooling function may close over traced values, which `custom_jvp` cannot follow.
    if path == "loops" and all(
        supports_protocol(f.learner, Linear) and not callable(f.pooling) for f in model.families
    ):
        return jit("function")(score_in_loops)(function, model, data, *per_row)
    with force("plain") if path == "plain" else nullcontext():
        path = "plain" if path == "plain" else "products"
        result = jit("function", "path")(score_in_blocks)(function, path, model, data, *per_row)
    return result if is_transformed() else jax.device_get(result)
