"""Pooling: the rules that combine the members' log scores into one posterior.

For member posteriors P_t and member weights w_t:

    "mean"  soft voting, the linear opinion pool   Σ_t w_t P_t(k) / Σ_t w_t
    "vote"  hard voting                            Σ_t w_t [k = argmax P_t] / Σ_t w_t
    "log"   the logarithmic opinion pool           softmax_k(Σ_t w_t log P_t(k) / Σ_t w_t)
"""

from collections.abc import Callable
from typing import TypeAlias

from jaxtyping import Array, Float, Shaped

from jaxnb.backend.arrays import AnyArray, compute_clipped_log, compute_safe_log, divide_safely
from jaxnb.backend.namespace import nn, xp

Scores: TypeAlias = Float[Array, "members classes rows"]
PooledPosterior: TypeAlias = Float[Array, "classes rows"]
# The weight of each member for each row; None means equal weights.
MemberWeights: TypeAlias = Shaped[Array, "members #rows"] | None
# One of POOLINGS, or a function from posteriors [members, rows, classes] to unnormalized
# probabilities [rows, classes].
Pooling: TypeAlias = str | Callable[[Array], Array]

AVERAGING_POOLINGS = ("mean", "vote")  # Each is a weighted arithmetic mean over the members.
POOLINGS = (*AVERAGING_POOLINGS, "log")


def check_pooling(argument: str, pooling: object) -> None:
    if not callable(pooling) and pooling not in POOLINGS:
        raise ValueError(f"{argument} is {pooling!r}. Pass one of {POOLINGS}, or a function.")


def pool_scores(pooling: Pooling, scores: Scores, weights: MemberWeights = None) -> PooledPosterior:
    """Combine the members' log `scores` into class probabilities."""
    if callable(pooling):
        return apply_pooling_function(pooling, scores, weights)
    if pooling == "log":
        return xp.exp(pool_log_scores(pooling, scores, weights))
    member_values = normalize_scores(scores) if pooling == "mean" else compute_votes(scores)
    if weights is None:
        return member_values.mean(0)
    weights = weights.astype(member_values.dtype)[:, None]
    return (weights * member_values).sum(0) / weights.sum(0)


def normalize_scores(scores: Scores) -> Float[Array, "members classes rows"]:
    """Convert each member's log scores to probabilities, by a softmax over the classes."""
    if scores.shape[1] != 2:
        return nn.softmax(scores, axis=1)
    # For two classes, the sigmoid needs no maximum and no sum, which saves three passes.
    return nn.sigmoid(scores - scores[:, ::-1])


def compute_votes(scores: Scores) -> Float[Array, "members classes rows"]:
    """Return one-hot votes. Tied classes share a vote equally, so label order has no effect."""
    is_maximum = mark_maximum(scores - scores.max(1, keepdims=True))
    return is_maximum / is_maximum.sum(1, keepdims=True)


def mark_maximum(score_gap: Array) -> Array:
    """Return 1 where `score_gap` (score - maximum) is 0, and 0 where negative. NaN propagates."""
    return xp.sign(score_gap) + 1


def pool_log_scores(
    pooling: Pooling, scores: Scores, weights: MemberWeights = None
) -> PooledPosterior:
    """Return log(`pool_scores`), finite even if a probability underflows or a class has no vote."""
    if pooling not in ("mean", "log"):
        return compute_clipped_log(pool_scores(pooling, scores, weights))
    log_posteriors = nn.log_softmax(scores, axis=1)
    # A member scores -inf for a class that was absent from its bag, and is excluded from that
    # class's pool. Under log pooling, it would otherwise force the probability to 0.
    has_class = scores != -xp.inf
    weight = 1.0 if weights is None else weights.astype(scores.dtype)[:, None]
    pooled: AnyArray
    if pooling == "mean":
        min_float = xp.finfo(scores.dtype).min
        member_values = log_posteriors + compute_safe_log(weight)
        is_included = has_class & (weight != 0)
        pooled = nn.logsumexp(xp.where(is_included, member_values, min_float), axis=0)
        is_possible = pooled != min_float
    else:
        total_weight = xp.where(has_class, weight, 0).sum(0, dtype=scores.dtype)
        weighted_sum = (xp.where(has_class, log_posteriors, 0) * weight).sum(0)
        pooled = divide_safely(weighted_sum, total_weight)
        is_possible = total_weight > 0
    return nn.log_softmax(xp.where(is_possible, pooled, -xp.inf), axis=0)


def apply_pooling_function(
    function: Callable[[Array], Array], scores: Scores, weights: MemberWeights
) -> PooledPosterior:
    """Pool with a user-defined `function`, and normalize. An all-zero row becomes uniform."""
    if weights is not None:
        raise ValueError(
            "Weighted and out-of-bag pooling need member weights, which a pooling function does "
            f"not accept. Set pooling to one of {POOLINGS}, or use held-out rows."
        )
    posteriors = normalize_scores(scores).transpose(0, 2, 1)
    pooled = xp.asarray(function(posteriors), scores.dtype)
    if pooled.shape != posteriors.shape[1:]:
        raise ValueError(
            f"The pooling function maps posteriors of shape {posteriors.shape} to {pooled.shape}. "
            "It must reduce [members, rows, classes] to [rows, classes]: reduce over axis 0."
        )
    total = pooled.sum(1, keepdims=True)
    return xp.where(total == 0, 1 / pooled.shape[1], divide_safely(pooled, total)).T
