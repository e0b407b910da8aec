"""Fit and score linear members on sparse token counts.

SciPy computes the sparse matrix products, which are slow in XLA on a CPU. Dense columns, bootstrap
draws, parameter estimation and pooling use the same code as dense input. Arrays have the member
axis last, as the products require.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxnb.backend.arrays import (
    AnyArray,
    SparseMatrix,
    allocate_aligned,
    get_float_dtype,
    get_namespace,
    is_traced,
    view_sparse_rows,
)
from jaxnb.backend.compilation import jit
from jaxnb.backend.namespace import vmap_broadcasting, xp
from jaxnb.backend.threads import run_jobs
from jaxnb.core.bags import Bags, Seed, draw_rows
from jaxnb.core.config import Family
from jaxnb.core.data import Block, Data, Rows
from jaxnb.core.ensemble import (
    Ensemble,
    FitInputs,
    FittedMembers,
    Model,
    estimate_member,
    prepare_family,
)
from jaxnb.core.learner import Linear, Merging, supports_protocol
from jaxnb.core.pooling import Scores
from jaxnb.learners.naive_bayes.discrete import SPARSE_LIKELIHOODS
from jaxnb.learners.naive_bayes.learner import Member, Statistics, add_log_prior
from jaxnb.learners.naive_bayes.likelihood import Density, Sums
from jaxnb.model.params import Params
from jaxnb.tables.scaling import Scaler, encode_rows
from jaxnb.tables.schema import Schema

MAX_SINGLE_THREAD_ENTRIES = 10_000
# The maximum number of a row's entries that are summed in the working dtype.
SEGMENT_LENGTH = 32


class ColumnPartition(NamedTuple):
    """A subset of a sparse table's columns: one block of token counts, or all dense blocks."""

    block_indices: tuple[int, ...]
    columns: np.ndarray
    schema: Schema  # Restricted to `columns`.

    @property
    def is_sparse(self) -> bool:
        return is_sparse_block(self.schema.blocks[0])

    def extract_values(self, matrix: Any) -> Any:
        values = matrix if len(self.columns) == matrix.shape[1] else matrix[:, self.columns]
        return values if self.is_sparse else values.toarray()


def partition_columns(schema: Schema) -> list[ColumnPartition]:
    """Make one partition per sparse block, followed by one for all dense blocks, if any."""
    blocks = schema.blocks
    if len(blocks) == 1:
        return [ColumnPartition((0,), np.asarray(blocks[0].columns), schema)]
    dense_blocks = tuple(index for index, block in enumerate(blocks) if not is_sparse_block(block))
    groups: list[tuple[int, ...]] = [(n,) for n in range(len(blocks)) if n not in dense_blocks]
    if dense_blocks:
        groups.append(dense_blocks)
    columns = (np.sort(np.concatenate([blocks[n].columns for n in group])) for group in groups)
    return [
        ColumnPartition(group, group_columns, schema.select_columns(group_columns))
        for group, group_columns in zip(groups, columns, strict=True)
    ]


def sort_by_block(
    partitions: Sequence[ColumnPartition], items: Sequence[Sequence[Any]]
) -> tuple[Any, ...]:
    """Flatten `items`, which has one item per block of each partition, into schema block order."""
    block_indices = chain(*(partition.block_indices for partition in partitions))
    items_by_block = dict(zip(block_indices, chain(*items), strict=True))
    return tuple(items_by_block[index] for index in range(len(items_by_block)))


def is_sparse_block(block: Block) -> bool:
    return block.likelihood in SPARSE_LIKELIHOODS


def supports_sparse(families: Sequence[Family], blocks: tuple[Block, ...]) -> bool:
    """Return whether the model can use sparse rows. Otherwise the rows are densified."""
    is_linear = all(
        supports_protocol(families[0].learner, capability) for capability in (Merging, Linear)
    )
    return len(families) == 1 and is_linear and any(map(is_sparse_block, blocks))


def check_untraced_inputs(*arrays: object) -> None:
    if is_traced(arrays):
        raise ValueError(
            "X is sparse, and SciPy's sparse products cannot be traced. "
            "Call this function outside jit and vmap, or pass a dense X."
        )


