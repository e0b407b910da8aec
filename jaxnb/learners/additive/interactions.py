"""Select pairwise interactions by their Bayes factors on the current residuals."""

from dataclasses import replace

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxnb.backend.namespace import lax, nn, xp
from jaxnb.learners.additive.bayes_factors import CANDIDATE_VARIANCES, compute_log_bayes_factors
from jaxnb.learners.additive.controls import Controls
from jaxnb.learners.additive.dispersion import Dispersion
from jaxnb.learners.additive.priors import Variances
from jaxnb.learners.additive.terms import Design, encode_pairs

MAX_CANDIDATE_COLUMNS = 48  # With more columns, only the most important columns are paired.
INTERACTIONS_PER_COLUMN = 4
MIN_CAPACITY, MAX_CAPACITY = 48, 96
MAX_CLASSES = 32  # An interaction has hundreds of scores per class.
# The Dirichlet prior of the mixture over CANDIDATE_VARIANCES.
MIXTURE_PSEUDO_COUNTS = np.array([1, 0.2, 0.2, 0.2, 0.2, 0.2])
N_EM_STEPS = 20


def get_interaction_capacity(controls: Controls, n_columns: int, n_classes: int) -> int:
    if controls.pairs:
        return len(controls.pairs)
    capacity = min(max(INTERACTIONS_PER_COLUMN * n_columns, MIN_CAPACITY), MAX_CAPACITY)
    capacity = capacity if controls.max_pairs is None else min(capacity, controls.max_pairs)
    return min(capacity, n_columns * (n_columns - 1) // 2) if n_classes <= MAX_CLASSES else 0


def add_interactions(
    design: Design,
    variances: Variances,
    derivatives: Float[Array, "rows twice_logits"],
    dispersion: Dispersion,
    identifiable_fraction: float,
    importance: Float[Array, " columns"],
    max_new: int,
    listed_pairs: tuple[tuple[int, int], ...],
) -> tuple[Design, Variances, Float[Array, ""]]:
    """Add up to `max_new` interactions. A negative `importance` (-1) excludes a column.

    Candidates are ranked by their posterior mean log Bayes factor, and start with their posterior
    mean variance. Any `listed_pairs` are the only candidates, and are added whatever their rank.

    Returns:
        The updated design, the updated variances, and max(log BF) - log(candidates · variances).
        That value is a lower bound on the log Bayes factor that any candidate has an effect, which
        is the log of the mean BF over all candidates and variances. An ineligible candidate has
        BF = 1.
    """
    candidates, is_eligible = list_candidates(design, importance, listed_pairs)
    log_bayes_factors = compute_candidate_log_bayes_factors(
        design, candidates, derivatives, dispersion, identifiable_fraction
    )
    responsibility = fit_variance_mixture(log_bayes_factors, is_eligible)
    gain = (responsibility * log_bayes_factors).sum(1)
    gain = xp.where(is_eligible, xp.ones_like(gain) if listed_pairs else gain, 0)
    mean_variance = (responsibility * CANDIDATE_VARIANCES.astype(importance.dtype)[None]).sum(1)
    design, variances = append_interactions(
        design, variances, candidates, gain, mean_variance, max_new
    )
    max_log_bayes_factor = xp.where(is_eligible[:, None], log_bayes_factors, 0).max()
    return design, variances, max_log_bayes_factor - np.log(log_bayes_factors.size).item()


def list_candidates(
    design: Design, importance: Float[Array, " columns"], listed_pairs: tuple[tuple[int, int], ...]
) -> tuple[Int[Array, "candidates 2"], Bool[Array, " candidates"]]:
    """`listed_pairs` or all pairs of the most important columns, and a mask of the eligible ones.

    A pair is eligible if it is not in `design` and both columns have non-negative `importance`.
    """
    candidate_columns = xp.arange(len(importance), dtype=xp.int32)
    if len(importance) > MAX_CANDIDATE_COLUMNS:
        candidate_columns = xp.sort(lax.top_k(importance, MAX_CANDIDATE_COLUMNS)[1])
    candidates = candidate_columns[np.stack(np.triu_indices(len(candidate_columns), 1), 1)]
    candidates = xp.asarray(listed_pairs, xp.int32) if listed_pairs else candidates
    is_selected = (candidates[:, None] == design.pairs[None]).all(2).any(1)
    return candidates, (importance[candidates] >= 0).all(1) & ~is_selected


def compute_candidate_log_bayes_factors(
    design: Design,
    candidates: Int[Array, "candidates 2"],
    derivatives: Float[Array, "rows twice_logits"],
    dispersion: Dispersion,
    identifiable_fraction: float,
) -> Float[Array, "candidates variances"]:
    """Each candidate's log Bayes factor for each of CANDIDATE_VARIANCES.

    `derivatives` is the concatenation of the rows' residuals and Hessians.
    """

    def compute_pair_log_bayes_factors(index: Array, histogram: Array) -> Array:
        pair, (residual, hessian) = candidates[index], xp.split(histogram, 2, axis=-1)
        residual = lax.collapse(design.project_histogram(pair, residual, power=1), index.ndim)
        hessian = lax.collapse(design.project_histogram(pair, hessian, power=2), index.ndim)
        residual = residual / xp.sqrt(dispersion.compute_interaction_dispersion(pair))[..., None]
        return compute_log_bayes_factors(residual, hessian, identifiable_fraction).sum(-2)

    zeros = xp.zeros((len(candidates), len(CANDIDATE_VARIANCES)), derivatives.dtype)
    encoded = encode_pairs(design.interaction_bins, candidates, len(candidates))
    return encoded.map_histograms(compute_pair_log_bayes_factors, derivatives, zeros)


def fit_variance_mixture(
    log_bayes_factors: Float[Array, "candidates variances"], is_eligible: Bool[Array, " candidates"]
) -> Float[Array, "candidates variances"]:
    """Each candidate's posterior probabilities (responsibilities) over CANDIDATE_VARIANCES.

    The largest of many estimated effects is biased upward. The mixture weights, which are the prior
    over the variances, are therefore fitted to all eligible candidates by expectation-maximization.
    """
    pseudo_counts = MIXTURE_PSEUDO_COUNTS.astype(log_bayes_factors.dtype)

    def run_em_step(_: Array, responsibility: Array) -> Array:
        mixture_weights = xp.where(is_eligible[:, None], responsibility, 0).sum(0) + pseudo_counts
        return nn.softmax(log_bayes_factors + xp.log(mixture_weights)[None], axis=1)

    return lax.fori_loop(0, N_EM_STEPS, run_em_step, nn.softmax(log_bayes_factors, axis=1))


def append_interactions(
    design: Design,
    variances: Variances,
    candidates: Int[Array, "candidates 2"],
    gain: Float[Array, " candidates"],
    initial_variance: Float[Array, " candidates"],
    max_new: int,
) -> tuple[Design, Variances]:
    """Fill unused slots with up to `max_new` candidates of positive `gain`, in descending order."""
    best_gain, best = lax.top_k(gain, max_new)
    new_rank = xp.arange(len(design.pairs), dtype=xp.int32) - design.n_pairs
    is_new = (new_rank >= 0) & (new_rank < (best_gain > 0).sum(dtype=xp.int32))
    selected = best[new_rank.clip(0, max_new - 1)]
    variance = initial_variance[selected]
    pairs = xp.where(is_new[:, None], candidates[selected], design.pairs)
    return (
        replace(design, pairs=pairs, n_pairs=design.n_pairs + is_new.sum(dtype=xp.int32)),
        variances._replace(
            per_interaction=xp.where(is_new, variance, variances.per_interaction),
            initial_interaction_variance=xp.where(
                is_new, variance, variances.initial_interaction_variance
            ),
        ),
    )
