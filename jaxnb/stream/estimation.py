"""Estimate a model from a stream's statistics, with the same `smooth` step as `fit`."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float

from jaxnb.backend.arrays import AnyArray, divide_safely, get_float_dtype, get_namespace, is_traced
from jaxnb.backend.namespace import use_backend
from jaxnb.backend.progress import show_progress
from jaxnb.core.data import Block, Data, Rows, concatenate_in_column_order
from jaxnb.core.ensemble import Ensemble, FitInputs, Model
from jaxnb.learners.naive_bayes.gaussian import Reference
from jaxnb.learners.naive_bayes.learner import Statistics
from jaxnb.learners.naive_bayes.likelihood import Sums
from jaxnb.model.params import Params
from jaxnb.runtime.backend_selection import select_fit_backend
from jaxnb.runtime.sparse import estimate_members
from jaxnb.stream import moments
from jaxnb.stream.merging import drop_empty_classes, expand_classes, move_to_host
from jaxnb.stream.reading import LABEL_COLUMN
from jaxnb.stream.state import Stream, StreamStatistics, check_stream
from jaxnb.tables.labels import check_class_sizes, encode_labels
from jaxnb.tables.profile import Profile, find_range_columns
from jaxnb.tables.scaling import MAX_SCALED_VALUE, Scaler, make_scaler
from jaxnb.tables.schema import SCALED_LIKELIHOODS, Schema
from jaxnb.training.arguments import check_classes


@show_progress
def finish(state: Stream) -> Params:
    """Estimate the model of the rows so far. The stream can be updated afterwards.

    Args:
        state: The current stream. It is not mutated.

    Returns:
        The fitted model, of the same type as the result of `fit`.

    Examples:
        >>> import jax, jaxnb
        >>> state = jaxnb.stream.start(jax.random.key(0), jaxnb.naive_bayes())
        >>> state = jaxnb.stream.update(state, [[0.0], [1.0]], [0, 0])
        >>> state = jaxnb.stream.update(state, [[4.0], [5.0]], [1, 1])
        >>> print(jaxnb.predict(jaxnb.stream.finish(state), [[2.4], [2.6]]))
        [0 1]
    """
    check_stream(state)
    state = state if is_traced(state) else move_to_host(state)
    state = match_class_count(state)
    schema, statistics = state.get_schema_and_statistics()
    check_classes(state.cfg, schema.labels)
    if state.cfg.n_classes is None and LABEL_COLUMN in state.guessed and not is_traced(statistics):
        check_class_sizes(schema.labels, np.asarray(statistics.class_size))
    class_size = get_namespace(statistics).asarray(statistics.class_size, float)
    scaler, centers = estimate_scaler_and_centers(schema, statistics)
    encoded, references = encode_statistics(schema, statistics, class_size, scaler, centers)
    with use_backend(select_fit_backend(state.cfg.families, schema, n_rows=0)):
        data = make_empty_data(state, class_size)
        ensembles = estimate_ensembles(state, encoded, references, data)
    model = Model(ensembles, class_size)  # In float64, row counts above 2^24 stay exact.
    return Params(model, scaler, schema, estimate_profile(schema, statistics))


def match_class_count(state: Stream) -> Stream:
    """Return `state` with exactly `cfg.n_classes` classes, unless `n_classes` is None."""
    n_classes = state.cfg.n_classes
    if n_classes is None or len(state.get_schema_and_statistics()[0].labels) == n_classes:
        return state
    observed = drop_empty_classes(state).get_schema_and_statistics()[0].labels.to_array()
    labels, _ = encode_labels(observed, len(observed), None, n_classes)
    return expand_classes(state, labels.to_array())


def encode_statistics(
    schema: Schema,
    statistics: StreamStatistics,
    class_size: AnyArray,
    scaler: Scaler,
    centers: AnyArray,
) -> tuple[Statistics, list[Any]]:
    """Return the learner's statistics in the working precision, and each block's reference.

    The reference of a Gaussian block is its centers and extremes, and that of a nominal block is
    the mask of its observed levels.
    """
    xp, dtype = get_namespace(statistics), get_float_dtype()
    # Normalize the weights to mean 1.
    weight_scale = class_size.sum() / statistics.class_weight[-1].sum()

    blocks, references = [], []
    for block, sums in zip(schema.blocks, statistics.blocks, strict=True):
        reference: Any = ()
        if block.likelihood == "gaussian":
            sums, reference = encode_gaussian_block(
                sums, centers[:, block.index], statistics.extremes, scaler, block
            )
        elif block.likelihood == "nominal":
            reference = (sums.features[-1].sum(0) > 0).astype(dtype)
        fields = weight_scale * sums.weight, sums.draws, weight_scale * sums.features
        blocks.append(Sums(*(xp.clip(p, -1e38, 1e38).astype(dtype) for p in fields)))
        references.append(reference)
    class_weight = (weight_scale * statistics.class_weight).astype(dtype)
    return Statistics(class_weight, tuple(blocks)), references


def make_empty_data(state: Stream, class_size: AnyArray) -> Data:
    """Return a `Data` without rows, with the blocks and class sizes that estimation reads."""
    schema, statistics = state.get_schema_and_statistics()
    xp, dtype = get_namespace(statistics), get_float_dtype()
    unused: Any = None
    rows = Rows(unused, unused, unused, unused, unused, unused, class_size.astype(dtype))
    is_complete = xp is np and bool((state.description.present_counts == class_size.sum()).all())
    return Data(np.zeros((0, schema.n_columns), dtype), schema.blocks, is_complete, rows)


def estimate_ensembles(
    state: Stream, encoded: Statistics, references: list[Any], data: Data
) -> tuple[Ensemble, ...]:
    schema, statistics = state.get_schema_and_statistics()
    n_classes = len(statistics.class_size)
    ensembles, first_bag = [], 0
    for family_index, family in enumerate(state.cfg.families):
        bags, learner = slice(-1, None), cast(Any, family.learner)
        if family.rows == "balanced":
            prior = learner.prior or (1 / n_classes,) * n_classes
            learner = replace(learner, prior=prior)
            family = replace(family, learner=learner, rows="poisson")
        if family.rows != "none":
            bags = slice(first_bag, first_bag + family.n_members)
            first_bag += family.n_members
        shared = tuple(
            map(partial(build_shared_block, learner), schema.blocks, encoded.blocks, references)
        )
        inputs = FitInputs(learner, family.rows, family.columns, data, shared)
        family_statistics = jax.tree.map(operator.itemgetter(bags), encoded)
        members, columns = estimate_members(
            inputs, state.get_seeds(family_index), family_statistics, None, 0, 0
        )
        shared, members = learner.finish(shared, members)
        ensembles.append(Ensemble.from_members(family, shared, members, columns))
    return tuple(ensembles)


def estimate_profile(schema: Schema, statistics: StreamStatistics) -> Profile:
    """Build the training profile. Only Gaussian columns have a known range."""
    xp, range_columns = get_namespace(statistics), find_range_columns(schema)
    present_counts = concatenate_in_column_order(
        schema.blocks, [sums.draws[-1].sum(0) for sums in statistics.blocks]
    )
    n_rows = xp.asarray(statistics.class_size, present_counts.dtype).sum()
    is_known = schema.mask_likelihoods(("gaussian",))[range_columns]
    high, *_, low = statistics.extremes[:, range_columns]
    low, high = xp.where(is_known, low, -np.inf), xp.where(is_known, high, np.inf)
    return Profile.from_bounds(divide_safely(n_rows - present_counts.round(), n_rows), low, high)


def estimate_scaler_and_centers(
    schema: Schema, statistics: StreamStatistics
) -> tuple[Scaler, Float[AnyArray, "classes columns"]]:
    """Return the scaler and each class's center.

    The origin is the center of the minimum-variance class, which is the most sensitive to rounding.
    """
    xp, n_classes = get_namespace(statistics), len(statistics.class_size)
    block_estimates = [
        xp.stack(moments.estimate_stable_center(sums))
        if block.likelihood == "gaussian"
        else xp.zeros((2, n_classes, len(block.columns)))
        for block, sums in zip(schema.blocks, statistics.blocks, strict=True)
    ]
    centers, deviations = concatenate_in_column_order(schema.blocks, block_estimates)
    index = moments.find_min_deviation_index(centers, deviations), np.arange(schema.n_columns)
    origin, deviation = centers[index], deviations[index]
    deviation = xp.where(deviation > 0, deviation, statistics.extremes[0] - statistics.extremes[3])
    deviation = xp.where(deviation > 0, deviation, np.nan)
    scaler = make_scaler(origin, deviation, schema.mask_likelihoods(SCALED_LIKELIHOODS))
    return scaler, xp.where(xp.isnan(centers), xp.nan_to_num(origin)[None], centers)


def encode_gaussian_block(
    sums: Sums, center: AnyArray, extremes: AnyArray, scaler: Scaler, block: Block
) -> tuple[Sums, tuple[AnyArray, AnyArray]]:
    """Return the sums about `center`, and (`center`, `extremes`), all encoded by `scaler`."""
    xp, (scale, origin) = get_namespace(sums), (part[block.index] for part in scaler.to_affine())

    def encode_values(x: AnyArray) -> AnyArray:
        clipped = xp.clip((x - origin[None]) / scale[None], -MAX_SCALED_VALUE, MAX_SCALED_VALUE)
        return xp.where(xp.isinf(x), x, clipped).astype(get_float_dtype())

    # Use the unrounded center: values equal to it are rounded identically when encoded.
    centered_sums = moments.to_sums(sums, center, scale)
    return centered_sums, (encode_values(center), encode_values(extremes[:, block.index]))


def build_shared_block(learner: Any, block: Block, sums: Sums, reference: Any) -> Any:
    """Reconstruct the result of the learner's `prepare` for `block`."""
    if block.likelihood != "gaussian":
        return reference
    center, extremes = reference
    full_sums = Sums(*(part[-1] for part in sums))
    return Reference(center, learner.likelihood(block).compute_variance_floor(full_sums, extremes))