def compute_sparse_features(
    learner: Any, matrix: SparseMatrix, block: Block
) -> tuple[SparseMatrix, SparseMatrix | None]:
    """Return the sparse features, and a sparse mask of the missing values if there are any."""
    entries, mask = matrix.data.astype(get_float_dtype(), copy=False), None
    if (missing := np.isnan(entries)).any():
        mask = view_sparse_rows(matrix, values=missing.astype(entries.dtype))
        entries = np.where(missing, 0, entries)
    features = learner.likelihood(block).features((), entries[:, None], None).ravel()
    return view_sparse_rows(matrix, values=features), mask


def compute_sparse_statistics(learner: Any, data: Data, draws: AnyArray) -> Statistics:
    """Compute `learner.count` for each bag. Without missing values, all columns share one weight.

    The weights also fill the field for the draw counts, which no sparse likelihood reads.
    """
    matrix: Any = data.values
    rows = data.rows
    weights = np.ascontiguousarray(rows.apply_sample_weight(np.asarray(draws)).T, get_float_dtype())
    features, missing = compute_sparse_features(learner, matrix, data.blocks[0])

    def sum_by_class(values: SparseMatrix) -> np.ndarray:
        sums = allocate_aligned(
            (len(rows.class_size), values.shape[1], weights.shape[1]), weights.dtype
        )

        def sum_class_rows(k: int) -> None:
            class_rows = slice(rows.class_start[k], rows.class_start[k] + rows.class_size[k])
            sums[k] = view_sparse_rows(values, class_rows).T @ weights[class_rows]

        run_jobs(sum_class_rows, range(len(sums)), parallel=values.nnz > MAX_SINGLE_THREAD_ENTRIES)
        return sums

    weight = totals = sum_by_class(type(matrix)(np.ones((matrix.shape[0], 1), weights.dtype)))
    if missing is not None:
        observed_weight = totals - sum_by_class(missing)
        weight = np.where(observed_weight > 1e-6 * totals, observed_weight, 0)
    return Statistics(totals[:, 0], (Sums(weight, weight, sum_by_class(features)[:, None]),))


@dataclass(frozen=True)
class SparseFitInputs(FitInputs):
    """Fit inputs whose values are in `tables`, one per partition. `data.values` has no rows."""

    partitions: Sequence[ColumnPartition] = ()
    tables: Sequence[Data] = ()


def prepare_sparse_family(family: Family, schema: Schema, tables: list[Data]) -> SparseFitInputs:
    """Like `prepare_family`, with one table for each column partition of `schema`."""
    check_untraced_inputs(family)
    partitions = partition_columns(schema)
    partition_shared = [
        [()] if partition.is_sparse else prepare_family(family, table).shared
        for partition, table in zip(partitions, tables, strict=True)
    ]
    shared = sort_by_block(partitions, partition_shared)
    no_values = np.zeros((0, schema.n_columns), get_float_dtype())
    data = Data(no_values, schema.blocks, all(table.complete for table in tables), tables[0].rows)
    settings = family.learner, family.rows, family.columns
    return SparseFitInputs(*settings, data, shared, partitions=partitions, tables=tables)


def fit_sparse_members(
    inputs: FitInputs, seeds: Seed, bags: Bags, keep_bags: bool
) -> FittedMembers:
    """Like `fit_members`, for `SparseFitInputs`."""
    check_untraced_inputs(seeds, bags)
    data, rows = inputs.data, inputs.data.rows
    draws = draw_member_rows(seeds, rows, inputs.bootstrap) if bags.rows is None else bags.rows
    statistics = count_partitions(cast(SparseFitInputs, inputs), draws)
    training = FitInputs(inputs.learner, inputs.bootstrap, inputs.subspace, data, inputs.shared)
    axes = tuple(-1 if is_sparse_block(block) else 0 for block in data.blocks)
    out_axes = Member(0, 0, axes)  # type: ignore[arg-type]
    members, columns = estimate_members(training, seeds, statistics, bags.columns, -1, out_axes)
    # These views have the member axis first, but keep the memory layout that scoring needs.
    blocks = tuple(
        jax.tree.map(partial(np.moveaxis, source=axis, destination=0), jax.device_get(block))
        for axis, block in zip(axes, members.blocks, strict=True)
    )
    in_bag = None
    if keep_bags:
        is_drawn = rows.apply_sample_weight(np.asarray(draws)) > 0
        in_bag = np.broadcast_to(is_drawn, (len(columns), len(rows.rank)))
    return FittedMembers(members._replace(blocks=blocks), columns, in_bag)


