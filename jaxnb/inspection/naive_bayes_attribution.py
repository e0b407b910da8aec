"""Closed-form attribution for `Linear` members, whose log likelihood is a sum over columns."""

from functools import partial
from typing import cast

from jaxtyping import Array, Float

from jaxnb.backend.arrays import (
    AnyArray,
    Matrix,
    compute_clipped_log,
    divide_safely,
    is_sparse,
    round_down_to_power_of_two,
)
from jaxnb.backend.namespace import nn, vmap_broadcasting, xp
from jaxnb.core import ensemble
from jaxnb.core.data import Data
from jaxnb.core.ensemble import Model
from jaxnb.core.learner import Linear
from jaxnb.evaluate.decomposition import Decomposition, enforce_additivity
from jaxnb.model.params import Params
from jaxnb.runtime.blocks import VALUES_IN_CACHE, map_blocks
from jaxnb.runtime.scoring import score_matrix


def decompose_by_likelihood(params: Params, matrix: Matrix) -> Decomposition:
    dense = matrix.toarray() if is_sparse(matrix) else matrix
    n_classes = params.schema.n_outputs
    return Decomposition(*score_matrix(explain_block, params, dense, n_column_terms=n_classes))


def compute_column_log_likelihoods(
    model: Model, data: Data
) -> Float[Array, "members classes rows columns"]:
    (fitted,) = model.ensembles
    learner = cast(Linear, fitted.family.learner)
    compute_for_member = partial(learner.cell_evidence, fitted.shared, data=data)
    return vmap_broadcasting(compute_for_member)(fitted.members)


def choose_block_size(model: Model, data: Data) -> int:
    """The row count for which the result of `compute_column_log_likelihoods` fits in the cache."""
    values_per_row = model.n_members * len(model.class_size) * data.values.shape[1]
    return round_down_to_power_of_two(VALUES_IN_CACHE // values_per_row)


def explain_block(model: Model, data: Data) -> tuple[AnyArray, AnyArray]:
    (fitted,) = model.ensembles
    prior = fitted.members.prior
    # The baseline is the prior even for a calibrated model, whose posteriors average to the prior.
    # The posterior of an all-missing row is unsuitable, since that row is atypical.
    baseline = prior.mean(0, keepdims=True)
    posterior = ensemble.compute_posterior(model, data)
    scores = fitted.compute_scores(data).transpose(2, 0, 1)

    def decompose_block(block: Data, scores: Array) -> Array:
        return decompose_mean_posterior(
            compute_column_log_likelihoods(model, block), scores.transpose(1, 2, 0), prior
        )

    contributions = map_blocks(decompose_block, choose_block_size(model, data), data, scores)
    return enforce_additivity(
        baseline, rescale_contributions(contributions, posterior - baseline), posterior
    )


def decompose_mean_posterior(
    log_likelihood: Float[Array, "members classes rows columns"],
    scores: Float[Array, "members classes rows"],
    prior: Float[Array, "members classes"],
) -> Float[Array, "rows columns classes"]:
    """Contributions that sum to the members' mean posterior minus their mean prior.

    Let L be the secant slope of exp between a member's log prior and log posterior. Since the prior
    and the posterior both sum to 1, the change in class k is L[k] · (E[k] - Σ L[c] E[c] / Σ L[c]),
    where E is the total log likelihood. This is linear in E, so it decomposes over the columns.
    """
    log_posterior, prior = nn.log_softmax(scores, axis=1), prior[..., None]
    log_ratio = xp.abs(log_posterior - compute_clipped_log(prior))
    secant_factor = xp.where(log_ratio > 0, divide_safely(-xp.expm1(-log_ratio), log_ratio), 1)
    secant_slope = xp.maximum(xp.exp(log_posterior), prior) * secant_factor
    # Subtract the predicted class, so that a log likelihood common to all classes cancels exactly.
    predicted_class = scores.argmax(1)[:, None, :, None]
    log_likelihood = log_likelihood - xp.take_along_axis(log_likelihood, predicted_class, axis=1)
    # Broadcast and sum, since for a matrix product XLA would first transpose `log_likelihood`.
    secant_slope = secant_slope[..., None]
    center = (secant_slope / secant_slope.sum(1, keepdims=True) * log_likelihood).sum(
        1, keepdims=True
    )
    return (secant_slope * (log_likelihood - center)).mean(0).transpose(1, 2, 0)


def rescale_contributions(
    contributions: Float[Array, "rows columns classes"], target: Float[Array, "rows classes"]
) -> Float[Array, "rows columns classes"]:
    """Scale the contributions of each row by one factor, so that their sum approaches `target`."""
    contributions = xp.nan_to_num(contributions, posinf=0, neginf=0)
    total = contributions.sum(1)
    # The 1e-3 term shrinks `ratio` toward 1 where opposing contributions nearly cancel, since noise
    # would otherwise dominate the ratio.
    ratio = ((total * target).sum(1) + 1e-3) / ((total * total).sum(1) + 1e-3)
    return contributions * xp.clip(ratio, 0.1, 1)[:, None, None]
