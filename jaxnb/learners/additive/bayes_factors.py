"""Bayes factors for an effect in the residuals, against the null hypothesis of no effect."""

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.arrays import AnyArray, segment_sum
from jaxnb.backend.contraction import einsum
from jaxnb.backend.namespace import nn, xp
from jaxnb.learners.additive.bases import N_LINEAR_BASES
from jaxnb.learners.additive.terms import Design

# The prior variances of an effect's coefficients. The first represents the null hypothesis.
CANDIDATE_VARIANCES = np.array([1e-5, 0.002, 0.01, 0.05, 0.25, 1.25])
NULL_PRIOR_ODDS = 10.0  # The prior odds that the label is independent of all columns.


def compute_log_bayes_factors(
    residual: Float[Array, "*shape"], hessian: Float[Array, "*shape"], identifiable_fraction: float
) -> Float[Array, "*shape variances"]:
    """Each coefficient's log Bayes factor for the prior N(0, v), for each candidate variance v.

    With the residual sum g and the Hessian h at a coefficient of 0, a quadratic approximation of
    the log likelihood gives

        log BF = (v · g² / (1 + v · h / q) - q · log(1 + v · h / q)) / 2

    where q is `identifiable_fraction`: 1 for two classes, and (K - 1) / K for K > 2 classes. The
    log Bayes factors of uncorrelated coefficients add.
    """
    variance = np.broadcast_to(
        CANDIDATE_VARIANCES.astype(residual.dtype),
        (*(1,) * residual.ndim, len(CANDIDATE_VARIANCES)),
    )
    variance_ratio = 1 + variance * hessian[..., None] / identifiable_fraction
    return (
        variance * residual[..., None] ** 2 / variance_ratio
        - identifiable_fraction * xp.log(variance_ratio)
    ) / 2


def compute_log_mean_exp(log_terms: AnyArray, axis: int) -> Array:
    return nn.logsumexp(log_terms, axis) - np.log(log_terms.shape[axis]).item()


def compute_main_effect_bayes_factor(
    design: Design,
    derivatives: Float[Array, "bins twice_logits"],
    identifiable_fraction: float,
    column: Int[Array, " bins"],
    numeric: Int[AnyArray, " numeric"],
    allowed: Bool[Array, " columns"],
) -> Float[Array, ""]:
    """The log Bayes factor that any allowed column has a main effect.

    A column's factor BF_j is the mean over the non-null variances and two alternatives: independent
    bin scores, or a sum of basis functions. If each of p columns has an effect with probability π,
    the total is Π_j (1 - π + π · BF_j). It is averaged over π = 0.9, 0.9 / √p and 0.9 / p.
    """
    residual, hessian = xp.split(derivatives, 2, axis=1)
    # Drop the value's linear basis function and the first cosine, which are nearly collinear with
    # the rank's linear basis function.
    basis = xp.delete(design.bases.smooth, np.array([0, N_LINEAR_BASES]), axis=2)
    per_bin = compute_log_bayes_factors(residual, hessian, identifiable_fraction).sum(1)
    per_numeric = compute_log_bayes_factors(
        einsum("jcd,jck->jdk", basis, design.slice_numeric_bins(residual)),
        einsum("jcd,jck->jdk", basis**2, design.slice_numeric_bins(hessian)),
        identifiable_fraction,
    ).sum((1, 2))
    groups = xp.concatenate([2 * column, 2 * numeric + 1])
    per_alternative = segment_sum(xp.concatenate([per_bin, per_numeric]), groups, 2 * len(allowed))
    per_column = xp.where(
        allowed, compute_log_mean_exp(per_alternative[:, 1:].reshape(len(allowed), -1), 1), 0
    )
    effect_probability = 0.9 * len(allowed) ** np.array([[0], [-0.5], [-1]], per_column.dtype)
    return compute_log_mean_exp(
        xp.logaddexp(
            np.log1p(-effect_probability), np.log(effect_probability) + per_column[None]
        ).sum(1),
        0,
    )


def compute_signal_probability(log_bayes_factor: Float[Array, ""]) -> Float[Array, ""]:
    """The posterior probability that the label depends on any column."""
    return 1 / (1 + NULL_PRIOR_ODDS * xp.exp(-log_bayes_factor))
