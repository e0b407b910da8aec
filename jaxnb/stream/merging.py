"""Merge the statistics of two streams whose classes and levels may differ."""

from dataclasses import replace
from itertools import compress
from typing import Any

import jax
import numpy as np

from jaxnb.backend.arrays import AnyArray, get_namespace
from jaxnb.backend.progress import show_progress
from jaxnb.core.config import Config
from jaxnb.core.data import Block
from jaxnb.core.settings import check_concrete
from jaxnb.learners.naive_bayes.gaussian import find_extremes
from jaxnb.learners.naive_bayes.learner import NaiveBayes
from jaxnb.learners.naive_bayes.likelihood import Sums
from jaxnb.stream import moments
from jaxnb.stream.reading import LABEL_COLUMN, join_labels, join_schemas
from jaxnb.stream.state import Stream, StreamStatistics, check_stream
from jaxnb.tables.labels import factorize_labels, find_label_codes
from jaxnb.tables.schema import Schema
from jaxnb.tables.values import format_values
from jaxnb.training.arguments import check_limits


@show_progress
def merge(a: Stream, b: Stream) -> Stream:
    """Combine the rows of two streams. The merge order affects the model only by rounding.

    The result equals one stream over all rows if each stream was started with its `first_row`.

    Args:
        a: A stream.
        b: Another stream, started with the same key and config.

    Returns:
        A new stream.

    Examples:
        >>> import jax, jaxnb
        >>> from jaxnb.stream import merge, start, update
        >>> key, cfg = jax.random.key(0), jaxnb.naive_bayes()
        >>> a = update(start(key, cfg), [[0.0], [1.0]], [0, 0])
        >>> b = update(start(key, cfg, first_row=2), [[4.0], [5.0]], [1, 1])
        >>> print(merge(a, b).n_rows)
        4
    """
    check_stream(a)
    check_stream(b)
    check_concrete("merge", a, b)
    a, b = move_to_host(a), move_to_host(b)
    if a.cfg != b.cfg or not np.array_equal(a.keys, b.keys):
        argument = "cfg" if a.cfg != b.cfg else "key"
        raise ValueError(
            f"The streams a and b differ in {argument}. Pass the same key and cfg to stream.start."
        )
    merged = b if a.tally is None else a
    if a.tally is not None and b.tally is not None:
        schema, guessed = join_schemas(a.description, b.description, a.cfg)
        statistics = add_statistics(
            expand_to_schema(a, schema), expand_to_schema(b, schema), schema, a.cfg
        )
        merged = replace(a, schema=schema, guessed=guessed, tally=statistics)
    return replace(
        merged, next_row=max(a.next_row, b.next_row), n_batches=a.n_batches + b.n_batches
    )


def move_to_host(state: Stream) -> Stream:
    """Convert `state` to 64-bit NumPy arrays after `jit` or `lax.scan` has downcast it."""
    if isinstance(state.next_row, int):
        return state
    statistics = jax.tree.map(
        lambda a: np.asarray(a, float if a.dtype.kind == "f" else int), state.tally
    )
    return replace(
        state,
        keys=np.asarray(state.keys),
        next_row=int(state.next_row),
        n_batches=int(state.n_batches),
        tally=statistics,
    )


def expand_classes(state: Stream, classes: Any) -> Stream:
    """Extend `state` to all of `classes`, which must include every label observed so far."""
    state = drop_empty_classes(state)
    schema, _ = state.get_schema_and_statistics()
    labels, _ = factorize_labels(classes, len(classes), retained_rows=None, n_classes=None)
    codes = find_label_codes(schema.labels.values, labels.values)
    is_matched = (codes >= 0) & (np.bincount(codes + 1)[codes + 1] == 1)
    if unmatched := list(compress(schema.labels.values, ~is_matched)):
        raise ValueError(
            f"y has the labels {format_values(unmatched)}, which are not in classes. "
            "Add them to classes."
        )
    matched = replace(schema.labels, values=tuple(labels.values[code] for code in codes))
    schema = replace(schema, target=join_labels(matched, labels, merge_variants=False))
    check_limits(schema, state.cfg)
    guessed = tuple(column for column in state.guessed if column != LABEL_COLUMN)
    return replace(state, schema=schema, guessed=guessed, tally=expand_to_schema(state, schema))


