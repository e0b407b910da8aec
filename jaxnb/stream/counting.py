"""Compute a batch's statistics in chunks, each centered and in float32 as in `fit`."""

from dataclasses import replace
from functools import partial, reduce
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from jaxnb.backend import namespace
from jaxnb.backend.arrays import (
    AnyArray,
    approximate_median,
    divide_safely,
    get_float_dtype,
    get_namespace,
    is_sparse,
    is_traced,
    round_down_to_power_of_two,
)
from jaxnb.backend.compilation import jit
from jaxnb.backend.execution import is_accelerator_backend
from jaxnb.backend.namespace import use_backend, vmap_broadcasting
from jaxnb.backend.threads import count_free_cores, run_jobs
from jaxnb.core.bags import Seed, draw_rows
from jaxnb.core.data import Block, Data, Rows
from jaxnb.learners.naive_bayes.gaussian import (
    Extremes,
    Reference,
    compute_class_centers,
    find_extremes,
)
from jaxnb.learners.naive_bayes.learner import Statistics
from jaxnb.learners.naive_bayes.likelihood import BlockValues, Sums
from jaxnb.runtime.backend_selection import select_fit_backend
from jaxnb.runtime.sparse import compute_sparse_statistics, partition_columns, sort_by_block
from jaxnb.stream import moments
from jaxnb.stream.merging import add_statistics
from jaxnb.stream.state import Stream, StreamStatistics
from jaxnb.tables.conversion import check_finite
from jaxnb.tables.vectors import read_weights
from jaxnb.training.arguments import Examples
from jaxnb.training.encoding import encode_examples

# The target size of a chunk's [bags, rows] weights. XLA allocates new pages for larger arrays.
WEIGHTS_PER_CHUNK = 2**22
MIN_CHUNK_ROWS, MAX_CHUNK_ROWS = 2**12, 2**16
FIRST_SEGMENT_VALUES = 2**15
NO_EXTREMES = find_extremes(np.array([[np.nan]]))


def count_batch(state: Stream, examples: Examples) -> StreamStatistics:
    matrix, schema, n_rows = examples.matrix, examples.schema, len(examples.y)
    if is_traced(state, examples[:3]):
        return count_chunk(state, examples, state.next_row, n_rows)
    chunk_size = choose_chunk_size(state)

    def count_chunk_at(start: int) -> StreamStatistics:
        rows = slice(start, start + chunk_size)
        chunk = Examples(matrix[rows], examples.y[rows], examples.weight[rows], None, schema)
        first_row = np.uint32((state.next_row + start) % 2**32)
        count = count_sparse_chunk if is_sparse(matrix) else count_chunk
        # All chunks of a long batch are padded to one shape, so they share one executable.
        return count(state, chunk, first_row, min(chunk_size, n_rows))

    starts, max_jobs = range(0, n_rows, chunk_size), 4 * count_free_cores()
    job_batches = (starts[first : first + max_jobs] for first in range(0, len(starts), max_jobs))
    results = (
        result for jobs in job_batches for result in run_jobs(count_chunk_at, jobs, parallel=True)
    )
    # A long stream amortizes a compilation, so the earlier rows count toward the size of the job.
    backend = select_fit_backend(state.cfg.families, schema, int(state.next_row) + n_rows)
    try:
        with use_backend(backend):
            return reduce(partial(add_statistics, schema=schema, cfg=state.cfg), results)
    except ValueError:
        check_finite(matrix, schema)  # Report the row index in the batch, not in the chunk.
        raise


