"""Permutation importance of the columns, measured by the Brier score or the deviance."""

from operator import itemgetter
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxnb.backend.arrays import (
    AnyArray,
    Matrix,
    is_sparse,
    round_down_to_power_of_two,
    round_up_row_count,
)
from jaxnb.backend.compilation import jit
from jaxnb.backend.namespace import lax, use_backend, xp
from jaxnb.backend.progress import show_progress
from jaxnb.core import ensemble
from jaxnb.core.data import Data
from jaxnb.core.ensemble import Model
from jaxnb.core.learner import Linear
from jaxnb.core.settings import check_concrete, make_numpy_generator, read_integer
from jaxnb.evaluate.metrics import compute_deviances
from jaxnb.inspection.masking import Substitutions, find_substitutions, is_mostly_zero, make_chunks
from jaxnb.inspection.model_structure import is_one_family
from jaxnb.inspection.naive_bayes_attribution import (
    choose_block_size,
    compute_column_log_likelihoods,
)
from jaxnb.learners.naive_bayes.discrete import SPARSE_LIKELIHOODS
from jaxnb.model.outputs import convert_scores
from jaxnb.model.params import Params, ParamsLike, read_params
from jaxnb.runtime.backend_selection import select_scoring_backend
from jaxnb.runtime.blocks import VALUES_IN_CACHE, map_blocks
from jaxnb.runtime.scoring import score_matrix, score_outputs
from jaxnb.runtime.sparse import (
    PrecomputedScores,
    build_sparse_scorer,
    make_precomputed_model,
    supports_sparse,
)
from jaxnb.tables.conversion import append_calendar_columns
from jaxnb.tables.scaling import encode_rows
from jaxnb.tables.targets import NumericTarget
from jaxnb.training.arguments import Examples, check_result_size, read_held_out_examples


@show_progress
def importance(
    key: Key[Array, ""],
    params: ParamsLike,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    n_swaps: int = 2000,
) -> Float[np.ndarray, " columns"]:
    """Compute permutation importance, in the order of the training columns.

    The importance of a column is the increase in the Brier score when its value is replaced by that
    of another row. Use held-out rows. A timestamp is replaced together with its calendar columns.
    For a numeric target, the measure is the mean deviance of its loss, such as the squared error.

    Args:
        key: The PRNG key for sampling the rows and their replacements.
        params: A fitted model.
        X: Held-out rows.
        y: One label or number per row.
        sample_weight: Relative weights of the rows.
        offset: Each row's offset, or one scalar for all. Required if and only if `fit` had one.
        n_swaps: The number of rows to evaluate. The rows of a shorter table are reused.

    Returns:
        [columns]. The importance of a column that the model does not depend on is about 0.

    Examples:
        >>> import jax, jaxnb
        >>> X, y = [[7, 0], [7, 1], [7, 4], [7, 5]], [0, 0, 1, 1]
        >>> params = jaxnb.fit(jax.random.key(0), X, y, jaxnb.naive_bayes())
        >>> print(jaxnb.importance(jax.random.key(1), params, X, y).round())
        [0. 1.]
    """
    params = read_params(params)
    check_concrete("importance", key, params, X, y, sample_weight, offset)
    generator, n_swaps = make_numpy_generator(key), read_integer("n_swaps", n_swaps, minimum=1)
    schema = params.schema
    examples = read_held_out_examples(X, y, schema, sample_weight, offset)
    matrix, weight = examples.matrix, examples.weight
    check_result_size("importance", (n_swaps, schema.n_columns), "Lower n_swaps.")
    matrix = matrix[:, : schema.n_input_columns] if schema.calendar else matrix
    eligible_rows = np.flatnonzero(weight)
    sampled_rows = np.resize(generator.permutation(eligible_rows), n_swaps)
    rows, replacements = matrix[sampled_rows], matrix[generator.choice(eligible_rows, n_swaps)]
    sample = examples.select_rows(sampled_rows)
    row_weight = weight[sampled_rows] / weight[sampled_rows].sum(dtype=float)
    # The shortcuts for naive Bayes require that a substitution changes only one column.
    is_linear = is_one_family(params.model, Linear) and not schema.calendar
    has_tokens = is_mostly_zero(rows) and supports_sparse(params.model.families, schema.blocks)
    has_tokens = has_tokens and not schema.calendar
    if is_linear and not has_tokens:
        rows, replacements = (
            values.toarray() if is_sparse(values) else np.asarray(values)
            for values in (rows, replacements)
        )
        loss_increase = compute_linear_loss_increase(params, rows, replacements, sample.y)
        return np.asarray(row_weight) @ loss_increase

    substitutions = find_substitutions(rows, replacements, params)
    is_token = schema.mask_likelihoods(SPARSE_LIKELIHOODS)[substitutions.column] & has_tokens
    loss_increase = np.empty(len(is_token))
    for mask, compute_loss_increase in (
        (is_token, compute_token_loss_increase),
        (~is_token, compute_loss_increase_by_rescoring),
    ):
        if mask.any():
            indices = np.flatnonzero(mask)
            with use_backend(select_scoring_backend(params, len(indices), is_sparse(rows))):
                loss_increase[mask] = compute_loss_increase(params, substitutions, indices, sample)
    weighted_increase = row_weight[substitutions.pair] * loss_increase
    column_totals = np.bincount(substitutions.column, weighted_increase, schema.n_input_columns)
    return column_totals.astype(float)


