"""The Monte Carlo error of an ensemble over PRNG keys, estimated from the members of one fit."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float

from jaxnb.api import match_input_type, score_rows
from jaxnb.backend.arrays import AnyArray, divide_safely
from jaxnb.backend.compilation import use_auto_axes
from jaxnb.backend.namespace import lax, nn, xp
from jaxnb.core.bags import CROSS_FITTED
from jaxnb.core.data import Data
from jaxnb.core.ensemble import Ensemble, Model
from jaxnb.core.learner import Counting, supports_protocol
from jaxnb.core.pooling import (
    PooledPosterior,
    Scores,
    compute_votes,
    normalize_scores,
    pool_log_scores,
    pool_scores,
)
from jaxnb.evaluate.display import TextTable, format_row, truncate_rows
from jaxnb.model.description import format_count, is_concrete_array
from jaxnb.model.outputs import check_no_offset
from jaxnb.model.params import ParamsLike, read_params

MIN_LOG_PROBABILITY = -1e15  # A substitute for -inf whose square is finite in float32.
N_QUADRATURE_NODES = 24


class Uncertainty(NamedTuple):
    """The variation of each row's prediction over keys, with classes as in `params.classes`.

    Attributes:
        spread: [rows, classes]. The standard deviation of the members' posteriors.
        standard_error: [rows, classes]. The standard deviation of `posterior` over keys.
        label_change: [rows]. The probability that a fit with another key predicts another label.
    """

    spread: Float[Array, "rows classes"]
    standard_error: Float[Array, "rows classes"]
    label_change: Float[Array, " rows"]

    def __repr__(self) -> str:
        table = build_rows_table(self)
        return table.to_text() if table else f"Uncertainty{tuple(self)!r}"

    def _repr_html_(self) -> str | None:
        return table.to_html() if (table := build_rows_table(self)) else None


def build_rows_table(result: Uncertainty) -> TextTable | None:
    """Return None if `result` is traced, or was transformed by `vmap` or `jax.tree.map`."""
    if not all(map(is_concrete_array, result)) or [array.ndim for array in result] != [2, 2, 1]:
        return None
    spread, error, change = map(np.asarray, result)
    scores = np.stack([spread.max(1), error.max(1), change])
    rows = truncate_rows(len(change), lambda row: format_row(row, scores[:, row]))
    means = [format_row("mean", scores.mean(1))] if rows else []
    title = (
        f"Uncertainty of {format_count(len(change), 'row')}, each with its largest over the classes"
    )
    return TextTable(title, ("row", *Uncertainty._fields), rows + means)


@use_auto_axes
def uncertainty(params: ParamsLike, X: Any) -> Uncertainty:
    r"""Estimate how each row's prediction depends on the key, with the training data held fixed.

    This is the Monte Carlo error, which more members would remove. It is not the probability that a
    label is wrong.

    Each pooling averages one term per member: a posterior, a vote or a log posterior. The mean of T
    terms with standard deviation s has the standard error :math:`s / \sqrt{T}`. If the predicted
    class exceeds another class by a margin m with standard error e, then another key reverses their
    order with probability :math:`\Pr[t_{T-1} < -m / (\sqrt{2} e)]`, since both fits have that
    error. The odds of a reversal are summed over the other classes.

    The estimates are imprecise below about 10 members, and 0 where all members agree exactly. With
    one member they are NaN, unless the fit is deterministic, as with `naive_bayes()`.

    Args:
        params: A fitted model.
        X: The rows to score, with the columns that the model was fitted on.

    Returns:
        `Uncertainty(spread, standard_error, label_change)`: the first two are [rows, classes], and
        the last is [rows].

    Raises:
        ValueError: If the model has several families, a calibrator or a pooling function, since its
            posterior is then not a simple average.

    Examples:
        >>> import jax, jaxnb
        >>> X, y, _ = jaxnb.datasets.simulate(jax.random.key(0), n_rows=120, n_columns=8)
        >>> params = jaxnb.fit(jax.random.key(1), X, y, jaxnb.pav_gnb(n_members=30))
        >>> spread, standard_error, label_change = jaxnb.uncertainty(params, X)
        >>> standard_error.shape, label_change.shape
        ((120, 3), (120,))
    """
    params = read_params(params)
    params.schema.require_labels("uncertainty")
    check_no_offset("uncertainty", params.schema, "Use member_posteriors.")
    return match_input_type(score_rows(estimate_uncertainty, params, X), X)


def estimate_uncertainty(model: Model, data: Data) -> Uncertainty:
    ensemble = get_averaged_ensemble(model)
    scores, pooling = ensemble.compute_scores(data), ensemble.family.pooling
    posterior = pool_scores(pooling, scores)
    if len(scores) == 1:
        # Multiplying by the posterior propagates its NaN values.
        estimate = posterior.T * xp.where(is_deterministic(ensemble), 0, xp.nan)
        return Uncertainty(estimate, estimate, estimate[:, 0])

    is_predicted = nn.one_hot(posterior.argmax(0), len(posterior), dtype=bool, axis=0)
    if pooling == "log":
        pooled, influence = compute_log_pool_influence(scores)
        error = propagate_error_through_softmax(
            pool_log_scores(pooling, scores), influence, is_predicted
        )
    else:
        terms = normalize_scores(scores) if pooling == "mean" else compute_votes(scores)
        pooled, influence = posterior, terms - posterior[None]
        error = compute_standard_error(influence)
    if pooling == "vote":  # Ties go to the lower class index, which is equivalent to half a vote.
        class_offset = xp.arange(len(pooled), dtype=np.int32)[:, None] - posterior.argmax(0)[None]
        pooled = pooled - xp.sign(class_offset).astype(pooled.dtype) / (2 * len(scores))
    spread = normalize_scores(scores).std(0, ddof=1)
    return Uncertainty(spread.T, error.T, estimate_label_change(pooled, influence, is_predicted))


def get_averaged_ensemble(model: Model) -> Ensemble:
    """Return the only ensemble of `model`. Raise unless it averages independent members."""
    hint = (
        "Refit with several keys and compare the posteriors, or compute the standard deviation of "
        "jaxnb.member_posteriors."
    )
    if len(model.ensembles) > 1:
        raise ValueError(
            f"params combines {len(model.ensembles)} families, but uncertainty can only estimate "
            f"the error of one family's average. {hint}"
        )
    if model.calibrator is not None:
        raise ValueError(
            "params is calibrated, and one fit cannot estimate how the calibrator varies with the "
            f"key. Pass the uncalibrated model, or use the following alternative. {hint}"
        )
    (ensemble,) = model.ensembles
    if ensemble.family.rows == CROSS_FITTED:
        raise ValueError(
            "params has cross-fitted members that share their folds, so their errors are "
            f"correlated. {hint}"
        )
    if callable(ensemble.family.pooling):
        raise ValueError(
            "params pools its members with a function, but uncertainty only estimates the error of "
            f'"mean", "vote" and "log" pooling. {hint}'
        )
    return ensemble


def is_deterministic(ensemble: Ensemble) -> Bool[Array, ""] | np.bool_:
    # A learner that is not `Counting` may use the key internally.
    uses_all_rows = ensemble.family.rows == "none" and supports_protocol(
        ensemble.family.learner, Counting
    )
    return uses_all_rows & (ensemble.columns > 0).all()


def compute_standard_error(influence: Scores) -> PooledPosterior:
    """The standard error of a mean over members, from their deviations `influence`."""
    n_members = len(influence)
    return xp.sqrt((influence**2).sum(0) / (n_members * (n_members - 1)))


def compute_log_pool_influence(scores: Scores) -> tuple[PooledPosterior, Scores]:
    """The mean log posterior over the members that have each class, and the member influences."""
    has_class = scores != -xp.inf
    member_fraction = has_class.mean(0, dtype=scores.dtype)
    terms = xp.where(has_class, xp.maximum(nn.log_softmax(scores, axis=1), MIN_LOG_PROBABILITY), 0)
    mean = xp.where(
        member_fraction > 0, divide_safely(terms.mean(0), member_fraction), MIN_LOG_PROBABILITY
    )
    return mean, xp.where(has_class, divide_safely(terms - mean[None], member_fraction[None]), 0)


def propagate_error_through_softmax(
    log_posterior: PooledPosterior, influence: Scores, is_predicted: Bool[Array, "classes rows"]
) -> PooledPosterior:
    """The standard error of a posterior whose logarithm is a mean over members.

    The log odds of a class are nearly linear in that mean, but its probability is not: the delta
    method at 0.999 would miss that another key can give 0.5. So a normal error in the log odds is
    propagated through the sigmoid by Gauss-Hermite quadrature.
    """
    posterior = xp.exp(log_posterior)
    # For the predicted class, 1 - posterior suffers from cancellation, so the other classes are
    # summed.
    other_classes = xp.where(is_predicted, MIN_LOG_PROBABILITY, log_posterior)
    log_complement = xp.where(
        is_predicted, nn.logsumexp(other_classes, axis=0, keepdims=True), xp.log1p(-posterior)
    )

    def center_influence(class_weights: PooledPosterior) -> Scores:
        return influence - (class_weights[None] * influence).sum(1, keepdims=True)

    error = xp.where(
        is_predicted,
        compute_standard_error(center_influence(nn.softmax(other_classes, axis=0))),
        compute_standard_error(center_influence(posterior)) / xp.exp(log_complement),
    )
    nodes, weights = (
        xp.asarray(array, error.dtype)[:, None, None]
        for array in np.polynomial.hermite_e.hermegauss(N_QUADRATURE_NODES)
    )
    probabilities = nn.sigmoid((log_posterior - log_complement)[None] + nodes * error[None])
    weights = weights / weights.sum()
    mean = (weights * probabilities).sum(0, keepdims=True)
    return xp.sqrt((weights * (probabilities - mean) ** 2).sum(0))


def estimate_label_change(
    pooled: PooledPosterior, influence: Scores, is_predicted: Bool[Array, "classes rows"]
) -> Float[Array, " rows"]:
    """The probability that a fit with another key predicts a different class."""

    def compute_margins(values: Array) -> Array:
        mask = xp.broadcast_to(is_predicted, values.shape)
        return xp.where(mask, values, 0).sum(-2, keepdims=True) - values

    # The standard error of the difference between two independent fits.
    error = 2**0.5 * compute_standard_error(compute_margins(influence))
    reversal = compute_student_t_tail(
        divide_safely(compute_margins(pooled), error), len(influence) - 1
    )
    # Fused arithmetic leaves rounding error in a difference of equal terms, so an error of at most
    # machine epsilon is treated as 0.
    reversal = xp.where(is_predicted | (error <= xp.finfo(error.dtype).eps), 0, reversal)
    # Summing odds is exact for two classes and for a tie of all classes, whereas a sum of
    # probabilities can exceed 1.
    odds = (reversal / (1 - reversal)).sum(0)
    return odds / (1 + odds)


def compute_student_t_tail(t: AnyArray, degrees_of_freedom: int) -> Array:
    """The upper tail probability of Student's t distribution at `abs(t)`.

    It uses a normal approximation, because the exact function needs a slow loop.
    """
    df = degrees_of_freedom
    deviate = xp.sqrt(df * xp.log1p(t**2 / df)) * (8 * df + 1) / (8 * df + 3)
    return lax.erfc(deviate * 0.5**0.5) / 2