def choose_chunk_size(state: Stream) -> int:
    n_bags = 1 + sum(family.n_members for family in state.cfg.families if family.rows != "none")
    n_rows = round_down_to_power_of_two(WEIGHTS_PER_CHUNK // n_bags)
    n_rows = min(max(n_rows, MIN_CHUNK_ROWS), MAX_CHUNK_ROWS)
    return 16 * n_rows if is_accelerator_backend() else n_rows


def count_sparse_chunk(
    state: Stream, chunk: Examples, first_row: AnyArray | np.uint32 | int, capacity: int
) -> StreamStatistics:
    partitions = partition_columns(chunk.schema)
    extremes = NO_EXTREMES + np.zeros(chunk.schema.n_columns)
    results = []
    for partition in partitions:
        matrix = partition.extract_values(chunk.matrix)
        examples = chunk._replace(matrix=matrix, schema=partition.schema)
        results.append(count_chunk(replace(state, tally=None), examples, first_row, capacity))
        extremes[:, partition.columns] = results[-1].extremes
    blocks = sort_by_block(partitions, [result.blocks for result in results])
    return results[0]._replace(blocks=blocks, extremes=extremes)


def count_chunk(
    state: Stream, chunk: Examples, first_row: AnyArray | np.uint32 | int, capacity: int
) -> StreamStatistics:
    xp, learner = get_namespace(state, chunk[:3]), state.cfg.families[0].learner
    is_uniform = xp is np and chunk.weight.min() == chunk.weight.max()
    relative_weight = read_weights(None if is_uniform else chunk.weight, len(chunk.y))
    # A traced batch may consist only of padding rows.
    relative_weight = xp.where(chunk.weight == 0, 0, relative_weight)
    (data,), scaler = encode_examples(chunk._replace(weight=relative_weight), capacity)
    shared = tuple(prepare_block(data, block) for block in data.blocks)
    seeds = [
        state.get_seeds(n) for n, family in enumerate(state.cfg.families) if family.rows != "none"
    ]
    if is_sparse(chunk.matrix):
        bag_sums = compute_sparse_statistics(
            learner, data, jit()(draw_poisson_counts)(seeds, data.rows, first_row)
        )
        bag_sums = jax.tree.map(lambda leaf: np.moveaxis(leaf, -1, 0), bag_sums)
    else:
        bag_sums = count_bags(learner, shared, data, seeds, first_row)
    # `update_extremes` runs on the host while XLA computes `bag_sums` asynchronously.
    extremes = update_extremes(chunk, state.tally)
    class_weight, bag_sums = jax.tree.map(lambda leaf: xp.asarray(leaf, float), bag_sums)

    # The encoded rows' weights have mean 1, so the sums are rescaled by the raw mean weight.
    mean_weight = divide_safely(
        chunk.weight.sum(), (chunk.weight != 0).sum(dtype=chunk.weight.dtype)
    )
    blocks = []
    for block, block_shared, (weight, draws, features) in zip(
        data.blocks, shared, bag_sums, strict=True
    ):
        sums = Sums(mean_weight * weight, draws, mean_weight * features)
        if block.likelihood == "gaussian":
            scale, origin = (part[block.index] for part in scaler.to_affine())
            # Use the unencoded values, so that a constant class has the same mean in every batch.
            sample_rows = xp.take(data.rows.source, data.rows.sample_each_class(), mode="clip")
            sample = xp.asarray(chunk.matrix)[sample_rows][..., block.index]
            raw_center = approximate_median(xp.asarray(sample, float))
            center = xp.where(
                xp.isnan(raw_center), block_shared.center * scale[None] + origin[None], raw_center
            )
            sums = moments.from_sums(sums, center, scale)
        blocks.append(sums)
    return StreamStatistics(
        xp.asarray(data.rows.class_size, int), mean_weight * class_weight, tuple(blocks), extremes
    )


def prepare_block(data: Data, block: Block) -> Any:
    """Return the part of the learner's `prepare` result that counting needs."""
    if block.likelihood == "gaussian":
        values = BlockValues.from_block(data, block)
        return Reference(
            compute_class_centers(values, approximate_median(values.sample_each_class()))
        )
    return np.ones((block.depth, len(block.columns)), get_float_dtype()) if block.depth else ()


def update_extremes(chunk: Examples, previous: StreamStatistics | None) -> Extremes:
    """Return the extremes of `chunk` and `previous`, from the unencoded values.

    The rounding of the encoding could make one value appear as several.
    """
    matrix, schema = cast(AnyArray, chunk.matrix), chunk.schema
    if is_traced(chunk[:3], previous):
        is_counted = (chunk.weight != 0)[:, None] & schema.mask_likelihoods(("gaussian",))[None]
        return find_extremes(jnp.where(is_counted, matrix, np.nan))
    extremes = (NO_EXTREMES if previous is None else previous.extremes) + np.zeros(schema.n_columns)
    for block in schema.blocks:
        if block.likelihood == "gaussian":
            extremes[:, block.index] = scan_extremes(
                matrix[:, block.index], extremes[:, block.index]
            )
    return extremes


def scan_extremes(x: AnyArray, extremes: Extremes) -> Extremes:
    """Update `extremes` with `x` in growing segments, skipping rows that cannot change them."""
    start, stop = 0, max(FIRST_SEGMENT_VALUES // x.shape[1], 256)
    while start < len(x):
        segment, (_, high, low, _) = x[start:stop], extremes
        is_outside = np.flatnonzero((segment > high) | (segment < low))
        if len(is_outside) < len(segment):
            segment = segment[np.unique(is_outside // x.shape[1])]
        candidates = segment if len(segment) < 64 else find_extremes(segment)
        extremes = find_extremes(np.concatenate([extremes, candidates]))
        start, stop = stop, 8 * stop
    return extremes


def draw_poisson_counts(
    seeds: list[Seed], rows: Rows, first_row: Array
) -> UInt8[Array, "bags rows"]:
    """Draw bootstrap counts keyed by stream row index. The last bag contains every row once."""
    rows = replace(
        rows, rank=rows.rank.astype(np.uint32) + namespace.xp.asarray(first_row).astype(np.uint32)
    )
    bags = [draw_rows(family_seeds, rows, "poisson") for family_seeds in seeds]
    return namespace.xp.concatenate([*bags, np.ones((1, len(rows.label)), np.uint8)])


@jit()
def count_bags(
    learner: Any, shared: Any, data: Data, seeds: list[Seed], first_row: Array
) -> Statistics:
    return vmap_broadcasting(partial(learner.count, shared, data))(
        draw_poisson_counts(seeds, data.rows, first_row)
    )