def drop_empty_classes(state: Stream) -> Stream:
    """Drop the classes without rows, which a first batch allocates for labels 0..n_classes-1."""
    schema, statistics = state.get_schema_and_statistics()
    observed = np.flatnonzero(statistics.class_size)
    labels = replace(schema.labels, values=tuple(schema.labels.values[k] for k in observed))
    weight, blocks = jax.tree.map(
        lambda array: array[:, observed], (statistics.class_weight, statistics.blocks)
    )
    statistics = StreamStatistics(
        statistics.class_size[observed], weight, blocks, statistics.extremes
    )
    return replace(state, schema=replace(schema, target=labels), tally=statistics)


def add_statistics(
    a: StreamStatistics, b: StreamStatistics, schema: Schema, cfg: Config
) -> StreamStatistics:
    learner: Any = cfg.families[0].learner
    blocks = (
        moments.merge_moments(*pair) if block.likelihood == "gaussian" else learner.merge(*pair)
        for block, *pair in zip(schema.blocks, a.blocks, b.blocks, strict=True)
    )
    extremes = find_extremes(get_namespace(a, b).concatenate([a.extremes, b.extremes]))
    return StreamStatistics(
        a.class_size + b.class_size, a.class_weight + b.class_weight, tuple(blocks), extremes
    )


def expand_to_schema(state: Stream, target_schema: Schema) -> StreamStatistics:
    """Return the statistics of `state` in the layout of `target_schema`, padded with zeros."""
    schema, statistics = state.get_schema_and_statistics()
    blocks = statistics.blocks
    if (schema.likelihoods, schema.categories) != (
        target_schema.likelihoods,
        target_schema.categories,
    ):
        blocks = tuple(
            gather_block_sums(schema, statistics, target_schema, block)
            for block in target_schema.blocks
        )
    if schema.labels.values == target_schema.labels.values:
        return statistics._replace(blocks=blocks)
    class_indices = find_label_codes(schema.labels.values, target_schema.labels.values)

    def pad_classes(array: AnyArray) -> np.ndarray:
        padded = np.zeros((len(array), len(target_schema.labels), *array.shape[2:]), array.dtype)
        padded[:, class_indices] = array
        return padded

    class_weight, blocks = jax.tree.map(pad_classes, (statistics.class_weight, blocks))
    return StreamStatistics(
        pad_classes(statistics.class_size[None])[0], class_weight, blocks, statistics.extremes
    )


def gather_block_sums(
    schema: Schema, statistics: StreamStatistics, target_schema: Schema, block: Block
) -> Sums:
    """Gather the sums for `block` of `target_schema`.

    A column changes its likelihood only while all of its values are missing.
    """
    shape, n_columns = statistics.class_weight.shape, len(block.columns)
    weight, draws = np.zeros((2, *shape, n_columns))
    features = np.zeros((*shape, get_feature_count(block), n_columns))
    index_by_column = {column: j for j, column in enumerate(block.columns.tolist())}
    for source_block, sums in zip(schema.blocks, statistics.blocks, strict=True):
        if source_block.likelihood != block.likelihood:
            continue
        for i, column in enumerate(source_block.columns.tolist()):
            if (j := index_by_column.get(column)) is None:
                continue
            weight[..., j], draws[..., j] = sums.weight[..., i], sums.draws[..., i]
            levels: Any = range(features.shape[2])
            if block.likelihood == "nominal":
                levels = map(
                    target_schema.categories_by_column[column].encode,
                    schema.categories_by_column[column].values,
                )
            levels = np.fromiter(levels, int)
            np.add.at(features[..., j].T, levels, sums.features[:, :, : len(levels), i].T)
    return Sums(weight, draws, features)


def get_feature_count(block: Block) -> int:
    if block.likelihood == "gaussian":
        return moments.FEATURE_COUNT
    if block.likelihood == "nominal":
        return block.depth
    values = np.zeros((1, len(block.columns)), np.float32)
    return jax.eval_shape(NaiveBayes().likelihood(block).features, (), values, np.int32(0)).shape[1]