def compute_brier_scores(
    posterior: Float[AnyArray, "rows classes"], y: Int[AnyArray, " rows"]
) -> Float[AnyArray, " rows"]:
    is_label = y[:, None] == np.arange(posterior.shape[1], dtype=y.dtype)[None]
    return ((posterior - is_label.astype(posterior.dtype)) ** 2).sum(1)


def compute_loss(model: Model, data: Any, y: Int[AnyArray, " rows"]) -> Float[AnyArray, " rows"]:
    return compute_brier_scores(ensemble.compute_posterior(model, data), y)


def compute_loss_increase_by_rescoring(
    params: Params, substitutions: Substitutions, indices: np.ndarray, sample: Examples
) -> AnyArray:
    """The loss increase of each substitution in `indices`, from scoring one masked sample each."""
    pair, rank = substitutions.pair[indices], substitutions.rank[indices]

    def score_rows(params: Params, input_rows: Matrix) -> Any:
        rows = append_calendar_columns(input_rows, params.schema)
        return score_outputs(params, rows)

    scores = score_rows(params, substitutions.rows)
    base_loss = compute_row_losses(sample, slice(None), scores.astype(float))
    masked_scores = substitutions.score_masked_samples(params, pair, rank, rank + 1, score_rows)
    return compute_row_losses(sample, pair, masked_scores) - base_loss[pair]


def compute_row_losses(sample: Examples, rows: np.ndarray | slice, scores: AnyArray) -> AnyArray:
    """The Brier score or the deviance of the `rows` of `sample`, given their `scores`."""
    schema, offset = sample.schema, sample.offset
    outputs = convert_scores(schema, scores, None if offset is None else offset[rows])
    if isinstance(schema.target, NumericTarget) and sample.target is not None:
        return compute_deviances(schema.target.loss, outputs[:, 0], sample.target[rows])
    return compute_brier_scores(outputs, sample.y[rows])


def compute_token_loss_increase(
    params: Params, substitutions: Substitutions, indices: np.ndarray, sample: Examples
) -> np.ndarray:
    """The loss increase of each substitution in `indices`, for sparse token counts.

    The log likelihood of a document is updated for one token, not summed again over all tokens.
    """
    (model, encode), y = build_sparse_scorer(params), sample.y

    def precompute_scores(matrix: Any) -> PrecomputedScores:
        return encode(matrix, range(matrix.shape[0]), matrix.shape[0])

    def score_single_tokens(matrix: Any, pair: np.ndarray, column: np.ndarray) -> AnyArray:
        csr_arrays = matrix[pair, column], column, np.arange(len(pair) + 1)
        single_tokens = type(matrix)(csr_arrays, (len(pair), matrix.shape[1]))
        return precompute_scores(single_tokens).log_likelihood

    row_scores, loss_increase = precompute_scores(substitutions.rows), np.empty(len(indices))
    values_per_row = model.n_members * len(model.class_size)
    max_batch_size = round_down_to_power_of_two(VALUES_IN_CACHE // values_per_row)
    batch_size = min(round_up_row_count(len(indices)), max_batch_size)
    for chunk in make_chunks(len(indices), batch_size):
        padded = np.resize(indices[chunk], batch_size)
        pair, column = substitutions.pair[padded], substitutions.column[padded]
        added, removed = (
            score_single_tokens(matrix, pair, column)
            for matrix in (substitutions.replacements, substitutions.rows)
        )
        dense_data = row_scores.dense_data and row_scores.dense_data.map_values(itemgetter(pair))
        log_likelihood = row_scores.log_likelihood[:, pair]
        masked_loss, base_loss = (
            np.asarray(jit()(compute_loss)(model, PrecomputedScores(total, dense_data), y[pair]))
            for total in (log_likelihood + (added - removed), log_likelihood)
        )
        loss_increase[chunk] = (masked_loss - base_loss)[: chunk.stop - chunk.start]
    return loss_increase


def compute_linear_loss_increase(
    params: Params, rows: Any, replacements: Any, y: AnyArray
) -> np.ndarray:
    """The loss increase [rows, columns] of a `Linear` model, in one pass.

    The log likelihood of a member is a sum over columns, so a substitution changes one summand.
    """
    n_rows = len(replacements)
    encoded, _ = encode_rows(replacements, range(n_rows), params.units, n_rows, params.schema)
    n_classes = params.schema.n_outputs
    return score_matrix(
        compute_column_loss_increase, params, rows, encoded, y, n_column_terms=n_classes
    )


def compute_column_loss_increase(model: Model, data: Data, replacements: Array, y: Array) -> Array:
    def score_block(block: Data, replacements: Array, y: Array) -> AnyArray:
        original, replaced = (
            compute_column_log_likelihoods(
                model, Data(values, block.blocks, complete=False)
            ).transpose(1, 3, 2, 0)
            for values in (block.values, replacements)
        )
        total = original.sum(1, keepdims=True)
        # [classes, 1 + columns, rows, members]. Each variant of a row is scored as a separate row.
        variants = xp.concatenate([total, total + (replaced - original)], axis=1)
        scores, n_variants = PrecomputedScores(lax.collapse(variants, 1, 3)), variants.shape[1]
        losses = compute_loss(make_precomputed_model(model), scores, xp.tile(y, n_variants))
        losses = losses.reshape(n_variants, len(y))
        return (losses[1:] - losses[:1]).T

    return map_blocks(score_block, choose_block_size(model, data), data, replacements, y)