def count_partitions(inputs: SparseFitInputs, draws: AnyArray) -> Statistics:
    """Compute each bag's sufficient statistics for all blocks, with the member axis last."""
    statistics = []
    for partition, table in zip(inputs.partitions, inputs.tables, strict=True):
        if partition.is_sparse:
            statistics.append(compute_sparse_statistics(inputs.learner, table, draws))
        else:
            shared = tuple(inputs.shared[index] for index in partition.block_indices)
            statistics.append(compute_dense_statistics(inputs.learner, shared, table, draws))
    blocks = sort_by_block(inputs.partitions, [item.blocks for item in statistics])
    return Statistics(statistics[0].class_weight, blocks)


@jit("bootstrap")
def draw_member_rows(seeds: Seed, rows: Rows, bootstrap: str) -> UInt8[Array, "#members rows"]:
    return xp.atleast_2d(draw_rows(seeds, rows, bootstrap))


@jit()
def compute_dense_statistics(learner: Any, shared: Any, data: Data, draws: Array) -> Statistics:
    return vmap_broadcasting(partial(learner.count, shared, data), out_axes=-1)(draws)


@jit("axis", "out_axes")
def estimate_members(
    training: FitInputs,
    seeds: Seed,
    statistics: Statistics,
    columns: Array | None,
    axis: int,
    out_axes: Any,
) -> tuple[Any, Float[AnyArray, "members columns"]]:
    """Map `estimate_member` over statistics that have the members along `axis`.

    That axis has length 1 if all members use the same rows. The per-column weights are broadcast,
    so one weight can apply to all columns.
    """

    def estimate_parameters(
        seed: Seed, bag_statistics: Statistics, columns: Array | None
    ) -> tuple[Any, AnyArray]:
        blocks = (
            Sums._make([*xp.broadcast_arrays(weight, draws, features[..., 0, :])[:2], features])
            for weight, draws, features in bag_statistics.blocks
        )
        member, used_columns = estimate_member(
            training, seed, bag_statistics._replace(blocks=tuple(blocks)), columns
        )
        return member, used_columns.astype(bag_statistics.class_weight.dtype)

    is_shared = statistics.class_weight.shape[axis] == 1
    if is_shared:
        statistics = jax.tree.map(lambda leaf: leaf.squeeze(axis), statistics)
    return vmap_broadcasting(
        estimate_parameters, (0, None if is_shared else axis, 0), (out_axes, 0)
    )(seeds, statistics, columns)


class PrecomputedScores(NamedTuple):
    """Replaces `Data` for rows whose sparse log-likelihood has already been computed."""

    log_likelihood: Float[AnyArray, "classes rows members"]
    dense_data: Data | None = None  # The dense columns, which `log_likelihood` excludes.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PrecomputedEnsemble(Ensemble):
    """An ensemble that scores `PrecomputedScores`. Its members have only the dense blocks."""

    def compute_scores(self, data: Any) -> Scores:
        log_likelihood = data.log_likelihood.transpose(2, 0, 1)
        if data.dense_data is None:
            return add_log_prior(log_likelihood, self.members.prior)
        return log_likelihood + super().compute_scores(data.dense_data)


def make_precomputed_model(model: Model, dense_partition: ColumnPartition | None = None) -> Model:
    """Restrict `model` to `dense_partition`, and make it score `PrecomputedScores`."""
    (fitted,) = model.ensembles
    block_indices = dense_partition.block_indices if dense_partition else ()
    members, columns = fitted.members, dense_partition.columns if dense_partition else slice(0)
    blocks = tuple(members.blocks[index] for index in block_indices)
    members = members._replace(
        columns=get_namespace(members).asarray(members.columns)[:, columns], blocks=blocks
    )
    shared = tuple(fitted.shared[index] for index in block_indices)
    return model._replace(ensembles=(PrecomputedEnsemble(fitted.family, shared, members, None),))


def build_sparse_scorer(params: Params) -> tuple[Model, Callable[..., PrecomputedScores]]:
    """Return a model that scores `PrecomputedScores`, and a function that computes them."""
    (fitted,), partitions = params.model.ensembles, partition_columns(params.schema)
    sparse_terms = [
        (partition, compute_block_coefficients(fitted, partition))
        for partition in partitions
        if partition.is_sparse
    ]
    dense_partition = None if partitions[-1].is_sparse else partitions[-1]
    scaler = dense_partition and Scaler._make(
        np.asarray(leaf)[..., dense_partition.columns] for leaf in params.units
    )
    has_class = (np.asarray(fitted.members.prior) != 0).T[:, None]

    def encode_sparse_batch(matrix: SparseMatrix, rows: range, size: int) -> PrecomputedScores:
        n_members, n_classes = fitted.members.prior.shape
        batch = view_sparse_rows(matrix, slice(rows.start, rows.stop))
        sums = np.zeros((n_classes, len(rows), n_members))
        for partition, (coefficients, offset, intercept) in sparse_terms:
            features, missing = compute_sparse_features(
                fitted.family.learner, partition.extract_values(batch), partition.schema.blocks[0]
            )
            sums += multiply_in_segments(features, coefficients)
            if offset is not None:
                sums += intercept[:, None]
                sums -= 0 if missing is None else multiply_in_segments(missing, offset)
        total = allocate_aligned((n_classes, size, n_members), get_float_dtype())
        total[:, len(rows) :] = 0
        # Subtract the maximum over classes, so that the cast preserves the differences.
        with np.errstate(over="ignore", invalid="ignore"):
            maximum = sums.max(0, initial=-np.inf, where=has_class)
            np.subtract(sums, maximum, out=total[:, : len(rows)], casting="same_kind")
        if not (dense_partition and scaler):
            return PrecomputedScores(total)
        values, _ = encode_rows(
            dense_partition.extract_values(batch),
            range(len(rows)),
            scaler,
            size,
            dense_partition.schema,
        )
        return PrecomputedScores(total, Data(values, dense_partition.schema.blocks, complete=False))

    return make_precomputed_model(params.model, dense_partition), encode_sparse_batch


def multiply_in_segments(
    matrix: SparseMatrix, coefficients: Float[np.ndarray, "classes columns members"]
) -> Float[np.ndarray, "classes rows members"]:
    """Multiply `matrix` by each class's coefficients.

    To limit rounding error, long rows are split into segments whose products are summed in float64.
    """
    lengths, matrix_type = np.diff(matrix.indptr), cast(Any, type(matrix))
    if lengths.max(initial=0) <= SEGMENT_LENGTH:
        return np.stack([matrix @ class_slopes for class_slopes in coefficients])
    rank = np.arange(matrix.indptr[-1]) - np.repeat(matrix.indptr[:-1], lengths)
    starts = np.flatnonzero(rank % SEGMENT_LENGTH == 0)
    entries = matrix.data, matrix.indices, np.append(starts, len(rank))
    segments = matrix_type(entries, (len(starts), matrix.shape[1]))
    row_entries = np.ones(len(starts)), np.arange(len(starts)), starts.searchsorted(matrix.indptr)
    row_sums = matrix_type(row_entries, (len(lengths), len(starts)))
    return np.stack([row_sums @ (segments @ class_slopes) for class_slopes in coefficients])


def compute_block_coefficients(
    fitted: Ensemble, partition: ColumnPartition
) -> tuple[Any, Any, Any]:
    """Return a block's slopes and offsets [classes, columns, members], and the summed offsets."""
    (index,), members = partition.block_indices, fitted.members
    parameters, columns = members.blocks[index], np.asarray(members.columns)
    if len(partition.columns) != columns.shape[1]:
        columns = columns[:, partition.columns]
    # A sparse fit produces this memory layout, so its arrays are transferred without a copy.
    block_members = jax.tree.map(
        lambda leaf: np.moveaxis(np.asarray(leaf), 0, -1),
        Member(members.prior, columns, (parameters,)),
    )
    (density,) = jax.device_get(
        compute_densities(fitted.family, block_members, partition.schema.blocks)
    )
    return (
        density.slope[:, 0],
        density.offset,
        None if density.offset is None else density.offset.sum(1, dtype=np.float64),
    )


@jit("family")
def compute_densities(
    family: Family, members: Member, blocks: tuple[Block, ...]
) -> tuple[Density, ...]:
    compute_coefficients = partial(cast(Linear, family.learner).coefficients, ((),), blocks=blocks)
    return vmap_broadcasting(compute_coefficients, in_axes=-1, out_axes=-1)(members)
